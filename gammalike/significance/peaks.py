"""The search statistic of a source that is already in a model."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gammalike.fitting.integrals.marginal import HEIGHT, Marginal, Shapes
from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.integrals.trials import placed
from gammalike.fitting.local import FINE, TOLERANCE, Expansion
from gammalike.fitting.mapper import POINT, Mapper, fit_null, probe_spectrum
from gammalike.fitting.newton import maximise
from gammalike.fitting.statistic import TS_STATISTIC, Statistic
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.sweep import TS
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.sparse.region import Region
from gammalike.models.model import Model
from gammalike.models.priors import UniformPrior
from gammalike.models.shapes import Shape
from gammalike.models.sources import SearchRegion, Source
from gammalike.sky.directions import separation
from gammalike.sky.values import Array

# A map on a deep field is smooth, so this many positions of a large neighbourhood show where to climb.
_SCANNED = 16


def search_ts(
    design: Design,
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
        image_width(design, one) for one in (source, Source(source.name, shape, probe_spectrum(design.data, nearest)))
    )
    distances = separation(targets.vectors, source.shape.vector)
    near = np.flatnonzero(distances <= distances.min() + max(width, 1.5 * targets.grid.pixel_size))
    if SkyLikelihood(design, null, []).log_likelihood(np.empty(0)) == -math.inf:
        return math.inf
    if (
        (design.is_large or design.correction)
        and statistic.name == "ts"
        and search.refit != "all"
        and not isinstance(design.data, Region)
    ):
        return _on_cells(design, targets.subset(near), replace(source, shape=shape), null, search)
    mapper = Mapper(design, targets.subset(near), shape, statistic)
    layers = mapper.sketch(null, indices, search.refit)
    above = 0.8 * layers.best()[0][:, TS].max() - 1 if statistic.name == "ts" else -math.inf
    return float(statistic.values(mapper.finish(layers, above).results).max())


def _on_cells(design: Design, targets: Targets, source: Source, null: Model, search: SearchRegion) -> float:
    """The highest TS at a few positions, from the local problem round them."""
    vectors, (likelihood, values) = targets.vectors, fit_null(design, null, search.refit)
    design, held = likelihood.design, [name for name in null.free_parameters if name not in likelihood.names]
    null, centre = likelihood.model_at(values), vectors.mean(axis=0) / np.linalg.norm(vectors.mean(axis=0))
    test = placed(replace(source, spectrum=probe_spectrum(design.data, 2.0, 0.0)), centre)
    model = (null.frozen(*held) if held else null).with_sources(*Model([test]).frozen())
    expansion = Expansion(design, model, [test.name])
    local = expansion.around([model.source(test.name)], 1.5 * FINE, reach=float(separation(vectors, centre).max()))
    priors = SourcePriors(model.source(test.name), UniformPrior(0), None, {"index": UniformPrior()})
    flux = source.spectrum.integral(*design.data.energy_range)
    marginal = Marginal(
        local.design, local.model.with_values({test.norm_name: flux}), local.model.free_parameters, [priors]
    )

    def heights(chosen: Array) -> Array:
        indices = np.tile(search.indices, len(chosen))[:, None]
        shapes = Shapes(vectors[chosen].repeat(len(search.indices), axis=0), indices)
        return marginal.at([shapes], None)[0][:, HEIGHT].reshape(len(chosen), -1)

    height, target, column = _climb(heights, targets, source.shape.vector)
    if design.correction:
        # The errors have taken much of a bright source, and a few modes cannot give all of that back.
        test = placed(
            replace(source, spectrum=probe_spectrum(design.data, search.indices[column], flux)), vectors[target]
        )
        test = Model([test]).frozen().freed(test.norm_name).sources[0]
        height = maximise(SkyLikelihood(design, model.replaced(test)), tolerance=TOLERANCE).log_likelihood
    return max(2 * (height - expansion.log_likelihood), 0.0)


def _climb(heights: Callable[[Array], Array], targets: Targets, start: Array) -> tuple[float, int, int]:
    """The highest of the (positions, indices) `heights` and its place, from a coarse scan and from `start`."""
    count, step = len(targets.pixels), 1.5 * targets.grid.pixel_size
    wanted = (np.arange(count) % math.ceil(count / _SCANNED) == 0) | _beside(targets, start, step)
    found: dict[int, Array] = {}
    while chosen := [target for target in np.flatnonzero(wanted).tolist() if target not in found]:
        found |= dict(zip(chosen, heights(np.array(chosen)), strict=True))
        table = np.array(list(found.values()))
        for best in np.array(list(found))[table.argmax(axis=0)]:
            wanted |= _beside(targets, targets.vectors[best], step)
    row, column = np.unravel_index(table.argmax(), table.shape)
    return float(table.max()), list(found)[row], int(column)


def _beside(targets: Targets, vector: Array, step: float) -> Array:
    return np.asarray(separation(targets.vectors, vector) < step)
