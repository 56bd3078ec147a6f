"""The weighted sum of a compact profile over a map, from the edges near each position."""

import math
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.instrument import View
from gammalike.likelihood.maps.targets import Nearby
from gammalike.likelihood.pixel_integrals import (
    EDGE_SAMPLES,
    GAUSS_2,
    Edges,
    Vector,
    cross,
    dot,
    plus,
    row_of,
    sample_edge,
    stokes_term,
)
from gammalike.parallel import inner, kernel
from gammalike.response.radial import NODES, Profiles, interval
from gammalike.sky.values import Array

# Moves a position off any edge or corner that it may sit on exactly.
_ASIDE = (3.1e-11, 5.9e-11, 2.3e-11)
_CLOSE_EDGE = 2.5


class Outline(NamedTuple):
    """One component's weights, and what is needed to sum a set of profiles over them."""

    edges: Edges
    weights: Array
    first_plane: int
    totals: Array
    """(planes,): each profile's integral; 0 for the crowded planes, which are summed bin by bin."""
    tails: Array
    """(nodes, planes): the part of it outside each node, over 2π sin²(distance)."""
    reach: float
    """The distance beyond which that part is negligible."""

    @classmethod
    def of(cls, view: View, edges: Edges, summed: Array, profiles: Profiles) -> Self:
        enclosed = profiles.enclosed[:, view.planes] * summed
        outside, x = enclosed[-1] - enclosed, NODES.clip(NODES[1], 3.95)
        reach = math.sqrt(x[(np.abs(outside) > 1e-6).any(axis=1)].max(initial=0))
        tails = outside / (2 * np.pi * x * (1 - x / 4))[:, None]
        return cls(edges, view.distinct_weights, view.planes.start, enclosed[-1].copy(), tails, reach)


@kernel
def subtract_totals(
    vectors: Array, photons: Array, homes: Array, outline: Outline, profiles: Profiles, near: Nearby, out: Array
) -> None:
    """Subtract Σ photons × weight × profile over one component from `out`, at the positions of `near`.

    That is the weight at the position times the profile's integral, less what crosses each edge.
    """
    edges, planes = outline.edges, len(outline.totals)
    samples, own, amounts = np.empty((EDGE_SAMPLES, 3)), np.empty(planes), np.empty(planes)
    for block in range(len(near.blocks) - 1):
        listed = near.items[near.starts[block] : near.starts[block + 1]]
        for target in range(near.blocks[block], near.blocks[block + 1]):
            source = plus(row_of(vectors, target), 1.0, _ASIDE)
            for plane in range(planes):
                own[plane] = photons[target, np.uint64(outline.first_plane + plane)]
                amounts[plane] = own[plane] * outline.totals[plane]
            total, beside_edge = 0.0, False
            for edge in listed:
                start, end = row_of(edges.ends[edge], 0), row_of(edges.ends[edge], 1)
                chord = plus(end, -1.0, start)
                middle = plus(plus(start, 0.5, chord), -1.0, source)
                distance, length = math.sqrt(dot(middle, middle)), math.sqrt(dot(chord, chord))
                if distance < _CLOSE_EDGE * length:
                    beside_edge = True
                    total += _close_edge(source, outline, profiles, edge, own, amounts, samples)
                elif distance < outline.reach + length / 2:
                    sweep = dot(source, cross(start, chord)) / 2
                    for place in (-GAUSS_2, GAUSS_2):
                        offset = plus(middle, place, chord)
                        node, along = interval(dot(offset, offset))
                        low, high = outline.tails[node], outline.tails[node + np.uint64(1)]
                        for plane in range(planes):
                            total -= (
                                sweep
                                * (low[plane] + along * (high[plane] - low[plane]))
                                * own[plane]
                                * edges.step[np.uint32(edge), plane]
                            )
            if beside_edge:
                total += _weight_at(source, edges, listed, amounts)
            elif homes[target] >= 0:
                for plane in range(planes):
                    total += amounts[plane] * outline.weights[min(plane, len(outline.weights) - 1), homes[target]]
            out[target] -= total


@inner
def _close_edge(
    source: Vector, outline: Outline, profiles: Profiles, edge: int, photons: Array, amounts: Array, samples: Array
) -> float:
    """Minus what crosses an edge. The tail's integrand is singular here, so the angle it subtends is taken exactly."""
    edges, first = outline.edges, outline.first_plane
    start, end = row_of(edges.ends[edge], 0), row_of(edges.ends[edge], 1)
    to_start, to_end = plus(start, -1.0, source), plus(end, -1.0, source)
    across = dot(to_start, to_end) - dot(to_start, source) * dot(to_end, source)
    total, turns, core = 0.0, -math.atan2(dot(source, cross(to_start, to_end)), across) / (2 * np.pi), 4.0
    for plane in range(len(photons)):
        core = min(core, profiles.core[first + plane])
    for k in range(sample_edge(source, start, end, core, profiles.rim, samples)):
        x, _, sweep = row_of(samples, k)
        node, along = interval(x)
        turns += sweep / (2 * np.pi * (4 - x))
        for plane in range(len(photons)):
            total += (
                sweep * stokes_term(profiles, first + plane, x, node, along) * photons[plane] * edges.step[edge, plane]
            )
    return total + turns * _weighted(edges.step, edge, amounts)


@inner
def _weighted(weights: Array, edge: int, amounts: Array) -> float:
    total = 0.0
    for plane in range(len(amounts)):
        total += weights[edge, plane] * amounts[plane]
    return total


@inner
def _weight_at(source: Vector, edges: Edges, listed: Array, amounts: Array) -> float:
    """Σ amounts × the weight at a position, by walking there from just inside a listed edge.

    A pixel look-up could disagree with the edges about a position that is almost on one.
    """
    nearest, distance = 0, np.inf
    for edge in listed:
        offset = plus(plus(row_of(edges.ends[edge], 0), 1.0, row_of(edges.ends[edge], 1)), -2.0, source)
        if dot(offset, offset) < distance:
            nearest, distance = edge, dot(offset, offset)
    start = row_of(edges.ends[nearest], 0)
    chord = plus(row_of(edges.ends[nearest], 1), -1.0, start)
    inside = plus(plus(start, 0.4871, chord), 1e-5, cross(start, chord))
    path = cross(inside, plus(source, -1.0, inside))
    total = _weighted(edges.inner_weight, nearest, amounts)
    for edge in listed:
        start, end = row_of(edges.ends[edge], 0), row_of(edges.ends[edge], 1)
        if (dot(path, start) > 0) != (dot(path, end) > 0) and dot(start, source) > 0:
            normal = cross(start, plus(end, -1.0, start))
            entered = int(dot(normal, source) > 0) - int(dot(normal, inside) > 0)
            total += entered * _weighted(edges.step, edge, amounts)
    return total
