"""Writes the Fermitools' XML models."""

import json
import math
from dataclasses import asdict, replace
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gammalike.errors import InputError
from gammalike.lat.model_types import EBL_MODELS, scaled, type_of
from gammalike.lat.xml_reader import SCALING, SEARCH_ATTRIBUTE
from gammalike.models.model import Model
from gammalike.models.more_spectra import ConstantSpectrum
from gammalike.models.parameter import AMPLITUDE, Parameter
from gammalike.models.shapes import Point, Shape, Template
from gammalike.models.sources import Background, Source
from gammalike.models.spectra import PowerLaw, Spectrum
from gammalike.storage import PathLike, write_atomically

_WHOLE_RANGES = {"RA": (-360.0, 360.0), "DEC": (-90.0, 90.0)}


def write_xml(model: Model, path: PathLike, *, overwrite: bool = False) -> None:
    """Save a model for the Fermitools and fermipy.

    Its backgrounds must have come from a cube or an isotropic spectrum.
    """
    if not isinstance(model, Model):
        raise InputError(f"write_xml takes a Model and then a path, not a {type(model).__name__}.")
    root = Element("source_library", title="source library")
    for emitter in model:
        try:
            if any(parameter.link for parameter in emitter.parameters.values()):
                raise InputError("XML has no links between parameters.")
            root.append(_source(emitter) if isinstance(emitter, Source) else _background(emitter))
        except InputError as error:
            raise InputError(f"{emitter.name!r} cannot be written as XML: {error}") from None
    indent(root)
    write_atomically(path, tostring(root, encoding="utf-8", xml_declaration=True) + b"\n", overwrite=overwrite)


def _source(source: Source) -> Element:
    shape, spectrum = source.shape, source.spectrum
    element = Element("source", name=source.name, type="PointSource" if isinstance(shape, Point) else "DiffuseSource")
    if source.searched:
        element.set(SEARCH_ATTRIBUTE, json.dumps(asdict(source.searched)))
    if isinstance(shape, Template):
        key, norm = next(iter(spectrum.parameters.items()))
        _part(element, "spectrum", spectrum.with_parameters({key: scaled(norm, 1 / shape.total)}))
        _scaling(element, "SpatialMap", 1.0, _file(shape.file))
    else:
        _part(element, "spectrum", spectrum)
        _part(element, "spatialModel", shape)
    return element


def _background(background: Background) -> Element:
    if (diffuse := background.diffuse) is None:
        raise InputError("it is a cube of predicted counts. Leave it out with model.without.")
    norm, tilt = background.parameters.values()
    spectrum = diffuse.spectrum or ConstantSpectrum(density=1.0)
    key, factor = next(iter(spectrum.parameters.items()))
    if isinstance(spectrum, PowerLaw) and key == "density":
        low, high = (limit + spectrum.typical_index for limit in tilt.limits)
        spectrum = spectrum.with_parameters(
            {"index": replace(tilt, value=tilt.value + spectrum.typical_index, min=low, max=high)}
        )
    elif isinstance(spectrum, ConstantSpectrum) and (diffuse.spectrum is None or tilt.free or tilt.value):
        spectrum = PowerLaw(density=1.0, index=tilt, reference=background.reference)
    elif tilt.value or tilt.free:
        raise InputError("a tilt can be written only for a map cube or a power law.")
    element = Element("source", name=background.name, type="DiffuseSource")
    part = _part(element, "spectrum", spectrum.with_parameters({key: norm}))
    if not diffuse.dispersed:
        part.set("apply_edisp", "false")
    _scaling(element, "MapCubeFunction" if diffuse.cube else "ConstantValue", factor.value, diffuse.cube)
    return element


def _file(name: str) -> str:
    if not name:
        raise InputError("its table or template is not in a file. Save that, and name it with file=.")
    return name


def _scaling(source: Element, kind: str, factor: float, file: str | None) -> None:
    part = SubElement(source, "spatialModel", {"type": kind} | ({"file": file} if file else {}))
    _parameter(part, SCALING[kind], Parameter(factor, False, 0.0), 1.0)


def _part(source: Element, tag: str, part: Spectrum | Shape) -> Element:
    kind, keys = type_of(part)
    element = SubElement(source, tag, type=kind)
    constants = part.constants
    if "file" in constants:
        element.set("file", _file(constants["file"]))
    if "ebl" in constants:
        numbers = {name: number for number, name in EBL_MODELS.items()}
        if constants["ebl"] not in numbers:
            raise InputError(f"the Fermitools lack the EBL model {constants['ebl']!r}.")
        constants["ebl"] = numbers[constants["ebl"]]
    for name, key in keys.items():
        if key.free is None:
            _parameter(element, name, Parameter(constants[key.argument], False, 0.0), 1.0)
            continue
        parameter, scale = part.parameters[key.argument], float(key.sign)
        if name in _WHOLE_RANGES and not parameter.limits[1] - parameter.limits[0] < 180:
            parameter = replace(parameter, min=_WHOLE_RANGES[name][0], max=_WHOLE_RANGES[name][1])
        # The Fermitools' optimisers need values near 1.
        if part.rules[key.argument].possible == AMPLITUDE.possible and parameter.value:
            scale = float(f"1e{math.floor(math.log10(parameter.value))}")
        _parameter(element, name, scaled(parameter, 1 / abs(scale)), scale)
    return element


def _parameter(part: Element, name: str, parameter: Parameter, scale: float) -> None:
    """The Fermitools need both limits, so missing ones are put far off."""
    reach = 1e4 * max(abs(parameter.value), 1)
    low, high = (limit if math.isfinite(limit) else math.copysign(reach, limit) for limit in parameter.limits)
    numbers = {"value": parameter.value, "scale": scale, "min": low, "max": high}
    numbers |= {"error": parameter.error} if math.isfinite(parameter.error) else {}
    SubElement(
        part,
        "parameter",
        {"name": name, "free": str(int(parameter.free))} | {key: f"{one:.15g}" for key, one in numbers.items()},
    )
