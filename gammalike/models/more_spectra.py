"""The spectra that catalogues and the Fermitools' models use besides the common three."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from gammalike.errors import InputError
from gammalike.models.parameter import AMPLITUDE, Rule
from gammalike.models.spectra import DENSITY, INDEX, Spectrum
from gammalike.sky.values import FLUX_UNIT, Array, in_unit, increasing, positive, require_non_negative

_ENERGY = Rule("MeV", free=False, usual=(10, 1e8), possible=(1e-6, math.inf))
_SLOPE = INDEX._replace(usual=(-2, 10))
_SHARPNESS = Rule(free=False, usual=(0.01, 3), possible=(-10, 10), trust_radius=0.3)
_FLUX = AMPLITUDE._replace(unit=FLUX_UNIT)


class Formula(Spectrum):
    """Gives only its logarithm, which must also take complex parameters.

    A tiny imaginary step then differentiates it.
    """

    reference: float

    @abstractmethod
    def log_form(self, energy: Array, *values: Any) -> Array: ...

    def form(self, energy: Array, values: Sequence[float]) -> tuple[Array, list[Array]]:
        steps = np.array(values) + 1e-30j * np.eye(len(values))
        slopes = [np.imag(self.log_form(energy, *row)) * 1e30 for row in steps]
        return np.exp(np.minimum(np.real(self.log_form(energy, *values)), 700)), slopes

    def _define_at(self, reference: Any, **parameters: Any) -> None:
        self._define(parameters, reference=positive(reference, "MeV", "reference"))


class BrokenPowerLaw(Formula):
    """`index` below the energy `knee` and `index2` above.

    Give `density` at the knee, or `flux` from `emin` to `emax`.
    """

    rules: ClassVar = {"density": DENSITY, "flux": _FLUX, "index": _SLOPE, "index2": _SLOPE, "knee": _ENERGY}
    emin: float
    emax: float

    def __init__(
        self,
        *,
        index: Any,
        index2: Any,
        knee: Any,
        density: Any = None,
        flux: Any = None,
        emin: Any = None,
        emax: Any = None,
    ) -> None:
        shape = {"index": index, "index2": index2, "knee": knee}
        if (density is None) == (flux is None):
            raise InputError("A BrokenPowerLaw needs either density, or flux with emin and emax.")
        if flux is None:
            self._define({"density": density, **shape})
        else:
            low, high = increasing(
                [positive(emin, "MeV", "emin"), positive(emax, "MeV", "emax")], "", "emin and emax"
            ).tolist()
            self._define({"flux": flux, **shape}, emin=low, emax=high)

    def log_form(self, energy: Array, *values: Any) -> Array:
        index, index2, knee = values
        logs = -np.where(energy < np.real(knee), index, index2) * np.log(energy / knee)
        if not hasattr(self, "emin"):
            return np.asarray(logs)
        low, high = np.log(self.emin / knee), np.log(self.emax / knee)
        middle = low if np.real(low) > 0 else high if np.real(high) < 0 else 0
        return np.asarray(logs - np.log(knee * (_area(1 - index, low, middle) + _area(1 - index2, middle, high))))


def _area(rise: Any, start: Any, stop: Any) -> Any:
    """∫ exp(rise · x) dx, also where the rise is zero."""
    half = rise * (stop - start) / 2
    return (
        (stop - start)
        * np.exp(rise * (start + stop) / 2)
        * (1 + half**2 / 6 if abs(half) < 1e-4 else np.sinh(half) / half)
    )


class SmoothBrokenPowerLaw(Formula):
    """density · y^−index · (1 + (E / knee)^((index2 − index) / smoothness))^−smoothness, with y = E / reference."""

    rules: ClassVar = {
        "density": DENSITY,
        "index": _SLOPE,
        "index2": _SLOPE,
        "knee": _ENERGY,
        "smoothness": Rule(free=False, usual=(0.01, 10), possible=(-100, 100), trust_radius=0.3),
    }

    def __init__(
        self, *, density: Any, index: Any, index2: Any, knee: Any, smoothness: Any = 0.2, reference: Any = 1000.0
    ) -> None:
        self._define_at(reference, density=density, index=index, index2=index2, knee=knee, smoothness=smoothness)

    def log_form(self, energy: Array, *values: Any) -> Array:
        index, index2, knee, smoothness = values
        power = (index2 - index) / (smoothness or 1e-9) * np.log(energy / knee)
        above = np.real(power) > 0
        bend = np.where(above, power, 0) + np.log(1 + np.exp(np.where(above, -power, power)))
        return np.asarray(-index * np.log(energy / self.reference) - smoothness * bend)


class DelayedCutoffPowerLaw(Formula):
    """density · y^−index, times exp(−(E − knee) / cutoff − steepening · L − curvature · L²) above the knee.

    y = E / reference and L = ln(E / knee).
    """

    rules: ClassVar = {
        "density": DENSITY,
        "index": _SLOPE,
        "knee": _ENERGY._replace(usual=(None, None)),
        "cutoff": _ENERGY._replace(free=True),
        "steepening": Rule(free=False, usual=(-5, 5), trust_radius=1),
        "curvature": Rule(free=False, usual=(-1, 3), trust_radius=0.3),
    }

    def __init__(
        self,
        *,
        density: Any,
        index: Any,
        knee: Any,
        cutoff: Any,
        steepening: Any = 0.0,
        curvature: Any = 0.0,
        reference: Any = 1000.0,
    ) -> None:
        self._define_at(
            reference,
            density=density,
            index=index,
            knee=knee,
            cutoff=cutoff,
            steepening=steepening,
            curvature=curvature,
        )

    def log_form(self, energy: Array, *values: Any) -> Array:
        index, knee, cutoff, steepening, curvature = values
        beyond = np.log(energy / knee)
        depth = (energy - knee) / cutoff + (steepening + curvature * beyond) * beyond
        return np.asarray(-index * np.log(energy / self.reference) - np.where(energy > np.real(knee), depth, 0))


class CutoffBrokenPowerLaw(Formula):
    """A `BrokenPowerLaw` of `density` at its knee, times exp(−(E − onset) / cutoff) above the onset."""

    rules: ClassVar = {**BrokenPowerLaw.rules, "onset": _ENERGY._replace(usual=(None, None)), "cutoff": _ENERGY}

    def __init__(self, *, density: Any, index: Any, index2: Any, knee: Any, onset: Any, cutoff: Any) -> None:
        self._define(
            {"density": density, "index": index, "index2": index2, "knee": knee, "onset": onset, "cutoff": cutoff}
        )

    def log_form(self, energy: Array, *values: Any) -> Array:
        index, index2, knee, onset, cutoff = values
        logs = -np.where(energy < np.real(knee), index, index2) * np.log(energy / knee)
        return np.asarray(logs - np.where(energy > np.real(onset), (energy - onset) / cutoff, 0))


class BandSpectrum(Formula):
    """density · y^−index · exp(−E / cutoff), which goes on as a power law of `index2` from where it is that steep."""

    rules: ClassVar = {"density": DENSITY, "index": _SLOPE, "index2": _SLOPE, "cutoff": _ENERGY}

    def __init__(self, *, density: Any, index: Any, index2: Any, cutoff: Any, reference: Any = 1000.0) -> None:
        self._define_at(reference, density=density, index=index, index2=index2, cutoff=cutoff)

    def log_form(self, energy: Array, *values: Any) -> Array:
        index, index2, cutoff = values
        logs, turn = np.log(energy / self.reference), index2 - index
        if np.real(turn) <= 0:
            return np.asarray(-index2 * logs)
        above = -index2 * logs + turn * (np.log(turn * cutoff / self.reference) - 1)
        return np.asarray(np.where(energy < np.real(turn * cutoff), -index * logs - energy / cutoff, above))


class _Exponential(Formula):
    rules: ClassVar = {"density": DENSITY, "index": _SLOPE, "factor": Rule(usual=(0, 100)), "sharpness": _SHARPNESS}

    def __init__(
        self, *, density: Any, factor: Any, index: Any = 2.0, sharpness: Any = 2 / 3, reference: Any = 1000.0
    ) -> None:
        self._define_at(reference, density=density, index=index, factor=factor, sharpness=sharpness)


class CutoffPowerLaw2(_Exponential):
    """density · y^−index · exp(−factor · (E / MeV)^sharpness), with y = E / reference."""

    def log_form(self, energy: Array, *values: Any) -> Array:
        index, factor, sharpness = values
        return np.asarray(-index * np.log(energy / self.reference) - factor * energy**sharpness)


class CutoffPowerLaw3(_Exponential):
    """density · y^(−index + factor · sharpness) · exp(factor · (1 − y^sharpness)), with y = E / reference."""

    rules: ClassVar = _Exponential.rules | {"factor": Rule(usual=(0, 100), trust_radius=0.5)}

    def log_form(self, energy: Array, *values: Any) -> Array:
        index, factor, sharpness = values
        logs = np.log(energy / self.reference)
        return np.asarray((factor * sharpness - index) * logs + factor * (1 - np.exp(sharpness * logs)))


class CutoffPowerLaw4(_Exponential):
    """`CutoffPowerLaw3` with its factor over sharpness², so that `factor` is the curvature at the reference."""

    rules: ClassVar = _Exponential.rules | {"factor": Rule(usual=(0, 10), trust_radius=0.3)}

    def log_form(self, energy: Array, *values: Any) -> Array:
        index, factor, sharpness = values
        logs = np.log(energy / self.reference)
        x = sharpness * logs
        small = np.abs(x) < 0.01
        safe = np.where(small, 1, x)
        return np.asarray(
            -index * logs
            - factor * logs**2 * np.where(small, 1 / 2 + x / 6 + x * x / 24, (np.exp(safe) - 1 - safe) / safe**2)
        )


class GaussianLine(Formula):
    """A photon `flux` spread normally round the energy `mean` by `width`."""

    rules: ClassVar = {"flux": _FLUX, "mean": _ENERGY, "width": _ENERGY._replace(usual=(None, None))}

    def __init__(self, *, flux: Any, mean: Any, width: Any) -> None:
        self._define({"flux": flux, "mean": mean, "width": width})

    def log_form(self, energy: Array, *values: Any) -> Array:
        mean, width = values
        return np.asarray(-(((energy - mean) / width) ** 2) / 2 - np.log(width * math.sqrt(2 * math.pi)))


class ConstantSpectrum(Formula):
    """The same `density` at every energy."""

    rules: ClassVar = {"density": DENSITY}

    def __init__(self, *, density: Any) -> None:
        self._define({"density": density})

    def log_form(self, energy: Array, *values: Any) -> Array:
        return np.zeros(np.shape(energy))


class TableSpectrum(Formula):
    """`norm` times a table of dN/dE, which is a power law between its energies and beyond its ends.

    `file` says where the table came from.
    """

    rules: ClassVar = {"norm": AMPLITUDE}
    energies: tuple[float, ...]
    densities: tuple[float, ...]
    file: str

    def __init__(self, *, energies: Any, densities: Any, norm: Any = 1.0, file: str = "") -> None:
        energies, densities = (
            increasing(energies, "MeV", "The table's energies"),
            in_unit(densities, DENSITY.unit, "densities"),
        )
        if len(energies) < 2 or energies[0] == 0 or densities.shape != energies.shape:
            raise InputError("A table needs at least two energies above zero, and a density for each.")
        require_non_negative(densities, "The table's densities")
        self._define({"norm": norm}, energies=tuple(energies.tolist()), densities=tuple(densities.tolist()), file=file)

    def __repr__(self) -> str:
        return f"TableSpectrum(norm={self.parameters['norm']}, {self.file or f'{len(self.energies)} energies'})"

    def log_form(self, energy: Array, *values: Any) -> Array:
        known, logs = np.log(self.energies), np.log(np.maximum(self.densities, 1e-300))
        below = np.clip(np.searchsorted(known, np.log(energy)) - 1, 0, len(known) - 2)
        return np.asarray(logs[below] + (np.log(energy) - known[below]) * (np.diff(logs) / np.diff(known))[below])
