"""What the fitting and significance layers need of a likelihood."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from gammalike.models.parameter import Parameter
from gammalike.sky.values import Array


@runtime_checkable
class Likelihood(Protocol):
    """A log-likelihood of named parameters.

    `values` is an array in the order of `parameters`. A likelihood may also offer
    `gradient(values)`, the derivatives of ln L, and `hessian(values)`, the second derivatives of −ln L.
    """

    @property
    def parameters(self) -> Mapping[str, Parameter]: ...

    def log_likelihood(self, values: Array) -> float: ...
