"""Trial runs that check an asymptotic form on a user's likelihood. Each returns what is wrong, or None.

They have their own seed, so that the choice of method does not depend on the user's.
"""

import math
from typing import Any

import numpy as np

from gammalike.fitting.problem import Peak, Problem
from gammalike.significance.nesting import Nesting, nest

_PILOT_FITS = 300
_TOLERATED_FACTOR = 1.35


def mean_misfit(problem: Problem, null: Peak, nesting: Nesting, expected: float) -> str | None:
    """Catches what the score does not show, such as a width that is estimated from very few points."""
    simulate, random, values = problem.simulator(null.model), np.random.default_rng(0), []
    for _ in range(_PILOT_FITS):
        trial = Problem(simulate(random))
        values.append(max(2 * (trial.peak(nesting.point).log_likelihood - trial.peak(null.model).log_likelihood), 0))
    variance = 1.25 if expected < 1 else 2 * expected
    if abs(np.mean(values) - expected) < 3.5 * math.sqrt(variance / _PILOT_FITS):
        return None
    found = f"the mean TS of {_PILOT_FITS} trial nulls is {np.mean(values):.2f}, not {expected:g}"
    return f"There are too few data for an asymptotic form: {found}."


def tail_misfit(problem: Problem, null: Peak, best: Peak, nesting: Nesting, *, two_sided: bool) -> str | None:
    """A small error in the mean TS is a large one far out in the tail. This measures it at the observed TS."""
    if len(nesting.tested) > 1 or (observed := _tail_correction(problem, null, best, nesting)) is None:
        return None
    sigma, error = observed
    if two_sided and math.isfinite(error) and (other := _other_tail(problem, null, best, nesting)):
        # The correction is odd·σ + even·σ², and the odd part largely cancels between the two tails.
        even = (error / sigma + other[1] / other[0]) / (sigma + other[0])
        error = even * sigma**2 + math.log(math.cosh(min(abs(error - even * sigma**2), 50)))
    if abs(error) < math.log(_TOLERATED_FACTOR):
        return None
    return f"There are too few data for an asymptotic form, which is off {math.exp(min(abs(error), 50)):.2g}-fold here."


def _other_tail(problem: Problem, null: Peak, best: Peak, nesting: Nesting) -> tuple[float, float] | None:
    """`_tail_correction` for data that lie about as far from the null on its other side."""
    (name,), point = nesting.tested, nesting.point
    link, values = null.model.parameters[name].link, best.model.values
    centre, (low, high) = values[link] if link else point.values[name], point.parameters[name].limits
    mirrored = np.clip(2 * centre - values[name], (low + centre) / 2, (high + centre) / 2)
    other = Problem(problem.simulator(best.model.with_values({name: mirrored}))(np.random.default_rng(0)))
    inner, top = other.peak(null.model), other.peak(point)
    opposite = (top.model.values[name] - (top.model.values[link] if link else centre)) * (values[name] - centre) < 0
    other_nesting = nest(other, inner, point)
    return _tail_correction(other, inner, top, other_nesting) if opposite and other_nesting else None


def _tail_correction(problem: Problem, null: Peak, best: Peak, nesting: Nesting) -> tuple[float, float] | None:
    """√TS, and the logarithm of the true one-sided tail there over the Gaussian one; None if it does not apply.

    The ratio is √TS / u, with Skovgaard's u from covariances under the best fit.
    """
    top: Any = problem.objective(best.model)
    inner = problem.objective(null.model)
    at_null, ts = problem.objective(nesting.point).start, 2 * (best.log_likelihood - null.log_likelihood)
    if ts < 4 or ((top.start <= top.lower) | (top.start >= top.upper)).any():
        return None
    top.measure_scales(top.start)
    inner.measure_scales(inner.start)
    simulate, random, scales, samples = problem.simulator(best.model), np.random.default_rng(0), top.scales, []
    for _ in range(_PILOT_FITS):
        drawn = top.on(simulate(random))
        ratio = drawn.log_likelihood(top.start) - drawn.log_likelihood(at_null)
        samples.append([*drawn.gradient(top.start) * scales, *drawn.gradient(at_null) * scales, ratio])
    if not np.isfinite(samples).all():
        return math.sqrt(ts), math.inf
    centred = samples - np.mean(samples, axis=0)
    regression = np.linalg.lstsq(centred[:, : len(scales)], centred[:, len(scales) :])[0]
    slopes, drift = regression[:, :-1], regression[:, -1]
    # The tested direction: the parameter itself, less the one that the null links it to.
    names, link = np.array(top.names), null.model.parameters[nesting.tested[0]].link
    shift = ((names == nesting.tested[0]) - 1.0 * (names == link)) @ (np.linalg.lstsq(slopes, drift)[0] * scales)
    sizes = [np.linalg.slogdet(matrix)[1] for matrix in (slopes, top.hessian(top.start), inner.hessian(inner.start))]
    return math.sqrt(ts), math.log(math.sqrt(ts) / max(abs(shift), 1e-300)) - sizes[0] - (sizes[1] - sizes[2]) / 2
