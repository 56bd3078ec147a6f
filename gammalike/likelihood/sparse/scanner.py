"""TS maps from the few photons near each position, with the rest of the model held fixed."""

import math
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.instrument import Instrument
from gammalike.likelihood.maps.amplitude import exact_amplitude
from gammalike.likelihood.maps.probe import Absorption, Null, Probe
from gammalike.likelihood.maps.sweep import AMPLITUDE, EVIDENCE, TS
from gammalike.likelihood.maps.targets import Nearby, Targets, nearby
from gammalike.likelihood.pixel_integrals import column_of, dot, plus, row_of
from gammalike.likelihood.sparse.pixels import CELL_ORDER, centres_of, children
from gammalike.likelihood.sparse.region import Region
from gammalike.models.spectra import Spectrum
from gammalike.parallel import inner, kernel
from gammalike.response.radial import NODES, X0, Profiles, line_at
from gammalike.sky.healpix_grid import healpy
from gammalike.sky.values import Array

CONTAINED = 0.98
"""The share of a test source's photons that the search looks at."""
_FIRST_BOUND = 7


class Stencil(NamedTuple):
    """A test source of one photon, cut in each plane where it holds `CONTAINED` of its image.

    Its spectrum is folded with the sky's mean exposure, so that the statistic is the same in every tile.
    """

    image: Profiles
    cuts: Array
    """(planes,): squared chords."""
    shares: Array
    """(planes,): the factor on the image."""
    inside: Array
    """(planes,): the photons within the cut."""
    norm: float

    @classmethod
    def of(cls, instrument: Instrument, profiles: Profiles, spectrum: Spectrum) -> Self:
        image, shares, norm = Probe.typical(instrument, profiles, spectrum)
        nodes = np.argmax(image.enclosed >= CONTAINED * image.enclosed[-1], axis=0)
        return cls(image, NODES[nodes], shares, shares * image.enclosed[nodes, np.arange(len(nodes))], norm)


@inner
def ratio_at(stencil: Stencil, plane: int, x: float, inverse: float) -> float:
    """The test source over a null of density 1 / `inverse`."""
    if x >= stencil.cuts[plane]:
        return 0.0
    return max(stencil.shares[plane] * line_at(stencil.image.lines, plane, x + X0)[0] * inverse, 0.0)


@inner
def best_ts(counts: Array, ratios: Array, total: float) -> tuple[float, float]:
    """TS and the source's photons."""
    photons, gain = exact_amplitude(counts, ratios, total)
    return 2 * gain, photons


class SparseScanner:
    """As `Scanner`, for a `Region`."""

    def __init__(self, data: Region, targets: Targets, profiles: Profiles) -> None:
        self.data, self.targets, self.profiles = data, targets, profiles

    def estimate(
        self, spectrum: Spectrum, null: Null, absorption: Absorption | None = None, *, rough: bool = False
    ) -> Array:
        assert not len(null.gradient), "Nothing is refitted in the map of a region."
        stencil, targets = Stencil.of(self.data.sky.instrument, self.profiles, spectrum), self.targets
        results = np.zeros((len(targets.pixels), EVIDENCE))
        codes = targets.grid.z_order[targets.pixels]
        results[:, TS], photons = _scan_pixels(self.data, stencil, null.inverse, codes, targets.vectors, 0.0)
        results[:, AMPLITUDE] = photons * stencil.norm
        return results

    def correct(
        self, spectrum: Spectrum, null: Null, results: Array, wanted: Array, absorption: Absorption | None = None
    ) -> None:
        """An estimate is exact already."""


def positive_ts(data: Region, stencil: Stencil, inverse: Array, cells: Array, order: int) -> tuple[Array, Array]:
    """The pixels of these cells where TS is above zero, and that TS. `inverse` is as in `Null`.

    A coarse pixel is divided only if TS would be positive with every photon moved towards its centre by its radius.
    """
    pixels, level = cells, CELL_ORDER
    for finer in (*range(_FIRST_BOUND, order), order):
        pixels, level = children(pixels, level, finer), finer
        slack = healpy().max_pixrad(1 << level) * (level < order)
        ts = _scan_pixels(data, stencil, inverse, pixels, centres_of(level, pixels), slack)[0]
        pixels, ts = pixels[ts > 0], ts[ts > 0]
    return pixels, ts


def _scan_pixels(data: Region, stencil: Stencil, inverse: Array, codes: Array, vectors: Array, slack: float) -> Array:
    bins, centres = data.bins, data.bins.pixels.geometry[:3]
    if not len(codes):
        return np.zeros((2, 0))
    near = nearby(vectors, 0, codes, centres, np.sqrt(stencil.cuts)[bins.plane] + slack)
    return _scan(vectors, near, stencil, centres, bins.plane, bins.counts, inverse * bins.areas, float(slack))


@kernel
def _scan(
    vectors: Array,
    near: Nearby,
    stencil: Stencil,
    centres: Array,
    planes: Array,
    counts: Array,
    inverse: Array,
    slack: float,
) -> Array:
    results, total = np.zeros((2, len(vectors))), stencil.inside.sum()
    weights, ratios = np.empty(len(planes) + 1), np.empty(len(planes) + 1)
    for block in range(len(near.blocks) - 1):
        items = near.items[near.starts[block] : near.starts[block + 1]]
        for target in range(near.blocks[block], near.blocks[block + 1] if len(items) else 0):
            size, position = 0, row_of(vectors, target)
            for k in range(len(items)):
                item = np.uint32(items[k])
                offset = plus(position, -1.0, column_of(centres, 0, item))
                x = max(math.sqrt(dot(offset, offset)) - slack, 0.0) ** 2 if slack else dot(offset, offset)
                weights[size], ratios[size] = counts[item], ratio_at(stencil, planes[item], x, inverse[item])
                size += ratios[size] > 0
            results[0, target], results[1, target] = best_ts(weights[:size], ratios[:size], total)
    return results
