"""The test source, and the null model that it is tried against."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.ndimage import map_coordinates

from gammalike.likelihood.instrument import Instrument
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.state import State
from gammalike.likelihood.systematics.correction import Coupling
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
    typical_photons: Array
    """(planes,)"""

    @classmethod
    def of(cls, instrument: Instrument, profiles: Profiles, spectrum: Spectrum, targets: Targets) -> Self:
        rule, (image, typical, norm) = instrument.rule, cls.typical(instrument, profiles, spectrum)
        form = spectrum.unit_form(rule.energies) * rule.widths
        photons = np.empty((len(targets.pixels), instrument.plane_count), np.float32)
        for view, exposure in zip(instrument.views, targets.exposures, strict=True):
            per_energy = norm * form[view.energies, None] * view.exposure_to_energies
            per_plane = view.shares.T @ per_energy
            photons[:, view.planes] = exposure.T @ per_plane.T.astype(np.float32)
        return cls(image, photons, norm, typical)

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
        """`values` must maximise the likelihood. A `floor` on the predicted counts serves searches that need no TS.

        The errors of images follow the parameters as more of them. The diffuse error follows each within its slopes.
        """
        if not floor:
            likelihood.require_possible(values)
        state, own = likelihood.at(values), len(values)
        hessian, change = _linearised(state)
        inverse = 1 / np.maximum(state.expected, floor) if floor else state.inverse
        used, more = np.diag(hessian) > 0, (0, len(hessian) - own)
        scale = np.diag(hessian)[used] ** -0.5
        gradient = np.pad(state.gradient, more)
        lower = np.pad(likelihood.lower - values, more, constant_values=-np.inf)[used] / scale
        upper = np.pad(likelihood.upper - values, more, constant_values=np.inf)[used] / scale
        loose = (lower < 0) & (upper > 0)
        bends = np.zeros((2, len(scale)))
        if not likelihood.is_norm.all():
            missed = np.pad(np.abs(likelihood.hessian(values) - state.information), more)
            bends[0] = (missed[np.ix_(used, used)] @ scale) * scale
            bends[1] = scale / np.pad(likelihood.trust_radii(values), more, constant_values=np.inf)[used]
        hessian = hessian[np.ix_(used, used)] * np.outer(scale, scale)
        covariance = np.zeros_like(hessian)
        covariance[np.ix_(loose, loose)] = np.linalg.inv(hessian[np.ix_(loose, loose)] + 1e-9 * np.eye(loose.sum()))
        slopes, steps = np.empty((len(inverse), len(scale)), np.float32), np.eye(len(used))[used] * scale[:, None]

        def column(step: Array) -> Array:
            return (change(step) * inverse).clip(-1e30, 1e30).astype(np.float32)

        for first in range(0, len(steps), _AT_ONCE):
            slopes[:, first : first + _AT_ONCE] = np.array(list(thread_map(column, steps[first : first + _AT_ONCE]))).T
        return cls(
            inverse, slopes, hessian, covariance, np.where(loose, 0.0, gradient[used] * scale), lower, upper, bends
        )


def _linearised(state: State) -> tuple[Array, Callable[[Array], Array]]:
    """The information of `Null`'s parameters, and the change in the rows for steps of them."""
    if not (correction := state.design.correction):
        return state.information, state.slopes.combined
    (alone, cross, factor), split, own = state.coupling, correction.diffuse_size, len(state.values)
    # These blocks of the Cholesky factor are those of the diffuse modes, and of the images' modes given them.
    diffuse, mixed, images = factor[:split, :split], factor[split:, :split], factor[split:, split:]
    whitened = solve_triangular(diffuse, cross[:split], lower=True) if split else cross[:0]
    shared = cross[split:] - mixed @ whitened
    own_block = Coupling(alone, cross[:split], diffuse).followed() if split else alone
    following = solve_triangular(diffuse, np.hstack([whitened, mixed.T]), lower=True, trans="T") if split else None

    def change(step: Array) -> Array:
        shifts = step[own:] if following is None else np.r_[-following @ step, step[own:]]
        return np.asarray(state.slopes.combined(step[:own]) + correction.counts(shifts))

    return np.block([[own_block, shared.T], [shared, images @ images.T]]), change


class Absorption:
    """What the diffuse error takes from the information on a test source."""

    def __init__(self, state: State) -> None:
        assert state.design.correction and state.design.correction.diffuse
        self._diffuse = diffuse = state.design.correction.diffuse
        self._factor = state.coupling.factor[: diffuse.size, : diffuse.size]
        self._coverage = diffuse.coverage(state.counts, state.inverse)
        self._images: dict[bytes, Array] = {}

    @classmethod
    def at(cls, state: State) -> Self | None:
        return cls(state) if state.design.correction and state.design.correction.diffuse else None

    def of(self, probe: Probe, targets: Targets) -> Array:
        """At each position, for the probe's amplitude."""
        if (key := probe.typical_photons.tobytes()) not in self._images:
            self._images[key] = self._diffuse.absorbed(self._coverage, self._factor, probe.image, probe.typical_photons)
        image = self._images[key]
        places = self._diffuse.basis.places(targets.vectors.T) * (np.array(image.shape)[:, None] - 1)
        return np.asarray(map_coordinates(image, places, order=1, mode="nearest") * probe.photons.sum(axis=1) ** 2)
