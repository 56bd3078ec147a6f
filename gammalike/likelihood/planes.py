"""A model's counts, emitter by emitter and plane by plane, for fits of normalisations alone."""

from collections.abc import Sequence
from typing import TypeVar, cast

import numpy as np

from gammalike.likelihood.folding import Folder
from gammalike.likelihood.sums import counts_of
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.sources import Emitter
from gammalike.sky.values import Array

E = TypeVar("E", bound=Emitter)

# The squared correlation of two images from which refitting one matters to the other.
_OVERLAP = 0.003


def unlinked(emitters: Sequence[Emitter]) -> Model:
    """A model of these alone, at their present values."""
    return Model(
        one.with_parameters({key: Parameter(p.value) for key, p in one.parameters.items()}) for one in emitters
    )


def with_norm(emitter: E, value: float) -> E:
    return cast(E, emitter.with_parameters({next(iter(emitter.parameters)): Parameter(value)}))


def overlapping(
    folder: Folder, emitters: Sequence[Emitter], source: Emitter, others: Sequence[Emitter]
) -> list[Emitter]:
    """Those of the `others` that can trade photons with the source at some energy, most first.

    `emitters` are all that the model has.
    """
    bins, scores = folder.bins, []
    if not others:
        return []
    weights = bins.counts / np.maximum(counts_of(folder, emitters).listed, 1e-30) ** 2

    def sums(values: Array) -> Array:
        return np.bincount(bins.plane, values, folder.instrument.plane_count)

    own = counts_of(folder, [with_norm(source, 1.0)]).listed
    information = sums(weights * own**2)
    for other in others:
        image = counts_of(folder, [with_norm(other, 1.0)]).listed
        # A plane with a handful of photons makes any two images look alike.
        product = information * sums(weights * image**2) * (1 + (30 / np.maximum(sums(bins.counts), 1)) ** 4)
        scores.append(np.divide(sums(weights * own * image) ** 2, product, 0 * product, where=product > 0).max())
    return [others[row] for row in np.argsort(scores)[::-1] if scores[row] > _OVERLAP]
