"""A likelihood times its priors, in the coordinates that suit those priors."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.fitting.integrals.source_priors import SCALES, nearby_disk, shape_prior
from gammalike.fitting.minuit import descend, find_maximum
from gammalike.fitting.problem import Hypothesis, Problem
from gammalike.fitting.statistic import flux_prior
from gammalike.likelihood.custom import CustomLikelihood
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.protocol import Likelihood, Values
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.position_priors import AreaPrior
from gammalike.models.priors import LARGEST_LOGARITHM, LogUniformPrior, Prior, UniformPrior, as_prior
from gammalike.models.sources import Source
from gammalike.progress import track
from gammalike.sky.directions import to_lonlat
from gammalike.sky.values import FLUX_UNIT, Array

_SQUARE_SIDE = UniformPrior(-1.0, 1.0)
# A tail is negligible once the density times the distance from the mode has fallen by this much.
_NEGLIGIBLE, _FARTHEST = 12.0, 1e8


class Mode(NamedTuple):
    point: Array
    log_density: float
    covariance: Array

    @property
    def errors(self) -> Array:
        return np.sqrt(np.diag(self.covariance))


def prior_names(model: Hypothesis) -> list[str]:
    """What can have a prior. A source's normalisation is "<source>.flux", and a wholly free position is one entry."""
    names = dict.fromkeys(model.free_parameters)
    renamed = {}
    for source in model.sources if isinstance(model, Model) else ():
        renamed[source.norm_name] = f"{source.name}.flux"
        if {f"{source.name}.ra", f"{source.name}.dec"} <= names.keys():
            renamed |= {f"{source.name}.{key}": f"{source.name}.position" for key in ("ra", "dec")}
    return list(dict.fromkeys(renamed.get(name, name) for name in names))


def require_known(priors: Mapping[str, Any], *models: Hypothesis) -> None:
    known = [name for model in models for name in prior_names(model)]
    for name in priors.keys() - known:
        raise unknown("free parameter", name, known)


def with_source_defaults(
    problem: Problem, null: Hypothesis, alternative: Hypothesis, given: Mapping[str, Any]
) -> dict[str, Any]:
    """What is free in a source of only one sky model gets the prior that it would have in a named source."""
    defaults = {}
    for model, other in ((null, alternative), (alternative, null)) if isinstance(null, Model) else ():
        for name in set(prior_names(model)) - set(prior_names(other)) - given.keys():
            owner, _, key = name.rpartition(".")
            if isinstance(model[owner], Source) and key not in ("position", "ra", "dec"):
                defaults[name] = (
                    flux_prior(problem.data, None)
                    if key == "flux"
                    else shape_prior(problem.data, key, model.parameters[name])
                )
    return defaults | dict(given)


class Density:
    """L^power · prior. A parameter with no prior gets a flat one between its limits."""

    def __init__(
        self,
        problem: Problem,
        model: Hypothesis,
        given: Mapping[str, Any],
        power: float = 1.0,
        held: Sequence[Source] = (),
    ) -> None:
        """The `held` sources keep the photon flux that they have, whatever their spectrum's shape."""
        self.problem, self.model, self.power = problem, model, power
        self.priors: dict[str, Any] = {}
        self.axes: list[Prior] = []
        """The prior along each coordinate. A position has two, with `_areas` giving the rest of its density."""
        self.names: list[str] = []
        self.defaulted: list[bool] = []
        self._areas: dict[int, AreaPrior] = {}
        self._fluxes: dict[int, Source] = {}
        self._parameters: list[str] = []
        for name in prior_names(model):
            self._add(name, given.get(name))
        self._held = {model[one.name]: one.spectrum.integral(*problem.data.energy_range) for one in held}
        self._parameters += [source.norm_name for source in self._held]
        if isinstance(model, Model):
            self._objective: Any = SkyLikelihood(problem.design, model, self._parameters, self._parameters, plain=True)
        else:
            self._objective = problem.objective(model)

    def _add(self, name: str, given: Any) -> None:
        model, (owner, _, key), row = self.model, name.rpartition("."), len(self.axes)
        source = model[owner] if isinstance(model, Model) else None
        if isinstance(source, Source) and key == "position":
            area = nearby_disk(self.problem.design, source) if given is None else given
            if not isinstance(area, AreaPrior):
                raise InputError(f"Here the prior on {name} must be a DiskPrior or a BoxPrior, not {area!r:.60}.")
            self.priors[name] = self._areas[row] = area
            names = parameters = [f"{owner}.ra", f"{owner}.dec"]
            self.axes += [_SQUARE_SIDE] * 2
        else:
            names = parameters = [name]
            if isinstance(source, Source) and key == "flux":
                self._fluxes[row], parameters, unit, limits = source, [source.norm_name], FLUX_UNIT, (0.0, math.inf)
            else:
                unit, limits = model._rule(name).unit, model.parameters[name].limits
            pair = LogUniformPrior if source is not None and key in ("flux", *SCALES) else UniformPrior
            prior = UniformPrior() if given is None else as_prior(given, name, pair)
            self.priors[name] = prior.resolved(name, unit, limits)
            self.axes.append(self.priors[name])
        self.names += names
        self._parameters += parameters
        self.defaulted += [given is None and row not in self._areas] * len(names)

    @cached_property
    def bounds(self) -> Array:
        """(2, coordinates)"""
        return np.array([axis.coordinate([axis.low, axis.high]) for axis in self.axes]).reshape(-1, 2).T

    def values(self, points: Array) -> Array:
        """What `names` are at each row of coordinates."""
        values = np.empty_like(points)
        for row, axis in enumerate(self.axes):
            values[:, row] = axis.value(points[:, row])
        for row, area in self._areas.items():
            values[:, row : row + 2] = position_columns(area, area.vectors(points[:, row], points[:, row + 1]))
        return values

    def parameters(self, values: Array) -> dict[str, float]:
        """The model's own parameters for one row of `values`."""
        named = dict(zip(self._parameters, [*values.tolist(), *self._held.values()], strict=True))
        for source in (*self._fluxes.values(), *self._held):
            named[source.norm_name] /= self._flux_per_norm(source, named)
        return named

    def _flux_per_norm(self, source: Source, named: Mapping[str, float]) -> float:
        changes = {
            key: Parameter(named.get(one.link or f"{source.name}.{key}", one.value))
            for key, one in source.spectrum.parameters.items()
        }
        return (
            float(source.spectrum.with_parameters(changes).integral_gradient(*self.problem.data.energy_range)[0])
            or math.nan
        )

    def log_likelihood(self, points: Array) -> Array:
        """Without the power."""
        rows = track(self.values(points), "Integrating", len(points)) if len(points) > 200 else self.values(points)
        return np.array([self.log_likelihood_at(self.parameters(row)) for row in rows])

    def log_likelihood_at(self, parameters: Mapping[str, float]) -> float:
        return float(self._objective.log_likelihood(np.array([parameters[name] for name in self._parameters])))

    @cached_property
    def highest_likelihood(self) -> float:
        """ln L at its maximum within the priors' ends."""
        objective = CustomLikelihood(lambda points: self(points)[:, 1:], _AsLikelihood(self.mode.point, self.bounds))
        return max(
            objective.log_likelihood(descend(objective)), self(np.nan_to_num(self.best_fit, neginf=-300.0)[None])[0, 1]
        )

    def log_areas(self, points: Array) -> Array:
        """The part of `log_prior` that the `axes` leave out."""
        parts = (area.log_density(*points[:, row : row + 2].T) + math.log(4) for row, area in self._areas.items())
        return sum(parts, np.zeros(len(points)))

    def log_prior(self, points: Array) -> Array:
        return sum((axis.log_measure(z) for axis, z in zip(self.axes, points.T, strict=True)), self.log_areas(points))

    def __call__(self, points: Array) -> Array:
        """(points, 2): the logarithm of the density, and ln L."""
        inside, both = (
            ((points >= self.bounds[0]) & (points <= self.bounds[1])).all(axis=1),
            np.full((len(points), 2), -np.inf),
        )
        with np.errstate(divide="ignore", over="ignore"):
            both[inside, 1] = self.log_likelihood(points[inside])
            both[inside, 0] = self.power * both[inside, 1] + self.log_prior(points[inside])
        return both

    @cached_property
    def best_fit(self) -> Array:
        """The coordinates of the likelihood's maximum, brought within the priors."""
        best, point = self.problem.peak(self.model).model, np.empty(len(self.axes))
        named = {name: parameter.value for name, parameter in best.parameters.items()}
        for row, axis in enumerate(self.axes):
            value = named[self._parameters[row]] * (
                self._flux_per_norm(self._fluxes[row], named) if row in self._fluxes else 1
            )
            point[row] = axis.coordinate(np.clip(value, axis.low, axis.high))
        for row, area in self._areas.items():
            point[row : row + 2] = area.coordinates(best.source(self.names[row].rpartition(".")[0]).shape.vector)
        return point

    @cached_property
    def mode(self) -> Mode:
        if not self.axes:
            return Mode(np.empty(0), float(self(np.empty((1, 0)))[0, 0]), np.empty((0, 0)))
        # The best fit may lie where a prior is zero or infinite.
        inner = [a.coordinate(a.quantile([1e-3, 0.5, 1 - 1e-3])) if a.proper else [-30.0, 0.0, 30.0] for a in self.axes]
        lowest, middle, highest = np.clip(np.array(inner).T, *self.bounds)
        fitted = np.nan_to_num(self.best_fit, neginf=-30.0)
        proper = np.array([axis.proper for axis in self.axes])
        starts = np.array(
            [fitted, np.where(proper, fitted.clip(lowest, highest), fitted), np.where(proper, middle, fitted)]
        )
        heights = self(starts)[:, 0]
        if not np.isfinite(heights).any():
            raise InputError("The likelihood is zero both at its best fit within the priors and in their middle.")
        objective = CustomLikelihood(
            self, _AsLikelihood(starts[np.where(np.isfinite(heights), heights, -np.inf).argmax()], self.bounds)
        )
        optimum = find_maximum(objective)
        known = np.isfinite(np.diag(optimum.covariance))
        widest = np.where(proper, (highest - lowest) / 2, np.inf)
        # Against a limit the density falls linearly, over a distance that its slope gives.
        fallback = np.minimum(objective.scales, 1 / np.maximum(np.abs(objective.gradient(optimum.values)), 1e-300))
        covariance = np.where(np.outer(known, known), optimum.covariance, np.diag(fallback**2))
        shrink = np.minimum(widest / np.sqrt(np.diag(covariance)), 1)
        return Mode(optimum.values, optimum.log_likelihood, covariance * np.outer(shrink, shrink))

    def extent(self, row: int) -> list[Array]:
        """For each direction along a coordinate: ever farther places, up to its bound or to where nothing is left."""
        mode, axis, error = self.mode, self.axes[row], self.mode.errors[row]
        paths, sides = np.array([mode.covariance[row] / error, np.eye(len(self.axes))[row] * error]), []
        for sign, bound in zip((-1, 1), self.bounds[:, row], strict=True):
            places, distance = [], 2.0
            while sign * (bound - (place := mode.point[row] + sign * distance * error)) > 0:
                places.append(place)
                height = self(np.clip(mode.point + sign * distance * paths, *self.bounds))[:, 0].max()
                if height + math.log(distance) < mode.log_density - _NEGLIGIBLE - 8 * (distance < 10):
                    break
                if math.isinf(bound):
                    self.require_within_reach(row, place)
                distance *= 2.5 if distance < 10 else 4
            if axis.logarithmic and sign < 0 and not axis.proper and bound == -math.inf:
                # However small the likelihood is at zero, a prior with infinite weight there outweighs it.
                ends = np.where(np.arange(len(self.axes)) == row, [[-300.0], [-250.0]], mode.point)
                if math.inf > (ends := self._quietly(ends))[0] > ends[1] - 1e-6:
                    raise self._improper(row)
            sides.append(np.array(places + [bound] * math.isfinite(bound)))
        return sides

    def require_within_reach(self, row: int, place: float) -> None:
        """For a place on an open side that the posterior still reaches."""
        beyond = abs(place - self.mode.point[row]) > _FARTHEST * self.mode.errors[row]
        if beyond or (self.axes[row].logarithmic and abs(place) > LARGEST_LOGARITHM):
            raise self._improper(row)

    def _quietly(self, points: Array) -> Array:
        """At extreme values, where a user's function may fail."""
        try:
            return self(points)[:, 0]
        except OverflowError, ValueError:
            return np.full(len(points), -np.inf)

    def _improper(self, row: int) -> InputError:
        return InputError(
            f"With the prior on {self.names[row]} ({self.axes[row]}), the posterior is improper: "
            "the likelihood does not fall where that prior has infinite weight. Give it both ends."
        )


def position_columns(area: AreaPrior, vectors: Array) -> Array:
    """ra and dec, with ra running on through 0 and 360 round the prior's centre."""
    ra, dec = to_lonlat(vectors)
    return np.column_stack([(ra - area.centre[0] + 180) % 360 - 180 + area.centre[0], dec])


class _AsLikelihood(Likelihood):
    """Lets the fitter find the mode of a `Density`, which it is given as its data."""

    def __init__(self, start: Array, bounds: Array) -> None:
        self.parameters = {
            str(row): Parameter(start[row], min=low, max=high) for row, (low, high) in enumerate(bounds.T)
        }

    def log_likelihood(self, values: Values, data: Any) -> float:
        return float(data(np.array([list(values.values())]))[0, 0])
