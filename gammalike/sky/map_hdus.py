"""Maps and energy bins as FITS extensions, in the layouts that the Fermitools use."""

import re
from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits
from astropy.wcs import WCS, WCSHDO_P17

from gammalike.errors import InputError
from gammalike.sky.grid import Grid
from gammalike.sky.healpix_grid import HealpixGrid
from gammalike.sky.values import Array
from gammalike.sky.wcs_grid import WcsGrid


def map_hdu(data: Array, grid: Grid, name: str, unit: str = "") -> Any:
    """An image with its WCS, or a HEALPix table with one column per plane."""
    if data.dtype == bool:
        data = data.astype(np.uint8)
    if isinstance(grid, WcsGrid):
        hdu = fits.ImageHDU(data, grid.wcs.to_header(relax=WCSHDO_P17), name=name)
        if unit:
            hdu.header["BUNIT"] = unit
        return hdu
    assert isinstance(grid, HealpixGrid)
    partial, kind = not grid.whole, "E" if data.dtype == np.float32 else "D"
    columns = [fits.Column("PIX", "K", array=grid.pixels)] if partial else []
    for number, plane in enumerate(np.atleast_2d(data), start=1):
        columns.append(fits.Column(f"CHANNEL{number}", kind, unit=unit or None, array=plane))
    hdu = fits.BinTableHDU.from_columns(columns, name=name)
    hdu.header.update(
        PIXTYPE="HEALPIX",
        NSIDE=grid.nside,
        ORDER=grid.nside.bit_length() - 1,
        ORDERING="NESTED" if grid.nested else "RING",
        COORDSYS="GAL" if grid.frame == "galactic" else "CEL",
        INDXSCHM="EXPLICIT" if partial else "IMPLICIT",
    )
    return hdu


def image_grid(hdu: Any) -> WcsGrid:
    return WcsGrid(WCS(hdu.header, naxis=2), hdu.shape[-2:])


def read_map(hdu: Any, frame: str | None = None) -> tuple[Array, Grid]:
    """The planes, always along a first axis, and their grid. `frame` serves a HEALPix table that names none."""
    header = hdu.header
    if hdu.is_image:
        if header["NAXIS"] not in (2, 3):
            raise InputError(f"its image has {header['NAXIS']} axes, where 2 or 3 were expected.")
        grid = image_grid(hdu)
        return hdu.data.reshape(-1, *grid.shape), grid
    frame = header.get("COORDSYS") or frame
    if not frame:
        raise InputError("this HEALPix map names no frame. Set binning.coordsys to GAL or CEL.")
    if str(header.get("INDXSCHM")).upper() in ("SPARSE", "LOCAL"):
        raise InputError(f"the {header['INDXSCHM']} HEALPix indexing scheme is not supported.")
    names = [name.upper() for name in hdu.columns.names]
    planes = {int(match[1]): match[0] for name in names if (match := re.fullmatch(r"[A-Z]+(\d+)", name))}
    if not planes:
        raise InputError(f"table {hdu.name} has no columns such as CHANNEL1 or ENERGY1.")
    healpix = HealpixGrid(
        header["NSIDE"],
        frame=frame,
        nested=header.get("ORDERING", "RING").upper().startswith("NEST"),
        pixels=hdu.data["PIX"] if "PIX" in names else None,
    )
    return np.array([hdu.data[planes[number]].ravel() for number in sorted(planes)]), healpix


def edges_hdu(edges: Array, name: str = "EBOUNDS") -> fits.BinTableHDU:
    columns = [
        fits.Column("CHANNEL", "J", array=np.arange(1, len(edges))),
        fits.Column("E_MIN", "D", unit="MeV", array=edges[:-1]),
        fits.Column("E_MAX", "D", unit="MeV", array=edges[1:]),
    ]
    return fits.BinTableHDU.from_columns(columns, name=name)


def read_column(hdu: fits.BinTableHDU, name: str | int, unit: str, default_unit: str) -> Array:
    """A column in `unit`. One that states no unit is in `default_unit`."""
    stated = hdu.columns[name].unit or default_unit
    return np.asarray(u.Unit(stated).to(unit, hdu.data.field(name).astype(float)))


def read_edges(hdu: fits.BinTableHDU) -> Array:
    """Energy bin edges in MeV from an EBOUNDS table."""
    low, high = (read_column(hdu, name, "MeV", "keV") for name in ("E_MIN", "E_MAX"))
    if not np.allclose(low[1:], high[:-1], rtol=1e-5):
        raise InputError("its energy bins have gaps or overlaps.")
    return np.append(low, high[-1])
