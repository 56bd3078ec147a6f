"""Decides whether Wilks or Chernoff holds for a test, and says why."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gammalike.fitting.local import FINE
from gammalike.fitting.problem import Peak, Problem
from gammalike.likelihood.cells import focus_on
from gammalike.likelihood.custom import CustomLikelihood
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.models.model import Model
from gammalike.models.parameter import owner_of
from gammalike.models.shapes import Extended
from gammalike.models.sources import Source
from gammalike.progress import track
from gammalike.significance.nesting import Nesting
from gammalike.significance.nulls.cells import NullField
from gammalike.significance.pilots import mean_misfit, tail_misfit
from gammalike.sky.directions import separation
from gammalike.sky.values import Array

# The largest predicted error in an asymptotic p-value; benchmarks/asymptotics.py measures the real one.
TOLERATED = 0.2
# For a user's likelihood, a pilot measures the moments of the score, and only roughly.
_SKEWED, _HEAVY_TAILED = 0.45, 4.5
# A tested parameter's error over the range in which the model is linear in it.
_BENT = 0.35
# A nuisance parameter on its limit, with a partial correlation ρ, changes p by about this times ρ times the sigma.
_PRESSING = 0.4
_SINGULAR = 1e-7
_PILOT_SCORES = 2000
_RESOLVED_NEIGHBOURS = 10


class Choice(NamedTuple):
    method: str
    reason: str
    flags: tuple[str, ...] = ()


class _Scores(NamedTuple):
    """The score under the null is Σ over samples of a value × a fluctuation with variance `weights`."""

    names: list[str]
    information: Array
    combined: Callable[[Array], Array]
    """The values in each sample, for rows of coefficients of the parameters."""
    weights: Array
    trust_radii: Array


def choose(problem: Problem, null: Peak, best: Peak, nesting: Nesting | None) -> Choice:
    ts = max(2 * (best.log_likelihood - null.log_likelihood), 0.0)
    if nesting is None or not nesting.tested:
        return Choice("simulation", "The null is not a special case of the alternative with fewer free parameters.")
    point, tested = nesting
    objective = problem.objective(point)
    names, dormant = objective.names, objective.dormant(objective.start)
    bounded = (objective.start <= objective.lower) | (objective.start >= objective.upper)
    is_tested = np.isin(names, tested)
    if (dormant & is_tested & ~bounded).any():
        return Choice("simulation", f"Under the null, {_listed(names, dormant & is_tested & ~bounded)} has no effect.")
    at_bound = bounded & is_tested
    if at_bound.any() and len(tested) > 1:
        return Choice(
            "simulation", f"{_listed(names, at_bound)} lies on its limit and is not the only tested parameter."
        )
    if any(name.endswith(".cutoff") for name in np.array(names)[at_bound]):
        return Choice("simulation", "The null puts the cut-off at infinity.")
    if at_bound.any():
        regular = Choice("chernoff", f"The one tested parameter, {tested[0]}, lies on its limit under the null.")
    else:
        regular = Choice(
            "wilks", f"The hypotheses are nested, and the null fixes {', '.join(tested)} inside the allowed range."
        )

    if isinstance(objective, CustomLikelihood) and not point.can_simulate:
        if (bounded & ~is_tested).any():
            return Choice("simulation", f"{_listed(names, bounded & ~is_tested)} lies on its own limit under the null.")
        return regular._replace(flags=("unchecked",))
    simulated = isinstance(objective, CustomLikelihood)
    scores = _simulated_scores(problem, objective) if simulated else _sky_scores(problem, point, tested)
    reason = _irregularity(scores, is_tested, bounded, ~dormant | is_tested, ts, not simulated)
    if reason is None and simulated:
        reason = mean_misfit(problem, null, nesting, 0.5 if at_bound.any() else len(tested))
        reason = reason or tail_misfit(problem, null, best, nesting, two_sided=not at_bound.any())
    return regular if reason is None else Choice("simulation", reason)


def _listed(names: list[str], chosen: Array) -> str:
    return " and ".join(np.array(names)[chosen][:4])


def _irregularity(scores: _Scores, tested: Array, bounded: Array, awake: Array, ts: float, poisson: bool) -> str | None:
    scale = np.sqrt(np.diag(scores.information))
    if not (scale[tested] > 0).all():
        return "The data hold no information on a tested parameter under the null."
    nuisance, inverse = awake & ~tested & (scale > 0), 1 / np.where(scale > 0, scale, 1)
    information, loose, pressing = (
        scores.information * np.outer(inverse, inverse),
        nuisance & ~bounded,
        nuisance & bounded,
    )
    # Each row is a parameter's score, less what the loose nuisance parameters explain.
    efficient = np.eye(len(scale))
    efficient[:, loose] -= information[:, loose] @ np.linalg.pinv(
        information[np.ix_(loose, loose)], 1e-10, hermitian=True
    )
    partial = efficient @ information @ efficient.T
    left, directions = np.linalg.eigh(partial[np.ix_(tested, tested)])
    if left[0] < _SINGULAR:
        return "The Fisher information is singular under the null: other parameters can mimic a tested one."
    whitening = directions.T / np.sqrt(left)[:, None]
    shared = pressing * ((whitening @ partial[tested]) ** 2).sum(axis=0) / np.diag(partial).clip(_SINGULAR)
    if _PRESSING * math.sqrt(shared.sum()) * min(max(math.sqrt(ts), 2), 6) > TOLERATED:
        return f"{_listed(scores.names, shared > shared.max() / 2)} lies on its own limit under the null."
    standard = scores.combined(whitening @ efficient[tested] * inverse)
    if poisson:
        # An unbounded parameter has two tails, whose errors largely cancel.
        sigma = min(max(math.sqrt(ts), 2), 6) if bounded[tested].any() else 2
        error = max(tail_error(sign * row, scores.weights, sigma) for row in standard for sign in (1, -1))
        if error > TOLERATED:
            return f"There are too few counts for an asymptotic form, which would be off by about {error:.0%}."
    else:
        skewness, kurtosis = np.abs(standard**3 @ scores.weights).max(), (standard**4 @ scores.weights).max()
        if skewness > _SKEWED or kurtosis > _HEAVY_TAILED:
            return f"There are too few data for an asymptotic form: the score has a skewness of {skewness:.2f}."
    errors = np.sqrt((directions**2 / left).sum(axis=1)) / scale[tested]
    if (bent := (errors > _BENT * scores.trust_radii[tested]) & ~bounded[tested]).any():
        names = list(np.array(scores.names)[tested])
        return f"There are too few counts to measure {_listed(names, bent)} within its linear range."
    return None


def tail_error(slopes: Array, means: Array, sigma: float) -> float:
    """By what share the Gaussian tail at `sigma` exceeds the true one, for Poisson counts and a change along `slopes`.

    The saddle-point approximation gives the true tail as the Gaussian one times sigma / u, where u is the
    scatter of the log-likelihood ratio under the change whose expected TS is sigma².
    """
    amplitude = sigma / math.sqrt(slopes**2 @ means)
    for _ in range(6):
        change = np.maximum(amplitude * slopes, -0.9)
        logs = np.log1p(change)
        expected = 2 * means @ ((1 + change) * logs - change)
        amplitude *= (sigma**2 / expected) ** 0.6
    return math.sqrt(means @ ((1 + change) * logs**2) / expected) - 1


def _sky_scores(problem: Problem, point: Model, tested: list[str]) -> _Scores:
    """Its moments under the null, on cells that resolve the tested sources and, more roughly, their neighbours."""
    design = problem.design
    for source in point.sources:
        key, size = list(source.shape.parameters.items())[-1]
        if isinstance(source.shape, Extended) and size.free and size.value <= size.limits[0]:
            # The slope in size vanishes at a point. Just above, it has the direction of the slope in size².
            point = point.with_values(
                {f"{source.name}.{key}": min(max(0.05 * image_width(design, source), size.value), size.limits[1])}
            )
    likelihood = SkyLikelihood(design, point)
    owners = {owner_of(name) for name in tested}
    sources = [one.emitter for one in likelihood.varying if isinstance(one.emitter, Source)]
    own = [one for one in sources if one.name in owners]
    if own and len(own) == len(owners):
        # The rest take so little of a tested parameter's score that coarse cells will do for them.
        sources.sort(key=lambda one: min(separation(one.shape.vector, other.shape.vector) for other in own))
        del sources[len(own) + _RESOLVED_NEIGHBOURS :]
    foci = [focus_on(design, one.shape, FINE if one.name in owners else 1.5) for one in sources]
    cells = NullField(likelihood, likelihood.start, math.inf).cells(foci)
    slopes, weighted = cells.slopes, cells.slopes * np.sqrt(cells.means)
    return _Scores(
        likelihood.names,
        weighted @ weighted.T,
        lambda rows: rows @ slopes,
        cells.means,
        likelihood.trust_radii(likelihood.start),
    )


def _simulated_scores(problem: Problem, objective: Any) -> _Scores:
    """The pilot has its own seed, so that the choice of method does not depend on the user's."""
    simulate, random, scores = problem.simulator(objective.model), np.random.default_rng(0), []
    objective.measure_scales(objective.start)
    for _ in track(range(_PILOT_SCORES), "Checking the asymptotic form", _PILOT_SCORES):
        scores.append(objective.on(simulate(random)).gradient(objective.start))
    values = np.nan_to_num(np.array(scores).T)
    values -= values.mean(axis=1, keepdims=True)
    weights, trust_radii = np.full(len(scores), 1 / len(scores)), np.full(len(values), math.inf)
    return _Scores(objective.names, (values * weights) @ values.T, lambda rows: rows @ values, weights, trust_radii)
