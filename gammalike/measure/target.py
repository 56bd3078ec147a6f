"""The fit that every measurement of one source starts from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.mapper import check_indices, probe_spectrum
from gammalike.fitting.newton import FINEST, maximise
from gammalike.fitting.refit import Refitter
from gammalike.fitting.statistic import photon_flux
from gammalike.fitting.testable import is_linked, require_testable
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.overlap import overlapping
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.likelihood.sums import plane_totals
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter, norm_of
from gammalike.models.shapes import Point
from gammalike.models.sources import Emitter, Source
from gammalike.sky.values import Array, probability

DETECTED = 25.0
"""The TS from which a source's own spectral shape and position are trusted."""
_MOST_NEIGHBOURS = 12
# The photons from which a background's fit to the whole observation can stand for it in a part.
_WELL_KNOWN = 30.0
_HIGHEST_CONFIDENCE = 0.999999


def check_confidence(confidence: Any) -> float:
    if not 0.5 <= (value := probability(confidence, "confidence")) <= _HIGHEST_CONFIDENCE:
        raise InputError(f"confidence must be from 0.5 to {_HIGHEST_CONFIDENCE}, not {confidence}.")
    return value


class Target(NamedTuple):
    refitter: Refitter
    source: Source
    ts: float

    @property
    def design(self) -> Design:
        return self.refitter.design

    @property
    def model(self) -> Model:
        """Fitted."""
        return self.refitter.model

    @property
    def rest(self) -> list[Emitter]:
        return [emitter for emitter in self.model if emitter.name != self.source.name]

    def neighbours(self, *, varying: bool = False) -> list[Emitter]:
        """The sources with a free normalisation that can trade photons with this one. Any point may be `varying`."""
        others = (one for one in self.rest if isinstance(one, Source))
        loose = [one for one in others if is_loose(self.model, one) or (varying and isinstance(one.shape, Point))]
        return [*overlapping(self.design, self.source, loose)[:_MOST_NEIGHBOURS]]

    def for_parts(self, neighbours: Sequence[Emitter], *, backgrounds: bool) -> Parts:
        """As bands or time bins start from it, to refit these `neighbours` and perhaps the free `backgrounds`.

        Free backgrounds of a few photons may have lost them all to the source. They start from their fit without it,
        and are always refitted.
        """
        model, free = self.model, [one.name for one in self.model.backgrounds if is_loose(self.model, one)]
        scarce = bool(free) and plane_totals(self.design, model.backgrounds).sum() <= _WELL_KNOWN
        if scarce:
            null = self.refitter.refit(model.without(self.source.name)).model
            share = _WELL_KNOWN / max(plane_totals(self.design, null.backgrounds).sum(), _WELL_KNOWN)
            keys = (f"{name}.norm" for name in free)
            model = model.with_parameters({key: Parameter(share * null.parameters[key].value) for key in keys})
        loose = [*(model[name] for name in free if scarce or backgrounds), *neighbours]
        norms = np.array([norm_of(one).value for one in loose])
        return Parts(
            self._replace(refitter=Refitter(self.design, model)) if scarce else self,
            loose,
            norms,
            np.array([scarce and one.name in free for one in loose], bool),
        )

    def local_model(self) -> Model:
        """With the sources that cannot affect this one fixed at their fit."""
        others = [one for one in self.model.sources if one.name != self.source.name and _owns_free(one)]
        near = {one.name for one in overlapping(self.design, self.source, others)}
        far = [one.name for one in others if one.name not in near and not is_linked(self.model, one)]
        return self.model.frozen(*far) if far else self.model


class Parts(NamedTuple):
    target: Target
    loose: list[Emitter]
    """Those whose normalisations may be refitted in each part."""
    norms: Array
    always: Array
    """Which of them must be."""


def _owns_free(emitter: Emitter) -> bool:
    return any(one.free for one in emitter.parameters.values())


def is_loose(model: Model, emitter: Emitter) -> bool:
    """Whether its normalisation is free."""
    return model.parameters[f"{emitter.name}.{next(iter(emitter.parameters))}"].free


def fitted(design: Design, model: Model, name: str) -> Target:
    """With the source's normalisation free from zero upwards."""
    source = model.source(name)
    require_testable(design, model, source)
    norm = replace(model.parameters[source.norm_name], free=True, min=0.0, max=None)
    likelihood = SkyLikelihood(design, model.with_parameters({source.norm_name: norm}))
    values = maximise(likelihood, tolerance=FINEST).values
    likelihood.require_possible(values)
    refitter = Refitter(design, best := likelihood.model_at(values))
    return Target(refitter, best.source(name), refitter.ts_against(refitter.refit(best.without(name))))


def target_of(data: Dataset, model: Model, name: str, index: Any) -> Target:
    """`fitted`, but a source that is not detected keeps its given position and spectral shape, since a fit of
    those follows the noise. If that shape came from a fit too, or an `index` is given, it becomes a power law.
    """
    require_data_and_model(data, model)
    design, given = Design(data), model.source(name)
    if index is not None:
        if len(indices := check_indices(index)) > 1:
            raise InputError(f"index must be one number, not {index}.")
        model = model.without(name).with_sources(given := _power_law(data, given, indices[0]))
    target = fitted(design, model, name)
    owners = {one.link for one in model.parameters.values()}
    # What it shares with another source is measured by that one.
    own = {
        key: one for key, one in list(given.parameters.items())[1:] if not one.link and f"{name}.{key}" not in owners
    }
    if target.ts >= DETECTED or not any(one.free or one.fitted for one in own.values()):
        return target
    held = target.source.with_parameters({key: replace(one, free=False) for key, one in own.items()})
    spectral = list(given.spectrum.parameters)[1:]
    if own.keys() >= set(spectral) and any(own[key].fitted for key in spectral):
        held = _power_law(data, held, 2.0)
    return fitted(design, target.model.replaced(held), name)


def _power_law(data: Dataset, source: Source, index: float) -> Source:
    return replace(source, spectrum=probe_spectrum(data, index, photon_flux(data)))


def assumed(source: Source) -> str:
    """What a flux takes for granted about the spectrum, for summaries."""
    shape = list(source.spectrum.parameters.items())[1:]
    return (
        ", ".join(
            f"{key} {one.value:.3g} ({'linked' if one.link else 'fitted' if one.free else 'held'})"
            for key, one in shape
        )
        or "its spectrum"
    )
