"""The null model in every bin, merged into cells wherever a group of positions cannot tell them apart."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.likelihood.bins import Rows
from gammalike.likelihood.cache import Cache
from gammalike.likelihood.cells import CellDesign
from gammalike.likelihood.design import Design
from gammalike.likelihood.footprints import COMPACT
from gammalike.likelihood.jacobian import Jacobian, Part
from gammalike.likelihood.pixel_integrals import AREA, LONGEST, MEAN_SHIFT, SIDE_1, SPREAD
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.quadtree import Focus
from gammalike.likelihood.sums import listed_counts
from gammalike.models.sources import Source
from gammalike.sky.values import Array

# How many cells at least span the core of the test source's image, or the distance to it.
_PER_CORE, _PER_DISTANCE = 4.0, 2.2
# In widths of a source's image and the test source's, summed.
_COUPLED = 10.0
_LEAST_MEAN = 1e-15


class NullCells(NamedTuple):
    """Weights are folded in, so that the effective counts w·n are Poisson with these means."""

    starts: Array
    """Where each begins among the field's bins."""
    rows: Rows
    means: Array
    factors: Array
    """The weighted solid angle, over that of the row's pixel."""
    parameters: Array
    """Which of the refitted parameters may matter here."""
    slopes: Array
    """(parameters, cells): ∂ln λ."""
    room: Array
    """(2, parameters): how far each can move down and up."""
    errors: Array | None
    """(modes, cells): ∂ln λ for the model's errors, in units of their prior."""


def focus_round(positions: Array, core: Array, rim: float) -> Focus:
    """For test sources at these positions, whose images have this `Profiles.core` and `rim`."""
    centre = positions.mean(axis=0)
    slack = float(np.linalg.norm(positions - centre, axis=1).max())
    return Focus(centre, core * (_PER_DISTANCE / _PER_CORE) ** 2, rim, 0.8 * slack, _PER_DISTANCE)


class NullField:
    def __init__(self, likelihood: SkyLikelihood, values: Array, test_width: float) -> None:
        """`values` are the fitted ones."""
        self.data, self.model = likelihood.design.data, likelihood.model_at(values)
        self.instrument = self.data.instrument
        # With a count in every bin, the rows are all the bins that are used, and their counts are the weights.
        pairs = zip(self.instrument.views, self.data.components, strict=True)
        ones = [(view.weights > 0).astype(np.uint8).reshape(one.counts.data.shape) for view, one in pairs]
        self._design = Design(self.data.with_counts(ones))
        bins = self._design.data.bins
        bins.cache = Cache(0)
        self.means = bins.counts * listed_counts(self._design, self.model.emitters).clip(0)
        if not self.means.any():
            raise InputError(
                "The null predicts no photons, so there is no noise to simulate: "
                "it has no background, or one that was fitted to data with no photons."
            )
        self._means = bins.quadtree.sums(self.means)
        self._areas = bins.quadtree.sums(bins.counts * bins.pixels.geometry[AREA].take(bins.pixels.column))

        self._correction = likelihood.design.correction
        if self._correction:
            self.factor = likelihood.at(values).coupling.factor
            """The Cholesky factor of the errors' curvature."""
            diffuse = self._correction.diffuse
            weighted = bins.counts * (diffuse.listed(bins) if diffuse else 0.0)
            self._backgrounds = weighted, bins.quadtree.sums(weighted)

        trust_radii = likelihood.trust_radii(values)
        self._room = np.clip([likelihood.lower - values, likelihood.upper - values], -trust_radii, trust_radii)
        self._responders, self._diffuse = [], {}
        for one in likelihood.varying:
            parts, emitter = one.term.slopes(one.values(values.tolist()), one.rows), self.model[one.emitter.name]
            terms = [(part.parameter, part.footprint.recipe, part.order, part.coefficients) for part in parts]
            if isinstance(emitter, Source) and parts[0].footprint.is_compact:
                reach = _COUPLED * (image_width(likelihood.design, emitter) + test_width)
                self._responders.append(_Responder(terms, emitter.shape.vector, math.radians(reach)))
                continue
            self._responders.append(_Responder(terms, np.zeros(3), math.inf))
            weighted = self._design.following(terms[0][1]).values[0] * bins.counts
            self._diffuse[terms[0][1]] = [(row.astype(np.float32), bins.quadtree.sums(row)) for row in weighted]

    def cells(self, foci: Sequence[Focus]) -> NullCells:
        bins, design = self._design.data.bins, CellDesign(self._design, foci)
        cells, geometry = design.cells, design.bins.pixels.geometry
        means, merged = cells.pick(self.means, self._means), cells.node >= 0
        means[means < _LEAST_MEAN] = 0
        factors = cells.pick(bins.counts, self._areas) / np.where(merged, geometry[AREA], 1)
        # An image's mean over a cell stays bounded for the sources that the cell does not resolve.
        growth = 1 + bins.quadtree.squares[cells.node[merged], 3] ** 2 / (6 * geometry[MEAN_SHIFT, merged])
        geometry[SIDE_1:AREA, merged] *= np.sqrt(growth)
        geometry[MEAN_SHIFT, merged] *= growth
        geometry[SPREAD, merged] *= growth**2
        # A null distribution needs its pixels' integrals to a few in a thousand, which simpler rules give.
        geometry[LONGEST] /= 4

        diffuse = {
            recipe: design.in_every_row(
                np.array([cells.pick(*one) / factors for one in sums]), np.empty((0, 0)), np.empty(0), recipe
            )
            for recipe, sums in self._diffuse.items()
        }
        terms = [term for one in self._responders if one.reaches(foci) for term in one.terms]
        parameters, places = np.unique(np.array([term[0] for term in terms], int), return_inverse=True)
        parts = [
            Part(place, design.following(recipe) if recipe[0] in COMPACT else diffuse[recipe], order, coefficients)
            for place, (_, recipe, order, coefficients) in zip(places, terms, strict=True)
        ]
        slopes = Jacobian(parts, len(parameters), design.lattice).matrix()
        per_count = np.divide(factors, means, out=np.zeros(len(means)), where=means > 0)
        slopes *= per_count
        errors = None
        if self._correction:
            errors = self._correction.on(design.bins, cells.pick(*self._backgrounds) / factors).matrix()
            errors *= per_count.astype(np.float32)
        room = self._room[:, parameters]
        return NullCells(cells.first, design.bins, means, factors, parameters, slopes, room, errors)

    @property
    def error_count(self) -> int:
        return self._correction.size if self._correction else 0


class _Responder(NamedTuple):
    """An emitter with refitted parameters."""

    terms: list[tuple[int, tuple, int, Array]]
    """The `Part` of each derivative, with its footprint's recipe."""
    vector: Array
    reach: float

    def reaches(self, foci: Sequence[Focus]) -> bool:
        return self.reach == math.inf or any(
            np.linalg.norm(focus.vector - self.vector) < self.reach + focus.slack for focus in foci
        )
