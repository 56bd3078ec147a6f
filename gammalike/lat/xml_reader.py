"""Reads the Fermitools' XML models."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from gammalike.errors import InputError, unknown
from gammalike.lat.model_types import SHAPES, SPECTRA, Key, read_spectrum_table
from gammalike.lat.products import read_template
from gammalike.lat.resources import locate
from gammalike.models.model import Model
from gammalike.models.more_spectra import ConstantSpectrum
from gammalike.models.parameter import Parameter
from gammalike.models.records import search_from_record
from gammalike.models.shapes import Template
from gammalike.models.sources import Background, Diffuse, Emitter, Source
from gammalike.models.spectra import PowerLaw, Spectrum
from gammalike.storage import PathLike

MAX_BYTES = 100_000_000
# The one parameter of each spatial type that only scales it.
SCALING = {"SpatialMap": "Prefactor", "MapCubeFunction": "Normalization", "ConstantValue": "Value"}
SEARCH_ATTRIBUTE = "searched"


def read_xml(path: PathLike, *, folders: Sequence[Path] = ()) -> Model:
    """A Fermitools model. Map cubes and isotropic emission become backgrounds, which `load` can predict.

    A file that is not where the model says is looked for in `folders`, and among the public files.
    """
    from defusedxml import DefusedXmlException, ElementTree

    path = Path(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over {MAX_BYTES:,} bytes.")
        root = ElementTree.fromstring(path.read_bytes().lstrip(b" \t\r\n"))
        if root.tag != "source_library":
            raise InputError(f"it holds <{root.tag:.60}>, where the <source_library> of an XML model was expected.")
        return Model(_Reader(element, path.parent, folders).emitter() for element in root.findall("source"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, ParseError, DefusedXmlException, LookupError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as an XML model: {getattr(error, 'strerror', None) or error}."
        ) from None


class _Reader:
    def __init__(self, element: Element, folder: Path, folders: Sequence[Path]) -> None:
        self.element, self.folder, self.folders = element, folder, folders
        self.name = element.get("name", "").strip()

    def emitter(self) -> Emitter:
        try:
            return self._emitter()
        except InputError as error:
            raise InputError(f"source {self.name!r}: {error}") from None

    def _emitter(self) -> Emitter:
        spectral, spatial = self._part("spectrum", SPECTRA), self._part("spatialModel", SHAPES | SCALING)
        (kind, keys), form = SPECTRA[spectral.attrib["type"]], spatial.attrib["type"]
        arguments = _arguments(spectral, keys)
        if spectral.get("type") == "FileFunction":
            arguments |= read_spectrum_table(self._file(spectral)) | {"file": self._file_name(spectral)}
        spectrum = kind(**arguments)
        if form in SHAPES:
            place = _arguments(spatial, SHAPES[form][1], scaled=False)
            for key, whole in (("ra", 360), ("dec", 180)):
                low, high = place[key].limits
                place[key] = replace(place[key], min=None, max=None) if high - low >= whole else place[key]
            record = self.element.get(SEARCH_ATTRIBUTE)
            try:
                searched = search_from_record(record and json.loads(record))
            except (ValueError, TypeError, KeyError):
                raise InputError(f"its attribute {SEARCH_ATTRIBUTE} is damaged.") from None
            return Source(self.name, SHAPES[form][0](**place), spectrum, searched=searched)

        factor = _arguments(spatial, {SCALING[form]: Key("factor", 1.0)})["factor"]
        key, norm = next(iter(spectrum.parameters.items()))
        norm = replace(norm, free=norm.free or factor.free)
        if not factor.value > 0:
            raise InputError(f"its {SCALING[form]} must be above zero.")
        if form != "SpatialMap":
            cube = self._file_name(spatial) if form == "MapCubeFunction" else None
            dispersed = spectral.get("apply_edisp", "true").strip().lower() != "false"
            return _background(self.name, spectrum, norm, factor.value, Diffuse(cube, dispersed=dispersed))
        # The Fermitools take a template's scale as part of the flux.
        shape = Template(read_template(self._file(spatial)).image, file=self._file_name(spatial))
        return Source(self.name, shape, spectrum.with_parameters({key: scaled(norm, factor.value * shape.total)}))

    def _part(self, tag: str, types: Any) -> Element:
        if len(parts := self.element.findall(tag)) != 1:
            raise InputError(f"it needs one <{tag}>, not {len(parts)}.")
        if parts[0].get("type") not in types:
            raise unknown(f"{tag} type", parts[0].get("type"), types)
        return parts[0]

    def _file_name(self, part: Element) -> str:
        """As it is to be written again: with its variables, or else valid from any folder."""
        if not (text := part.get("file", "").strip()):
            raise InputError(f"its {part.get('type')} needs a file.")
        return str((self.folder / text).absolute()) if (self.folder / text).is_file() else text

    def _file(self, part: Element) -> Path:
        return locate(self._file_name(part), self.folder, self.folders)


def _background(name: str, spectrum: Spectrum, norm: Parameter, factor: float, diffuse: Diffuse) -> Background:
    key, *others = spectrum.parameters
    fixed = {one: Parameter(spectrum.parameters[one].value, False) for one in others} | {key: Parameter(factor, False)}
    if not isinstance(spectrum, PowerLaw) or key != "density":
        if free := [one for one in others if spectrum.parameters[one].free]:
            raise InputError(
                f"diffuse emission can have only a normalisation and a PowerLaw's index free, not its {free[0]}."
            )
        return Background(name, norm=norm, diffuse=replace(diffuse, spectrum=spectrum.with_parameters(fixed)))
    index = spectrum.parameters["index"]
    if diffuse.cube and abs(index.value) < 0.5:
        constant = None if factor == 1 else ConstantSpectrum(density=Parameter(factor, False))
        return Background(
            name, norm=norm, tilt=index, reference=spectrum.reference, diffuse=replace(diffuse, spectrum=constant)
        )
    # A tilt is taken at the bins' centres, which is exact enough only while it is small.
    tilt = replace(index, value=0.0, min=index.limits[0] - index.value, max=index.limits[1] - index.value)
    steep = replace(diffuse, spectrum=spectrum.with_parameters(fixed))
    return Background(name, norm=norm, tilt=tilt, reference=spectrum.reference, diffuse=steep)


def _arguments(part: Element, keys: dict[str, Key], *, scaled: bool = True) -> dict[str, Any]:
    given = {element.get("name", "").strip(): element for element in part.findall("parameter")}
    for name in given.keys() - keys.keys():
        raise unknown(f"parameter of a {part.get('type')}", name, keys)
    if len(given) < len(part.findall("parameter")):
        raise InputError(f"its {part.get('type')} has a parameter twice.")
    arguments = {}
    for name, key in keys.items():
        if name not in given and (part.tag == "spectrum" or key.default is None):
            raise InputError(f"its {part.get('type')} needs the parameter {name}.")
        parameter = _parameter(name, given[name], key.sign, scaled) if name in given else Parameter(key.default, False)
        arguments[key.argument] = parameter.value if key.free is None else parameter
    return arguments


def _parameter(name: str, element: Element, sign: int, with_scale: bool) -> Parameter:
    def number(attribute: str, default: float | None) -> float:
        try:
            value = float(text) if (text := element.get(attribute)) is not None else default
        except ValueError:
            value = None
        if value is None or (math.isnan(value) and attribute != "error"):
            raise InputError(f"the {attribute} of {name} must be a number, not {text!r:.60}.")
        return value

    free = element.get("free", "0").strip().lower()
    if free not in ("0", "1", "true", "false"):
        raise InputError(f'{name} must have free="0" or "1", not {free!r:.60}.')
    value, low, high = number("value", None), number("min", -math.inf), number("max", math.inf)
    varies = free in ("1", "true") and low < high
    # Rounding can leave a fitted value a hair outside its limits.
    slack = 1e-6 * abs(value)
    if not low - slack <= value <= high + slack and varies:
        raise InputError(f"{name} is {value:g}, outside its limits of {low:g} to {high:g}.")
    if not low < high or not low - slack <= value <= high + slack:
        low, high = -math.inf, math.inf
    written = Parameter(min(max(value, low), high), varies, low, high, error=number("error", math.nan) or math.nan)
    return scaled(
        replace(written, fitted=math.isfinite(written.error)), sign * (number("scale", 1.0) if with_scale else 1)
    )


def scaled(parameter: Parameter, factor: float) -> Parameter:
    low, high = sorted(
        factor * limit if math.isfinite(limit) else math.copysign(limit, factor * limit) for limit in parameter.limits
    )
    ends: dict[str, Any] = {"min": low if math.isfinite(low) else None, "max": high if math.isfinite(high) else None}
    return replace(parameter, value=factor * parameter.value + 0.0, error=abs(factor) * parameter.error, **ends)
