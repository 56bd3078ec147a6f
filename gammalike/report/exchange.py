"""Source tables in the forms that other tools read."""

import io
import math
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.table import Column, Table

from gammalike.errors import InputError
from gammalike.fitting.table import COLUMNS
from gammalike.models.shapes import SIGMAS_IN_R68, Gaussian
from gammalike.models.spectra import Absorbed, LogParabola
from gammalike.significance.sigma import log_half_chi2_tail, to_sigma
from gammalike.storage import PathLike, table_hdu, write_atomically

_RENAMED = {
    "Source_Name": "name",
    "RAJ2000": "ra",
    "DEJ2000": "dec",
    "GLON": "glon",
    "GLAT": "glat",
    "Conf_68_SemiMajor": "semi_major_95",
    "Conf_68_SemiMinor": "semi_minor_95",
    "Conf_68_PosAng": "position_angle",
    "Conf_95_SemiMajor": "semi_major_95",
    "Conf_95_SemiMinor": "semi_minor_95",
    "Conf_95_PosAng": "position_angle",
    "Signif_Avg": "ts",
    "Pivot_Energy": "pivot_energy",
    "SpectrumType": "name",
    "PL_Flux_Density": "flux_density",
    "Unc_PL_Flux_Density": "flux_density_error",
    "PL_Index": "index",
    "Unc_PL_Index": "index_error",
    "Npred": "npred",
    "ASSOC1": "counterpart",
}
# Columns that gammapy and fermipy look up in every catalogue.
_BLANK = ("ASSOC2", "ASSOC_FGL", "ASSOC_FHL", "ASSOC_GAM1", "ASSOC_GAM2", "ASSOC_GAM3", "ASSOC_TEV", "CLASS1", "CLASS2")
_CURVED = {"LP": ("Flux_Density", "Index", "beta"), "PLEC": ("Flux_Density", "IndexS", "ExpfactorS", "Exp_Index")}


def _source_table(sources: Any) -> Table:
    table = getattr(sources, "table", sources)
    if missing := [name for name in COLUMNS if name not in getattr(table, "colnames", ())]:
        raise InputError(
            f"sources must be a source table or a result that has one, but it has no column {missing[0]!r}."
        )
    # astropy masks the NaNs and empty texts of a table that it reads.
    return Table(
        [one.filled("" if one.dtype.kind in "SU" else math.nan) for one in Table(table, masked=True).itercols()]
    )


def to_4fgl(sources: Any) -> Table:
    """A source table, or a result's, under the names and definitions of the 4FGL's columns, as far as they apply."""
    table = _source_table(sources)
    renamed = Table([table[old] for old in _RENAMED.values()], names=list(_RENAMED))
    for axis in ("Major", "Minor"):
        renamed[f"Conf_68_Semi{axis}"][:] *= table["r68"].value / np.where(np.isinf(table["r95"]), np.nan, table["r95"])
        renamed[f"Conf_68_Semi{axis}"].description = "of the 68% ellipse, in the shape of the 95% one"
    for level in (68, 95):
        renamed[f"Conf_{level}_PosAng"][:] = (table["position_angle"].value + 90) % 180 - 90
    renamed["Signif_Avg"][:] = [to_sigma(log_half_chi2_tail(ts, 4)) if ts >= 0 else math.nan for ts in table["ts"]]
    renamed["Signif_Avg"].description = "from TS with four degrees of freedom; it counts no search area"
    # fermipy needs room to add a digit to the name of a cut-off.
    renamed.replace_column("SpectrumType", np.where(np.isfinite(table["pivot_energy"]), "PowerLaw", "").astype("U18"))
    renamed["PL_Index"][np.isnan(table["pivot_energy"])] = renamed["Unc_PL_Index"][np.isnan(table["pivot_energy"])] = (
        math.nan
    )
    for prefix, names in _CURVED.items():
        for name in names:
            unit = renamed["PL_Flux_Density"].unit if name == "Flux_Density" else None
            for column in (f"{prefix}_{name}", f"Unc_{prefix}_{name}"):
                renamed[column] = Column(np.full(len(table), math.nan), unit=unit)
    model = getattr(sources, "model", ())
    for row in renamed:
        if row["Source_Name"] in model and not row["SpectrumType"]:
            _describe_curved(row, model[row["Source_Name"]].spectrum)
    renamed["Extended_Source_Name"] = np.where(table["radius"] > 0, table["name"], "")
    for name in _BLANK:
        renamed[name] = np.full(len(table), "")
    return renamed


def _describe_curved(row: Any, spectrum: Any) -> None:
    """The 4FGL gives both of its curved spectra by their value, slope and curvature at the pivot."""
    cut_off = "sharpness" in spectrum.parameters
    if isinstance(spectrum, Absorbed) or not (cut_off or isinstance(spectrum, LogParabola)):
        return
    step, pivot = 1e-3, spectrum.reference
    below, middle, above = np.log(spectrum.unit_form(pivot * np.exp([-step, 0, step])))
    index, curvature = (below - above) / (2 * step), (2 * middle - below - above) / step**2
    row["SpectrumType"] = "PLSuperExpCutoff" if cut_off else "LogParabola"
    row["Pivot_Energy"] = pivot
    if cut_off:
        values = spectrum(pivot), index, curvature, spectrum.parameters["sharpness"].value
        row[[f"PLEC_{name}" for name in _CURVED["PLEC"]]] = values
        return
    for name, parameter in zip(_CURVED["LP"], spectrum.parameters.values(), strict=True):
        row[f"LP_{name}"], row[f"Unc_LP_{name}"] = parameter.value, parameter.error


def write_4fgl(sources: Any, path: PathLike, *, overwrite: bool = False) -> None:
    """Save a source table, or a result's, as a file that gammapy and fermipy open as they do the 4FGL."""
    table, catalogue = _source_table(sources), to_4fgl(sources)
    # fermipy takes a file of this name for the 4FGL, but cannot join its tables if one is empty.
    if len(table):
        catalogue.meta["CDS-NAME"] = "4FGL"
    else:
        catalogue["Spatial_Filename"] = np.full(0, "")
    catalogue.meta["VERSION"] = "v0"
    meta = getattr(sources, "table", sources).meta
    bounds = {"LowerEnergy": [meta.get("EMIN", math.nan)], "UpperEnergy": [meta.get("EMAX", math.nan)]}
    tables = {
        "LAT_Point_Source_Catalog": catalogue,
        "ExtendedSources": _extended_sources(table, getattr(sources, "model", ())),
        "EnergyBounds": Table(bounds, units=["MeV", "MeV"]),
    }
    fits.HDUList([fits.PrimaryHDU(), *(table_hdu(one, name) for name, one in tables.items())]).writeto(
        file := io.BytesIO()
    )
    write_atomically(path, file.getvalue(), overwrite=overwrite)


def _extended_sources(table: Table, model: Any) -> Table:
    """A table alone does not tell a Gaussian from a disk, which is what a search finds."""
    rows = []
    for row in table[table["radius"] > 0]:
        gaussian = row["name"] in model and isinstance(model[row["name"]].shape, Gaussian)
        form, function = ("2D Gaussian", "RadialGauss") if gaussian else ("Disk", "RadialDisk")
        size = row["radius"] * SIGMAS_IN_R68 if gaussian else row["radius"]
        rows.append((row["name"], form, function, "", size, size, 0.0))
    names = "Source_Name Model_Form Spatial_Function Spatial_Filename Model_SemiMajor Model_SemiMinor Model_PosAng"
    # A row that no source refers to keeps the table from being empty.
    rows = rows or [("none", "", "", "", math.nan, math.nan, math.nan)]
    return Table(rows=rows, names=names.split(), units=[None] * 4 + ["deg"] * 3)


def write_regions(sources: Any, path: PathLike, *, overwrite: bool = False) -> None:
    """Save a source table, or a result's, as DS9 regions: each position, its 95% ellipse, and any size as a circle."""
    lines = ["# Region file format: DS9 version 4.1", "global color=cyan", "icrs"]
    for row in _source_table(sources):
        place = f"{row['ra']:.6f},{row['dec']:.6f}"
        lines.append(f"point({place}) # point=cross text={_quoted(row['name'])}")
        if math.isfinite(row["semi_major_95"]):
            # DS9 measures from west through north.
            angle = (row["position_angle"] + 90) % 180
            lines.append(f"ellipse({place},{row['semi_major_95']:.7f},{row['semi_minor_95']:.7f},{angle:.2f})")
        if row["radius"] > 0:
            lines.append(f"circle({place},{row['radius']:.6f}) # dash=1")
    write_atomically(path, "\n".join([*lines, ""]).encode(), overwrite=overwrite)


def _quoted(name: str) -> str:
    """DS9 has three kinds of quotes and no escapes."""
    for opening, closing in ("{}", '""', "''"):
        if closing not in name:
            return opening + name + closing
    return "{" + name.replace("}", ")") + "}"
