"""The part of a source's integral that is spread over a whole searched field, from a map."""

from typing import NamedTuple, Self

import numpy as np

from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.mapper import Mapper, search_grid, targets_in
from gammalike.fitting.statistic import Statistic
from gammalike.likelihood.flux.integral import FluxRule
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.maps.sweep import Integrals
from gammalike.likelihood.maps.targets import Targets
from gammalike.models.model import Model
from gammalike.models.position_priors import FieldPrior
from gammalike.sky.values import Array

# The middles of the thirds of the prior on the index.
_INDEX_SHARES = np.array([1, 3, 5]) / 6


class Plateau(NamedTuple):
    targets: Targets
    indices: list[float]
    layers: list[Array]
    """The `sweep` results for each index."""

    @classmethod
    def of(cls, folder: Folder, null: Model, priors: SourcePriors, rule: FluxRule, *, marginal: bool) -> Self:
        assert isinstance(priors.position, FieldPrior)
        grid, search, source = search_grid(folder.data), priors.position.search, priors.source
        targets = targets_in(folder.data, search and search.region(grid.shape), grid)
        prior = priors.shape.get("index")
        indices = prior.quantile(_INDEX_SHARES).tolist() if prior else [source.spectrum.typical_index]
        mapper = Mapper(folder, targets, source.shape, Statistic(integrals=Integrals(rule, marginal)))
        return cls(targets, indices, mapper.sketch(null, indices, "norms" if marginal else "none", rough=True).results)

    @property
    def areas(self) -> Array:
        return np.asarray(self.targets.grid.solid_angles[self.targets.pixels])

    def holds(self, vectors: Array) -> Array:
        searched = np.zeros(self.targets.grid.size + 1, bool)
        searched[self.targets.pixels] = True
        return np.asarray(searched[self.targets.grid.locate(vectors)])
