"""How well a fitted model describes the counts, in energy and on the sky."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from astropy.table import Table
from scipy.special import xlogy

from gammalike.errors import InputError
from gammalike.fitting.mapper import check_indices, peaks, probe_spectrum, targets_in
from gammalike.fitting.problem import Problem
from gammalike.fitting.table import summary
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.instrument import View
from gammalike.likelihood.prediction import generator, predict, require_data_and_model
from gammalike.likelihood.sums import plane_totals
from gammalike.measure.flux_points import band_edges
from gammalike.measure.tables import StyledTable, styled
from gammalike.models.model import Model
from gammalike.parallel import serial_blas, thread_map
from gammalike.response.radial import NODES
from gammalike.significance.residuals import signed_sigma
from gammalike.significance.result import Significance
from gammalike.significance.tail import Tally
from gammalike.sky.directions import to_lonlat
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array
from gammalike.storage import Saved

# The shares of the PSF within a position's core and within its ring.
_APERTURES = (0.4, 0.75)
# The expected TS of the source for which the weights are best.
_STRENGTH = 9.0
_VALUES_AT_ONCE, _SIMULATIONS = 400_000, 10_000


@dataclass(frozen=True, eq=False, repr=False)
class Goodness(Saved, kind="goodness"):
    """The result of `goodness_of_fit`.

    Attributes
    ----------
    residuals
        At each pixel, the local significance of the excess (positive) or deficit in a region the size of the PSF.
    table
        The count spectrum: `counts`, the `model`'s, the `sigma` of their difference, and the `parts` of its emitters.
    spectrum_test
        The chance of so large a deviance in that spectrum.
    """

    residuals: SkyMap
    table: StyledTable
    spectrum_test: Significance
    model: Model

    pictured: ClassVar = True
    extensions: ClassVar = {"residuals": "RESIDUALS", "table": "COUNT_SPECTRUM"}

    def peaks(self, sigma: float = 3.0) -> Table:
        """The excesses and deficits beyond this significance, largest first."""
        grid, values = self.residuals.grid, self.residuals.data.ravel()
        pixels = peaks(grid, np.arange(grid.size), np.abs(values), sigma)
        return styled(
            dict(zip(("ra", "dec", "sigma"), (*to_lonlat(grid.centres[pixels]), values[pixels]), strict=True))
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the residual map. Returns the axes."""
        from gammalike.plots.measurements import draw_residuals

        return draw_residuals(self.residuals, ax)

    def plot_spectrum(self, ax: Any = None) -> Any:
        """Draw the count spectrum, with its residuals below. Returns the upper axes."""
        from gammalike.plots.measurements import draw_count_spectrum

        return draw_count_spectrum(self.table, self.model.names, ax)

    def __repr__(self) -> str:
        low, high = np.nanmin(self.residuals.data), np.nanmax(self.residuals.data)
        spectrum = summary(self.table, ["e_min", "e_max", "counts", "model", "sigma"])
        return (
            f"{spectrum}\nCount spectrum: {self.spectrum_test}\nResidual map: from {low:.1f}σ to "
            f"{high:.1f}σ, each local"
        )


@serial_blas
def goodness_of_fit(data: Dataset, model: Model, *, index: float = 2.0, seed: int | None = None) -> Goodness:
    """Fit a model, and compare it with the counts. With likelihood weights, both are weighted.

    The residual map is most sensitive to a point source of this `index`, and valid for any.
    """
    require_data_and_model(data, model)
    if not data.bins.counts.any():
        raise InputError("The data hold no photons to compare the model with.")
    problem, index, random = Problem(data), check_indices(index)[0], generator(seed)
    likelihood = problem.objective(best := problem.peak(model).model)
    likelihood.require_possible(likelihood.start)
    edges, centres = band_edges(data, None, 1e6), data.instrument.rule.centres
    to_bands = np.array([(centres > low) & (centres < high) for low, high in pairwise(edges)], float)
    parts = to_bands @ np.transpose([plane_totals(problem.design, [emitter]) for emitter in best])
    counts, means = to_bands @ np.bincount(data.bins.plane, data.bins.counts, len(centres)), parts.sum(axis=1)
    columns = {"e_min": edges[:-1], "e_max": edges[1:], "counts": counts, "model": means}
    table = styled(columns | {"sigma": signed_sigma(counts[None], means[None]), "parts": parts})
    return Goodness(residual_map(data, best, index), table, _deviance_test(counts, means, random), best)


def _deviance_test(counts: Array, means: Array, random: np.random.Generator) -> Significance:
    def deviance(drawn: Array) -> Array:
        return np.asarray(2 * (xlogy(drawn, drawn / np.maximum(means, 1e-300)) - drawn + means).sum(axis=-1))

    (tally := Tally()).add(deviance(random.poisson(means, (_SIMULATIONS, len(means)))))
    log_p, error, flags = tally.tail().chance(ts := float(deviance(counts)))
    reason = f"It is the deviance of {len(means)} energy bins. The simulations are not refitted, so p errs high."
    return Significance(ts, log_p, float(error), "simulation", reason, "local", flags, _SIMULATIONS)


def residual_map(data: Dataset, model: Model, index: float) -> SkyMap:
    """The counts in each plane's core and ring are added with weights that depend on the model alone."""
    instrument, targets = data.instrument, targets_in(data, None)
    photons = instrument.photons(probe_spectrum(data, index)(instrument.rule.energies))
    enclosed = instrument.psf.enclosed.reshape(len(NODES), instrument.plane_count, -1).mean(axis=2)
    apertures = [
        aperture
        for component, view, cube in zip(data.components, instrument.views, predict(data, model), strict=True)
        for aperture in _apertures(view, component.counts.data, cube.data, enclosed, photons / photons.sum())
    ]

    def sigmas(vectors: Array) -> Array:
        counts, means, signals = np.concatenate([aperture.sums(vectors) for aperture in apertures], axis=1)
        ratios, amplitude = np.divide(signals, means, np.zeros_like(means), where=means > 1e-30), np.ones(len(vectors))
        for _ in range(5):
            logs = np.log1p(amplitude * ratios)
            expected = 2 * (means * ((1 + amplitude * ratios) * logs - amplitude * ratios)).sum(axis=0)
            amplitude *= (_STRENGTH / np.maximum(expected, 1e-12)) ** 0.55
        return signed_sigma(counts, means, np.log1p(amplitude * ratios))

    pieces = math.ceil(len(targets.pixels) * 2 * instrument.plane_count / _VALUES_AT_ONCE)
    return targets.image(np.concatenate(list(thread_map(sigmas, np.array_split(targets.vectors, pieces)))))


class _Aperture:
    """Sums some planes round any position, over patches of pixels that are small beside the radii."""

    def __init__(self, view: View, cubes: Array, radii: tuple[float, float], signals: Array) -> None:
        """`cubes` is (3, planes, pixels): counts, means and solid angles. `signals` is (2, planes), per steradian."""
        from scipy.sparse import csr_array
        from scipy.spatial import KDTree

        level, used = (
            max(int(math.log2(math.degrees(radii[1]) / 3 / view.grid.pixel_size)), 0),
            np.flatnonzero(view.used),
        )
        patch = np.unique(view.grid.z_order[used] >> 2 * level, return_inverse=True)[1]
        merging = csr_array((np.ones(len(used)), (patch, used)), (patch.max() + 1, view.grid.size))
        centres = merging @ np.nan_to_num(view.grid.centres)
        self._tree = KDTree(centres / np.linalg.norm(centres, axis=1, keepdims=True))
        self._values, self._radii, self._signals = merging @ cubes.reshape(-1, view.grid.size).T, radii, signals

    def sums(self, vectors: Array) -> Array:
        """(3, the planes' cores and then their rings, positions): counts, means and the test source's photons."""
        from scipy.sparse import coo_array
        from scipy.spatial import KDTree

        pairs = KDTree(vectors).sparse_distance_matrix(self._tree, self._radii[1], output_type="ndarray")
        rows = pairs["i"] + len(vectors) * (pairs["v"] > self._radii[0])
        sums = coo_array((np.ones(len(rows)), (rows, pairs["j"])), (2 * len(vectors), self._tree.n)) @ self._values
        sums = sums.reshape(2, len(vectors), 3, -1).transpose(2, 0, 3, 1).copy()
        sums[2] *= self._signals[..., None]
        return np.asarray(sums.reshape(3, -1, len(vectors)))


def _apertures(view: View, counts: Array, means: Array, enclosed: Array, photons: Array) -> Iterator[_Aperture]:
    """One for each run of planes whose PSFs have about the same size."""
    shape, pixel = view.weights.shape, math.radians(view.grid.pixel_size)
    cubes = np.array([counts.reshape(shape), means.reshape(shape), np.broadcast_to(view.grid.solid_angles, shape)])
    enclosed, photons = enclosed[:, view.planes], photons[view.planes]
    widths = np.sqrt(NODES[[np.argmax(enclosed >= share * enclosed[-1], axis=0) for share in _APERTURES]])
    # Radii between those of the grid's own rings of pixels keep rounding from deciding what is inside.
    widths = np.maximum(widths, np.array([[0.75], [1.6]]) * pixel)
    steps = np.round(2 * np.log2(widths[1] / pixel))
    for step in np.unique(steps) if view.used.any() else ():
        planes = np.flatnonzero(steps == step)
        core, ring = widths[:, planes].mean(axis=1)
        inner, outer = (enclosed[np.searchsorted(NODES, min(radius**2, 4)), planes] for radius in (core, ring))
        signals = photons[planes] * np.array([inner / core**2, (outer - inner) / (ring**2 - core**2)]) / np.pi
        yield _Aperture(view, cubes[:, planes] * view.weights[planes], (core, ring), signals)
