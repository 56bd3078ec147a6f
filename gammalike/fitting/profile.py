"""The likelihood of one parameter with all the others refitted."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gammalike.errors import unknown
from gammalike.fitting.problem import Hypothesis, Problem
from gammalike.sky.values import Array
from gammalike.storage import Saved


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Saved, kind="profile"):
    """The result of `Fit.profile`: twice the fall in ln L, `delta_ts`, at each of a parameter's `values`."""

    name: str
    values: Array
    delta_ts: Array

    extensions: ClassVar = {"_image": "PROFILE"}

    def plot(self, ax: Any = None) -> Any:
        """Draw the curve, with the levels of 1σ and 2σ. Returns the axes."""
        from gammalike.plots.curves import draw_profile

        return draw_profile(self.name, self.values, self.delta_ts, ax)

    def __repr__(self) -> str:
        low, high, best = self.values.min(), self.values.max(), self.values[self.delta_ts.argmin()]
        return (
            f"Profile of {self.name} at {len(self.values)} values from {low:.5g} to {high:.5g}, highest at {best:.5g}"
        )

    @property
    def _image(self) -> Array:
        return np.array([self.values, self.delta_ts])


class Profiler:
    def __init__(self, data: Any, best: Hypothesis, log_likelihood: float, name: str) -> None:
        free = best.free_parameters
        self.name = name = (best.parameters[name].link or name) if name in best.parameters else name
        if name not in free:
            raise unknown("free parameter", name, free)
        self.problem, self.best, self.top = Problem(data), best, log_likelihood
        self.parameter = best.parameters[name]

    def delta_ts(self, value: float) -> float:
        return max(2 * (self.top - self.problem.peak(self.best.fixed_at({self.name: value})).log_likelihood), 0.0)

    def crossing(self, sigma: float, direction: int) -> float:
        """Where the profile has fallen by sigma², or the parameter's limit if it never does."""
        from scipy.optimize import brentq

        centre, limit = self.parameter.value, self.parameter.limits[direction > 0]
        step = self.parameter.error if self.parameter.error > 0 else 1e-3 * abs(centre) or 1e-30

        def excess(value: float) -> float:
            return min(math.sqrt(self.delta_ts(value)), 1e3) - sigma

        inside = centre
        for _ in range(120):
            outside = limit if sigma * step >= abs(limit - centre) else centre + direction * sigma * step
            if outside != centre and (height := excess(outside)) > 0:
                return float(brentq(excess, inside, outside, xtol=1e-3 * abs(outside - inside), disp=False))
            if outside == limit:
                break
            inside, step = outside, step * (1.5 if height > -0.9 * sigma else 5)
        return limit
