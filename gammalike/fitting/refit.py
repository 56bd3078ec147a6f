"""Refits after a local change to a fitted model, without paying for the sources that barely respond."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gammalike.fitting.newton import Summit, climb, is_weak
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.quadratic import bounded_step
from gammalike.models.model import Model
from gammalike.models.parameter import owner_of
from gammalike.models.sources import Source
from gammalike.sky.directions import separation

# In tolerances: the gain that may be left to an estimate, which among faint sources is good only to a factor of two.
_LINEAR_GAIN = 10.0
# In widths of a source's image.
_BESIDE = 2.5


class Outcome(NamedTuple):
    """A refit without its arrays."""

    log_likelihood: float
    model: Model
    responding: list[str]


class Refit(NamedTuple):
    log_likelihood: float
    likelihood: SkyLikelihood
    """Of the parameters that responded."""
    summit: Summit

    @property
    def model(self) -> Model:
        return self.likelihood.model_at(self.summit.values)

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.log_likelihood, self.model, self.likelihood.names)


class Refitter:
    """Starts from a model at its maximum.

    Sources join a refit when the gradient shows that they want to move. What the others would still
    add is second order in that gradient, and is added from the original information matrix.
    """

    def __init__(self, folder: Folder, model: Model) -> None:
        self.folder, self.model = folder, model
        self._base = base = SkyLikelihood(folder, model)
        self._state = base.at(base.start)
        self.log_likelihood = self._state.log_likelihood
        self._owners = np.array([owner_of(name) for name in base.names])

    def ts_against(self, null: Outcome) -> float:
        """Twice the drop in ln L from this model to a refit without one of its sources."""
        return max(2 * (self.log_likelihood - null.log_likelihood), 0.0)

    def _stand_ins(self, model: Model) -> set[str]:
        """The weak sources beside any that `model` removes or changes.

        The shape of such a source is arbitrary, so its gradient does not show that another would take those photons.
        """
        names: set[str] = set()
        for source in self.model.sources if self._weak else ():
            if source.name not in model or model[source.name].parameters != source.parameters:
                reach = _BESIDE * image_width(self.folder, source)
                names |= {one.name for one in self._weak if separation(one.shape.vector, source.shape.vector) < reach}
        return names

    @cached_property
    def _weak(self) -> list[Source]:
        weak = (one.emitter for one in self._base.varying if is_weak(one, self._base.start, self._state))
        return [one for one in weak if isinstance(one, Source)]

    def refit(self, model: Model, tolerance: float = 1e-3) -> Refit:
        """Maximise a changed model. Parameters that are new, or that it has changed, always take part."""
        base, free = self._base, model.free_parameters
        old, new = self.model.parameters, model.parameters
        changed = {owner_of(name) for name in free if new[name] is not old.get(name) and new[name] != old.get(name)}
        changed |= {background.name for background in model.backgrounds} | self._stand_ins(model)
        kept = np.isin(base.names, free)
        reach = base.strides(base.start)
        room = np.where(
            kept, [np.maximum(base.lower - base.start, -reach), np.minimum(base.upper - base.start, reach)], 0
        )
        while True:
            likelihood = SkyLikelihood(self.folder, model, [name for name in free if owner_of(name) in changed])
            summit = climb(likelihood, tolerance=tolerance)
            waiting = kept & ~np.isin(self._owners, list(changed))
            if not waiting.any():
                return Refit(summit.log_likelihood, likelihood, summit)
            if summit.at.log_likelihood == -math.inf:
                changed.update(self._owners[waiting].tolist())
                continue
            gradient = self._state.gradient_if(summit.at.inverse) * waiting
            step, gain = bounded_step(self._state.rough_information, gradient, *room)
            if gain < (linear := _LINEAR_GAIN * tolerance):
                return Refit(summit.log_likelihood + gain, likelihood, summit)
            urge = np.abs(step * gradient) + step**2 * np.diag(self._state.rough_information)
            ranked = list(dict.fromkeys(self._owners[waiting][np.argsort(-urge[waiting], kind="stable")].tolist()))
            # As few join as leave the others well within what may be estimated.
            for count in np.unique(np.geomspace(1, len(ranked), 8).round().astype(int)):
                moving = ~waiting | np.isin(self._owners, ranked[:count])
                if (
                    gain - bounded_step(self._state.rough_information, gradient, *np.where(moving, room, 0))[1]
                    < linear / 2
                ):
                    break
            changed.update(ranked[:count])
            model = likelihood.model_at(summit.values)
