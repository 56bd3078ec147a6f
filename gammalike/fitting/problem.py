"""One set of data, to which sky models or users' likelihoods are fitted in the same way."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gammalike.fitting.minuit import descend
from gammalike.fitting.newton import maximise
from gammalike.fitting.refit import Refitter
from gammalike.likelihood.design import Design
from gammalike.likelihood.joint import objective_of, simulator_of
from gammalike.likelihood.objective import Objective
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.likelihood.protocol import checked
from gammalike.models.model import Model

type Hypothesis = Any
"""A `Model` or a `Likelihood`."""


class Peak(NamedTuple):
    log_likelihood: float
    model: Hypothesis


def check_hypothesis(data: Any, model: Any) -> Hypothesis:
    if not isinstance(model, Model):
        return checked(model)
    require_data_and_model(data, model)
    return model


class Problem:
    def __init__(self, data: Any, refitter: Refitter | None = None) -> None:
        """With a `refitter`, the hypotheses must be its model with changes to a few sources."""
        self.data, self._refitter = data, refitter

    @cached_property
    def design(self) -> Design:
        return Design(self.data)

    def objective(self, model: Hypothesis) -> Objective:
        return objective_of(self.data, model)

    def peak(self, *starts: Hypothesis) -> Peak:
        """The highest maximum reached from these starts, with no errors."""
        if self._refitter and len(starts) == 1 and starts[0] is self._refitter.model:
            return Peak(self._refitter.log_likelihood, starts[0])
        if self._refitter:
            best = max(map(self._refitter.refit, starts), key=lambda refit: refit.log_likelihood)
            return Peak(best.log_likelihood, best.model)
        found = []
        for objective in map(self.objective, starts):
            if objective.has_information:
                optimum = maximise(objective)
                found.append(Peak(optimum.log_likelihood, objective.model_at(optimum.values)))
            else:
                values = descend(objective)
                found.append(Peak(objective.log_likelihood(values), objective.model_at(values)))
        return max(found, key=lambda peak: peak.log_likelihood)

    def simulator(self, model: Hypothesis) -> Callable[[np.random.Generator], Any]:
        return simulator_of(self.data, model)
