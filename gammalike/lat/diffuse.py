"""Predicted counts of diffuse emission: map cubes and isotropic spectra."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.layouts import map_in, plane_energies, unit_factor
from gammalike.likelihood.component import Component
from gammalike.likelihood.energy_rule import gauss_nodes
from gammalike.models.sources import Background, Diffuse
from gammalike.parallel import thread_map
from gammalike.progress import track
from gammalike.response.convolution import Lattice, regions
from gammalike.response.exposure import interpolator
from gammalike.response.harmonics import Sphere
from gammalike.response.radial import tabulate
from gammalike.sky.directions import named_axes, to_lonlat
from gammalike.sky.grid import Grid
from gammalike.sky.healpix_grid import HealpixGrid
from gammalike.sky.map_hdus import image_grid, read_map
from gammalike.sky.sampling import Sampler, finest_step
from gammalike.sky.values import Array, increasing, require_non_negative
from gammalike.storage import open_fits

_EXPECTED = "a map cube of diffuse emission"
# The widest step in ln E between the energies at which the PSF is applied.
_STEP = 0.45
_AT_ONCE = 20_000
# In degrees, the widest pixel whose centre stands for it in any diffuse model.
_SMOOTH = 0.25


class _Cube:
    """Reads only the planes and rows that are needed."""

    def __init__(self, hdus: Any) -> None:
        self._hdu, self._whole = map_in(hdus), None
        self.energies = increasing(plane_energies(hdus), "MeV", "Its energies")
        self._factor = unit_factor(self._hdu, "cm-2 s-1 MeV-1 sr-1")
        if self._hdu.is_image and self._hdu.header["NAXIS"] == 3:
            self.grid: Grid = image_grid(self._hdu)
            planes = self._hdu.shape[0]
        else:
            self._whole, self.grid = read_map(self._hdu)
            planes = len(self._whole)
        if planes != len(self.energies) or planes < 2:
            raise InputError(
                f"it has {planes} planes for {len(self.energies)} energies, and needs at least two of each."
            )

    def require_covers(self, grid: Grid) -> None:
        centres = grid.centres[grid.on_sky]
        if len(outside := centres[~Sampler(self.grid, centres, 0.0, continued=True).inside]):
            lon, lat = to_lonlat(outside @ named_axes(self.grid.frame).T)
            lon = (lon - lon[0] + 180) % 360 - 180 + lon[0]
            raise InputError(
                f"it does not cover {len(lon)} pixels of the field, at {self.grid.frame} longitude "
                f"{lon.min() % 360:.2f}° "
                f"to {lon.max() % 360:.2f}° and latitude {lat.min():.2f}° to {lat.max():.2f}°."
            )

    def sample(self, lattices: Sequence[Lattice], planes: range) -> list[tuple[Array, float]]:
        """For each lattice, the logarithm of the (planes, nodes) intensity and its blur.

        A cut-out's edge is continued.
        """
        samplers = [Sampler(self.grid, lattice.vectors, lattice.spacing, continued=True) for lattice in lattices]
        first, last = (
            min(one.rows.start or 0 for one in samplers),
            max(one.rows.stop or self.grid.size for one in samplers),
        )
        values = [np.empty((len(planes), len(lattice.vectors)), np.float32) for lattice in lattices]
        for number, plane in enumerate(planes):
            band = self._hdu.section[plane, first:last] if self._whole is None else self._whole[plane]
            require_non_negative(band, f"Its plane {plane + 1}, from row {first + 1} on,")
            for sampler, out in zip(samplers, values, strict=True):
                rows = (
                    slice(None)
                    if sampler.rows.start is None
                    else slice(sampler.rows.start - first, sampler.rows.stop - first)
                )
                out[number] = np.log(np.maximum(self._factor * sampler(band[rows]), 1e-37))
        return [(one, sampler.blur) for one, sampler in zip(values, samplers, strict=True)]


def energy_range(diffuse: Diffuse) -> tuple[float, float]:
    """Where its files give it."""
    low, high = np.array(getattr(diffuse.spectrum, "energies", (0, math.inf)))[[0, -1]]
    if diffuse.cube is None:
        return low, high
    with open_fits(diffuse.cube, _EXPECTED, streaming=True) as hdus:
        energies = plane_energies(hdus)
        return max(low, energies[0]), min(high, energies[-1])


def cube_step(path: str) -> float:
    """The side of a map cube's pixels, in degrees."""
    with open_fits(path, _EXPECTED, streaming=True) as hdus:
        return finest_step(_Cube(hdus).grid)


def with_diffuse(components: Sequence[Component], backgrounds: Sequence[Sequence[Background]]) -> list[Component]:
    """Each component with a cube of predicted counts for each of its own backgrounds."""
    groups: dict[tuple, list[tuple[int, str, Diffuse]]] = {}
    for number, own in enumerate(backgrounds):
        for one in own:
            if one.diffuse:
                groups.setdefault((id(components[number].grid), one.diffuse.cube), []).append(
                    (number, one.name, one.diffuse)
                )
    cubes: dict[tuple[int, str], Array] = {}
    for group in groups.values():
        counts = predict_diffuse([components[number] for number, *_ in group], [diffuse for *_, diffuse in group])
        cubes |= {member[:2]: cube for member, cube in zip(group, counts, strict=True)}
    return [
        component.with_options(
            background={**component.backgrounds, **{one.name: cubes[number, one.name] for one in own}}
        )
        if own
        else component
        for number, (component, own) in enumerate(zip(components, backgrounds, strict=True))
    ]


def predict_diffuse(components: Sequence[Component], emission: Sequence[Diffuse]) -> list[Array]:
    """The counts of each component from its own emission. They must share their grid, and any cube."""
    if emission[0].cube is None:
        return _predict(components, emission, None)
    with open_fits(Path(emission[0].cube), _EXPECTED, streaming=True) as hdus:
        cube = _Cube(hdus)
        cube.require_covers(components[0].grid)
        return _predict(components, emission, cube)


def _predict(components: Sequence[Component], emission: Sequence[Diffuse], cube: _Cube | None) -> list[Array]:
    grid, folds = components[0].grid, [_Fold(*pair, cube) for pair in zip(components, emission, strict=True)]
    counts = [np.zeros((len(component.counts.data), grid.size)) for component in components]
    parts: Iterable[tuple[Any, list[Any]]] = regions(grid, detail := finest_step(cube.grid) if cube else math.inf)
    if isinstance(grid, HealpixGrid) and grid.whole and grid.pixel_size < min(max(detail / 2, _SMOOTH), 1):
        parts = [(slice(None), [Sphere(grid)])]
    for pixels, lattices in parts:
        skies, logs = [(np.zeros((2, 1), np.float32), 0.0)] * len(lattices), np.array([0.0, 1.0])
        if cube:
            ends = np.searchsorted(cube.energies, [min(f.coarse[0] for f in folds), max(f.coarse[-1] for f in folds)])
            planes = range(np.clip(ends[0] - 1, 0, len(cube.energies) - 2), np.clip(ends[1] + 1, 2, len(cube.energies)))
            skies, logs = cube.sample(lattices, planes), np.log(cube.energies[planes])
        lookups: dict[int, list[Any]] = {}
        for fold, out in track(zip(folds, counts, strict=True), "Folding diffuse emission", len(folds)):
            exposure = fold.component.exposure
            if id(exposure.grid) not in lookups:
                lookups[id(exposure.grid)] = [interpolator(exposure.grid, lattice.vectors) for lattice in lattices]
            spread = partial(fold.spread, list(zip(lattices, skies, lookups[id(exposure.grid)], strict=True)), logs)
            out[:, pixels] = fold.integrate(np.array(list(thread_map(spread, range(len(fold.coarse))))))
    return [np.multiply(one, grid.solid_angles, out=one).reshape(-1, *grid.shape) for one in counts]


class _Fold:
    """The PSF is applied at a few `coarse` energies.

    Between them each pixel follows the mean exposure times a power law.
    """

    def __init__(self, component: Component, diffuse: Diffuse, cube: _Cube | None) -> None:
        self.component, exposure, edges = component, component.exposure, component.energy_edges
        exact = gauss_nodes(edges, math.ceil(np.diff(np.log(edges)).max() / 0.2))
        self._fine, widths, shares = (
            component.dispersion.nodes() if component.dispersion and diffuse.dispersed else exact
        )
        knots = np.log(np.r_[self._fine[0], cube.energies if cube else [], self._fine[-1]])
        knots = np.unique(knots[(knots >= knots[0]) & (knots <= knots[-1])])
        steps = np.ceil(np.diff(knots) / _STEP).astype(int)
        self.coarse = np.exp(np.interp(np.arange(steps.sum() + 1), np.r_[0, steps.cumsum()], knots))
        planes = exposure.values.reshape(len(exposure.values), -1)
        typical = exposure.at(component.grid.centres[component.grid.on_sky][:: component.grid.size // 200 + 1]).mean(
            axis=1
        )
        to_coarse = exposure.energy_weights(self.coarse, typical)
        self._relative = to_coarse @ planes / np.maximum(to_coarse @ typical, 1e-30)[:, None]
        widths = widths * (exposure.energy_weights(self._fine, typical) @ typical)
        self._to_counts = (shares * (widths * (diffuse.spectrum(self._fine) if diffuse.spectrum else 1))[:, None]).T
        self._psf = tabulate([component.psf] * len(self.coarse), self.coarse[:, None]).enclosed

    def spread(self, lattices: list[tuple[Lattice, tuple[Array, float], Any]], logs: Array, number: int) -> Array:
        """The logarithm of intensity × relative exposure in each pixel, after the PSF at one coarse energy."""
        below, along = (one[0] for one in _between(logs, np.log(self.coarse[number : number + 1])))
        total, scale = np.zeros(1), None
        for lattice, (sky, blur), reading in lattices:
            intensity = (1 - along) * sky[below] + along * sky[below + 1]
            scale = intensity.max() if scale is None else scale
            values = np.exp(np.minimum(intensity - scale, 50)) * (reading @ self._relative[number])
            total = total + lattice.spread(lattice.transform(values, blur), self._psf[:, number])
        # Single precision leaves noise where nothing is emitted, and a photon there must still be possible.
        return np.asarray(np.log(np.maximum(total, 1e-7 * np.max(total) + 1e-300), dtype=float) + scale)

    def integrate(self, logs: Array) -> Array:
        """(planes, pixels) counts per steradian, from the `spread` at every coarse energy."""
        below, along = _between(np.log(self.coarse), np.log(self._fine))
        parts = (logs[:, first : first + _AT_ONCE] for first in range(0, logs.shape[1], _AT_ONCE))
        return np.hstack(
            [self._to_counts @ np.exp(part[below] + along[:, None] * np.diff(part, axis=0)[below]) for part in parts]
        )


def _between(known: Array, wanted: Array) -> tuple[Array, Array]:
    """The interval that holds each value or lies nearest to it, and how far along it the value is."""
    below = np.clip(np.searchsorted(known, wanted) - 1, 0, len(known) - 2)
    return below, (wanted - known[below]) / np.diff(known)[below]
