"""The counts of emitters whose parameters are held."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.folding import Folder, add_planes
from gammalike.likelihood.terms import SourceTerm, fixed_term
from gammalike.models.shapes import Extended, Shape
from gammalike.models.sources import Emitter, Source
from gammalike.sky.values import Array

_MANY = 12
# A difference that is below this share of what was taken away has lost its digits.
_CANCELLED = 1e-9


class Counts(NamedTuple):
    listed: Array
    """In the bins that the likelihood visits."""
    totals: Array
    """For each plane, weighted and over the whole map."""


class _Sum(NamedTuple):
    emitters: dict[tuple, Emitter]
    counts: Counts


def counts_of(folder: Folder, emitters: Sequence[Emitter]) -> Counts:
    """Of these emitters together. The caller must not change the arrays."""
    if len(emitters) < _MANY:
        return _summed(folder, emitters)
    # The fits of one field differ in a few emitters, so a sum starts from the likest of the latest.
    wanted = {(one.name, _key(one)): one for one in emitters}
    likest = min(folder.sums, key=lambda earlier: len(wanted.keys() ^ earlier.emitters.keys()), default=None)
    counts = (likest and _updated(folder, likest, wanted)) or _summed(folder, emitters)
    if likest is None or counts is not likest.counts:
        folder.sums.append(_Sum(wanted, counts))
    return counts


def _updated(folder: Folder, earlier: _Sum, wanted: dict[tuple, Emitter]) -> Counts | None:
    """None if it is better to start afresh."""
    added = [one for key, one in wanted.items() if key not in earlier.emitters]
    removed = [one for key, one in earlier.emitters.items() if key not in wanted]
    if not added and not removed:
        return earlier.counts
    if len(added) + len(removed) >= len(wanted):
        return None
    more, less = _summed(folder, added), _summed(folder, removed)
    counts = Counts(*(old + plus - minus for old, plus, minus in zip(earlier.counts, more, less, strict=True)))
    return None if any((left < _CANCELLED * taken).any() for left, taken in zip(counts, less, strict=True)) else counts


def fixed_counts(folder: Folder, emitter: Emitter) -> tuple[Array, float]:
    """An emitter's counts in the listed bins, and their weighted total over all bins."""
    listed, totals = _summed(folder, [emitter])
    return listed, float(totals.sum())


def _summed(folder: Folder, emitters: Sequence[Emitter]) -> Counts:
    counts = Counts(np.zeros(folder.bins.size), np.zeros(folder.instrument.plane_count))
    for emitter in emitters:
        # A catalogue's fixed sources are needed only as their sum.
        if len(emitters) >= _MANY and not any(p.free or p.fitted or p.link for p in emitter.parameters.values()):
            term, values = fixed_term(folder, emitter), [one.value for one in emitter.parameters.values()]
            with folder.passing():
                term.add_counts(values, counts.listed)
            counts.totals[:] += term.plane_totals(values)
            continue
        coefficients, totals, vector = folder.remembered(_key(emitter), partial(_small_parts, folder, emitter))
        footprint = (
            folder.source(emitter.shape, _size_of(emitter.shape), vector, slopes=False)
            if isinstance(emitter, Source)
            else folder.background(emitter.name)
        )
        add_planes(footprint.bins[0], coefficients, folder.bins.starts, counts.listed)
        counts.totals[:] += totals
    return counts


def _small_parts(folder: Folder, emitter: Emitter) -> tuple[Array, Array, Array]:
    """The coefficients of its footprint, its total in each plane, and any direction."""
    term, values = fixed_term(folder, emitter), [parameter.value for parameter in emitter.parameters.values()]
    vector = term.axes(values)[0] if isinstance(term, SourceTerm) else np.empty(0)
    return values[0] * term.coefficients(values)[0], term.plane_totals(values), vector


def _size_of(shape: Shape) -> float | None:
    return list(shape.parameters.values())[-1].value if isinstance(shape, Extended) else None


def _key(emitter: Emitter) -> tuple:
    parts = (emitter.shape, emitter.spectrum) if isinstance(emitter, Source) else (emitter,)
    constants = (item for part in parts for item in part.constants.items())
    return *map(type, parts), *constants, *(parameter.value for parameter in emitter.parameters.values())
