"""The derivatives of the expected counts with a model's parameters."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.folding import Footprint, add_planes
from gammalike.parallel import kernel, thread_map
from gammalike.sky.values import Array

# Up to so many values are written out. A larger matrix is made a strip at a time, from the footprints.
_MOST_DENSE = 4_000_000
_STRIP, _CACHED_VALUES, _THREADED_BINS = 8192, 60_000, 200_000


class Part(NamedTuple):
    """A term of one row: an order of a footprint, times (planes, profiles) coefficients."""

    row: int
    footprint: Footprint
    order: int
    coefficients: Array


class Jacobian:
    def __init__(self, parts: Sequence[Part], rows: int, starts: Array) -> None:
        """`starts` is that of the listed bins."""
        self._parts, self._shape, self._starts = parts, (rows, int(starts[-1])), starts
        self._small = rows * starts[-1] <= _MOST_DENSE
        self.totals = np.zeros(rows)
        """The derivatives of the weighted total over all bins."""
        for row, footprint, order, coefficients in parts:
            self.totals[row] += np.vdot(footprint.totals[order], coefficients)

    def matrix(self) -> Array:
        """(parameters, listed bins), which the caller must not change."""
        return self._dense if self._small else self._strip(0, self._shape[1])

    @cached_property
    def _dense(self) -> Array:
        return self._strip(0, self._shape[1])

    def _strip(self, first: int, last: int) -> Array:
        strip, starts = np.zeros((self._shape[0], last - first)), self._starts.clip(first, last)
        for row, footprint, order, coefficients in self._parts:
            add_planes(footprint.bins[order], coefficients, starts, strip[row])
        return strip

    def dot(self, vector: Array) -> Array:
        if self._small and self._shape[1] < _THREADED_BINS:
            return np.asarray(self._dense @ vector)
        sums = thread_map(
            lambda p: _dot_planes(p.footprint.bins[p.order], p.coefficients, self._starts, vector), self._parts
        )
        return np.bincount(np.array([part.row for part in self._parts], int), list(sums), self._shape[0])

    def gram(self, factors: Array) -> Array:
        """The sum over bins of factor² times each pair of derivatives."""
        rows, size = self._shape
        # Strips of the dense matrix stay in the processor's cache.
        width = max(_CACHED_VALUES // max(rows, 1), 512) if self._small else _STRIP

        def product(first: int) -> Array:
            last = min(first + width, size)
            scaled = (self._dense[:, first:last] if self._small else self._strip(first, last)) * factors[first:last]
            return np.asarray(scaled @ scaled.T)

        return sum((map if self._small else thread_map)(product, range(0, size, width)), np.zeros((rows, rows)))


@kernel
def _dot_planes(shares: Array, coefficients: Array, starts: Array, vector: Array) -> float:
    total = 0.0
    for plane in range(len(coefficients)):
        own = vector[starts[plane] : starts[plane + 1]]
        for j in range(len(shares)):
            share, product = shares[j, starts[plane] : starts[plane + 1]], 0.0
            for i in range(len(own)):
                product += own[i] * share[i]
            total += coefficients[plane, j] * product
    return total
