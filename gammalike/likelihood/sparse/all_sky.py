"""Photons from the whole sky, with the response and the diffuse emission that go with them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gammalike.likelihood.component import Component
from gammalike.likelihood.instrument import Instrument
from gammalike.likelihood.sparse.pixels import CELL_ORDER, PHOTON_ORDER, order_within, parents, pixel_area, pixel_count
from gammalike.sky.values import Array

GRADES = 3
"""How surely a photon is a gamma ray and not a charged particle, from 0 up. It does not change the response."""

# How many bins span the core of each plane's PSF. Binning then widens it by under half a per cent.
_PER_CORE = 8.0


def bin_orders(instrument: Instrument) -> Array:
    """Of the pixels in which each plane's photons are counted."""
    return np.asarray(order_within(np.sqrt(instrument.psf.core) / _PER_CORE, CELL_ORDER, PHOTON_ORDER))


class DiffuseMaps(NamedTuple):
    """One background. Plane p expects `factors[p] * maps[rows[p]]` photons in each pixel, spread evenly over it."""

    maps: Array
    rows: Array
    factors: Array
    mix: Array
    """(planes, grades): the share of each."""
    gamma_rays_only: bool

    def summed(self) -> DiffuseMaps:
        """With all its planes as one."""
        image = np.bincount(self.rows, self.factors, len(self.maps)).astype(np.float32) @ self.maps
        return self._replace(maps=image[None], rows=np.zeros(1, int), factors=np.ones(1))

    @property
    def order(self) -> int:
        return (self.maps.shape[1] // 12).bit_length() // 2

    def density(self, planes: Array, pixels: Array) -> Array:
        """Per steradian, at pixels of the photons' order."""
        photons = self.maps[self.rows[planes], parents(pixels, PHOTON_ORDER, self.order)]
        return np.asarray(self.factors[planes] * photons / pixel_area(self.order))

    def totals(self, pixels: Array, order: int = CELL_ORDER) -> Array:
        """In each plane, over some pixels of any order."""
        if order > self.order:
            shares = np.bincount(parents(pixels, order, self.order), minlength=self.maps.shape[1])
            sums = self.maps @ shares / 4 ** (order - self.order)
        else:
            sums = self.maps.reshape(len(self.maps), pixel_count(order), -1)[:, pixels].sum(axis=(1, 2), dtype=float)
        return np.asarray(self.factors * sums[self.rows])


@dataclass(frozen=True, eq=False, repr=False)
class AllSky:
    """What `load_sky` and `simulate_sky` return, and `search_sky` takes."""

    components: tuple[Component, ...]
    """On the cells, with no counts. Their energy bins, numbered in one run, are the planes."""
    diffuse: Mapping[str, DiffuseMaps]
    pixels: Array
    """Of each photon, in rising order."""
    planes: Array
    grades: Array
    gamma_mix: Array
    """(planes, grades): the shares of gamma rays."""
    catalogues: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    """The names of those that it was read from."""

    @cached_property
    def instrument(self) -> Instrument:
        instrument = Instrument(self.components)
        instrument.pixel_areas = pixel_area(bin_orders(instrument))
        return instrument

    @property
    def energy_range(self) -> tuple[float, float]:
        edges = np.concatenate([component.energy_edges for component in self.components])
        return float(edges.min()), float(edges.max())

    @property
    def live(self) -> Array:
        """(planes, cells): where there is exposure."""
        return np.vstack([view.weights > 0 for view in self.instrument.views])

    def with_photons(self, pixels: Array, planes: Array, grades: Array) -> Self:
        """With these in place of its own, but for any in a cell with no exposure."""
        kept = np.flatnonzero(self.live[planes, parents(pixels, PHOTON_ORDER, CELL_ORDER)])
        order = kept[np.lexsort([grades[kept], planes[kept], pixels[kept]])]
        return self.changed(
            pixels=pixels[order].astype(np.int64),
            planes=planes[order].astype(np.int16),
            grades=grades[order].astype(np.int8),
        )

    def changed(self, **fields: Any) -> Self:
        changed = replace(self, **fields)
        vars(changed)["instrument"] = self.instrument
        return changed

    @cached_property
    def cell_starts(self) -> Array:
        """Where each cell's photons begin, and then where the last one's end."""
        firsts = np.arange(pixel_count(CELL_ORDER) + 1) << 2 * (PHOTON_ORDER - CELL_ORDER)
        return np.searchsorted(self.pixels, firsts)

    def digest(self, *, photons: bool = True) -> str:
        """Changes with anything that a search depends on."""
        arrays = [self.instrument.psf.density, self.instrument.rule.energies, *self.instrument.rule.shares]
        arrays += [view.pixel_exposure for view in self.instrument.views]
        arrays += (
            [array for one in self.diffuse.values() for array in one]
            + [self.gamma_mix]
            + [self.pixels, self.planes, self.grades] * photons
        )
        digest = hashlib.sha256(repr(list(self.diffuse)).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        # A worker makes the instrument faster than it could be sent.
        return {key: value for key, value in vars(self).items() if key != "instrument"}

    def __repr__(self) -> str:
        (low, high), names = self.energy_range, ", ".join(one.name for one in self.components if one.name)
        parts = f" in {names}" if names else ""
        return (
            f"The whole sky: {len(self.pixels):,} photons from {low:.6g} to {high:.6g} MeV{parts}, "
            f"with the backgrounds {', '.join(self.diffuse)}"
        )
