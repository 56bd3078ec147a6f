"""The names of found sources."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from astropy.table import Table

from gammalike.fitting.table import source_table
from gammalike.models.model import Model
from gammalike.models.sources import Source


def designation(source: Source, taken: set[str]) -> str:
    """A name from the position, truncated as in the LAT catalogues."""
    tenths, minutes = int(source.shape.ra.value % 360 * 40), int(abs(source.shape.dec.value) * 60)
    sign = "-" if math.copysign(1, source.shape.dec.value) < 0 else "+"
    name = stem = f"GL J{tenths // 600:02d}{tenths % 600 / 10:04.1f}{sign}{minutes // 60:02d}{minutes % 60:02d}"
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name


def with_final_names(
    model: Model, rows: dict[str, dict[str, Any]], flags: Sequence[str], rank: str, energies: tuple[float, float]
) -> tuple[Table, Model, list[str]]:
    """Give the found sources their final names, highest `rank` first, in the table, the model and the flags."""
    named, ranked = model.without(*rows), sorted(rows, key=lambda name: (-rows[name][rank], -rows[name]["ts"]))
    taken = set(named.names)
    for name in ranked:
        rows[name]["name"] = designation(model.source(name), taken)
        taken.add(rows[name]["name"])
    named = named.with_sources(*(replace(model.source(name), name=rows[name]["name"]) for name in ranked))
    split = (flag.rpartition(": ") for flag in flags)
    renamed = [(rows[owner]["name"] if owner in rows else owner) + colon + flag for owner, colon, flag in split]
    return source_table([rows[name] for name in ranked], energies), named, renamed
