"""Observations of a sky that differs from the model that is fitted to them."""

from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter, shift

import gammalike as gl
from tests.fields import Field, offset


@cache
def plane(photons=3e5):
    """3.2° of a deep ridge from 700 MeV."""
    return Field(gl.WcsGrid.around((280, -5), 32, 0.1), np.geomspace(700, 7e4, 7), photons, 0.2)


def blobs(field, size, scale, seed):
    """A relative error that is alike over `scale` degrees, before the PSF and as each plane sees it."""
    (rows, columns), pixel = field.grid.shape, field.grid.pixel_size
    error = gaussian_filter(np.random.default_rng(seed).normal(size=(128, 128)), scale / pixel / 2**0.5, mode="wrap")
    error *= size / error.std()
    widths = 1.3 * field.sigma(np.sqrt(field.edges[1:] * field.edges[:-1])) / pixel
    return error[:rows, :columns], np.array(
        [gaussian_filter(error, one, mode="wrap")[:rows, :columns] for one in widths]
    )


def observed(field, background, *sources, seed=0):
    means = background + gl.predict(field.empty, gl.Model(sources))[0].data
    return field.empty.with_counts([np.random.default_rng(seed).poisson(means)])


def with_blobs(*sources, size=0.08, scale=0.7, seed=0):
    field = plane()
    return observed(field, field.background * (1 + blobs(field, size, scale, seed)[1]), *sources, seed=seed)


def with_ridge_off(*sources, seed=0):
    field = plane()
    return observed(field, shift(field.background, (0, 1.0, 0.5), order=1, mode="nearest"), *sources, seed=seed)


def elongated(field, photons, reach=0.02):
    """One point whose image is smeared from east to west, as two halves."""
    return [field.source(f"half {sign}", 0.03 + sign * reach, 0.04, photons / 2) for sign in (-1, 1)]


def disk(field, radius, photons):
    return gl.Source(
        "disk", gl.Disk(offset(field.centre, 0.2, -0.3), radius=radius), field.source("any", 0, 0, photons).spectrum
    )
