"""Tail probabilities and their one-sided sigmas, in logarithms so that any TS gives a finite answer."""

import math
import sys

import numpy as np
from scipy.special import gammaincc, log_ndtr, ndtri_exp


def log_chi2_tail(ts: float, dof: int) -> float:
    """ln P(χ² > ts)."""
    shape, x = dof / 2, ts / 2
    if math.isinf(ts):
        return -math.inf
    if (direct := gammaincc(shape, x)) > 1e-280:
        return math.log(direct)
    series = 1 + np.cumprod((shape - np.arange(1, 40)) / x).sum()
    return (shape - 1) * math.log(x) - x - math.lgamma(shape) + math.log(series)


def log_half_chi2_tail(ts: float, dof: int) -> float:
    """For a TS that is 0 half of the time, and χ² otherwise."""
    return log_chi2_tail(ts, dof) - math.log(2) if ts > 0 else 0.0


def to_sigma(log_p: float) -> float:
    """0 for any p above one half."""
    return max(0.0, -float(ndtri_exp(min(log_p, 0.0))))


def from_sigma(sigma: float) -> float:
    """ln p."""
    return float(log_ndtr(-sigma))


def to_p(log_p: float) -> float:
    """Never zero: past about 37σ it stays at the smallest normal float, while sigma goes on."""
    return max(math.exp(log_p), sys.float_info.min)
