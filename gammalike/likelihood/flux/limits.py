"""The amplitudes that limit and sensitivity maps show, from one position's curve."""

import math

import numpy as np

from gammalike.likelihood.flux.curve import Curve, knot_at, linear_range
from gammalike.parallel import kernel

_MOST_STEPS = 300


@kernel
def upper_amplitude(curve: Curve, peak: float, confidence: float) -> float:
    """The one below which this share of the area under the likelihood lies."""
    top = knot_at(curve, peak, 0.0, 1.0)
    knot = knot_at(curve, max(peak - 6 / math.sqrt(top.curvature), 0.0), top.shift, 1.0)
    places, areas, rises = np.zeros(_MOST_STEPS + 1), np.zeros(_MOST_STEPS + 1), np.zeros(_MOST_STEPS)
    places[0], steps, floor = knot.amplitude, 0, top.value + math.log(1 - confidence) - 5
    while steps < _MOST_STEPS and (knot.slope > 0 or knot.value > floor):
        width = (0.7 + 0.3 * max(top.value - knot.value - 4, 0.0)) / (abs(knot.slope) + math.sqrt(knot.curvature))
        beyond = knot_at(curve, knot.amplitude + width, knot.shift + knot.drift * width, 1.0)
        middle = (knot.value + beyond.value) / 2 + width * (knot.slope - beyond.slope) / 8
        heights = math.exp(knot.value - top.value) + 4 * math.exp(middle - top.value)
        areas[steps + 1] = areas[steps] + width * (heights + math.exp(beyond.value - top.value)) / 6
        places[steps + 1], rises[steps] = beyond.amplitude, beyond.value - knot.value + 1e-9
        knot, steps = beyond, steps + 1
    wanted, step = confidence * areas[steps], 0
    while step < steps - 1 and areas[step + 1] < wanted:
        step += 1
    # Within one step the likelihood is nearly an exponential.
    share = (wanted - areas[step]) / (areas[step + 1] - areas[step])
    return places[step] + (places[step + 1] - places[step]) * math.log1p(share * math.expm1(rises[step])) / rises[step]


@kernel
def detectable_amplitude(curve: Curve, ts: float) -> float:
    """The one whose expected TS is this, from the curve f of counts that equal the null's expectation.

    For Poisson counts the expected TS of an amplitude a is −2a·∫ f(t) / t² dt, from 0 to a.
    """
    origin = knot_at(curve, 0.0, 0.0, 1.0)
    amplitude = 0.3 * min(linear_range(curve), origin.curvature**-0.5)
    knot = knot_at(curve, amplitude, origin.drift * amplitude, 1.0)
    height = (origin.value - knot.value) / amplitude + origin.slope
    integral = (origin.curvature * amplitude / 2 + height) / 2
    reached, before = 2 * amplitude * integral, 0.0
    while 0 < reached < ts or before == 0:
        amplitude *= math.exp(0.4)
        knot = knot_at(curve, amplitude, knot.shift + knot.drift * (amplitude - knot.amplitude), 1.0)
        further = (origin.value - knot.value) / amplitude + origin.slope
        integral += 0.4 * (height + 4 * math.sqrt(height * further) + further) / 6
        before = max(reached, 1e-300)
        height, reached = further, 2 * amplitude * integral
    return amplitude * math.exp(-0.4 * math.log(reached / ts) / math.log(reached / before))
