"""The entries of model.sources, turned into sources."""

from typing import Any, NamedTuple

from gammalike.config.schema import Setting, SourceEntry
from gammalike.errors import InputError, unknown
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import Disk, Gaussian, Point, Shape
from gammalike.models.sources import Source
from gammalike.models.spectra import CutoffPowerLaw, LogParabola, PowerLaw, Spectrum
from gammalike.sky.directions import as_radec, named_axes, to_lonlat, to_vector


class _Key(NamedTuple):
    """One of the Fermitools' parameter names, and what it is here."""

    argument: str
    default: float | None = None
    free: bool | None = False
    """Whether it is free by default; None for a constant."""
    sign: int = 1
    """-1 where the Fermitools' physical value is negative for a falling spectrum."""


_DENSITY, _INDEX, _REFERENCE = (
    _Key("density", 1e-13, True),
    _Key("index", 2.0, True, -1),
    _Key("reference", 1e3, None),
)
_SPECTRA: dict[str, tuple[type[Spectrum], dict[str, _Key]]] = {
    "PowerLaw": (PowerLaw, {"Prefactor": _DENSITY, "Index": _INDEX, "Scale": _REFERENCE}),
    "PowerLaw2": (
        PowerLaw,
        {
            "Integral": _Key("flux", 1e-9, True),
            "Index": _INDEX,
            "LowerLimit": _Key("emin", None, None),
            "UpperLimit": _Key("emax", None, None),
        },
    ),
    "LogParabola": (
        LogParabola,
        {"norm": _DENSITY, "alpha": _Key("index", 2.0, True), "beta": _Key("curvature", 0.0), "Eb": _REFERENCE},
    ),
    "PLSuperExpCutoff": (
        CutoffPowerLaw,
        {
            "Prefactor": _DENSITY,
            "Index1": _INDEX,
            "Cutoff": _Key("cutoff"),
            "Index2": _Key("sharpness", 1.0),
            "Scale": _REFERENCE,
        },
    ),
}
# The shape, the key of its size, and that size over the radius that holds 68% of the emission.
_SHAPES: dict[str, tuple[type[Shape], str, float]] = {
    "PointSource": (Point, "", 0),
    "RadialDisk": (Disk, "Radius", 0.68**-0.5),
    "RadialGaussian": (Gaussian, "Sigma", 1 / 1.5096),
}
_POSITIONS = (("ra", "dec"), ("RA", "DEC"), ("glon", "glat"))


def source_from_entry(entry: SourceEntry) -> Source:
    try:
        return _source(entry)
    except InputError as error:
        raise InputError(f"source {entry.name!r}: {error}") from None


def _source(entry: SourceEntry) -> Source:
    # SpatialType is fermipy's other name for it.
    stated = {"SkyDirFunction": "PointSource"}.get(entry.SpatialType or "", entry.SpatialType)
    if stated and "SpatialModel" not in entry.model_fields_set:
        entry = entry.model_copy(update={"SpatialModel": stated})
    if entry.SpectrumType not in _SPECTRA:
        raise InputError(f"SpectrumType {entry.SpectrumType!r} is not supported. Choose from {', '.join(_SPECTRA)}.")
    if entry.SpatialModel not in _SHAPES:
        raise InputError(f"SpatialModel {entry.SpatialModel!r} is not supported. Choose from {', '.join(_SHAPES)}.")
    (spectrum, spectral), (shape, size, per_width) = _SPECTRA[entry.SpectrumType], _SHAPES[entry.SpatialModel]
    given = {key: value for key, value in entry if isinstance(value, Setting)}
    pair = next((pair for pair in _POSITIONS if given.keys() >= set(pair)), None)
    if pair is None:
        raise InputError("it needs a position, as ra and dec or as glon and glat.")
    spatial = {pair[0]: _Key("ra"), pair[1]: _Key("dec")}
    if size:
        spatial["SpatialWidth" if "SpatialWidth" in given and size not in given else size] = _Key(size.lower())
    for key in given.keys() - spectral.keys() - spatial.keys():
        raise InputError(
            f"{key} has no place in a {entry.SpatialModel} with a {entry.SpectrumType}, "
            f"which takes {', '.join(spatial | spectral)}."
        )
    variable = [key for key, meaning in (spectral | spatial).items() if meaning.free is not None]
    for key in set(entry.free or ()) - set(variable):
        raise unknown("free parameter", key, variable)

    def arguments(keys: dict[str, _Key]) -> dict[str, Any]:
        return {
            meaning.argument: _parameter(
                key, given.get(key), meaning, entry.free, per_width if key == "SpatialWidth" else 1
            )
            for key, meaning in keys.items()
        }

    place = arguments(spatial)
    if pair[0] == "glon":
        lon, lat = place["ra"], place["dec"]
        if lon.free != lat.free or any(limit is not None for limit in (lon.min, lon.max, lat.min, lat.max)):
            raise InputError("glon and glat can be freed only together and without limits. Use ra and dec.")
        angles = to_lonlat(to_vector(*as_radec((lon.value, lat.value))) @ named_axes("galactic"))
        place["ra"], place["dec"] = (Parameter(float(angle), lon.free) for angle in angles)
    return Source(entry.name.strip(), shape(**place), spectrum(**arguments(spectral)))


def _parameter(key: str, setting: Setting | None, meaning: _Key, freed: list[str] | None, factor: float) -> Any:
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
