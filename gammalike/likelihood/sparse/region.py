"""Some cells of the sky as a dataset, which fits take like any other."""

import numpy as np

from gammalike.likelihood.bins import Bins, Rows
from gammalike.likelihood.component import Component
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.instrument import Instrument
from gammalike.likelihood.pixel_integrals import Pixels
from gammalike.likelihood.sparse.all_sky import AllSky, bin_orders
from gammalike.likelihood.sparse.pixels import CELL_ORDER, PHOTON_ORDER, centres_of, grid_of, parents, pixel_area
from gammalike.sky.directions import to_lonlat
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array


class PhotonBins(Bins):
    """Each plane has its own size of pixel. They are so small that a square of the same area stands for each."""

    def __init__(self, sky: AllSky, cells: Array, instrument: Instrument) -> None:
        starts = sky.cell_starts
        chosen = np.concatenate([np.arange(starts[cell], starts[cell + 1]) for cell in cells])
        planes = sky.planes[chosen].astype(np.int64)
        orders = bin_orders(instrument)
        grades = sky.grades[chosen].astype(np.int64)
        codes = planes << 40 | parents(sky.pixels[chosen], PHOTON_ORDER, orders[planes]) << 4 | grades
        codes, first, counts = np.unique(codes, return_index=True, return_counts=True)
        plane = planes[first]
        self.instrument, self.pixel = instrument, codes >> 4 & (1 << 36) - 1
        self.areas = pixel_area(orders[plane])
        geometry = _squares(centres_of(orders[plane], self.pixel), self.areas)
        self._shared = pixels = Pixels(geometry, np.zeros((1, 1, 3)), np.arange(len(codes), dtype=np.uint32), True)
        Rows.__init__(self, pixels, plane, counts.astype(float), instrument.plane_count)
        self.sum_weight, self.crowded = np.zeros(self.size), np.zeros(instrument.plane_count, bool)
        self.edges = [view.edges for view in instrument.views]
        # The likelihood does not mind that each bin is divided by the gamma rays' share of its grade. Sources then
        # need not know of grades.
        kinds, places = (self.plane, grades[first]), sky.pixels[chosen[first]]
        self._backgrounds = {
            name: (self.areas * one.density(self.plane, places) * (one.mix / sky.gamma_mix)[kinds], one.totals(cells))
            for name, one in sky.diffuse.items()
        }

    @property
    def z_codes(self) -> Array:
        return self.pixel

    def background(self, name: str) -> tuple[Array, Array]:
        return self._backgrounds[name]

    def describe(self, index: int) -> str:
        ra, dec = to_lonlat(self.pixels.geometry[:3, index])
        return f"plane {self.plane[index]} at ra {ra:.3f}°, dec {dec:.3f}°"


def _squares(centres: Array, areas: Array) -> Array:
    """As `pixel_geometry`."""
    east = np.cross([0.0, 0.0, 1.0], centres) + np.array([1e-12, 0, 0])
    east *= (np.sqrt(areas) / np.linalg.norm(east, axis=1))[:, None]
    rows = [
        *centres.T,
        *east.T,
        *np.cross(centres, east).T,
        areas,
        areas / 6,
        areas**2 / 90,
        areas,
        0 * areas,
        0 * areas,
    ]
    return np.array(rows)


class Region(Dataset):
    """Its components hold the response alone. The photons are in its bins."""

    sky: AllSky
    bins: PhotonBins

    def __init__(self, sky: AllSky, cells: Array) -> None:
        grid = grid_of(CELL_ORDER, cells)
        components = tuple(
            Component(
                SkyMap(np.zeros((len(one.energy_edges) - 1, grid.size), np.int8), grid, one.energy_edges),
                exposure=one.exposure,
                psf=one.psf,
                dispersion=one.dispersion,
            )
            for one in sky.components
        )
        instrument = Instrument(components, like=sky.instrument)
        bins = PhotonBins(sky, cells, instrument)
        vars(self).update(
            components=components,
            instrument=instrument,
            catalogues=(),
            recipes=(),
            sky=sky,
            bins=bins,
            systematics=False,
        )

    @property
    def background_names(self) -> list[str]:
        return list(self.sky.diffuse)
