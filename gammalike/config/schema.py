"""The keys of the configuration file, which is fermipy's with a few more."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from ruamel.yaml import YAML, YAMLError

from gammalike.errors import InputError, unknown

log = logging.getLogger("gammalike")

_ENERGY_KEYS = ("emin", "emax", "logemin", "logemax")
MAX_BYTES = 10_000_000


def _expand(text: str, info: ValidationInfo) -> Path:
    def variable(match: re.Match[str]) -> str:
        name = match[1] or match[2] or match[3]
        if name not in os.environ:
            raise ValueError(f"the environment variable {name} is not set")
        return os.environ[name]

    assert info.context is not None
    return Path(info.context["folder"]) / Path(re.sub(r"\$\((\w+)\)|\$\{(\w+)\}|\$(\w+)", variable, text)).expanduser()


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


File = Annotated[str, AfterValidator(_expand)]
Files = Annotated[list[File], BeforeValidator(_listed)]
Names = Annotated[list[str], BeforeValidator(_listed)]


class Section(BaseModel):
    """Besides its fields, a section accepts keys that cannot change the result, and refuses those that would."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)
    no_effect: ClassVar[str] = ""
    unsupported: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"expected keys and values, not {given!r:.60}")
        for key, value in given.items():
            if key not in (known := [*cls.model_fields, *cls.no_effect.split(), *cls.unsupported]):
                raise unknown("key", key, known)
            if key in cls.unsupported and value and str(value).lower() not in ("no", "off", "false"):
                raise ValueError(f"{key} is not supported. {cls.unsupported[key]}")
        return {key: value for key, value in given.items() if value is not None}


_MAKE_PRODUCTS = "Give data.counts, data.exposure and data.psf, from gtbin, gtexpcube2 and gtpsf."
_USE_GTMODEL = "Give its predicted counts, from gtmodel, as model.background."
_NO_DISPERSION = "Energy dispersion is not modelled; remove this key to go on without it."


class Data(Section):
    no_effect = "evfile scfile ltcube cacheft1"
    unsupported = {"drm": _NO_DISPERSION}
    counts: File | None = None
    exposure: File | None = None
    psf: File | None = None
    weights: File | None = None
    dataset: File | None = None


class Binning(Section):
    no_effect = "projtype proj roiwidth binsz npix binsperdec enumbins hpx_order hpx_ordering_scheme hpx_ebin"
    coordsys: str | None = None


class Selection(Section):
    no_effect = "tmin tmax zmax evclass evtype convtype phasemin phasemax target ra dec glon glat radius filter roicut"
    emin: float | None = None
    emax: float | None = None
    logemin: float | None = None
    logemax: float | None = None


class Gtlike(Section):
    no_effect = (
        "irfs edisp_bins edisp_disable minbinsz rfactor resample convolve srcmap srcmap_base llscan_npts "
        "use_external_srcmap use_scaled_srcmap bexpmap_base bexpmap_roi_base"
    )
    unsupported = {
        "edisp": _NO_DISPERSION,
        "expscale": "Scale the exposure file instead.",
        "src_expscale": "Scale the source's flux instead.",
    }
    wmap: File | None = None
    bexpmap: File | None = None
    bexpmap_roi: File | None = None


class Setting(Section):
    """A parameter as a number, or in the long form whose value, limits and error are multiplied by `scale`."""

    no_effect = "error name"
    value: float
    scale: float | None = None
    min: float | None = None
    max: float | None = None
    free: bool | None = None


Value = Annotated[Setting, BeforeValidator(lambda given: given if isinstance(given, dict) else {"value": given})]


class SourceEntry(Section):
    no_effect = "SourceType class assoc"
    unsupported = dict.fromkeys(
        ("Spatial_Filename", "Spectrum_Filename", "spectral_pars", "spatial_pars"),
        "Write the source with the keys in the manual.",
    )
    name: str
    ra: Value | None = None
    dec: Value | None = None
    RA: Value | None = None
    DEC: Value | None = None
    glon: Value | None = None
    glat: Value | None = None
    SpatialModel: str = "PointSource"
    SpatialType: str | None = None
    Radius: Value | None = None
    Sigma: Value | None = None
    SpatialWidth: Value | None = None
    SpectrumType: str = "PowerLaw"
    Prefactor: Value | None = None
    Integral: Value | None = None
    norm: Value | None = None
    Index: Value | None = None
    Index1: Value | None = None
    Index2: Value | None = None
    alpha: Value | None = None
    beta: Value | None = None
    Cutoff: Value | None = None
    Scale: Value | None = None
    Eb: Value | None = None
    LowerLimit: Value | None = None
    UpperLimit: Value | None = None
    free: Names | None = None


class ModelSection(Section):
    no_effect = (
        "src_radius src_roiwidth src_radius_roi extdir diffuse_dir merge_sources assoc_xmatch_columns extract_diffuse"
    )
    unsupported = {
        **dict.fromkeys(("galdiff", "isodiff", "limbdiff", "diffuse", "diffuse_xml"), _USE_GTMODEL),
        "catalogs": "List the sources under model.sources.",
    }
    saved: File | None = None
    background: Files = []
    sources: Annotated[list[SourceEntry], BeforeValidator(_listed)] = []


class Settings(Section):
    """What one component needs."""

    no_effect = (
        "logging fileio ltcube optimizer plotting mc residmap tsmap tscube psmap sourcefind sed localize "
        "extension lightcurve roiopt curvature"
    )
    name: str = ""
    data: Data = Data.model_construct()
    binning: Binning = Binning.model_construct()
    selection: Selection = Selection.model_construct()
    gtlike: Gtlike = Gtlike.model_construct()
    model: ModelSection = ModelSection.model_construct()

    @model_validator(mode="after")
    def _check_products(self) -> Self:
        files = self.data.counts, self.exposure, self.data.psf
        if self.data.dataset and any(files):
            raise ValueError("give either data.dataset, or data.counts, data.exposure and data.psf, but not both")
        if not self.data.dataset and not all(files):
            missing = " and ".join(
                key for key, file in zip(("counts", "exposure", "psf"), files, strict=True) if not file
            )
            raise ValueError(f"data lacks {missing}. {_MAKE_PRODUCTS} Raw photon files are not read.")
        return self

    @property
    def exposure(self) -> str | None:
        return self.data.exposure or self.gtlike.bexpmap or self.gtlike.bexpmap_roi


def read_settings(path: Path) -> list[Settings]:
    """One entry per component: its own keys merged over the file's top level."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a configuration file.")
        top = YAML(typ="safe", pure=True).load(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read as a configuration file: {error.strerror}.") from None
    except (YAMLError, RecursionError) as error:
        problem, mark = getattr(error, "problem", None), getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {problem}" if mark else "it is not YAML text"
        raise InputError(f"{path} cannot be read as a configuration file: {cause}.") from None
    if not isinstance(top, dict):
        raise InputError(f"{path} is not a configuration file: it has no sections such as data and model.")
    components = top.pop("components", None) or [{}]
    if isinstance(components, dict):
        named = sorted((str(name), own) for name, own in components.items())
    else:
        named = [(f"{i:02d}" if len(_listed(components)) > 1 else "", own) for i, own in enumerate(_listed(components))]
    merged = [_merged(top | {"name": name}, own or {}) for name, own in named]
    settings = [_validate(path, given, name) for given, (name, _) in zip(merged, named, strict=True)]
    cuts = {
        f"{section}.{key}"
        for given in merged
        for section, kind in (("selection", Selection), ("binning", Binning))
        for key, value in (given.get(section) or {}).items()
        if value not in (None, "no", False) and key in kind.no_effect.split()
    }
    if cuts:
        log.warning(
            "The counts are used as they were made, so these keys are not applied: %s.", ", ".join(sorted(cuts))
        )
    return settings


def _merged(base: Any, own: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(own, dict):
        return own
    # An energy limit replaces the one above it, whichever way each is written.
    replaced = {key.removeprefix("log") for key, value in own.items() if value is not None and key in _ENERGY_KEYS}
    base = {
        key: value for key, value in base.items() if not (key in _ENERGY_KEYS and key.removeprefix("log") in replaced)
    }
    return base | {key: _merged(base.get(key), value) for key, value in own.items()}


def _validate(path: Path, given: Any, component: str) -> Settings:
    try:
        return Settings.model_validate(given, context={"folder": path.parent})
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:].removesuffix(
            ".value"
        )
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] not in ("value_error", "missing"):
            cause += f", not {first['input']!r:.60}"
        where = ", ".join(filter(None, [str(path), component and f"component {component}", place]))
        raise InputError(f"{where}: {cause}") from None
