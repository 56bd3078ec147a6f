"""The priors of one source: those given, and defaults for the rest."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.fitting.mapper import limited_region, search_grid
from gammalike.fitting.statistic import flux_prior
from gammalike.fitting.testable import fits_kernels
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import image_width
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.position_priors import AreaPrior, DiskPrior, FieldPrior, LimitsPrior
from gammalike.models.priors import GaussianPrior, LogUniformPrior, Prior, UniformPrior, as_prior
from gammalike.models.sources import SearchRegion, Source
from gammalike.sky.directions import to_lonlat
from gammalike.sky.grid import Grid
from gammalike.sky.values import Array

_USUAL = {"index": GaussianPrior(2.3, 1.0), "index2": GaussianPrior(2.3, 1.0), "curvature": GaussianPrior(0.1, 0.3)}
SCALES = ("cutoff", "knee", "mean", "radius", "sigma")
"""The parameters whose logarithm is the natural measure."""
# In widths of the source's image. A larger searched circle is integrated as a map.
_LARGEST_DISK = 8.0


class SourcePriors(NamedTuple):
    source: Source
    """With every parameter fixed, at its given value if it has no prior."""
    flux: Prior
    position: AreaPrior | FieldPrior | None
    shape: dict[str, Prior]
    """For the other parameters of the spectrum and the shape."""

    @classmethod
    def of(cls, design: Design, source: Source, given: Mapping[str, Any], *, estimating: bool = False) -> Self:
        """`given` maps "flux", "position" and the source's other keys to priors, or to numbers that fix them.

        `estimating` takes the source as real, so the defaults are a flat flux and a position near the present one.
        """
        keys = [key for key in list(source.parameters)[1:] if key not in ("ra", "dec")]
        for key in given.keys() - {"flux", "position", *keys}:
            raise unknown(
                "parameter with a prior",
                f"{source.name}.{key}",
                [f"{source.name}.{k}" for k in ("flux", "position", *keys)],
            )
        values, shape = {key: parameter.value for key, parameter in source.parameters.items()}, {}
        for key in keys:
            parameter, name, unit = source.parameters[key], f"{source.name}.{key}", source.rules[key].unit
            prior = given[key] if key in given else shape_prior(design.data, key, parameter)
            if is_number(prior):
                values[key] = source.rules[key].apply(prior, name).value
            elif prior is not None:
                shape[key] = as_prior(prior, name, LogUniformPrior if key in SCALES else UniformPrior).resolved(
                    name, unit, parameter.limits
                )
                if not math.isfinite(shape[key].high - shape[key].low):
                    raise InputError(f"{name} has no effect at zero flux, so its prior or its limits need both ends.")
                values[key] = float(np.clip(values[key], *shape[key].quantile([1e-9, 1 - 1e-9])))
        position = given["position"] if "position" in given else _default_position(design, source, estimating)
        if not isinstance(position, AreaPrior | FieldPrior | None):
            raise InputError(
                f"The prior on a position must be a DiskPrior, a BoxPrior, a FieldPrior or None, not {position!r:.60}."
            )
        fixed = source.with_parameters({key: Parameter(value, False) for key, value in values.items()})
        return cls(
            fixed, flux_prior(design.data, given.get("flux", UniformPrior(0) if estimating else None)), position, shape
        )

    @classmethod
    def flat(cls, design: Design, model: Model, name: str) -> Self | None:
        """As another source than the tested one has them; None if it cannot be integrated on its own."""
        source = model.source(name)
        free = [key for key, parameter in list(source.parameters.items())[1:] if parameter.free]
        if not fits_kernels(model, source) or ("ra" in free) != ("dec" in free):
            return None
        given: dict[str, Any] = {
            key: one.value for key, one in list(source.parameters.items())[1:] if key not in ("ra", "dec")
        }
        for key in given.keys() & free:
            limits = source.parameters[key].limits
            given[key] = UniformPrior(
                *(limits if math.isfinite(limits[1] - limits[0]) else np.clip(useful_range(design.data, key), *limits))
            )
        given["position"] = nearby_disk(design, source) if "ra" in free else None
        return cls.of(design, source, given, estimating=True)

    @property
    def is_sized(self) -> bool:
        """Whether the last key of `shape` is the size."""
        return list(self.source.shape.parameters)[-1] in self.shape

    # Its coordinates are u and v of any area, and then those of the priors on its shape.

    @property
    def size_axis(self) -> Array:
        return np.asarray((np.arange(self.dimensions) == self.dimensions - 1) & self.is_sized)

    @property
    def landmarks(self) -> Array:
        """(5, coordinates): the ends of each, with its quartiles between them."""
        square = [[-1, -0.4, 0, 0.4, 1]] * (self.dimensions - len(self.shape))
        others = [one.coordinate([one.low, *one.quantile([0.25, 0.5, 0.75]), one.high]) for one in self.shape.values()]
        return np.reshape(square + others, (-1, 5)).T

    def coordinates(self, source: Source) -> Array:
        place: Any = self.position.coordinates(source.shape.vector) if isinstance(self.position, AreaPrior) else []
        values = [
            np.clip(source.parameters[key].value, *one.quantile([1e-9, 1 - 1e-9])) for key, one in self.shape.items()
        ]
        return np.r_[place, [one.coordinate(value) for one, value in zip(self.shape.values(), values, strict=True)]]

    def places(self, points: Array) -> tuple[Array, Array]:
        """The directions at rows of coordinates, and the values of the keys of `shape`."""
        own = points.T[self.dimensions - len(self.shape) :]
        values = np.reshape(
            [prior.value(z) for prior, z in zip(self.shape.values(), own, strict=True)], (-1, len(points))
        ).T
        if isinstance(self.position, AreaPrior):
            return self.position.vectors(*points.T[:2]), values
        return np.tile(self.source.shape.vector, (len(points), 1)), values

    def log_prior(self, points: Array) -> Array:
        own = points.T[self.dimensions - len(self.shape) :]
        area = (
            self.position.log_density(*points.T[:2]) if isinstance(self.position, AreaPrior) else np.zeros(len(points))
        )
        return sum((prior.log_measure(z) for prior, z in zip(self.shape.values(), own, strict=True)), area)

    @property
    def dimensions(self) -> int:
        """Besides the flux."""
        return len(self.shape) + 2 * (self.position is not None)

    @property
    def named(self) -> dict[str, Any]:
        """As results record them. The parameters that are fixed have their values."""
        others = {key: one.value for key, one in list(self.source.parameters.items())[1:] if key not in ("ra", "dec")}
        entries = {"flux": self.flux} | others | self.shape | {"position": self.position}
        return {f"{self.source.name}.{key}": entry for key, entry in entries.items()}


def is_number(given: Any) -> bool:
    return isinstance(given, int | float | np.number) or getattr(given, "isscalar", False)


def useful_range(data: Dataset, key: str) -> tuple[float, float]:
    """Beyond this range a parameter no longer changes what the data see."""
    emin, emax = data.energy_range
    if key in ("cutoff", "knee", "mean"):
        return emin / 10, emax * 10
    if key in ("radius", "sigma"):
        grid = search_grid(data)
        return grid.pixel_size / 5, grid.pixel_size * math.sqrt(grid.size)
    return -20, 20


def shape_prior(data: Dataset, key: str, parameter: Parameter) -> Prior | None:
    if parameter.link or not (parameter.free or parameter.fitted):
        return None
    if key not in SCALES:
        return _USUAL.get(key, UniformPrior())
    low, high = np.clip(useful_range(data, key), *parameter.limits)
    return LogUniformPrior(low, high) if low < high else LogUniformPrior()


def nearby_disk(design: Design, source: Source) -> DiskPrior:
    """Round a source on the map it stops at the map's edge.

    Beyond, a flat prior on the flux would outweigh the data.
    """

    def on_map(vectors: Array) -> Array:
        pixels = ((view, view.grid.locate(vectors.reshape(-1, 3))) for view in design.instrument.views)
        return np.any([(own >= 0) & view.used[own] for view, own in pixels], axis=0).reshape(vectors.shape[:-1])

    radius = min(max(0.5, round(3 * image_width(design, source), 1)), 45)
    return DiskPrior(
        (source.shape.ra.value, source.shape.dec.value), radius, within=on_map if on_map(source.shape.vector) else None
    )


def _within_limits(grid: Grid, source: Source, width: float) -> LimitsPrior | FieldPrior:
    """A coordinate that varies without limits ranges over the field."""
    region, ranges = limited_region(grid, source), []
    if region.all() or not region.any():
        return FieldPrior()
    for parameter, angles in zip(
        (source.shape.ra, source.shape.dec), to_lonlat(grid.outlines[region.ravel() & grid.on_sky]), strict=True
    ):
        angles = (angles - parameter.value + 180) % 360 - 180 + parameter.value
        limits = (
            np.clip([angles.min(), angles.max()], *parameter.limits)
            if parameter.free or parameter.fitted
            else [parameter.value] * 2
        )
        ranges.append((float(limits[0]), float(limits[1])))
    prior = LimitsPrior(*ranges)
    return prior if min(prior.half_widths) < _LARGEST_DISK * width else FieldPrior(SearchRegion.of(region, (), ""))


def _default_position(design: Design, source: Source, estimating: bool) -> AreaPrior | FieldPrior | None:
    if not source.position_from_data:
        return None
    width, search = image_width(design, source), source.searched
    if estimating:
        return nearby_disk(design, source)
    if search is None:
        return _within_limits(search_grid(design.data), source, width)
    if search.radius is not None and search.radius < min(_LARGEST_DISK * width, 45):
        return DiskPrior((search.ra, search.dec), search.radius)
    return FieldPrior(search)
