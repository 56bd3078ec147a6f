"""Livetime and good times for each of many time bins, from one pass over the spacecraft's rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gammalike.lat.livetime import Livetime
from gammalike.lat.spacecraft import Watch, filter_columns, pointings, spacecraft_rows
from gammalike.lat.tables import Piece
from gammalike.lat.times import Intervals
from gammalike.sky.values import Array


def follow_in_bins(
    paths: Sequence[Path], watches: Sequence[Watch], starts: Array, stops: Array
) -> Iterator[list[tuple[Livetime, Intervals]]]:
    """For each bin in turn, each watch's livetime and good times. The next bin reuses the livetime's memory."""
    livetimes = [watch.livetime for watch in watches if watch.livetime is not None]
    source, good = spacecraft_rows(paths, filter_columns(watches)), [list[Intervals]() for _ in watches]
    pieces, reached = list[tuple[Piece, Array, Array]](), -np.inf
    for start, stop in zip(starts, stops, strict=True):
        for livetime, own in zip(livetimes, good, strict=True):
            livetime.seconds[:] = 0
            own.clear()
        while True:
            for watch, livetime, own, (rows, begins, ends) in zip(watches, livetimes, good, pieces, strict=False):
                if (
                    inside := rows.part(np.searchsorted(ends, start, "right"), np.searchsorted(begins, stop))
                ).rows.size:
                    times = watch.times.between(start, stop)
                    livetime.add(pointings(inside, times), watch.selection.zmax or 180)
                    own.append(times.intersection(Intervals.of(inside["START"], inside["STOP"])))
            if reached >= stop:
                break
            if (following := next(source, None)) is None:
                pieces = []
                break
            reached = max(reached, following[1]["STOP"].max(initial=-np.inf))
            passed = [watch.passing(following[1]) for watch in watches]
            pieces = [(rows, rows["START"], rows["STOP"]) for rows in passed]
        yield [(livetime, Intervals.union(own)) for livetime, own in zip(livetimes, good, strict=True)]
