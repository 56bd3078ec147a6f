"""One set of data, to which sky models or users' likelihoods are fitted in the same way."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gammalike.fitting.minuit import Objective, descend
from gammalike.fitting.newton import climb
from gammalike.likelihood.custom import CustomLikelihood
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.prediction import null_simulator, require_data_and_model
from gammalike.likelihood.protocol import Likelihood, checked
from gammalike.models.model import Model

Hypothesis: TypeAlias = Any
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
    def __init__(self, data: Any) -> None:
        self.data = data

    @cached_property
    def folder(self) -> Folder:
        return Folder(self.data)

    def objective(self, model: Hypothesis) -> Objective:
        if isinstance(model, Likelihood):
            return CustomLikelihood(self.data, model)
        return SkyLikelihood(self.folder, model)

    def peak(self, *starts: Hypothesis) -> Peak:
        """The highest maximum reached from these starts, with no errors."""
        found = []
        for objective in map(self.objective, starts):
            if isinstance(objective, SkyLikelihood):
                summit = climb(objective)
                found.append(Peak(summit.log_likelihood, objective.model_at(summit.values)))
            else:
                values = descend(objective)
                found.append(Peak(objective.log_likelihood(values), objective.model_at(values)))
        return max(found, key=lambda peak: peak.log_likelihood)

    def simulator(self, model: Hypothesis) -> Callable[[np.random.Generator], Any]:
        """A function that draws data from a model. Weighted sky data come as effective counts."""
        if isinstance(model, Likelihood):
            return lambda random: model.simulate(model.values, self.data, random)
        return null_simulator(self.data, model)
