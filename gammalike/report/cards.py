"""Each source's card. Its two small charts are laid out here for SVG, since thousands of figures would take minutes."""

import math
from typing import Any, NamedTuple

import numpy as np
from astropy.table import Table

from gammalike.fitting.table import ellipses_of
from gammalike.measure.flux_points import BRIEF_CONFIDENCE as CONFIDENCE
from gammalike.models.spectra import PowerLaw, Spectrum
from gammalike.report.words import explained
from gammalike.sky.values import Array

__all__ = ["CONFIDENCE", "card", "fitted_band"]

# The plotting area within the chart's 270 × 240 units.
_ACROSS, _UP = (58.0, 248.0), (200.0, 10.0)
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class _Axis(NamedTuple):
    ends: tuple[float, float]
    span: tuple[float, float]
    ticks: dict[str, float]
    logarithmic: bool = False

    @classmethod
    def decades(cls, low: float, high: float, span: tuple[float, float]) -> _Axis:
        powers = range(math.ceil(math.log10(low) - 1e-6), math.floor(math.log10(high) + 1e-6) + 1)
        ticks = {"10" + str(power).translate(_SUPERSCRIPTS): 10.0**power for power in powers[:: len(powers) // 7 + 1]}
        return cls((low, high), span, ticks if len(ticks) > 1 else {f"{end:.3g}": end for end in (low, high)}, True)

    def __call__(self, values: Any) -> Array:
        """Places in the chart, which stop at its edges."""
        values, ends = np.asarray(values, float), np.array(self.ends)
        if self.logarithmic:
            values, ends = np.log(np.maximum(values, 1e-300)), np.log(ends)
        return np.asarray(np.interp(values, ends, self.span).round(1))

    def marks(self) -> list[tuple[str, float]]:
        return [(label, float(self(value))) for label, value in self.ticks.items()]


def card(number: int, row: Any, points: Table, spectrum: Spectrum) -> dict[str, Any]:
    flags = explained(filter(None, row["flags"].split(",")))
    return dict(row) | {
        "number": number,
        "flags": flags,
        "position": _position(row),
        "spectrum": _spectrum(points, fitted_band(row, points, spectrum)),
    }


def _position(row: Any) -> dict[str, Any] | None:
    """In arcminutes, with east to the left."""
    if not math.isfinite(reach := 1.25 * 60 * row["semi_major_95"]):
        return None
    step = max(one for digit in (1, 2, 5) if (one := digit * 10 ** math.floor(math.log10(reach / 1.1))) < reach)
    ticks = {f"{value:g}".replace("-", "−"): value for value in (-step, 0, step)}
    east, north = _Axis((-reach, reach), _ACROSS[::-1], ticks), _Axis((-reach, reach), _UP, ticks)
    outlines = {label: 60 * ellipse.outline(49) for label, ellipse in ellipses_of(row).items()}
    lines = {label: _points(east(x), north(y)) for label, (x, y) in outlines.items()}
    return {"x": east.marks(), "y": north.marks(), "lines": lines}


def fitted_band(row: Any, points: Table, spectrum: Spectrum) -> Table:
    """As `Sed.band`, across the flux points. A row has the errors of a power law alone, and holds any that it lacks."""
    energies = np.geomspace(points["e_min"][0], points["e_max"][-1], 16 if isinstance(spectrum, PowerLaw) else 48)
    logs, dnde = np.log(energies / row["pivot_energy"]), spectrum(energies)
    relative = np.hypot(
        row["flux_density_error"] / max(row["flux_density"], 1e-300), np.nan_to_num(row["index_error"]) * logs
    )
    return Table({"e_ref": energies, "dnde": dnde, "dnde_err": dnde * np.nan_to_num(relative)})


def _spectrum(points: Table, band: Table) -> dict[str, Any] | None:
    low, middle, high, value, below, above, limit, weak = (
        np.asarray(points[name])
        for name in ("e_min", "e_ref", "e_max", "e2dnde", "e2dnde_errn", "e2dnde_errp", "e2dnde_ul", "is_ul")
    )
    if not (seen := (heights := np.where(weak, limit, value)) > 0).any():
        return None
    x, y = (
        _Axis.decades(low[0], high[-1], _ACROSS),
        _Axis.decades(heights[seen].min() / 12, heights[seen].max() * 6, _UP),
    )
    energies, dnde, error = (np.asarray(column) for column in band.columns.values())
    model, factor = energies**2 * dnde, np.exp(np.minimum(error / np.maximum(dnde, 1e-300), 30))
    # The line stops where it leaves the chart.
    shown = (model > y.ends[0]) & (model < y.ends[1])
    places = {
        "left": x(low),
        "x": x(middle),
        "right": x(high),
        "y": y(heights),
        "low": y(value - below),
        "high": y(value + above),
    }
    return {
        "x": x.marks(),
        "y": y.marks(),
        "line": _points(x(energies[shown]), y(model[shown])),
        "band": _points(x(np.r_[energies, energies[::-1]]), y(np.r_[model * factor, (model / factor)[::-1]])),
        "points": [{"is_limit": weak[i]} | {key: one[i] for key, one in places.items()} for i in np.flatnonzero(seen)],
    }


def _points(x: Array, y: Array) -> str:
    return " ".join(f"{across:g},{up:g}" for across, up in zip(x, y, strict=True))
