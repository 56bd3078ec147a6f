"""Tests each source of a search against the threshold, and describes those that pass."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from gammalike.fitting.best_fit import Fit, fit_with, row_of
from gammalike.fitting.integrals.columns import BayesColumns
from gammalike.fitting.position import regions_and_flags
from gammalike.fitting.refit import Refitter
from gammalike.fitting.table import ellipse_columns
from gammalike.models.shapes import Disk
from gammalike.parallel import tracked_map
from gammalike.search.finder import Finder
from gammalike.significance.peaks import search_ts
from gammalike.sky.directions import separation


class Test(NamedTuple):
    ts: float
    ts_search: float
    null_height: float


def vet(finder: Finder, *, on_map: bool) -> dict[str, Test]:
    """Drop sources until all pass, and return their tests."""
    while True:
        tests = _tests(finder, with_peaks=on_map)
        if not _drop_failed(finder, tests, on_map):
            return tests


def measure_found(
    finder: Finder,
    *,
    on_map: bool,
    with_peaks: bool = True,
    with_bayes: bool = True,
    reported: Collection[str] | None = None,
) -> tuple[Fit, dict[str, dict[str, Any]]]:
    """Fit everything jointly with the positions free, and describe each source that still passes.

    If only some are to be `reported`, the data are a tile, which is mapped only round its sources.
    """
    design, targets, optima = finder.design, finder.mapper.targets, finder.settle(reported)
    while True:
        result = fit_with(design, finder.model)
        finder.model = result.model
        tests = _tests(finder, with_peaks)
        if not _drop_failed(finder, tests, on_map):
            break

    bayes = BayesColumns(Refitter(design, finder.pinned())) if with_peaks and with_bayes else None
    moving = Refitter(design, result.model)
    wanted = [name for name in tests if name in optima]

    def measure(name: str) -> dict[str, Any]:
        (ts, peak, null_height), shape = tests[name], result.model.source(name).shape
        inner, outer, flags = regions_and_flags(moving, result, name, ts, optima[name])
        if reported is None and separation(targets.vectors, shape.vector).min() > targets.grid.pixel_size:
            flags.append("outside_search_region")
        if isinstance(shape, Disk):
            flags.append("extended")
        row = row_of(design, result, name, ts, *flags) | ellipse_columns(inner, outer) | {"ts_search": peak}
        return row | bayes.of(name, null_height) if bayes else row

    return result, dict(zip(wanted, tracked_map(measure, wanted, "Measuring"), strict=True))


def _tests(finder: Finder, with_peaks: bool) -> dict[str, Test]:
    refitter, mapper = Refitter(finder.design, finder.pinned()), finder.mapper

    def test(name: str) -> Test:
        null, source = refitter.refit(refitter.model.without(name)), refitter.model.source(name)
        peak = (
            search_ts(
                null.likelihood.design, mapper.targets, source, null.part, finder.searched, statistic=mapper.statistic
            )
            if with_peaks
            else math.nan
        )
        return Test(refitter.ts_against(null), peak, null.log_likelihood)

    return dict(zip(finder.found, tracked_map(test, finder.found, "Source TS"), strict=True))


def _drop_failed(finder: Finder, tests: dict[str, Test], on_map: bool) -> bool:
    heights = {name: test.ts_search if on_map else test.ts for name, test in tests.items()}
    return finder.drop_weakest(heights, finder.threshold)
