"""The posterior of a source's position, as a map."""

import math
from dataclasses import dataclass
from typing import Any, Self

import astropy.units as u
import numpy as np
from astropy.coordinates import Angle, SkyCoord

from gammalike.sky.directions import as_radec, separation, to_lonlat, to_skycoord, to_vector
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array, probability
from gammalike.sky.wcs_grid import WcsGrid
from gammalike.storage import Saved

_MOST_PIXELS = 601


@dataclass(frozen=True, eq=False, repr=False)
class PositionMap(Saved, kind="position_map"):
    """The result of `Posterior.position_map`.

    Attributes
    ----------
    probability
        In each pixel.
    level
        Of the smallest credible region that holds each pixel, so the 95% region is where it is at most 0.95.
    """

    name: str
    probability: SkyMap
    level: SkyMap

    @classmethod
    def of(cls, name: str, vectors: Array, effective_size: float) -> Self:
        from scipy.ndimage import gaussian_filter

        middle = np.median(vectors, axis=0)
        middle /= np.linalg.norm(middle)
        core, reach = np.quantile(separation(vectors, middle), [0.4, 0.9995])
        side = min(2 * math.ceil(1.1 * reach / core * 10) + 1, _MOST_PIXELS)
        grid = WcsGrid.around(tuple(to_lonlat(middle)), side, 2.2 * reach / side, projection="ZEA")
        pixels = grid.locate(vectors)
        image = np.bincount(pixels[pixels >= 0], minlength=grid.size).reshape(grid.shape) / len(vectors)
        # Smoothing decides the regions' shapes, and the samples themselves their sizes.
        smooth = gaussian_filter(image, 0.8 * effective_size ** (-1 / 6) * core / grid.pixel_size, mode="constant")
        # Where samples are sparse it is wider, or an outer contour would break into islands.
        broad = gaussian_filter(image, 0.6 * core / grid.pixel_size, mode="constant")
        smooth += (broad - smooth) / (1 + (broad * len(vectors) / 3) ** 2)
        order, level = np.argsort(-smooth.ravel(), kind="stable"), np.empty(grid.size)
        level[order] = image.ravel()[order].cumsum()
        return cls(name, SkyMap(smooth, grid), SkyMap(level.reshape(grid.shape), grid))

    @property
    def peak(self) -> SkyCoord:
        return to_skycoord(self.level.grid.centres[self.level.data.argmin()])

    def region(self, level: float) -> SkyMap:
        """True in the smallest region of this probability."""
        return self.level.with_data(self.level.data <= probability(level, "level"))

    def radius(self, level: float) -> Angle:
        """Of a circle with the area of that region."""
        area = self.level.grid.solid_angles @ self.region(level).data.ravel()
        return Angle(2 * math.asin(math.sqrt(area / math.pi) / 2), u.rad).to(u.deg)

    @property
    def r68(self) -> Angle:
        return self.radius(0.68)

    @property
    def r95(self) -> Angle:
        return self.radius(0.95)

    def contains(self, position: Any, level: float = 0.95) -> bool:
        pixel = self.level.grid.locate(to_vector(*as_radec(position))[None])[0]
        return bool(pixel >= 0 and self.region(level).data.ravel()[pixel])

    def plot(self, ax: Any = None) -> Any:
        """Draw the map with its 68% and 95% contours. Returns the axes."""
        from gammalike.plots.bayes import draw_position_map

        return draw_position_map(self.name, self.probability, self.level.data, ax)

    def __repr__(self) -> str:
        peak = self.peak
        place = f"{self.name}: most probable at ra {peak.ra.deg:.4f}°, dec {peak.dec.deg:.4f}°"
        return f"{place}; r68 {self.r68.deg:.4f}°, r95 {self.r95.deg:.4f}°"
