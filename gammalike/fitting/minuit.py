"""The maximum of a likelihood by iminuit, with Hessian errors and a status that is checked, not assumed."""

import math
from typing import Any, NamedTuple

import numpy as np
from iminuit import Minuit
from scipy.linalg.lapack import dpotrf, dpotri

from gammalike.fitting.newton import FINEST, Newtonian, maximise
from gammalike.likelihood.objective import Objective
from gammalike.likelihood.quadratic import limited_step
from gammalike.sky.values import Array

_CONVERGED = 0.01
_FLAT = 1e-7
# Minuit's own work grows as the cube of this.
_MOST_FOR_MINUIT = 200


class Maximum(NamedTuple):
    values: Array
    log_likelihood: float
    covariance: Array
    """NaN for parameters that are at a limit, dormant or degenerate."""
    converged: bool
    at_limit: Array
    degenerate: Array
    """Parameters that take part in a direction along which the likelihood does not fall."""


def find_maximum(likelihood: Objective) -> Maximum:
    values = likelihood.start
    for _ in range(3):
        values = _from_newton(likelihood, values) if likelihood.has_information else descend(likelihood, values)
        likelihood.require_possible(values)
        maximum = _assess(likelihood, values)
        if maximum.degenerate.any() and (higher := _off_saddle(likelihood, maximum)) is not None:
            values, maximum = higher, maximum._replace(converged=False)
        elif maximum.converged:
            break
    return maximum


def _off_saddle(likelihood: Objective, maximum: Maximum) -> Array | None:
    """A higher point along the direction that curves upward, if any. The slope there is too small to show it."""
    hessian = likelihood.hessian(maximum.values)
    used = likelihood.inside_limits(maximum.values) & (np.abs(np.diag(hessian)) > 0)
    scale = np.abs(np.diag(hessian)[used]) ** -0.5
    curvatures, directions = np.linalg.eigh(hessian[np.ix_(used, used)] * np.outer(scale, scale))
    if not (curvatures < -_FLAT).any():
        return None
    step = np.zeros(len(used))
    step[used] = scale * directions[:, 0]
    lengths = np.outer([1, -1], 2.0 ** np.arange(-4, 3)).ravel()
    trials = np.clip(maximum.values + np.outer(lengths, step), likelihood.lower, likelihood.upper)
    best: Array = max(trials, key=likelihood.log_likelihood)
    return best if likelihood.log_likelihood(best) > maximum.log_likelihood + 1e-3 else None


def _from_newton(likelihood: Newtonian, start: Array) -> Array:
    """Where Newton's method stalls, Minuit goes on from its values and covariance."""
    values, at, remaining = maximise(likelihood, start, tolerance=FINEST)
    if remaining > 0:
        return values
    loose = likelihood.inside_limits(values) & (np.diag(at.information) > 0)
    if not 0 < loose.sum() <= _MOST_FOR_MINUIT or at.log_likelihood == -math.inf:
        return values
    scale = np.minimum(np.diag(at.information)[loose] ** -0.5, likelihood.trust_radii(values)[loose])
    curvature = at.information[np.ix_(loose, loose)] * np.outer(scale, scale)
    curvature[np.diag_indices_from(curvature)] = 1 + 1e-6
    return _migrad(likelihood, values, loose, scale, curvature)


def descend(likelihood: Any, start: Array | None = None) -> Array:
    """Minuit alone, restarted with freshly measured scales until that gains little."""
    values = likelihood.start if start is None else start
    for _ in range(10 if len(values) else 0):
        before = likelihood.log_likelihood(values)
        if before == -math.inf:
            break
        likelihood.measure_scales(values)
        values = _migrad(likelihood, values, np.ones(len(values), bool), likelihood.scales, None)
        if likelihood.log_likelihood(values) - before < 10:
            break
    return values


def _migrad(likelihood: Objective, start: Array, loose: Array, scale: Array, curvature: Array | None) -> Array:
    """Minuit sees each parameter in units of its error, so fluxes of 1e-12 are like indices of 2."""
    offset = likelihood.log_likelihood(start)

    def unscaled(scaled: Array) -> Array:
        values = start.copy()
        values[loose] += scale * scaled
        return np.clip(values, likelihood.lower, likelihood.upper)

    def slopes(scaled: Array) -> Array:
        return np.asarray(-scale * likelihood.gradient(unscaled(scaled))[loose])

    limits = (np.column_stack([likelihood.lower, likelihood.upper]) - start[:, None])[loose] / scale[:, None]
    minuit = Minuit(
        lambda scaled: min(offset - likelihood.log_likelihood(unscaled(scaled)), 1e30),
        # Minuit cannot leave a limit that it starts on.
        np.clip(0, limits[:, 0] + 0.01, limits[:, 1] - 0.01) if curvature is None else np.zeros(len(scale)),
        grad=slopes if likelihood.has_gradient else False,
        hessian=False if curvature is None else lambda scaled: curvature,
    )
    minuit.errordef, minuit.errors = Minuit.LIKELIHOOD, 1.0
    if curvature is None:
        minuit.strategy, minuit.tol, minuit.limits = 1, 1e-3, limits
    else:
        # Minuit's change of variables for a limit costs precision, so it is told only of those within reach.
        minuit.strategy, minuit.tol = 0, 0.3
        minuit.limits = np.where(np.abs(limits) < 10, limits, np.copysign(math.inf, limits))
    minuit.migrad(ncall=(1000 + 200 * len(scale)) // (1 if curvature is None else 5), iterate=1)
    if not minuit.fval < 0:
        return start
    values = unscaled(np.array(minuit.values))
    # Minuit only ever approaches a limit.
    snapped = values.copy()
    for limit in (likelihood.lower, likelihood.upper):
        snapped[loose] = np.where(np.abs(values - limit)[loose] < 1e-3 * scale, limit[loose], snapped[loose])
    return snapped if likelihood.log_likelihood(snapped) > offset - minuit.fval - 1e-5 else values


def _assess(likelihood: Objective, values: Array) -> Maximum:
    likelihood.measure_scales(values)
    awake = ~likelihood.dormant(values)
    loose = likelihood.inside_limits(values) & awake
    hessian = likelihood.hessian(values)
    covariance, degenerate = invert(hessian, loose)
    # The true curvature where it is usable, and elsewhere one that is never negative.
    good = loose & ~degenerate
    curvature = np.where(np.outer(good, good), hessian, np.diag(np.abs(np.diag(hessian))))
    reach = likelihood.trust_radii(values)
    room = np.maximum(likelihood.lower - values, -reach), np.minimum(likelihood.upper - values, reach)
    converged = limited_step(curvature, likelihood.gradient(values) * awake, *room)[1] < _CONVERGED
    return Maximum(values, likelihood.log_likelihood(values), covariance, bool(converged), awake & ~loose, degenerate)


def invert(hessian: Array, loose: Array) -> tuple[Array, Array]:
    """The covariance of the loose parameters, and which of them are degenerate."""
    covariance = np.full_like(hessian, math.nan)
    degenerate = loose & ~(np.diag(hessian) > 0)
    used = loose & ~degenerate
    scale = np.diag(hessian)[used] ** -0.5
    scaled = hessian[np.ix_(used, used)] * np.outer(scale, scale)
    factor, failed = dpotrf(scaled) if len(scaled) else (scaled, True)
    if not failed and np.trace(inverse := dpotri(factor)[0]) < 1 / _FLAT:
        covariance[np.ix_(used, used)] = (inverse + np.triu(inverse, 1).T) * np.outer(scale, scale)
        return covariance, degenerate
    curvatures, directions = np.linalg.eigh(scaled)
    flat = curvatures < _FLAT
    spread = directions[:, ~flat] * scale[:, None]
    covariance[np.ix_(used, used)] = (spread / curvatures[~flat]) @ spread.T
    degenerate[used] = (directions[:, flat] ** 2).sum(axis=1) > 1e-3
    covariance[degenerate], covariance[:, degenerate] = math.nan, math.nan
    return covariance, degenerate
