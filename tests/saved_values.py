"""What a result holds, as JSON data that is made without the code that saves it."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from astropy.table import Table

import gammalike as gl

# These lead back to the data, which are not saved.
_UNSAVED = {("Fit", "data"), ("Dataset", "instrument"), ("Dataset", "recipes")}
_DERIVED = {
    "Calibration": ["table"],
    "Extension": ["table", "profile", "significance"],
    "Fit": ["table"],
    "Localization": ["table"],
    "SkySearch": ["false_sources"],
}


def values_of(thing):
    """Objects become dictionaries of their public attributes."""
    if isinstance(thing, np.generic):
        return thing.item()
    if thing is None or isinstance(thing, str | int | float):
        return thing
    if isinstance(thing, Table):
        columns = {name: _column(thing[name]) for name in thing.colnames}
        return {"meta": values_of(thing.meta), "columns": columns}
    if isinstance(thing, np.ndarray):
        return _array(thing)
    if isinstance(thing, gl.WcsGrid | gl.HealpixGrid):
        # A FITS header keeps a WCS to rounding only.
        return {"text": repr(thing), "centres": _array(np.round(thing.centres + 2, 8))}
    if isinstance(thing, gl.FieldPrior):
        return repr(thing)  # Only its description is saved.
    if isinstance(thing, Mapping):
        return {key: values_of(value) for key, value in thing.items()}
    if isinstance(thing, gl.Likelihood):
        return {"parameters": values_of(thing.parameters)}
    if isinstance(thing, list | tuple) and not hasattr(thing, "_fields"):
        return [values_of(value) for value in thing]
    return {"class": type(thing).__name__} | {name: values_of(getattr(thing, name)) for name in _attributes(thing)}


def _attributes(thing):
    kind = type(thing).__name__
    if hasattr(thing, "_fields"):
        names = list(thing._fields)
    elif dataclasses.is_dataclass(thing):
        names = [field.name for field in dataclasses.fields(thing)]
    else:
        names = list(vars(thing))
    public = [name for name in names if not name.startswith("_") and (kind, name) not in _UNSAVED]
    return public + _DERIVED.get(kind, [])


def _column(column):
    unit = None if column.unit is None else str(column.unit)
    return {"unit": unit, "format": column.format, "values": _array(column)}


def _array(values):
    """A long one is stood for by sums, the second of which depends on the order."""
    values = np.asarray(values)
    if values.dtype.kind == "U":
        return values.tolist()
    flat = values.ravel().astype(float)
    summary = {"shape": list(values.shape), "boolean": values.dtype.kind == "b"}
    if flat.size <= 6:
        return summary | {"all": flat.tolist()}
    finite = np.isfinite(flat)
    sizes = np.abs(flat[finite])
    sums = [float(sizes.sum()), float(sizes @ np.flatnonzero(finite))]
    return summary | {"sums": sums, "negative": int((flat < 0).sum()), "nan": int(np.isnan(flat).sum())}
