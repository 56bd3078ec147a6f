"""Light curves, with a test for variability and a search for a flare."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.executor import THREADS, executor_for
from gammalike.fitting.table import summary
from gammalike.lat.times import to_met, to_mjd
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.prediction import generator
from gammalike.measure.amplitudes import amplitude_curve
from gammalike.measure.flux_curve import FluxCurve
from gammalike.measure.tables import FLUX_COLUMNS, StyledTable, flux_row, styled
from gammalike.measure.target import assumed, check_confidence, target_of
from gammalike.measure.time_series import TimeBin, TimeSeries
from gammalike.models.model import Model
from gammalike.parallel import serial_blas
from gammalike.progress import track
from gammalike.significance.result import Significance
from gammalike.significance.series import Classes, chance_of, detection_tails, variability
from gammalike.significance.sigma import to_p, to_sigma
from gammalike.sky.values import Array, count, positive
from gammalike.storage import Saved

MAX_BINS = 100_000
_REFITS = ("norms", "sources", "none")
_USUAL_BINS, _MOST_SHOWN = 20, 60
# The steady fluxes that are tried, in sigmas from the fit to the whole observation.
_STEADY = np.linspace(-6, 6, 49)


@dataclass(frozen=True, eq=False, repr=False)
class LightCurve(Saved, kind="light_curve"):
    """The result of `light_curve`.

    Attributes
    ----------
    table
        One row for each time bin. `sigma` is that of its TS alone, and `sigma_global` allows for all the bins.
    steady_flux
        The best flux that is the same in all bins.
    variability
        The test of a flux for each bin against that one.
    flare
        The chance that with no source at all, any bin reaches the highest TS.
    """

    extensions: ClassVar = {"table": "LIGHTCURVE"}
    table: StyledTable
    name: str
    confidence: float
    steady_flux: float
    variability: Significance
    flare: Significance
    model: Model

    pictured: ClassVar = True

    def plot(self, ax: Any = None) -> Any:
        """Draw the fluxes and limits against time. Returns the axes."""
        from gammalike.plots.measurements import draw_light_curve

        return draw_light_curve(self.name, self.table, self.steady_flux, self.confidence, ax)

    def __repr__(self) -> str:
        shown, columns = self.table, ["mjd_start", "mjd_stop", *FLUX_COLUMNS, "npred", "ts", "sigma_global", "flags"]
        title = f"Light curve of {self.name} in {len(shown)} bins, with {assumed(self.model.source(self.name))}"
        if len(shown) > _MOST_SHOWN:
            shown, title = shown[np.sort(np.argsort(-shown["ts"])[:20])], f"{title}; the 20 of highest TS"
        tests = f"Variability: {self.variability}\nHighest bin, against no source: {self.flare}"
        return f"{title}\n{summary(shown, columns)}\nSteady flux {self.steady_flux:.3e}\n{tests}"


@serial_blas
def light_curve(
    data: Dataset,
    model: Model,
    name: str,
    *,
    step: Any = None,
    bins: Any = None,
    index: Any = None,
    refit: str = "norms",
    confidence: float = 0.95,
    scheduler: Any = None,
    seed: int | None = None,
) -> LightCurve:
    """A source's flux in each time bin, for data that `load` made from photon and spacecraft files.

    The model is fitted to the whole observation first, and all spectral shapes stay as in that fit.

    Parameters
    ----------
    step
        The bins' length in seconds, from the first good time.
    bins
        Or their number (20 by default), their edges, or (start, stop) pairs; as MET, MJD, ISO dates or a `Time`.
    index
        As in `upper_limit`.
    refit
        Which normalisations are refitted in a bin that calls for it: those of free backgrounds and of overlapping
        sources, frozen points included ("norms"); only those of the "sources"; or "none".
    scheduler
        The address or `Client` of a Dask cluster that is to fit the bins.
    """
    if refit not in _REFITS:
        raise unknown("refit mode", refit, _REFITS)
    confidence, random, target = check_confidence(confidence), generator(seed), target_of(data, model, name, index)
    parts = target.for_parts([] if refit == "none" else target.neighbours(varying=True), backgrounds=refit == "norms")
    series = TimeSeries(parts.target, parts.loose)
    starts, stops = _time_bins(series.span, step, bins)
    flux = target.source.spectrum.integral(*data.energy_range)
    fitting = _Fitting(parts.norms, parts.always, flux, confidence)
    with executor_for(scheduler, THREADS) as executor:
        fits = list(track(executor.map(_fit_bin, fitting, series.bins(starts, stops)), "Time bins", len(starts)))
    rows, seen = [one.row for one in fits], [one.row for one in fits if one.falls]
    classes, falls = [one.classes for one in fits if one.falls], [one.falls for one in fits if one.falls]
    if not seen:
        raise InputError(
            f"{name!r} has no exposure in any time bin. The data cover MET {series.span[0]:.0f} to "
            f"{series.span[1]:.0f}."
        )
    summaries = Classes(*np.transpose(classes, (1, 0, 2)))
    flare, (steady, ts) = _add_chances(rows, seen, summaries, random), _steadiest(falls)
    times = {"met_start": starts, "met_stop": stops, "mjd_start": to_mjd(starts), "mjd_stop": to_mjd(stops)}
    table = styled(times | {key: [row[key] for row in rows] for key in rows[0]})
    return LightCurve(table, name, confidence, steady, variability(ts, steady, summaries, random), flare, target.model)


def _time_bins(span: tuple[float, float], step: Any, bins: Any) -> tuple[Array, Array]:
    if step is not None and bins is not None:
        raise InputError("Give step or bins, not both.")
    if step is not None:
        if (number := math.ceil((span[1] - span[0]) / (step := positive(step, "s", "step")) - 1e-9)) > MAX_BINS:
            raise InputError(f"A step of {step:g} s makes {number:,} time bins, above the limit of {MAX_BINS:,}.")
        edges = np.minimum(span[0] + step * np.arange(number + 1), span[1])
    elif bins is None or isinstance(bins, int | float | np.integer):
        edges = np.linspace(*span, count(_USUAL_BINS if bins is None else bins, "bins", MAX_BINS) + 1)
    else:
        given = bins.tt.mjd if hasattr(bins, "tt") else np.array(bins, object)
        if given.ndim not in (1, 2) or given.shape[1:] not in ((), (2,)) or not 2 <= given.size <= 2 * MAX_BINS:
            raise InputError(
                f"bins must be a number, a list of edges or a list of (start, stop), for up to {MAX_BINS:,} bins."
            )
        edges = np.reshape([to_met(time, "A time bin's edge") for time in given.ravel()], given.shape)
    starts, stops = (edges[:-1], edges[1:]) if edges.ndim == 1 else edges.T
    if (stops <= starts).any() or (starts[1:] < stops[:-1]).any():
        raise InputError("The time bins must be in order, and must not overlap.")
    return starts, stops


def _curve(one: TimeBin, norms: Array, always: Array) -> FluxCurve | None:
    if not one.totals[0] > 0:
        return None
    (own, *_, fixed), photons = one.expected, one.totals[1:-1]
    loose = one.expected[1:-1][photons > 0] / photons[photons > 0, None]
    return amplitude_curve(
        one.counts,
        own / one.totals[0],
        fixed,
        one.totals[-1],
        loose,
        (norms * photons)[photons > 0],
        always[photons > 0],
    )


class _Fitting(NamedTuple):
    norms: Array
    always: Array
    guess: float
    """The flux of the whole observation."""
    confidence: float


class _Fitted(NamedTuple):
    row: dict[str, Any]
    classes: Array
    falls: tuple[Array, Array] | None
    """The square roots of some fluxes, and of the fall in TS to each from the best; None with no exposure."""


def _fit_bin(fitting: _Fitting, one: TimeBin) -> _Fitted:
    curve, exposure = _curve(one, fitting.norms, fitting.always), one.totals[0]
    row = flux_row(curve, 1 / exposure if curve else math.nan, fitting.confidence)
    row |= {"exposure": exposure, "good_time": one.good_time, "flags": "" if curve else "no_exposure"}
    if not curve:
        return _Fitted(row, one.classes, None)
    photons = np.linspace(0, math.sqrt(max(curve.crossing(6), 3 * fitting.guess * exposure)), 20) ** 2
    photons = np.unique(np.r_[photons, curve.crossing(_STEADY)].clip(0))
    roots = np.sqrt(curve.falls(photons)) * np.sign(photons - curve.best)
    return _Fitted(row, one.classes, (np.sqrt(photons / exposure), roots))


def _steadiest(falls: list[tuple[Array, Array]]) -> tuple[float, float]:
    """The best steady flux, and the sum over the time bins of their falls in TS to it."""
    low, high = 0.0, max(places[-1] for places, _ in falls)
    for _ in range(4):
        trials = np.linspace(low, high, 41)
        total = sum((_continued(trials, *one) ** 2 for one in falls), 0 * trials)
        best = int(np.argmin(total))
        low, high = trials[max(best - 1, 0)], trials[min(best + 1, 40)]
    return float(trials[best] ** 2), float(total[best])


def _continued(wanted: Array, places: Array, roots: Array) -> Array:
    return np.asarray(np.interp(wanted, places, roots) * np.maximum(wanted / places[-1], 1))


def _add_chances(rows: list[dict], seen: list[dict], classes: Classes, random: np.random.Generator) -> Significance:
    """Fill the rows' significances, and return that of the highest."""
    for row in rows:
        row |= dict.fromkeys(("sigma", "p_global", "sigma_global"), math.nan)
    tails, anywhere = detection_tails(classes, random)
    for row, tail in zip(seen, tails, strict=True):
        log_p, _, flags = chance_of(anywhere, row["ts"])
        row |= {
            "sigma": to_sigma(chance_of(tail, row["ts"])[0]),
            "p_global": to_p(log_p),
            "sigma_global": to_sigma(log_p),
        }
        row["flags"] = ",".join(f"p_{flag}" for flag in flags)
    log_p, error, flags = chance_of(anywhere, highest := max(row["ts"] for row in seen))
    reason = f"It counts the {len(seen)} time bins that were tried, at this position."
    return Significance(highest, log_p, error, "simulation", reason, "global", flags)
