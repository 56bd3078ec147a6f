"""What fits, profiles and tests ask of any likelihood: a sky model's, a user's own, or a sum of them."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gammalike.sky.values import Array


class Objective(ABC):
    """ln L as a function of an array of values, which are those of `names`."""

    names: list[str]
    start: Array
    lower: Array
    upper: Array
    has_gradient = True
    """Whether its gradient is better than differences."""
    has_information = False
    """Whether it knows its curvature anywhere, as Newton's method needs."""

    @abstractmethod
    def log_likelihood(self, values: Array) -> float: ...

    @abstractmethod
    def gradient(self, values: Array) -> Array: ...

    @abstractmethod
    def hessian(self, values: Array) -> Array:
        """The second derivatives of −ln L."""

    @abstractmethod
    def trust_radii(self, values: Array) -> Array:
        """How far each parameter can move before the model stops being roughly linear in it."""

    @abstractmethod
    def dormant(self, values: Array) -> Array:
        """Which parameters have no effect here."""

    @abstractmethod
    def require_possible(self, values: Array) -> None:
        """Refuse values that forbid the data."""

    @abstractmethod
    def model_at(self, values: Array, errors: Array | None = None) -> Any:
        """The hypothesis with these values. `errors` are those of its own parameters."""

    def measure_scales(self, values: Array) -> None:  # noqa: B027  (most need none)
        """Choose the steps of any derivatives that are differences."""

    def to_model_units(self, values: Array) -> Array:
        """The derivatives of the hypothesis's own parameters with these values."""
        return np.eye(len(values))

    def inside_limits(self, values: Array) -> Array:
        return np.asarray((values > self.lower) & (values < self.upper))
