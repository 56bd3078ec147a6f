"""Maps of the upper limit on a point source's flux, and of the flux that would be detected."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.allowance import allowing_in_search
from gammalike.fitting.mapper import Mapper, check_indices, check_refit, fit_null, targets_in
from gammalike.fitting.statistic import Statistic
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.sweep import FLUX_LEVEL, NO_INTEGRALS, Integrals
from gammalike.likelihood.prediction import predict, require_data_and_model
from gammalike.measure.target import check_confidence
from gammalike.models.model import Model
from gammalike.parallel import serial_blas
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import FLUX_UNIT, positive
from gammalike.storage import Saved

_ANY_FLUX = NO_INTEGRALS.rule._replace(low=-600.0, high=600.0)


@dataclass(frozen=True, eq=False, repr=False)
class FluxMap(Saved, kind="flux_map"):
    """The result of `limit_map` or `sensitivity_map`: a photon `flux` over the analysed energies at each pixel."""

    flux: SkyMap
    meaning: str

    pictured: ClassVar = True
    extensions: ClassVar = {"flux": "SKYMAP"}

    def plot(self, ax: Any = None) -> Any:
        """Draw the map. Returns the axes."""
        from gammalike.plots.measurements import draw_flux_map

        return draw_flux_map(self.flux, self.meaning, ax)

    def __repr__(self) -> str:
        low, middle, high = np.nanquantile(self.flux.data, [0, 0.5, 1])
        return f"{self.meaning}, on {self.flux.grid}\nMedian {middle:.3e} {FLUX_UNIT}, from {low:.3e} to {high:.3e}"


@serial_blas
def limit_map(
    data: Dataset,
    model: Model,
    *,
    confidence: float = 0.95,
    index: float = 2.0,
    refit: str = "norms",
    region: Any = None,
    systematics: bool | None = None,
) -> FluxMap:
    """The `upper_limit` on one more point source at each pixel centre. The other options are as in `ts_map`."""
    require_data_and_model(data, model)
    integrals = Integrals(_ANY_FLUX, confidence=(confidence := check_confidence(confidence)))
    data = allowing_in_search(data, model, check_refit(refit), systematics)
    return _map(data, model, integrals, index, refit, region, f"{100 * confidence:g}% upper limit")


@serial_blas
def sensitivity_map(
    data: Dataset,
    model: Model,
    *,
    ts: float = 25.0,
    index: float = 2.0,
    refit: str = "norms",
    region: Any = None,
    systematics: bool | None = None,
) -> FluxMap:
    """The flux at which one more point source has this expected TS, so that it is found about half of the time.

    `Calibration.threshold` gives the TS for a false-alarm rate. The other options are as in `ts_map`.
    """
    require_data_and_model(data, model)
    integrals = Integrals(_ANY_FLUX, expected_ts=(ts := positive(ts, "", "ts")))
    data = allowing_in_search(data, model, check_refit(refit), systematics)
    # With no counts at all it is a forecast, from the model as it is.
    likelihood, values = fit_null(Design(data), model, check_refit(refit) if data.bins.counts.any() else "none")
    null = likelihood.model_at(values)
    expected = data.with_counts(predict(data, null))
    if not expected.bins.counts.any():
        raise InputError("The model predicts no photons, and a sensitivity needs a background.")
    expected = expected._corrected(data.correction and data.correction.on(expected.bins))
    return _map(expected, null, integrals, index, refit, region, f"Flux for an expected TS of {ts:g}")


def _map(data: Dataset, model: Model, integrals: Integrals, index: Any, refit: str, region: Any, title: str) -> FluxMap:
    if len(indices := check_indices(index)) > 1 or check_refit(refit) == "all":
        raise InputError('A map of limits or of sensitivity takes one index, and refit="norms" or "none".')
    mapper = Mapper(Design(data), targets_in(data, region), statistic=Statistic(integrals=integrals))
    fluxes = mapper.finish(mapper.sketch(model, indices, refit)).results[0][:, FLUX_LEVEL]
    return FluxMap(mapper.targets.image(fluxes, FLUX_UNIT), f'{title}: index {indices[0]:g}; refit "{refit}"')
