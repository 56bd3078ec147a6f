"""How high noise alone gets in a search: the whole curve of global p against its statistic."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from astropy.io import fits
from astropy.table import Table

from gammalike.errors import InputError, unknown
from gammalike.executor import IN_LINE, THREADS, executor_for
from gammalike.fitting.mapper import (
    POINT,
    check_indices,
    check_refit,
    fit_null,
    probe_shape,
    probe_spectrum,
    shape_text,
    targets_in,
)
from gammalike.fitting.maps import TSMap
from gammalike.fitting.problem import Problem, check_hypothesis
from gammalike.fitting.statistic import LABELS, ZETA, Statistic
from gammalike.fitting.statistic_map import AnyMap
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import image_width
from gammalike.likelihood.prediction import generator, require_data_and_model
from gammalike.models.model import Model
from gammalike.models.shapes import Shape
from gammalike.models.sources import Source
from gammalike.parallel import serial_blas
from gammalike.progress import track
from gammalike.significance.nulls.cells import NullField
from gammalike.significance.nulls.sampling import ImportanceSampler, plain_sampler
from gammalike.significance.nulls.space import Space
from gammalike.significance.nulls.tile import Tile
from gammalike.significance.result import Significance
from gammalike.significance.settings import Settings
from gammalike.significance.sigma import from_sigma, log_chi2_tail, log_half_chi2_tail
from gammalike.significance.tail import PlainSampler, Sampler, Tail, error_down_to, sample_until
from gammalike.sky.values import Array, count, in_unit, positive, probability, read_only
from gammalike.storage import Saved, hdu_table, table_hdu

log = logging.getLogger("gammalike")

MAX_SIMULATIONS = 100_000_000
DEFAULT_MOST = {"importance": 20_000, "plain": 100_000}
_USUAL_PLAIN = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Saved, kind="calibration"):
    """The result of `calibrate`.

    Attributes
    ----------
    method
        "importance" or "plain".
    settings
        The search that was simulated; None for a user's own statistic.
    mean_weight
        Of the importance samples. It should be 1 within a few per cent.
    """

    tail: Tail
    method: str
    simulations: int
    settings: Settings | None
    mean_weight: float = 1.0

    pictured: ClassVar = True

    @property
    def statistic(self) -> str | None:
        """One of "ts", "evidence" or "plr"; None for a user's own."""
        return self.settings.statistic if self.settings else None

    def p_value(self, ts: float | AnyMap) -> Significance:
        """The chance that noise gives a value this high. Given a map with the same settings, that of its peak."""
        if isinstance(ts, AnyMap):
            self.require_settings(Settings.of_map(ts))
            ts = np.nanmax((ts.ts if isinstance(ts, TSMap) else ts.values).data)
        value = in_unit(ts, "", "ts")
        if value.ndim or np.isnan(value) or (self.statistic in ("ts", "plr") and value < 0):
            raise InputError(f"ts must be one number that is not negative, or a map, not {ts}.")
        log_p, error, flags = self.tail.chance(float(value))
        scope = "global" if self.settings is None or self.settings.positions > 1 else "local"
        reason = f"It is the chance that noise gives this much in {self.settings or 'the given statistic'}."
        found = float(value), log_p, float(error), "simulation", reason, scope, flags, self.simulations
        return Significance(*found, statistic=self.statistic or "ts")

    def threshold(self, *, sigma: float | None = None, false_alarm: float | None = None) -> float:
        """The value that noise exceeds anywhere with a given chance, or with that of a one-sided sigma."""
        if (sigma is None) == (false_alarm is None):
            raise InputError("Give either sigma or false_alarm.")
        log_p = (
            math.log(probability(false_alarm, "false_alarm"))
            if sigma is None
            else from_sigma(positive(sigma, "", "sigma"))
        )
        threshold = self.tail.threshold(log_p)
        if threshold > self.tail.levels[-1]:
            log.warning("A threshold of %.1f is beyond the simulated range, so it is extrapolated.", threshold)
        return threshold

    def require_settings(self, settings: Settings) -> None:
        if self.settings is None:
            raise InputError("This calibration is of another statistic, not of a TS map.")
        self.settings.require_same(settings)

    @property
    def table(self) -> Table:
        """The curve: `p` and its `error` apply from each `ts`, which is the calibrated statistic, up to the next."""
        return Table({"ts": self.tail.levels, "p": self.tail.p, "error": self.tail.error})

    def plot(self, ax: Any = None) -> Any:
        """Draw the curve beside those of Wilks and Chernoff for one position. Returns the axes."""
        from gammalike.plots.curves import draw_calibration

        shown, others = np.isfinite(self.tail.levels), {}
        if self.settings:
            end = self.tail.levels[-1] if self.tail.power is None else self.tail.threshold(math.log(1e-10))
            levels = np.linspace(0.01, max(end, 30), 200)
            forms = {"Wilks": log_chi2_tail, "Chernoff": log_half_chi2_tail} if self.statistic == "ts" else {}
            for label, form in forms.items():
                others[f"{label}, one position"] = levels, np.exp([form(ts, 1) for ts in levels])
            if end > self.tail.levels[-1]:
                levels = np.linspace(self.tail.levels[-1], end, 50)
                others["extrapolated"] = levels, np.exp([self.tail.chance(ts).log_p for ts in levels])
            shown &= (self.tail.levels <= max(end, 30)) & (self.tail.levels > -3)
        measured = self.tail.levels[shown], self.tail.p[shown], self.tail.error[shown]
        sigmas = {sigma: math.exp(from_sigma(sigma)) for sigma in range(1, 7)}
        title, label = (
            f"Noise in {self.settings or 'the given statistic'}",
            LABELS.get(self.statistic or "", "Statistic"),
        )
        return draw_calibration(title, label, measured, others, sigmas, ax)

    def __repr__(self) -> str:
        lines = [
            f"Calibration of {self.settings or 'a given statistic'}, from {self.simulations} {self.method} simulations"
        ]
        for label, log_p in {
            "5%": math.log(0.05),
            "1%": math.log(0.01),
            "3σ": from_sigma(3),
            "5σ": from_sigma(5),
        }.items():
            if self.tail.power is not None or math.log(self.tail.p[-1]) <= log_p:
                level = self.tail.threshold(log_p)
                _, error, flags = self.tail.chance(level)
                lines.append(
                    f"{label} threshold: {level:.4g} (p known to {error:.0%}{''.join(f', {f}' for f in flags)})"
                )
        return "\n".join(lines)

    def to_hdus(self) -> tuple[list[Any], dict[str, Any]]:
        record = {"method": self.method, "simulations": self.simulations, "mean_weight": self.mean_weight}
        record |= {
            "power": self.tail.power,
            "rate": self.tail.rate,
            "settings": self.settings and asdict(self.settings),
        }
        return [table_hdu(self.table, "CALIBRATION")], record

    @classmethod
    def from_hdus(cls, hdus: fits.HDUList, record: dict[str, Any]) -> Self:
        table = hdu_table(hdus["CALIBRATION"])
        levels, p, error = (read_only(table[name]) for name in ("ts", "p", "error"))
        tail = Tail(levels, p, error, record["power"], record.get("rate", 0.5))
        settings = record["settings"] and Settings.from_record(record["settings"])
        return cls(tail, record["method"], record["simulations"], settings, record["mean_weight"])


@serial_blas
def calibrate(
    data: Any,
    model: Any,
    *,
    index: float | Sequence[float] = 2.0,
    refit: str = "norms",
    region: Any = None,
    disk: Any = None,
    gaussian: Any = None,
    statistic: str | Callable[[Any], float] = "ts",
    flux: Any = None,
    zeta: float = ZETA,
    method: str | None = None,
    precision: float | None = None,
    sigma: float | None = None,
    simulations: int | None = None,
    scheduler: Any = None,
    seed: int | None = None,
) -> Calibration:
    """Simulate the highest pixel of a map when `model` is all there is.

    Parameters
    ----------
    index, refit, region, disk, gaussian
        As in `ts_map`. The simulations are drawn from the model after that refit.
    statistic
        "ts", "evidence" or "plr". Or a function of simulated data, to calibrate in place of a map's peak: the data are
        then drawn from `model` as it is, which may be a `Likelihood`.
    flux, zeta
        As in `evidence_map` and `plr_map`.
    method
        "importance", the default for maps, reaches far tails. "plain" simulates the null itself.
    precision, sigma
        Stop once p is known to this relative error down to this significance. By default 0.1 down to 5σ for
        importance sampling. Plain simulations stop early only if a precision is given, by default down to 2σ.
    simulations
        How many to run, by default 1,000 plain ones. With a precision it is the most to run, by default
        20,000 weighted or 100,000 plain ones.
    scheduler
        The address or `Client` of a Dask cluster that is to simulate the maps. The result is the same.
    """
    method = method or ("plain" if callable(statistic) else "importance")
    if method not in DEFAULT_MOST:
        raise unknown("method", method, DEFAULT_MOST)
    if precision is None and simulations is None and method == "importance":
        precision = 0.1
    precision = None if precision is None else probability(precision, "precision")
    usual = DEFAULT_MOST[method] if precision else _USUAL_PLAIN
    most = count(usual if simulations is None else simulations, "simulations", MAX_SIMULATIONS)
    goal = error_down_to(from_sigma(positive(sigma or (5 if method == "importance" else 2), "", "sigma")))
    if not callable(statistic):
        require_data_and_model(data, model)
        chosen, targets = Statistic.of(data, statistic, flux, zeta, check_refit(refit)), targets_in(data, region)
        shape = probe_shape(disk, gaussian)
        search = replace(Settings.of(data, targets, check_indices(index), refit, chosen), shape=shape_text(shape))
        return calibrate_map(
            Folder(data),
            model,
            targets,
            search,
            chosen,
            generator(seed),
            goal,
            precision,
            most,
            method=method,
            shape=shape,
            scheduler=scheduler,
        )
    if method != "plain" or scheduler is not None:
        raise InputError('A function of the data can be simulated only with method="plain", and with no scheduler.')
    sampler = statistic_sampler(Problem(data).simulator(check_hypothesis(data, model)), statistic, generator(seed))
    return Calibration(sample_until(sampler, goal, precision, most), method, sampler.simulations, None)


def require_calibration(given: Any) -> None:
    if given is not None and not isinstance(given, Calibration):
        raise InputError(
            f"calibration must be a result of calibrate, not a {type(given).__name__}. "
            "Open a file with gammalike.read; a search has its own as .calibration."
        )


def statistic_sampler(
    simulate: Callable[[Any], Any], statistic: Callable[[Any], float], random: np.random.Generator
) -> Sampler:
    def draw(simulations: int) -> Iterator[Array]:
        values = (
            _one_number(statistic(simulate(random))) for _ in track(range(simulations), "Null simulations", simulations)
        )
        for first in range(0, simulations, 1000):
            yield np.fromiter(values, float, min(1000, simulations - first))

    return PlainSampler(draw, 100)


def _one_number(value: Any) -> float:
    if np.ndim(value) or not isinstance(np.asarray(value).item(), int | float):
        raise InputError(f"The statistic must return one number, not {value!r:.60}.")
    return float(value)


def null_field(folder: Folder, model: Model, refit: str, space: Space) -> NullField:
    tests = [Source("test", shape, spectrum) for shape, spectra in space.variants for spectrum in spectra]
    return NullField(*fit_null(folder, model, refit), max(image_width(folder, test) for test in tests))


def _require_faint_fluxes(field: NullField, space: Space) -> None:
    """Simulated peaks are picked by their TS, which is a guide only if the prior allows the fluxes of noise."""
    if (prior := space.statistic.flux) is None:
        return
    tiles = space.tiles()
    tile = Tile(field, space, tiles[len(tiles) // 2], margin=False)
    faint, strong = (float(np.median(tile.fluxes(strength))) for strength in (3.5, 6.0))
    fluxes = np.array([faint, strong])
    if not (
        prior.low < faint and strong < prior.high and np.ptp(prior.log_density(fluxes)) < 6 * math.log(strong / faint)
    ):
        raise InputError(
            f"To be calibrated, the prior on the flux ({prior}) must be broad from {faint:.2g} to {strong:.2g}, where "
            "sources become detectable. Widen it, or pass a function that makes the map as `statistic`."
        )


def calibrate_map(
    folder: Folder,
    model: Model,
    targets: Targets,
    settings: Settings,
    statistic: Statistic,
    random: np.random.Generator,
    goal: Callable[[Tail], float],
    precision: float | None,
    most: int = DEFAULT_MOST["importance"],
    *,
    method: str = "importance",
    shape: Shape = POINT,
    scheduler: Any = None,
) -> Calibration:
    space = Space.of_map(targets, shape, [probe_spectrum(folder.data, index) for index in settings.indices], statistic)
    field = null_field(folder, model, settings.refit, space)
    settings = settings.with_photons(field.means.sum())
    _require_faint_fluxes(field, space)
    with executor_for(scheduler, IN_LINE if method == "plain" else THREADS) as executor:
        if method == "plain":
            plain = plain_sampler(field, space, random, executor)
            return Calibration(sample_until(plain, goal, precision, most), method, plain.simulations, settings)
        sampler = ImportanceSampler(field, space, random, executor)
        tail = sample_until(sampler, goal, precision, most)
    return Calibration(tail, method, sampler.simulations, settings, sampler.mean_weight)
