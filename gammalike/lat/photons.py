"""Selects and bins the photons of the LAT's event files."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.recorded import PHOTON_FILE, good_times
from gammalike.lat.selection import Selection
from gammalike.lat.tables import Piece, pieces
from gammalike.lat.times import Intervals
from gammalike.progress import track
from gammalike.sky.directions import named_axes, to_vector
from gammalike.sky.grid import Grid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array
from gammalike.storage import open_fits

PHOTON = np.dtype(
    [
        ("time", "f8"),
        ("energy", "f4"),
        ("ra", "f4"),
        ("dec", "f4"),
        ("glon", "f4"),
        ("glat", "f4"),
        ("type", "u2"),
        ("class", "u2"),
    ]
)
_AT_ONCE = 500_000


class PhotonFile(NamedTuple):
    path: Path
    good: Intervals

    @classmethod
    def of(cls, path: Path) -> Self:
        with open_fits(path, PHOTON_FILE, streaming=True) as hdus:
            return cls(path, good_times(hdus))


class Chosen(NamedTuple):
    photons: Array
    """Of the type `PHOTON`."""
    emptied_by: str | None
    """The cut that removed the last of them, if none is left."""


def select(files: Sequence[PhotonFile], wanted: Sequence[tuple[Selection, Intervals]]) -> list[Chosen]:
    """For each selection with its good times, in one pass. A photon that is listed twice counts once."""
    found: list[list[Array]] = [[] for _ in wanted]
    passed = [Counter[str]() for _ in wanted]
    for file in track(files, "Reading photons", len(files)):
        if not any(len(file.good.intersection(good).starts) for _, good in wanted):
            continue
        with open_fits(file.path, PHOTON_FILE, streaming=True) as hdus:
            for piece in pieces(hdus["EVENTS"], ("TIME", "ENERGY", "RA", "DEC")):
                # Components often differ in their last cuts only.
                shared: dict[tuple, Piece] = {}
                for (selection, good), own, tally in zip(wanted, found, passed, strict=True):
                    kept, history = piece, (id(good),)
                    for name, test in _cuts(selection, good):
                        if (history := (*history, name)) not in shared:  # type: ignore[assignment]
                            shared[history] = kept.where(test(kept))
                        kept = shared[history]
                        tally[name] += len(kept.rows)
                    own.append(_photons(kept))
    results = []
    for own, tally in zip(found, passed, strict=True):
        photons = np.concatenate([np.empty(0, PHOTON), *own])
        own.clear()
        empty = next((name for name, left in tally.items() if not left), "the good times")
        results.append(Chosen(_distinct(photons), None if len(photons) else empty))
    return results


def _cuts(selection: Selection, good: Intervals) -> Iterator[tuple[str, Callable[[Piece], Array]]]:
    """Each with a name that gives its values."""
    low, high = selection.emin or 0, selection.emax or math.inf
    yield f"the good times ({good})", lambda rows: good.holds(rows.finite("TIME"))
    yield f"the energy range ({low:g} to {high:g} MeV)", lambda rows: ((e := rows.finite("ENERGY")) > low) & (e <= high)
    if cone := selection.cone:
        centre, cosine = to_vector(*cone[:2]), math.cos(math.radians(cone[2]))
        name = f"the cone ({cone[2]:.6g}° round ra {cone[0]:.6f}°, dec {cone[1]:.6f}°)"
        yield name, lambda rows: to_vector(rows.finite("RA"), rows.finite("DEC")) @ centre > cosine
    if (zmax := selection.zmax or 180) < 180:
        yield f"selection.zmax ({zmax:g}°)", lambda rows: _column(rows, "ZENITH_ANGLE") <= zmax
    if phases := selection.phases:
        share = selection.phase_share
        yield f"the phase range {phases}", lambda rows: (phases[1] - _column(rows, "PULSE_PHASE")) % 1 < share
    # A file that names no release may have no classes either, and is then taken for the default one.
    if selection.release or selection.evclass not in (None, 128):
        yield f"selection.evclass ({selection.evclass})", lambda rows: _has_bit(rows, "EVENT_CLASS", selection.evclass)
    if selection.evtype not in (3, 60, 960):
        yield f"selection.evtype ({selection.evtype})", lambda rows: _has_bit(rows, "EVENT_TYPE", selection.evtype)


def _column(rows: Piece, name: str) -> Array:
    if name not in rows:
        raise InputError(f"the selection needs the column {name}, which its table EVENTS lacks.")
    return rows.finite(name)


def _has_bit(rows: Piece, name: str, mask: int | None) -> Array:
    return np.asarray(_column(rows, name).astype(np.int64) & (mask or 0) != 0)


def _photons(rows: Piece) -> Array:
    photons = np.empty(len(rows.rows), PHOTON)
    for field, column in zip(
        PHOTON.names or (), ("TIME", "ENERGY", "RA", "DEC", "L", "B", "EVENT_TYPE", "EVENT_CLASS"), strict=True
    ):
        missing = 0 if column.startswith("EVENT") else np.nan
        photons[field] = missing if column not in rows else rows[column]  # noqa: SIM401
    return photons


def _distinct(photons: Array) -> Array:
    if (np.diff(photons["time"]) > 0).all():
        return photons
    keys = ("dec", "ra", "energy", "time")
    order = np.lexsort([photons[key] for key in keys])
    repeated = np.logical_and.reduce([np.diff(photons[key][order]) == 0 for key in keys])
    return np.asarray(photons[order[np.r_[True, ~repeated]]])


def directions(photons: Array, *, galactic: bool) -> Array:
    """A Galactic map takes the file's own L and B, as the Fermitools' maps do. Their frame is 2″ from astropy's."""
    if galactic and np.isfinite(photons["glon"] + photons["glat"]).all():
        return np.asarray(
            to_vector(photons["glon"].astype(float), photons["glat"].astype(float)) @ named_axes("galactic")
        )
    return to_vector(photons["ra"].astype(float), photons["dec"].astype(float))


def bin_numbers(photons: Array, grid: Grid, edges: Array) -> Array:
    """Each photon's place in the flattened cube, or -1. A bin holds its lower edge and not its upper."""
    numbers = np.empty(len(photons), np.int64)
    for first in range(0, len(photons), _AT_ONCE):
        some = photons[first : first + _AT_ONCE]
        pixels = grid.locate(directions(some, galactic=grid.frame == "galactic"))
        planes = np.searchsorted(edges, some["energy"].astype(float), side="right") - 1
        inside = (pixels >= 0) & (planes >= 0) & (planes < len(edges) - 1)
        numbers[first : first + _AT_ONCE] = np.where(inside, planes * grid.size + pixels, -1)
    return numbers


def bin_photons(photons: Array, grid: Grid, edges: Array) -> SkyMap:
    counts = np.bincount(bin_numbers(photons, grid, edges) + 1, minlength=(len(edges) - 1) * grid.size + 1)[1:]
    return SkyMap(counts.astype(np.int32).reshape(-1, *grid.shape), grid, edges)
