"""Joins the tiles' candidates into one list, and deals it out again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from gammalike.likelihood.sparse.pixels import CELL_ORDER, centres_of
from gammalike.models.model import Model
from gammalike.models.sources import Source
from gammalike.search.sky.pieces import Piece
from gammalike.search.sky.tile_search import Measuring
from gammalike.search.sky.tiles import Tile
from gammalike.sky.directions import named_axes, separation, to_vector
from gammalike.sky.values import Array

# In the widths of two images, summed.
_NEIGHBOURING = 6.0
# How far beyond a tile's margin sources are modelled, in reaches of the test source.
_WINGS = 3.0


class Candidate(NamedTuple):
    source: Source
    ts_search: float
    width: float
    owned: bool
    tile: int


def merged(tiles: Sequence[Tile], pieces: Sequence[Piece]) -> list[Candidate]:
    """Each source once. Two tiles can each place a source on their border in itself, or each in the other."""
    listed = [
        Candidate(
            Model.from_record(one["source"]).sources[0], one["ts_search"], one["width"], one["owned"], tile.number
        )
        for tile, piece in zip(tiles, pieces, strict=True)
        for one in piece["candidates"]
    ]
    listed.sort(key=lambda one: (not one.owned, -one.ts_search, one.source.name))
    vectors, kept = directions(listed), np.zeros(len(listed), bool)
    tree = KDTree(vectors)
    for number, one in enumerate(listed):
        kept[number] = not any(
            kept[other]
            and listed[other].tile != one.tile
            and separation(vectors[other], vectors[number]) < listed[other].width
            for other in tree.query_ball_point(vectors[number], math.radians(one.width))
        )
    return [one for one, keep in zip(listed, kept, strict=True) if keep]


def worth_measuring(candidates: list[Candidate], threshold: float) -> list[Candidate]:
    """Those above the threshold, and those that may get there once a neighbour has been dropped."""
    vectors, widths = directions(candidates), np.array([one.width for one in candidates])
    return [
        one
        for one, vector in zip(candidates, vectors, strict=True)
        if one.ts_search >= threshold or (separation(vectors, vector) < _NEIGHBOURING * (widths + one.width)).sum() > 1
    ]


def measuring_task(
    tile: Tile, candidates: list[Candidate], vectors: Array, threshold: float, norms: dict[str, float], reach: float
) -> Measuring:
    """`vectors` are the candidates' directions."""
    centre = to_vector(tile.glon, tile.glat) @ named_axes("galactic")
    radius = separation(centres_of(CELL_ORDER, tile.cells), centre).max() + _WINGS * reach
    near = np.flatnonzero(separation(vectors, centre) < radius).tolist()
    inside = tile.holds(vectors[near]) | np.array([candidates[i].tile == tile.number for i in near], bool)
    free, fixed = (
        [candidates[i].source for i, own in zip(near, inside, strict=True) if own == wanted] for wanted in (True, False)
    )
    own = [candidates[i].source.name for i in near if candidates[i].tile == tile.number]
    return Measuring(tile, threshold, norms, own, free, fixed)


def directions(candidates: Sequence[Candidate]) -> Array:
    return np.array([one.source.shape.vector for one in candidates]).reshape(-1, 3)
