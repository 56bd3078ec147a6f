"""What the Bayesian functions are asked about: one source of a sky model, with its priors."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from gammalike.errors import InputError
from gammalike.fitting.allowance import allowing_for_errors, allowing_for_source
from gammalike.fitting.integrals.area import MOST_DIMENSIONS, Precision
from gammalike.fitting.integrals.plateau import Plateau
from gammalike.fitting.integrals.source import SourceIntegral
from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.integrals.trials import Trials
from gammalike.fitting.problem import Hypothesis, Peak, Problem, check_hypothesis
from gammalike.fitting.refit import Refitter
from gammalike.fitting.statistic import flux_rule
from gammalike.fitting.testable import added_source, fits_kernels, require_testable
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter, owner_of
from gammalike.models.position_priors import DiskPrior, FieldPrior
from gammalike.models.sources import Source
from gammalike.significance.bayes.density import require_known
from gammalike.significance.bayes.samplers import choose_method
from gammalike.sky.directions import separation

EVIDENCE, POSTERIOR = Precision(0.03), Precision(0.01, 4e-3, 2.0)
# What the priors' ends may keep from the likelihood's maximum, in ln L, before it is flagged.
_HELD_BACK = 2.0


class TestedSource:
    def __init__(
        self, problem: Problem, model: Model, name: str, given: Mapping[str, Any], *, estimating: bool
    ) -> None:
        """`given` has priors by their full names."""
        require_data_and_model(problem.data, model)
        self.problem, self.model, self.source = problem, model, model.source(name)
        require_testable(problem.design, model, self.source)
        own = {key: prior for key, prior in given.items() if owner_of(key) == name}
        self.other_priors = {key: prior for key, prior in given.items() if key not in own}
        require_known(self.other_priors, model.without(name))
        by_key = {key.rpartition(".")[2]: prior for key, prior in own.items()}
        self.on_kernels = fits_kernels(model, self.source)
        self.priors = SourcePriors.of(problem.design, self.source, by_key, estimating=estimating)

    @cached_property
    def null(self) -> Peak:
        """Fitted without the source."""
        null = self.problem.peak(self.model.without(self.source.name))
        if null.log_likelihood == -math.inf and self.priors.position is None:
            # A photon that the source cannot explain either is no evidence for it.
            best = self.problem.objective(self.problem.peak(self.alternative(null.model)).model)
            best.require_possible(best.start)
        return null

    def method(self, asked: str, sampler: str) -> str:
        """Either "kernels", or else what to ask of the general methods.

        The kernels give other parameters flat priors only.
        """
        dimensions = self.priors.dimensions + 1
        if (
            choose_method(asked, dimensions, sampler, MOST_DIMENSIONS + 1) == "quadrature"
            and self.on_kernels
            and not self.other_priors
        ):
            return "kernels"
        if isinstance(self.priors.position, FieldPrior):
            raise InputError(
                "Only the compiled quadrature can search a whole field. Give the position a radius or a prior."
            )
        return asked

    @cached_property
    def _refitter(self) -> Refitter:
        """At the fit with the source, where the model has it."""
        alternative = self.alternative(self.null.model).frozen(f"{self.source.name}.position")
        return Refitter(self.problem.design, self.problem.peak(alternative).model)

    def integral(
        self, precision: Precision, *, marginal: bool = True, power: float = 1.0, level: float = -math.inf
    ) -> SourceIntegral:
        """Unless `marginal`, the rest of the model is held at its null fit."""
        design, null = self.problem.design, self.null.model
        rule = flux_rule(design.data, self.priors.flux)._replace(power=power, level=level)
        if not marginal:
            null = null.frozen() if len(null) else null
        refitter = self._refitter if marginal else Refitter(design, null)
        plateau = Plateau(design, null, self.priors, rule) if isinstance(self.priors.position, FieldPrior) else None
        return SourceIntegral(refitter, self.null.log_likelihood, self.priors, rule, precision, plateau)

    def alternative(self, null: Model) -> Model:
        """With the source added, and free in what has a prior."""
        source, priors = self.priors.source, self.priors
        key, norm = next(iter(source.parameters.items()))
        free = {key: Parameter(norm.value, min=0.0)}
        free |= {key: Parameter(source.parameters[key].value, min=p.low, max=p.high) for key, p in priors.shape.items()}
        if priors.position is not None:
            free |= {"ra": Parameter(source.shape.ra.value), "dec": Parameter(source.shape.dec.value, min=-90, max=90)}
        joined = null.with_sources(replace(source.with_parameters(free), searched=None))
        links = {name: one.link for name, one in self.model.parameters.items() if one.link and not self.on_kernels}
        return joined.with_parameters(
            {name: replace(joined.parameters[name], link=link) for name, link in links.items()}
        )

    @property
    def all_priors(self) -> dict[str, Any]:
        """For the `alternative`."""
        own = {"flux": self.priors.flux, "position": self.priors.position} | self.priors.shape
        return {
            f"{self.source.name}.{key}": prior for key, prior in own.items() if prior is not None
        } | self.other_priors

    def flags(self, integral: SourceIntegral | None = None) -> tuple[str, ...]:
        checks = {"prior_centred_on_fit": self._ignores_search()}
        if integral is not None:
            main = integral.main
            best = integral.parts[main][0]
            away = bool(separation(best.source.shape.vector, self.source.shape.vector) > 2 * integral.width)
            checks["dominated_elsewhere"] = len(integral.parts) > 1 and integral.shares[main] > 0.5 and away
            checks["beyond_prior"] = best.height > 5 and self._held_back(best.trials, best.source) > _HELD_BACK
        return tuple(flag for flag, raised in checks.items() if raised)

    def _ignores_search(self) -> bool:
        source, position = self.source, self.priors.position
        if not source.position_from_data or isinstance(position, FieldPrior):
            return False
        start = source.searched and (source.searched.ra, source.searched.dec)
        return position is None or start != position.centre == (source.shape.ra.value, source.shape.dec.value)

    def _held_back(self, trials: Trials, source: Source) -> float:
        """How much higher ln L would go if the priors on the flux and the shape had no ends."""
        key, norm = next(iter(source.parameters.items()))
        held = source.with_parameters({name: Parameter(one.value, False) for name, one in source.parameters.items()})
        loose = {key: Parameter(norm.value, min=0.0)}
        for key in self.priors.shape:
            loose[key] = Parameter(source.parameters[key].value, True, *self.source.parameters[key].limits)
        return trials.maximise(held.with_parameters(loose)).height - trials.fit(source, self.priors.shape).height


def collect_priors(model: Any, name: Any, priors: Mapping[str, Any] | None, **shortcuts: Any) -> dict[str, Any]:
    """`priors`, with those that `flux`, `radius` and `index` stand for."""
    if not isinstance(priors or {}, Mapping) or not all(isinstance(key, str) for key in priors or {}):
        raise InputError(f"priors must map the names of parameters to their priors, not be {priors!r:.60}.")
    given = {
        f"{name}.{key}" if isinstance(name, str) and "." not in key else key: one for key, one in (priors or {}).items()
    }
    if len(given) < len(priors or {}):
        raise InputError(f"A prior of {name!r} is given twice, with and without that name.")
    shortcuts = {key: one for key, one in shortcuts.items() if one is not None}
    if shortcuts and not (isinstance(name, str) and isinstance(model, Model)):
        raise InputError(f"{' and '.join(shortcuts)} can describe only one named source. Use priors={{...}} instead.")
    if "radius" in shortcuts:
        shape = model.source(name).shape
        shortcuts["position"] = DiskPrior((shape.ra.value, shape.dec.value), shortcuts.pop("radius"))
    for key, prior in shortcuts.items():
        if f"{name}.{key}" in given:
            raise InputError(f"The prior on the {key} is given twice: by its own argument, and in priors.")
        given[f"{name}.{key}"] = prior
    return given


def problem_for(data: Any, model: Hypothesis, name: Any, systematics: bool | None) -> Problem:
    """With the errors that are learnt under the alternative. `model` and `name` are from `hypotheses`."""
    if isinstance(name, str):
        return Problem(allowing_for_source(data, model, name, systematics))
    return Problem(allowing_for_errors(data, model if name is None else name, systematics))


def hypotheses(data: Any, model: Any, name: Any) -> tuple[Hypothesis, Any]:
    """The arguments as (model, a source's name) where they can be, and else as (null, alternative)."""
    if isinstance(name, str):
        if not isinstance(model, Model):
            raise InputError(
                "A name stands for a source in a sky model. For a Likelihood, give the null and the alternative."
            )
        return model, name
    null, alternative = check_hypothesis(data, model), check_hypothesis(data, name)
    if isinstance(null, Model) != isinstance(alternative, Model):
        raise InputError("The hypotheses must both be sky models, or both be Likelihood objects.")
    added = added_source(null, alternative) if isinstance(null, Model) else None
    return (alternative, added) if added else (null, alternative)
