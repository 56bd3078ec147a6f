"""The sources that the model sections of a configuration list."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gammalike.config.entries import has_position, only_frees, source_from_entry, with_freedom
from gammalike.config.schema import Entry, ModelSection, Settings
from gammalike.errors import InputError, unknown
from gammalike.lat.catalogues import Catalogue, plain_name
from gammalike.lat.recipe import Recipe
from gammalike.lat.xml_reader import read_xml, read_xml_in
from gammalike.models.model import Model
from gammalike.models.shapes import Point
from gammalike.models.sources import Source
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


class _Listed(NamedTuple):
    source: Source
    aliases: set[str]
    """All its names, as `plain_name` has them."""
    defaulted: bool = False
    """Whether its freedom is left to the defaults."""
    from_entry: bool = False


class Sources(NamedTuple):
    listed: dict[str, _Listed]
    absent: list[set[str]]
    """For each component, those that only others list."""
    saved: dict[str, _Listed]

    @property
    def all(self) -> list[Source]:
        return [one.source for one in sorted(self.listed.values(), key=lambda one: not one.from_entry)]

    @property
    def defaulted(self) -> set[str]:
        return {name for name, one in self.listed.items() if one.defaulted}

    def named(self, name: str) -> str | None:
        return next(iter(_matches(self.listed | self.saved, name)), None)


class _Region(NamedTuple):
    centre: Array
    frame: str
    reach: float
    """The radius of the sky whose photons reach the field."""


class SkyModel:
    def __init__(self, every: Sequence[Settings]) -> None:
        self.every = every
        self.saved = [
            emitter
            for file in sorted({one.model.saved for one in every if one.model.saved})
            for emitter in read_model(file)
        ]
        self.collections: dict[str, Catalogue | Model] = {}
        for settings in every:
            places = settings.places
            for text in (*settings.model.catalogs, *settings.model.diffuse_xml):
                if text not in self.collections:
                    xml = is_xml(text)
                    self.collections[text] = (
                        read_xml_in(places.locate(text), places) if xml else Catalogue(text, places)
                    )

    @property
    def catalogues(self) -> list[Catalogue]:
        return [one for one in self.collections.values() if isinstance(one, Catalogue)]

    @property
    def xml_sources(self) -> list[Source]:
        return [source for one in self.collections.values() if isinstance(one, Model) for source in one.sources]

    @property
    def keys(self) -> list[str]:
        """For each component; equal where they list the same sources."""
        others = {"galdiff", "isodiff", "background"}
        return [one.model.model_dump_json(exclude=others, warnings=False) for one in self.every]

    def find_target(self, name: str) -> Array:
        entries = [(entry, one.places) for one in self.every for entry in _entries(one.model)]
        for entry, places in entries:
            if plain_name(entry.name) == plain_name(name) and has_position(entry):
                return source_from_entry(entry, places, None).shape.vector
        if (vector := self._position_of(name)) is not None:
            return vector
        if any(plain_name(entry.name) == plain_name(name) for entry, _ in entries):
            raise InputError(f"selection.target is {name!r}, but that source has no position. Give its ra and dec.")
        names = [one.name for one in (*(entry for entry, _ in entries), *self.saved, *self.xml_sources)]
        if not (names := names + [name for catalogue in self.catalogues for name in catalogue.names]):
            raise InputError(f"selection.target is {name!r}, but the model has no source or catalogue to find it in.")
        raise unknown("selection.target", name, names)

    def _position_of(self, name: str) -> Array | None:
        """In a saved model, an XML model or a catalogue, however far away."""
        for source in (*self.saved, *self.xml_sources):
            if isinstance(source, Source) and plain_name(source.name) == plain_name(name):
                return source.shape.vector
        for catalogue in self.catalogues:
            if (row := catalogue.find(name)) is not None:
                return np.asarray(catalogue.vectors[row])
        return None

    def sources(self, recipes: Sequence[Recipe], circle: tuple[float, float, float]) -> Sources:
        """Where components' catalogues differ on a source, the first one's stands."""
        cones = [recipe.selection.cone for recipe in recipes if recipe.photon_files and recipe.selection.cone]
        centre = to_vector(*(cones[0] if cones else circle)[:2])
        region = _Region(centre, recipes[0].grid.frame if recipes else "icrs", circle[2])
        # Most components have the same sources, which are then worked out, and warned of, once.
        keys = self.keys
        distinct = {key: self._own(self.every[keys.index(key)], region) for key in dict.fromkeys(keys)}
        together: dict[str, _Listed] = {}
        for name, one in (pair for own in distinct.values() for pair in own.items()):
            first = together.setdefault(name, one)
            if one.from_entry and first.from_entry and one.source != first.source:
                raise InputError(f"source {name!r} differs between components. Give each version its own name.")
            if one.from_entry:
                together[name] = one
        saved = {one.name: _Listed(one, set()) for one in self.saved if isinstance(one, Source)}
        return Sources(together, [together.keys() - distinct[key].keys() for key in keys], saved)

    def _own(self, settings: Settings, region: _Region) -> dict[str, _Listed]:
        """One component's sources."""
        section, chosen = settings.model, dict[str, _Listed]()
        for text in (*section.diffuse_xml, *section.catalogs):
            later = self._in_collection(text, section, region)
            if section.merge_sources:
                names = {name for _, matching in later for name in matching}
                chosen = {name: one for name, one in chosen.items() if not one.aliases & names}
            else:
                names = {name for one in chosen.values() for name in one.aliases}
                later = [(one, matching) for one, matching in later if not matching & names]
            chosen |= {one.source.name: one for one, _ in later}
        for source in self.saved:
            if isinstance(source, Source):
                _make_room(chosen, source)
        own: dict[str, _Listed] = {}
        for entry in _entries(section):
            if not entry.name:
                raise InputError("an entry of model.sources has no name.")
            if entry.name in own:
                raise InputError(f"The name {entry.name!r} is used 2 times in model.sources.")
            same = next(iter(_matches(chosen, entry.name)), None)
            if not (same and only_frees(entry)):
                source = self._from_entry(entry, settings, region, chosen[same].source if same else None)
                own[entry.name] = _Listed(source, _make_room(chosen, source), from_entry=True)
            elif entry.free is not None:
                chosen[same] = _Listed(
                    with_freedom(chosen[same].source, entry.free), chosen[same].aliases, from_entry=True
                )
        return own | chosen

    def _from_entry(self, entry: Entry, settings: Settings, region: _Region, same: Source | None) -> Source:
        known = same.shape if same else None
        if not known and not has_position(entry):
            if only_frees(entry) and entry.free is not None:
                raise InputError(
                    f"source {entry.name!r}: it needs a position, as no catalogue has it within the region."
                )
            if (vector := self._position_of(entry.name)) is not None:
                known = Point(*map(float, to_lonlat(vector)))
            else:
                log.warning("%s has no position and is in no catalogue, so it is put at the centre.", entry.name)
        return source_from_entry(entry, settings.places, region.centre, known)

    def _in_collection(self, text: str, section: ModelSection, region: _Region) -> list[tuple[_Listed, set[str]]]:
        """Each source within the region, with the names by which it matches one that is listed earlier."""
        collection = self.collections[text]
        if isinstance(collection, Model):
            vectors = np.reshape([source.shape.vector for source in collection.sources], (-1, 3))
            inside = self._inside(vectors, region._replace(reach=np.inf))
            near = [source for source, kept in zip(collection.sources, inside, strict=True) if kept]
            return [(_Listed(source, {plain_name(source.name)}), {plain_name(source.name)}) for source in near]
        found = []
        for row in np.flatnonzero(self._inside(collection.vectors, region)).tolist():
            listed = _Listed(collection.source(row), collection.aliases(row), defaulted=True)
            found.append((listed, collection.aliases(row, section.assoc_xmatch_columns)))
        return found

    def _inside(self, vectors: Array, region: _Region) -> Array:
        """Within the circle and the square of any component. Without either limit, within the region's reach."""
        distances, inside = separation(vectors, region.centre), np.zeros(len(vectors), bool)
        for section in (one.model for one in self.every):
            half = section.src_radius_roi if section.src_roiwidth is None else section.src_roiwidth / 2
            usual = region.reach if half is None else np.inf
            own = distances < (usual if section.src_radius is None else section.src_radius)
            if half is not None and len(vectors):
                chart = WcsGrid.around(
                    tuple(to_lonlat(named_axes(region.frame) @ region.centre)), 1, 1.0, frame=region.frame
                )
                own &= np.abs(chart.to_pixel(vectors)).max(axis=0) < half
            inside |= own
        return inside


def _entries(section: ModelSection) -> list[Entry]:
    return [entry for entry in section.sources if not entry.is_diffuse]


def _matches(listed: dict[str, _Listed], name: str) -> list[str]:
    """The source of this name, or else those that have it as an association."""
    wanted = plain_name(name)
    return [key for key in listed if plain_name(key) == wanted] or [
        key for key in listed if wanted in listed[key].aliases
    ]


def _make_room(chosen: dict[str, _Listed], source: Source) -> set[str]:
    """Remove the source that this one replaces, and return the names of both."""
    distances = {name: separation(one.source.shape.vector, source.shape.vector) for name, one in chosen.items()}
    if same := _matches(chosen, source.name):
        return {plain_name(source.name), *chosen.pop(min(same, key=distances.__getitem__)).aliases}
    if distances and distances[nearest := min(distances, key=distances.__getitem__)] < _COINCIDENT:
        log.warning(
            "%s is %.3f° from %s, and the two will share their photons. To replace it, use its name.",
            *(source.name, distances[nearest], nearest),
        )
    return {plain_name(source.name)}
