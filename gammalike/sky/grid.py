"""What every pixel grid offers, whatever its projection."""

from abc import ABC, abstractmethod
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from astropy.coordinates import SkyCoord

from gammalike.errors import InputError
from gammalike.sky.directions import to_skycoord
from gammalike.sky.values import Array

MAX_PIXELS = 50_000_000


def require_manageable(pixels: int) -> None:
    if not 0 < pixels <= MAX_PIXELS:
        raise InputError(f"A grid must have between 1 and {MAX_PIXELS:,} pixels, not {pixels:,}.")


class Grid(ABC):
    """Pixels on the sphere, numbered from 0 in the order of the flattened map."""

    shape: tuple[int, ...]
    frame: str
    """Either "galactic", or "icrs" for any other."""

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    @abstractmethod
    def centres(self) -> Array:
        """(pixels, 3) unit vectors; NaN for pixels that are not on the sky."""

    @property
    @abstractmethod
    def outlines(self) -> Array:
        """(pixels, 4·k, 3) unit vectors round each pixel, k to a side from a corner on. Side i faces neighbour i."""

    @property
    @abstractmethod
    def neighbours(self) -> Array:
        """(pixels, 8) pixel numbers: across the four sides, then the four corners; -1 for none."""

    @property
    @abstractmethod
    def z_order(self) -> Array:
        """A code for each pixel, such that those with equal `code >> 2k` form a compact patch."""

    @abstractmethod
    def locate(self, vectors: Array) -> Array:
        """The pixel that holds each direction, or -1."""

    @abstractmethod
    def interpolation(self, vectors: Array) -> tuple[Array, Array]:
        """(n, 4) pixels and weights for bilinear interpolation. Beyond the edge, the edge's values."""

    @abstractmethod
    def covering(self, vectors: Array) -> Self:
        """This grid, grown until it holds the given directions."""

    @cached_property
    def on_sky(self) -> Array:
        """False for the pixels of an all-sky projection that lie partly or wholly off the sphere."""
        return np.asarray(np.isfinite(self.outlines.sum(axis=(1, 2)) + self.centres.sum(axis=1)))

    @cached_property
    def signed_triangles(self) -> Array:
        """Solid angles of the triangles that fan out from each pixel's first corner; negative if clockwise."""
        first, *others = self.outlines.transpose(1, 0, 2)
        return np.array([_triangle(first, second, third) for second, third in pairwise(others)])

    @cached_property
    def solid_angles(self) -> Array:
        """In steradians; 0 off the sky."""
        return np.where(self.on_sky, np.abs(self.signed_triangles.sum(axis=0)), 0.0)

    @cached_property
    def pixel_size(self) -> float:
        """The side of a square of the mean pixel's area, in degrees."""
        return float(np.degrees(np.sqrt(self.solid_angles[self.on_sky].mean())))

    @property
    def coordinates(self) -> SkyCoord:
        """The pixel centres, in the shape of a map."""
        return to_skycoord(self.centres.reshape(*self.shape, 3))


def _triangle(a: Array, b: Array, c: Array) -> Array:
    volume = np.einsum("ij,ij->i", a, np.cross(b - a, c - a))
    return np.asarray(2 * np.arctan2(volume, 1 + np.einsum("ij,ij->i", a, b + c) + np.einsum("ij,ij->i", b, c)))
