"""Convolution with a smooth radial kernel on the sphere, in time linear in the area.

This is multilevel summation (Skeel, Tezcan and Hardy 2002) with cubic B-splines. The kernel is a sum
of pieces, each twice as wide and twice as smooth as the last, and each piece is applied on a lattice
of longitude and latitude twice as coarse. Distances are those on the sphere, so unlike an FFT it
needs no flat or uniform map.

An image is (rows, columns, channels), with `MARGIN` empty nodes all round.
"""

import math

import numpy as np

from gammalike.parallel import inner, kernel
from gammalike.response.radial import interval
from gammalike.sky.values import Array

MARGIN = 3

# Symmetric filters, from the middle tap outwards. The first undoes the smoothing of a B-spline:
# it is 1 + u/6 + 7u²/240 + 41u³/7560, the start of 1/sinc⁴, with u minus the second difference.
_SHARPEN = tuple(
    np.array([[1, 2, 6, 20], [0, -1, -4, -15], [0, 0, 1, 6], [0, 0, 0, -1]]) @ [1, 1 / 6, 7 / 240, 41 / 7560]
)
_HALVE = (6 / 8, 4 / 8, 1 / 8, 0.0)

f4 = np.float32
u8 = np.uint64


def coarser(size: int) -> int:
    return (size + 1) // 2 + 2 * MARGIN


@inner
def _spline(place: float) -> tuple[int, tuple[f4, f4, f4, f4]]:
    """The first of the four nodes round a place, and their weights."""
    node = int(place)
    t = place - node
    s = 1 - t
    return node - 1, (f4(s**3 / 6), f4(2 / 3 - t * t * (1 - t / 2)), f4(2 / 3 - s * s * (1 - s / 2)), f4(t**3 / 6))


@kernel
def deposit(places: Array, values: Array, image: Array) -> None:
    """Spread (n, channels) values at (2, n) fractional rows and columns onto an image."""
    for i in range(len(values)):
        (row, along_y), (column, along_x) = _spline(places[0, i]), _spline(places[1, i])
        for dy in range(4):
            for dx in range(4):
                weight = along_y[dy] * along_x[dx]
                for channel in range(values.shape[1]):
                    image[u8(row + dy), u8(column + dx), channel] += weight * values[i, channel]


@inner
def interpolate(image: Array, row_place: float, column_place: float, out: Array) -> None:
    """Every channel of a convolved image at one place."""
    (row, along_y), (column, along_x) = _spline(row_place), _spline(column_place)
    for channel in range(len(out)):
        total = f4(0)
        for dy in range(4):
            line = f4(0)
            for dx in range(4):
                line += along_x[dx] * image[u8(row + dy), u8(column + dx), channel]
            total += along_y[dy] * line
        out[channel] = total


@kernel
def _filtered(image: Array, taps: tuple[float, float, float, float]) -> Array:
    """A filter along both axes. Rows run into each other, which spoils only the margin."""
    middle, one, two, three = f4(taps[0]), f4(taps[1]), f4(taps[2]), f4(taps[3])
    rows, columns, channels = image.shape
    size, pad = image.size, 3 * columns * channels
    flat, padded, out = image.reshape(size), np.zeros(size + 2 * pad, f4), np.empty(size, f4)
    for step in (channels, columns * channels):
        for i in range(size):
            padded[u8(pad + i)] = flat[i]
        for i in range(size):
            at = pad + i
            out[i] = (
                middle * padded[u8(at)]
                + one * (padded[u8(at - step)] + padded[u8(at + step)])
                + two * (padded[u8(at - 2 * step)] + padded[u8(at + 2 * step)])
                + three * (padded[u8(at - 3 * step)] + padded[u8(at + 3 * step)])
            )
        flat = out
    return out.reshape(rows, columns, channels)


@inner
def _add_shifted(
    out: Array, first: int, count: int, line: Array, start: int, shift: int, step: int, weights: tuple[f4, f4, f4]
) -> None:
    """Three shifts each way in one pass. With more, the compiler gives up proving that it may vectorise."""
    for i in range(count):
        total = f4(0)
        for k in range(3):
            total += weights[k] * (line[u8(start + i - (shift + k) * step)] + line[u8(start + i + (shift + k) * step)])
        out[u8(first + i)] += total


@kernel
def _stencil(image: Array, piece: Array, support: float, latitude: float, spacing: float, box: Array) -> Array:
    """One piece of the kernel, which is zero beyond x = `support`, summed directly inside `box`."""
    rows, columns, channels = image.shape
    width = columns * channels
    flat, out = image.reshape(image.size), np.zeros(image.size, f4)
    start, weights = width + 4 * channels, np.zeros(columns + 4, f4)
    line = np.zeros(2 * start + width, f4)
    chords, cosines = np.empty(max(rows, columns)), np.empty(rows)
    for i in range(len(chords)):
        chords[i] = 4 * math.sin(i * spacing / 2) ** 2
    for i in range(rows):
        cosines[i] = math.cos(latitude + i * spacing)
    # Whole vectors are faster than the exact columns, and what spills over is outside the box anyway.
    count = min(-(-(min(box[3], columns) - max(box[2], 0)) * channels // 16) * 16, width)
    first = min(max(box[2], 0) * channels, width - count)
    for source in range(rows):
        for i in range(width):
            line[u8(start + i)] = flat[u8(source * width + i)]
        for row in range(max(box[0], 0), min(box[1], rows)):
            squeeze = cosines[row] * cosines[source]
            rises = squeeze > 0 and columns * spacing < np.pi
            if squeeze > 0 and chords[abs(row - source)] >= support:
                continue
            shifts = _row_weights(chords[abs(row - source)], squeeze, chords[:columns], rises, piece, support, weights)
            for shift in range(0, shifts, 3):
                a, b, c = weights[shift], weights[shift + 1], weights[shift + 2]
                if a or b or c:
                    _add_shifted(out, row * width + first, count, line, start + first, shift, channels, (a, b, c))
    return out.reshape(rows, columns, channels)


@inner
def _row_weights(
    across: float, squeeze: float, chords: Array, rises: bool, piece: Array, support: float, weights: Array
) -> int:
    """The kernel between two rows for each shift along them, then two zeros. Returns how many shifts matter."""
    shifts = 0
    for shift in range(len(chords)):
        x = max(across + squeeze * chords[shift], 0.0)
        if x >= support and rises:
            break
        node, along = interval(x)
        weights[shift] = piece[node] + along * (piece[node + u8(1)] - piece[node])
        shifts = shift + 1
    weights[0] /= 2
    weights[shifts], weights[shifts + 1] = 0, 0
    return shifts


@inner
def _add_every_other(fine: Array, coarse: Array, downward: bool) -> None:
    for row in range((len(fine) + 1) // 2):
        for column in range((fine.shape[1] + 1) // 2):
            for channel in range(fine.shape[2]):
                if downward:
                    fine[2 * row, 2 * column, channel] += coarse[MARGIN + row, MARGIN + column, channel]
                else:
                    coarse[MARGIN + row, MARGIN + column, channel] += fine[2 * row, 2 * column, channel]


@kernel
def convolve(image: Array, pieces: Array, supports: Array, latitude: float, spacing: float, box: Array) -> Array:
    """Spline coefficients of the deposited image convolved with the sum of `pieces` (levels, nodes).

    Row 0 lies at `latitude`. Only rows box[0]:box[1] and columns box[2]:box[3] of the result are valid.
    """
    results, channels = [], image.shape[2]
    box = box.copy()
    for level in range(len(pieces)):
        wider = np.array([box[0] - MARGIN, box[1] + MARGIN, box[2] - MARGIN, box[3] + MARGIN])
        if supports[level] > 0:
            summed = _stencil(_filtered(image, _SHARPEN), pieces[level], supports[level], latitude, spacing, wider)
            results.append(_filtered(summed, _SHARPEN))
        else:
            results.append(np.zeros(image.shape, f4))
        coarse = np.zeros(((len(image) + 1) // 2 + 2 * MARGIN, (image.shape[1] + 1) // 2 + 2 * MARGIN, channels), f4)
        _add_every_other(_filtered(image, _HALVE), coarse, False)
        image, latitude, spacing = coarse, latitude - 2 * MARGIN * spacing, 2 * spacing
        for side in range(4):
            box[side] = box[side] // 2 + MARGIN + (2 if side % 2 else -1)
    for level in range(len(pieces) - 2, -1, -1):
        stuffed = np.zeros(results[level].shape, f4)
        _add_every_other(stuffed, results[level + 1], True)
        total, finer = results[level].reshape(stuffed.size), _filtered(stuffed, _HALVE).reshape(stuffed.size)
        for i in range(len(total)):
            total[i] += finer[i]
    return results[0]
