"""The entries of a model section, turned into sources and diffuse emission by fermipy's rules."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from astropy.coordinates import SkyCoord

from gammalike.config.schema import Entry, Setting
from gammalike.errors import InputError, unknown
from gammalike.lat.model_types import (
    SHAPES,
    Key,
    make_background,
    make_mapped,
    make_shape,
    make_spectrum,
    read_spectrum_table,
    scaled,
    spectrum_keys,
    type_of,
)
from gammalike.lat.places import Places
from gammalike.lat.products import read_template
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import PER_R68, Shape, Template
from gammalike.models.sources import Background, Diffuse, Source
from gammalike.models.spectra import Spectrum
from gammalike.sky.directions import as_radec, named_axes, to_lonlat, to_vector
from gammalike.sky.values import Array
from gammalike.sky.wcs_grid import WcsGrid

_POSITIONS = (
    ("ra", "dec"),
    ("glon", "glat"),
    ("offset_ra", "offset_dec"),
    ("offset_glon", "offset_glat"),
    ("RA", "DEC"),
)


def only_frees(entry: Entry) -> bool:
    """Whether it just says what is free in a source that a catalogue provides."""
    return entry.model_fields_set <= {"name", "free"}


def has_position(entry: Entry) -> bool:
    keys = {*entry.model_fields_set, *entry.spatial_pars}
    return not keys.isdisjoint({"radec", "Spatial_Filename", *(key for pair in _POSITIONS for key in pair)})


def with_freedom(source: Source, freed: list[str]) -> Source:
    """With just these parameters free. Their names may be the Fermitools' or gammalike's own."""
    parts: list[Any] = [source.spectrum] if isinstance(source.shape, Template) else [source.spectrum, source.shape]
    known = {name: key.argument for part in parts for name, key in type_of(part)[1].items() if key.free is not None}
    if not isinstance(source.shape, Template):
        known |= {"glon": "ra", "glat": "dec", "SpatialWidth": list(source.shape.parameters)[-1]}
    known |= {argument: argument for argument in known.values()}
    for key in set(freed) - known.keys():
        raise unknown(f"free parameter of {source.name}", key, known)
    if len({"glon", "glat"} & set(freed)) == 1:
        raise InputError("glon and glat can be freed only together. Use ra and dec.")
    arguments = {known[key] for key in freed}
    return source.with_parameters({key: replace(one, free=key in arguments) for key, one in source.parameters.items()})


def source_from_entry(entry: Entry, places: Places, centre: Array | None, known: Shape | None = None) -> Source:
    """With no position it has that of the `known` source of its name, and its shape too; or else the `centre`."""
    try:
        kind = entry.SpectrumType or "PowerLaw"
        keys, given = spectrum_keys(kind), _settings(entry)
        spectral = {name: given.pop(name) for name in keys if name in given} | entry.spectral_pars
        # fermipy's manual gives a LogParabola a Scale too, which does no harm unless Eb is another energy.
        if "Scale" in given and ("Eb" not in keys or given["Scale"] == spectral.get("Eb", Setting(value=1e3))):
            del given["Scale"]
        table = entry.file or entry.Spectrum_Filename or entry.filefunction
        spectrum = _spectrum(kind, keys, spectral, table, places, rescale=True)
        shape = _shape(entry, given | entry.spatial_pars, places, centre, known)
        source = Source(entry.name, shape, spectrum)
        if entry.Spatial_Filename and isinstance(shape, Template):
            factor = _parameter("Prefactor", entry.spatial_pars.get("Prefactor", Setting()), Key("factor", 1.0))
            source = make_mapped(entry.name, shape, spectrum, factor.value)
        return source if entry.free is None else with_freedom(source, entry.free)
    except InputError as error:
        raise InputError(f"source {entry.name!r}: {error}") from None


def background_from_entry(entry: Entry, name: str, places: Places, *, tilted: bool = False) -> Background:
    """A map cube times a power law whose index is free if `tilted`, or an isotropic spectrum."""
    if not (
        text := entry.file or entry.Spatial_Filename or entry.mapcube or entry.Spectrum_Filename or entry.filefunction
    ):
        raise InputError(f"the diffuse emission {name!r} needs a file.")
    path = places.locate(text)
    cube = str(path) if ".fit" in path.name.lower() else None
    kind = entry.SpectrumType or "PowerLaw" if cube else "FileFunction"
    keys = spectrum_keys(kind)
    if kind == "PowerLaw":
        flat = keys["Index"]._replace(default=0.0, limits=(-1, 1), free=tilted)
        keys = keys | {"Prefactor": keys["Prefactor"]._replace(default=1.0), "Index": flat}
    try:
        given = _settings(entry) | entry.spectral_pars
        if entry.free is not None:
            for key in set(entry.free) - keys.keys():
                raise unknown("free parameter", key, keys)
            given |= {key: given.get(key, Setting()).model_copy(update={"free": key in entry.free}) for key in keys}
        table = entry.Spectrum_Filename if cube else str(path)
        spectrum = _spectrum(kind, keys, given, table, places, rescale=False)
        return make_background(name, spectrum, 1.0, Diffuse(cube))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _settings(entry: Entry) -> dict[str, Setting]:
    return {name: one for name, one in entry if isinstance(one, Setting)}


def _require_among(given: Mapping[str, Setting], names: list[str], kind: str) -> None:
    for name in given.keys() - set(names):
        raise InputError(f"{name} has no place in a {kind}, which takes {', '.join(names)}.")


def _spectrum(
    kind: str, keys: dict[str, Key], given: dict[str, Setting], file: str | None, places: Places, *, rescale: bool
) -> Spectrum:
    _require_among(given, list(keys), kind)
    if bool(file) != kind.endswith("FileFunction"):
        raise InputError(f"a file has no place in a {kind}." if file else "it needs Spectrum_Filename.")
    physical = {name: _parameter(name, given.get(name, Setting()), key, rescale=rescale) for name, key in keys.items()}
    return make_spectrum(kind, physical, read_spectrum_table(places.locate(file)) if file else {})


def _parameter(name: str, setting: Setting, key: Key, *, rescale: bool = False) -> Parameter:
    """With the Fermitools' sign.

    Where no scale is given and `rescale` is set, fermipy takes the power of ten nearest to a positive value for the
    scale, so that limits are in that unit. Limits that leave out the value are widened to it.
    """
    value = key.default if setting.value is None else setting.value
    scale = key.scale if setting.scale is None else setting.scale
    if setting.scale is None and key.sign < 0 and value * scale >= 1:
        raise InputError(
            f"{name} as written makes the spectrum rise as E^{value * scale:g}. For a falling one write "
            f"{name}: {-value:g}, and for this one {name}: {{value: {value:g}, scale: {scale:g}}}."
        )
    power = 10.0 ** round(math.log10(value * scale)) if 1e-300 < value * scale < 1e300 else 1.0
    low = -math.inf if setting.min is None else setting.min
    high = math.inf if setting.max is None else setting.max
    # Limits that hold the value only as they are written were not meant in that unit.
    if rescale and setting.scale is None and (low <= value / power <= high or not low <= value <= high):
        low, high = low * power, high * power
    free = bool(key.free) if setting.free is None else setting.free
    written = scaled(Parameter(value, free, min(low, value), max(high, value)), scale)
    # A small starting value must not shrink the default limits, as it does in fermipy.
    least, most = sorted(limit * key.scale * max(power, 1) for limit in key.limits)
    return replace(
        written,
        min=min(least, written.value) if written.min is None else written.min,
        max=max(most, written.value) if written.max is None else written.max,
    )


def _shape(entry: Entry, given: dict[str, Setting], places: Places, centre: Array | None, known: Shape | None) -> Shape:
    stated = entry.SpatialModel or entry.SpatialType or ("SpatialMap" if entry.Spatial_Filename else "PointSource")
    form = stated.replace("PointSource", "SkyDirFunction")
    if known and not (given or entry.radec or entry.SpatialModel or entry.SpatialType or entry.Spatial_Filename):
        return known
    if form not in (*SHAPES, "SpatialMap"):
        raise InputError(
            f"SpatialModel {stated!r} is not supported. Choose PointSource, RadialDisk, RadialGaussian or SpatialMap."
        )
    sizes = list(SHAPES[form][1])[2:] if form in SHAPES else []
    allowed = [*(key for pair in _POSITIONS for key in pair), *sizes, *(["SpatialWidth"] if sizes else [])]
    if stray := sorted(given.keys() - set(allowed) - ({"Prefactor"} & entry.spatial_pars.keys())):
        kind = entry.SpectrumType or "PowerLaw"
        takes = ", ".join([*sizes, *spectrum_keys(kind)])
        raise InputError(f"{stray[0]} has no place in a {stated} with a {kind}, which takes {takes}.")
    if bool(entry.Spatial_Filename) != (form == "SpatialMap"):
        raise InputError(
            "it needs Spatial_Filename." if form == "SpatialMap" else f"a file has no place in a {stated}."
        )
    if entry.Spatial_Filename:
        return read_template(places.locate(entry.Spatial_Filename))
    kind_of_shape, keys = SHAPES[form]
    physical = dict(zip(("RA", "DEC"), _position(entry, given, known.vector if known else centre, centre), strict=True))
    for size in sizes:
        if "SpatialWidth" in given:
            width = _parameter(size, given["SpatialWidth"], keys[size])
            physical[size] = scaled(width, PER_R68[kind_of_shape])  # type: ignore[index]
        else:
            physical[size] = _parameter(size, given.get(size, Setting()), keys[size])
    return make_shape(form, physical)


def _position(entry: Entry, given: dict[str, Setting], usual: Array | None, centre: Array | None) -> list[Parameter]:
    """ra and dec, from the first of fermipy's ways to give them."""
    for first, second in _POSITIONS:
        if (first in given) != (second in given):
            raise InputError(f"it needs a position, with both {first} and {second}.")
    pair = next((pair for pair in _POSITIONS if pair[0] in given), None)
    if entry.radec:
        try:
            place = SkyCoord(*np.atleast_1d(entry.radec).tolist(), unit="deg")
        except ValueError:
            raise InputError(f"radec must be two angles in degrees, not {entry.radec!r:.60}.") from None
        return [Parameter(angle, False) for angle in as_radec(place)]
    if not pair:
        if usual is None:
            raise InputError("it needs a position, as ra and dec or as glon and glat.")
        return [Parameter(float(angle), False) for angle in to_lonlat(usual)]
    lon, lat = (_parameter(name, given[name], Key(name, 0.0)) for name in pair)
    if pair[0].lower() == "ra":
        return [lon, lat]
    if lon.free != lat.free or np.isfinite([*lon.limits, *lat.limits]).any():
        raise InputError(f"{pair[0]} and {pair[1]} can be freed only together and without limits. Use ra and dec.")
    frame = "galactic" if pair[0].endswith("glon") else "icrs"
    if not pair[0].startswith("offset"):
        vector = to_vector(*as_radec((lon.value, lat.value))) @ named_axes(frame)
    elif centre is None:
        raise InputError("the field's centre cannot be given by an offset from itself.")
    else:
        chart = WcsGrid.around(tuple(to_lonlat(named_axes(frame) @ centre)), 1, 1.0, frame=frame)
        # As in fermipy, an offset runs with a map's columns, which is towards the west.
        vector = to_vector(*chart.wcs.all_pix2world(lon.value, lat.value, 0)) @ named_axes(frame)
    return [Parameter(float(angle), lon.free) for angle in to_lonlat(vector)]
