"""Good times and livetime from spacecraft files, in one pass over them."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.lat.livetime import Livetime, Pointings
from gammalike.lat.selection import Selection
from gammalike.lat.tables import Piece, pieces
from gammalike.lat.times import Intervals
from gammalike.progress import track
from gammalike.sky.directions import to_vector
from gammalike.sky.values import Array
from gammalike.storage import open_fits

log = logging.getLogger("gammalike")

_EXPECTED = "a LAT spacecraft file"
_COLUMNS = ("START", "STOP", "LIVETIME", "RA_SCZ", "DEC_SCZ", "RA_ZENITH", "DEC_ZENITH")
# Good times may overhang the spacecraft's rows by a row or so.
_LONGEST_GAP = 60.0


class Watch:
    """Follows one choice of good times through the spacecraft's rows, and adds up its `livetime` if it has one."""

    def __init__(self, selection: Selection, times: Intervals, livetime: Livetime | None) -> None:
        """`times` are the photon files' good times, within the selected range."""
        self.selection, self.times, self.livetime = selection, times, livetime
        self.filter = selection.filter
        self._covered: list[Intervals] = []
        self._passed: dict[str, list[Intervals]] = {}

    def passing(self, rows: Piece) -> Piece:
        """The rows that overlap the times and pass the cuts."""
        rows = rows.where(self.times.overlap(rows["START"], rows["STOP"]) > 0)
        self._covered.append(Intervals.of(rows["START"], rows["STOP"]))
        if self.filter:
            rows = self._cut(f"selection.filter ({self.filter.text:.200})", rows, self.filter(rows.__getitem__))
        if self.selection.roicut and (cone := self.selection.cone):
            least = math.cos(math.radians(max((self.selection.zmax or 180) - cone[2], 0)))
            rows = self._cut("selection.roicut", rows, _vectors(rows, "ZENITH") @ to_vector(*cone[:2]) > least)
        return rows

    def _cut(self, name: str, rows: Piece, passes: Array) -> Piece:
        rows = rows.where(np.broadcast_to(passes, len(rows.rows)))
        self._passed.setdefault(name, []).append(Intervals.of(rows["START"], rows["STOP"]))
        return rows

    def see(self, rows: Piece) -> None:
        rows = self.passing(rows)
        if self.livetime is not None:
            self.livetime.add(pointings(rows, self.times), self.selection.zmax or 180)

    def good_times(self, paths: Sequence[Path]) -> Intervals:
        """Once all rows are seen. Times that they do not cover are dropped, as gtmktime does."""
        good = self.times.intersection(Intervals.union(self._covered))
        missing = self.times.without(good)
        files = f"{paths[0]} and others" if len(paths) > 1 else paths[0]
        if not good.duration:
            raise InputError(f"The spacecraft data in {files} cover none of the photons' good times, {self.times}.")
        if (long := missing.stops - missing.starts > _LONGEST_GAP).any():
            gaps = Intervals(missing.starts[long], missing.stops[long])
            log.warning(
                "The spacecraft data in %s lack %.0f s of the good times (%.2g%%), within %s. That time is left out.",
                *(files, gaps.duration, 100 * gaps.duration / self.times.duration, gaps),
            )
        for name, parts in self._passed.items():
            if not (good := good.intersection(Intervals.union(parts))).duration:
                raise InputError(f"{name} leaves no good time.")
        return good


def pointings(rows: Piece, times: Intervals) -> Pointings:
    """Each row counts with the share of it that lies within the times."""
    starts, stops, live = rows["START"], rows["STOP"], rows.finite("LIVETIME")
    if (live < 0).any():
        raise InputError(f"LIVETIME is negative at MET {starts[live.argmin()]:.0f}.")
    counted = live * times.overlap(starts, stops) / (stops - starts)
    return Pointings(
        _vectors(rows, "SCZ"), _vectors(rows, "ZENITH"), np.column_stack([counted, counted * live / (stops - starts)])
    )


def _vectors(rows: Piece, axis: str) -> Array:
    return to_vector(rows.finite(f"RA_{axis}"), rows.finite(f"DEC_{axis}"))


def spacecraft_rows(paths: Sequence[Path], columns: Sequence[str] = ()) -> Iterator[tuple[Path, Piece]]:
    """In order of time, and each moment once, however the files overlap."""

    def beginning(path: Path) -> float:
        with open_fits(path, _EXPECTED, streaming=True) as hdus:
            names = [name.upper() for name in hdus["SC_DATA"].columns.names]
            for name in set(columns) - set(names):
                raise unknown("column in the filter", name, names)
            return next((piece["START"][0] for piece in pieces(hdus["SC_DATA"], _COLUMNS, rows=1)), math.inf)

    reached = -math.inf
    for path in track(sorted(paths, key=beginning), "Reading pointings", len(paths)):
        with open_fits(path, _EXPECTED, streaming=True) as hdus:
            previous = -math.inf
            for piece in pieces(hdus["SC_DATA"], _COLUMNS):
                starts, stops = piece.finite("START"), piece.finite("STOP")
                if (backward := np.diff(starts, prepend=previous) < 0).any():
                    raise InputError(
                        f"its rows go back in time at MET {starts[backward.argmax()]:.0f}. Sort them by START."
                    )
                before = np.maximum.accumulate(np.r_[reached, stops[:-1]])
                previous, reached = starts[-1], max(reached, stops.max())
                yield path, piece.where((stops > starts) & (starts + stops > 2 * before))


def filter_columns(watches: Sequence[Watch]) -> list[str]:
    return [name for watch in watches if watch.filter for name in watch.filter.columns]


def follow(paths: Sequence[Path], watches: Sequence[Watch]) -> None:
    for path, rows in spacecraft_rows(paths, filter_columns(watches)):
        try:
            for watch in watches:
                watch.see(rows)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
