"""A user's own likelihood."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.models.parameter import Parameter
from gammalike.models.parameter_set import ParameterSet, follow_links

Values = Mapping[str, float]


class Likelihood(ParameterSet):
    """Subclass this to fit and test any statistical model. It is used where a `Model` would be.

        class Normal(gl.Likelihood):
            parameters = {"mean": gl.Parameter(0), "sigma": gl.Parameter(1, min=0)}

            def log_likelihood(self, values, data):
                return scipy.stats.norm.logpdf(data, values["mean"], values["sigma"]).sum()

            def simulate(self, values, data, random):
                return random.normal(values["mean"], values["sigma"], len(data))

    `values` maps every parameter's name to a number, and `data` is whatever you pass to `fit` or `compare`.
    You may also define `gradient(values, data)`, which maps each name to the derivative of ln L.
    """

    def log_likelihood(self, values: Values, data: Any) -> float:
        raise InputError(f"{type(self).__name__} must define log_likelihood(values, data).")

    def simulate(self, values: Values, data: Any, random: np.random.Generator) -> Any:
        """New data like `data`, drawn from the model with these values. Only simulations need it."""
        raise InputError(
            f"This needs simulations, so {type(self).__name__} must define simulate(values, data, random)."
        )

    @property
    def can_simulate(self) -> bool:
        return type(self).simulate is not Likelihood.simulate

    @property
    def values(self) -> dict[str, float]:
        return {name: parameter.value for name, parameter in self.parameters.items()}

    def with_parameters(self, changes: Mapping[str, Parameter]) -> Self:
        given = getattr(self, "parameters", None)
        if not isinstance(given, Mapping) or not all(isinstance(one, Parameter) for one in given.values()):
            raise InputError(f"{type(self).__name__}.parameters must map names to Parameter objects.")
        parameters = {name: changes.get(name, old).checked(name) for name, old in given.items()}
        changed = copy.copy(self)
        vars(changed)["parameters"] = parameters | follow_links(parameters)
        return changed

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={one}' for name, one in self.parameters.items())})"


def checked(likelihood: Any) -> Likelihood:
    """With plain numbers in its parameters, and its links followed."""
    if not isinstance(likelihood, Likelihood):
        raise InputError(f"Expected a Model or an instance of a Likelihood subclass, not {likelihood!r:.60}.")
    return likelihood.with_parameters({})
