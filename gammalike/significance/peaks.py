"""The search statistic of a source that is already in a model."""

import math

import numpy as np

from gammalike.fitting.mapper import POINT, Mapper, probe_spectrum
from gammalike.fitting.statistic import TS_STATISTIC, Statistic
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.maps.sweep import TS
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.models.model import Model
from gammalike.models.shapes import Shape
from gammalike.models.sources import SearchRegion, Source
from gammalike.sky.directions import separation


def search_ts(
    folder: Folder,
    targets: Targets,
    source: Source,
    null: Model,
    search: SearchRegion,
    shape: Shape = POINT,
    statistic: Statistic = TS_STATISTIC,
) -> float:
    """The highest value near a source of the search map.

    `null` must have been fitted without the source. A background fitted beside it would be too low, and that
    deficit would count as signal wherever the map does not refit it.
    """
    indices = search.indices
    # The map may peak at another index than the source's, and so elsewhere by a part of that image's width.
    nearest = min(indices, key=lambda index: abs(index - source.spectrum.typical_index))
    width = max(
        image_width(folder, one) for one in (source, Source(source.name, shape, probe_spectrum(folder.data, nearest)))
    )
    distances = separation(targets.vectors, source.shape.vector)
    near = np.flatnonzero(distances <= distances.min() + max(width, 1.5 * targets.grid.pixel_size))
    if SkyLikelihood(folder, null, []).log_likelihood(np.empty(0)) == -math.inf:
        return math.inf
    mapper = Mapper(folder, targets.subset(near), shape, statistic)
    layers = mapper.sketch(null, indices, search.refit)
    above = 0.8 * layers.best()[0][:, TS].max() - 1 if statistic.name == "ts" else -math.inf
    return float(statistic.values(mapper.finish(layers, above).results).max())
