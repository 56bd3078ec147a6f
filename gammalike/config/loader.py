"""From a configuration file to a dataset and a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from gammalike.config.emission import backgrounds_of
from gammalike.config.memory import require_memory
from gammalike.config.reader import read_settings
from gammalike.config.recipes import recipe_for, selected_bins
from gammalike.config.schema import Settings
from gammalike.config.sky_model import SkyModel, Sources, is_xml, read_model
from gammalike.errors import InputError
from gammalike.lat.cache import cached
from gammalike.lat.defaults import free_detectable
from gammalike.lat.diffuse import energy_range, with_diffuse
from gammalike.lat.gammapy_files import read_any
from gammalike.lat.observation import Observation
from gammalike.lat.products import read_model_cube, read_weights
from gammalike.lat.recipe import Recipe, reaching_circle, require_distinct
from gammalike.likelihood.component import ENERGY_TOLERANCE, Component, same_edges
from gammalike.likelihood.dataset import Dataset
from gammalike.measure.weights import Weights, likelihood_weights
from gammalike.models.model import Model
from gammalike.models.records import emitter_to_record
from gammalike.models.sources import Background
from gammalike.parallel import serial_blas
from gammalike.sky.directions import frame_name
from gammalike.storage import PathLike

log = logging.getLogger("gammalike")


@serial_blas
def load(path: PathLike, *, model: PathLike | None = None) -> tuple[Dataset, Model]:
    """The data and the starting model that a configuration file describes.

    `model` is an XML model or a saved result, to use in place of the configuration's sources.
    """
    every = read_settings(Path(path))
    try:
        data, own = Configuration(every, Path(model).absolute() if model and is_xml(model) else None).load()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return data, own if model is None or is_xml(model) else read_model(model)


class Configuration:
    def __init__(self, every: Sequence[Settings], xml: Path | None = None) -> None:
        self.every, self.sky = every, SkyModel(every)
        self.recipes = [None if one.data.dataset else recipe_for(one, self.sky.find_target) for one in every]
        self.catalogues = [
            str(one.path.absolute()) if Path(one.name).suffix else one.name for one in self.sky.catalogues
        ]
        self._configured = self.sky
        if xml:
            replaced: dict[str, Any] = {"catalogs": [str(xml)], "diffuse_xml": [], "sources": []}
            replaced |= dict.fromkeys(("saved", "src_radius", "src_roiwidth", "src_radius_roi"))
            self.every = [one.model_copy(update={"model": one.model.model_copy(update=replaced)}) for one in every]
            self.sky = SkyModel(self.every)
        self.backgrounds = [backgrounds_of(self.sky, *pair) for pair in zip(self.every, self.recipes, strict=True)]

    def load(self) -> tuple[Dataset, Model]:
        recipes = [recipe for recipe in self.recipes if recipe]
        grids = {id(recipe.grid): recipe.grid for recipe in recipes}.values()
        require_memory((grid.size, sum(len(one.edges) - 1 for one in recipes if one.grid is grid)) for grid in grids)
        for recipe in recipes:
            recipe.require_within_cones()
        made = iter(self._prepared(recipes))
        loaded = [
            (number, finished(settings, component))
            for number, (settings, recipe) in enumerate(zip(self.every, self.recipes, strict=True))
            for component in ([next(made)] if recipe else _saved_components(settings, self.backgrounds[number]))
        ]
        _require_distinct_counts([(self.every[number], component) for number, component in loaded])
        circle = max((reaching_circle(one.grid, one.energy_edges) for _, one in loaded), key=lambda one: one[2])
        sources = self.sky.sources(recipes, circle)
        if self._configured is not self.sky and len(set(self._configured.keys)) > 1:
            # An XML model cannot say which components a source is in.
            sources = sources._replace(absent=self._configured.sources(recipes, circle).absent)
        data = Dataset(
            (self._scaled(number, component, sources) for number, component in loaded),
            catalogues=self.catalogues,
            recipes=recipes if all(self.recipes) else (),
            systematics=all(one.model.systematics for one in self.every),
        )
        if systematic := self._systematic():
            data = likelihood_weights(data, systematic).data
        kept, described = Model(self.sky.saved), self.described(data.energy_range)
        backgrounds = [described.get(name) or Background(name) for name in data.background_names if name not in kept]
        return data, free_detectable(data, Model([*backgrounds, *kept, *sources.all]), sources.defaulted)

    def _scaled(self, number: int, component: Component, sources: Sources) -> Component:
        """Without the sources that only other components list, and with gtlike.src_expscale."""
        gtlike, recipe = self.every[number].gtlike, self.recipes[number]
        for name in gtlike.edisp_disable or ():
            if sources.named(name):
                raise InputError(
                    f"gtlike.edisp_disable names the source {name!r}, but only diffuse emission can be left "
                    "undispersed. Take it out of the list."
                )
        scales, backgrounds = dict(component.exposure_scales), dict(component.backgrounds)
        for name, scale in gtlike.src_expscale.items():
            # It takes the place of the factor that the exposure has had already.
            factor = scale / (recipe.scale if recipe else gtlike.expscale or 1)
            if name in backgrounds:
                backgrounds[name] = backgrounds[name].with_data(factor * backgrounds[name].data)
                continue
            scales[sources.named(name) or name] = factor
            if not sources.named(name):
                log.warning("gtlike.src_expscale names %r, which is not in the model.", name)
        scales |= dict.fromkeys(sources.absent[number], 0.0)
        if not scales and not gtlike.src_expscale:
            return component
        return component.with_options(background=backgrounds, exposure_scales=scales)

    def _systematic(self) -> float | None:
        if len(levels := {one.gtlike.systematic for one in self.every}) > 1:
            raise InputError("gtlike.systematic must be the same for all components.")
        if None not in levels and any(one.data.weights or one.gtlike.wmap for one in self.every):
            raise InputError("Give gtlike.systematic or a file of weights, not both.")
        return levels.pop()

    def _prepared(self, recipes: list[Recipe]) -> list[Component]:
        require_distinct([recipe for recipe in recipes if recipe.photon_files])
        backgrounds = [own for own, recipe in zip(self.backgrounds, self.recipes, strict=True) if recipe]

        def make() -> list[Component]:
            return with_diffuse(Observation(recipes).components(), backgrounds)

        if not any(backgrounds) and not any(recipe.photon_files or recipe.needs_response for recipe in recipes):
            return make()
        emission = [[(one.name, emitter_to_record(one)["constants"]["diffuse"]) for one in own] for own in backgrounds]
        keys = (
            [(one.data, one.binning, one.gtlike, one.ltcube) for one in self.every],
            [(recipe.name, recipe.selection, recipe.photon_files) for recipe in recipes],
        )
        cubes = [Path(one.diffuse.cube) for own in backgrounds for one in own if one.diffuse and one.diffuse.cube]
        return cached(repr([keys, emission]), [*(file for recipe in recipes for file in recipe.files), *cubes], make)

    def described(self, energies: tuple[float, float]) -> dict[str, Background]:
        """Each background as the first component has it, marked if any component's energies go beyond its files."""
        described, (low, high) = dict[str, Background](), energies
        for background in (one for own in self.backgrounds for one in own):
            if background.diffuse and background.name not in described:
                first, last = energy_range(background.diffuse)
                beyond = low < first * (1 - ENERGY_TOLERANCE) or high > last * (1 + ENERGY_TOLERANCE)
                described[background.name] = background.with_diffuse(
                    replace(background.diffuse, extrapolated=bool(beyond))
                )
        return described


def _saved_components(settings: Settings, backgrounds: list[Background]) -> list[Component]:
    saved = read_any(settings.data.dataset or "")
    saved = saved.data if isinstance(saved, Weights) else saved
    if not isinstance(saved, Dataset):
        raise InputError(f"{settings.data.dataset} holds a {saved.kind}, where a dataset was expected.")
    components = saved.components
    if scale := settings.gtlike.expscale:
        components = tuple(one.with_options(exposure=one.exposure.scaled(scale)) for one in components)
    return with_diffuse(components, [backgrounds] * len(components))


def finished(settings: Settings, component: Component) -> Component:
    """With the settings' ready backgrounds and weights, and cut to their energies."""
    counts, backgrounds, weights = component.counts, dict(component.backgrounds), component.weights
    frame = frame_name(settings.binning.coordsys or component.grid.frame)
    for number, file in enumerate(settings.model.background, start=1):
        cube = read_model_cube(file, frame)
        assert cube.energy_edges is not None
        if cube.grid != counts.grid or not same_edges(cube.energy_edges, component.energy_edges):
            raise InputError(f"{file} has other pixels or energy bins ({cube}) than the counts ({counts}).")
        backgrounds["background" if len(settings.model.background) == 1 else f"background_{number}"] = cube
    if "galdiff" in backgrounds and (total := backgrounds["galdiff"].data.sum()) > 1e6 * (counts.data.sum() + 1e3):
        raise InputError(f"model.galdiff predicts {total:.2g} photons, so its file is not a cube of intensities.")
    if weights_file := settings.data.weights or settings.gtlike.wmap:
        weights = read_weights(weights_file, counts, frame)
    return component.with_options(background=backgrounds, weights=weights).for_bins(
        *selected_bins(settings.selection, counts)
    )


def _require_distinct_counts(loaded: list[tuple[Settings, Component]]) -> None:
    for (one, first), (other, second) in combinations(loaded, 2):
        files, (low, high) = [own.data.counts or own.data.dataset for own in (one, other)], first.energy_edges[[0, -1]]
        same_file = one is not other and all(files) and Path(files[0] or "").samefile(files[1] or "")
        if same_file and max(low, second.energy_edges[0]) < min(high, second.energy_edges[-1]):
            raise InputError(
                f"components {one.name} and {other.name} both use {files[0]} at the same energies, which would "
                "count its photons twice. Give each its own data.counts, or its own selection.emin and emax."
            )
