"""The cuts that a file's header records in its DSS keywords, and its good times."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.errors import InputError
from gammalike.lat.selection import CLASSES, Selection
from gammalike.lat.times import Intervals
from gammalike.storage import open_fits

PHOTON_FILE = "a LAT photon file"
# Ranges that remove no photon. The LAT sees none beyond an inclination of 80°.
_WHOLE = {
    "THETA": (0, 80),
    "PULSE_PHASE": (0, 1),
    "CONVERSION_TYPE": (0, 1),
    **dict.fromkeys(("RA", "L", "PHI", "EARTH_AZIMUTH_ANGLE"), (0, 360)),
    **dict.fromkeys(("DEC", "B"), (-90, 90)),
}


def recorded_cuts(path: Path, expected: str = PHOTON_FILE) -> list[Selection]:
    """One for each cut that a photon file, or a product of one, has had. Times are left to `good_times`.

    A cut that the exposure cannot follow is refused.
    """
    with open_fits(path, expected, streaming=True) as hdus:
        header = hdus["EVENTS"].header if expected == PHOTON_FILE else _cuts_header(hdus)
        release = str(header.get("PASS_VER", "NONE")).strip().upper()
        if release.startswith(("P6", "P7")):
            raise InputError(f"these photons are from {release}, and only Pass 8 is supported. Download them again.")
        if "NBRBINS" in header:
            # gtltcube takes no cut from the photons but their times.
            zeniths = f"{header.get('ZENMIN', 0)}:{header.get('ZENMAX', 180)}"
            cut = _cut("ZENITH_ANGLE", zeniths)
            # fermipy's own cubes, whose frame it calls CEL, say 180° whatever cut they were made with.
            return [] if header.get("COORDSYS") == "CEL" and cut.zmax == 180 else [cut]
        cuts = [_cut(kind, value) for kind, value in _keywords(header) if kind not in ("TIME", "IRF_VERSION")]
        return [Selection(release=release[:4]), *cuts] if release.startswith("P8R") else cuts


def recorded_response(path: Path, expected: str) -> tuple[Selection, str | None]:
    """The photons that a product's IRF_VERSION is for, and the kind of event type if it names one."""
    with open_fits(path, expected, streaming=True) as hdus:
        version = dict(_keywords(_cuts_header(hdus))).get("IRF_VERSION", "")
    if not (parts := re.match(r"(P\d\w*?)_([A-Z0-9]+)_V\d+(?: *\((\w+)\))?", version)):
        return Selection(), None
    evclass = next((mask for mask, name in CLASSES.items() if name == parts[2]), None)
    return Selection(evclass=evclass, release=parts[1]), parts[3]


def _cuts_header(hdus: Any) -> Any:
    telling = (hdu.header for hdu in hdus if hdu.name == "EVENTS" or "NDSKEYS" in hdu.header or "NBRBINS" in hdu.header)
    return next(telling, hdus[0].header)


def _keywords(header: Any) -> Iterator[tuple[str, str]]:
    for key in header["DSTYP*"]:
        yield str(header[key]).upper().replace(" ", ""), str(header.get(f"DSVAL{key[5:]}", "")).upper().strip()


def _ranges(value: str) -> list[tuple[float, float]]:
    """From `low:high`, where an end may be empty, or one value, or several of those between commas."""
    pairs = [[end.strip() for end in part.split(":")] for part in value.split(",")]
    return [(float(ends[0] or -math.inf), float(ends[-1] or math.inf)) for ends in pairs]


def _cut(kind: str, value: str) -> Selection:
    refusal = InputError(
        f"its header records the cut {kind:.60} = {value:.60}, which gammalike cannot apply to the exposure. "
        "Make the file again without that cut."
    )
    if mask := re.match(r"BIT_MASK\(EVENT_(CLASS|TYPE),(\d+)(?:,(P8R\d))?", kind):
        if value == "0:0":
            raise refusal
        return Selection(**{f"ev{mask[1].lower()}": int(mask[2])}, release=mask[3])  # type: ignore[arg-type]
    if kind == "POS(RA,DEC)" and value.startswith("CIRCLE"):
        ra, dec, radius = map(float, value[7:].rstrip(") ").split(","))
        return Selection(cone=(ra, dec, radius) if radius < 180 else None)
    if kind not in (*_WHOLE, "ENERGY", "ZENITH_ANGLE") or "," in value:
        raise refusal
    ((low, high),) = _ranges(value)
    if kind in _WHOLE and low <= _WHOLE[kind][0] and high >= _WHOLE[kind][1]:
        return Selection()
    if kind == "ENERGY":
        return Selection(emin=low if low > 0 else None, emax=high if 0 < high < math.inf else None)
    if kind == "ZENITH_ANGLE" and low <= 0:
        return Selection(zmax=min(high or 180, 180))
    if kind == "PULSE_PHASE":
        return Selection(phases=(max(low, 0), min(high, 1)))
    if kind == "CONVERSION_TYPE":
        return Selection(evtype=2 if low > 0 else 1)
    raise refusal


def good_times(hdus: Any) -> Intervals:
    """Those of the table GTI, within the ranges of time that the header records."""
    ranges = [value for kind, value in _keywords(_cuts_header(hdus)) if kind == "TIME" and value != "TABLE"]
    table = hdus["GTI"].data
    if not np.isfinite([table["START"], table["STOP"]]).all():
        raise InputError("its table GTI holds a time that is not a number.")
    good = Intervals.of(table["START"], table["STOP"])
    for value in ranges:
        starts, stops = np.transpose(_ranges(value))
        # To gtselect, an end at 0 is no end.
        good = good.intersection(Intervals.of(starts, np.where(stops == 0, np.inf, stops)))
    return good


def read_good_times(path: Path, expected: str) -> Intervals | None:
    with open_fits(path, expected, streaming=True) as hdus:
        return good_times(hdus) if "GTI" in hdus and hdus["GTI"].header["NAXIS2"] else None
