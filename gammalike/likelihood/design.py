"""The design of the likelihood: what each source and background puts in the rows, for any spectrum."""

import copy
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import numpy as np

from gammalike.errors import unknown
from gammalike.likelihood.bins import FEW_BINS, Rows
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.footprints import Footprint, Split, fit_caps, fold, products, to_single
from gammalike.likelihood.pixel_integrals import over_map
from gammalike.likelihood.systematics.correction import Correction
from gammalike.models.model import Model
from gammalike.models.shapes import Extended, Shape, Template
from gammalike.response.radial import Profiles
from gammalike.sky.directions import axes_at
from gammalike.sky.values import Array

_NUDGE, _SIZE_STEP = 1e-5, 5e-3


class Counts(NamedTuple):
    sites: Array
    """See `Lattice`."""
    totals: Array
    """For each plane, weighted and over the whole map."""


class Modes(NamedTuple):
    """Linear terms that every evaluation maximises over, with a Gaussian penalty."""

    counts: Array
    """(modes, rows)"""
    totals: Array
    stiffness: Array


class Design:
    """Makes footprints for one dataset, which remembers the recent ones, so that all its analyses share them."""

    rest: Counts | None = None
    """In a local problem: the counts of all that its model leaves out."""
    modes: Modes | None = None
    """In a local problem: how that rest responds."""
    varied: Collection[str] = ()
    """With a rest and a correction: the emitters that are not in that rest."""
    expected: Array
    """In a local problem: the fitted counts in its rows."""
    correction: Correction | None = None
    """The model's errors. A local problem has their response among its modes instead."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.instrument, self.lattice = data, data.instrument, data.bins.lattice
        self.bins: Rows = data.bins
        self.correction = data.correction
        self.is_large = self.bins.size > FEW_BINS
        """Whether its rows are worth merging into cells."""

    def with_rest(self, rest: Counts | None, modes: Modes | None = None) -> Self:
        changed = copy.copy(self)
        changed.rest, changed.modes = rest, modes
        return changed

    def with_correction(self, correction: Correction | None) -> Self:
        changed = copy.copy(self)
        changed.correction = correction
        return changed

    def for_model(self, model: Model) -> Self:
        """Without the errors of the images of sources that are gone, since those could stand in for them."""
        if not self.correction or not self.correction.images:
            return self
        names = [one.source.name for one in self.correction.images]
        gone = [name for name in names if name not in model and (self.rest is None or name in self.varied)]
        return self.with_correction(self.correction.without(gone)) if gone else self

    def remembered[T](self, key: Any, make: Callable[[], T]) -> T:
        return self.bins.cache.get(key, make)

    def in_rows(self, counts: Counts) -> Array:
        return self.lattice.to_bins(counts.sites.copy())

    def profiles_in_rows(self, footprint: Footprint) -> Array:
        """(profiles, rows): its values, with any parts on the lattice spread over the rows."""
        if not len(self.lattice.spacings) and np.array_equal(footprint.runs, self.bins.whole_planes):
            return np.asarray(footprint.values[0])
        _, planes, profiles = footprint.totals.shape
        values = np.empty((profiles, self.bins.size), np.float32)
        for profile, chosen in enumerate(np.eye(profiles)):
            footprint.add(0, np.tile(chosen, (planes, 1)), sites := np.zeros(self.lattice.size))
            values[profile] = self.lattice.to_bins(sites)
        return values

    def background(self, name: str) -> Footprint:
        if name not in self.data.background_names:
            raise unknown("background", name, self.data.background_names)
        return self.remembered(name, lambda: self._background(name))

    def _background(self, name: str) -> Footprint:
        values, totals = self.data.bins.background(name)
        return self.in_every_row(values[None], totals[:, None], np.empty(0), ("background", name))

    def in_every_row(self, values: Array, totals: Array, exposure: Array, recipe: tuple) -> Footprint:
        single = to_single(np.ascontiguousarray(values[None], float))
        return Footprint(self.bins.whole_planes, single, totals[None], exposure, recipe)

    def template(self, template: Template) -> Footprint:
        return self.remembered(template.image, lambda: self._template(template))

    def _template(self, template: Template) -> Footprint:
        bins, instrument = self.data.bins, self.instrument
        parts = list(zip(instrument.images(template), instrument.views, bins.spans, strict=True))
        values = np.vstack(
            [images[bins.plane[span] - view.planes.start, :, bins.pixel[span]] for images, view, span in parts]
        )
        totals = np.vstack([np.einsum("kjp,kp->kj", images, view.weights) for images, view, _ in parts])
        exposure = instrument.exposure_at(template.vector[None]) * instrument.rule.widths
        return self.in_every_row(values.T, totals, exposure, ("template", template))

    def source(self, shape: Shape, size: float | None, vector: Array, slopes: bool) -> Footprint:
        """A shape at `vector`; with `slopes`, also its derivatives per radian towards the east and the north."""
        if isinstance(shape, Template):
            return self.template(shape)
        key = type(shape), size, vector.round(13).tobytes()
        slopes = slopes or (key, True) in self.bins.cache
        return self.remembered((key, slopes), lambda: self._source(shape, size, vector, slopes))

    def _source(self, shape: Shape, size: float | None, vector: Array, slopes: bool) -> Footprint:
        axes = axes_at(vector) if slopes else vector[None]
        runs, values = fold(
            self.bins, self.lattice, self.instrument.profiles(shape, size), self._split_of(shape, size), axes
        )
        return self._completed(runs, to_single(values), ("source", shape, size, vector, slopes), axes)

    def passing(self, shape: Shape, size: float | None, vector: Array) -> Footprint:
        """As `source` for one use: it is not kept, and has no exposure."""
        profiles, recipe = self.instrument.profiles(shape, size), ("source", shape, size, vector, False)
        runs, values = fold(self.bins, self.lattice, profiles, self._split_of(shape, size), vector[None])
        single = to_single(values)
        return Footprint(runs, single, self.totals_of(runs, single, recipe), np.empty(0), recipe)

    def size_slope(self, shape: Extended, size: float, vector: Array) -> Footprint:
        """The derivative of an extended source's footprint with its size, per degree."""
        key = "size", type(shape), size, vector.round(13).tobytes()
        return self.remembered(key, lambda: self._size_slope(shape, size, vector))

    def _size_slope(self, shape: Extended, size: float, vector: Array) -> Footprint:
        grown, step = self._grown(shape, size)
        split, before = self._split_of(shape, size), self.source(shape, size, vector, False).values[:1]
        caps = np.where(split.caps[..., :1] > 0, np.maximum(fit_caps(grown, split.cuts), 1e-300), 0.0)
        runs, after = fold(self.bins, self.lattice, grown, split._replace(caps=caps), vector[None])
        recipe = "size_slope", shape, size, vector
        return self._completed(runs, to_single((after - before) / step), recipe, vector[None])

    def _grown(self, shape: Shape, size: float) -> tuple[Profiles, float]:
        """The profiles of a slightly larger size, and the step to it. A small image is linear in the size squared."""
        profiles = self.instrument.profiles(shape, size)
        core = math.degrees(math.sqrt(profiles.core.min()))
        step = _SIZE_STEP * core * max(core / size / 10, 1)
        grown = self.instrument.profiles(shape, size, math.sqrt(1 + 2 * step / size))
        # With the same core and rim, each site is integrated by the same rule, whose error cancels.
        return grown._replace(core=profiles.core), step

    def _split_of(self, shape: Shape, size: float | None) -> Split:
        return self.remembered(("split", type(shape), size), lambda: self._split(self.instrument.profiles(shape, size)))

    def _split(self, profiles: Profiles) -> Split:
        return Split.of(profiles, self.lattice)

    def _completed(self, runs: Array, values: Array, recipe: tuple, axes: Array) -> Footprint:
        exposure = self.instrument.exposure_at(np.vstack([axes[0], axes[0] + _NUDGE * axes[1:]]))
        exposure[1:] = (exposure[1:] - exposure[0]) / _NUDGE
        return Footprint(
            runs, values, self.totals_of(runs, values, recipe), exposure * self.instrument.rule.widths, recipe
        )

    def totals_of(self, runs: Array, values: Array, recipe: tuple) -> Array:
        """Of the footprint of a source, or of its slope with size."""
        (method, shape, size, vector, *_), bins = recipe, self.data.bins
        axes = axes_at(vector) if len(values) > 1 else vector[None]
        if method == "source":
            totals = self._outline_totals(self.instrument.profiles(shape, size), axes)
        else:
            profiles, (grown, step) = self.instrument.profiles(shape, size), self._grown(shape, size)
            totals = (self._outline_totals(grown, axes) - self._outline_totals(profiles, axes)) / step
        if bins.crowded.any():
            weights = self.remembered("sum weights", lambda: self.lattice.to_sites(bins.sum_weight))
            totals += [products(runs, order, weights, len(bins.crowded)) for order in values]
        return totals

    def _outline_totals(self, profiles: Profiles, axes: Array) -> Array:
        """Of the planes that are not summed bin by bin."""
        bins, totals = self.data.bins, np.zeros((len(axes), self.instrument.plane_count, profiles.per_plane))
        for view, edges in zip(self.instrument.views, bins.edges, strict=True):
            over_map(axes, profiles, view.planes.start, edges, view.areas * ~bins.crowded[view.planes], totals)
        # A source with no photons in the map can come out a rounding error below zero.
        np.maximum(totals[0], 0, out=totals[0])
        return totals

    def following(self, recipe: tuple[Any, ...]) -> Footprint:
        """This design's version of another one's footprint."""
        return getattr(self, recipe[0])(*recipe[1:])
