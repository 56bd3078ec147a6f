"""The highest statistic of a tile in each simulation, from exact fits at the few positions that could have it."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.flux.marginal import log_marginal, marginal_integral
from gammalike.likelihood.linear import TOLERANCE, Linear, maximise_linear, objective, start_amplitude
from gammalike.likelihood.maps.amplitude import exact_amplitude
from gammalike.likelihood.maps.sweep import Integrals
from gammalike.parallel import inner, kernel
from gammalike.sky.values import Array

MARGIN = 1.0
"""How far below the best √TS so far a guess may be and still be checked."""
PATIENCE = 12
"""How many guesses in a row may fail to improve on it."""
# After so many simulations the patience shrinks to what they show to be needed, which is little among many counts.
_TRIAL_RUNS, _TELLING_GAIN = 16, 0.02


class TileModel(NamedTuple):
    """A tile's linear model. Row `variant × positions + position` is one test source."""

    ratios: Array
    """(rows, cells): the test source over the null."""
    totals: Array
    units: Array
    """(variants,): the flux of each one's test source."""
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
    tested: TileModel, counts: Array, guesses: Array, integrals: Integrals, margin: float, patience: int, highest: Array
) -> None:
    """Raise each simulation's `highest` to the statistic of the best peak that the tile owns.

    `guesses` (simulations, rows) approximates √TS. A peak is a local maximum of the guesses, so that
    neighbouring tiles agree on whose it is, and its statistic is the exact maximum round it.
    """
    positions, size, integrating = len(tested.links), len(tested.slopes) + 1, len(integrals.rule.table) > 0
    best_guess, wanted = np.empty(positions), np.empty(guesses.shape[1])
    occupied, space = np.empty(counts.shape[1] + 1, np.uint32), np.empty((size + 3) * counts.shape[1])
    totals, limits, stiffness = np.zeros(size), np.zeros((2, size)), np.zeros((size, size))
    for j in range(1, size):
        totals[j], limits[0, j], limits[1, j] = tested.slope_totals[j - 1], tested.room[0, j - 1], tested.room[1, j - 1]
    runs, longest_wait = 0, 0
    for simulation in range(len(counts)):
        # ln B is below TS/2. The first exact value shows by how much.
        guess, per_ts, handicap = guesses[simulation], 0.5 if integrating else 1.0, math.inf
        least = math.sqrt(max(highest[simulation], 0.0) / per_ts) - margin
        best_guess[:], wanted[:] = -np.inf, -np.inf
        for row in range(len(guess)):
            best_guess[row % positions] = max(best_guess[row % positions], guess[row])
        for position in range(tested.owned):
            if best_guess[position] > least and _is_peak(tested.links[position], best_guess, position):
                for near in tested.links[position]:
                    for row in range(near if near >= 0 else len(guess), len(guess), positions):
                        wanted[row] = guess[row]
        if wanted.max() == -np.inf:
            continue

        cells = 0
        for cell in range(counts.shape[1]):
            occupied[cells] = cell
            cells += counts[simulation, cell] > 0
        table = space[: (size + 3) * cells].reshape(size + 3, cells)
        model, work = Linear(table[0], table[1 : size + 1], totals, stiffness, limits[0], limits[1]), table[size + 1 :]
        for i in range(cells):
            model.counts[i], model.matrix[0, i] = counts[simulation, occupied[i]], 0.0
            for j in range(1, size):
                model.matrix[j, i] = tested.slopes[j - 1, occupied[i]]
        null, limits[0, 0], limits[1, 0] = np.zeros(size), 0.0, 0.0
        top, marginal = log_marginal(model, null, work) if size > 1 else (0.0, 0.0)
        origin = marginal if integrating else top

        runs, failures = runs + 1, 0
        while failures < (patience if runs <= _TRIAL_RUNS else min(patience, 3 + 2 * longest_wait)):
            row = int(wanted.argmax())
            if not wanted[row] > least:
                break
            if integrating:
                wanted[row % positions :: positions] = -np.inf
                value, ts = _integrated(tested, row % positions, occupied, model, null, origin, integrals, work)
                handicap = min(handicap, ts / 2 - value)
            else:
                wanted[row], handicap = -np.inf, 0.0
                value = 2 * (_refitted(tested, row, occupied, model, null, work) - origin)
            if value > highest[simulation] + _TELLING_GAIN:
                longest_wait = max(longest_wait, failures)
            failures = 0 if value > highest[simulation] else failures + 1
            highest[simulation] = value if value > highest[simulation] + 1e-9 else highest[simulation]
            least = math.sqrt(max(highest[simulation] + handicap, 0.0) / per_ts) - margin


@inner
def _is_peak(links: Array, guesses: Array, position: int) -> bool:
    for near in links:  # noqa: SIM110  (numba has no generator expressions)
        if near >= 0 and guesses[near] > guesses[position]:
            return False
    return True


@inner
def _place(tested: TileModel, row: int, occupied: Array, model: Linear) -> None:
    """Make one of the tile's test sources the model's first parameter."""
    model.totals[0] = tested.totals[row]
    for i in range(len(model.counts)):
        model.matrix[0, i] = tested.ratios[row, occupied[i]]


@kernel
def _refitted(tested: TileModel, row: int, occupied: Array, model: Linear, null: Array, work: Array) -> float:
    """The maximum with a test source, starting from its best amplitude on the fitted null."""
    _place(tested, row, occupied, model)
    if len(null) == 1:
        return exact_amplitude(model.counts, model.matrix[0], model.totals[0])[1]
    point, model.upper[0] = null.copy(), np.inf
    value = start_amplitude(model, point, work)
    return maximise_linear(model, point, work, TOLERANCE)[0] if point[0] > 0 else value


@kernel
def _integrated(
    tested: TileModel,
    position: int,
    occupied: Array,
    model: Linear,
    null: Array,
    origin: float,
    integrals: Integrals,
    work: Array,
) -> tuple[float, float]:
    """ln B or −ln(1 − PLR) at a position, over all test sources there; and roughly the highest of their TS."""
    (rule, _, _), no_nodes, wholes, belows, ts = integrals, np.empty((0, 4)), -np.inf, -np.inf, 0.0
    for variant, unit in enumerate(tested.units):
        _place(tested, variant * len(tested.links) + position, occupied, model)
        model.lower[0], model.upper[0] = math.exp(rule.low) / unit, math.exp(rule.high) / unit
        point = null.copy()
        start = objective(model, point, work[0])
        whole, below, top, _ = marginal_integral(model, point, origin, rule, unit, work, no_nodes)
        wholes, belows, ts = np.logaddexp(wholes, whole), np.logaddexp(belows, below), max(ts, 2 * (top - start))
    return wholes - math.log(len(tested.units)) if rule.level == -np.inf else min(max(wholes - belows, 0.0), 1e30), ts
