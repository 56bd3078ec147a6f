"""From the LAT's files to components. A ready product replaces the step that would make it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.irfs import Response, response_files
from gammalike.lat.livetime import Livetime, livetime_grid, read_livetime_cube, zenith_cut_of
from gammalike.lat.photons import PhotonFile, bin_photons, select
from gammalike.lat.products import read_dispersion, read_exposure, read_psf
from gammalike.lat.selection import Selection
from gammalike.lat.spacecraft import Watch, follow
from gammalike.lat.tables import read_good_times
from gammalike.lat.time_bins import follow_in_bins
from gammalike.lat.times import Intervals
from gammalike.likelihood.component import Component
from gammalike.sky.directions import separation, to_lonlat, to_vector
from gammalike.sky.grid import Grid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

log = logging.getLogger("gammalike")

# The share of a ready exposure's good time that the photons may lack.
_MISMATCH = 0.005


@dataclass(frozen=True, eq=False)
class Recipe:
    """How one component is made. Its `selection` has been checked against the files."""

    name: str
    grid: Grid
    edges: Array
    selection: Selection
    photon_files: tuple[Path, ...] = ()
    counts: SkyMap | None = None
    counts_file: Path | None = None
    spacecraft_files: tuple[Path, ...] = ()
    livetime_cube: Path | None = None
    exposure_file: Path | None = None
    psf_file: Path | None = None
    dispersion_file: Path | None = None
    dispersed: bool = False
    irfs: str | None = None
    exposure_scale: float | None = None
    livetime_pixel: float = 1.0
    inclination_bins: int = 40
    frame: str | None = None
    """Of a HEALPix file that names none."""

    @property
    def needs_response(self) -> bool:
        return not (self.exposure_file and self.psf_file) or (self.dispersed and not self.dispersion_file)

    @property
    def follows_spacecraft(self) -> bool:
        """Whether making the component takes a pass over the spacecraft's rows."""
        needed = self.selection.filter or self.selection.roicut or (self.needs_response and not self.livetime_cube)
        return bool(needed and self.spacecraft_files)

    @property
    def files(self) -> list[Path]:
        """All that it reads."""
        single = self.counts_file, self.livetime_cube, self.exposure_file, self.psf_file, self.dispersion_file
        tables = (
            response_files(self.selection.irfs(self.irfs), self.selection.types).values() if self.needs_response else ()
        )
        return [*self.photon_files, *self.spacecraft_files, *filter(None, single), *tables]

    @cached_property
    def circle(self) -> tuple[float, float, float]:
        return reaching_circle(self.grid, self.edges)

    @property
    def mask(self) -> Array | None:
        """Only pixels that lie wholly within the selected cone are complete."""
        if (cone := self.selection.cone) is None:
            return None
        inside = np.nan_to_num(separation(self.grid.outlines, to_vector(*cone[:2]))).max(axis=1) <= cone[2] + 1e-3
        return None if inside.all() else inside.reshape(self.grid.shape)

    def response(self) -> Response:
        return Response(self.selection.irfs(self.irfs), self.selection.types, self.edges)

    def areas(self, energies: Array, livetime: Livetime) -> Array:
        """(energies, inclination bins, 2): what turns a livetime's seconds into this component's exposure."""
        return (self.exposure_scale or self.selection.phase_share) * self.response().areas(energies, livetime.cosines)

    def component(self, counts: SkyMap, livetime: Livetime | None) -> Component:
        parts: dict[str, Any] = {}
        if livetime is not None:
            response, centre = self.response(), to_vector(*self.circle[:2])
            parts["exposure"] = self.exposure_file or response.exposure(livetime)
            parts["psf"] = self.psf_file or response.psf(livetime, centre)
            parts["dispersion"] = response.dispersion(livetime, centre) if self.dispersed else None
        if self.exposure_file:
            parts["exposure"] = read_exposure(self.exposure_file, self.frame or self.grid.frame)
        if self.psf_file:
            parts["psf"] = read_psf(self.psf_file)
        if self.dispersed and self.dispersion_file:
            parts["dispersion"] = read_dispersion(self.dispersion_file, self.edges)
        if (scale := self.exposure_scale or self.selection.phase_share) != 1:
            parts["exposure"] = parts["exposure"].scaled(scale)
        try:
            return Component(counts, mask=self.mask, name=self.name, **parts)
        except InputError as error:
            raise InputError(f"{self.psf_file if 'PSF' in str(error) else self.exposure_file}: {error}") from None


def reaching_circle(grid: Grid, edges: Array) -> tuple[float, float, float]:
    """ra, dec and radius of the sky whose photons reach a field: its corners, and about the PSF's 95% beyond."""
    centres = grid.centres[grid.on_sky]
    middle = centres.mean(axis=0)
    middle = middle / np.linalg.norm(middle) if np.linalg.norm(middle) > 0.1 else centres[len(centres) // 2]
    radius = separation(centres, middle).max() + grid.pixel_size + np.clip(15 * (edges[0] / 100) ** -0.8, 3, 15)
    ra, dec = to_lonlat(middle)
    return float(ra), float(dec), min(float(radius), 181.0)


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
            if (good := read_good_times(recipe.counts_file, "a counts cube from gtbin")) is None:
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
                    own.filter,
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
                livetime = _livetime_from_file(first, max(recipe.circle[2] for recipe in group))
            results |= dict.fromkeys(group, (_within_ready_exposure(first, times), livetime))
        pairs = [results.get(recipe, (None, None)) for recipe in self.recipes]
        return [times for times, _ in pairs], [livetime for _, livetime in pairs]

    def in_time_bins(
        self, starts: Array, stops: Array
    ) -> tuple[list[Watch], Iterator[list[tuple[Livetime, Intervals]]]]:
        """Each recipe's watch; and bin after bin, its livetime and good times."""
        watches: dict[Recipe, Watch] = {}
        by_files: dict[tuple[Path, ...], list[Watch]] = {}
        for group in self._groups():
            watch = self._watch(group, True)
            watch.times = _within_ready_exposure(group[0], watch.times)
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
        return Watch(first.selection, self.recorded_times(first), livetime)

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


def _livetime_from_file(recipe: Recipe, radius: float) -> Livetime:
    assert recipe.livetime_cube
    zmax, wanted = zenith_cut_of(recipe.livetime_cube), recipe.selection.zmax or 180
    if zmax and abs(zmax - wanted) > 1e-3:
        raise InputError(
            f"{recipe.livetime_cube} was made for zenith angles up to {zmax:g}°, but the photons are "
            f"cut at {wanted:g}°."
        )
    if not zmax and wanted < 180 and not recipe.selection.roicut:
        log.warning(
            "%s has no zenith cut, though the photons are cut at %g°. That is right only if its good "
            "times keep the field clear of that angle.",
            recipe.livetime_cube,
            wanted,
        )
    return read_livetime_cube(recipe.livetime_cube, *recipe.circle[:2], radius)


def _within_ready_exposure(recipe: Recipe, times: Intervals) -> Intervals:
    """Photons count only for the times that an exposure or livetime cube was made for, and must cover those."""
    if not (path := recipe.exposure_file or recipe.livetime_cube):
        return times
    exposed = read_good_times(path, "an exposure cube" if recipe.exposure_file else "a livetime cube from gtltcube")
    if exposed is None:
        return times
    if (shared := times.intersection(exposed)).duration < (1 - _MISMATCH) * exposed.duration:
        raise InputError(
            f"{path} was made for {exposed.duration:.0f} s of good time ({exposed}), of which the "
            "selected photons cover "
            f"only {shared.duration:.0f} s. Use the same times for both."
        )
    return shared


def require_distinct(recipes: Sequence[Recipe]) -> None:
    """Refuse components that would count a photon twice."""
    for number, one in enumerate(recipes):
        for other in recipes[:number]:
            if (file := _shared_file(one, other)) and _overlap(one, other):
                raise InputError(
                    f"components {other.name} and {one.name} both use {file} for the same photons, "
                    "which would count them "
                    "twice. Give each its own file, energies, times or event type."
                )


def _shared_file(one: Recipe, other: Recipe) -> Path | None:
    return min(set(one.photon_files) & set(other.photon_files), default=None)


def _overlap(one: Recipe, other: Recipe) -> bool:
    first, second = one.selection, other.selection
    ranges: list[Any] = [
        (one.edges[[0, -1]], other.edges[[0, -1]] * [1 + 1e-6, 1 - 1e-6]),
        (first.time_range, second.time_range),
    ]
    if not all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in ranges):
        return False
    turn = (np.arange(1000) + 0.5) / 1000
    phases = [((cut.phases or (0, 1))[1] - turn) % 1 < cut.phase_share for cut in (first, second)]
    types = replace(first, evtype=(first.evtype or 3) | (second.evtype or 3))
    disjoint = types.partition and not (first.evtype or 3) & (second.evtype or 3)
    return bool(
        (phases[0] & phases[1]).any()
        and not disjoint
        and (other.grid.locate(one.grid.centres[one.grid.on_sky]) >= 0).any()
    )
