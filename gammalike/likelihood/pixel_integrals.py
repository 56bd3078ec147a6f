"""Integrals of a radial profile over pixels and over whole maps, with their position derivatives.

Three rules share the work. Far from the source two samples of the profile do; nearer, a 3 × 3
Gauss rule; and where the profile is sharper than the pixel, Stokes' theorem turns the area into
an integral round its outline, which holds for any ratio of the two. The last also gives a whole
map's total from only those pixel sides across which the weight changes.
"""

import math
from typing import NamedTuple

import numpy as np

from gammalike.parallel import called, inner, kernel
from gammalike.response.radial import NODES, X0, Profiles, density_at, enclosed_at, interval, line_at
from gammalike.sky.values import Array, Index

Vector = tuple[float, float, float]

# The rows of a geometry array, which has one column per pixel.
CENTRE, SIDE_1, SIDE_2, AREA, MEAN_SHIFT, SPREAD, LONGEST, ELONGATION, OUTLINE = 0, 3, 6, *range(9, 15)

# How many pixel sides the profile must be smooth over, squared, for each rule to reach about 1e-4.
TWO_SAMPLES, GAUSS = 8.0**2, 2.0**2
# A rim is an integral of the PSF, and its pixels hold a small part of the image, so simpler rules serve there.
_SMOOTHER_RIM = 6.0

EDGE_SAMPLES = 300
_BATCH = 256
GAUSS_2 = 0.5 / math.sqrt(3)
_GAUSS_3 = 0.5 * math.sqrt(0.6)


class Pixels(NamedTuple):
    """The pixels of a list of rows, many of which may share one."""

    geometry: Array
    corners: Array
    """(outlines, points, 3), anticlockwise. The geometry's OUTLINE says which is a pixel's."""
    column: Array
    """Each row's column of the geometry."""
    in_order: bool = False
    """Whether each row has the column of its own number, which is quicker to read."""

    def own_copy(self) -> Pixels:
        """The same pixels, in order."""
        columns = np.arange(len(self.column), dtype=np.uint32)
        return Pixels(self.geometry.take(self.column, axis=1), self.corners, columns, True)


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
            np.arange(len(outlines)),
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


@called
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


@inner
def cap_terms(cap: Array) -> tuple[float, float, float, float]:
    return cap[0], cap[1], cap[2], cap[3]


@inner
def cap_at(cap: tuple[float, float, float, float], cut: float, x: float) -> tuple[float, float]:
    """A cubic in 1 − x / cut, and its derivative with x."""
    depth = 1 - x / cut
    value = cap[0] + depth * (cap[1] + depth * (cap[2] + depth * cap[3]))
    return value, -(cap[1] + depth * (2 * cap[2] + 3 * depth * cap[3])) / cut


@kernel
def over_pixels(
    axes: Array, profiles: Profiles, pixels: Pixels, runs: Array, cuts: Array, caps: Array, out: Array
) -> None:
    """Fill out[0, j] with the integrals of each plane's profile j over the rows of the (plane, first, count) `runs`.

    `axes[0]` is the source's position. If there are two more axes, out[1] and out[2] get the derivatives along them,
    per radian. Each profile has its cap taken off, and counts only within its plane's cut.
    """
    samples, work, close = np.empty((EDGE_SAMPLES, 3)), np.empty((8, _BATCH)), np.empty(_BATCH + 1, np.uint32)
    entry = 0
    for run in range(len(runs)):
        plane, last = runs[run, 0], runs[run, 1] + runs[run, 2]
        for start in range(runs[run, 1], last, _BATCH):
            columns = pixels.column[start : min(start + _BATCH, last)]
            count = _sample(axes, profiles, plane, pixels, columns, cuts[plane], work, close)
            for j in range(profiles.per_plane):
                row = plane * profiles.per_plane + j
                _look_up(profiles.lines, row, work, out, j, entry, len(columns))
                for k in close[:count]:
                    use_gauss = work[0, k] > GAUSS * pixels.geometry[LONGEST, columns[k]]
                    out[0, j, entry + k], gradient = over_close_pixel(
                        row_of(axes, 0), profiles, row, pixels, columns[k], use_gauss, samples
                    )
                    for order in range(1, len(axes)):
                        out[order, j, entry + k] = dot(gradient, row_of(axes, order))
                if caps[row, 0]:
                    _take_off(caps[row], cuts[plane], work, out, j, entry, len(columns))
            entry += len(columns)


@called
def _sample(
    axes: Array, profiles: Profiles, plane: int, pixels: Pixels, columns: Array, cut: float, work: Array, close: Array
) -> int:
    """Fill `work` for some pixels, list those that need more than two samples, and count them.

    Its rows are the squared angle over which the image is smooth, the two samples, half the area, and the samples'
    slopes along each axis.
    """
    source, core, rim, geometry = row_of(axes, 0), profiles.core[plane], profiles.rim, pixels.geometry
    first, count = np.uint64(columns[0]), np.uint64(0)
    # Each loop stands twice so that the compiler can vectorise the first.
    for k in range(len(columns) if pixels.in_order else 0):
        work[0, k], work[1, k], work[2, k] = two_samples(source, geometry, first + np.uint64(k))
    for k in range(0 if pixels.in_order else len(columns)):
        work[0, k], work[1, k], work[2, k] = two_samples(source, geometry, np.uint64(columns[k]))
    for order in range(1, len(axes)):
        low, high, direction = work[2 + 2 * order], work[3 + 2 * order], row_of(axes, order)
        for k in range(len(columns) if pixels.in_order else 0):
            low[k], high[k] = _sample_slopes(source, direction, geometry, first + np.uint64(k), work[2, k] - work[1, k])
        for k in range(0 if pixels.in_order else len(columns)):
            low[k], high[k] = _sample_slopes(
                source, direction, geometry, np.uint64(columns[k]), work[2, k] - work[1, k]
            )
    for k in range(len(columns)):
        x, longest = work[0, k], geometry[LONGEST, columns[k]]
        work[0, k] = smooth_over(x, core, rim) * (_SMOOTHER_RIM if rim**2 > GAUSS * longest else 1.0)
        work[3, k] = geometry[AREA, columns[k]] / 2 if x < cut else 0.0
        # Listing them first avoids a branch that cannot be predicted.
        close[count] = k
        count += np.uint64((work[0, k] <= TWO_SAMPLES * longest) & (x < cut))
    return int(count)


@inner
def _look_up(lines: Array, row: int, work: Array, out: Array, j: int, entry: int, size: int) -> None:
    for k in range(size):
        (near, near_slope), (far, far_slope) = line_at(lines, row, work[1, k]), line_at(lines, row, work[2, k])
        at = np.uint64(entry + k)
        out[0, j, at] = work[3, k] * (near + far)
        if len(out) > 1:
            out[1, j, at] = work[3, k] * (near_slope * work[4, k] + far_slope * work[5, k])
            out[2, j, at] = work[3, k] * (near_slope * work[6, k] + far_slope * work[7, k])


@inner
def _take_off(cap: Array, cut: float, work: Array, out: Array, j: int, entry: int, size: int) -> None:
    terms = cap_terms(cap)
    for k in range(size):
        out[0, j, np.uint64(entry + k)] -= work[3, k] * (
            cap_at(terms, cut, work[1, k])[0] + cap_at(terms, cut, work[2, k])[0]
        )
    for order in range(1, len(out)):
        for k in range(size):
            near, far = cap_at(terms, cut, work[1, k])[1], cap_at(terms, cut, work[2, k])[1]
            out[order, j, np.uint64(entry + k)] -= work[3, k] * (
                near * work[2 + 2 * order, k] + far * work[3 + 2 * order, k]
            )


@inner
def _sample_slopes(
    source: Vector, direction: Vector, geometry: Array, pixel: Index, apart: float
) -> tuple[float, float]:
    """How fast a pixel's two samples, which are so far `apart`, change as the source moves in a direction."""
    offset = plus(source, -1.0, column_of(geometry, CENTRE, pixel))
    side_1, side_2 = column_of(geometry, SIDE_1, pixel), column_of(geometry, SIDE_2, pixel)
    widening = dot(offset, side_1) * dot(direction, side_1) + dot(offset, side_2) * dot(direction, side_2)
    mean_slope, spread_slope = 2 * dot(offset, direction), widening / (1.5 * apart)
    return mean_slope - spread_slope, mean_slope + spread_slope


@called
def over_close_pixel(
    source: Vector, profiles: Profiles, row: int, pixels: Pixels, pixel: Index, use_gauss: bool, samples: Array
) -> tuple[float, Vector]:
    geometry = pixels.geometry
    if not use_gauss:
        corners = pixels.corners[int(geometry[OUTLINE, pixel])]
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
    source, samples, per_plane = row_of(axes, 0), np.empty((EDGE_SAMPLES, 3)), profiles.per_plane
    first, rows = first_plane * per_plane, len(areas) * per_plane
    swept, mean, steps, total = np.zeros(rows), np.zeros(rows), np.empty(rows), np.zeros((len(axes), rows))
    whole, core = profiles.enclosed[-1, first : first + rows], 4.0
    for plane in range(len(areas)):
        core = min(core, profiles.core[first_plane + plane])
    for edge in range(len(edges.ends)):
        start, end = row_of(edges.ends[edge], 0), row_of(edges.ends[edge], 1)
        for k in range(sample_edge(source, start, end, core, profiles.rim, samples)):
            x, share, sweep = row_of(samples, k)
            node, along = interval(x)
            # As `stokes_term` and `density_at`, for all rows at once.
            scale, ring = (
                sweep / (2 * np.pi * x * (1 - x / 4)),
                np.pi * along * (NODES[node + np.uint64(1)] - NODES[node]),
            )
            within, low = profiles.enclosed[node, first:], profiles.density[node, first:]
            high = profiles.density[node + np.uint64(1), first:]
            for row in range(rows):
                rise = along * (high[row] - low[row])
                swept[row] += scale * (within[row] + ring * (low[row] + rise / 2) - whole[row] * x / 4)
                mean[row] += share * (low[row] + rise)
        for j in range(per_plane):
            for plane in range(len(areas)):
                steps[np.uint64(plane * per_plane + j)] = edges.step[edge, plane]
        for order in range(1, len(axes)):
            outward = dot(cross(source, plus(end, -1.0, start)), row_of(axes, order))
            for row in range(rows):
                total[order, row] += steps[row] * mean[row] * outward
        for row in range(rows):
            total[0, row] += steps[row] * swept[row]
            swept[row], mean[row] = 0.0, 0.0
    for row in range(rows):
        total[0, row] += whole[row] * areas[row // per_plane] / (4 * np.pi)
        for order in range(len(axes)):
            out[order, first_plane + row // per_plane, row % per_plane] += total[order, row]
