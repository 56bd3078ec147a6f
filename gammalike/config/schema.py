"""The keys of the configuration file, which is fermipy's with a few more."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    create_model,
    model_validator,
)

from gammalike.errors import unknown
from gammalike.lat.model_types import ABSORPTION, SPECTRA, spectrum_keys
from gammalike.lat.places import Places


def _input(text: str, info: ValidationInfo) -> Path:
    assert info.context is not None
    # To the Fermitools, @ marks a list of files.
    return info.context["places"].find(text.removeprefix("@"))


def _product(text: str, info: ValidationInfo) -> Path:
    assert info.context is not None
    return info.context["places"].starting_at(*info.context["outdirs"]).find(text)


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is False else [value]


def _as_entry(given: Any) -> Any:
    return given if isinstance(given, dict) else {"file": given}


File = Annotated[str, AfterValidator(_input)]
Files = Annotated[list[File], BeforeValidator(listed)]
Product = Annotated[str, AfterValidator(_product)]
"""A file that fermipy looks for in fileio.outdir first."""
Names = Annotated[list[str], BeforeValidator(listed)]
Positive = Annotated[float, Field(gt=0)]
Phase = Annotated[float, Field(ge=0, le=1)]
Time = Annotated[str | None, BeforeValidator(lambda given: str(given) if isinstance(given, date) else given)]
Sides = BeforeValidator(lambda given: tuple(listed(given))), Field(min_length=1, max_length=2)


class Section(BaseModel):
    """Besides its fields, a section accepts keys that cannot change the result, and refuses those that would."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)
    no_effect: ClassVar[str] = ""
    unsupported: ClassVar[dict[str, tuple[bool, str]]] = {}
    """Keys that must stay on or off as they are by default, each with what to do instead."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"expected keys and values, not {given!r:.60}")
        for key, value in given.items():
            if key not in (known := [*cls.model_fields, *cls.no_effect.split(), *cls.unsupported]):
                raise unknown("key", key, known)
            if key in cls.unsupported and value is not None:
                usual, remedy = cls.unsupported[key]
                if usual == (str(value).lower() in ("no", "off", "false", "0")):
                    raise ValueError(f"{key} is not supported with the value {value!r:.60}. {remedy}")
        return {key: value for key, value in given.items() if value is not None and value != "INDEF"}


class Data(Section):
    no_effect = "cacheft1"
    evfile: Files = []
    scfile: Files = []
    ltcube: Product | None = None
    counts: File | None = None
    exposure: File | None = None
    psf: File | None = None
    drm: File | None = None
    weights: File | None = None
    dataset: File | None = None


class Binning(Section):
    unsupported = {"hpx_ebin": (True, "For one energy bin, set enumbins: 1.")}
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

    @model_validator(mode="before")
    @classmethod
    def _null_width_is_the_whole_sky(cls, given: Any) -> Any:
        whole = isinstance(given, dict) and given.get("roiwidth", "") is None
        return given | {"roiwidth": [360, 180]} if whole else given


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
    unsupported = {"phibins": (False, "Leave it out, or give a cube with φ bins from gtltcube as data.ltcube.")}
    binsz: Annotated[float, Field(ge=0.05, le=30)] = 1.0
    dcostheta: Annotated[float, Field(ge=0.001, le=0.2)] = 0.025


class Gtlike(Section):
    no_effect = (
        "minbinsz rfactor resample llscan_npts srcmap use_scaled_srcmap srcmap_base bexpmap_base bexpmap_roi_base"
    )
    unsupported = {
        "convolve": (True, "Leave it out: diffuse emission is always convolved with the PSF."),
        "use_external_srcmap": (False, "Leave it out, and give data.evfile or data.counts: source maps are not read."),
    }
    irfs: str | None = None
    edisp: bool | None = None
    edisp_bins: int = -1
    edisp_disable: Names | None = None
    expscale: Positive | None = None
    src_expscale: dict[str, Annotated[float, Field(ge=0)]] = {}
    systematic: Annotated[float, Field(gt=0, lt=1)] | None = None
    wmap: Product | None = None
    bexpmap: Product | None = None
    bexpmap_roi: Product | None = None


class Setting(Section):
    """A parameter as a number, or in the long form whose value and limits are multiplied by `scale`."""

    no_effect = "error name"
    value: float | None = None
    scale: float | None = None
    min: Annotated[float, Field(allow_inf_nan=True)] | None = None
    max: Annotated[float, Field(allow_inf_nan=True)] | None = None
    free: bool | None = None


Value = Annotated[Setting, BeforeValidator(lambda given: given if isinstance(given, dict) else {"value": given})]


class _Entry(Section):
    """A source, or diffuse emission."""

    no_effect = "SourceType Source_Name class assoc"
    name: Annotated[str, AfterValidator(str.strip)] = ""
    SpatialModel: str | None = None
    SpatialType: str | None = None
    SpectrumType: str | None = None
    Spatial_Filename: str | None = None
    Spectrum_Filename: str | None = None
    file: str | None = None
    mapcube: str | None = None
    filefunction: str | None = None
    spectral_pars: dict[str, Value] = {}
    spatial_pars: dict[str, Value] = {}
    radec: str | tuple[float, float] | None = None
    free: Names | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_spectrum_before_its_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("SpectrumType"):
            spectrum_keys(str(given["SpectrumType"]))
        return given

    @property
    def is_diffuse(self) -> bool:
        return (self.SpatialModel or self.SpatialType) in ("MapCubeFunction", "ConstantValue", "DiffuseSource")


_PARAMETERS = [
    *["ra", "dec", "RA", "DEC", "glon", "glat", "offset_ra", "offset_dec", "offset_glon", "offset_glat"],
    *["Radius", "Sigma", "SpatialWidth", *ABSORPTION],
    *(key for _, keys in SPECTRA.values() for key in keys),
]
if TYPE_CHECKING:
    Entry = _Entry
else:
    Entry = create_model("Entry", __base__=_Entry, **dict.fromkeys(_PARAMETERS, (Value | None, None)))
DiffuseEntries = Annotated[list[Annotated[Entry, BeforeValidator(_as_entry)]], BeforeValidator(listed)]


class ModelSection(Section):
    """Files of diffuse emission and catalogues stay as they are written, since they may name public ones."""

    no_effect = "extract_diffuse"
    saved: File | None = None
    background: Files = []
    sources: Annotated[list[Entry], BeforeValidator(listed)] = []
    catalogs: Names = []
    src_radius: Annotated[float, Field(ge=0)] | None = None
    src_roiwidth: Annotated[float, Field(ge=0)] | None = None
    src_radius_roi: Annotated[float, Field(ge=0)] | None = None
    merge_sources: bool = True
    systematics: bool = True
    assoc_xmatch_columns: Names | None = None
    galdiff: DiffuseEntries | None = None
    isodiff: DiffuseEntries | None = None
    limbdiff: DiffuseEntries = []
    diffuse: DiffuseEntries = []
    diffuse_xml: Names = []
    diffuse_dir: Names = []
    extdir: Names = []


class Settings(Section):
    """What one component needs."""

    no_effect = (
        "logging fileio optimizer plotting mc residmap tsmap tscube psmap sourcefind sed localize "
        "extension lightcurve roiopt curvature file_suffix"
    )
    name: str = ""
    data: Data = Data.model_construct()
    binning: Binning = Binning.model_construct()
    selection: Selection = Selection.model_construct()
    ltcube: Ltcube = Ltcube.model_construct()
    gtlike: Gtlike = Gtlike.model_construct()
    model: ModelSection = ModelSection.model_construct()
    _places: Places = PrivateAttr()
    _outdirs: tuple[Path, ...] = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._places, self._outdirs = context["places"], context["outdirs"]

    @property
    def places(self) -> Places:
        """Where its relative paths start, and its folders of templates and diffuse models."""
        return self._places._replace(shelves=self._places.below([*self.model.extdir, *self.model.diffuse_dir]))

    @property
    def diffuse_places(self) -> Places:
        """In fermipy's order."""
        return self.places.starting_at(*self._places.below(self.model.diffuse_dir), *self._outdirs)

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
