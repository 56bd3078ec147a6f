"""Reads a configuration file into the settings of each component."""

import logging
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from gammalike.config.schema import Settings, listed
from gammalike.errors import InputError

log = logging.getLogger("gammalike")
_ENERGY_KEYS = ("emin", "emax", "logemin", "logemax")
MAX_BYTES, _MOST_VALUES = 10_000_000, 1_000_000


def read_settings(path: Path) -> list[Settings]:
    """One entry per component: its own keys merged over the file's top level."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a configuration file.")
        top = YAML(typ="safe", pure=True).load(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read as a configuration file: {error.strerror}.") from None
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        # An impossible date, or a list where a key should be.
        raise InputError(f"{path} cannot be read as a configuration file: {error}.") from None
    except (YAMLError, RecursionError) as error:
        problem, mark = getattr(error, "problem", None), getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {problem}" if mark else "it is not YAML text"
        cause += ". It holds non-breaking spaces, as text from a web page may" * ("\xa0".encode() in path.read_bytes())
        raise InputError(f"{path} cannot be read as a configuration file: {cause}.") from None
    if not isinstance(top, dict):
        raise InputError(f"{path} is not a configuration file: it has no sections such as data and model.")
    if _is_endless(top):
        raise InputError(f"{path} holds {_MOST_VALUES:,} values or more, once its aliases are written out.")
    components = top.pop("components", None) or [{}]
    if isinstance(components, dict):
        named = sorted((str(name), own) for name, own in components.items())
    else:
        named = [(f"{i:02d}" if len(listed(components)) > 1 else "", own) for i, own in enumerate(listed(components))]
    merged = [_merged(top | {"name": name}, own or {}) for name, own in named]
    settings = [_validate(path, given, name) for given, (name, _) in zip(merged, named, strict=True)]
    cuts = {
        f"{section}.{key}"
        for one in settings
        for section in ("selection", "binning")
        for key in getattr(one, section).model_fields_set
        - {*_ENERGY_KEYS, "coordsys", *(() if one.exposure or one.data.dataset else ("evclass", "evtype"))}
        if (one.data.counts or one.data.dataset) and getattr(getattr(one, section), key) is not False
    }
    if cuts:
        log.warning(
            "The counts are used as they were made, so these keys are not applied: %s.", ", ".join(sorted(cuts))
        )
    return settings


def _is_endless(top: dict) -> bool:
    values: list[Any] = [top]
    for value in values:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        if len(values) >= _MOST_VALUES:
            return True
    return False


def _merged(base: Any, own: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(own, dict):
        return own
    # An energy limit replaces the one above it, whichever way each is written.
    replaced = {key.removeprefix("log") for key, value in own.items() if value is not None and key in _ENERGY_KEYS}
    base = {
        key: value for key, value in base.items() if not (key in _ENERGY_KEYS and key.removeprefix("log") in replaced)
    }
    return base | {key: _merged(base.get(key), value) for key, value in own.items()}


def _validate(path: Path, given: Any, component: str) -> Settings:
    try:
        return Settings.model_validate(given, context={"folder": path.absolute().parent})
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:].removesuffix(
            ".value"
        )
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] not in ("value_error", "missing"):
            cause += f", not {first['input']!r:.60}"
        where = ", ".join(filter(None, [str(path), component and f"component {component}", place]))
        raise InputError(f"{where}: {cause}") from None
