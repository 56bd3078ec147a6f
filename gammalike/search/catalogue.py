"""Searching a field for sources."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from astropy.io import fits
from astropy.table import Table

from gammalike.fitting.best_fit import fit_with, row_of
from gammalike.fitting.mapper import Mapper, check_indices, check_refit, targets_in
from gammalike.fitting.maps import TSMap
from gammalike.fitting.position import regions_and_flags
from gammalike.fitting.refit import Refitter
from gammalike.fitting.table import ellipse_columns, read_source_table, source_table, summary
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.prediction import generator, require_data_and_model
from gammalike.models.model import Model
from gammalike.models.sources import SearchRegion
from gammalike.parallel import serial_blas
from gammalike.progress import track
from gammalike.search.finder import Finder, designation
from gammalike.sky.directions import as_radec
from gammalike.sky.values import number, positive
from gammalike.storage import Saved, table_hdu

SEARCH_INDICES = (1.5, 2.3, 3.5)
SUMMARY_COLUMNS = ("name", "ra", "dec", "r95", "flux", "flux_error", "index", "index_error", "ts", "flags")


@dataclass(frozen=True, eq=False, repr=False)
class Search(Saved, kind="search"):
    """The result of `find_sources`.

    Attributes
    ----------
    table
        The new sources, highest TS first.
    model
        The refitted model with them. Their positions are fixed, and their fluxes and indices free.
    ts_map
        Before any source was added.
    flags
        Those of the final fit, and "search_unfinished" if peaks remained after the last round allowed.
    """

    table: Table
    model: Model
    log_likelihood: float
    ts_map: TSMap
    min_ts: float
    flags: tuple[str, ...]

    def plot(self, ax: Any = None) -> Any:
        """Draw the TS map with the new sources numbered as in the table. Returns the axes."""
        return self.ts_map.plot(ax, sources=self.table)

    def __repr__(self) -> str:
        lines = [f"{len(self.table)} new source{'' if len(self.table) == 1 else 's'} with TS above {self.min_ts:g}"]
        if len(self.table):
            lines.append(summary(self.table, SUMMARY_COLUMNS))
        return "\n".join(lines + [f"Flag: {flag}" for flag in self.flags])

    def to_hdus(self) -> tuple[list[Any], dict[str, Any]]:
        maps, map_record = self.ts_map.to_hdus()
        record = {"model": self.model.to_record(), "log_likelihood": self.log_likelihood, "min_ts": self.min_ts}
        record |= {"flags": self.flags, "ts_map": map_record}
        return [table_hdu(self.table, "SOURCES"), *maps], record

    @classmethod
    def from_hdus(cls, hdus: fits.HDUList, record: dict[str, Any]) -> Self:
        return cls(
            read_source_table(hdus["SOURCES"]),
            Model.from_record(record["model"]),
            record["log_likelihood"],
            TSMap.from_hdus(hdus, record["ts_map"]),
            record["min_ts"],
            tuple(record["flags"]),
        )


@serial_blas
def find_sources(
    data: Dataset,
    model: Model,
    *,
    min_ts: float = 25.0,
    index: float | Sequence[float] = SEARCH_INDICES,
    refit: str = "norms",
    region: Any = None,
    seed: int | None = None,
) -> Search:
    """Find the point sources that `model` lacks.

    Parameters
    ----------
    min_ts
        The lowest TS to keep, after the position and index are fitted.
    index, refit, region
        The settings of the search maps; see `ts_map`.
    seed
        The search draws no random numbers, so this has no effect on it.
    """
    require_data_and_model(data, model)
    indices, refit, min_ts = check_indices(index), check_refit(refit), positive(min_ts, "", "min_ts")
    generator(seed)
    mapper = Mapper(Folder(data), targets_in(data, region))
    searched = SearchRegion()
    if isinstance(region, tuple | list) and len(region) == 2:
        searched = SearchRegion(*as_radec(region[0]), number(region[1], "deg", "radius"))
    finder = Finder(mapper, model, indices, refit, min_ts, searched)

    first, finished = finder.run()
    table, final, log_likelihood, fit_flags = _measure(finder, finder.settle())
    return Search(
        table,
        final,
        log_likelihood,
        TSMap.from_layers(first, mapper, refit),
        min_ts,
        (*fit_flags, *(() if finished else ("search_unfinished",))),
    )


def _measure(finder: Finder, summits: dict[str, Any]) -> tuple[Table, Model, float, list[str]]:
    """Fit everything jointly with the positions free, then fix them and name the sources."""
    folder = finder.folder
    while True:
        result = fit_with(folder, finder.model)
        finder.model = result.model
        refitter = Refitter(folder, finder.pinned())
        strengths = {name: refitter.ts(name) for name in finder.found}
        if min(strengths.values(), default=finder.min_ts) >= finder.min_ts:
            break
        finder.drop([min(strengths, key=strengths.__getitem__)])
    rows: dict[str, dict[str, Any]] = {}
    for name, ts in track(strengths.items(), "Measuring", len(strengths)):
        inner, outer, flags = regions_and_flags(folder, result, name, ts, summits[name])
        rows[name] = row_of(folder, result, name, ts, *flags) | ellipse_columns(inner, outer)

    model = refitter.model.without(*rows)
    ranked = sorted(rows, key=lambda name: -rows[name]["ts"])
    for name in ranked:
        source = refitter.model.source(name)
        rows[name]["name"] = designation(source, set(model.names))
        model = model.with_sources(replace(source, name=rows[name]["name"]))
    split = (flag.rpartition(": ") for flag in result.flags)
    flags = [(rows[owner]["name"] if owner in rows else owner) + colon + flag for owner, colon, flag in split]
    return source_table([rows[name] for name in ranked]), model, result.log_likelihood, flags
