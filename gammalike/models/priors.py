"""Priors on one parameter."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import ndtr, ndtri

from gammalike.errors import InputError
from gammalike.sky.values import Array, in_unit, number, positive

LARGEST_LOGARITHM = 300.0


@dataclass(frozen=True, repr=False)
class Prior:
    """A density between `low` and `high`. Its numbers may be quantities until it is `resolved`."""

    low: Any = -math.inf
    high: Any = math.inf
    logarithmic: ClassVar[bool] = False
    """Whether it is best explored in the parameter's logarithm."""

    def _log_form(self, x: Array) -> Array:
        raise NotImplementedError

    def _cumulative(self, x: Array) -> Array:
        """Any antiderivative of the form."""
        raise NotImplementedError

    def _inverse(self, cumulative: Array) -> Array:
        raise NotImplementedError

    def variations(self) -> list[Self]:
        """Narrower and wider priors of the same kind."""
        return []

    def resolved(self, name: str, unit: str = "", limits: tuple[float, float] = (-math.inf, math.inf)) -> Self:
        """With plain numbers in `unit`, cut to a parameter's limits."""
        ends = in_unit(self.low, unit, f"The prior on {name}"), in_unit(self.high, unit, f"The prior on {name}")
        if any(end.ndim for end in ends) or not ends[0] < ends[1]:
            raise InputError(f"The prior on {name} needs a low end below its high end, not {ends[0]} and {ends[1]}.")
        cut = replace(self, low=max(float(ends[0]), limits[0]), high=min(float(ends[1]), limits[1]))
        if not (cut.low < cut.high and cut._mass > 0):
            raise InputError(
                f"The prior on {name} lies outside that parameter's limits, {limits[0]:g} to {limits[1]:g}."
            )
        return cut

    @property
    def _ends(self) -> Array:
        with np.errstate(divide="ignore"):
            return self._cumulative(np.array([self.low, self.high]))

    @property
    def _mass(self) -> float:
        return float(np.diff(self._ends)[0])

    @property
    def proper(self) -> bool:
        return math.isfinite(self._mass)

    def log_density(self, x: Array) -> Array:
        """Between its ends. An improper prior keeps the constant of its formula."""
        return self._log_form(x) - (math.log(self._mass) if self.proper else 0.0)

    def quantile(self, share: Any) -> Array:
        with np.errstate(divide="ignore"):
            return np.asarray(
                np.clip(self._inverse(self._ends[0] + np.multiply(share, self._mass)), self.low, self.high)
            )

    def coordinate(self, x: Any) -> Array:
        """The parameter or its logarithm, whichever it is explored in."""
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(x) if self.logarithmic else x, float)

    def value(self, coordinate: Array) -> Array:
        x = np.exp(np.clip(coordinate, -LARGEST_LOGARITHM, LARGEST_LOGARITHM)) if self.logarithmic else coordinate
        return np.asarray(np.clip(x, self.low, self.high))

    def log_measure(self, coordinate: Array) -> Array:
        """`log_density` per unit of the coordinate."""
        x = self.value(coordinate)
        return np.asarray(self.log_density(x) + (np.log(x) if self.logarithmic else 0.0))

    def _range(self) -> str:
        low, high = (end if hasattr(end, "unit") else f"{end:.4g}" for end in (self.low, self.high))
        return f"from {low} to {high}"


@dataclass(frozen=True, repr=False)
class UniformPrior(Prior):
    """Flat from `low` to `high`. With an end left out it is improper."""

    def _log_form(self, x: Array) -> Array:
        return np.zeros_like(x)

    def _cumulative(self, x: Array) -> Array:
        return x

    def _inverse(self, cumulative: Array) -> Array:
        return cumulative

    def variations(self) -> list[Self]:
        middle, half = (self.low + self.high) / 2, (self.high - self.low) / 2
        return [replace(self, low=middle - f * half, high=middle + f * half) for f in (0.5, 2, 5) if self.proper]

    def __repr__(self) -> str:
        return f"uniform {self._range()}"


@dataclass(frozen=True, repr=False)
class PowerLawPrior(Prior):
    """x^−slope from `low` to `high`. Sources that fill a flat space evenly have a slope of 2.5 in flux."""

    low: Any = 0.0
    slope: float = field(default=2.5, kw_only=True)
    logarithmic = True

    def resolved(self, name: str, unit: str = "", limits: tuple[float, float] = (-math.inf, math.inf)) -> Self:
        if (in_unit(self.low, unit, f"The prior on {name}") < 0).any():
            raise InputError(f"The prior on {name} is a power of it, so it cannot start below zero, at {self.low}.")
        number(self.slope, "", "slope")
        return super().resolved(name, unit, limits)

    def _log_form(self, x: Array) -> Array:
        return np.asarray(-self.slope * np.log(x))

    def _cumulative(self, x: Array) -> Array:
        return np.asarray(np.log(x) if self.slope == 1 else x ** (1 - self.slope) / (1 - self.slope))

    def _inverse(self, cumulative: Array) -> Array:
        rise = 1 - self.slope
        return np.asarray(np.abs(rise * cumulative) ** (1 / rise) if rise else np.exp(cumulative))

    def variations(self) -> list[Self]:
        ends = [(self.low * f, self.high) for f in (0.1, 10)] + [(self.low, self.high * f) for f in (0.1, 10)]
        return [replace(self, low=low, high=high) for low, high in ends if low < high]

    def __repr__(self) -> str:
        return f"power law of slope {self.slope:g} {self._range()}"


@dataclass(frozen=True, repr=False)
class LogUniformPrior(PowerLawPrior):
    """1/x from `low` to `high`. With an end left out it is improper."""

    slope: float = field(default=1.0, init=False)

    def __repr__(self) -> str:
        return f"log-uniform {self._range()}"


@dataclass(frozen=True, repr=False)
class GaussianPrior(Prior):
    """A normal distribution, cut to `low` and `high` if they are given."""

    mean: Any
    sigma: Any
    low: Any = field(default=-math.inf, kw_only=True)
    high: Any = field(default=math.inf, kw_only=True)

    def resolved(self, name: str, unit: str = "", limits: tuple[float, float] = (-math.inf, math.inf)) -> Self:
        mean = number(self.mean, unit, f"The mean of the prior on {name}")
        plain = replace(self, mean=mean, sigma=positive(self.sigma, unit, f"The sigma of the prior on {name}"))
        return Prior.resolved(plain, name, unit, limits)

    @property
    def _side(self) -> int:
        """A part of the upper tail is measured from above, where its area does not round away."""
        return -1 if self.low > self.mean else 1

    def _log_form(self, x: Array) -> Array:
        return np.asarray(-0.5 * ((x - self.mean) / self.sigma) ** 2 - math.log(self.sigma * math.sqrt(2 * math.pi)))

    def _cumulative(self, x: Array) -> Array:
        return np.asarray(self._side * ndtr(self._side * (x - self.mean) / self.sigma))

    def _inverse(self, cumulative: Array) -> Array:
        return np.asarray(self.mean + self._side * self.sigma * ndtri(self._side * cumulative))

    def variations(self) -> list[Self]:
        return [replace(self, sigma=factor * self.sigma) for factor in (0.5, 2, 5)]

    def __repr__(self) -> str:
        mean, sigma = (one if hasattr(one, "unit") else f"{one:.4g}" for one in (self.mean, self.sigma))
        cut = f" {self._range()}" if np.isfinite(self.low) or np.isfinite(self.high) else ""
        return f"Gaussian {mean} ± {sigma}{cut}"


@dataclass(frozen=True, repr=False)
class ScipyPrior(Prior):
    """A continuous distribution from `scipy.stats`."""

    distribution: Any = field(kw_only=True)

    def _log_form(self, x: Array) -> Array:
        return np.asarray(self.distribution.logpdf(x))

    def _cumulative(self, x: Array) -> Array:
        return np.asarray(self.distribution.cdf(x))

    def _inverse(self, cumulative: Array) -> Array:
        return np.asarray((getattr(self.distribution, "ppf", None) or self.distribution.icdf)(cumulative))

    def __repr__(self) -> str:
        given = self.distribution
        if not hasattr(given, "dist"):
            return f"{getattr(given, 'name', given)} {self._range()}"
        arguments = [*map(str, given.args), *(f"{key}={value}" for key, value in given.kwds.items())]
        return f"scipy.stats.{given.dist.name}({', '.join(arguments)}) {self._range()}"


def as_prior(given: Any, name: str, pair: type[Prior] = UniformPrior) -> Prior:
    """From a `Prior`, a scipy distribution, or the (low, high) of a prior of the kind `pair`."""
    if isinstance(given, Prior):
        return given
    if hasattr(given, "logpdf") and hasattr(given, "support"):
        try:
            return ScipyPrior(*map(float, given.support()), distribution=given)
        except TypeError:
            raise InputError(f"Give the scipy distribution for {name} its shape, as in scipy.stats.gamma(2).") from None
    if isinstance(given, tuple | list | np.ndarray) and len(given) == 2:
        return pair(given[0], given[1])
    raise InputError(
        f"The prior on {name} must be a prior, a continuous scipy distribution or (low, high), not {given!r:.60}."
    )
