"""Keeps a source that a model lacks from being taken for an error of its backgrounds."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gammalike.fitting.curved import with_best_spectra
from gammalike.fitting.disks import TYPICAL_INDEX, DiskSearch
from gammalike.fitting.mapper import Mapper, peaks, targets_in
from gammalike.fitting.newton import maximise
from gammalike.fitting.refit import Refitter
from gammalike.fitting.sizes import largest_size, spread
from gammalike.fitting.systematics import error_size, learn, with_correction
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.sweep import AMPLITUDE, TS
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import Disk, Point
from gammalike.models.sources import Source
from gammalike.models.spectra import PowerLaw
from gammalike.sky.directions import separation, to_lonlat
from gammalike.sky.values import Array

# In TS: the lowest peak that is looked at; and with the errors allowed for, one that is surely a source.
_LOWEST, _CLEAR = 9.0, 25.0
# An error that keeps this share of its size without the highest peak hides no other.
_UNCHANGED = 0.7
# In TS: what a disk must have over a point, for its size and since it is more like an error.
_DISK_HANDICAP = 4.0
# In widths of two images, summed: a peak so near a higher one waits for the next round.
_APART = 2.0
_MOST_ROUNDS, _MOST_AT_ONCE, _TOLERANCE = 5, 40, 0.3


class Candidate(NamedTuple):
    ts: float
    source: Source


def trial_source(design: Design, name: str, vector: Array, flux: float, index: float) -> Source:
    """A point whose position, flux and index are free."""
    emin, emax = design.data.energy_range
    shape = Point(*(Parameter(float(angle)) for angle in to_lonlat(vector)))
    return Source(name, shape, PowerLaw(flux=flux, index=index, emin=emin, emax=emax))


def scouted(data: Dataset, given: Model) -> Dataset:
    """The data with their diffuse error learnt again, while the sources that the model seems to lack are in it."""
    points = Mapper(Design(data), targets_in(data, None))
    disks, prefix = DiskSearch(points.design, points.targets), "?" * (1 + max(map(len, given.names)))
    model, hidden = _fitted(points.design, given), False
    for _ in range(_MOST_ROUNDS):
        design = Design(before := data)
        seen = _peaks(points.on(design), model)
        chosen = _apart(design, [one for one in seen if one.ts > _CLEAR]) or disk_seeds(disks, design, model, _CLEAR)
        if not chosen and not hidden:
            chosen, hidden = _highest_plain_peak(data, model, points.targets, seen, disks), True
        if not chosen:
            break
        names = [f"{prefix}{len(model) + place}" for place in range(len(chosen))]
        model = model.with_sources(*(replace(one.source, name=name) for one, name in zip(chosen, names, strict=True)))
        data, model = learn(data, with_best_spectra(Refitter(design, _fitted(design, model)), names))
        model = model.frozen(*(f"{name}.{key}" for name in names for key in model.source(name).shape.parameters))
        if not (data.correction and data.correction.diffuse):
            break
        if hidden and error_size(data.correction) > _UNCHANGED * error_size(before.correction):
            break
    if not data.correction:
        return data
    images = [one for one in data.correction.images if one.source.name in given]
    return with_correction(data, Model(model[name] for name in given.names), data.correction.diffuse, images)


def _highest_plain_peak(
    data: Dataset, model: Model, points: Targets, seen: list[Candidate], disks: DiskSearch
) -> list[Candidate]:
    """With the model taken as exact. An error that was learnt from one source hides it, above all if it is a disk."""
    model = _fitted(plain := Design(data._corrected(None)), model)
    if seen:
        points = points.subset(np.unique([np.argmax(points.vectors @ one.source.shape.vector) for one in seen]))
    found = disk_seeds(disks, plain, model, 0.0) + _peaks(Mapper(plain, points), model)
    return sorted(found, key=lambda one: -one.ts)[:1]


def _fitted(design: Design, model: Model) -> Model:
    likelihood = SkyLikelihood(design, model)
    return likelihood.model_at(maximise(likelihood, tolerance=_TOLERANCE).values) if likelihood.names else model


def disk_seeds(disks: DiskSearch, design: Design, model: Model, above: float) -> list[Candidate]:
    """The peaks of the maps of all radii that are above a TS and stand apart from any higher one, highest first."""
    found = [one for radius in disks.radii for one in _peaks(disks.mapper(design, radius), model)]
    return _apart(design, sorted((one for one in found if one.ts > above), key=lambda one: -one.ts))


def _peaks(mapper: Mapper, model: Model) -> list[Candidate]:
    results, targets = mapper.sketch(model, [TYPICAL_INDEX], "none", rough=True).results[0], mapper.targets
    found = []
    for peak in peaks(targets.grid, targets.pixels, results[:, TS], _LOWEST)[:_MOST_AT_ONCE]:
        source = trial_source(
            mapper.design, "candidate", targets.vectors[peak], results[peak, AMPLITUDE], TYPICAL_INDEX
        )
        if size := 2 * (mapper.shape.size or 0):
            source = spread(source, Disk, size, max(largest_size(mapper.design, source, Disk), size))
        found.append(Candidate(results[peak, TS] - _DISK_HANDICAP * bool(size), source))
    return found


def _apart(design: Design, ranked: list[Candidate]) -> list[Candidate]:
    vectors = np.array([one.source.shape.vector for one in ranked])
    widths, chosen = np.array([image_width(design, one.source) for one in ranked]), list[int]()
    for place in range(len(ranked)):
        if (separation(vectors[chosen], vectors[place]) > _APART * (widths[chosen] + widths[place])).all():
            chosen.append(place)
    return [ranked[place] for place in chosen[:_MOST_AT_ONCE]]
