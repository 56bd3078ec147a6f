"""Visits each position: evaluates the test source in the near bins, and solves for its amplitude."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.maps.accuracy import FINE_PIXEL_ERROR, Accuracy
from gammalike.likelihood.maps.amplitude import best_amplitude, far_term
from gammalike.likelihood.maps.block import COUNTS, RATIO, SMOOTH, Block, Listed, evaluate, gather
from gammalike.likelihood.maps.farfield import CROSS, FIRST, FIRST_ERROR, SECOND, THIRD
from gammalike.likelihood.maps.nuisance import Far, Local, far_doubt, first_step, gather_local, refit, sum_of_products
from gammalike.likelihood.maps.probe import Null, Probe
from gammalike.likelihood.maps.split import Split
from gammalike.likelihood.maps.targets import Nearby
from gammalike.likelihood.pixel_integrals import row_of
from gammalike.parallel import inner, kernel
from gammalike.sky.values import Array

# The columns of a result. DOUBT is the error from the far sums and BEND that from a null model that is not
# linear, both over the tolerance. SHARED is the part of the test source's information that refitting takes.
TS, AMPLITUDE, ERROR, DOUBT, BEND, SHARED = range(6)
RESULT_COLUMNS = 6


@inner
def tolerance(ts: float) -> float:
    """How far a map may be from the exact TS."""
    return max(0.05, 0.005 * ts)


class Trial(NamedTuple):
    """What all positions of a pass share."""

    bins: Listed
    probe: Probe
    split: Split
    null: Null
    accuracy: Accuracy
    far_sums: Array
    near_totals: Array
    """Minus the near part of T, for the planes that are not summed bin by bin."""
    rough: bool


@kernel
def sweep(vectors: Array, near: Nearby, trial: Trial, thirds: Array, ranges: Array, out: Array) -> None:
    """Fill the rows of `out` for the positions of `near`."""
    bins, null, split, rim, cross = trial.bins, trial.null, trial.split, trial.probe.image.rim, np.empty(len(thirds))
    for number in range(len(near.blocks) - 1):
        first, last = near.blocks[number], near.blocks[number + 1]
        listed = near.items[near.starts[number] : near.starts[number + 1]]
        block = gather(vectors[first:last], bins, listed, null.inverse, ranges, rim, split)
        local = gather_local(null, block.bins, block.table[COUNTS], thirds)
        _solve_block(vectors, first, last, trial, block, local, cross, out)


@inner
def _solve_block(
    vectors: Array, first: int, last: int, trial: Trial, block: Block, local: Local, cross: Array, out: Array
) -> None:
    bins, probe, split, null, accuracy, far_sums, near_totals, rough = trial
    counts, ratios = block.table[COUNTS], block.table[RATIO]
    for target in range(first, last):
        source, photons, sums = row_of(vectors, target), probe.photons[target], far_sums[target]
        # Errors in single pixels matter only where a few of them hold many of the source's photons.
        for careful in (False, True):
            near_first, near_second, near_third = evaluate(
                source, photons, block, bins, probe.image, split, accuracy, careful
            )
            linear, second = sums[FIRST] + near_totals[target] - near_first, max(sums[SECOND] - near_second, 1e-100)
            typical = max((sums[THIRD] - near_third) / second, 1e-5 * math.sqrt(second))
            amplitude, value, curvature, lumpiness = best_amplitude(counts, ratios, linear, second, typical)
            pixels = lumpiness * (FINE_PIXEL_ERROR if careful else accuracy.pixel_error)
            if not (pixels > 0.3 * tolerance(2 * value) and accuracy.pixel_error > FINE_PIXEL_ERROR):
                break
        load, variance, gain, shared, bend = amplitude * typical, 1 / curvature, 0.0, 0.0, 0.0
        doubt = amplitude**2 * second * load**2 / (1 + load) ** 3

        if len(cross) and math.isfinite(value):
            for j in range(len(cross)):
                cross[j] = sums[CROSS + j]
            for k in range(0 if rough else len(local.columns)):
                cross[local.columns[k]] -= sum_of_products(block.table[SMOOTH], local.slopes[k])
            _, far_slope, far_curvature = far_term(amplitude, second, typical)
            far = Far(amplitude, linear - far_slope, far_curvature, load, cross)
            gain, variance, shared, settled = first_step(counts, ratios, local, null, far)
            if not settled:
                gain, refitted = refit(counts, ratios, local, null, far, gain, 0.05 * tolerance(2 * value))
                variance = variance if math.isnan(refitted) else refitted
                doubt += 2 * far_doubt(counts, local, null, far, typical / math.sqrt(second))
            amplitude = local.per_parameter[0, 0]
            for j, theta in enumerate(local.per_parameter[0, 1:]):
                bend += theta**2 * (null.bends[0, j] + null.bends[1, j] * abs(theta))

        # The lattice gets each moment slightly wrong, the more so the steeper its kernel.
        moments = 0.3 * math.sqrt(abs(sums[SECOND])) + 2 * amplitude * (near_second + amplitude * near_third)
        moments += 0.5 * amplitude * second * shared
        lattice = amplitude * (abs(sums[FIRST_ERROR]) + accuracy.lattice_error * moments)
        doubt += math.sqrt(lattice**2 + pixels**2)
        ts = 2 * max(value + gain, 0.0) if math.isfinite(value + gain + second + typical) else math.nan
        row = out[target]
        row[TS], row[AMPLITUDE], row[ERROR] = ts, amplitude * probe.norm, math.sqrt(variance) * probe.norm
        row[DOUBT], row[BEND], row[SHARED] = doubt / tolerance(ts), bend / tolerance(ts), shared
