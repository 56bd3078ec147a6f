"""Searching a field for sources."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.allowance import allowing_in_search, wanted
from gammalike.fitting.mapper import Mapper, check_indices, check_refit, targets_in
from gammalike.fitting.maps import TSMap
from gammalike.fitting.model_error import Systematics
from gammalike.fitting.problem import Problem
from gammalike.fitting.statistic import LABELS, ZETA, Statistic
from gammalike.fitting.statistic_map import StatisticMap
from gammalike.fitting.table import SourceTable, summary
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.prediction import generator, recorded, require_data_and_model
from gammalike.models.model import Model
from gammalike.models.sources import SearchRegion
from gammalike.parallel import serial_blas
from gammalike.search.association import open_catalogues, with_counterparts
from gammalike.search.deficits import are_too_many, negative_peaks
from gammalike.search.finder import Finder
from gammalike.search.names import with_final_names
from gammalike.search.vetting import ExtendedTest, is_detection, measure_found
from gammalike.significance.calibrating import calibrate_map
from gammalike.significance.calibration import Calibration, require_calibration
from gammalike.significance.extended import DiskSignificance
from gammalike.significance.result import Significance
from gammalike.significance.settings import Settings
from gammalike.significance.sigma import from_sigma
from gammalike.significance.tail import Tail, error_at, error_down_to
from gammalike.sky.values import positive, probability
from gammalike.storage import Saved

SUMMARY_COLUMNS = (
    "name",
    "ra",
    "dec",
    "r95",
    "radius",
    "spectrum_type",
    "flux",
    "flux_error",
    "index",
    "index_error",
    "ts",
    "ts_statistical",
    "sigma_global",
    "log_bayes_factor",
    "plr",
    "counterpart",
    "flags",
)

# The calibration's relative error, down to the chance of this sigma or of the false-alarm threshold.
_PRECISION, _DOWN_TO_SIGMA, _THRESHOLD_PRECISION = 0.15, 3.0, 0.05
_BEYOND_DOUBT = 80.0


@dataclass(frozen=True, eq=False, repr=False)
class Search(Saved, kind="search"):
    """The result of `find_sources`.

    Attributes
    ----------
    table
        The new sources, strongest first.
    model
        The refitted model with them. Their positions are fixed, and their fluxes and indices free.
    ts_map
        Before any source was added. So is `statistic_map`, which is None in a search by TS.
    min_ts, false_alarm
        The threshold. With a false-alarm probability, `min_ts` is the `ts_search` that corresponds to it.
    calibration
        What `p_global` comes from; None if no source needed one.
    flags
        Those of the final fit, and "search_unfinished" if peaks remained after the last round allowed.
        "<source>: not_measured" marks one that is in the model but not in the table, since the field cannot measure it.
    systematics
        What was learnt of the model's errors; None if it was taken as exact.
    negative_peaks
        How many deficits pass the threshold. If noise cannot explain them, that is also a flag.
    """

    table: SourceTable
    model: Model
    log_likelihood: float
    ts_map: TSMap
    min_ts: float
    false_alarm: float | None
    calibration: Calibration | None
    flags: tuple[str, ...]
    statistic_map: StatisticMap | None = None
    seed: int | None = None
    systematics: Systematics | None = None
    negative_peaks: int | None = None

    pictured: ClassVar = True
    shown_columns: ClassVar = SUMMARY_COLUMNS
    extensions: ClassVar = {"table": "SOURCES", "ts_map": "", "calibration": "", "statistic_map": ""}

    @property
    def statistic(self) -> str:
        """What `ts_search` is a value of."""
        return self.statistic_map.statistic if self.statistic_map else "ts"

    def plot(self, ax: Any = None) -> Any:
        """Draw the search map with the new sources numbered as in the table. Returns the axes."""
        return (self.statistic_map or self.ts_map).plot(ax, sources=self.table)

    @property
    def status(self) -> str:
        """One line that says what was found, above which threshold."""
        found = f"{len(self.table)} new source{'' if len(self.table) == 1 else 's'}"
        if self.false_alarm is None:
            ranked = "" if self.statistic == "ts" else f", ranked and calibrated by {LABELS[self.statistic]}"
            return f"{found} with TS above {self.min_ts:g}{ranked}"
        level = f"a search {LABELS[self.statistic]} above {self.min_ts:.1f}"
        return f"{found} with a global p below {self.false_alarm:g} ({level})"

    @property
    def notes(self) -> list[str]:
        """What the search found out about the model."""
        notes = [repr(self.systematics)] if self.systematics else []
        if self.negative_peaks is not None:
            notes.append(f"Negative peaks beyond the threshold: {self.negative_peaks}")
        return notes

    def __repr__(self) -> str:
        lines = [self.status]
        if len(self.table):
            lines.append(summary(self.table, SUMMARY_COLUMNS))
        return "\n".join(lines + self.notes + [f"Flag: {flag}" for flag in self.flags])


@serial_blas
def find_sources(
    data: Dataset,
    model: Model,
    *,
    min_ts: float | None = None,
    false_alarm: float | None = None,
    index: float | Sequence[float] | None = None,
    refit: str | None = None,
    region: Any = None,
    statistic: str | None = None,
    flux: Any = None,
    zeta: float = ZETA,
    calibration: Calibration | None = None,
    significance: bool = True,
    counterparts: Any = None,
    seed: int | None = None,
    systematics: bool | None = None,
) -> Search:
    """Find the sources that `model` lacks, each with the chance that noise alone would give it.

    Parameters
    ----------
    min_ts
        The lowest TS to keep, after the position and index are fitted; 25 by default.
    false_alarm
        In place of `min_ts`: the chance of reporting any source in a field that has none.
    index, refit, region
        The settings of the search maps; see `ts_map`. By default the calibration's, if one is given, or else
        indices 1.5, 2.3 and 3.5 with "norms".
    statistic
        "ts" (the default), "evidence" or "plr": what the search maps show. `ts_search`, `p_global`, `false_alarm`
        and the table's order then refer to it.
    flux, zeta
        For those maps; see `evidence_map` and `plr_map`.
    calibration
        One made for the same data and settings, to use in place of new simulations.
    significance
        False saves their time, and leaves `ts_search`, the global p-values, `log_bayes_factor` and `plr` empty.
    counterparts
        Catalogues to `associate` the sources with, by name or file. By default those of the configuration.
    seed
        For those simulations.
    systematics
        As in `fit`.
    """
    require_data_and_model(data, model)
    if min_ts is not None and false_alarm is not None:
        raise InputError("Give min_ts or false_alarm, not both.")
    if not significance and (false_alarm is not None or calibration is not None):
        raise InputError("false_alarm and calibration need the significances, so do not switch those off.")
    require_calibration(calibration)
    catalogues = open_catalogues(data.catalogues if counterparts is None else counterparts)
    usual = (calibration and calibration.settings) or SearchRegion()
    indices, refit = check_indices(usual.indices if index is None else index), check_refit(refit or usual.refit)
    chosen = Statistic.of(data, statistic or (calibration and calibration.statistic) or "ts", flux, zeta, refit)
    if not significance and chosen.name != "ts":
        raise InputError(f"A search by {LABELS[chosen.name]} needs the significances, so do not switch those off.")
    random, targets = generator(seed), targets_in(data, region)
    systematics = wanted(data, systematics) and refit != "none"
    mapper = Mapper(Design(allowing_in_search(data, model, "all", systematics)), targets, statistic=chosen)
    searched, settings = SearchRegion.of(region, indices, refit), Settings.of(data, targets, indices, refit, chosen)
    if calibration is not None:
        calibration.require_settings(settings)

    def calibrated(design: Design, null: Model, goal: Callable[[Tail], float], precision: float) -> Calibration:
        return calibration or calibrate_map(design, null, targets, settings, chosen, random, goal, precision)

    if false_alarm is None:
        threshold = positive(25.0 if min_ts is None else min_ts, "", "min_ts")
    elif not settings.photons:
        false_alarm, threshold = probability(false_alarm, "false_alarm"), math.inf
    else:
        log_p = math.log(false_alarm := probability(false_alarm, "false_alarm"))
        calibration = calibrated(
            mapper.design, model, lambda tail: error_at(tail.threshold(log_p))(tail), _THRESHOLD_PRECISION
        )
        threshold = calibration.threshold(false_alarm=false_alarm)
    finder = Finder(mapper, model, searched, threshold, on_map=false_alarm is not None, systematics=systematics)
    first, finished = finder.run()
    disks = DiskSignificance(finder.disks, searched, random) if chosen.name == "ts" else None
    extended = ExtendedTest(disks, false_alarm or 1.0) if disks else None
    result, rows = measure_found(finder, on_map=false_alarm is not None, with_peaks=significance, extended=extended)

    final, design, deficits = finder.pinned(), finder.design, None
    unlisted = [name for name, row in rows.items() if not is_detection(finder, row)]
    flags = [
        *result.flags,
        *(f"{name}: not_measured" for name in unlisted),
        *([] if finished else ["search_unfinished"]),
    ]
    if rows and significance:
        weakest = min(row["ts_search"] for row in rows.values())
        null = _without_doubtful(finder, rows, max(_BEYOND_DOUBT * chosen.per_ts, weakest))
        calibration = calibrated(design, null, error_down_to(from_sigma(_DOWN_TO_SIGMA)), _PRECISION)
        for name, row in rows.items():
            radius, peak = finder.disks.radius_for(final.source(name)), row["ts_search"]
            _add_chance(
                row, disks.chance(design, null, radius, peak) if disks and radius else calibration.p_value(peak)
            )
        level = threshold if false_alarm or chosen.name == "ts" else weakest
        if systematics and math.isfinite(level):
            deficits = negative_peaks(mapper.on(design), final, indices, level, random)
            flags += ["negative_peaks"] if are_too_many(deficits, calibration, level) else []
    learnt = Systematics.of(design.data, final) if systematics else None
    table, final, flags = with_final_names(
        final, rows, flags, "ts" if chosen.name == "ts" else "ts_search", data.energy_range
    )
    table = with_counterparts(table[~np.isin(table["name"], [rows[name]["name"] for name in unlisted])], catalogues)
    if learnt:
        names = (rows[name]["name"] if name in rows else name for name in learnt.images)
        learnt = replace(learnt, images=tuple(name for name in names if name in final))
    tsmap = TSMap.from_layers(first, mapper, refit)
    if systematics:
        tsmap = replace(tsmap, systematics=Systematics.of(mapper.design.data, tsmap.model))
    other = None if chosen.name == "ts" else StatisticMap.from_layers(first, mapper, refit)
    if other:
        table["ts_search"].description = f"highest {LABELS[chosen.name]} of the search map near the source"
    return Search(
        table,
        final,
        result.log_likelihood,
        tsmap,
        threshold,
        false_alarm,
        calibration,
        tuple(flags),
        other,
        recorded(seed),
        learnt,
        deficits,
    )


def _without_doubtful(finder: Finder, rows: dict[str, dict[str, Any]], height: float) -> Model:
    """Noise is judged against a null that lacks the sources up to this height, whose photons go to the background."""
    doubtful = (name for name, row in rows.items() if row["ts_search"] <= height)
    return Problem(finder.design.data).peak(finder.pinned().without(*doubtful)).model


def _add_chance(row: dict[str, Any], chance: Significance) -> None:
    row |= {"p_global": chance.p, "sigma_global": chance.sigma}
    row["flags"] = ",".join(filter(None, [row["flags"], *(f"p_{flag}" for flag in chance.flags)]))
