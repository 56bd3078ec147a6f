"""Position error ellipses."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from gammalike.sky.directions import ellipse_outline
from gammalike.sky.values import Array

DROP_68, DROP_95 = -2 * math.log(0.32), -2 * math.log(0.05)
"""The falls in TS that bound 68% and 95% regions in two dimensions."""


@dataclass(frozen=True)
class Ellipse:
    """In degrees, with the major axis at `position_angle` east of celestial north.

    The axes are infinite if the data do not bound the region.
    """

    semi_major: float
    semi_minor: float
    position_angle: float

    @classmethod
    def from_matrix(cls, squares: Array) -> Self:
        """From the matrix, in (east, north), whose eigenvalues are the squared semi-axes."""
        (minor, major), directions = np.linalg.eigh(squares)
        angle = math.degrees(math.atan2(*directions[:, 1])) % 180
        return cls(math.sqrt(major), math.sqrt(max(minor, 0)), angle)

    @classmethod
    def unbounded(cls) -> Self:
        return cls(math.inf, math.inf, math.nan)

    @property
    def radius(self) -> float:
        """Of the circle with the same area."""
        return math.sqrt(self.semi_major * self.semi_minor)

    def widened(self, radius: float) -> Self:
        """With `radius` added to both axes in quadrature."""
        return type(self)(math.hypot(self.semi_major, radius), math.hypot(self.semi_minor, radius), self.position_angle)

    def outline(self, points: int = 200) -> Array:
        """(2, points) offsets to the east and the north, in degrees."""
        return ellipse_outline(self.semi_major, self.semi_minor, self.position_angle, points)

    def contains(self, east: float, north: float) -> bool:
        """Whether an offset from the centre, in degrees, lies inside."""
        if math.isinf(self.semi_major):
            return True
        sin, cos = math.sin(math.radians(self.position_angle)), math.cos(math.radians(self.position_angle))
        return (
            math.hypot((east * sin + north * cos) / self.semi_major, (east * cos - north * sin) / self.semi_minor) <= 1
        )
