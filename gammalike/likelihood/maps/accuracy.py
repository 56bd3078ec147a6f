"""The passes of a map, from quick to exact."""

import math
from typing import NamedTuple

from gammalike.likelihood.bins import Bins
from gammalike.likelihood.instrument import View
from gammalike.likelihood.pixel_integrals import ELONGATION, GAUSS, MEAN_SHIFT, TWO_SAMPLES
from gammalike.response.radial import Profiles
from gammalike.sky.grid import Grid


class Accuracy(NamedTuple):
    two_samples: float
    gauss: float
    """When these ways of integrating over a pixel will do; see `pixel_integrals`."""
    mean_pixel: float
    """The relative error allowed for treating a pixel as a square of the mean area."""
    cut_in_nodes: float
    """The radius within which bins enter exactly, in lattice spacings."""
    stretch: float
    """The lattice spacing, over that of the first pass."""
    pixel_error: float
    lattice_error: float
    """Twice the relative errors that result, in one pixel's integral and in a softened kernel."""


QUICK = Accuracy(3.0**2, 1.1**2, 5e-3, 6.0, 1.0, 8e-3, 3.5e-3)
EXACT = Accuracy(TWO_SAMPLES, GAUSS, 1e-4, math.inf, 1.0, 0.0, 0.0)

RESOLVED = 0.75
"""An image whose core is this share of the cut is smooth enough for the lattice alone."""


def finer(accuracy: Accuracy) -> Accuracy:
    """The next pass, whose exact region is over twice as wide."""
    stretch = 1.3 if accuracy is QUICK else 2.2 * accuracy.stretch
    return EXACT._replace(cut_in_nodes=10.0, stretch=stretch, pixel_error=3e-4, lattice_error=8e-4)


def lattice_spacing(view: View, bins: Bins, profiles: Profiles, targets: Grid, accuracy: Accuracy) -> float:
    """In radians. It balances the near sums, which grow as its square, against the lattice, which shrinks so."""
    pixel = math.radians(view.grid.pixel_size)
    listed = sharp_bins(view, bins, profiles, 12 * pixel) / view.used.sum()
    cost_ratio = view.plane_count / max(listed * (view.grid.pixel_size / targets.pixel_size) ** 2, 1e-9)
    longest = math.sqrt((6 * view.geometry[MEAN_SHIFT] + view.geometry[ELONGATION])[view.used].max())
    balanced = pixel * min(0.78 * cost_ratio**0.25, 8)
    return accuracy.stretch * max(balanced, 1.6 * longest, profiles.rim / 3)


def sharp_bins(view: View, bins: Bins, profiles: Profiles, cut: float) -> int:
    """How many of a component's listed bins lie in planes that need near sums, for this cut."""
    sizes = bins.starts[1:] - bins.starts[:-1]
    return int(sizes[view.planes][profiles.core[view.planes] < (RESOLVED * cut) ** 2].sum())
