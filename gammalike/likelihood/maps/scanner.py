"""Runs the far, near and exact sums of a map."""

import math
from collections.abc import Callable

import numpy as np

from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.maps.farfield import MOMENTS, FarField
from gammalike.likelihood.maps.nuisance import third_moments
from gammalike.likelihood.maps.outline import subtract_totals
from gammalike.likelihood.maps.probe import Null, Probe
from gammalike.likelihood.maps.split import Split, remainder
from gammalike.likelihood.maps.sweep import AMPLITUDE, DOUBT, ERROR, RESULT_COLUMNS, TS, Listed, sweep
from gammalike.likelihood.maps.targets import Nearby, Targets
from gammalike.models.spectra import Spectrum
from gammalike.parallel import thread_count, thread_map
from gammalike.progress import track
from gammalike.response.radial import NODES, Profiles
from gammalike.sky.values import Array

DOUBT_LIMIT = 0.5
"""The share of the tolerance that a position's estimated error may use."""

_EXACT_PAIRS = 1e6


class Scanner:
    """Tries a test source of one shape at a set of positions, for any spectrum and null model."""

    def __init__(self, data: Dataset, targets: Targets, profiles: Profiles) -> None:
        self.instrument, self.bins, self.targets, self.profiles = data.instrument, data.bins, targets, profiles
        bins, views = self.bins, self.instrument.views
        self._listed = Listed(bins.geometry, bins.corners, bins.plane, bins.counts, bins.sum_weight)
        self._fields: list[FarField] = []
        edges = sum(len(edges.ends) for edges in bins.edges)
        if len(targets.pixels) * (bins.size + 20 * edges) < _EXACT_PAIRS:
            return
        self._fields = [
            FarField(view, bins, span, profiles, targets) for view, span in zip(views, bins.spans, strict=True) if view.areas.any()
        ]
        self._cut = np.zeros(self.instrument.plane_count)
        for field in self._fields:
            self._cut[field.view.planes] = field.cut
        self._near_bins = targets.nearby(bins.geometry[:3], np.where(self._cut > 0, np.sqrt(self._cut), -1)[bins.plane])
        self._near_edges = [
            targets.nearby(
                np.ascontiguousarray(edges.ends.mean(axis=1).T),
                math.sqrt(self._cut[view.planes].max()) + np.linalg.norm(edges.ends[:, 0] - edges.ends[:, 1], axis=1),
            )
            for view, edges in zip(views, bins.edges, strict=True)
        ]

    def estimate(self, spectrum: Spectrum, null: Null) -> Array:
        """(positions, RESULT_COLUMNS), with amplitudes as the spectrum's normalisation. See `doubtful`."""
        if not self._fields:
            return self.exact(spectrum, null, np.arange(len(self.targets.pixels)))
        probe = Probe.of(self.instrument, self.profiles, spectrum, self.targets)
        sums = np.zeros((len(self.targets.pixels), MOMENTS + len(null.gradient)), np.float32)
        smooth, cap = np.zeros((len(self._cut), len(NODES))), np.zeros((4, len(self._cut)))
        for field in self._fields:
            levels, cap[:, field.view.planes] = field.smooth_parts(probe.image)
            smooth[field.view.planes] = levels[:, 0]
            field.add_sums(levels, probe, null, sums)
        split = Split(self._cut, cap, remainder(probe.image, smooth, self._cut))
        return self._solve(self.targets, probe, null, split, sums, self._near_bins, self._near_edges, exact=False)

    def exact(self, spectrum: Spectrum, null: Null, chosen: Array) -> Array:
        """As `estimate`, for the chosen positions, with every bin summed exactly."""
        targets = self.targets.subset(chosen)
        probe = Probe.of(self.instrument, self.profiles, spectrum, targets)
        sums = np.zeros((len(chosen), MOMENTS + len(null.gradient)), np.float32)
        near_bins, *near_edges = (
            Nearby.everything(len(chosen), items) for items in (self.bins.size, *(len(e.ends) for e in self.bins.edges))
        )
        results = self._solve(targets, probe, null, Split.none(probe.image), sums, near_bins, near_edges, exact=True)
        results[:, DOUBT] = 0
        return results

    def _solve(
        self,
        targets: Targets,
        probe: Probe,
        null: Null,
        split: Split,
        sums: Array,
        near_bins: Nearby,
        near_edges: list[Nearby],
        *,
        exact: bool,
    ) -> Array:
        count = len(targets.pixels)
        linear, results = np.zeros(count), np.empty((count, RESULT_COLUMNS))
        thirds = third_moments(null, self.bins.counts)
        outlines = []
        for view, edges, homes, near in zip(self.instrument.views, self.bins.edges, targets.homes, near_edges, strict=True):
            photons = probe.photons[:, view.planes] * ~self.bins.crowded[view.planes]
            reach = _reach(split.remainder.enclosed[:, view.planes][:, ~self.bins.crowded[view.planes]])
            outlines.append((photons, homes, view.distinct_weights, edges, near, split.remainder, view.planes.start, reach))

        def solve(first: int, last: int) -> None:
            for photons, homes, weights, edges, near, *rest in outlines:
                subtract_totals(targets.vectors, photons, homes, weights, edges, near.part(first, last), *rest, linear)
            near = near_bins.part(first, last)
            sweep(targets.vectors, self._listed, near, probe, split, null, thirds, sums, linear, exact, results)

        _in_pieces(solve, near_bins, "Exact sums" if exact else "TS map")
        results[:, [AMPLITUDE, ERROR]] *= probe.norm
        return results


def doubtful(results: Array) -> Array:
    """Which positions of an estimate need their exact sums."""
    return np.asarray(~(results[:, DOUBT] <= DOUBT_LIMIT) | np.isnan(results[:, TS]))


def _reach(enclosed: Array) -> float:
    """The distance beyond which these profiles hold next to nothing."""
    outside = np.flatnonzero((np.abs(enclosed[-1] - enclosed) > 2e-5).any(axis=1))
    return min(math.sqrt(NODES[outside[-1] + 1]), 1.99) if len(outside) else 0.0


def _in_pieces(solve: Callable[[int, int], None], near: Nearby, label: str) -> None:
    """Run `solve` on ranges of positions, enough of them to keep every thread busy."""
    count = near.blocks[-1]
    pieces = min(8 * thread_count(), -(-count // 8))
    cuts = np.linspace(0, count, pieces + 1).astype(int).tolist()
    list(track(thread_map(lambda i: solve(cuts[i], cuts[i + 1]), range(pieces)), label, pieces))
