"""Learns, from the steps of a maximise, the curvature that the Gauss-Newton matrix leaves out."""

import numpy as np
from scipy.linalg.lapack import dpotrf

from gammalike.likelihood.state import State
from gammalike.sky.values import Array

# The correction may flatten the likelihood to a tenth of the Gauss-Newton curvature, and no further.
_MOST_REMOVED = 0.9
_RIDGE = 1e-6


class Secant:
    """That curvature is large where a shape fits badly, as a point does in a remnant, and steps then crawl.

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


def updated(information: Array, step: Array, fall: Array) -> Array:
    """By the BFGS formula, for a step over which the gradient fell by so much; unless that shows little curvature."""
    expected = information @ step
    if not step @ fall > 0.2 * (step @ expected) > 0:
        return information
    return np.asarray(
        information + np.outer(fall, fall / (step @ fall)) - np.outer(expected, expected / (step @ expected))
    )
