"""Energy dispersion: in which bin a photon of some true energy is counted."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtr

from gammalike.errors import InputError
from gammalike.sky.values import Array, in_unit, increasing, positive, read_only, require_non_negative

STEP = 0.06
"""The widest step in ln E at which true energies are sampled."""


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Dispersion:
    """`matrix[t, k]` is the chance that a photon in true bin t is measured in bin k of the counts."""

    true_edges: Array
    matrix: Array

    def __init__(self, true_edges: Any, matrix: Any) -> None:
        edges = increasing(true_edges, "MeV", "The dispersion's true energies")
        matrix = read_only(in_unit(matrix, "", "The dispersion"))
        if matrix.ndim != 2 or len(matrix) != len(edges) - 1 or edges[0] == 0:
            raise InputError(
                f"The dispersion has shape {matrix.shape}, but needs a row for each of "
                f"{len(edges) - 1} true bins above 0 MeV."
            )
        require_non_negative(matrix, "The dispersion")
        if (most := matrix.sum(axis=1).max()) > 1.05:
            raise InputError(f"A row of the dispersion adds up to {most:.3g}, but its entries must be probabilities.")
        vars(self).update(true_edges=edges, matrix=matrix)

    @classmethod
    def lognormal(cls, edges: Any, resolution: float) -> Self:
        """For counts with these edges, when ln E is measured with a Gaussian error of `resolution`."""
        edges, resolution = increasing(edges, "MeV", "edges"), positive(resolution, "", "resolution")
        true = true_edges(edges, np.exp(5 * resolution), np.exp(5 * resolution), min(STEP, max(resolution, 0.005)))
        return cls(true, np.diff(ndtr(np.log(edges / np.sqrt(true[1:] * true[:-1])[:, None]) / resolution)))

    def for_bins(self, first: int, last: int) -> Self:
        """For a run of the counts' bins."""
        return type(self)(self.true_edges, self.matrix[:, first:last])

    def nodes(self) -> tuple[Array, Array, Array]:
        """True energies, their widths in MeV, and the matrix's row at each, as far as any photon is counted."""
        reaching = np.flatnonzero(self.matrix.max(axis=1) > 1e-6)
        logs = np.log(self.true_edges)
        parts = np.ceil(np.diff(logs)[reaching] / STEP - 1e-6).astype(int)
        rows, widths = reaching.repeat(parts), (np.diff(logs)[reaching] / parts).repeat(parts)
        energies = np.exp(logs[rows] + widths * (np.concatenate([np.arange(count) for count in parts]) + 0.5))
        return energies, energies * widths, self.matrix[rows]


def true_edges(edges: Array, below: float, above: float, step: float = STEP) -> Array:
    """Fine bins that reach these factors beyond the counts' edges."""
    low, high = edges[0] / below, edges[-1] * above
    return np.geomspace(low, high, int(np.ceil(np.log(high / low) / step)) + 1)
