"""Spreads an image of the sky by the PSF, and sums it over a grid's pixels.

The grid is cut into regions small enough for a flat, equal-area chart. On each, the PSF's middle is applied to a
fine lattice round the region, and its tail to a coarse one that reaches far beyond it, both by FFT.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gammalike.response.radial import NODES
from gammalike.sky.directions import axes_at, separation
from gammalike.sky.grid import Grid
from gammalike.sky.values import Array

# In degrees: the largest region's radius; where the PSF's middle has faded out; and the tail's reach and lattice.
_REGION, _MIDDLE, _TAIL, _COARSE = 16.0, 3.0, 40.0, 0.5
_MOST_NODES = 2000
_FREQUENCIES = 400


class Lattice:
    """Nodes `spacing` degrees apart in Lambert's chart round a region, reaching `margin` beyond its `points`."""

    def __init__(self, axes: Array, points: Array, spacing: float, margin: float, *, tail: bool) -> None:
        from scipy.fft import next_fast_len

        self._tail, local = tail, points @ axes.T
        places = np.degrees(local[..., 1:] * np.sqrt(2 / (1 + local[..., :1]))).reshape(-1, 2).T
        low, extent = places.min(axis=1) - margin, np.ptp(places, axis=1) + 2 * margin
        self.spacing = spacing = max(spacing, extent.max() / _MOST_NODES)
        self.shape = tuple(next_fast_len(math.ceil(side / spacing) + 1, real=True) for side in extent)
        x, y = np.radians(np.indices(self.shape).reshape(2, -1) * spacing + low[:, None])
        inward = np.sqrt(1 - (x * x + y * y) / 4)
        self.vectors = np.column_stack([1 - (x * x + y * y) / 2, inward * x, inward * y]) @ axes
        self._places, self._per_pixel = (places - low[:, None]) / spacing, points.shape[1]

    @cached_property
    def _rings(self) -> tuple[Array, Array, Array]:
        """The radii between rings of the PSF in degrees, some frequencies, and what each ring passes of each."""
        from scipy.special import j0

        if self._tail:
            radii = np.arange(_MIDDLE / 2, 180.1, self.spacing / 4)
        else:
            step = min(self.spacing / 3, 0.05)
            radii = np.r_[0, np.geomspace(step / 30, 8 * step, 40)[:-1], np.arange(8 * step, _MIDDLE + step, step)]
        middles = np.sqrt((radii[1:] ** 2 + radii[:-1] ** 2) / 2)
        fading = np.sin(np.pi * np.clip(middles / _MIDDLE - 0.5, 0, 0.5)) ** 2
        frequencies = 1.42 * np.pi / self.spacing * np.linspace(0, 1, _FREQUENCIES) ** 2
        return radii, frequencies, j0(np.outer(frequencies, middles)) * (fading if self._tail else 1 - fading)

    @cached_property
    def _waves(self) -> tuple[Array, Array]:
        """The frequency of each Fourier term, and how much reading the lattice bilinearly damps it."""
        x, y = np.fft.fftfreq(self.shape[0])[:, None], np.fft.rfftfreq(self.shape[1])
        return 2 * np.pi * np.hypot(x, y) / self.spacing, (np.sinc(x) * np.sinc(y)) ** 2

    def holds(self, values: Array) -> bool:
        """Whether an image at the `vectors` is empty all round the lattice's edge."""
        image = values.reshape(self.shape)
        return not (image[[0, -1]].any() or image[:, [0, -1]].any())

    def transform(self, values: Array, blur: float = 0.0) -> Array:
        """Of values at the `vectors`, which were smoothed by a Gaussian of sigma `blur`."""
        from scipy.fft import rfft2

        frequency, damping = self._waves
        gain = np.minimum(np.exp((blur * frequency) ** 2 / 2) / damping, 3).astype(np.float32)
        return np.asarray(rfft2(values.reshape(self.shape).astype(np.float32)) * gain)

    def spread(self, transform: Array, enclosed: Array) -> Array:
        """The mean over each pixel, after this lattice's part of a PSF with this `Profiles.enclosed`."""
        from scipy.fft import irfft2
        from scipy.ndimage import map_coordinates

        radii, frequencies, passing = self._rings
        shares = np.diff(np.interp(4 * np.sin(np.radians(radii) / 2) ** 2, NODES, enclosed))
        response = np.interp(self._waves[0], frequencies, passing @ shares).astype(np.float32)
        samples = map_coordinates(irfft2(transform * response, self.shape), self._places, order=1)
        return np.asarray(samples.reshape(-1, self._per_pixel).mean(axis=1))


def regions(grid: Grid, detail: float) -> Iterator[tuple[Array, list[Lattice]]]:
    """Groups of pixels, each with its two lattices, for an image that is smooth over `detail` degrees."""
    spacing = min(max(detail / 2, grid.pixel_size / 3), _COARSE * 0.75)
    pending = [np.flatnonzero(grid.on_sky)]
    while pending:
        pixels = pending.pop()
        centres = grid.centres[pixels]
        middle = centres.mean(axis=0)
        if np.linalg.norm(middle) < 0.5 or separation(centres, middle / np.linalg.norm(middle)).max() > _REGION:
            order = np.argsort(centres @ np.linalg.eigh(np.cov(centres.T))[1][:, -1])
            pending += np.array_split(pixels[order], 2)
            continue
        axes = axes_at(middle / np.linalg.norm(middle))
        # A chart that is turned like the pixels wastes least.
        side = np.diff(grid.outlines[pixels[np.argmax(centres @ axes[0])], [0, grid.outlines.shape[1] // 4]], axis=0)[0]
        cos, sin = axes[1:] @ side / np.linalg.norm(axes[1:] @ side)
        axes[1:] = np.array([[cos, sin], [-sin, cos]]) @ axes[1:]
        yield (
            pixels,
            [
                Lattice(axes, _pixel_points(grid, pixels, spacing), spacing, _MIDDLE, tail=False),
                Lattice(axes, _pixel_points(grid, pixels, 2 * _COARSE), _COARSE, _TAIL, tail=True),
            ],
        )


def _pixel_points(grid: Grid, pixels: Array, spacing: float) -> Array:
    """(pixels, n, 3) directions whose plain mean is the mean over each pixel of what is smooth over `spacing`."""
    if grid.pixel_size < spacing / 3:
        return np.asarray(grid.centres[pixels, None])
    parts = min(math.ceil(grid.pixel_size / spacing / 3.1), 8)
    steps = (np.arange(parts)[:, None] + 0.5 + np.array([-0.5, 0.5]) / math.sqrt(3)).ravel() / parts
    u, v = (axis.ravel() for axis in np.meshgrid(steps, steps))
    corners = grid.outlines[pixels, :: grid.outlines.shape[1] // 4]
    points = np.column_stack([(1 - u) * (1 - v), u * (1 - v), u * v, (1 - u) * v]) @ corners
    return np.asarray(points / np.linalg.norm(points, axis=2, keepdims=True))
