"""The disks that a search tries besides points."""

import math
from functools import cached_property

import numpy as np

from gammalike.fitting.mapper import POINT, Mapper, probe_spectrum
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import image_width
from gammalike.likelihood.sparse.region import Region
from gammalike.models.shapes import Disk, Gaussian
from gammalike.models.sources import Source
from gammalike.sky.directions import separation, to_lonlat
from gammalike.sky.wcs_grid import WcsGrid

TYPICAL_INDEX = 2.3
_RADII = (0.125, 0.25, 0.5, 1.0, 2.0)
# The smallest radius in widths of a point's image, and the largest as a share of the field's side.
_RESOLVED, _WIDEST = 1.2, 1 / 6
# Positions to a radius; and in degrees, how far from its middle a field can be projected.
_STEPS, _FLAT = 5, 45.0


def blurred_disk(radius: float) -> Gaussian:
    """The test source that stands for a disk. It finds nearly as much TS, and has no rim for sums to resolve."""
    return Gaussian(0, 0, sigma=radius / 2)


class DiskSearch:
    """Each radius is tried on a grid of its own, over the part of the field that is searched for points."""

    def __init__(self, design: Design, points: Targets) -> None:
        self._design, self._points = design, points
        self._mappers: dict[float, Mapper] = {}
        self._targets: dict[float, Targets] = {}

    @cached_property
    def radii(self) -> list[float]:
        design = self._design
        if isinstance(design.data, Region):
            return []
        width = image_width(design, Source("test", POINT, probe_spectrum(design.data, TYPICAL_INDEX)))
        side = math.degrees(math.sqrt(max(view.used_area for view in design.instrument.views)))
        return [radius for radius in _RADII if _RESOLVED * width < radius <= _WIDEST * side]

    def radius_for(self, source: Source) -> float | None:
        """The one that stands for a source. None if it is more like a point."""
        if (
            not self.radii
            or not isinstance(source.shape, Disk)
            or (size := source.shape.size or 0) < self.radii[0] / 2**0.5
        ):
            return None
        return min(self.radii, key=lambda radius: abs(math.log(radius / size)))

    def targets(self, radius: float) -> Targets:
        if radius not in self._targets:
            self._targets[radius] = self._coarse(radius / _STEPS)
        return self._targets[radius]

    def _coarse(self, step: float) -> Targets:
        points, fine = self._points, self._points.grid
        middle = points.vectors.mean(axis=0) / np.linalg.norm(points.vectors.mean(axis=0))
        reach = float(separation(points.vectors, middle).max())
        if step < 1.3 * fine.pixel_size or not reach < _FLAT:
            return points
        side = 2 * math.ceil(reach / step) + 1
        grid = WcsGrid.around(tuple(map(float, to_lonlat(middle))), side, step, projection="ZEA")
        coarse = Targets.on(self._design.instrument, grid, np.isin(fine.locate(grid.centres), points.pixels))
        return coarse if len(coarse.pixels) else points

    def mapper(self, design: Design, radius: float) -> Mapper:
        if radius not in self._mappers:
            self._mappers[radius] = Mapper(design, self.targets(radius), blurred_disk(radius))
        return self._mappers[radius].on(design)
