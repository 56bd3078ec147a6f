"""The keys of the configuration file, which is fermipy's with a few more."""

from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    model_validator,
)

from gammalike.errors import InputError, unknown
from gammalike.lat.model_types import SPECTRA
from gammalike.lat.resources import expand


def _expand(text: str, info: ValidationInfo) -> Path:
    assert info.context is not None
    return expand(text, Path(info.context["folder"]))


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is False else [value]


def _folder(text: str, info: ValidationInfo) -> Path:
    """One that is only searched, so a variable that is unset on this machine does no harm."""
    with suppress(InputError):
        return _expand(text, info)
    return Path(text)


def _file_of(given: Any) -> Any:
    return _as_entry(given).get("file")


def _as_entry(given: Any) -> Any:
    return given if isinstance(given, dict) else {"file": given}


Folder = Annotated[str, AfterValidator(_folder)]
File = Annotated[str, AfterValidator(_expand)]
Files = Annotated[list[File], BeforeValidator(listed)]
Names = Annotated[list[str], BeforeValidator(listed)]
DiffuseFiles = Annotated[list[Annotated[str, BeforeValidator(_file_of)]], BeforeValidator(listed)]
Positive = Annotated[float, Field(gt=0)]
Phase = Annotated[float, Field(ge=0, le=1)]
Time = Annotated[str | None, BeforeValidator(lambda given: str(given) if isinstance(given, date) else given)]
Sides = BeforeValidator(lambda given: tuple(listed(given))), Field(min_length=1, max_length=2)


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
            if key in cls.unsupported and value and str(value).lower() not in ("no", "off", "false", "0"):
                raise ValueError(f"{key} is not supported. {cls.unsupported[key]}")
        return {key: value for key, value in given.items() if value is not None and value != "INDEF"}


class Data(Section):
    no_effect = "cacheft1"
    evfile: Files = []
    scfile: Files = []
    ltcube: File | None = None
    counts: File | None = None
    exposure: File | None = None
    psf: File | None = None
    drm: File | None = None
    weights: File | None = None
    dataset: File | None = None


class Binning(Section):
    no_effect = "hpx_ebin"
    projtype: Annotated[str, Field(pattern="(?i)^(WCS|HPX)$")] = "WCS"
    proj: str = "AIT"
    coordsys: str | None = None
    roiwidth: Annotated[tuple[Positive, ...], *Sides] = (10.0,)
    binsz: Positive = 0.1
    npix: Annotated[tuple[Annotated[int, Field(gt=0)], ...], *Sides] | None = None
    binsperdec: Positive = 8
    enumbins: Annotated[int, Field(gt=0)] | None = None
    hpx_order: Annotated[int, Field(ge=0, le=16)] = 10
    hpx_ordering_scheme: Annotated[str, Field(pattern="(?i)^(RING|NEST(ED)?)$")] = "RING"


class Selection(Section):
    emin: float | None = None
    emax: float | None = None
    logemin: float | None = None
    logemax: float | None = None
    tmin: Time = None
    tmax: Time = None
    zmax: Annotated[float, Field(ge=0, le=180)] | None = None
    evclass: int | None = None
    evtype: Annotated[int, Field(gt=0)] | None = None
    convtype: Annotated[int, Field(ge=-1, le=1)] | None = None
    phasemin: Phase | None = None
    phasemax: Phase | None = None
    target: str | None = None
    ra: float | None = None
    dec: float | None = None
    glon: float | None = None
    glat: float | None = None
    radius: Annotated[float, Field(gt=0, le=180)] | None = None
    filter: str | None = None
    roicut: bool = False


class Ltcube(Section):
    no_effect = "use_local_ltcube"
    unsupported = {"phibins": "Give a cube with φ bins from gtltcube as data.ltcube instead."}
    binsz: Annotated[float, Field(ge=0.05, le=30)] = 1.0
    dcostheta: Annotated[float, Field(ge=0.001, le=0.2)] = 0.025


class Gtlike(Section):
    no_effect = (
        "minbinsz rfactor resample convolve srcmap srcmap_base llscan_npts use_external_srcmap use_scaled_srcmap "
        "bexpmap_base bexpmap_roi_base"
    )
    unsupported = {"src_expscale": "Scale the source's flux instead."}
    irfs: str | None = None
    edisp: bool | None = None
    edisp_bins: int = -1
    edisp_disable: Names | None = None
    expscale: Positive | None = None
    systematic: Annotated[float, Field(gt=0, lt=1)] | None = None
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


class _Entry(Section):
    no_effect = "SourceType class assoc"
    unsupported = dict.fromkeys(("spectral_pars", "spatial_pars"), "Write the source with the keys in the manual.")
    name: str
    SpatialModel: str | None = None
    SpatialType: str | None = None
    SpectrumType: str = "PowerLaw"
    Spatial_Filename: str | None = None
    Spectrum_Filename: str | None = None
    free: Names | None = None


_PARAMETERS = [
    *["ra", "dec", "RA", "DEC", "glon", "glat", "Radius", "Sigma", "SpatialWidth"],
    *(key for _, keys in SPECTRA.values() for key in keys),
]
if TYPE_CHECKING:
    SourceEntry = _Entry
else:
    SourceEntry = create_model("SourceEntry", __base__=_Entry, **dict.fromkeys(_PARAMETERS, (Value | None, None)))


class DiffuseEntry(Section):
    name: str | None = None
    file: str


class ModelSection(Section):
    """Files of diffuse emission and catalogues stay as they are written, since they may name public ones."""

    no_effect = "src_radius_roi assoc_xmatch_columns extract_diffuse"
    saved: File | None = None
    background: Files = []
    sources: Annotated[list[SourceEntry], BeforeValidator(listed)] = []
    catalogs: Names = []
    src_radius: Positive | None = None
    src_roiwidth: Positive | None = None
    merge_sources: bool = True
    galdiff: DiffuseFiles | None = None
    isodiff: DiffuseFiles | None = None
    limbdiff: DiffuseFiles | None = None
    diffuse: Annotated[list[Annotated[DiffuseEntry, BeforeValidator(_as_entry)]], BeforeValidator(listed)] = []
    diffuse_xml: Names = []
    diffuse_dir: Annotated[list[Folder], BeforeValidator(listed)] = []
    extdir: Annotated[list[Folder], BeforeValidator(listed)] = []


class Settings(Section):
    """What one component needs."""

    no_effect = (
        "logging fileio optimizer plotting mc residmap tsmap tscube psmap sourcefind sed localize "
        "extension lightcurve roiopt curvature"
    )
    name: str = ""
    data: Data = Data.model_construct()
    binning: Binning = Binning.model_construct()
    selection: Selection = Selection.model_construct()
    ltcube: Ltcube = Ltcube.model_construct()
    gtlike: Gtlike = Gtlike.model_construct()
    model: ModelSection = ModelSection.model_construct()

    @model_validator(mode="after")
    def _check_products(self) -> Self:
        data = self.data
        if data.dataset and any((data.counts, self.exposure, data.psf, data.drm)):
            raise ValueError("give either data.dataset, or the files to make one from, but not both")
        if not (data.dataset or data.counts or data.evfile):
            raise ValueError("data lacks evfile, or ready counts")
        missing = " and ".join(key for key, file in (("exposure", self.exposure), ("psf", data.psf)) if not file)
        if missing and not (data.dataset or data.scfile or data.ltcube):
            raise ValueError(f"data lacks {missing}, or an scfile or ltcube to compute that from")
        return self

    @property
    def exposure(self) -> str | None:
        return self.data.exposure or self.gtlike.bexpmap or self.gtlike.bexpmap_roi
