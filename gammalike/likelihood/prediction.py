"""Predicted and simulated counts in every bin."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.instrument import View
from gammalike.likelihood.pixel_integrals import over_pixels
from gammalike.models.model import Model
from gammalike.models.more_spectra import GaussianLine
from gammalike.models.shapes import Template
from gammalike.parallel import serial_blas, thread_map
from gammalike.response.radial import Profiles, mix
from gammalike.sky.directions import axes_at
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array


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
    cubes = [np.zeros((view.plane_count, view.grid.size)) for view in instrument.views]
    for source in model.sources:
        axes = axes_at(source.shape.vector)
        counts = source.spectrum(rule.energies) * instrument.exposure_at(axes[:1])[0] * rule.widths
        if isinstance(source.shape, Template):
            for view, images, cube in zip(instrument.views, instrument.images(source.shape), cubes, strict=True):
                cube += np.einsum("kjp,kj->kp", images, rule.coefficients(counts)[view.planes])
            continue
        image = mix(instrument.profiles(source.shape), rule.coefficients(counts))
        for view, cube in zip(instrument.views, cubes, strict=True):
            _add_image(view, axes, image, cube)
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


def _add_image(view: View, axes: Array, image: Profiles, cube: Array) -> None:
    def add_plane(plane: int) -> None:
        counts, planes = np.empty((1, 1, view.grid.size)), np.full(view.grid.size, view.planes.start + plane)
        over_pixels(axes, image, view.geometry, view.corners, planes, 0, view.grid.size, counts)
        cube[plane] += counts[0, 0]

    list(thread_map(add_plane, range(view.plane_count)))


def generator(seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise InputError(f"seed must be a whole number that is not negative, not {seed!r}.") from None


def recorded(seed: Any) -> int | None:
    """A valid seed as a result keeps it."""
    return int(seed) if isinstance(seed, int | np.integer) else None


def simulate(data: Dataset, model: Model, *, seed: int | np.random.Generator | None = None) -> Dataset:
    """The same observation with Poisson counts drawn from `model`."""
    random = generator(seed)
    return data.with_counts([random.poisson(cube.data) for cube in predict(data, model)])


def null_simulator(data: Dataset, model: Model) -> Callable[[np.random.Generator], Dataset]:
    """A function that draws datasets for calibrating a test.

    With weights it draws effective counts, Poisson(w·λ)/w. Plain Poisson counts would scatter less than the
    weighted likelihood allows for, and so take back its allowance for systematic errors.
    """
    weights = [1.0 if one.weights is None else np.where(one.weights > 0, one.weights, 1) for one in data.components]
    means = [cube.data * weight for cube, weight in zip(predict(data, model), weights, strict=True)]
    return lambda random: data.with_counts([random.poisson(m) / w for m, w in zip(means, weights, strict=True)])
