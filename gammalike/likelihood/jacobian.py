"""The derivatives of the expected counts with a model's parameters."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.footprints import Footprint, add_run
from gammalike.likelihood.lattice import Lattice
from gammalike.parallel import kernel, thread_map
from gammalike.sky.values import Array

# Up to so many values are written out. A larger matrix is made a strip at a time, from the footprints that reach it.
_MOST_DENSE = 2_000_000
_STRIP, _PIECES = 1024, 4


class Part(NamedTuple):
    """A term of one parameter's derivative: an order of a footprint, times (planes, profiles) coefficients."""

    parameter: int
    footprint: Footprint
    order: int
    coefficients: Array

    @property
    def total(self) -> float:
        """Weighted, over all bins."""
        return float(np.vdot(self.footprint.totals[self.order], self.coefficients))


class Jacobian:
    def __init__(self, parts: Sequence[Part], parameters: int, lattice: Lattice) -> None:
        self.parts, self.parameters, self._lattice = parts, parameters, lattice

    @cached_property
    def totals(self) -> Array:
        """The derivatives of the weighted total over all bins."""
        parameters = np.array([part.parameter for part in self.parts], int)
        return np.bincount(parameters, [part.total for part in self.parts], self.parameters).astype(float)

    def dot(self, sites: Array, wanted: Array | None = None) -> Array:
        """With a vector over the sites; see `Lattice.to_sites`. Parameters that are not `wanted` get 0."""
        products: dict[tuple[int, int], Array] = {}
        result = np.zeros(self.parameters)
        for parameter, footprint, order, coefficients in self.parts:
            if wanted is None or wanted[parameter]:
                if (key := (id(footprint), order)) not in products:
                    products[key] = footprint.products(order, sites)
                result[parameter] += np.vdot(products[key], coefficients)
        return result

    def combined(self, steps: Array) -> Array:
        """The change in each row for these steps of the parameters."""
        sites = np.zeros(self._lattice.size)
        for parameter, footprint, order, coefficients in self.parts:
            if steps[parameter]:
                footprint.add(order, steps[parameter] * coefficients, sites)
        return self._lattice.to_bins(sites)

    def matrix(self) -> Array:
        """(parameters, rows)"""
        sites = np.zeros((self.parameters, self._lattice.size))
        for parameter, footprint, order, coefficients in self.parts:
            footprint.add(order, coefficients, sites[parameter])
        for one in sites if len(self._lattice.spacings) else ():
            self._lattice.to_bins(one)
        return sites[:, : self._lattice.starts[-1]]

    def gram(self, factors: Array) -> Array:
        """The sum over rows of factor² times each pair of derivatives. No footprint may reach the lattice."""
        if self.parameters * self._lattice.size <= _MOST_DENSE or not self.parts:
            scaled = self.matrix() * factors
            return np.asarray(scaled @ scaled.T)
        packed, firsts = _Packed.of(self.parts), range(0, len(factors), _STRIP)

        def work(piece: int) -> Array:
            total, space = np.zeros((self.parameters,) * 2), np.empty(self.parameters * _STRIP)
            for first in firsts[piece::_PIECES]:
                parameters, strip = _strip(packed, first, factors[first : first + _STRIP], space)
                _add_block(strip @ strip.T, parameters, total)
            return total

        return np.asarray(sum(thread_map(work, range(_PIECES))))


class _Packed(NamedTuple):
    """Parts as a kernel can take them, in order of parameter."""

    table: Array
    """(parts, 6): the parameter, the first run and the one after the last; the first value and the values' shape."""
    runs: Array
    """(runs, 4): a footprint's, and the entry at which each begins."""
    values: Array
    coefficients: Array

    @classmethod
    def of(cls, parts: Sequence[Part]) -> _Packed:
        parts = sorted(parts, key=lambda part: part.parameter)
        places: dict[tuple[int, int], tuple[int, ...]] = {}
        runs, values, run, value = [], [], 0, 0
        for _, footprint, order, _ in parts:
            if (id(footprint), order) not in places:
                own, sizes = footprint.values[order], footprint.runs[:, 2]
                places[id(footprint), order] = run, run + len(sizes), value, *own.shape
                runs.append(np.column_stack([footprint.runs, sizes.cumsum() - sizes]))
                values.append(own.ravel())
                run += len(sizes)
                value += own.size
        table = np.array([(part.parameter, *places[id(part.footprint), part.order]) for part in parts])
        coefficients = np.zeros((len(parts), len(parts[0].coefficients), table[:, 4].max()))
        for padded, part in zip(coefficients, parts, strict=True):
            padded[:, : part.coefficients.shape[1]] = part.coefficients
        return cls(table, np.vstack(runs), np.concatenate(values), coefficients)


@kernel
def _strip(packed: _Packed, first: int, factors: Array, space: Array) -> tuple[Array, Array]:
    """The parameters that reach the rows from `first` on, and their derivatives there times the factors."""
    width, count, runs = len(factors), 0, packed.runs
    parameters = np.empty(len(packed.table), np.int64)
    for part in range(len(packed.table)):
        parameter, run, stop, offset, profiles, entries = packed.table[part]
        values, beyond = packed.values[offset : offset + profiles * entries].reshape(profiles, entries), stop
        while run < beyond:
            middle = (run + beyond) // 2
            run, beyond = (middle + 1, beyond) if runs[middle, 1] + runs[middle, 2] <= first else (run, middle)
        while run < stop and runs[run, 1] < first + width:
            if not count or parameters[count - 1] != parameter:
                parameters[count] = parameter
                space[count * width : (count + 1) * width] = 0.0
                count += 1
            low, high = max(runs[run, 1], first), min(runs[run, 1] + runs[run, 2], first + width)
            target = space[(count - 1) * width + low - first : (count - 1) * width + high - first]
            add_run(values, runs[run, 3] + low - runs[run, 1], packed.coefficients[part, runs[run, 0]], target)
            run += 1
    strip = space[: count * width].reshape(count, width)
    for k in range(count):
        for i in range(width):
            strip[k, i] *= factors[i]
    return parameters[:count], strip


@kernel
def _add_block(block: Array, parameters: Array, total: Array) -> None:
    for i in range(len(parameters)):
        for j in range(len(parameters)):
            total[np.uint64(parameters[i]), np.uint64(parameters[j])] += block[i, j]


def add_parts(parts: Sequence[Part], sites: Array) -> float:
    """Add them all to the sites, and return their weighted total over all bins."""
    for _, footprint, order, coefficients in parts:
        footprint.add(order, coefficients, sites)
    return sum(part.total for part in parts)
