"""The maximum of a Poisson likelihood whose means are linear in a few parameters."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.logarithm import log
from gammalike.likelihood.maps.amplitude import exact_amplitude
from gammalike.likelihood.quadratic import bounded_step
from gammalike.parallel import called, inner, kernel
from gammalike.sky.values import Array

TOLERANCE = 1e-3
"""In ln L: the gain that a maximum may leave to its quadratic estimate."""


class Linear(NamedTuple):
    """Σ n·ln(1 + p·matrix) − p·totals − ½ p·stiffness·p, for p within its limits."""

    counts: Array
    matrix: Array
    """(parameters, bins)"""
    totals: Array
    stiffness: Array
    """It stands for bins that are not listed."""
    lower: Array
    upper: Array


@inner
def sum_of_products(first: Array, second: Array) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@called
def objective(model: Linear, point: Array, scale: Array) -> float:
    """Leaves 1 + p·matrix in `scale`."""
    scale[:] = 1.0
    value, impossible = -sum_of_products(point, model.totals), 0
    for j in range(len(point)):
        value -= point[j] * sum_of_products(model.stiffness[j], point) / 2
        for i in range(len(scale)):
            scale[i] += point[j] * model.matrix[j, i]
    for i in range(len(scale)):
        impossible += (scale[i] < 1e-12) & (model.counts[i] > 0)
        scale[i] = max(scale[i], 1e-12)
        value += model.counts[i] * log(scale[i])
    return -math.inf if impossible else value


@called
def start_amplitude(model: Linear, point: Array, work: Array) -> float:
    """Set the first parameter to its best value with the others held. Returns the `objective` without it.

    The first two rows of `work` are left with that scale, and with the first row of the matrix over it.
    """
    point[0] = 0.0
    value = objective(model, point, work[0])
    for i in range(len(model.counts)):
        work[1, i] = model.matrix[0, i] / work[0, i]
    best = exact_amplitude(model.counts, work[1], model.totals[0])[0]
    point[0] = min(best, model.upper[0]) if best > model.lower[0] else model.lower[0]
    return value


@kernel
def maximise_linear(model: Linear, point: Array, work: Array, tolerance: float) -> tuple[float, Array, Array]:
    """Move `point` to the maximum. Returns that, with the gradient and minus the Hessian there.

    `work` is (2, bins), and is left with the `objective`'s scale in its first row.
    """
    size, scale, weighted, matrix = len(point), work[0], work[1], model.matrix
    gradient, hessian, trial, room = np.empty(size), np.empty((size, size)), np.empty(size), np.empty((2, size))
    value = objective(model, point, scale)
    for _ in range(50):
        for j in range(size):
            slope = -model.totals[j] - sum_of_products(model.stiffness[j], point)
            for i in range(len(scale)):
                share = model.counts[i] * matrix[j, i] / scale[i]
                slope += share
                weighted[i] = share / scale[i]
            gradient[j], room[0, j], room[1, j] = slope, model.lower[j] - point[j], model.upper[j] - point[j]
            for k in range(j + 1):
                hessian[j, k] = hessian[k, j] = sum_of_products(weighted, matrix[k]) + model.stiffness[j, k]
        step, gain = bounded_step(hessian, gradient, room[0], room[1])
        if gain < tolerance:
            return value + gain, gradient, hessian
        share, reached = 2.0, -np.inf
        while not reached > value and share > 1e-6:
            share /= 2
            for j in range(size):
                trial[j] = point[j] + share * step[j]
            reached = objective(model, trial, scale)
        if not reached > value:
            objective(model, point, scale)
            break
        value = reached
        for j in range(size):
            point[j] = trial[j]
    return value, gradient, hessian
