"""Learns, from the steps of a climb, the curvature that the Gauss-Newton matrix leaves out."""

import numpy as np
from scipy.linalg.lapack import dpotrf

from gammalike.likelihood.poisson import SkyLikelihood, State
from gammalike.sky.values import Array

# The correction may flatten the likelihood to a tenth of the Gauss-Newton curvature, and no further.
_MOST_REMOVED = 0.9
_RIDGE = 1e-6


class Secant:
    """That curvature is large where a shape fits badly, as a point does in a remnant, and steps then crawl.

    It has one block for each emitter, and each block gets a symmetric rank-one update.
    """

    def __init__(self, likelihood: SkyLikelihood) -> None:
        self._owner = np.zeros(len(likelihood.names), int)
        for number, emitter in enumerate(likelihood.varying):
            self._owner[[row for _, row in emitter.rows]] = number
        self._moves = np.isin(self._owner, self._owner[likelihood.is_spatial])
        self._missing = np.zeros((len(self._owner),) * 2)

    def learn(self, before: State, after: State) -> None:
        if not self._moves.any():
            return
        step, scale = (
            np.subtract(after.values, before.values),
            np.diag(after.rough_information) + np.diag(self._missing).clip(0) + 1e-100,
        )
        surprise = (before.gradient_if(after.inverse) - after.gradient - self._missing @ step) * self._moves
        along, surprises, steps = (
            np.bincount(self._owner, terms)[self._owner]
            for terms in (surprise * step, surprise**2 / scale, step**2 * scale)
        )
        # An update nearly at right angles to the step, or that removes far more than the known curvature, is noise.
        usable = (along**2 > 0.02 * surprises * steps) & (surprises < np.where(along > 0, 1e4, -10) * along)
        weighted = np.divide(surprise, along, out=np.zeros(len(step)), where=usable)
        self._missing += np.outer(weighted, surprise) * (self._owner[:, None] == self._owner)

    def forget(self) -> bool:
        """Was there anything to?"""
        known = bool(self._missing.any())
        self._missing[:] = 0
        return known

    def curvature(self, at: State) -> Array:
        """The corrected matrix, which is positive."""
        if not self._missing.any():
            return at.rough_information
        scale = np.sqrt(np.diag(at.rough_information))
        used = np.flatnonzero(scale)
        block, scales = np.ix_(used, used), np.outer(scale[used], scale[used])
        known = _MOST_REMOVED * at.rough_information[block] / scales + _RIDGE * np.eye(len(used))
        for _ in range(6):
            if not dpotrf(known + self._missing[block] / scales)[1]:
                corrected = at.rough_information.copy()
                corrected[block] += self._missing[block] + _RIDGE * np.diag(scale[used] ** 2)
                return corrected
            self._missing *= 0.6
        self.forget()
        return at.rough_information
