"""The model section of a configuration, turned into sources and diffuse emission."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gammalike.config.entries import only_frees, source_from_entry, with_freedom
from gammalike.config.schema import Settings
from gammalike.errors import InputError, unknown
from gammalike.lat.catalogues import Catalogue, open_catalogue, plain_name
from gammalike.lat.defaults import GALACTIC_MODEL, isotropic_spectrum
from gammalike.lat.model_types import read_spectrum_table
from gammalike.lat.observation import Recipe
from gammalike.lat.resources import locate
from gammalike.lat.xml_reader import read_xml
from gammalike.models.model import Model
from gammalike.models.more_spectra import TableSpectrum
from gammalike.models.parameter import Parameter
from gammalike.models.sources import Background, Diffuse, Emitter, Source
from gammalike.sky.directions import named_axes, separation, to_lonlat, to_vector
from gammalike.sky.values import Array
from gammalike.sky.wcs_grid import WcsGrid
from gammalike.storage import PathLike, read_saved


def read_model(path: PathLike) -> Model:
    """An XML model, a saved model, or the one in a saved result."""
    saved = read_xml(path) if is_xml(path) else read_saved(path)
    if not isinstance(model := getattr(saved, "model", saved), Model):
        raise InputError(f"{path} holds a {saved.kind}, which has no sky model.")
    return model


def is_xml(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".xml"


class SkyModel:
    """What the components' model sections say together. Of two sources with the same name, the later one stands."""

    def __init__(self, every: Sequence[Settings], folder: Path) -> None:
        self._sections, self._folder = [settings.model for settings in every], folder
        self._folders = [Path(one) for section in self._sections for one in (*section.extdir, *section.diffuse_dir)]
        self.listed: dict[str, Source] = {}
        for section in self._sections:
            # Within one list a repeated name is a mistake, which Model reports.
            own = Model(
                source_from_entry(entry, folder, self._folders) for entry in section.sources if not only_frees(entry)
            )
            for source in own.sources:
                if self.listed.setdefault(source.name, source) != source:
                    raise InputError(f"source {source.name!r} differs between components.")
        self.saved = [
            emitter for file in sorted({s.saved for s in self._sections if s.saved}) for emitter in read_model(file)
        ]

    @cached_property
    def _collections(self) -> dict[str, Catalogue | Model]:
        texts = dict.fromkeys(text for section in self._sections for text in (*section.catalogs, *section.diffuse_xml))
        return {
            text: read_xml(locate(text, self._folder, self._folders), folders=self._folders)
            if is_xml(text)
            else open_catalogue(text, self._folder, self._folders)
            for text in texts
        }

    @property
    def catalogues(self) -> list[Catalogue]:
        return [one for one in self._collections.values() if isinstance(one, Catalogue)]

    def find_target(self, name: str) -> Array:
        given = [
            *self.listed.values(),
            *self.saved,
            *(e for one in self._collections.values() if isinstance(one, Model) for e in one),
        ]
        for source in given:
            if isinstance(source, Source) and plain_name(source.name) == plain_name(name):
                return source.shape.vector
        for catalogue in self.catalogues:
            if (row := catalogue.find(name)) is not None:
                return np.asarray(catalogue.vectors[row])
        if not given and not self.catalogues:
            raise InputError(f"selection.target is {name!r}, but the model has no source or catalogue to find it in.")
        raise unknown(
            "selection.target", name, [*(one.name for one in given), *(n for c in self.catalogues for n in c.names)]
        )

    def sources(self, recipes: Sequence[Recipe], circle: tuple[float, float, float]) -> tuple[list[Source], set[str]]:
        """All but the saved ones; and the names of those whose freedom is left to the defaults."""
        chosen: dict[str, tuple[Source, set[str]]] = {}
        defaulted, merge = set[str](), all(section.merge_sources for section in self._sections)
        for collection in self._collections.values():
            if isinstance(collection, Model):
                found = [(source, {plain_name(source.name)}) for source in collection.sources]
                defaulted -= set(collection.names)
            else:
                rows = np.flatnonzero(self._in_region(collection.vectors, recipes, circle)).tolist()
                found = [(collection.source(row), collection.aliases(row)) for row in rows]
                defaulted |= {source.name for source, _ in found}
            names = {name for source, aliases in found for name in (aliases if merge else [plain_name(source.name)])}
            chosen = {name: pair for name, pair in chosen.items() if not pair[1] & names}
            chosen |= {source.name: (source, aliases) for source, aliases in found}
        own = {plain_name(emitter.name) for emitter in (*self.listed.values(), *self.saved)}
        sources = {name: source for name, (source, _) in chosen.items() if plain_name(name) not in own}
        for entry in (entry for section in self._sections for entry in section.sources if only_frees(entry)):
            wanted = plain_name(entry.name)
            matches = [n for n in sources if plain_name(n) == wanted] or [n for n in sources if wanted in chosen[n][1]]
            if not matches:
                raise InputError(
                    f"source {entry.name!r}: it needs a position, as no catalogue has it within the region."
                )
            if entry.free is not None:
                sources[matches[0]] = with_freedom(sources[matches[0]], entry)
                defaulted.discard(matches[0])
        return [*self.listed.values(), *sources.values()], defaulted & sources.keys()

    def _in_region(self, vectors: Array, recipes: Sequence[Recipe], circle: tuple[float, float, float]) -> Array:
        """Without either limit, the region is the sky whose photons reach the field."""
        cones = [recipe.selection.cone for recipe in recipes if recipe.photon_files and recipe.selection.cone]
        centre, frame = to_vector(*(cones[0] if cones else circle)[:2]), recipes[0].grid.frame if recipes else "icrs"
        distances, inside = separation(vectors, centre), np.zeros(len(vectors), bool)
        for section in self._sections:
            own = distances < (section.src_radius or (180 if section.src_roiwidth else circle[2]))
            if section.src_roiwidth:
                chart = WcsGrid.around(tuple(to_lonlat(named_axes(frame) @ centre)), 1, 1.0, frame=frame)
                own &= np.abs(chart.to_pixel(vectors)).max(axis=0) < section.src_roiwidth / 2
            inside |= own
        return inside

    def backgrounds(self, settings: Settings, recipe: Recipe | None) -> list[Background]:
        """One component's diffuse emission. The section's own files replace those of an XML model."""
        section, disabled = settings.model, settings.gtlike.edisp_disable
        models = [self._collections[text] for text in (*section.catalogs, *section.diffuse_xml) if is_xml(text)]
        given: list[Emitter] = [*(e for model in models if isinstance(model, Model) for e in model), *self.saved]
        found = {
            one.name: one for one in given if isinstance(one, Background) and one.diffuse and not settings.data.dataset
        }
        defaults = recipe is not None and bool(recipe.photon_files) and not section.background
        for key, of_cube in (("galdiff", True), ("isodiff", False), ("limbdiff", None)):
            stated = [name for name, one in found.items() if one.diffuse and bool(one.diffuse.cube) is of_cube]
            emission = [self._emission(text) for text in getattr(section, key) or ()]
            if getattr(section, key) is None and defaults and of_cube is not None and not stated:
                emission = [self._emission(GALACTIC_MODEL) if of_cube else self._isotropic(recipe)]
            if len(stated) == len(emission) == 1:
                found[stated[0]] = _with_file_of(found[stated[0]], emission[0])
                continue
            for number, diffuse in enumerate(emission):
                name = key if len(emission) == 1 else f"{key}{number:02d}"
                tilt = Parameter(0.0, key == "galdiff", -1, 1)
                found[name] = Background(
                    name, tilt=tilt, diffuse=replace(diffuse, dispersed=bool(diffuse.cube) or disabled is not None)
                )
        for number, entry in enumerate(section.diffuse):
            name = entry.name or (f"diffuse{number:02d}" if len(section.diffuse) > 1 else "diffuse")
            found[name] = Background(name, diffuse=self._emission(entry.file))
        for name in set(disabled or ()) & {*self.listed}:
            raise InputError(f"gtlike.edisp_disable names {name!r}, but only diffuse emission can be left undispersed.")
        return [self._located(one, one.name in (disabled or ())) for one in found.values()]

    def _emission(self, text: str) -> Diffuse:
        path = locate(text, self._folder, self._folders)
        if ".fit" in path.name.lower():
            return Diffuse(str(path))
        return Diffuse(spectrum=TableSpectrum(**read_spectrum_table(path), norm=Parameter(1.0, False)))

    def _isotropic(self, recipe: Recipe | None) -> Diffuse:
        assert recipe is not None
        return Diffuse(spectrum=isotropic_spectrum(recipe.selection, recipe.selection.irfs(recipe.irfs), self._folders))

    def _located(self, background: Background, undispersed: bool) -> Background:
        diffuse = background.diffuse
        assert diffuse
        cube = diffuse.cube and str(locate(diffuse.cube, self._folder, self._folders).absolute())
        return background.with_diffuse(replace(diffuse, cube=cube, dispersed=diffuse.dispersed and not undispersed))


def _with_file_of(background: Background, other: Diffuse) -> Background:
    assert background.diffuse
    return background.with_diffuse(
        replace(background.diffuse, **{"cube": other.cube} if other.cube else {"spectrum": other.spectrum})
    )
