"""The photons and the model of one time bin after another."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.observation import Observation, Recipe
from gammalike.likelihood.overlap import unlinked, with_norm
from gammalike.likelihood.prediction import predict
from gammalike.likelihood.sums import listed_counts, plane_totals
from gammalike.measure.photon_list import listed_photons, recipes_of
from gammalike.measure.target import Target
from gammalike.models.sources import Emitter, Source
from gammalike.response.exposure import interpolator
from gammalike.sky.values import Array

# The edges of the classes in ln(source / background), down from its highest value.
_CLASS_EDGES = -np.r_[np.arange(0.35, 7, 0.35), np.arange(7, 16, 1.0)]


class TimeBin(NamedTuple):
    """Its emitters are the source for a flux of 1, the loose ones for a normalisation of 1, and then all the rest."""

    counts: Array
    """The weight of each photon."""
    expected: Array
    """(emitters, photons)"""
    totals: Array
    classes: Array
    """(2, classes): the photons of all but the source, and the source's; see `significance.series`."""
    good_time: float


class TimeSeries:
    """The model of the whole observation is scaled by each time bin's share of the exposure.

    The source and its loose neighbours take that share at their own positions, and all else takes it pixel by pixel.
    """

    def __init__(self, target: Target, loose: Sequence[Emitter]) -> None:
        data, names = target.design.data, {one.name for one in loose}
        self._target, self._observation = target, Observation(recipes := recipes_of(data, "A light curve"))
        if not all(recipe.spacecraft_files for recipe in recipes):
            raise InputError("A light curve needs data.scfile, for the exposure of each time bin.")
        flux = 1 / target.source.spectrum.integral_gradient(*data.energy_range)[0]
        self._groups: list[list[Emitter]] = [
            [with_norm(target.source, flux)],
            *([with_norm(one, 1.0)] for one in loose),
        ]
        self._groups.append([one for one in target.rest if one.name not in names])
        self.span = self._observation.span()

    def bins(self, starts: Array, stops: Array) -> Iterator[TimeBin]:
        design, recipes = self._target.design, self._observation.recipes
        watches, following = self._observation.in_time_bins(starts, stops)
        photons = listed_photons(design.data, self._observation, [watch.times for watch in watches])
        values = np.array([listed_counts(design, group) for group in self._groups])
        totals = np.array([plane_totals(design, group) for group in self._groups])
        cubes = [predict(design.data, unlinked(group)) for group in (self._groups[0], self._target.rest)]
        top = max(_log_ratios(own.data, rest.data).max() for own, rest in zip(*cubes, strict=True))
        parts = [
            _Component(self._target, number, recipe, watches[number].livetime, self._groups, totals)
            for number, recipe in enumerate(recipes)
        ]
        for part, own, rest in zip(parts, *cubes, strict=True):
            part.classify(own.data, rest.data, top)
        for start, stop, seen in zip(starts, stops, following, strict=True):
            pieces = []
            for part, (livetime, good), (listed, places) in zip(parts, seen, photons, strict=True):
                within = slice(*np.searchsorted(listed["time"], [start, stop], "right"))
                chosen = places[within][good.holds(listed["time"][within])]
                pieces.append(part.scaled(livetime.seconds, chosen[chosen >= 0], values))
            weights, expected, sums, classes = zip(*pieces, strict=True)
            longest = max(good.duration for _, good in seen)
            yield TimeBin(
                np.concatenate(weights), np.hstack(expected), np.sum(sums, axis=0), np.sum(classes, axis=0), longest
            )


def _log_ratios(own: Array, rest: Array) -> Array:
    return np.asarray(np.log(np.maximum(own, 1e-300) / np.maximum(rest, 1e-30)))


class _Component:
    def __init__(
        self, target: Target, number: int, recipe: Recipe, livetime: Any, groups: list[list[Emitter]], totals: Array
    ) -> None:
        data = target.design.data
        self._view, self._bins, rule = (view := data.instrument.views[number]), data.bins, data.instrument.rule
        # Within a plane the share of the exposure hardly depends on the spectrum.
        spectrum = (rule.widths * rule.energies**-2.5)[view.energies, None]
        to_planes = (view.shares * spectrum).T @ view.exposure_to_energies
        self._areas = to_planes @ recipe.areas(view.exposure.energies, livetime).reshape(len(to_planes.T), -1)
        sources = {row: one for row, (one,) in enumerate(groups[:-1]) if isinstance(one, Source)}
        self._at_source = list(sources)
        self._spread = [row for row in range(len(groups)) if row not in self._at_source]
        centres = np.where(view.grid.on_sky[:, None], view.grid.centres, view.grid.centres[view.grid.on_sky][0])
        vectors = np.vstack([centres, *(one.shape.vector for one in sources.values())])
        self._reading = interpolator(livetime.grid, vectors)
        whole = to_planes @ view.exposure.at(vectors)
        self._inverse = np.divide(1, whole, np.zeros_like(whole), where=whole > 0)
        self._totals, size = totals[:, view.planes], view.grid.size
        per_exposure = view.weights * self._inverse[:, :size]
        cubes = (predict(data, unlinked(groups[row]))[number].data.reshape(-1, size) for row in self._spread)
        self._summing = np.array([((cube * per_exposure) @ self._reading[:size]).ravel() for cube in cubes])
        self._sources = self._reading[size:]

    def classify(self, own: Array, rest: Array, top: float) -> None:
        view, size = self._view, len(_CLASS_EDGES) + 1
        own, rest = (cube.reshape(view.weights.shape) for cube in (own, rest))
        places = np.searchsorted(-_CLASS_EDGES, top - _log_ratios(own, rest)) + size * np.arange(len(own))[:, None]
        sums = (np.bincount(places.ravel(), (cube * view.weights).ravel(), size * len(own)) for cube in (rest, own))
        self._classes = np.reshape(list(sums), (2, len(own), size))

    def scaled(self, seconds: Array, listed: Array, values: Array) -> tuple[Array, Array, Array, Array]:
        """As the first four fields of a `TimeBin`, for photons in these listed bins."""
        view, exposure = self._view, (self._areas @ seconds.reshape(len(seconds), -1).T).clip(0)
        planes, pixels = self._bins.plane[listed] - view.planes.start, self._bins.pixel[listed]
        at_sources = (self._sources @ exposure.T) * self._inverse[:, view.grid.size :].T
        corners, shares = (array.reshape(-1, 4)[pixels] for array in (self._reading.indices, self._reading.data))
        expected, totals = values[:, listed], np.empty(len(values))
        expected[self._at_source] *= at_sources[:, planes]
        expected[self._spread] *= (exposure[planes[:, None], corners] * shares).sum(axis=1) * self._inverse[
            planes, pixels
        ]
        totals[self._at_source] = (at_sources * self._totals[self._at_source]).sum(axis=1)
        totals[self._spread] = self._summing @ exposure.ravel()
        return view.weights[planes, pixels], expected, totals, at_sources[0] @ self._classes
