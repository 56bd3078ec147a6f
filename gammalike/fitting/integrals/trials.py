"""A source against its own absence, in the local problem round the places where it is tried."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gammalike.fitting.integrals.importance import Proposal, integrate_adaptively
from gammalike.fitting.integrals.marginal import HEIGHT, Marginal, Shapes
from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.local import Local
from gammalike.fitting.newton import Optimum, maximise
from gammalike.fitting.refit import Refitter
from gammalike.likelihood.flux.integral import FluxRule
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.sums import photons_of
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter, norm_of, owner_of
from gammalike.models.position_priors import AreaPrior
from gammalike.models.sources import Source
from gammalike.sky.directions import to_lonlat
from gammalike.sky.values import Array

# A neighbour is blended if its image shares this much with the source's, and this share of its flux is in doubt.
_ALIKE, _IN_DOUBT = 0.04, 0.15
_MOST_BLENDED_DIMENSIONS = 4
# In trust radii: the error up to which a parameter counts as linear.
_LINEAR = 0.7
# In ln L: how far from its own model a local problem needs no correction.
_EXACT_WITHIN = 4.0


class Best(NamedTuple):
    """A fit of the local problem."""

    likelihood: SkyLikelihood
    optimum: Optimum
    model: Model

    @classmethod
    def of(cls, likelihood: SkyLikelihood) -> Best:
        optimum = maximise(likelihood, tolerance=1e-3)
        return cls(likelihood, optimum, likelihood.model_at(optimum.values))

    @property
    def height(self) -> float:
        """ln L, kept finite where the model forbids the data."""
        state = self.optimum.at
        if state.log_likelihood > -math.inf:
            return self.optimum.log_likelihood
        return float(state.counts @ np.log(np.maximum(state.expected, 1e-30)) - state.total)

    def measured(self) -> set[str]:
        """The parameters whose error, with the others held, is within their linear range."""
        errors = np.maximum(np.diag(self.optimum.at.information), 1e-300) ** -0.5
        linear = errors < np.minimum(_LINEAR * self.likelihood.trust_radii(self.optimum.values), 1e140)
        return set(np.compress(linear, self.likelihood.names).tolist())

    def proposal(self, sources: Sequence[SourcePriors]) -> Proposal:
        """The Gaussian approximation of these sources' posterior, in the coordinates of their priors."""
        likelihood, values = self.likelihood, self.optimum.values

        def coordinates(step: Array) -> Array:
            moved = np.clip(values + step, likelihood.lower, likelihood.upper)
            model = likelihood.model_at(moved, only=[one.source.name for one in sources])
            return np.concatenate([one.coordinates(model.source(one.source.name)) for one in sources])

        information, trust_radii = self.optimum.at.information, likelihood.trust_radii(values)
        information = information + np.diag((2 * trust_radii.clip(1e-100)) ** -2)
        scale = np.maximum(np.diag(information), 1e-300) ** -0.5
        covariance = np.linalg.inv(information * np.outer(scale, scale) + 1e-8 * np.eye(len(scale)))
        sampled = np.isin([owner_of(name) for name in likelihood.names], [one.source.name for one in sources])
        rows, middle = np.flatnonzero(sampled & ~likelihood.is_norm), coordinates(0 * values)
        steps = 0.3 * np.eye(len(values))[rows] * scale * np.where(values < likelihood.upper, 1, -1)
        slopes = np.array(
            [(coordinates(step) - middle) / (step.sum() / scale[row]) for row, step in zip(rows, steps, strict=True)]
        )
        slopes = slopes.reshape(len(rows), len(middle))
        return Proposal(middle, slopes.T @ covariance[np.ix_(rows, rows)] @ slopes)


class Trials:
    """The free parameters of the refitter's model are marginalised. Integrals are relative to that for the null."""

    def __init__(
        self, refitter: Refitter, local: Local, priors: SourcePriors, rule: FluxRule, null_height: float
    ) -> None:
        """The refitter's model may hold the source. `null_height` is its exact maximum without it."""
        self.design, self.priors, self.rule, self.name = local.design, priors, rule, priors.source.name
        self._refitter, self._local, self._exact_null = refitter, local, null_height
        self._rest = local.model.without(self.name) if self.name in local.model else local.model
        self.null = Best.of(SkyLikelihood(self.design, self._rest))
        self.best: Best
        self.blended: list[SourcePriors] = []

    def gain(self, best: Best) -> float:
        """ln(L / L₀)"""
        return best.height - self.null.height

    def fit(self, source: Source, loose: Collection[str] = (), *, moves: bool = False) -> Best:
        """With its flux and the `loose` keys free within their priors, and its position if it `moves`."""
        changes = {key: Parameter(parameter.value, False) for key, parameter in source.parameters.items()}
        for key in loose:
            prior = self.priors.shape[key]
            changes[key] = Parameter(min(max(changes[key].value, prior.low), prior.high), min=prior.low, max=prior.high)
        for key in ("ra", "dec") if moves else ():
            changes[key] = Parameter(changes[key].value, True, *source.rules[key].possible)
        key, norm = next(iter(source.parameters.items()))
        low, high = np.exp([self.rule.low, self.rule.high]) / self._flux_per_norm(source)
        changes[key] = Parameter(min(max(norm.value, low), high), min=low, max=high)
        return self.maximise(source.with_parameters(changes))

    def maximise(self, source: Source) -> Best:
        """With the source's own free parameters and limits, from whichever state of the rest suits it better."""
        rests = [self._rest, self.null.model] if self._rest.free_parameters else [self._rest]
        starts = (SkyLikelihood(self.design, rest.with_sources(source)) for rest in rests)
        return Best.of(max(starts, key=lambda one: one.log_likelihood(one.start)))

    def top(self, source: Source, area: AreaPrior | None) -> float:
        """The highest ln(L / L₀) within the priors, from a source that is near it."""
        best = self.fit(source, self.priors.shape)
        if area is not None:
            vector = (
                self.fit(best.model.source(self.name), self.priors.shape, moves=True)
                .model.source(self.name)
                .shape.vector
            )
            moved = placed(best.model.source(self.name), area.vectors(*area.coordinates(vector)))
            best = max(best, self.fit(moved, self.priors.shape), key=self.gain)
        return self.gain(best) + self.shortfall(best)

    def shortfall(self, best: Best) -> float:
        """What the local problem misses of this fit's ln(L / L₀)."""
        refitter, source, exact = self._refitter, best.model.source(self.name), best.height
        if self._local.design is refitter.design or self._exact_null == -math.inf:
            return 0.0
        if abs(best.height - refitter.log_likelihood) > _EXACT_WITHIN:
            rest = refitter.model.without(self.name) if self.name in refitter.model else refitter.model
            held = {key: Parameter(parameter.value, False) for key, parameter in source.parameters.items()}
            exact = refitter.refit(rest.with_sources(source.with_parameters(held))).log_likelihood
        return exact - self._exact_null - self.gain(best)

    def _flux_per_norm(self, source: Source) -> float:
        return float(source.spectrum.integral_gradient(*self.design.data.energy_range)[0])

    def source_at(self, shapes: Shapes, flux: float) -> Source:
        """At the first of these points."""
        settings = zip(self.priors.shape, shapes.values[0].tolist(), strict=True)
        source = placed(self.priors.source, shapes.vectors[0])
        source = source.with_parameters({key: Parameter(value, False) for key, value in settings})
        key, norm = next(iter(source.parameters.items()))
        return source.with_parameters({key: replace(norm, value=flux / self._flux_per_norm(source))})

    def blends_with(self, best: Best) -> list[SourcePriors]:
        """The neighbours with a free shape whose flux the source could take, which Laplace's method cannot serve.

        Their shapes come loose where they have little flux.
        """
        names, information, found = best.likelihood.names, best.optimum.at.information, []
        own = names.index(best.model.source(self.name).norm_name)
        for neighbour in best.model.sources:
            if neighbour.name == self.name or neighbour.norm_name not in names:
                continue
            row = names.index(neighbour.norm_name)
            if not (product := information[own, own] * information[row, row]) > 0:
                continue
            shared, flux = min(information[own, row] ** 2 / product, 1 - 1e-9), best.optimum.values[row]
            taken = abs(flux - self.null.model.parameters[neighbour.norm_name].value) / 2
            if shared > _ALIKE and max((information[row, row] * (1 - shared)) ** -0.5, taken) > _IN_DOUBT * flux:
                priors = SourcePriors.flat(self.design, self._local.model, neighbour.name)
                found += [(shared, priors)] if priors and priors.dimensions else []
        ranked = [priors for _, priors in sorted(found, key=lambda pair: -pair[0])]
        dimensions = np.cumsum([priors.dimensions for priors in ranked])
        return ranked[: max(int(np.searchsorted(dimensions, _MOST_BLENDED_DIMENSIONS, "right")), 1)]

    def expand_about(self, best: Best, blended: Sequence[SourcePriors] = (), tolerance: float = 0.0) -> None:
        """Make the rest linear at this fit, but for the shapes of the `blended`, which are summed to the tolerance."""
        self.best, self.blended = best, list(blended)
        sampled = {self.name, *(one.source.name for one in blended)}
        # A shape that the data hardly fix is far from linear, and is held.
        measured = best.measured() & self.null.measured()
        linear = [name for name in self.null.likelihood.names if name in measured and owner_of(name) not in sampled]
        lone = [
            name
            for name in linear
            if name.endswith((".ra", ".dec")) and not {f"{owner_of(name)}.{key}" for key in ("ra", "dec")} <= measured
        ]
        linear = [name for name in linear if name not in lone]
        held = [name for name in self.null.likelihood.names if name not in linear and owner_of(name) not in sampled]
        # The volume of a flux depends steeply on its source's shape, so both hypotheses must hold the same one.
        theirs = best.measured() - self.null.measured()
        shapes = {name: (best if name in theirs else self.null).model.parameters[name].value for name in held}
        self._with_source = Marginal(self.design, self._reshaped(best.model, shapes), linear, [self.priors, *blended])
        without = Marginal(self.design, self._reshaped(self.null.model, shapes), linear, blended)
        self.null_error, self._origin = 0.0, 0.0
        if not blended:
            self._origin = without.log_volume()
        else:

            def integrand(points: Array) -> Array:
                shapes, log_prior = shapes_at(blended, points)
                return without.at(shapes, None, self.null.height)[0] + log_prior[:, None]

            proposals = [self.null.proposal(blended), best.proposal(blended)]
            nodes = integrate_adaptively(integrand, blended, proposals, tolerance)
            self._origin, self.null_error = nodes.log_integral() + self.null.height, nodes.errors[0]
        # Only the likelihood is raised to a power, not the volume.
        self._origin -= (1 - self.rule.power) * self.null.height

    def _reshaped(self, model: Model, values: dict[str, float]) -> Model:
        """With these values. A source whose shape they change keeps its photons, as far as its limits allow."""
        changed, norms = model.with_values(values), {}
        for name in dict.fromkeys(map(owner_of, values)):
            before, after = model[name], changed[name]
            if not isinstance(after, Source) or after.norm_name in values or not norm_of(after).free:
                continue
            if (photons := photons_of(self.design, after)) > 0:
                norm = norm_of(after).value * photons_of(self.design, before) / photons
                norms[after.norm_name] = float(np.clip(norm, *norm_of(after).limits))
        return changed.with_values(norms)

    def integrate(
        self, shapes: Sequence[Shapes], rule: FluxRule, *, with_nodes: bool = False
    ) -> tuple[Array, Array, Array]:
        """As `Marginal.at`, for the source and any blended neighbours. Its heights are ln(L / L₀)."""
        results, nodes, owners = self._with_source.at(shapes, rule, self._origin, with_nodes=with_nodes)
        results[:, HEIGHT] -= self.null.height
        return results, nodes, owners


def placed(source: Source, vector: Array) -> Source:
    ra, dec = map(float, to_lonlat(vector))
    return source.with_parameters({"ra": Parameter(ra, False), "dec": Parameter(dec, False)})


def shapes_at(sources: Sequence[SourcePriors], points: Array) -> tuple[list[Shapes], Array]:
    """For rows of the sources' coordinates, one source after another; and the logarithm of their prior."""
    parts = np.hsplit(points, np.cumsum([one.dimensions for one in sources])[:-1])
    shapes = [Shapes(*one.places(part)) for one, part in zip(sources, parts, strict=True)]
    return shapes, sum((one.log_prior(part) for one, part in zip(sources, parts, strict=True)), np.zeros(len(points)))
