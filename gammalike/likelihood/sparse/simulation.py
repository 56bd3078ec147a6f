"""Draws the photons of the whole sky."""

from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.likelihood.prediction import generator
from gammalike.likelihood.sparse.all_sky import AllSky, DiffuseMaps
from gammalike.likelihood.sparse.pixels import PHOTON_ORDER, pixels_at
from gammalike.models.model import Model
from gammalike.models.shapes import Template
from gammalike.parallel import serial_blas
from gammalike.response.radial import NODES, Profiles
from gammalike.sky.values import Array

MOST_PHOTONS = 30_000_000

Photons = tuple[Array, Array, Array]
"""Their pixels, planes and grades."""


@serial_blas
def simulate_sky(sky: AllSky, model: Model | None = None, *, seed: Any = None) -> AllSky:
    """The same observation with photons drawn from its diffuse emission, and from the sources of any `model`."""
    require_sky(sky)
    if model is not None and not isinstance(model, Model):
        raise InputError(f"model must be a Model, not {type(model).__name__}.")
    random = generator(seed)
    return with_diffuse_photons(sky, photons_of(sky, model or Model(), random), random)


def photons_of(sky: AllSky, model: Model, random: np.random.Generator, factor: float = 1.0) -> list[Photons]:
    """Of each of its sources, at `factor` times its flux."""
    instrument, drawn = sky.instrument, []
    for source in model.sources:
        if isinstance(source.shape, Template):
            raise InputError(f"{source.name!r} has a template for its shape, which simulate_sky cannot draw from.")
        spectrum, image = factor * source.spectrum(instrument.rule.energies), instrument.profiles(source.shape)
        drawn.append(source_photons(sky, image, source.shape.vector[None], spectrum[None], random)[0])
    return drawn


def require_sky(sky: Any) -> None:
    if not isinstance(sky, AllSky):
        raise InputError(f"sky must be what load_sky or simulate_sky returns, not a {type(sky).__name__}.")


def with_diffuse_photons(sky: AllSky, drawn: list[Photons], random: np.random.Generator) -> AllSky:
    """With these photons and those of the diffuse emission in place of its own."""
    diffuse = [_diffuse_photons(one, plane, random) for one in sky.diffuse.values() for plane in range(len(one.rows))]
    return sky.with_photons(*map(np.concatenate, zip(*drawn, *diffuse, strict=True)))


def _diffuse_photons(diffuse: DiffuseMaps, plane: int, random: np.random.Generator) -> Photons:
    below = np.cumsum(diffuse.maps[diffuse.rows[plane]], dtype=float)
    count, shift = random.poisson(diffuse.factors[plane] * below[-1]), 2 * (PHOTON_ORDER - diffuse.order)
    homes = np.searchsorted(below, np.sort(random.uniform(0, below[-1], count)))
    planes = np.full(count, plane)
    return (homes << shift) + random.integers(0, 1 << shift, count), planes, _grades(diffuse.mix, planes, random)


def _grades(mix: Array, planes: Array, random: np.random.Generator) -> Array:
    return np.asarray((mix.cumsum(axis=1)[planes, :-1] < random.random((len(planes), 1))).sum(axis=1))


def source_photons(
    sky: AllSky, image: Profiles, vectors: Array, spectra: Array, random: np.random.Generator
) -> tuple[Photons, Array]:
    """Of sources with one image and dN/dE at the energy rule's nodes; and how many each source gave."""
    rule = sky.instrument.rule
    signed = rule.coefficients(spectra * rule.widths * sky.instrument.exposure_at(vectors))
    # A steep spectrum can give one of a plane's profiles a small negative weight.
    means = signed.clip(0) * (signed.sum(axis=2) / np.maximum(signed.clip(0).sum(axis=2), 1e-300)).clip(0)[..., None]
    means = means.reshape(len(vectors), -1) * image.enclosed[-1]
    if not means.sum() < MOST_PHOTONS:
        raise InputError(f"The sources would give {means.sum():.2g} photons, above the limit of {MOST_PHOTONS:,}.")
    counts = random.poisson(means)
    rows, owners = np.divmod(np.repeat(np.arange(counts.size), counts.T.ravel()), len(vectors))
    columns = zip(image.enclosed.T, counts.sum(axis=0), strict=True)
    x = np.concatenate([np.interp(random.uniform(0, within[-1], size), within, NODES) for within, size in columns])
    x, centres = np.minimum(x, 4)[:, None], vectors[owners]
    aside = np.cross(centres, random.normal(size=centres.shape))
    aside *= np.sqrt(x * (1 - x / 4)) / np.linalg.norm(aside, axis=1, keepdims=True)
    pixels, planes = pixels_at(PHOTON_ORDER, centres * (1 - x / 2) + aside), rows // image.per_plane
    return (pixels, planes, _grades(sky.gamma_mix, planes, random)), counts.sum(axis=1)
