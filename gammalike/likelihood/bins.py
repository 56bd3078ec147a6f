"""The bins that the likelihood has to visit one by one."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.likelihood.cache import Cache
from gammalike.likelihood.component import Component
from gammalike.likelihood.instrument import Instrument
from gammalike.likelihood.lattice import Lattice
from gammalike.likelihood.pixel_integrals import Edges, Pixels, column_of, dot, plus
from gammalike.likelihood.quadtree import Quadtree
from gammalike.parallel import kernel
from gammalike.sky.values import Array

_CROWDED = 0.5
_BLOCK = 32
# Up to so many bins have their own copy of their pixel's geometry.
_COPIED = 150_000
FEW_BINS = 20_000
"""Up to so many, every source is summed over every bin, since no shortcut would pay."""


class Blocks(NamedTuple):
    """Short runs of neighbouring bins, by which those near a position are found."""

    starts: Array
    planes: Array
    balls: Array
    """(4, blocks): a centre and a radius that hold each."""


class Rows:
    """The terms of a Poisson likelihood. Each has a place, a plane and a weighted count.

    They are in order of plane, and within a plane neighbours on the sky are mostly neighbours in the list.
    """

    def __init__(self, pixels: Pixels, plane: Array, counts: Array, plane_count: int) -> None:
        self.pixels, self.plane, self.counts = pixels, plane, counts
        self.size = len(plane)
        self.starts = np.searchsorted(plane, np.arange(plane_count + 1))
        self.cache = Cache(self.size)

    @cached_property
    def photons(self) -> float:
        return float(self.counts.sum())

    @cached_property
    def whole_planes(self) -> Array:
        """The runs of a footprint that has a value in every row."""
        return np.column_stack([np.arange(len(self.starts) - 1), self.starts[:-1], np.diff(self.starts)])

    @cached_property
    def blocks(self) -> Blocks:
        starts = np.concatenate([np.arange(first, last, _BLOCK) for first, last in pairwise(self.starts)])
        bounds = np.append(starts, self.size)
        return Blocks(bounds, self.plane[starts], _balls(self.pixels, bounds))


class Bins(Rows):
    """The occupied bins of all components.

    Only they enter the logarithm; the sum of the predicted counts comes from the map's outline.
    A crowded plane lists its empty bins too and is summed bin by bin. That costs little more, and
    the two terms, which nearly cancel at high counts, then share their integration errors.
    """

    def __init__(self, components: Sequence[Component], instrument: Instrument) -> None:
        self._components, self.instrument = components, instrument
        crowded, parts = [], []
        for component, view, first in zip(components, instrument.views, instrument.first_pixels, strict=True):
            counts = component.counts.data.reshape(view.plane_count, -1)
            used = view.distinct_weights > 0
            listed = (counts > 0) & used
            full = np.count_nonzero(listed, axis=1) > _CROWDED * np.count_nonzero(used, axis=1)
            listed[full] = np.broadcast_to(used, listed.shape)[full]
            plane, place = np.divmod(np.flatnonzero(listed.take(view.z_sorted, axis=1)), view.grid.size)
            pixel = view.z_sorted[place]
            weight = view.weights[plane, pixel]
            crowded.append(full)
            parts.append(
                (plane + view.planes.start, pixel, pixel + first, weight * counts[plane, pixel], weight * full[plane])
            )
            _require_exposure(component, counts, view.live, list(view.backgrounds.values()))

        self.crowded = np.concatenate(crowded)
        plane, self.pixel, column, weighted, self.sum_weight = map(np.concatenate, zip(*parts, strict=True))
        """`sum_weight` is the weight in a crowded plane, and 0 elsewhere."""
        self._shared = pixels = Pixels(instrument.geometry, instrument.corners, column.astype(np.uint32))
        super().__init__(
            pixels.own_copy() if len(plane) <= _COPIED else pixels, plane, weighted, instrument.plane_count
        )
        self.learnt = Cache(0)
        """The errors that models were found to have."""
        self.spans = [slice(self.starts[v.planes.start], self.starts[v.planes.stop]) for v in instrument.views]
        self.edges: list[Edges] = []
        for view in instrument.views:
            summed = ~self.crowded[view.planes]
            needed = view.edges.step[:, summed].any(axis=1)
            ends, inner, step = (array[needed] for array in view.edges)
            self.edges.append(Edges(ends, inner * summed, step * summed))

    @property
    def centres(self) -> Array:
        """(3, bins)"""
        return self.pixels.geometry[:3].take(self.pixels.column, axis=1)

    @property
    def z_codes(self) -> Array:
        """Each bin's `Grid.z_order`."""
        views = zip(self.instrument.views, self.spans, strict=True)
        return np.concatenate([view.grid.z_order[self.pixel[span]] for view, span in views])

    @cached_property
    def lattice(self) -> Lattice:
        if self.size <= FEW_BINS:
            return Lattice.none(self.starts)
        return Lattice.over(self._shared, self.starts, self.instrument.psf.core)

    @cached_property
    def quadtree(self) -> Quadtree:
        return Quadtree.of(self.z_codes, self.starts, self.pixels, self.counts)

    def background(self, name: str) -> tuple[Array, Array]:
        """Its counts in the listed bins, and its weighted total in each plane."""
        values, totals = np.zeros(self.size), np.zeros(self.instrument.plane_count)
        for view, span in zip(self.instrument.views, self.spans, strict=True):
            if name in view.backgrounds:
                values[span] = view.backgrounds[name][self.plane[span] - view.planes.start, self.pixel[span]]
                totals[view.planes] = view.background_totals[name]
        return values, totals

    def describe(self, index: int) -> str:
        owner = next(i for i, span in enumerate(self.spans) if index < span.stop)
        plane = self.plane[index] - self.instrument.views[owner].planes.start
        return self._components[owner].describe_bin(plane, self.pixel[index])


@kernel
def _balls(pixels: Pixels, starts: Array) -> Array:
    balls = np.zeros((4, len(starts) - 1))
    for block in range(len(starts) - 1):
        columns = pixels.column[starts[block] : starts[block + 1]]
        centre, square = (0.0, 0.0, 0.0), 0.0
        for column in columns:
            centre = plus(centre, 1 / len(columns), column_of(pixels.geometry, 0, column))
        for column in columns:
            offset = plus(centre, -1.0, column_of(pixels.geometry, 0, column))
            square = max(square, dot(offset, offset))
        balls[0, block], balls[1, block], balls[2, block] = centre
        balls[3, block] = square**0.5
    return balls


def _require_exposure(component: Component, counts: np.ndarray, live: np.ndarray, backgrounds: list) -> None:
    """Refuse photons that nothing can account for, unless the user has masked them."""
    if live.all():
        return
    stray = (counts > 0) & ~live & component.grid.on_sky
    for factor in (component.mask, component.weights):
        if factor is not None:
            stray &= factor.reshape(len(factor), -1) > 0
    for cube in backgrounds:
        stray &= cube == 0
    if stray.any():
        plane, pixel = np.argwhere(stray)[0]
        raise InputError(
            f"There is a photon in {component.describe_bin(plane, pixel)}, which has neither exposure nor "
            "background. Check that the files belong together, or mask that bin."
        )
