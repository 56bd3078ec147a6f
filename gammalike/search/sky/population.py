"""A population of point sources, spread evenly over the sky."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError
from gammalike.fitting.mapper import probe_spectrum
from gammalike.likelihood.sparse.all_sky import AllSky
from gammalike.likelihood.sparse.simulation import MOST_PHOTONS, source_photons, with_diffuse_photons
from gammalike.sky.directions import to_vector
from gammalike.sky.values import FLUX_UNIT, Array, in_unit, increasing, number, read_only

MOST_SOURCES = 3_000_000
_AT_ONCE = 10_000
_INDEX_RANGE = (0.0, 10.0)


@dataclass(frozen=True, init=False, eq=False)
class Population:
    """Power laws with a logN-logS and a distribution of indices.

    Parameters
    ----------
    fluxes, counts
        The whole sky has `counts[i]` sources above the photon flux `fluxes[i]`, over the analysed energies. Between
        them the counts follow a power law. None is drawn below the first flux or above the last.
    index, index_spread
        The mean index, or a list to pick from; and the sigma of a Gaussian scatter round it.
    """

    fluxes: Array
    counts: Array
    index: Array
    index_spread: float

    def __init__(self, fluxes: Any, counts: Any, *, index: Any, index_spread: float = 0.0) -> None:
        fluxes, counts = (
            increasing(fluxes, FLUX_UNIT, "fluxes"),
            read_only(np.atleast_1d(in_unit(counts, "", "counts"))),
        )
        if len(fluxes) < 2 or counts.shape != fluxes.shape or not fluxes[0] > 0:
            raise InputError("A Population needs at least two fluxes above zero, and a count for each.")
        if not ((np.diff(counts) < 0).all() and 0 < counts[-1] < counts[0] <= MOST_SOURCES):
            raise InputError(
                f"counts must fall as the flux rises, from at most {MOST_SOURCES:,} to above 0, not be {counts}."
            )
        indices, spread = read_only(np.ravel(in_unit(index, "", "index"))), number(index_spread, "", "index_spread")
        if not indices.size or not ((indices >= _INDEX_RANGE[0]) & (indices <= _INDEX_RANGE[1])).all() or spread < 0:
            raise InputError(
                f"index must lie from 0 to 10 and index_spread must not be negative, not {index} and {spread}."
            )
        vars(self).update(fluxes=fluxes, counts=counts, index=indices, index_spread=spread)

    def draw(self, random: np.random.Generator) -> Table:
        """One sky's sources: `ra`, `dec`, `flux` and `index`."""
        size = random.poisson(self.counts[0] - self.counts[-1])
        ranks = np.log(random.uniform(self.counts[-1], self.counts[0], size))
        return Table(
            {
                "ra": random.uniform(0, 360, size),
                "dec": np.degrees(np.arcsin(random.uniform(-1, 1, size))),
                "flux": np.exp(np.interp(-ranks, -np.log(self.counts), np.log(self.fluxes))),
                "index": random.normal(random.choice(self.index, size), self.index_spread).clip(*_INDEX_RANGE),
            }
        )


def observe(sky: AllSky, sources: Table, random: np.random.Generator) -> tuple[AllSky, Array]:
    """The sky with these sources and its diffuse emission, and the photons that each source gave."""
    instrument, drawn, photons = sky.instrument, [], np.zeros(len(sources), int)
    for first in range(0, len(sources), _AT_ONCE):
        some = sources[first : first + _AT_ONCE]
        spectra = [
            probe_spectrum(sky, index, flux)(instrument.rule.energies) for index, flux in some.iterrows("index", "flux")
        ]
        vectors = to_vector(some["ra"].value, some["dec"].value)
        own, photons[first : first + _AT_ONCE] = source_photons(sky, instrument.psf, vectors, np.array(spectra), random)
        drawn.append(own)
        if photons.sum() > MOST_PHOTONS:
            raise InputError(f"The population gives more than the limit of {MOST_PHOTONS:,} photons.")
    return with_diffuse_photons(sky, drawn, random), photons
