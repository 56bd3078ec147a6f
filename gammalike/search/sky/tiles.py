"""Cuts the sky into overlapping tiles."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.sparse.all_sky import AllSky
from gammalike.likelihood.sparse.pixels import CELL_ORDER, grid_of, pixel_count, pixels_at
from gammalike.sky.directions import named_axes, to_lonlat
from gammalike.sky.healpix_grid import HealpixGrid
from gammalike.sky.values import Array

NSIDES = (1, 2, 4, 8, 16)
# A tile needs about so many photons for its diffuse normalisations.
_PHOTONS_PER_TILE, _FINEST_BY_DEFAULT = 250, 3
_MOST_RINGS = 4


class Tile(NamedTuple):
    number: int
    core: Array
    """The cells whose sources it reports."""
    cells: Array
    """Those whose photons it uses: the core and a margin."""
    glon: float
    glat: float

    @property
    def name(self) -> str:
        return f"tile {self.number} (l {self.glon:.0f}°, b {self.glat:+.0f}°)"

    def owns(self, vectors: Array) -> Array:
        return np.isin(pixels_at(CELL_ORDER, vectors), self.core)

    def holds(self, vectors: Array) -> Array:
        return np.isin(pixels_at(CELL_ORDER, vectors), self.cells)


def usual_nside(sky: AllSky) -> int:
    order = math.log(max(len(sky.pixels), 1) / pixel_count(0) / _PHOTONS_PER_TILE, 4)
    return 1 << min(max(math.floor(order), 0), _FINEST_BY_DEFAULT)


def tiles_of(sky: AllSky, nside: int, frame: str, margin: float) -> list[Tile]:
    """The HEALPix pixels that have exposure, each with a margin of about so many degrees. The fullest come first."""
    cells, layout = grid_of(CELL_ORDER), HealpixGrid(nside, frame=frame, nested=True)
    owners, live, tiles = layout.locate(cells.centres), np.asarray(sky.live.any(axis=0)), []
    for number in np.unique(owners[live]).tolist():
        grown = core = np.flatnonzero((owners == number) & live)
        for _ in range(min(math.ceil(margin / cells.pixel_size), _MOST_RINGS)):
            grown = np.union1d(grown, np.setdiff1d(cells.neighbours[grown], -1))
        glon, glat = to_lonlat(named_axes("galactic") @ layout.centres[number])
        tiles.append(Tile(number, core, grown[live[grown]], float(glon), float(glat)))
    photons = np.diff(sky.cell_starts)
    return sorted(tiles, key=lambda tile: -photons[tile.cells].sum())
