"""Reads a configuration file into the settings of each component."""

import logging
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, SafeConstructor, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from gammalike.config.schema import Settings, listed
from gammalike.errors import InputError
from gammalike.lat.places import Places

log = logging.getLogger("gammalike")
_ENERGY_KEYS = ("emin", "emax", "logemin", "logemax")
MAX_BYTES, _MOST_VALUES = 10_000_000, 1_000_000
# In a component, fermipy splits a text at its commas where it expects a list.
_LISTS = ("galdiff", "isodiff", "limbdiff", "diffuse", "diffuse_xml", "diffuse_dir", "catalogs", "edisp_disable")


class _Constructor(SafeConstructor):
    """Lets a key be repeated with the same value. With another, it is unclear which one was meant."""

    def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any) -> bool:
        if key not in mapping:
            return True
        # Lists and sections are still empty at this point, so the repeats are compared as they are written.
        first, *others = (_written(own) for name, own in node.value if name.value == key_node.value)
        if all(other == first for other in others):
            return False
        raise DuplicateKeyError(
            problem=f"duplicate key {key!r} with another value. Keep one", problem_mark=key_node.start_mark
        )


def _written(node: Any) -> Any:
    parts = node if isinstance(node, tuple) else node.value
    return parts if isinstance(parts, str) else [_written(part) for part in parts]


def read_settings(path: Path) -> list[Settings]:
    """One entry per component: its own keys merged over the file's top level."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a configuration file.")
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _Constructor
        top = yaml.load(path.read_bytes())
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
        if "\xa0".encode() in path.read_bytes():
            cause += ". It holds non-breaking spaces, as text from a web page may"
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
    context = _context(path, top.get("fileio"))
    settings = [_validate(path, given, name, context) for given, (name, _) in zip(merged, named, strict=True)]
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


def _context(path: Path, fileio: Any) -> dict[str, Any]:
    """fermipy starts from the working folder, which is nearly always the file's own, and from fileio.outdir."""
    home, working = path.absolute().parent, Path.cwd()
    outdir = fileio.get("outdir") if isinstance(fileio, dict) else None
    outdirs = Places((home, working)).below([str(outdir)] if outdir else [])
    return {"places": Places((home, *outdirs[:1], working, *outdirs[1:])), "outdirs": outdirs[:1]}


def _is_endless(top: dict) -> bool:
    values: list[Any] = [top]
    for value in values:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        if len(values) >= _MOST_VALUES:
            return True
    return False


def _merged(base: Any, own: Any) -> Any:
    if not isinstance(own, dict):
        # An empty section changes nothing, but an empty key takes back the value above it.
        return base if own is None and isinstance(base, dict) else own
    base = base if isinstance(base, dict) else {}
    own = own | {key: value.split(",") for key, value in own.items() if key in _LISTS and isinstance(value, str)}
    # An energy limit replaces the one above it, whichever way each is written.
    replaced = {key.removeprefix("log") for key, value in own.items() if value is not None and key in _ENERGY_KEYS}
    base = {
        key: value for key, value in base.items() if not (key in _ENERGY_KEYS and key.removeprefix("log") in replaced)
    }
    return base | {key: _merged(base.get(key), value) for key, value in own.items()}


def _validate(path: Path, given: Any, component: str, context: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(given, context=context)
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
