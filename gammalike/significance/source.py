"""The significance of one source in a model."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.allowance import allowing_for_source
from gammalike.fitting.disks import DiskSearch
from gammalike.fitting.integrals.source_priors import SCALES, useful_range
from gammalike.fitting.mapper import POINT, limited_region, search_grid, targets_in
from gammalike.fitting.problem import Peak, Problem
from gammalike.fitting.refit import Refitter
from gammalike.fitting.statistic import TS_STATISTIC
from gammalike.fitting.testable import require_testable
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.prediction import generator, require_data_and_model
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter, norm_of
from gammalike.models.shapes import Disk, Shape, Template
from gammalike.models.sources import SearchRegion, Source
from gammalike.models.spectra import Spectrum
from gammalike.parallel import serial_blas
from gammalike.significance.calibrating import DEFAULT_MOST, calibrate_map, null_field
from gammalike.significance.calibration import Calibration, require_calibration
from gammalike.significance.extended import DiskSignificance
from gammalike.significance.methods import ZERO_TS, check_method, closed_form, settle
from gammalike.significance.nesting import nest
from gammalike.significance.nulls.sampling import ImportanceSampler
from gammalike.significance.nulls.space import Space
from gammalike.significance.peaks import search_ts
from gammalike.significance.regularity import Choice, choose
from gammalike.significance.result import Significance
from gammalike.significance.settings import Settings
from gammalike.significance.tail import error_at, sample_until
from gammalike.sky.values import probability

# Grid points for each free shape parameter of a source at a known position, by how many there are.
_GRID_POINTS = {1: 61, 2: 21, 3: 9}


@serial_blas
def source_significance(
    data: Dataset,
    model: Model,
    name: str,
    *,
    method: str = "auto",
    precision: float = 0.1,
    calibration: Calibration | None = None,
    seed: int | np.random.Generator | None = None,
    systematics: bool | None = None,
) -> Significance:
    """The chance that noise would give a source this significant, by the cheapest method that is valid.

    If its position was searched for, was fitted or is free, the TS is the search map's and the p-value is global.
    Its normalisation is always refitted.

    Parameters
    ----------
    method
        "auto", or "wilks", "chernoff", "simulation" or "catalog" to force one.
    precision
        The relative error of a simulated p-value.
    calibration
        One that was made for the same search, to use in place of new simulations.
    systematics
        As in `fit`.
    """
    require_data_and_model(data, model)
    method, precision, random = check_method(method), probability(precision, "precision"), generator(seed)
    require_calibration(calibration)
    data = allowing_for_source(data, model, name, systematics)
    return significance_of(data, model, name, method, precision, calibration, random)


def significance_of(
    data: Dataset,
    model: Model,
    name: str,
    method: str,
    precision: float,
    calibration: Calibration | None,
    random: np.random.Generator,
) -> Significance:
    """`source_significance` for valid arguments, with any correction that the data have."""
    problem, source = Problem(data), model.source(name)
    norm = model.parameters[source.norm_name]
    require_testable(problem.design, model, source)
    if calibration is not None and not source.position_from_data:
        raise InputError(f"The position of {name!r} was not searched for, so a map's calibration does not apply to it.")
    model = model.with_parameters({source.norm_name: replace(norm, free=True, min=0.0, max=None)})
    best = problem.peak(model)
    fitted = problem.objective(best.model)
    fitted.require_possible(fitted.start)
    refitter = Refitter(problem.design, best.model)
    nulls = [best.model.without(name), *([model.without(name)] if refitter.is_simple else [])]
    null = Problem(data, refitter).peak(*nulls)
    ts = 2 * (best.log_likelihood - null.log_likelihood)
    ts = ts if ts > ZERO_TS else 0.0

    scope = "global" if source.position_from_data else "local"
    if math.isinf(ts):
        return Significance(ts, -math.inf, 0.0, "simulation", "The null predicts nothing where photons lie.", scope)
    if source.position_from_data:
        choice = Choice("simulation", "The source's position comes from the data, and has no effect under the null.")
    else:
        choice = choose(problem, null, best, nest(problem, null, model))
    choice = settle(method, choice)
    if choice.method != "simulation":
        own = {key for key, one in model[name].parameters.items() if one.free and not one.link}
        result = closed_form(ts, choice, len(own | ({"ra", "dec"} if source.position_from_data else set())))
    elif ts == 0:
        result = Significance(ts, 0.0, 0.0, "simulation", choice.reason, scope)
    elif source.position_from_data:
        result = _global(problem, null, best, source, choice, precision, calibration, random)
    else:
        result = _local(problem, null, model.source(name), ts, choice, precision, random)
    return _with_null_described(result, model, source)


def _with_null_described(result: Significance, model: Model, source: Source) -> Significance:
    """Say what the null refits, and flag what the data chose but the test takes as given."""
    refitted = len(model.without(source.name).free_parameters)
    null = f"The null refits {refitted} parameter{'s' * (refitted > 1)}." if refitted else "The null is held fixed."
    given = [norm_of(emitter) for emitter in model if emitter.name != source.name]
    frozen = any(one.fitted and not one.free for one in given)
    if source.position_from_data:
        frozen |= _size_from_data(source) and not isinstance(source.shape, Disk)
    else:
        frozen |= any(one.fitted and not one.free for one in list(source.parameters.values())[1:])
    return replace(result, reason=f"{result.reason} {null}", flags=result.flags + ("frozen_after_fit",) * frozen)


def _global(
    problem: Problem,
    null: Peak,
    best: Peak,
    source: Source,
    choice: Choice,
    precision: float,
    calibration: Calibration | None,
    random: np.random.Generator,
) -> Significance:
    search = source.searched or SearchRegion(indices=source.search_indices(), refit="all")
    if calibration is not None and calibration.settings and search.refit == "all":
        # No map was searched, so any map that the calibration describes gives a valid statistic.
        search = replace(search, indices=calibration.settings.indices, refit=calibration.settings.refit)
    targets = _searched_targets(problem.data, source, search)
    disks, fitted = DiskSearch(problem.design, targets), best.model.source(source.name)
    if calibration is None and _size_from_data(source) and (radius := disks.radius_for(fitted)):
        extended = DiskSignificance(disks, search, random)
        found = extended.chance(
            problem.design, null.model, radius, extended.peak(problem.design, fitted, null.model, radius)
        )
        return replace(found, reason=f"{choice.reason} {found.reason}")
    # A search counts a disk that is smaller than any that it tried as a point.
    shape = POINT if _size_from_data(source) and source.searched and isinstance(source.shape, Disk) else source.shape
    settings = Settings.of(problem.data, targets, search.indices, search.refit, TS_STATISTIC)
    ts = search_ts(problem.design, targets, fitted, null.model, search, shape)
    if calibration is None:
        calibration = calibrate_map(
            problem.design, null.model, targets, settings, TS_STATISTIC, random, error_at(ts), precision, shape=shape
        )
    elif shape.size or isinstance(shape, Template) or disks.radius_for(fitted):
        raise InputError(f"The calibration is of a point source, but {source.name!r} is extended.")
    else:
        calibration.require_settings(settings)
    size = "".join(f", at a {key} of {one.value:.3g}°" for key, one in list(shape.parameters.items())[2:])
    return replace(
        calibration.p_value(ts), scope="global", reason=f"{choice.reason} The TS is its peak in {settings}{size}."
    )


def _size_from_data(source: Source) -> bool:
    return any(size.free or size.fitted for size in list(source.shape.parameters.values())[2:])


def _searched_targets(data: Dataset, source: Source, search: SearchRegion) -> Targets:
    grid = search_grid(data)
    if source.searched:
        return targets_in(data, search.region(grid.shape), grid)
    return targets_in(data, limited_region(grid, source), grid)


def _local(
    problem: Problem,
    null: Peak,
    source: Source,
    ts: float,
    choice: Choice,
    precision: float,
    random: np.random.Generator,
) -> Significance:
    space = Space.at(source.shape.vector, _variants(problem.data, source))
    likelihood = SkyLikelihood(problem.design, null.model)
    sampler = ImportanceSampler(null_field(likelihood, likelihood.start, space), space, random)
    # A TS that few photons can reach exactly must count as reached, whatever the rounding in either computation.
    level = ts * (1 - 1e-3)
    log_p, error, flags = sample_until(sampler, error_at(level), precision, DEFAULT_MOST["importance"]).chance(level)
    return Significance(ts, log_p, float(error), "simulation", choice.reason, "local", flags, sampler.simulations)


def _variants(data: Dataset, source: Source) -> list[tuple[Shape, list[Spectrum]]]:
    """The source on a grid over its free shape parameters, fine enough to stand for a fit of them."""
    free = {key: one for key, one in list(source.parameters.items())[1:] if one.free and not one.link}
    points, grids = _GRID_POINTS.get(len(free), 6), {}
    for key, parameter in free.items():
        low, high = np.clip(parameter.limits, *useful_range(data, key))
        spaced: Any = np.geomspace if key in SCALES else np.linspace
        grids[key] = [
            Parameter(float(value), False)
            for value in spaced(low, high, min(points, 14) if key in source.shape.parameters else points)
        ]

    def on_grid(part: Any) -> list[Any]:
        keys = [key for key in grids if key in part.parameters]
        return [
            part.with_parameters(dict(zip(keys, values, strict=True)))
            for values in product(*(grids[key] for key in keys))
        ]

    return [(shape, on_grid(source.spectrum)) for shape in on_grid(source.shape)]
