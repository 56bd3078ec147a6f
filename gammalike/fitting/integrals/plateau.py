"""The part of a source's integral that is spread over a whole searched field, from a map."""

from functools import cached_property

import numpy as np

from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.mapper import Mapper, search_grid, targets_in
from gammalike.fitting.statistic import Statistic
from gammalike.likelihood.design import Design
from gammalike.likelihood.flux.integral import FluxRule
from gammalike.likelihood.maps.sweep import Integrals
from gammalike.models.model import Model
from gammalike.models.position_priors import FieldPrior
from gammalike.sky.values import Array

# The middles of the thirds of the prior on the index.
_INDEX_SHARES = np.array([1, 3, 5]) / 6


class Plateau:
    def __init__(self, design: Design, null: Model, priors: SourcePriors, rule: FluxRule) -> None:
        assert isinstance(priors.position, FieldPrior)
        grid, search, prior = search_grid(design.data), priors.position.search, priors.shape.get("index")
        self.targets = targets_in(design.data, search and search.region(grid.shape), grid)
        self.indices = prior.quantile(_INDEX_SHARES).tolist() if prior else [priors.source.spectrum.typical_index]
        self._design, self._null, self._shape, self._rule = design, null, priors.source.shape, rule

    @cached_property
    def layers(self) -> list[Array]:
        """The `sweep` results for each index."""
        mapper = Mapper(self._design, self.targets, self._shape, Statistic(integrals=Integrals(self._rule)))
        return mapper.sketch(self._null, self.indices, "norms").results

    @property
    def areas(self) -> Array:
        return np.asarray(self.targets.grid.solid_angles[self.targets.pixels])

    def holds(self, vectors: Array) -> Array:
        searched = np.zeros(self.targets.grid.size + 1, bool)
        searched[self.targets.pixels] = True
        return np.asarray(searched[self.targets.grid.locate(vectors)])
