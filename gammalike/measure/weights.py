"""Likelihood weights that allow for a systematic error in the diffuse model, as gtwtsmap makes them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError
from gammalike.fitting.table import summary
from gammalike.likelihood.component import Component
from gammalike.likelihood.dataset import Dataset
from gammalike.measure.tables import styled
from gammalike.parallel import serial_blas, thread_map
from gammalike.response.convolution import regions
from gammalike.response.radial import tabulate
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array, probability
from gammalike.storage import Saved


@dataclass(frozen=True, eq=False, repr=False)
class Weights(Saved, kind="weights"):
    """The result of `likelihood_weights`. `data` is the dataset with them."""

    data: Dataset
    systematic: float

    extensions: ClassVar = {"table": "SUMMARY", "data": ""}

    @property
    def maps(self) -> list[SkyMap]:
        """A cube for each component."""
        return [one.counts.with_data(one.weights) for one in self.data.components]

    @property
    def table(self) -> Table:
        """The lowest and the median weight in each energy bin of each component."""
        rows = [
            {"component": number, "e_min": low, "e_max": high, "lowest": plane.min(), "median": np.median(plane)}
            for number, (one, cube) in enumerate(zip(self.data.components, self.maps, strict=True))
            for low, high, plane in zip(one.energy_edges, one.energy_edges[1:], cube.data, strict=False)
        ]
        return styled(rows)

    def plot(self, ax: Any = None) -> Any:
        """Draw the weights against energy. Returns the axes."""
        from gammalike.plots.measurements import draw_weights

        return draw_weights(self.table, self.systematic, ax)

    def __repr__(self) -> str:
        return (
            f"Weights for a systematic error of {100 * self.systematic:g}%\n{summary(self.table, self.table.colnames)}"
        )


@serial_blas
def likelihood_weights(data: Dataset, systematic: float = 0.03) -> Weights:
    """Weights that keep a bin's statistical error from falling below this share of the counts under the PSF.

    They replace any that the data have, except that a weight of 0 still masks its bin.
    """
    if not isinstance(data, Dataset):
        raise InputError(f"Expected a Dataset, not {type(data).__name__}.")
    square = (systematic := probability(systematic, "systematic")) ** 2
    backgrounds, weighted = [_effective_background(one) for one in data.components], []
    for component, own in zip(data.components, backgrounds, strict=True):
        every = np.array(
            [_sampled(other, cube, component) for other, cube in zip(data.components, backgrounds, strict=True)]
        )
        least = np.minimum(every.min(axis=0), own)
        # The same systematic error is in all components, so their information does not add up.
        share = (1 + square * least) / (1 + square * least * np.maximum(((least / every) ** 2).sum(axis=0), 1))
        weights = (share / (1 + square * own)).reshape(component.counts.data.shape)
        weighted.append(
            component.with_options(weights=weights * (1 if component.weights is None else component.weights > 0))
        )
    options: dict[str, Any] = {"catalogues": data.catalogues, "recipes": data.recipes, "systematics": data.systematics}
    return Weights(Dataset(weighted, **options), systematic)


def _effective_background(component: Component) -> Array:
    """(planes, pixels): the counts convolved with PSF(r) / PSF(0), summed from half of each plane's energy upwards."""
    grid, edges = component.grid, component.energy_edges
    centres, counts = np.sqrt(edges[1:] * edges[:-1]), component.counts.data.reshape(len(edges) - 1, -1)
    psf, under = tabulate([component.psf] * len(centres), centres[:, None]), np.zeros(counts.shape)
    intensity = np.pad(counts / np.where(grid.on_sky, grid.solid_angles, np.inf), ((0, 0), (0, 1)))
    for pixels, lattices in regions(grid, grid.pixel_size):
        pairs = [(lattice, _sampler(grid, lattice)) for lattice in lattices]

        def spread(plane: int, pairs: list[Any] = pairs) -> Any:
            return sum(
                one.spread(one.transform(sample(intensity[plane])), psf.enclosed[:, plane]) for one, sample in pairs
            )

        under[:, pixels] = list(thread_map(spread, range(len(centres))))
    return np.maximum((centres >= centres[:, None] / 2) @ (under.clip(0) / psf.density.max(axis=0)[:, None]), 1e-9)


def _sampler(grid: Any, lattice: Any) -> Any:
    """From values in the pixels, and a last one for outside, to a lattice's nodes, keeping their integral."""
    if lattice.spacing < grid.pixel_size:
        homes = grid.locate(lattice.vectors)
        return lambda values: values[homes]
    from scipy.spatial import KDTree

    pixels = np.flatnonzero(grid.on_sky)
    distances, nodes = KDTree(lattice.vectors).query(grid.centres[pixels])
    shares = grid.solid_angles[pixels] / (step := np.radians(lattice.spacing)) ** 2 * (distances < step)
    return lambda values: np.bincount(nodes, values[pixels] * shares, len(lattice.vectors))


def _sampled(source: Component, cube: Array, component: Component) -> Array:
    """At another component's bins; infinite where it has none."""
    edges, grid = component.energy_edges, component.grid
    planes = np.searchsorted(source.energy_edges, np.sqrt(edges[1:] * edges[:-1])) - 1
    pixels = np.arange(grid.size) if grid == source.grid else source.grid.locate(np.nan_to_num(grid.centres, nan=1.0))
    return np.asarray(np.pad(cube, (0, 1), constant_values=np.inf)[np.ix_(planes, pixels)])
