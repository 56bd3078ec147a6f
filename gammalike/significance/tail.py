"""The chance that noise gives a statistic at least so high, as simulations have measured it."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError
from gammalike.sky.values import Array, read_only
from gammalike.storage import Codec, table_hdu

_KEPT_BITS = 14


class Chance(NamedTuple):
    log_p: float
    relative_error: float
    flags: tuple[str, ...] = ()


class Tail(NamedTuple):
    """`p[i]` applies from `levels[i]` up to the next level."""

    levels: Array
    p: Array
    error: Array
    power: float | None
    """Beyond the last level p goes on as value^power · exp(−rate · value). If None it stays, as an upper limit."""
    rate: float = 0.5

    def chance(self, value: float) -> Chance:
        last = float(self.levels[-1])
        if self.power is None or value <= last:
            place = int(np.searchsorted(self.levels, value, side="right")) - 1 if value > self.levels[0] else 0
            flags = ("upper_limit",) if self.power is None and value >= last else ()
            return Chance(math.log(self.p[place]), self.error[place] / self.p[place], flags)
        if math.isinf(value):
            return Chance(-math.inf, 0.0, ("extrapolated",))
        growth = math.log(value / max(last, 1.0)) if value > 1 else 0.0
        # The power is known to about one half.
        error = math.hypot(self.error[-1] / self.p[-1], growth / 2)
        return Chance(math.log(self.p[-1]) + self.power * growth - self.rate * (value - last), error, ("extrapolated",))

    def continued(self, p: float, power: float) -> Tail:
        """A plain tail that is extrapolated from where it falls to about `p`, if that is a tail at all."""
        last = int(np.searchsorted(-self.p, -p, side="right"))
        if p > 0.1 or last < 2:
            return self
        return Tail(self.levels[:last], self.p[:last], self.error[:last], power)

    def threshold(self, log_p: float) -> float:
        """The lowest value whose chance is at most this."""
        from scipy.optimize import brentq

        low_enough = np.log(self.p) <= log_p
        if low_enough[-1]:
            return float(self.levels[low_enough.argmax()])
        if self.power is None:
            raise InputError(
                f"These simulations reach down to p = {self.p[-1]:.2g} only. Run more, or use importance sampling."
            )
        last = float(self.levels[-1])
        return float(brentq(lambda value: self.chance(value).log_p - log_p, last, last + 100 - 4 * log_p))


def tail_codec(column: str) -> Codec:
    """Saves a tail as a table, in which `p` has this name."""
    columns = ("ts", column, "error")

    def write(tail: Tail, name: str) -> tuple[list[Any], Any]:
        table = Table([tail.levels, tail.p, tail.error], names=columns)
        return [table_hdu(table, name)], {"extension": name, "power": tail.power, "rate": tail.rate}

    def read(hdus: Any, entry: Any) -> Tail:
        levels, p, error = (read_only(hdus[entry["extension"]].data[key]) for key in columns)
        return Tail(levels, p, error, entry["power"], entry["rate"])

    return Codec(write, read)


def weighted_tail(values: Array, weights: Array, levels: Array) -> tuple[Array, Array]:
    """The chance of reaching each level, and its variance, from simulations that are weighted back to the null.

    Every search is calibrated so, whether over a field, the sky or time. A weight is the null's likelihood over that
    of the mixture from which the simulation was drawn.
    """
    reached = np.searchsorted(levels, values, side="right")
    sums = (np.bincount(reached, one, len(levels) + 1)[:0:-1].cumsum()[::-1] for one in (weights, weights**2))
    mean, square = (one / len(values) for one in sums)
    return mean, np.maximum(square - mean**2, 0) / (len(values) - 1)


class Tally:
    """Counts plainly simulated values. Their offsets from a typical one are rounded, so that memory stays bounded."""

    def __init__(self) -> None:
        self._values: Array = np.empty(0)
        self._counts: Array = np.empty(0)
        self.simulations, self._origin = 0, 0.0

    def add(self, values: Array) -> None:
        if np.isnan(values).any():
            raise InputError("The statistic is NaN in a simulation.")
        if not self.simulations and np.isfinite(values).any():
            self._origin = float(np.median(values[np.isfinite(values)]))
        mantissa, exponent = np.frexp(values - self._origin)
        # Upwards, so that a simulated value that ties with the observed one still counts.
        rounded = self._origin + np.ldexp(
            np.ceil(mantissa * 2**_KEPT_BITS + 0.01 * (mantissa != 0)), exponent - _KEPT_BITS
        )
        self._values, places = np.unique(np.concatenate([self._values, rounded]), return_inverse=True)
        self._counts = np.bincount(places, np.concatenate([self._counts, np.ones(len(values))]))
        self.simulations += len(values)

    def tail(self) -> Tail:
        """(k + 1)/(N + 1), which is never zero."""
        above = np.append(self._counts[::-1].cumsum()[::-1], 0)
        p = (above + 1) / (self.simulations + 1)
        levels = np.append(-np.inf, np.nextafter(self._values, np.inf))
        return Tail(levels, p, np.sqrt(p * (1 - p) / (self.simulations + 1)), None)


class NullSampler(Protocol):
    @property
    def simulations(self) -> int: ...

    @property
    def first_round(self) -> int: ...

    def run(self, simulations: int) -> None: ...

    def tail(self) -> Tail: ...


class PlainSampler(Tally):
    """`draw(n)` yields the statistic of n null simulations, in one array or several."""

    def __init__(self, draw: Callable[[int], Iterable[Array]], first_round: int) -> None:
        super().__init__()
        self._draw, self.first_round = draw, first_round

    def run(self, simulations: int) -> None:
        for values in self._draw(simulations):
            self.add(values)


def sample_until(sampler: NullSampler, error_of: Callable[[Tail], float], precision: float | None, most: int) -> Tail:
    """Simulate until the relative error is within `precision`, or there are `most` simulations."""
    sampler.run(most if precision is None else min(sampler.first_round, most))
    while precision and sampler.simulations < most and (error := error_of(sampler.tail())) > precision:
        # The error's own estimate is noisy at first, so the number grows by steps.
        more = sampler.simulations * min(1.05 * (error / precision) ** 2 - 1, 1.5)
        sampler.run(min(math.ceil(more), most - sampler.simulations))
    return sampler.tail()


def error_down_to(log_p: float) -> Callable[[Tail], float]:
    """For `sample_until`: the relative error of this chance, or the typical one above it if that is worse."""

    def worst(tail: Tail) -> float:
        if tail.power is None and math.log(tail.p[-1]) > log_p:
            return math.inf
        # A weighted sample thins out towards its last level, and more simulations only move that level up.
        last = len(tail.p) - 1 if tail.power is None else int(0.75 * len(tail.p))
        end = min(int(np.searchsorted(-np.log(tail.p), -log_p)), last)
        wanted = slice(min(int(np.argmax(tail.p <= 0.3)), end), end + 1)
        errors = tail.error[wanted] / tail.p[wanted]
        return float(max(errors[-1], np.median(errors)))

    return worst


def error_at(ts: float) -> Callable[[Tail], float]:
    """For `sample_until`: the relative error at this TS, or well inside the sampled range if it lies beyond."""

    def error(tail: Tail) -> float:
        # Far beyond any range that can be reached, the error is the extrapolation's.
        if tail.power is not None and tail.rate * ts > 50 and tail.rate * tail.levels[-1] > 20:
            return 0.0
        return tail.chance(min(ts, max(0.75 * tail.levels[-1], 1))).relative_error

    return error
