"""Priors that are uniform over a part of the sky."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.models.sources import SearchRegion
from gammalike.sky.directions import as_radec, axes_at, frame_name, named_axes, to_lonlat, to_vector
from gammalike.sky.values import Array, positive


class AreaPrior:
    """Its area is a smooth image of the square −1 ≤ u, v ≤ 1, in which it is integrated and sampled."""

    centre: tuple[float, float]

    @property
    def half_widths(self) -> tuple[float, float]:
        """Along u and v, in degrees."""
        raise NotImplementedError

    def vectors(self, u: Array, v: Array) -> Array:
        raise NotImplementedError

    def coordinates(self, vector: Array) -> Array:
        """(u, v) of a direction, or of a point on the outline near it."""
        raise NotImplementedError

    def log_density(self, u: Array, v: Array) -> Array:
        """Per unit of u and v."""
        raise NotImplementedError

    def variations(self) -> list[Self]:
        """Smaller and larger priors of the same kind."""
        raise NotImplementedError

    def _place(self) -> str:
        return f"on ra {self.centre[0]:.4f}°, dec {self.centre[1]:.4f}°"


def _angle(given: Any, name: str, most: float) -> float:
    if (angle := positive(given, "deg", name)) > most:
        raise InputError(f"{name} is {angle:g}°, above the limit of {most:g}°. For the whole field use a FieldPrior.")
    return angle


@dataclass(frozen=True, repr=False)
class DiskPrior(AreaPrior):
    """Within `radius` of a SkyCoord or an (ra, dec) pair."""

    centre: Any
    radius: Any
    within: Callable[[Array], Array] | None = field(default=None, compare=False, kw_only=True)
    """Directions that fail this test are left out, which makes the prior fit for posteriors only."""

    def __post_init__(self) -> None:
        vars(self).update(centre=as_radec(self.centre, "centre"), radius=_angle(self.radius, "radius", 45))

    @property
    def half_widths(self) -> tuple[float, float]:
        return self.radius, self.radius

    @property
    def _chord(self) -> float:
        return 2 * math.sin(math.radians(self.radius) / 2)

    @property
    def solid_angle(self) -> float:
        return math.pi * self._chord**2

    def vectors(self, u: Array, v: Array) -> Array:
        # The square is rounded to a disk, which Lambert's projection lays on the sphere with its areas intact.
        x, y = self._chord * u * np.sqrt(1 - v * v / 2), self._chord * v * np.sqrt(1 - u * u / 2)
        inward = np.sqrt(1 - (x * x + y * y) / 4)
        local = np.stack([1 - (x * x + y * y) / 2, inward * x, inward * y], axis=-1)
        return np.asarray(local @ axes_at(to_vector(*self.centre)))

    def coordinates(self, vector: Array) -> Array:
        local = axes_at(to_vector(*self.centre)) @ vector
        place = local[1:] * math.sqrt(2 / max(1 + local[0], 1e-12)) / self._chord
        place /= max(math.hypot(*place) / 0.999, 1)
        middle, offset = 2 + place**2 - place[::-1] ** 2, 2 * math.sqrt(2) * place
        return np.asarray((np.sqrt(middle + offset) - np.sqrt(middle - offset)) / 2)

    def log_density(self, u: Array, v: Array) -> Array:
        stretch = (1 - (u * u + v * v) / 2) / np.sqrt((1 - u * u / 2) * (1 - v * v / 2))
        inside = self.within(self.vectors(u, v)) if self.within else True
        return np.where(inside, np.log(np.maximum(stretch, 1e-300) / np.pi), -math.inf)

    def variations(self) -> list[Self]:
        return [replace(self, radius=min(factor * self.radius, 45)) for factor in (0.5, 2)]

    def __repr__(self) -> str:
        return f"disk of radius {self.radius:.4g}° {self._place()}"


@dataclass(frozen=True, repr=False)
class BoxPrior(AreaPrior):
    """`width` by `height` on the sky, round a SkyCoord or an (ra, dec) pair, upright in `frame`. Square by default."""

    centre: Any
    width: Any
    height: Any = None
    frame: str = "icrs"

    def __post_init__(self) -> None:
        vars(self).update(
            centre=as_radec(self.centre, "centre"),
            width=_angle(self.width, "width", 90),
            height=_angle(self.width if self.height is None else self.height, "height", 90),
            frame=frame_name(self.frame),
        )

    @property
    def half_widths(self) -> tuple[float, float]:
        return self.width / 2, self.height / 2

    @property
    def _axes(self) -> Array:
        frame = named_axes(self.frame)
        return np.asarray(axes_at(frame @ to_vector(*self.centre)) @ frame)

    def vectors(self, u: Array, v: Array) -> Array:
        latitude = np.degrees(np.arcsin(v * math.sin(math.radians(self.height / 2))))
        return np.asarray(to_vector(u * self.width / 2, latitude) @ self._axes)

    def coordinates(self, vector: Array) -> Array:
        x, y, z = self._axes @ vector
        place = [math.degrees(math.atan2(y, x)) * 2 / self.width, z / math.sin(math.radians(self.height / 2))]
        return np.asarray(np.clip(place, -0.999, 0.999))

    def log_density(self, u: Array, v: Array) -> Array:
        return np.full(np.shape(u), -math.log(4))

    def variations(self) -> list[Self]:
        return [replace(self, width=min(f * self.width, 90), height=min(f * self.height, 90)) for f in (0.5, 2)]

    def __repr__(self) -> str:
        return f"box of {self.width:.4g}° × {self.height:.4g}° ({self.frame}) {self._place()}"


@dataclass(frozen=True, repr=False)
class LimitsPrior(AreaPrior):
    """Between limits on ra and on dec, in degrees. A pair that is equal fixes that coordinate."""

    ra: tuple[float, float]
    dec: tuple[float, float]

    def __post_init__(self) -> None:
        vars(self).update(ra=tuple(self.ra), dec=tuple(self.dec), centre=(sum(self.ra) / 2, sum(self.dec) / 2))

    @property
    def half_widths(self) -> tuple[float, float]:
        widest = math.cos(math.radians(np.clip(0, *self.dec)))
        return widest * (self.ra[1] - self.ra[0]) / 2, (self.dec[1] - self.dec[0]) / 2

    def vectors(self, u: Array, v: Array) -> Array:
        return to_vector(np.interp(u, (-1, 1), self.ra), np.interp(v, (-1, 1), self.dec))

    def coordinates(self, vector: Array) -> Array:
        offsets = (np.subtract(to_lonlat(vector), self.centre) + 180) % 360 - 180
        return np.asarray(np.clip(2 * offsets / np.maximum(np.diff([self.ra, self.dec])[:, 0], 1e-9), -0.999, 0.999))

    def log_density(self, u: Array, v: Array) -> Array:
        mean = math.cos(math.radians(self.centre[1])) * np.sinc(self.half_widths[1] / 180)
        return np.asarray(np.log(np.cos(np.radians(np.interp(v, (-1, 1), self.dec))) / mean / 4))

    def variations(self) -> list[Self]:
        return []

    def __repr__(self) -> str:
        return "uniform over ra {:.4f}° to {:.4f}°, dec {:.4f}° to {:.4f}°".format(*self.ra, *self.dec)


@dataclass(frozen=True, repr=False)
class FieldPrior:
    """Over every pixel with data, or over those of them that a search covered."""

    search: SearchRegion | None = None

    def variations(self) -> list[Self]:
        return []

    def __repr__(self) -> str:
        whole = self.search is None or (self.search.radius is None and not self.search.runs)
        return "uniform over the field" if whole else "uniform over the searched region"
