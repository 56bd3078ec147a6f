"""Localising a source."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import astropy.units as u
import numpy as np
from astropy.coordinates import Angle, SkyCoord
from astropy.table import Table

from gammalike.errors import InputError
from gammalike.fitting.allowance import allowing_for_errors
from gammalike.fitting.best_fit import Fit, fit_with, row_of, with_statistical_ts
from gammalike.fitting.contours import Regions, position_regions
from gammalike.fitting.ellipse import DROP_68, DROP_95, Ellipse
from gammalike.fitting.integrals.columns import BayesColumns
from gammalike.fitting.mapper import peaks, scanner_for, search_grid
from gammalike.fitting.problem import Peak, Problem
from gammalike.fitting.refit import Refitter
from gammalike.fitting.table import SourceTable, ellipse_columns, source_table
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.probe import Null
from gammalike.likelihood.maps.sweep import AMPLITUDE, TS
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.models.model import Model
from gammalike.models.sources import SearchRegion, Source
from gammalike.parallel import serial_blas
from gammalike.sky.directions import axes_at, separation, to_lonlat, to_vector
from gammalike.sky.grid import Grid
from gammalike.sky.values import Array, number, positive
from gammalike.storage import Saved

_MOST_PEAKS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Localization(Saved, kind="localization"):
    """The result of `localize`.

    Attributes
    ----------
    model
        With the source at its best position and everything free refitted.
    ellipse_68, ellipse_95
        Including `systematic`.
    """

    name: str
    model: Model
    ts: float
    ellipse_68: Ellipse
    ellipse_95: Ellipse
    systematic: float
    flags: tuple[str, ...]
    _tabulate: Any = None

    extensions: ClassVar = {"table": "SOURCES"}
    unsaved: ClassVar = ("_tabulate",)

    @cached_property
    def table(self) -> SourceTable:
        """The source's row. Its evidence takes longer than the rest, so it is made on first use."""
        return self._tabulate()

    @property
    def position(self) -> SkyCoord:
        return self.model.source(self.name).position

    @property
    def r68(self) -> Angle:
        """The radius of a circle with the 68% ellipse's area."""
        return Angle(self.ellipse_68.radius, u.deg)

    @property
    def r95(self) -> Angle:
        """The radius of a circle with the 95% ellipse's area."""
        return Angle(self.ellipse_95.radius, u.deg)

    def plot(self, ax: Any = None) -> Any:
        """Draw the ellipses round the best position, with the starting one marked. Returns the axes."""
        from gammalike.plots.position import draw_ellipses

        source = self.model.source(self.name)
        start = source.searched and source.searched.ra is not None and (source.searched.ra, source.searched.dec)
        return draw_ellipses(
            self.name, source.shape.vector, {"68%": self.ellipse_68, "95%": self.ellipse_95}, start or None, ax
        )

    def __repr__(self) -> str:
        position, ellipse = self.position, self.ellipse_95
        kind = f"including a systematic {self.systematic:g}°" if self.systematic else "statistical"
        lines = [
            f"{self.name}: ra {position.ra.deg:.4f}°, dec {position.dec.deg:.4f}°, TS {self.ts:.1f}",
            f"r68 {self.ellipse_68.radius:.4f}°, r95 {ellipse.radius:.4f}° ({kind})",
            f"95% ellipse: {ellipse.semi_major:.4f}° × {ellipse.semi_minor:.4f}°, "
            f"{ellipse.position_angle:.0f}° east of north",
        ]
        return "\n".join(lines + [f"Flag: {flag}" for flag in self.flags])


@serial_blas
def localize(
    data: Dataset,
    model: Model,
    name: str,
    *,
    radius: Any = None,
    systematic: Any = 0.0,
    systematics: bool | None = None,
) -> Localization:
    """A source's best position, with 68% and 95% ellipses from the profile likelihood.

    The source's normalisation and the model's free parameters are refitted at every position.

    Parameters
    ----------
    radius
        How far from its present position to look for the highest peak. By default 0.5°, or more for a wide PSF.
    systematic
        A 95% radius to add to the ellipses in quadrature.
    systematics
        As in `fit`.
    """
    require_data_and_model(data, model)
    design, source = Design(data), model.source(name)
    radius = max(0.5, 2 * image_width(design, source)) if radius is None else positive(radius, "deg", "radius")
    if (systematic := number(systematic, "deg", "systematic")) < 0:
        raise InputError(f"systematic must not be negative, but is {systematic}°.")
    if (
        any(p.link in (f"{name}.ra", f"{name}.dec") for p in model.parameters.values())
        or source.shape.ra.link
        or source.shape.dec.link
    ):
        raise InputError(f"The position of {name!r} is linked to another source's. Free it and use `fit` instead.")

    norm = source.norm_name
    design = Design(data := allowing_for_errors(data, model.freed(norm, f"{name}.position"), systematics))
    fitted = Refitter(design, Problem(data).peak(model.freed(norm)).model)
    optima = position_peaks(fitted, search_grid(data), fitted.model.freed(f"{name}.position"), name, radius)
    result = fit_with(design, optima[0].model)
    refitter = Refitter(design, result.model)
    null = refitter.refit(result.model.without(name))
    ts = refitter.ts_against(null)
    inner, outer, flags = regions_and_flags(refitter, result, name, ts, optima)
    moved = result.model.source(name)
    if separation(moved.shape.vector, source.shape.vector) > radius:
        flags.append("outside_search_region")
    inner, outer = inner.widened(systematic * math.sqrt(DROP_68 / DROP_95)), outer.widened(systematic)
    row = row_of(design, result, name, ts, *flags) | ellipse_columns(inner, outer)

    final, before = result.model.replaced(replace(moved, searched=_widened_search(source, radius))), model.parameters
    after = final.parameters
    restored = {
        key: replace(after[key], free=before[key].free)
        for key in (before[norm].link or norm, f"{name}.ra", f"{name}.dec")
    }
    every_flag = (*result.flags_of(name), *flags)
    final = final.with_parameters(restored)

    @serial_blas
    def tabulate() -> Table:
        rows = [row | BayesColumns(Refitter(design, final, [name])).of(name, null.log_likelihood)]
        return source_table(with_statistical_ts(design, final.freed(norm), rows), data.energy_range)

    return Localization(name, final, ts, inner, outer, systematic, every_flag, tabulate)


def _widened_search(source: Source, radius: float) -> SearchRegion:
    """A region that holds both this search round the source and any earlier one."""
    if (earlier := source.searched) is None and (source.shape.ra.fitted or source.shape.dec.fitted):
        return SearchRegion(indices=source.search_indices(), refit="all")
    if earlier is None:
        return SearchRegion(source.shape.ra.value, source.shape.dec.value, radius, source.search_indices(), "all")
    if earlier.radius is None:
        return replace(earlier, runs=())
    reach = float(separation(to_vector(earlier.ra, earlier.dec), source.shape.vector)) + radius
    return replace(earlier, radius=max(earlier.radius, reach))


def _moved_to(model: Model, name: str, vector: Array) -> Model:
    """With a source as near to `vector` as its limits allow."""
    shape, (ra, dec) = model.source(name).shape, to_lonlat(vector)
    nearest_ra = (ra - shape.ra.value + 180) % 360 - 180 + shape.ra.value
    return model.with_values(
        {f"{name}.ra": np.clip(nearest_ra, *shape.ra.limits), f"{name}.dec": np.clip(dec, *shape.dec.limits)}
    )


def position_peaks(refitter: Refitter, grid: Grid, model: Model, name: str, radius: float) -> list[Peak]:
    """The competing maxima of the likelihood in a source's position, highest first.

    `model` is the refitter's, or differs from it in this source alone, which must be free to move.
    """
    design, settled = refitter.design, model is refitter.model
    source = model.source(name)
    here, pixel = source.shape.vector, grid.pixel_size
    targets = Targets.on(
        design.instrument, grid, grid.centres @ here >= math.cos(math.radians(min(max(radius, pixel), 180)))
    )
    starts = []
    if len(targets.pixels):
        rest = SkyLikelihood(refitter.state.holding_all_but([refitter.model[name]], errors_too=True), Model())
        # The floor lets a source be found where nothing else is predicted.
        null = Null.at(rest, rest.start, floor=1e-9)
        scanner = scanner_for(design.data, targets, source.shape)
        results = scanner.estimate(source.spectrum, null)
        scanner.correct(source.spectrum, null, results, np.isnan(results[:, TS]))
        # Moving off the pixel centre and tuning the spectrum can lift a lower peak above the highest.
        threshold = max(0.7 * np.nanmax(results[:, TS], initial=0) - 10, 0)
        norm = source.norm_name
        low, high = model.parameters[norm].limits
        for peak in peaks(grid, targets.pixels, results[:, TS], threshold)[:_MOST_PEAKS]:
            if separation(targets.vectors[peak], here) < pixel and model.parameters[norm].value > 0:
                starts.append(model)
            else:
                amplitude = min(max(results[peak, AMPLITUDE], low), high)
                starts.append(_moved_to(model, name, targets.vectors[peak]).with_values({norm: amplitude}))
    elif not settled:
        raise InputError(f"There is no data within {radius:.3g}° of {name!r}, so it cannot be localised.")

    found = [Peak(refitter.log_likelihood, model)] if settled else []
    for start in starts or [model]:
        if start is not refitter.model:
            refit = refitter.refit(start)
            found.append(Peak(refit.log_likelihood, refit.model))
    return sorted(found, key=lambda peak: -peak.log_likelihood)


def regions_and_flags(refitter: Refitter, result: Fit, name: str, ts: float, optima: list[Peak]) -> Regions:
    """`position_regions`, flagged if the 95% region has a second part outside its ellipse."""
    regions = position_regions(refitter, result, name, ts)
    axes = axes_at(result.model.source(name).shape.vector)
    for other in optima[1:]:
        rival = 2 * (optima[0].log_likelihood - other.log_likelihood) < DROP_95
        if rival and not regions.outer.contains(*np.degrees(axes[1:] @ other.model.source(name).shape.vector)):
            return regions._replace(flags=[*regions.flags, "multiple_peaks"])
    return regions
