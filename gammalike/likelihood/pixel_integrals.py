"""Integrals of a radial profile over pixels and over whole maps, with their position derivatives.

Three rules share the work. Far from the source two samples of the profile do; nearer, a 3 × 3
Gauss rule; and where the profile is sharper than the pixel, Stokes' theorem turns the area into
an integral round its outline, which holds for any ratio of the two. The last also gives a whole
map's total from only those pixel sides across which the weight changes.
"""

import math
from typing import NamedTuple

import numpy as np

from gammalike.parallel import inner, kernel
from gammalike.response.radial import X0, Profiles, density_at, enclosed_at, interval, line_at
from gammalike.sky.values import Array, Index

Vector = tuple[float, float, float]

# The rows of a geometry array, which has one column per pixel.
CENTRE, SIDE_1, SIDE_2, AREA, MEAN_SHIFT, SPREAD, LONGEST, ELONGATION = 0, 3, 6, 9, 10, 11, 12, 13

# How many pixel sides the profile must be smooth over, squared, for each rule to reach about 1e-4.
TWO_SAMPLES, GAUSS = 8.0**2, 2.0**2

EDGE_SAMPLES = 300
_BATCH = 256
GAUSS_2 = 0.5 / math.sqrt(3)
_GAUSS_3 = 0.5 * math.sqrt(0.6)


class Edges(NamedTuple):
    """The pixel sides across which the likelihood weight changes. The inner pixel is on their left."""

    ends: Array
    """(edges, 2, 3)"""
    inner_weight: Array
    """(edges, planes)"""
    step: Array
    """(edges, planes): the inner weight less the outer."""


def pixel_geometry(outlines: Array, triangles: Array) -> Array:
    """The geometry array of pixels with these outlines and `Grid.signed_triangles`."""
    points = np.ascontiguousarray(outlines.transpose(1, 2, 0))
    centroid = (triangles[:, None] * (points[0] + points[1:-1] + points[2:])).sum(axis=0) * np.sign(
        triangles.sum(axis=0)
    )
    first, second, third, fourth = points[:: len(points) // 4]
    side_1, side_2 = (second + third - first - fourth) / 2, (third + fourth - first - second) / 2
    square_1, square_2, skew = (side_1**2).sum(axis=0), (side_2**2).sum(axis=0), (side_1 * side_2).sum(axis=0)
    # The rules that sample a pixel take it for a parallelogram. One that is not must be farther off for them.
    longest = np.maximum(square_1, square_2)
    longest += 20 * np.sqrt(longest) * np.linalg.norm(first - second + third - fourth, axis=0)
    return np.vstack(
        [
            centroid / np.linalg.norm(centroid, axis=0),
            side_1,
            side_2,
            np.abs(triangles.sum(axis=0)),
            (square_1 + square_2) / 12,
            (square_1**2 + square_2**2) / 180 + skew**2 / 36,
            longest,
            np.hypot((square_1 - square_2) / 2, skew),
        ]
    )


@inner
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inner
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inner
def plus(a: Vector, scale: float, b: Vector) -> Vector:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


@inner
def row_of(array: Array, row: int) -> Vector:
    return array[row, 0], array[row, 1], array[row, 2]


@inner
def column_of(geometry: Array, first_row: int, pixel: Index) -> Vector:
    return geometry[first_row, pixel], geometry[first_row + 1, pixel], geometry[first_row + 2, pixel]


@inner
def smooth_over(x: float, core: float, rim: float) -> float:
    """The squared angle over which a profile is smooth, at squared distance `x` from its centre."""
    return core + min(x, (math.sqrt(x) - rim) ** 2) if rim else core + x


@inner
def two_samples(source: Vector, geometry: Array, pixel: Index) -> tuple[float, float, float]:
    """x at a pixel's centre; then X0 plus the mean of x over the pixel, less and plus its standard deviation."""
    offset = plus(source, -1.0, column_of(geometry, CENTRE, pixel))
    along_1, along_2 = (
        dot(offset, column_of(geometry, SIDE_1, pixel)),
        dot(offset, column_of(geometry, SIDE_2, pixel)),
    )
    x = dot(offset, offset)
    mean, spread = (
        x + geometry[MEAN_SHIFT, pixel] * (1 - x / 2) + X0,
        math.sqrt((along_1**2 + along_2**2) / 3 + geometry[SPREAD, pixel]),
    )
    return x, max(mean - spread, X0), mean + spread


@inner
def by_gauss(source: Vector, lines: Array, row: int, geometry: Array, pixel: Index) -> tuple[float, Vector]:
    """A profile's integral over a pixel by the 3 × 3 rule, and its gradient with the source's position."""
    offset = plus(source, -1.0, column_of(geometry, CENTRE, pixel))
    side_1, side_2 = column_of(geometry, SIDE_1, pixel), column_of(geometry, SIDE_2, pixel)
    # The pixel curves away from its tangent plane, which brings its outskirts nearer by this share.
    curving = dot(offset, offset) / 2
    total, gradient = 0.0, (0.0, 0.0, 0.0)
    for i in range(-1, 2):
        middle = plus(offset, i * _GAUSS_3, side_1)
        # A hair above X0, so that rounding cannot take a sample below the table.
        x, tilt = (
            dot(middle, middle) - curving * (i * _GAUSS_3) ** 2 * dot(side_1, side_1) + 1.00001 * X0,
            2 * _GAUSS_3 * dot(middle, side_2),
        )
        outer = x + (1 - curving) * _GAUSS_3**2 * dot(side_2, side_2)
        (a, a_slope), (b, b_slope), (c, c_slope) = (
            line_at(lines, row, outer - tilt),
            line_at(lines, row, x),
            line_at(lines, row, outer + tilt),
        )
        weight = (5 if i else 8) / 324 * geometry[AREA, pixel]
        total += weight * (5 * (a + c) + 8 * b)
        gradient = plus(gradient, 2 * weight * (5 * (a_slope + c_slope) + 8 * b_slope), middle)
        gradient = plus(gradient, 10 * weight * _GAUSS_3 * (c_slope - a_slope), side_2)
    return total, gradient


@inner
def sample_edge(source: Vector, start: Vector, end: Vector, core: float, rim: float, samples: Array) -> int:
    """Fill `samples` with rows of (x, share of the edge, sin²(distance) × azimuth swept); count them."""
    chord = plus(end, -1.0, start)
    length, moment = math.sqrt(dot(chord, chord)), dot(source, cross(start, chord))
    count, done = 0, 0.0
    while done < 1:
        offset = plus(plus(start, done, chord), -1.0, source)
        room = math.sqrt(smooth_over(dot(offset, offset), core, rim)) / length
        points = 2 if room > 8 else 3
        # Panels shrink towards the profile's sharpest feature. The floor keeps them within `samples`.
        panel = min(1 - done, max(0.5 * room, 3.1 / EDGE_SAMPLES))
        for k in range(points):
            place = (2 * k - 1) * GAUSS_2 if points == 2 else (k - 1) * _GAUSS_3
            share = panel * (0.5 if points == 2 else (8 if k == 1 else 5) / 18)
            point = plus(start, done + panel * (0.5 + place), chord)
            shortfall = 1 / dot(point, point)
            offset = plus(source, -math.sqrt(shortfall), point)
            samples[count, 0] = min(max(dot(offset, offset), 1e-30), 4 - 1e-12)
            samples[count, 1] = share
            samples[count, 2] = share * moment * shortfall
            count += 1
        done = 1.0 if panel == 1 - done else done + panel
    return count


@inner
def stokes_term(profiles: Profiles, row: int, x: float, node: np.uint64, along: float) -> float:
    """What to multiply a sample's sweep by. A uniform sky is taken out, so the antipode is regular too."""
    excess = enclosed_at(profiles, row, node, along) - profiles.enclosed[-1, row] * x / 4
    return excess / (2 * np.pi * x * (1 - x / 4))


@inner
def by_outline(
    source: Vector, profiles: Profiles, row: int, corners: Array, area: float, samples: Array
) -> tuple[float, Vector]:
    """As `by_gauss`, by Stokes' theorem. The corners run anticlockwise."""
    total, circulation = profiles.enclosed[-1, row] * area / (4 * np.pi), (0.0, 0.0, 0.0)
    core = profiles.core[row // profiles.per_plane]
    for side in range(len(corners)):
        start, end = row_of(corners, side), row_of(corners, (side + 1) % len(corners))
        if start == end:
            continue
        mean = 0.0
        for k in range(sample_edge(source, start, end, core, profiles.rim, samples)):
            x = samples[k, 0]
            node, along = interval(x)
            total += samples[k, 2] * stokes_term(profiles, row, x, node, along)
            mean += samples[k, 1] * density_at(profiles, row, node, along)
        circulation = plus(circulation, mean, plus(end, -1.0, start))
    return total, cross(source, circulation)


@kernel
def over_pixels(
    axes: Array, profiles: Profiles, geometry: Array, corners: Array, planes: Array, first: int, last: int, out: Array
) -> None:
    """Fill out[0, j, i] with the integral of profile j of plane `planes[i]` over pixel i.

    If `out` has room, out[1] and out[2] get its derivatives along `axes[1]` and `axes[2]`,
    per radian. `axes[0]` is the source's position.
    """
    source, east, north = row_of(axes, 0), row_of(axes, 1), row_of(axes, 2)
    samples, work = np.empty((EDGE_SAMPLES, 3)), np.empty((7, _BATCH))
    for start in range(first, last, _BATCH):
        size, base = min(_BATCH, last - start), np.uint64(start)
        # Geometry first, in loops that vectorise; then the look-ups, which do not.
        for k in range(size):
            work[0, k], work[1, k], work[2, k] = two_samples(source, geometry, base + np.uint64(k))
        if len(out) > 1:
            _sample_slopes(source, east, geometry, base, work[1, :size], work[2], work[3], work[4])
            _sample_slopes(source, north, geometry, base, work[1, :size], work[2], work[5], work[6])
        for j in range(profiles.per_plane):
            for k in range(size):
                i = base + np.uint64(k)
                row, half_area = planes[i] * profiles.per_plane + j, geometry[AREA, i] / 2
                (near, near_slope), (far, far_slope) = (
                    line_at(profiles.lines, row, work[1, k]),
                    line_at(profiles.lines, row, work[2, k]),
                )
                out[0, j, i] = half_area * (near + far)
                if len(out) > 1:
                    out[1, j, i] = half_area * (near_slope * work[3, k] + far_slope * work[4, k])
                    out[2, j, i] = half_area * (near_slope * work[5, k] + far_slope * work[6, k])
        for k in range(size):
            i = base + np.uint64(k)
            if work[0, k] > 2 * (profiles.rim**2 + TWO_SAMPLES * geometry[LONGEST, i]):
                continue
            smoothness = (
                smooth_over(work[0, k], profiles.core[np.uint64(planes[i])], profiles.rim) / geometry[LONGEST, i]
            )
            for j in range(profiles.per_plane if smoothness <= TWO_SAMPLES else 0):
                row = planes[i] * profiles.per_plane + j
                out[0, j, i], gradient = over_close_pixel(
                    source, profiles, row, geometry, corners[i], i, smoothness > GAUSS, samples
                )
                if len(out) > 1:
                    out[1, j, i], out[2, j, i] = dot(gradient, east), dot(gradient, north)


@inner
def _sample_slopes(
    source: Vector,
    direction: Vector,
    geometry: Array,
    base: np.uint64,
    low: Array,
    high: Array,
    low_slope: Array,
    high_slope: Array,
) -> None:
    """How fast the two samples of each pixel from `base` on change, as the source moves in a direction."""
    for k in range(len(low)):
        i = base + np.uint64(k)
        offset = plus(source, -1.0, column_of(geometry, CENTRE, i))
        side_1, side_2 = column_of(geometry, SIDE_1, i), column_of(geometry, SIDE_2, i)
        widening = dot(offset, side_1) * dot(direction, side_1) + dot(offset, side_2) * dot(direction, side_2)
        mean_slope, spread_slope = 2 * dot(offset, direction), widening / (1.5 * (high[k] - low[k]))
        low_slope[k], high_slope[k] = mean_slope - spread_slope, mean_slope + spread_slope


@inner
def over_close_pixel(
    source: Vector,
    profiles: Profiles,
    row: int,
    geometry: Array,
    corners: Array,
    pixel: Index,
    use_gauss: bool,
    samples: Array,
) -> tuple[float, Vector]:
    if not use_gauss:
        total, gradient = by_outline(source, profiles, row, corners, geometry[AREA, pixel], samples)
        # In a steep tail the four sides cancel to less than their own errors, and Gauss does better.
        if total > 1e-5:
            return total, gradient
    return by_gauss(source, profiles.lines, row, geometry, pixel)


@kernel
def over_map(axes: Array, profiles: Profiles, first_plane: int, edges: Edges, areas: Array, out: Array) -> None:
    """Add to out[:, plane, j] each profile's weighted sum over a whole map, and its derivatives.

    `areas` is the weighted solid angle of each plane. The rest is as in `over_pixels`.
    """
    source, east, north = row_of(axes, 0), row_of(axes, 1), row_of(axes, 2)
    samples = np.empty((EDGE_SAMPLES, 3))
    planes, per_plane = len(areas), profiles.per_plane
    first_row, rows = first_plane * per_plane, planes * per_plane
    swept, mean, total = np.empty(rows), np.empty(rows), np.zeros((3, rows))
    core = profiles.core[first_plane : first_plane + planes].min()
    for edge in range(len(edges.ends)):
        start, end = row_of(edges.ends[edge], 0), row_of(edges.ends[edge], 1)
        swept[:], mean[:] = 0.0, 0.0
        for k in range(sample_edge(source, start, end, core, profiles.rim, samples)):
            x, share, sweep = row_of(samples, k)
            node, along = interval(x)
            for row in range(rows):
                swept[row] += sweep * stokes_term(profiles, first_row + row, x, node, along)
                mean[row] += share * density_at(profiles, first_row + row, node, along)
        outward = cross(source, plus(end, -1.0, start))
        eastward, northward = dot(outward, east), dot(outward, north)
        for plane in range(planes):
            step = edges.step[edge, plane]
            for row in range(plane * per_plane, (plane + 1) * per_plane):
                total[0, row] += step * swept[row]
                total[1, row] += step * mean[row] * eastward
                total[2, row] += step * mean[row] * northward
    for row in range(rows):
        total[0, row] += profiles.enclosed[-1, first_row + row] * areas[row // per_plane] / (4 * np.pi)
        for order in range(len(out)):
            out[order, first_plane + row // per_plane, row % per_plane] += total[order, row]
