"""Parameters, and the immutable objects that hold them."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from gammalike.errors import InputError
from gammalike.sky.values import number


@dataclass(frozen=True, eq=False)
class Parameter:
    """A number in a model.

    Parameters
    ----------
    value, min, max
        Numbers or quantities. A limit left as None takes the model's default, if it has one.
    free
        Whether fits may change it.
    link
        The name of another parameter, such as "Crab.index", whose value this one always takes.
    error
        The Hessian error, set by a fit. NaN where a Gaussian error would mislead.
    fitted
        The value came from a fit. This outlives freezing, so that significances can allow for it.
    """

    value: Any
    free: bool = True
    min: Any = None
    max: Any = None
    link: str | None = None
    error: float = math.nan
    fitted: bool = False

    @property
    def _compared(self) -> tuple:
        """A NaN equals nothing, but two errors that are both unknown are the same."""
        error = None if math.isnan(self.error) else self.error
        return self.value, self.free, self.min, self.max, self.link, error, self.fitted

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameter) and self._compared == other._compared

    def __hash__(self) -> int:
        return hash(self._compared)

    @property
    def limits(self) -> tuple[float, float]:
        return -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max

    def checked(self, name: str, unit: str = "") -> Self:
        """With plain floats in `unit`, and the value within the limits."""
        low, high = (
            None if limit is None or limit in (math.inf, -math.inf) else number(limit, unit, f"A limit of {name}")
            for limit in (self.min, self.max)
        )
        plain = replace(self, value=number(self.value, unit, name), min=low, max=high, free=bool(self.free))
        low, high = plain.limits
        if not low <= plain.value <= high:
            raise InputError(
                f"{name} is {plain.value:g}, outside its limits of {low:g} to {high:g}. Change the value or the limits."
            )
        return plain

    def __str__(self) -> str:
        if self.link:
            return f"{self.value:.6g} (linked to {self.link})"
        if not self.free:
            return f"{self.value:.6g} (fixed)"
        return f"{self.value:.6g}" + (f" ± {self.error:.2g}" if math.isfinite(self.error) else "")


class Rule(NamedTuple):
    """What a model expects of one of its parameters."""

    unit: str = ""
    free: bool = True
    usual: tuple[float | None, float | None] = (None, None)
    """The default limits. One that excludes the given value is dropped."""
    possible: tuple[float, float] = (-math.inf, math.inf)
    """Where the formula makes sense."""
    trust_radius: float = math.inf
    """The change over which the model stays roughly linear."""

    def apply(self, given: Any, name: str) -> Parameter:
        parameter = (given if isinstance(given, Parameter) else Parameter(given, self.free)).checked(name, self.unit)
        low, high = parameter.limits
        usual_low, usual_high = self.usual
        if _is_unset(given, "min") and usual_low is not None and usual_low <= parameter.value:
            low = usual_low
        if _is_unset(given, "max") and usual_high is not None and usual_high >= parameter.value:
            high = usual_high
        return replace(parameter, min=max(low, self.possible[0]), max=min(high, self.possible[1])).checked(name)


def _is_unset(given: Any, limit: str) -> bool:
    return getattr(given, limit) is None if isinstance(given, Parameter) else True


AMPLITUDE = Rule(possible=(0, math.inf))


@dataclass(init=False, repr=False, unsafe_hash=True)
class Parametrised:
    """Holds named parameters and constants, both readable as attributes."""

    rules: ClassVar[Mapping[str, Rule]]
    _parameters: tuple[tuple[str, Parameter], ...]
    _constants: tuple[tuple[str, Any], ...]

    def _define(self, parameters: Mapping[str, Any], **constants: Any) -> None:
        checked = tuple((name, self.rules[name].apply(given, name)) for name, given in parameters.items())
        vars(self).update(checked, **constants, _parameters=checked, _constants=tuple(constants.items()))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A {type(self).__name__} cannot be changed. Make another, or use Model.with_values.")

    @property
    def parameters(self) -> dict[str, Parameter]:
        return dict(self._parameters)

    @property
    def constants(self) -> dict[str, Any]:
        return dict(self._constants)

    def with_parameters(self, changes: Mapping[str, Parameter]) -> Self:
        """A copy that takes from `changes` those parameters that it has. They are not checked."""
        changed = copy.copy(self)
        parameters = tuple((name, changes.get(name, old)) for name, old in self._parameters)
        vars(changed).update(parameters, _parameters=parameters)
        return changed

    def __repr__(self) -> str:
        values = [f"{name}={value}" for name, value in self._parameters + self._constants]
        return f"{type(self).__name__}({', '.join(values)})"


def owner_of(name: str) -> str:
    """The emitter in a parameter's full name, such as "Crab.index". Its own name may hold dots."""
    return name.rpartition(".")[0]


def norm_of(part: Any) -> Parameter:
    """The normalisation of an emitter or a spectrum, which is always its first parameter."""
    return next(iter(part.parameters.values()))
