"""Turning what users pass into checked plain numbers."""

from typing import Any

import astropy.units as u
import numpy as np
from numpy.typing import NDArray

from gammalike.errors import InputError

type Array = NDArray[Any]
type Index = Any
"""Any integer. Kernels index with unsigned ones, which spares them the check for negative indices."""

FLUX_UNIT = "cm-2 s-1"
# Products of a few numbers within this factor of 1 do not overflow.
_HUGE = 1e100


def in_unit(value: Any, unit: str, name: str) -> Array:
    """`value` as floats in `unit`. A bare number is taken to be in that unit already."""
    try:
        if isinstance(value, np.ndarray | float | int) and not hasattr(value, "unit"):
            return np.asarray(value, dtype=float)
        quantity = u.Quantity(value, dtype=float)
        return np.asarray(quantity.value if quantity.unit == u.one else quantity.to_value(unit))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a number{f' in {unit}' if unit else ''}: {error}") from None


def number(value: Any, unit: str, name: str) -> float:
    """One finite number in `unit`."""
    converted = in_unit(value, unit, name)
    if converted.ndim or not np.isfinite(converted):
        raise InputError(f"{name} must be one finite number, not {value}.")
    if abs(converted) > _HUGE:
        raise InputError(f"{name} is {value}, which is too large to compute with.")
    return float(converted)


def positive(value: Any, unit: str, name: str) -> float:
    """One finite number above zero in `unit`."""
    converted = number(value, unit, name)
    if converted <= 0:
        raise InputError(f"{name} must be above zero, not {value}.")
    if converted < 1 / _HUGE:
        raise InputError(f"{name} is {value}, which is too small to compute with.")
    return converted


def probability(value: Any, name: str) -> float:
    converted = number(value, "", name)
    if not 0 < converted < 1:
        raise InputError(f"{name} must lie between 0 and 1, not {value}.")
    return converted


def count(value: Any, name: str, most: int) -> int:
    converted = number(value, "", name)
    if converted % 1 or not 1 <= converted <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {value}.")
    return int(converted)


def increasing(values: Any, unit: str, name: str) -> Array:
    """A read-only, strictly increasing list of finite numbers that are not negative."""
    converted = np.atleast_1d(in_unit(values, unit, name))
    if converted.ndim > 1 or not converted.size or not (np.diff(converted) > 0).all():
        raise InputError(f"{name} must be an increasing list of numbers, not {converted}.")
    require_non_negative(converted, name)
    return read_only(converted)


def require_non_negative(values: Array, name: str) -> None:
    """Refuse NaN, infinity and negative numbers, naming the first."""
    if values.size and not (values.min() >= 0 and values.max() < np.inf):
        place = tuple(int(i) for i in np.argwhere(~((values >= 0) & np.isfinite(values)))[0])
        where = f" at index {place}, counted from 0" if place else ""
        raise InputError(f"{name} must be finite and not negative, but holds {values[place]}{where}.")


def read_only(values: Any, dtype: Any = None) -> Array:
    """A copy in native byte order that nobody can change."""
    source = np.asarray(values)
    copy = np.array(source, dtype=dtype or source.dtype.newbyteorder("="), order="C")
    copy.flags.writeable = False
    return copy
