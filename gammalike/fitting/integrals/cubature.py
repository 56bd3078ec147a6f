"""Adaptive integration, in a few dimensions, of a function whose logarithm is smooth however sharp its peak.

Each cell has three Gauss points along each axis. The quadratic through their logarithms shows what those points
miss, a peak between them included, and the cells that may be missing most are halved.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from gammalike.likelihood.flux.integral import GAUSS_NODES, GAUSS_WEIGHTS
from gammalike.sky.values import Array

Integrand = Callable[[Array], Array]
"""From (points, dimensions) to (points, columns). The first columns are logarithms to integrate."""

# Over a cell in which the logarithm falls by more than this, the quadratic may itself be off by a share of that fall.
_STEEP, _MISFIT = 8.0, 0.1
# The share of a cell's integral that is in doubt if the function is zero in a part of it.
_CUT_CELL = 0.15


class _Stencil(NamedTuple):
    nodes: Array
    widths: Array
    """(nodes, dimensions): the part of the unit cell that each stands for."""
    to_fine: Array
    fine_weights: Array


@cache
def _stencil(dimensions: int) -> _Stencil:
    # Lobatto's rule reaches the cell's faces, where a steep function is highest.
    inner = math.sqrt(3 / 7) / 2
    fine, weights = np.array([0, 0.5 - inner, 0.5, 0.5 + inner, 1]), np.array([9, 49, 64, 49, 9]) / 180
    to_fine = np.vander(fine, 3) @ np.linalg.inv(np.vander(GAUSS_NODES, 3))
    nodes, widths = (np.array(list(product(one, repeat=dimensions))) for one in (GAUSS_NODES, GAUSS_WEIGHTS))
    return _Stencil(
        nodes,
        widths,
        reduce(np.kron, [to_fine] * dimensions, np.ones((1, 1))),
        reduce(np.kron, [weights] * dimensions, np.ones(1)),
    )


class Nodes(NamedTuple):
    """The points of a finished integration."""

    points: Array
    corners: Array
    widths: Array
    """With `corners`, the box that each point stands for."""
    values: Array
    errors: Array
    """The relative error of each integrated column."""
    log_volumes: Array

    def log_masses(self, column: int = 0) -> Array:
        return np.asarray(self.values[:, column] + self.log_volumes)

    def log_integral(self, column: int = 0) -> float:
        return float(logsumexp(self.log_masses(column)))


def integrate(
    function: Integrand, edges: Sequence[Array], tolerances: Sequence[float], most: int, largest: float = 1.0
) -> Nodes:
    """Start from the cells between these edges along each axis, and stop at about `most` points.

    There is one relative tolerance for each column to integrate. No cell keeps more than the
    share `largest` of the first.
    """
    dimensions, stencil = len(edges), _stencil(len(edges))
    low = np.array(list(product(*(axis[:-1] for axis in edges))))
    size = np.array(list(product(*map(np.diff, edges))))

    def evaluate(low: Array, size: Array) -> tuple[Array, Array]:
        points = low[:, None] + size[:, None] * stencil.nodes
        values = function(points.reshape(len(low) * len(stencil.nodes), dimensions))
        values = values.reshape(len(low), len(stencil.nodes), -1)
        volumes = np.log(size).sum(axis=1)[:, None]
        return values, np.stack([_assess(values[..., c] + volumes, dimensions) for c in range(len(tolerances))], axis=1)

    values, reports = evaluate(low, size)
    while True:
        totals = np.maximum(logsumexp(reports[..., 0], axis=0), -1e300)
        shares, doubts = (np.exp(np.minimum(reports[..., k] - totals, 300)) for k in (0, 1))
        # Cells err to either side, so their errors partly cancel.
        errors = np.sqrt((doubts**2).sum(axis=0)) * 0.8 + 0.2 * doubts.sum(axis=0)
        urges = np.where(errors > tolerances, doubts / np.maximum(doubts.max(axis=0), 1e-300), 0.0)
        heavy = shares[:, 0] > largest + 1e-9
        # Until the peak is found, the cells that are far behind it cannot be judged.
        urges = np.where((doubts > 1) & (doubts > 1e-3 * doubts.max(axis=0)), 1.0, urges)
        chosen = np.flatnonzero((urges.max(axis=1) > 0.15) | (heavy & (doubts[:, 0].max() < 1)))
        if not len(chosen) or not dimensions or values[..., 0].size >= most:
            break
        roughness = reports[chosen, urges[chosen].argmax(axis=1), 2:]
        new_low, new_size = _halved(low[chosen], size[chosen], roughness >= 0.5 * roughness.max(axis=1, keepdims=True))
        olds, news = (low, size, values, reports), (new_low, new_size, *evaluate(new_low, new_size))
        low, size, values, reports = (
            np.concatenate([np.delete(old, chosen, axis=0), new]) for old, new in zip(olds, news, strict=True)
        )
    corners = np.select([stencil.nodes < 0.4, stencil.nodes < 0.6], [0, 5 / 18], 13 / 18)
    parts = low[:, None] + size[:, None] * stencil.nodes, low[:, None] + size[:, None] * corners
    flat = (array.reshape(values[..., 0].size, -1) for array in (*parts, size[:, None] * stencil.widths, values))
    points, starts, widths, columns = flat
    return Nodes(points, starts, widths, columns, errors, np.log(widths).sum(axis=1))


def _assess(logs: Array, dimensions: int) -> Array:
    """For each cell: the logarithms of its integral and of that one's error, then its roughness along each axis."""
    stencil, present = _stencil(dimensions), np.isfinite(logs)
    top = np.where(present.any(axis=1), logs.max(axis=1), -1e300)[:, None]
    relative = np.where(present, logs - top, np.where(present, logs - top, 0).min(axis=1, keepdims=True))
    relative, weights = np.maximum(relative, -1e100), stencil.widths.prod(axis=1)
    filled, integral = np.exp(relative) @ weights, (np.exp(relative) * present) @ weights
    fine = relative @ stencil.to_fine.T
    fall, highest = np.ptp(fine, axis=1), fine.max(axis=1)
    difference = np.abs(
        np.exp(fine - highest[:, None]) @ stencil.fine_weights - filled * np.exp(np.minimum(-highest, 700))
    )
    cube, roughness, bends = (-1, *[3] * dimensions), [], np.zeros(len(logs))
    for axis in range(1, dimensions + 1):
        (first, middle, last), inside = (np.moveaxis(a.reshape(cube), axis, 0) for a in (relative, present))
        near_top = np.exp(
            np.maximum.reduce([first, middle, last]) / np.maximum(fall, 4).reshape(-1, *[1] * (dimensions - 1)) * 2
        )
        bend = np.abs(first + last - 2 * middle)
        change = (bend + np.abs(last - first) / 3) * near_top + 3 * (inside.any(axis=0) & ~inside.all(axis=0))
        roughness.append(change.reshape(len(logs), -1).max(axis=1))
        bends += (bend * near_top).reshape(len(logs), -1).mean(axis=1)
    # The quadratic cannot show its own misfit, which grows with its curvature.
    misfit = 0.01 * np.minimum(bends, 3) ** 2 + _CUT_CELL * ~present.all(axis=1)
    with np.errstate(divide="ignore"):
        error = np.logaddexp(np.log(difference) + highest, np.log(misfit * filled))
        error = np.where(fall > _STEEP, np.maximum(error, highest + _MISFIT * fall - 4), error)
        return np.column_stack(
            [np.log(integral) + top[:, 0], np.where(integral > 0, error + top[:, 0], -np.inf), *roughness]
        )


def _halved(low: Array, size: Array, along: Array) -> tuple[Array, Array]:
    for axis in range(low.shape[1]):
        cut = along[:, axis]
        size = size.copy()
        size[cut, axis] /= 2
        upper = low[cut]
        upper[:, axis] += size[cut, axis]
        low, size, along = (np.concatenate(pair) for pair in ((low, upper), (size, size[cut]), (along, along[cut])))
    return low, size
