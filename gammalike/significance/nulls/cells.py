"""The null model in bins that are merged wherever a group of positions cannot tell them apart."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.likelihood.pixel_integrals import AREA, ELONGATION, LONGEST, MEAN_SHIFT, SIDE_1, SPREAD
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.prediction import predict
from gammalike.models.model import Model
from gammalike.models.parameter import owner_of
from gammalike.parallel import kernel, thread_map
from gammalike.sky.directions import separation
from gammalike.sky.values import Array

# How many cells at least span the core of the test source's image, or the distance to it.
_PER_CORE, _PER_DISTANCE = 4.5, 2.5
# In widths of a source's image and the test source's, summed.
_COUPLED = 10.0
_LEAST_MEAN = 1e-15
_KEPT_SLOPE_BYTES = 2e9


class Cells(NamedTuple):
    """Weights are folded in, so that the effective counts w·n are Poisson with these means."""

    starts: Array
    """Where each begins among the field's bins."""
    means: Array
    planes: Array
    geometry: Array
    corners: Array
    factors: Array
    """The weighted solid angle, over that in `geometry`."""
    slopes: Array
    """(parameters, cells): ∂ln λ for the refitted parameters that may matter here."""
    room: Array
    """(2, parameters): how far each can move down and up."""

    @property
    def possible(self) -> Array:
        return self.means > _LEAST_MEAN


class NullField:
    """A fitted null model in every bin, ordered so that a cell is a run of bins."""

    def __init__(self, likelihood: SkyLikelihood, values: Array, test_width: float) -> None:
        self.data, self.model = likelihood.folder.data, likelihood.model_at(values)
        self.instrument = instrument = self.data.instrument
        self._orders = [
            np.flatnonzero(v.used)[np.argsort(v.grid.z_order[v.used], kind="stable")] for v in instrument.views
        ]
        pairs = list(zip(instrument.views, self._orders, strict=True))
        self._codes = [view.grid.z_order[order] for view, order in pairs]
        self._centres = [view.geometry[:3].take(order, axis=1) for view, order in pairs]
        self._areas = np.concatenate(
            [(view.weights[:, order] * view.geometry[AREA, order]).ravel() for view, order in pairs]
        )
        self.means = self._weighted(self.model)
        if not self.means.any():
            raise InputError(
                "The null predicts no photons, so there is no noise to simulate: "
                "it has no background, or one that was fitted to data with no photons."
            )

        self._names, self._reach = likelihood.names, {}
        for source in self.model.sources:
            self._reach[source.name] = _COUPLED * (image_width(likelihood.folder, source) + test_width)
        self._strides = dict(zip(self._names, likelihood.strides(values), strict=True))
        self._users: dict[str, set[str]] = {}
        """The emitters that depend on each parameter."""
        for name, parameter in self.model.parameters.items():
            self._users.setdefault(parameter.link or name, set()).add(owner_of(name))
        self._slopes: dict[str, Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_slopes": {}}

    def prepare(self, positions: Array) -> None:
        """Work out, on all threads, the slopes that `cells` will need round these positions."""
        list(thread_map(self._slope, self._near(positions)[: int(_KEPT_SLOPE_BYTES / 4 / len(self.means))]))

    def _slope(self, name: str) -> Array:
        if (slope := self._slopes.get(name)) is None:
            slope = self._slope_of(name)
            if len(self._slopes) * slope.nbytes < _KEPT_SLOPE_BYTES:
                self._slopes[name] = slope
        return slope

    def _weighted(self, model: Model) -> Array:
        cubes = zip(predict(self.data, model), self.instrument.views, self._orders, strict=True)
        return np.concatenate(
            [(cube.data.reshape(v.weights.shape) * v.weights).take(order, axis=1).ravel() for cube, v, order in cubes]
        )

    def _slope_of(self, name: str) -> Array:
        """The derivative of the means with one parameter."""
        parameter, users = self.model.parameters[name], self._users[name]
        is_norm = math.isinf(self._strides[name])
        step = (
            1.0 if is_norm else 0.02 * self._strides[name] * (-1 if parameter.value > parameter.limits[1] - 0.1 else 1)
        )

        def counts(value: float) -> Array:
            changed = self.model.with_parameters({name: replace(parameter, value=value, min=None, max=None)})
            return self._weighted(changed.without(*(other for other in changed.names if other not in users)))

        difference = counts(1.0) if is_norm else counts(parameter.value + step) - counts(parameter.value)
        return (difference / step).astype(np.float32)

    def cells(self, positions: Array, core: Array, rim: float) -> Cells:
        """For test sources at these positions, whose images have this `Profiles.core` and `rim`."""
        anchors, offset, parts = np.ascontiguousarray(positions[:: len(positions) // 100 + 1].T), 0, []
        for view, order, codes, centres in zip(
            self.instrument.views, self._orders, self._codes, self._centres, strict=True
        ):
            areas = self._areas[offset : offset + view.plane_count * len(order)].reshape(view.plane_count, -1)
            starts, moments = _merge(codes, centres, areas, core[view.planes], rim, view.longest_side, anchors)
            plane, pixel = np.divmod(starts, max(len(order), 1))
            geometry, sizes = view.geometry.take(order[pixel], axis=1), np.diff(starts, append=areas.size)
            merged = (sizes > 1) & (moments[3] > 0)
            geometry[:3, merged] = moments[:3, merged] / np.linalg.norm(moments[:3, merged], axis=0)
            geometry[SIDE_1:AREA] *= np.sqrt(sizes)
            geometry[[AREA, MEAN_SHIFT, ELONGATION]] *= sizes
            geometry[SPREAD] *= sizes**2.0
            # Merged cells have no outline, and are far enough off not to need one.
            geometry[LONGEST, sizes > 1] = 0
            corners = view.corners[order[pixel]]
            parts.append((starts + offset, plane + view.planes.start, geometry, corners, moments[3] / geometry[AREA]))
            offset += areas.size
        every_start, planes, geometries, outlines, factors = zip(*parts, strict=True)
        starts, most = np.concatenate(every_start), max(outline.shape[1] for outline in outlines)
        corners = np.vstack([outline.repeat(most // outline.shape[1], axis=1) for outline in outlines])
        means = np.add.reduceat(self.means, starts)

        names = self._near(anchors.T)
        slopes = np.array([np.add.reduceat(self._slope(name), starts, dtype=float) for name in names]).reshape(
            -1, len(means)
        )
        slopes = np.divide(slopes, means, out=np.zeros_like(slopes), where=means > _LEAST_MEAN)
        room = np.array(
            [
                np.subtract(self.model.parameters[n].limits, self.model.parameters[n].value).clip(
                    -self._strides[n], self._strides[n]
                )
                for n in names
            ]
        )
        return Cells(
            starts,
            means,
            np.concatenate(planes),
            np.hstack(geometries),
            corners,
            np.concatenate(factors),
            slopes,
            room.reshape(-1, 2).T,
        )

    def _near(self, positions: Array) -> list[str]:
        """The parameters of the backgrounds, and of the sources whose images reach these positions."""
        far = {
            one.name
            for one in self.model.sources
            if separation(positions, one.shape.vector).min() >= self._reach[one.name]
        }
        return [name for name in self._names if not far.issuperset(self._users[name])]


@kernel
def _merge(
    codes: Array, centres: Array, areas: Array, cores: Array, rim: float, side: float, anchors: Array
) -> tuple[Array, Array]:
    """Cut each plane's pixels into the largest quadtree squares that are small enough where they lie.

    Returns where each starts among the bins, and its sums of area × centre and of area.
    """
    pixels, count = len(codes), 0
    starts = np.empty(areas.size, np.int64)
    for plane in range(len(cores)):
        first = 0
        while first < pixels:
            last, level = first + 1, 1
            while level < 26 and (first == 0 or codes[first] >> 2 * level != codes[first - 1] >> 2 * level):
                end, beyond = last, min(first + 4**level, pixels)
                while end < beyond:
                    middle = (end + beyond) // 2
                    end, beyond = (
                        (middle + 1, beyond)
                        if codes[middle] >> 2 * level == codes[first] >> 2 * level
                        else (end, middle)
                    )
                nearest, size = 4.0, side * 2**level
                for anchor in range(anchors.shape[1]):
                    squared = 0.0
                    for axis in range(3):
                        squared += ((centres[axis, first] + centres[axis, end - 1]) / 2 - anchors[axis, anchor]) ** 2
                    nearest = min(nearest, squared)
                if (
                    size**2
                    > cores[plane] / _PER_CORE**2 + (max(math.sqrt(nearest) - size / 2 - rim, 0.0) / _PER_DISTANCE) ** 2
                ):
                    break
                last, level = end, level + 1
            starts[count], first = plane * pixels + first, last
            count += 1

    moments = np.zeros((4, count))
    for cell in range(count):
        plane, first = divmod(starts[cell], pixels)
        x, y, z, total = 0.0, 0.0, 0.0, 0.0
        for pixel in range(first, first + (starts[cell + 1] if cell + 1 < count else areas.size) - starts[cell]):
            area, at = areas[plane, np.uint64(pixel)], np.uint64(pixel)
            x, y, z, total = (
                x + area * centres[0, at],
                y + area * centres[1, at],
                z + area * centres[2, at],
                total + area,
            )
        moments[0, cell], moments[1, cell], moments[2, cell], moments[3, cell] = x, y, z, total
    return starts[:count].copy(), moments
