"""The maximum of a likelihood by iminuit, with Hessian errors and a status that is checked, not assumed."""

import math
from typing import NamedTuple

import numpy as np
from iminuit import Minuit

from gammalike.fitting.newton import climb
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.quadratic import bounded_step
from gammalike.sky.values import Array

_CONVERGED = 0.01
_FLAT = 1e-7


class Maximum(NamedTuple):
    values: Array
    log_likelihood: float
    covariance: Array
    """NaN for parameters that are at a limit, dormant or degenerate."""
    converged: bool
    at_limit: Array
    degenerate: Array
    """Parameters that take part in a direction along which the likelihood does not fall."""


def maximise(likelihood: SkyLikelihood) -> Maximum:
    """Newton's method finds which parameters end on a limit; Minuit starts from its values and covariance."""
    values = likelihood.start
    for _ in range(3):
        summit = climb(likelihood, values, tolerance=3e-4)
        values = summit.values
        likelihood.require_possible(values)
        loose = _inside(likelihood, values) & (np.diag(summit.at.information) > 0)
        if loose.any():
            values = _migrad(likelihood, values, summit.at.information, loose)
        maximum = _assess(likelihood, values)
        if maximum.converged:
            break
    return maximum


def _inside(likelihood: SkyLikelihood, values: Array) -> Array:
    return np.asarray((values > likelihood.lower) & (values < likelihood.upper))


def _migrad(likelihood: SkyLikelihood, start: Array, information: Array, loose: Array) -> Array:
    """Minuit sees each parameter in units of its error, so fluxes of 1e-12 are like indices of 2."""
    scale = np.minimum(np.diag(information)[loose] ** -0.5, likelihood.strides(start)[loose])
    curvature = information[np.ix_(loose, loose)] * np.outer(scale, scale)
    curvature[np.diag_indices_from(curvature)] = 1 + 1e-6
    offset = likelihood.log_likelihood(start)

    def unscaled(scaled: Array) -> Array:
        values = start.copy()
        values[loose] += scale * scaled
        return np.clip(values, likelihood.lower, likelihood.upper)

    minuit = Minuit(
        lambda scaled: min(offset - likelihood.log_likelihood(unscaled(scaled)), 1e30),
        np.zeros(len(scale)),
        grad=lambda scaled: -scale * likelihood.gradient(unscaled(scaled))[loose],
        hessian=lambda scaled: curvature,
    )
    minuit.errordef, minuit.strategy, minuit.errors, minuit.tol = Minuit.LIKELIHOOD, 0, 1.0, 0.3
    limits = (np.column_stack([likelihood.lower, likelihood.upper]) - start[:, None])[loose] / scale[:, None]
    # Minuit's change of variables for a limit costs precision, so it is told only of those within reach.
    minuit.limits = np.where(np.abs(limits) < 10, limits, np.copysign(math.inf, limits))
    minuit.migrad(ncall=200 + 20 * len(scale), iterate=1)
    if not minuit.fval < 0:
        return start
    values = unscaled(np.array(minuit.values))
    # Minuit only ever approaches a limit.
    for limit in (likelihood.lower, likelihood.upper):
        values[loose] = np.where(np.abs(values - limit)[loose] < 1e-4 * scale, limit[loose], values[loose])
    return values if likelihood.log_likelihood(values) > offset else start


def _assess(likelihood: SkyLikelihood, values: Array) -> Maximum:
    state = likelihood.at(values)
    awake = ~likelihood.dormant(values)
    loose = _inside(likelihood, values) & awake
    hessian = likelihood.hessian(values)
    covariance, degenerate = invert(hessian, loose)
    # The true curvature where it is usable, and elsewhere one that is never negative.
    good = loose & ~degenerate
    curvature = np.where(np.outer(good, good), hessian, np.diag(np.diag(state.information)))
    reach = likelihood.strides(values)
    room = np.maximum(likelihood.lower - values, -reach), np.minimum(likelihood.upper - values, reach)
    converged = bounded_step(curvature, state.gradient, *room)[1] < _CONVERGED
    return Maximum(values, state.log_likelihood, covariance, bool(converged), awake & ~loose, degenerate)


def invert(hessian: Array, loose: Array) -> tuple[Array, Array]:
    """The covariance of the loose parameters, and which of them are degenerate."""
    covariance = np.full_like(hessian, math.nan)
    degenerate = loose & ~(np.diag(hessian) > 0)
    used = loose & ~degenerate
    scale = np.diag(hessian)[used] ** -0.5
    curvatures, directions = np.linalg.eigh(hessian[np.ix_(used, used)] * np.outer(scale, scale))
    flat = curvatures < _FLAT
    spread = directions[:, ~flat] * scale[:, None]
    covariance[np.ix_(used, used)] = (spread / curvatures[~flat]) @ spread.T
    degenerate[used] = (directions[:, flat] ** 2).sum(axis=1) > 1e-3
    covariance[degenerate], covariance[:, degenerate] = math.nan, math.nan
    return covariance, degenerate
