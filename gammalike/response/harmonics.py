"""Spreads an image of the whole sky by the PSF, with spherical harmonics."""

import math
from functools import cached_property

import numpy as np

from gammalike.response.radial import NODES
from gammalike.sky.healpix_grid import HealpixGrid, healpy
from gammalike.sky.values import Array

# Rings of the PSF are cut at every so many nodes.
_RING = 8


class Sphere:
    """As a `Lattice`, for a HEALPix grid with every pixel. Its nodes are the pixels' centres."""

    def __init__(self, grid: HealpixGrid) -> None:
        self.spacing, self.vectors, self._nside = grid.pixel_size, grid.centres, grid.nside
        self._to_ring = healpy().nest2ring(grid.nside, grid.pixels) if grid.nested else grid.pixels
        self._highest = 2 * grid.nside

    @cached_property
    def _passing(self) -> Array:
        """(multipoles, rings): what each ring of a PSF passes."""
        edges = np.minimum(NODES[::_RING], 4)
        return np.polynomial.legendre.legvander(1 - (edges[1:] + edges[:-1]) / 4, self._highest).T

    def transform(self, values: Array, blur: float = 0.0) -> tuple[Array, Array, float]:
        rings = np.empty(len(values))
        rings[self._to_ring] = values
        return values, healpy().map2alm(rings, lmax=self._highest, iter=0), math.radians(blur)

    def spread(self, transform: tuple[Array, Array, float], enclosed: Array) -> Array:
        (values, terms, blur), multipoles = transform, np.arange(self._highest + 1)
        # The sampling's blur stands for the mean over a pixel, and only the rest of it is undone.
        excess = max(blur**2 - math.radians(self.spacing) ** 2 / 12, 0)
        response = self._passing @ np.diff(enclosed[::_RING]) * np.exp(excess * multipoles**2 / 2)
        # Finer detail gets the response of the last multipole. Dropping it would make a bright ridge ring.
        change = healpy().alm2map(healpy().almxfl(terms, response - response[-1]), self._nside)
        return np.asarray(response[-1] * values + change[self._to_ring])
