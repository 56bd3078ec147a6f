"""Counts the negative peaks of a search, which no source can make and a wrong model can."""

import math

import numpy as np
from scipy.special import gammainc

from gammalike.fitting.mapper import Mapper, peaks
from gammalike.likelihood.design import Counts, Design
from gammalike.likelihood.mirror import mirrored_counts
from gammalike.likelihood.prediction import predict
from gammalike.models.model import Model
from gammalike.significance.calibration import Calibration

# So many negative peaks are too many if noise would give them this rarely.
_UNLIKELY = 0.01


def negative_peaks(
    mapper: Mapper, model: Model, indices: tuple[float, ...], level: float, random: np.random.Generator
) -> int:
    """The peaks above a level of the same search in mirrored counts, where every deficit is an excess as unlikely.

    If the model is right, those counts have the distribution of the real ones, so the same calibration holds.
    """
    data, cubes = mapper.design.data, [cube.data for cube in predict(mapper.design.data, model)]
    pairs = zip(data.components, cubes, strict=True)
    mirrored = data.with_counts(
        [
            mirrored_counts(one.counts.data.ravel().astype(float), means.ravel(), random.random(means.size)).reshape(
                means.shape
            )
            for one, means in pairs
        ]
    )
    bins, views = mirrored.bins, data.instrument.views
    design = Design(mirrored._corrected(data.correction and data.correction.on(bins)))
    rest = Counts(np.zeros(design.lattice.size), np.zeros(data.instrument.plane_count))
    for view, span, cube in zip(views, bins.spans, cubes, strict=True):
        means = cube.reshape(view.weights.shape)
        rest.sites[span] = means[bins.plane[span] - view.planes.start, bins.pixel[span]]
        rest.totals[view.planes] = (means * view.weights).sum(axis=1)
    other, targets = Mapper(design.with_rest(rest), mapper.targets, statistic=mapper.statistic), mapper.targets
    heights = mapper.statistic.values(other.sketch(Model(), indices, "none", rough=True).results)
    return len(peaks(targets.grid, targets.pixels, heights, level))


def are_too_many(count: int, calibration: Calibration, level: float) -> bool:
    expected = -math.log1p(-min(calibration.p_value(level).p, 1 - 1e-9))
    return count > 0 and bool(gammainc(count, expected) < _UNLIKELY)
