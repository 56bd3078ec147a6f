"""Point-spread functions: radially symmetric, and varying with energy."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.sky.values import Array, in_unit, increasing, read_only, require_non_negative


class PSF(ABC):
    """The probability per steradian that a photon is recorded at an angle from its true direction."""

    energies: Array | None
    """Where it is specified, in MeV; None if it is the same at every energy."""

    @abstractmethod
    def density(self, energy: float, angles: Array) -> Array:
        """Per steradian, at `angles` in degrees."""

    def total(self, energy: float) -> float:
        """The share of photons that `density` describes."""
        return 1.0

    @abstractmethod
    def arguments(self) -> dict[str, Array | None]:
        """What the constructor needs to make this PSF again."""

    def _set_energies(self, energies: Any) -> None:
        self.energies = None if energies is None else increasing(energies, "MeV", "The PSF's energies")

    def _per_energy(self, values: Any, unit: str, name: str, above: float) -> Array:
        converted = np.atleast_1d(in_unit(values, unit, name))
        count = 1 if self.energies is None else len(self.energies)
        if converted.shape not in ((1,), (count,)):
            raise InputError(f"{name} has {converted.size} values, so it needs as many `energies`.")
        if not (np.isfinite(converted) & (converted > above)).all():
            raise InputError(f"{name} must be finite and above {above:g}, not {converted}.")
        return read_only(np.broadcast_to(converted, count))

    def _at(self, energy: float, values: Array) -> float:
        """A positive quantity, interpolated as a power law between the PSF's energies."""
        if self.energies is None:
            return float(values[0])
        return float(np.exp(np.interp(np.log(energy), np.log(self.energies), np.log(values))))


class GaussianPSF(PSF):
    """exp(−r²/2σ²), with `sigma` in degrees: one value, or one for each of `energies`."""

    def __init__(self, sigma: Any, *, energies: Any = None) -> None:
        self._set_energies(energies)
        self.sigma = self._per_energy(sigma, "deg", "sigma", above=0)

    def density(self, energy: float, angles: Array) -> Array:
        sigma = self._at(energy, self.sigma)
        return np.asarray(np.exp(-0.5 * (angles / sigma) ** 2) / (2 * np.pi * np.radians(sigma) ** 2))

    def arguments(self) -> dict[str, Array | None]:
        return {"sigma": self.sigma, "energies": self.energies}


class KingPSF(PSF):
    """(1 + r²/2γσ²)^−γ, with `sigma` in degrees and `gamma` > 1: single values, or one per energy."""

    def __init__(self, sigma: Any, gamma: Any = 2.0, *, energies: Any = None) -> None:
        self._set_energies(energies)
        self.sigma = self._per_energy(sigma, "deg", "sigma", above=0)
        self.gamma = self._per_energy(gamma, "", "gamma", above=1)

    def density(self, energy: float, angles: Array) -> Array:
        sigma, gamma = self._at(energy, self.sigma), self._at(energy, self.gamma)
        peak = (1 - 1 / gamma) / (2 * np.pi * np.radians(sigma) ** 2)
        return np.asarray(peak * (1 + (angles / sigma) ** 2 / (2 * gamma)) ** -gamma)

    def arguments(self) -> dict[str, Array | None]:
        return {"sigma": self.sigma, "gamma": self.gamma, "energies": self.energies}


class TablePSF(PSF):
    """`values` per steradian at `angles` in degrees, in one row for each of `energies`.

    The PSF is zero beyond the last angle. A table that stops early is not scaled up to make
    good the missing tail, since that would bias fluxes.
    """

    def __init__(self, angles: Any, values: Any, *, energies: Any = None) -> None:
        self._set_energies(energies)
        self.angles = increasing(angles, "deg", "The PSF's angles")
        self.values = read_only(np.atleast_2d(in_unit(values, "sr-1", "The PSF")))
        expected = (1 if self.energies is None else len(self.energies), len(self.angles))
        if self.values.shape != expected:
            raise InputError(f"The PSF has shape {self.values.shape}; its energies and angles need {expected}.")
        require_non_negative(self.values, "The PSF")
        half_height = [self.angles[row >= row.max() / 2][-1] for row in self.values]
        self._cores = 1.5 * np.maximum(half_height, self.angles[self.angles > 0].min(initial=180))
        self._totals, self._widths = np.array([self._measure(row) for row in range(expected[0])]).T
        if not ((self._totals > 0.5) & (self._totals < 1.1)).all():
            worst = self._totals[np.argmax(np.abs(self._totals - 1))]
            raise InputError(
                f"The PSF integrates to {worst:.3g} rather than 1. Its values must be per steradian, "
                "and its angles must be in degrees and reach past most of the photons."
            )

    def _row(self, row: int, angles: Array) -> Array:
        # On these axes a King function is nearly a straight line, so a coarse table interpolates well.
        wanted, known = (np.log(radii**2 + self._cores[row] ** 2) for radii in (angles, self.angles))
        logarithms = np.log(np.maximum(self.values[row], 1e-300))
        return np.asarray(np.exp(np.interp(wanted, known, logarithms)))

    def _measure(self, row: int) -> tuple[float, float]:
        """A row's integral, and the angle that holds half of it."""
        edges = np.append(0, np.geomspace(self._cores[row] / 30, self.angles[-1], 1000))
        rings = 4 * np.pi * np.diff(np.sin(np.radians(edges) / 2) ** 2)
        inside = np.cumsum(rings * self._row(row, np.sqrt((edges[1:] ** 2 + edges[:-1] ** 2) / 2)))
        return inside[-1], np.interp(inside[-1] / 2, inside, edges[1:])

    def density(self, energy: float, angles: Array) -> Array:
        # Rows are stretched to the width at this energy before they are mixed, which keeps the shape.
        place = 0.0
        if self.energies is not None:
            place = float(np.interp(np.log(energy), np.log(self.energies), np.arange(len(self.energies))))
        width, mixed = self._at(energy, self._widths), np.zeros_like(angles)
        for row, weight in ((int(place), 1 - place % 1), (int(np.ceil(place)), place % 1)):
            stretch = self._widths[row] / width
            mixed += weight * stretch**2 * self._row(row, angles * stretch)
        return np.where(angles <= self.angles[-1], mixed, 0.0)

    def total(self, energy: float) -> float:
        return min(self._at(energy, self._totals), 1.0)

    def arguments(self) -> dict[str, Array | None]:
        return {"angles": self.angles, "values": self.values, "energies": self.energies}
