"""The weighted sum of a compact profile over a map, from the edges near each position."""

import math

import numpy as np

from gammalike.likelihood.maps.targets import Nearby
from gammalike.likelihood.pixel_integrals import (
    EDGE_SAMPLES,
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
from gammalike.response.radial import Profiles, interval
from gammalike.sky.values import Array

# Moves a position off any edge or corner that it may sit on exactly.
_ASIDE = (3.1e-11, 5.9e-11, 2.3e-11)


@kernel
def subtract_totals(
    vectors: Array,
    photons: Array,
    homes: Array,
    weights: Array,
    edges: Edges,
    near: Nearby,
    profiles: Profiles,
    first_plane: int,
    reach: float,
    out: Array,
) -> None:
    """Subtract from out[position], for the positions of `near`, Σ photons × weight × profile over one component.

    That is the weight at the position times the profile's integral, corrected by what crosses each
    edge within `reach`. Planes with no photons are thereby left out.
    """
    planes = edges.step.shape[1]
    samples, amounts = np.empty((EDGE_SAMPLES, 3)), np.empty(planes)
    core = profiles.core[first_plane : first_plane + planes].min()
    for block in range(len(near.blocks) - 1):
        listed = near.items[near.starts[block] : near.starts[block + 1]]
        for target in range(near.blocks[block], near.blocks[block + 1]):
            source = plus(row_of(vectors, target), 1.0, _ASIDE)
            for plane in range(planes):
                amounts[plane] = photons[target, plane] * profiles.enclosed[-1, first_plane + plane]
            total = 0.0
            if len(listed):
                total = _weight_at(source, edges, listed, amounts)
            elif homes[target] >= 0:
                for plane in range(planes):
                    total += amounts[plane] * weights[min(plane, len(weights) - 1), homes[target]]
            for edge in listed:
                start, end = row_of(edges.ends[edge], 0), row_of(edges.ends[edge], 1)
                to_start, to_end, chord = plus(start, -1.0, source), plus(end, -1.0, source), plus(end, -1.0, start)
                middle = plus(to_start, 0.5, chord)
                if math.sqrt(dot(middle, middle)) > reach + math.sqrt(dot(chord, chord)) / 2:
                    continue
                across = dot(to_start, to_end) - dot(to_start, source) * dot(to_end, source)
                turns = -math.atan2(dot(source, cross(to_start, to_end)), across) / (2 * np.pi)
                for k in range(sample_edge(source, start, end, core, profiles.rim, samples)):
                    x, _, sweep = row_of(samples, k)
                    node, along = interval(x)
                    turns += sweep / (2 * np.pi * (4 - x))
                    for plane in range(planes):
                        term = stokes_term(profiles, first_plane + plane, x, node, along)
                        total += sweep * term * photons[target, plane] * edges.step[edge, plane]
                total += turns * _weighted(edges.step, edge, amounts)
            out[target] -= total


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
