"""Finds the null hypothesis inside the alternative, if it is there."""

import math
from dataclasses import replace
from typing import NamedTuple

from gammalike.fitting.problem import Hypothesis, Peak, Problem
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter, norm_of
from gammalike.models.shapes import Extended, Point
from gammalike.models.sources import Emitter, Source
from gammalike.models.spectra import CutoffPowerLaw, LogParabola, PowerLaw, Spectrum


class Nesting(NamedTuple):
    point: Hypothesis
    """The alternative, at the values that make it the fitted null."""
    tested: list[str]
    """Its free parameters that the null lacks, fixes or links."""


def nest(problem: Problem, null: Peak, alternative: Hypothesis) -> Nesting | None:
    """None unless every model that the null allows is also one that the alternative allows."""
    inner = _lifted(null.model, alternative) if isinstance(alternative, Model) else null.model
    own, outer = inner.parameters, alternative.parameters
    if own.keys() != outer.keys():
        return None
    for name, parameter in outer.items():
        (low, high), given = parameter.limits, own[name]
        if parameter.link:
            other = own[parameter.link]
            allowed = (given.link or name) == (other.link or parameter.link) or not (
                given.free or other.free or given.value != other.value
            )
        elif parameter.free:
            allowed = low <= given.value <= high
        else:
            allowed = not given.free and math.isclose(given.value, parameter.value, rel_tol=1e-12)
        if not allowed:
            return None
    free = alternative.free_parameters
    point = alternative.with_values({name: own[name].value for name in free if own[name].value != outer[name].value})
    # A source of no flux must not bring the errors of its image with it.
    absent = [name for name in point.names if name not in null.model] if isinstance(point, Model) else []
    objective = problem.objective(point.without(*absent) if absent else point)
    if not abs(objective.log_likelihood(objective.start) - null.log_likelihood) < 0.05:
        return None
    return Nesting(point, [name for name in free if not own[name].free or own[name].link])


def _lifted(null: Model, alternative: Model) -> Model:
    """The null written with the alternative's kinds of emitter, as far as that can be done."""
    shared = [
        _lifted_emitter(emitter, alternative[emitter.name]) if emitter.name in alternative else emitter
        for emitter in null
    ]
    absent = []
    for emitter in (emitter for emitter in alternative if emitter.name not in null):
        fixed = {key: Parameter(parameter.value, False) for key, parameter in emitter.parameters.items()}
        absent.append(emitter.with_parameters(fixed | {next(iter(fixed)): Parameter(0.0, False)}))
    return Model(shared + absent)


def _lifted_emitter(own: Emitter, wider: Emitter) -> Emitter:
    if not isinstance(own, Source) or not isinstance(wider, Source):
        return own
    shape = own.shape
    if isinstance(shape, Point) and isinstance(wider.shape, Extended):
        key, size = list(wider.shape.parameters.items())[-1]
        shape = wider.shape.with_parameters(shape.parameters | {key: Parameter(size.limits[0], False)})
    return replace(own, shape=shape, spectrum=_lifted_spectrum(own.spectrum, wider.spectrum))


def _lifted_spectrum(own: Spectrum, wider: Spectrum) -> Spectrum:
    if not isinstance(own, PowerLaw) or (type(wider), wider.constants) == (PowerLaw, own.constants):
        return own
    changes = {"index": own.parameters["index"]}
    if isinstance(wider, LogParabola):
        changes["curvature"] = Parameter(0.0, False)
    if isinstance(wider, CutoffPowerLaw):
        changes["cutoff"] = Parameter(min(wider.parameters["cutoff"].limits[1], 1e12), False)
        changes["sharpness"] = replace(wider.parameters["sharpness"], free=False)
    key, norm = next(iter(wider.parameters.items()))
    unit = wider.with_parameters(changes | {key: Parameter(1.0)})
    free = norm_of(own).free
    return unit.with_parameters({key: replace(norm, value=float(own(1e3) / unit(1e3)), free=free)})
