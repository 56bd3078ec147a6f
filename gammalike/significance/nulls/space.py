"""Everything that a search tries: positions, and kinds of test source."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from gammalike.fitting.statistic import TS_STATISTIC, Statistic
from gammalike.likelihood.maps.targets import Targets
from gammalike.models.shapes import Shape
from gammalike.models.spectra import Spectrum
from gammalike.sky.values import Array

# A tile's work grows as the square of this, and the share of its simulations that it disowns falls.
_TILE_POSITIONS = 64


class Space(NamedTuple):
    vectors: Array
    neighbours: Array
    """(positions, 8): the adjacent positions, or -1."""
    variants: Sequence[tuple[Shape, Sequence[Spectrum]]]
    """Each shape, with the spectra that it is tried with."""
    statistic: Statistic = TS_STATISTIC

    @classmethod
    def of_map(
        cls, targets: Targets, shape: Shape, spectra: Sequence[Spectrum], statistic: Statistic = TS_STATISTIC
    ) -> Self:
        numbers = np.full(targets.grid.size + 1, -1)
        numbers[targets.pixels] = np.arange(len(targets.pixels))
        return cls(targets.vectors, numbers[targets.grid.neighbours[targets.pixels]], [(shape, spectra)], statistic)

    @classmethod
    def at(cls, vector: Array, variants: Sequence[tuple[Shape, Sequence[Spectrum]]]) -> Self:
        return cls(vector[None], np.full((1, 8), -1), variants)

    @property
    def variant_count(self) -> int:
        return sum(len(spectra) for _, spectra in self.variants)

    def tiles(self, size: int = _TILE_POSITIONS) -> list[Array]:
        """Compact groups of positions of equal size."""
        return _bisect(self.vectors, np.arange(len(self.vectors)), math.ceil(len(self.vectors) / size))

    def within_two_steps(self, positions: Array) -> Array:
        """(positions, n): each one's neighbours and theirs, with repeats, and -1 for none."""
        first = self.neighbours[positions]
        second = np.where(first[:, :, None] >= 0, self.neighbours[first], -1)
        return np.hstack([first, second.reshape(len(positions), -1)])


def _bisect(vectors: Array, chosen: Array, parts: int) -> list[Array]:
    if parts == 1:
        return [chosen]
    offsets = vectors[chosen] - vectors[chosen].mean(axis=0)
    order = chosen[np.argsort(offsets @ np.linalg.eigh(offsets.T @ offsets)[1][:, -1], kind="stable")]
    cut = len(chosen) * (parts // 2) // parts
    return _bisect(vectors, order[:cut], parts // 2) + _bisect(vectors, order[cut:], parts - parts // 2)
