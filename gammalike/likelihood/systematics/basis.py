"""Smooth functions of position and energy over a field, as its instrument sees them."""

import copy
import math
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.special import j0

from gammalike.likelihood.bins import Bins, Rows
from gammalike.likelihood.lattice import latitude_longitude, tight_frame
from gammalike.likelihood.systematics.prior import ORDERS, ErrorPrior, energy_functions
from gammalike.likelihood.systematics.waves import Series, Waves, wave_products
from gammalike.response.radial import NODES, Profiles
from gammalike.sky.values import Array

MOST_MODES = 1000
# In degrees: half of the shortest wavelength, and the most by which the box exceeds the field on each side.
_FINEST, _MOST_PADDING = 0.25, 1.5
_PADDING, _MOST_WAVES, _NODES_PER_WAVE = 0.2, 90, 3
# In ln E.
_BAND = 0.8
# Modes are ranked by their signal-to-noise ratio squared under these priors, and left out below this.
_GENEROUS, _LEAST_SIGNAL = [ErrorPrior(0.2, scale, 0.75, 0.1, 0.05) for scale in (0.3, 1.0, 3.0)], 0.1


class Basis:
    """Each mode is a wave that is smoothed by the PSF, times a function of energy.

    Planes of like energy and PSF form a band. A mode is constant over each node of a band's image, which is a *site*.
    So sums over rows become small cosine transforms.
    """

    def __init__(self, bins: Bins) -> None:
        instrument = bins.instrument
        views = zip(instrument.views, instrument.first_pixels, strict=True)
        used = np.unique(np.concatenate([first + np.flatnonzero(view.used) for view, first in views]))
        self._frame = tight_frame(instrument.geometry, used)
        angles = self._angles(instrument.geometry[:3, used])
        extent = np.ptp(angles, axis=1) + max(view.grid.pixel_size for view in instrument.views)
        self._padding = np.minimum(_PADDING * extent, _MOST_PADDING)
        self._box = extent + 2 * self._padding
        self._origin = (angles.min(axis=1) + angles.max(axis=1) - self._box) / 2

        logs, widths = np.log(instrument.rule.centres), np.degrees(np.sqrt(instrument.psf.core))
        keys = np.round([logs / _BAND, 1.5 * np.log2(np.maximum(widths, 0.1 * _FINEST))])
        self.band = np.unique(keys, axis=1, return_inverse=True)[1].ravel()
        """Of each plane."""
        self._plane_photons = np.bincount(bins.plane, bins.counts, instrument.plane_count) + 1e-3
        photons = np.bincount(self.band, self._plane_photons)
        energy = energy_functions(np.bincount(self.band, self._plane_photons * logs) / photons, photons)

        shape = np.minimum(self._box / _FINEST, _MOST_WAVES).astype(int) + 1
        order, down, across = np.indices((len(energy), *shape)).reshape(3, -1)
        self.order, self.waves = order, Waves(down, across, np.empty((len(order), 0)))
        factors = self.smoothed(instrument.psf, down, across) * energy[order]
        self.waves = self.waves._replace(factors=factors)
        self.information = factors**2 @ photons / np.where(down, 2, 1) / np.where(across, 2, 1)
        """Of each mode, if the photons were spread evenly."""
        signals = np.max([self.variances(prior) for prior in _GENEROUS], axis=0) * self.information
        ranked = np.argsort(-signals, kind="stable")[:MOST_MODES]
        self._keep(np.sort(ranked[(signals[ranked] > _LEAST_SIGNAL) | (ranked == ranked[0])]))
        self.shape = np.maximum(_NODES_PER_WAVE * np.array(self._counts), 24)
        """Of a band's image."""
        self.site_count = len(photons) * int(self.shape.prod())
        self._middles = [np.pi * (np.arange(nodes) + 0.5) / nodes for nodes in self.shape]
        self._cosines = [
            np.cos(np.outer(*pair)) for pair in zip(self._middles, map(np.arange, self._counts), strict=True)
        ]

    def _keep(self, chosen: Array) -> None:
        self.order, self.information = self.order[chosen], self.information[chosen]
        self.waves = Waves(*(np.ascontiguousarray(one[chosen]) for one in self.waves))
        self.size = len(self.order)
        self._orders = [slice(*ends) for ends in pairwise(np.searchsorted(self.order, np.arange(ORDERS + 1)))]
        self._counts = int(self.waves.down.max()) + 1, int(self.waves.across.max()) + 1

    def subset(self, chosen: Array) -> Self:
        """With some of its modes, and the same sites."""
        part = copy.copy(self)
        part._keep(chosen)
        return part

    @property
    def nbytes(self) -> int:
        return self.waves.factors.nbytes

    def _angles(self, centres: Array) -> Array:
        return np.degrees(latitude_longitude(self._frame @ centres))

    def _wavenumbers(self, down: Array, across: Array) -> Array:
        """In radians per degree."""
        return np.asarray(np.pi * np.hypot(down / self._box[0], across / self._box[1]))

    def variances(self, prior: ErrorPrior) -> Array:
        """Of each mode's coefficient."""
        return prior.variances(self._wavenumbers(self.waves.down, self.waves.across), self.order)

    def _scales(self, down: Array, across: Array) -> Array:
        """They make the waves orthonormal over the box."""
        return np.asarray(np.sqrt(np.where(down, 2, 1) * np.where(across, 2, 1) / self._box.prod()))

    def smoothed(self, profiles: Profiles, down: Array, across: Array) -> Array:
        """(waves, bands): the amplitude of each orthonormal wave after a convolution with these profiles."""
        wavenumbers = self._wavenumbers(down, across)
        tabulated, radii = np.linspace(0, 1, 50) ** 2 * (wavenumbers.max() + 1e-9), np.degrees(np.sqrt(NODES[::4]))
        rings = np.diff(profiles.enclosed[::4].reshape(len(radii), -1, profiles.per_plane).mean(axis=2), axis=0)
        shares = (self.band[:, None] == np.arange(self.band.max() + 1)) * self._plane_photons[:, None]
        tables = j0(np.outer(tabulated, (radii[1:] + radii[:-1]) / 2)) @ (rings @ (shares / shares.sum(axis=0)))
        transfer = np.array([np.interp(wavenumbers, tabulated, table) for table in tables.T]).T
        return np.asarray(transfer * self._scales(down, across)[:, None])

    def places(self, centres: Array) -> Array:
        """(2, directions) from (3, directions): where each lies in the box, from 0 to 1."""
        return np.asarray((np.nan_to_num(self._angles(centres)) - self._origin[:, None]) / self._box[:, None])

    def nodes(self, centres: Array) -> Array:
        rows, columns = (self.places(centres).clip(0, 1 - 1e-9) * self.shape[:, None]).astype(np.int64)
        return np.asarray(rows * self.shape[1] + columns)

    def sites(self, rows: Rows) -> Array:
        nodes = self.nodes(rows.pixels.geometry[:3]).take(rows.pixels.column)
        return np.asarray(self.band[rows.plane] * self.shape.prod() + nodes)

    def summed(self, planes: slice, centres: Array, cube: Array) -> Array:
        """On the sites, from one component's (planes, pixels) values."""
        nodes, bands = self.nodes(centres), self.band[planes]
        images = np.zeros((self.band.max() + 1, self.shape.prod()))
        for band in np.unique(bands):
            images[band] = np.bincount(nodes, cube[bands == band].sum(axis=0), images.shape[1])
        return images.ravel()

    def field(self, coefficients: Array) -> Array:
        """On the sites."""
        (down, across, factors), (rows, columns) = self.waves, self._counts
        spectra = np.zeros((rows, columns, factors.shape[1]))
        for span in self._orders:
            spectra[down[span], across[span]] += factors[span] * coefficients[span, None]
        first, second = self._cosines
        along = first[:, :rows] @ np.ascontiguousarray(spectra.transpose(2, 0, 1))
        return np.asarray((along.reshape(-1, columns) @ second[:, :columns].T).ravel())

    def _transform(self, sites: Array, first: Array, second: Array) -> Array:
        """(functions down, functions across, bands), for (nodes, functions) along each axis."""
        across = (sites.reshape(-1, len(second)) @ second).reshape(-1, len(first), second.shape[1])
        return np.ascontiguousarray((first.T @ across).transpose(1, 2, 0))

    def project(self, sites: Array) -> Array:
        """The transpose of `field`."""
        (down, across, factors), (first, second), (rows, columns) = self.waves, self._cosines, self._counts
        spectra = self._transform(sites, first[:, :rows], second[:, :columns])
        return np.asarray((spectra[down, across] * factors).sum(axis=1))

    def _products(self, sites: Array, others: Waves, down: np.ufunc, across: np.ufunc) -> Array:
        """The sum over the sites of these weights times each mode and each other wave, which may have sines."""
        triples = zip((down, across), self._middles, self._counts, strict=True)
        functions = (function(np.outer(angles, np.arange(-count, 2 * count))) for function, angles, count in triples)
        return wave_products(self._transform(sites, *functions), self.waves, others, others is self.waves)

    def gram(self, sites: Array) -> Array:
        """The sum over the sites of these weights times each pair of modes."""
        return self._products(sites, self.waves, np.cos, np.cos)

    def matrix(self, sites: Array) -> Array:
        """(modes, these sites), in single precision."""
        (down, across, factors), (first, second) = self.waves, (one.T.astype(np.float32) for one in self._cosines)
        band, row, column = np.unravel_index(sites, (factors.shape[1], *self.shape))
        first, second, factors = first.take(row, axis=1), second.take(column, axis=1), factors.astype(np.float32)
        matrix = np.empty((self.size, len(sites)), np.float32)
        for mode, values in enumerate(matrix):
            np.multiply(first[down[mode]], second[across[mode]], out=values)
            values *= factors[mode].take(band)
        return matrix

    def overlaps(self, sites: Array, profiles: Profiles, photons: Array) -> Series:
        """Each mode's weighted product with a source that has these photons in each plane."""
        down, across = np.indices(self._counts).reshape(2, -1)
        per_band = np.bincount(self.band, photons)
        factors = self.smoothed(profiles, down, across) * self._scales(down, across)[:, None] * per_band
        telling = np.abs(factors).sum(axis=1) > 0.02 * factors[0].sum()
        counts = int(down[telling].max(initial=0)) + 1, int(across[telling].max(initial=0)) + 1
        kept = (down < counts[0]) & (across < counts[1])
        # Cosines alone mirror the image in the box's sides. Sines take that away, where it would reach the field.
        inside = profiles.enclosed[np.searchsorted(NODES, math.radians(2 * self._padding.min()) ** 2)] @ photons
        kinds = (np.cos,) if inside > 0.98 * photons.sum() else (np.cos, np.sin)
        waves = Waves(down[kept], across[kept], factors[kept] / len(kinds) ** 2)
        blocks = [[self._products(sites, waves, y, x).reshape(-1, *counts) for x in kinds] for y in kinds]
        angles = (np.outer(np.linspace(0, np.pi, 3 * count + 6), np.arange(count)) for count in counts)
        return Series(np.block(blocks), *(np.hstack([kind(one) for kind in kinds]) for one in angles))

    def unsmoothed(self, coefficients: Array, centres: Array) -> Array:
        """A field at the photons' typical energy, before the PSF, at (3, n) directions."""
        (down, across, _), even = self.waves, self.order < 2
        spectrum = np.zeros(self._counts)
        np.add.at(spectrum, (down[even], across[even]), (coefficients * self._scales(down, across))[even])
        pairs = zip(self.places(centres), self._counts, strict=True)
        first, second = (np.cos(np.outer(place, np.pi * np.arange(count))) for place, count in pairs)
        return np.asarray((first @ spectrum * second).sum(axis=1))
