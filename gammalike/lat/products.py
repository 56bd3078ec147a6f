"""Readers for what gtbin, gtmodel, gtexpcube2, gtpsf, gtdrm and gtwtsmap write."""

from pathlib import Path

import numpy as np
from astropy.io import fits

from gammalike.errors import InputError
from gammalike.lat.layouts import bin_edges, map_in, plane_energies, unit_factor
from gammalike.likelihood.component import same_edges
from gammalike.models.shapes import Template
from gammalike.response.dispersion import Dispersion
from gammalike.response.exposure import Exposure
from gammalike.response.psf import TablePSF
from gammalike.sky.map_hdus import read_column, read_edges, read_map
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array, require_non_negative
from gammalike.storage import PathLike, open_fits

COUNTS = "a counts cube from gtbin"
MODEL_CUBE = "a cube of predicted counts from gtmodel"
EXPOSURE = "an exposure cube from gtexpcube2"
PSF_TABLE = "a PSF table from gtpsf"
DISPERSION = "a response matrix from gtdrm"


def read_counts(path: PathLike, frame: str | None = None) -> SkyMap:
    """A gtbin cube, WCS or HEALPix. `frame` serves a HEALPix file that names none."""
    with open_fits(path, COUNTS) as hdus:
        if hdus[0].header.get("CREATOR") == "gtmodel":
            raise InputError("this is a model cube from gtmodel, where a counts cube from gtbin was expected.")
        return _cube(hdus, frame, "The counts cube")


def read_model_cube(path: PathLike, frame: str | None = None) -> SkyMap:
    """A gtmodel cube of predicted counts."""
    with open_fits(path, MODEL_CUBE) as hdus:
        if hdus[0].data is not None and hdus[0].data.dtype.kind in "iu":
            raise InputError("this holds whole numbers, where predicted counts from gtmodel were expected.")
        return _cube(hdus, frame, "The model cube")


def read_exposure(path: PathLike, frame: str | None = None) -> Exposure:
    """A gtexpcube2 file. Its planes are the exposure *at* the listed energies, usually the bin edges."""
    with open_fits(path, EXPOSURE) as hdus:
        energies = plane_energies(hdus)
        planes, grid = read_map(map_in(hdus), frame)
        exposure = Exposure(planes * unit_factor(map_in(hdus), "cm2 s"), grid, energies)
        if 0 < exposure.values.max() < 1:
            raise InputError(f"its values reach only {exposure.values.max():.3g}, so it is not an exposure in cm² s.")
        return exposure


def read_psf(path: PathLike) -> TablePSF:
    """A gtpsf table."""
    with open_fits(path, PSF_TABLE) as hdus:
        angles = read_column(hdus["THETA"], "Theta", "deg", "deg")
        return TablePSF(angles, hdus["PSF"].data["Psf"], energies=read_column(hdus["PSF"], "Energy", "MeV", "MeV"))


def read_dispersion(path: PathLike, edges: Array) -> Dispersion:
    """A gtdrm matrix for counts with these edges.

    Where it has no true bins beyond them, its end rows are shifted out.
    """
    with open_fits(path, DISPERSION) as hdus:
        table = hdus["DRM"]
        low, high = (read_column(table, name, "MeV", "MeV") for name in ("ENERG_LO", "ENERG_HI"))
        true, matrix = np.append(low, high[-1]), np.zeros((len(low), len(edges) - 1))
        first = int(np.abs(true - edges[0]).argmin())
        if not same_edges(true[first : first + len(edges)], edges):
            raise InputError(f"its bins from {true[0]:.6g} to {true[-1]:.6g} MeV do not match the counts' bins.")
        rows = zip(matrix, *(table.data[name] for name in ("F_CHAN", "N_CHAN", "MATRIX")), strict=True)
        for row, starts, counts, values in rows:
            groups = zip(np.atleast_1d(starts), np.atleast_1d(counts), strict=True)
            channels = np.concatenate([np.arange(start - 1, start - 1 + count) for start, count in groups])
            if channels.max(initial=0) >= len(row):
                raise InputError(f"it has more measured bins than the counts' {len(row)}.")
            row[channels] = np.atleast_1d(values)[: len(channels)]
        while true[0] > edges[0] / 2:
            true, matrix = np.r_[true[0] ** 2 / true[1], true], np.vstack([np.r_[matrix[0, 1:], 0], matrix])
        while true[-1] < edges[-1] * 3:
            true, matrix = np.r_[true, true[-1] ** 2 / true[-2]], np.vstack([matrix, np.r_[0, matrix[-1, :-1]]])
        return Dispersion(true, matrix)


def read_template(path: PathLike) -> Template:
    with open_fits(path, "an image of an extended source") as hdus:
        header = map_in(hdus).header
        # Some published templates have a dash too many, as in DEC---ARC.
        for key in header["CTYPE*"]:
            header[key] = header[key].replace("DEC---", "DEC--")
        planes, grid = read_map(map_in(hdus))
        if len(planes) > 1:
            raise InputError(f"it has {len(planes)} planes, where one image of an extended source was expected.")
        return Template(SkyMap(planes[0], grid), file=str(Path(path).absolute()))


def read_weights(path: PathLike, counts: SkyMap, frame: str | None = None) -> Array:
    """A gtwtsmap file, sampled at the centres of the counts' bins. Outside it the weight is 1."""
    assert counts.energy_edges is not None
    centres = np.log(counts.energy_edges[1:] * counts.energy_edges[:-1]) / 2
    with open_fits(path, "a map of likelihood weights from gtwtsmap") as hdus:
        planes, grid = read_map(map_in(hdus), frame)
        require_non_negative(planes, "The weights map")
        planes = planes.reshape(len(planes), -1).astype(float)
        if "EBOUNDS" in hdus:
            place = np.searchsorted(np.log(read_edges(hdus["EBOUNDS"])), centres) - 1
            planes = np.where(((place >= 0) & (place < len(planes)))[:, None], planes[place % len(planes)], 1)
        elif len(planes) > 1:
            known = np.log(plane_energies(hdus))
            planes = np.array([np.interp(centres, known, hat) for hat in np.eye(len(known))]).T @ planes
        pixels = grid.locate(np.nan_to_num(counts.grid.centres, nan=1.0))
        if (pixels < 0).all():
            raise InputError("this weights map does not overlap the counts.")
        return np.where(pixels >= 0, planes[:, pixels], 1.0).reshape(-1, *counts.grid.shape)


def _cube(hdus: fits.HDUList, frame: str | None, name: str) -> SkyMap:
    planes, grid = read_map(map_in(hdus), frame)
    require_non_negative(planes, name)
    return SkyMap(planes, grid, bin_edges(hdus))
