"""One component's settings, turned into the recipe that makes it."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.config.schema import Binning, Settings
from gammalike.config.schema import Selection as SelectionKeys
from gammalike.errors import InputError
from gammalike.lat.filters import Filter
from gammalike.lat.livetime import zenith_cut_of
from gammalike.lat.observation import Recipe
from gammalike.lat.photons import recorded_cuts
from gammalike.lat.products import read_counts
from gammalike.lat.selection import PARTITIONS, Selection
from gammalike.lat.tables import listed_files
from gammalike.lat.times import to_met
from gammalike.sky.directions import as_radec, frame_name, named_axes, separation, to_lonlat, to_vector
from gammalike.sky.grid import Grid
from gammalike.sky.healpix_grid import HealpixGrid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array
from gammalike.sky.wcs_grid import WcsGrid

log = logging.getLogger("gammalike")

_SAME_EDGE = 1e-3
# The response tables' range in MeV, and a size of cube that is past any analysis.
_ENERGY_RANGE = (10.0, 3.2e6)
_MOST_ENERGY_BINS, MOST_BINS = 1000, 1e9
_LIMB = 105.0
# The LAT catalogues' zenith cuts, from each lowest energy in MeV upwards.
_ZENITH_CUTS = {1000: _LIMB, 300: 100.0, 100: 90.0, 0: 80.0}
_COUNTS = "a counts cube from gtbin"


def recipe_for(settings: Settings, find_target: Callable[[str], Array]) -> Recipe:
    files, gtlike, ltcube = settings.data, settings.gtlike, settings.ltcube
    watched = bool(files.scfile or files.ltcube)
    ready = bool(files.counts and settings.exposure and files.psf)
    dispersed = gtlike.edisp if gtlike.edisp is not None else bool(files.drm or (watched and not ready))
    if dispersed and gtlike.edisp_bins != 0 and not (watched or files.drm):
        raise InputError("gtlike.edisp needs data.drm, or data.scfile or data.ltcube to compute the dispersion from.")
    common: dict[str, Any] = {
        "livetime_cube": files.ltcube,
        "exposure_file": settings.exposure,
        "psf_file": files.psf,
        "dispersion_file": files.drm,
        "dispersed": dispersed and gtlike.edisp_bins != 0,
        "irfs": gtlike.irfs,
        "exposure_scale": gtlike.expscale,
        "livetime_pixel": ltcube.binsz,
        "inclination_bins": int(1 / ltcube.dcostheta),
        "frame": settings.binning.coordsys and frame_name(settings.binning.coordsys),
    }
    recipe = _from_counts(settings, common) if files.counts else _from_photons(settings, find_target, common)
    _require_fitting_exposure(recipe)
    filtered = recipe.selection.filter or recipe.selection.roicut
    if filtered and not files.scfile:
        log.warning(
            "With no data.scfile, selection.filter and roicut are not applied. The good times are "
            "those of the exposure."
        )
    return replace(recipe, spacecraft_files=tuple(listed_files(map(Path, files.scfile))))


def _require_fitting_exposure(recipe: Recipe) -> None:
    """As far as the headers record the event class and types."""
    if not recipe.exposure_file:
        return
    own = recorded_cuts(recipe.counts_file, _COUNTS) if recipe.counts_file else [recipe.selection]
    made_for = recorded_cuts(recipe.exposure_file, "an exposure cube from gtexpcube2")
    for key in ("evclass", "evtype"):
        first, second = ({getattr(cut, key) for cut in cuts} - {None} for cuts in (own, made_for))
        whole = key == "evtype" and first | second <= PARTITIONS.keys()
        if first and second and not first & second and not whole:
            raise InputError(
                f"{recipe.exposure_file} is the exposure of {key} {min(second)}, but the photons have "
                f"{key} {min(first)}."
            )


def _from_counts(settings: Settings, common: dict[str, Any]) -> Recipe:
    path = Path(settings.data.counts or "")
    counts = read_counts(path, common["frame"])
    assert counts.energy_edges is not None
    recipe = Recipe(
        settings.name, counts.grid, counts.energy_edges, Selection(), counts=counts, counts_file=path, **common
    )
    if not recipe.needs_response:
        return recipe
    cuts = recorded_cuts(path, _COUNTS)
    cones = [cut.cone for cut in cuts if cut.cone]
    given = Selection(
        evclass=settings.selection.evclass,
        evtype=settings.selection.evtype,
        cone=min(cones, key=lambda c: c[2], default=None),
    )
    return replace(recipe, selection=given.within([(path, _but_cones(cuts))]))


def _but_cones(cuts: list[Selection]) -> list[Selection]:
    return [replace(cut, cone=None) for cut in cuts]


def _from_photons(settings: Settings, find_target: Callable[[str], Array], common: dict[str, Any]) -> Recipe:
    keys, paths = settings.selection, listed_files(map(Path, settings.data.evfile))
    files = [(path, recorded_cuts(path)) for path in paths]
    centre = _centre(keys, find_target) or next((cut.cone[:2] for cut in files[0][1] if cut.cone), None)
    grid = _grid(settings.binning, centre)
    phases = (
        None
        if keys.phasemin is None and keys.phasemax is None
        else (keys.phasemin or 0.0, 1.0 if keys.phasemax is None else keys.phasemax)
    )
    wanted = Selection(
        energy_of(keys, "emin"),
        energy_of(keys, "emax"),
        to_met(keys.tmin or 0, "selection.tmin") or None,
        to_met(keys.tmax or 0, "selection.tmax") or None,
        zmax=keys.zmax or (zenith_cut_of(Path(cube)) if (cube := settings.data.ltcube) else None),
        evclass=keys.evclass,
        evtype=_event_type(keys),
        phases=phases,
        filter=keys.filter and Filter(keys.filter).text.strip(),
        roicut=keys.roicut,
    )
    # Before the grid's corners are worked out, which a huge one has no room for.
    edges = _edges(settings.binning, wanted.within([(path, _but_cones(cuts)) for path, cuts in files]))
    if grid.size * len(edges) > MOST_BINS:
        raise InputError(
            f"The binning makes {grid.size * (len(edges) - 1):,} bins, above the limit of {MOST_BINS:,.0f}."
        )
    if centre is not None:
        corner = float(np.nanmax(separation(grid.outlines, to_vector(*centre))))
        wanted = replace(wanted, cone=(*centre, keys.radius or min(corner + 1e-3, 180)))
    wanted = wanted.within(files)
    if phases and phases[0] == phases[1]:
        raise InputError("selection.phasemin and phasemax leave no phase.")
    if (wanted.zmax or 180) > _LIMB:
        # A ready livetime or exposure could not follow another cut.
        if keys.zmax is None and not (settings.data.ltcube or settings.exposure):
            wanted = replace(wanted, zmax=next(cut for low, cut in _ZENITH_CUTS.items() if edges[0] >= 0.999 * low))
            log.info("selection.zmax is taken as %g°, to keep out the Earth's limb.", wanted.zmax)
        else:
            log.warning("Beyond a zenith angle of %g°, the Earth's limb adds photons that no model describes.", _LIMB)
    wanted.irfs(settings.gtlike.irfs)
    return Recipe(settings.name, grid, edges, wanted, photon_files=tuple(paths), **common)


def _event_type(keys: SelectionKeys) -> int | None:
    if keys.convtype not in (0, 1):
        return keys.evtype
    if keys.evtype not in (None, 3, 1 << keys.convtype):
        raise InputError("selection.convtype and evtype disagree. Give evtype alone.")
    return 1 << keys.convtype


def _centre(keys: SelectionKeys, find_target: Callable[[str], Array]) -> tuple[float, float] | None:
    for pair in (("ra", "dec"), ("glon", "glat")):
        if not keys.target and sum(getattr(keys, key) is None for key in pair) == 1:
            raise InputError(f"selection needs both {pair[0]} and {pair[1]}.")
    if keys.target:
        vector = find_target(keys.target)
    elif keys.ra is not None:
        return as_radec((keys.ra, keys.dec), "the selection's centre")
    elif keys.glon is not None:
        vector = to_vector(*as_radec((keys.glon, keys.glat), "the selection's centre")) @ named_axes("galactic")
    else:
        return None
    ra, dec = to_lonlat(vector)
    return float(ra), float(dec)


@lru_cache(maxsize=4)
def _grid(binning: Binning, centre: tuple[float, float] | None) -> Grid:
    """Components with the same binning share one grid, and so the work on its geometry."""
    frame, nested = frame_name(binning.coordsys or "icrs"), binning.hpx_ordering_scheme.upper().startswith("NEST")
    healpix = binning.projtype.upper() == "HPX"
    if centre is None:
        if not healpix:
            raise InputError(
                "selection needs a target, or ra and dec, or glon and glat. To search the whole sky use allsky or "
                "load_sky, and to bin it binning.projtype: HPX."
            )
        return HealpixGrid(2**binning.hpx_order, frame=frame, nested=nested)
    lon, lat = (round(float(angle), 10) for angle in to_lonlat(named_axes(frame) @ to_vector(*centre)))
    if healpix:
        return HealpixGrid.around(
            (lon, lat), min(max(binning.roiwidth) / 2, 180), 2**binning.hpx_order, frame=frame, nested=nested
        )
    columns, rows = np.resize(
        binning.npix or [round(min(width / binning.binsz, 1e9)) for width in binning.roiwidth], 2
    ).tolist()
    return WcsGrid.around((lon, lat), (rows, columns), binning.binsz, frame=frame, projection=binning.proj)


def _edges(binning: Binning, selection: Selection) -> Array:
    low, high = selection.emin, selection.emax
    if low is None or high is None:
        raise InputError("selection needs emin and emax, since the photon file records no energy range.")
    if not _ENERGY_RANGE[0] <= low < high <= _ENERGY_RANGE[1]:
        raise InputError(
            f"selection.emin and emax must rise within {_ENERGY_RANGE[0]:g} to {_ENERGY_RANGE[1]:g} "
            f"MeV, not be {low:g} and {high:g}."
        )
    if (bins := binning.enumbins or max(round(binning.binsperdec * math.log10(high / low)), 1)) > _MOST_ENERGY_BINS:
        raise InputError(f"The binning makes {bins} energy bins, above the limit of {_MOST_ENERGY_BINS}.")
    return np.geomspace(low, high, bins + 1)


def energy_of(keys: SelectionKeys, key: str) -> float | None:
    """selection.emin or emax, whichever way it is written."""
    energy, logarithm = getattr(keys, key), getattr(keys, f"log{key}")
    if logarithm is None:
        return energy or None
    if energy is not None and not math.isclose(10 ** min(logarithm, 300), energy, rel_tol=_SAME_EDGE):
        raise InputError(f"selection.{key} and selection.log{key} disagree. Give one of them.")
    return float(energy or 10 ** min(logarithm, 300))


def selected_bins(keys: SelectionKeys, counts: SkyMap) -> tuple[int, int]:
    """Which of ready counts' bin edges the selection starts and ends at."""
    edges, chosen = counts.energy_edges, []
    assert edges is not None
    for key, default in (("emin", edges[0]), ("emax", edges[-1])):
        energy = energy_of(keys, key) or default
        chosen.append(int(np.argmin(np.abs(edges - energy))))
        if not math.isclose(energy, edges[chosen[-1]], rel_tol=_SAME_EDGE):
            listed = ", ".join(f"{edge:.6g}" for edge in edges)
            raise InputError(f"selection.{key} is {energy:g} MeV, which is not an edge of the counts' bins: {listed}.")
    if chosen[0] >= chosen[1]:
        raise InputError("selection.emin and emax leave no energy bin.")
    if counts.data.any() and not counts.data[chosen[0] : chosen[1]].any():
        raise InputError("The energy selection (selection.emin and emax) leaves no photons.")
    return chosen[0], chosen[1]
