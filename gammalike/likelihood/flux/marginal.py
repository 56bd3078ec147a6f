"""The flux integral with other parameters marginalised by Laplace's method, cut at their limits."""

import math

import numpy as np

from gammalike.likelihood.flux.curve import FAR_LIMIT, RIGID, Curve, Response, log_share_inside, reach
from gammalike.likelihood.flux.integral import FluxRule, integrate
from gammalike.likelihood.linear import TOLERANCE, Linear, maximise_linear, objective, start_amplitude, sum_of_products
from gammalike.likelihood.maps.amplitude import NO_FAR_BINS
from gammalike.likelihood.quadratic import solve
from gammalike.parallel import kernel
from gammalike.sky.values import Array


@kernel
def log_volume(hessian: Array, gradient: Array, thirds: Array, room: Array, pushed: Array, direction: Array) -> float:
    """What integrating over flat priors adds to a maximum of ln L that has this (2, parameters) room round it.

    Factors that are the same for any maximum are left out. `direction` is set to hessian⁻¹ · `pushed`.
    """
    size = len(gradient)
    factor, volume = np.empty((size, size)), 0.0
    solve(hessian, pushed, np.arange(size), factor, direction)
    for j in range(size):
        volume += log_share_inside(gradient[j], hessian[j, j], thirds[j], room[0, j], room[1, j])
        volume -= math.log(factor[j, j])
    return volume


@kernel
def _thirds(model: Linear, point: Array, hessian: Array, scale: Array) -> Array:
    """For `log_share_inside`: half of each parameter's own third derivative, if it is near a limit."""
    thirds = np.zeros(len(point))
    for j in range(len(point)):
        if min(point[j] - model.lower[j], model.upper[j] - point[j]) ** 2 * hessian[j, j] <= FAR_LIMIT**2:
            for i in range(len(scale)):
                thirds[j] += model.counts[i] * (model.matrix[j, i] / scale[i]) ** 3
    return thirds


@kernel
def log_marginal(model: Linear, point: Array, work: Array) -> tuple[float, float]:
    """Move `point` to the maximum, and return that and the logarithm of the marginal likelihood.

    A parameter whose limits are equal is held.
    """
    value, gradient, hessian = maximise_linear(model, point, work, TOLERANCE)
    room, thirds = np.empty((2, len(point))), _thirds(model, point, hessian, work[0])
    for j in range(len(point)):
        room[0, j], room[1, j] = model.lower[j] - point[j], model.upper[j] - point[j]
        if room[0, j] == room[1, j]:
            hessian[j], hessian[:, j] = 0.0, 0.0
            hessian[j, j], gradient[j], room[0, j], room[1, j] = 1.0, 0.0, -math.inf, math.inf
    return value, value + log_volume(hessian, gradient, thirds, room, gradient, np.empty(len(point)))


@kernel
def marginal_integral(
    model: Linear, point: Array, origin: float, rule: FluxRule, unit: float, work: Array, nodes: Array
) -> tuple[float, float, float, int]:
    """`integrate` for a model whose first parameter is the amplitude; with the maximum of its objective third.

    `point` starts with the others at a good guess, and ends at the maximum. ln(L / L₀) is the marginal likelihood
    less `origin`.
    The amplitude has no stiffness. `work` is (2, bins).
    """
    size, counts, ratios, base, shifts = len(point), model.counts, model.matrix[0], work[0], work[1]
    value = start_amplitude(model, point, work)
    if size == 1:
        curve = Curve(counts, work[1], base, shifts, -model.totals[0], *NO_FAR_BINS, RIGID)
        whole, below, count = integrate(
            curve, rule, unit, point[0], (0.0, rule.power * value - origin), np.empty(5), nodes
        )
        return whole, below, objective(model, point, base), count

    value, gradient, hessian = maximise_linear(model, point, work, TOLERANCE)
    others, curvature, room, direction = point[1:], hessian[1:, 1:].copy(), np.empty((2, size - 1)), np.empty(size - 1)
    for j in range(size - 1):
        room[0, j], room[1, j] = model.lower[j + 1] - others[j], model.upper[j + 1] - others[j]
    thirds = _thirds(model, point, hessian, base)
    volume = log_volume(curvature, gradient[1:], thirds[1:], room, hessian[0, 1:], direction)
    # As the amplitude changes, the others follow it along this direction.
    length = math.sqrt(max(sum_of_products(direction, hessian[0, 1:]), 1e-300))
    shifts[:] = 0.0
    linear, pull, stiffness = -model.totals[0], 0.0, 0.0
    for j in range(size - 1):
        direction[j] /= length
    for j in range(size - 1):
        row = model.stiffness[j + 1]
        pull -= direction[j] * (model.totals[j + 1] + sum_of_products(row[1:], others))
        stiffness += direction[j] * sum_of_products(row[1:], direction)
        for i in range(len(counts)):
            shifts[i] += direction[j] * model.matrix[j + 1, i]
    for i in range(len(counts)):
        base[i] -= point[0] * ratios[i]
    back, forth = reach(direction, room[0], room[1])
    curve = Curve(counts, ratios, base, shifts, linear, *NO_FAR_BINS, Response(pull, 0.0, stiffness, back, forth))
    anchor = point[0], rule.power * value + volume - origin
    whole, below, count = integrate(curve, rule, unit, point[0], anchor, np.empty(5), nodes)
    return whole, below, value, count
