"""Reads an image of the sky at any directions, without aliasing."""

import math

import numpy as np

from gammalike.sky.grid import Grid
from gammalike.sky.values import Array
from gammalike.sky.wcs_grid import WcsGrid

# In spacings of the directions: the Gaussian that an image with finer pixels is smoothed by first.
_SMOOTHING = 0.42


class Sampler:
    """Bilinear, from only the `rows` of a WCS image that are needed. An image that spans 360° wraps round."""

    def __init__(self, grid: Grid, vectors: Array, spacing: float, *, continued: bool) -> None:
        """The directions are about `spacing` degrees apart. Beyond its edge the image is `continued`, or else zero."""
        self.blur, self.rows, self._continued = 0.0, slice(None), continued
        """The sigma of the smoothing, in degrees."""
        if not isinstance(grid, WcsGrid):
            self._weights: tuple[Array, Array] | None = grid.interpolation(vectors)
            self.inside = grid.locate(vectors) >= 0
            return
        self._weights, steps, (rows, columns) = None, grid.steps, grid.shape
        self.blur = _SMOOTHING * spacing * (spacing > 1.01 * steps.min())
        self._sigmas = self.blur / steps[::-1]
        places = np.nan_to_num(grid.to_pixel(vectors), nan=-1e6)[::-1]
        if wraps := abs(steps[0] * columns - 360) < steps[0] / 2:
            places[1] = (
                (places[1] - places[1, len(vectors) // 2] + columns / 2) % columns
                - columns / 2
                + places[1, len(vectors) // 2]
            )
        last, pad = np.array([[rows - 1], [columns - 1]]), np.ceil(4 * self._sigmas)[:, None] + 2
        within = np.abs(places - last / 2) <= last / 2 + 0.5 + 1e-6
        self.inside = within[0] & (within[1] | wraps)
        limited = slice(0, 1 if wraps else 2)
        places[limited] = np.clip(places, 0 if continued else -pad, last if continued else last + pad)[limited]
        low, high = (
            np.floor(places.min(axis=1) - pad[:, 0]).astype(int),
            np.ceil(places.max(axis=1) + pad[:, 0]).astype(int),
        )
        wanted = [np.arange(start, stop + 1) for start, stop in zip(low, high, strict=True)]
        wanted[1] = wanted[1] % columns if wraps else wanted[1]
        clipped = [axis.clip(0, end) for axis, end in zip(wanted, last[:, 0], strict=True)]
        self.rows = slice(int(clipped[0][0]), int(clipped[0][-1]) + 1)
        self._crop, self._places = np.ix_(clipped[0] - clipped[0][0], clipped[1]), places - low[:, None]
        self._real = np.outer(*(axis == kept for axis, kept in zip(wanted, clipped, strict=True)))

    def __call__(self, band: Array) -> Array:
        """From the image's `rows`."""
        from scipy.ndimage import gaussian_filter, map_coordinates

        if self._weights is not None:
            return np.asarray((band[self._weights[0]] * self._weights[1]).sum(axis=1) * (self._continued | self.inside))
        crop = band[self._crop].astype(np.float32) * (self._continued | self._real)
        return np.asarray(
            map_coordinates(gaussian_filter(crop, self._sigmas) if self.blur else crop, self._places, order=1)
        )


def finest_step(grid: Grid) -> float:
    """The side of a pixel in degrees, without working out every pixel's outline."""
    if isinstance(grid, WcsGrid):
        return float(grid.steps.min())
    return math.degrees(math.sqrt(math.pi / 3)) / grid.nside  # type: ignore[attr-defined]
