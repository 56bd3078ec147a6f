"""Sums of likelihoods and sky models that share parameters."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.likelihood.custom import CustomLikelihood
from gammalike.likelihood.design import Design
from gammalike.likelihood.objective import Objective
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.prediction import null_simulator, require_data_and_model
from gammalike.likelihood.protocol import Likelihood, Values, checked
from gammalike.likelihood.state import State
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.sky.values import Array


class Joint(Likelihood):
    """The sum of likelihoods and sky models. Its data is a list with one entry for each.

    Parameters with the same name are one parameter, which starts as the first part has it.
    """

    def __init__(self, parts: Sequence[Likelihood | Model]) -> None:
        self.parts = [part if isinstance(part, Model) else checked(part) for part in parts]
        self.parameters = {}
        for part in self.parts:
            self.parameters |= {name: one for name, one in part.parameters.items() if name not in self.parameters}

    def paired(self, parameters: dict[str, Parameter], data: Any) -> Iterator[tuple[Any, Any]]:
        """Each part with these parameters, unlinked, and its data."""
        if not isinstance(data, Sequence) or len(data) != len(self.parts):
            raise InputError(f"A Joint of {len(self.parts)} parts needs a list of {len(self.parts)} sets of data.")
        for part, own in zip(self.parts, data, strict=True):
            yield part.with_parameters({name: replace(parameters[name], link=None) for name in part.parameters}), own

    def _held_at(self, values: Values) -> dict[str, Parameter]:
        return {name: Parameter(values[name], False) for name in self.parameters}

    def log_likelihood(self, values: Values, data: Any) -> float:
        pairs = self.paired(self._held_at(values), data)
        return sum(objective_of(own, part).log_likelihood(np.empty(0)) for part, own in pairs)

    def simulate(self, values: Values, data: Any, random: np.random.Generator) -> Any:
        return [simulator_of(own, part)(random) for part, own in self.paired(self._held_at(values), data)]

    @property
    def can_simulate(self) -> bool:
        return all(isinstance(part, Model) or part.can_simulate for part in self.parts)


def objective_of(data: Any, model: Any, *, plain: bool = False) -> Objective:
    """Of any hypothesis. With `plain`, its values are the hypothesis's own parameters; see `SkyLikelihood`."""
    if isinstance(model, Model):
        require_data_and_model(data, model)
        return SkyLikelihood(Design(data), model, plain=plain)
    return Sum(data, model) if isinstance(model, Joint) else CustomLikelihood(data, model)


def simulator_of(data: Any, model: Any) -> Any:
    """A function that draws data like these from a hypothesis. Weighted sky data come as effective counts."""
    if isinstance(model, Model):
        return null_simulator(data, model)
    return lambda random: model.simulate(model.values, data, random)


class _Part(NamedTuple):
    objective: Any
    rows: Array
    """Where its values are among the sum's. Linked ones repeat."""


class Sum(CustomLikelihood):
    """Each part gives its own derivatives, so a fit costs what the parts' fits would."""

    def __init__(self, data: Any, model: Joint) -> None:
        super().__init__(data, model)
        self.parts = []
        for part, own in model.paired(model.parameters, data):
            objective = objective_of(own, part, plain=True)
            self.parts.append(_Part(objective, np.array([self._rows[name] for name in objective.names], int)))
        self.sky = [part for part in self.parts if isinstance(part.objective, SkyLikelihood)]
        self.has_information = bool(self.sky)
        self.has_gradient = any(part.objective.has_gradient for part in self.parts)
        self.is_large = any(part.objective.is_large for part in self.sky)
        self.is_norm, self.is_spatial = np.zeros((2, len(self.names)), bool)
        self.blocks = np.zeros(len(self.names), int)
        for objective, rows in self.sky:
            self.is_norm[rows], self.is_spatial[rows] = objective.is_norm, objective.is_spatial
            self.blocks[rows] = objective.blocks + self.blocks.max(initial=0) + 1
        self._latest: SumState | None = None

    def on(self, data: Any) -> Self:
        other = type(self)(data, self.model)  # type: ignore[arg-type]
        for new, old in zip(other.parts, self.parts, strict=True):
            if not old.objective.has_information:
                new.objective.scales = old.objective.scales
        other.scales = self.scales
        return other

    def summed(self, arrays: Sequence[Array], parts: Sequence[_Part]) -> Array:
        """Of the parts' vectors or matrices."""
        total = np.zeros((len(self.names),) * arrays[0].ndim)
        for array, (_, rows) in zip(arrays, parts, strict=True):
            np.add.at(total, np.ix_(*[rows] * array.ndim), array)
        return total

    def log_likelihood(self, values: Array) -> float:
        return sum(objective.log_likelihood(values[rows]) for objective, rows in self.parts)

    def gradient(self, values: Array) -> Array:
        return self.summed([objective.gradient(values[rows]) for objective, rows in self.parts], self.parts)

    def hessian(self, values: Array) -> Array:
        return self.summed([objective.hessian(values[rows]) for objective, rows in self.parts], self.parts)

    def require_possible(self, values: Array) -> None:
        for objective, rows in self.parts:
            objective.require_possible(values[rows])

    def measure_scales(self, values: Array) -> None:
        for objective, rows in self.parts:
            objective.measure_scales(values[rows])
        if not self.has_information:
            super().measure_scales(values)
        elif (state := self.at(values)).log_likelihood > -math.inf:
            curvatures = np.diag(state.information)
            self.scales = np.minimum(
                np.where(curvatures > 0, curvatures.clip(1e-300) ** -0.5, self.scales), self.trust_radii(values)
            )

    def trust_radii(self, values: Array) -> Array:
        if not self.has_information:
            return super().trust_radii(values)
        trust_radii = np.full(len(values), math.inf)
        for objective, rows in self.parts:
            # A user's function sets no bound of its own on a step.
            np.minimum.at(
                trust_radii, rows, objective.trust_radii(values[rows]) if objective.has_information else math.inf
            )
        return trust_radii

    def dormant(self, values: Array) -> Array:
        return self.summed([1.0 - objective.dormant(values[rows]) for objective, rows in self.parts], self.parts) == 0

    def at(self, values: Array) -> SumState:
        if self._latest is None or self._latest.values != values.tolist():
            self._latest = SumState(self, values)
        return self._latest

    def moved(self, values: Array, step: Array) -> Array:
        moved = np.clip(values + step, self.lower, self.upper)
        for objective, rows in self.sky:
            moved[rows] = objective.moved(values[rows], step[rows])
        return moved

    def sky_parts(self, state: SumState) -> list[tuple[SkyLikelihood, Array, State]]:
        return [(*part, own) for part, own in zip(self.sky, state.states, strict=True)]


class SumState:
    """As `State`."""

    def __init__(self, total: Sum, values: Array) -> None:
        self._sum, self._values, self.values = total, values, values.tolist()
        self.states = [objective.at(values[rows]) for objective, rows in total.sky]
        self._others = [part for part in total.parts if not isinstance(part.objective, SkyLikelihood)]
        self.log_likelihood = total.log_likelihood(values)

    def _with_others(self, own: list[Array], others: list[Array]) -> Array:
        return self._sum.summed(own + others, self._sum.sky + self._others)

    @cached_property
    def _other_gradients(self) -> list[Array]:
        for objective, rows in self._others:
            objective.measure_scales(self._values[rows])
        return [objective.gradient(self._values[rows]) for objective, rows in self._others]

    @cached_property
    def gradient(self) -> Array:
        return self._with_others([state.gradient for state in self.states], self._other_gradients)

    def gradient_with(self, other: SumState) -> Array:
        pairs = zip(self.states, other.states, strict=True)
        return self._with_others([own.gradient_with(theirs) for own, theirs in pairs], other._other_gradients)

    @cached_property
    def photons(self) -> Array:
        return self._sum.summed([state.photons for state in self.states], self._sum.sky)

    @property
    def rough_information(self) -> Array:
        return self.information

    @cached_property
    def information(self) -> Array:
        """A user's part gives its Hessian, with any negative curvature turned over."""
        others = []
        for objective, rows in self._others:
            objective.measure_scales(self._values[rows])
            scales = np.outer(objective.scales, objective.scales)
            curvatures, axes = np.linalg.eigh(objective.hessian(self._values[rows]) * scales)
            others.append(axes * np.abs(curvatures) @ axes.T / scales)
        return self._with_others([state.information for state in self.states], others)
