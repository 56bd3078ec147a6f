"""Mission elapsed time (MET), and sets of intervals in it."""

import math
import re
import warnings
from datetime import UTC, date, datetime
from typing import Any, NamedTuple, Self

import erfa
import numpy as np

from gammalike.errors import InputError
from gammalike.sky.values import Array

_EPOCH, _EPOCH_MJD, _LEAP_SECONDS_THEN = datetime(2001, 1, 1, tzinfo=UTC), 51910 + 64.184 / 86400, 32
# No MET of the mission is this small, so such a number is an MJD or a Julian date.
_MJD_RANGE, _JULIAN_OFFSET = (50_000, 100_000), 2_400_000.5


def to_met(given: Any, name: str = "a time") -> float:
    """From MET, an MJD or Julian date in TT, an ISO date in UTC, or an astropy `Time`."""
    if hasattr(given, "tt"):
        return float((given.tt.mjd - _EPOCH_MJD) * 86400)
    try:
        if isinstance(given, date) or re.match(r"\s*\d{4}-\d", str(given)):
            moment = datetime.fromisoformat(str(given).strip())
            moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", erfa.ErfaWarning)
                leaps = float(erfa.dat(moment.year, moment.month, moment.day, 0.0))
            return (moment - _EPOCH).total_seconds() + leaps - _LEAP_SECONDS_THEN
        value = float(re.sub(r"^\s*(MJD|MET)", "", str(given), flags=re.IGNORECASE))
    except ValueError, OverflowError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(
            f"{name} must be in MET, an MJD or an ISO date such as 2021-06-12T12:00:00, not {given!r:.60}."
        )
    value -= _JULIAN_OFFSET if _MJD_RANGE[0] < value - _JULIAN_OFFSET < _MJD_RANGE[1] else 0
    return (value - _EPOCH_MJD) * 86400 if _MJD_RANGE[0] < value < _MJD_RANGE[1] else value


def to_mjd(met: Any) -> Any:
    return _EPOCH_MJD + met / 86400


class Intervals(NamedTuple):
    """In order, and apart."""

    starts: Array
    stops: Array

    @classmethod
    def of(cls, starts: Any, stops: Any) -> Self:
        """The union of any intervals."""
        starts, stops = np.array(starts, float, ndmin=1), np.array(stops, float, ndmin=1)
        order = np.argsort(starts, kind="stable")
        order = order[(stops > starts)[order]]
        starts, reached = starts[order], np.maximum.accumulate(stops[order])
        first = np.flatnonzero(np.r_[True, starts[1:] > reached[:-1]][: len(starts)])
        return cls(starts[first], np.r_[reached[first[1:] - 1], reached[-1:]])

    @classmethod
    def union(cls, parts: list[Self]) -> Self:
        return cls.of(*(np.concatenate([[], *(part[end] for part in parts)]) for end in (0, 1)))

    def gaps(self) -> Self:
        return self.of(np.r_[-np.inf, self.stops], np.r_[self.starts, np.inf])

    def intersection(self, other: Self) -> Self:
        return self.union([self.gaps(), other.gaps()]).gaps()

    def between(self, start: float, stop: float) -> Self:
        """Its `intersection` with one interval, in a time that does not grow with the rest."""
        near = slice(np.searchsorted(self.stops, start, side="right"), np.searchsorted(self.starts, stop))
        return type(self)(np.maximum(self.starts[near], start), np.minimum(self.stops[near], stop))

    def without(self, other: Self) -> Self:
        return self.intersection(other.gaps())

    @property
    def duration(self) -> float:
        return float((self.stops - self.starts).sum())

    def holds(self, times: Array) -> Array:
        """Each interval includes both its ends."""
        return np.asarray(np.searchsorted(self.starts, times, side="right") > np.searchsorted(self.stops, times))

    def overlap(self, starts: Array, stops: Array) -> Array:
        """How much of each of these spans lies inside."""
        if not len(self.starts):
            return np.zeros(len(starts))
        passed = np.cumsum(self.stops - self.starts)
        ends, totals = np.column_stack(self).ravel(), np.column_stack([np.r_[0, passed[:-1]], passed]).ravel()
        return np.asarray(np.interp(stops, ends, totals) - np.interp(starts, ends, totals))

    def __str__(self) -> str:
        return f"MET {self.starts[0]:.0f} to {self.stops[-1]:.0f}" if len(self.starts) else "no time"
