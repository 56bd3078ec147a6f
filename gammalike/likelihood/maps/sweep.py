"""Visits each position: evaluates the test source in the near bins, and solves for its amplitude."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.maps.amplitude import best_amplitude, far_term
from gammalike.likelihood.maps.farfield import MOMENTS
from gammalike.likelihood.maps.nuisance import Far, far_doubt, first_step, gather_local, refit, sum_of_products
from gammalike.likelihood.maps.probe import Null, Probe
from gammalike.likelihood.maps.split import Split
from gammalike.likelihood.maps.targets import Nearby
from gammalike.likelihood.pixel_integrals import (
    AREA,
    EDGE_SAMPLES,
    GAUSS,
    GEOMETRY_ROWS,
    LONGEST,
    TWO_SAMPLES,
    Vector,
    over_close_pixel,
    row_of,
    smooth_over,
    two_samples,
)
from gammalike.parallel import inner, kernel
from gammalike.response.radial import Profiles, density_at
from gammalike.sky.values import Array

# The columns of a result. SHARED is the part of the test source's information that refitting takes away.
TS, AMPLITUDE, ERROR, DOUBT, GAIN, SHARED = range(6)
RESULT_COLUMNS = 6

# A block's table is a geometry array with these further rows.
_COUNTS, _SUM_WEIGHT, _INVERSE, _CUT, _CAP, _CLOSE_FROM, _CLOSE_TO = (GEOMETRY_ROWS + i for i in (0, 1, 2, 3, 4, 8, 9))
_TABLE_ROWS = GEOMETRY_ROWS + 10
# The rows of the working space.
_X, _LOW, _HIGH, _SHARE, _PHOTONS, _RATIO, _SMOOTH = range(7)

# The first pass may be ten times rougher in each pixel than a fit, because its errors average out.
_ROUGH_TWO_SAMPLES, _ROUGH_GAUSS = 3.5**2, 1.1**2


class Listed(NamedTuple):
    """The arrays of `Bins`."""

    geometry: Array
    corners: Array
    plane: Array
    counts: Array
    sum_weight: Array


@inner
def tolerance(ts: float) -> float:
    """How far a map may be from the exact TS."""
    return max(0.05, 0.005 * ts)


@inner
def _gather(bins: Listed, listed: Array, null: Null, image: Profiles, split: Split, smoothness: float, table: Array, planes: Array) -> None:
    for row in range(GEOMETRY_ROWS):
        for i in range(len(listed)):
            table[row, i] = bins.geometry[row, np.uint32(listed[i])]
    for i in range(len(listed)):
        index = np.uint32(listed[i])
        plane = planes[i] = np.uint32(bins.plane[index])
        table[_COUNTS, i], table[_SUM_WEIGHT, i] = bins.counts[index], bins.sum_weight[index]
        table[_INVERSE, i], table[_CUT, i] = null.inverse[index], 1 / split.cut[plane]
        for power in range(4):
            table[_CAP + power, i] = split.cap[power, plane] * table[AREA, i]
        # Between these squared distances the image is too sharp for two samples.
        margin = math.sqrt(max(smoothness * table[LONGEST, i] - image.core[plane], 0.0))
        table[_CLOSE_FROM, i] = max(image.rim - margin, 0.0) ** 2
        table[_CLOSE_TO, i] = (image.rim + margin) ** 2


@inner
def _evaluate(source: Vector, image: Profiles, photons: Array, table: Array, planes: Array, work: Array) -> None:
    """Fill the working space with x, the test source's photons, and each pixel's share by two samples."""
    x, low, high = work[_X], work[_LOW], work[_HIGH]
    for i in range(len(planes)):
        x[i], mean, spread = two_samples(source, table, i)
        low[i], high[i] = max(mean - spread, 0.0), mean + spread
    for i in range(len(planes)):
        samples = density_at(image.density, planes[i], low[i])[0] + density_at(image.density, planes[i], high[i])[0]
        work[_SHARE, i], work[_PHOTONS, i] = samples / 2 * table[AREA, i], photons[planes[i]]


@inner
def _ratios(table: Array, work: Array) -> tuple[float, float, float]:
    """Fill in r, and n × the smooth part of r. Returns what the far sums must give up for the near bins."""
    ratio, weighted = work[_RATIO], work[_SMOOTH]
    first, second, third = 0.0, 0.0, 0.0
    for i in range(len(ratio)):
        depth = 1 - work[_X, i] * table[_CUT, i]
        photons = work[_PHOTONS, i] * (depth > 0)
        exact = photons * work[_SHARE, i]
        smooth = photons * (table[_CAP, i] + depth * (table[_CAP + 1, i] + depth * (table[_CAP + 2, i] + depth * table[_CAP + 3, i])))
        smooth_ratio = smooth * table[_INVERSE, i]
        moment = table[_COUNTS, i] * smooth_ratio
        ratio[i], weighted[i] = exact * table[_INVERSE, i], moment
        first += moment + table[_SUM_WEIGHT, i] * (exact - smooth)
        second += moment * smooth_ratio
        third += moment * smooth_ratio**2
    return first, second, third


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
    exact: bool,
    out: Array,
) -> None:
    """Fill the rows of `out` for the positions of `near`. `linear_terms` is what T adds to the far sums' first column."""
    image, parameters = probe.image, len(thirds)
    smoothness, gauss_limit = (TWO_SAMPLES, GAUSS) if exact else (_ROUGH_TWO_SAMPLES, _ROUGH_GAUSS)
    samples, cross = np.empty((EDGE_SAMPLES, 3)), np.empty(parameters)
    for block in range(len(near.blocks) - 1):
        listed = near.items[near.starts[block] : near.starts[block + 1]]
        size = len(listed)
        table, planes, work = np.empty((_TABLE_ROWS, size)), np.empty(size, np.uint32), np.empty((_SMOOTH + 1, size))
        _gather(bins, listed, null, image, split, smoothness, table, planes)
        counts, ratios = table[_COUNTS], work[_RATIO]
        local = gather_local(null, listed, counts, thirds)
        for target in range(near.blocks[block], near.blocks[block + 1]):
            source = row_of(vectors, target)
            _evaluate(source, image, probe.photons[target], table, planes, work)
            for i in range(size):
                if work[_X, i] < table[_CLOSE_TO, i] and work[_X, i] >= table[_CLOSE_FROM, i]:
                    use_gauss = smooth_over(work[_X, i], image.core[planes[i]], image.rim) > gauss_limit * table[LONGEST, i]
                    work[_SHARE, i] = over_close_pixel(source, image, planes[i], table, bins.corners[listed[i]], i, use_gauss, samples)[0]
            near_first, near_second, near_third = _ratios(table, work)

            linear = far_sums[target, 0] + linear_terms[target] - near_first
            second = max(far_sums[target, 1] - near_second, 1e-100)
            typical = max((far_sums[target, 2] - near_third) / second, 1e-5 * math.sqrt(second))
            amplitude, value, curvature = best_amplitude(counts, ratios, size, linear, second, typical)
            load, variance, gain, shared = amplitude * typical, 1 / curvature, 0.0, 0.0
            doubt = amplitude**2 * second * load**2 / (1 + load) ** 3

            if parameters and math.isfinite(value):
                for j in range(parameters):
                    cross[j] = far_sums[target, MOMENTS + j]
                for k, j in enumerate(local.columns):
                    cross[j] -= sum_of_products(work[_SMOOTH], local.slopes[k])
                _, far_slope, far_curvature = far_term(amplitude, second, typical)
                far = Far(amplitude, linear - far_slope, far_curvature, load, cross)
                gain, variance, shared, settled = first_step(counts, ratios, local, null, far)
                if not settled:
                    gain, refitted = refit(counts, ratios, local, null, far, gain, 0.05 * tolerance(2 * value))
                    variance = variance if math.isnan(refitted) else refitted
                    doubt += 0.0 if exact else far_doubt(counts, local, null, far, typical / math.sqrt(second))
                amplitude = local.per_parameter[0, 0]

            # The lattice gets each moment slightly wrong, the more so the steeper its kernel.
            doubt += amplitude * (2e-3 * math.sqrt(abs(far_sums[target, 1])) + amplitude * 0.01 * near_second)
            doubt += 0.01 * amplitude**3 * near_third
            ts = 2 * max(value + gain, 0.0) if math.isfinite(value + gain + second + typical) else math.nan
            out[target, TS], out[target, AMPLITUDE], out[target, ERROR] = ts, amplitude, math.sqrt(variance)
            out[target, DOUBT], out[target, GAIN], out[target, SHARED] = doubt / tolerance(ts), 2 * gain, shared
