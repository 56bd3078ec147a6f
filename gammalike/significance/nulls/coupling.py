"""Which of the null's parameters a tile's fits need."""

import numpy as np

from gammalike.sky.values import Array

_LEAST_CORRELATION = 0.02
# So many of the closest stay as they are, and so does any that could stand in for a test source.
MOST_SINGLY, _ALIKE = 10, 0.7
# The share of a test source's information that the combinations which are left out could still take.
_LEFT_OUT = 0.005
# A parameter within so many errors of a limit joins no combination. It stays from this correlation on, or else is held.
_LEAST_ROOM, _TELLING = 6.0, 0.2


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
    close = strongest[matters] >= min(np.sort(strongest)[-MOST_SINGLY:].min(initial=1), _ALIKE)
    close |= (strongest[matters] > _TELLING) & (np.abs(room).min(axis=0) < _LEAST_ROOM)
    if len(close) - close.sum() > MOST_SINGLY / 2:
        information = (slopes * means) @ slopes.T
        shares = _combinations(information, correlations[matters], room, close)
        shares /= np.sqrt(np.einsum("ci,ij,cj->c", shares, information, shares))[:, None]
        # A combination can go on until one of its parameters reaches a limit.
        with np.errstate(divide="ignore", invalid="ignore"):
            ends = np.where(shares != 0, np.sort(room[:, None] / shares, axis=0), [[[-np.inf]], [[np.inf]]])
        reaches = [ends[0].max(axis=1), ends[1].min(axis=1)]
        slopes, room = np.vstack([slopes[close], shares @ slopes]), np.hstack([room[:, close], reaches])
    return slopes, np.ascontiguousarray(room)


def _combinations(information: Array, correlations: Array, room: Array, close: Array) -> Array:
    """(combinations, parameters): the principal ways in which the others respond to the test sources."""
    slack = np.abs(room).min(axis=0)
    # A parameter with little room acts as if a prior of that width held it.
    information = information + np.diag(np.where(slack > _LEAST_ROOM, slack.clip(max=1e3), 1e-3) ** -2)
    order = np.argsort(~close, kind="stable")
    factor = np.linalg.cholesky(information[np.ix_(order, order)])
    # With the close ones first, the last rows are what the others add to them.
    added = np.linalg.solve(factor, correlations[order])[close.sum() :]
    directions = np.linalg.svd(added, full_matrices=False)[0]
    left = np.cumsum(((directions.T @ added) ** 2)[::-1], axis=0)[::-1].max(axis=1)
    combinations = np.zeros((np.count_nonzero(left > _LEFT_OUT), len(close)))
    others = factor[close.sum() :, close.sum() :]
    combinations[:, ~close] = np.linalg.solve(others.T, directions[:, : len(combinations)]).T
    return combinations * (slack > _LEAST_ROOM)
