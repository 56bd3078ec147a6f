"""What the steps of a fit teach about the curvature of ln L."""

import math
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpotrf

from gammalike.likelihood.state import State
from gammalike.sky.values import Array

# The correction may flatten the likelihood to a tenth of the Gauss-Newton curvature, and no further.
_MOST_REMOVED = 0.9
_RIDGE = 1e-6
# A matrix is stale once a shape has moved by so many trust radii, or a step leaves over this share of the last gain.
_STALE, _QUICK = 0.4, 0.3
_GUESSED_STEPS = 10


class Secant:
    """The curvature that the Gauss-Newton matrix leaves out is large where a shape fits badly, and steps then crawl.

    It has one block for each emitter, and each block gets a symmetric rank-one update.
    """

    def __init__(self, blocks: Array, is_spatial: Array) -> None:
        self._owner = blocks
        self._moves = np.isin(self._owner, self._owner[is_spatial])
        self._missing = np.zeros((len(self._owner),) * 2)

    def learn(self, before: State, after: State, information: Array) -> None:
        if not self._moves.any():
            return
        step, scale = (
            np.subtract(after.values, before.values),
            np.diag(information) + np.diag(self._missing).clip(0) + 1e-100,
        )
        surprise = (before.gradient_with(after) - after.gradient - self._missing @ step) * self._moves
        along, surprises, steps = (
            np.bincount(self._owner, terms)[self._owner]
            for terms in (surprise * step, surprise**2 / scale, step**2 * scale)
        )
        # An update nearly at right angles to the step, or that removes far more than the known curvature, is noise.
        usable = (along**2 > 0.02 * surprises * steps) & (surprises < np.where(along > 0, 1e4, -10) * along)
        weighted = np.divide(surprise, along, out=np.zeros(len(step)), where=usable)
        self._missing += np.outer(weighted, surprise) * (self._owner[:, None] == self._owner)

    def forget(self) -> bool:
        """Drop what was learnt, and say whether there was anything."""
        known = bool(self._missing.any())
        self._missing[:] = 0
        return known

    def curvature(self, information: Array) -> Array:
        """The corrected matrix, which is positive."""
        if not self._missing.any():
            return information
        scale = np.sqrt(np.diag(information))
        used = np.flatnonzero(scale)
        block, scales = np.ix_(used, used), np.outer(scale[used], scale[used])
        known = _MOST_REMOVED * information[block] / scales + _RIDGE * np.eye(len(used))
        for _ in range(6):
            if not dpotrf(known + self._missing[block] / scales)[1]:
                corrected = information.copy()
                corrected[block] += self._missing[block] + _RIDGE * np.diag(scale[used] ** 2)
                return corrected
            self._missing *= 0.6
        self.forget()
        return information


class KeptInformation:
    """A large design's information costs as much as several steps, so one matrix serves for as long as it can."""

    def __init__(self, likelihood: Any, guess: Array | None) -> None:
        """A `guess` is trusted for the first steps."""
        self._likelihood, self._matrix = likelihood, guess
        self._guessed_steps = 0 if guess is None else _GUESSED_STEPS
        self._made_at, self._is_fresh, self._last_gain = likelihood.start, False, math.inf

    def at(self, values: Array, state: State) -> Array:
        likelihood = self._likelihood
        moved = np.abs(values - self._made_at) > _STALE * likelihood.trust_radii(values)
        is_stale = not self._guessed_steps and (moved & ~likelihood.is_norm).any()
        self._is_fresh = self._matrix is None or is_stale or not likelihood.is_large
        if self._matrix is None or self._is_fresh:
            self._matrix, self._made_at = state.rough_information, values
        return self._matrix

    def serves(self, gain: float, tolerance: float) -> bool:
        """Whether to take a step that promises this gain. An old matrix must show its worth by quick convergence."""
        if self._is_fresh or self._guessed_steps or gain < max(_QUICK * self._last_gain, tolerance):
            self._last_gain, self._guessed_steps = gain, max(self._guessed_steps - 1, 0)
            return True
        return not self.forget()

    def forget(self) -> bool:
        """Drop the matrix, and say whether it was an old one."""
        self._matrix, self._guessed_steps = None, 0
        return not self._is_fresh

    def learn(self, before: State, after: State) -> None:
        """By the BFGS formula, unless the step shows little curvature. Moving sources are left to the `Secant`."""
        if self._matrix is None or not self._likelihood.is_large or self._likelihood.is_spatial.any():
            return
        step, fall = np.subtract(after.values, before.values), before.gradient - after.gradient
        expected = self._matrix @ step
        if step @ fall > 0.2 * (step @ expected) > 0:
            self._matrix = (
                self._matrix + np.outer(fall, fall / (step @ fall)) - np.outer(expected, expected / (step @ expected))
            )
