"""Groups of neighbouring bins over which no emitter's share of the counts changes much."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.instrument import Instrument
from gammalike.sky.values import Array

# A group in which a background changes by more than this factor is left as single bins.
_SMOOTH = 2.0


class Groups(NamedTuple):
    middles: Array
    """The listed bin that stands for each group, in ascending order."""
    counts: Array

    @classmethod
    def of(
        cls, instrument: Instrument, plane: Array, pixel: Array, counts: Array, backgrounds: Iterable[Array]
    ) -> Self:
        """Of listed bins. A group is no wider than the core of its plane's PSF."""
        views = instrument.views
        sides = np.concatenate([np.full(view.plane_count, view.longest_side + 1e-30) for view in views])
        levels = np.log2(np.sqrt(instrument.psf.core) / sides).clip(0, 8).astype(np.int64)[plane]
        ends = np.searchsorted(plane, [view.planes.stop for view in views[:-1]])
        codes = np.concatenate([view.grid.z_order[own] for view, own in zip(views, np.split(pixel, ends), strict=True)])
        codes, within = np.divmod(codes.astype(np.int64), 4**levels)
        codes = codes * instrument.plane_count + plane
        # Along a Z-curve, the first pixel of a square's last quarter touches its centre.
        order = np.lexsort([np.abs(within - 0.75 * 4**levels), codes])
        first = np.diff(codes[order], prepend=-1) != 0
        starts, group = np.flatnonzero(first), first.cumsum() - 1
        for values in (one[order] for one in backgrounds):
            first |= (np.maximum.reduceat(values, starts) > _SMOOTH * np.minimum.reduceat(values, starts))[group]
        totals = np.zeros(len(plane))
        totals[order[first]] = np.add.reduceat(counts[order], np.flatnonzero(first))
        return cls(middles := np.flatnonzero(totals), totals[middles])
