"""Reads long FITS tables a piece at a time, and lists of such files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.resources import expand
from gammalike.lat.times import Intervals
from gammalike.sky.values import Array
from gammalike.storage import open_fits

_PIECE_BYTES = 16_000_000
_LONGEST_LIST = 10_000_000


def listed_files(paths: Iterable[Path]) -> list[Path]:
    """With each text file replaced by the files that it names, one to a line and relative to itself."""
    files = []
    for path in (Path(path.parent, path.name.removeprefix("@")) for path in paths):
        if not os.path.isfile(path) or not _is_list(path):  # noqa: PTH113  (pathlib's raises for a long name)
            files.append(path)
            continue
        try:
            lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
            named = [expand(line.strip("\"'"), path.parent) for line in lines if line and not line.startswith("#")]
        except (UnicodeError, InputError) as error:
            raise InputError(f"{path} cannot be read as a list of files in UTF-8: {error}") from None
        if not named:
            raise InputError(f"{path} is an empty list of files.")
        for file in named:
            if not os.path.isfile(file):  # noqa: PTH113
                raise InputError(f"{path} names {str(file)[:300]}, which does not exist.")
        files += named
    return list(dict.fromkeys(file.resolve() for file in files))


def _is_list(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(6)
    is_fits = start == b"SIMPLE" or start[:2] == b"\x1f\x8b" or ".fit" in path.name.lower()
    return not is_fits and path.stat().st_size < _LONGEST_LIST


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

    def part(self, first: Any, last: Any) -> "Piece":
        return Piece(self.rows[first:last], self._columns, self.first)

    def where(self, chosen: Array) -> "Piece":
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


def good_times(hdus: Any) -> Intervals:
    table = hdus["GTI"].data
    if not np.isfinite([table["START"], table["STOP"]]).all():
        raise InputError("its table GTI holds a time that is not a number.")
    return Intervals.of(table["START"], table["STOP"])


def read_good_times(path: Path, expected: str) -> Intervals | None:
    with open_fits(path, expected, streaming=True) as hdus:
        return good_times(hdus) if "GTI" in hdus and hdus["GTI"].header["NAXIS2"] else None
