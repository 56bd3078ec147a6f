"""One cube of counts with everything needed to predict it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.response.dispersion import Dispersion
from gammalike.response.exposure import Exposure
from gammalike.response.psf import PSF
from gammalike.sky.directions import to_lonlat
from gammalike.sky.grid import Grid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array, read_only, require_non_negative

# The products of one analysis may round the same energy differently, as 316 and 316.228 MeV.
ENERGY_TOLERANCE = 1e-3


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Component:
    """Counts, with the response and backgrounds that go with them.

    Parameters
    ----------
    counts
        A cube with energy edges.
    exposure
        An `Exposure` on any grid, or cm² s on the counts' grid: one number, one map, or a number
        or map at each bin edge or each bin centre. Bins with no exposure are left out.
    psf
        A `GaussianPSF`, `KingPSF` or `TablePSF`.
    dispersion
        A `Dispersion`. Without one, measured energies are taken as true.
    background
        Predicted counts per bin, or a dictionary of such cubes. A model's `Background` picks one
        by name; a single cube is called "background".
    mask
        True for the bins to use.
    weights
        Factors on each bin's log-likelihood.
    exposure_scales
        Factors on the exposure of single sources, by name. A source with 0 is absent from this component.

    The background, mask and weights may be a `SkyMap` on the counts' axes, or anything that broadcasts to them.
    """

    counts: SkyMap
    exposure: Exposure
    psf: PSF
    dispersion: Dispersion | None
    backgrounds: Mapping[str, SkyMap]
    mask: Array | None
    weights: Array | None
    exposure_scales: Mapping[str, float]
    name: str

    def __init__(
        self,
        counts: SkyMap,
        *,
        exposure: Any,
        psf: PSF,
        dispersion: Dispersion | None = None,
        background: Any = None,
        mask: Any = None,
        weights: Any = None,
        exposure_scales: Mapping[str, float] | None = None,
        name: str = "",
    ) -> None:
        if not isinstance(counts, SkyMap) or counts.energy_edges is None:
            raise InputError("counts must be a SkyMap with energy edges.")
        require_non_negative(counts.data, "The counts")
        scales = {source: float(scale) for source, scale in (exposure_scales or {}).items()}
        require_non_negative(np.array(list(scales.values())), "exposure_scales")
        vars(self).update(counts=counts, psf=psf, dispersion=dispersion, exposure_scales=scales, name=name)
        if dispersion is not None:
            if not isinstance(dispersion, Dispersion) or dispersion.matrix.shape[1] != len(counts.data):
                raise InputError(
                    f"dispersion must be a Dispersion with a column for each of the {len(counts.data)} bins."
                )
            if not (dispersion.matrix.max(axis=0) > 1e-6).all():
                raise InputError("The dispersion sends no photon to one of the counts' energy bins.")
        if not isinstance(psf, PSF):
            raise InputError(f"psf must be a GaussianPSF, KingPSF or TablePSF, not {type(psf).__name__}.")
        if not isinstance(exposure, Exposure):
            values = self._array_of(exposure, "The exposure") if isinstance(exposure, SkyMap) else exposure
            exposure = Exposure.from_array(values, self.grid, self.energy_edges)
        exposure.require_covers(self.grid)
        self._require_covers(exposure.energies, "The exposure")
        if psf.energies is not None and len(psf.energies) > 1:
            self._require_covers(psf.energies, "The PSF")
        if not isinstance(background, Mapping):
            background = {} if background is None else {"background": background}
        cubes = {key: self._cube(cube, f"The background {key!r}") for key, cube in background.items()}
        vars(self).update(
            exposure=exposure,
            backgrounds={
                key: counts.with_data(np.broadcast_to(cube, counts.data.shape)) for key, cube in cubes.items()
            },
            mask=None if mask is None else read_only(self._cube(mask, "The mask"), bool),
            weights=None if weights is None else self._cube(weights, "The weights"),
        )

    @property
    def grid(self) -> Grid:
        return self.counts.grid

    @property
    def energy_edges(self) -> Array:
        assert self.counts.energy_edges is not None
        return self.counts.energy_edges

    def with_counts(self, counts: Any) -> Self:
        """The same observation with another array of counts."""
        changed = copy.copy(self)
        vars(changed)["counts"] = self.counts.with_data(self._array_of(counts, "The counts"))
        require_non_negative(changed.counts.data, "The counts")
        return changed

    def with_options(self, **changes: Any) -> Self:
        """A copy with other constructor arguments, as in `with_options(mask=...)`."""
        keys = ("counts", "exposure", "psf", "dispersion", "mask", "weights", "exposure_scales", "name")
        kept: dict[str, Any] = {key: getattr(self, key) for key in keys}
        return type(self)(**{**kept, "background": self.backgrounds, **changes})

    def for_bins(self, first: int, last: int) -> Self:
        """With only a run of its energy bins."""
        if (first, last) == (0, len(self.counts.data)):
            return self

        def cut(cube: Array | None) -> Array | None:
            return cube if cube is None or len(cube) == 1 else cube[first:last]

        return self.with_options(
            counts=SkyMap(self.counts.data[first:last], self.grid, self.energy_edges[first : last + 1]),
            background={name: cube.data[first:last] for name, cube in self.backgrounds.items()},
            dispersion=self.dispersion and self.dispersion.for_bins(first, last),
            mask=cut(self.mask),
            weights=cut(self.weights),
        )

    def describe_bin(self, plane: int, pixel: int) -> str:
        index = (int(plane), *map(int, np.unravel_index(pixel, self.grid.shape)))
        ra, dec = to_lonlat(self.grid.centres[pixel])
        low, high = self.energy_edges[plane : plane + 2]
        owner = f" of component {self.name!r}" if self.name else ""
        return f"bin {index}{owner} (ra {ra:.3f}°, dec {dec:.3f}°, {low:.5g} to {high:.5g} MeV)"

    def __repr__(self) -> str:
        return (
            f"{self.name or 'Component'}: {self.counts.data.sum():.0f} counts in {str(self.counts).partition(': ')[2]}"
        )

    def _array_of(self, given: Any, name: str) -> Array:
        if not isinstance(given, SkyMap):
            return np.asarray(given)
        if given.grid != self.grid:
            raise InputError(f"{name} is on other pixels ({given.grid}) than the counts ({self.grid}).")
        if given.energy_edges is not None and not same_edges(given.energy_edges, self.energy_edges):
            raise InputError(f"{name} has other energy bins than the counts.")
        return given.data

    def _cube(self, given: Any, name: str) -> Array:
        """Checked values with as many axes as the counts, and either one plane or all."""
        values, shape = self._array_of(given, name), self.counts.data.shape
        planes = len(values) if values.ndim == len(shape) else 1
        try:
            np.broadcast_to(values, shape)
            cube = read_only(np.broadcast_to(values, (planes, *shape[1:])), float)
        except TypeError, ValueError:
            raise InputError(
                f"{name} must be numbers that fit the counts' shape {shape}, not {values.shape}."
            ) from None
        require_non_negative(cube, name)
        return cube

    def _require_covers(self, energies: Array, name: str) -> None:
        low, high = self.energy_edges[[0, -1]]
        if energies[0] > low * (1 + ENERGY_TOLERANCE) or energies[-1] < high * (1 - ENERGY_TOLERANCE):
            raise InputError(
                f"{name} covers {energies[0]:.6g} to {energies[-1]:.6g} MeV, "
                f"but the counts run from {low:.6g} to {high:.6g} MeV."
            )


def scales_of(source: str, components: Sequence[Component], spans: Sequence[slice]) -> Array:
    """The factor on a source's exposure at each true energy, of which each component has one span."""
    scales = [component.exposure_scales.get(source, 1.0) for component in components]
    return np.repeat(scales, [span.stop - span.start for span in spans])


def same_edges(first: Array, second: Array) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=ENERGY_TOLERANCE, atol=0)
