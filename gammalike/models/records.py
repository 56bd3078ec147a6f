"""Sources and backgrounds as JSON data. The names here are part of the saved-file format."""

import base64
import io
import math
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from astropy.io import fits

from gammalike.models import more_spectra, shapes, spectra
from gammalike.models.parameter import Parameter, Parametrised
from gammalike.models.sources import Background, Diffuse, Emitter, SearchRegion, Source
from gammalike.sky.map_hdus import map_hdu, read_map
from gammalike.sky.skymap import SkyMap

_TYPES: dict[str, Any] = {
    name: kind
    for module in (more_spectra, shapes, spectra)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Parametrised)
} | {"Background": Background}


def emitter_to_record(emitter: Emitter) -> dict[str, Any]:
    if isinstance(emitter, Background):
        return _to_record(emitter)
    return {
        "type": "Source",
        "name": emitter.name,
        "shape": _to_record(emitter.shape),
        "spectrum": _to_record(emitter.spectrum),
        "searched": emitter.searched and asdict(emitter.searched),
    }


def emitter_from_record(record: dict[str, Any]) -> Emitter:
    if record["type"] != "Source":
        return _from_record(record)
    searched = search_from_record(record["searched"])
    return Source(record["name"], _from_record(record["shape"]), _from_record(record["spectrum"]), searched=searched)


def search_from_record(record: Any) -> SearchRegion | None:
    return SearchRegion(**record | {key: tuple(record[key]) for key in ("indices", "runs")}) if record else None


def _to_record(part: Parametrised) -> dict[str, Any]:
    return {
        "type": type(part).__name__,
        "parameters": parameters_to_record(part.parameters),
        "constants": {name: _pack(constant) for name, constant in part.constants.items()},
    }


def parameters_to_record(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    return {
        name: asdict(parameter) | {"error": parameter.error if math.isfinite(parameter.error) else None}
        for name, parameter in parameters.items()
    }


def parameters_from_record(record: dict[str, Any]) -> dict[str, Parameter]:
    return {
        name: Parameter(**fields | {"error": math.nan if fields["error"] is None else fields["error"]})
        for name, fields in record.items()
    }


def _from_record(record: dict[str, Any]) -> Any:
    parameters = parameters_from_record(record["parameters"])
    # The constructor checks them; setting them again keeps it from restoring limits that were lifted.
    kind, constants = _TYPES[record["type"]], {name: _unpack(one) for name, one in record["constants"].items()}
    return kind(**{} if kind is shapes.Template else parameters, **constants).with_parameters(parameters)


def _pack(constant: Any) -> Any:
    if isinstance(constant, Diffuse):
        return vars(constant) | {"spectrum": constant.spectrum and _to_record(constant.spectrum)}
    if isinstance(constant, SkyMap):
        buffer = io.BytesIO()
        fits.HDUList([fits.PrimaryHDU(), map_hdu(constant.data, constant.grid, "IMAGE")]).writeto(buffer)
        return {"fits": base64.b64encode(zlib.compress(buffer.getvalue())).decode()}
    return constant


def _unpack(constant: Any) -> Any:
    if not isinstance(constant, dict):
        return constant
    if "fits" not in constant:
        return Diffuse(**constant | {"spectrum": constant["spectrum"] and _from_record(constant["spectrum"])})
    planes, grid = read_map(fits.HDUList.fromstring(zlib.decompress(base64.b64decode(constant["fits"])))[1])
    return SkyMap(planes[0], grid)
