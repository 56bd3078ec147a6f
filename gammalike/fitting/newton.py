"""Brings a sky model to its maximum from any start, and gives Minuit its starting point."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.poisson import SkyLikelihood, State
from gammalike.likelihood.quadratic import bounded_step
from gammalike.sky.values import Array

_MAX_STEPS = 200


class Summit(NamedTuple):
    values: Array
    at: State
    remaining: float
    """How much higher ln L is predicted to go."""

    @property
    def log_likelihood(self) -> float:
        return self.at.log_likelihood + self.remaining


def climb(
    likelihood: SkyLikelihood, start: Array | None = None, *, tolerance: float = 1e-3, goal: float = -math.inf
) -> Summit:
    """Gauss-Newton steps within the limits, until ln L is within about `tolerance` of a maximum.

    It gives up early if ln L is clearly not going to reach `goal`.
    """
    values, at = _rescale_norms(likelihood, likelihood.start if start is None else start)
    if at.log_likelihood == -math.inf:
        return Summit(values, at, 0.0)
    trust, previous = np.ones(len(values)), np.zeros(len(values))
    for _ in range(_MAX_STEPS):
        reach = trust * likelihood.strides(values)
        lower, upper = (np.maximum(likelihood.lower - values, -reach), np.minimum(likelihood.upper - values, reach))
        step, gain = bounded_step(at.information, at.gradient, lower, upper)
        if gain < tolerance or (previous.any() and at.log_likelihood + 4 * gain + 1 < goal):
            return Summit(values, at, gain)
        # Moving a source means folding it again, so those that have all but arrived wait for the rest.
        arrived = likelihood.is_spatial & (step**2 * np.diag(at.information) < tolerance / len(step))
        if arrived.any():
            step = bounded_step(at.information, at.gradient, np.where(arrived, 0, lower), np.where(arrived, 0, upper))[
                0
            ]
        for _ in range(30):
            trial = likelihood.moved(values, step)
            if likelihood.log_likelihood(trial) > at.log_likelihood:
                break
            step = step / 2
        else:
            break
        # A faint source's shape has more curvature than Gauss-Newton sees. Rein in whatever overshoots.
        overshot = (step * previous < 0) & (np.abs(step) > 0.5 * np.abs(previous)) & ~likelihood.is_norm
        strained = (np.abs(step) >= 0.99 * reach) & ~overshot
        trust[overshot] *= 0.5 * np.abs(step[overshot]) / reach[overshot]
        trust[strained] = np.minimum(1.5 * trust[strained], 1)
        values, at, previous = trial, likelihood.at(trial), step
    return Summit(values, at, 0.0)


def _rescale_norms(likelihood: SkyLikelihood, values: Array) -> tuple[Array, State]:
    """Fix normalisations that are far off. Expectation-maximisation does so in one step from any scale."""
    norms = likelihood.is_norm
    at = likelihood.at(values)
    for _ in range(12):
        photons_per_unit = at.slopes[1]
        seen = norms & (photons_per_unit > 0)
        per_photon = np.divide(1, photons_per_unit, out=np.zeros(len(values)), where=seen)
        factor = 1 + at.gradient * per_photon
        if at.log_likelihood == -math.inf:
            wanted = np.where(seen, np.maximum(values, per_photon), values)
        else:
            photons = values * photons_per_unit
            far_off = seen & ((factor > 2) | ((factor < 0.5) & (photons > 30)))
            wanted = np.where(far_off, np.maximum(values * factor, per_photon), values)
        wanted = np.clip(wanted, likelihood.lower, likelihood.upper)
        if np.array_equal(wanted, values):
            break
        trial = likelihood.at(wanted)
        if not trial.log_likelihood > at.log_likelihood:
            break
        values, at = wanted, trial
    return values, at
