"""Counts that are mirrored in their distribution."""

import math

import numpy as np

from gammalike.parallel import kernel
from gammalike.sky.values import Array

# From this mean on, Poisson counts are symmetric enough to be mirrored in it.
_SYMMETRIC = 400.0


@kernel
def mirrored_counts(counts: Array, means: Array, uniform: Array) -> Array:
    """The counts that are as high in their Poisson distribution as these are low. `uniform` breaks the ties."""
    out = np.empty(len(counts))
    for i, mean in enumerate(means):
        if mean > _SYMMETRIC:
            out[i] = max(round(2 * mean - counts[i]), 0)
            continue
        nothing = chance = math.exp(-mean)
        below = 0.0
        for count in range(min(round(counts[i]), 1000)):
            below += chance
            chance *= mean / (count + 1)
        wanted, chance, total, count = 1 - below - uniform[i] * chance, nothing, nothing, 0
        while total < min(wanted, 1 - 1e-12):
            count += 1
            chance *= mean / count
            total += chance
        out[i] = count
    return out
