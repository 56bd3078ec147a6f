"""Refits after a local change to a fitted model, without paying for the sources that barely respond."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.fitting.newton import Summit, climb
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.quadratic import bounded_step
from gammalike.models.model import Model

# The gain that may be left to an estimate, which is good to a tenth or better: in tolerances, and as a share of the
# fall in ln L. A fit with `_LARGE` derivatives, where exactness is dear, leaves ten times as much.
_LINEAR_GAIN, _LINEAR_SHARE = 10.0, 0.002
_LARGE = 2e7
_TOLERANCE = 1e-3


class Outcome(NamedTuple):
    """A refit without its arrays."""

    log_likelihood: float
    model: Model
    responding: list[str]
    estimated: float = 0.0
    """The part of `log_likelihood` that the other parameters would add. `model` has them as they were."""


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
        estimated = self.log_likelihood - self.summit.log_likelihood if self.log_likelihood > -math.inf else 0.0
        return Outcome(self.log_likelihood, self.model, self.likelihood.names, estimated)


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
        self._leeway = 10 if len(base.names) * folder.bins.size > _LARGE else 1
        self._owners = np.array([name.rpartition(".")[0] for name in base.names])

    def ts_against(self, null: Outcome) -> float:
        """Twice the drop in ln L from this model to a refit without one of its sources."""
        return max(2 * (self.log_likelihood - null.log_likelihood), 0.0)

    def refit(self, model: Model, tolerance: float = _TOLERANCE) -> Refit:
        """Maximise a changed model. Parameters that are new, or that it has changed, always take part."""
        base, free = self._base, model.free_parameters
        old, new = self.model.parameters, model.parameters
        changed = {
            name.rpartition(".")[0] for name in free if new[name] is not old.get(name) and new[name] != old.get(name)
        }
        changed |= {background.name for background in model.backgrounds}
        kept = np.isin(base.names, free)
        reach = base.strides(base.start)
        room = np.where(
            kept, [np.maximum(base.lower - base.start, -reach), np.minimum(base.upper - base.start, reach)], 0
        )
        while True:
            likelihood = SkyLikelihood(
                self.folder, model, [name for name in free if name.rpartition(".")[0] in changed]
            )
            summit = climb(likelihood, tolerance=tolerance)
            waiting = kept & ~np.isin(self._owners, list(changed))
            if not waiting.any():
                return Refit(summit.log_likelihood, likelihood, summit)
            if summit.at.log_likelihood == -math.inf:
                changed.update(self._owners[waiting].tolist())
                continue
            gradient = self._state.gradient_if(summit.at.inverse) * waiting
            step, gain = bounded_step(self._state.information, gradient, *room)
            linear = self._leeway * _LINEAR_SHARE * (self.log_likelihood - summit.log_likelihood)
            linear = max(linear, _LINEAR_GAIN * max(tolerance, self._leeway * _TOLERANCE))
            if gain < linear:
                return Refit(summit.log_likelihood + gain, likelihood, summit)
            urge = np.abs(step * gradient) + step**2 * np.diag(self._state.information)
            ranked = list(dict.fromkeys(self._owners[waiting][np.argsort(-urge[waiting], kind="stable")].tolist()))
            # As few join as leave the others well within what may be estimated.
            for count in np.unique(np.geomspace(1, len(ranked), 8).round().astype(int)):
                moving = ~waiting | np.isin(self._owners, ranked[:count])
                if gain - bounded_step(self._state.information, gradient, *np.where(moving, room, 0))[1] < linear / 2:
                    break
            changed.update(ranked[:count])
            model = likelihood.model_at(summit.values)
