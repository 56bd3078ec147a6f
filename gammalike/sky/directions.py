"""Directions on the sky. Inside gammalike a direction is a unit vector in ICRS."""

import math
from functools import cache
from typing import Any

import numpy as np
from astropy.coordinates import ICRS, Galactic, SkyCoord

from gammalike.errors import InputError, unknown
from gammalike.sky.values import Array, number

_FRAME_NAMES = {"icrs": "icrs", "fk5": "icrs", "cel": "icrs", "equ": "icrs", "c": "icrs"}
_FRAME_NAMES |= {"galactic": "galactic", "gal": "galactic", "g": "galactic"}


def frame_name(name: str) -> str:
    """'icrs' or 'galactic', from any of their usual spellings."""
    try:
        return _FRAME_NAMES[str(name).strip().lower()]
    except KeyError:
        raise unknown("frame", name, ["icrs", "galactic"]) from None


def to_vector(lon: Any, lat: Any) -> Array:
    """Unit vectors, along a new last axis, from angles in degrees."""
    lon, lat = np.radians(lon), np.radians(lat)
    cos_lat = np.cos(lat)
    return np.stack([cos_lat * np.cos(lon), cos_lat * np.sin(lon), np.sin(lat)], axis=-1)


def to_lonlat(vectors: Array) -> tuple[Array, Array]:
    """Longitude in [0, 360) and latitude, in degrees."""
    x, y, z = vectors[..., 0], vectors[..., 1], vectors[..., 2]
    # The second modulo catches a tiny negative angle, which the first rounds up to 360.
    return np.degrees(np.arctan2(y, x)) % 360 % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


def local_axes(lon: float, lat: float) -> Array:
    """Rows: the direction itself, then east and north there. Defined on the poles too."""
    cos_lon, sin_lon = math.cos(math.radians(lon)), math.sin(math.radians(lon))
    cos_lat, sin_lat = math.cos(math.radians(lat)), math.sin(math.radians(lat))
    return np.array(
        [
            [cos_lat * cos_lon, cos_lat * sin_lon, sin_lat],
            [-sin_lon, cos_lon, 0.0],
            [-sin_lat * cos_lon, -sin_lat * sin_lon, cos_lat],
        ]
    )


def axes_at(vector: Array) -> Array:
    """`local_axes` of a unit vector."""
    x, y, z = vector.tolist()
    return local_axes(math.degrees(math.atan2(y, x)), math.degrees(math.atan2(z, math.hypot(x, y))))


def separation(first: Array, second: Array) -> Array:
    """The angle between unit vectors, in degrees."""
    return np.degrees(2 * np.arcsin(np.minimum(np.linalg.norm(first - second, axis=-1) / 2, 1)))


def ellipse_outline(semi_major: float, semi_minor: float, position_angle: float, points: int) -> Array:
    """(2, points) offsets to the east and the north. The angle is in degrees east of north."""
    turn, angle = np.linspace(0, 2 * np.pi, points), math.radians(position_angle)
    axes = np.array([[math.sin(angle), math.cos(angle)], [math.cos(angle), -math.sin(angle)]])
    return np.asarray(axes @ [semi_major * np.cos(turn), semi_minor * np.sin(turn)])


def frame_axes(frame: Any) -> Array:
    """Rows: the x, y and z axes of an astropy frame in ICRS, so that `in_frame @ axes` is in ICRS."""
    if isinstance(frame, ICRS):
        return np.eye(3)
    axes = SkyCoord([0, 90, 0], [0, 0, 90], unit="deg", frame=frame).icrs
    left, _, right = np.linalg.svd(to_vector(axes.ra.deg, axes.dec.deg))
    return np.asarray(left @ right)


@cache
def named_axes(name: str) -> Array:
    """`frame_axes` of 'icrs' or 'galactic'."""
    return frame_axes(Galactic() if name == "galactic" else ICRS())


def as_radec(position: Any, name: str = "position") -> tuple[float, float]:
    """(ra, dec) in degrees from a SkyCoord or an (ra, dec) pair."""
    if isinstance(position, SkyCoord):
        position = position.icrs.ra, position.icrs.dec
    if not isinstance(position, tuple | list | np.ndarray) or len(position) != 2:
        raise InputError(f"{name} must be a SkyCoord or an (ra, dec) pair, not {position!r}.")
    ra, dec = (number(angle, "deg", name) for angle in position)
    if abs(dec) > 90:
        raise InputError(f"The latitude of {name} must lie between -90 and 90 degrees, not {dec}.")
    return ra, dec


def to_skycoord(vectors: Array) -> SkyCoord:
    return SkyCoord(*to_lonlat(vectors), unit="deg")
