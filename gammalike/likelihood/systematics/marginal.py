"""The prior on the model's errors that has the highest marginal likelihood, by Laplace's method."""

import math
from itertools import product

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri

from gammalike.likelihood.quadratic import bounded_step
from gammalike.likelihood.systematics.basis import Basis
from gammalike.likelihood.systematics.correction import solved
from gammalike.likelihood.systematics.prior import ErrorPrior
from gammalike.sky.values import Array

# In the logarithm of the marginal likelihood: what the backgrounds' error, or an image's, must gain over none.
# A model that is right passes the first in a few fields of a hundred.
_DIFFUSE_GAIN, _IMAGE_GAIN = 2.5, 5.0
_IMAGE_FACTORS = np.array([0.25, 0.5, 1.0])
# The logarithms of the size, the scale, the smoothness, and the other two sizes over the first: their limits, and a
# Gaussian prior that decides what the data do not.
_LOWEST, _HIGHEST = np.log([1e-4, 0.25, 0.3, 0.05, 0.005]), np.log([0.5, 10.0, 8.0, 8.0, 10.0])
_USUAL, _SPREAD = np.log([0.05, 1.0, 1.5, 0.5, 0.15]), np.array([100.0, 1.2, 0.8, 1.2, 1.5])
_STARTS = np.log(
    [
        (size, scale, 1.5, *ratios)
        for size, scale, ratios in product(
            np.geomspace(0.003, 0.4, 8), (0.3, 0.7, 1.5, 4.0), [(0.4, 0.1), (2, 0.1), (0.4, 1.5)]
        )
    ]
)
_SETTLED, _MOST_STEPS = 0.15, 20
_ROOM, _LEAST_SIGNAL = np.log([1.3, 1.0, 0.7, 1.0, 1.0]), 0.03
# A size that is too small costs more false sources than one as much too large loses real ones. So each mode's variance
# is raised by this many of its errors.
_CAUTION = 1.0


def _prior(logs: Array) -> ErrorPrior:
    size, scale, smoothness, *ratios = np.exp(logs).tolist()
    return ErrorPrior(size, scale, smoothness, *(min(size * ratio, 1.0) for ratio in ratios))


def _penalty(logs: Array) -> float:
    return float(np.sum(((logs - _USUAL) / _SPREAD) ** 2) / 2)


def likeliest_prior(basis: Basis, gradient: Array, information: Array) -> tuple[float, ErrorPrior | None]:
    """From the modes' gradient and information with no error, and with the fitted parameters following.

    Returns what it gains, and the prior unless that is too little.
    """
    own = np.diag(information).clip(1e-300)
    excess = (np.array([basis.variances(_prior(logs)) for logs in _STARTS]) @ information**2).clip(0) / own
    singly = (gradient**2 / own * excess / (1 + excess) - np.log1p(excess)).sum(axis=1) / 2 - list(
        map(_penalty, _STARTS)
    )
    # That sum takes each mode singly. They overlap, so it counts each gain more than once.
    if singly.max() < _DIFFUSE_GAIN / 2:
        return 0.0, None
    logs, value, precision = _STARTS[singly.argmax()], 0.0, 1.0
    for _ in range(2):
        # The work grows as the cube of the modes, and most have no signal under any prior near this one.
        signals = basis.variances(_prior(np.clip(logs + _ROOM, _LOWEST, _HIGHEST))) * own
        kept = np.flatnonzero(signals >= min(_LEAST_SIGNAL, signals.max()))
        logs, value, precision = _climb(basis.subset(kept), logs, gradient[kept], information[np.ix_(kept, kept)])
        if (
            value < _DIFFUSE_GAIN
            or (basis.variances(_prior(logs)) * own < 2 * np.maximum(signals, _LEAST_SIGNAL)).all()
        ):
            break
    if value < _DIFFUSE_GAIN:
        return value, None
    return value, _prior(logs + np.array([_CAUTION * precision**-0.5, 0, 0, 0, 0]))


def _climb(basis: Basis, logs: Array, gradient: Array, information: Array) -> tuple[Array, float, float]:
    """To the highest marginal likelihood. Returns the place, its height, and the information on the size."""
    value, factor, shifts = _log_marginal(basis, logs, gradient, information)
    for _ in range(_MOST_STEPS):
        step, gain, precision = _scoring_step(basis, logs, factor, shifts)
        if gain < _SETTLED or value + 4 * gain + 1 < _DIFFUSE_GAIN:
            break
        for share in (1, 0.4, 0.15):
            trial = np.clip(logs + share * step / max(np.abs(step).max(), 1), _LOWEST, _HIGHEST)
            if (found := _log_marginal(basis, trial, gradient, information))[0] > value:
                break
        else:
            break
        logs, (value, factor, shifts) = trial, found
    return logs, value, precision


def _log_marginal(basis: Basis, logs: Array, gradient: Array, information: Array) -> tuple[float, Array, Array]:
    """Over that with no error. Also the Cholesky factor and the best shifts, in units of the prior."""
    amplitudes = np.sqrt(basis.variances(_prior(logs)))
    matrix = information * amplitudes
    matrix *= amplitudes[:, None]
    matrix[np.diag_indices_from(matrix)] += 1
    factor, failed = dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        return -math.inf, np.eye(len(matrix)), 0 * gradient
    shifts = solved(factor, amplitudes * gradient)
    return shifts @ (amplitudes * gradient) / 2 - np.log(np.diag(factor)).sum() - _penalty(logs), factor, shifts


def _scoring_step(basis: Basis, logs: Array, factor: Array, shifts: Array) -> tuple[Array, float, float]:
    """Fisher's step and its gain; and the information on the logarithm of the size, with the rest held."""
    measured = -dpotri(factor, lower=True)[0]
    measured[np.diag_indices_from(measured)] += 1
    around = np.log([basis.variances(_prior(logs + step)) for step in 1e-4 * np.eye(len(logs) + 1, len(logs))])
    slopes = (around[:-1] - around[-1]) / 1e-4
    gradient = slopes @ (shifts**2 - np.diag(measured)) / 2 - (logs - _USUAL) / _SPREAD**2
    # Only the lower triangle of `measured` is filled.
    lower = slopes @ measured**2 @ slopes.T
    information = (lower + lower.T - slopes * np.diag(measured) ** 2 @ slopes.T) / 2 + np.diag(_SPREAD**-2)
    step, gain = bounded_step(information, gradient, _LOWEST - logs, _HIGHEST - logs)
    return step, gain, max(information[0, 0], 1.0)


def likeliest_factor(gradient: Array, information: Array, largest: float) -> float:
    """On the nominal size of some of an image's modes, or 0."""
    curvatures, axes = np.linalg.eigh(information)
    factors = largest * _IMAGE_FACTORS
    variances = factors[:, None] ** 2
    signals = variances * curvatures.clip(0)
    gains = ((gradient @ axes) ** 2 * variances / (1 + signals) - np.log1p(signals)).sum(axis=1) / 2
    return float(factors[gains.argmax()]) if gains.max() > _IMAGE_GAIN else 0.0
