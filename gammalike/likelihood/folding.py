"""Folds sources and backgrounds through the response, into the bins that the likelihood visits."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gammalike.errors import unknown
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.pixel_integrals import over_map, over_pixels
from gammalike.models.shapes import Extended, Shape, Template
from gammalike.parallel import kernel, thread_count, thread_map
from gammalike.response.radial import Profiles
from gammalike.sky.directions import axes_at
from gammalike.sky.values import Array

T = TypeVar("T")

# The cache holds about so many footprints, within limits on its bytes.
_KEPT_FOOTPRINTS, _CACHE_BYTES = 120, (100e6, 2e9)
_THREADED_BINS = 60_000
# From here on a fit waits for memory, and footprints are kept in single precision.
_SINGLE_BINS = 400_000
_NUDGE, _SIZE_STEP = 1e-5, 1e-3


class Footprint(NamedTuple):
    """Where an emitter's photons land. The first axis is the value, then any position derivatives."""

    bins: Array
    """(1 or 3, profiles, bins): each profile's share in each listed bin."""
    totals: Array
    """(1 or 3, planes, profiles): its weighted sum over the whole map."""
    exposure: Array
    """(1 or 3, energies): the exposure times the energy rule's widths."""


class Folder:
    """Makes footprints for one dataset and remembers the recent ones, so that related fits share them."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.bins, self.instrument = data, data.bins, data.instrument
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self.sums: deque[Any] = deque(maxlen=6)
        """The latest of `counts_of`."""
        self._bytes, self._passing = 0, False
        self._precision = np.dtype(np.float32 if self.bins.size > _SINGLE_BINS else float)
        footprint_bytes = self._precision.itemsize * self.instrument.psf.per_plane * self.bins.size
        self._most_bytes = np.clip(_KEPT_FOOTPRINTS * footprint_bytes, *_CACHE_BYTES)

    @contextmanager
    def passing(self) -> Iterator[None]:
        """What is made meanwhile will hardly be wanted again, so it takes no room from the rest."""
        before, self._passing = self._passing, True
        try:
            yield
        finally:
            self._passing = before

    def remembered(self, key: Any, make: Callable[[], T]) -> T:
        """`make()`, which returns a tuple, or what it returned for this key a short while ago."""
        if key not in self._kept:
            made: Any = make()
            if self._passing and self._most_bytes > _CACHE_BYTES[0]:
                return made
            self._kept[key] = made, sum(getattr(part, "nbytes", 0) for part in made) + 1000
            self._bytes += self._kept[key][1]
            while self._bytes > self._most_bytes and len(self._kept) > 1:
                self._bytes -= self._kept.popitem(last=False)[1][1]
        self._kept.move_to_end(key)
        return self._kept[key][0]

    def background(self, name: str) -> Footprint:
        if name not in self.data.background_names:
            raise unknown("background", name, self.data.background_names)
        return self.remembered(name, lambda: self._background(name))

    def _background(self, name: str) -> Footprint:
        values, totals = self.bins.background(name)
        return Footprint(values[None, None], totals[None, :, None], np.empty(0))

    def source(self, shape: Shape, size: float | None, vector: Array, *, slopes: bool) -> Footprint:
        """A shape at `vector`; with `slopes`, also its derivatives per radian towards the east and the north."""
        if isinstance(shape, Template):
            return self.remembered(shape.image, lambda: self._template(shape))
        key = type(shape), size, vector.round(13).tobytes()
        slopes = slopes or (key, True) in self._kept
        return self.remembered(
            (key, slopes), lambda: self._source(self.instrument.profiles(shape, size), axes_at(vector), slopes)
        )

    def _template(self, template: Template) -> Footprint:
        bins, instrument = self.bins, self.instrument
        parts = list(zip(instrument.images(template), instrument.views, bins.spans, strict=True))
        values = np.vstack(
            [images[bins.plane[span] - view.planes.start, :, bins.pixel[span]] for images, view, span in parts]
        )
        totals = np.vstack([np.einsum("kjp,kp->kj", images, view.weights) for images, view, _ in parts])
        exposure = instrument.exposure_at(template.vector[None]) * instrument.rule.widths
        return Footprint(np.ascontiguousarray(values.T[None], self._precision), totals[None], exposure)

    def _source(self, profiles: Profiles, axes: Array, slopes: bool) -> Footprint:
        bins, instrument = self.bins, self.instrument
        orders = 3 if slopes else 1
        values = np.empty((orders, profiles.per_plane, bins.size), self._precision)
        totals = np.zeros((orders, instrument.plane_count, profiles.per_plane))

        pieces = thread_count() if bins.size > _THREADED_BINS else 1
        cuts = [bins.size * piece // pieces for piece in range(pieces + 1)]
        running = thread_map(
            lambda i: over_pixels(
                axes, profiles, bins.geometry, bins.corners, bins.plane, cuts[i], cuts[i + 1], values
            ),
            range(pieces),
        )
        for view, edges in zip(instrument.views, bins.edges, strict=True):
            over_map(axes, profiles, view.planes.start, edges, view.areas * ~bins.crowded[view.planes], totals)
        exposure = instrument.exposure_at(np.vstack([axes[0], axes[0] + _NUDGE * axes[1:orders]]))
        exposure[1:] = (exposure[1:] - exposure[0]) / _NUDGE
        list(running)

        # A source with no photons in the map can come out a rounding error below zero.
        np.maximum(totals[0], 0, out=totals[0])
        for plane in np.flatnonzero(bins.crowded):
            span = slice(bins.starts[plane], bins.starts[plane + 1])
            totals[:, plane] = values[:, :, span] @ bins.sum_weight[span]
        return Footprint(values, totals, exposure * instrument.rule.widths)

    def size_slope(self, shape: Extended, size: float, vector: Array) -> Footprint:
        """The derivative of an extended source's footprint with its size, per degree."""
        key = "size", type(shape), size, vector.round(13).tobytes()
        return self.remembered(key, lambda: self._size_slope(shape, size, vector))

    def _size_slope(self, shape: Extended, size: float, vector: Array) -> Footprint:
        profiles, here = self.instrument.profiles(shape, size), self.source(shape, size, vector, slopes=False)
        step = _SIZE_STEP * min(size, math.degrees(math.sqrt(profiles.core.min())))
        # With the same core, each pixel is integrated by the same rule, whose error cancels.
        grown = self.instrument.profiles(shape, size, 1 + step / size)._replace(core=profiles.core)
        larger = self._source(grown, axes_at(vector), slopes=False)
        return Footprint((larger.bins - here.bins[:1]) / step, (larger.totals - here.totals[:1]) / step, here.exposure)


@kernel
def add_planes(shares: Array, coefficients: Array, starts: Array, out: Array) -> None:
    """Add to `out`, which begins at bin `starts[0]`, a footprint's shares times (planes, profiles) coefficients."""
    for plane in range(len(coefficients)):
        target = out[starts[plane] - starts[0] : starts[plane + 1] - starts[0]]
        for j in range(len(shares)):
            share, coefficient = shares[j, starts[plane] : starts[plane + 1]], coefficients[plane, j]
            for i in range(len(target)):
                target[i] += coefficient * share[i]
