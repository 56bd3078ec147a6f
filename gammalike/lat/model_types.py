"""The Fermitools' names for spectra, shapes and their parameters, which XML models and configurations share."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.models import more_spectra as more
from gammalike.models.shapes import Disk, Gaussian, Point, Shape
from gammalike.models.spectra import CutoffPowerLaw, LogParabola, PowerLaw, Spectrum

_LARGEST_TABLE = 50_000_000


class Key(NamedTuple):
    """What one of the Fermitools' parameters is here."""

    argument: str
    default: float | None = None
    free: bool | None = False
    """Whether it is free by default; None for a constant."""
    sign: int = 1
    """-1 where the Fermitools' physical value is negative for a falling spectrum."""


_DENSITY, _INDEX, _REFERENCE = Key("density", 1e-13, True), Key("index", 2.0, True, -1), Key("reference", 1e3, None)
_INTEGRAL = {"Integral": Key("flux", 1e-9, True)}
_LIMITS = {"LowerLimit": Key("emin", None, None), "UpperLimit": Key("emax", None, None)}
_BREAK = {"Index2": Key("index2", None, True, -1), "BreakValue": Key("knee")}


def _cutoff(index: str, name: str, key: Key, sharpness: float) -> dict[str, Key]:
    return {"Prefactor": _DENSITY, index: _INDEX, "Scale": _REFERENCE, name: key, "Index2": Key("sharpness", sharpness)}


SPECTRA: dict[str, tuple[type[Spectrum], dict[str, Key]]] = {
    "PowerLaw": (PowerLaw, {"Prefactor": _DENSITY, "Index": _INDEX, "Scale": _REFERENCE}),
    "PowerLaw2": (PowerLaw, _INTEGRAL | {"Index": _INDEX} | _LIMITS),
    "BrokenPowerLaw": (more.BrokenPowerLaw, {"Prefactor": _DENSITY, "Index1": _INDEX} | _BREAK),
    "BrokenPowerLaw2": (more.BrokenPowerLaw, _INTEGRAL | {"Index1": _INDEX} | _BREAK | _LIMITS),
    "SmoothBrokenPowerLaw": (
        more.SmoothBrokenPowerLaw,
        {"Prefactor": _DENSITY, "Index1": _INDEX, "Scale": _REFERENCE} | _BREAK | {"Beta": Key("smoothness", 0.2)},
    ),
    "LogParabola": (
        LogParabola,
        {"norm": _DENSITY, "alpha": Key("index", 2.0, True), "beta": Key("curvature", 0.0), "Eb": _REFERENCE},
    ),
    "ExpCutoff": (
        more.DelayedCutoffPowerLaw,
        {"Prefactor": _DENSITY, "Index": _INDEX, "Scale": _REFERENCE, "Ebreak": Key("knee"), "P1": Key("cutoff")}
        | {"P2": Key("steepening", 0.0), "P3": Key("curvature", 0.0)},
    ),
    "PLSuperExpCutoff": (CutoffPowerLaw, _cutoff("Index1", "Cutoff", Key("cutoff"), 1.0)),
    "PLSuperExpCutoff2": (more.CutoffPowerLaw2, _cutoff("Index1", "Expfactor", Key("factor"), 2 / 3)),
    "PLSuperExpCutoff3": (more.CutoffPowerLaw3, _cutoff("IndexS", "Expfactor2", Key("factor"), 2 / 3)),
    "PLSuperExpCutoff4": (more.CutoffPowerLaw4, _cutoff("IndexS", "ExpfactorS", Key("factor"), 2 / 3)),
    "FileFunction": (more.TableSpectrum, {"Normalization": Key("norm", 1.0, True)}),
    "ConstantValue": (more.ConstantSpectrum, {"Value": Key("density", None, True)}),
    "Gaussian": (more.GaussianLine, {"Prefactor": Key("flux", 1e-9, True), "Mean": Key("mean"), "Sigma": Key("width")}),
}
_PLACE = {"RA": Key("ra"), "DEC": Key("dec")}
SHAPES: dict[str, tuple[type[Shape], dict[str, Key]]] = {
    "SkyDirFunction": (Point, _PLACE),
    "RadialDisk": (Disk, _PLACE | {"Radius": Key("radius")}),
    "RadialGaussian": (Gaussian, _PLACE | {"Sigma": Key("sigma")}),
}


def type_of(part: Spectrum | Shape) -> tuple[str, dict[str, Key]]:
    for name, (kind, keys) in (*SPECTRA.items(), *SHAPES.items()):
        if type(part) is kind and next(iter(keys.values())).argument in part.parameters:
            return name, keys
    raise InputError(f"the Fermitools have no type for a {type(part).__name__}.")


def read_spectrum_table(path: Path) -> dict[str, Any]:
    """The arguments of a `TableSpectrum`, from a text file whose first two columns are MeV and dN/dE."""
    try:
        if path.stat().st_size > _LARGEST_TABLE:
            raise ValueError(f"it is over {_LARGEST_TABLE:,} bytes")
        if not (text := path.read_text(encoding="utf-8-sig")).strip():
            raise ValueError("it is empty")
        energies, densities = np.loadtxt(io.StringIO(text), usecols=(0, 1), ndmin=2).T
        more.TableSpectrum(energies=energies, densities=densities)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)[:200]
        raise InputError(f"{path} cannot be read as columns of energy and dN/dE: {cause.rstrip('.')}.") from None
    return {"energies": energies, "densities": densities, "file": str(path.absolute())}
