"""The derivatives of the expected counts with a model's parameters."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from gammalike.likelihood.folding import Footprint, add_planes
from gammalike.parallel import kernel, thread_map
from gammalike.sky.values import Array

T = TypeVar("T")

# Up to so many values are written out. A larger matrix is made a strip at a time, from the footprints.
_MOST_DENSE = 4_000_000
_STRIP, _CACHED_VALUES, _THREADED_BINS = 8192, 60_000, 200_000


class Part(NamedTuple):
    """A term of one row: an order of a footprint, times (planes, profiles) coefficients."""

    row: int
    footprint: Footprint
    order: int
    coefficients: Array

    @property
    def total(self) -> float:
        """Weighted, over all bins."""
        return float(np.vdot(self.footprint.totals[self.order], self.coefficients))


class Jacobian:
    def __init__(self, parts: Sequence[Part], rows: int, starts: Array) -> None:
        """`starts` is that of the listed bins."""
        self._parts, self._shape, self._starts = parts, (rows, int(starts[-1])), starts
        self.is_small = rows * starts[-1] <= _MOST_DENSE
        self.totals = np.zeros(rows)
        """The derivatives of the weighted total over all bins."""
        for part in parts:
            self.totals[part.row] += part.total

    def only_at(self, bins: Array) -> "Jacobian":
        """The columns of these bins, which must be in ascending order."""
        footprints = {id(part.footprint.bins): part.footprint for part in self._parts}
        taken = thread_map(lambda one: one._replace(bins=one.bins.take(bins, axis=2)), footprints.values())
        footprints = dict(zip(footprints, taken, strict=True))
        parts = [part._replace(footprint=footprints[id(part.footprint.bins)]) for part in self._parts]
        return Jacobian(parts, self._shape[0], np.searchsorted(bins, self._starts))

    def scaled(self, scales: Array, factors: Array) -> Array:
        """`matrix()` times a scale for each parameter and a factor for each bin."""
        out = np.empty(self._shape)
        list(self._by_strips(lambda strip, span: np.multiply(strip * scales[:, None], factors[span], out=out[:, span])))
        return out

    def matrix(self) -> Array:
        """(parameters, listed bins), which the caller must not change."""
        return self._dense if self.is_small else self._strip(0, self._shape[1])

    @cached_property
    def _dense(self) -> Array:
        return self._strip(0, self._shape[1])

    def _strip(self, first: int, last: int) -> Array:
        strip, starts = np.zeros((self._shape[0], last - first)), self._starts.clip(first, last)
        for row, footprint, order, coefficients in self._parts:
            add_planes(footprint.bins[order], coefficients, starts, strip[row])
        return strip

    def dot(self, vector: Array) -> Array:
        if self.is_small and self._shape[1] < _THREADED_BINS:
            return np.asarray(self._dense @ vector)
        shares = {(id(part.footprint.bins), part.order): part.footprint.bins[part.order] for part in self._parts}
        sums = dict(
            zip(shares, thread_map(lambda one: _plane_sums(one, self._starts, vector), shares.values()), strict=True)
        )
        terms = [np.vdot(sums[id(part.footprint.bins), part.order], part.coefficients) for part in self._parts]
        return np.bincount(np.array([part.row for part in self._parts], int), terms, self._shape[0])

    def gram(self, factors: Array) -> Array:
        """The sum over bins of factor² times each pair of derivatives."""

        def product(strip: Array, span: slice) -> Array:
            scaled = strip * factors[span]
            return np.asarray(scaled @ scaled.T)

        return sum(self._by_strips(product), np.zeros((self._shape[0],) * 2))

    def combined(self, coefficients: Array) -> Array:
        """`coefficients @ matrix()`."""
        return np.hstack(list(self._by_strips(lambda strip, _: coefficients @ strip)))

    def by_bin(self, chosen: Array, scales: Array, factors: Array) -> Array:
        """(listed bins, chosen parameters) in single precision, times a scale for each parameter and each bin."""
        out = np.empty((self._shape[1], len(scales)), np.float32)

        def fill(strip: Array, span: slice) -> None:
            out[span] = (strip[chosen] * scales[:, None] * factors[span]).clip(-1e30, 1e30).T

        list(self._by_strips(fill))
        return out

    def _by_strips(self, function: Callable[[Array, slice], T]) -> Iterator[T]:
        rows, size = self._shape
        # Strips of the dense matrix stay in the processor's cache.
        width = max(_CACHED_VALUES // max(rows, 1), 512) if self.is_small else _STRIP

        def visit(first: int) -> T:
            span = slice(first, min(first + width, size))
            return function(self._dense[:, span] if self.is_small else self._strip(span.start, span.stop), span)

        return map(visit, range(0, size, width)) if self.is_small else thread_map(visit, range(0, size, width))


def add_parts(parts: Sequence[Part], starts: Array, out: Array) -> float:
    """Add them all to the listed bins in `out`, and return their weighted total over all bins."""

    def add(within: Array, target: Array) -> None:
        for _, footprint, order, coefficients in parts:
            add_planes(footprint.bins[order], coefficients, within, target)

    if len(out) < _THREADED_BINS:
        add(starts, out)
    else:
        spans = [(first, first + _CACHED_VALUES) for first in range(0, len(out), _CACHED_VALUES)]
        list(thread_map(lambda span: add(starts.clip(*span), out[slice(*span)]), spans))
    return sum(part.total for part in parts)


@kernel
def _plane_sums(shares: Array, starts: Array, vector: Array) -> Array:
    """(planes, profiles): the product of a footprint's shares with a vector over the listed bins."""
    sums = np.empty((len(starts) - 1, len(shares)))
    for plane in range(len(sums)):
        own = vector[starts[plane] : starts[plane + 1]]
        for j in range(len(shares)):
            share, product = shares[j, starts[plane] : starts[plane + 1]], 0.0
            for i in range(len(own)):
                product += own[i] * share[i]
            sums[plane, j] = product
    return sums
