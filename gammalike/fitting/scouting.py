"""Learns a model's errors for a search, in which a source that the model lacks must not be taken for an error."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gammalike.fitting.curved import with_best_spectra
from gammalike.fitting.disks import TYPICAL_INDEX, DiskSearch
from gammalike.fitting.mapper import Mapper, peaks, targets_in
from gammalike.fitting.newton import maximise
from gammalike.fitting.refit import Refitter
from gammalike.fitting.sizes import largest_size, spread
from gammalike.fitting.systematics import allowing_for_errors, learn, structure_of, wanted, with_correction
from gammalike.fitting.trial_sources import trial_source
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.sweep import AMPLITUDE, TS
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.models.model import Model
from gammalike.models.shapes import Disk
from gammalike.models.sources import Source
from gammalike.sky.directions import separation

# In TS with the errors allowed for: the best peak is a candidate from the first, and any other from the second.
_BEST, _CLEAR = 9.0, 25.0
# In TS: what a disk must have over a point, for its size and since it is more like an error.
_DISK_HANDICAP = 4.0
# In widths of two images, summed: a peak so near a higher one waits for the next round.
_APART = 2.0
_MOST_ROUNDS, _MOST_AT_ONCE, _TOLERANCE = 4, 40, 0.3


class Candidate(NamedTuple):
    ts: float
    source: Source


def allowing_in_search(data: Dataset, model: Model, refit: str, systematics: bool | None) -> Dataset:
    """As `allowing_for_errors`, for a map with this `refit`. Its candidate sources are in the model meanwhile."""
    require_data_and_model(data, model)
    if not wanted(data, systematics) or refit == "none":
        return data._corrected(None)
    if refit == "norms":
        norms = {f"{one.name}.{next(iter(one.parameters))}" for one in model}
        model = model.frozen(*shapes) if (shapes := set(model.free_parameters) - norms) else model
    return data._corrected(
        data.bins.learnt.get(("search", structure_of(model)), lambda: _scouted(data, model).correction)
    )


def _scouted(data: Dataset, given: Model) -> Dataset:
    data, model = allowing_for_errors(data, given, True), given
    if not (data.correction and data.correction.diffuse):
        return data
    points = Mapper(Design(data), targets_in(data, None))
    disks, prefix = DiskSearch(points.design, points.targets), "?" * (1 + max(map(len, given.names)))
    for number in range(_MOST_ROUNDS):
        likelihood = SkyLikelihood(design := Design(data), model)
        model = likelihood.model_at(maximise(likelihood, tolerance=_TOLERANCE).values) if not number else model
        mappers = [points.on(design), *(disks.mapper(design, radius) for radius in disks.radii)]
        if not (chosen := _chosen(design, [one for mapper in mappers for one in _peaks(mapper, model)], not number)):
            break
        names = [f"{prefix}{len(model) + place}" for place in range(len(chosen))]
        likelihood = SkyLikelihood(
            design, model.with_sources(*(replace(s, name=n) for s, n in zip(chosen, names, strict=True)))
        )
        model = likelihood.model_at(maximise(likelihood, tolerance=_TOLERANCE).values)
        model = with_best_spectra(Refitter(design, model), names)
        shapes = [f"{name}.{key}" for name in names for key in model.source(name).shape.parameters]
        data, model = learn(data, model)
        model = model.frozen(*shapes)
        if not (data.correction and data.correction.diffuse):
            break
    if not data.correction:
        return data
    images = [one for one in data.correction.images if one.source.name in given]
    return with_correction(data, Model(model[name] for name in given.names), data.correction.diffuse, images)


def disk_seeds(disks: DiskSearch, design: Design, model: Model, above: float) -> list[Candidate]:
    """The peaks of the maps of all radii that are above a TS and stand apart from any higher one, highest first."""
    found = [one for radius in disks.radii for one in _peaks(disks.mapper(design, radius), model)]
    return _apart(design, sorted((one for one in found if one.ts > above), key=lambda one: -one.ts))


def _peaks(mapper: Mapper, model: Model) -> list[Candidate]:
    results, targets = mapper.sketch(model, [TYPICAL_INDEX], "none", rough=True).results[0], mapper.targets
    found = []
    for peak in peaks(targets.grid, targets.pixels, results[:, TS], _BEST)[:_MOST_AT_ONCE]:
        source = trial_source(
            mapper.design, "candidate", targets.vectors[peak], results[peak, AMPLITUDE], TYPICAL_INDEX
        )
        if size := 2 * (mapper.shape.size or 0):
            source = spread(source, Disk, size, max(largest_size(mapper.design, source, Disk), size))
        found.append(Candidate(results[peak, TS] - _DISK_HANDICAP * bool(size), source))
    return found


def _chosen(design: Design, candidates: list[Candidate], first_round: bool) -> list[Source]:
    """The clear ones that stand apart from any higher peak. In the first round the best is one of them."""
    ranked = sorted(candidates, key=lambda one: -one.ts)
    clear = [one for place, one in enumerate(ranked) if one.ts > _CLEAR or (first_round and not place)]
    return [one.source for one in _apart(design, clear)]


def _apart(design: Design, ranked: list[Candidate]) -> list[Candidate]:
    vectors = np.array([one.source.shape.vector for one in ranked])
    widths, chosen = np.array([image_width(design, one.source) for one in ranked]), list[int]()
    for place in range(len(ranked)):
        if (separation(vectors[chosen], vectors[place]) > _APART * (widths[chosen] + widths[place])).all():
            chosen.append(place)
    return [ranked[place] for place in chosen[:_MOST_AT_ONCE]]
