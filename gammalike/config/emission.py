"""The diffuse emission of one component. Each part has the role of the key that it is under."""

import filecmp
import logging
import re
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from gammalike.config.entries import background_from_entry
from gammalike.config.schema import Entry, Settings
from gammalike.config.sky_model import SkyModel
from gammalike.errors import InputError
from gammalike.lat.catalogues import plain_name
from gammalike.lat.defaults import GALACTIC_MODEL, isotropic_spectrum
from gammalike.lat.places import Places, is_file
from gammalike.lat.recipe import Recipe
from gammalike.lat.selection import PARTITIONS
from gammalike.models.model import Model
from gammalike.models.sources import Background, Diffuse

log = logging.getLogger("gammalike")

# The files that the LAT team publishes as the Galactic and the isotropic emission.
_PUBLISHED = {
    "galdiff": re.compile(r"gll_iem_v0\d(_rev1|_coarse)?\.fits?(\.gz)?"),
    "isodiff": re.compile(r"iso_(P8R\d)_([A-Z0-9]+)_V\d+(?:_([A-Z]+\d?))?(?:_v\d+)?\.txt"),
}


def backgrounds_of(sky: SkyModel, settings: Settings, recipe: Recipe | None) -> list[Background]:
    """From its XML and saved models, and from its keys, which give those models' own emission its files."""
    section, disabled = settings.model, settings.gtlike.edisp_disable
    extra, whole = _in_models(sky, section.diffuse_xml), _in_models(sky, section.catalogs)
    whole |= {one.name: one for one in sky.saved if isinstance(one, Background) and one.diffuse}
    if settings.data.dataset:
        extra, whole = {}, {}
    found, names = extra | whole, dict[str, str]()
    raw = recipe if recipe and recipe.photon_files and not section.background else None
    listed = {key: _listed(settings, key) for key in ("diffuse", "sources", "galdiff", "isodiff", "limbdiff")}
    for key, own in listed.items():
        if raw and key in _PUBLISHED and getattr(section, key) is None:
            own = _default(key, settings, raw, found, whole, several=len(sky.every) > 1)
        for background in own:
            unclaimed = {name: one for name, one in (extra | whole).items() if name not in names.values()}
            published = whole if len(own) == 1 else {}
            if same := _same_emission(background, key, unclaimed, published, settings.diffuse_places):
                found[same.name] = _with_file_of(same, background)
            elif background.name in found:
                raise InputError(f"The name {background.name!r} is used for two kinds of diffuse emission.")
            else:
                found[background.name] = background
            for alias in (background.name, _file_name(background).split(".")[0]):
                names[alias] = (same or background).name
            if raw and key == "isodiff":
                _warn_of_other_photons(_file_name(background), raw)
    names = {plain_name(alias): name for alias, name in (names | {name: name for name in found}).items()}
    for name in disabled or ():
        # fermipy passes over a name that the model lacks, but one that is nearly right is a slip.
        if (
            name not in listed
            and plain_name(name) not in names
            and (near := get_close_matches(name, found, cutoff=0.85))
        ):
            raise InputError(f"gtlike.edisp_disable names {name!r}, which the model lacks. Did you mean {near[0]!r}?")
    undispersed = {names.get(plain_name(name)) for name in disabled or ()}
    return [_located(one, settings, dispersed=name not in undispersed) for name, one in found.items()]


def _in_models(sky: SkyModel, texts: list[str]) -> dict[str, Background]:
    models = [one for text in texts if isinstance(one := sky.collections[text], Model)]
    return {one.name: one for model in models for one in model.backgrounds}


def _listed(settings: Settings, key: str) -> list[Background]:
    """Named as fermipy names them."""
    entries = [entry for entry in getattr(settings.model, key) or () if key != "sources" or entry.is_diffuse]
    found = []
    for number, entry in enumerate(entries):
        name = entry.name or (key if len(entries) == 1 else f"{key}{number:02d}")
        if key in _PUBLISHED and entry.file and not is_file(path := settings.diffuse_places.locate(entry.file)):
            raise InputError(
                f"{path} does not exist. Correct its path, or leave model.{key} out to get the standard one."
            )
        background = background_from_entry(entry, name, settings.diffuse_places, tilted=key == "galdiff")
        # A published isotropic spectrum is one of measured energies.
        measured = key in ("isodiff", "limbdiff") and not _diffuse(background).cube
        dispersed = not measured or settings.gtlike.edisp_disable is not None
        found.append(background.with_diffuse(replace(_diffuse(background), dispersed=dispersed)))
    return found


def _default(
    key: str,
    settings: Settings,
    recipe: Recipe,
    found: dict[str, Background],
    whole: dict[str, Background],
    *,
    several: bool,
) -> list[Background]:
    """The standard emission, unless the model has its own. A whole model has all that its author wanted."""
    of_its_kind = [one for one in whole.values() if bool(_diffuse(one).cube) == (key == "galdiff")]
    present = [one for one in found.values() if one.name == key or _PUBLISHED[key].fullmatch(_file_name(one))]
    if key == "galdiff":
        if of_its_kind or present:
            return []
        return [background_from_entry(Entry(file=GALACTIC_MODEL), key, settings.diffuse_places, tilted=True)]
    # A model holds one isotropic spectrum, but each event type has its own. Their mean, as a default, has no file.
    files = [_file_name(one) for one in present if one.name in whole]
    standard = [file for file in files if not file or _PUBLISHED[key].fullmatch(file)]
    if (of_its_kind or present) and not (several and len(standard) == 1):
        return []
    selection, shelves = recipe.selection, settings.places.shelves
    spectrum = isotropic_spectrum(selection, selection.irfs(recipe.irfs), shelves)
    return [Background(key, diffuse=Diffuse(spectrum=spectrum, dispersed=settings.gtlike.edisp_disable is not None))]


def _same_emission(
    listed: Background, key: str, others: dict[str, Background], published: dict[str, Background], places: Places
) -> Background | None:
    """The one of an XML or saved model that has a key's name or file; or else its one published file of that kind."""
    kin = [one for one in others.values() if _is_alike(_diffuse(one), _diffuse(listed))]
    same = [one for one in kin if one.name == listed.name]
    same = same or [one for one in kin if _may_be_same_file(_file(one), _file(listed), places)]
    if not same and key in _PUBLISHED:
        same = [one for one in kin if one.name in published and _PUBLISHED[key].fullmatch(_file_name(one))]
    return same[0] if len(same) == 1 else None


def _is_alike(first: Diffuse, second: Diffuse) -> bool:
    """Whether one's file can take the other's place: both are cubes, or both are tables."""
    if first.cube or second.cube:
        return bool(first.cube and second.cube)
    return type(first.spectrum) is type(second.spectrum)


def _diffuse(background: Background) -> Diffuse:
    assert background.diffuse
    return background.diffuse


def _file(background: Background) -> Path:
    return Path(_diffuse(background).cube or getattr(_diffuse(background).spectrum, "file", ""))


def _file_name(background: Background) -> str:
    return _file(background).name


def _may_be_same_file(in_model: Path, listed: Path, places: Places) -> bool:
    """A model's path that leads nowhere here was written for another machine."""
    if not listed.name or in_model.name != listed.name:
        return False
    try:
        return filecmp.cmp(places.find(str(in_model)), listed)
    except InputError, OSError:
        return True


def _with_file_of(background: Background, listed: Background) -> Background:
    own, other = _diffuse(background), _diffuse(listed)
    if other.cube:
        return background.with_diffuse(replace(own, cube=other.cube))
    assert own.spectrum and other.spectrum
    # A model may keep a factor on its table.
    return background.with_diffuse(replace(own, spectrum=other.spectrum.with_parameters(own.spectrum.parameters)))


def _located(background: Background, settings: Settings, *, dispersed: bool) -> Background:
    diffuse = _diffuse(background)
    cube = diffuse.cube and str(settings.diffuse_places.locate(diffuse.cube).absolute())
    return background.with_diffuse(replace(diffuse, cube=cube, dispersed=diffuse.dispersed and dispersed))


def _warn_of_other_photons(file: str, recipe: Recipe) -> None:
    own = recipe.selection
    release, kind, _ = own.irfs(recipe.irfs).split("_")
    if parts := _PUBLISHED["isodiff"].fullmatch(file):
        fitting = [parts[3]] == own.types if parts[3] else own.evtype in PARTITIONS
        if parts.groups()[:2] != (release, kind) or not fitting:
            log.warning(
                "%s is not for these photons (%s %s %s). Leave model.isodiff out to get the one that is.",
                *(file, release, kind, "+".join(own.types)),
            )
