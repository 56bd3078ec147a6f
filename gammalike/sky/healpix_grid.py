"""HEALPix grids, of the whole sky or a part of it."""

from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.sky.directions import as_radec, frame_name, named_axes, to_lonlat, to_vector
from gammalike.sky.grid import Grid, require_manageable
from gammalike.sky.values import Array, positive, read_only


def healpy() -> ModuleType:
    # healpy loads matplotlib, which analyses on WCS grids should not wait for.
    return import_module("healpy")


class HealpixGrid(Grid):
    """The HEALPix pixels numbered `pixels`, in that order, or all of them."""

    def __init__(self, nside: int, *, frame: str, nested: bool = False, pixels: Any = None) -> None:
        if not healpy().isnsideok(nside, nest=True):
            raise InputError(f"nside must be a power of two, not {nside}.")
        self.nside, self.frame, self.nested = int(nside), frame_name(frame), bool(nested)
        whole_sky = 12 * self.nside**2
        self.shape = (whole_sky if pixels is None else len(pixels),)
        require_manageable(self.size)
        self._axes = named_axes(self.frame)
        self.whole = pixels is None or (self.size == whole_sky and np.array_equal(pixels, np.arange(whole_sky)))
        """Whether it has every pixel, in order."""
        if not self.whole:
            self.pixels = read_only(pixels, np.int64)
            self._order = np.argsort(self.pixels, kind="stable")
            self._sorted = self.pixels[self._order]
            if self._sorted[0] < 0 or self._sorted[-1] >= whole_sky or not np.diff(self._sorted).all():
                raise InputError(f"HEALPix pixel numbers must be distinct and lie between 0 and {whole_sky - 1}.")

    @cached_property
    def pixels(self) -> Array:
        return read_only(np.arange(self.size))

    @cached_property
    def on_sky(self) -> Array:
        return np.ones(self.size, bool)

    @cached_property
    def solid_angles(self) -> Array:
        return np.full(self.size, np.pi / 3 / self.nside**2)

    @cached_property
    def pixel_size(self) -> float:
        return float(np.degrees(np.sqrt(np.pi / 3)) / self.nside)

    @classmethod
    def around(cls, center: Any, radius: Any, nside: int, *, frame: str = "icrs", nested: bool = False) -> Self:
        """The pixels within `radius` of a SkyCoord, or of (longitude, latitude) in `frame`."""
        vector = to_vector(*as_radec(center, "center"))
        if hasattr(center, "frame"):
            vector = named_axes(frame_name(frame)) @ vector
        angle = np.radians(positive(radius, "deg", "radius"))
        pixels = healpy().query_disc(nside, vector, angle, nest=nested)
        return cls(nside, frame=frame, nested=nested, pixels=pixels)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, HealpixGrid)
            and (self.nside, self.frame, self.nested) == (other.nside, other.frame, other.nested)
            and ((self.whole and other.whole) or np.array_equal(self.pixels, other.pixels))
        )

    def __repr__(self) -> str:
        return f"{self.size} HEALPix pixels of nside {self.nside} ({self.frame})"

    def _index_of(self, healpix: Array) -> Array:
        if self.whole:
            return healpix
        place = np.minimum(np.searchsorted(self._sorted, healpix), self.size - 1)
        return np.where(self._sorted[place] == healpix, self._order[place], -1)

    def _healpix_at(self, vectors: Array) -> Array:
        return np.asarray(healpy().vec2pix(self.nside, *(vectors @ self._axes.T).T, nest=self.nested))

    @cached_property
    def centres(self) -> Array:
        return np.column_stack(healpy().pix2vec(self.nside, self.pixels, nest=self.nested)) @ self._axes

    @cached_property
    def outlines(self) -> Array:
        # Sides bend most within a few pixels of a pole.
        step = 4 if np.abs(self.centres @ self._axes[2]).max() > np.cos(min(10 / self.nside, 1.5)) else 2
        points = healpy().boundaries(self.nside, self.pixels.copy(), step=step, nest=self.nested)
        points = points.reshape(-1, 3, 4 * step).transpose(0, 2, 1) @ self._axes
        # With its middle pushed out by a third more, a bent line encloses the same area as the curve.
        corners, following, middles = points[:, ::2], np.roll(points[:, ::2], -1, axis=1), points[:, 1::2]
        normals = np.cross(corners, following - corners)
        middles += (
            normals
            * ((middles - corners) * normals).sum(axis=2, keepdims=True)
            / (normals**2).sum(axis=2, keepdims=True)
            / 3
        )
        return np.asarray(points / np.linalg.norm(points, axis=2, keepdims=True))

    @cached_property
    def neighbours(self) -> Array:
        clockwise_from_south_west = healpy().get_all_neighbours(self.nside, self.pixels, nest=self.nested)
        return self._index_of(clockwise_from_south_west[[2, 0, 6, 4, 1, 3, 5, 7]].T).astype(np.int32)

    @cached_property
    def z_order(self) -> Array:
        return np.array(self.pixels if self.nested else healpy().ring2nest(self.nside, self.pixels))

    def locate(self, vectors: Array) -> Array:
        return self._index_of(self._healpix_at(vectors))

    def interpolation(self, vectors: Array) -> tuple[Array, Array]:
        lon, lat = to_lonlat(vectors @ self._axes.T)
        healpix, weights = healpy().get_interp_weights(self.nside, lon, lat, nest=self.nested, lonlat=True)
        pixels = self._index_of(healpix.T)
        weights = np.where(pixels >= 0, weights.T, 0.0)
        if (beyond := weights.sum(axis=1) == 0).any():
            pixels[beyond], weights[beyond] = self._tree.query(vectors[beyond])[1][:, None], 1.0
        return np.maximum(pixels, 0), weights / weights.sum(axis=1, keepdims=True)

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(self.centres, compact_nodes=False)

    def covering(self, vectors: Array) -> Self:
        from scipy.spatial import KDTree

        outside = vectors[self.locate(vectors) < 0]
        if not len(outside):
            return self
        # The directions may be sparser than these pixels, so take a disc round each that closes the gaps.
        gaps = KDTree(vectors).query(outside, k=2)[0][:, 1].clip(max=1)
        discs = [
            healpy().query_disc(self.nside, self._axes @ vector, gap, inclusive=True, nest=self.nested)
            for vector, gap in zip(outside, gaps, strict=True)
        ]
        pixels = np.union1d(self.pixels, np.concatenate(discs))
        return type(self)(self.nside, frame=self.frame, nested=self.nested, pixels=pixels)
