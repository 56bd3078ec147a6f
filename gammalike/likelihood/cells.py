"""A large design with its bins merged into cells, which are small near some sources and grow further out.

A cell keeps its bins' counts and their mean expectation, so it has nearly their curvature of ln L. It loses the detail
of their scatter, which decides the slope of ln L. That is put back through each footprint's total.
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np

from gammalike.likelihood.bins import Rows
from gammalike.likelihood.cache import Cache
from gammalike.likelihood.design import Design
from gammalike.likelihood.footprints import EVERYWHERE, Footprint, Split
from gammalike.likelihood.jacobian import Part
from gammalike.likelihood.lattice import Lattice
from gammalike.likelihood.pixel_integrals import AREA
from gammalike.likelihood.quadtree import Cells, Focus
from gammalike.likelihood.systematics.correction import Correction
from gammalike.models.shapes import Shape, Template
from gammalike.response.radial import Profiles
from gammalike.sky.directions import separation
from gammalike.sky.values import Array

# A cell in which a bright source is unresolved has a mean expectation far above that of most of its area.
_MOST_UNEVEN = 1.05
# In cores: beyond this an image holds a millionth of its information.
_REACH = 10.0
# A source with less than this share of its image on the map is seen through its tail, which is then kept.
_TAIL = 0.03
# Far from all foci, so many cells still tell the backgrounds apart.
_LEAST_CELLS = 1500
# The least share of its exact total that a source keeps on cells.
_LEAST_TOTAL = 0.25


def focus_on(design: Design, shape: Shape, fineness: float, slack: float = 0.0, size: float | None = None) -> Focus:
    """`slack` is in degrees."""
    if isinstance(shape, Template):
        # Any of its pixels may be as sharp as a point.
        lit = shape.image.grid.centres[shape.image.data.ravel() > 0]
        reach = slack + float(np.nanmax(separation(lit, shape.vector)))
        return Focus(shape.vector, design.instrument.psf.core, 0.0, math.radians(reach), float(fineness))
    profiles = design.instrument.profiles(shape, size)
    return Focus(shape.vector, profiles.core, float(profiles.rim), math.radians(slack), float(fineness))


class Averages:
    """Of one model over the counts in each node of the quadtree."""

    def __init__(self, design: Design, expected: Array, inverse: Array, scores: Array) -> None:
        self.scores = scores
        """A footprint's product with these, less its total, is the slope of ln L along it."""
        self.design, self.expected, self._tree = design, expected, design.data.bins.quadtree
        self.ratios = design.bins.counts * inverse
        areas = design.bins.pixels.geometry[AREA].take(design.bins.pixels.column)
        self._counts = np.maximum(self._tree.squares[:, 4], 1e-300)
        arithmetic = self._tree.sums(design.bins.counts * expected / areas) / self._counts
        harmonic = self._counts / np.maximum(self._tree.sums(self.ratios * areas), 1e-300)
        self._density = np.minimum(arithmetic, _MOST_UNEVEN * harmonic)
        self._shares: dict[tuple, list[Array]] = {}

    def expected_in(self, cells: Cells, rows: Rows) -> Array:
        areas = np.where(cells.node < 0, 1.0, rows.pixels.geometry[AREA])
        return np.maximum(cells.pick(self.expected, self._density) * areas, 1e-300)

    def shares_in(self, cells: Cells, footprint: Footprint) -> Array:
        """(profiles, cells): the share of the expected counts, for a footprint that has a value in every bin."""
        profiles = footprint.values[0]
        if footprint.recipe not in self._shares:
            self._shares[footprint.recipe] = [self._tree.sums(self.ratios * one) / self._counts for one in profiles]
        single = profiles.take(cells.first, axis=1) / np.maximum(self.expected[cells.first], 1e-300)
        merged = [one[cells.node] if len(one) else 0.0 for one in self._shares[footprint.recipe]]
        return np.array([np.where(cells.node < 0, *pair) for pair in zip(single, merged, strict=True)])


class CellDesign(Design):
    """Sources on cells, as far out as they hold information. It has no totals, and serves for curvatures alone."""

    _reach = _REACH

    def __init__(self, whole: Design, foci: Sequence[Focus]) -> None:
        bins, self.whole = whole.data.bins, whole
        self.data, self.instrument, self.is_large = whole.data, whole.instrument, False
        self.cells = bins.quadtree.cells(foci, bins.counts, max(bins.photons / _LEAST_CELLS, 30))
        counts = self.cells.pick(bins.counts, bins.quadtree.squares[:, 4])
        pixels = self.cells.pixels(bins.quadtree, bins.pixels)
        self.bins = Rows(pixels, bins.plane[self.cells.first], counts, self.instrument.plane_count)
        self.lattice = Lattice.none(self.bins.starts)

    def _split(self, profiles: Profiles) -> Split:
        radii = profiles.rim + self._reach * np.sqrt(profiles.core)
        return Split.within(profiles, np.minimum(radii**2, EVERYWHERE))

    def image_of(self, part: Part) -> Footprint:
        """The footprint of a source's part, on the cells."""
        footprint, sizes = part.footprint, np.abs(part.coefficients)
        in_tail = footprint.recipe[0] == "source" and np.vdot(footprint.totals[0], sizes) < _TAIL * sizes.sum()
        return (self._uncut if in_tail else self).following(footprint.recipe)

    @cached_property
    def _uncut(self) -> Self:
        design = copy.copy(self)
        design.bins, design._reach = copy.copy(self.bins), math.inf
        design.bins.cache = Cache(self.bins.size)
        return design

    def _completed(self, runs: Array, values: Array, recipe: tuple, axes: Array) -> Footprint:
        return Footprint(runs, values, np.empty(0), np.empty(0), recipe)

    def correction_from(self, correction: Correction, averages: Averages, expected: Array) -> Correction:
        """The whole design's, on the cells. `expected` is the model there."""
        if not (diffuse := correction.diffuse):
            return correction.on(self.bins)
        whole = self.whole.in_every_row(diffuse.counts[None], np.empty(0), np.empty(0), diffuse.recipe)
        return correction.on(self.bins, averages.shares_in(self.cells, whole)[0] * expected)

    def averaged(self, footprint: Footprint, averages: Averages, expected: Array) -> Footprint:
        """A footprint that has a value in every bin, on the cells. `expected` is the model there."""
        values = averages.shares_in(self.cells, footprint) * expected
        return self.in_every_row(values, footprint.totals[0], footprint.exposure, footprint.recipe)


class LocalDesign(CellDesign):
    """At the model of its `Averages`, ln L has the same slope along every footprint as in the whole design."""

    _reach = math.inf

    def __init__(self, averages: Averages, foci: Sequence[Focus]) -> None:
        super().__init__(averages.design, foci)
        self._averages = averages
        self.expected = averages.expected_in(self.cells, self.bins)

    def _background(self, name: str) -> Footprint:
        return self._matched(self.averaged(self.whole.background(name), self._averages, self.expected))

    def _template(self, template: Template) -> Footprint:
        return self._matched(self.averaged(self.whole.template(template), self._averages, self.expected))

    def _completed(self, runs: Array, values: Array, recipe: tuple, axes: Array) -> Footprint:
        exact = self.whole.following(recipe)
        return self._matched(Footprint(runs, values, exact.totals, exact.exposure, recipe))

    def totals_of(self, runs: Array, values: Array, recipe: tuple) -> Array:
        _, shape, size, vector, _ = recipe
        key = (type(shape), size, vector.round(13).tobytes()), False
        exact = (
            self.whole.following(recipe) if key in self.whole.bins.cache else self.whole.passing(shape, size, vector)
        )
        return self._matching_totals(exact._replace(runs=runs, values=values), exact)

    def _matched(self, footprint: Footprint) -> Footprint:
        return footprint._replace(totals=self._matching_totals(footprint, self.whole.following(footprint.recipe)))

    def _matching_totals(self, merged: Footprint, exact: Footprint) -> Array:
        ratios, scores = self.bins.counts / self.expected, self._averages.scores
        orders = range(len(merged.values))
        totals = np.array([exact.totals[k] + merged.products(k, ratios) - exact.products(k, scores) for k in orders])
        if exact.recipe[0] == "source":
            # A source that has strayed from the fine cells could otherwise cost no photons, and grow without end.
            totals[0] = np.maximum(totals[0], _LEAST_TOTAL * exact.totals[0])
        return totals
