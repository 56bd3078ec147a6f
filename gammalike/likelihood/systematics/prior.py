"""How large the backgrounds' error is, and how smooth."""

from typing import NamedTuple

import numpy as np

from gammalike.sky.values import Array

ORDERS = 5
# In ln E, the range over which the error stays alike.
_ENERGY_SCALE = 2.0
# The hard error stops growing at the energy that so many photons exceed.
_HIGHEST_PHOTONS = 300


class ErrorPrior(NamedTuple):
    """Three Matérn fields: one is the same at all energies, one changes smoothly with energy, and one grows with it."""

    size: float
    """The first one's root mean square, as a share of the backgrounds."""
    scale: float
    """In degrees, the distance over which it stays alike."""
    smoothness: float
    """At short wavelengths the power falls as k^−(2·smoothness + 2)."""
    energy_size: float
    """The second one's root mean square."""
    hard_size: float
    """The third one's, at the photons' typical energy. It is emission with a harder spectrum than the model's."""

    def variances(self, wavenumbers: Array, orders: Array) -> Array:
        """Of orthonormal waves with so many radians per degree, and these orders of `energy_functions`."""
        sizes = np.array([self.size, self.hard_size, self.energy_size])[orders.clip(max=2)]
        fall = (1 + (wavenumbers * self.scale) ** 2 / (2 * self.smoothness)) ** -(self.smoothness + 1)
        return np.asarray(2 * np.pi * (sizes * self.scale) ** 2 * fall)


def energy_functions(logs: Array, photons: Array) -> Array:
    """(orders, bands), from each band's ln E and photons.

    They are a constant, √E, and then the main ways in which a smooth function of ln E departs from its mean.
    """
    shares, ranked = photons / photons.sum(), np.argsort(-logs)
    highest = logs[ranked][min(int(np.searchsorted(photons[ranked].cumsum(), _HIGHEST_PHOTONS)), len(logs) - 1)]
    hard = np.exp((np.minimum(logs, highest) - logs @ shares) / 2)
    weights, centring = np.sqrt(shares) / np.sqrt(shares).sum(), np.eye(len(logs)) - shares
    kernel = centring @ np.exp(-(((logs[:, None] - logs) / _ENERGY_SCALE) ** 2) / 2) @ centring.T
    variances, axes = np.linalg.eigh(kernel * np.sqrt(np.outer(weights, weights)))
    telling = np.flatnonzero(variances > 1e-4)[::-1][: ORDERS - 2]
    functions = (axes[:, telling] * np.sqrt(variances[telling]) / np.sqrt(weights)[:, None]).T
    # An eigenvector's sign is arbitrary.
    return np.vstack([np.ones(len(logs)), hard, functions * np.where(functions[:, -1:] < 0, -1, 1)])
