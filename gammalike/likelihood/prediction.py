"""Predicted and simulated counts in every bin."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.likelihood.component import scales_of
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.pixel_integrals import (
    AREA,
    EDGE_SAMPLES,
    GAUSS,
    LONGEST,
    TWO_SAMPLES,
    Pixels,
    over_close_pixel,
    row_of,
    smooth_over,
    two_samples,
)
from gammalike.models.model import Model
from gammalike.models.more_spectra import GaussianLine
from gammalike.models.shapes import Template
from gammalike.parallel import kernel, serial_blas, thread_map
from gammalike.response.radial import X0, Profiles, density_at, interval, mix
from gammalike.sky.directions import axes_at
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

_PIXELS_AT_ONCE = 8192
_NO_ROWS = np.empty(0, np.uint32)


def require_data_and_model(data: Any, model: Any) -> None:
    if not isinstance(data, Dataset) or not isinstance(model, Model):
        raise InputError(f"Expected a Dataset and a Model, not {type(data).__name__} and {type(model).__name__}.")
    for background in model.backgrounds:
        if background.name not in data.background_names:
            raise unknown("background", background.name, data.background_names)
    for source in model.sources:
        if isinstance(source.spectrum, GaussianLine):
            _require_resolved(data, source.name, *(one.value for one in list(source.spectrum.parameters.values())[1:]))


def _require_resolved(data: Dataset, name: str, mean: float, width: float) -> None:
    rule = data.instrument.rule
    least = 0.6 * mean * max(np.diff(np.log(rule.energies[span])).max() for span in rule.spans)
    if width < least:
        raise InputError(
            f"The line of {name!r} is {width:g} MeV wide, but these energy bins resolve only {least:.3g} MeV."
        )


@serial_blas
def predict(data: Dataset, model: Model) -> list[SkyMap]:
    """The expected counts of each component, in masked bins too."""
    require_data_and_model(data, model)
    instrument, rule = data.instrument, data.instrument.rule
    # Sources are summed with the planes along the last axis, which share each pixel's geometry.
    sums = [np.zeros((view.grid.size, view.plane_count)) for view in instrument.views]
    for source in model.sources:
        axes = axes_at(source.shape.vector)
        counts = source.spectrum(rule.energies) * instrument.exposure_at(axes[:1])[0] * rule.widths
        counts = counts * scales_of(source.name, data.components, rule.spans)
        if isinstance(source.shape, Template):
            for view, images, total in zip(instrument.views, instrument.images(source.shape), sums, strict=True):
                total += np.einsum("kjp,kj->pk", images, rule.coefficients(counts)[view.planes])
            continue
        image = mix(instrument.profiles(source.shape), rule.coefficients(counts))
        work = [
            (
                axes,
                image,
                view.planes.start,
                Pixels(view.geometry, view.corners, _NO_ROWS),
                first,
                total[first : first + _PIXELS_AT_ONCE],
            )
            for view, total in zip(instrument.views, sums, strict=True)
            for first in range(0, view.grid.size, _PIXELS_AT_ONCE)
        ]
        list(thread_map(lambda arguments: _add_image(*arguments), work))
    cubes = [np.ascontiguousarray(total.T) for total in sums]
    for view, cube in zip(instrument.views, cubes, strict=True):
        np.copyto(cube, 0, where=~view.live | (cube < 0))
        for background in model.backgrounds:
            if background.name in view.backgrounds:
                norm, tilt = (parameter.value for parameter in background.parameters.values())
                factors = norm * background.form(rule.centres[view.planes], [tilt])[0]
                cube += factors[:, None] * view.backgrounds[background.name]
    return [
        c.counts.with_data(cube.reshape(c.counts.data.shape)) for c, cube in zip(data.components, cubes, strict=True)
    ]


@kernel
def _add_image(axes: Array, image: Profiles, first_plane: int, pixels: Pixels, first: int, sums: Array) -> None:
    """Add one profile per plane to the (pixels from `first` on, planes) `sums`, by the rules of `over_pixels`."""
    source, samples, planes = row_of(axes, 0), np.empty((EDGE_SAMPLES, 3)), sums.shape[1]
    geometry = pixels.geometry
    for k in range(len(sums)):
        pixel = np.uint32(first + k)
        x, low, high = two_samples(source, geometry, pixel)
        # A pixel that is off the sky has no area, and no place.
        if not geometry[AREA, pixel] > 0:
            continue
        (near, near_along), (far, far_along) = interval(max(low - X0, 0.0)), interval(high - X0)
        close = x <= 2 * (image.rim**2 + TWO_SAMPLES * geometry[LONGEST, pixel])
        for plane in range(planes):
            row = first_plane + plane
            smoothness = smooth_over(x, image.core[row], image.rim) / geometry[LONGEST, pixel] if close else np.inf
            if smoothness > TWO_SAMPLES:
                mean = (density_at(image, row, near, near_along) + density_at(image, row, far, far_along)) / 2
                sums[k, plane] += mean * geometry[AREA, pixel]
            else:
                sums[k, plane] += over_close_pixel(source, image, row, pixels, pixel, smoothness > GAUSS, samples)[0]


def generator(seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except TypeError, ValueError:
        raise InputError(f"seed must be a whole number that is not negative, not {seed!r}.") from None


def recorded(seed: Any) -> int | None:
    """A valid seed as a result keeps it."""
    return int(seed) if isinstance(seed, int | np.integer) else None


def simulate(data: Dataset, model: Model, *, seed: int | np.random.Generator | None = None) -> Dataset:
    """The same observation with Poisson counts drawn from `model`."""
    random = generator(seed)
    return data.with_counts([random.poisson(cube.data) for cube in predict(data, model)])


def null_simulator(data: Dataset, model: Model) -> Callable[[np.random.Generator], Dataset]:
    """A function that draws datasets for calibrating a test, each with its own errors if the data have a correction.

    With weights it draws effective counts, Poisson(w·λ)/w. Plain Poisson counts would scatter less than the
    weighted likelihood allows for, and so take back its allowance for systematic errors.
    """
    weights = [1.0 if one.weights is None else np.where(one.weights > 0, one.weights, 1) for one in data.components]
    predicted, correction = [cube.data for cube in predict(data, model)], Design(data).for_model(model).correction

    def draw(random: np.random.Generator) -> Dataset:
        cubes = [cube.copy() for cube in predicted]
        if correction:
            correction.add_to_cubes(random.normal(size=correction.size), [one.reshape(len(one), -1) for one in cubes])
        drawn = data.with_counts([random.poisson(m.clip(0) * w) / w for m, w in zip(cubes, weights, strict=True)])
        return drawn._corrected(correction and correction.on(drawn.bins))

    return draw
