"""How long each direction was watched at each inclination: the Fermitools' livetime cube, for a part of the sky."""

import math
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.parallel import kernel, thread_map
from gammalike.sky.healpix_grid import HealpixGrid
from gammalike.sky.values import Array, require_non_negative
from gammalike.storage import open_fits

LEAST_COSINE = 0.2
"""The LAT has no effective area at greater inclinations."""
LIVETIME_CUBE = "a livetime cube from gtltcube"
_BLOCK = 64


class Pointings(NamedTuple):
    """Rows of a spacecraft file."""

    boresights: Array
    zeniths: Array
    seconds: Array
    """(rows, 2): the livetime, and the same times the share of the row that was live."""


class Livetime(NamedTuple):
    grid: HealpixGrid
    seconds: Array
    """(pixels, inclination bins, 2), as in `Pointings`. The bins are even in √(1 − cos θ)."""
    by_azimuth: Array | None = None
    """(bins of φ folded into 45°, and then as `seconds`), if they are known."""

    @classmethod
    def empty(cls, grid: HealpixGrid, bins: int = 40) -> Self:
        return cls(grid, np.zeros((grid.size, bins, 2)))

    @property
    def cosines(self) -> Array:
        """Where the response is taken for each inclination bin."""
        return np.asarray(1 - ((np.arange(self.seconds.shape[1]) + 0.5) / self.seconds.shape[1]) ** 2)

    def add(self, rows: Pointings, zmax: float) -> None:
        """Count the time for which each pixel's centre was within `zmax` of the zenith."""
        least, centres = math.cos(math.radians(zmax)) if zmax < 180 else -2.0, self.grid.centres

        def add_block(first: int) -> None:
            _accumulate(centres[first : first + _BLOCK].T.copy(), rows, least, self.seconds[first : first + _BLOCK])

        list(thread_map(add_block, range(0, self.grid.size, _BLOCK)))

    def at(self, vector: Array) -> Array:
        """(inclination bins, 2), or the field's mean if that direction was never in view."""
        pixels, weights = self.grid.interpolation(vector[None])
        own = np.tensordot(weights[0], self.seconds[pixels[0]], 1)
        return np.asarray(own if own[self.cosines > LEAST_COSINE].any() else self.seconds.mean(axis=0))


@kernel
def _accumulate(centres: Array, rows: Pointings, least_zenith: float, seconds: Array) -> None:
    """`centres` is (3, pixels). They lie close together, so that most rows can be passed over for all at once."""
    size, bins = centres.shape[1], seconds.shape[1]
    x, y, z = centres[0], centres[1], centres[2]
    middle_x, middle_y, middle_z, reach = x.mean(), y.mean(), z.mean(), 0.0
    for i in range(size):
        reach = max(reach, math.sqrt((x[i] - middle_x) ** 2 + (y[i] - middle_y) ** 2 + (z[i] - middle_z) ** 2))
    # The last bin of each pixel takes the time for which it was out of view.
    places, totals = np.empty(size, np.uint32), np.zeros(size * (bins + 1) * 2)
    for row in range(len(rows.seconds)):
        a, b, c = rows.boresights[row, 0], rows.boresights[row, 1], rows.boresights[row, 2]
        u, v, w = rows.zeniths[row, 0], rows.zeniths[row, 1], rows.zeniths[row, 2]
        if (
            a * middle_x + b * middle_y + c * middle_z + reach < 0.8 * LEAST_COSINE
            or u * middle_x + v * middle_y + w * middle_z + reach < least_zenith
        ):
            continue
        for i in range(size):
            inclination = min(math.sqrt(max(1 - (a * x[i] + b * y[i] + c * z[i]), 0.0)), 1.0) * bins
            in_view = u * x[i] + v * y[i] + w * z[i] > least_zenith
            places[i] = 2 * (np.int32(inclination if in_view else bins) + np.int32(i * (bins + 1)))
        live, weighted = rows.seconds[row, 0], rows.seconds[row, 1]
        for place in places:
            totals[place] += live
            totals[place + np.uint32(1)] += weighted
    for i in range(size):
        for j in range(bins):
            for k in range(2):
                seconds[i, j, k] += totals[2 * (i * (bins + 1) + j) + k]


def livetime_grid(ra: float, dec: float, radius: float, pixel_size: float = 1.0) -> HealpixGrid:
    """The pixels of gtltcube's grid that a circle needs."""
    nside = min(2 ** max(math.ceil(math.log2(math.sqrt(41252 / 12) / pixel_size)), 0), 512)
    return HealpixGrid.around((ra, dec), min(radius + 2 * 60 / nside, 180), nside, nested=True)


def read_livetime_cube(path: Path, ra: float, dec: float, radius: float) -> Livetime:
    """The part of a gtltcube file that a circle needs."""
    with open_fits(path, LIVETIME_CUBE) as hdus:
        header = hdus["EXPOSURE"].header
        bins, nested = header["NBRBINS"], header["ORDERING"].upper().startswith("NEST")
        if (
            header.get("COSMIN", 0) != 0
            or "SQRT" not in header.get("THETABIN", "SQRT")
            or header.get("COORDSYS", "EQU") not in ("EQU", "CEL")
        ):
            raise InputError(
                "only equatorial cubes with the usual inclination bins, over the whole hemisphere, are read."
            )
        grid = HealpixGrid.around((ra, dec), min(radius + 120 / header["NSIDE"], 180), header["NSIDE"], nested=nested)
        both = np.stack(
            [hdus[name].data["COSBINS"][grid.pixels] for name in ("EXPOSURE", "WEIGHTED_EXPOSURE")], axis=-1
        )
        require_non_negative(both, "The livetime")
        blocks = both.astype(float).reshape(grid.size, -1, bins, 2).swapaxes(0, 1)
        return Livetime(grid, blocks[0], blocks[1:] if len(blocks) > 2 else None)
