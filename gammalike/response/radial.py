"""Radial profiles, tabulated so that compiled code can read them quickly.

The argument is always x, the squared chord between two unit vectors. On the sphere
dΩ = π dx exactly, so a profile that is piecewise linear in x integrates exactly. The nodes
are 64 to an octave of x + X0, which lets the bits of a float give the interval with no logarithm.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from gammalike.parallel import inner, kernel
from gammalike.response.psf import PSF
from gammalike.sky.values import Array

X0 = 2.0**-34
_SHIFT = 52 - 6
_FIRST = int(np.float64(X0).view(np.int64))
NODES: Array = (_FIRST + (np.arange(36 * 64 + 2) << _SHIFT)).view(np.float64) - X0
_CLIFF = 0.015
_LAST = len(NODES) - 2
_ANGLES = 2 * np.arcsin(np.sqrt(np.minimum(NODES, 4)) / 2)
_LOG_NODES, _PER_WIDTH = np.log(NODES + X0), 1 / np.diff(NODES)
# Crowding the rings at both ends follows the square-root behaviour of a disk's arcs there.
_RING_STEPS = (1 - np.cos(np.linspace(0, np.pi, 129))) / 2


class Profiles(NamedTuple):
    """The same number of profiles for each energy plane. Row `plane * per_plane + j` is its j-th."""

    density: Array
    """(nodes, rows), per steradian."""
    enclosed: Array
    """(nodes, rows): the integral of the density within each node."""
    lines: Array
    """The density again, for `line_at`."""
    core: Array
    """(planes,): the squared angle over which the profiles change at their centre or rim."""
    rim: float
    """In radians, the radius of a sharp edge, or else 0."""
    per_plane: int

    @classmethod
    def of(cls, density: Array, enclosed: Array, core: Array, rim: float, per_plane: int) -> Self:
        density = np.ascontiguousarray(density)
        return cls(density, np.ascontiguousarray(enclosed), as_lines(density), core, rim, per_plane)


@kernel
def as_lines(density: Array) -> Array:
    """(nodes, rows) densities as a flat list, row by row, of each interval's intercept and slope in x + X0."""
    lines = np.empty((density.shape[1], len(NODES) - 1, 2))
    # Blocks of nodes stay in the processor's cache while they are turned.
    for first in range(0, len(NODES) - 1, 64):
        for row in range(density.shape[1]):
            for node in range(np.uint64(first), np.uint64(min(first + 64, len(NODES) - 1))):
                slope = (density[node + np.uint64(1), row] - density[node, row]) * _PER_WIDTH[node]
                lines[row, node, 0], lines[row, node, 1] = density[node, row] - slope * (NODES[node] + X0), slope
    return lines.reshape(-1)


@inner
def interval(x: float) -> tuple[np.uint64, float]:
    """The node below `x`, and how far `x` is on its way to the next. `x` must not be negative."""
    bits = np.uint64(np.float64(x + X0).view(np.int64) - _FIRST)
    along = np.int64(bits & np.uint64((1 << _SHIFT) - 1)) * 2.0**-_SHIFT
    return min(bits >> np.uint64(_SHIFT), np.uint64(_LAST)), float(along)


@inner
def line_at(lines: Array, row: int, shifted: float) -> tuple[float, float]:
    """A profile's value and derivative at x = `shifted` − X0. This is the innermost step of most sums."""
    node = min(np.uint64((np.float64(shifted).view(np.int64) >> _SHIFT) - (_FIRST >> _SHIFT)), np.uint64(_LAST))
    place = np.uint64(2) * (np.uint64(row) * np.uint64(_LAST + 1) + node)
    slope = lines[place + np.uint64(1)]
    return lines[place] + slope * shifted, slope


@inner
def density_at(profiles: Profiles, row: int, node: np.uint64, along: float) -> float:
    """A profile's value at the place that `interval` returned; the way to read many rows at one place."""
    low = profiles.density[node, np.uint64(row)]
    return low + along * (profiles.density[node + np.uint64(1), np.uint64(row)] - low)


@inner
def enclosed_at(profiles: Profiles, row: int, node: np.uint64, along: float) -> float:
    """A profile's integral within the place that `interval` returned."""
    width = NODES[node + np.uint64(1)] - NODES[node]
    return profiles.enclosed[node, np.uint64(row)] + np.pi * along * width * density_at(profiles, row, node, along / 2)


@kernel
def integrate(density: Array) -> Array:
    """The integral within each node of (nodes, rows) densities."""
    enclosed = np.zeros(density.shape)
    for node in range(1, len(NODES)):
        half_ring = np.pi / 2 * (min(NODES[node], 4) - min(NODES[node - 1], 4))
        for row in range(density.shape[1]):
            enclosed[node, row] = enclosed[node - 1, row] + half_ring * (density[node, row] + density[node - 1, row])
    return enclosed


def profiles_from(density: Array, totals: Array, per_plane: int, core: Array | None = None) -> Profiles:
    """Smooth, centrally peaked densities, scaled in place to the given integrals."""
    enclosed = integrate(density)
    scale = totals / enclosed[-1]
    if core is None:
        high = density >= density.max(axis=0) / 2
        half_height = NODES[-np.argmax(high[::-1], axis=0)]
        # For a King function with gamma = 2, this factor gives 2γσ².
        core = 2.4 * np.where(half_height > 0, half_height, 4).reshape(-1, per_plane).min(axis=1)
    density *= scale
    enclosed *= scale
    return Profiles.of(density, enclosed, core, 0.0, per_plane)


def tabulate(psfs: list[PSF], energies: Array) -> Profiles:
    """For each plane, its PSF at a row of `energies`."""
    rows = [(psf, energy) for psf, row in zip(psfs, energies, strict=True) for energy in row]
    density = np.column_stack([psf.density(energy, np.degrees(_ANGLES)) for psf, energy in rows])
    density[density < 1e-200] = 0
    profiles = profiles_from(density, np.array([psf.total(energy) for psf, energy in rows]), energies.shape[1])
    # A table that stops while still high has a sharp edge, like a disk.
    cliffs = np.flatnonzero((-np.diff(density, axis=0) > _CLIFF * density.max(axis=0)).any(axis=1))
    rim = _ANGLES[cliffs[-1]] if len(cliffs) else 0.0
    return profiles._replace(rim=rim, core=np.minimum(profiles.core, (rim / 20) ** 2)) if rim else profiles


def mix(profiles: Profiles, weights: Array) -> Profiles:
    """One profile per plane: the sum of its rows with `weights` (planes, per_plane)."""
    density, enclosed = (
        np.einsum("npj,pj->np", table.reshape(len(NODES), *weights.shape), weights)
        for table in (profiles.density, profiles.enclosed)
    )
    return Profiles.of(density, enclosed, profiles.core, profiles.rim, 1)


def convolve(
    psf: Profiles, ring_mean: Callable[[Array, Array], Array], reach: float, sharp_edge: bool, growth: float = 1.0
) -> Profiles:
    """The PSF spread by a radial shape that ends at `growth` × `reach` radians. See `Extended.ring_mean`.

    The nodes that are worked out do not depend on `growth`, so the result is smooth in it.
    """
    # Far inside the shape and the PSF, the result is flat.
    first = int(np.searchsorted(NODES, 1e-4 * reach**2))
    # Except round a sharp edge it is smooth enough to interpolate from every fourth node.
    nodes = np.arange(first, len(NODES))
    nodes = nodes[((nodes - nodes[-1]) % 4 == 0) | (np.abs(_ANGLES[nodes] / reach - 1) < 0.25 * sharp_edge)]
    offsets, end = _ANGLES[nodes, None], growth * reach
    # Only circles whose radius is within `end` of the offset cross the shape's outline.
    inmost = np.abs(offsets - end) if sharp_edge else np.maximum(offsets - end, 0)
    radii = inmost + (np.minimum(offsets + end, np.pi) - inmost) * _RING_STEPS
    middles = np.hstack([inmost / 2, radii[:, 1::2]])
    known = _sum_rings(psf, 4 * np.sin(radii[:, ::2] / 2) ** 2, ring_mean(offsets, middles))
    density = _between_nodes(nodes, np.log(np.maximum(known, 1e-250)))
    np.exp(density, out=density)
    density[density < 1e-200] = 0
    spread = profiles_from(density, psf.enclosed[-1], psf.per_plane, psf.core if sharp_edge else None)
    return spread._replace(rim=reach * sharp_edge)


@kernel
def _between_nodes(nodes: Array, values: Array) -> Array:
    """Rows of values at some nodes, the last included, interpolated onto all of them in ln x."""
    filled, upper = np.empty((len(NODES), values.shape[1])), 1
    for node in range(len(NODES)):
        upper += node > nodes[upper]
        low, high = _LOG_NODES[nodes[upper - 1]], _LOG_NODES[nodes[upper]]
        along = max(_LOG_NODES[node] - low, 0.0) / (high - low)
        for row in range(values.shape[1]):
            filled[node, row] = values[upper - 1, row] + along * (values[upper, row] - values[upper - 1, row])
    return filled


@kernel
def _sum_rings(psf: Profiles, bounds: Array, brightness: Array) -> Array:
    """Σ brightness × the PSF's share between one bound and the one before it, for each offset."""
    rows = psf.density.shape[1]
    total, previous = np.zeros((len(bounds), rows)), np.zeros(rows)
    for offset in range(len(bounds)):
        sums, previous[:] = total[offset], 0.0
        for ring in range(bounds.shape[1]):
            node, along = interval(bounds[offset, ring])
            # As `enclosed_at`, for all rows at once.
            area, weight = np.pi * along * (NODES[node + np.uint64(1)] - NODES[node]), brightness[offset, ring]
            within, low, high = psf.enclosed[node], psf.density[node], psf.density[node + np.uint64(1)]
            for row in range(rows):
                inside = within[row] + area * (low[row] + along / 2 * (high[row] - low[row]))
                sums[row] += max(inside - previous[row], 0.0) * weight
                previous[row] = inside
    return total
