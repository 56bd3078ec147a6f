"""The positions at which a test source is tried, and what lies near each."""

import math
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.instrument import Instrument
from gammalike.likelihood.pixel_integrals import Vector, column_of, dot, plus, row_of
from gammalike.parallel import inner, kernel
from gammalike.sky.grid import Grid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

_BLOCK_BITS = 4


class Nearby(NamedTuple):
    """Positions `blocks[b]:blocks[b + 1]` need to visit the items `items[starts[b]:starts[b + 1]]`."""

    blocks: Array
    starts: Array
    items: Array

    @classmethod
    def everything(cls, positions: range, items: int) -> Self:
        return cls(np.array([positions.start, positions.stop]), np.array([0, items]), np.arange(items, dtype=np.int32))


class Targets(NamedTuple):
    """Pixel centres of a grid, ordered so that neighbours on the sky are mostly neighbours in the list."""

    grid: Grid
    pixels: Array
    vectors: Array
    homes: list[Array]
    """For each component, the pixel that holds each position, or -1."""
    exposures: list[Array]
    """For each component, (its exposure's energies, positions)."""

    @classmethod
    def on(cls, instrument: Instrument, grid: Grid, wanted: Array) -> Self:
        """Those of the `wanted` pixels where some component has a bin in use."""
        pixels = np.flatnonzero(wanted & grid.on_sky)
        pixels = pixels[np.argsort(grid.z_order[pixels], kind="stable")]
        vectors = grid.centres.take(pixels, axis=0)
        homes, exposures, used = [], [], np.zeros(len(pixels), bool)
        for view in instrument.views:
            same = view.grid is grid or view.grid == grid
            homes.append(pixels if same else view.grid.locate(vectors))
            exposures.append(
                view.pixel_exposure.take(pixels, axis=1) if same else view.exposure.at(vectors).astype(np.float32)
            )
            used |= (homes[-1] >= 0) & view.used[homes[-1]]
        targets = cls(grid, pixels, vectors, homes, exposures)
        return targets if used.all() else targets.subset(np.flatnonzero(used))

    def subset(self, chosen: Array) -> Self:
        homes, exposures = ([home[chosen] for home in self.homes], [e.take(chosen, axis=1) for e in self.exposures])
        return type(self)(self.grid, self.pixels[chosen], self.vectors[chosen], homes, exposures)

    def image(self, values: Array, unit: str = "") -> SkyMap:
        """A value for each position as a map, with NaN elsewhere."""
        image = np.full(self.grid.size, np.nan)
        image[self.pixels] = values
        return SkyMap(image.reshape(self.grid.shape), self.grid, unit=unit)

    def pieces(self, wanted: int) -> list[range]:
        """Runs of positions to hand to threads. They do not depend on the number of threads."""
        count = len(self.pixels)
        size = 16 * -(-count // (16 * wanted))
        return [range(first, min(first + size, count)) for first in range(0, count, size)]

    def nearby(self, piece: range, points: Array, reach: Array) -> Nearby:
        """For blocks of up to 4 × 4 positions, those of the (3, n) points that have one within their reach."""
        codes = self.grid.z_order[self.pixels[piece.start : piece.stop]]
        return nearby(self.vectors, piece.start, codes, points, reach)


def nearby(vectors: Array, first: int, codes: Array, points: Array, reach: Array) -> Nearby:
    """As `Targets.nearby`, for the positions from `first` on that have these rising codes of `Grid.z_order`."""
    return Nearby(*_descend(vectors, first, codes, points, reach))


@kernel
def _descend(vectors: Array, offset: int, codes: Array, points: Array, reach: Array) -> tuple[Array, Array, Array]:
    """Split the positions into ever smaller patches, each keeping the items of its parent that can reach it."""
    blocks, starts, items = np.array([0, len(codes)]), np.array([0, 0]), np.empty(len(reach) + 1, np.int32)
    for item in range(len(reach)):
        items[starts[1]] = item
        starts[1] += reach[item] > 0
    shift = 62
    while shift >= _BLOCK_BITS:
        count, parent = 0, 0
        new_blocks, new_starts = np.zeros(len(codes) + 1, np.int64), np.zeros(len(codes) + 1, np.int64)
        kept = np.empty(4 * starts[len(blocks) - 1] + 1, np.int32)
        while new_blocks[count] < len(codes):
            first = last = new_blocks[count]
            while last < len(codes) and codes[last] >> shift == codes[first] >> shift:
                last += 1
            parent += first >= blocks[parent + 1]
            candidates, out = items[starts[parent] : starts[parent + 1]], kept[new_starts[count] :]
            found = _reaching(vectors[offset + first : offset + last], candidates, points, reach, out)
            count += 1
            new_blocks[count], new_starts[count] = last, new_starts[count - 1] + found
        blocks, starts, items = new_blocks[: count + 1], new_starts[: count + 1], kept[: new_starts[count]]
        shift -= 2
        while shift > _BLOCK_BITS and codes[0] >> shift == codes[-1] >> shift:
            shift -= 2
    for block in range(len(blocks)):
        blocks[block] += offset
    return blocks.copy(), starts.copy(), items.copy()


@inner
def ball_round(vectors: Array) -> tuple[Vector, float]:
    """A centre and a radius that hold all of these positions."""
    centre, squared_radius = (0.0, 0.0, 0.0), 0.0
    for target in range(len(vectors)):
        centre = plus(centre, 1 / len(vectors), row_of(vectors, target))
    for target in range(len(vectors)):
        offset = plus(centre, -1.0, row_of(vectors, target))
        squared_radius = max(squared_radius, dot(offset, offset))
    return centre, math.sqrt(squared_radius)


@inner
def _reaching(vectors: Array, candidates: Array, points: Array, reach: Array, out: Array) -> int:
    """Copy to `out` the candidates that can reach a ball round these positions, and count them."""
    (centre, radius), count = ball_round(vectors), np.uint64(0)
    for k in range(len(candidates)):
        item = out[count] = np.uint32(candidates[k])
        offset = plus(centre, -1.0, column_of(points, 0, item))
        count += np.uint64(dot(offset, offset) < (radius + reach[item]) ** 2)
    return int(count)
