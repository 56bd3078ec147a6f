"""Coarse maps of the whole sky's photons, and of what the final model predicts."""

from collections.abc import Mapping, Sequence

import numpy as np

from gammalike.likelihood.sparse.all_sky import AllSky
from gammalike.likelihood.sparse.pixels import CELL_ORDER, PHOTON_ORDER, children, grid_of, parents, pixel_count
from gammalike.likelihood.sparse.simulation import photons_of
from gammalike.models.model import Model
from gammalike.search.sky.tiles import Tile
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

_ORDER = 6
# Sources are drawn this many times over, so their own scatter is a small part of the photons'.
_MOST_REPEATS, _MOST_DRAWN = 50.0, 3e6


def counts_image(sky: AllSky) -> SkyMap:
    return SkyMap(_binned(sky.pixels).astype(np.float32), grid_of(_ORDER))


def model_image(sky: AllSky, tiles: Sequence[Tile], norms: Mapping[str, Mapping[str, float]], sources: Model) -> SkyMap:
    """`norms` has each tile's, by its name."""
    image = np.zeros(pixel_count(_ORDER))
    for name, diffuse in sky.diffuse.items():
        fine = diffuse.summed().maps[0]
        coarse = fine.reshape(len(image), -1).sum(axis=1)
        for tile in tiles:
            pixels = children(tile.core, CELL_ORDER, _ORDER)
            image[pixels] += norms[tile.name][name] * coarse[pixels]
    repeats = min(_MOST_REPEATS, _MOST_DRAWN / max(len(sky.pixels) - image.sum(), 0.1 * len(sky.pixels), 1))
    drawn = [pixels for pixels, _, _ in photons_of(sky, sources, np.random.default_rng(0), repeats)]
    image += _binned(np.concatenate([np.empty(0, int), *drawn])) / repeats
    return SkyMap(image.astype(np.float32), grid_of(_ORDER))


def _binned(pixels: Array) -> Array:
    return np.bincount(parents(pixels, PHOTON_ORDER, _ORDER), minlength=pixel_count(_ORDER))
