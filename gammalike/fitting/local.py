"""The local problem: a change to some sources of a fitted model, at a cost that does not grow with the field.

Those sources, the backgrounds and the few neighbours that respond unevenly stay a model, which any fit can take. The
rest is a fixed offset, and responds to second order along a few modes.
"""

import copy
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from gammalike.fitting.error_response import ErrorResponse, changes_of
from gammalike.fitting.weak_sources import is_weak
from gammalike.likelihood.cells import LocalDesign, focus_on
from gammalike.likelihood.design import Design, Modes
from gammalike.likelihood.logarithm import log_term
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.sums import listed_counts, plane_logarithms, plane_totals, rest_of
from gammalike.models.model import Model
from gammalike.models.parameter import owner_of
from gammalike.models.sources import Source
from gammalike.sky.directions import separation
from gammalike.sky.values import Array

TOLERANCE = 0.02
"""In TS: what a shortcut may cost. It is a fifth of the accuracy that a table's TS is held to."""
QUICK, FINE = 1.6, 4.0
"""Finenesses of cells; see `Focus`. With them a fall in TS is right to about 3% and 0.3%."""
# In widths of a source's image.
_BESIDE = 2.5
# Each neighbour adds cells to a large design.
_NEIGHBOURS_PER_FINENESS, _MOST_IF_SMALL = 2.5, 24
# In errors: how far a tested flux is followed upwards.
_REACH = 4.0
_RIDGE = 1e-9
# The errors respond to the images of so many changed sources.
_MOST_CHANGING = 8
# The share of the backgrounds that a correction in the rest may take away.
_MOST_TAKEN = 0.8


class Local(NamedTuple):
    design: Design
    model: Model
    """Its ln L is that of the whole model."""
    responses: Array
    """(the expansion's parameters, modes): how each of the first modes moves the rest. Any others are errors."""


class Expansion:
    """A model at its maximum, with its information."""

    def __init__(self, design: Design, model: Model, tested: Collection[str] = ()) -> None:
        """The normalisations of the `tested` sources take part even if they are fixed."""
        self.design, self.model = design.for_model(model), model
        free, parameters = model.free_parameters, model.parameters
        norms = (model.source(name).norm_name for name in tested)
        names = list(dict.fromkeys([*free, *(parameters[norm].link or norm for norm in norms)]))
        self.likelihood = SkyLikelihood(design, model, names)
        self.state = self.likelihood.at(self.likelihood.start)
        self.log_likelihood = self.state.log_likelihood
        self.free = np.arange(len(names)) < len(free)
        self.trust_radii = self.likelihood.trust_radii(self.likelihood.start)
        self._numbers = {emitter.name: number for number, emitter in enumerate(model)}
        self.owners = np.array([self._numbers[owner_of(name)] for name in names], int)
        """For each parameter, its emitter's place in the model."""

    @cached_property
    def scale(self) -> Array:
        """Each parameter's error with the others held; 0 if it has no effect."""
        diagonal = np.diag(self.state.information)
        return np.where(diagonal > 0, np.maximum(diagonal, 1e-300) ** -0.5, 0.0)

    @cached_property
    def information(self) -> Array:
        """In units of `scale`, as are all steps here."""
        return np.asarray(self.state.information * np.outer(self.scale, self.scale))

    @cached_property
    def loose(self) -> Array:
        likelihood = self.likelihood
        inside = (likelihood.lower < likelihood.start) & (likelihood.start < likelihood.upper)
        return np.asarray(self.free & inside & (self.scale > 0))

    @cached_property
    def covariance(self) -> Array:
        """Zero but for the loose parameters. A shape that the data hardly fix is held within its linear range."""
        block, covariance = np.ix_(self.loose, self.loose), np.zeros_like(self.information)
        prior = (self.scale[self.loose] / self.trust_radii[self.loose].clip(1e-300)) ** 2
        covariance[block] = np.linalg.inv(self.information[block] + np.diag(np.minimum(prior, 1e12) + _RIDGE))
        return covariance

    @cached_property
    def plane_heights(self) -> Array:
        """ln L in each plane."""
        return plane_logarithms(self.design, self.state.expected) - plane_totals(self.design, self.model.emitters)

    def owned_by(self, names: Collection[str]) -> Array:
        """Which parameters these emitters own."""
        return np.isin(self.owners, [self._numbers[name] for name in names if name in self._numbers])

    def response(self, pulls: Array, held: Array) -> Array:
        """The steps of the loose parameters that are not `held`, for these columns of gradient."""
        steps, stopped = self.covariance @ pulls, np.flatnonzero(held & self.loose)
        if len(stopped):
            steps -= self.covariance[:, stopped] @ np.linalg.solve(
                self.covariance[np.ix_(stopped, stopped)], steps[stopped]
            )
        steps[held] = 0
        return steps

    def sizes(self, steps: Array) -> Array:
        """For each emitter, the TS that its part of these steps is worth."""
        return np.bincount(self.owners, steps * (self._own_blocks @ steps), len(self.model))

    @cached_property
    def _own_blocks(self) -> Array:
        from scipy.sparse import csr_array

        return csr_array(self.information * (self.owners[:, None] == self.owners))

    @cached_property
    def _places(self) -> tuple[Array, Array, Array]:
        """For each emitter: its direction if it is a source that can respond, its width, and whether it is weak."""
        vectors, widths, weak = (
            np.full((len(self.model), 3), np.nan),
            np.zeros(len(self.model)),
            np.zeros(len(self.model), bool),
        )
        for one in self.likelihood.varying:
            if isinstance(one.emitter, Source) and any(self.free[row] for _, row in one.rows):
                number = self._numbers[one.emitter.name]
                vectors[number], widths[number] = one.emitter.shape.vector, image_width(self.design, one.emitter)
                weak[number] = is_weak(one, self.likelihood.start, self.state.information)
        return vectors, widths, weak

    def neighbours(self, sources: Sequence[Source], reach: float, most: int) -> list[str]:
        """Those whose response to a change in these sources, within `reach` degrees, is not linear. Most so first."""
        (vectors, widths, weak), likelihood = self._places, self.likelihood
        own, misfit = self.owned_by([source.name for source in sources]), np.zeros(len(self.model))
        for source in sources:
            norm = np.flatnonzero(self.owned_by([source.name]) & likelihood.is_norm & (self.scale > 0))
            gap = np.maximum(separation(vectors, source.shape.vector) - reach, 0) / image_width(self.design, source)
            beside = np.nan_to_num(gap, nan=np.inf) < _BESIDE
            # The shape of a weak source is arbitrary, so its gradient does not show that another would take photons.
            known = len(norm) and not reach and self.model.source(source.name).shape == source.shape
            misfit += np.where(beside & (weak | (not known)), 10 / (1 + np.nan_to_num(gap)), 0)
            if len(norm):
                misfit += self._misfit(norm[0], own)
        misfit[[self._numbers[one.name] for one in sources if one.name in self.model]] = 0
        ranked = np.argsort(-np.where(widths > 0, misfit, 0), kind="stable")
        return [self.model.emitters[n].name for n in ranked[:most] if widths[n] and misfit[n] > TOLERANCE]

    def _misfit(self, norm: int, own: Array) -> Array:
        """For each emitter, roughly the TS by which its linear response to the removal of a source is wrong."""
        likelihood, scale = self.likelihood, np.where(self.scale > 0, self.scale, 1)
        pulls = self.information[:, norm] * max(likelihood.start[norm] / scale[norm], _REACH)
        # A parameter on its limit responds alone, if at all.
        steps = np.where(self.loose, self.response(pulls, own), pulls * (self.free & ~own))
        room = np.minimum(likelihood.start - likelihood.lower, likelihood.upper - likelihood.start)
        bends = np.minimum(np.abs(steps) * scale / np.minimum(self.trust_radii, room).clip(1e-300), 1)
        worst = np.zeros(len(self.model))
        np.maximum.at(worst, self.owners, bends)
        return np.asarray(self.sizes(steps) * worst**2)

    def around(
        self,
        sources: Sequence[Source],
        fineness: float,
        *,
        reach: float = 0.0,
        neighbours: Collection[str] | None = None,
        responding: bool = True,
    ) -> Local:
        """For changes to these sources, which need not be in the model. Each may move or grow by `reach` degrees.

        Unless the rest is `responding`, it is held.
        """
        if neighbours is None:
            most = round(_NEIGHBOURS_PER_FINENESS * fineness) if self.design.is_large else _MOST_IF_SMALL
            neighbours = self.neighbours(sources, reach, most)
        names = [source.name for source in sources]
        emitters = self.model.with_linked([*names, *neighbours, *(one.name for one in self.model.backgrounds)])
        foci = [focus_on(self.design, source.shape, fineness, reach) for source in sources]
        foci += [focus_on(self.design, one.shape, 0.4 * fineness + 0.6) for one in emitters if isinstance(one, Source)]
        design, expected = self.state.near(foci)
        rest = rest_of(design, expected, emitters, 0.0)
        if isinstance(design, LocalDesign) or self.design.correction:
            # A cell's mean and its middle differ, and an image's error may be negative, so the rest can come out lower
            # than the backgrounds make up for. Where it is raised, each row keeps its n / λ.
            least = -_MOST_TAKEN * listed_counts(design, self.model.backgrounds) if self.design.correction else 0.0
            raised = expected + np.maximum(least - rest.sites, 0)
            design.bins = copy.copy(design.bins)
            design.bins.counts = design.bins.counts * raised / np.where(expected, expected, 1)
            design.expected = expected = raised
            rest.sites.clip(least, out=rest.sites)
        rest.totals[0] += log_term(design.bins.counts, expected)[0] - self.log_likelihood
        model, explicit = Model(emitters), self.owned_by([one.name for one in emitters])
        responses = self._responses(self.owned_by(names if responding else ()), explicit)
        correction = self.design.correction if responding else None
        if not responses.shape[1] and not correction:
            return Local(design.with_rest(rest), model, responses)
        own = SkyLikelihood(design.with_rest(rest), model, list(np.compress(explicit, self.likelihood.names)))
        slopes = own.at(own.start).slopes.matrix()
        # Each mode is the part of the rest's change that the model could mimic, and a penalty for the other part.
        block = self.information[np.ix_(explicit, explicit)]
        mimic = np.linalg.solve(block + 1e-7 * np.eye(len(block)), self.information[explicit] @ responses)
        curvatures, axes = np.linalg.eigh(np.eye(mimic.shape[1]) - mimic.T @ block @ mimic)
        counts, stiffness = (mimic.T * self.scale[explicit]) @ slopes, axes * curvatures.clip(1e-4) @ axes.T
        if correction:
            changes = np.vstack([slopes, *(changes_of(design, source, reach) for source in sources[:_MOST_CHANGING])])
            errors, penalty = ErrorResponse(self.state, design, expected).to(changes)
            counts, stiffness = np.vstack([counts, errors]), block_diag(stiffness, penalty)
        modes = Modes(counts, counts @ (design.bins.counts / np.maximum(expected, 1e-300)), stiffness)
        return Local(design.with_rest(rest, modes if len(counts) else None), model, responses)

    def _responses(self, driving: Array, explicit: Array) -> Array:
        """The independent ways in which the rest follows the `driving` parameters, each worth a TS of 1."""
        if not driving.any() or not (self.loose & ~explicit).any():
            return np.zeros((len(driving), 0))
        steps = self.response(self.information[:, driving], driving) * ~explicit[:, None]
        sizes, axes = np.linalg.eigh(steps.T @ self.information @ steps)
        telling = sizes > 1e-5
        return np.asarray(steps @ axes[:, telling] / np.sqrt(sizes[telling]))
