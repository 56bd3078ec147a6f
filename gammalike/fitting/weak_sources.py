"""Finds the better maxima that a source with little flux hides from its gradient."""

import math
from functools import partial
from itertools import product

import numpy as np

from gammalike.likelihood.cells import focus_on
from gammalike.likelihood.jacobian import add_parts
from gammalike.likelihood.logarithm import log_term
from gammalike.likelihood.maps.amplitude import best_photons
from gammalike.likelihood.poisson import SkyLikelihood, Varying
from gammalike.likelihood.state import State
from gammalike.models.sources import Source
from gammalike.parallel import thread_map
from gammalike.sky.values import Array

_INDICES, _SIZES = np.array([0.5, 1.5, 2.2, 3.0, 4.5, 7.0]), np.array([0.1, 0.35, 1, 2.5])
_REVIVAL_FINENESS = 1.5
_WEAK, _WORTH_REVIVING = 16.0, 0.25


def is_weak(emitter: Varying, values: Array, information: Array) -> bool:
    """Whether it has a free shape, and a free normalisation that is too near zero to fix that shape."""
    (place, norm), *others = emitter.sloped or [(1, 0)]
    return bool(not place and others and values[norm] ** 2 * information[norm, norm] <= _WEAK)


def with_weak_sources_revived(likelihood: SkyLikelihood, values: Array, at: State) -> Array:
    """With new values for the weak sources that would gain with another shape.

    At zero flux the shape has no gradient, and a weak source can settle on a fluctuation at the wrong
    energy or size, so Newton's method cannot find that out by itself.
    """
    if at.log_likelihood == -math.inf:
        return values

    def revived() -> Array:
        weak = [one for one in likelihood.varying if is_weak(one, values, at.information)]
        if weak and likelihood.design.is_large:
            at.averages  # noqa: B018  (made once, before the threads need it)
        changed = values.copy()
        for rows, better in (thread_map if likelihood.design.is_large else map)(
            partial(_better_shape, likelihood, values, at), weak
        ):
            changed[rows] = better
        return changed

    changed = at.remembered(("revived", likelihood.lower.tobytes(), likelihood.upper.tobytes()), revived)
    return np.clip(changed, likelihood.lower, likelihood.upper)


def _better_shape(
    likelihood: SkyLikelihood, values: Array, at: State, emitter: Varying
) -> tuple[list[int], list[float]]:
    """The rows to change for one weak source, and their new values."""
    (_, norm), *others = emitter.sloped
    rows = [row for _, row in others if not likelihood.is_shared(row)]
    if not rows or likelihood.is_shared(norm):
        return [], []
    sharp = [emitter.emitter.shape] if isinstance(emitter.emitter, Source) else []
    design, expected = at.near([focus_on(likelihood.design, shape, _REVIVAL_FINENESS) for shape in sharp])
    term, counts = emitter.term.on(design), design.bins.counts

    def image(trial: Array) -> tuple[Array, float]:
        sites = np.zeros(len(counts))
        return sites, add_parts([term.counts(emitter.values(trial.tolist()))], sites)

    own, total = image(values)
    logarithms, inverse = log_term(counts, np.maximum(expected - own, 1e-9 * expected))
    best, best_gain = [], log_term(counts, expected)[0] - logarithms - total + _WORTH_REVIVING
    for shape in product(*(_trial_values(likelihood, row) for row in rows)):
        trial = values.copy()
        trial[rows], trial[norm] = shape, 1.0
        own, total = image(trial)
        photons, gain = best_photons(counts, own * inverse / total) if total > 0 else (0, 0)
        if gain > best_gain:
            best, best_gain = [*shape, photons / total], gain
    return ([*rows, norm] if best else []), best


def _trial_values(likelihood: SkyLikelihood, row: int) -> Array:
    start = likelihood.start[row]
    trials = {"index": _INDICES, "radius": start * _SIZES, "sigma": start * _SIZES}
    wanted = trials.get(likelihood.names[row].rpartition(".")[2], [start])
    return np.unique(np.clip(wanted, likelihood.lower[row], likelihood.upper[row]))
