"""Where every analysis gets its allowance for the errors of its model."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.scouting import scouted
from gammalike.fitting.systematics import learn
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.joint import Joint
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.likelihood.systematics.correction import Correction
from gammalike.likelihood.systematics.prior import ErrorPrior
from gammalike.models.model import Model

# An error of a smaller scale in degrees, or of a larger size, is more likely to be sources than diffuse emission.
_SHARP, _LARGE = 0.45, 0.3


def allowing_for_errors(
    data: Any, model: Any, systematics: bool | None, start: Callable[[], Model] | None = None
) -> Any:
    """The data with the correction that this hypothesis needs, or without any. A user's likelihood gets none.

    `start` gives the model's plain fit, for a caller who may need that anyway.
    """
    if isinstance(model, Joint):
        return [allowing_for_errors(own, part, systematics) for part, own in model.paired(model.parameters, data)]
    if not isinstance(model, Model):
        return data
    require_data_and_model(data, model)
    plain = data._corrected(None)
    if not wanted(data, systematics):
        return plain

    def learnt() -> Correction | None:
        corrected, fitted = learn(plain, start() if start else model)
        return (scouted(corrected, fitted) if _may_be_sources(corrected) else corrected).correction

    return data._corrected(data.bins.learnt.get(structure_of(model), learnt))


def _prior_of(data: Dataset) -> ErrorPrior | None:
    return data.correction.diffuse.prior if data.correction and data.correction.diffuse else None


def _may_be_sources(data: Dataset) -> bool:
    """Whether the diffuse error is as sharp or as large as one that was learnt from sources that the model lacks."""
    prior = _prior_of(data)
    return prior is not None and (prior.scale < _SHARP or math.hypot(prior.size, prior.hard_size) > _LARGE)


def allowing_in_search(data: Dataset, model: Model, refit: str, systematics: bool | None) -> Dataset:
    """As `allowing_for_errors`, for a map with this `refit`. It looks for missing sources at any scale of error."""
    require_data_and_model(data, model)
    plain = data._corrected(None)
    if not wanted(data, systematics) or refit == "none":
        return plain
    norms = {f"{one.name}.{next(iter(one.parameters))}" for one in model}
    if refit == "norms" and (shapes := set(model.free_parameters) - norms):
        model = model.frozen(*shapes)

    def learnt() -> Correction | None:
        corrected, fitted = learn(plain, model)
        return (scouted(corrected, fitted) if _prior_of(corrected) else corrected).correction

    return data._corrected(data.bins.learnt.get(("search", structure_of(model)), learnt))


def allowing_for_source(data: Dataset, model: Model, name: str, systematics: bool | None) -> Dataset:
    """As `allowing_for_errors`, for a measurement that frees this source's normalisation."""
    require_data_and_model(data, model)
    return allowing_for_errors(data, model.freed(model.source(name).norm_name), systematics)


def wanted(data: Dataset, systematics: Any) -> bool:
    """Whether an analysis with this argument allows for errors."""
    if systematics is not None and not isinstance(systematics, bool | np.bool_):
        raise InputError(f"systematics must be True or False, not {systematics!r}. The error's size is always learnt.")
    return data.systematics if systematics is None else bool(systematics)


def structure_of(model: Model) -> tuple:
    """What its maximum depends on: all but the values of its free parameters, apart from roughly the positions."""
    places = (one.shape.vector.round(3).tobytes() for one in model.sources)
    parameters = ((one.link, one.limits) if one.free else one.value for one in model.parameters.values())
    return *(one.fingerprint[0] for one in model), *places, *parameters
