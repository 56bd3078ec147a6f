"""The model section of a configuration, turned into sources and diffuse emission."""

import logging
import re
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
from gammalike.lat.selection import PARTITIONS
from gammalike.lat.xml_reader import read_xml
from gammalike.models.model import Model
from gammalike.models.more_spectra import TableSpectrum
from gammalike.models.parameter import Parameter
from gammalike.models.sources import Background, Diffuse, Emitter, Source
from gammalike.sky.directions import named_axes, separation, to_lonlat, to_vector
from gammalike.sky.values import Array
from gammalike.sky.wcs_grid import WcsGrid
from gammalike.storage import PathLike, read_saved

log = logging.getLogger("gammalike")

# In degrees; closer than the LAT can separate two sources.
_COINCIDENT = 0.05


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
        self._sections, self._folder = [settings.model for settings in every], folder.absolute()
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

    @property
    def xml_sources(self) -> list[Source]:
        return [source for one in self._collections.values() if isinstance(one, Model) for source in one.sources]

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
        for text, collection in self._collections.items():
            if isinstance(collection, Model):
                whole = not any(text in one.catalogs and (one.src_radius or one.src_roiwidth) for one in self._sections)
                near = (
                    s for s in collection.sources if whole or self._in_region(s.shape.vector[None], recipes, circle)[0]
                )
                found = [(source, {plain_name(source.name)}) for source in near]
                defaulted -= set(collection.names)
            else:
                rows = np.flatnonzero(self._in_region(collection.vectors, recipes, circle)).tolist()
                found = [(collection.source(row), collection.aliases(row)) for row in rows]
                defaulted |= {source.name for source, _ in found}
            names = {name for source, aliases in found for name in (aliases if merge else [plain_name(source.name)])}
            chosen = {name: pair for name, pair in chosen.items() if not pair[1] & names}
            chosen |= {source.name: (source, aliases) for source, aliases in found}
        sources = {name: source for name, (source, _) in chosen.items()}
        for own in (one for one in (*self.listed.values(), *self.saved) if isinstance(one, Source)):
            distances = {name: separation(one.shape.vector, own.shape.vector) for name, one in sources.items()}
            nearest, wanted = sorted(sources, key=distances.__getitem__), plain_name(own.name)
            same = [n for n in nearest if plain_name(n) == wanted] or [
                n for n in nearest if merge and wanted in chosen[n][1]
            ]
            if same:
                del sources[same[0]]
            elif nearest and distances[nearest[0]] < _COINCIDENT:
                log.warning(
                    "%s is %.3f° from %s, and the two will share their photons. To replace it, use its name.",
                    *(own.name, distances[nearest[0]], nearest[0]),
                )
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
        extra = {
            name
            for text in section.diffuse_xml
            if isinstance(one := self._collections[text], Model)
            for name in one.names
        }
        # A whole model has all the emission that its author wanted, under whatever names.
        covered = {
            "galdiff" if one.diffuse and one.diffuse.cube else "isodiff"
            for one in found.values()
            if one.name not in extra
        }
        for number, entry in enumerate(section.diffuse):
            name = entry.name or (f"diffuse{number:02d}" if len(section.diffuse) > 1 else "diffuse")
            found[name] = Background(name, diffuse=self._emission(entry.file))
        raw = recipe if recipe and recipe.photon_files and not section.background else None
        for key in ("galdiff", "isodiff", "limbdiff"):
            files = [Path(text).name for text in getattr(section, key) or ()]
            stated = [name for name, one in found.items() if _role(one) == key or _file_name(one) in files]
            emission = [self._emission(text) for text in getattr(section, key) or ()]
            if raw and getattr(section, key) is None and (stated or key not in covered):
                # A saved or XML model holds one isotropic spectrum, but each event type has its own.
                shared = len(stated) == 1 < len(self._sections) and stated[0] not in [
                    one.name for one in section.diffuse
                ]
                if key == "isodiff" and (not stated or (shared and _is_published(found[stated[0]]))):
                    emission = [self._isotropic(raw)]
                elif key == "galdiff" and not stated:
                    emission = [self._emission(GALACTIC_MODEL)]
            elif raw and key == "isodiff":
                _warn_of_other_photons(section.isodiff or (), raw)
            if len(stated) == len(emission) == 1:
                found[stated[0]] = _with_file_of(found[stated[0]], emission[0])
                continue
            for number, diffuse in enumerate(emission):
                name = key if len(emission) == 1 else f"{key}{number:02d}"
                tilt = Parameter(0.0, key == "galdiff", -1, 1)
                found[name] = Background(
                    name, tilt=tilt, diffuse=replace(diffuse, dispersed=bool(diffuse.cube) or disabled is not None)
                )
        if others := sorted(set(disabled or ()) - {*found, "galdiff", "isodiff", "limbdiff"}):
            raise InputError(
                f"gtlike.edisp_disable names {others[0]!r}, but only diffuse emission can be left undispersed. "
                f"The model has {', '.join(found) or 'none'}."
            )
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


def _file_name(background: Background) -> str:
    assert background.diffuse
    return Path(background.diffuse.cube or getattr(background.diffuse.spectrum, "file", "")).name


def _role(background: Background) -> str | None:
    """Which of the two standard kinds of emission its name or its file's shows it to be, if any."""
    assert background.diffuse
    names = f"{background.name} {_file_name(background)}".lower()
    if background.diffuse.cube:
        return "galdiff" if re.search(r"(?<![a-z])gal|iem", names) else None
    return "isodiff" if re.search(r"iso|extragal|\begb?\b|\beg_", names) else None


def _is_published(isotropic: Background) -> bool:
    """Whether it is a standard spectrum, or the default's mean of several."""
    name = _file_name(isotropic)
    return name.startswith("iso_P8") or (not name and isotropic.name == "isodiff")


def _warn_of_other_photons(files: Sequence[str], recipe: Recipe) -> None:
    own = recipe.selection
    release, kind, _ = own.irfs(recipe.irfs).split("_")
    for file in files:
        if parts := re.match(r"iso_(P8R\d)_([A-Z0-9]+)_V\d+_(?:([A-Z]+\d?)_)?v", Path(file).name):
            fitting = [parts[3]] == own.types if parts[3] else own.evtype in PARTITIONS
            if parts.groups()[:2] != (release, kind) or not fitting:
                log.warning(
                    "%s is not for these photons (%s %s %s). Leave model.isodiff out to get the one that is.",
                    *(parts.string, release, kind, "+".join(own.types)),
                )


def _with_file_of(background: Background, other: Diffuse) -> Background:
    assert background.diffuse
    return background.with_diffuse(
        replace(background.diffuse, **{"cube": other.cube} if other.cube else {"spectrum": other.spectrum})
    )
