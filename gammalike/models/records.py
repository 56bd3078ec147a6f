"""Sources and backgrounds as JSON data. The names here are part of the saved-file format."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from gammalike.models.parameter import Parameter, Parametrised
from gammalike.models.shapes import Disk, Gaussian, Point
from gammalike.models.sources import Background, Emitter, SearchRegion, Source
from gammalike.models.spectra import CutoffPowerLaw, LogParabola, PowerLaw

_TYPES: dict[str, Any] = {
    cls.__name__: cls for cls in (Background, Point, Disk, Gaussian, PowerLaw, LogParabola, CutoffPowerLaw)
}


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
    searched = record["searched"] and SearchRegion(
        **record["searched"] | {key: tuple(record["searched"][key]) for key in ("indices", "runs")}
    )
    return Source(record["name"], _from_record(record["shape"]), _from_record(record["spectrum"]), searched=searched)


def _to_record(part: Parametrised) -> dict[str, Any]:
    return {
        "type": type(part).__name__,
        "parameters": parameters_to_record(part.parameters),
        "constants": part.constants,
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
    return _TYPES[record["type"]](**parameters, **record["constants"]).with_parameters(parameters)
