"""A source's flux, with its asymmetric errors and its upper limit."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from gammalike.fitting.allowance import allowing_for_source
from gammalike.fitting.local import FINE
from gammalike.fitting.newton import maximise
from gammalike.fitting.table import summary
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.overlap import with_norm
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.sums import photons_of
from gammalike.measure.flux_curve import FluxCurve
from gammalike.measure.tables import FLUX_COLUMNS, StyledTable, flux_row, styled
from gammalike.measure.target import Target, assumed, check_confidence, target_of
from gammalike.models.model import Model
from gammalike.models.spectra import ScaledByFlux
from gammalike.parallel import serial_blas
from gammalike.sky.values import FLUX_UNIT
from gammalike.storage import Saved

METHOD = "flat prior on the profile likelihood"


@dataclass(frozen=True, eq=False, repr=False)
class UpperLimit(Saved, kind="upper_limit"):
    """The result of `upper_limit`.

    Attributes
    ----------
    table
        One row: the best `flux`, its errors `flux_errn` and `flux_errp`, the limit `flux_ul`, and `ts`.
    profile
        The fall `delta_ts` of the profile likelihood at each `flux`.
    model
        Fitted, with the spectrum that was assumed.
    """

    extensions: ClassVar = {"table": "LIMIT", "profile": "PROFILE"}
    table: StyledTable
    profile: StyledTable
    name: str
    confidence: float
    method: str
    model: Model

    @property
    def flux(self) -> float:
        """The limit on the photon flux over the analysed energies, in cm⁻² s⁻¹."""
        return float(self.table["flux_ul"][0])

    def plot(self, ax: Any = None) -> Any:
        """Draw the profile likelihood with the limit marked. Returns the axes."""
        from gammalike.plots.measurements import draw_limit

        return draw_limit(
            f"{self.name}: {100 * self.confidence:g}% limit", "Flux (cm⁻² s⁻¹)", self.profile, self.flux, ax
        )

    def __repr__(self) -> str:
        low, high = self.table["e_min"][0], self.table["e_max"][0]
        return (
            f"{self.name}: flux < {self.flux:.3e} {FLUX_UNIT} at {100 * self.confidence:g}%, {low:g} to {high:g} MeV\n"
            f"Method: {self.method}, with {assumed(self.model.source(self.name))}\n"
            f"{summary(self.table, [*FLUX_COLUMNS, 'npred', 'ts'])}"
        )


@serial_blas
def upper_limit(
    data: Dataset,
    model: Model,
    name: str,
    *,
    confidence: float = 0.95,
    index: Any = None,
    systematics: bool | None = None,
) -> UpperLimit:
    """A limit on a source's photon flux that covers at any number of counts, with the model's free parameters refitted.

    Parameters
    ----------
    index
        Assume a power law of this index. Otherwise a source above TS 25 has its free shape refitted, and a fainter
        one keeps the model's, or gets index 2 if that came from a fit.
    systematics
        As in `fit`.
    """
    confidence, data = check_confidence(confidence), allowing_for_source(data, model, name, systematics)
    target = target_of(data, model, name, index)
    curve, per_photon = flux_curve(target)
    row = dict(zip(("e_min", "e_max"), data.energy_range, strict=True)) | flux_row(curve, per_photon, confidence)
    photons = np.linspace(curve.crossing(-4), curve.crossing(4), 101)
    profile = styled({"flux": per_photon * photons, "delta_ts": curve.falls(photons)})
    return UpperLimit(styled([row]), profile, name, confidence, METHOD, target.model)


def flux_curve(target: Target) -> tuple[FluxCurve, float]:
    """With every free parameter refitted; and the flux of one photon."""
    design, _, _ = local = target.refitter.local([target.source], FINE)
    spectrum = ScaledByFlux(target.source.spectrum, *design.data.energy_range)
    model = local.model.replaced(source := replace(target.source, spectrum=spectrum))
    per_photon = 1 / photons_of(target.design, with_norm(source, 1.0))
    best = spectrum.parameters["flux"].value / per_photon
    solved = {best: model}

    def height(photons: float) -> float:
        if not photons and best:
            return target.refitter.log_likelihood - target.ts / 2
        start = solved[min(solved, key=lambda known: abs(known - photons))]
        likelihood = SkyLikelihood(design, start.fixed_at({source.norm_name: photons * per_photon}))
        optimum = maximise(likelihood)
        solved[photons] = likelihood.model_at(optimum.values) if optimum.log_likelihood > -math.inf else start
        return optimum.log_likelihood

    alone = SkyLikelihood(design, model, [source.norm_name])
    curvature = alone.at(alone.start).information[0, 0] * per_photon**2
    return FluxCurve(height, best, curvature, design.bins.counts.sum()), per_photon
