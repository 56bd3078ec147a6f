"""The test source, and the null model that it is tried against."""

from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.instrument import Instrument
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.models.spectra import Spectrum
from gammalike.parallel import thread_map
from gammalike.response.radial import Profiles, mix
from gammalike.sky.values import Array

_AT_ONCE = 8


class Probe(NamedTuple):
    """A test source, scaled to give one photon at a typical exposure."""

    image: Profiles
    """One profile per plane, each with about unit integral."""
    photons: Array
    """(positions, planes)"""
    norm: float
    """The spectrum's normalisation for that one photon."""

    @classmethod
    def of(cls, instrument: Instrument, profiles: Profiles, spectrum: Spectrum, targets: Targets) -> Self:
        rule, (image, _, norm) = instrument.rule, cls.typical(instrument, profiles, spectrum)
        form = spectrum.unit_form(rule.energies) * rule.widths
        photons = np.empty((len(targets.pixels), instrument.plane_count), np.float32)
        for view, exposure in zip(instrument.views, targets.exposures, strict=True):
            per_energy = norm * form[view.energies, None] * view.exposure_to_energies
            per_plane = view.shares.T @ per_energy
            photons[:, view.planes] = exposure.T @ per_plane.T.astype(np.float32)
        return cls(image, photons, norm)

    @staticmethod
    def typical(instrument: Instrument, profiles: Profiles, spectrum: Spectrum) -> tuple[Profiles, Array, float]:
        """The fields at the typical exposure."""
        rule = instrument.rule
        typical = rule.coefficients(spectrum.unit_form(rule.energies) * rule.widths * instrument.typical_exposure)
        norm, totals = 1 / typical.sum(), typical.sum(axis=1, keepdims=True)
        shares = np.divide(typical, totals, out=np.full_like(typical, 1 / typical.shape[1]), where=totals > 0)
        return mix(profiles, shares), norm * totals[:, 0], float(norm)


class Null(NamedTuple):
    """The model without the test source, linear in the parameters that are refitted.

    Those are measured from their fitted values, in units that give `hessian` a unit diagonal.
    """

    inverse: Array
    """(bins,): 1 / predicted counts, or 0 where none are predicted."""
    slopes: Array
    """(bins, parameters): the derivatives of ln λ, in single precision."""
    hessian: Array
    covariance: Array
    """Of the parameters that are not at a limit, with zeros for the rest."""
    gradient: Array
    """Zero, except for parameters that press against a limit."""
    lower: Array
    upper: Array
    bends: Array
    """(2, parameters): the linear model is off in TS by about θ²·(bends[0] + bends[1]·|θ|) for each."""

    @classmethod
    def at(cls, likelihood: SkyLikelihood, values: Array, floor: float = 0.0) -> Self:
        """`values` must maximise the likelihood. A `floor` on the predicted counts serves searches that need no TS."""
        if not floor:
            likelihood.require_possible(values)
        state = likelihood.at(values)
        gradient, hessian = state.gradient, state.information
        inverse = 1 / np.maximum(state.expected, floor) if floor else state.inverse
        used = np.diag(hessian) > 0
        scale = np.diag(hessian)[used] ** -0.5
        lower, upper = ((limit - values)[used] / scale for limit in (likelihood.lower, likelihood.upper))
        loose = (lower < 0) & (upper > 0)
        bends = np.zeros((2, len(scale)))
        if not likelihood.is_norm.all():
            bends[0] = (np.abs(likelihood.hessian(values) - hessian)[np.ix_(used, used)] @ scale) * scale
            bends[1] = scale / likelihood.trust_radii(values)[used]
        hessian = hessian[np.ix_(used, used)] * np.outer(scale, scale)
        covariance = np.zeros_like(hessian)
        covariance[np.ix_(loose, loose)] = np.linalg.inv(hessian[np.ix_(loose, loose)] + 1e-9 * np.eye(loose.sum()))
        slopes, steps = np.empty((len(inverse), len(scale)), np.float32), np.eye(len(used))[used] * scale[:, None]

        def column(step: Array) -> Array:
            return (state.slopes.combined(step) * inverse).clip(-1e30, 1e30).astype(np.float32)

        for first in range(0, len(steps), _AT_ONCE):
            slopes[:, first : first + _AT_ONCE] = np.array(list(thread_map(column, steps[first : first + _AT_ONCE]))).T
        return cls(
            inverse, slopes, hessian, covariance, np.where(loose, 0.0, gradient[used] * scale), lower, upper, bends
        )
