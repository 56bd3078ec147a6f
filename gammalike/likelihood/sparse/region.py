"""Some cells of the sky as a dataset, which fits take like any other."""

import numpy as np

from gammalike.likelihood.bins import Bins
from gammalike.likelihood.component import Component
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.groups import Groups
from gammalike.likelihood.instrument import Instrument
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
        codes = planes << 40 | grades << 36 | parents(sky.pixels[chosen], PHOTON_ORDER, orders[planes])
        codes, first, counts = np.unique(codes, return_index=True, return_counts=True)
        self.plane, self.pixel, self.counts = planes[first], codes & (1 << 36) - 1, counts.astype(float)
        self.size, self.sum_weight = len(codes), np.zeros(len(codes))
        self.crowded, self.edges = np.zeros(instrument.plane_count, bool), [view.edges for view in instrument.views]
        self.starts = np.searchsorted(self.plane, np.arange(instrument.plane_count + 1))
        self.groups = Groups(np.arange(self.size), self.counts)
        self.areas = pixel_area(orders[self.plane])
        self.geometry = _squares(centres_of(orders[self.plane], self.pixel), self.areas)
        self.corners = np.zeros((self.size, 1, 3))
        # The likelihood does not mind that each bin is divided by the gamma rays' share of its grade. Sources then
        # need not know of grades.
        kinds, places = (self.plane, grades[first]), sky.pixels[chosen[first]]
        self._backgrounds = {
            name: (self.areas * one.density(self.plane, places) * (one.mix / sky.gamma_mix)[kinds], one.totals(cells))
            for name, one in sky.diffuse.items()
        }

    def background(self, name: str) -> tuple[Array, Array]:
        return self._backgrounds[name]

    def describe(self, index: int) -> str:
        ra, dec = to_lonlat(self.geometry[:3, index])
        return f"plane {self.plane[index]} at ra {ra:.3f}°, dec {dec:.3f}°"


def _squares(centres: Array, areas: Array) -> Array:
    """As `pixel_geometry`."""
    east = np.cross([0.0, 0.0, 1.0], centres) + np.array([1e-12, 0, 0])
    east *= (np.sqrt(areas) / np.linalg.norm(east, axis=1))[:, None]
    rows = [*centres.T, *east.T, *np.cross(centres, east).T, areas, areas / 6, areas**2 / 90, areas, 0 * areas]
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
        vars(self).update(components=components, instrument=instrument, catalogues=(), recipes=(), sky=sky, bins=bins)

    @property
    def background_names(self) -> list[str]:
        return list(self.sky.diffuse)
