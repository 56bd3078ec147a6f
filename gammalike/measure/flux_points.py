"""A source's spectrum: flux points with their likelihood profiles, and the band of its fitted model."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError, unknown
from gammalike.fitting.allowance import allowing_for_source
from gammalike.fitting.best_fit import Fit, fit_with
from gammalike.fitting.error_response import ErrorResponse
from gammalike.fitting.local import FINE
from gammalike.fitting.refit import Refitter
from gammalike.fitting.table import summary
from gammalike.likelihood.component import ENERGY_TOLERANCE
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Modes
from gammalike.likelihood.overlap import with_norm
from gammalike.likelihood.sums import listed_counts, photons_of, plane_logarithms, plane_totals
from gammalike.measure.amplitudes import amplitude_curve
from gammalike.measure.flux_curve import FluxCurve
from gammalike.measure.tables import FLUX_COLUMNS, StyledTable, flux_row, styled
from gammalike.measure.target import Target, assumed, check_confidence, target_of
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter, norm_of
from gammalike.models.sources import Source
from gammalike.models.spectra import PowerLaw, Spectrum, flux_nodes
from gammalike.parallel import serial_blas
from gammalike.progress import track
from gammalike.sky.values import Array, increasing, positive
from gammalike.storage import Saved

BRIEF_CONFIDENCE = 0.95
BRIEF_COLUMNS = ("e_min", "e_ref", "e_max", "e2dnde", "e2dnde_errn", "e2dnde_errp", "e2dnde_ul", "ts", "is_ul")
_REFITS = ("norms", "none")
# Far above a cutoff the model's own slope exceeds anything that a flux point can mean.
_STEEPEST = 10.0
_SCAN_SIGMAS = np.array([-4, -3, -2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4])


@dataclass(frozen=True, eq=False, repr=False)
class Sed(Saved, kind="sed"):
    """The result of `sed`.

    Attributes
    ----------
    table
        One row for each energy band, in the "likelihood" layout of gamma-astro-data-formats.
    band
        The fitted model's `dnde` and its error at each `e_ref`.
    """

    extensions: ClassVar = {"table": "FLUXPOINTS", "band": "MODEL_BAND"}
    table: StyledTable
    band: StyledTable
    name: str
    confidence: float
    model: Model
    flags: tuple[str, ...]

    pictured: ClassVar = True

    def __post_init__(self) -> None:
        self.table.meta.update(SED_TYPE="likelihood", UL_CONF=self.confidence)

    def plot(self, ax: Any = None) -> Any:
        """Draw E² dN/dE: the points, the limits and the model's band. Returns the axes."""
        from gammalike.plots.measurements import draw_sed

        return draw_sed(self.name, self.table, self.band, self.confidence, ax)

    def __repr__(self) -> str:
        columns = ["e_min", "e_max", *FLUX_COLUMNS, "e2dnde", "index", "excess", "ts", "is_ul"]
        title = (
            f"Spectrum of {self.name}, with {100 * self.confidence:g}% limits: {assumed(self.model.source(self.name))}"
        )
        return "\n".join([title, summary(self.table, columns), *(f"Flag: {flag}" for flag in self.flags)])


@serial_blas
def sed(
    data: Dataset,
    model: Model,
    name: str,
    *,
    edges: Any = None,
    per_decade: float = 2.0,
    index: Any = None,
    refit: str = "norms",
    confidence: float = 0.95,
    systematics: bool | None = None,
) -> Sed:
    """A source's flux in each band of energy, with asymmetric errors and an upper limit.

    The model is fitted first. Within a band the source keeps the fitted spectrum's shape.

    Parameters
    ----------
    edges, per_decade
        The bands, or about how many to a decade. They move to the nearest edges of the counts' bins.
    index
        As in `upper_limit`.
    refit
        "norms" refits the free normalisations of the backgrounds and of overlapping sources in each band that
        measures them, and "none" holds them at their fit to all energies.
    systematics
        As in `fit`.
    """
    if refit not in _REFITS:
        raise unknown("refit mode", refit, _REFITS)
    confidence, data = check_confidence(confidence), allowing_for_source(data, model, name, systematics)
    target = target_of(data, model, name, index)
    best = fit_with(target.design, target.model)
    bands = _Bands(target, refit == "norms")
    chosen = band_edges(data, edges, per_decade)
    made = [bands.measure(*ends) for ends in track(pairwise(chosen), "Flux points", len(chosen) - 1)]
    rows = [row | flux_row(curve, per_photon, confidence) for row, curve, per_photon in made]
    table = _with_likelihoods(Table(rows), [curve for _, curve, _ in made])
    return Sed(table, _band(best, target.source, chosen), name, confidence, best.model, tuple(best.flags_of(name)))


def brief_spectrum(refitter: Refitter, name: str) -> list[dict[str, Any]]:
    """Rows of E² dN/dE for a source of a fitted model, with the rest of it held."""
    bands, rows = _Bands(Target(refitter, refitter.model.source(name), math.nan), refit=False), []
    for ends in pairwise(band_edges(refitter.design.data, None, 2.0)):
        row, curve, per_photon = bands.measure(*ends)
        row |= flux_row(
            curve,
            per_photon * row["e_ref"] ** 2 * row["ref_dnde"] / row["ref_flux"] if curve else math.nan,
            BRIEF_CONFIDENCE,
        )
        kept = {key: float(row[key.replace("e2dnde", "flux")]) for key in BRIEF_COLUMNS}
        rows.append(kept | {"is_ul": bool(row["is_ul"])})
    return rows


def band_edges(data: Dataset, wanted: Any, per_decade: float) -> Array:
    """A bin belongs to the band that holds its centre."""
    every = _possible_edges([np.log(component.energy_edges) for component in data.components])
    if wanted is None:
        step, chosen = math.log(10) / positive(per_decade, "", "per_decade"), [0]
        while chosen[-1] < len(every) - 1:
            nearest = int(np.abs(every - every[chosen[-1]] - step).argmin())
            chosen.append(max(nearest, chosen[-1] + 1))
        return np.asarray(np.exp(every[chosen]))
    given = np.log(np.maximum(increasing(wanted, "MeV", "edges"), 1e-30))
    if len(places := np.unique(np.abs(given[:, None] - every).argmin(axis=1))) < max(len(given), 2):
        listed = ", ".join(f"{edge:.6g}" for edge in np.exp(every))
        raise InputError(f"edges must be at least two energies, each nearest to another edge of the bins: {listed}.")
    return np.asarray(np.exp(every[places]))


def _possible_edges(logs: list[Array]) -> Array:
    """Those that cut through no component's bin; or if those are scarce, the edges of the widest bins."""
    every = np.sort(np.concatenate(logs))
    shared = every[np.r_[True, np.diff(every) > 2 * ENERGY_TOLERANCE]]
    for own in logs:
        on_edge = np.abs(shared[:, None] - own).min(axis=1) < 2 * ENERGY_TOLERANCE
        shared = shared[on_edge | (shared < own[0]) | (shared > own[-1])]
    if np.diff(shared).max() < 2.1 * max(np.diff(own).max() for own in logs):
        return shared
    edges, *finer = sorted(logs, key=lambda own: -np.diff(own).mean())
    for own in finer:
        edges = np.r_[own[own < edges[0] - 1e-3], edges, own[own > edges[-1] + 1e-3]]
    return edges


class _Bands:
    def __init__(self, target: Target, refit: bool) -> None:
        neighbours = target.neighbours() if refit else []
        target, emitters, self._norms, self._always = target.for_parts(neighbours, backgrounds=refit)
        self._whole, self._source = target.design, target.source
        names, near = {one.name for one in emitters}, [one.name for one in neighbours]
        design, model, _ = target.refitter.around([self._source], FINE, neighbours=near, responding=False)
        assert design.rest
        held = [one for one in model if one.name not in {*names, self._source.name}]
        self._design, self._fixed = design, design.in_rows(design.rest) + listed_counts(design, held)
        # Each plane has the whole model's ln L there.
        self._expected = design.in_rows(design.rest) + listed_counts(design, model.emitters)
        logarithms, state = plane_logarithms(design, self._expected), target.refitter.state
        self._errors = ErrorResponse(state, design, self._expected) if refit and state.design.correction else None
        self._totals = logarithms - target.refitter.plane_heights - plane_totals(design, [*emitters, self._source])
        units = [[with_norm(one, 1.0)] for one in emitters]
        self._loose = [(listed_counts(design, unit), plane_totals(design, unit)) for unit in units]
        # A source with no flux still needs a spectrum to quote its limits against.
        one_photon = 1 / photons_of(self._whole, with_norm(self._source, 1.0))
        self._norm = max(norm_of(self._source).value, one_photon)

    def measure(self, low: float, high: float) -> tuple[dict[str, float], FluxCurve | None, float]:
        """The reference spectrum's columns, the curve, and the flux of one photon."""
        (spectrum, index), middle = self._reference(low, high), math.sqrt(low * high)
        centres, bins = self._design.instrument.rule.centres, self._design.bins
        planes = (centres > low) & (centres < high)
        listed, own = planes[bins.plane], [replace(self._source, spectrum=spectrum)]
        energies, weights = flux_nodes(low, high)
        row: dict[str, Any] = {"e_min": low, "e_ref": middle, "e_max": high, "index": index}
        row |= {"ref_dnde": float(spectrum(middle)), "ref_flux": weights @ spectrum(energies)}
        row |= {
            "ref_eflux": weights * energies @ spectrum(energies),
            "ref_npred": plane_totals(self._whole, own)[planes].sum(),
        }
        if not row["ref_npred"] > 0:
            return row, None, math.nan

        photons = np.array([totals[planes].sum() for _, totals in self._loose])
        loose = [counts[listed] / total for (counts, _), total in zip(self._loose, photons, strict=True) if total > 0]
        image, errors = listed_counts(self._design, own), None
        if self._errors:
            counts, stiffness = self._errors.to(np.array([image, *(one for one, _ in self._loose)]) * listed, listed)
            errors = Modes(counts, counts @ (bins.counts / self._expected.clip(1e-300))[listed], stiffness)
        curve = amplitude_curve(
            bins.counts[listed],
            image[listed] / row["ref_npred"],
            self._fixed[listed],
            self._totals[planes].sum(),
            np.reshape(loose, (len(loose), listed.sum())),
            (self._norms * photons)[photons > 0],
            self._always[photons > 0],
            plane_totals(self._design, own)[planes].sum() / row["ref_npred"],
            errors,
        )
        return row, curve, row["ref_flux"] / row["ref_npred"]

    def _reference(self, low: float, high: float) -> tuple[Spectrum, float]:
        """The spectrum in a band, and its mean index there."""
        spectrum = self._source.spectrum
        first, middle, last = np.maximum(spectrum.unit_form(np.geomspace(low, high, 3)), 1e-60)
        slope = math.log(first / last) / math.log(high / low) if min(first, last) > 1e-60 else math.inf
        if abs(slope) <= _STEEPEST:
            return spectrum.with_parameters({next(iter(spectrum.parameters)): Parameter(self._norm)}), slope
        return PowerLaw(density=self._norm * middle, index=2.0, reference=math.sqrt(low * high)), 2.0


def _with_likelihoods(table: Table, curves: list[FluxCurve | None]) -> Table:
    """With the layout's other columns. It has one scan for all rows, so that holds the telling points of each."""
    # To gammapy a column of this name is the whole model's, for each dataset.
    table.rename_column("npred", "excess")
    for suffix in (name.removeprefix("flux") for name in FLUX_COLUMNS):
        table[f"norm{suffix}"] = table[f"flux{suffix}"] / table["ref_flux"]
    table["norm_err"] = np.where(table["is_ul"], table["norm_errp"], (table["norm_errn"] + table["norm_errp"]) / 2)
    table["flux_err"] = table["norm_err"] * table["ref_flux"]
    for suffix in ("", "_err", "_errn", "_errp", "_ul"):
        table[f"dnde{suffix}"] = table[f"norm{suffix}"] * table["ref_dnde"]
        table[f"e2dnde{suffix}"] = table[f"dnde{suffix}"] * table["e_ref"] ** 2
    pairs = list(zip(curves, table["ref_npred"], strict=True))
    scan = np.unique(np.concatenate([[0.0], *(curve.crossing(_SCAN_SIGMAS) / unit for curve, unit in pairs if curve)]))
    falls = np.array([curve.falls(scan * unit) if curve else scan * math.nan for curve, unit in pairs])
    table["loglike"] = [curve.top if curve else math.nan for curve in curves]
    table["norm_scan"], table["dloglike_scan"] = np.tile(scan, (len(table), 1)), -falls / 2
    # gammapy reads these two, and would take the ones above with the wrong sign.
    table["stat"] = -2 * table["loglike"]
    table["stat_scan"] = table["stat"][:, None] + falls
    return styled(table)


def _band(best: Fit, source: Source, edges: Array) -> Table:
    """By linear propagation. A parameter on its limit is held there."""
    energies, names = np.geomspace(edges[0], edges[-1], 60), best.model.free_parameters
    norm, *shape = (one.value for one in source.spectrum.parameters.values())
    form, slopes = source.spectrum.form(energies, shape)
    jacobian = np.zeros((len(names), len(energies)))
    for (key, one), slope in zip(source.spectrum.parameters.items(), [1, *(norm * one for one in slopes)], strict=True):
        if (owner := one.link or f"{source.name}.{key}") in names:
            jacobian[names.index(owner)] += form * slope
    errors = np.sqrt(np.einsum("ie,ij,je->e", jacobian, np.nan_to_num(best.covariance), jacobian))
    return styled({"e_ref": energies, "dnde": norm * form, "dnde_err": errors if norm else errors * math.nan})
