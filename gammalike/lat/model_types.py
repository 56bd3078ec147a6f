"""The Fermitools' names for spectra, shapes and their parameters, which XML models and configurations share."""

import io
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.models import more_spectra as more
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import Disk, Gaussian, Point, Shape, Template
from gammalike.models.sources import Background, Diffuse, Source
from gammalike.models.spectra import Absorbed, CutoffPowerLaw, LogParabola, PowerLaw, Spectrum

_LARGEST_TABLE = 50_000_000


class Key(NamedTuple):
    """What one of the Fermitools' parameters is here. Its default, scale and limits are those of fermipy's table."""

    argument: str
    default: float
    limits: tuple[float, float] = (-math.inf, math.inf)
    free: bool | None = False
    """Whether it is free by default; None for a constant."""
    sign: int = 1
    """-1 where the Fermitools' physical value is negative for a falling spectrum."""
    scale: int = 1
    """What a value is multiplied by if it is written without a scale."""


_DENSITY = Key("density", 1e-12, free=True)
_INDEX = Key("index", 2.0, (0, 5), free=True, sign=-1, scale=-1)
_REFERENCE = Key("reference", 1e3, free=None)
_INTEGRAL = {"Integral": Key("flux", 1e-6, free=True)}
_LIMITS = {"LowerLimit": Key("emin", 100.0, free=None), "UpperLimit": Key("emax", 1e5, free=None)}
_BREAK = {"Index2": _INDEX._replace(argument="index2"), "BreakValue": Key("knee", 1e3, (1e-3, 1e3))}


def _cutoff(index: str, name: str, key: Key, least_sharpness: float = 0.0) -> dict[str, Key]:
    sharpness = Key("sharpness", 1.0, (least_sharpness, 2))
    return {"Prefactor": _DENSITY, index: _INDEX, "Scale": _REFERENCE, name: key, "Index2": sharpness}


SPECTRA: dict[str, tuple[type[Spectrum], dict[str, Key]]] = {
    "PowerLaw": (PowerLaw, {"Prefactor": _DENSITY, "Index": _INDEX, "Scale": _REFERENCE}),
    "PowerLaw2": (PowerLaw, _INTEGRAL | {"Index": _INDEX} | _LIMITS),
    "BrokenPowerLaw": (more.BrokenPowerLaw, {"Prefactor": _DENSITY, "Index1": _INDEX} | _BREAK),
    "BrokenPowerLaw2": (more.BrokenPowerLaw, _INTEGRAL | {"Index1": _INDEX} | _BREAK | _LIMITS),
    "SmoothBrokenPowerLaw": (
        more.SmoothBrokenPowerLaw,
        {"Prefactor": _DENSITY, "Index1": _INDEX, "Scale": _REFERENCE}
        | _BREAK
        | {"Beta": Key("smoothness", 0.2, (0.01, 10))},
    ),
    "BPLExpCutoff": (
        more.CutoffBrokenPowerLaw,
        {"Prefactor": _DENSITY, "Index1": _INDEX} | _BREAK | {"Eabs": Key("onset", 10.0), "P1": Key("cutoff", 150.0)},
    ),
    "BandFunction": (
        more.BandSpectrum,
        {"norm": Key("density", 1.0, free=True), "alpha": Key("index", -1.0, free=True, sign=-1)}
        | {"beta": Key("index2", -2.0, free=True, sign=-1), "Ep": Key("cutoff", 0.1), "Scale": _REFERENCE},
    ),
    "LogParabola": (
        LogParabola,
        {"norm": _DENSITY, "alpha": Key("index", 2.0, (-5, 5), free=True)}
        | {"beta": Key("curvature", 0.0, (-2, 2)), "Eb": _REFERENCE},
    ),
    "ExpCutoff": (
        more.DelayedCutoffPowerLaw,
        {"Prefactor": _DENSITY, "Index": Key("index", -2.1, free=True, sign=-1), "Scale": _REFERENCE}
        | {"Ebreak": Key("knee", 10.0), "P1": Key("cutoff", 150.0)}
        | {"P2": Key("steepening", 0.0), "P3": Key("curvature", 0.0)},
    ),
    "PLSuperExpCutoff": (CutoffPowerLaw, _cutoff("Index1", "Cutoff", Key("cutoff", 1e3, (1e-3, 1e3)))),
    "PLSuperExpCutoff2": (more.CutoffPowerLaw2, _cutoff("Index1", "Expfactor", Key("factor", 0.0, (-0.5, 0.5)))),
    "PLSuperExpCutoff3": (more.CutoffPowerLaw3, _cutoff("IndexS", "Expfactor2", Key("factor", 1.0, (0, 10)))),
    "PLSuperExpCutoff4": (more.CutoffPowerLaw4, _cutoff("IndexS", "ExpfactorS", Key("factor", 0.5, (0, 5)), -0.5)),
    "FileFunction": (more.TableSpectrum, {"Normalization": Key("norm", 1.0, free=True)}),
    "ConstantValue": (more.ConstantSpectrum, {"Value": Key("density", 1.0, free=True)}),
    "Gaussian": (
        more.GaussianLine,
        {"Prefactor": _DENSITY._replace(argument="flux"), "Mean": Key("mean", 1e3, (1e-5, 1e5))}
        | {"Sigma": Key("width", 100.0, (10, 1e5))},
    ),
}
_PLACE = {"RA": Key("ra", 0.0), "DEC": Key("dec", 0.0)}
SHAPES: dict[str, tuple[type[Shape], dict[str, Key]]] = {
    "SkyDirFunction": (Point, _PLACE),
    "RadialDisk": (Disk, _PLACE | {"Radius": Key("radius", 1.0)}),
    "RadialGaussian": (Gaussian, _PLACE | {"Sigma": Key("sigma", 1.0)}),
}
_ABSORBED = "EblAtten::"
ABSORPTION = {"tau_norm": Key("tau_norm", 1.0), "redshift": Key("redshift", 0.0), "ebl_model": Key("ebl", 0, free=None)}
# The Fermitools' numbers for the models that ebltable has too. 11 leaves out the CMB, which acts only above 50 TeV.
EBL_MODELS = {4: "franceschini", 5: "finke", 10: "dominguez", 11: "kneiske", 12: "kneiske"}
EBL_MODELS |= {14: "gilmore", 15: "gilmore-fixed", 18: "inoue"}


def spectrum_keys(kind: str) -> dict[str, Key]:
    """The parameters of a type of spectrum."""
    if (intrinsic := kind.removeprefix(_ABSORBED)) not in SPECTRA:
        raise InputError(
            f"{unknown('spectrum', intrinsic[:60], SPECTRA)} One that is not supported can be given as a table "
            "of dN/dE, in a FileFunction."
        )
    return SPECTRA[intrinsic][1] | (ABSORPTION if intrinsic != kind else {})


def type_of(part: Spectrum | Shape) -> tuple[str, dict[str, Key]]:
    if isinstance(part, Absorbed):
        name, keys = type_of(part.unabsorbed)
        return _ABSORBED + name, keys | ABSORPTION
    for name, (kind, keys) in (*SPECTRA.items(), *SHAPES.items()):
        if type(part) is kind and next(iter(keys.values())).argument in part.parameters:
            return name, keys
    raise InputError(f"the Fermitools have no type for a {type(part).__name__}.")


def scaled(parameter: Parameter, factor: float) -> Parameter:
    low, high = sorted(
        factor * limit if math.isfinite(limit) else math.copysign(limit, factor * limit) for limit in parameter.limits
    )
    ends: dict[str, Any] = {"min": low if math.isfinite(low) else None, "max": high if math.isfinite(high) else None}
    return replace(parameter, value=factor * parameter.value + 0.0, error=abs(factor) * parameter.error, **ends)


def _arguments(keys: Mapping[str, Key], physical: Mapping[str, Parameter]) -> dict[str, Any]:
    return {
        key.argument: physical[name].value if key.free is None else scaled(physical[name], key.sign)
        for name, key in keys.items()
    }


def make_spectrum(kind: str, physical: Mapping[str, Parameter], table: Mapping[str, Any]) -> Spectrum:
    """From parameters with the Fermitools' names and signs. A FileFunction also needs `read_spectrum_table`."""
    intrinsic, keys = SPECTRA[kind.removeprefix(_ABSORBED)]
    spectrum = intrinsic(**_arguments(keys, physical), **table)
    if not kind.startswith(_ABSORBED):
        return spectrum
    absorption = _arguments(ABSORPTION, physical)
    if absorption["ebl"] in EBL_MODELS:
        return Absorbed(spectrum, **absorption | {"ebl": EBL_MODELS[absorption["ebl"]]})
    if absorption["redshift"].value == 0 and not absorption["redshift"].free:
        return Absorbed(spectrum, **absorption | {"ebl": "dominguez"})
    choices = ", ".join(f"{number} ({name})" for number, name in EBL_MODELS.items())
    raise InputError(f"ebl_model {absorption['ebl']:g} is not supported. Choose from {choices}.")


def make_shape(kind: str, physical: Mapping[str, Parameter]) -> Shape:
    """From parameters with the Fermitools' names. Limits that allow the whole sky are none."""
    shape, keys = SHAPES[kind]
    arguments = _arguments(keys, physical)
    for key, whole in (("ra", 360), ("dec", 180)):
        low, high = arguments[key].limits
        if high - low >= whole:
            arguments[key] = replace(arguments[key], min=None, max=None)
    return shape(**arguments)


def make_mapped(name: str, template: Template, spectrum: Spectrum, factor: float = 1.0) -> Source:
    """The Fermitools take a template's scale, and a `factor` on it, as part of the flux."""
    key, norm = next(iter(spectrum.parameters.items()))
    return Source(name, template, spectrum.with_parameters({key: scaled(norm, factor * template.total)}))


def make_background(name: str, spectrum: Spectrum, factor: float, diffuse: Diffuse) -> Background:
    """Emission of `factor` times a spectrum, whose normalisation and index become the background's norm and tilt."""
    key, *others = spectrum.parameters
    norm = spectrum.parameters[key]
    fixed = {one: Parameter(spectrum.parameters[one].value, False) for one in others} | {key: Parameter(factor, False)}
    if not isinstance(spectrum, PowerLaw) or key != "density":
        if free := [one for one in others if spectrum.parameters[one].free]:
            raise InputError(
                f"diffuse emission can have only a normalisation and a PowerLaw's index free, not its {free[0]}."
            )
        return Background(name, norm=norm, diffuse=replace(diffuse, spectrum=spectrum.with_parameters(fixed)))
    index = spectrum.parameters["index"]
    if diffuse.cube and abs(index.value) < 0.5:
        constant = None if factor == 1 else more.ConstantSpectrum(density=Parameter(factor, False))
        return Background(
            name, norm=norm, tilt=index, reference=spectrum.reference, diffuse=replace(diffuse, spectrum=constant)
        )
    # A tilt is taken at the bins' centres, which is exact enough only while it is small.
    tilt = replace(index, value=0.0, min=index.limits[0] - index.value, max=index.limits[1] - index.value)
    steep = replace(diffuse, spectrum=spectrum.with_parameters(fixed))
    return Background(name, norm=norm, tilt=tilt, reference=spectrum.reference, diffuse=steep)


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
