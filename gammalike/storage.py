"""Atomic, versioned FITS files, and the one way in which results are saved in them."""

import gzip
import io
import json
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cached_property
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, ClassVar, NamedTuple, Self, Union, get_args, get_origin, get_type_hints

import numpy as np
from astropy.io import fits
from astropy.table import Table
from astropy.utils.exceptions import AstropyWarning

from gammalike._version import __version__
from gammalike.errors import InputError
from gammalike.migration import from_version_1
from gammalike.notebook import Displayed
from gammalike.staging import staged

FORMAT_VERSION = 2
MOST_UNPACKED = 4_000_000_000
"""The bytes of a gzipped file that is read whole."""
_HIGHEST_RATIO = 1032

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes, *, overwrite: bool) -> None:
    """Write a file whole or not at all."""
    path = Path(path)
    if not overwrite and path.exists():
        raise InputError(f"{path} exists already. Choose another name, or ask to overwrite it.")
    with staged(path.parent) as staging:
        (staging / path.name).write_bytes(content)


@contextmanager
def open_fits(path: PathLike, expected: str, *, streaming: bool = False) -> Iterator[fits.HDUList]:
    """Open a FITS file. Whatever goes wrong while it is read is reported with its name.

    With `streaming`, a compressed file is not held in memory, and is slow to read out of order.
    """
    try:
        with warnings.catch_warnings():
            # Fermitools headers draw harmless complaints; missing bytes are not harmless.
            warnings.simplefilter("ignore", AstropyWarning)
            warnings.filterwarnings("error", "File may have been truncated")
            with Path(path).open("rb") as file:
                if not streaming:
                    _require_unpackable(file)
                with fits.open(file, decompress_in_memory=not streaming, memmap=False) as hdus:
                    yield hdus
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. It should be {expected}.") from None
    except (OSError, EOFError, zlib.error, LookupError, TypeError, ValueError, AstropyWarning) as error:
        cause = getattr(error, "strerror", None) or str(error).strip("\"'").split(". ")[0]
        raise InputError(f"{path} cannot be read as {expected}: {cause}") from None


def _require_unpackable(file: io.BufferedReader) -> None:
    """The size that a gzipped file states is unreliable, so one that could be too large is counted through."""
    if file.peek(2)[:2] == b"\x1f\x8b" and os.fstat(file.fileno()).st_size * _HIGHEST_RATIO > MOST_UNPACKED:
        with gzip.open(file) as unpacked:
            while unpacked.read(1 << 22):
                if unpacked.tell() > MOST_UNPACKED:
                    raise InputError(
                        f"it unpacks to over {MOST_UNPACKED:,} bytes. Unzip it first, if it really is that large."
                    )
        file.seek(0)


def table_hdu(table: Table, name: str) -> fits.BinTableHDU:
    """A table as an extension. Text is stored as UTF-8, which `astropy.table.Table.read` decodes."""
    encoded = Table(table, copy=True)
    encoded.convert_unicode_to_bytestring()
    hdu = fits.table_to_hdu(encoded, character_as_bytes=True)
    hdu.name = name
    return hdu


def write_table(table: Table, path: Path) -> None:
    """As ECSV, or else as FITS."""
    if path.suffix == ".ecsv":
        table.write(text := io.StringIO(), format="ascii.ecsv")
        path.write_text(text.getvalue(), encoding="utf-8")
    else:
        table_hdu(table, "SOURCES").writeto(path)


def hdu_table(hdu: fits.BinTableHDU) -> Table:
    """The inverse of `table_hdu`."""
    buffer = io.BytesIO()
    hdu.writeto(buffer)
    buffer.seek(0)
    table = Table.read(buffer, format="fits", mask_invalid=False)
    table.convert_bytestring_to_unicode()
    table.meta.clear()
    return table


class Codec(NamedTuple):
    """How to save a field whose type does not say enough: annotate it as `Annotated[its type, a codec]`."""

    write: Callable[[Any, str], tuple[list[Any], Any]]
    """From the value and a name for its extension, to its extensions and its entry in the record."""
    read: Callable[[fits.HDUList, Any], Any]
    """From the file and that entry, to the value."""


def record_codec(to_record: Callable[[Any], Any], from_record: Callable[[Any], Any]) -> Codec:
    """For a value that needs no extension."""
    return Codec(lambda value, name: ([], to_record(value)), lambda hdus, entry: from_record(entry))


def table_codec(read_table: Callable[[fits.BinTableHDU], Table] = hdu_table) -> Codec:
    """For a table. What FITS does not keep exactly goes in the record."""

    def write(table: Table, name: str) -> tuple[list[Any], Any]:
        styles = {key: [column.format, column.description] for key, column in table.columns.items()}
        return [table_hdu(table, name)], {"extension": name, "styles": styles, "meta": table.meta}

    def read(hdus: fits.HDUList, entry: Any) -> Table:
        table = read_table(hdus[entry["extension"]])
        table.meta.update(entry.get("meta", {}))
        for key, column in table.columns.items():
            if key in entry.get("styles", {}):
                column.format, column.description = entry["styles"][key]
        return table

    return Codec(write, read)


class Saved(Displayed):
    """A dataclass that can be written to a FITS file and reopened with `gammalike.read`.

    Each field is saved according to its annotation. A table or a map becomes an extension. Numbers, text, arrays,
    dataclasses, and tuples, lists and mappings of them go in the JSON record. Any other type needs a `Codec`. A field
    that a file lacks takes its default.
    """

    kinds: ClassVar[dict[str, type[Saved]]] = {}
    kind: ClassVar[str]
    extensions: ClassVar[Mapping[str, str]] = {}
    """From attributes to the names of their extensions, in the file's order. Other fields use their own names.

    An array that is listed becomes an image. A cached property is saved like a field. A plain property is written for
    other tools, and is not read back. The name of a nested result is a prefix for its own extensions; with an empty
    one they are all as in a file of its own.
    """
    unsaved: ClassVar[tuple[str, ...]] = ()
    """Fields that are left out."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind = kind
            Saved.kinds[kind] = cls

    def _extension_names(self) -> Mapping[str, str]:
        """Override this where the names depend on the values."""
        return self.extensions

    def to_hdus(self, name: str) -> tuple[list[Any], Any]:
        """The extensions, and the JSON record. `name` is empty unless this is nested in another result."""
        return _write_fields(self, name, self._extension_names())

    @classmethod
    def from_hdus(cls, hdus: fits.HDUList, record: Any) -> Self:
        result: Self = _read_fields(cls, hdus, record)
        return result

    def write(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Save as FITS. An existing file is replaced only if `overwrite` is set."""
        extensions, record = self.to_hdus("")
        names = [hdu.name for hdu in extensions]
        if len(set(names)) < len(names):
            raise TypeError(f"{type(self).__name__} gives one name to two extensions: {names}.")
        text = np.frombuffer(json.dumps(record).encode(), np.uint8)
        hdus = fits.HDUList([fits.PrimaryHDU(), *extensions, fits.ImageHDU(text, name="RECORD")])
        if extensions and isinstance(extensions[0], fits.ImageHDU):
            # Viewers and other tools look for an image in the primary HDU.
            hdus[0] = fits.PrimaryHDU(extensions[0].data, hdus.pop(1).header)
        hdus.update_extend()
        hdus[0].header["CREATOR"] = f"gammalike {__version__}"
        hdus[0].header["GL_KIND"] = (self.kind, "what this file holds")
        hdus[0].header["GL_FMT"] = (FORMAT_VERSION, "gammalike file format version")
        buffer = io.BytesIO()
        hdus.writeto(buffer)
        content = buffer.getvalue()
        if Path(path).suffix == ".gz":
            content = zlib.compress(content, wbits=31)
        write_atomically(path, content, overwrite=overwrite)


def read_saved(path: PathLike) -> Any:
    """Reopen a file made by `Saved.write`. Its class must have been imported."""
    with open_fits(path, "a file saved by gammalike") as hdus:
        header = hdus[0].header
        if "GL_KIND" not in header:
            raise InputError("this file was not saved by gammalike.")
        if header["GL_FMT"] > FORMAT_VERSION or header["GL_KIND"] not in Saved.kinds:
            raise InputError(f"this file needs a newer gammalike; it was saved by {header['CREATOR']}.")
        kind, record = header["GL_KIND"], json.loads(hdus["RECORD"].data.tobytes())
        if header["GL_FMT"] == 1:
            record = from_version_1(kind, record, hdus)
        return Saved.kinds[kind].from_hdus(hdus, record)


def _saved_attributes(cls: Any) -> dict[str, Any]:
    """Its fields and its cached properties, with their annotations."""
    hints = get_type_hints(cls, include_extras=True)
    saved = {one.name: hints[one.name] for one in fields(cls) if one.name not in getattr(cls, "unsaved", ())}
    for attribute in getattr(cls, "extensions", ()):
        if isinstance(member := getattr(cls, attribute, None), cached_property):
            saved[attribute] = get_type_hints(member.func, include_extras=True)["return"]
    return saved


def _write_fields(result: Any, prefix: str, names: Mapping[str, str]) -> tuple[list[Any], dict[str, Any]]:
    saved, hdus, record = _saved_attributes(type(result)), [], {}
    for attribute in dict.fromkeys([*names, *saved]):
        if prefix and attribute not in saved:
            continue
        value, name = getattr(result, attribute), _joined(prefix, names.get(attribute, attribute))
        if isinstance(value, fits.BinTableHDU):
            extensions, entry = [value], None
        elif isinstance(value, np.ndarray) and attribute in names:
            extensions, entry = [fits.ImageHDU(value, name=name)], {"extension": name}
        else:
            extensions, entry = _write(value, saved.get(attribute, type(value)), name)
        hdus += extensions
        if attribute in saved:
            record[attribute] = entry
    return hdus, record


def _read_fields(cls: Any, hdus: fits.HDUList, record: dict[str, Any]) -> Any:
    values = {key: _read(hdus, record[key], hint) for key, hint in _saved_attributes(cls).items() if key in record}
    result = cls(**{one.name: values.pop(one.name) for one in fields(cls) if one.init and one.name in values})
    vars(result).update(values)
    return result


def _write(value: Any, hint: Any, name: str) -> tuple[list[Any], Any]:
    if value is None:
        return [], None
    form, inner = _form(hint)
    if isinstance(form, Codec):
        return form.write(value, name)
    if isinstance(form, type) and issubclass(form, Saved):
        return value.to_hdus(name)
    if is_dataclass(form):
        return _write_fields(value, name, {})
    if form in (tuple, list, dict):
        items = value.items() if form is dict else enumerate(value)
        parts = {key: _write(item, inner, _joined(name, str(key))) for key, item in items}
        entries = {key: entry for key, (_, entry) in parts.items()}
        return [hdu for hdus, _ in parts.values() for hdu in hdus], entries if form is dict else list(entries.values())
    return [], value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _read(hdus: fits.HDUList, entry: Any, hint: Any) -> Any:
    if entry is None:
        return None
    form, inner = _form(hint)
    if isinstance(form, Codec):
        return form.read(hdus, entry)
    if isinstance(form, type) and issubclass(form, Saved):
        return form.from_hdus(hdus, entry)
    if is_dataclass(form):
        return _read_fields(form, hdus, entry)
    if form is dict:
        return {key: _read(hdus, item, inner) for key, item in entry.items()}
    if form in (tuple, list):
        return form(_read(hdus, item, inner) for item in entry)
    if form is np.ndarray:
        stored = np.asarray(hdus[entry["extension"]].data if isinstance(entry, dict) else entry)
        array = stored.astype(stored.dtype.newbyteorder("="))
        array.flags.writeable = False
        return array
    return entry


def _form(hint: Any) -> tuple[Any, Any]:
    """The codec or the class that an annotation stands for, and the annotation of its items if they share one."""
    # A `type` alias may stand for another one.
    while hasattr(hint, "__value__"):
        hint = hint.__value__
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    others = [one for one in arguments if one not in (NoneType, ...)]
    if origin is Annotated:
        return arguments[1], Any
    if origin is Union:
        return _form(others[0]) if len(others) == 1 else (Any, Any)
    if origin is Table:
        return table_codec(), Any
    if origin in (dict, Mapping):
        return dict, arguments[1] if arguments else Any
    return origin, others[0] if len(set(others)) == 1 else Any


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}_{name}".strip("_").upper()
