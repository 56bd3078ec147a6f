"""The positions at which a test source is tried, and what lies near each."""

import math
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.instrument import Instrument
from gammalike.likelihood.pixel_integrals import column_of, dot, plus, row_of
from gammalike.parallel import kernel
from gammalike.sky.grid import Grid
from gammalike.sky.values import Array

_BLOCK_BITS = 4


class Nearby(NamedTuple):
    """Positions `blocks[b]:blocks[b + 1]` need to visit the items `items[starts[b]:starts[b + 1]]`."""

    blocks: Array
    starts: Array
    items: Array

    @classmethod
    def everything(cls, positions: int, items: int) -> Self:
        return cls(np.array([0, positions]), np.array([0, items]), np.arange(items, dtype=np.int32))

    def part(self, first: int, last: int) -> Self:
        """The same lists for positions first:last alone."""
        low, high = np.searchsorted(self.blocks, first, side="right") - 1, np.searchsorted(self.blocks, last) + 1
        return type(self)(self.blocks[low:high].clip(first, last), self.starts[low:high], self.items)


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
            exposures.append(view.pixel_exposure.take(pixels, axis=1) if same else view.exposure.at(vectors).astype(np.float32))
            used |= (homes[-1] >= 0) & view.distinct_weights.any(axis=0)[homes[-1]]
        targets = cls(grid, pixels, vectors, homes, exposures)
        return targets if used.all() else targets.subset(np.flatnonzero(used))

    def subset(self, chosen: Array) -> Self:
        homes, exposures = [home[chosen] for home in self.homes], [e.take(chosen, axis=1) for e in self.exposures]
        return type(self)(self.grid, self.pixels[chosen], self.vectors[chosen], homes, exposures)

    def nearby(self, points: Array, reach: Array) -> Nearby:
        """For blocks of up to 4 × 4 positions, those of the (3, n) points that have one within their reach.

        Points with a negative reach are left out.
        """
        codes = self.grid.z_order[self.pixels]
        items = np.flatnonzero(reach >= 0).astype(np.int32)
        lists = Nearby(np.array([0, len(codes)]), np.array([0, len(items)]), items)
        levels = max(int(codes[0] ^ codes[-1]).bit_length() - _BLOCK_BITS - 1, 0) // 2
        for shift in range(_BLOCK_BITS + 2 * levels, _BLOCK_BITS - 1, -2):
            blocks = np.flatnonzero(np.diff(codes >> shift, prepend=-1, append=-1))
            parents = np.searchsorted(lists.blocks, blocks[:-1], side="right") - 1
            room = np.empty(np.diff(lists.starts)[parents].sum() + 1, np.int32)
            starts = _narrow(self.vectors, blocks, parents, lists, points, reach, room)
            lists = Nearby(blocks, starts, room[: starts[-1]])
        return lists


@kernel
def _narrow(vectors: Array, blocks: Array, parents: Array, wider: Nearby, points: Array, reach: Array, out: Array) -> Array:
    """Keep, for each block, those of its parent's items that can reach a ball round it."""
    starts, count = np.zeros(len(blocks), np.int64), 0
    for block in range(len(parents)):
        first, last = blocks[block], blocks[block + 1]
        centre, squared_radius = (0.0, 0.0, 0.0), 0.0
        for target in range(first, last):
            centre = plus(centre, 1 / (last - first), row_of(vectors, target))
        for target in range(first, last):
            offset = plus(centre, -1.0, row_of(vectors, target))
            squared_radius = max(squared_radius, dot(offset, offset))
        radius = math.sqrt(squared_radius)
        for item in wider.items[wider.starts[parents[block]] : wider.starts[parents[block] + 1]]:
            offset = plus(centre, -1.0, column_of(points, 0, np.uint32(item)))
            out[count] = item
            count += dot(offset, offset) < (radius + reach[item]) ** 2
        starts[block + 1] = count
    return starts
