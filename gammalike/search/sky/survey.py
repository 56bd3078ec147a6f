"""From the photons of the whole sky to a catalogue."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError, unknown
from gammalike.executor import Executor, executor_for
from gammalike.fitting.mapper import check_indices
from gammalike.likelihood.prediction import generator, recorded
from gammalike.likelihood.sparse.all_sky import AllSky
from gammalike.likelihood.sparse.pixels import CELL_ORDER, grid_of, pixel_count
from gammalike.likelihood.sparse.simulation import require_sky
from gammalike.measure.flux_points import BRIEF_COLUMNS
from gammalike.measure.tables import styled
from gammalike.models.model import Model
from gammalike.models.sources import SEARCH_INDICES
from gammalike.parallel import serial_blas
from gammalike.search.association import open_catalogues, with_counterparts
from gammalike.search.names import with_final_names
from gammalike.search.sky.candidates import directions, measuring_task, merged, worth_measuring
from gammalike.search.sky.images import counts_image, model_image
from gammalike.search.sky.pieces import Piece, Pieces
from gammalike.search.sky.result import SkySearch, chance_columns
from gammalike.search.sky.tile_search import Survey, calibrate_batch, measure_tile, search_tile
from gammalike.search.sky.tiles import NSIDES, Tile, tiles_of, usual_nside
from gammalike.significance.false_sources import BATCHES, expected_peaks
from gammalike.significance.tail import Tail
from gammalike.sky.directions import frame_name
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array, positive, probability
from gammalike.storage import PathLike

FALSE_DISCOVERY = 0.01
MOST_FALSE = 5000
# The median index of the sources in the LAT's catalogues above 10 and 50 GeV.
_HARD_BAND, _TYPICAL_INDICES = (1e4, 5e4), (2.6, 3.2)
# Candidates go down to the threshold that the most sources conceivable would set.
_PHOTONS_PER_SOURCE, _CONCEIVABLE = 30, (1000, 20_000)
# A peak can rise by about this much when its neighbours in other tiles join the model.
_ROOM = 1.0


@serial_blas
def search_sky(
    sky: AllSky,
    *,
    false_discovery: float | None = None,
    min_ts: float | None = None,
    index: float | Sequence[float] | None = None,
    tile_nside: int | None = None,
    tile_frame: str = "galactic",
    counterparts: Any = None,
    scheduler: Any = None,
    workers: int | None = None,
    resume: PathLike | None = None,
    seed: int | None = None,
) -> SkySearch:
    """Find the sources of the whole sky, with a known number of false ones among them.

    Parameters
    ----------
    false_discovery
        The expected share of false sources in the catalogue; 0.01 by default.
    min_ts
        In its place, the lowest `ts_search` to keep.
    index
        The test source's index, or several. By default one that is typical of sources above 10 GeV, or for data that
        start lower 1.5, 2.3 and 3.5.
    tile_nside, tile_frame
        The HEALPix pixels that serve as tiles. By default the smallest that hold about 250 photons, down to nside 8.
    counterparts
        As in `find_sources`. They are looked up after the search.
    scheduler, workers
        The address or `Client` of a Dask cluster; or the number of local processes, by default one for each core.
    resume
        A folder in which finished pieces are kept. A call with the same data and options goes on from them.
    seed
        For the calibration.
    """
    plan = Plan(sky, false_discovery, min_ts, index, tile_nside, tile_frame)
    catalogues, random = open_catalogues(sky.catalogues if counterparts is None else counterparts), generator(seed)
    with executor_for(scheduler, workers=workers) as executor:
        survey, pieces = plan.start(sky, executor, resume, seed)
        found = plan.search(survey, pieces, plan.calibrate(survey, pieces, random))
    return replace(found, table=with_counterparts(found.table, catalogues), seed=recorded(seed))


class Plan:
    """The checked options of a search, and its steps."""

    def __init__(
        self, sky: AllSky, false_discovery: Any, min_ts: Any, index: Any, tile_nside: Any, tile_frame: Any
    ) -> None:
        require_sky(sky)
        if false_discovery is not None and min_ts is not None:
            raise InputError("Give false_discovery or min_ts, not both.")
        self.min_ts = None if min_ts is None else positive(min_ts, "", "min_ts")
        self.share = probability(FALSE_DISCOVERY if false_discovery is None else false_discovery, "false_discovery")
        self.indices = check_indices(_usual_indices(sky) if index is None else index)
        if tile_nside is not None and tile_nside not in NSIDES:
            raise unknown("tile_nside", tile_nside, map(str, NSIDES))
        self.nside, self.frame = int(tile_nside or usual_nside(sky)), frame_name(tile_frame)

    def start(
        self, sky: AllSky, executor: Executor, resume: PathLike | None, seed: Any, *, in_full: bool = True
    ) -> tuple[Survey, Pieces]:
        return Survey(sky, self.indices, in_full), Pieces(
            executor, resume, lambda: repr([sky.digest(), vars(self), seed])
        )

    def calibrate(self, survey: Survey, pieces: Pieces, random: np.random.Generator) -> Tail:
        seeds = {f"batch {number}": seed for number, seed in enumerate(random.integers(2**63, size=BATCHES).tolist())}
        return expected_peaks(pieces.run("Null simulations", calibrate_batch, survey, seeds), len(self.indices))

    def search(self, survey: Survey, pieces: Pieces, noise: Tail) -> SkySearch:
        sky, floor = survey.sky, self._floor(survey.sky, noise)
        tiles = tiles_of(sky, self.nside, self.frame, 1.3 * survey.reach)
        searched = pieces.run("Searching tiles", search_tile, survey, {tile.name: (tile, floor) for tile in tiles})
        candidates = merged(tiles, searched)
        heights = np.array([one.ts_search for one in candidates])
        threshold = self._threshold(noise, heights, floor)

        kept = worth_measuring(candidates, threshold - _ROOM)
        norms, vectors = (
            {tile.name: piece["norms"] for tile, piece in zip(tiles, searched, strict=True)},
            directions(kept),
        )
        tasks = {t.name: measuring_task(t, kept, vectors, threshold, norms[t.name], survey.reach) for t in tiles}
        tasks = {name: task for name, task in sorted(tasks.items(), key=lambda pair: -len(pair[1].free)) if task.own}
        measured = pieces.run("Measuring sources", measure_tile, survey, tasks)
        norms |= {name: piece["norms"] for name, piece in zip(tasks, measured, strict=True)}

        rows = [row for piece in measured for row in piece["rows"]]
        # With fewer sources than there were candidates, fewer false ones are allowed.
        threshold = self._threshold(noise, np.array([row["ts_search"] for row in rows]), threshold)
        final = {row["name"]: chance_columns(noise, row) for row in rows if row["ts_search"] >= threshold}
        sources = (source for piece in measured for source in Model.from_record(piece["sources"]))
        table, model, _ = with_final_names(
            Model(one for one in sources if one.name in final), final, (), "ts_search", sky.energy_range
        )
        unfinished = (tile.name for tile, piece in zip(tiles, searched, strict=True) if not piece["finished"])
        counted = np.sort(np.r_[heights[heights < threshold], table["ts_search"]])
        spectra = {name: points for piece in measured for name, points in piece["spectra"].items() if name in final}
        return SkySearch(
            table=table,
            model=model,
            spectra=styled(
                Table(
                    [{"name": final[name]["name"]} | point for name in spectra for point in spectra[name]] or None,
                    names=("name", *BRIEF_COLUMNS),
                )
            ),
            ts_map=_whole_map(survey.order, tiles, searched),
            counts=counts_image(sky),
            predicted=model_image(sky, tiles, norms, model),
            threshold=threshold,
            false_discovery=None if self.min_ts else self.share,
            indices=self.indices,
            tiles=_tile_table(sky, tiles, norms),
            flags=(*sky.flags, *(f"{name}: search_unfinished" for name in unfinished)),
            data_summary=repr(sky),
            files=sky.files,
            seed=None,
            _noise=noise,
            _candidates=counted,
            _floor=floor,
        )

    def _floor(self, sky: AllSky, noise: Tail) -> float:
        conceivable = np.clip(len(sky.pixels) / _PHOTONS_PER_SOURCE, *_CONCEIVABLE)
        if self.min_ts is None:
            return max(noise.threshold(math.log(min(self.share * conceivable, MOST_FALSE))), 1.0)
        if (false := math.exp(noise.chance(self.min_ts).log_p)) > MOST_FALSE:
            raise InputError(
                f"A min_ts of {self.min_ts:g} would list {false:,.0f} false sources, above the limit of {MOST_FALSE:,}."
            )
        return max(self.min_ts - _ROOM, self.min_ts / 2)

    def _threshold(self, noise: Tail, heights: Array, lowest: float) -> float:
        """Benjamini and Hochberg's: the lowest level at which the expected false sources are the wanted share."""
        if self.min_ts is not None:
            return self.min_ts
        ranked = enumerate(np.sort(heights)[::-1].tolist(), start=1)
        found = max((rank for rank, ts in ranked if noise.chance(ts).log_p <= math.log(self.share * rank)), default=1)
        return max(noise.threshold(math.log(self.share * found)), lowest)


def _usual_indices(sky: AllSky) -> tuple[float, ...]:
    """Over a narrow band the PSF hardly changes, and more indices would add trials but no sensitivity."""
    if (lowest := sky.energy_range[0]) < 0.99 * _HARD_BAND[0]:
        return SEARCH_INDICES
    return (round(float(np.interp(math.log(lowest), np.log(_HARD_BAND), _TYPICAL_INDICES)), 1),)


def _whole_map(order: int, tiles: list[Tile], pieces: list[Piece]) -> SkyMap:
    image = np.full((pixel_count(CELL_ORDER), 4 ** (order - CELL_ORDER)), np.nan, np.float32)
    for tile, piece in zip(tiles, pieces, strict=True):
        image[tile.core] = piece.pop("ts")
    return SkyMap(image.ravel(), grid_of(order))


def _tile_table(sky: AllSky, tiles: list[Tile], norms: dict[str, dict[str, float]]) -> Table:
    photons = np.diff(sky.cell_starts)
    rows = [
        {"tile": tile.number, "glon": tile.glon, "glat": tile.glat, "photons": photons[tile.core].sum()}
        | {f"norm_{number}": norm for number, norm in enumerate(norms[tile.name].values(), start=1)}
        for tile in sorted(tiles, key=lambda tile: tile.number)
    ]
    table = Table(rows, units={"glon": "deg", "glat": "deg"})
    for number, name in enumerate(sky.diffuse, start=1):
        table[f"norm_{number}"].description = name
    return table
