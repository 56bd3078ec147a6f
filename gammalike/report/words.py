"""Numbers and flags as a report's reader sees them."""

import math
import sys
from collections.abc import Iterable

_FLAGS = {
    "zero_flux": "the best flux is zero",
    "at_limit": "this parameter ended on its limit, so it has no error",
    "degenerate": "the data do not determine this parameter, and the fit is not valid",
    "unconstrained": "this parameter's error spans most of its range",
    "not_converged": "the fit did not reach its maximum",
    "position_unbounded": "the data do not close the 95% region",
    "not_elliptical": "the true 95% contour is far from this ellipse in some direction",
    "multiple_peaks": "another position outside the ellipse fits nearly as well",
    "outside_search_region": "the best position lies beyond the searched region",
    "extended": "a disk fits it better than a point",
    "p_extrapolated": "it is stronger than any simulation, so the global p-value is extrapolated",
    "p_upper_limit": "no simulation came this high, so the global p-value is an upper limit",
    "extrapolated": "this diffuse model was continued beyond the energies of its file",
    "psf_types_unused": "all photons were given one PSF, which costs sensitivity",
    "negative_peaks": "there are more deficits than noise explains, so some of the sources may be false too",
    "not_measured": "it is in the model but not in the table, since it lies off the field or its fit is degenerate",
    "search_unfinished": "peaks remained when the search stopped",
}


def explained(flags: Iterable[str]) -> dict[str, str]:
    """Each flag, which may follow the name of a source or a parameter, with its meaning."""
    return {flag: next((text for ending, text in _FLAGS.items() if flag.endswith(ending)), "") for flag in flags}


def shown(value: float, form: str) -> str:
    if math.isnan(value):
        return "–"
    # A p-value stays at the smallest float once it is below that.
    if value == sys.float_info.min:
        return "< 1e−307"
    return "∞" if value == math.inf else format(value, form).replace("-", "−")
