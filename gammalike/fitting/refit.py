"""Refits after a change to a fitted model. The local problem finds the maximum, and the whole design measures it."""

import math
import threading
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gammalike.fitting.local import QUICK, TOLERANCE, Expansion, Local
from gammalike.fitting.newton import Optimum, maximise
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.models.model import Model
from gammalike.models.sources import Source
from gammalike.sky.values import Array

# A small design with so few free parameters is its own local problem. With up to the second number it is still fitted
# again whole, which finds the maxima that lie far apart. So is any model with so many changed sources.
_FEW_PARAMETERS, _SOME_PARAMETERS, _MANY_CHANGES = 14, 60, 12
# The share of a large change in ln L that may be left to an estimate.
_RELATIVE = 3e-4
# In tolerances: the gain that may be estimated for parameters that hardly move, which can be a third too high.
_ESTIMATED = 1.5


class Refit(NamedTuple):
    log_likelihood: float
    likelihood: SkyLikelihood
    """Of the parameters that responded."""
    optimum: Optimum
    given: Model

    @property
    def model(self) -> Model:
        return self.given.replaced(*self.part)

    @property
    def part(self) -> Model:
        """What responded. With the rest in `likelihood.design`, it stands for the whole model."""
        return self.likelihood.model_at(self.optimum.values)


class Refitter(Expansion):
    """Sources join a refit when they are predicted to move, or when the gradient shows that they want to.

    What the others would still add is second order in that gradient, and is added from the information.
    """

    def __init__(self, design: Design, model: Model, tested: Collection[str] = ()) -> None:
        super().__init__(design, model, tested)
        self._latest = threading.local()

    def ts_against(self, null: Refit) -> float:
        """Twice the drop in ln L from this model to a refit without one of its sources."""
        return max(2 * (self.log_likelihood - null.log_likelihood), 0.0)

    def height_without(self, name: str) -> float:
        """ln L after a refit without a source, for its TS."""
        return self.refit(self.model.without(name), enough=self.log_likelihood - 5 * TOLERANCE).log_likelihood

    @cached_property
    def is_simple(self) -> bool:
        """Whether a local problem would gain nothing, or would have no background to stand on."""
        few = not self.likelihood.is_large and len(self.likelihood.names) <= _FEW_PARAMETERS
        return few or not self.model.backgrounds or self.log_likelihood == -math.inf

    def local(
        self, sources: Sequence[Source], fineness: float, *, reach: float = 0.0, neighbours: Sequence[str] | None = None
    ) -> Local:
        """As `around`, or the whole problem if that is simple. Each thread's last is kept for its next change."""
        if self.is_simple:
            return Local(self.design, self.model, np.zeros((len(self.free), 0)))
        key = (
            fineness,
            reach,
            neighbours,
            *((one.name, type(one.shape), *(p.value for p in one.shape.parameters.values())) for one in sources),
        )
        if getattr(self._latest, "key", None) != key:
            self._latest.key, self._latest.local = (
                key,
                self.around(sources, fineness, reach=reach, neighbours=neighbours),
            )
        return self._latest.local

    def refit(self, model: Model, tolerance: float = 1e-3, *, enough: float = math.inf) -> Refit:
        """Maximise a changed model. Above `enough` in ln L, the local problem's own value will do."""
        old = self.model
        changed = [
            one for one in model.sources if one.name not in old or not (one is old[one.name] or one == old[one.name])
        ]
        changed += [one for one in old.sources if one.name not in model]
        is_small = not self.likelihood.is_large and len(self.free) <= _SOME_PARAMETERS
        if self.is_simple or is_small or len(changed) > _MANY_CHANGES:
            likelihood = SkyLikelihood(self.design, model)
            optimum = maximise(likelihood, tolerance=tolerance)
            return Refit(optimum.log_likelihood, likelihood, optimum, model)

        local = self.local(changed, QUICK)
        names = {*local.model.names, *(one.name for one in changed)}
        near = SkyLikelihood(local.design, Model(one for one in model if one.name in names))
        found = maximise(near, tolerance=tolerance)
        if found.log_likelihood > enough:
            return Refit(found.log_likelihood, near, found, model)
        change = abs(found.log_likelihood - self.log_likelihood)
        tolerance = max(tolerance, 1.5 * TOLERANCE, _RELATIVE * change if math.isfinite(change) else 0.0)
        steps = local.responses @ found.at.shifts[: local.responses.shape[1]]
        joined = self._joining(steps, tolerance) - names
        part, curvature = near.model_at(found.values), dict(zip(near.names, np.diag(found.at.information), strict=True))
        while True:
            joined = {one.name for one in old.with_linked(joined)} - names
            names |= joined
            design = self.state.holding_all_but([one for one in old if one.name in names])
            likelihood = SkyLikelihood(design, part.with_sources(*(one for one in old if one.name in joined)))
            places = np.array([self._rows.get(name, -1) for name in likelihood.names], int)
            first = np.append(steps * self.scale, 0)[places]
            reach = likelihood.trust_radii(likelihood.start)
            start = likelihood.moved(likelihood.start, first.clip(-reach, reach))
            guess = self._information_for(likelihood.names, places, curvature) if likelihood.is_large else None
            optimum = maximise(likelihood, start, tolerance=tolerance, guess=guess)
            waiting = self.free & ~self.owned_by(names)
            if optimum.at.log_likelihood == -math.inf and waiting.any():
                likelihood = SkyLikelihood(self.design, model)
                optimum, waiting = maximise(likelihood), waiting & False
            gain, steps = self._remaining(optimum, waiting, self.owned_by([one.name for one in changed]))
            if gain < _ESTIMATED * tolerance:
                return Refit(optimum.log_likelihood + gain, likelihood, optimum, model)
            joined, part = self._joining(steps * waiting, tolerance), likelihood.model_at(optimum.values)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.likelihood.names)}

    def _joining(self, steps: Array, tolerance: float) -> set[str]:
        """As few emitters as leave the steps of the others worth less than the tolerance; but at least one."""
        sizes = self.sizes(steps)
        ranked = np.argsort(sizes, kind="stable")
        needed = (sizes[ranked].cumsum() > tolerance) | ((sizes[ranked] > 0) & (ranked == ranked[-1]))
        return {self.model.emitters[number].name for number in ranked[needed]}

    def _information_for(self, names: Collection[str], places: Array, curvature: dict[str, float]) -> Array:
        """A guess, from the correlations before the change and the curvatures that the local problem ended with."""
        correlations = self.information[np.ix_(places, places)] * np.outer(places >= 0, places >= 0)
        np.fill_diagonal(correlations, 1 + 1e-6)
        before = np.diag(self.state.information)[places] * (places >= 0)
        after = np.array([curvature.get(name, old) for name, old in zip(names, before, strict=True)])
        # The local problem's curvatures allow for the rest's response, so they tell only of large changes.
        backgrounds = self.owned_by([one.name for one in self.model.backgrounds])[places] & (places >= 0)
        roots = np.sqrt(np.where(backgrounds | ((after < 2 * before) & (after > before / 3)), before, after))
        return np.asarray(correlations * np.outer(roots, roots))

    def _remaining(self, optimum: Optimum, waiting: Array, held: Array) -> tuple[float, Array]:
        """What freeing the `waiting` parameters would gain, and their steps."""
        if not waiting.any():
            return 0.0, np.zeros(len(waiting))
        pulls, start = (
            self.state.slopes.dot(optimum.at.scores, waiting) - self.state.slopes.totals,
            self.likelihood.start,
        )
        pulls *= self.scale * waiting
        inward = np.where(pulls > 0, start < self.likelihood.upper, start > self.likelihood.lower)
        steps = np.where(self.loose, self.response(pulls, held), pulls * inward)
        return float(steps @ pulls / 2), steps
