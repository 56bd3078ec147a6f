"""A quick integral of a function with one known peak on a low plain, from a few hundred quasi-random points."""

import math
from itertools import combinations, product

import numpy as np
from scipy.special import chdtri, gammaln, logsumexp, ndtri

from gammalike.fitting.integrals.cubature import Integrand, Nodes
from gammalike.sky.values import Array

# Student's distributions, whose tails are longer than those of any peak.
_FREEDOM = 5
_ON_PEAK, _ON_PLAIN = 233, 144
_LEAST_EFFECTIVE = 70


def integrate_peak(function: Integrand, bounds: Array, peak: Array, steps: Array, plain: Array) -> Nodes | None:
    """`steps` are roughly the peak's widths, and `plain` holds the middle and the widths of the rest.

    Returns None if the weights show that the function is not as described.
    """
    if (shape := _quadratic(function, bounds, peak, steps)) is None:
        return None
    parts = [(*shape, _ON_PEAK), (plain[0], np.diag(plain[1]), _ON_PLAIN)]
    points = np.vstack([middle + _student(count, len(peak)) @ root.T for middle, root, count in parts])
    points = points[((points > bounds[0]) & (points < bounds[1])).all(axis=1)]
    density = logsumexp([math.log(count) + _log_student(points, middle, root) for middle, root, count in parts], axis=0)
    values, widths = function(points), np.exp(-density / len(peak))[:, None].repeat(len(peak), axis=1)
    weights = np.exp(values[:, 0] - density - (values[:, 0] - density).max())
    effective = weights.sum() ** 2 / (weights @ weights)
    return (
        Nodes(points, points, widths, values, np.array([0.5 / math.sqrt(effective)]))
        if effective > _LEAST_EFFECTIVE
        else None
    )


def _quadratic(function: Integrand, bounds: Array, peak: Array, steps: Array) -> tuple[Array, Array] | None:
    """The mode and a root of the covariance, from a parabola through the logarithm round `peak`."""
    size = len(peak)
    offsets = np.array([row for row in product((-1, 0, 1), repeat=size) if np.count_nonzero(row) < 3], float)
    pairs = [(i, i) for i in range(size)] + list(combinations(range(size), 2))
    design = np.column_stack([np.ones(len(offsets)), offsets, *(offsets[:, i] * offsets[:, j] for i, j in pairs)])
    root = np.diag(steps)
    for _ in range(2):
        points = peak + 1.2 * offsets @ root.T
        if (
            not ((points > bounds[0]) & (points < bounds[1])).all()
            or not np.isfinite(heights := function(points)[:, 0]).all()
        ):
            return None
        terms, hessian = np.linalg.lstsq(design, heights)[0], np.zeros((size, size))
        hessian[tuple(np.transpose(pairs))] = -terms[size + 1 :]
        curvatures, directions = np.linalg.eigh(hessian + hessian.T)
        if curvatures[0] < 0.05:
            return None
        whitening = directions / np.sqrt(curvatures)
        peak = peak + 1.2 * root @ whitening @ np.clip(terms[1 : size + 1] @ whitening, -3, 3)
        root = 1.2 * root @ whitening
    return peak, root


def _student(count: int, size: int) -> Array:
    """From Roberts' additive sequence, which fills a cube evenly in any number of dimensions."""
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (size + 2))
    shares = (0.5 + np.outer(np.arange(1, count + 1), ratio ** -np.arange(1, size + 2))) % 1
    return np.asarray(ndtri(shares[:, 1:]) / np.sqrt(chdtri(_FREEDOM, shares[:, :1]) / _FREEDOM))


def _log_student(points: Array, middle: Array, root: Array) -> Array:
    size, squares = len(middle), (np.linalg.solve(root, (points - middle).T) ** 2).sum(axis=0)
    scale = gammaln((_FREEDOM + size) / 2) - gammaln(_FREEDOM / 2) - size / 2 * math.log(_FREEDOM * math.pi)
    return np.asarray(scale - np.linalg.slogdet(root)[1] - (_FREEDOM + size) / 2 * np.log1p(squares / _FREEDOM))
