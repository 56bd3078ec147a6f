"""Counts the negative peaks of a search, which no source can make and a wrong model can."""

import math

import numpy as np
from scipy.special import gammainc

from gammalike.fitting.mapper import Mapper, peaks
from gammalike.likelihood.design import Counts, Design
from gammalike.likelihood.prediction import predict
from gammalike.models.model import Model
from gammalike.parallel import kernel
from gammalike.significance.calibration import Calibration
from gammalike.sky.values import Array

# So many negative peaks are too many if noise would give them this rarely.
_UNLIKELY = 0.01
# From this mean on, Poisson counts are symmetric enough to be mirrored in it.
_SYMMETRIC = 400.0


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
            _mirrored(one.counts.data.ravel().astype(float), means.ravel(), random.random(means.size)).reshape(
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


@kernel
def _mirrored(counts: Array, means: Array, uniform: Array) -> Array:
    """The counts that are as high in their Poisson distribution as these are low. `uniform` breaks the ties."""
    out = np.empty(len(counts))
    for i, mean in enumerate(means):
        if mean > _SYMMETRIC:
            out[i] = max(round(2 * mean - counts[i]), 0)
            continue
        nothing = chance = math.exp(-mean)
        below = 0.0
        for count in range(min(round(counts[i]), 1000)):
            below += chance
            chance *= mean / (count + 1)
        wanted, chance, total, count = 1 - below - uniform[i] * chance, nothing, nothing, 0
        while total < min(wanted, 1 - 1e-12):
            count += 1
            chance *= mean / count
            total += chance
        out[i] = count
    return out
