"""Series of cosines over a box."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.parallel import kernel
from gammalike.sky.values import Array


class Waves(NamedTuple):
    """Products of a cosine down the box and one across it."""

    down: Array
    across: Array
    factors: Array
    """(waves, bands)"""


class Series(NamedTuple):
    """Some functions of a source's position. Each is `down @ coefficients @ across.T`, on a grid that spans the box."""

    coefficients: Array
    down: Array
    across: Array

    def sum_of_squares(self) -> Array:
        down, across = self.down.astype(np.float32), self.across.astype(np.float32)
        total = np.zeros((len(down), len(across)))
        for part in np.array_split(self.coefficients.astype(np.float32), math.ceil(len(self.coefficients) / 32)):
            values = down @ (part.reshape(-1, part.shape[2]) @ across.T).reshape(len(part), -1, len(across))
            total += np.einsum("mij,mij->ij", values, values)
        return total


@kernel
def wave_products(spectra: Array, left: Waves, right: Waves, symmetric: bool) -> Array:
    """cos(a)·f(b) is the mean of f(b + a) and f(b − a), if f is a cosine or a sine. Zero is a third into `spectra`."""
    out = np.empty((len(left.down), len(right.down)))
    for i in range(len(left.down)):
        for j in range(i + 1 if symmetric else len(right.down)):
            row, column = right.down[j] + spectra.shape[0] // 3, right.across[j] + spectra.shape[1] // 3
            up, down = np.uint64(row + left.down[i]), np.uint64(row - left.down[i])
            on, back = np.uint64(column + left.across[i]), np.uint64(column - left.across[i])
            total = 0.0
            for band in range(spectra.shape[2]):
                four = spectra[up, on, band] + spectra[up, back, band]
                four += spectra[down, on, band] + spectra[down, back, band]
                total += four * left.factors[i, band] * right.factors[j, band]
            out[i, j] = total / 4
            if symmetric:
                out[j, i] = total / 4
    return out
