"""Reads the Fermitools' XML models."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from gammalike.errors import InputError, unknown
from gammalike.lat.model_types import (
    SHAPES,
    make_background,
    make_mapped,
    make_shape,
    make_spectrum,
    read_spectrum_table,
    scaled,
    spectrum_keys,
)
from gammalike.lat.places import Places, is_file
from gammalike.lat.products import read_template
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.records import search_from_record
from gammalike.models.shapes import Template
from gammalike.models.sources import Diffuse, Emitter, Source
from gammalike.storage import PathLike

MAX_BYTES = 100_000_000
# The one parameter of each spatial type that only scales it.
SCALING = {"SpatialMap": "Prefactor", "MapCubeFunction": "Normalization", "ConstantValue": "Value"}
SEARCH_ATTRIBUTE = "searched"


def read_xml(path: PathLike, *, folders: Sequence[Path] = ()) -> Model:
    """A Fermitools model. Map cubes and isotropic emission become backgrounds, which `load` can predict.

    A file that is not where the model says is looked for in `folders`, and among the public files.
    """
    return read_xml_in(Path(path), Places((Path(),), tuple(map(Path, folders))))


def read_xml_in(path: Path, places: Places) -> Model:
    """As `read_xml`. Its files are looked for beside it, and then in `places`."""
    from defusedxml import DefusedXmlException, ElementTree

    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over {MAX_BYTES:,} bytes.")
        root = ElementTree.fromstring(path.read_bytes().lstrip(b" \t\r\n"))
        # The model editor puts everything in a namespace.
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
        if root.tag != "source_library":
            raise InputError(f"it holds <{root.tag:.60}>, where the <source_library> of an XML model was expected.")
        return Model(_Reader(element, places.starting_at(path.parent)).emitter() for element in root.findall("source"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, ParseError, DefusedXmlException, LookupError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as an XML model: {getattr(error, 'strerror', None) or error}."
        ) from None


class _Reader:
    def __init__(self, element: Element, places: Places) -> None:
        self.element, self.places = element, places
        self.name = element.get("name", "").strip()

    def emitter(self) -> Emitter:
        try:
            return self._emitter()
        except InputError as error:
            raise InputError(f"source {self.name!r}: {error}") from None

    def _emitter(self) -> Emitter:
        if self.element.get("type") == "CompositeSource":
            raise InputError("a CompositeSource is not supported. List its sources one by one.")
        spectral, spatial = self._part("spectrum"), self._part("spatialModel")
        kind, form = spectral.get("type", "").strip(), spatial.get("type", "").strip()
        if form not in SHAPES | SCALING:
            raise unknown("spatialModel type", form, SHAPES | SCALING)
        for step in ("apply_psf", "apply_exposure"):
            if _is_off(spatial, step):
                raise InputError(f'{step}="false" is not supported. Give its predicted counts as model.background.')
        table = {}
        if kind.endswith("FileFunction"):
            table = read_spectrum_table(self._file(spectral)) | {"file": self._file_name(spectral)}
        spectrum = make_spectrum(kind, _parameters(spectral, spectrum_keys(kind)), table)
        if form in SHAPES:
            shape = make_shape(form, _parameters(spatial, SHAPES[form][1], with_scale=False))
            record = self.element.get(SEARCH_ATTRIBUTE)
            try:
                searched = search_from_record(record and json.loads(record))
            except ValueError, TypeError, KeyError:
                raise InputError(f"its attribute {SEARCH_ATTRIBUTE} is damaged.") from None
            return Source(self.name, shape, spectrum, searched=searched)

        factor = Parameter(1.0, False)
        if spatial.find("parameter") is not None:
            factor = _parameters(spatial, [SCALING[form]])[SCALING[form]]
        if not factor.value > 0:
            raise InputError(f"its {SCALING[form]} must be above zero.")
        key, norm = next(iter(spectrum.parameters.items()))
        spectrum = spectrum.with_parameters({key: replace(norm, free=norm.free or factor.free)})
        if form != "SpatialMap":
            cube = self._file_name(spatial) if form == "MapCubeFunction" else None
            diffuse = Diffuse(cube, dispersed=not _is_off(spectral, "apply_edisp"))
            return make_background(self.name, spectrum, factor.value, diffuse)
        shape = Template(read_template(self._file(spatial)).image, file=self._file_name(spatial))
        return make_mapped(self.name, shape, spectrum, factor.value)

    def _part(self, tag: str) -> Element:
        if len(parts := self.element.findall(tag)) != 1:
            raise InputError(f"it needs one <{tag}>, not {len(parts)}.")
        return parts[0]

    def _file_name(self, part: Element) -> str:
        """As it is to be written again: with its variables, or else valid from any folder."""
        if not (text := part.get("file", "").strip()):
            raise InputError(f"its {part.get('type')} needs the attribute file, with the path of its table or map.")
        return next((str(path.absolute()) for folder in self.places.folders if is_file(path := folder / text)), text)

    def _file(self, part: Element) -> Path:
        return self.places.locate(self._file_name(part))


def _is_off(part: Element, attribute: str) -> bool:
    return part.get(attribute, "").strip().lower() == "false"


def _parameters(part: Element, names: Collection[str], *, with_scale: bool = True) -> dict[str, Parameter]:
    """With the Fermitools' names and signs."""
    given = {element.get("name", "").strip(): element for element in part.findall("parameter")}
    for name in given.keys() - set(names):
        raise unknown(f"parameter of a {part.get('type')}", name, names)
    if len(given) < len(part.findall("parameter")):
        raise InputError(f"its {part.get('type')} has a parameter twice.")
    for name in set(names) - given.keys():
        raise InputError(f"its {part.get('type')} needs the parameter {name}.")
    return {name: _parameter(name, element, with_scale) for name, element in given.items()}


def _parameter(name: str, element: Element, with_scale: bool) -> Parameter:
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
    return scaled(replace(written, fitted=math.isfinite(written.error)), number("scale", 1.0) if with_scale else 1)
