"""Source tables in the forms that other tools read."""

import math
from typing import Any

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError
from gammalike.fitting.table import COLUMNS
from gammalike.significance.sigma import log_half_chi2_tail, to_sigma
from gammalike.storage import PathLike, write_atomically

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
    renamed.replace_column("SpectrumType", np.where(np.isfinite(table["pivot_energy"]), "PowerLaw", ""))
    renamed["PL_Index"][np.isnan(table["pivot_energy"])] = renamed["Unc_PL_Index"][np.isnan(table["pivot_energy"])] = (
        math.nan
    )
    return renamed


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
