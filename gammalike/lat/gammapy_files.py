"""Reads the file of a gammapy `MapDataset`, without gammapy."""

from typing import Any, NamedTuple

import astropy.units as u
import numpy as np
from astropy.io import fits

from gammalike.errors import InputError
from gammalike.likelihood.component import Component
from gammalike.likelihood.dataset import Dataset
from gammalike.response.dispersion import Dispersion
from gammalike.response.exposure import Exposure
from gammalike.response.psf import TablePSF
from gammalike.sky.map_hdus import image_grid, read_column, read_map
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array
from gammalike.storage import PathLike, open_fits, read_saved

_UNITS = {"E": "MeV", "ENERGY_TRUE": "MeV", "RAD": "deg", "MIGRA": ""}


class _Axis(NamedTuple):
    edges: Array
    centres: Array


def read_any(path: PathLike) -> Any:
    """What gammalike saved, or else a gammapy dataset."""
    with open_fits(path, "a file saved by gammalike, or a gammapy MapDataset", streaming=True) as hdus:
        from_gammapy = "GL_KIND" not in hdus[0].header and "COUNTS_BANDS" in hdus
    if not from_gammapy:
        return read_saved(path)
    with open_fits(path, "a gammapy MapDataset") as hdus:
        return Dataset(_component(hdus))


def _component(hdus: fits.HDUList) -> Component:
    if "COUNTS_OFF" in hdus:
        raise InputError("this is an on-off dataset, whose background is not a model. Save its to_map_dataset().")
    if missing := [name for name in ("EXPOSURE", "PSF") if name not in hdus]:
        raise InputError(f"this gammapy dataset has no {missing[0].lower()}.")
    counts = SkyMap(*read_map(hdus["COUNTS"]), edges := _axis(hdus, "COUNTS", "E").edges)
    centre, (planes, grid) = np.nanmean(counts.grid.centres, axis=0), read_map(hdus["EXPOSURE"])
    unit = hdus["EXPOSURE"].header.get("BUNIT") or "cm2 s"
    # Each plane is the exposure at the centre of its true bin, wherever those bins lie.
    exposure = Exposure.from_array(
        planes * u.Unit(unit).to("cm2 s"), grid, _axis(hdus, "EXPOSURE", "ENERGY_TRUE").edges
    )
    masks = [read_map(hdus[name])[0] > 0 for name in ("MASK_SAFE", "MASK_FIT") if name in hdus]
    return Component(
        counts,
        exposure=exposure,
        psf=_psf(hdus, centre, edges),
        dispersion=_dispersion(hdus, centre, edges) if "EDISP" in hdus else None,
        background=read_map(hdus["BACKGROUND"])[0] if "BACKGROUND" in hdus else None,
        mask=np.all(np.broadcast_arrays(*masks), axis=0) if masks else None,
    )


def _axis(hdus: fits.HDUList, name: str, axis: str) -> _Axis:
    """The table of bands has a row for every combination of a map's axes."""
    bands, unit = hdus[f"{name}_BANDS"], _UNITS[axis]
    columns = f"{axis}_MIN", f"{axis}_MAX", "ENERGY" if axis == "E" else axis
    low, high, centres = (np.unique(read_column(bands, column, unit, unit)) for column in columns)
    return _Axis(np.append(low, high[-1]), centres)


def _at_centre(hdus: fits.HDUList, name: str, centre: Array) -> Array:
    """A response as (true energies, the rest), from the pixel nearest to the field's centre that has one."""
    hdu, energies = hdus[name], len(_axis(hdus, name, "ENERGY_TRUE").centres)
    if not hdu.is_image:
        return np.array(hdu.data["DATA"], float).reshape(energies, -1)
    values = np.nan_to_num(hdu.data.reshape(energies, -1, hdu.shape[-2] * hdu.shape[-1]))
    closeness = np.where(values.any(axis=(0, 1)), np.nan_to_num(image_grid(hdu).centres @ centre, nan=-1.5), -2)
    return np.array(values[:, :, closeness.argmax()], float)


def _psf(hdus: fits.HDUList, centre: Array, edges: Array) -> TablePSF:
    hdu, energies = hdus["PSF"], _axis(hdus, "PSF", "ENERGY_TRUE").centres
    unit = hdu.header.get("BUNIT") if hdu.is_image else hdu.columns["DATA"].unit
    values = _at_centre(hdus, "PSF", centre) * u.Unit(unit or "sr-1").to("sr-1")
    # Below a telescope's threshold the rows are empty. There, and beyond the last centres, the nearest row serves.
    if not len(rows := np.flatnonzero(values.any(axis=1))):
        raise InputError("its PSF is zero everywhere.")
    ends = min(energies[0], edges[0]) / 2, max(energies[-1], edges[-1]) * 2
    values = values[np.r_[rows[0], rows, rows[-1]]]
    return TablePSF(_axis(hdus, "PSF", "RAD").centres, values, energies=np.r_[ends[0], energies[rows], ends[1]])


def _dispersion(hdus: fits.HDUList, centre: Array, edges: Array) -> Dispersion | None:
    true, matrix = _axis(hdus, "EDISP", "ENERGY_TRUE"), _at_centre(hdus, "EDISP", centre)
    if "MIGRA" in hdus["EDISP_BANDS"].columns.names:
        ratios = _axis(hdus, "EDISP", "MIGRA").edges
        below = np.pad(np.cumsum(matrix * np.diff(ratios), axis=1), ((0, 0), (1, 0)))
        matrix = np.diff(
            [np.interp(edges / energy, ratios, row) for energy, row in zip(true.centres, below, strict=True)]
        )
    # gammapy writes a perfect response as the overlap of the true and the measured bins. Taken for a dispersion, that
    # would blur energies by a bin's width.
    for scale in (np.asarray, np.log):
        overlap = np.diff(np.clip(scale(edges), scale(true.edges[:-1, None]), scale(true.edges[1:, None])))
        if np.allclose(matrix, overlap / np.diff(scale(true.edges))[:, None], atol=1e-3):
            return None
    return Dispersion(true.edges, matrix)
