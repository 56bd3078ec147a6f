"""Reduces a tile to the parameters and the cells that its fits need."""

from typing import NamedTuple

import numpy as np

from gammalike.likelihood.systematics.correction import solved
from gammalike.sky.values import Array

_LEAST_CORRELATION = 0.02
# So many of the closest stay as they are, and so does any that could stand in for a test source.
MOST_SINGLY, _ALIKE = 10, 0.7
# The share of a test source's information that the combinations which are left out could still take.
_LEFT_OUT = 0.005
# A parameter within so many errors of a limit joins no combination. It stays from this correlation on, or else is held.
_LEAST_ROOM, _TELLING = 6.0, 0.2
# A cell is faint if no test source of 7σ adds this share to it. Wilks's theorem then holds for it to about 1%.
_FAINT = 0.3 / 7
_LEAST_PHOTONS = 1000
# The mean of the cells that replace them, which is so large that they are Gaussian.
_GAUSSIAN_MEAN = 2.0**20


def _norms(ratios: Array, means: Array) -> Array:
    """The root of each test source's information, kept positive."""
    return np.asarray(np.sqrt(np.einsum("rc,rc,c->r", ratios, ratios, means.astype(np.float32))) + np.float32(1e-30))


def with_faint_cells_reduced(ratios: Array, slopes: Array, means: Array) -> tuple[Array, Array, Array]:
    """The same arguments, with a few cells in place of the faint ones that give every score the same covariance."""
    norms = _norms(ratios, means)
    faint = (ratios / norms[:, None]).max(axis=0) < _FAINT
    if np.count_nonzero(faint) < 10 * (len(ratios) + len(slopes)) or means[faint].sum() < _LEAST_PHOTONS:
        return ratios, slopes, means
    scores = np.vstack(
        [ratios.compress(faint, axis=1) / norms[:, None], slopes.compress(faint, axis=1)], dtype=np.float32
    )
    scores *= np.sqrt(means[faint], dtype=np.float32)
    variances, axes = np.linalg.eigh((scores @ scores.T).astype(float))
    kept = variances > _LEFT_OUT / 10
    if 2 * np.count_nonzero(kept) > np.count_nonzero(faint):
        return ratios, slopes, means
    reduced = axes[:, kept] * np.sqrt(variances[kept] / _GAUSSIAN_MEAN)
    return (
        np.hstack([ratios.compress(~faint, axis=1), reduced[: len(ratios)] * norms[:, None]], dtype=np.float32),
        np.hstack([slopes.compress(~faint, axis=1), reduced[len(ratios) :]]),
        np.r_[means[~faint], np.full(reduced.shape[1], _GAUSSIAN_MEAN)],
    )


class Followed(NamedTuple):
    changes: Array
    means: Array
    mixing: Array
    """(the cells that were added, modes): their standard normal scatter, from a draw of the errors."""


def with_errors_following(changes: Array, means: Array, errors: Array, factor: Array) -> Followed:
    """Rows of ∂ln λ, less the response of the model's errors to each, and with a few more cells for its penalty.

    A Gaussian penalty acts as a measurement. So to simulate those cells is to draw the errors from their prior.
    `errors` are as in `NullCells`, and `factor` as in `NullField`.
    """
    changes = changes.astype(np.float32)
    responses = solved(factor, errors @ (changes * means.astype(np.float32)).T).astype(np.float32)
    changes -= responses.T @ errors
    norms = np.hypot(_norms(changes, means), np.linalg.norm(responses, axis=0))
    scaled = responses / norms
    variances, axes = np.linalg.eigh((scaled.T @ scaled).astype(float))
    kept = variances > _LEFT_OUT / 10
    mixing = (scaled @ axes[:, kept] / np.sqrt(variances[kept])).T
    penalties = -(mixing @ responses).T / _GAUSSIAN_MEAN**0.5
    means = np.r_[means, np.full(len(mixing), _GAUSSIAN_MEAN)]
    return Followed(np.hstack([changes, penalties], dtype=np.float32), means, mixing)


def coupled_parameters(ratios: Array, slopes: Array, room: Array, means: Array) -> tuple[Array, Array]:
    """The slopes and room of those that some test source is correlated with, in units of their errors.

    In a crowded field that is most of them. The closest then stay as they are, with their limits, and the rest are
    replaced by the few combinations through which they act on this tile.
    """
    norms, own = np.sqrt(slopes**2 @ means), _norms(ratios, means)
    scores = (slopes * means / norms.clip(1e-300)[:, None]).astype(np.float32)
    correlations = (scores @ ratios.T / own).astype(float)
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
    return np.ascontiguousarray(slopes), np.ascontiguousarray(room)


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
