"""Photon spectra. The first parameter of each is its normalisation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.models.parameter import AMPLITUDE, Parametrised, Rule, norm_of
from gammalike.sky.values import FLUX_UNIT, Array, in_unit, positive

DENSITY = AMPLITUDE._replace(unit=f"{FLUX_UNIT} MeV-1")
INDEX = Rule(usual=(0, 10), possible=(-20, 20), trust_radius=1)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(128)


@lru_cache
def flux_nodes(emin: float, emax: float) -> tuple[Array, Array]:
    """Energies, and the weights that sum dN/dE there to a photon flux."""
    energy = emin * (emax / emin) ** ((_NODES + 1) / 2)
    return energy, energy * _WEIGHTS * math.log(emax / emin) / 2


class Spectrum(Parametrised, ABC):
    """dN/dE in cm⁻² s⁻¹ MeV⁻¹."""

    kinds: ClassVar[dict[str, type[Spectrum]]] = {}

    def __init_subclass__(cls) -> None:
        Spectrum.kinds[cls.__name__] = cls

    @abstractmethod
    def form(self, energy: Array, values: Sequence[float]) -> tuple[Array, list[Array]]:
        """dN/dE for a normalisation of 1, given the other parameters; and its logarithm's derivatives."""

    @property
    def typical_index(self) -> float:
        """Its `index`, or 2 if it has none."""
        return float(self.parameters["index"].value) if "index" in self.parameters else 2.0

    def unit_form(self, energy: Array) -> Array:
        """`form` with its own parameters."""
        return self.form(energy, [parameter.value for parameter in self.parameters.values()][1:])[0]

    def __call__(self, energy: Any) -> Array:
        norm = norm_of(self).value
        return np.asarray(norm * self.unit_form(in_unit(energy, "MeV", "energy")))

    def integral(self, emin: Any, emax: Any) -> float:
        """The photon flux between two energies, in cm⁻² s⁻¹."""
        norm = norm_of(self).value
        return float(norm * self.integral_gradient(emin, emax)[0])

    def integral_gradient(self, emin: Any, emax: Any) -> Array:
        """The derivative of `integral` with respect to each parameter."""
        energy, weights = flux_nodes(positive(emin, "MeV", "emin"), positive(emax, "MeV", "emax"))
        norm, *values = (parameter.value for parameter in self.parameters.values())
        form, slopes = self.form(energy, values)
        terms = form * weights
        return np.array([terms.sum(), *(norm * terms @ slope for slope in slopes)])


class PowerLaw(Spectrum):
    """dN/dE ∝ E^−index.

    Give either `flux`, the photon flux from `emin` to `emax`, or `density`, dN/dE at `reference`.
    """

    rules: ClassVar = {"flux": AMPLITUDE._replace(unit=FLUX_UNIT), "density": DENSITY, "index": INDEX}
    emin: float
    emax: float
    reference: float

    def __init__(
        self,
        *,
        flux: Any = None,
        emin: Any = None,
        emax: Any = None,
        density: Any = None,
        reference: Any = 1000.0,
        index: Any = 2.0,
    ) -> None:
        by_flux = [given is not None for given in (flux, emin, emax)]
        if density is not None and not any(by_flux):
            self._define({"density": density, "index": index}, reference=positive(reference, "MeV", "reference"))
        elif density is None and all(by_flux):
            emin, emax = positive(emin, "MeV", "emin"), positive(emax, "MeV", "emax")
            if emin >= emax:
                raise InputError(f"emin ({emin:g} MeV) must be below emax ({emax:g} MeV).")
            self._define({"flux": flux, "index": index}, emin=emin, emax=emax)
        else:
            raise InputError("A PowerLaw needs either flux, emin and emax, or density and reference.")

    def form(self, energy: Array, values: Sequence[float]) -> tuple[Array, list[Array]]:
        (index,) = values
        if hasattr(self, "reference"):
            log_energy = np.log(energy / self.reference)
            return np.exp(-index * log_energy), [-log_energy]
        # About the middle of the range in ln E, the integral is a sinh, which is regular at index 1.
        half_range = math.log(self.emax / self.emin) / 2
        middle = math.sqrt(self.emin * self.emax)
        z = (1 - index) * half_range
        sinhc, mean = (1 + z * z / 6, z / 3) if abs(z) < 1e-4 else (math.sinh(z) / z, 1 / math.tanh(z) - 1 / z)
        log_energy = np.log(energy / middle)
        return np.exp(-index * log_energy) / (2 * half_range * middle * sinhc), [half_range * mean - log_energy]


class LogParabola(Spectrum):
    """dN/dE = density · y^−(index + curvature · ln y), with y = E / reference."""

    rules: ClassVar = {
        "density": DENSITY,
        "index": INDEX._replace(usual=(-5, 10)),
        "curvature": Rule(usual=(-1, 3), possible=(-3, 20), trust_radius=0.3),
    }
    reference: float

    def __init__(self, *, density: Any, index: Any = 2.0, curvature: Any = 0.0, reference: Any = 1000.0) -> None:
        parameters = {"density": density, "index": index, "curvature": curvature}
        self._define(parameters, reference=positive(reference, "MeV", "reference"))

    def form(self, energy: Array, values: Sequence[float]) -> tuple[Array, list[Array]]:
        index, curvature = values
        log_energy = np.log(energy / self.reference)
        return np.exp(-(index + curvature * log_energy) * log_energy), [-log_energy, -(log_energy**2)]


class CutoffPowerLaw(Spectrum):
    """dN/dE = density · (E / reference)^−index · exp(−(E / cutoff)^sharpness)."""

    rules: ClassVar = {
        "density": DENSITY,
        "index": INDEX._replace(usual=(-2, 10)),
        "cutoff": Rule("MeV", usual=(10, 1e8), possible=(1e-6, math.inf)),
        "sharpness": Rule(free=False, usual=(0.1, 3), possible=(0.01, 10), trust_radius=0.3),
    }
    reference: float

    def __init__(
        self, *, density: Any, cutoff: Any, index: Any = 2.0, sharpness: Any = 1.0, reference: Any = 1000.0
    ) -> None:
        parameters = {"density": density, "index": index, "cutoff": cutoff, "sharpness": sharpness}
        self._define(parameters, reference=positive(reference, "MeV", "reference"))

    def form(self, energy: Array, values: Sequence[float]) -> tuple[Array, list[Array]]:
        index, cutoff, sharpness = values
        log_energy, beyond = np.log(energy / self.reference), np.log(energy / cutoff)
        depth = np.exp(sharpness * beyond)
        return np.exp(-index * log_energy - depth), [-log_energy, depth * sharpness / cutoff, -depth * beyond]


@cache
def _optical_depths(ebl: str) -> Any:
    from ebltable.tau_from_model import OptDepth

    if ebl not in OptDepth.get_models():
        raise unknown("EBL model", ebl, OptDepth.get_models())
    return OptDepth.readmodel(ebl)


class Absorbed(Spectrum):
    """An intrinsic spectrum times exp(−tau_norm · τ), for absorption on the extragalactic background light.

    Parameters
    ----------
    intrinsic
        A spectrum, whose parameters become this one's first. Or the name of its class, with its arguments as keywords.
    redshift, tau_norm
        Both are fixed by default.
    ebl
        One of ebltable's models of the optical depth τ, such as "dominguez", "finke" or "franceschini".
    """

    ebl: str
    _intrinsic: Spectrum

    def __init__(
        self, intrinsic: Spectrum | str, *, redshift: Any, ebl: str = "dominguez", tau_norm: Any = 1.0, **arguments: Any
    ) -> None:
        inner = intrinsic if isinstance(intrinsic, Spectrum) else Spectrum.kinds[intrinsic](**arguments)
        own_rules = {
            "tau_norm": Rule(free=False, usual=(0, 10), possible=(0, math.inf), trust_radius=0.5),
            "redshift": Rule(free=False, possible=(0, round(float(_optical_depths(ebl).y[-1]), 2)), trust_radius=0.2),
        }
        vars(self).update(rules={**inner.rules, **own_rules}, _intrinsic=inner)
        parameters = inner.parameters | {"tau_norm": tau_norm, "redshift": redshift}
        self._define(parameters, intrinsic=type(inner).__name__, ebl=ebl, **inner.constants)

    @property
    def unabsorbed(self) -> Spectrum:
        return self._intrinsic.with_parameters(self.parameters)

    def form(self, energy: Array, values: Sequence[float]) -> tuple[Array, list[Array]]:
        *shape, tau_norm, redshift = values
        form, slopes = self._intrinsic.form(energy, shape)
        table, step = _optical_depths(self.ebl), 1e-4
        depths = table.opt_depth(np.array([redshift, redshift + step]), np.ravel(energy) / 1e6)
        # Below its first energy a table would repeat its first value, where there is no absorption.
        depth, farther = np.where(energy >= 1e3 * 10 ** table.x[0], depths.reshape(2, *np.shape(energy)), 0)
        return form * np.exp(-tau_norm * depth), [*slopes, -depth, -tau_norm * (farther - depth) / step]


class ScaledByFlux(Spectrum):
    """Another spectrum's shape, with the photon flux from `emin` to `emax` in place of its normalisation."""

    inner: Spectrum
    emin: float
    emax: float

    def __init__(self, inner: Spectrum, emin: float, emax: float) -> None:
        shape = list(inner.parameters)[1:]
        vars(self)["rules"] = {"flux": PowerLaw.rules["flux"]} | {name: inner.rules[name] for name in shape}
        parameters = {"flux": inner.integral(emin, emax)} | {name: inner.parameters[name] for name in shape}
        self._define(parameters, inner=inner, emin=emin, emax=emax)

    def form(self, energy: Array, values: Sequence[float]) -> tuple[Array, list[Array]]:
        nodes, weights = flux_nodes(self.emin, self.emax)
        (form, slopes), (whole, its_slopes) = self.inner.form(energy, values), self.inner.form(nodes, values)
        flux = weights @ whole
        return form / flux, [
            slope - weights * whole @ its / flux for slope, its in zip(slopes, its_slopes, strict=True)
        ]
