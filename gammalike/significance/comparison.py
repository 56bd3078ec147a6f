"""The likelihood-ratio test of any two hypotheses."""

import math
from itertools import product
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.allowance import allowing_for_errors
from gammalike.fitting.problem import Hypothesis, Peak, Problem, check_hypothesis
from gammalike.fitting.testable import added_source
from gammalike.likelihood.objective import Objective
from gammalike.likelihood.prediction import generator
from gammalike.likelihood.sums import photons_of
from gammalike.models.model import Model
from gammalike.parallel import serial_blas
from gammalike.significance.calibrating import MAX_SIMULATIONS, statistic_sampler
from gammalike.significance.methods import ZERO_TS, check_method, closed_form, settle
from gammalike.significance.nesting import Nesting, nest
from gammalike.significance.regularity import Choice, choose
from gammalike.significance.result import Significance
from gammalike.significance.source import significance_of
from gammalike.significance.tail import sample_until
from gammalike.sky.values import Array, count, probability

_SILENT = 0.01
_SCAN_POINTS = 200
# The tail of nested sky models is continued like that of a χ², from where so many simulations remain.
_WELL_SAMPLED = 8


@serial_blas
def compare(
    data: Any,
    null: Hypothesis,
    alternative: Hypothesis,
    *,
    method: str = "auto",
    precision: float = 0.1,
    simulations: int = 2000,
    seed: int | None = None,
    systematics: bool | None = None,
) -> Significance:
    """Fit two sky models, or two `Likelihood` objects, and give the chance of so high a TS if the null is true.

    It picks Wilks, Chernoff or simulation, and says why. An alternative that only adds one source is passed
    to `source_significance`.

    Parameters
    ----------
    method
        "auto", or "wilks", "chernoff" or "simulation" to force one.
    precision, simulations
        Simulations stop at this relative error, or at this number. The test of one added source needs no such cap.
    systematics
        As in `fit`.
    """
    null, alternative = check_hypothesis(data, null), check_hypothesis(data, alternative)
    if isinstance(null, Model) != isinstance(alternative, Model):
        raise InputError("The hypotheses must both be sky models, or both be Likelihood objects.")
    method, precision = check_method(method), probability(precision, "precision")
    most, random = count(simulations, "simulations", MAX_SIMULATIONS), generator(seed)
    return likelihood_ratio_test(
        Problem(allowing_for_errors(data, alternative, systematics)), null, alternative, method, precision, most, random
    )


def likelihood_ratio_test(
    problem: Problem,
    null: Hypothesis,
    alternative: Hypothesis,
    method: str,
    precision: float,
    most: int,
    random: np.random.Generator,
) -> Significance:
    """`compare`, for valid arguments."""
    data, searched = problem.data, False
    if isinstance(null, Model):
        null = _without_silent_sources(problem, null, alternative)
        if name := added_source(null, alternative):
            return significance_of(data, alternative, name, method, precision, None, random)
        searched = any(source.position_from_data for source in alternative.sources if source.name not in null)

    ts, fitted, best, nesting = _test(problem, null, alternative)
    if math.isnan(ts):
        raise InputError("Neither hypothesis gives a finite log-likelihood at its starting values.")
    if math.isinf(ts):
        return Significance(
            ts, -math.inf if ts > 0 else 0.0, 0.0, "simulation", "One hypothesis forbids these data.", "local"
        )
    if nesting is None and (reverse := nest(problem, best, null)) and reverse.tested:
        raise InputError("The alternative is a special case of the null. Give the simpler hypothesis first.")
    choice = (
        Choice("simulation", "An added source's position comes from the data.")
        if searched
        else choose(problem, fitted, best, nesting)
    )
    if (choice := settle(method, choice)).method != "simulation":
        return closed_form(max(ts, 0.0), choice, len(alternative.free_parameters) - len(null.free_parameters))
    if searched:
        raise InputError(
            "A position that comes from the data can be calibrated only if the alternative adds that one source "
            "and changes nothing else. Free the same parameters in both, or test the sources one at a time."
        )
    if nesting and not isinstance(null, Model):
        _require_searchable(problem, nesting)

    def statistic(drawn: Any) -> float:
        return _test(Problem(drawn), null, alternative)[0]

    sampler = statistic_sampler(problem.simulator(fitted.model), statistic, random)
    tail = sample_until(sampler, lambda tail: tail.chance(ts).relative_error, precision, most)
    if nesting and isinstance(null, Model):
        tail = tail.continued(_WELL_SAMPLED / sampler.simulations, max(len(nesting.tested) / 2 - 1, 0))
    log_p, error, flags = tail.chance(ts)
    scope = "global" if nesting and not isinstance(null, Model) and len(_unidentified(problem, nesting)[1]) else "local"
    return Significance(ts, log_p, float(error), "simulation", choice.reason, scope, flags, sampler.simulations)


def _without_silent_sources(problem: Problem, null: Model, alternative: Model) -> Model:
    """A source that the null fixes at next to no photons, and the alternative frees, is one that it adds."""
    freed = [s for s in null.sources if s.norm_name in set(alternative.free_parameters) - set(null.free_parameters)]
    return null.without(*(source.name for source in freed if photons_of(problem.design, source) < _SILENT))


def _test(problem: Problem, null: Hypothesis, alternative: Hypothesis) -> tuple[float, Peak, Peak, Nesting | None]:
    """TS and both fits, by a recipe that is the same for real and simulated data."""
    fitted = problem.peak(null)
    nesting = nest(problem, fitted, alternative) if math.isfinite(fitted.log_likelihood) else None
    best = problem.peak(alternative, *(_starts_near(problem, nesting) if nesting else ()))
    ts = 2 * (best.log_likelihood - fitted.log_likelihood)
    return 0.0 if nesting and ts < ZERO_TS else ts, fitted, best, nesting


def _unidentified(problem: Problem, nesting: Nesting) -> tuple[Objective, Array]:
    """A user's alternative at the null, and the rows of the tested parameters that have no effect there."""
    objective = problem.objective(nesting.point)
    return objective, np.flatnonzero(objective.dormant(objective.start) & np.isin(objective.names, nesting.tested))


def _require_searchable(problem: Problem, nesting: Nesting) -> None:
    objective, rows = _unidentified(problem, nesting)
    for row in rows:
        if not math.isfinite(objective.upper[row] - objective.lower[row]):
            raise InputError(
                f"{objective.names[row]} has no effect under the null, so it has to be searched for, and the p-value "
                "depends on how widely. Give it both a min and a max."
            )


def _starts_near(problem: Problem, nesting: Nesting) -> list[Hypothesis]:
    """The null may be a saddle, and says nothing of an unidentified parameter, so a user's fit starts round it."""
    if isinstance(nesting.point, Model):
        return [nesting.point]
    objective, scanned = _unidentified(problem, nesting)
    start, lower, upper = objective.start, objective.lower, objective.upper
    objective.measure_scales(start)
    step = np.isin(objective.names, nesting.tested) * np.minimum(objective.trust_radii(start), 1 + np.abs(start))
    step[scanned] = 0
    scanned = scanned[np.isfinite(upper - lower)[scanned]]
    points = [np.clip(start + sign * step, lower, upper) for sign in (1, -1)]
    if len(scanned):
        side = max(round(_SCAN_POINTS ** (1 / len(scanned))), 4)
        places = np.array(list(product((np.arange(side) + 0.5) / side, repeat=len(scanned))))
        grid = np.array([point for point in points if (point != start).any()] or points).repeat(len(places), axis=0)
        grid[:, scanned] = lower[scanned] + np.resize(places, (len(grid), len(scanned))) * (upper - lower)[scanned]
        heights = np.array([objective.log_likelihood(point) for point in grid])
        optima = np.flatnonzero((heights >= np.roll(heights, 1)) & (heights >= np.roll(heights, -1)))
        points = list(grid[optima[np.argsort(-heights[optima])[:3]]])
    return [objective.model_at(point) for point in points]
