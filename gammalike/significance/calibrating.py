"""Simulates a search, or a user's statistic, to make its `Calibration`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.executor import IN_LINE, THREADS, executor_for
from gammalike.fitting.allowance import allowing_in_search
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
from gammalike.fitting.problem import Problem, check_hypothesis
from gammalike.fitting.statistic import ZETA, Statistic
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.prediction import generator, require_data_and_model
from gammalike.models.model import Model
from gammalike.models.shapes import Shape
from gammalike.models.sources import Source
from gammalike.parallel import serial_blas
from gammalike.progress import track
from gammalike.significance.calibration import Calibration
from gammalike.significance.nulls.cells import NullField
from gammalike.significance.nulls.sampling import ImportanceSampler, plain_sampler
from gammalike.significance.nulls.space import Space
from gammalike.significance.nulls.tile import NullTile
from gammalike.significance.settings import Settings
from gammalike.significance.sigma import from_sigma
from gammalike.significance.tail import NullSampler, PlainSampler, Tail, error_down_to, sample_until
from gammalike.sky.values import Array, count, positive, probability

MAX_SIMULATIONS = 100_000_000
DEFAULT_MOST = {"importance": 20_000, "plain": 100_000}
_USUAL_PLAIN = 1000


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
    systematics: bool | None = None,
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
    systematics
        As in `fit`.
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
            Design(allowing_in_search(data, model, refit, systematics)),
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


def statistic_sampler(
    simulate: Callable[[Any], Any], statistic: Callable[[Any], float], random: np.random.Generator
) -> NullSampler:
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


def null_field(likelihood: SkyLikelihood, values: Array, space: Space) -> NullField:
    tests = [Source("test", shape, spectrum) for shape, spectra in space.variants for spectrum in spectra]
    return NullField(likelihood, values, max(image_width(likelihood.design, test) for test in tests))


def _require_faint_fluxes(field: NullField, space: Space) -> None:
    """Simulated peaks are picked by their TS, which is a guide only if the prior allows the fluxes of noise."""
    if (prior := space.statistic.flux) is None:
        return
    tiles = space.tiles()
    tile = NullTile(field, space, tiles[len(tiles) // 2], alone=False)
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
    design: Design,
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
    space = Space.of_map(targets, shape, [probe_spectrum(design.data, index) for index in settings.indices], statistic)
    field = null_field(*fit_null(design, model, settings.refit), space)
    settings = settings.with_photons(field.means.sum())
    _require_faint_fluxes(field, space)
    with executor_for(scheduler, IN_LINE if method == "plain" else THREADS) as executor:
        if method == "plain":
            plain = plain_sampler(field, space, random, executor)
            return Calibration(sample_until(plain, goal, precision, most), method, plain.simulations, settings)
        sampler = ImportanceSampler(field, space, random, executor)
        tail = sample_until(sampler, goal, precision, most)
    return Calibration(tail, method, sampler.simulations, settings, sampler.mean_weight)
