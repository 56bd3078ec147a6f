"""How large the backgrounds' error is, and how smooth."""

from typing import NamedTuple

import numpy as np

from gammalike.sky.values import Array


class ErrorPrior(NamedTuple):
    """A Matérn field: one part that is the same at all energies, and one that changes with energy."""

    size: float
    """The first part's root mean square, as a share of the backgrounds."""
    scale: float
    """In degrees, the distance over which it stays alike."""
    smoothness: float
    """At short wavelengths the power falls as k^−(2·smoothness + 2)."""
    energy_size: float
    """The second part's root mean square."""

    def variances(self, wavenumbers: Array, by_energy: Array) -> Array:
        """Of orthonormal waves, with so many radians per degree."""
        fall = (1 + (wavenumbers * self.scale) ** 2 / (2 * self.smoothness)) ** -(self.smoothness + 1)
        return np.asarray(2 * np.pi * (np.where(by_energy, self.energy_size, self.size) * self.scale) ** 2 * fall)
