"""How many peaks noise alone puts above each level of the whole sky's search map.

That number is a sum over pixels, of the chance that the pixel is the highest near it and above the level. Each
simulation takes one pixel, draws the photons round it with a source added there, and is weighted back to the null.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gammalike.likelihood.logarithm import log
from gammalike.likelihood.sparse.all_sky import GRADES, AllSky
from gammalike.likelihood.sparse.pixels import CELL_ORDER, PHOTON_ORDER, parents, pixel_area, pixel_count
from gammalike.likelihood.sparse.scanner import Stencil, best_ts, ratio_at
from gammalike.parallel import inner, kernel
from gammalike.response.radial import NODES, Profiles
from gammalike.significance.tail import Tail, weighted_tail
from gammalike.sky.healpix_grid import healpy
from gammalike.sky.values import Array

BATCHES = 16
LEVELS = np.arange(5000) * 0.02

# A peak is the highest pixel within so many steps. They are tried from the nearest on.
_PEAK_STEPS = 4
_NEAR = np.array(
    sorted(
        ((i, j) for i in range(-4, 5) for j in range(-4, 5) if math.hypot(i, j) <= _PEAK_STEPS),
        key=lambda step: math.hypot(*step),
    ),
    float,
)
# The added source's photons, in units of about those of a 4σ excess.
_AMPLITUDES = np.array([0.0, 0.6, 1.0, 1.0, 1.5, 2.2, 3.2, 4.5])
_PHOTON_BUDGET, _LEAST, _MOST = 3e7, 8_000, 160_000
_TRUSTED_ERROR = 0.15


class _Stencils(NamedTuple):
    """Every test spectrum's `Stencil` as one. Its planes run through the spectra, and each grade counts as a plane."""

    joined: Stencil
    planes: int

    @classmethod
    def of(cls, stencils: Sequence[Stencil], mix: Array) -> _Stencils:
        def joined(arrays: Iterable[Array]) -> Array:
            return np.hstack(list(arrays)).repeat(GRADES, axis=-1)

        density, enclosed = (joined(getattr(one.image, key) for one in stencils) for key in ("density", "enclosed"))
        cuts, shares, inside = (joined(getattr(one, key) for one in stencils) for key in ("cuts", "shares", "inside"))
        image, graded = Profiles.of(density, enclosed, cuts, 0.0, 1), np.tile(mix.ravel(), len(stencils))
        return cls(Stencil(image, cuts, shares * graded, inside * graded, 1.0), mix.size)


def simulate_peaks(sky: AllSky, stencils: Sequence[Stencil], order: int, seed: int) -> dict[str, Any]:
    """One of `BATCHES`, for a map of this order."""
    random, planes = np.random.default_rng(seed), np.arange(sky.instrument.plane_count)
    # HEALPix pixels are up to half as long again as a square's side.
    radii = np.sqrt(np.max([one.cuts for one in stencils], axis=0)) + 1.5 * _PEAK_STEPS * math.sqrt(pixel_area(order))
    mean_density = sum(one.totals(np.arange(pixel_count(CELL_ORDER))) for one in sky.diffuse.values()) / (4 * math.pi)
    size = int(np.clip(_PHOTON_BUDGET / (mean_density @ (math.pi * radii**2) + 1), _LEAST, _MOST)) // BATCHES
    # Evenly spaced pixel numbers cover the sky evenly.
    places = ((np.arange(size) + random.random(size)) / size * pixel_count(PHOTON_ORDER)).astype(np.int64)
    live = sky.live[:, parents(places, PHOTON_ORDER, CELL_ORDER)].T
    parts = [(one.density(planes, places[:, None]) * live)[:, :, None] * one.mix for one in sky.diffuse.values()]
    densities = np.ascontiguousarray(np.sum(parts, axis=0).reshape(size, -1))
    sides, joined = _sides(order, parents(places, PHOTON_ORDER, order)), _Stencils.of(stencils, sky.gamma_mix)
    peaks, weights = _simulate(joined, densities, sides, radii.repeat(GRADES), random)
    return {"tail": np.array(weighted_tail(peaks, weights * pixel_count(order), LEVELS))}


def expected_peaks(batches: Sequence[dict[str, Any]], indices: int) -> Tail:
    """A `Tail` whose `p` is the expected number of peaks, for a map that tries so many indices."""
    mean, variance = np.mean([batch["tail"] for batch in batches], axis=0)
    error = np.sqrt(variance / len(batches))
    trusted = np.flatnonzero(error < _TRUSTED_ERROR * mean).max(initial=0) + 1
    return Tail(LEVELS[:trusted], np.maximum(mean[:trusted], 1e-300), error[:trusted], 0.5 + (indices > 1) / 2)


def _sides(order: int, pixels: Array) -> Array:
    """(pixels, 3): the length of one side, and the other side's parts along and across that one."""
    corners = healpy().boundaries(1 << order, pixels, nest=True).reshape(-1, 3, 4)
    first, second = corners @ [-0.5, 0.5, 0.5, -0.5], corners @ [-0.5, -0.5, 0.5, 0.5]
    length = np.linalg.norm(first, axis=1)
    return np.column_stack([length, (first * second).sum(axis=1) / length, pixel_area(order) / length])


@kernel
def _simulate(
    stencils: _Stencils, densities: Array, sides: Array, radii: Array, random: np.random.Generator
) -> tuple[Array, Array]:
    """For each row of (pixels, planes) densities: the pixel's TS, and its weight if it is a peak or else 0."""
    stencil, planes = stencils
    spectra = len(stencil.cuts) // planes
    peaks, weights = np.zeros(len(densities)), np.zeros(len(densities))
    sizes, units, totals = np.zeros((2, planes), np.int64), np.empty(spectra), np.zeros(spectra)
    squares, enclosed = np.zeros(len(stencil.cuts)), np.ascontiguousarray(stencil.image.enclosed.T)
    for row in range(len(squares)):
        totals[row // planes] += stencil.inside[row]
        for node in range(1, np.searchsorted(NODES, stencil.cuts[row])):
            squares[row] += (enclosed[row, node] - enclosed[row, node - 1]) * ratio_at(stencil, row, NODES[node], 1.0)
    for pixel, density in enumerate(densities):
        seen = np.zeros(spectra)
        for spectrum in range(spectra):
            information = 1e-300
            for plane in range(planes):
                if not density[plane]:
                    continue
                information += (
                    stencil.shares[spectrum * planes + plane] * squares[spectrum * planes + plane] / density[plane]
                )
                seen[spectrum] += stencil.inside[spectrum * planes + plane]
            units[spectrum] = 1.5 + 4 / math.sqrt(information)
        if not seen.any():
            continue
        first = pixel // len(_AMPLITUDES) % spectra * planes
        amplitude = _AMPLITUDES[pixel % len(_AMPLITUDES)] * units[first // planes]
        for plane in range(planes):
            sizes[0, plane] = random.poisson(density[plane] * math.pi * radii[plane] ** 2)
            sizes[1, plane] = random.poisson(amplitude * stencil.inside[first + plane]) if density[plane] else 0
        photons, size = np.empty((sizes.sum(), 4)), 0
        for plane in range(planes):
            for k in range(sizes[0, plane] + sizes[1, plane]):
                if k < sizes[0, plane]:
                    x = radii[plane] ** 2 * random.random()
                else:
                    within = random.random() * stencil.inside[first + plane] / stencil.shares[first + plane]
                    node = max(np.searchsorted(enclosed[first + plane], within), 1)
                    x = NODES[node - 1] + random.random() * (NODES[node] - NODES[node - 1])
                angle = 2 * math.pi * random.random()
                photons[size, 0], photons[size, 1] = math.sqrt(x) * math.cos(angle), math.sqrt(x) * math.sin(angle)
                photons[size, 2], photons[size, 3] = plane, 1 / density[plane]
                size += 1
        ones, ratios, mixture = np.ones(size), np.empty(size + 1), 0.0
        for spectrum in range(spectra):
            near = ratios[: _fill(stencil, spectrum * planes, photons, 0.0, 0.0, ratios)]
            peaks[pixel] = max(peaks[pixel], best_ts(ones[: len(near)], near, totals[spectrum])[0])
            for step in _AMPLITUDES:
                logarithm = -step * units[spectrum] * seen[spectrum]
                for ratio in near:
                    logarithm += log(1 + step * units[spectrum] * ratio)
                mixture += math.exp(min(logarithm, 600.0)) / (spectra * len(_AMPLITUDES))
        weights[pixel] = 1 / mixture if peaks[pixel] > 0 else 0.0
        for trial in range(spectra, spectra * len(_NEAR) if weights[pixel] else 0):
            along, across, spectrum = _NEAR[trial // spectra, 0], _NEAR[trial // spectra, 1], trial % spectra
            east, north = along * sides[pixel, 0] + across * sides[pixel, 1], across * sides[pixel, 2]
            near = ratios[: _fill(stencil, spectrum * planes, photons, east, north, ratios)]
            if best_ts(ones[: len(near)], near, totals[spectrum])[0] > peaks[pixel]:
                weights[pixel] = 0.0
                break
    return peaks, weights


@inner
def _fill(stencil: Stencil, first: int, photons: Array, east: float, north: float, ratios: Array) -> int:
    """The ratios above zero for a test source at an offset, and how many they are."""
    size = 0
    for i in range(len(photons)):
        x = (photons[i, 0] - east) ** 2 + (photons[i, 1] - north) ** 2
        ratios[size] = ratio_at(stencil, first + int(photons[i, 2]), x, photons[i, 3])
        size += ratios[size] > 0
    return size
