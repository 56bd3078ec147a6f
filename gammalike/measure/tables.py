"""The flux columns that limits, spectra and light curves share, and their units and formats."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from astropy.table import Table

from gammalike.measure.flux_curve import FluxCurve
from gammalike.sky.values import FLUX_UNIT
from gammalike.storage import hdu_table, table_codec

FLUX_COLUMNS = ("flux", "flux_errn", "flux_errp", "flux_ul")
LIMIT_BELOW_TS = 4.0
"""Below it, a point is drawn as its upper limit."""
_UNITS = {"flux": FLUX_UNIT, "e": "MeV", "dnde": f"{FLUX_UNIT} MeV-1", "eflux": f"MeV {FLUX_UNIT}", "radius": "deg"}
_UNITS |= {"e2dnde": f"MeV {FLUX_UNIT}", "met": "s", "mjd": "d", "ra": "deg", "dec": "deg", "exposure": "cm2 s"}


def flux_row(curve: FluxCurve | None, per_photon: float, confidence: float) -> dict[str, Any]:
    """With no curve, nothing was observed."""
    if curve is None:
        return dict.fromkeys((*FLUX_COLUMNS, "npred", "ts"), math.nan) | {"is_ul": False}
    photons = curve.best, *curve.errors, curve.upper_limit(confidence)
    row = {key: per_photon * one for key, one in zip(FLUX_COLUMNS, photons, strict=True)}
    return row | {"npred": curve.best, "ts": curve.ts, "is_ul": curve.ts < LIMIT_BELOW_TS}


def styled(columns: Sequence[Mapping[str, Any]] | Mapping[str, Any] | Table) -> Table:
    """A table whose columns take their units and display formats from the first word of their names."""
    table = Table(columns)
    for name, column in table.columns.items():
        word = name.removeprefix("ref_").split("_")[0]
        column.unit = _UNITS.get(word)
        if column.dtype.kind == "f":
            digits = {"met": ".0f", "mjd": ".4f", "e": ".6g", "ts": ".1f", "sigma": ".2f", "ra": ".4f", "dec": ".4f"}
            column.format = f"{{:{digits.get(word, '.3e' if 'cm' in _UNITS.get(word, '') else '.4g')}}}"
    return table


StyledTable = Annotated[Table, table_codec(lambda hdu: styled(hdu_table(hdu)))]
