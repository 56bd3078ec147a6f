"""Matches the diffuse models to the photons of the whole sky."""

import numpy as np
from scipy.special import pdtrc

from gammalike.errors import InputError
from gammalike.likelihood.sparse.all_sky import GRADES, AllSky
from gammalike.likelihood.sparse.pixels import (
    CELL_ORDER,
    PHOTON_ORDER,
    centres_of,
    order_within,
    parents,
    pixel_area,
    pixel_count,
)
from gammalike.sky.directions import named_axes, to_lonlat
from gammalike.sky.values import Array

# A pixel whose photons are this unlikely probably holds a source, and is left out.
_CLUSTERED = 1e-3
# So many photons' worth of belief that a plane is like the background's other planes: in its level, and its grades.
_LEVEL_PRIOR, _GRADE_PRIOR = 10.0, 50.0
# In photons: how many a pixel needs to show the sky's level, and how many an empty one may lack.
_TELLING, _MISSED, _MOST_SCALE = 10, 30, 2.0
_MOST_PHOTONS, _ROUNDS, _STEPS = 300_000, 3, 40


def require_whole(sky: AllSky) -> None:
    """Refuse photons that were cut to a part of the exposed sky. Their edge would come out as sources."""
    counts, cells = np.diff(sky.cell_starts), np.arange(pixel_count(CELL_ORDER))
    means = sum(one.summed().maps.reshape(len(cells), -1).sum(axis=1, dtype=float) for one in sky.diffuse.values())
    for order in range(CELL_ORDER + 1):
        seen, expected = (np.reshape(one, (pixel_count(order), -1)).sum(axis=1) for one in (counts, means))
        if not (full := (seen > 0) & (expected > 0)).any() or np.median(seen[full]) < _TELLING:
            return
        # One bright source in a sky that is otherwise nearly empty must not set the scale.
        scale = min(np.median(seen[full] / expected[full]), _MOST_SCALE)
        if (missing := scale * expected * (seen == 0)).max() > _MISSED:
            glon, glat = to_lonlat(centres_of(order, missing.argmax()[None])[0] @ named_axes("galactic").T)
            raise InputError(
                f"there is no photon round l {glon:.0f}°, b {glat:+.0f}°, where the exposure promises "
                f"{missing.max():.0f}. The photons must cover the whole sky; cut the catalogue afterwards instead."
            )


def levelled(sky: AllSky) -> AllSky:
    """With each background's level and mix of grades fitted in each plane, away from sources.

    Isotropic spectra are extrapolated at the highest energies, and charged particles favour some event types. A
    plane with too little background would turn its photons into false sources.
    """
    order = int(order_within(np.sqrt(np.median(sky.instrument.psf.core)) * 8, CELL_ORDER, 8))
    homes, everywhere = parents(sky.pixels, PHOTON_ORDER, order), np.arange(pixel_count(order))
    counts, middles = np.bincount(homes, minlength=len(everywhere)), everywhere << 2 * (PHOTON_ORDER - order)
    quiet = np.ones(len(everywhere), bool)
    for _ in range(_ROUNDS):
        totals = np.array([one.totals(everywhere[quiet], order) for one in sky.diffuse.values()])
        sky = _fitted(sky, np.flatnonzero(quiet[homes]), totals)
        means = sum(one.summed().density(np.zeros(1, int), middles) for one in sky.diffuse.values()) * pixel_area(order)
        quiet = (counts == 0) | (pdtrc(counts - 1, means) > _CLUSTERED)
    return sky


def _fitted(sky: AllSky, used: Array, totals: Array) -> AllSky:
    """By expectation-maximisation, from these photons and the (backgrounds, planes) predicted for their area."""
    sample, maps = used[:: len(used) // _MOST_PHOTONS + 1], list(sky.diffuse.values())
    planes, weight, size = sky.planes[sample].astype(int), len(used) / max(len(sample), 1), totals.shape[1]
    kinds, pure = planes * GRADES + sky.grades[sample], np.array([one.gamma_rays_only for one in maps])
    densities = np.array([one.density(planes, sky.pixels[sample]) for one in maps])
    factors, mixes = np.ones(totals.shape), np.array([one.mix for one in maps])
    for _ in range(_STEPS):
        parts = densities * (factors[:, :, None] * mixes).reshape(len(maps), -1)[:, kinds]
        parts /= np.maximum(parts.sum(axis=0), 1e-300)
        photons = weight * np.reshape([np.bincount(kinds, part, size * GRADES) for part in parts], mixes.shape)
        overall = ((photons.sum(axis=(1, 2)) + 1) / np.maximum(totals.sum(axis=1), 1e-100))[:, None]
        factors = (photons.sum(axis=2) + _LEVEL_PRIOR) / (totals + _LEVEL_PRIOR / overall)
        gamma_rays = _mix(photons[pure if pure.any() else slice(None)].sum(axis=0))
        mixes = np.array(
            [_mix(own) if pure.any() > is_pure else gamma_rays for own, is_pure in zip(photons, pure, strict=True)]
        )
    fits = zip(sky.diffuse.items(), factors, mixes, strict=True)
    return sky.changed(
        diffuse={name: one._replace(factors=one.factors * factor, mix=mix) for (name, one), factor, mix in fits},
        gamma_mix=gamma_rays,
    )


def _mix(photons: Array) -> Array:
    """Each plane's shares, from (planes, grades) photons."""
    overall = photons.sum(axis=0) + 1
    eased = photons + _GRADE_PRIOR * overall / overall.sum()
    return np.asarray(eased / eased.sum(axis=1, keepdims=True))
