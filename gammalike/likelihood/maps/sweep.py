"""Visits each position: evaluates the test source in the near bins, and solves for its amplitude."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.flux.curve import RIGID, Curve, Response
from gammalike.likelihood.flux.integral import FluxRule, integrate
from gammalike.likelihood.flux.limits import detectable_amplitude, upper_amplitude
from gammalike.likelihood.linear import sum_of_products
from gammalike.likelihood.maps.accuracy import FINE_PIXEL_ERROR, Accuracy
from gammalike.likelihood.maps.amplitude import best_amplitude, far_term
from gammalike.likelihood.maps.block import COUNTS, RATIO, SMOOTH, Block, Listed, evaluate, gather
from gammalike.likelihood.maps.farfield import CROSS, FIRST, FIRST_ERROR, SECOND, THIRD
from gammalike.likelihood.maps.nuisance import (
    Far,
    Local,
    add_slight,
    far_doubt,
    far_gain,
    first_step,
    gather_local,
    refit,
    response_along,
)
from gammalike.likelihood.maps.probe import Null, Probe
from gammalike.likelihood.maps.split import Split
from gammalike.likelihood.maps.targets import Nearby
from gammalike.likelihood.pixel_integrals import row_of
from gammalike.parallel import inner, kernel
from gammalike.sky.values import Array

# The columns of a result. DOUBT is the error from the far sums and BEND that from a null model that is not
# linear, both over the tolerance. SHARED is the part of the test source's information that refitting takes.
TS, AMPLITUDE, ERROR, DOUBT, BEND, SHARED = range(6)
# A pass that integrates over the flux adds the logarithms of the Bayes factor, and of the part that the PLR leaves out.
EVIDENCE, COMPLEMENT = range(6, 8)
# A pass for limits or for sensitivity puts its flux in the first of those instead.
FLUX_LEVEL = EVIDENCE
# The least change in ln B that is worth marginalising for.
_WORTH_MARGINALISING = 0.01
# A larger share of the information would be the difference of two sums that are not known so well.
_MOST_ABSORBED = 0.93


@inner
def tolerance(ts: float, integrating: bool) -> float:
    """How far a map may be from the exact TS."""
    return max(0.15, 3e-4 * ts) if integrating else max(0.05, 0.005 * ts)


class Integrals(NamedTuple):
    """What a pass integrates over the flux. Only a finite `rule.level` asks for the last column."""

    rule: FluxRule
    confidence: float = 0.0
    expected_ts: float = 0.0
    """Either of these asks for FLUX_LEVEL."""


NO_INTEGRALS = Integrals(FluxRule(0.0, 0.0, np.empty(0), 0.0, 0.0))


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
    integrals: Integrals
    unit: float
    """The flux of an amplitude of 1."""
    absorbed: Array
    """At each position, the information on the amplitude that the diffuse error takes; see `_released`."""


@kernel
def sweep(vectors: Array, near: Nearby, trial: Trial, thirds: Array, ranges: Array, out: Array) -> None:
    """Fill the rows of `out` for the positions of `near`."""
    bins, null, split, rim, cross = trial.bins, trial.null, trial.split, trial.probe.image.rim, np.empty(len(thirds))
    averaged = len(split.cut) if trial.accuracy.pixel_error > FINE_PIXEL_ERROR else 0
    sums, no_nodes = np.empty(max(5, averaged)), np.empty((0, 4))
    for number in range(len(near.blocks) - 1):
        first, last = near.blocks[number], near.blocks[number + 1]
        listed = near.items[near.starts[number] : near.starts[number + 1]]
        block = gather(vectors[first:last], bins, listed, null.inverse, ranges, rim, split)
        local = gather_local(null, block.bins, block.table[COUNTS], block.planes, thirds, averaged)
        ones = np.ones((2, len(block.planes) if out.shape[1] > EVIDENCE else 0))
        _solve_block(vectors, first, last, trial, block, local, cross, (ones[0], ones[1], sums, no_nodes), out)


@inner
def _solve_block(
    vectors: Array,
    first: int,
    last: int,
    trial: Trial,
    block: Block,
    local: Local,
    cross: Array,
    spare: tuple[Array, Array, Array, Array],
    out: Array,
) -> None:
    (bins, probe, split, null, accuracy, far_sums, near_totals, (rule, confidence, expected_ts), unit, absorbed) = trial
    integrating, (ones, raised, running, no_nodes) = out.shape[1] > EVIDENCE, spare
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
            if not (pixels > 0.3 * tolerance(2 * value, integrating) and accuracy.pixel_error > FINE_PIXEL_ERROR):
                break
        load, variance, gain, shared, bend = amplitude * typical, 1 / curvature, 0.0, 0.0, 0.0
        # An integral depends on the likelihood beyond its peak too.
        fixed, spread = amplitude, math.sqrt(min(variance, 1 / second, 1 / linear**2 if amplitude == 0 else math.inf))
        tested = (
            min(max(fixed + spread, math.exp(rule.low) / unit), math.exp(rule.high) / unit) if integrating else fixed
        )
        doubt, response = tested**4 * second * typical**2 / (1 + tested * typical) ** 3, RIGID

        if len(cross) and math.isfinite(value):
            for j in range(len(cross)):
                cross[j] = sums[CROSS + j]
            for k in range(len(local.columns)):
                cross[local.columns[k]] -= sum_of_products(block.table[SMOOTH], local.slopes[k])
            if len(local.slight):
                near, smooth = local.per_bin[1], block.table[SMOOTH]
                for i in range(len(counts)):
                    near[i] = counts[i] * ratios[i] / (1 + amplitude * ratios[i]) - smooth[i]
                add_slight(near, block.planes, local, running, cross)
            far_value, far_slope, far_curvature = far_term(amplitude, second, typical)
            far = Far(amplitude, linear - far_slope, far_curvature, load, cross)
            gain, variance, shared, settled = first_step(counts, ratios, local, null, far)
            if not settled:
                start, slack = value - amplitude * linear + far_value, 0.05 * tolerance(2 * value, integrating)
                gain, refitted = refit(counts, ratios, local, null, far, start, gain, slack)
                variance = variance if math.isnan(refitted) else refitted
                gain += far_gain(local, far, second, typical)
                doubt += far_doubt(counts, local, null, far, typical / math.sqrt(second))
            amplitude = local.per_parameter[0, 0]
            for j, theta in enumerate(local.per_parameter[0, 1:]):
                bend += theta**2 * (null.bends[0, j] + null.bends[1, j] * abs(theta))
            if integrating and gain + shared > _WORTH_MARGINALISING:
                response = response_along(
                    local.per_parameter[0 if gain > 0.1 else 2, 1:], counts, local, null, cross, second
                )

        # The lattice gets each moment slightly wrong, the more so the steeper its kernel.
        tested = max(tested, amplitude) if integrating else amplitude
        moments = 0.3 * math.sqrt(abs(sums[SECOND])) + 2 * tested * (near_second + tested * near_third)
        moments += 0.5 * tested * second * shared
        lattice = tested * (abs(sums[FIRST_ERROR]) + accuracy.lattice_error * moments)
        doubt = math.sqrt(doubt**2 + lattice**2 + pixels**2)
        ts = 2 * max(value + gain, 0.0) if math.isfinite(value + gain + second + typical) else math.nan
        stretch, power = _released(absorbed[target], variance, amplitude, ts) if absorbed[target] > 0 else (1.0, 1.0)
        row, norm = out[target], probe.norm
        row[TS], row[AMPLITUDE], row[ERROR] = (
            ts * power,
            amplitude * stretch * norm,
            math.sqrt(variance * stretch) * norm,
        )
        row[DOUBT], row[BEND], row[SHARED] = doubt / tolerance(ts, integrating), bend / tolerance(ts, False), shared
        if integrating:
            row[EVIDENCE:] = math.nan
        if not integrating or math.isnan(ts):
            continue
        for i in range(len(counts)):
            raised[i] = counts[i] * power
        pull, likeness, stiffness, back, forth = response
        response = Response(pull * power, likeness, stiffness * power, back, forth)
        curve = Curve(raised, ratios, ones, local.per_bin[0], linear * power, second * power, typical, response)
        if confidence:
            row[FLUX_LEVEL] = upper_amplitude(curve, amplitude, confidence) * unit * stretch
        elif expected_ts:
            row[FLUX_LEVEL] = detectable_amplitude(curve, expected_ts) * unit * stretch
        else:
            peak = amplitude if response.lower < response.upper else fixed
            found = integrate(curve, rule, unit * stretch, peak, (0.0, 0.0), running, no_nodes)
            # The null's own integral over the response is narrower by as much.
            volume = math.log(power) / 2 if response.lower < response.upper else 0.0
            row[EVIDENCE], row[COMPLEMENT] = found[0] + volume, found[1] + volume


@inner
def _released(absorbed: float, variance: float, amplitude: float, ts: float) -> tuple[float, float]:
    """The factors on the amplitude and on ln L, for when the diffuse error gives back what it took of a source.

    The sums hold that error at its fit without the source. Were they Gaussian, both factors would be 1 / (1 − s),
    where s is the share of the information that it absorbs.
    """
    stretch = 1 / (1 - min(absorbed * variance, _MOST_ABSORBED))
    if not ts > 0.1:
        return stretch, stretch
    return stretch, 1 + (stretch - 1) * amplitude**2 / variance / ts
