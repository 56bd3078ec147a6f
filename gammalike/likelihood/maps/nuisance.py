"""One position's amplitude, with the null model's parameters refitted too.

With y = θ·∂ln λ in each bin, the null's own change is −½ θ·H·θ to second order. Near bins correct that to
their exact Σ n·ln(1 + a·r + y). Far bins stay quadratic, about the amplitude found with θ = 0.
"""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.flux.curve import RIGID, Response, reach
from gammalike.likelihood.linear import sum_of_products
from gammalike.likelihood.logarithm import log
from gammalike.likelihood.maps.probe import Null
from gammalike.likelihood.quadratic import bounded_step
from gammalike.parallel import called, inner, kernel
from gammalike.sky.values import Array

_NEGLIGIBLE_GAIN, _ALIKE = 2e-3, 0.05
# Shares of a parameter's information in the near bins: from which they count, and from which they change its curvature.
_NEGLIGIBLE_SHARE, _SLIGHT_SHARE = 1e-7, 1e-3
# Relative errors: of Σ n·r·∂ln λ from the lattice, and of the third-order terms that `far_gain` stands for.
_CROSS_ERROR, _MIXED_ERROR = 2e-3, 0.3
# From so many parameters of slight share on, a quick pass knows each only by its mean in every plane.
_MANY_SLIGHT = 8
# After the first so many near bins of a plane, one in a few is enough for those means and for the shares.
_SINGLY, _ONE_IN = 32, 8


class Local(NamedTuple):
    """The parameters that a block's near bins depend on, with working space for its positions."""

    columns: Array
    strong: int
    """The first so many have more than a slight share here."""
    slopes: Array
    """(columns, near bins): ∂ln λ."""
    slight: Array
    """(planes, parameters): the mean ∂ln λ of those that are not among the columns, if they count at all."""
    far_information: Array
    """(parameters,): the share of each one's information that lies in far bins."""
    far_size: Array
    """(parameters,): the typical ∂ln λ in those."""
    per_bin: Array
    per_parameter: Array
    hessian: Array


class Far(NamedTuple):
    """The far bins, expanded about `amplitude`."""

    amplitude: float
    slope: float
    curvature: float
    load: float
    """The typical a·r."""
    cross: Array
    """(parameters,): Σ n·r·∂ln λ."""


@kernel
def third_moments(null: Null, counts: Array) -> Array:
    moments = np.zeros(null.slopes.shape[1])
    for i in range(len(counts)):
        for j in range(len(moments)):
            moments[j] += counts[i] * abs(null.slopes[i, j]) ** 3
    return moments


@kernel
def gather_local(null: Null, listed: Array, counts: Array, planes: Array, thirds: Array, averaged: int) -> Local:
    """`averaged` is the number of planes if parameters of slight share may be averaged over each, and else 0."""
    size, parameters = len(listed), len(thirds)
    second, slight, photons = (
        np.zeros(parameters, np.float32),
        np.zeros((max(averaged, 1), parameters), np.float32),
        np.zeros(max(averaged, 1)),
    )
    seen = np.zeros(len(photons), np.int64)
    for i in range(size if parameters else 0):
        plane, weight = planes[i] if averaged else np.uint32(0), np.float32(counts[i])
        seen[plane] += 1
        if averaged and parameters > _MANY_SLIGHT and seen[plane] > _SINGLY:
            if seen[plane] % _ONE_IN:
                continue
            weight *= np.float32(_ONE_IN)
        photons[plane] += weight
        for j in range(parameters):
            slope = null.slopes[listed[i], j]
            slight[plane, j] += weight * slope
            second[j] += weight * slope * slope
    columns, count = np.empty(parameters + 1, np.int64), 0
    for j in range(parameters):
        columns[count] = j
        count += second[j] > _SLIGHT_SHARE
    strong = count
    for j in range(parameters):
        columns[count] = j
        count += _NEGLIGIBLE_SHARE < second[j] <= _SLIGHT_SHARE
    averaged *= count - strong >= _MANY_SLIGHT
    count = strong if averaged else count
    for plane in range(averaged):
        for j in range(parameters):
            slight[plane, j] *= (second[j] <= _SLIGHT_SHARE) / max(photons[plane], 1e-30)
    slopes = np.empty((count, size), np.float32)
    for i in range(size):
        for k in range(count):
            slopes[k, i] = null.slopes[listed[i], columns[k]]
    far, third = np.empty(parameters), np.empty(parameters)
    for j in range(parameters):
        far[j], third[j] = max(1 - second[j], 1e-9), thirds[j]
    for k in range(count):
        squares, cubes = 0.0, 0.0
        for i in range(size):
            square = counts[i] * slopes[k, i] ** 2
            squares, cubes = squares + square, cubes + square * abs(slopes[k, i])
        far[columns[k]], third[columns[k]] = max(1 - squares, 1e-9), thirds[columns[k]] - cubes
    for j in range(parameters):
        third[j] = max(third[j], 0.0) / far[j]
    work = np.empty((5, size if parameters else 0)), np.empty((8, parameters + 1))
    return Local(
        columns[:count],
        strong,
        slopes,
        slight[:averaged],
        far,
        third,
        *work,
        np.empty((parameters + 1, parameters + 1)),
    )


@inner
def add_slight(near: Array, planes: Array, local: Local, sums: Array, cross: Array) -> None:
    """Add to the far bins' Σ n·r·∂ln λ what `near` adds to it for the parameters of slight share."""
    sums[:] = 0.0
    for i in range(len(near)):
        sums[planes[i]] += near[i]
    for plane in range(len(local.slight)):
        for j in range(len(cross)):
            cross[j] += sums[plane] * local.slight[plane, j]


@called
def _derivatives(
    counts: Array, ratios: Array, local: Local, null: Null, far: Far, point: Array, gradient: Array
) -> None:
    """The gradient at `point` (a, then θ) and the Hessian's first row. y must be in local.per_bin[0]."""
    shift, pull, coupling, softening = local.per_bin[0], local.per_bin[1], local.per_bin[2], local.per_bin[3]
    amplitude, theta, top = point[0], point[1:], local.hessian[0]
    slope, curvature = 0.0, 0.0
    for i in range(len(counts)):
        # An empty bin may be left with nothing predicted.
        inverse = 1 / max(1 + amplitude * ratios[i] + shift[i], 1e-12)
        pull[i] = counts[i] * (inverse - 1 + shift[i])
        coupling[i] = counts[i] * ratios[i] * inverse * inverse
        softening[i] = counts[i] * (inverse * inverse - 1)
        slope += counts[i] * ratios[i] * inverse
        curvature += coupling[i] * ratios[i]
    rate = 1 / (1 + far.load) ** 2
    level = far.amplitude / (1 + far.load) + rate * (amplitude - far.amplitude)
    gradient[0] = (
        slope + far.slope - far.curvature * (amplitude - far.amplitude) - rate * sum_of_products(far.cross, theta)
    )
    top[0] = curvature + far.curvature
    for j in range(len(theta)):
        gradient[1 + j] = null.gradient[j] - level * far.cross[j] - sum_of_products(null.hessian[j], theta)
        top[1 + j] = rate * far.cross[j]
    for k, j in enumerate(local.columns):
        top[1 + j] += sum_of_products(coupling, local.slopes[k])
        if amplitude > 0:
            gradient[1 + j] += sum_of_products(pull, local.slopes[k])


@inner
def _complete(local: Local, null: Null) -> None:
    """The rest of the Hessian, after `_derivatives`."""
    hessian, softening, weighted = local.hessian, local.per_bin[3], local.per_bin[4]
    for j in range(len(null.gradient)):
        hessian[1 + j, 0] = hessian[0, 1 + j]
        for m in range(len(null.gradient)):
            hessian[1 + j, 1 + m] = null.hessian[j, m]
    for k, j in enumerate(local.columns[: local.strong]):
        for i in range(len(weighted)):
            weighted[i] = softening[i] * local.slopes[k, i]
        for n, m in enumerate(local.columns[: k + 1]):
            hessian[1 + j, 1 + m] += sum_of_products(weighted, local.slopes[n])
            hessian[1 + m, 1 + j] = hessian[1 + j, 1 + m]


@called
def _shift(local: Local, theta: Array) -> None:
    """Put y in local.per_bin[0]."""
    shift = local.per_bin[0]
    shift[:] = 0.0
    for k, j in enumerate(local.columns):
        for i in range(len(shift)):
            shift[i] += theta[j] * local.slopes[k, i]


@called
def _value(counts: Array, ratios: Array, local: Local, null: Null, far: Far, point: Array) -> float:
    """The objective at `point`, up to a constant. Leaves y in local.per_bin[0]."""
    shift, amplitude, theta = local.per_bin[0], point[0], point[1:]
    _shift(local, theta)
    value, impossible = 0.0, 0
    for i in range(len(counts)):
        scale = 1 + amplitude * ratios[i] + shift[i]
        impossible += (scale < 1e-12) & (counts[i] > 0)
        value += counts[i] * (log(max(scale, 1e-12)) - shift[i] + shift[i] ** 2 / 2)
    change = amplitude - far.amplitude
    level = (far.amplitude + change / (1 + far.load)) / (1 + far.load)
    value += change * (far.slope - far.curvature * change / 2) - level * sum_of_products(far.cross, theta)
    for j in range(len(theta)):
        value += theta[j] * (null.gradient[j] - sum_of_products(null.hessian[j], theta) / 2)
    return -np.inf if impossible else value


@called
def quick_step(
    counts: Array, ratios: Array, local: Local, null: Null, far: Far, point: Array
) -> tuple[float, float, float, bool]:
    """Move `point` by one Newton step with the null's own Hessian. Its y must be in local.per_bin[0].

    Returns the step's gain, the amplitude's variance, the share of the amplitude's information that the
    other parameters take away, and whether the step stays within the limits.
    """
    gradient, top = local.per_parameter[1], local.hessian[0]
    _derivatives(counts, ratios, local, null, far, point, gradient)
    response, curvature = local.per_parameter[2, 1:], top[0]
    for j in range(len(response)):
        response[j] = sum_of_products(null.covariance[j], top[1:])
        curvature -= response[j] * top[1 + j]
    curvature = max(curvature, 1e-9 * top[0])
    shared = 1 - curvature / top[0] if top[0] > 0 else 0.0
    if far.amplitude == 0:
        return 0.0, 1 / curvature, shared, True
    change = (gradient[0] - sum_of_products(response, gradient[1:])) / curvature
    point[0] += change
    gain, allowed = change * gradient[0] / 2, point[0] >= 0
    for j in range(len(response)):
        step = sum_of_products(null.covariance[j], gradient[1:]) - change * response[j]
        point[1 + j] += step
        gain += step * gradient[1 + j] / 2
        allowed &= null.lower[j] <= point[1 + j] <= null.upper[j]
    return gain, 1 / curvature, shared, allowed


@inner
def first_step(counts: Array, ratios: Array, local: Local, null: Null, far: Far) -> tuple[float, float, float, bool]:
    """A `quick_step` from θ = 0, left in local.per_parameter[0]. Its last result says if it needs no checking."""
    point = local.per_parameter[0]
    point[:], local.per_bin[0, :] = 0.0, 0.0
    point[0] = far.amplitude
    gain, variance, shared, allowed = quick_step(counts, ratios, local, null, far, point)
    return gain, variance, shared, far.amplitude == 0 or (allowed and gain < _NEGLIGIBLE_GAIN and shared < 0.5)


@inner
def _as_predicted(gain: float, predicted: float, slack: float) -> bool:
    """Whether a Newton step behaved so like a parabola that what is left to gain is within the slack."""
    return abs(gain - predicted) < min(slack, _ALIKE * predicted) and predicted < min(20 * slack, 1.0)


@inner
def _pulled_inward(null: Null, gradient: Array) -> bool:
    """Whether a parameter on its limit would leave it."""
    pulled = False
    for j in range(len(null.lower)):
        pulled |= (null.lower[j] >= 0 and gradient[1 + j] > 0) or (null.upper[j] <= 0 and gradient[1 + j] < 0)
    return pulled


@kernel
def refit(
    counts: Array, ratios: Array, local: Local, null: Null, far: Far, start: float, guess: float, slack: float
) -> tuple[float, float]:
    """Climb from `first_step`, which predicted a gain of `guess` over `start`, until the gain is known within `slack`.

    Returns the gain and the amplitude's variance, or NaN for the variance if the first step was good.
    """
    work = local.per_parameter
    point, gradient, trial, lower, upper = work[0], work[1], work[3], work[4], work[5]
    lower[0], upper[0] = 0.0, np.inf
    for j in range(1, len(point)):
        lower[j], upper[j] = null.lower[j - 1], null.upper[j - 1]
    clipped = False
    for j in range(len(point)):
        clipped |= not lower[j] <= point[j] <= upper[j]
        point[j] = min(max(point[j], lower[j]), upper[j])
    value = _value(counts, ratios, local, null, far, point)
    if not clipped and _as_predicted(value - start, guess, slack):
        return value - start, math.nan
    if not clipped and abs(value - start - guess) < _ALIKE * guess:
        # The null's Hessian has served well, so it can take the last small step too.
        for j in range(len(point)):
            trial[j] = point[j]
        left, variance, _, allowed = quick_step(counts, ratios, local, null, far, trial)
        if allowed and left < slack and not _pulled_inward(null, gradient):
            for j in range(len(point)):
                point[j] = trial[j]
            _shift(local, point[1:])
            return value - start + left, variance
    if not value > start:
        point[:] = 0.0
        point[0] = far.amplitude
        value = _value(counts, ratios, local, null, far, point)

    below, above = work[6], work[7]
    for _ in range(200):
        point[0] = max(point[0], 1e-300)
        _derivatives(counts, ratios, local, null, far, point, gradient)
        _complete(local, null)
        for j in range(len(point)):
            below[j], above[j] = lower[j] - point[j], upper[j] - point[j]
        step, predicted = bounded_step(local.hessian, gradient, below, above)
        share, reached = 2.0, -np.inf
        while not reached >= value - 1e-6 and share > 1e-6:
            share /= 2
            for j in range(len(point)):
                trial[j] = point[j] + share * step[j]
            reached = _value(counts, ratios, local, null, far, trial)
        if not reached >= value - 1e-6:
            break
        settled = predicted < min(slack, 0.01) or (share == 1 and _as_predicted(reached - value, predicted, slack))
        value = reached
        for j in range(len(point)):
            point[j] = trial[j]
        if settled:
            break

    # A unit push on the amplitude moves it by its variance.
    for j in range(len(point)):
        above[j] = np.inf if j == 0 or lower[j] < point[j] < upper[j] else 0.0
        below[j], gradient[j] = -above[j], j == 0
    return value - start, bounded_step(local.hessian, gradient, below, above)[0][0]


@inner
def far_gain(local: Local, far: Far, second: float, typical: float) -> float:
    """What quadratic far bins miss after `refit`. The part of y that is shaped like r acts as more amplitude."""
    point = local.per_parameter[0]
    # The refit cannot take back more than the source gave. Where `second` is only rounding, that limit matters.
    mimicked = min(max(sum_of_products(far.cross, point[1:]) / second, -point[0]), point[0])
    change = point[0] - far.amplitude
    third_order = second * typical * ((change + mimicked) ** 3 / 3 + far.amplitude * mimicked**2)
    return third_order / (1 + far.load) ** 3


@inner
def far_doubt(counts: Array, local: Local, null: Null, far: Far, skewness: float) -> float:
    """Roughly the error in TS that the far bins leave after `far_gain`.

    `skewness` is Σ n·r³ / (Σ n·r²)^1.5 over them.
    """
    theta, change = local.per_parameter[0, 1:], local.per_parameter[0, 0] - far.amplitude
    own, largest, shift = 0.0, 0.0, local.per_bin[0]
    for j in range(len(theta)):
        own += theta[j] * sum_of_products(null.hessian[j], theta)
        if theta[j] ** 2 * local.far_information[j] > 1e-4:
            largest = max(largest, abs(theta[j]) * local.far_size[j])
    for i in range(len(counts)):
        own -= counts[i] * shift[i] ** 2
    own, overlap = max(own, 1e-12), sum_of_products(far.cross, theta)
    # Σ n·δ² over far bins, where δ is what the refit adds to a·r + y.
    moved = max(own + 2 * change * overlap + far.curvature * change**2, 0.0)
    typical = max(skewness * math.sqrt(moved), largest * min(math.sqrt(moved / own), 1.0))
    mixed = far.load * (abs(far.amplitude * overlap) + moved + own)
    lattice = _CROSS_ERROR * local.per_parameter[0, 0] * overlap
    return math.sqrt((moved * typical) ** 2 + (_MIXED_ERROR * mixed) ** 2 + lattice**2)


@inner
def response_along(direction: Array, counts: Array, local: Local, null: Null, cross: Array, second: float) -> Response:
    """The model's change along one direction of θ, which is scaled in place. Its y is left in local.per_bin[0]."""
    length, shift = 0.0, local.per_bin[0]
    for j in range(len(direction)):
        length += direction[j] * sum_of_products(null.hessian[j], direction)
    if not length > 0:
        return RIGID
    for j in range(len(direction)):
        direction[j] /= math.sqrt(length)
    _shift(local, direction)
    pull, stiffness = sum_of_products(null.gradient, direction), 1.0
    for i in range(len(counts)):
        pull -= counts[i] * shift[i]
        stiffness -= counts[i] * shift[i] ** 2
    back, forth = reach(direction, null.lower, null.upper)
    most = math.sqrt(max(stiffness, 0.0) / second)
    likeness = min(max(sum_of_products(cross, direction) / second, -most), most)
    return Response(pull, likeness, max(stiffness - likeness**2 * second, 0.0), back, forth)
