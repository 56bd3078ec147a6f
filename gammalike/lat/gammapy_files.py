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
from gammalike.sky.grid import Grid
from gammalike.sky.map_hdus import image_grid, read_column, read_map
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array
from gammalike.storage import PathLike, open_fits, read_saved

# Each axis's unit, and the names that versions of gammapy have given its columns.
_AXES = {
    "E": ("MeV", ("E",)),
    "ENERGY_TRUE": ("MeV", ("ENERGY_TRUE", "E")),
    "RAD": ("deg", ("RAD", "THETA")),
    "MIGRA": ("", ("MIGRA",)),
}
# How far the PSF's width, or the response in an energy bin, may vary within a component; unless that takes too many.
_ALIKE, _MOST_COMPONENTS = 0.025, 12


class _Axis(NamedTuple):
    edges: Array
    centres: Array


class _Response(NamedTuple):
    """A PSF or a dispersion that varies over the field."""

    values: Array
    """(its own pixels, true energies, angles or measured bins)"""
    homes: Array
    """For each pixel of the counts, the nearest of its own that is not empty."""
    true: _Axis


def read_any(path: PathLike) -> Any:
    """What gammalike saved, or else a gammapy dataset."""
    with open_fits(path, "a file saved by gammalike, or a gammapy MapDataset", streaming=True) as hdus:
        from_gammapy = "GL_KIND" not in hdus[0].header and ("COUNTS_BANDS" in hdus or "EXPOSURE_BANDS" in hdus)
    if not from_gammapy:
        return read_saved(path)
    with open_fits(path, "a gammapy MapDataset") as hdus:
        return Dataset(_components(hdus))


def _components(hdus: fits.HDUList) -> list[Component]:
    """A component has one PSF and one dispersion, so the field is divided where those differ."""
    _require_supported(hdus)
    counts = SkyMap(*read_map(hdus["COUNTS"]), edges := _axis(hdus, "COUNTS", "E").edges)
    masks = [read_map(hdus[name])[0] > 0 for name in ("MASK_SAFE", "MASK_FIT") if name in hdus]
    mask = np.all(np.broadcast_arrays(np.ones(counts.data.shape, bool), *masks), axis=0)
    psf, angles = _response(hdus, "PSF", counts.grid), _axis(hdus, "PSF", "RAD").centres
    dispersion = _dispersion(hdus, counts.grid, edges)
    exposure, background = _exposure(hdus, stepped=bool(dispersion)), _background(hdus, mask)
    features = [_widths(psf, angles, edges)[psf.homes]]
    features += [_yields(dispersion, exposure)[dispersion.homes]] if dispersion else []
    if not (groups := _alike(np.hstack(features), mask.any(axis=0).ravel())):
        raise InputError("its masks leave no bin to analyse.")
    components = []
    for number, (members, typical) in enumerate(groups, start=1):
        own, matrix = mask & members.reshape(counts.grid.shape), None
        if dispersion:
            matrix = dispersion.values[dispersion.homes[typical]].copy()
            # Stacking empties the bins below a threshold. They are masked, and need only be valid.
            empty = np.flatnonzero(matrix.max(axis=0) <= 1e-6)
            own[empty], matrix[np.searchsorted(dispersion.true.edges[1:-1], edges[empty]), empty] = False, 2e-6
        component = Component(
            counts,
            exposure=exposure,
            psf=_table_psf(psf.values[psf.homes[typical]], angles, psf.true.centres, edges),
            dispersion=dispersion and Dispersion(dispersion.true.edges, matrix),
            background=background,
            mask=None if own.all() else own,
            name=f"part {number}" * (len(groups) > 1),
        )
        components.append(component)
    return components


def _require_supported(hdus: fits.HDUList) -> None:
    if "COUNTS_OFF" in hdus:
        raise InputError("this is an on-off dataset, whose background is not a model. Save its to_map_dataset().")
    if missing := [name for name in ("COUNTS", "EXPOSURE", "PSF") if name not in hdus]:
        raise InputError(f"this gammapy dataset has no {missing[0].lower()}.")
    if "ENERGY_TRUE" not in hdus["PSF_BANDS"].columns.names:
        raise InputError("its PSF is a function of measured energy (a RecoPSFMap), where one of true energy is needed.")


def _axis(hdus: fits.HDUList, name: str, axis: str) -> _Axis:
    """The table of bands has a row for every combination of a map's axes."""
    bands, (unit, spellings) = hdus[f"{name}_BANDS"], _AXES[axis]
    axis = next((one for one in spellings if f"{one}_MIN" in bands.columns.names), axis)
    columns = f"{axis}_MIN", f"{axis}_MAX", "ENERGY" if axis == "E" else axis
    low, high, centres = (np.unique(read_column(bands, column, unit, unit)) for column in columns)
    return _Axis(np.append(low, high[-1]), centres)


def _background(hdus: fits.HDUList, mask: Array) -> Array | None:
    """gammapy fills a new dataset's with zeros, and does not mind what masked bins hold."""
    if "BACKGROUND" not in hdus:
        return None
    values = read_map(hdus["BACKGROUND"])[0]
    values = np.where(mask | (np.isfinite(values) & (values >= 0)), values, 0)
    return values if values.any() else None


def _exposure(hdus: fits.HDUList, *, stepped: bool) -> Exposure:
    """Each plane is the exposure at the centre of its true bin, wherever those bins lie.

    A dispersion is constant over each true bin. The exposure is then `stepped` too, which is how gammapy folds them.
    """
    (planes, grid), edges = read_map(hdus["EXPOSURE"]), _axis(hdus, "EXPOSURE", "ENERGY_TRUE").edges
    header = hdus["EXPOSURE"].header
    planes = np.nan_to_num(planes) * u.Unit(header.get("BUNIT") or header.get("UNIT") or "cm2 s").to("cm2 s")
    if not stepped:
        return Exposure.from_array(planes, grid, edges)
    return Exposure(planes.repeat(2, axis=0), grid, np.column_stack([edges[:-1], edges[1:] * (1 - 1e-6)]).ravel())


def _response(hdus: fits.HDUList, name: str, grid: Grid) -> _Response:
    from scipy.spatial import KDTree

    hdu, true = hdus[name], _axis(hdus, name, "ENERGY_TRUE")
    if hdu.is_image:
        unit, centres = hdu.header.get("BUNIT"), image_grid(hdu).centres
        values = hdu.data.reshape(len(true.centres), -1, len(centres)).transpose(2, 0, 1)
    elif "NSIDE" in hdu.header:
        planes, own = read_map(hdu)
        unit, centres = hdu.header.get("UNIT"), own.centres
        values = planes.reshape(len(true.centres), -1, len(centres)).transpose(2, 0, 1)
    else:
        unit, centres = hdu.columns["DATA"].unit, np.zeros((1, 3))
        values = hdu.data["DATA"].reshape(1, len(true.centres), -1)
    values = np.nan_to_num(values.astype(float)) * (u.Unit(unit or "sr-1").to("sr-1") if name == "PSF" else 1)
    if not (filled := values.any(axis=(1, 2))).any():
        raise InputError(f"its {name} is zero everywhere.")
    return _Response(values[filled], KDTree(np.nan_to_num(centres[filled])).query(np.nan_to_num(grid.centres))[1], true)


def _dispersion(hdus: fits.HDUList, grid: Grid, edges: Array) -> _Response | None:
    if "EDISP" not in hdus:
        return None
    values, homes, true = _response(hdus, "EDISP", grid)
    if "MIGRA" in hdus["EDISP_BANDS"].columns.names:
        ratios = _axis(hdus, "EDISP", "MIGRA").edges
        # How much of each bin of measured over true energy falls in each measured bin.
        widths = np.diff(np.clip(edges / true.centres[:, None, None], ratios[:-1, None], ratios[1:, None]))
        values = np.einsum("ptm,tmk->ptk", values, widths)
    # gammapy writes a perfect response as the overlap of the true and the measured bins. Taken for a dispersion, that
    # would blur energies by a bin's width.
    for scale in (np.asarray, np.log):
        overlap = np.diff(np.clip(scale(edges), scale(true.edges[:-1, None]), scale(true.edges[1:, None])))
        if np.allclose(values, overlap / np.diff(scale(true.edges))[:, None], atol=1e-3):
            return None
    return _Response(values, homes, true)


def _widths(psf: _Response, angles: Array, edges: Array) -> Array:
    """(pixels, energies): the mean logarithm of the photons' offsets, at the counts' energies."""
    rows = np.unique(np.searchsorted(psf.true.edges[1:-1], np.sqrt(edges[1:] * edges[:-1])))
    shares = psf.values[:, rows] * angles * np.gradient(angles)
    return np.asarray(shares @ np.log(angles + 1e-6) / np.maximum(shares.sum(axis=2), 1e-300))


def _yields(dispersion: _Response, exposure: Exposure) -> Array:
    """(pixels, measured bins): the logarithm of a typical spectrum's counts, as the dispersion alone changes them."""
    mean, true = exposure.values.reshape(len(exposure.values), -1).mean(axis=1), dispersion.true
    counts = (np.interp(true.centres, exposure.energies, mean) * -np.diff(true.edges**-1.5)) @ dispersion.values
    return np.asarray(np.log(np.maximum(counts, 0.02 * counts.max(axis=0) + 1e-300)))


def _alike(features: Array, used: Array) -> list[tuple[Array, int]]:
    """Groups of the used pixels whose features are close, each with its most typical pixel."""
    kinds, first, kind_of, sizes = np.unique(
        features[used].round(2), axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    distances = np.array([np.abs(kinds - kind).max(axis=1) for kind in kinds]).reshape(len(kinds), len(kinds))
    for tolerance in _ALIKE * 1.3 ** np.arange(100):
        leaders, left, near = list[int](), np.ones(len(kinds), bool), distances <= tolerance
        while left.any() and len(leaders) < _MOST_COMPONENTS:
            leaders.append(int(np.argmax(near @ (sizes * left))))
            left &= ~near[leaders[-1]]
        if not left.any():
            break
    groups = np.full(len(used), -1)
    groups[used] = distances[leaders].argmin(axis=0)[kind_of.ravel()] if leaders else []
    return [(groups == number, int(np.flatnonzero(used)[first[kind]])) for number, kind in enumerate(leaders)]


def _table_psf(values: Array, angles: Array, energies: Array, edges: Array) -> TablePSF:
    # Below a telescope's threshold the rows are empty. There, and beyond the last centres, the nearest row serves.
    rows, ends = np.flatnonzero(values.any(axis=1)), (min(energies[0], edges[0]) / 2, max(energies[-1], edges[-1]) * 2)
    return TablePSF(angles, values[np.r_[rows[0], rows, rows[-1]]], energies=np.r_[ends[0], energies[rows], ends[1]])
