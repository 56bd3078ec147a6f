"""Emitters taken on their own, and which of them overlap."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from gammalike.likelihood.design import Design
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.sources import Emitter, Source
from gammalike.sky.values import Array

# The squared correlation of two images from which refitting one matters to the other.
_OVERLAP = 0.003


def unlinked(emitters: Sequence[Emitter]) -> Model:
    """A model of these alone, at their present values."""
    return Model(
        one.with_parameters({key: Parameter(p.value) for key, p in one.parameters.items()}) for one in emitters
    )


def with_norm[E: Emitter](emitter: E, value: float) -> E:
    return cast(E, emitter.with_parameters({next(iter(emitter.parameters)): Parameter(value)}))


def overlapping(design: Design, source: Source, others: Sequence[Source]) -> list[Source]:
    """Those of the `others` whose images overlap the source's at some energy that has photons, most first."""
    instrument, bins = design.instrument, design.bins

    def squared_widths(one: Source) -> Array:
        profiles = instrument.profiles(one.shape)
        return np.asarray(profiles.core + profiles.rim**2 / 2 + instrument.pixel_areas / 4)

    # A plane with a handful of photons cannot tell any two images apart, but says little of either.
    photons = design.remembered("photons", lambda: np.bincount(bins.plane, bins.counts, instrument.plane_count))
    trust, own, scores = 1 / (1 + (30 / np.maximum(photons, 1)) ** 4), squared_widths(source), []
    for other in others:
        widths, apart = squared_widths(other), np.sum((other.shape.vector - source.shape.vector) ** 2)
        # The correlation of two King functions.
        correlation = 2 * np.sqrt(own * widths) / (own + widths) * (1 + apart / (1.3 * (own + widths))) ** -2
        scores.append((trust * correlation**2).max())
    return [others[row] for row in np.argsort(scores)[::-1] if scores[row] > _OVERLAP]
