"""The logarithmic term of the Poisson likelihood."""

import math

import numpy as np

from gammalike.parallel import inner, kernel
from gammalike.sky.values import Array

_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@inner
def log(x: float) -> float:
    """ln x to 1e-12 for a positive, finite x. Unlike the library's, it vectorises."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    z = (mantissa - 1) / (mantissa + 1)
    s = z * z
    series = 1 + s * (1 / 3 + s * (1 / 5 + s * (1 / 7 + s * (1 / 9 + s * (1 / 11 + s / 13)))))
    return float(exponent * math.log(2) + 2 * z * series)


@kernel
def log_term(counts: Array, expected: Array) -> tuple[float, Array]:
    """Σ n·ln λ, which is −∞ if a photon lies where nothing is expected; and 1/λ, with 0 in such bins."""
    total, impossible, inverse = 0.0, 0, np.empty(len(counts))
    for i in range(len(counts)):
        possible = 1e-300 < expected[i] < 1e300
        usable = expected[i] if possible else 1.0
        total += counts[i] * log(usable)
        inverse[i] = possible / usable
        impossible += (counts[i] > 0) & (not possible)
    return -math.inf if impossible else total, inverse
