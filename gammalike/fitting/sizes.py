"""Fits a source's size, from a model in which it is a point."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gammalike.fitting.local import QUICK
from gammalike.fitting.refit import Refit, Refitter
from gammalike.likelihood.design import Design
from gammalike.likelihood.linear import TOLERANCE, Linear, maximise_linear
from gammalike.likelihood.overlap import with_norm
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.sums import counts_of
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import PER_R68, Disk, Extended, Gaussian
from gammalike.models.sources import Source
from gammalike.sky.values import Array

SHAPES: dict[str, type[Extended]] = {"disk": Disk, "gaussian": Gaussian}
SMALLEST = 1e-4
EXTENDED_TS = 16.0
"""From here on the LAT catalogues call a source extended."""


def spread(source: Source, kind: type[Extended], size: float, largest: float) -> Source:
    """With a shape of this kind, whose size is free."""
    make: Any = kind
    free = Parameter(min(max(size, SMALLEST), largest), min=SMALLEST, max=largest)
    return replace(source, shape=make(source.shape.ra, source.shape.dec, **{list(kind.rules)[-1]: free}))


def size_of(source: Source) -> float:
    return source.shape.size or 0.0


def largest_size(design: Design, source: Source, kind: type[Extended], usual: float = 2.0) -> float:
    """A `usual` 68% radius in degrees, or more for a wide PSF, as far as the field can tell it from its background."""
    field = math.degrees(math.sqrt(max(view.used_area for view in design.instrument.views)))
    return min(max(usual, 3 * image_width(design, source)), field / 3, 20) * PER_R68[kind]


def scan_sizes(refitter: Refitter, name: str, kind: type[Extended], largest: float) -> tuple[Array, Array]:
    """Some sizes, and the TS of adding a halo of each to a fitted point, whose flux and the backgrounds' may change.

    The sizes are powers of two, so that sources share their profiles.
    """
    design, source = refitter.design, refitter.model.source(name)
    sizes = 2.0 ** np.arange(math.floor(math.log2(largest)), -14, -1)
    sizes = sizes[(sizes > 0.7 * PER_R68[kind] * image_width(design, source)) | (sizes == sizes[0])]
    design, model, _ = refitter.around([source], 1.5 * QUICK, neighbours=[], responding=False)
    bins = design.bins
    norms = [
        source.norm_name,
        *(key for one in model.backgrounds if (key := f"{one.name}.norm") in model.free_parameters),
    ]
    likelihood = SkyLikelihood(design, model, norms)
    state, gains = likelihood.at(likelihood.start), []
    slopes, totals = state.slopes.matrix(), state.slopes.totals
    photons = np.maximum(totals, 1e-300)
    matrix = np.vstack([np.zeros(bins.size), slopes * state.inverse / photons[:, None]])
    lower, size = np.r_[0, -likelihood.start * totals], len(matrix)
    linear = Linear(
        bins.counts, matrix, np.r_[1, totals / photons], np.zeros((size, size)), lower, np.full(size, math.inf)
    )
    unit = with_norm(source, 1.0)
    for one in sizes:
        halo = counts_of(design, [spread(unit, kind, one, largest)])
        matrix[0] = design.in_rows(halo) * state.inverse / halo.totals.sum()
        gains.append(2 * maximise_linear(linear, np.zeros(size), np.empty((2, bins.size)), TOLERANCE)[0])
    return sizes, np.array(gains)


def fit_size(
    refitter: Refitter,
    model: Model,
    name: str,
    kind: type[Extended],
    starts: Array,
    largest: float,
    tolerance: float = 1e-3,
) -> Refit:
    """The best of the fits from these sizes."""
    source = model.source(name)
    refits = (refitter.refit(model.replaced(spread(source, kind, size, largest)), tolerance) for size in starts)
    return max(refits, key=lambda refit: refit.log_likelihood)


def promising(sizes: Array, gains: Array) -> Array:
    """Where to start: the best size of a scan, and any other that stands out from both of its neighbours."""
    padded = np.r_[-math.inf, gains, -math.inf]
    optima = (gains > padded[:-2]) & (gains > padded[2:]) & (gains > max(0.5 * gains.max(), 2))
    return sizes[optima] if optima.any() else sizes[-1:]


def between_scanned(sizes: Array, gains: Array, starts: Array) -> Array:
    """Each start at the top of the parabola through its gain and its neighbours', in the logarithm of the size."""
    moved = starts.copy()
    for number, place in enumerate(np.flatnonzero(np.isin(sizes, starts))):
        if 0 < place < len(sizes) - 1:
            larger, own, smaller = gains[place - 1 : place + 2]
            moved[number] *= 2 ** ((larger - smaller) / (4 * own - 2 * larger - 2 * smaller))
    return moved
