"""What a worker does: the finder of single fields, run on one tile."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gammalike.fitting.mapper import Mapper, fit_null, probe_spectrum
from gammalike.fitting.refit import Refitter
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import image_width
from gammalike.likelihood.sparse.all_sky import AllSky
from gammalike.likelihood.sparse.pixels import CELL_ORDER, children, grid_of, order_within, pixels_round
from gammalike.likelihood.sparse.region import Region
from gammalike.likelihood.sparse.scanner import Stencil, positive_ts
from gammalike.measure.flux_points import brief_spectrum
from gammalike.models.model import Model
from gammalike.models.sources import Background, SearchRegion, Source
from gammalike.search.finder import Finder
from gammalike.search.sky.pieces import Piece
from gammalike.search.sky.tiles import Tile
from gammalike.search.vetting import measure_found, vet
from gammalike.significance.false_sources import simulate_peaks
from gammalike.sky.directions import axes_at
from gammalike.sky.values import Array

FINEST_MAP = 10
# Sources in the model lower the map everywhere, but for a small fall in the backgrounds.
_COULD_RISE = 0.7
_RIM = np.array([[1, math.cos(angle), math.sin(angle)] for angle in np.arange(8) * math.pi / 4])


@dataclass(frozen=True)
class Survey:
    """What every piece of one search needs."""

    sky: AllSky
    indices: tuple[float, ...]
    in_full: bool = True
    """Whether each source gets its flux points, evidence and PLR."""

    @cached_property
    def stencils(self) -> list[Stencil]:
        instrument = self.sky.instrument
        return [Stencil.of(instrument, instrument.psf, probe_spectrum(self.sky, index)) for index in self.indices]

    @cached_property
    def order(self) -> int:
        """Of the search map, whose pixels are no wider than the sharpest test source."""
        sharpness = max(one.shares @ (1 / one.image.core) for one in self.stencils)
        return int(order_within(0.7 * sharpness**-0.5, CELL_ORDER, FINEST_MAP))

    @property
    def reach(self) -> float:
        """How far, in degrees, a test source's photons count."""
        return math.degrees(math.sqrt(max(one.cuts.max() for one in self.stencils)))

    @property
    def searched(self) -> SearchRegion:
        return SearchRegion(indices=self.indices, refit="none")

    def backgrounds(self) -> Model:
        return Model(Background(name) for name in self.sky.diffuse)

    def finder(self, design: Design, pixels: Array, model: Model, threshold: float) -> Finder:
        grid = grid_of(self.order, pixels)
        targets = Targets(grid, np.arange(grid.size), grid.centres, [], [])
        return Finder(Mapper(design, targets), model, self.searched, threshold, on_map=True)


def calibrate_batch(survey: Survey, seed: int) -> Piece:
    return simulate_peaks(survey.sky, survey.stencils, survey.order, seed)


def search_tile(survey: Survey, task: tuple[Tile, float]) -> Piece:
    """The core's TS map, and the candidates above a floor that lie in the core or touch it."""
    tile, floor = task
    design = Design(region := Region(survey.sky, tile.cells))
    image = np.zeros(len(tile.cells) << 2 * (survey.order - CELL_ORDER), np.float32)
    pixels, model = children(tile.cells, CELL_ORDER, survey.order), survey.backgrounds()
    if region.bins.size:
        likelihood, values = fit_null(design, model, "norms")
        likelihood.require_possible(values)
        model = likelihood.model_at(values)
        for stencil in survey.stencils:
            found, ts = positive_ts(region, stencil, likelihood.at(values).inverse, tile.cells, survey.order)
            np.maximum.at(image, np.searchsorted(pixels, found), ts.astype(np.float32))
    finished, candidates = True, []
    if (image >= floor).any():
        finder = survey.finder(design, pixels[image > _COULD_RISE * floor], model, floor)
        finished = finder.run()[1]
        heights = {name: test.ts_search for name, test in vet(finder, on_map=True).items()}
        candidates = [_candidate(design, tile, finder.model.source(name), ts) for name, ts in heights.items()]
        model = finder.model
    return {
        "ts": image.reshape(len(tile.cells), -1)[np.isin(tile.cells, tile.core)],
        "candidates": [one for one in candidates if one],
        "finished": finished,
        "norms": {one.name: one.parameters["norm"].value for one in model.backgrounds},
    }


def _candidate(design: Design, tile: Tile, source: Source, ts_search: float) -> dict[str, Any] | None:
    width = image_width(design, source)
    rim = _RIM * [1, math.radians(width), math.radians(width)] @ axes_at(source.shape.vector)
    owned = bool(tile.owns(source.shape.vector[None])[0])
    if not owned and not tile.owns(rim).any():
        return None
    record = Model([replace(source, name=f"#{tile.number}{source.name}")]).to_record()
    return {"source": record, "ts_search": ts_search, "width": width, "owned": owned}


class Measuring(NamedTuple):
    tile: Tile
    threshold: float
    norms: dict[str, float]
    own: list[str]
    """The names of the sources that it reports."""
    free: list[Source]
    fixed: list[Source]
    """Those beyond the margin whose photons reach it."""


def measure_tile(survey: Survey, task: Measuring) -> Piece:
    """The rows and the models of the tile's own sources that hold up beside all their neighbours."""
    design, names = Design(Region(survey.sky, task.tile.cells)), [source.name for source in task.free]
    model = Model([*(Background(name, norm=norm) for name, norm in task.norms.items()), *task.free])
    model = model.with_sources(*Model(task.fixed).frozen())
    near = [pixels_round(survey.order, one.shape.vector, 4 * image_width(design, one)) for one in task.free]
    finder = survey.finder(design, np.unique(np.concatenate(near)), model, task.threshold)
    finder.found = names
    finder.prune()
    result, rows = measure_found(finder, on_map=True, with_bayes=survey.in_full, reported=task.own)
    final = finder.pinned()
    refitter = Refitter(design, final)
    return {
        "rows": [
            {key: value if isinstance(value, str) else float(value) for key, value in row.items()}
            for row in rows.values()
        ],
        "spectra": {name: brief_spectrum(refitter, name) for name in rows if survey.in_full},
        "sources": Model(final.source(name) for name in rows).to_record(),
        "norms": {one.name: one.parameters["norm"].value for one in result.model.backgrounds},
    }
