"""Brings a sky model to its maximum from any start."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gammalike.fitting.secant import KeptInformation, Secant
from gammalike.fitting.weak_sources import other_starts
from gammalike.likelihood.quadratic import limited_step
from gammalike.likelihood.state import State
from gammalike.sky.values import Array

_MAX_STEPS, _PATIENCE, _MOST_RESTARTS = 200, 4, 5
_FINAL = 1e-3
FINEST = 2e-5
"""The tolerance of a fit, which is also that of every measurement, so that none has to go on from it."""

type Newtonian = Any
"""An `Objective` that has information: a `SkyLikelihood`, or a `Sum` that holds one."""


class Optimum(NamedTuple):
    values: Array
    at: State
    remaining: float
    """How much higher ln L is predicted to go."""

    @property
    def log_likelihood(self) -> float:
        return self.at.log_likelihood + self.remaining


def maximise(
    likelihood: Newtonian,
    start: Array | None = None,
    *,
    tolerance: float = 1e-3,
    goal: float = -math.inf,
    guess: Array | None = None,
) -> Optimum:
    """Quasi-Newton steps within the limits, until ln L is within about `tolerance` of a maximum.

    At a fine tolerance, a source that ends weak is tried again with other shapes.
    It gives up early if ln L is clearly not going to reach `goal`. A `guess` at the information saves time.
    """
    optimum = _ascend(likelihood, likelihood.start if start is None else start, tolerance, goal, guess)
    for _ in range(_MOST_RESTARTS if tolerance <= _FINAL else 0):
        restarts = (_ascend(likelihood, values, tolerance, goal, None) for values in _other_starts(likelihood, optimum))
        higher = next((one for one in restarts if one.log_likelihood > optimum.log_likelihood + _FINAL), None)
        if higher is None:
            break
        optimum = higher
    return optimum


def _other_starts(likelihood: Newtonian, optimum: Optimum) -> Iterator[Array]:
    for part, rows, state in likelihood.sky_parts(optimum.at):
        for own in other_starts(part, optimum.values[rows], state):
            values = optimum.values.copy()
            values[rows] = own
            yield values


def _ascend(likelihood: Newtonian, start: Array, tolerance: float, goal: float, guess: Array | None) -> Optimum:
    values, at = _rescale_norms(likelihood, start)
    if at.log_likelihood == -math.inf:
        return Optimum(values, at, 0.0)
    trust, previous = np.ones(len(values)), np.zeros(len(values))
    secant, kept = Secant(likelihood.blocks, likelihood.is_spatial), KeptInformation(likelihood, guess)
    heights = [-math.inf] * _PATIENCE
    for _ in range(_MAX_STEPS):
        heights.append(at.log_likelihood)
        if heights[-1] - heights[-1 - _PATIENCE] < tolerance / 2:
            break
        reach = trust * likelihood.trust_radii(values)
        lower, upper = np.maximum(likelihood.lower - values, -reach), np.minimum(likelihood.upper - values, reach)
        while True:
            information = kept.at(values, at)
            curvature = secant.curvature(information)
            step, gain = limited_step(curvature, at.gradient, lower, upper)
            if kept.serves(gain, tolerance):
                break
        if not math.isfinite(gain):
            if secant.forget():
                continue
            break
        if gain < tolerance or (previous.any() and at.log_likelihood + 4 * gain + 1 < goal):
            return Optimum(values, at, gain)
        # Moving a source means folding it again, so those that have all but arrived wait for the rest.
        arrived = likelihood.is_spatial & (step**2 * np.diag(information) < tolerance / len(step))
        if arrived.any():
            step = limited_step(curvature, at.gradient, np.where(arrived, 0, lower), np.where(arrived, 0, upper))[0]
        if (found := _uphill(likelihood, values, at, step, gain / tolerance)) is None:
            if secant.forget() | kept.forget():
                continue
            break
        step, trial = found
        # A faint source's shape has more curvature than Gauss-Newton sees. Rein in whatever overshoots.
        overshot = (step * previous < 0) & (np.abs(step) > 0.5 * np.abs(previous)) & ~likelihood.is_norm
        strained = (np.abs(step) >= 0.99 * reach) & ~overshot
        trust[overshot] *= 0.5 * np.abs(step[overshot]) / reach[overshot]
        trust[strained] = np.minimum(1.5 * trust[strained], 1)
        secant.learn(at, likelihood.at(trial), information)
        kept.learn(at, likelihood.at(trial))
        values, at, previous = trial, likelihood.at(trial), step
    return Optimum(values, at, 0.0)


def _uphill(likelihood: Newtonian, values: Array, at: State, step: Array, worth: float) -> tuple[Array, Array] | None:
    """Halve a step that should gain `worth` tolerances until it gains; return it and where it leads.

    Once a tenth of a tolerance is at stake, only the roughness of the tabulated response is left.
    """
    for halvings in range(min(math.ceil(math.log2(min(20 * worth, 1e9))), 30)):
        trial = likelihood.moved(values, step / 2**halvings)
        if likelihood.log_likelihood(trial) > at.log_likelihood:
            return step / 2**halvings, trial
    return None


def _rescale_norms(likelihood: Newtonian, values: Array) -> tuple[Array, State]:
    """Fix normalisations that are far off. Expectation-maximisation does so in one step from any scale."""
    norms = likelihood.is_norm
    at = likelihood.at(values)
    for _ in range(12):
        photons_per_unit = at.photons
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
