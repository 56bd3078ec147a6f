"""The likelihood-ratio test of any two hypotheses."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.problem import Hypothesis, Peak, Problem, check_hypothesis
from gammalike.likelihood.prediction import generator
from gammalike.models.model import Model
from gammalike.parallel import serial_blas
from gammalike.significance.calibration import MAX_SIMULATIONS, statistic_sampler
from gammalike.significance.methods import ZERO_TS, check_method, closed_form, settle
from gammalike.significance.nesting import Nesting, nest
from gammalike.significance.regularity import choose
from gammalike.significance.result import Significance
from gammalike.significance.source import source_significance
from gammalike.significance.tail import sample_until
from gammalike.sky.values import count, probability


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
) -> Significance:
    """Fit two sky models, or two `Likelihood` objects, and give the chance of so high a TS if the null is true.

    It picks Wilks, Chernoff or simulation, and says why. An alternative that only adds one source is passed
    to `source_significance`.

    Parameters
    ----------
    method
        "auto", or "wilks", "chernoff" or "simulation" to force one.
    precision, simulations
        Simulations stop at this relative error, or at this number.
    """
    null, alternative = check_hypothesis(data, null), check_hypothesis(data, alternative)
    if isinstance(null, Model) != isinstance(alternative, Model):
        raise InputError("The hypotheses must both be sky models, or both be Likelihood objects.")
    method, precision = check_method(method), probability(precision, "precision")
    most, random = count(simulations, "simulations", MAX_SIMULATIONS), generator(seed)
    if isinstance(null, Model) and (name := _added_source(null, alternative)):
        return source_significance(data, alternative, name, method=method, precision=precision, seed=seed)

    problem = Problem(data)
    ts, fitted, nesting = _test(problem, null, alternative)
    if math.isnan(ts):
        raise InputError("Neither hypothesis gives a finite log-likelihood at its starting values.")
    moved = isinstance(null, Model) and any(
        source.searched or source.shape.ra.free for source in alternative.sources if source.name not in null
    )
    scope = "global" if moved else "local"
    if math.isinf(ts):
        return Significance(
            ts, -math.inf if ts > 0 else 0.0, 0.0, "simulation", "One hypothesis cannot give these data.", scope
        )
    choice = settle(method, choose(problem, fitted, nesting, ts))
    if choice.method != "simulation":
        return closed_form(max(ts, 0.0), choice, len(alternative.free_parameters) - len(null.free_parameters))
    if isinstance(null, Model) and any(source.searched for source in alternative.sources if source.name not in null):
        raise InputError(
            "A searched position can be calibrated only when the alternative adds that one source and nothing else."
        )

    sampler = statistic_sampler(
        problem.simulator(fitted.model), lambda drawn: _test(Problem(drawn), null, alternative)[0], random
    )
    tail = sample_until(sampler, lambda tail: tail.chance(ts).relative_error, precision, most)
    log_p, error, flags = tail.chance(ts)
    result = Significance(ts, log_p, float(error), "simulation", choice.reason, scope, flags)
    return replace(result, simulations=sampler.simulations)


def _added_source(null: Model, alternative: Model) -> str | None:
    """The name of the one source that the alternative adds, if it changes nothing else."""
    silent = [s.name for s in null.sources if not (norm := null.parameters[s.norm_name]).free and norm.value == 0]
    null = null.without(*silent)
    added = [source for source in alternative.sources if source.name not in null]
    if len(added) != 1 or not alternative.parameters[added[0].norm_name].free:
        return None

    def structure(model: Model) -> dict[str, Any]:
        parameters = {name: (one.link, one.limits) if one.free else one.value for name, one in model.parameters.items()}
        return parameters | {s.name: (type(s.shape), type(s.spectrum), s.spectrum.constants) for s in model.sources}

    return added[0].name if structure(null) == structure(alternative.without(added[0].name)) else None


def _test(problem: Problem, null: Hypothesis, alternative: Hypothesis) -> tuple[float, Peak, Nesting | None]:
    """TS, by a recipe that is the same for real and simulated data, so that a missed maximum cannot bias p."""
    fitted = problem.peak(null)
    nesting = nest(problem, fitted, alternative) if math.isfinite(fitted.log_likelihood) else None
    starts = [alternative] if nesting is None else [alternative, *_starts_near(problem, nesting)]
    ts = 2 * (problem.peak(*starts).log_likelihood - fitted.log_likelihood)
    return 0.0 if nesting and ts < ZERO_TS else ts, fitted, nesting


def _starts_near(problem: Problem, nesting: Nesting) -> list[Hypothesis]:
    """The null itself may be a saddle, so a user's likelihood starts a few errors to either side of it."""
    objective = problem.objective(nesting.point)
    if isinstance(nesting.point, Model):
        return [nesting.point]
    objective.measure_scales(objective.start)  # type: ignore[union-attr]
    step = np.isin(objective.names, nesting.tested) * np.minimum(
        objective.strides(objective.start), 1 + np.abs(objective.start)
    )
    return [
        objective.model_at(np.clip(objective.start + sign * step, objective.lower, objective.upper)) for sign in (1, -1)
    ]
