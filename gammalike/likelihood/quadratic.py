"""Newton steps that respect limits."""

import math

import numpy as np

from gammalike.parallel import kernel
from gammalike.sky.values import Array

_RIDGE = 1e-10
_MANY, _MOST_SWAPS = 100, 18


def limited_step(information: Array, gradient: Array, lower: Array, upper: Array) -> tuple[Array, float]:
    """As `bounded_step`. With many parameters it first tries to hold and release all that need it at once."""
    from scipy.linalg.lapack import dposv

    curvatures = np.diag(information)
    used = np.flatnonzero(curvatures > 0)
    if len(used) < _MANY:
        return bounded_step(information, gradient, lower, upper)
    flat = np.flatnonzero(~(curvatures > 0))
    step, gain = np.zeros(len(gradient)), 0.0
    step[flat], gain = bounded_step(np.zeros((len(flat),) * 2), gradient[flat], lower[flat], upper[flat])
    root = np.sqrt(curvatures[used])
    matrix = information.take(used, axis=0).take(used, axis=1)
    matrix /= root
    matrix /= root[:, None]
    matrix[np.diag_indices_from(matrix)] += _RIDGE
    slope, low, high = gradient[used] / root, lower[used] * root, upper[used] * root
    below, above = (low >= 0) & (slope <= 0), (high <= 0) & (slope >= 0)
    for attempt in range(_MOST_SWAPS):
        loose, trial = ~(below | above), np.where(below, low, np.where(above, high, 0.0))
        if not loose.any():
            break
        # The transpose is the same matrix, in the order that LAPACK need not copy.
        block = matrix.compress(loose, axis=0).compress(loose, axis=1).T
        _, trial[loose], failed = dposv(block, (slope - matrix @ trial)[loose], overwrite_a=True)
        if failed:
            break
        left = slope - matrix @ trial
        # Swapping both ways can go round in circles, so in the end parameters are only ever held.
        stays = attempt >= _MOST_SWAPS // 3
        now = (trial < low) | (below & ((left <= 0) | stays)), (trial > high) | (above & ((left >= 0) | stays))
        if np.array_equal(now, (below, above)):
            if (reached := trial @ (slope + left) / 2) < 0:
                break
            step[used] = np.clip(trial / root, lower[used], upper[used])
            return step, gain + reached
        below, above = now
    return bounded_step(information, gradient, lower, upper)


@kernel
def bounded_step(information: Array, gradient: Array, lower: Array, upper: Array) -> tuple[Array, float]:
    """The step within its limits that maximises g·s − ½ s·H·s, and that maximum.

    An active-set method: solve for the loose parameters, stop at the first limit on the way, and
    release a held parameter when the slope points back inside.
    """
    size = len(gradient)
    step, slope, change = np.zeros(size), gradient.copy(), np.zeros(size)
    held, loose, factor = np.zeros(size, np.bool_), np.zeros(size, np.int64), np.empty((size, size))
    for i in range(size):
        if information[i, i] <= 0:
            # With no curvature the parameter is independent of the rest, and slides to a limit.
            limit = upper[i] if slope[i] > 0 else lower[i]
            step[i] = limit if slope[i] != 0 and math.isfinite(limit) else 0.0
        held[i] = information[i, i] <= 0 or (lower[i] >= 0 and slope[i] <= 0) or (upper[i] <= 0 and slope[i] >= 0)

    for _ in range(5 * size + 5):
        count = 0
        for i in range(size):
            loose[count] = i
            count += not held[i]
        solve(information, slope, loose[:count], factor, change)
        share, blocker = 1.0, -1
        for k in range(count):
            i = loose[k]
            room = (upper[i] if change[k] > 0 else lower[i]) - step[i]
            if abs(change[k]) * share > abs(room):
                share, blocker = abs(room / change[k]), k
        for k in range(count):
            step[loose[k]] += share * change[k]
            for j in range(size):
                slope[j] -= share * change[k] * information[loose[k], j]
        if blocker >= 0:
            i = loose[blocker]
            step[i], held[i] = upper[i] if change[blocker] > 0 else lower[i], True
            continue
        best, best_gain = -1, 1e-10
        for i in range(size):
            inward = step[i] < upper[i] if slope[i] > 0 else step[i] > lower[i]
            if held[i] and inward and information[i, i] > 0 and slope[i] ** 2 / information[i, i] > best_gain:
                best, best_gain = i, slope[i] ** 2 / information[i, i]
        if best < 0:
            break
        held[best] = False

    gain = 0.0
    for i in range(size):
        gain += 0.5 * step[i] * (gradient[i] + slope[i])
    return step, gain


@kernel
def solve(matrix: Array, vector: Array, chosen: Array, factor: Array, out: Array) -> None:
    """Solve the chosen rows and columns by Cholesky's method, with a ridge for when they are singular.

    A floor on the pivots alone would let rounding errors grow from one row to the next, until they overflow.
    """
    for i in range(len(chosen)):
        for j in range(i + 1):
            rest = matrix[chosen[i], chosen[j]] * (1 + _RIDGE * (i == j))
            for k in range(j):
                rest -= factor[i, k] * factor[j, k]
            factor[i, j] = rest / factor[j, j] if j < i else math.sqrt(max(rest, _RIDGE * matrix[chosen[i], chosen[i]]))
        rest = vector[chosen[i]]
        for k in range(i):
            rest -= factor[i, k] * out[k]
        out[i] = rest / factor[i, i]
    for i in range(len(chosen) - 1, -1, -1):
        out[i] /= factor[i, i]
        for k in range(i):
            out[k] -= factor[i, k] * out[i]
