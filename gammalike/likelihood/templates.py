"""The images of a source that has a map for its shape."""

import math
from functools import partial

import numpy as np

from gammalike.models.shapes import Template
from gammalike.parallel import thread_map
from gammalike.response.convolution import regions
from gammalike.response.exposure import Exposure
from gammalike.response.radial import Profiles
from gammalike.sky.grid import Grid
from gammalike.sky.sampling import Sampler, finest_step
from gammalike.sky.values import Array


def template_images(template: Template, grid: Grid, exposure: Exposure, psf: Profiles, planes: slice) -> Array:
    """(planes, profiles, pixels): the share of the photons in each pixel, for the exposure at the template's centre."""
    image, rows = template.image, range(planes.start * psf.per_plane, planes.stop * psf.per_plane)
    shares = np.zeros((len(rows), grid.size), np.float32)
    relative = _relative_exposure(template, exposure)
    brightness = (
        np.where(image.grid.on_sky, image.data.ravel() * relative, 0).reshape(image.grid.shape) / template.total
    )
    photons = brightness.ravel() * image.grid.solid_angles
    for pixels, lattices in regions(grid, finest_step(image.grid)):
        for lattice in lattices:
            sampler = Sampler(image.grid, lattice.vectors, lattice.spacing, continued=False)
            values = sampler(brightness[sampler.rows])
            if not values.any():
                continue
            # Where the lattice holds the whole template, its sum is known.
            held = values.sum(dtype=float) * math.radians(lattice.spacing) ** 2
            if lattice.holds(values) and abs(held / photons.sum() - 1) < 0.1:
                values *= photons.sum() / held
            transform = lattice.transform(values, sampler.blur)
            shares[:, pixels] += list(thread_map(partial(lattice.spread, transform), psf.enclosed.T[rows]))
    return np.maximum(shares * grid.solid_angles.astype(np.float32), 0).reshape(-1, psf.per_plane, grid.size)


def _relative_exposure(template: Template, exposure: Exposure) -> Array:
    """Over its pixels, at the middle energy. How that changes with energy is of second order."""
    middle, grid = len(exposure.energies) // 2, template.image.grid
    plane = Exposure(exposure.values[[middle, middle]], exposure.grid, [1, 2])
    values = plane.at(np.vstack([template.vector, np.where(grid.on_sky[:, None], grid.centres, template.vector)]))[0]
    return np.asarray(values[1:] / values[0] if values[0] else np.ones(grid.size))
