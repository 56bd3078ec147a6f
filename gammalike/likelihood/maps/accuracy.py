"""The passes of a map, from quick to exact."""

import math
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.bins import Bins
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.instrument import View
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.pixel_integrals import GAUSS, TWO_SAMPLES
from gammalike.response.radial import Profiles
from gammalike.sky.grid import Grid
from gammalike.sky.values import Array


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


QUICK = Accuracy(3.0**2, 1.1**2, 5e-3, 6.0, 1.0, 7.5e-3, 3.5e-3)
EXACT = Accuracy(TWO_SAMPLES, GAUSS, 1e-4, math.inf, 1.0, 0.0, 0.0)

FINE_PIXEL_ERROR = 3e-4

RESOLVED = 0.75
"""An image whose core is this share of the cut is smooth enough for the lattice alone."""


def finer(accuracy: Accuracy) -> list[Accuracy]:
    """The choices for the next pass. Each has an exact region over twice as wide."""
    least = 1.3 if accuracy is QUICK else 2 * accuracy.stretch
    fine = EXACT._replace(cut_in_nodes=10.0, pixel_error=FINE_PIXEL_ERROR, lattice_error=8e-4)
    return [fine._replace(stretch=least * factor) for factor in (1, 1.5, 2.2, 3.3)]


def cost(data: Dataset, profiles: Profiles, targets: Targets, parameters: int, accuracy: Accuracy) -> float:
    """Roughly the work of a pass with so many refitted parameters, in units of one bin at one position."""
    bins, near = data.bins, float(data.bins.size)
    fixed = 20.0 * len(targets.pixels) * sum(len(edges.ends) for edges in bins.edges)
    if accuracy is not EXACT:
        near, lattice = 0.0, 3e6 + 20 * bins.size
        for view in (view for view in data.instrument.views if view.areas.any()):
            spacing = lattice_spacing(view, bins, profiles, targets.grid, accuracy)
            cut = accuracy.cut_in_nodes * spacing
            near += (
                sharp_bins(view, bins, profiles, cut) * min(4 * cut**2 / view.used_area, 1) if cut < 1.2 else math.inf
            )
            lattice += 0.4 * view.plane_count * view.used_area / spacing**2 * accuracy.cut_in_nodes**2
        fixed = lattice * (1 + parameters / 6)
    return len(targets.pixels) * near * (1 + parameters + parameters**2 / 10) + fixed


def lattice_spacing(view: View, bins: Bins, profiles: Profiles, targets: Grid, accuracy: Accuracy) -> float:
    """In radians. It balances the near sums, which grow as its square, against the lattice, which shrinks so."""
    pixel = math.radians(view.grid.pixel_size)

    def balanced_for(cut: float) -> float:
        listed = sharp_bins(view, bins, profiles, cut) / (view.used_area / pixel**2)
        cost_ratio = view.plane_count / max(listed * (view.grid.pixel_size / targets.pixel_size) ** 2, 1e-9)
        return float(pixel * min(0.72 * cost_ratio**0.25, 8))

    # An image that is smooth on a fine lattice is sharp on the coarse one that this seems to allow.
    balanced = balanced_for(12 * pixel)
    if balanced > 2 * pixel:
        balanced = max(balanced_for(QUICK.cut_in_nodes * balanced), 2 * pixel)
    return accuracy.stretch * max(balanced, 1.55 * view.longest_side, profiles.rim / 3)


def is_sharp(profiles: Profiles, view: View, cut: float) -> Array:
    """Which of a component's planes need near sums, for this cut."""
    return np.asarray(profiles.core[view.planes] < (RESOLVED * cut) ** 2)


def sharp_bins(view: View, bins: Bins, profiles: Profiles, cut: float) -> int:
    """How many of a component's listed bins lie in those planes."""
    sizes = bins.starts[1:] - bins.starts[:-1]
    return int(sizes[view.planes][is_sharp(profiles, view, cut)].sum())
