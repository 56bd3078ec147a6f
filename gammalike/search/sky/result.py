"""The catalogue of the whole sky."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from astropy.io import fits
from astropy.table import Table

from gammalike.fitting.table import SourceTable, summary
from gammalike.likelihood.sparse.pixels import grid_of, pixel_count
from gammalike.measure.tables import StyledTable
from gammalike.models.model import Model
from gammalike.search.catalogue import SUMMARY_COLUMNS
from gammalike.significance.sigma import to_p, to_sigma
from gammalike.significance.tail import Tail, tail_codec
from gammalike.sky.map_hdus import map_hdu, read_map
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array, number
from gammalike.storage import Codec, Saved, table_hdu

_SHOWN = 20


def chance_columns(noise: Tail, row: dict[str, Any]) -> dict[str, Any]:
    """A source's row with the chance of a higher false peak anywhere in the sky."""
    log_expected, _, flags = noise.chance(row["ts_search"])
    log_p = math.log(-math.expm1(-math.exp(log_expected))) if log_expected > -30 else log_expected
    every_flag = ",".join(filter(None, [row["flags"], *(f"p_{flag}" for flag in flags)]))
    return row | {"p_global": to_p(log_p), "sigma_global": to_sigma(log_p), "flags": every_flag}


def _write_nonzero(image: SkyMap, name: str) -> tuple[list[Any], Any]:
    """Most of a TS map of the whole sky is zero."""
    listed = np.flatnonzero(image.data != 0).astype(np.int32)
    table = Table({"pixel": listed, "ts": image.data[listed]})
    return [table_hdu(table, name)], {"extension": name, "order": (len(image.data) // 12).bit_length() // 2}


def _read_nonzero(hdus: fits.HDUList, entry: Any) -> SkyMap:
    image, listed = np.zeros(pixel_count(entry["order"]), np.float32), hdus[entry["extension"]].data
    image[listed["pixel"]] = listed["ts"]
    return SkyMap(image, grid_of(entry["order"]))


def _photons_plane(number: int) -> Codec:
    """The counts and the prediction share one extension, which `SkySearch._photons` makes."""

    def read(hdus: fits.HDUList, plane: int) -> SkyMap:
        planes, grid = read_map(hdus["PHOTONS"])
        return SkyMap(planes[plane], grid)

    return Codec(lambda image, name: ([], number), read)


@dataclass(frozen=True, eq=False, repr=False)
class SkySearch(Saved, kind="sky search"):
    """The result of `search_sky`.

    Attributes
    ----------
    table, model
        The sources, highest `ts_search` first.
    spectra
        Their flux points, as E² dN/dE with 95% limits, each with the rest of the model held.
    ts_map
        HEALPix, with no source in the model.
    counts, predicted
        Coarse maps of the photons and of the final model.
    threshold, false_discovery
        The lowest `ts_search` that is listed, and the share of false sources that set it, if one did.
    indices
        Of the test source.
    tiles
        Each one's centre, photons and diffuse normalisations.
    """

    table: SourceTable
    model: Model
    spectra: StyledTable
    ts_map: Annotated[SkyMap, Codec(_write_nonzero, _read_nonzero)]
    counts: Annotated[SkyMap, _photons_plane(0)]
    predicted: Annotated[SkyMap, _photons_plane(1)]
    threshold: float
    false_discovery: float | None
    indices: tuple[float, ...]
    tiles: Table
    flags: tuple[str, ...]
    data_summary: str
    files: tuple[str, ...]
    seed: int | None
    _noise: Annotated[Tail, tail_codec("peaks")]
    _candidates: Array
    _floor: float

    pictured: ClassVar = True
    shown_columns: ClassVar = SUMMARY_COLUMNS
    extensions: ClassVar = {
        "table": "SOURCES",
        "false_sources": "FALSE_SOURCES",
        "spectra": "SPECTRA",
        "tiles": "TILES",
        "_noise": "NOISE",
        "ts_map": "NONZERO_TS",
        "_photons": "PHOTONS",
    }

    def expected_false(self, threshold: float | None = None) -> float:
        """How many sources noise alone would put above a `ts_search`, by default the catalogue's threshold."""
        level = self.threshold if threshold is None else number(threshold, "", "threshold")
        return math.exp(self._noise.chance(level).log_p)

    @property
    def false_sources(self) -> Table:
        """Against the `threshold`: the `expected_false` sources with their `error`, and the sources `found`."""
        levels = np.union1d(
            np.arange(math.ceil(2 * self._floor) / 2, max(40, self.threshold + 10), 0.5), self.threshold
        )
        chances = [self._noise.chance(level) for level in levels]
        expected = np.exp([one.log_p for one in chances])
        columns = {"threshold": levels, "expected_false": expected}
        columns["error"] = expected * [one.relative_error for one in chances]
        table = Table(columns | {"found": len(self._candidates) - np.searchsorted(self._candidates, levels)})
        for name, display in {"threshold": "{:.2f}", "expected_false": "{:.3g}", "error": "{:.2g}"}.items():
            table[name].format = display
        return table

    def plot(self, ax: Any = None) -> Any:
        """Draw the TS map of the whole sky with the sources ringed. Returns the axes."""
        from gammalike.plots.whole_sky import draw_whole_sky

        return draw_whole_sky(self.ts_map, self.table, self.status, ax)

    def plot_false_sources(self, ax: Any = None) -> Any:
        """Draw the expected false sources and the sources found against the threshold. Returns the axes."""
        from gammalike.plots.whole_sky import draw_false_sources

        return draw_false_sources(self.false_sources, self.threshold, ax)

    @property
    def status(self) -> str:
        """One line that says what was found, above which threshold."""
        found = f"{len(self.table)} source{'s' * (len(self.table) != 1)} with ts_search above {self.threshold:.1f}"
        return f"{found}; noise alone would give {self.expected_false():.2g}"

    def __repr__(self) -> str:
        lines = [self.status]
        if len(self.table):
            lines.append(summary(self.table[:_SHOWN], SUMMARY_COLUMNS))
        lines += [f"and {len(self.table) - _SHOWN} more"] * (len(self.table) > _SHOWN)
        return "\n".join(lines + [f"Flag: {flag}" for flag in self.flags])

    @property
    def _photons(self) -> fits.BinTableHDU:
        return map_hdu(np.array([self.counts.data, self.predicted.data]), self.counts.grid, "PHOTONS")
