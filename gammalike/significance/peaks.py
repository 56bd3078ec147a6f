"""The search statistic of a source that is already in a model."""

import math

import numpy as np

from gammalike.fitting.mapper import POINT, Mapper, probe_spectrum
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.maps.sweep import TS
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.models.model import Model
from gammalike.models.shapes import Shape
from gammalike.models.sources import Source
from gammalike.sky.directions import separation


def search_ts(
    folder: Folder,
    targets: Targets,
    model: Model,
    name: str,
    indices: tuple[float, ...],
    refit: str,
    shape: Shape = POINT,
) -> float:
    """The highest value near a source of the search map that has the rest of the model as its null."""
    source = model.source(name)
    # The map may peak at another index than the source's, and so elsewhere by a part of that image's width.
    nearest = min(indices, key=lambda index: abs(index - source.parameters["index"].value))
    width = max(image_width(folder, one) for one in (source, Source(name, shape, probe_spectrum(folder.data, nearest))))
    distances = separation(targets.vectors, source.shape.vector)
    near = np.flatnonzero(distances <= distances.min() + max(width, 1.5 * targets.grid.pixel_size))
    rest = model.without(name)
    if SkyLikelihood(folder, rest, []).log_likelihood(np.empty(0)) == -math.inf:
        return math.inf
    mapper = Mapper(folder, targets.subset(near), shape)
    layers = mapper.sketch(rest, indices, refit)
    return float(mapper.finish(layers, above=0.8 * layers.best()[0][:, TS].max() - 1).best()[0][:, TS].max())
