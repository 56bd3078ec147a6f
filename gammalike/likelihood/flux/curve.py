"""ln L against a test source's amplitude, with the rest of the model marginalised along one direction."""

import math
from typing import NamedTuple

from gammalike.likelihood.logarithm import log
from gammalike.likelihood.maps.amplitude import far_term
from gammalike.parallel import called, inner, kernel
from gammalike.sky.values import Array

# A parameter with a smaller part in the direction does not stop it at its own limit, since the rest could go on.
_LEADING = 0.5
FAR_LIMIT = 4.0
"""In errors: a limit beyond this has no effect on an integral."""
# The skewness from which a likelihood is not taken for a Gaussian, and the points on each side of its peak then.
_SKEWED, _POINTS = 0.03, 12


class Response(NamedTuple):
    """What moving the rest of the model by t adds in unlisted bins: t·pull − ½ stiffness·t².

    It also acts in the `far_term` as a further amplitude of `likeness`·t.
    """

    pull: float
    likeness: float
    stiffness: float
    lower: float
    upper: float


RIGID = Response(0.0, 0.0, 0.0, 0.0, 0.0)


class Curve(NamedTuple):
    """Σ n·ln(base + a·ratios + t·shifts) + a·linear − `far_term` + the `response`."""

    counts: Array
    ratios: Array
    base: Array
    shifts: Array
    """This and `base` are read only if the response is not rigid."""
    linear: float
    second: float
    typical: float
    response: Response


class Knot(NamedTuple):
    amplitude: float
    value: float
    slope: float
    curvature: float
    """These three are of the maximum over t."""
    volume: float
    """What integrating over t adds to the value."""
    shift: float
    drift: float
    """The best t, and its derivative with the amplitude."""
    smooth_for: float
    """How far the amplitude can change before a limit on t bends the curve."""


@inner
def reach(direction: Array, lower: Array, upper: Array) -> tuple[float, float]:
    """How far back and forth parameters with this much room can move along a direction."""
    largest, back, forth = 0.0, -math.inf, math.inf
    for part in direction:
        largest = max(largest, abs(part))
    for j, part in enumerate(direction):
        if abs(part) > _LEADING * largest:
            first, second = lower[j] / part, upper[j] / part
            back, forth = max(back, min(first, second)), min(forth, max(first, second))
    return back, forth


@inner
def _side(slope: float, skewness: float, room: float) -> float:
    """∫ (1 + s·z)^(1/s²)·exp(slope·z − z/s) dz from 0 to `room`, where s is the skewness."""
    longest = 1 / -skewness if skewness < 0 else math.inf
    length, total = min(room, longest, 8 / (abs(slope) + 1 / (0.6 + max(skewness, 0.0)))), 0.0
    for point in range(_POINTS):
        # The points crowd towards the peak.
        root = (point + 0.5) / _POINTS
        z = length * root**2
        total += 2 * root * math.exp(slope * z + (log(1 + skewness * z) - skewness * z) / skewness**2)
    return total * length / _POINTS


@called
def log_share_inside(gradient: float, curvature: float, third: float, lower: float, upper: float) -> float:
    """ln of a likelihood's integral between the limits round its maximum, over that of a whole Gaussian as high.

    `third` is half of the third derivative of ln L. Beside a limit, a parameter that rests on a few photons has
    the long tail of a gamma distribution, which that fixes.
    """
    root = math.sqrt(curvature)
    below, above = gradient / root - lower * root, upper * root - gradient / root
    near, far, skewness = min(below, above), max(below, above), third / root**3
    if near > FAR_LIMIT:
        return 0.0
    if abs(skewness) > _SKEWED and near > -8:
        slope = gradient / root
        sides = _side(slope, skewness, upper * root) + _side(-slope, -skewness, -lower * root)
        return math.log(max(sides, 1e-300) / math.sqrt(2 * math.pi))
    if near < -8:
        return -math.log(-near * math.sqrt(2 * math.pi))
    share = (math.erfc(-near / math.sqrt(2)) - math.erfc(far / math.sqrt(2))) / 2
    return math.log(max(share, 1e-300)) + min(near, 0.0) ** 2 / 2


@kernel
def knot_at(curve: Curve, amplitude: float, shift: float, power: float) -> Knot:
    """For the likelihood raised to `power`. `shift` is a guess at the best t."""
    counts, ratios, response = curve.counts, curve.ratios, curve.response
    value, slope, curvature = 0.0, 0.0, 0.0
    if response.lower == response.upper:
        far, far_slope, far_curvature = far_term(amplitude, curve.second, curve.typical)
        for i in range(len(counts)):
            scale = 1 + amplitude * ratios[i]
            share = ratios[i] / scale
            value += counts[i] * log(scale)
            slope += counts[i] * share
            curvature += counts[i] * share * share
        value, slope = value + amplitude * curve.linear - far, slope + curve.linear - far_slope
        return Knot(
            amplitude, power * value, power * slope, power * (curvature + far_curvature), 0.0, 0.0, 0.0, math.inf
        )

    shift, safe = min(max(shift, response.lower), response.upper), 0.0
    for attempt in range(60):
        value, slope, curvature, pull, cross, stiffness, third, impossible = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0
        for i in range(len(counts)):
            scale = curve.base[i] + amplitude * ratios[i] + shift * curve.shifts[i]
            impossible += (scale < 1e-12) & (counts[i] > 0)
            scale = max(scale, 1e-12)
            own, other = ratios[i] / scale, curve.shifts[i] / scale
            value += counts[i] * log(scale)
            slope += counts[i] * own
            curvature += counts[i] * own * own
            pull += counts[i] * other
            cross += counts[i] * own * other
            stiffness += counts[i] * other * other
            third += counts[i] * other * other * other
        if impossible and attempt < 30:
            shift = (shift + safe) / 2
            continue
        seen = max(amplitude + response.likeness * shift, -0.9 / curve.typical)
        far, far_slope, far_curvature = far_term(seen, curve.second, curve.typical)
        value += amplitude * curve.linear - far + shift * (response.pull - response.stiffness * shift / 2)
        pull += response.pull - response.stiffness * shift - response.likeness * far_slope
        cross += response.likeness * far_curvature
        stiffness = max(stiffness + response.stiffness + response.likeness**2 * far_curvature, 1e-12)
        step = min(max(pull / stiffness, response.lower - shift), response.upper - shift)
        gain = step * (pull - stiffness * step / 2)
        safe, shift = shift, shift + step
        if gain < 0.02:
            break
    drift = -cross / stiffness if response.lower < shift < response.upper else 0.0
    back, forth = response.lower - shift, response.upper - shift
    inside = log_share_inside(power * (pull - stiffness * step), power * stiffness, power * third, back, forth)
    # How many errors the best t would lie inside its limits if it had none, and how fast that changes.
    free, root = safe + pull / stiffness, math.sqrt(power * stiffness)
    depth, rate = min(free - response.lower, response.upper - free) * root, abs(cross) / stiffness * root
    return Knot(
        amplitude,
        power * (value + gain),
        power * (slope + curve.linear - far_slope - cross * step),
        power * max(curvature + far_curvature + cross * drift, 0.0),
        inside - math.log(stiffness) / 2,
        shift,
        drift,
        max(depth - 2, -0.7 * depth, 1.0) / max(rate, 1e-300),
    )


@inner
def linear_range(curve: Curve) -> float:
    """The amplitude at which the bins that tell most about a faint source begin to saturate."""
    second, fourth = curve.second, curve.second * curve.typical**2
    for i in range(len(curve.counts)):
        second += curve.counts[i] * curve.ratios[i] ** 2
        fourth += curve.counts[i] * curve.ratios[i] ** 4
    return math.sqrt(second / fourth)
