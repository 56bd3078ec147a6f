"""From the LAT's files to the photon list of the whole sky."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.diffuse import cube_step, predict_diffuse
from gammalike.lat.irfs import Response
from gammalike.lat.livetime import Livetime
from gammalike.lat.observation import Observation, Recipe
from gammalike.lat.photons import directions
from gammalike.lat.selection import PARTITIONS, TYPES
from gammalike.likelihood.component import Component
from gammalike.likelihood.sparse.all_sky import GRADES, AllSky, DiffuseMaps
from gammalike.likelihood.sparse.levels import levelled, require_whole
from gammalike.likelihood.sparse.pixels import CELL_ORDER, PHOTON_ORDER, grid_of, order_within, pixels_at
from gammalike.likelihood.sparse.simulation import MOST_PHOTONS
from gammalike.models.sources import Background, Diffuse
from gammalike.response.exposure import Exposure
from gammalike.response.psf import PSF
from gammalike.response.radial import NODES, tabulate
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

log = logging.getLogger("gammalike")

_PSF_BITS = (4, 8, 16, 32)
# CLEAN and ULTRACLEANVETO. A photon's grade is how many of them it is in.
_CLEANER_CLASSES = (256, 1024)
# How far the 68% radius of the types' mixed PSFs may be from that of the component's own.
_SAME_PSF = 0.2
_EVEN_ORDER, _FINEST_ORDER, _BINS_AT_ONCE = 6, 8, 3_000_000


class _Part(NamedTuple):
    """A component, or one PSF type of it."""

    component: Component
    parent: int
    shares: Array
    """Of the parent's diffuse photons in each plane."""
    photons: Array


def whole_sky(recipes: Sequence[Recipe], backgrounds: Sequence[Sequence[Background]], *, psf_types: bool) -> AllSky:
    """The recipes' grid is that of the cells. `backgrounds` has each one's diffuse emission."""
    observation = Observation(recipes)
    times, livetimes = observation.follow_spacecraft()
    chosen = observation.photons(times)
    if not (total := sum(len(one.photons) for one in chosen)):
        raise InputError(f"No photon is left after {chosen[0].emptied_by}.")
    if total > MOST_PHOTONS:
        raise InputError(
            f"The selection leaves {total:,} photons, above the limit of {MOST_PHOTONS:,}. Raise selection.emin."
        )
    parents, parts, flags = [], [], set[str]()
    for number, (recipe, livetime, own) in enumerate(zip(recipes, livetimes, chosen, strict=True)):
        empty = SkyMap(np.zeros((len(recipe.edges) - 1, recipe.grid.size), np.int8), recipe.grid, recipe.edges)
        parents.append(recipe.component(empty, livetime))
        whole = _Part(parents[-1], number, np.ones(len(recipe.edges) - 1), own.photons)
        wanted = psf_types and recipe.selection.evtype in PARTITIONS
        parts += (split := _by_psf_type(whole, recipe) if wanted else None) or [whole]
        flags |= {"psf_types_unused"} if wanted and not split else set()

    pixels, planes, first = [], [], 0
    for part in parts:
        edges = part.component.energy_edges
        pixels.append(pixels_at(PHOTON_ORDER, directions(part.photons, galactic=True)))
        planes.append(first + np.searchsorted(edges[1:-1], part.photons["energy"], side="right"))
        first += len(edges) - 1
    names = dict.fromkeys(one.name for own in backgrounds for one in own)
    diffuse = {
        name: _diffuse_maps(
            parents, parts, [next((b.diffuse for b in own if b.name == name), None) for own in backgrounds]
        )
        for name in names
    }
    classes, none = np.concatenate([part.photons["class"] for part in parts]), np.empty(0, int)
    grades = np.sum([classes & bit > 0 for bit in _CLEANER_CLASSES], axis=0)
    sky = AllSky(
        tuple(part.component for part in parts), diffuse, none, none, none, np.full((first, GRADES), 1 / GRADES)
    )
    sky = sky.with_photons(np.concatenate(pixels), np.concatenate(planes), grades)
    require_whole(sky)
    return levelled(sky).changed(flags=tuple(flags))


def _by_psf_type(whole: _Part, recipe: Recipe) -> list[_Part] | None:
    """Each type with its own PSF and its share of the exposure; None if they cannot be told apart."""
    kinds, parent = whole.photons["type"] & sum(_PSF_BITS), whole.component
    if not np.isin(kinds, _PSF_BITS).all():
        log.warning("The photons' PSF types are not used, because EVENT_TYPE does not give one for each.")
        return None
    irfs, names = recipe.selection.irfs(recipe.irfs), [TYPES[bit] for bit in _PSF_BITS]
    try:
        response = Response(irfs, names, recipe.edges)
    except InputError as error:
        log.warning("The photons' PSF types are not used, which costs sensitivity: %s", error)
        return None
    # Over the whole sky, the time is spread evenly in the cosine of the inclination.
    even = Livetime.empty(grid_of(0))
    even.seconds[:] = np.outer(np.sqrt(1 - even.cosines), [1.0, 0.9])
    anywhere, centres = even.grid.centres[0], np.sqrt(recipe.edges[1:] * recipe.edges[:-1])
    if abs(math.log(_r68(response.psf(even, anywhere), centres[0]) / _r68(parent.psf, centres[0]))) > _SAME_PSF:
        log.warning("The photons' PSF types are not used, because the given PSF is not that of %s.", irfs)
        return None
    exposure = parent.exposure
    at_nodes, in_planes = (response.shares(one, even, anywhere).sum(axis=2) for one in (exposure.energies, centres))
    parts = []
    for bit, name, along, shares in zip(_PSF_BITS, names, at_nodes, in_planes, strict=True):
        component = parent.with_options(
            exposure=Exposure((exposure.values.T * along).T, exposure.grid, exposure.energies),
            psf=Response(irfs, [name], recipe.edges).psf(even, anywhere),
            name=f"{parent.name} {name}".strip(),
        )
        parts.append(_Part(component, whole.parent, shares, whole.photons[kinds == bit]))
    return parts


def _r68(psf: PSF, energy: float) -> float:
    """In radians."""
    enclosed = tabulate([psf], np.array([[energy]])).enclosed[:, 0]
    return math.sqrt(np.interp(0.68 * enclosed[-1], enclosed, NODES))


def _diffuse_maps(parents: list[Component], parts: list[_Part], emission: list[Diffuse | None]) -> DiffuseMaps:
    """One background, which each parent has its own emission for, or lacks. The PSF types share their parent's maps."""
    order = _EVEN_ORDER
    for one in emission:
        if one and one.cube:
            side = math.radians(cube_step(one.cube)) / 3
            order = max(order, int(order_within(side, CELL_ORDER, _FINEST_ORDER)))
    starts, grid = np.cumsum([0] + [len(one.energy_edges) - 1 for one in parents]), grid_of(order)
    maps = np.zeros((starts[-1], grid.size), np.float32)
    for parent, first, one in zip(parents, starts, emission, strict=False):
        # A few energy bins at a time bound the memory that a fine model takes.
        step = max(_BINS_AT_ONCE // grid.size, 1)
        for low in range(0, len(parent.energy_edges) - 1 if one else 0, step):
            some = parent.for_bins(low, min(low + step, len(parent.energy_edges) - 1))
            empty = SkyMap(np.zeros((len(some.energy_edges) - 1, grid.size), np.int8), grid, some.energy_edges)
            maps[first + low :][: len(empty.data)] = predict_diffuse(
                [some.with_options(counts=empty)], [one or Diffuse()]
            )[0]
    rows = np.concatenate([starts[part.parent] + np.arange(len(part.shares)) for part in parts])
    shares, even = np.concatenate([part.shares for part in parts]), np.full((len(rows), GRADES), 1 / GRADES)
    # An isotropic spectrum includes the charged particles that pass the cuts.
    return DiffuseMaps(maps, rows, shares, even, all(one.cube for one in emission if one))
