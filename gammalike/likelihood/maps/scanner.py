"""Runs the far, near and exact sums of a map."""

import math

import numpy as np

from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.maps.accuracy import EXACT, QUICK, Accuracy, finer, lattice_spacing, sharp_bins
from gammalike.likelihood.maps.block import Listed, close_ranges
from gammalike.likelihood.maps.farfield import CROSS, FarField
from gammalike.likelihood.maps.nuisance import third_moments
from gammalike.likelihood.maps.outline import Outline, subtract_totals
from gammalike.likelihood.maps.probe import Null, Probe
from gammalike.likelihood.maps.split import Split, pixel_averaged, remainder
from gammalike.likelihood.maps.sweep import DOUBT, RESULT_COLUMNS, TS, sweep
from gammalike.likelihood.maps.targets import Nearby, Targets
from gammalike.models.spectra import Spectrum
from gammalike.parallel import thread_map
from gammalike.progress import track
from gammalike.response.radial import Profiles, as_lines
from gammalike.sky.values import Array

DOUBT_LIMIT = 0.5
"""The share of the tolerance that a position's estimated error may use."""

# The cost of a lattice, in sums over one bin at one position: once, and for each bin.
_LATTICE_COST, _LATTICE_COST_PER_BIN = 8e6, 40


class Scanner:
    """Tries a test source of one shape at a set of positions, for any spectrum and null model."""

    def __init__(self, data: Dataset, targets: Targets, profiles: Profiles, accuracy: Accuracy = QUICK) -> None:
        """Every bin is summed exactly where that is no slower than the accuracy asked for."""
        self.data, self.targets, self.profiles, self.accuracy = data, targets, profiles, accuracy
        bins, views = data.bins, data.instrument.views
        self._listed = Listed(bins.geometry, bins.corners, bins.plane, bins.counts, bins.sum_weight)
        self._fields = [] if accuracy is EXACT else self._lattices()
        if not self._fields:
            sizes = bins.size, *(len(edges.ends) for edges in bins.edges)
            self.accuracy = EXACT
            self._pieces = [[Nearby.everything(piece, size) for size in sizes] for piece in targets.pieces()]
            return
        self._cut = np.zeros(data.instrument.plane_count)
        for field in self._fields:
            self._cut[field.view.planes] = field.cut
        searches = [(bins.geometry[:3], np.sqrt(self._cut)[bins.plane])]
        for view, edges in zip(views, bins.edges, strict=True):
            lengths = np.linalg.norm(edges.ends[:, 0] - edges.ends[:, 1], axis=1)
            searches.append((edges.ends.mean(axis=1).T.copy(), math.sqrt(self._cut[view.planes].max()) + lengths))
        # For each piece of the positions: the bins near them, then each component's edges.
        self._pieces = list(
            thread_map(lambda piece: [targets.nearby(piece, *one) for one in searches], targets.pieces())
        )

    def _lattices(self) -> list[FarField]:
        bins, views = self.data.bins, [view for view in self.data.instrument.views if view.areas.any()]
        spacings = [lattice_spacing(view, bins, self.profiles, self.targets.grid, self.accuracy) for view in views]
        saved = bins.size + 20.0 * sum(len(edges.ends) for edges in bins.edges)
        for view, spacing in zip(views, spacings, strict=True):
            cut = self.accuracy.cut_in_nodes * spacing
            if cut > 1.2:
                return []
            saved -= sharp_bins(view, bins, self.profiles, cut) * min(
                4 * cut**2 / (view.grid.solid_angles @ view.used), 1
            )
        if not _worth_a_lattice(saved * len(self.targets.pixels), bins.size, self.accuracy):
            return []
        pairs = zip(views, spacings, strict=True)
        return [FarField(view, bins, self.profiles, self.targets, spacing, self.accuracy) for view, spacing in pairs]

    def estimate(self, spectrum: Spectrum, null: Null, *, rough: bool = False) -> Array:
        """(positions, RESULT_COLUMNS), with amplitudes as the spectrum's normalisation. See `doubtful`.

        `rough` leaves out how the tails of a sharp image couple to the refitted parameters.
        """
        instrument, bins, targets = self.data.instrument, self.data.bins, self.targets
        probe = Probe.of(instrument, self.profiles, spectrum, targets)
        sums = np.zeros((len(targets.pixels), CROSS + len(null.gradient)), np.float32)
        split = self._split_and_sum(probe, null, sums, rough)
        linear, results = np.zeros(len(sums)), np.empty((len(sums), RESULT_COLUMNS))
        thirds, ranges = third_moments(null, bins.counts), close_ranges(self._listed, probe.image, split, self.accuracy)
        outlines = [
            Outline.of(view, edges, ~bins.crowded[view.planes], split.remainder)
            for view, edges in zip(instrument.views, bins.edges, strict=True)
        ]
        settings = probe, split, null, thirds, sums, linear, ranges, self.accuracy, rough

        def solve(piece: list[Nearby]) -> None:
            for outline, homes, near in zip(outlines, targets.homes, piece[1:], strict=True):
                subtract_totals(targets.vectors, probe.photons, homes, outline, split.remainder, near, linear)
            sweep(targets.vectors, self._listed, piece[0], *settings, results)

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
        for field in self._fields:
            levels, cap[:, field.view.planes] = field.smooth_parts(averaged[field.view.planes])
            smooth[field.view.planes] = levels[:, 0]
            field.add_sums(levels, probe, null, sums, rough)
        return Split(self._cut, cap, as_lines(averaged), areas, remainder(probe.image, smooth, self._cut))

    def correct(self, spectrum: Spectrum, null: Null, results: Array, wanted: Array) -> None:
        """Do the wanted rows of an estimate again, in ever finer passes, until none is doubtful."""
        chosen, accuracy = np.flatnonzero(wanted), self.accuracy
        while len(chosen) and accuracy is not EXACT:
            scanner = Scanner(self.data, self.targets.subset(chosen), self.profiles, finer(accuracy))
            results[chosen] = scanner.estimate(spectrum, null)
            chosen, accuracy = chosen[doubtful(results[chosen])], scanner.accuracy


def _worth_a_lattice(saved_sums: float, bins: int, accuracy: Accuracy) -> bool:
    return saved_sums > (_LATTICE_COST + _LATTICE_COST_PER_BIN * bins) * (1 if accuracy is QUICK else 2)


def doubtful(results: Array) -> Array:
    """Which positions of an estimate need a finer pass."""
    return np.asarray(~(results[:, DOUBT] <= DOUBT_LIMIT) | np.isnan(results[:, TS]))
