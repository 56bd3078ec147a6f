"""An integral over some sources' priors, from quasi-random points that are drawn ever more like the integrand."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, gammaln, logsumexp, ndtri

from gammalike.fitting.integrals.cubature import Integrand, Nodes
from gammalike.fitting.integrals.marginal import BELOW, WHOLE
from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.sky.values import Array

# Student's distributions, whose tails are longer than those of any peak.
_FREEDOM = 6
# The points of a first round, for each dimension; and the most in all, times the tolerance squared.
_FIRST, _BUDGET = 10, 3.0
# The share below a level is a probability, which must be so many times more precise than the logarithm.
_SHARE_STRICTNESS = 6.0


class Proposal(NamedTuple):
    middle: Array
    covariance: Array


def integrate_adaptively(
    function: Integrand, sources: Sequence[SourcePriors], peaks: Sequence[Proposal], tolerance: float, least: int = 0
) -> Nodes:
    """Points come from the `peaks` and the prior, and then from fits to those so far, until the error is tolerable.

    Each is weighted by the mixture of all the proposals (Cornuet et al. 2012), so none of them has to be good.
    There are at `least` so many.
    """
    low, first, middle, last, high = np.hstack([one.landmarks for one in sources])
    size, prior = len(middle), Proposal(middle, np.diag((0.7 * (last - first)) ** 2))
    precision = np.linalg.inv(prior.covariance)

    def within_prior(proposal: Proposal) -> Proposal:
        covariance = proposal.covariance + prior.covariance * np.where(np.diag(proposal.covariance) > 0, 1e-10, 1e4)
        return Proposal(proposal.middle, np.linalg.inv(np.linalg.inv(covariance) + precision))

    peaks = [within_prior(peak) for peak in peaks]
    # Each size costs a convolution. Steps of one error lose nothing of a smooth peak's integral.
    steps = np.concatenate([one.size_axis for one in sources]) * np.sqrt(np.diag(peaks[0].covariance)) * 1.2
    count = max(round(_FIRST * size * (0.1 / tolerance) ** 0.5), least)
    drawing = [(peaks[0], count), *((peak, count // 2) for peak in peaks[1:]), (prior, count // 2)]
    drawn: list[tuple[Proposal, int]] = []
    points, values = np.empty((0, size)), np.empty((0, 4))
    while True:
        used = sum(number for _, number in drawn)
        fresh = np.vstack(
            [
                one.middle + _student(number, size, used) @ np.linalg.cholesky(one.covariance).T
                for one, number in drawing
            ]
        )
        fresh, drawn = fresh[((fresh > low) & (fresh < high)).all(axis=1)], drawn + drawing
        snapped = peaks[0].middle + np.round((fresh - peaks[0].middle) / np.where(steps, steps, 1)) * steps
        values = np.vstack([values, function(np.where(steps, snapped.clip(low, high), fresh))])
        points = np.vstack([points, fresh])
        density = logsumexp([math.log(number) + _log_student(points, one) for one, number in drawn], axis=0)
        masses = values[:, [WHOLE, BELOW]].T - density
        weights, below = np.exp(masses - logsumexp(masses[0]))
        total = sum(number for _, number in drawn)
        # Quasi-random points do about twice as well as random ones.
        error = 0.6 * math.sqrt(max(weights @ weights - 1 / total, 0.1 / total))
        share_error = 0.6 * np.linalg.norm(below - below.sum() * weights)
        if not max(error, _SHARE_STRICTNESS * share_error) > tolerance or total > _BUDGET / tolerance**2:
            return Nodes(points, points, 0 * points, values, np.array([error]), -density)
        mean, effective = weights @ points, 1 / (weights @ weights)
        spread = (effective * (points - mean).T * weights @ (points - mean) + size * peaks[0].covariance) / (
            effective + size
        )
        # The heaviest point shows where the proposals are too thin.
        drawing = [(Proposal(mean, spread), total // 2), (Proposal(points[weights.argmax()], spread / 3), total // 4)]


@cache
def _student(count: int, size: int, skipped: int) -> Array:
    """From Roberts' additive sequence, which fills a cube evenly in any number of dimensions. They come in pairs."""
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (size + 2))
    numbers = skipped + 1 + np.arange((count + 1) // 2)
    shares = (0.5 + np.outer(numbers, ratio ** -np.arange(1, size + 2))) % 1
    half = ndtri(shares[:, 1:]) / np.sqrt(chdtri(_FREEDOM, shares[:, :1]) / _FREEDOM)
    return np.vstack([half, -half])[:count]


def _log_student(points: Array, proposal: Proposal) -> Array:
    size, root = len(proposal.middle), np.linalg.cholesky(proposal.covariance)
    squares = (np.linalg.solve(root, (points - proposal.middle).T) ** 2).sum(axis=0)
    scale = gammaln((_FREEDOM + size) / 2) - gammaln(_FREEDOM / 2) - size / 2 * math.log(_FREEDOM * math.pi)
    return np.asarray(scale - np.log(np.diag(root)).sum() - (_FREEDOM + size) / 2 * np.log1p(squares / _FREEDOM))
