"""Exposure as a function of direction and true energy."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.sky.directions import to_lonlat
from gammalike.sky.grid import Grid
from gammalike.sky.values import Array, in_unit, increasing, read_only, require_non_negative


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Exposure:
    """Maps in cm² s, one *at* each of `energies`, on any grid that covers the counts."""

    values: Array
    grid: Grid
    energies: Array

    def __init__(self, values: Any, grid: Grid, energies: Any) -> None:
        energies = increasing(energies, "MeV", "The exposure's energies")
        values = read_only(in_unit(values, "cm2 s", "The exposure"))
        if len(energies) < 2 or values.shape != (len(energies), *grid.shape):
            raise InputError(
                f"The exposure has shape {values.shape}, but needs a map of shape {grid.shape} "
                f"for each of at least two energies ({len(energies)} given)."
            )
        require_non_negative(values, "The exposure")
        vars(self).update(values=values, grid=grid, energies=energies)

    @classmethod
    def from_array(cls, values: Any, grid: Grid, edges: Array) -> Self:
        """From one number, one map, or a number or map for each bin edge or each bin centre."""
        values = in_unit(values, "cm2 s", "The exposure")
        require_non_negative(values, "The exposure")
        if values.shape in ((), grid.shape):
            return cls(np.broadcast_to(values, (2, *grid.shape)), grid, edges[[0, -1]])
        if values.shape[1:] not in ((), grid.shape) or len(values) not in (len(edges), len(edges) - 1):
            raise InputError(
                f"The exposure has shape {values.shape}. Give one number, a map of shape {grid.shape}, "
                f"or {len(edges)} of either (at the bin edges) or {len(edges) - 1} (at the bin centres)."
            )
        planes = np.broadcast_to(values.reshape(len(values), -1), (len(values), grid.size))
        if len(planes) == len(edges):
            return cls(planes.reshape(-1, *grid.shape), grid, edges)
        centres = np.sqrt(edges[1:] * edges[:-1])
        low, high = _continued(planes, centres, edges[0]), _continued(planes[::-1], centres[::-1], edges[-1])
        return cls(np.vstack([low, planes, high]).reshape(-1, *grid.shape), grid, [edges[0], *centres, edges[-1]])

    def scaled(self, factor: float) -> Self:
        return type(self)(factor * self.values, self.grid, self.energies)

    def at(self, vectors: Array) -> Array:
        """(energies, directions), interpolated bilinearly; beyond the map, its edge's value."""
        return self.read(*self.grid.interpolation(vectors))

    def read(self, pixels: Array, weights: Array) -> Array:
        """As `at`, from the grid's `interpolation`."""
        corners = self.values.reshape(len(self.values), -1).take(pixels.T, axis=1)
        # Unexposed pixels are left out. A ramp down to them would let a source trade position for flux without limit.
        sums, exposed = (np.einsum("ecn,nc->en", values, weights) for values in (corners, corners > 0))
        return np.asarray(sums / np.maximum(exposed, 1e-300))

    def require_covers(self, grid: Grid) -> None:
        if grid == self.grid:
            return
        centres = grid.centres[grid.on_sky]
        outside = centres[self.grid.locate(centres) < 0]
        if len(outside):
            ra, dec = to_lonlat(outside)
            ra = (ra - ra[0] + 180) % 360 - 180 + ra[0]
            raise InputError(
                f"The exposure does not cover {len(ra)} pixels of the counts, at ra {ra.min() % 360:.2f}° "
                f"to {ra.max() % 360:.2f}° and dec {dec.min():.2f}° to {dec.max():.2f}°."
            )

    def on(self, grid: Grid) -> Array:
        """(energies, pixels) at the pixel centres of a grid that it covers. An unexposed pixel stays so."""
        planes = self.values.reshape(len(self.values), -1)
        if grid == self.grid:
            return planes
        centres, resampled = grid.centres[grid.on_sky], np.zeros((len(planes), grid.size))
        resampled[:, grid.on_sky] = self.at(centres) * (planes[:, self.grid.locate(centres)] > 0)
        return resampled

    def energy_weights(self, energies: Array, typical: Array) -> Array:
        """The matrix that takes values at `self.energies` to `energies`.

        It is exact for a power law between neighbouring values of `typical`, and linear in
        departures from it, so that it serves a whole map at once and copes with zeros. Beyond the ends,
        which only dispersion reaches, the last power law goes on.
        """
        known, wanted = np.log(self.energies), np.log(energies)
        below = np.clip(np.searchsorted(known, wanted) - 1, 0, len(known) - 2)
        along = (wanted - known[below]) / np.diff(known)[below]
        low, high = typical[below], typical[below + 1]
        rise = np.divide(high, low, out=np.ones_like(low), where=(low > 0) & (high > 0))
        weights = np.zeros((len(wanted), len(known)))
        weights[np.arange(len(wanted)), below] = np.clip(1 - along, 0, 1) * rise**along
        weights[np.arange(len(wanted)), below + 1] = np.clip(along, 0, 1) * rise ** (along - 1)
        return weights


def _continued(planes: Array, energies: Array, energy: float) -> Array:
    """The power law through the first two planes, at `energy`."""
    if len(planes) == 1:
        return np.asarray(planes[0])
    ratio = np.divide(planes[1], planes[0], out=np.ones(planes.shape[1]), where=planes[0] * planes[1] > 0)
    return np.asarray(planes[0] * ratio ** (np.log(energy / energies[0]) / np.log(energies[1] / energies[0])))


def interpolator(grid: Grid, vectors: Array) -> Any:
    """The sparse matrix that reads a map at these directions. It has four entries in each row."""
    from scipy.sparse import csr_array

    pixels, weights = grid.interpolation(vectors)
    return csr_array((weights.ravel(), pixels.ravel(), np.arange(0, pixels.size + 1, 4)), (len(vectors), grid.size))
