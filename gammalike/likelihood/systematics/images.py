"""The error of a bright source's image, as modes that change its width, its shape and its place."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from gammalike.likelihood.bins import Rows
from gammalike.likelihood.component import scales_of
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.footprints import Split, fold
from gammalike.likelihood.lattice import Lattice
from gammalike.likelihood.pixel_integrals import Pixels
from gammalike.models.sources import Source
from gammalike.response.radial import NODES
from gammalike.sky.directions import axes_at
from gammalike.sky.values import Array

WIDTH_ERROR = 0.05
"""The share by which the LAT's PSF may be wider or narrower than its tables."""
POINTING_ERROR = 0.005
"""In degrees along each axis."""
# The like errors of the balance between its core and tail, and of its roundness.
_TAIL_ERROR, _STRETCH_ERROR = 0.04, 0.04
# Each error also has a slope in ln E, and the width a bend, which are this share of the one before.
_BY_ENERGY = 0.7
# The modes reach to where this share of the image is held, but no further than so many radians.
_CONTAINED, _FARTHEST = 0.95, math.radians(2.5)
SHAPE, PLACE = slice(0, 9), slice(9, 13)
"""The two groups of modes. The place's are two that are the same at all energies, and then their slopes."""


class ImageModes:
    """On some rows. They are made from the source as it is, and stay so if a later fit changes it."""

    def __init__(self, data: Dataset, source: Source, information: Array) -> None:
        """`information` is Σ n·(the source's share)² in each plane."""
        instrument, rule = data.instrument, data.instrument.rule
        self.source, self._instrument, self._axes = source, instrument, axes_at(source.shape.vector)
        photons = source.spectrum(rule.energies) * instrument.exposure_at(self._axes[:1])[0] * rule.widths
        self._coefficients = rule.coefficients(photons * scales_of(source.name, data.components, rule.spans))
        self._enclosed = instrument.psf.enclosed.reshape(len(NODES), instrument.plane_count, -1).mean(axis=2).T.copy()
        halves, ends = (NODES[np.argmax(self._enclosed > share, axis=1)] for share in (0.5, _CONTAINED))
        self._cuts = np.minimum(ends + 4 * instrument.pixel_areas, _FARTHEST**2) * (halves < (_FARTHEST / 2) ** 2)

        weights, logs = information * (self._cuts > 0) + 1e-30, np.log(rule.centres)
        logs = logs - np.average(logs, weights=weights)
        self._slopes = np.clip(logs / max(math.sqrt(np.average(logs**2, weights=weights)), 0.5), -3, 3)
        # A catalogue's position is about as well measured as ours.
        statistical = math.sqrt(1 / (weights @ (1 / (halves + instrument.pixel_areas / 6))))
        self._shift = math.hypot(math.radians(POINTING_ERROR), min(1.5 * statistical, math.radians(0.02)))
        self.amplitudes = np.ones(PLACE.stop)
        """Over the nominal ones. A mode with 0 is left out."""
        window, _, _ = self._window()
        rows, values = self._modes(window)
        self.totals = values @ window.counts[rows]
        self._rows, self._values = self._modes(data.bins)

    def _window(self) -> tuple[Rows, Array, Array]:
        """All bins that the modes reach, with their weights as counts; and each one's component and pixel."""
        instrument, parts = self._instrument, []
        for number, (view, first) in enumerate(zip(instrument.views, instrument.first_pixels, strict=True)):
            squares = 2 - 2 * self._axes[0] @ view.geometry[:3]
            near = view.z_sorted[squares[view.z_sorted] < self._cuts.max()]
            plane, place = np.nonzero((squares[near] < self._cuts[view.planes, None]) & (view.weights[:, near] > 0))
            pixel = near[place]
            parts.append(
                (plane + view.planes.start, pixel + first, view.weights[plane, pixel], 0 * pixel + number, pixel)
            )
        plane, column, weights, owners, pixel = map(np.concatenate, zip(*parts, strict=True))
        pixels = Pixels(instrument.geometry, instrument.corners, column.astype(np.uint32))
        return Rows(pixels, plane, weights, instrument.plane_count), owners, pixel

    def _modes(self, rows: Rows) -> tuple[Array, Array]:
        """The rows that they reach, and their (modes, those rows) counts."""
        instrument, chosen = self._instrument, self.amplitudes > 0
        if not rows.size:
            return np.zeros(0, int), np.zeros((chosen.sum(), 0))
        profiles = instrument.profiles(self.source.shape)
        runs, values = fold(rows, Lattice.none(rows.starts), profiles, Split.within(profiles, self._cuts), self._axes)
        plane, sizes = runs[:, 0].repeat(runs[:, 2]), runs[:, 2]
        reached = np.arange(len(plane)) + (runs[:, 1] - sizes.cumsum() + sizes).repeat(sizes)
        image, eastward, northward = np.einsum("oji,ij->oi", values, self._coefficients[plane])
        east, north = self._axes[1:] @ rows.pixels.geometry[:3, rows.pixels.column[reached]]
        squares = east**2 + north**2 + instrument.pixel_areas[plane] / 6
        taper = np.clip(3 * (1 - (east**2 + north**2) / self._cuts[plane].clip(1e-30)), 0, 1)
        held = self._enclosed[plane, np.searchsorted(NODES, squares).clip(max=len(NODES) - 1)]

        # These are the derivatives of a King function of index 2, which holds this share within each radius.
        width = image * WIDTH_ERROR * (4 * held - 2)
        tail = image * _TAIL_ERROR * (12 * held * (held - 1) + 2)
        stretch = image * _STRETCH_ERROR * 4 * held / squares
        shapes = np.array([width, tail, stretch * (east**2 - north**2), stretch * 2 * east * north])
        shifts, slope = self._shift * np.array([eastward, northward]), _BY_ENERGY * self._slopes[plane]
        bend = width * _BY_ENERGY**2 * (np.abs(self._slopes[plane]) - 0.8) / 0.6
        modes = np.vstack([shapes, shapes * slope, bend, shifts, shifts * slope])
        return reached, modes[chosen] * self.amplitudes[chosen, None] * taper

    @property
    def size(self) -> int:
        return len(self._values)

    @property
    def fingerprint(self) -> tuple:
        return self.source.fingerprint, self.amplitudes.tobytes()

    @property
    def nbytes(self) -> int:
        return self._values.nbytes + self._enclosed.nbytes

    def scaled(self, amplitudes: Array) -> Self:
        """From the nominal modes."""
        changed, chosen = copy.copy(self), amplitudes > 0
        changed.amplitudes, changed.totals = amplitudes, (self.totals * amplitudes)[chosen]
        changed._values = self._values[chosen] * amplitudes[chosen, None]
        return changed

    def on(self, rows: Rows, counts: Array | None = None) -> Self:
        moved = copy.copy(self)
        moved._rows, moved._values = self._modes(rows)
        return moved

    def add(self, shifts: Array, rows: Array) -> None:
        rows[self._rows] += shifts @ self._values

    def project(self, values: Array) -> Array:
        return np.asarray(self._values @ values[self._rows])

    def gram(self, weights: Array) -> Array:
        return np.asarray(self._values * weights[self._rows] @ self._values.T)

    def add_to_cubes(self, shifts: Array, cubes: Sequence[Array]) -> None:
        window, owners, pixel = self._window()
        rows, values = self._modes(window)
        for number, (view, cube) in enumerate(zip(self._instrument.views, cubes, strict=True)):
            own = owners[rows] == number
            cube[window.plane[rows[own]] - view.planes.start, pixel[rows[own]]] += shifts @ values[:, own]
