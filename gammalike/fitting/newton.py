"""Brings a sky model to its maximum from any start, and gives Minuit its starting point."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from gammalike.fitting.secant import Secant
from gammalike.likelihood.logarithm import log_term
from gammalike.likelihood.maps.amplitude import best_photons
from gammalike.likelihood.poisson import SkyLikelihood, State, Varying
from gammalike.likelihood.quadratic import bounded_step
from gammalike.sky.values import Array

_MAX_STEPS, _PATIENCE = 200, 4
_FINAL = 1e-3
_INDICES, _SIZES = np.array([0.5, 1.5, 2.2, 3.0, 4.5, 7.0]), np.array([0.1, 0.35, 1, 2.5])
_WEAK, _WORTH_REVIVING = 16.0, 0.25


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
    """Quasi-Newton steps within the limits, until ln L is within about `tolerance` of a maximum.

    At a fine tolerance, a source that ends weak is tried again with other shapes.
    The climb gives up early if ln L is clearly not going to reach `goal`.
    """
    summit = _ascend(likelihood, likelihood.start if start is None else start, tolerance, goal)
    for _ in range(3 if tolerance <= _FINAL else 0):
        revived = _revived(likelihood, summit)
        if (
            revived is None
            or (again := _ascend(likelihood, revived, tolerance, goal)).log_likelihood <= summit.log_likelihood
        ):
            break
        summit = again
    return summit


def _ascend(likelihood: SkyLikelihood, start: Array, tolerance: float, goal: float) -> Summit:
    values, at = _rescale_norms(likelihood, start)
    if at.log_likelihood == -math.inf:
        return Summit(values, at, 0.0)
    trust, previous, secant = np.ones(len(values)), np.zeros(len(values)), Secant(likelihood)
    heights = [-math.inf] * _PATIENCE
    for _ in range(_MAX_STEPS):
        heights.append(at.log_likelihood)
        if heights[-1] - heights[-1 - _PATIENCE] < tolerance / 2:
            break
        reach = trust * likelihood.strides(values)
        lower, upper = (np.maximum(likelihood.lower - values, -reach), np.minimum(likelihood.upper - values, reach))
        curvature = secant.curvature(at)
        step, gain = bounded_step(curvature, at.gradient, lower, upper)
        if not math.isfinite(gain):
            if secant.forget():
                continue
            break
        if gain < tolerance or (previous.any() and at.log_likelihood + 4 * gain + 1 < goal):
            return Summit(values, at, gain)
        # Moving a source means folding it again, so those that have all but arrived wait for the rest.
        arrived = likelihood.is_spatial & (step**2 * np.diag(at.rough_information) < tolerance / len(step))
        if arrived.any():
            step = bounded_step(curvature, at.gradient, np.where(arrived, 0, lower), np.where(arrived, 0, upper))[0]
        if (found := _uphill(likelihood, values, at, step, gain / tolerance)) is None:
            if secant.forget():
                continue
            break
        step, trial = found
        # A faint source's shape has more curvature than Gauss-Newton sees. Rein in whatever overshoots.
        overshot = (step * previous < 0) & (np.abs(step) > 0.5 * np.abs(previous)) & ~likelihood.is_norm
        strained = (np.abs(step) >= 0.99 * reach) & ~overshot
        trust[overshot] *= 0.5 * np.abs(step[overshot]) / reach[overshot]
        trust[strained] = np.minimum(1.5 * trust[strained], 1)
        secant.learn(at, likelihood.at(trial))
        values, at, previous = trial, likelihood.at(trial), step
    return Summit(values, at, 0.0)


def _uphill(
    likelihood: SkyLikelihood, values: Array, at: State, step: Array, worth: float
) -> tuple[Array, Array] | None:
    """Halve a step that should gain `worth` tolerances until it gains; return it and where it leads.

    Once a tenth of a tolerance is at stake, only the roughness of the tabulated response is left.
    """
    for halvings in range(min(math.ceil(math.log2(min(20 * worth, 1e9))), 30)):
        trial = likelihood.moved(values, step / 2**halvings)
        if likelihood.log_likelihood(trial) > at.log_likelihood:
            return step / 2**halvings, trial
    return None


def _rescale_norms(likelihood: SkyLikelihood, values: Array) -> tuple[Array, State]:
    """Fix normalisations that are far off. Expectation-maximisation does so in one step from any scale."""
    norms = likelihood.is_norm
    at = likelihood.at(values)
    for _ in range(12):
        photons_per_unit = at.slopes.totals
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


def is_weak(emitter: Varying, values: Array, at: State) -> bool:
    """Whether it has a free shape, and a free normalisation that is too near zero to fix that shape."""
    (place, norm), *others = emitter.sloped or [(1, 0)]
    return bool(not place and others and values[norm] ** 2 * at.rough_information[norm, norm] <= _WEAK)


def _revived(likelihood: SkyLikelihood, summit: Summit) -> Array | None:
    """New values for the weak sources that would gain with another shape; None if none would.

    At zero flux the shape has no gradient, and a weak source can settle on a fluctuation at the wrong
    energy or size, so the climb cannot find that out by itself.
    """
    values, at = summit.values.copy(), summit.at
    for emitter in likelihood.varying if at.log_likelihood > -math.inf else ():
        (_, norm), *others = emitter.sloped or [(1, 0)]
        rows = [row for _, row in others if not likelihood.is_shared(row)]
        if not rows or likelihood.is_shared(norm) or not is_weak(emitter, values, at):
            continue
        own = np.zeros(len(at.counts))
        total = emitter.term.add_counts(emitter.values(values.tolist()), own)
        logarithms, inverse = log_term(at.counts, np.maximum(at.expected - own, 1e-9 * at.expected))
        best_gain = log_term(at.counts, at.expected)[0] - logarithms - total + _WORTH_REVIVING
        for shape in product(*(_trial_values(likelihood, row) for row in rows)):
            trial, counts = values.copy(), np.zeros(len(at.counts))
            trial[rows], trial[norm] = shape, 1.0
            total = emitter.term.add_counts(emitter.values(trial.tolist()), counts)
            photons, gain = best_photons(at.counts, counts * inverse / total) if total > 0 else (0, 0)
            if gain > best_gain:
                values[rows], values[norm], best_gain = shape, photons / total, gain
    return None if np.array_equal(values, summit.values) else np.clip(values, likelihood.lower, likelihood.upper)


def _trial_values(likelihood: SkyLikelihood, row: int) -> Array:
    start = likelihood.start[row]
    trials = {"index": _INDICES, "radius": start * _SIZES, "sigma": start * _SIZES}
    wanted = trials.get(likelihood.names[row].rpartition(".")[2], [start])
    return np.unique(np.clip(wanted, likelihood.lower[row], likelihood.upper[row]))
