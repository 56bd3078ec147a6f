"""Results as plain data for JSON, under the names of their attributes."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table

from gammalike.likelihood.dataset import Dataset
from gammalike.models.model import Model
from gammalike.significance.tail import Tail
from gammalike.sky.skymap import SkyMap

MOST_VALUES = 1_000_000


def plain(value: Any) -> Any:
    """A table is a list of rows, and a map its range. What is not finite, or is too large, is None."""
    if isinstance(value, Table):
        names = value.colnames
        too_large = sum(column.size for column in value.itercols()) > MOST_VALUES
        return (
            None
            if too_large
            else [dict(zip(names, row, strict=True)) for row in zip(*map(plain, value.itercols()), strict=True)]
        )
    if isinstance(value, np.ndarray | np.generic):
        return plain(np.asarray(value).tolist()) if value.size <= MOST_VALUES else None
    if isinstance(value, SkyCoord):
        return {"ra": plain(value.icrs.ra.deg), "dec": plain(value.icrs.dec.deg)}
    if isinstance(value, SkyMap):
        return plain(
            {"grid": repr(value.grid), "unit": value.unit, "min": np.nanmin(value.data), "max": np.nanmax(value.data)}
        )
    if isinstance(value, Model):
        return {
            name: plain({"value": one.value, "error": one.error, "free": one.free})
            for name, one in value.parameters.items()
        }
    if isinstance(value, Dataset | Tail):
        return None if isinstance(value, Tail) else repr(value)
    if dataclasses.is_dataclass(value):
        return {name: plain(getattr(value, name)) for name in _attributes(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [plain(one) for one in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else repr(value)


def _attributes(result: Any) -> list[str]:
    computed = [
        name for name in dir(result) if isinstance(getattr(type(result), name, None), property | cached_property)
    ]
    return [name for name in (*(one.name for one in dataclasses.fields(result)), *computed) if not name.startswith("_")]
