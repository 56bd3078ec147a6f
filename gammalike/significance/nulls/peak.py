"""The highest TS of a tile in each simulation, from exact fits at the few positions that could have it."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.logarithm import log
from gammalike.likelihood.maps.amplitude import best_amplitude
from gammalike.likelihood.maps.nuisance import sum_of_products
from gammalike.likelihood.quadratic import bounded_step
from gammalike.parallel import inner, kernel
from gammalike.sky.values import Array

MARGIN = 1.0
"""How far below the best √TS so far a guess may be and still be checked."""
PATIENCE = 12
"""How many guesses in a row may fail to improve on it."""


class Design(NamedTuple):
    """A tile's linear model. Row `variant × positions + position` is one test source."""

    ratios: Array
    """(rows, cells): the test source over the null."""
    totals: Array
    slopes: Array
    """(parameters, cells): ∂ln λ."""
    slope_totals: Array
    room: Array
    links: Array
    """(positions, n): those within two steps of each, and then -1."""
    owned: int
    """The first so many positions are the tile's own. The rest are a margin that belongs to other tiles."""


@kernel
def raise_to_highest(
    design: Design, counts: Array, guesses: Array, margin: float, patience: int, highest: Array
) -> None:
    """Raise each simulation's `highest` to the TS of the best peak that the tile owns.

    `guesses` (simulations, rows) approximates √TS. A peak is a local maximum of the guesses, so that
    neighbouring tiles agree on whose it is, and its TS is the exact maximum round it.
    """
    positions, parameters = len(design.links), len(design.slopes)
    best_guess, wanted = np.empty(positions), np.empty(guesses.shape[1])
    occupied, space = np.empty(counts.shape[1] + 1, np.uint32), np.empty((parameters + 4) * counts.shape[1])
    for simulation in range(len(counts)):
        guess = guesses[simulation]
        best_guess[:], wanted[:] = -np.inf, -np.inf
        for row in range(len(guess)):
            best_guess[row % positions] = max(best_guess[row % positions], guess[row])
        for position in range(design.owned):
            if best_guess[position] > math.sqrt(highest[simulation]) - margin and _is_peak(
                design.links[position], best_guess, position
            ):
                for near in design.links[position]:
                    for row in range(near if near >= 0 else len(guess), len(guess), positions):
                        wanted[row] = guess[row]
        if wanted.max() == -np.inf:
            continue

        size = 0
        for cell in range(counts.shape[1]):
            occupied[size] = cell
            size += counts[simulation, cell] > 0
        table = space[: (parameters + 4) * size].reshape(parameters + 4, size)
        photons, matrix, work = table[0], table[1 : parameters + 2], table[parameters + 2 :]
        for i in range(size):
            photons[i] = counts[simulation, occupied[i]]
            for j in range(parameters):
                matrix[j + 1, i] = design.slopes[j, occupied[i]]
        totals, limits, null = np.zeros(parameters + 1), np.zeros((2, parameters + 1)), np.zeros(parameters + 1)
        for j in range(parameters):
            totals[j + 1], limits[0, j + 1], limits[1, j + 1] = (
                design.slope_totals[j],
                design.room[0, j],
                design.room[1, j],
            )
        limits[1, 0] = np.inf
        null_value = (
            _climb(photons, matrix[1:], totals[1:], limits[0, 1:], limits[1, 1:], null[1:], work) if parameters else 0.0
        )

        failures = 0
        while failures < patience:
            row = int(wanted.argmax())
            if not wanted[row] > math.sqrt(highest[simulation]) - margin:
                break
            wanted[row], totals[0] = -np.inf, design.totals[row]
            for i in range(size):
                matrix[0, i] = design.ratios[row, occupied[i]]
            if parameters:
                ts = 2 * (_refitted(photons, matrix, totals, limits, null, work) - null_value)
            else:
                ts = 2 * best_amplitude(photons, matrix[0], -totals[0], 1e-100, 1e-55)[1]
            failures = 0 if ts > highest[simulation] else failures + 1
            highest[simulation] = ts if ts > highest[simulation] + 1e-9 else highest[simulation]


@inner
def _is_peak(links: Array, guesses: Array, position: int) -> bool:
    for near in links:  # noqa: SIM110  (numba has no generator expressions)
        if near >= 0 and guesses[near] > guesses[position]:
            return False
    return True


@inner
def _objective(photons: Array, matrix: Array, totals: Array, point: Array, scale: Array) -> float:
    """Σ n·ln(1 + point·matrix) − point·totals. Leaves 1 + point·matrix in `scale`."""
    scale[:] = 1.0
    for j in range(len(point)):
        for i in range(len(scale)):
            scale[i] += point[j] * matrix[j, i]
    value, impossible = -sum_of_products(point, totals), 0
    for i in range(len(scale)):
        impossible += scale[i] < 1e-12
        value += photons[i] * log(max(scale[i], 1e-12))
    return -np.inf if impossible else value


@kernel
def _refitted(photons: Array, matrix: Array, totals: Array, limits: Array, null: Array, work: Array) -> float:
    """The maximum with the test source, starting from its best amplitude on the fitted null."""
    point = null.copy()
    value = _objective(photons, matrix, totals, point, work[0])
    for i in range(len(photons)):
        work[1, i] = matrix[0, i] / work[0, i]
    point[0] = best_amplitude(photons, work[1], -totals[0], 1e-100, 1e-55)[0]
    return _climb(photons, matrix, totals, limits[0], limits[1], point, work) if point[0] > 0 else value


@kernel
def _climb(
    photons: Array, matrix: Array, totals: Array, lower: Array, upper: Array, point: Array, work: Array
) -> float:
    """Move `point` to the maximum of `_objective` within the limits, and return that."""
    size, scale, weighted = len(point), work[0], work[1]
    gradient, hessian, trial, room = np.empty(size), np.empty((size, size)), np.empty(size), np.empty((2, size))
    value = _objective(photons, matrix, totals, point, scale)
    for _ in range(50):
        for j in range(size):
            slope = -totals[j]
            for i in range(len(scale)):
                slope += photons[i] * matrix[j, i] / scale[i]
                weighted[i] = photons[i] * matrix[j, i] / scale[i] ** 2
            gradient[j], room[0, j], room[1, j] = slope, lower[j] - point[j], upper[j] - point[j]
            for k in range(j + 1):
                hessian[j, k] = hessian[k, j] = sum_of_products(weighted, matrix[k])
        step, gain = bounded_step(hessian, gradient, room[0], room[1])
        if gain < 1e-3:
            return value + gain
        share, reached = 2.0, -np.inf
        while not reached > value and share > 1e-6:
            share /= 2
            for j in range(size):
                trial[j] = point[j] + share * step[j]
            reached = _objective(photons, matrix, totals, trial, scale)
        if not reached > value:
            break
        value = reached
        for j in range(size):
            point[j] = trial[j]
    return value
