"""∫ L · prior over the flux, whole and where the likelihood ratio is below some level."""

import math
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.flux.curve import Curve, Knot, knot_at, linear_range
from gammalike.models.priors import PowerLawPrior, Prior, UniformPrior
from gammalike.parallel import inner, kernel
from gammalike.sky.values import Array

GAUSS_NODES = (0.5 - math.sqrt(0.15), 0.5, 0.5 + math.sqrt(0.15))
GAUSS_WEIGHTS = (5 / 18, 8 / 18, 5 / 18)
# A node's columns: ln flux, ln(L / L₀), the logarithm of its part of the integral, and its width in ln flux.
LOG_FLUX, LOG_RATIO, LOG_MASS, WIDTH = range(4)
# The running sums. Each is kept as its largest term and the total relative to that.
_WHOLE, _BELOW, _NODES = 0, 2, 4
_MOST_PANELS = 3000
_WIDEST_PANEL, _PANEL_DROP, _KNOT_DROP = 1.3, 3.0, 4.0


class FluxRule(NamedTuple):
    """A prior as a table, and how finely to integrate over it."""

    low: float
    high: float
    """In ln flux."""
    table: Array
    """The logarithm of the density in ln flux, at even steps from `low` to `high`."""
    highest: float
    widest: float
    """The longest panel that resolves the prior."""
    power: float = 1.0
    """The likelihood is raised to it."""
    level: float = -math.inf
    """The second integral is over where ln(L / L₀) is below this."""
    depth: float = 5.0
    """Parts that are smaller by this much in the logarithm are left out."""
    fineness: float = 1.0

    @classmethod
    def of(cls, prior: Prior, photon: float) -> Self:
        """`photon` is the flux that gives about one photon, and sets where an unbounded prior is cut."""
        ends = prior.quantile([1e-6, 0.25, 0.75, 1 - 1e-12]) if prior.proper else np.full(4, photon)
        low = prior.low or min(1e-4 * photon, float(ends[0]))
        high = prior.high if prior.high < math.inf else max(1e12 * photon, 10 * low)
        points, widest = 2, min(_WIDEST_PANEL, 4 / max(abs(getattr(prior, "slope", 1) - 1), 1))
        if not isinstance(prior, UniformPrior | PowerLawPrior):
            widest = min(widest, math.log(ends[2] / ends[1]) / 2)
            # Past a few times its own range, only a prior with a long tail has anything left.
            trials = np.geomspace(ends[3], max(high, ends[3]), 200)
            high = trials[prior.log_density(trials) > prior.log_density(ends[1:2]) - 700].max(initial=ends[3])
            low = max(low, float(ends[1] - 30 * (ends[2] - ends[1])))
            points = 100_000
        fluxes = np.geomspace(low, high, points)
        # The ends of a prior may be singular.
        fluxes[[0, -1]] *= 1 + 1e-12, 1 - 1e-12
        table = np.maximum(prior.log_density(fluxes) + np.log(fluxes), -1e4)
        return cls(math.log(low), math.log(high), table, float(table.max()), widest)


@kernel
def integrate(
    curve: Curve, rule: FluxRule, unit: float, peak: float, anchor: tuple[float, float], sums: Array, nodes: Array
) -> tuple[float, float, int]:
    """The logarithms of both integrals, and how many rows of `nodes` describe the first.

    An amplitude of 1 is a flux of `unit`, and `peak` is the best one. `anchor` is an amplitude with its ln(L / L₀).
    `sums` is room for five numbers.
    """
    low, high, saturating = math.exp(rule.low) / unit, math.exp(rule.high) / unit, linear_range(curve)
    top = knot_at(curve, min(max(peak, low), high), 0.0, rule.power)
    origin = anchor[1]
    if anchor[0] == top.amplitude:
        origin -= top.value + top.volume
    elif anchor[0] or curve.response.lower < curve.response.upper:
        known = knot_at(curve, anchor[0], 0.0, rule.power)
        origin -= known.value + known.volume
    sums[_WHOLE], sums[_WHOLE + 1], sums[_BELOW], sums[_BELOW + 1], sums[_NODES] = -math.inf, 0, -math.inf, 0, 0
    for end in (low, high):
        knot = top
        for _ in range(300):
            height = knot.value + knot.volume + origin
            falling = knot.slope * (end - knot.amplitude) <= 0
            if knot.amplitude == end or (falling and _is_spent(height, rule, sums, math.isfinite(rule.level))):
                break
            drop = _KNOT_DROP + 0.7 * max(top.value - knot.value, 0.0)
            step = 2 * drop / (abs(knot.slope) + math.sqrt(knot.slope**2 + 2 * knot.curvature * drop))
            step = min(step, knot.smooth_for)
            if end > knot.amplitude:
                amplitude = min(knot.amplitude + step, 12 * (knot.amplitude + saturating), end)
            else:
                amplitude = max(knot.amplitude - step, (knot.amplitude - 2 * saturating) / 5, end)
            beyond = knot_at(curve, amplitude, knot.shift + knot.drift * (amplitude - knot.amplitude), rule.power)
            _add_segment(knot, beyond, origin, rule, math.log(unit), sums, nodes)
            knot = beyond
    whole, below = sums[_WHOLE] + math.log(sums[_WHOLE + 1]), sums[_BELOW] + math.log(sums[_BELOW + 1])
    return whole, below, int(sums[_NODES])


@inner
def _is_spent(height: float, rule: FluxRule, sums: Array, both: bool) -> bool:
    """Whether all that lies beyond a falling curve is negligible."""
    return height + rule.highest + rule.depth < sums[_BELOW if both else _WHOLE]


@inner
def _quintic(first: Knot, second: Knot, origin: float) -> tuple[float, float, float, float, float, float]:
    """ln(L / L₀) between two knots, as a polynomial in the share of the way in √amplitude.

    That is exact for a Gaussian likelihood, and close for the logarithms of a few photons.
    """
    root, other = math.sqrt(first.amplitude), math.sqrt(second.amplitude)
    span, swell = other - root, second.volume - first.volume
    slope, end_slope = 2 * span * root * first.slope, 2 * span * other * second.slope
    bend = span**2 * (first.slope - 2 * first.amplitude * first.curvature)
    end_bend = span**2 * (second.slope - 2 * second.amplitude * second.curvature)
    a, b, c = second.value - first.value - slope - bend, end_slope - slope - 2 * bend, end_bend - bend
    start = first.value + first.volume + origin
    return start, slope + swell, bend, 10 * a - 4 * b + c, 7 * b - 15 * a - 2 * c, 6 * a - 3 * b + c


@inner
def _value(p: tuple[float, float, float, float, float, float], x: float) -> float:
    return p[0] + x * (p[1] + x * (p[2] + x * (p[3] + x * (p[4] + x * p[5]))))


@inner
def _add_segment(
    first: Knot, second: Knot, origin: float, rule: FluxRule, log_unit: float, sums: Array, nodes: Array
) -> None:
    shape, root = _quintic(first, second, origin), math.sqrt(first.amplitude)
    span, crossing = math.sqrt(second.amplitude) - root, 1.0
    starts_below = shape[0] < rule.level
    if starts_below != (_value(shape, 1.0) < rule.level):
        inside = 0.0
        for _ in range(24):
            middle = (inside + crossing) / 2
            inside, crossing = (
                (middle, crossing) if (_value(shape, middle) < rule.level) == starts_below else (inside, middle)
            )
    for start, stop, below in ((0.0, crossing, starts_below), (crossing, 1.0, not starts_below)):
        if start == stop:
            continue
        here, last = 2 * math.log(root + start * span), 2 * math.log(root + stop * span)
        height, floor, width = _value(shape, start), _value(shape, stop), rule.widest / rule.fineness
        for _ in range(_MOST_PANELS):
            if here == last or _is_spent(max(height, floor), rule, sums, below):
                break
            prior = _log_prior(rule, here + log_unit)
            for _ in range(60):
                there = last if abs(last - here) <= width else here + math.copysign(width, last - here)
                reached, next_prior = (
                    _value(shape, (math.exp(there / 2) - root) / span),
                    _log_prior(rule, there + log_unit),
                )
                change = abs(reached - height)
                matters = max(height + prior, reached + next_prior) + rule.depth > sums[_BELOW if below else _WHOLE]
                if matters and abs(there - here) > (rule.high - rule.low) / len(rule.table):
                    change = max(change, abs(next_prior - prior))
                change *= rule.fineness / _PANEL_DROP
                if not change > 1:
                    break
                width = abs(there - here) * max(0.8 / change, 0.3)
            _add_panel(shape, root, span, here, there, below, rule, log_unit, sums, nodes)
            here, height, width = there, reached, min(width * (2 if change < 0.4 else 1), rule.widest / rule.fineness)


@inner
def _log_prior(rule: FluxRule, log_flux: float) -> float:
    steps = len(rule.table) - 1
    along = min(max((log_flux - rule.low) / (rule.high - rule.low) * steps, 0.0), steps)
    entry = min(int(along), steps - 1) if along >= 0 else 0
    return rule.table[entry] + (along - entry) * (rule.table[entry + 1] - rule.table[entry])


@inner
def _add_panel(
    shape: tuple[float, float, float, float, float, float],
    root: float,
    span: float,
    start: float,
    stop: float,
    below: bool,
    rule: FluxRule,
    log_unit: float,
    sums: Array,
    nodes: Array,
) -> None:
    """Three Gauss points between two values of ln amplitude."""
    for k in range(3):
        place, width = start + GAUSS_NODES[k] * (stop - start), GAUSS_WEIGHTS[k] * abs(stop - start)
        height = _value(shape, (math.exp(place / 2) - root) / span)
        term = height + _log_prior(rule, place + log_unit)
        for total in range(_WHOLE, _NODES if below else _BELOW, 2):
            if term > sums[total]:
                sums[total], sums[total + 1] = term, sums[total + 1] * math.exp(sums[total] - term) + width
            else:
                sums[total + 1] += width * math.exp(term - sums[total])
        row = int(sums[_NODES])
        if row < len(nodes) and term + 2 * rule.depth > sums[_WHOLE]:
            nodes[row, LOG_FLUX], nodes[row, LOG_RATIO] = place + log_unit, height
            nodes[row, LOG_MASS], nodes[row, WIDTH] = term + math.log(width), width
            sums[_NODES] += 1
