"""Runs the far, near and exact sums of a map."""

import math

import numpy as np

from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.maps.block import EXACT, QUICK, Accuracy, Listed, close_ranges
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

_EXACT_PAIRS = 8e6


class Scanner:
    """Tries a test source of one shape at a set of positions, for any spectrum and null model."""

    def __init__(self, data: Dataset, targets: Targets, profiles: Profiles) -> None:
        self.instrument, self.bins, self.targets, self.profiles = (
            data.instrument,
            data.bins,
            targets,
            profiles,
        )
        bins, views = self.bins, self.instrument.views
        self._listed = Listed(bins.geometry, bins.corners, bins.plane, bins.counts, bins.sum_weight)
        self._fields: list[FarField] = []
        edge_count = sum(len(edges.ends) for edges in bins.edges)
        if len(targets.pixels) * (bins.size + 20 * edge_count) < _EXACT_PAIRS:
            return
        self._fields = [
            FarField(view, bins, span, profiles, targets)
            for view, span in zip(views, bins.spans, strict=True)
            if view.areas.any()
        ]
        self._cut = np.zeros(self.instrument.plane_count)
        for field in self._fields:
            self._cut[field.view.planes] = field.cut
        searches = [(bins.geometry[:3], np.sqrt(self._cut)[bins.plane])]
        for view, edges in zip(views, bins.edges, strict=True):
            lengths = np.linalg.norm(edges.ends[:, 0] - edges.ends[:, 1], axis=1)
            searches.append((edges.ends.mean(axis=1).T.copy(), math.sqrt(self._cut[view.planes].max()) + lengths))
        self._pieces = list(
            thread_map(lambda piece: [targets.nearby(piece, *search) for search in searches], targets.pieces())
        )

    def estimate(self, spectrum: Spectrum, null: Null, *, rough: bool = False) -> Array:
        """(positions, RESULT_COLUMNS), with amplitudes as the spectrum's normalisation. See `doubtful`.

        `rough` leaves out how the tails of a sharp image couple to the refitted parameters.
        """
        if not self._fields:
            return self.exact(spectrum, null, np.arange(len(self.targets.pixels)))
        probe = Probe.of(self.instrument, self.profiles, spectrum, self.targets)
        sums = np.zeros((len(self.targets.pixels), CROSS + len(null.gradient)), np.float32)
        averaged = pixel_averaged(probe.image, self.instrument.pixel_areas)
        smooth, cap = np.zeros_like(averaged), np.zeros((4, len(self._cut)))
        for field in self._fields:
            levels, cap[:, field.view.planes] = field.smooth_parts(averaged[field.view.planes])
            smooth[field.view.planes] = levels[:, 0]
            field.add_sums(levels, probe, null, sums, rough)
        split = Split(
            self._cut,
            cap,
            as_lines(averaged),
            self.instrument.pixel_areas,
            remainder(probe.image, smooth, self._cut),
        )
        return self._solve(self.targets, probe, null, split, sums, self._pieces, QUICK, rough)

    def exact(self, spectrum: Spectrum, null: Null, chosen: Array) -> Array:
        """As `estimate`, for the chosen positions, with every bin summed exactly."""
        targets = self.targets.subset(chosen)
        probe = Probe.of(self.instrument, self.profiles, spectrum, targets)
        sums = np.zeros((len(chosen), CROSS + len(null.gradient)), np.float32)
        sizes = self.bins.size, *(len(edges.ends) for edges in self.bins.edges)
        pieces = [[Nearby.everything(piece, size) for size in sizes] for piece in targets.pieces()]
        areas = self.instrument.pixel_areas
        split = Split.none(probe.image, pixel_averaged(probe.image, areas), areas)
        results = self._solve(targets, probe, null, split, sums, pieces, EXACT, False)
        results[:, DOUBT] = 0
        return results

    def correct(self, spectrum: Spectrum, null: Null, results: Array, wanted: Array) -> None:
        """Replace the wanted rows of an estimate with exact ones."""
        if wanted.any():
            results[wanted] = self.exact(spectrum, null, np.flatnonzero(wanted))

    def _solve(
        self,
        targets: Targets,
        probe: Probe,
        null: Null,
        split: Split,
        sums: Array,
        pieces: list[list[Nearby]],
        accuracy: Accuracy,
        rough: bool,
    ) -> Array:
        """Each piece lists the bins near its positions, then each component's edges."""
        linear, results = np.zeros(len(sums)), np.empty((len(sums), RESULT_COLUMNS))
        thirds = third_moments(null, self.bins.counts)
        ranges = close_ranges(self._listed, probe.image, split, accuracy)
        outlines = [
            Outline.of(view, edges, ~self.bins.crowded[view.planes], split.remainder)
            for view, edges in zip(self.instrument.views, self.bins.edges, strict=True)
        ]

        def solve(piece: list[Nearby]) -> None:
            for outline, homes, near in zip(outlines, targets.homes, piece[1:], strict=True):
                subtract_totals(targets.vectors, probe.photons, homes, outline, split.remainder, near, linear)
            sweep(
                targets.vectors,
                self._listed,
                piece[0],
                probe,
                split,
                null,
                thirds,
                sums,
                linear,
                ranges,
                accuracy,
                rough,
                results,
            )

        list(track(thread_map(solve, pieces), "Exact sums" if accuracy is EXACT else "TS map", len(pieces)))
        return results


def doubtful(results: Array) -> Array:
    """Which positions of an estimate need their exact sums."""
    return np.asarray(~(results[:, DOUBT] <= DOUBT_LIMIT) | np.isnan(results[:, TS]))
