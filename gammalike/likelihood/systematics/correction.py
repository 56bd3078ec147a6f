"""All the errors that a model is allowed, and their best values for any state of it."""

import copy
import math
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dpotrf

from gammalike.likelihood.bins import Rows
from gammalike.likelihood.logarithm import log_term
from gammalike.likelihood.systematics.diffuse import DiffuseModes
from gammalike.likelihood.systematics.images import ImageModes
from gammalike.sky.values import Array

# In ln L. A background's norm is nearly one of the modes, so its gradient is a small difference that needs this much.
_TOLERANCE = 1e-8
# Conjugate gradients go on for so many steps before the curvature is worked out again.
_PER_FACTOR, _MOST_STEPS = 10, 100


class Solution(NamedTuple):
    shifts: Array
    factor: Array | None
    """The lower Cholesky factor of the curvature, here or at a state close by."""


class Correction:
    """The diffuse modes, if there are any, and then those of each image."""

    def __init__(self, rows: int, diffuse: DiffuseModes | None, images: Sequence[ImageModes]) -> None:
        self.diffuse, self.images, self._rows = diffuse, tuple(images), rows
        self._groups: list[DiffuseModes | ImageModes] = [*filter(None, [diffuse]), *images]
        self._spans = [slice(*ends) for ends in pairwise(accumulate((one.size for one in self._groups), initial=0))]
        self.totals = np.concatenate([one.totals for one in self._groups])
        self.size, self.diffuse_size = len(self.totals), diffuse.size if diffuse else 0
        self.start = Solution(np.zeros(self.size), None)
        self.fingerprint = tuple(one.fingerprint for one in self._groups)

    @property
    def nbytes(self) -> int:
        return 8 * self.size**2 + sum(one.nbytes for one in self._groups)

    def starting_at(self, solution: Solution) -> Self:
        changed = copy.copy(self)
        changed.start = solution
        return changed

    def without(self, names: Collection[str]) -> Correction | None:
        """Without the modes of these sources' images; or None, if no others are left."""
        kept = [not isinstance(one, ImageModes) or one.source.name not in names for one in self._groups]
        if all(kept) or not any(kept):
            return self if all(kept) else None
        left = Correction(self._rows, self.diffuse, [one for one in self.images if one.source.name not in names])
        chosen = np.repeat(kept, [one.size for one in self._groups])
        # The factor of a leading block is that block of the factor.
        shifts, factor = self.start
        if factor is not None:
            factor = np.asfortranarray(factor[: left.size, : left.size]) if chosen[: left.size].all() else None
        return left.starting_at(Solution(shifts[chosen], factor))

    def on(self, rows: Rows, backgrounds: Array | None = None) -> Correction:
        """See `DiffuseModes.on`."""
        diffuse = self.diffuse and self.diffuse.on(rows, backgrounds)
        return Correction(rows.size, diffuse, [one.on(rows) for one in self.images])

    def counts(self, shifts: Array) -> Array:
        """What these shifts add in the rows."""
        rows = np.zeros(self._rows)
        for group, span in zip(self._groups, self._spans, strict=True):
            if shifts[span].any():
                group.add(shifts[span], rows)
        return rows

    def add_to_cubes(self, shifts: Array, cubes: Sequence[Array]) -> None:
        for group, span in zip(self._groups, self._spans, strict=True):
            group.add_to_cubes(shifts[span], cubes)

    def project(self, values: Array) -> Array:
        """The transpose of `counts`."""
        return np.concatenate([one.project(values) for one in self._groups])

    def matrix(self) -> Array:
        """(modes, rows), in single precision."""
        units = np.eye(self.size - self.diffuse_size, self.size, self.diffuse_size)
        images = np.array([self.counts(unit) for unit in units], np.float32).reshape(-1, self._rows)
        return np.vstack([self.diffuse.matrix(), images]) if self.diffuse else images

    def cost(self, shifts: Array) -> float:
        """What they take from ln L: their photons in all bins, and their penalty."""
        return float(shifts @ (self.totals + shifts / 2))

    def information(self, weights: Array) -> Array:
        """The lower triangle of their information, where each row has this n / λ²."""
        matrix = np.zeros((self.size, self.size))
        if self.diffuse:
            matrix[self._spans[0], self._spans[0]] = self.diffuse.gram(weights)
        for mode in range(self.diffuse_size, self.size):
            matrix[mode] = self.project(weights * self.counts(np.eye(1, self.size, mode)[0]))
        return matrix

    def factor(self, weights: Array) -> Array:
        """Of that information with the penalty."""
        matrix = self.information(weights)
        matrix[np.diag_indices(self.size)] = np.diag(matrix) * (1 + 1e-12) + 1
        return np.asarray(cholesky(matrix, lower=True, overwrite_a=True, check_finite=False))

    def best(self, counts: Array, base: Array, start: Solution) -> tuple[Solution, Array]:
        """The shifts that maximise ln L where the model alone predicts `base`, and the counts that they add."""
        (shifts, factor), added = start, self.counts(start.shifts)
        value, inverse = log_term(counts, base + added)
        if value == -math.inf:
            shifts, added = 0 * shifts, 0 * added
            value, inverse = log_term(counts, base)
        if value == -math.inf:
            return Solution(shifts, factor), added
        value -= self.cost(shifts)
        direction, last_gradient, last_gain = 0 * shifts, 0 * shifts, math.inf
        for number in range(1, _MOST_STEPS):
            ratios = counts * inverse
            gradient = self.project(ratios) - self.totals - shifts
            if factor is None or not number % _PER_FACTOR:
                factor, last_gain = self.factor(ratios * inverse), math.inf
            step = solved(factor, gradient)
            if not (gain := step @ gradient / 2) > _TOLERANCE:
                break
            direction = step + max(step @ (gradient - last_gradient) / (2 * last_gain), 0) * direction
            change, last_gradient, last_gain = self.counts(direction), gradient, gain
            slope = direction @ gradient
            length = slope / (counts @ (change * inverse) ** 2 + direction @ direction)
            for _ in range(40):
                reached, inverse = log_term(counts, base + (trial := added + length * change))
                reached -= self.cost(shifts + length * direction)
                # Rounding hides a gain that is very small.
                if reached > value - 1e-11 * abs(value):
                    break
                length /= 2
            else:
                break
            shifts, added, value = shifts + length * direction, trial, reached
        return Solution(shifts, factor), added


class Coupling(NamedTuple):
    """How a model's parameters and its errors share their information."""

    alone: Array
    """The parameters' information with the errors held."""
    cross: Array
    """(modes, parameters)"""
    factor: Array

    def followed(self) -> Array:
        """The parameters' information with the errors following them."""
        whitened = solve_triangular(self.factor, self.cross, lower=True, check_finite=False)
        return never_negative(self.alone - whitened.T @ whitened, self.alone)


def never_negative(left: Array, alone: Array) -> Array:
    """What is `left` of an information matrix. Sums on cells are not exact, and can take more than there is."""
    scale = np.sqrt(np.diag(alone).clip(1e-300))
    scaled = left / scale / scale[:, None]
    if len(scale) and dpotrf(scaled + 1e-9 * np.eye(len(scale)))[1]:
        curvatures, axes = np.linalg.eigh(scaled)
        scaled = axes * np.abs(curvatures) @ axes.T
    scale *= np.diag(alone) > 0
    return np.asarray(scaled * np.outer(scale, scale))


def solved(factor: Array, columns: Array) -> Array:
    if columns.ndim == 1 and factor.flags.f_contiguous:
        # LAPACK's routine for many columns takes several times as long over one.
        return np.asarray(dtrsv(factor, dtrsv(factor, columns, lower=True), lower=True, trans=1))
    return np.asarray(cho_solve((factor, True), columns, check_finite=False))
