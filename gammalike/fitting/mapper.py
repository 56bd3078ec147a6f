"""Makes TS maps of one field, for any model and set of test indices."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.fitting.newton import FINEST, maximise
from gammalike.fitting.refit import Refitter
from gammalike.fitting.statistic import TS_STATISTIC, Statistic
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.probe import Absorption, Null
from gammalike.likelihood.maps.scanner import DOUBT_LIMIT, Scanner, doubtful
from gammalike.likelihood.maps.sweep import AMPLITUDE, BEND, DOUBT, ERROR, EVIDENCE, SHARED, TS
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.quadratic import bounded_step
from gammalike.likelihood.sparse.all_sky import AllSky
from gammalike.likelihood.sparse.region import Region
from gammalike.likelihood.sparse.scanner import SparseScanner
from gammalike.likelihood.sums import photons_of
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import Disk, Gaussian, Point, Shape
from gammalike.models.sources import Source
from gammalike.models.spectra import PowerLaw
from gammalike.parallel import tracked_map
from gammalike.progress import track
from gammalike.sky.directions import as_radec, separation, to_lonlat, to_vector
from gammalike.sky.grid import Grid
from gammalike.sky.values import Array, in_unit, positive

REFITS = ("none", "norms", "all")

POINT = Point(0, 0)

_ENTANGLED = 0.25
# With a diffuse error, so many peaks above this TS are refitted.
_MOST_PEAKS, _REFITTED_PEAK = 30, 16.0


def check_refit(refit: str) -> str:
    if refit not in REFITS:
        raise unknown("refit mode", refit, REFITS)
    return refit


def check_indices(index: Any) -> tuple[float, ...]:
    indices = np.atleast_1d(in_unit(index, "", "index"))
    if indices.ndim > 1 or not indices.size or not (np.abs(indices) <= 20).all():
        raise InputError(f"index must be a number between -20 and 20, or a list of them, not {index}.")
    return tuple(dict.fromkeys(indices.tolist()))


def probe_shape(disk: Any, gaussian: Any) -> Shape:
    """A point, unless a disk's radius or a Gaussian's sigma is given."""
    if disk is not None and gaussian is not None:
        raise InputError("Give disk or gaussian, not both.")
    if disk is not None:
        return Disk(0, 0, radius=positive(disk, "deg", "disk"))
    return POINT if gaussian is None else Gaussian(0, 0, sigma=positive(gaussian, "deg", "gaussian"))


def shape_text(shape: Shape) -> str:
    """Empty for a point."""
    return "".join(f"{type(shape).__name__} of {key} {one.value:g}°" for key, one in list(shape.parameters.items())[2:])


def search_grid(data: Dataset) -> Grid:
    """The components' finest grid, grown to cover them all."""
    views = sorted(data.instrument.views, key=lambda view: round(view.grid.pixel_size, 6))
    grid = views[0].grid
    for view in views[1:]:
        if view.grid != views[0].grid:
            grid = grid.covering(view.grid.centres[view.used])
    return grid


def targets_in(data: Dataset, region: Any, grid: Grid | None = None) -> Targets:
    """The pixel centres in a region: None for all, (centre, radius), or a boolean map."""
    grid = grid or search_grid(data)
    if region is None:
        wanted = np.ones(grid.size, bool)
    elif isinstance(region, tuple | list) and len(region) == 2:
        centre = to_vector(*as_radec(region[0], "the region's centre"))
        radius = min(positive(region[1], "deg", "the region's radius"), 180)
        wanted = grid.centres @ centre >= math.cos(math.radians(radius))
        home = grid.locate(centre[None])
        wanted[home[home >= 0]] = True
    elif np.shape(wanted := np.asarray(getattr(region, "data", region))) != grid.shape:
        raise InputError(f"region must be (centre, radius), or a boolean map of shape {grid.shape}.")
    targets = Targets.on(data.instrument, grid, wanted.ravel().astype(bool))
    if not len(targets.pixels):
        raise InputError("The region holds no pixel with data: it lies off the map, or is masked or unexposed.")
    return targets


def limited_region(grid: Grid, source: Source) -> Array:
    """A position that is merely free or fitted could have ended in any pixel within its limits."""
    inside = np.ones(grid.size, bool)
    for angles, parameter, turn in zip(
        to_lonlat(grid.centres), (source.shape.ra, source.shape.dec), (360, 1e3), strict=True
    ):
        low, high = parameter.limits if parameter.free or parameter.fitted else (parameter.value, parameter.value)
        slack = grid.pixel_size / 2 / (max(math.cos(math.radians(source.shape.dec.value)), 0.01) if turn == 360 else 1)
        inside &= (angles - low + slack) % turn <= high - low + 2 * slack if math.isfinite(high - low) else True
    return inside.reshape(grid.shape)


def peaks(grid: Grid, pixels: Array, ts: Array, threshold: float) -> Array:
    """Which of these pixels are above a threshold and exceeded by no neighbour, highest first."""
    high = np.flatnonzero(ts > threshold)
    image = np.full(grid.size + 1, -np.inf)
    image[pixels[high]] = ts[high]
    optima = high[ts[high] >= image[grid.neighbours[pixels[high]]].max(axis=1)]
    return optima[np.argsort(-ts[optima], kind="stable")]


class Layers(NamedTuple):
    """A map in the making: the `sweep` results for each test index, and the null that they were tried against."""

    results: list[Array]
    indices: tuple[float, ...]
    model: Model
    null: Null | None
    """It is large, and is kept only while the map can still be refined."""
    absorption: Absorption | None = None
    refitted: tuple[str, ...] = ()

    def best(self) -> tuple[Array, Array]:
        """At each position, the results of the index with the highest TS; and that index."""
        best, index = self.results[0].copy(), np.full(len(self.results[0]), self.indices[0])
        for results, other in zip(self.results[1:], self.indices[1:], strict=True):
            better = np.flatnonzero(results[:, TS] > best[:, TS])
            best[better], index[better] = results[better], other
        return best, index

    def contenders(self, above: float) -> list[Array]:
        """For each index, where it could turn out to be the best and above some TS."""
        if (len(self.results) == 1 or self.results[0].shape[1] > EVIDENCE) and above <= 0:
            return [np.ones(len(results), bool) for results in self.results]
        lowest, highest = [], []
        for results in self.results:
            margin = 4 * (results[:, DOUBT] + results[:, BEND]) * np.maximum(0.05, 0.005 * results[:, TS])
            lowest.append(results[:, TS] - margin)
            highest.append(results[:, TS] + margin)
        floor = np.fmax(np.fmax.reduce(lowest), above)
        return [~(high < floor) for high in highest]


def probe_spectrum(data: Dataset | AllSky, index: float, flux: float = 1.0) -> PowerLaw:
    emin, emax = data.energy_range
    return PowerLaw(flux=flux, index=Parameter(index, free=False), emin=emin, emax=emax)


def fit_null(design: Design, model: Model, refit: str) -> tuple[SkyLikelihood, Array]:
    """The likelihood of the parameters that this mode refits, and their best values."""
    free = [] if refit == "none" else model.free_parameters
    likelihood = SkyLikelihood(design, model, free)
    if refit == "norms" and not likelihood.is_norm.all():
        likelihood = SkyLikelihood(design, model, list(compress(free, likelihood.is_norm)))
    return likelihood, maximise(likelihood, tolerance=FINEST).values if likelihood.names else likelihood.start


def scanner_for(
    data: Dataset, targets: Targets, shape: Shape, statistic: Statistic = TS_STATISTIC
) -> Scanner | SparseScanner:
    profiles = data.instrument.profiles(shape)
    if isinstance(data, Region):
        return SparseScanner(data, targets, profiles)
    return Scanner(data, targets, profiles, integrals=statistic.integrals)


class Mapper:
    def __init__(
        self, design: Design, targets: Targets, shape: Shape = POINT, statistic: Statistic = TS_STATISTIC
    ) -> None:
        """The test source has the form and size of `shape`."""
        self.design, self.targets, self.shape, self.statistic = design, targets, shape, statistic
        self.scanner = scanner_for(design.data, targets, shape, statistic)

    def on(self, design: Design) -> Self:
        """For the same bins with another correction."""
        changed = copy.copy(self)
        changed.design = design
        return changed

    def spectrum(self, index: float, flux: float = 1.0) -> PowerLaw:
        return probe_spectrum(self.design.data, index, flux)

    def sketch(self, model: Model, indices: Sequence[float], refit: str, *, rough: bool = False) -> Layers:
        """A map that may be inexact round bright sources. A `rough` one cannot be finished, but shows the peaks."""
        likelihood, values = fit_null(self.design, model, refit)
        if refit == "all" and self.statistic.name == "plr":
            likelihood, values = fit_null(self.design, likelihood.model_at(values), "norms")
        null, absorption = Null.at(likelihood, values), Absorption.at(likelihood.at(values))
        results = [self.scanner.estimate(self.spectrum(index), null, absorption, rough=rough) for index in indices]
        for index, layer in zip(indices, results, strict=True):
            self.scanner.correct(self.spectrum(index), null, layer, np.isnan(layer[:, TS]), absorption)
        layers = Layers(results, tuple(indices), likelihood.model_at(values), None)
        return layers if rough else layers._replace(null=null, absorption=absorption, refitted=tuple(likelihood.names))

    def finish(self, layers: Layers, above: float = -math.inf) -> Layers:
        """Bring a sketch within the tolerance wherever its TS is `above` some value."""
        assert layers.null, "A map is finished once, and never from a rough sketch."
        for index, results, contends in zip(layers.indices, layers.results, layers.contenders(above), strict=True):
            self.scanner.correct(
                self.spectrum(index), layers.null, results, doubtful(results) & contends, layers.absorption
            )
        if layers.null.bends.any():
            refitter = Refitter(self.design, layers.model)
            for index, results, contends in zip(layers.indices, layers.results, layers.contenders(above), strict=True):
                chosen = np.flatnonzero(
                    (contends & (results[:, BEND] > DOUBT_LIMIT))
                    | ((results[:, SHARED] > _ENTANGLED) & (contends | (above < 5)))
                )
                for target in track(chosen.tolist(), "Refitting neighbours", len(chosen)):
                    results[target, [TS, AMPLITUDE, ERROR]] = self._refit_at(refitter, target, index, results[target])
        if layers.absorption and layers.results[0].shape[1] == EVIDENCE:
            self._refit_peaks(layers, max(above, _REFITTED_PEAK))
        return layers._replace(null=None, absorption=None)

    def _refit_peaks(self, layers: Layers, above: float) -> None:
        """The diffuse error's response is right only to second order, so each high peak is scaled to a real fit."""
        best, indices = layers.best()
        chosen = peaks(self.targets.grid, self.targets.pixels, best[:, TS], above)[:_MOST_PEAKS]
        if not len(chosen):
            return
        held = set(layers.model.free_parameters) - set(layers.refitted)
        refitter = Refitter(self.design, layers.model.frozen(*held) if held else layers.model)
        exact = tracked_map(
            lambda peak: self._refit_at(refitter, peak, indices[peak], best[peak]), chosen.tolist(), "Refitting peaks"
        )
        columns, owner = (
            [TS, AMPLITUDE, ERROR],
            np.argmax(self.targets.vectors @ self.targets.vectors[chosen].T, axis=1),
        )
        factors = (np.array(exact) / best[np.ix_(chosen, columns)])[owner]
        for results in layers.results:
            results[:, columns] *= (
                1 + (factors - 1) * np.sqrt((results[:, TS] / best[chosen, TS][owner]).clip(0, 1))[:, None]
            )

    def _refit_at(self, refitter: Refitter, target: int, index: float, linear: Array) -> tuple[float, float, float]:
        """TS, flux and its error from a real fit, for a position where the null model is not linear enough."""
        model = refitter.model
        name = "+" * (1 + max(map(len, model.names), default=0))
        ra, dec = map(float, to_lonlat(self.targets.vectors[target]))
        place = {key: parameter.value for key, parameter in self.shape.parameters.items()} | {"ra": ra, "dec": dec}
        shape = type(self.shape)(**place)

        best = refitter.refit(model.with_sources(Source(name, shape, self.spectrum(index, 0.0))))
        movable = [source for source in model.sources if source.shape.ra.free and source.shape.dec.free]
        if linear[SHARED] > _ENTANGLED and movable:
            neighbour = max(movable, key=lambda source: source.shape.vector @ shape.vector)
            split = refitter.refit(self._split(model, neighbour, Source(name, shape, self.spectrum(index))))
            # To keep their centroid the neighbour steps back by at most the test source's offset. More is a swap.
            moved, offset = (
                separation(s.vector, neighbour.shape.vector) for s in (split.model.source(neighbour.name).shape, shape)
            )
            if split.log_likelihood > best.log_likelihood + 1e-3 and moved < 1.5 * offset + 0.1 * image_width(
                self.design, neighbour
            ):
                best = split
        row, values = best.likelihood.rows(f"{name}.flux")[0], best.optimum.values
        room = np.where(best.likelihood.inside_limits(values), math.inf, 0.0)
        room[row] = math.inf
        variance = bounded_step(best.optimum.at.information, np.eye(len(room))[row], -room, room)[0][row]
        ts = max(2 * (best.log_likelihood - refitter.log_likelihood), 0.0) if values[row] else 0.0
        return ts, values[row], math.sqrt(variance) if variance > 0 else linear[ERROR]

    def _split(self, model: Model, neighbour: Source, test: Source) -> Model:
        """A start for the separate maximum in which the test source shares a neighbour's photons.

        The neighbour has to keep half of its flux, or the two would simply swap places.
        """
        norm = model.parameters[neighbour.norm_name]
        photons = [photons_of(self.design, source) for source in (neighbour, test)]
        low = norm.limits[0]
        kept = replace(norm, value=max(0.6 * norm.value, low), min=max(0.5 * norm.value, low), link=None)
        model = model.with_parameters({norm.link or neighbour.norm_name: kept})
        return model.with_sources(test).with_values({f"{test.name}.flux": 0.4 * photons[0] / photons[1]})
