"""Signed significances of Poisson counts against their means, for any number of counts."""

import numpy as np
from scipy.special import ndtri_exp

from gammalike.sky.values import Array


def signed_sigma(counts: Array, means: Array, weights: Array | float = 1.0) -> Array:
    """Of Σ weights × counts over the first axis, by the saddle-point approximation to its distribution.

    That splits the chance of a tie evenly between the two tails, so whole numbers give nearly nominal rates.
    """
    weights = np.broadcast_to(weights, means.shape) * (means > 0)
    weights = weights / np.maximum(weights.max(axis=0), 1e-300)
    seen, expected = ((weights * one).sum(axis=0) for one in (counts, means))
    usable, tilt = (seen > 0) & (expected > 0), np.zeros(seen.shape)
    goal = np.log(np.where(usable, seen, 1))
    with np.errstate(all="ignore"):
        # The logarithm of the tilted mean is convex and nearly straight, so Newton's method needs few steps.
        for _ in range(60):
            tilted = means * np.exp(tilt * weights) * weights
            mean, variance = tilted.sum(axis=0), (tilted * weights).sum(axis=0)
            miss = np.where(usable, goal - np.log(mean), 0)
            if not np.abs(miss).max(initial=0) > 1e-9:
                break
            tilt += np.minimum(miss * np.where(usable, mean / variance, 0), 10)
        root = np.sign(tilt) * np.sqrt(2 * (tilt * seen - (means * np.expm1(tilt * weights)).sum(axis=0)).clip(0))
        skewness = (tilted * weights**2).sum(axis=0) / variance**1.5
        sigma = root + np.where(np.abs(root) > 1e-2, np.log(tilt * np.sqrt(variance) / root) / root, skewness / 6)
        nothing = ndtri_exp(-(means * (weights > 0)).sum(axis=0) - np.log(2))
    # Where far less than one photon is expected the skewness is huge, but no count can be rarer than none.
    sigma = np.maximum(np.minimum(sigma, np.maximum(root, 0) + 1), nothing)
    return np.where(usable, sigma, np.where(expected > 0, nothing, np.nan))
