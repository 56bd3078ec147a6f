"""One component's settings, turned into the recipe that makes it."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.config.memory import require_memory
from gammalike.config.schema import Binning, Settings
from gammalike.config.schema import Selection as SelectionKeys
from gammalike.errors import InputError
from gammalike.lat.agreement import require_same_cuts
from gammalike.lat.filters import Filter
from gammalike.lat.livetime import LIVETIME_CUBE
from gammalike.lat.products import COUNTS, EXPOSURE, read_counts
from gammalike.lat.recipe import Recipe
from gammalike.lat.recorded import recorded_cuts
from gammalike.lat.selection import Selection
from gammalike.lat.tables import listed_files
from gammalike.lat.times import to_met
from gammalike.likelihood.component import ENERGY_TOLERANCE
from gammalike.sky.directions import as_radec, frame_name, named_axes, to_lonlat, to_vector
from gammalike.sky.grid import Grid
from gammalike.sky.healpix_grid import HealpixGrid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array
from gammalike.sky.wcs_grid import WcsGrid

log = logging.getLogger("gammalike")

# The response tables' range, in MeV.
_ENERGY_RANGE = (10.0, 3.2e6)
_MOST_ENERGY_BINS = 1000
_LIMB = 105.0
# The LAT catalogues' zenith cuts, from each lowest energy in MeV upwards.
_ZENITH_CUTS = {1000: _LIMB, 300: 100.0, 100: 90.0, 0: 80.0}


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
        "background_files": tuple(map(Path, settings.model.background)),
        "spacecraft_files": tuple(listed_files(map(Path, files.scfile), settings.places)),
        "dispersed": dispersed and gtlike.edisp_bins != 0,
        "irfs": gtlike.irfs,
        "exposure_scale": gtlike.expscale,
        "livetime_pixel": ltcube.binsz,
        "inclination_bins": int(1 / ltcube.dcostheta),
        "frame": settings.binning.coordsys and frame_name(settings.binning.coordsys),
    }
    recipe = _from_counts(settings, common) if files.counts else _from_photons(settings, find_target, common)
    require_same_cuts(recipe)
    if recipe.photon_files and (recipe.selection.filter or recipe.selection.roicut) and not files.scfile:
        log.warning(
            "With no data.scfile, selection.filter and roicut are not applied. The good times are "
            "those of the exposure."
        )
    return recipe


def _stated(keys: SelectionKeys) -> Selection:
    """The cuts that photons and ready counts have in common."""
    return Selection(
        tmin=to_met(keys.tmin or 0, "selection.tmin") or None,
        tmax=to_met(keys.tmax or 0, "selection.tmax") or None,
        zmax=keys.zmax or None,
        evclass=keys.evclass,
        evtype=_event_type(keys),
        roicut=keys.roicut,
    )


def _from_counts(settings: Settings, common: dict[str, Any]) -> Recipe:
    path = Path(settings.data.counts or "")
    counts, cuts = read_counts(path, common["frame"]), recorded_cuts(path, COUNTS)
    assert counts.energy_edges is not None
    recorded, stated = Selection().or_recorded(cuts), _stated(settings.selection)
    low, high = counts.energy_edges[list(selected_bins(settings.selection, counts))]
    if low < (recorded.emin or 0) * (1 - ENERGY_TOLERANCE) or high > (recorded.emax or high) * (1 + ENERGY_TOLERANCE):
        raise InputError(
            f"{path} has bins from {low:g} to {high:g} MeV, but photons only from {recorded.emin or 0:g} to "
            f"{recorded.emax or math.inf:g} MeV. Leave out the others with selection.emin and emax."
        )
    cones = tuple((path, cut.cone) for cut in cuts if cut.cone)
    own = replace(
        stated.or_recorded([recorded]), cone=min((cone for _, cone in cones), key=lambda cone: cone[2], default=None)
    )
    recipe = Recipe(
        settings.name, counts.grid, counts.energy_edges, own, cones=cones, counts=counts, counts_file=path, **common
    )
    # What its header does not tell gets a default only if a response has to be computed.
    return replace(recipe, selection=own.within([])) if recipe.needs_response else recipe


def _from_photons(settings: Settings, find_target: Callable[[str], Array], common: dict[str, Any]) -> Recipe:
    keys, paths = settings.selection, listed_files(map(Path, settings.data.evfile), settings.places)
    files = [(path, recorded_cuts(path)) for path in paths]
    cones = tuple((path, cut.cone) for path, cuts in files for cut in cuts if cut.cone)
    centre = _centre(keys, find_target) or next((cone[:2] for _, cone in cones), None)
    phases = keys.phasemin or 0.0, 1.0 if keys.phasemax is None else keys.phasemax
    if phases[0] == phases[1]:
        raise InputError("selection.phasemin and phasemax leave no phase.")
    wanted = replace(
        _stated(keys),
        emin=energy_of(keys, "emin"),
        emax=energy_of(keys, "emax"),
        zmax=_zenith_cut(settings, [cut for _, cuts in files for cut in cuts]),
        cone=centre and (*centre, keys.radius or _usual_radius(settings.binning)),
        phases=None if phases == (0, 1) else phases,
        filter=Filter(keys.filter, settings.places) if keys.filter else None,
    ).within(files)
    edges = _edges(settings.binning, wanted)
    if (wanted.zmax or 180) > _LIMB and keys.zmax:
        log.warning("Beyond a zenith angle of %g°, the Earth's limb adds photons that no model describes.", _LIMB)
    elif (wanted.zmax or 180) > _LIMB:
        wanted = replace(wanted, zmax=next(cut for low, cut in _ZENITH_CUTS.items() if edges[0] >= 0.999 * low))
        log.info("selection.zmax is taken as %g°, to keep out the Earth's limb.", wanted.zmax)
    wanted.irfs(settings.gtlike.irfs)
    grid = _grid(settings.binning, centre)
    return Recipe(settings.name, grid, edges, wanted, photon_files=tuple(paths), cones=cones, **common)


def _zenith_cut(settings: Settings, cuts: list[Selection]) -> float | None:
    """The one that is given, or else that of a ready exposure or livetime cube, which cannot follow another."""
    given, kinds = settings.selection.zmax or None, {settings.exposure: EXPOSURE, settings.data.ltcube: LIVETIME_CUBE}
    if not (products := [Path(path) for path in kinds if path]):
        return given
    made_with = [cut for path, kind in kinds.items() if path for cut in recorded_cuts(Path(path), kind)]
    exposed, own = Selection().or_recorded(made_with).zmax, Selection().or_recorded(cuts).zmax or 180
    if not given and min(exposed or 180, own) > _LIMB:
        raise InputError(
            f"The photons have no zenith cut of {_LIMB:g}° or less, so they include the Earth's limb. Set "
            f"selection.zmax to the cut that {products[0]} was made with."
        )
    # gtexpcube2 seldom records the cut, and photons that have had one are most likely those that it was made for.
    if given and exposed is None and given < own <= _LIMB:
        raise InputError(
            f"selection.zmax is {given:g}°, but the photons were cut at {own:g}° and {products[0]} does not record "
            f"its cut. Leave zmax out if it was made for {own:g}°, or else give its livetime cube as data.ltcube too."
        )
    return given or (exposed if exposed != 180 else None)


def _sides(binning: Binning) -> tuple[int, int]:
    """The columns and rows of a WCS map."""
    sides = binning.npix or [round(min(width / binning.binsz, 1e9)) for width in binning.roiwidth]
    return sides[0], sides[-1]


def _usual_radius(binning: Binning) -> float:
    """fermipy's: half a degree beyond the corners of a square map. It matters for roicut."""
    if binning.projtype.upper() != "HPX":
        return min(max(_sides(binning)) * binning.binsz / math.sqrt(2) + 0.5, 180)
    # Coarse pixels stand further out of their disk.
    width, pixel = max(binning.roiwidth), 60 / 2**binning.hpx_order
    return 180 if width >= 180 else min(max(width / math.sqrt(2) + 0.5, width / 2 + 3 * pixel), 180)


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
    healpix, nside = binning.projtype.upper() == "HPX", 2**binning.hpx_order
    if healpix and (centre is None or max(binning.roiwidth) >= 180):
        require_memory([(12 * nside**2, 1)])
        return HealpixGrid(nside, frame=frame, nested=nested)
    if centre is None:
        raise InputError(
            "selection needs a target, or ra and dec, or glon and glat. To search the whole sky use allsky or "
            "load_sky, and to bin it binning.projtype: HPX."
        )
    lon, lat = (round(float(angle), 10) for angle in to_lonlat(named_axes(frame) @ to_vector(*centre)))
    if healpix:
        radius = max(binning.roiwidth) / 2
        require_memory([(12 * nside**2 * math.sin(math.radians(radius) / 2) ** 2, 1)])
        return HealpixGrid.around((lon, lat), radius, nside, frame=frame, nested=nested)
    columns, rows = _sides(binning)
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
    if energy is not None and not math.isclose(10 ** min(logarithm, 300), energy, rel_tol=ENERGY_TOLERANCE):
        raise InputError(f"selection.{key} and selection.log{key} disagree. Give one of them.")
    return float(energy or 10 ** min(logarithm, 300))


def selected_bins(keys: SelectionKeys, counts: SkyMap) -> tuple[int, int]:
    """Which of ready counts' bin edges the selection starts and ends at."""
    edges, chosen = counts.energy_edges, []
    assert edges is not None
    for key, default in (("emin", edges[0]), ("emax", edges[-1])):
        energy = energy_of(keys, key) or default
        chosen.append(int(np.argmin(np.abs(edges - energy))))
        if not math.isclose(energy, edges[chosen[-1]], rel_tol=ENERGY_TOLERANCE):
            listed = ", ".join(f"{edge:.6g}" for edge in edges)
            raise InputError(f"selection.{key} is {energy:g} MeV, which is not an edge of the counts' bins: {listed}.")
    if chosen[0] >= chosen[1]:
        raise InputError("selection.emin and emax leave no energy bin.")
    if counts.data.any() and not counts.data[chosen[0] : chosen[1]].any():
        raise InputError("The energy selection (selection.emin and emax) leaves no photons.")
    return chosen[0], chosen[1]
