"""How one component is made from the LAT's files. A ready product replaces the step that would make it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.irfs import Response, response_files
from gammalike.lat.livetime import LIVETIME_CUBE, Livetime
from gammalike.lat.products import DISPERSION, EXPOSURE, MODEL_CUBE, PSF_TABLE, read_dispersion, read_exposure, read_psf
from gammalike.lat.selection import Selection
from gammalike.likelihood.component import ENERGY_TOLERANCE, Component
from gammalike.sky.directions import separation, to_lonlat, to_vector
from gammalike.sky.grid import Grid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

# In degrees, for the rounding of a cone in a header.
_SAME_ANGLE = 1e-3


@dataclass(frozen=True, eq=False)
class Recipe:
    """How one component is made. Its `selection` has been checked against the files."""

    name: str
    grid: Grid
    edges: Array
    selection: Selection
    photon_files: tuple[Path, ...] = ()
    cones: tuple[tuple[Path, tuple[float, float, float]], ...] = ()
    """Those that its files' photons were cut to."""
    counts: SkyMap | None = None
    counts_file: Path | None = None
    spacecraft_files: tuple[Path, ...] = ()
    livetime_cube: Path | None = None
    exposure_file: Path | None = None
    psf_file: Path | None = None
    dispersion_file: Path | None = None
    background_files: tuple[Path, ...] = ()
    dispersed: bool = False
    irfs: str | None = None
    exposure_scale: float | None = None
    livetime_pixel: float = 1.0
    inclination_bins: int = 40
    frame: str | None = None
    """Of a HEALPix file that names none."""

    @property
    def needs_response(self) -> bool:
        return not (self.exposure_file and self.psf_file) or (self.dispersed and not self.dispersion_file)

    @property
    def follows_spacecraft(self) -> bool:
        """Whether making the component takes a pass over the spacecraft's rows."""
        filtered = self.photon_files and (self.selection.filter or self.selection.roicut)
        needed = filtered or (self.needs_response and not self.livetime_cube)
        return bool(needed and self.spacecraft_files)

    @property
    def products(self) -> dict[Path, str]:
        """The ready files that must go with its photons, and what each should be."""
        kinds = [
            (self.exposure_file, EXPOSURE),
            (self.livetime_cube, LIVETIME_CUBE),
            (self.psf_file, PSF_TABLE),
            (self.dispersion_file if self.dispersed else None, DISPERSION),
            *((path, MODEL_CUBE) for path in self.background_files),
        ]
        return {path: kind for path, kind in kinds if path}

    @property
    def scale(self) -> float:
        """The factor on its exposure."""
        return self.exposure_scale or self.selection.phase_share

    @property
    def files(self) -> list[Path]:
        """All that it reads."""
        own = self.selection
        files = [*self.photon_files, *self.spacecraft_files, *self.products, *(own.filter.files if own.filter else ())]
        files += [self.counts_file] if self.counts_file else []
        files += response_files(own.irfs(self.irfs), own.types).values() if self.needs_response else ()
        return files

    @cached_property
    def circle(self) -> tuple[float, float, float]:
        return reaching_circle(self.grid, self.edges)

    @property
    def mask(self) -> Array | None:
        """Only pixels that lie wholly within the selected cone are complete."""
        if (cone := self.selection.cone) is None:
            return None
        inside = self._reach(cone) <= cone[2] + _SAME_ANGLE
        return None if inside.all() else inside.reshape(self.grid.shape)

    def _reach(self, cone: tuple[float, float, float]) -> Array:
        """How far each pixel reaches from a cone's centre."""
        return np.asarray(np.nan_to_num(separation(self.grid.outlines, to_vector(*cone[:2]))).max(axis=1))

    def require_within_cones(self) -> None:
        """Refuse a map that uses pixels for which a file lacks photons."""
        used = True if (mask := self.mask) is None else mask.ravel()
        for cone, path in {cone: path for path, cone in self.cones}.items():
            if (reach := self._reach(cone).max(where=used, initial=0)) > cone[2] + _SAME_ANGLE:
                raise InputError(
                    f"{path} has only a cone of {cone[2]:g}° round ra {cone[0]:.3f}°, dec {cone[1]:.3f}°, but the "
                    f"field reaches {reach:.2f}° from there. The missing photons would bias every flux. Lower "
                    "binning.roiwidth, or set selection.radius to leave out its corners."
                )

    def response(self) -> Response:
        return Response(self.selection.irfs(self.irfs), self.selection.types, self.edges)

    def areas(self, energies: Array, livetime: Livetime) -> Array:
        """(energies, inclination bins, 2): what turns a livetime's seconds into this component's exposure."""
        return self.scale * self.response().areas(energies, livetime.cosines)

    def component(self, counts: SkyMap, livetime: Livetime | None) -> Component:
        parts: dict[str, Any] = {}
        if livetime is not None:
            response, centre = self.response(), to_vector(*self.circle[:2])
            parts["exposure"] = self.exposure_file or response.exposure(livetime)
            parts["psf"] = self.psf_file or response.psf(livetime, centre)
            parts["dispersion"] = response.dispersion(livetime, centre) if self.dispersed else None
        if self.exposure_file:
            parts["exposure"] = read_exposure(self.exposure_file, self.frame or self.grid.frame)
        if self.psf_file:
            parts["psf"] = read_psf(self.psf_file)
        if self.dispersed and self.dispersion_file:
            parts["dispersion"] = read_dispersion(self.dispersion_file, self.edges)
        if self.scale != 1:
            parts["exposure"] = parts["exposure"].scaled(self.scale)
        try:
            return Component(counts, mask=self.mask, name=self.name, **parts)
        except InputError as error:
            raise InputError(f"{self.psf_file if 'PSF' in str(error) else self.exposure_file}: {error}") from None


def reaching_circle(grid: Grid, edges: Array) -> tuple[float, float, float]:
    """ra, dec and radius of the sky whose photons reach a field: its corners, and about the PSF's 95% beyond."""
    centres = grid.centres[grid.on_sky]
    middle = centres.mean(axis=0)
    middle = middle / np.linalg.norm(middle) if np.linalg.norm(middle) > 0.1 else centres[len(centres) // 2]
    radius = separation(centres, middle).max() + grid.pixel_size + np.clip(15 * (edges[0] / 100) ** -0.8, 3, 15)
    ra, dec = to_lonlat(middle)
    return float(ra), float(dec), min(float(radius), 181.0)


def require_distinct(recipes: Sequence[Recipe]) -> None:
    """Refuse components that would count a photon twice."""
    for number, one in enumerate(recipes):
        for other in recipes[:number]:
            if (file := _shared_file(one, other)) and _overlap(one, other):
                raise InputError(
                    f"components {other.name} and {one.name} both use {file} for the same photons, "
                    "which would count them "
                    "twice. Give each its own file, energies, times or event type."
                )


def _shared_file(one: Recipe, other: Recipe) -> Path | None:
    return min(set(one.photon_files) & set(other.photon_files), default=None)


def _overlap(one: Recipe, other: Recipe) -> bool:
    first, second = one.selection, other.selection
    ranges: list[Any] = [
        (one.edges[[0, -1]], other.edges[[0, -1]] * [1 + ENERGY_TOLERANCE, 1 - ENERGY_TOLERANCE]),
        (first.time_range, second.time_range),
    ]
    if not all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in ranges):
        return False
    turn = (np.arange(1000) + 0.5) / 1000
    phases = [((cut.phases or (0, 1))[1] - turn) % 1 < cut.phase_share for cut in (first, second)]
    types = replace(first, evtype=(first.evtype or 3) | (second.evtype or 3))
    disjoint = types.partition and not (first.evtype or 3) & (second.evtype or 3)
    return bool(
        (phases[0] & phases[1]).any()
        and not disjoint
        and (other.grid.locate(one.grid.centres[one.grid.on_sky]) >= 0).any()
    )
