"""The LAT's source catalogues."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.lat.model_types import SHAPES, make_mapped, make_shape, make_spectrum, read_spectrum_table, spectrum_keys
from gammalike.lat.places import Places
from gammalike.lat.products import read_template
from gammalike.lat.resources import data_folder, registry, resource
from gammalike.models.more_spectra import CutoffPowerLaw2, CutoffPowerLaw4
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import PER_R68, SIGMAS_IN_R68, Disk, Gaussian, Point, Shape, Template
from gammalike.models.sources import Source
from gammalike.models.spectra import CutoffPowerLaw, LogParabola, PowerLaw, Spectrum
from gammalike.sky.directions import to_vector
from gammalike.sky.values import Array
from gammalike.storage import PathLike, open_fits


class Release(NamedTuple):
    file: str
    templates: tuple[str, ...]
    """The archives that hold its templates, best first."""


_OLD = ("Extended_archive_v18", "Extended_8years", "Extended_12years")
RELEASES = {
    "3FGL": Release("gll_psc_v16.fit", ("Extended_archive_v15",)),
    "FL8Y": Release("gll_psc_8year_v5.fit", _OLD),
    "4FGL-DR1": Release("gll_psc_v20.fit", ("Extended_8years",)),
    "4FGL-DR2": Release("gll_psc_v27.fit", ("Extended_8years", "Extended_12years")),
    "4FGL-DR3": Release("gll_psc_v29.fit", ("Extended_12years",)),
    "4FGL-DR4": Release("gll_psc_v35.fit", ("Extended_14years",)),
    "FL16Y": Release("gll_psc_v41.fit", ("Extended_16years",)),
    "3FHL": Release("gll_psch_v13.fit.gz", _OLD),
    "2FHL": Release("gll_psch_v09.fit.gz", ("Extended_archive_2fhl_v00",)),
}
_NEWEST_FIRST = (
    *(f"Extended_{years}years" for years in (16, 14, 12, 8)),
    "Extended_archive_v18",
    "Extended_archive_v15",
)
_R95_OVER_R68 = 1.62146


def plain_name(name: str) -> str:
    """Names match whatever their case and spaces."""
    return "".join(name.split()).casefold()


def _columns(hdu: Any) -> dict[str, Array]:
    """By their names in upper case, with text stripped."""
    raw, columns = hdu.data.view(np.ndarray), {}
    for name in hdu.columns.names:
        values = raw[name]
        columns[name.upper()] = np.char.strip(values).astype(str) if values.dtype.kind in "SU" else values
    return columns


class Catalogue:
    def __init__(self, name: PathLike, places: Places | None = None) -> None:
        """`name` is one of `RELEASES`, or a file. `places` may hold the file and its templates."""
        self.name, places = str(name), places or Places((Path(),))
        release = RELEASES.get({"4FGL": "4FGL-DR1"}.get(self.name.upper(), self.name.upper()))
        if not release and not Path(name).suffix:
            raise unknown("catalogue", self.name, RELEASES)
        self.path = resource(f"catalogs/{release.file}") if release else places.locate(self.name)
        self._places = Places((self.path.parent, *places.folders), (*places.shelves, self.path.parent))
        with open_fits(self.path, "a LAT source catalogue") as hdus:
            self._table = _columns(hdus[1])
            self._extended = next((_columns(hdu) for hdu in hdus[2:] if "EXTENDED" in hdu.name.upper()), {})
            self._mev = (
                1e3 if "PIVOT_ENERGY" in self._table and "GeV" in (hdus[1].columns["Pivot_Energy"].unit or "") else 1.0
            )
            # Other versions of a release say which it is, but the 2FHL's do not and the 4FGL's leave out the number.
            stated = "2FHL" if "FLUX50" in self._table else hdus[1].header.get("CDS-NAME")
        same_file = (one for one in RELEASES.values() if self.path.name.split(".")[0] == one.file.split(".")[0])
        release = release or next(same_file, RELEASES.get(stated))
        self._archives = release.templates if release else _NEWEST_FIRST
        self.names: list[str] = self._column("Source_Name").tolist()
        self.vectors = to_vector(*(self._column(key).astype(float) for key in ("RAJ2000", "DEJ2000")))

    def _column(self, *names: str, table: dict[str, Array] | None = None) -> Array:
        """The first of these that it has."""
        table = self._table if table is None else table
        for name in names:
            if name.upper() in table:
                return table[name.upper()]
        raise InputError(f"{self.path} has no column {' or '.join(names)}.")

    @cached_property
    def _other_names(self) -> list[Array]:
        wanted = (key for key in self._table if key.startswith("ASSOC") or key.endswith("_NAME"))
        return [self._table[key] for key in wanted if self._table[key].dtype.kind == "U"]

    def aliases(self, row: int, columns: list[str] | None = None) -> set[str]:
        """Its own name and those of its associations, in all columns or only these, as `plain_name` has them."""
        chosen = [self._table[key] for key in map(str.upper, columns or ()) if key in self._table]
        names = [self.names[row], *(str(one[row]) for one in (self._other_names if columns is None else chosen))]
        return set(map(plain_name, names)) - {"", "null", "none"}

    def find(self, name: str) -> int | None:
        """The row with this name, or else the first with such an association."""
        for column in (self._column("Source_Name"), *self._other_names):
            if len(rows := np.flatnonzero(np.char.lower(np.char.replace(column, " ", "")) == plain_name(name))):
                return int(rows[0])
        return None

    def source(self, row: int) -> Source:
        """With every parameter fixed."""
        try:
            if "PARAM_NAMES" in self._table:
                return self._as_fermipy_wrote(row)
            return Source(self.names[row], self._shape(row), self.spectrum(row))
        except InputError as error:
            raise InputError(f"{self.names[row]} in {self.name}: {error}") from None

    def _as_fermipy_wrote(self, row: int) -> Source:
        """The table of `write_roi` has each source's own parameters, as an XML model does."""

        def text(name: str) -> str:
            return str(self._column(name)[row])

        pairs = zip(self._column("param_names")[row], self._column("param_values")[row], strict=True)
        physical = {str(name): Parameter(float(value), False) for name, value in pairs if name}
        kind, form = text("SpectrumType"), text("SpatialType")
        for name in spectrum_keys(kind).keys() - physical.keys():
            raise InputError(f"its {kind} lacks the parameter {name}.")
        tabulated = kind.endswith("FileFunction")
        table = read_spectrum_table(self._places.locate(text("Spectrum_Filename"))) if tabulated else {}
        spectrum = make_spectrum(kind, physical, table)
        if form == "SpatialMap":
            return make_mapped(self.names[row], read_template(self._places.locate(text("Spatial_Filename"))), spectrum)
        if form not in SHAPES:
            raise unknown("SpatialType", form, [*SHAPES, "SpatialMap"])
        place = {"RA": self._column("RAJ2000")[row], "DEC": self._column("DEJ2000")[row]}
        width = self._column("SpatialWidth")[row]
        place |= {"Radius": width * PER_R68[Disk], "Sigma": width * PER_R68[Gaussian]}
        shape = make_shape(form, {key: Parameter(float(value), False) for key, value in place.items()})
        return Source(self.names[row], shape, spectrum)

    def spectrum(self, row: int) -> Spectrum:
        def value(*names: str) -> float:
            return float(self._column(*names)[row])

        if "FLUX50" in self._table:
            return _fixed(PowerLaw, {"flux": value("Flux50"), "index": value("Spectral_Index")}, emin=5e4, emax=2e6)
        kind, pivot = str(self._column("SpectrumType")[row]), value("Pivot_Energy") * self._mev
        prefix = {"PowerLaw": "PL", "LogParabola": "LP"}.get(kind, "PLEC")
        density = value(f"{prefix}_Flux_Density", "Flux_Density") / self._mev
        if kind == "PowerLaw":
            # 3FHL lists the log-parabola's index as Spectral_Index even for power laws.
            index = value("PL_Index", *(["PowerLaw_Index"] if self._mev > 1 else []), "Spectral_Index")
            return _fixed(PowerLaw, {"density": density, "index": index}, reference=pivot)
        if kind == "LogParabola":
            shape = {"index": value("LP_Index", "Spectral_Index"), "curvature": value("LP_beta", "beta")}
            return _fixed(LogParabola, {"density": density} | shape, reference=pivot)
        if "ExpCutoff" not in kind:
            raise InputError(f"its SpectrumType {kind!r} is not known.")
        # One label stands for three formulas, which only the columns tell apart.
        shape = {"index": value("PLEC_IndexS", "PLEC_Index", "Spectral_Index")}
        shape["sharpness"] = sharpness = 1.0 if kind == "PLExpCutoff" else value("PLEC_Exp_Index", "Exp_Index")
        if "PLEC_INDEXS" in self._table:
            return _fixed(
                CutoffPowerLaw4, {"density": density, "factor": value("PLEC_ExpfactorS")} | shape, reference=pivot
            )
        if "PLEC_INDEX" in self._table:
            shape["factor"] = value("PLEC_Expfactor")
            return _fixed(
                CutoffPowerLaw2,
                {"density": density * math.exp(shape["factor"] * pivot**sharpness)} | shape,
                reference=pivot,
            )
        shape["cutoff"] = value("Cutoff")
        return _fixed(
            CutoffPowerLaw,
            {"density": density * math.exp((pivot / shape["cutoff"]) ** sharpness)} | shape,
            reference=pivot,
        )

    @cached_property
    def _extensions(self) -> dict[int, int]:
        """Each extended source's row in the table of those."""
        listed = self._column("Source_Name", table=self._extended).tolist() if self._extended else []
        keys = self._column("Extended_Source_Name", "Source_Name").tolist()
        if "EXTENDED_SOURCE_NAME" in self._table and (missing := set(keys) - {"", "NULL", *listed}):
            raise InputError(f"{self.path} has no entry for the extended source {min(missing)!r}.")
        return {row: listed.index(key) for row, key in enumerate(keys) if key in listed}

    def _extent(self, row: int, name: str) -> Any:
        return self._column(name, table=self._extended)[self._extensions[row]].item()

    def _shape(self, row: int) -> Shape:
        place = [float(self._column(key)[row]) for key in ("RAJ2000", "DEJ2000")]
        if row not in self._extensions:
            return Point(*place)
        function = self._extent(row, "Spatial_Function") if "SPATIAL_FUNCTION" in self._extended else "SpatialMap"
        if function == "SpatialMap":
            return self._template(Path(self._extent(row, "Spatial_Filename")).name)
        size = math.sqrt(self._extent(row, "Model_SemiMajor") * self._extent(row, "Model_SemiMinor"))
        return Disk(*place, radius=size) if "Disk" in function else Gaussian(*place, sigma=size / SIGMAS_IN_R68)

    def _template(self, name: str) -> Template:
        """From the user's folders, or else from its own archive: others may hold another image of the same name."""
        for folder in self._places.shelves:
            for path in (folder / name, folder / "Templates" / name):
                if path.is_file():
                    return read_template(path)
        archives = (*(shelf.name for shelf in self._places.shelves), *self._archives)
        names = (f"catalogs/{archive}/Templates/{name}{suffix}" for archive in archives for suffix in ("", ".gz"))
        if not (known := [one for one in names if one in registry()]):
            raise InputError(f"its template {name} is not a public file. Give its folder as model.extdir.")
        return read_template(resource(next((one for one in known if (data_folder() / one).is_file()), known[0])))

    @cached_property
    def regions(self) -> Array:
        """(sources, 3): the semi-axes and angle of each 95% ellipse, or of an extended source's outline, in degrees."""
        if "CONF_95_SEMIMAJOR" in self._table:
            regions = np.column_stack([self._column(f"Conf_95_{key}") for key in ("SemiMajor", "SemiMinor", "PosAng")])
        else:
            regions = np.outer(self._column("Pos_err_68") * _R95_OVER_R68, [1, 1, 0])
        regions = np.nan_to_num(regions.astype(float))
        for row in self._extensions:
            regions[row] = [self._extent(row, f"Model_{key}") for key in ("SemiMajor", "SemiMinor", "PosAng")]
        return np.asarray(np.nan_to_num(regions))

    @property
    def is_extended(self) -> Array:
        return np.isin(np.arange(len(self.names)), list(self._extensions))


def _fixed(kind: type[Spectrum], values: dict[str, float], **constants: float) -> Spectrum:
    return kind(**{key: Parameter(value, False) for key, value in values.items()}, **constants)
