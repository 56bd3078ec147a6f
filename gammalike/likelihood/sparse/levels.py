"""Matches the diffuse models' spectra to the photons of the whole sky."""

import numpy as np
from scipy.special import pdtrc

from gammalike.likelihood.sparse.all_sky import AllSky
from gammalike.likelihood.sparse.pixels import CELL_ORDER, PHOTON_ORDER, order_within, parents, pixel_area, pixel_count

# A pixel whose photons are this unlikely probably holds a source, and is left out.
_CLUSTERED = 1e-3
# So many photons' worth of belief that a plane follows the background's overall level.
_PRIOR_PHOTONS = 10.0
_MOST_PHOTONS, _STEPS = 300_000, 60


def levelled(sky: AllSky) -> AllSky:
    """With each background's factor in each plane fitted, by expectation-maximisation.

    Isotropic spectra are extrapolated at the highest energies, and charged particles favour some event types. A
    plane with too little background would turn its photons into false sources.
    """
    planes, maps = sky.instrument.plane_count, list(sky.diffuse.values())
    order = int(order_within(np.sqrt(np.median(sky.instrument.psf.core)) * 8, CELL_ORDER, 8))
    homes, everywhere = parents(sky.pixels, PHOTON_ORDER, order), np.arange(pixel_count(order))
    counts, middles = np.bincount(homes, minlength=len(everywhere)), everywhere << 2 * (PHOTON_ORDER - order)
    factors, quiet = np.ones((len(maps), planes)), np.ones(len(everywhere), bool)
    for _ in range(3):
        used = np.flatnonzero(quiet[homes])
        sample = used[:: len(used) // _MOST_PHOTONS + 1]
        own, weight = sky.planes[sample], len(used) / max(len(sample), 1)
        densities = np.array([one.density(own, sky.pixels[sample]) for one in maps])
        totals = np.array([one.totals(everywhere[quiet], order) for one in maps])
        for _ in range(_STEPS):
            parts = densities * factors[:, own]
            parts /= np.maximum(parts.sum(axis=0), 1e-300)
            photons = weight * np.array([np.bincount(own, part, planes) for part in parts])
            overall = ((photons.sum(axis=1) + 1) / np.maximum(totals.sum(axis=1), 1e-300))[:, None]
            factors = (photons + _PRIOR_PHOTONS) / (totals + _PRIOR_PHOTONS / overall)
        fitted = sky.with_factors(
            {name: one.factors * row for (name, one), row in zip(sky.diffuse.items(), factors, strict=True)}
        )
        means = sum(fitted.background(np.array(plane), middles) for plane in range(planes)) * pixel_area(order)
        quiet = (counts == 0) | (pdtrc(counts - 1, means) > _CLUSTERED)
    return fitted
