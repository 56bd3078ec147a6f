"""The Poisson likelihood at one point, with its gradient and its information."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np

from gammalike.likelihood.cells import Averages, CellDesign, LocalDesign
from gammalike.likelihood.design import Counts, Design, Modes
from gammalike.likelihood.footprints import Footprint
from gammalike.likelihood.jacobian import Jacobian, Part, add_parts
from gammalike.likelihood.lattice import Lattice
from gammalike.likelihood.linear import Linear, maximise_linear
from gammalike.likelihood.logarithm import log_term
from gammalike.likelihood.quadtree import Focus
from gammalike.likelihood.sums import rest_of
from gammalike.likelihood.systematics.correction import Correction, Coupling, Solution, never_negative, solved
from gammalike.models.sources import Emitter
from gammalike.parallel import thread_map
from gammalike.sky.values import Array

# The fineness of the cells on which a large design's information is summed. Errors are then right to about 0.5%.
_FINENESS = 3.5
_FEW_PARAMETERS = 20


class State:
    """The derivatives are worked out when first asked for."""

    def __init__(
        self,
        design: Design,
        fixed: Counts,
        parts: Sequence[Part],
        values: list[float],
        slopes: Callable[[], list[Part]],
        shared: Shared,
    ) -> None:
        """The expected counts are `fixed` and the `parts`. `slopes` makes their derivatives with the `values`."""
        self.design, self.values, self.counts = design, values, design.bins.counts
        self._slopes, self._shared = slopes, shared
        sites = fixed.sites.copy()
        self.total = float(fixed.totals.sum()) + add_parts(parts, sites)
        """Weighted, over all bins."""
        self.expected = design.lattice.to_bins(sites)
        self.shifts = np.zeros(0)
        """Of the design's modes, at their best."""
        if design.modes:
            self._follow(design.modes)
        self.solution: Solution | None = None
        """Of the design's correction."""
        if correction := design.correction:
            self.solution, added = correction.best(self.counts, self.expected, shared.solution or correction.start)
            shared.solution = self.solution
            self.expected += added
            self.total += correction.cost(self.solution.shifts)
        logarithms, self.inverse = log_term(self.counts, self.expected)
        self.log_likelihood = logarithms - self.total

    def _follow(self, modes: Modes) -> None:
        self.shifts, work = np.zeros(len(modes.totals)), np.empty((2, len(self.counts)))
        endless, ratios = np.full(len(self.shifts), math.inf), modes.counts / np.maximum(self.expected, 1e-100)
        maximise_linear(
            Linear(self.counts, ratios, modes.totals, modes.stiffness, -endless, endless), self.shifts, work, 1e-6
        )
        self.expected *= work[0]
        self.total += float(self.shifts @ (modes.totals + modes.stiffness @ self.shifts / 2))

    @cached_property
    def slopes(self) -> Jacobian:
        return Jacobian(self._slopes(), len(self.values), self.design.lattice)

    @cached_property
    def scores(self) -> Array:
        """Counts over expected counts, on the sites."""
        return self.design.lattice.to_sites(self.counts * self.inverse)

    @property
    def photons(self) -> Array:
        """The derivatives of the weighted total."""
        return self.slopes.totals

    def gradient_with(self, other: State) -> Array:
        """The gradient with these derivatives and the other state's expected counts."""
        return np.asarray(self.slopes.dot(other.scores) - self.photons)

    @cached_property
    def gradient(self) -> Array:
        return self.gradient_with(self)

    def remembered[T](self, what: Hashable, make: Callable[[], T]) -> T:
        """A function of this state that is dear enough to keep with the data."""
        key = self._shared.key
        return make() if key is None else self.design.bins.cache.get((what, key, *self.values), make, (what, key))

    @property
    def weights(self) -> Array:
        """n / λ²: each row's weight in the information."""
        return np.asarray(self.counts * self.inverse**2)

    @cached_property
    def coupling(self) -> Coupling:
        """With the design's correction."""

        def made() -> Coupling:
            assert self.design.correction and self.solution
            factor = self.design.correction.factor(self.weights)
            self._shared.solution = self.solution._replace(factor=factor)
            return Coupling(self.information_alone, self.cross_with(self.design.correction), factor)

        return self.remembered("coupling", made)

    @cached_property
    def information(self) -> Array:
        """The Gauss-Newton matrix, Σ n ∂λ ∂λ / λ²: never negative, and close to the Hessian of −ln L."""
        return self.coupling.followed() if self.design.correction else self.information_alone

    @cached_property
    def rough_information(self) -> Array:
        """Enough to choose a step. With few parameters, a correction follows them as it did at a state close by."""
        correction, solution, size = self.design.correction, self.solution, len(self.values)
        if not correction or not solution or solution.factor is None or size > _FEW_PARAMETERS:
            return self.information
        responses, roots = solved(solution.factor, cross := self.cross_with(correction)), np.sqrt(self.weights)
        changes = np.array([correction.counts(one) * roots for one in responses.T], np.float32).reshape(
            size, len(roots)
        )
        own, shared = self.information_alone, cross.T @ responses
        left = own - shared - shared.T + responses.T @ responses + np.matmul(changes, changes.T, dtype=float)
        return never_negative(left, own)

    @cached_property
    def information_alone(self) -> Array:
        """With any correction held."""
        factors, modes, size = np.sqrt(self.counts) * self.inverse, self.design.modes, len(self.values)
        if self.design.is_large:
            return self.remembered("information", lambda: self._merged_information(factors))
        if not modes:
            return self.slopes.gram(factors)
        scaled = np.vstack([self.slopes.matrix(), modes.counts]) * factors
        whole = scaled @ scaled.T
        cross = whole[size:, :size]
        return np.asarray(whole[:size, :size] - cross.T @ np.linalg.solve(whole[size:, size:] + modes.stiffness, cross))

    @cached_property
    def averages(self) -> Averages:
        return Averages(self.design, self.expected, self.inverse, self.scores)

    def cross_with(self, correction: Correction) -> Array:
        """(its modes, parameters): the information that they share."""
        size, columns = len(self.values), []
        wide = {part.parameter for part in self.slopes.parts if not part.footprint.is_compact}
        exact = [(self.slopes, correction, self.weights)] * size
        if self.design.is_large and len(wide) < size:
            cells, expected, parts = self._on_cells
            weights = cells.bins.counts / np.maximum(expected, 1e-100) ** 2
            merged = Jacobian(parts, size, cells.lattice), cells.correction_from(correction, self.averages, expected)
            exact = [one if row in wide else (*merged, weights) for row, one in enumerate(exact)]
        for unit, (slopes, modes, weights) in zip(np.eye(size), exact, strict=True):
            columns.append(modes.project(slopes.combined(unit) * weights))
        return np.reshape(columns, (size, correction.size)).T

    def holding_all_but(self, emitters: Sequence[Emitter], *, errors_too: bool = False) -> Design:
        """The same rows, with all other emitters as their fixed rest. With `errors_too`, so is the correction."""
        design, expected, total = self.design.with_correction(None), self.expected, self.total
        if (correction := self.design.correction) and self.solution and not errors_too:
            design = design.with_correction(correction.starting_at(self.solution))
            design.varied = {one.name for one in emitters}
            expected = expected - correction.counts(self.solution.shifts)
            total -= correction.cost(self.solution.shifts)
        return design.with_rest(rest_of(design, expected, emitters, total))

    def near(self, foci: Sequence[Focus]) -> tuple[Design, Array]:
        """A design with no correction that serves round these foci, and the expected counts in its rows."""
        if not self.design.is_large:
            return self.design.with_correction(None), self.expected
        local = LocalDesign(self.averages, foci)
        return local, local.expected

    @cached_property
    def _on_cells(self) -> tuple[CellDesign, Array, list[Part]]:
        """Cells that resolve every source that has a derivative, with the expected counts and the derivatives there."""
        parts = self.slopes.parts
        footprints = {id(part.footprint): part.footprint for part in parts}
        compact = {id(part.footprint): part for part in reversed(parts) if part.footprint.is_compact}
        cells = self._shared.cells_for(self.design, [part.footprint for part in compact.values()])
        expected = self.averages.expected_in(cells.cells, cells.bins)
        merged = dict(zip(compact, thread_map(cells.image_of, compact.values()), strict=True))
        merged |= {
            key: cells.averaged(one, self.averages, expected) for key, one in footprints.items() if key not in compact
        }
        return cells, expected, [part._replace(footprint=merged[id(part.footprint)]) for part in parts]

    def _merged_information(self, factors: Array) -> Array:
        """On cells. What backgrounds lose within a cell is put back."""
        parts, (cells, expected, on_cells) = self.slopes.parts, self._on_cells
        weights = np.sqrt(cells.bins.counts) / expected * (expected > 1e-300)
        information = Jacobian(on_cells, len(self.values), cells.lattice).gram(weights)
        if diffuse := [n for n, part in enumerate(parts) if not part.footprint.is_compact]:
            own, places = np.unique([parts[n].parameter for n in diffuse], return_inverse=True)
            for sign, listed, rows, scale in (
                (1, parts, self.design.bins, factors),
                (-1, on_cells, cells.bins, weights),
            ):
                chosen = [listed[n]._replace(parameter=place) for n, place in zip(diffuse, places, strict=True)]
                information[np.ix_(own, own)] += sign * Jacobian(chosen, len(own), Lattice.none(rows.starts)).gram(
                    scale
                )
        return information


class Shared:
    """What the states of one likelihood have in common."""

    def __init__(self, key: Hashable | None) -> None:
        """`key` stands for the likelihood as a function of its values, if its states are worth remembering."""
        self.key = key
        self.solution: Solution | None = None
        """The latest of the design's correction, from which the next state starts."""
        self._cells: tuple[set, CellDesign] | None = None

    def cells_for(self, design: Design, footprints: Sequence[Footprint]) -> CellDesign:
        """Places are rounded, so that the cells outlast the last steps of a fit."""
        foci = {}
        for _, shape, size, vector, *_ in (footprint.recipe for footprint in footprints):
            profiles = design.instrument.profiles(shape, size)
            step = 2.0 ** round(math.log2(profiles.core.min()) / 2 - 1)
            place, rim = np.round(vector / step) * step, round(profiles.rim / step) * step
            core = (
                np.maximum(2.0 ** np.round(np.log2(profiles.core)), design.instrument.psf.core)
                if size
                else profiles.core
            )
            foci[place.tobytes(), rim, core.tobytes()] = Focus(place, core, rim, 0.0, _FINENESS)
        if self._cells is None or self._cells[0] != foci.keys():
            self._cells = set(foci), CellDesign(design, list(foci.values()))
        return self._cells[1]
