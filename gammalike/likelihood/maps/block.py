"""A test source's counts in the bins near a small block of positions."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.maps.accuracy import EXACT, Accuracy
from gammalike.likelihood.maps.split import Split
from gammalike.likelihood.maps.targets import ball_round
from gammalike.likelihood.pixel_integrals import (
    AREA,
    CENTRE,
    EDGE_SAMPLES,
    ELONGATION,
    LONGEST,
    MEAN_SHIFT,
    Pixels,
    Vector,
    column_of,
    dot,
    over_close_pixel,
    plus,
    smooth_over,
    two_samples,
)
from gammalike.parallel import inner, kernel
from gammalike.response.radial import X0, Profiles, line_at
from gammalike.sky.values import Array

# The rows of a block's table. The first three hold the pixel's centre, and the last five change with the position.
COUNTS, _SUM_WEIGHT, _AREA, _INVERSE, _CUT, _CAP = range(3, 9)
_CLOSE, _COUPLED, _X, _SHARE, _PHOTONS, RATIO, SMOOTH = range(12, 19)
_LANES = 8


class Listed(NamedTuple):
    """The arrays of `Bins`."""

    pixels: Pixels
    plane: Array
    counts: Array
    sum_weight: Array


class Block(NamedTuple):
    """Bins, padded with empty ones to whole vectors. The first `len(close)` may need more than the mean pixel."""

    table: Array
    bins: Array
    planes: Array
    close: Array
    samples: Array


@kernel
def close_ranges(bins: Listed, image: Profiles, split: Split, accuracy: Accuracy) -> Array:
    """For each bin, how near it must be to the image's sharpest feature for the mean pixel not to do."""
    ranges, geometry = np.empty(len(bins.plane)), bins.pixels.geometry
    for i, plane in enumerate(bins.plane):
        pixel = bins.pixels.column[i]
        misfit = geometry[ELONGATION, pixel] + abs(6 * geometry[MEAN_SHIFT, pixel] - split.pixel_area[plane])
        needed = max(accuracy.two_samples * geometry[LONGEST, pixel], misfit / accuracy.mean_pixel)
        ranges[i] = math.sqrt(max(needed - image.core[plane], 0.0))
    return ranges


@kernel
def gather(
    vectors: Array, bins: Listed, listed: Array, inverse: Array, ranges: Array, rim: float, split: Split
) -> Block:
    geometry, columns = bins.pixels.geometry, bins.pixels.column
    size = -(-len(listed) // _LANES) * _LANES
    space = np.zeros((SMOOTH + 1) * size + _LANES)
    aligned = -(space.ctypes.data // 8) % _LANES
    table = space[np.int64(aligned) :][: (SMOOTH + 1) * size].reshape(SMOOTH + 1, size)
    order, planes = np.zeros(size, np.uint32), np.zeros(size, np.uint32)
    (centre, radius), front, back = ball_round(vectors), np.uint64(0), np.uint64(len(listed) - 1)
    for k in range(len(listed)):
        index = order[front] = order[back] = np.uint32(listed[k])
        offset = plus(centre, -1.0, column_of(geometry, CENTRE, columns[index]))
        close = (dot(offset, offset) < (radius + rim + ranges[index]) ** 2) & (ranges[index] > 0)
        front, back = front + np.uint64(close), back - np.uint64(not close)
    for i in range(len(listed)):
        index = order[i]
        plane = planes[i] = np.uint32(bins.plane[index])
        table[0, i], table[1, i], table[2, i] = column_of(geometry, CENTRE, columns[index])
        table[COUNTS, i], table[_SUM_WEIGHT, i] = bins.counts[index], bins.sum_weight[index]
        table[_AREA, i], table[_INVERSE, i] = geometry[AREA, columns[index]], inverse[index]
        table[_CUT, i], table[_CLOSE, i] = 1 / split.cut[plane], ranges[index]
        table[_COUPLED, i] = split.coupled[plane]
        for power in range(4):
            table[_CAP + power, i] = split.cap[power, plane]
    return Block(table, order, planes, np.empty(front, np.uint32), np.empty((EDGE_SAMPLES, 3)))


@inner
def evaluate(
    source: Vector,
    photons: Array,
    block: Block,
    bins: Listed,
    image: Profiles,
    split: Split,
    accuracy: Accuracy,
    careful: bool,
) -> tuple[float, float, float]:
    """Fill in RATIO, r, and SMOOTH, n × the smooth part of r where that is coupled.

    Returns what these bins add to the far sums.

    If `careful`, the pixels are integrated as in a fit, whatever the `accuracy`.
    """
    table, planes, size = block.table, block.planes, len(block.planes)
    x, share = table[_X], table[_SHARE]
    for i in range(size):
        offset = plus(source, -1.0, column_of(table, 0, i))
        x[i] = dot(offset, offset) + X0
    for i in range(size):
        share[i], table[_PHOTONS, i] = line_at(split.averaged, planes[i], x[i])[0], photons[planes[i]]
    count = np.uint64(0)
    for i in range(len(block.close)):
        # Listing them first avoids a branch that cannot be predicted.
        block.close[count] = i
        count += np.uint64(x[i] < (image.rim + table[_CLOSE, i]) ** 2)
    for k in range(size if careful else int(count)):
        i, rules = (k, EXACT) if careful else (int(block.close[k]), accuracy)
        share[i] = _mean_over_pixel(source, max(x[i] - X0, 0.0), block, bins, block.bins[i], planes[i], image, rules)

    first, second, third = 0.0, 0.0, 0.0
    for i in range(size):
        depth = 1 - (x[i] - X0) * table[_CUT, i]
        scale = table[_PHOTONS, i] * table[_AREA, i] if depth > 0 else 0.0
        cap = table[_CAP, i] + depth * (table[_CAP + 1, i] + depth * (table[_CAP + 2, i] + depth * table[_CAP + 3, i]))
        smooth = scale * cap * table[_INVERSE, i]
        moment = table[COUNTS, i] * smooth
        first += moment + table[_SUM_WEIGHT, i] * scale * (share[i] - cap)
        second += moment * smooth
        third += moment * smooth**2
        table[RATIO, i], table[SMOOTH, i] = scale * share[i] * table[_INVERSE, i], moment * table[_COUPLED, i]
    return first, second, third


@inner
def _mean_over_pixel(
    source: Vector, x: float, block: Block, bins: Listed, index: int, plane: int, image: Profiles, accuracy: Accuracy
) -> float:
    geometry, pixel = bins.pixels.geometry, bins.pixels.column[index]
    smoothness, longest = smooth_over(x, image.core[plane], image.rim), geometry[LONGEST, pixel]
    if smoothness > accuracy.two_samples * longest:
        _, low, high = two_samples(source, geometry, pixel)
        return (line_at(image.lines, plane, low)[0] + line_at(image.lines, plane, high)[0]) / 2
    use_gauss = smoothness > accuracy.gauss * longest
    integral = over_close_pixel(source, image, plane, bins.pixels, pixel, use_gauss, block.samples)[0]
    return integral / geometry[AREA, pixel]
