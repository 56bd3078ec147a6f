"""A user's likelihood on given data."""

import copy
import math
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.likelihood.objective import Objective
from gammalike.likelihood.protocol import Likelihood
from gammalike.sky.values import Array

_STEP = 0.02


class CustomLikelihood(Objective):
    """Derivatives that the user does not give are differences, over a small share of each parameter's error."""

    def __init__(self, data: Any, model: Likelihood) -> None:
        self.data, self.model, self.names = data, model, model.free_parameters
        parameters = model.parameters
        self.start = np.array([parameters[name].value for name in self.names], float)
        self.lower, self.upper = np.array([parameters[name].limits for name in self.names]).reshape(-1, 2).T.copy()
        owners = {name: parameter.link or name for name, parameter in parameters.items()}
        self._rows = {name: self.names.index(owner) for name, owner in owners.items() if owner in self.names}
        self._values, self.has_gradient = model.values, hasattr(model, "gradient")
        self.scales = np.minimum(
            np.where(self.start == 0, 0.01, 0.01 * np.abs(self.start)), (self.upper - self.lower) / 4
        )
        """Each parameter's error with the others fixed, once `measure_scales` has run."""

    def on(self, data: Any) -> Self:
        """The same function, with the same scales, on other data."""
        other = copy.copy(self)
        other.data = data
        return other

    def _named(self, values: Array) -> dict[str, float]:
        free = values.tolist()
        return self._values | {name: free[row] for name, row in self._rows.items()}

    def log_likelihood(self, values: Array) -> float:
        """−∞ wherever the user's function gives no finite number, as it may at a limit."""
        with np.errstate(all="ignore"):
            try:
                value = self.model.log_likelihood(self._named(values), self.data)
            except ZeroDivisionError:
                return -math.inf
        if np.ndim(value):
            raise InputError(f"{type(self.model).__name__}.log_likelihood must return one number; sum over the data.")
        return float(value) if math.isfinite(value) else -math.inf

    def require_possible(self, values: Array) -> None:
        if self.log_likelihood(values) == -math.inf:
            raise InputError(f"The log-likelihood is not finite at {self._named(values)}. Start from other values.")

    def _stencil(self, values: Array, row: int, step: float) -> tuple[Array, Array, Array]:
        """Three points a step apart along one parameter, as nearly centred on `values` as its limits allow."""
        shift = np.zeros(len(values))
        shift[row] = step
        middle = values + shift * (
            int(values[row] - step < self.lower[row]) - int(values[row] + step > self.upper[row])
        )
        return middle - shift, middle, middle + shift

    def measure_scales(self, values: Array) -> None:
        """Find the step in each parameter over which ln L bends by about one half."""
        for row in range(len(values)):
            widest = min((self.upper[row] - self.lower[row]) / 4, 1e6 * max(abs(values[row]), self.scales[row]))
            for _ in range(40):
                low, middle, high = map(self.log_likelihood, self._stencil(values, row, self.scales[row]))
                bend = abs(low + high - 2 * middle) if math.isfinite(low + middle + high) else 100.0
                if 0.3 < bend < 3 or (bend < 1 and self.scales[row] >= widest):
                    break
                self.scales[row] = min(self.scales[row] * min(max(bend, 1e-4) ** -0.5, 10), widest)

    def gradient(self, values: Array) -> Array:
        gradient = np.zeros(len(values))
        if self.has_gradient:
            given = self.model.gradient(self._named(values), self.data)  # type: ignore[attr-defined]
            for name, row in self._rows.items():
                gradient[row] += given[name]
            return gradient
        for row, step in enumerate(0.05 * _STEP * self.scales):
            points = self._stencil(values, row, step)
            low, high = self.log_likelihood(points[0]), self.log_likelihood(points[2])
            gradient[row] = (high - low) / (2 * step)
            if points[1][row] != values[row]:
                bend = (low + high - 2 * self.log_likelihood(points[1])) / step**2
                gradient[row] += (values[row] - points[1][row]) * bend
        return gradient

    def hessian(self, values: Array) -> Array:
        hessian = np.zeros((len(values), len(values)))
        for row, step in enumerate(_STEP * self.scales):
            low, _, high = self._stencil(values, row, step)
            hessian[row] = (self.gradient(low) - self.gradient(high)) / (2 * step)
        return np.nan_to_num((hessian + hessian.T) / 2)

    def trust_radii(self, values: Array) -> Array:
        return 3 * self.scales

    def dormant(self, values: Array) -> Array:
        here = self.log_likelihood(values)
        reach = np.minimum(np.maximum(np.abs(values), 1) / 10, (self.upper - self.lower) / 4)
        changes = [
            max(abs(self.log_likelihood(point) - here) for point in self._stencil(values, row, step))
            for row, step in enumerate(reach)
        ]
        return np.array(changes) < 1e-10 + 1e-13 * abs(here)

    def model_at(self, values: Array, errors: Array | None = None) -> Likelihood:
        spreads = [math.nan] * len(values) if errors is None else errors.tolist()
        old = self.model.parameters
        changes = zip(self.names, values.tolist(), spreads, strict=True)
        return self.model.with_parameters({name: replace(old[name], value=v, error=e) for name, v, e in changes})
