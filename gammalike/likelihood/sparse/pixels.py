"""Nested Galactic HEALPix pixels, by their order."""

import math
from typing import Any

import numpy as np

from gammalike.sky.directions import named_axes
from gammalike.sky.healpix_grid import HealpixGrid, healpy
from gammalike.sky.values import Array

CELL_ORDER, PHOTON_ORDER = 5, 14


def pixel_count(order: int) -> int:
    return 12 << 2 * order


def pixel_area(order: Any) -> Any:
    return math.pi / 3 / 4.0**order


def order_within(side: Any, lowest: int, highest: int) -> Any:
    """The coarsest order whose pixels are at most `side` radians wide, within limits."""
    return np.clip(np.ceil(np.log2(math.sqrt(pixel_area(0)) / side)), lowest, highest).astype(int)


def grid_of(order: int, pixels: Array | None = None) -> HealpixGrid:
    return HealpixGrid(1 << order, frame="galactic", nested=True, pixels=pixels)


def centres_of(order: Any, pixels: Array) -> Array:
    return np.column_stack(healpy().pix2vec(1 << order, pixels, nest=True)) @ named_axes("galactic")


def pixels_at(order: int, vectors: Array) -> Array:
    return np.asarray(healpy().vec2pix(1 << order, *named_axes("galactic") @ vectors.T, nest=True))


def pixels_round(order: int, vector: Array, radius: float) -> Array:
    """All that a circle of `radius` degrees touches."""
    own = named_axes("galactic") @ vector
    return np.asarray(healpy().query_disc(1 << order, own, math.radians(radius), inclusive=True, nest=True))


def parents(pixels: Array, order: int, coarser: Any) -> Array:
    return np.asarray(pixels >> 2 * (order - coarser))


def children(pixels: Array, order: int, finer: int) -> Array:
    shift = 2 * (finer - order)
    return ((pixels.astype(np.int64)[:, None] << shift) + np.arange(1 << shift)).ravel()
