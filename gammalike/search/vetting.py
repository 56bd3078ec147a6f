"""Tests each source of a search against the threshold, and describes those that pass."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from gammalike.fitting.best_fit import Fit, fit_with, row_of, with_statistical_ts
from gammalike.fitting.integrals.columns import BayesColumns
from gammalike.fitting.position import regions_and_flags
from gammalike.fitting.refit import Refitter
from gammalike.fitting.table import ellipse_columns
from gammalike.likelihood.poisson import image_width
from gammalike.models.shapes import Disk
from gammalike.parallel import tracked_map
from gammalike.search.finder import Finder
from gammalike.significance.extended import DiskSignificance
from gammalike.significance.peaks import search_ts
from gammalike.sky.directions import separation


class Test(NamedTuple):
    ts: float
    ts_search: float
    null_height: float
    passes: bool


class ExtendedTest(NamedTuple):
    significance: DiskSignificance
    false_alarm: float
    """What a disk's p-value must be below, in a search with a threshold on the map."""


def vet(finder: Finder, *, on_map: bool) -> dict[str, Test]:
    """Drop sources until all pass, and return their tests."""
    while True:
        tests = _tests(finder, on_map, on_map, None)
        if not _drop_failed(finder, tests):
            return tests


def measure_found(
    finder: Finder,
    *,
    on_map: bool,
    with_peaks: bool = True,
    with_bayes: bool = True,
    reported: Collection[str] | None = None,
    extended: ExtendedTest | None = None,
) -> tuple[Fit, dict[str, dict[str, Any]]]:
    """Fit everything jointly with the positions free, and describe each source that still passes.

    If only some are to be `reported`, the data are a tile, which is mapped only round its sources.
    """
    design, targets, optima = finder.design, finder.mapper.targets, finder.settle(reported)
    while True:
        result = fit_with(design, finder.model)
        finder.model = result.model
        tests = _tests(finder, on_map, with_peaks, extended)
        if not _drop_failed(finder, tests):
            break

    bayes = BayesColumns(Refitter(design, finder.pinned())) if with_peaks and with_bayes else None
    moving = Refitter(design, result.model)
    wanted = [name for name in tests if name in optima]

    def measure(name: str) -> dict[str, Any]:
        (ts, peak, null_height, _), shape = tests[name], result.model.source(name).shape
        inner, outer, flags = regions_and_flags(moving, result, name, ts, optima[name])
        if reported is None and separation(targets.vectors, shape.vector).min() > targets.grid.pixel_size:
            flags.append("outside_search_region")
        if isinstance(shape, Disk):
            flags.append("extended")
        row = row_of(design, result, name, ts, *flags) | ellipse_columns(inner, outer) | {"ts_search": peak}
        return row | bayes.of(name, null_height) if bayes else row

    rows = with_statistical_ts(design, finder.pinned(), tracked_map(measure, wanted, "Measuring"))
    return result, dict(zip(wanted, rows, strict=True))


def is_detection(finder: Finder, row: dict[str, Any]) -> bool:
    """Whether the field measures a found source. One that it does not stays in the model, but is not listed."""
    source, views = finder.model.source(row["name"]), finder.design.instrument.views
    undetermined = {f"{key}_degenerate" for key in (next(iter(source.parameters)), "ra", "dec")}
    gap = min(
        separation(view.grid.centres[view.used], source.shape.vector).min() - 2 * view.grid.pixel_size
        for view in views
        if view.used.any()
    )
    return undetermined.isdisjoint(row["flags"].split(",")) and gap < image_width(finder.design, source)


def _tests(finder: Finder, on_map: bool, with_peaks: bool, extended: ExtendedTest | None) -> dict[str, Test]:
    refitter, mapper = Refitter(finder.design, finder.pinned()), finder.mapper

    def test(name: str) -> Test:
        null, source = refitter.refit(refitter.model.without(name)), refitter.model.source(name)
        design, ts, peak = null.likelihood.design, refitter.ts_against(null), math.nan
        if with_peaks and extended and (radius := finder.disks.radius_for(source)):
            peak = extended.significance.peak(design, source, null.part, radius)
            if on_map:
                chance = extended.significance.chance(finder.design, null.model, radius, peak)
                return Test(ts, peak, null.log_likelihood, chance.p <= extended.false_alarm)
        elif with_peaks:
            peak = search_ts(design, mapper.targets, source, null.part, finder.searched, statistic=mapper.statistic)
        return Test(ts, peak, null.log_likelihood, (peak if on_map else ts) >= finder.threshold)

    # Disks may need simulations, which must draw their numbers in a fixed order.
    disks = [name for name in finder.found if refitter.model.source(name).shape.size]
    points = [name for name in finder.found if name not in disks]
    tests = dict(zip([*disks, *points], [*map(test, disks), *tracked_map(test, points, "Source TS")], strict=True))
    return {name: tests[name] for name in finder.found}


def _drop_failed(finder: Finder, tests: dict[str, Test]) -> bool:
    return finder.drop_weakest({name: test.ts for name, test in tests.items() if not test.passes}, math.inf)
