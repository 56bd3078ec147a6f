"""Atomic, versioned FITS files."""

import gzip
import io
import json
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from astropy.io import fits
from astropy.table import Table
from astropy.utils.exceptions import AstropyWarning

from gammalike._version import __version__
from gammalike.errors import InputError
from gammalike.notebook import Displayed
from gammalike.staging import staged

FORMAT_VERSION = 1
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


class Saved(Displayed):
    """Something that can be written to a FITS file and reopened with `gammalike.read`."""

    kinds: ClassVar[dict[str, type["Saved"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind = kind
            Saved.kinds[kind] = cls

    def to_hdus(self) -> tuple[list[Any], dict[str, Any]]:
        """The arrays as FITS extensions, and everything else as JSON data."""
        raise NotImplementedError

    @classmethod
    def from_hdus(cls, hdus: fits.HDUList, record: dict[str, Any]) -> Self:
        raise NotImplementedError

    def write(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Save as FITS. An existing file is replaced only if `overwrite` is set."""
        extensions, record = self.to_hdus()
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
        return Saved.kinds[header["GL_KIND"]].from_hdus(hdus, json.loads(hdus["RECORD"].data.tobytes()))
