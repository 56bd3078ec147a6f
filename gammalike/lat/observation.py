"""The passes over photon and spacecraft files that turn recipes into components."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.agreement import exposed_times, shared_times
from gammalike.lat.livetime import Livetime, livetime_grid, read_livetime_cube
from gammalike.lat.photons import PhotonFile, bin_photons, select
from gammalike.lat.products import COUNTS
from gammalike.lat.recipe import Recipe
from gammalike.lat.recorded import read_good_times
from gammalike.lat.spacecraft import Watch, follow
from gammalike.lat.time_bins import follow_in_bins
from gammalike.lat.times import Intervals
from gammalike.likelihood.component import Component
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array


class Observation:
    """The passes over the files that some recipes need, shared between them."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        self.recipes = recipes
        paths = dict.fromkeys(path for recipe in recipes for path in recipe.photon_files)
        self._photon_files = {path: PhotonFile.of(path) for path in paths}

    def components(self) -> list[Component]:
        times, livetimes = self.follow_spacecraft()
        counts = self._counts(times)
        return [Recipe.component(*parts) for parts in zip(self.recipes, counts, livetimes, strict=True)]

    def recorded_times(self, recipe: Recipe) -> Intervals:
        """The files' good times within the selected range."""
        if recipe.counts_file:
            if (good := read_good_times(recipe.counts_file, COUNTS)) is None:
                raise InputError(f"{recipe.counts_file} has no good times (GTI) to compute a response for.")
            return good
        recorded = Intervals.union([self._photon_files[path].good for path in recipe.photon_files])
        if not (times := recorded.intersection(Intervals.of(*recipe.selection.time_range))).duration:
            raise InputError(f"selection.tmin and tmax leave no good time: the photons cover {recorded}.")
        return times

    def span(self) -> tuple[float, float]:
        """The first and the last moment of `recorded_times`."""
        times = Intervals.union([self.recorded_times(recipe) for recipe in self.recipes])
        return float(times.starts[0]), float(times.stops[-1])

    def _groups(self) -> list[list[Recipe]]:
        """The recipes that need good times, together if they have the same ones and the same livetime."""
        groups: dict[tuple, list[Recipe]] = {}
        for recipe in self.recipes:
            if recipe.photon_files or recipe.needs_response:
                own = recipe.selection
                key = (
                    recipe.photon_files or recipe.counts_file,
                    recipe.spacecraft_files,
                    recipe.livetime_cube,
                    recipe.exposure_file,
                )
                cuts = (
                    own.time_range,
                    own.zmax,
                    own.filter and own.filter.text,
                    own.roicut and own.cone,
                    np.round(recipe.circle[:2], 1).tobytes(),
                )
                groups.setdefault(
                    (*key, *cuts, recipe.needs_response, recipe.livetime_pixel, recipe.inclination_bins), []
                ).append(recipe)
        return list(groups.values())

    def follow_spacecraft(self, *, with_livetime: bool = True) -> tuple[list[Any], list[Livetime | None]]:
        """Each recipe's good times, and its livetime if it needs one."""
        groups = self._groups()
        watches = [
            self._watch(one, with_livetime and one[0].needs_response and not one[0].livetime_cube) for one in groups
        ]
        followed = [
            (group[0].spacecraft_files, watch)
            for group, watch in zip(groups, watches, strict=True)
            if group[0].follows_spacecraft
        ]
        for paths in dict(followed):
            follow(paths, [watch for own, watch in followed if own == paths])
        results: dict[Recipe, tuple[Any, Livetime | None]] = {}
        for group, watch in zip(groups, watches, strict=True):
            first, livetime = group[0], watch.livetime
            times = watch.good_times(first.spacecraft_files) if first.follows_spacecraft else watch.times
            if first.livetime_cube and first.needs_response:
                radius = max(recipe.circle[2] for recipe in group)
                livetime = read_livetime_cube(first.livetime_cube, *first.circle[:2], radius)
            results |= dict.fromkeys(group, (times, livetime))
        pairs = [results.get(recipe, (None, None)) for recipe in self.recipes]
        shared = [shared_times(recipe, times) for recipe, (times, _) in zip(self.recipes, pairs, strict=True)]
        return shared, [livetime for _, livetime in pairs]

    def in_time_bins(
        self, starts: Array, stops: Array
    ) -> tuple[list[Watch], Iterator[list[tuple[Livetime, Intervals]]]]:
        """Each recipe's watch; and bin after bin, its livetime and good times."""
        watches: dict[Recipe, Watch] = {}
        by_files: dict[tuple[Path, ...], list[Watch]] = {}
        for group in self._groups():
            watch = self._watch(group, True)
            watch.times = watch.times.intersection(exposed_times(group[0]) or watch.times)
            watches |= dict.fromkeys(group, watch)
            by_files.setdefault(group[0].spacecraft_files, []).append(watch)
        passes = [follow_in_bins(paths, own, starts, stops) for paths, own in by_files.items()]
        order, wanted = list(chain(*by_files.values())), [watches[recipe] for recipe in self.recipes]
        seen = (dict(zip(order, chain(*step), strict=True)) for step in zip(*passes, strict=True))
        return wanted, ([one[watch] for watch in wanted] for one in seen)

    def _watch(self, group: list[Recipe], with_livetime: bool) -> Watch:
        first, livetime = group[0], None
        if with_livetime:
            grid = livetime_grid(*first.circle[:2], max(recipe.circle[2] for recipe in group), first.livetime_pixel)
            livetime = Livetime.empty(grid, first.inclination_bins)
        # Ready counts have had their cuts in time.
        selection = first.selection if first.photon_files else replace(first.selection, roicut=False)
        return Watch(selection, self.recorded_times(first), livetime)

    def photons(self, times: Sequence[Intervals]) -> list[Any]:
        """What `select` gives for each recipe that has photon files."""
        chosen: list[Any] = [None] * len(self.recipes)
        for paths in dict.fromkeys(recipe.photon_files for recipe in self.recipes if recipe.photon_files):
            rows = [row for row, recipe in enumerate(self.recipes) if recipe.photon_files == paths]
            found = select(
                [self._photon_files[path] for path in paths],
                [(self.recipes[row].selection, times[row]) for row in rows],
            )
            for row, one in zip(rows, found, strict=True):
                chosen[row] = one
        return chosen

    def _counts(self, times: Sequence[Intervals]) -> list[SkyMap]:
        chosen = self.photons(times)
        counts = [
            recipe.counts or bin_photons(own.photons, recipe.grid, recipe.edges)
            for recipe, own in zip(self.recipes, chosen, strict=True)
        ]
        if chosen and None not in chosen and not any(cube.data.any() for cube in counts):
            raise InputError(f"No photon is left after {chosen[0].emptied_by or 'binning into the map'}.")
        return counts
