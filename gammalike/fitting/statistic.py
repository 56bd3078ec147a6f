"""The statistics by which a map can rank its positions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.flux.integral import FluxRule
from gammalike.likelihood.maps.sweep import COMPLEMENT, EVIDENCE, NO_INTEGRALS, TS, Integrals
from gammalike.models.priors import LogUniformPrior, Prior, as_prior
from gammalike.sky.values import FLUX_UNIT, Array, positive

LABELS = {"ts": "TS", "evidence": "ln B", "plr": "−ln(1 − PLR)"}
ZETA = 0.1
_MOST_PHOTONS = 1e7


def photon_flux(data: Dataset) -> float:
    """The flux at which a source of index 2 gives one photon, at the field's mean exposure."""
    rule, (emin, emax) = data.instrument.rule, data.energy_range
    return float((1 / emin - 1 / emax) / data.instrument.photons(rule.energies**-2.0).sum())


def flux_prior(data: Dataset, given: Any) -> Prior:
    """By default log-uniform from one photon to ten million, to two digits."""
    if given is None:
        lowest = float(f"{photon_flux(data):.1e}")
        given = lowest, lowest * _MOST_PHOTONS
    return as_prior(given, "the flux", LogUniformPrior).resolved("the flux", FLUX_UNIT, (0.0, math.inf))


def require_proper(prior: Prior, name: str) -> None:
    if not prior.proper:
        raise InputError(
            f"The prior on {name} ({prior}) is improper, which makes the Bayes factor arbitrary. Give it both ends, "
            "or ask for the fractional Bayes factor with evidence(..., fraction=b)."
        )


def flux_rule(data: Dataset, prior: Prior) -> FluxRule:
    if prior.low == 0 and getattr(prior, "slope", 0) >= 1:
        raise InputError(
            f"The prior on the flux ({prior}) has infinite weight at zero, where the likelihood does not vanish, "
            "so the posterior is improper too. Give it a low end above zero."
        )
    return FluxRule.of(prior, photon_flux(data))


class Statistic(NamedTuple):
    name: str = "ts"
    flux: Prior | None = None
    zeta: float = ZETA
    integrals: Integrals = NO_INTEGRALS

    @classmethod
    def of(cls, data: Dataset, name: str, flux: Any = None, zeta: Any = ZETA, refit: str = "norms") -> Self:
        if not isinstance(name, str) or name not in LABELS:
            raise unknown("statistic", name, LABELS)
        if name == "ts":
            if flux is not None:
                raise InputError('TS has no prior on the flux. Choose the statistic "evidence" or "plr" with it.')
            return cls()
        prior, zeta = flux_prior(data, flux), positive(zeta, "", "zeta")
        if name == "plr":
            return cls(name, prior, zeta, Integrals(flux_rule(data, prior)._replace(level=-math.log(zeta))))
        require_proper(prior, "the flux")
        if refit == "all":
            raise InputError('An evidence map marginalises over normalisations only, so use refit="norms" or "none".')
        return cls(name, prior, ZETA, Integrals(flux_rule(data, prior)))

    @property
    def assumptions(self) -> str:
        """What its values depend on, besides a map's own settings."""
        if self.flux is None:
            return ""
        return f"flux {self.flux}; ζ {self.zeta:g}; marginal" if self.name == "plr" else f"flux {self.flux}"

    @property
    def lowest(self) -> float:
        """Values below this count as this in a calibration."""
        return -10.0 if self.name == "evidence" else 0.0

    @property
    def per_ts(self) -> float:
        """How fast it grows with the TS of a strong source."""
        return 1.0 if self.name == "ts" else 0.5

    def values(self, layers: Sequence[Array]) -> Array:
        """From the `sweep` results of each test index. TS takes the best of them; the others, equal prior shares."""
        if self.name == "ts":
            return np.asarray(np.max([results[:, TS] for results in layers], axis=0))
        if self.name == "evidence":
            return mean_over_indices(layers, EVIDENCE)
        return np.asarray(np.maximum(mean_over_indices(layers, EVIDENCE) - mean_over_indices(layers, COMPLEMENT), 0))


TS_STATISTIC = Statistic()


def mean_over_indices(layers: Sequence[Array], column: int) -> Array:
    """Of a column that holds logarithms."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.logaddexp.reduce([results[:, column] for results in layers]) - math.log(len(layers)))
