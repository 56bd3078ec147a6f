"""The likelihood of a local problem at many shapes of some sources, with all that is linear integrated out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.likelihood.component import scales_of
from gammalike.likelihood.design import Design
from gammalike.likelihood.flux.integral import FluxRule
from gammalike.likelihood.flux.marginal import log_marginal, marginal_integral
from gammalike.likelihood.linear import Linear, sum_of_products
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.models.model import Model
from gammalike.models.spectra import flux_nodes
from gammalike.parallel import kernel, thread_map
from gammalike.sky.values import Array

# The columns of a result: the two integrals of `integrate`, the maximum of ln L, and the flux there.
WHOLE, BELOW, HEIGHT, BEST_FLUX = range(4)
MOST_NODES = 600
_LEAST_MEAN = 1e-30
# In rows of the design: the work from which threads pay.
_THREADED = 3000


class Shapes(NamedTuple):
    """One source at each of many points."""

    vectors: Array
    values: Array
    """(points, the keys of its `SourcePriors.shape`)"""


class Marginal:
    """The flux of each of `sources` is flat from zero, but for the first if it has a `FluxRule`.

    The other free parameters of the model are made linear where it has them, and have flat priors.
    """

    def __init__(self, design: Design, model: Model, linear: Sequence[str], sources: Sequence[SourcePriors]) -> None:
        """`model` is fitted, and holds the `sources`. Of the rest, only the `linear` parameters vary."""
        self.design, self.sources = design, sources
        names, modes = [one.source.name for one in sources], design.modes
        rest = SkyLikelihood(design.with_rest(design.rest), model.without(*names), linear)
        state = rest.at(rest.start)
        self._inverse = 1 / np.maximum(state.expected, _LEAST_MEAN)
        slopes, totals = state.slopes.matrix(), state.slopes.totals
        room = np.array([rest.lower, rest.upper]) - rest.start
        if modes:
            slopes, totals = np.vstack([slopes, modes.counts]), np.r_[totals, modes.totals]
            room = np.hstack([room, np.full((2, len(modes.totals)), math.inf) * [[-1], [1]]])
        own, size = len(sources), len(sources) + len(totals)
        stiffness = np.zeros((size, size))
        if modes:
            stiffness[size - len(modes.totals) :, size - len(modes.totals) :] = modes.stiffness
        matrix = np.vstack([np.zeros((own, design.bins.size)), slopes * self._inverse])
        limits = np.r_[np.zeros(own), room[0]], np.r_[np.full(own, math.inf), room[1]]
        self._linear = Linear(design.bins.counts, matrix, np.r_[np.zeros(own), totals], stiffness, *limits)
        fitted = [model.source(name).spectrum(design.instrument.rule.energies) for name in names]
        self._start = np.r_[[one @ design.instrument.photons_per_density for one in fitted], 0 * totals]
        self.base = float(state.counts @ -np.log(self._inverse) - state.total)
        """ln L without the sources."""
        # The flat prior of a source is on its flux, whatever its normalisation is.
        spectra = [one.spectrum for one in model.sources if one.norm_name in linear]
        self._measure = sum(math.log(one.integral_gradient(*design.data.energy_range)[0]) for one in spectra)

    def _spectra(self, priors: SourcePriors, shapes: Shapes) -> tuple[Array, Array]:
        """For each point: the (planes, profiles) coefficients for about one photon, and the flux of that."""
        instrument, spectrum = self.design.instrument, priors.source.spectrum
        rule, (nodes, weights) = instrument.rule, flux_nodes(*self.design.data.energy_range)
        distinct, which = np.unique(shapes.values, axis=0, return_inverse=True)
        own, energies = (
            {key: one.value for key, one in list(spectrum.parameters.items())[1:]},
            np.r_[rule.energies, nodes],
        )
        settings = (own | dict(zip(priors.shape, row, strict=True)) for row in distinct.tolist())
        everywhere = np.array([spectrum.form(energies, [one[key] for key in own])[0] for one in settings])
        forms, fluxes = np.hsplit(everywhere, [len(rule.energies)])
        photons = np.maximum(forms @ instrument.photons_per_density, 1e-300)
        forms *= scales_of(priors.source.name, self.design.data.components, rule.spans) * rule.widths / photons[:, None]
        vectors, places = np.unique(shapes.vectors, axis=0, return_inverse=True)
        counts = forms[which.ravel()] * instrument.exposure_at(vectors)[places.ravel()]
        return rule.coefficients(counts), np.maximum(fluxes @ weights / photons, 1e-200)[which.ravel()]

    def at(
        self, shapes: Sequence[Shapes], rule: FluxRule | None, origin: float = 0.0, *, with_nodes: bool = False
    ) -> tuple[Array, Array, Array]:
        """The columns of a result for each point; then any flux nodes, and the points that they belong to.

        The integrals are of the marginal likelihood over exp(`origin`), raised to the rule's power.
        """
        spectra = [self._spectra(*pair) for pair in zip(self.sources, shapes, strict=True)]
        coefficients, units = (np.stack(arrays, axis=1) for arrays in zip(*spectra, strict=True))
        # Points that differ only in their spectra share their footprints.
        sizes = [
            one.values[:, -1:] * priors.is_sized if priors.shape else one.values
            for priors, one in zip(self.sources, shapes, strict=True)
        ]
        keys = np.hstack([*sizes, *(one.vectors for one in shapes)])
        order = np.lexsort(keys.T[::-1])
        groups = np.split(order, 1 + np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)))
        offset = origin - self._measure - (rule.power if rule else 1.0) * self.base

        def work(points: Array) -> tuple[Array, Array, Array]:
            images = [
                self.design.passing(
                    priors.source.shape,
                    float(one.values[points[0], -1]) if priors.is_sized else priors.source.shape.size,
                    one.vectors[points[0]],
                )
                for priors, one in zip(self.sources, shapes, strict=True)
            ]
            values = np.array([self.design.profiles_in_rows(one) for one in images])
            totals = np.array([one.totals[0] for one in images])
            nodes = np.empty((len(points), MOST_NODES * with_nodes, 4))
            sources = _Sources(
                values, totals, self.design.bins.starts, self._inverse, coefficients[points], units[points]
            )
            results, used = _integrate(self._linear, sources, self._start, rule or _NO_RULE, offset, nodes)
            return results, nodes[np.arange(nodes.shape[1]) < used[:, None]], points.repeat(used)

        pieces = [piece for group in groups for piece in np.array_split(group, math.ceil(len(group) / 256))]
        done = (thread_map if self.design.bins.size > _THREADED else map)(work, pieces)
        found, nodes, owners = map(np.concatenate, zip(*done, strict=True))
        results = np.empty_like(found)
        results[order] = found
        results[:, HEIGHT] += self.base
        return results, nodes, owners

    def log_volume(self) -> float:
        """The logarithm of the marginal likelihood, if there are no sources."""
        point, work = self._start.copy(), np.empty((2, self.design.bins.size))
        return log_marginal(self._linear, point, work)[1] + self._measure + self.base


_NO_RULE = FluxRule(0.0, 0.0, np.empty(0), 0.0, 0.0)


class _Sources(NamedTuple):
    values: Array
    """(sources, profiles, rows)"""
    totals: Array
    starts: Array
    inverse: Array
    coefficients: Array
    """(points, sources, planes, profiles)"""
    units: Array


@kernel
def _integrate(
    rest: Linear, sources: _Sources, start: Array, rule: FluxRule, origin: float, nodes: Array
) -> tuple[Array, Array]:
    model = Linear(
        rest.counts, rest.matrix.copy(), rest.totals.copy(), rest.stiffness, rest.lower.copy(), rest.upper.copy()
    )
    results, used, work = np.zeros((len(nodes), 4)), np.zeros(len(nodes), np.int64), np.empty((2, len(rest.counts)))
    for row in range(len(nodes)):
        measure, integrating = 0.0, len(rule.table) > 0
        for source in range(len(sources.values)):
            image, coefficients = model.matrix[source], sources.coefficients[row, source]
            image[:], model.totals[source] = 0.0, 0.0
            for plane in range(len(coefficients)):
                model.totals[source] += sum_of_products(coefficients[plane], sources.totals[source, plane])
                for j in range(coefficients.shape[1]):
                    coefficient = coefficients[plane, j]
                    for i in range(np.uint64(sources.starts[plane]), np.uint64(sources.starts[plane + 1])):
                        image[i] += coefficient * sources.values[source, j, i]
            for i in range(len(image)):
                image[i] = max(image[i], 0.0) * sources.inverse[i]
            if source or not integrating:
                measure += math.log(sources.units[row, source])
        point, unit = start.copy(), sources.units[row, 0]
        if integrating:
            model.lower[0], model.upper[0] = math.exp(rule.low) / unit, math.exp(rule.high) / unit
            found = marginal_integral(model, point, origin - measure, rule, unit, work, nodes[row])
            results[row, WHOLE], results[row, BELOW], results[row, HEIGHT], used[row] = found
        else:
            results[row, HEIGHT], results[row, WHOLE] = log_marginal(model, point, work)
            results[row, WHOLE] += measure - origin
        results[row, BEST_FLUX] = point[0] * unit
    return results, used
