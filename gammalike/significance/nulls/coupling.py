"""Which of the null's parameters a tile's fits need."""

import numpy as np

from gammalike.sky.values import Array

_LEAST_CORRELATION = 0.02
MOST_SINGLY = 8
# The share of a test source's information that the combinations which are left out could still take.
_LEFT_OUT = 0.005
_COMBINED_ROOM = 10.0


def coupled_parameters(ratios: Array, slopes: Array, room: Array, means: Array) -> tuple[Array, Array]:
    """The slopes and room of those that some test source is correlated with, in units of their errors.

    In a crowded field that is most of them. The closest then stay as they are, with their limits, and the rest are
    replaced by the few combinations through which they act on this tile.
    """
    sample = ratios[:: len(ratios) // 200 + 1].astype(float)
    norms, own = np.sqrt(slopes**2 @ means), np.sqrt(sample**2 @ means)
    products = np.outer(norms, own)
    correlations = np.divide((slopes * means) @ sample.T, products, np.zeros_like(products), where=products > 0)
    strongest = np.abs(correlations).max(axis=1)
    matters = strongest > _LEAST_CORRELATION
    slopes, room = slopes[matters] / norms[matters, None], room[:, matters] * norms[matters]
    if len(slopes) > 1.5 * MOST_SINGLY:
        close = strongest[matters] >= np.sort(strongest)[-MOST_SINGLY]
        combined = _combinations((slopes * means) @ slopes.T, correlations[matters], room, close) @ slopes
        combined /= np.sqrt(combined**2 @ means)[:, None]
        slopes = np.vstack([slopes[close], combined])
        room = np.hstack([room[:, close], np.outer([-1, 1], np.full(len(combined), _COMBINED_ROOM))])
    return slopes, np.ascontiguousarray(room)


def _combinations(information: Array, correlations: Array, room: Array, close: Array) -> Array:
    """(combinations, parameters): the principal ways in which the others respond to the test sources."""
    # A parameter with little room acts as if a prior of that width held it.
    information = information + np.diag(np.clip(np.abs(room).min(axis=0), 1e-3, 1e3) ** -2)
    order = np.argsort(~close, kind="stable")
    factor = np.linalg.cholesky(information[np.ix_(order, order)])
    # With the close ones first, the last rows are what the others add to them.
    added = np.linalg.solve(factor, correlations[order])[close.sum() :]
    directions = np.linalg.svd(added, full_matrices=False)[0]
    left = np.cumsum(((directions.T @ added) ** 2)[::-1], axis=0)[::-1].max(axis=1)
    combinations = np.zeros((np.count_nonzero(left > _LEFT_OUT), len(close)))
    others = factor[close.sum() :, close.sum() :]
    combinations[:, ~close] = np.linalg.solve(others.T, directions[:, : len(combinations)]).T
    return combinations
