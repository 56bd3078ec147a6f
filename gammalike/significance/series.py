"""Null distributions for a series of time bins: of one bin's TS, of the highest, and of the variability TS.

Each time bin is summarised by classes of pixels that have about the same ratio of source to background.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from gammalike.likelihood.maps.amplitude import exact_amplitude
from gammalike.parallel import kernel
from gammalike.progress import track
from gammalike.significance.result import Significance
from gammalike.significance.sigma import log_chi2_tail
from gammalike.significance.tail import Tail, Tally, weighted_tail
from gammalike.sky.values import Array

# The expected TS of the sources that are mixed into the simulations of no source.
_STRENGTHS = np.array([0, 5, 14, 28, 50.0])
_LEVELS = np.r_[1e-4, np.linspace(0.25, 7, 55) ** 2]
_SIMULATIONS, _LEAST_DRAWS, _DRAWS_IN_ALL = 2000, 150, 60_000


class Classes(NamedTuple):
    """(time bins, classes) of expected photons."""

    background: Array
    source: Array
    """For a flux of 1."""


@kernel
def _fits(counts: Array, ratios: Array, tested: float) -> Array:
    """For each row of counts: the best number of photons, its TS, and ln L at `tested` photons over that at none."""
    results = np.empty((len(counts), 3))
    for row in range(len(counts)):
        best, gain = exact_amplitude(counts[row], ratios, 1.0)
        results[row, 0], results[row, 1], results[row, 2] = best, 2 * gain, -tested
        for i in range(len(ratios)):
            results[row, 2] += counts[row, i] * math.log1p(tested * ratios[i]) if counts[row, i] else 0.0
    return results


def _one_bin(classes: Classes, row: int) -> tuple[Array, Array, float]:
    """The background, the source's share of one photon, and its photons for a flux of 1."""
    kept, photons = classes.background[row] + classes.source[row] > 0, classes.source[row].sum()
    return np.maximum(classes.background[row, kept], 1e-30), classes.source[row, kept] / photons, float(photons)


def detection_tails(classes: Classes, random: np.random.Generator) -> tuple[list[Tail], Tail]:
    """With no source: the chance of a TS in each bin, and in any of them. By importance sampling."""
    draws, tails = max(_DRAWS_IN_ALL // len(classes.source) // len(_STRENGTHS), _LEAST_DRAWS), []
    for row in track(range(len(classes.source)), "Calibrating time bins", len(classes.source)):
        background, shares, _ = _one_bin(classes, row)
        ratios, trials = shares / background, np.geomspace(0.1, 30 * math.sqrt(background.sum()) + 100, 40)[:, None]
        expected = 2 * ((background + trials * shares) * np.log1p(trials * ratios) - trials * shares).sum(axis=1)
        photons = np.interp(np.sqrt(_STRENGTHS), np.sqrt(np.r_[0, expected]), np.r_[0, trials[:, 0]])[:, None]
        counts = random.poisson((background + photons * shares).repeat(draws, axis=0)).astype(float)
        likelihoods = counts @ np.log1p(photons * ratios).T - photons[:, 0]
        weights = np.exp(math.log(len(photons)) - logsumexp(likelihoods, axis=1))
        p, variance = weighted_tail(_fits(counts, ratios, 0.0)[:, 1], weights, _LEVELS)
        tails.append(_tail(p, np.sqrt(variance)))
    chances, errors = np.array([(tail.p[1:], tail.error[1:]) for tail in tails]).transpose(1, 0, 2)
    none = np.log1p(-np.minimum(chances, 1 - 1e-12)).sum(axis=0)
    return tails, _tail(-np.expm1(none), np.exp(none) * np.linalg.norm(errors, axis=0))


def _tail(p: Array, error: Array) -> Tail:
    return Tail(np.r_[0, _LEVELS], np.r_[1, p.clip(1e-300, 1)], np.r_[0, error], -0.5)


def chance_of(tail: Tail, ts: float) -> tuple[float, float, tuple[str, ...]]:
    """As `Tail.chance`, but between the levels of a `detection_tails` curve, which are far apart."""
    found = tail.chance(ts)
    log_p = (
        float(np.interp(math.sqrt(ts), np.sqrt(tail.levels), np.log(tail.p))) if ts < tail.levels[-1] else found.log_p
    )
    return log_p, float(found.relative_error), found.flags


def variability(ts: float, flux: float, classes: Classes, random: np.random.Generator) -> Significance:
    """The chance that a steady source of this flux gains so much TS from a flux of its own in each bin."""
    if len(classes.source) < 2:
        return Significance(0.0, 0.0, 0.0, "simulation", "One time bin cannot vary.", "local")
    totals, scores, information = np.zeros(_SIMULATIONS), np.zeros(_SIMULATIONS), 0.0
    for row in track(range(len(classes.source)), "Simulating a steady source", len(classes.source)):
        background, shares, photons = _one_bin(classes, row)
        means = background + flux * photons * shares
        counts = random.poisson(means, (_SIMULATIONS, len(means))).astype(float)
        _, gains, steady = _fits(counts, shares / background, flux * photons).T
        totals += np.maximum(gains - 2 * steady, 0)
        scores += photons * (counts @ (shares / means) - 1)
        information += photons**2 * (shares**2 / means).sum()
    # What fitting the steady flux to each simulation would take back, to second order.
    step = np.maximum(scores / information, -flux)
    values = np.maximum(totals - step * (2 * scores - information * step), 0)
    (tally := Tally()).add(values)
    log_p, error, flags = tally.tail().chance(ts)
    reason = f"The {len(classes.source)} time bins are compared with simulations of a steady source."
    if ts > (level := float(np.quantile(values, 0.995))):
        # Beyond the simulations, a χ² with their mean and variance gives the slope of the tail.
        dof = max(round(values.var() / 2), 2)
        beyond, reached = (log_chi2_tail(max(one - values.mean() + dof, 0), dof) for one in (ts, level))
        log_p, error, _ = tally.tail().chance(level)
        log_p, flags = log_p + beyond - reached, ("extrapolated",)
    return Significance(ts, log_p, float(error), "simulation", reason, "local", flags, _SIMULATIONS)
