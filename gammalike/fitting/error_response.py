"""How the model's errors respond to changes in a local problem, as a few modes on its rows."""

import math

import numpy as np
from scipy.linalg import solve_triangular

from gammalike.likelihood.cells import CellDesign
from gammalike.likelihood.design import Design
from gammalike.likelihood.footprints import Split, fold
from gammalike.likelihood.poisson import image_width
from gammalike.likelihood.state import State
from gammalike.models.sources import Source
from gammalike.sky.directions import axes_at
from gammalike.sky.values import Array

# A mode is kept if it takes this share of some change's information.
_LEAST_SHARE, _MOST_MODES = 5e-4, 24
_RING = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])


class ErrorResponse:
    def __init__(self, state: State, design: Design, expected: Array) -> None:
        """`design` and `expected` are from `State.near`."""
        assert state.design.correction
        self._correction, self._factor = state.design.correction, state.coupling.factor
        if isinstance(design, CellDesign):
            self._correction = design.correction_from(self._correction, state.averages, expected)
        self._weights = design.bins.counts / np.maximum(expected, 1e-100) ** 2

    def to(self, changes: Array, rows: Array | slice = slice(None)) -> tuple[Array, Array]:
        """For some (changes, rows) of the counts: the modes' counts in these `rows`, and their stiffness.

        That is their penalty, and the curvature that other rows give them.
        """
        sizes = np.sqrt(changes**2 @ self._weights)
        pulls = [
            self._correction.project(one * self._weights) / size
            for one, size in zip(changes, sizes, strict=True)
            if size
        ]
        whitened = solve_triangular(self._factor, np.reshape(pulls, (-1, len(self._factor))).T, lower=True)
        axes, roots, _ = np.linalg.svd(whitened, full_matrices=False)
        shifts = solve_triangular(
            self._factor, axes[:, roots**2 > _LEAST_SHARE][:, :_MOST_MODES], lower=True, trans="T"
        )
        weights, penalty = self._weights[rows], shifts.T @ shifts
        counts = np.reshape([self._correction.counts(one)[rows] for one in shifts.T], (-1, len(weights)))
        curvatures, axes = np.linalg.eigh(np.eye(len(counts)) - penalty - counts * weights @ counts.T)
        return counts, penalty + axes * curvatures.clip(0) @ axes.T


def changes_of(design: Design, source: Source, reach: float) -> Array:
    """(changes, rows): a source's image, harder and more curved ones, and those at four places round it.

    Between them they stand for whatever a fit makes of it within `reach` degrees. The design must have no lattice.
    """
    instrument, rule, bins = design.instrument, design.instrument.rule, design.bins
    profiles, axes = instrument.profiles(source.shape), axes_at(source.shape.vector)
    photons = rule.coefficients(source.spectrum.unit_form(rule.energies) * instrument.typical_exposure * rule.widths)
    offsets = math.radians(max(0.7 * reach, 0.5 * image_width(design, source))) * _RING @ axes[1:]
    images, split = [], Split.of(profiles, design.lattice)
    for vector in axes[0] + np.vstack([np.zeros(3), offsets]):
        values = fold(bins, design.lattice, profiles, split, vector[None] / np.linalg.norm(vector))[1]
        images.append(np.einsum("ji,ij->i", values[0], photons[bins.plane]))
    logs = np.log(rule.centres)
    slopes = (logs - np.average(logs, weights=photons.sum(axis=1).clip(1e-300)))[bins.plane]
    return np.array([*images, images[0] * slopes, images[0] * slopes**2])
