"""The energy axis and the unit of a map, in the Fermitools' layout or in gammapy's."""

from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits

from gammalike.errors import InputError
from gammalike.sky.map_hdus import read_column, read_edges
from gammalike.sky.values import Array


def map_in(hdus: fits.HDUList) -> Any:
    """The first image or HEALPix table."""
    for hdu in hdus:
        if (hdu.is_image and hdu.header["NAXIS"]) or "NSIDE" in hdu.header:
            return hdu
    raise ValueError("it holds no image and no HEALPix table")


def plane_energies(hdus: fits.HDUList) -> Array:
    """In MeV, where each plane of the map holds. A plane that is given a bin holds at its geometric centre."""
    if (columns := _axis_columns(hdus)) is not None:
        return np.asarray(np.exp(np.log(columns).mean(axis=0)))
    table = hdus["ENERGIES"]
    names = (name for name in table.columns.names if name.upper() in ("ENERGY", "ENERGY_TRUE"))
    return read_column(table, next(names, 0), "MeV", "MeV")


def bin_edges(hdus: fits.HDUList) -> Array:
    """In MeV, the edges of a cube of counts."""
    if (columns := _axis_columns(hdus)) is None:
        return read_edges(hdus["EBOUNDS"])
    if len(columns) != 2:
        raise InputError("its planes are at single energies, where bins of energy were expected.")
    return np.append(columns[0], columns[1][-1])


def _axis_columns(hdus: fits.HDUList) -> list[Array] | None:
    """In gammapy's layout the map names its table of bands, which names one column, or a lower and an upper one."""
    name = str(map_in(hdus).header.get("BANDSHDU", "")).strip()
    if name in ("", "ENERGIES", "EBOUNDS"):
        return None
    bands = hdus[name]
    if "AXCOLS2" in bands.header:
        raise InputError("its map has more axes than the sky and energy.")
    return [read_column(bands, column, "MeV", "MeV") for column in bands.header["AXCOLS1"].split(",")]


def unit_factor(hdu: Any, unit: str) -> float:
    """What turns a map's values into `unit`.

    Only gammapy's maps are converted. The Fermitools ignore the stated unit, so theirs may be misspelt or stale.
    """
    stated = hdu.header.get("BUNIT") or hdu.header.get("UNIT")
    if not stated or "META" not in hdu.header:
        return 1.0
    try:
        return float(u.Unit(stated).to(unit))
    except u.UnitsError:
        raise InputError(f"its values are in {stated}, where {unit} was expected.") from None
