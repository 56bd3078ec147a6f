"""Visits each position: evaluates the test source in the near bins, and solves for its amplitude."""

import math

import numpy as np

from gammalike.likelihood.maps.accuracy import Accuracy
from gammalike.likelihood.maps.amplitude import attributed_norm, best_amplitude, far_term
from gammalike.likelihood.maps.block import COUNTS, RATIO, SMOOTH, Listed, evaluate, gather
from gammalike.likelihood.maps.farfield import CROSS, FIRST, FIRST_ERROR, SECOND, THIRD
from gammalike.likelihood.maps.nuisance import Far, far_doubt, first_step, gather_local, refit, sum_of_products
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


@kernel
def sweep(
    vectors: Array,
    bins: Listed,
    near: Nearby,
    probe: Probe,
    split: Split,
    null: Null,
    thirds: Array,
    far_sums: Array,
    linear_terms: Array,
    ranges: Array,
    accuracy: Accuracy,
    rough: bool,
    out: Array,
) -> None:
    """Fill the rows of `out` for the positions of `near`. `linear_terms` is minus the near part of T."""
    parameters = len(thirds)
    cross = np.empty(parameters)
    for number in range(len(near.blocks) - 1):
        first, last = near.blocks[number], near.blocks[number + 1]
        listed = near.items[near.starts[number] : near.starts[number + 1]]
        block = gather(vectors[first:last], bins, listed, null.inverse, ranges, probe.image.rim, split)
        counts, ratios = block.table[COUNTS], block.table[RATIO]
        local = gather_local(null, block.bins, counts, thirds)
        for target in range(first, last):
            source, photons = row_of(vectors, target), probe.photons[target]
            near_first, near_second, near_third = evaluate(source, photons, block, bins, probe.image, split, accuracy)
            linear = far_sums[target, FIRST] + linear_terms[target] - near_first
            second = max(far_sums[target, SECOND] - near_second, 1e-100)
            typical = max((far_sums[target, THIRD] - near_third) / second, 1e-5 * math.sqrt(second))
            amplitude, value, curvature = best_amplitude(counts, ratios, linear, second, typical)
            load, variance, gain, shared, bend = amplitude * typical, 1 / curvature, 0.0, 0.0, 0.0
            doubt = amplitude**2 * second * load**2 / (1 + load) ** 3
            doubt += accuracy.pixel_error * attributed_norm(counts, ratios, amplitude)

            if parameters and math.isfinite(value):
                for j in range(parameters):
                    cross[j] = far_sums[target, CROSS + j]
                for k, j in enumerate(local.columns[: 0 if rough else parameters]):
                    cross[j] -= sum_of_products(block.table[SMOOTH], local.slopes[k])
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
            doubt += amplitude * abs(far_sums[target, FIRST_ERROR])
            noise = 0.3 * math.sqrt(abs(far_sums[target, SECOND]))
            doubt += (
                accuracy.lattice_error * amplitude * (noise + 2 * amplitude * (near_second + amplitude * near_third))
            )
            ts = 2 * max(value + gain, 0.0) if math.isfinite(value + gain + second + typical) else math.nan
            out[target, TS], out[target, AMPLITUDE], out[target, ERROR] = (
                ts,
                amplitude * probe.norm,
                math.sqrt(variance) * probe.norm,
            )
            out[target, DOUBT], out[target, BEND], out[target, SHARED] = (
                doubt / tolerance(ts),
                bend / tolerance(ts),
                shared,
            )
