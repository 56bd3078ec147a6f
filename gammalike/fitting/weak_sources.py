"""Finds the better maxima that a source with little flux hides from its gradient.

At zero flux its shape has no gradient, and a weak source can settle on a fluctuation at the wrong energy or size.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from gammalike.likelihood.cells import focus_on
from gammalike.likelihood.design import Design
from gammalike.likelihood.jacobian import add_parts
from gammalike.likelihood.logarithm import log_term
from gammalike.likelihood.maps.amplitude import best_photons
from gammalike.likelihood.poisson import SkyLikelihood, Varying
from gammalike.likelihood.state import State
from gammalike.models.sources import Source
from gammalike.parallel import thread_map
from gammalike.sky.values import Array

_INDICES, _SIZES = np.array([0.5, 1.5, 2.2, 3.0, 4.5, 10.0]), np.array([0.1, 0.35, 1, 2.5])
_FINENESS = 1.2
_WEAK, _WORTH_REVIVING = 16.0, 0.25
# Among so many emitters, a shape may pay only once the others have made room for it.
_CROWDED, _MOST_TRADES = 5, 2
_WORTH_TRADING = 0.1


def is_weak(emitter: Varying, values: Array, information: Array) -> bool:
    """Whether it has a free shape, and a free normalisation that is too near zero to fix that shape."""
    (place, norm), *others = emitter.sloped or [(1, 0)]
    return bool(not place and others and values[norm] ** 2 * information[norm, norm] <= _WEAK)


def other_starts(likelihood: SkyLikelihood, values: Array, at: State) -> Iterator[Array]:
    """Values from which a fit may reach a higher maximum than these, the most promising first."""
    if at.log_likelihood == -np.inf:
        return
    limits = likelihood.lower, likelihood.upper
    revived = at.remembered(("revived", *(one.tobytes() for one in limits)), lambda: _revived(likelihood, values, at))
    if not np.array_equal(revived, values):
        yield revived.clip(*limits)
    if not likelihood.is_large and len(likelihood.varying) >= _CROWDED:
        yield from (start.clip(*limits) for start in _trades(likelihood, values, at)[:_MOST_TRADES])


def _revived(likelihood: SkyLikelihood, values: Array, at: State) -> Array:
    """With new values for the weak sources that gain from another shape while all else is held."""
    weak = [one for one in likelihood.varying if is_weak(one, values, at.rough_information)]
    changed, each = values.copy(), thread_map if likelihood.is_large else map
    for better in each(partial(_better_shape, likelihood, values, at), weak):
        changed = np.where(better != values, better, changed)
    return changed


def _better_shape(likelihood: SkyLikelihood, values: Array, at: State, emitter: Varying) -> Array:
    sharp = [emitter.emitter.shape] if isinstance(emitter.emitter, Source) else []
    design, expected = at.near([focus_on(likelihood.design, shape, _FINENESS) for shape in sharp])
    counts, images = design.bins.counts, _images(likelihood, design, values, emitter)
    best, own, total = next(images)
    logarithms, inverse = log_term(counts, np.maximum(expected - own, 1e-9 * expected))
    best_gain = log_term(counts, expected)[0] - logarithms - total + _WORTH_REVIVING
    for trial, own, total in images:
        photons, gain = best_photons(counts, own * inverse / total) if total > 0 else (0, 0)
        if gain > best_gain:
            best, best_gain = trial, gain
            best[emitter.sloped[0][1]] = photons / total
    return best


def _trades(likelihood: SkyLikelihood, values: Array, at: State) -> list[Array]:
    """For each source that the others can stand in for, the shape that gains most to second order if they respond."""
    loose = likelihood.inside_limits(values) & (np.diag(at.information) > 0)
    scale = np.diag(at.information)[loose] ** -0.5
    # A shape that the data hardly fix cannot go beyond its linear range.
    stiffness = np.diag(np.minimum(scale / likelihood.trust_radii(values)[loose].clip(1e-300), 1e6) ** 2 + 1e-9)
    information = at.information[np.ix_(loose, loose)] * np.outer(scale, scale) + stiffness
    covariance, variances = np.linalg.inv(information), np.full(len(values), np.inf)
    variances[loose] = np.diag(covariance) * scale**2
    marginal, roots, found = np.diag(1 / variances), np.sqrt(at.counts) * at.inverse, []
    slopes = at.slopes.matrix()[loose] * roots * scale[:, None]
    for emitter in (one for one in likelihood.varying if is_weak(one, values, marginal)):
        trials, images, totals = zip(*_images(likelihood, likelihood.design, values, emitter), strict=True)
        weighted, own = np.array(images) * roots, np.isin(np.flatnonzero(loose), [row for _, row in emitter.rows])
        others = covariance - covariance[:, own] @ np.linalg.solve(covariance[np.ix_(own, own)], covariance[own])
        cross = slopes @ weighted.T
        responses = others @ cross
        gram = weighted @ weighted.T - cross.T @ responses
        pulls = weighted @ np.sqrt(at.counts) - totals
        norms = np.divide(np.maximum(pulls + gram[0], 0), np.diag(gram), 0 * pulls, where=np.diag(gram) > 0)
        gains = norms * (pulls + gram[0]) / 2 - gram[0, 0] / 2 - pulls[0]
        if len(trials) > 1 and gains[best := 1 + int(gains[1:].argmax())] > _WORTH_TRADING:
            step = np.zeros(len(values))
            step[loose] = scale * (responses[:, 0] - norms[best] * responses[:, best])
            reach, start = likelihood.trust_radii(values), trials[best]
            start[emitter.sloped[0][1]] = norms[best]
            found.append((gains[best], likelihood.moved(start, step.clip(-reach, reach))))
    return [start for _, start in sorted(found, key=lambda pair: -pair[0])]


def _images(
    likelihood: SkyLikelihood, design: Design, values: Array, emitter: Varying
) -> Iterator[tuple[Array, Array, float]]:
    """Values, counts and total: of the emitter as it is, then with each other shape and a normalisation of 1."""
    (_, norm), *others = emitter.sloped
    rows, term = [row for _, row in others if not likelihood.is_shared(row)], emitter.term.on(design)
    shapes = (
        product(*(_trial_values(likelihood, row) for row in rows)) if rows and not likelihood.is_shared(norm) else ()
    )
    for shape in (None, *shapes):
        trial, counts = values.copy(), np.zeros(design.bins.size)
        if shape is not None:
            trial[rows], trial[norm] = shape, 1.0
        yield trial, counts, add_parts([term.counts(emitter.values(trial.tolist()))], counts)


def _trial_values(likelihood: SkyLikelihood, row: int) -> Array:
    start = likelihood.start[row]
    trials = {"index": _INDICES, "radius": start * _SIZES, "sigma": start * _SIZES}
    wanted = trials.get(likelihood.names[row].rpartition(".")[2], [start])
    return np.unique(np.clip(wanted, likelihood.lower[row], likelihood.upper[row]))
