"""A pyramid of lattices, on which the smooth parts of all sources are summed before they reach the bins.

This is multilevel summation (Skeel, Tezcan and Hardy 2002). An image is a compact part on the bins near its centre,
plus one compact part on each level, each twice as wide and twice as smooth as the last. So a source costs a few
hundred numbers in each plane, however large the field.

The *sites* are the bins, followed by the nodes of every plane's levels.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.pixel_integrals import AREA, CENTRE, MEAN_SHIFT, SIDE_1, Pixels
from gammalike.parallel import called, inner, kernel, thread_map
from gammalike.sky.values import Array

CUT = 5.0
"""In spacings: the radius within which an image is too sharp for a level. A spline then errs by a few in 10⁴."""
RESOLVED = 4.5
"""In spacings: the core of an image that a level holds whole."""
MARGIN = 3
Weights = tuple[float, float, float, float]
_BATCH = 64
_TOP_NODES, _WIDEST_SPACING = 500, 0.1
# A plane gets no more nodes than this share of its bins.
_NODES_PER_BIN = 0.7
_THREADED_BINS = 200_000


class Lattice(NamedTuple):
    """Level l is a grid of latitude and longitude in `frame`, whose node (MARGIN, MARGIN) lies at `origin`."""

    frame: Array
    origin: Array
    spacings: Array
    """(levels,), in radians."""
    shapes: Array
    """(levels, 2)"""
    base: Array
    """(planes,): each one's finest level, or the number of levels if it has none."""
    offsets: Array
    """(planes, levels): the first site of each."""
    pixel_areas: Array
    """(planes,)"""
    starts: Array
    """Those of the bins."""
    places: Array
    """(pixels, 3): latitude and longitude from the origin, and solid angle."""
    column: Array
    twins: Array
    """(planes,): the first plane that has the same finest level and the same pixels. Such planes are done together."""
    size: int
    """The number of sites."""

    @classmethod
    def none(cls, starts: Array) -> Self:
        """Every site is a bin."""
        planes, whole = len(starts) - 1, np.zeros(0, np.int64)
        levels = np.zeros(0), whole.reshape(0, 2), np.zeros(planes, np.int64), whole.reshape(planes, 0)
        pixels = np.zeros((0, 3)), np.zeros(0, np.uint32)
        return cls(np.eye(3), np.zeros(2), *levels, np.zeros(planes), starts, *pixels, whole, int(starts[-1]))

    @classmethod
    def over(cls, pixels: Pixels, starts: Array, core: Array) -> Self:
        """For bins with these PSF cores."""
        used = np.flatnonzero(np.bincount(pixels.column, minlength=pixels.geometry.shape[1]))
        frame = tight_frame(pixels.geometry, used)
        angles = latitude_longitude(frame @ pixels.geometry[:3, used])
        origin, extent = angles.min(axis=1), np.ptp(angles, axis=1)
        places = np.zeros((pixels.geometry.shape[1], 3))
        places[used] = np.column_stack([angles.T - origin, pixels.geometry[AREA, used]])
        middles = pixels.column[np.minimum((starts[:-1] + starts[1:]) // 2, starts[-1] - 1)]
        pixel_areas = 6 * pixels.geometry[MEAN_SHIFT, middles]

        spacings = 2 * math.sqrt(pixel_areas.min()) * 2.0 ** np.arange(30)
        shapes = (extent / spacings[:, None]).astype(np.int64) + 2 * MARGIN + 2
        nodes = shapes.prod(axis=1, dtype=float)
        levels = 1 + int(np.argmax((nodes <= _TOP_NODES) | (spacings > _WIDEST_SPACING)))
        spacings, shapes, nodes = spacings[:levels], shapes[:levels], nodes[:levels]
        too_fine = (nodes > _NODES_PER_BIN * np.diff(starts)[:, None]) | (spacings**2 < 3 * pixel_areas[:, None])
        resolving = np.count_nonzero((RESOLVED * spacings) ** 2 <= core[:, None], axis=1)
        base = np.maximum(too_fine.sum(axis=1), resolving - 1)
        sizes = np.where(np.arange(levels) >= base[:, None], nodes, 0).astype(np.int64)
        offsets = starts[-1] + sizes.cumsum().reshape(sizes.shape) - sizes
        size = int(starts[-1] + sizes.sum())
        firsts: dict[tuple, int] = {}
        lists = (
            (level, pixels.column[first:last].tobytes())
            for level, first, last in zip(base, starts, starts[1:], strict=False)
        )
        twins = np.array([firsts.setdefault(key, plane) for plane, key in enumerate(lists)])
        return cls(
            frame, origin, spacings, shapes, base, offsets, pixel_areas, starts, places, pixels.column, twins, size
        )

    def to_bins(self, sites: Array) -> Array:
        """The counts in the bins. It uses up `sites`, and returns its first part."""
        self._by_planes(_spread, sites)
        return sites[: self.starts[-1]]

    def to_sites(self, values: Array) -> Array:
        """The transpose of `to_bins`: a footprint's product with the result is its sum over the bins times `values`."""
        if self.size == len(values):
            return values
        sites = np.empty(self.size)
        sites[: len(values)] = values
        self._by_planes(_gather, sites)
        return sites

    def _by_planes(self, function: Callable[[Self, Array, Array], None], sites: Array) -> None:
        if not len(self.spacings):
            return
        groups = [
            np.flatnonzero(self.twins == first) for first in np.unique(self.twins[self.base < len(self.spacings)])
        ]
        groups.sort(key=len, reverse=True)
        list((thread_map if self.size > _THREADED_BINS else map)(lambda planes: function(self, planes, sites), groups))


def latitude_longitude(vectors: Array) -> Array:
    return np.array([np.arcsin(np.clip(vectors[2], -1, 1)), np.arctan2(vectors[1], vectors[0])])


def tight_frame(geometry: Array, pixels: Array) -> Array:
    """Axes whose equator runs through these pixels: along their rows, or else their longest extent."""
    sample = geometry.take(pixels[:: len(pixels) // 997 + 1], axis=1)
    centres = sample[CENTRE : CENTRE + 3]
    principal = np.linalg.eigh(centres @ centres.T)[1].T[::-1]
    principal = principal * np.copysign(1, principal[0] @ centres.sum(axis=1))
    middle = np.argmax(principal[0] @ centres)
    pole = np.cross(centres[:, middle], sample[SIDE_1 : SIDE_1 + 3, middle])
    pole /= np.linalg.norm(pole)
    aligned = np.array([centres[:, middle], np.cross(pole, centres[:, middle]), pole])
    return min((aligned, principal), key=lambda frame: np.ptp(latitude_longitude(frame @ centres), axis=1).prod())


@inner
def spline(place: float) -> tuple[np.uint64, Weights]:
    """The first of the four nodes round a place, and their weights in a cubic B-spline."""
    node = int(place)
    t = place - node
    s = 1 - t
    return np.uint64(node - 1), (s * s * s / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - s * s * (1 - s / 2), t * t * t / 6)


@called
def _filter(image: Array, columns: int, taps: tuple[float, float, float], work: Array) -> None:
    """A symmetric filter along both axes of a flat image, in place. Rows run into each other only in the margin."""
    size, pad = len(image), 2 * columns
    work[:pad] = 0.0
    work[pad + size : size + 2 * pad] = 0.0
    for step in (1, columns):
        for i in range(size):
            work[np.uint64(pad + i)] = image[i]
        for i in range(size):
            at = pad + i
            near = work[np.uint64(at - step)] + work[np.uint64(at + step)]
            far = work[np.uint64(at - 2 * step)] + work[np.uint64(at + 2 * step)]
            image[i] = taps[0] * work[np.uint64(at)] + taps[1] * near + taps[2] * far


_HALVE = (6 / 8, 4 / 8, 1 / 8)


@inner
def _sharpening(lattice: Lattice, plane: int, level: int) -> tuple[float, float, float]:
    """Taps that undo a B-spline's smoothing, and add that of a pixel: 1 + a·u + b·u², with −u the second difference."""
    a, b = 1 / 6 - lattice.pixel_areas[plane] / (24 * lattice.spacings[level] ** 2), 7 / 240
    return 1 + 2 * a + 6 * b, -a - 4 * b, b


@inner
def _level(lattice: Lattice, plane: int, level: int) -> slice:
    first = lattice.offsets[plane, level]
    return slice(first, first + lattice.shapes[level, 0] * lattice.shapes[level, 1])


@inner
def _exchange(fine: Array, coarse: Array, shapes: Array, downward: bool) -> None:
    """Copy between a level and every other node of the one below."""
    for row in range(MARGIN % 2, shapes[0, 0], 2):
        for column in range(MARGIN % 2, shapes[0, 1], 2):
            below = row * shapes[0, 1] + column
            above = (row + MARGIN) // 2 * shapes[1, 1] + (column + MARGIN) // 2
            if downward:
                fine[np.uint64(below)] = coarse[np.uint64(above)]
            else:
                coarse[np.uint64(above)] = fine[np.uint64(below)]


@inner
def _stencil(lattice: Lattice, level: int, row: int) -> tuple[np.uint64, Weights, Weights]:
    """The first of the sixteen nodes round a bin, and the weights down and across. They include the bin's area."""
    place, scale = lattice.places[lattice.column[row]], 1 / lattice.spacings[level]
    (first, (a, b, c, d)), (column, across) = spline(place[0] * scale + MARGIN), spline(place[1] * scale + MARGIN)
    area = place[2]
    return first * np.uint64(lattice.shapes[level, 1]) + column, (a * area, b * area, c * area, d * area), across


@kernel
def _spread(lattice: Lattice, planes: Array, sites: Array) -> None:
    """For planes that are twins."""
    base, top = lattice.base[planes[0]], len(lattice.spacings) - 1
    nodes, columns = lattice.shapes[base, 0] * lattice.shapes[base, 1], lattice.shapes[base, 1]
    work, space, finest = np.empty(nodes + 4 * columns), np.empty(nodes), np.empty((nodes, len(planes)))
    for twin, plane in enumerate(planes):
        for level in range(top, base - 1, -1):
            image = sites[_level(lattice, plane, level)]
            _filter(image, lattice.shapes[level, 1], _sharpening(lattice, plane, level), work)
            if level < top:
                refined = space[: len(image)]
                refined[:] = 0.0
                _exchange(refined, sites[_level(lattice, plane, level + 1)], lattice.shapes[level:], True)
                _filter(refined, lattice.shapes[level, 1], _HALVE, work)
                for i in range(len(image)):
                    image[i] += refined[i]
        for i in range(nodes):
            finest[i, twin] = sites[np.uint64(lattice.offsets[plane, base] + i)]
    _interpolate(lattice, planes, finest, np.empty((_BATCH, len(planes))), sites)


@called
def _interpolate(lattice: Lattice, planes: Array, finest: Array, batch: Array, sites: Array) -> None:
    base, first, last = lattice.base[planes[0]], lattice.starts[planes[0]], lattice.starts[planes[0] + 1]
    width = np.uint64(lattice.shapes[base, 1])
    for start in range(first, last, _BATCH):
        for i in range(min(_BATCH, last - start)):
            at, down, across = _stencil(lattice, base, start + i)
            for twin in range(len(planes)):
                total = 0.0
                for dy in range(4):
                    line = 0.0
                    for dx in range(4):
                        line += across[dx] * finest[at + np.uint64(dy) * width + np.uint64(dx), twin]
                    total += down[dy] * line
                batch[i, twin] = total
        for twin, plane in enumerate(planes):
            for i in range(min(_BATCH, last - start)):
                sites[np.uint64(lattice.starts[plane] + start - first + i)] += batch[i, twin]


@called
def _deposit(lattice: Lattice, planes: Array, finest: Array, batch: Array, sites: Array) -> None:
    base, first, last = lattice.base[planes[0]], lattice.starts[planes[0]], lattice.starts[planes[0] + 1]
    width, size = np.uint64(lattice.shapes[base, 1]), np.uint64(len(planes))
    for start in range(first, last, _BATCH):
        for twin, plane in enumerate(planes):
            for i in range(min(_BATCH, last - start)):
                batch[i, twin] = sites[np.uint64(lattice.starts[plane] + start - first + i)]
        for i in range(min(_BATCH, last - start)):
            at, down, across = _stencil(lattice, base, start + i)
            # Four neighbouring nodes of all the twins lie side by side.
            for dx in range(4):
                for twin in range(size):
                    batch[_BATCH, np.uint64(dx) * size + twin] = across[dx] * batch[i, twin]
            for dy in range(4):
                weight, offset = down[dy], (at + np.uint64(dy) * width) * size
                for k in range(np.uint64(4) * size):
                    finest[offset + k] += weight * batch[_BATCH, k]


@kernel
def _gather(lattice: Lattice, planes: Array, sites: Array) -> None:
    """The transpose of `_spread`."""
    base, top = lattice.base[planes[0]], len(lattice.spacings) - 1
    nodes, columns = lattice.shapes[base, 0] * lattice.shapes[base, 1], lattice.shapes[base, 1]
    work, space, finest = np.empty(nodes + 4 * columns), np.empty(nodes), np.zeros(nodes * len(planes))
    _deposit(lattice, planes, finest, np.empty((_BATCH + 1, 4 * len(planes))), sites)
    for twin, plane in enumerate(planes):
        for i in range(nodes):
            sites[np.uint64(lattice.offsets[plane, base] + i)] = finest[np.uint64(i * len(planes) + twin)]
        for level in range(base, top + 1):
            image = sites[_level(lattice, plane, level)]
            if level < top:
                smoothed, coarse = space[: len(image)], sites[_level(lattice, plane, level + 1)]
                for i in range(len(image)):
                    smoothed[i] = image[i]
                _filter(smoothed, lattice.shapes[level, 1], _HALVE, work)
                coarse[:] = 0.0
                _exchange(smoothed, coarse, lattice.shapes[level:], False)
            _filter(image, lattice.shapes[level, 1], _sharpening(lattice, plane, level), work)
