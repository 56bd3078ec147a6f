"""One position's amplitude, with the rest of the model held fixed."""

import math

from gammalike.likelihood.logarithm import log
from gammalike.parallel import called, inner, kernel
from gammalike.sky.values import Array

_NO_CURVATURE = 1e-55
NO_FAR_BINS = (1e-45 * _NO_CURVATURE, _NO_CURVATURE)
"""The `second` and `typical` of a sum in which every bin is listed."""


@inner
def far_term(amplitude: float, second: float, typical: float) -> tuple[float, float, float]:
    """What far bins take off the linear term, with its first two derivatives.

    They act as one bin with ratio `typical` = Σ n·r³ / Σ n·r² and the same `second` = Σ n·r².
    That matches the series of the logarithm to third order, and stays concave at any amplitude.
    """
    x = amplitude * typical
    shape = 0.5 - x / 3 + x * x / 4 if abs(x) < 1e-3 else (x - log(1 + x)) / (x * x)
    return second * amplitude**2 * shape, second * amplitude / (1 + x), second / (1 + x) ** 2


@called
def best_amplitude(
    counts: Array, ratios: Array, linear: float, second: float, typical: float
) -> tuple[float, float, float, float]:
    """The a ≥ 0 that maximises Σ n·ln(1 + a·r) + a·linear − far_term.

    Also returns that maximum, the curvature there, and the root sum of squares of the source's photons in each bin.

    With S = Σ n·r / (1 + a·r), the condition is S = T. Since 1/S is concave and nearly linear in a,
    Newton's method on it climbs from 0 in a few steps and never overshoots.
    """
    cost = second / typical - linear
    amplitude, curvature, squares = 0.0, 0.0, 0.0
    for _ in range(100):
        _, far_slope, curvature = far_term(amplitude, second, typical)
        slope, squares = linear - far_slope, 0.0
        for i in range(len(counts)):
            share = ratios[i] / (1 + amplitude * ratios[i])
            slope += counts[i] * share
            curvature += counts[i] * share * share
            squares += (counts[i] * share) ** 2
        if amplitude == 0 and slope <= 0:
            return 0.0, 0.0, curvature, 0.0
        if not cost > 0:
            return math.nan, math.nan, math.nan, math.nan
        amplitude += (1 + slope / cost) * slope / curvature
        if slope * slope < 0.01 * curvature and abs(slope) < 0.02 * cost:
            break
    value = amplitude * linear - far_term(amplitude, second, typical)[0]
    for i in range(len(counts)):
        value += counts[i] * log(1 + amplitude * ratios[i])
    return amplitude, max(value, 0.0), curvature, amplitude * math.sqrt(squares)


@called
def exact_amplitude(counts: Array, ratios: Array, total: float) -> tuple[float, float]:
    """The first two results of `best_amplitude`, with every bin listed. Some ratios may be below zero."""
    negative = 0.0
    for i in range(len(counts)):
        negative -= counts[i] * min(ratios[i], 0.0)
    # A far term with no curvature leaves the likelihood alone, and shortens the steps so that they stay safe.
    return best_amplitude(counts, ratios, -total, _NO_CURVATURE * (2 * negative + 1e-45), _NO_CURVATURE)[:2]


@kernel
def best_photons(counts: Array, ratios: Array) -> tuple[float, float]:
    """As `exact_amplitude`, for a source of one photon in all."""
    return exact_amplitude(counts, ratios, 1.0)
