"""The entries of model.sources, turned into sources."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gammalike.config.schema import Setting, SourceEntry
from gammalike.errors import InputError, unknown
from gammalike.lat.model_types import SHAPES, SPECTRA, Key, read_spectrum_table, type_of
from gammalike.lat.products import read_template
from gammalike.lat.resources import locate
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import PER_R68, Extended, Shape, Template
from gammalike.models.sources import Source
from gammalike.sky.directions import as_radec, named_axes, to_lonlat, to_vector

_POSITIONS = (("ra", "dec"), ("RA", "DEC"), ("glon", "glat"))


def only_frees(entry: SourceEntry) -> bool:
    """Whether it just says what is free in a source that a catalogue provides."""
    return entry.model_fields_set <= {"name", "free"}


def with_freedom(source: Source, entry: SourceEntry) -> Source:
    """The keys may be the Fermitools' or gammalike's own."""
    parts: list[Any] = [source.spectrum] if isinstance(source.shape, Template) else [source.spectrum, source.shape]
    known = {name: key.argument for part in parts for name, key in type_of(part)[1].items() if key.free is not None}
    known |= {argument: argument for argument in known.values()}
    for key in set(entry.free or ()) - known.keys():
        raise unknown(f"free parameter of {source.name}", key, known)
    freed = {known[key] for key in entry.free or ()}
    return source.with_parameters({key: replace(one, free=key in freed) for key, one in source.parameters.items()})


def source_from_entry(entry: SourceEntry, folder: Path, folders: Sequence[Path]) -> Source:
    """Its files are relative to `folder`, or else in one of `folders`."""
    try:
        return _source(entry, folder, folders)
    except InputError as error:
        raise InputError(f"source {entry.name!r}: {error}") from None


def _source(entry: SourceEntry, folder: Path, folders: Sequence[Path]) -> Source:
    # SpatialType is fermipy's other name for it.
    stated = entry.SpatialModel or entry.SpatialType or ("SpatialMap" if entry.Spatial_Filename else "PointSource")
    form, given = (
        stated.replace("PointSource", "SkyDirFunction"),
        {key: one for key, one in entry if isinstance(one, Setting)},
    )
    if entry.SpectrumType not in SPECTRA:
        raise InputError(f"SpectrumType {entry.SpectrumType!r} is not supported. Choose from {', '.join(SPECTRA)}.")
    if form not in (*SHAPES, "SpatialMap"):
        raise InputError(
            f"SpatialModel {stated!r} is not supported. Choose from PointSource, RadialDisk, "
            "RadialGaussian, SpatialMap."
        )
    for key, needed in (
        ("Spatial_Filename", form == "SpatialMap"),
        ("Spectrum_Filename", entry.SpectrumType == "FileFunction"),
    ):
        if bool(getattr(entry, key)) != needed:
            raise InputError(
                f"it needs {key}." if needed else f"{key} has no place in a {stated} with a {entry.SpectrumType}."
            )
    (spectrum, spectral), pair = (
        SPECTRA[entry.SpectrumType],
        next((p for p in _POSITIONS if given.keys() >= set(p)), ()),
    )
    if not pair and form in SHAPES:
        raise InputError("it needs a position, as ra and dec or as glon and glat.")
    spatial, per_width = dict(zip(pair, (Key("ra"), Key("dec")), strict=False)), 1.0
    for size, meaning in list(SHAPES[form][1].items())[2:] if form in SHAPES else ():
        by_width = "SpatialWidth" in given and (size not in given or size in spectral)
        spatial["SpatialWidth" if by_width or size in spectral else size], per_width = (
            meaning,
            PER_R68[cast(type[Extended], SHAPES[form][0])],
        )
    for key in given.keys() - spectral.keys() - spatial.keys():
        raise InputError(
            f"{key} has no place in a {stated} with a {entry.SpectrumType}, which takes "
            f"{', '.join(spatial | spectral)}."
        )
    variable = [
        key for key, meaning in (spectral | (spatial if form in SHAPES else {})).items() if meaning.free is not None
    ]
    for key in set(entry.free or ()) - set(variable):
        raise unknown("free parameter", key, variable)

    def arguments(keys: dict[str, Key]) -> dict[str, Any]:
        return {
            meaning.argument: _parameter(
                key, given.get(key), meaning, entry.free, per_width if key == "SpatialWidth" else 1
            )
            for key, meaning in keys.items()
        }

    table = read_spectrum_table(locate(entry.Spectrum_Filename, folder, folders)) if entry.Spectrum_Filename else {}
    shape: Shape
    if entry.Spatial_Filename:
        shape = read_template(locate(entry.Spatial_Filename, folder, folders))
    else:
        shape = SHAPES[form][0](**_equatorial(arguments(spatial)) if "glon" in pair else arguments(spatial))
    return Source(entry.name.strip(), shape, spectrum(**arguments(spectral), **table))


def _equatorial(place: dict[str, Parameter]) -> dict[str, Parameter]:
    lon, lat = place["ra"], place["dec"]
    if lon.free != lat.free or any(limit is not None for limit in (lon.min, lon.max, lat.min, lat.max)):
        raise InputError("glon and glat can be freed only together and without limits. Use ra and dec.")
    ra, dec = to_lonlat(to_vector(*as_radec((lon.value, lat.value))) @ named_axes("galactic"))
    return place | {"ra": Parameter(float(ra), lon.free), "dec": Parameter(float(dec), lon.free)}


def _parameter(key: str, setting: Setting | None, meaning: Key, freed: list[str] | None, factor: float) -> Any:
    if setting is None:
        if meaning.default is None:
            raise InputError(f"it needs {key}.")
        setting = Setting(value=meaning.default)
    if setting.scale is not None:
        factor *= setting.scale * meaning.sign
    if meaning.sign < 0 and setting.value * factor <= -1:
        raise InputError(
            f"{key} as written makes the spectrum rise as E^{-setting.value * factor:g}. "
            f"For a falling one write {key}: {abs(setting.value * factor):g}."
        )
    if meaning.free is None:
        return setting.value * factor
    low, high = (None if limit is None else limit * factor for limit in (setting.min, setting.max))
    usually = meaning.free if setting.free is None else setting.free
    free = usually if freed is None else key in freed
    return Parameter(setting.value * factor, free, *((low, high) if factor > 0 else (high, low)))
