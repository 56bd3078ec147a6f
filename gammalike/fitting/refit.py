"""Refits after a local change to a fitted model, without paying for the sources that barely respond."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.fitting.newton import Summit, climb
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.quadratic import bounded_step
from gammalike.models.model import Model

# In tolerances.
_LINEAR_GAIN = 10.0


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
        self._owners = np.array([name.rpartition(".")[0] for name in base.names])

    def ts_against(self, null: Outcome) -> float:
        """Twice the drop in ln L from this model to a refit without one of its sources."""
        return max(2 * (self.log_likelihood - null.log_likelihood), 0.0)

    def refit(self, model: Model, tolerance: float = 1e-3) -> Refit:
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
            if gain < (linear := _LINEAR_GAIN * tolerance):
                return Refit(summit.log_likelihood + gain, likelihood, summit)
            urge = np.where(waiting, np.abs(step * gradient) + step**2 * np.diag(self._state.information), -1)
            changed.update(self._owners[urge >= min(linear / 2, urge.max())].tolist())
            model = likelihood.model_at(summit.values)
