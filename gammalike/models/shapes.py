"""Where a source is, and how its emission is spread round that position."""

import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from astropy.coordinates import SkyCoord

from gammalike.errors import InputError
from gammalike.models.parameter import Parameter, Parametrised, Rule
from gammalike.sky.directions import as_radec, to_lonlat, to_vector
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array, require_non_negative

_POSITION = {"ra": Rule("deg", free=False), "dec": Rule("deg", free=False, possible=(-90, 90))}
_SIZE = Rule("deg", free=False, possible=(1e-4, 30))


class Shape(Parametrised):
    """At a position, given as a SkyCoord or as `ra` and `dec` in degrees."""

    ra: Parameter
    dec: Parameter

    def _place(self, ra: Any, dec: Any, **size: Any) -> None:
        if isinstance(ra, SkyCoord) != (dec is None):
            raise InputError(f"A {type(self).__name__} needs either a SkyCoord, or both ra and dec.")
        if dec is None:
            ra, dec = as_radec(ra)
        self._define({"ra": ra, "dec": dec, **size})

    @property
    def position(self) -> SkyCoord:
        return SkyCoord(self.ra.value, self.dec.value, unit="deg")

    @property
    def size(self) -> float | None:
        """A disk's radius or a Gaussian's sigma, in degrees."""
        return float(self._parameters[2][1].value) if len(self._parameters) > 2 else None

    @property
    def vector(self) -> Array:
        return to_vector(self.ra.value, self.dec.value)


class Point(Shape):
    """A point source."""

    rules: ClassVar = _POSITION

    def __init__(self, ra: Any, dec: Any = None) -> None:
        self._place(ra, dec)


class Extended(Shape):
    """A shape with a size, which is its last parameter. The methods work in radians."""

    sharp_edge: ClassVar[bool]
    reach: ClassVar[float]
    """The radius beyond which it emits nothing, in units of its size."""

    @staticmethod
    def ring_mean(size: float, offset: Array, radius: Array) -> Array:
        """Its brightness, on any scale, averaged round a circle of `radius` at `offset` from its centre."""
        raise NotImplementedError


class Disk(Extended):
    """A uniform disk of `radius` degrees."""

    rules: ClassVar = _POSITION | {"radius": _SIZE}
    sharp_edge = True
    reach = 1.0

    def __init__(self, ra: Any, dec: Any = None, *, radius: Any) -> None:
        self._place(ra, dec, radius=radius)

    @staticmethod
    def ring_mean(size: float, offset: Array, radius: Array) -> Array:
        # The haversine formula gives the half-angle of the arc that lies inside the disk.
        spare = np.sin(size / 2) ** 2 - np.sin((offset - radius) / 2) ** 2
        haversine = spare / np.maximum(np.sin(offset) * np.sin(radius), 1e-100)
        return np.asarray(np.arcsin(np.sqrt(np.clip(haversine, 0, 1))))


class Gaussian(Extended):
    """exp(−r²/2σ²), with `sigma` in degrees. 68% of the emission lies within 1.51 σ."""

    rules: ClassVar = _POSITION | {"sigma": _SIZE}
    sharp_edge = False
    reach = 6.0

    def __init__(self, ra: Any, dec: Any = None, *, sigma: Any) -> None:
        self._place(ra, dec, sigma=sigma)

    @staticmethod
    def ring_mean(size: float, offset: Array, radius: Array) -> Array:
        from scipy.special import i0e

        nearest = 2 * np.sin((offset - radius) / 2) / size
        return np.asarray(np.exp(-(nearest**2) / 2) * i0e(np.sin(offset) * np.sin(radius) / size**2))


SIGMAS_IN_R68 = 1.5096
PER_R68: dict[type[Extended], float] = {Disk: 0.68**-0.5, Gaussian: 1 / SIGMAS_IN_R68}
"""Each shape's size over the radius that holds 68% of it."""


class Template(Shape):
    """An image of the source's brightness, on any scale. Its position is its centroid, and cannot vary.

    `file` says where the image came from.
    """

    rules: ClassVar = _POSITION
    image: SkyMap
    file: str

    def __init__(self, image: SkyMap, *, file: str = "") -> None:
        if not isinstance(image, SkyMap) or image.energy_edges is not None:
            raise InputError("A Template needs a SkyMap with no energy axis.")
        require_non_negative(image.data, "The template")
        photons = image.data.ravel() * image.grid.solid_angles
        if not photons.sum() > 0:
            raise InputError("The template is empty.")
        centre = photons @ np.nan_to_num(image.grid.centres) / photons.sum()
        self._define(dict(zip(("ra", "dec"), map(float, to_lonlat(centre)), strict=True)), image=image, file=file)
        spread = math.degrees(math.sqrt(max(1 - np.linalg.norm(centre), 0)))
        vars(self).update(total=float(photons.sum()), spread=min(max(spread, image.grid.pixel_size / 3, 1e-3), 30))

    total: float
    """The image's integral over the sky."""
    spread: float
    """The sigma of a Gaussian of its size, in degrees."""

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, Template) and self.image.grid == other.image.grid
        return same_kind and np.array_equal(self.image.data, other.image.data)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.image.grid.shape)

    def __repr__(self) -> str:
        return f"Template({Path(self.file).name or self.image.grid}, ra={self.ra.value:.6g}, dec={self.dec.value:.6g})"
