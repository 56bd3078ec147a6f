"""Reads long FITS tables a piece at a time, and lists of such files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.places import Places, is_file
from gammalike.sky.values import Array

_PIECE_BYTES = 16_000_000
_LONGEST_LIST = 10_000_000


def listed_files(paths: Iterable[Path], places: Places) -> list[Path]:
    """With each text file replaced by the files that it names, one to a line."""
    files = []
    for path in paths:
        files += _named_in(path, places) if _is_list(path) else [path]
    return list(dict.fromkeys(file.resolve() for file in files))


def _named_in(path: Path, places: Places) -> list[Path]:
    # The Fermitools and fermipy never look beside the list, so that comes last.
    places = Places((*places.folders, path.parent))
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
        named = [places.find(line.strip("\"'")) for line in lines if line and not line.startswith("#")]
    except (UnicodeError, InputError) as error:
        raise InputError(f"{path} cannot be read as a list of files in UTF-8: {error}") from None
    if not named:
        raise InputError(f"{path} is an empty list of files.")
    for file in named:
        if not is_file(file):
            raise InputError(f"{path} names {str(file)[:300]}, which does not exist.")
    return named


def _is_list(path: Path) -> bool:
    if not is_file(path) or path.suffix.lower() in (".fit", ".fits", ".gz"):
        return False
    with path.open("rb") as file:
        return not file.read(6).startswith((b"SIMPLE", b"\x1f\x8b")) and path.stat().st_size < _LONGEST_LIST


class Piece:
    """Some rows of a table. Columns are converted when they are asked for, by names in upper case."""

    def __init__(self, rows: Array, columns: dict[str, Any], first: int) -> None:
        self.rows, self._columns, self.first = rows, columns, first

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> Array:
        """As floats, or as the integers that a field of 32 bits stands for."""
        column = self._columns[name]
        raw, kind = self.rows[column.name], column.format.format
        if kind == "L" and raw.ndim == 1:
            return np.asarray(raw == ord("T"), float)
        if kind in "XL":
            octets = np.packbits(raw == ord("T"), axis=1) if kind == "L" else np.ascontiguousarray(raw)
            return np.asarray(octets.view(">u4")[:, 0], np.int64)
        return np.asarray(raw * np.float64(column.bscale or 1) + (column.bzero or 0))

    def finite(self, name: str) -> Array:
        if not np.isfinite(values := self[name]).all():
            raise InputError(
                f"{name} is not a number in row {self.first + np.argmin(np.isfinite(values)) + 1} or soon after."
            )
        return values

    def part(self, first: Any, last: Any) -> Piece:
        return Piece(self.rows[first:last], self._columns, self.first)

    def where(self, chosen: Array) -> Piece:
        return self if chosen.all() else Piece(self.rows[chosen], self._columns, self.first)


def pieces(hdu: Any, needed: Sequence[str], rows: int | None = None) -> Iterator[Piece]:
    """The file must be open for streaming."""
    columns = {column.name.upper(): column for column in hdu.columns}
    if missing := [name for name in needed if name not in columns]:
        raise InputError(f"its table {hdu.name} has no column {missing[0]}.")
    kind, place, total = hdu.columns.dtype.newbyteorder(">"), hdu.fileinfo(), hdu.header["NAXIS2"]
    place["file"].seek(place["datLoc"])
    for first in range(0, total, size := rows or max(_PIECE_BYTES // kind.itemsize, 1)):
        wanted = min(size, total - first) * kind.itemsize
        if len(content := place["file"].read(wanted)) < wanted:
            raise InputError("the file is truncated.")
        yield Piece(np.frombuffer(content, kind), columns, first)
