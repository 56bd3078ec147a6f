"""Runs the far, near and exact sums of a map."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.maps.accuracy import EXACT, QUICK, Accuracy, cost, finer, is_sharp, lattice_spacing
from gammalike.likelihood.maps.block import Listed, close_ranges
from gammalike.likelihood.maps.farfield import CROSS, FarField
from gammalike.likelihood.maps.nuisance import third_moments
from gammalike.likelihood.maps.outline import Outline, subtract_totals
from gammalike.likelihood.maps.probe import Absorption, Null, Probe
from gammalike.likelihood.maps.split import Split, pixel_averaged, remainder
from gammalike.likelihood.maps.sweep import COMPLEMENT, DOUBT, EVIDENCE, NO_INTEGRALS, TS, Integrals, Trial, sweep
from gammalike.likelihood.maps.targets import Nearby, Targets
from gammalike.models.spectra import Spectrum
from gammalike.parallel import thread_map
from gammalike.progress import track
from gammalike.response.radial import NODES, Profiles, as_lines
from gammalike.sky.values import Array

DOUBT_LIMIT = 0.5
"""The share of the tolerance that a position's estimated error may use."""
# The cut in cores of a compact image; and the share of the lattice's error that tails which are left out may add.
_COMPACT, _LEFT_OUT = 4.0, 0.5


class Scanner:
    """Tries a test source of one shape at a set of positions, for any spectrum and null model."""

    def __init__(
        self,
        data: Dataset,
        targets: Targets,
        profiles: Profiles,
        choices: Sequence[Accuracy] = (QUICK,),
        parameters: int = 0,
        integrals: Integrals = NO_INTEGRALS,
    ) -> None:
        """It takes the cheapest of `choices` and exact sums, given so many refitted `parameters`."""
        self.data, self.targets, self.profiles, self.integrals = data, targets, profiles, integrals
        self.accuracy = accuracy = min([*choices, EXACT], key=partial(cost, data, profiles, targets, parameters))
        bins, views = data.bins, data.instrument.views
        self._listed = Listed(bins.pixels, bins.plane, bins.counts, bins.sum_weight)
        if accuracy is EXACT:
            sizes = bins.size, *(len(edges.ends) for edges in bins.edges)
            self._listing = iter([[Nearby.everything(piece, size) for size in sizes] for piece in targets.pieces(8)])
            return
        spacings = {
            view: lattice_spacing(view, bins, profiles, targets.grid, accuracy) for view in views if view.used_area
        }
        self._cut = np.zeros(data.instrument.plane_count)
        for view, spacing in spacings.items():
            radius = accuracy.cut_in_nodes * spacing
            self._cut[view.planes] = radius**2 * is_sharp(profiles, view, radius)
        searches = [(bins.centres, np.sqrt(self._cut)[bins.plane])]
        for view, edges in zip(views, bins.edges, strict=True):
            lengths = np.linalg.norm(edges.ends[:, 0] - edges.ends[:, 1], axis=1)
            searches.append((edges.ends.mean(axis=1).T.copy(), math.sqrt(self._cut[view.planes].max()) + lengths))
        # Other threads make these lists while this one goes on.
        pieces = targets.pieces(32 if accuracy is QUICK else 8)
        self._listing = thread_map(lambda piece: [targets.nearby(piece, *one) for one in searches], pieces)
        self._fields = [
            FarField(view, bins, profiles, targets, spacing, accuracy) for view, spacing in spacings.items()
        ]

    @cached_property
    def _pieces(self) -> list[list[Nearby]]:
        """For each piece of the positions: the bins near them, then each component's edges."""
        return list(self._listing)

    def estimate(
        self, spectrum: Spectrum, null: Null, absorption: Absorption | None = None, *, rough: bool = False
    ) -> Array:
        """The columns of `sweep` at each position, with amplitudes as the spectrum's normalisation. See `doubtful`.

        `rough` leaves out how the tails of a sharp image couple to the refitted parameters.
        """
        instrument, bins, targets = self.data.instrument, self.data.bins, self.targets
        probe = Probe.of(instrument, self.profiles, spectrum, targets)
        sums = np.zeros((len(targets.pixels), CROSS + len(null.gradient)), np.float32)
        split = self._split_and_sum(probe, null, sums, rough)
        linear, results = (
            np.zeros(len(sums)),
            np.empty((len(sums), EVIDENCE if self.integrals is NO_INTEGRALS else COMPLEMENT + 1)),
        )
        thirds, ranges = third_moments(null, bins.counts), close_ranges(self._listed, probe.image, split, self.accuracy)
        outlines = [
            Outline.of(view, edges, ~bins.crowded[view.planes], split.remainder)
            for view, edges in zip(instrument.views, bins.edges, strict=True)
        ]
        unit = probe.norm * spectrum.integral_gradient(*self.data.energy_range)[0]
        absorbed = absorption.of(probe, targets) if absorption else np.zeros(len(sums))
        trial = Trial(self._listed, probe, split, null, self.accuracy, sums, linear, self.integrals, unit, absorbed)

        def solve(piece: list[Nearby]) -> None:
            for outline, homes, near in zip(outlines, targets.homes, piece[1:], strict=True):
                subtract_totals(targets.vectors, probe.photons, homes, outline, split.remainder, near, linear)
            sweep(targets.vectors, piece[0], trial, thirds, ranges, results)

        list(track(thread_map(solve, self._pieces), "TS map", len(self._pieces)))
        if self.accuracy is EXACT:
            results[:, DOUBT] = 0
        return results

    def _split_and_sum(self, probe: Probe, null: Null, sums: Array, rough: bool) -> Split:
        """Add the image's smooth part to the far sums, and return what is left for the near ones."""
        areas = self.data.instrument.pixel_areas
        averaged = pixel_averaged(probe.image, areas)
        if self.accuracy is EXACT:
            return Split.none(probe.image, averaged, areas)
        smooth, cap = np.zeros_like(averaged), np.zeros((4, len(areas)))
        coupled = self._cut == 0 if rough else ~self._negligible_tails(probe)
        for field in self._fields:
            levels, cap[:, field.view.planes] = field.smooth_parts(averaged[field.view.planes])
            smooth[field.view.planes] = levels[:, 0]
            field.add_sums(levels, probe, null, sums, coupled[field.view.planes])
        return Split(
            self._cut, cap, as_lines(averaged.T.copy()), areas, remainder(probe.image, smooth, self._cut), coupled
        )

    def _negligible_tails(self, probe: Probe) -> Array:
        """The planes whose image is so compact that, all together, they have next to no photons beyond the cut."""
        enclosed, planes = probe.image.enclosed, np.arange(len(self._cut))
        beyond = probe.photons[len(probe.photons) // 2] * (
            enclosed[-1] - enclosed[np.searchsorted(NODES, self._cut), planes]
        )
        beyond[_COMPACT**2 * (probe.image.core + probe.image.rim**2) >= self._cut] = math.inf
        ranked, negligible = np.argsort(beyond), np.zeros(len(planes), bool)
        negligible[ranked] = beyond[ranked].cumsum() < _LEFT_OUT * self.accuracy.lattice_error
        return negligible

    def correct(
        self, spectrum: Spectrum, null: Null, results: Array, wanted: Array, absorption: Absorption | None = None
    ) -> None:
        """Do the wanted rows of an estimate again, in ever finer passes, until none is doubtful."""
        chosen, accuracy = np.flatnonzero(wanted), self.accuracy
        while len(chosen) and accuracy is not EXACT:
            scanner = Scanner(
                self.data,
                self.targets.subset(chosen),
                self.profiles,
                finer(accuracy),
                len(null.gradient),
                self.integrals,
            )
            results[chosen] = scanner.estimate(spectrum, null, absorption)
            chosen, accuracy = chosen[doubtful(results[chosen])], scanner.accuracy


def doubtful(results: Array) -> Array:
    """Which positions of an estimate need a finer pass."""
    return np.asarray(~(results[:, DOUBT] <= DOUBT_LIMIT) | np.isnan(results[:, TS]))
