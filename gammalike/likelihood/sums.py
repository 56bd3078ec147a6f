"""The counts of emitters whose parameters are held."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from gammalike.likelihood.design import Counts, Design
from gammalike.likelihood.jacobian import Part, add_parts
from gammalike.likelihood.logarithm import log_term
from gammalike.likelihood.terms import fixed_term
from gammalike.models.sources import Emitter
from gammalike.parallel import thread_map
from gammalike.sky.values import Array

# A sum of so many is remembered.
_MANY = 12


def parts_of(design: Design, emitters: Sequence[Emitter]) -> list[Part]:
    def part(emitter: Emitter) -> Part:
        return fixed_term(design, emitter).counts([parameter.value for parameter in emitter.parameters.values()])

    return list((thread_map if design.is_large and len(emitters) >= _MANY else map)(part, emitters))


def counts_of(design: Design, emitters: Sequence[Emitter]) -> Counts:
    """Of these emitters together. The caller must not change the arrays."""

    def summed() -> Counts:
        counts = Counts(np.zeros(design.lattice.size), np.zeros(design.instrument.plane_count))
        for first in range(0, len(emitters), 2 * _MANY):
            for _, footprint, _, coefficients in parts_of(design, emitters[first : first + 2 * _MANY]):
                footprint.add(0, coefficients, counts.sites)
                counts.totals[:] += (footprint.totals[0] * coefficients).sum(axis=1)
        return counts

    if len(emitters) < _MANY:
        return summed()
    return design.remembered(("sum", *(emitter.fingerprint for emitter in emitters)), summed)


def rest_of(design: Design, expected: Array, emitters: Sequence[Emitter], total: float) -> Counts:
    """A model's counts less those of some of its emitters. Only the sum of the totals has a meaning."""
    sites, totals = np.zeros(design.lattice.size), np.zeros(design.instrument.plane_count)
    sites[: len(expected)] = expected
    negative = [part._replace(coefficients=-part.coefficients) for part in parts_of(design, emitters)]
    totals[0] = total + add_parts(negative, sites)
    if len(sites) == len(expected):
        # What is left of a rounding error must not make a photon possible.
        sites[np.abs(sites) < 1e-12 * expected] = 0
    return Counts(sites, totals)


def listed_counts(design: Design, emitters: Sequence[Emitter]) -> Array:
    """In the rows."""
    return design.in_rows(counts_of(design, emitters))


def plane_totals(design: Design, emitters: Sequence[Emitter]) -> Array:
    """Their weighted photons in each plane."""
    totals = ((part.footprint.totals[0] * part.coefficients).sum(axis=1) for part in parts_of(design, emitters))
    return sum(totals, np.zeros(design.instrument.plane_count))


def plane_information(design: Design, own: Array) -> Array:
    """Roughly the square of a point source's signal-to-noise ratio in each plane, where it has these photons."""
    instrument, bins = design.instrument, design.bins
    photons = design.remembered("photons", lambda: np.bincount(bins.plane, bins.counts, instrument.plane_count))
    areas = np.concatenate([view.areas for view in instrument.views]).clip(1e-300)
    under = photons / areas * (4 * np.pi * instrument.psf.core + instrument.pixel_areas)
    return np.asarray(own.clip(0) ** 2 / (own.clip(0) + under + 1e-30))


def plane_logarithms(design: Design, expected: Array) -> Array:
    """Σ n·ln λ in each plane."""
    counts, spans = design.bins.counts, (slice(*ends) for ends in pairwise(design.bins.starts))
    return np.array([log_term(counts[span], np.maximum(expected[span], 1e-30))[0] for span in spans])


def photons_of(design: Design, emitter: Emitter) -> float:
    """Weighted, over all bins."""
    return parts_of(design, [emitter])[0].total
