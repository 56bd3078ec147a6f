"""Rectangular grids described by a FITS world coordinate system."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from astropy.wcs import PRJ_CODES, WCS
from astropy.wcs.utils import proj_plane_pixel_scales, wcs_to_celestial_frame

from gammalike.errors import InputError
from gammalike.sky.directions import as_radec, frame_axes, frame_name, named_axes, to_lonlat, to_vector
from gammalike.sky.grid import Grid, require_manageable
from gammalike.sky.values import Array, positive


class WcsGrid(Grid):
    """A grid of `shape` = (rows, columns) in any projection and celestial frame."""

    def __init__(self, wcs: WCS, shape: tuple[int, ...]) -> None:
        if not wcs.has_celestial or len(shape) != 2:
            raise InputError("A WCS grid needs two celestial axes, such as RA---AIT and DEC--AIT.")
        self.wcs = wcs.celestial.deepcopy()
        self.wcs.wcs.set()
        self.shape = (int(shape[0]), int(shape[1]))
        require_manageable(self.shape[0] * self.shape[1])
        self._axes = frame_axes(wcs_to_celestial_frame(self.wcs))
        self.frame = "galactic" if self.wcs.wcs.lngtyp == "GLON" else "icrs"
        self._lon_lat = [self.wcs.wcs.lng, self.wcs.wcs.lat]

    @classmethod
    def around(
        cls, center: Any, shape: int | tuple[int, int], pixel_size: Any, *, frame: str = "icrs", projection: str = "AIT"
    ) -> Self:
        """A grid laid out as gtbin would, on a SkyCoord or on (longitude, latitude) in `frame`."""
        frame = frame_name(frame)
        lon, lat = as_radec(center, "center")
        if hasattr(center, "frame"):
            lon, lat = map(float, to_lonlat(named_axes(frame) @ to_vector(lon, lat)))
        rows, columns = np.broadcast_to(shape, 2)
        step = positive(pixel_size, "deg", "pixel_size")
        wcs = WCS(naxis=2)
        prefixes = ("GLON-", "GLAT-") if frame == "galactic" else ("RA---", "DEC--")
        wcs.wcs.crval = [lon, lat]
        wcs.wcs.cdelt = [-step, step]
        wcs.wcs.crpix = [(columns + 1) / 2, (rows + 1) / 2]
        unknown = InputError(f"Unknown projection {projection!r}. Try AIT, CAR, TAN, STG or ZEA.")
        if projection.upper() not in PRJ_CODES:
            raise unknown
        wcs.wcs.ctype = [prefix + projection.upper() for prefix in prefixes]
        try:
            wcs.wcs.set()
        except ValueError:
            raise unknown from None
        return cls(wcs, (rows, columns))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WcsGrid) or self.shape != other.shape:
            return False
        rows, columns = np.meshgrid(*(np.linspace(-0.25, side - 0.75, 5) for side in self.shape))
        probes = self._to_sky(columns, rows), other._to_sky(columns, rows)
        return self is other or bool(np.allclose(*probes, rtol=0, atol=2e-7, equal_nan=True))

    def __repr__(self) -> str:
        axes = "/".join(self.wcs.wcs.ctype)
        return f"{self.shape[0]} × {self.shape[1]} pixels of {self.pixel_size:.3g}° ({axes})"

    @property
    def steps(self) -> Array:
        """Of the columns and the rows at the reference point, in degrees."""
        return np.asarray(proj_plane_pixel_scales(self.wcs))

    def _to_sky(self, columns: Array, rows: Array) -> Array:
        world = self.wcs.all_pix2world(columns, rows, 0)
        return np.asarray(to_vector(*(world[axis] for axis in self._lon_lat)) @ self._axes)

    def to_pixel(self, vectors: Array) -> Array:
        """(2, n) fractional column and row, with pixel centres on whole numbers."""
        world = np.column_stack(to_lonlat(vectors @ self._axes.T))[:, self._lon_lat]
        return np.asarray(self.wcs.all_world2pix(world, 0).T)

    @cached_property
    def centres(self) -> Array:
        rows, columns = np.indices(self.shape)
        return self._to_sky(columns.ravel(), rows.ravel())

    @cached_property
    def outlines(self) -> Array:
        rows, columns = np.indices((self.shape[0] + 1, self.shape[1] + 1)) - 0.5
        mesh = self._to_sky(columns, rows)
        return np.stack([mesh[:-1, :-1], mesh[:-1, 1:], mesh[1:, 1:], mesh[1:, :-1]], axis=2).reshape(-1, 4, 3)

    @cached_property
    def neighbours(self) -> Array:
        rows, columns = self.shape
        padded = np.pad(np.arange(self.size, dtype=np.int32).reshape(self.shape), 1, constant_values=-1)
        offsets = [(0, 1), (1, 2), (2, 1), (1, 0), (0, 0), (0, 2), (2, 2), (2, 0)]
        return np.stack([padded[y : y + rows, x : x + columns].ravel() for y, x in offsets], axis=1)

    @cached_property
    def z_order(self) -> Array:
        rows, columns = (sum(((np.arange(side) >> bit) & 1) << 2 * bit for bit in range(26)) for side in self.shape)
        return np.add.outer(2 * rows, columns).ravel()

    def locate(self, vectors: Array) -> Array:
        column, row = np.floor(self.to_pixel(vectors) + 0.5)
        inside = (column >= 0) & (column < self.shape[1]) & (row >= 0) & (row < self.shape[0])
        return np.where(inside, row * self.shape[1] + column, -1).astype(np.int64)

    def interpolation(self, vectors: Array) -> tuple[Array, Array]:
        last = np.array(self.shape[::-1])[:, None] - 1
        position = np.fmin(np.fmax(self.to_pixel(vectors), 0), last)
        low = position.astype(np.int64)
        (left, bottom), (right, top), (dx, dy) = low, np.minimum(low + 1, last), position - low
        bottom, top = bottom * self.shape[1], top * self.shape[1]
        pixels = np.array([bottom + left, bottom + right, top + left, top + right])
        return pixels.T, np.array([(1 - dx) * (1 - dy), dx * (1 - dy), (1 - dx) * dy, dx * dy]).T

    def covering(self, vectors: Array) -> Self:
        wanted = np.floor(self.to_pixel(vectors) + 0.5)
        low = np.nanmin(wanted, axis=1, initial=0)
        high = np.maximum(np.nanmax(wanted, axis=1, initial=0), np.array(self.shape[::-1]) - 1)
        shape = tuple(int(side) for side in (high - low + 1)[::-1])
        if shape == self.shape:
            return self
        wcs = self.wcs.deepcopy()
        wcs.wcs.crpix = wcs.wcs.crpix - low
        return type(self)(wcs, shape)
