"""Whether a source is extended, and how large it is."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from astropy.coordinates import Angle, SkyCoord
from scipy.special import ndtri

from gammalike.errors import InputError, unknown
from gammalike.fitting.allowance import allowing_for_errors, wanted
from gammalike.fitting.best_fit import fit_with
from gammalike.fitting.mapper import search_grid
from gammalike.fitting.position import position_peaks
from gammalike.fitting.problem import Peak, Problem
from gammalike.fitting.profile import Profiler
from gammalike.fitting.refit import Refit, Refitter
from gammalike.fitting.sizes import (
    SHAPES,
    SMALLEST,
    between_scanned,
    fit_size,
    largest_size,
    promising,
    scan_sizes,
    size_of,
    spread,
)
from gammalike.fitting.systematics import with_image_error
from gammalike.fitting.table import describe
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import image_width
from gammalike.likelihood.prediction import generator, require_data_and_model
from gammalike.measure.curvature import SIMULATIONS
from gammalike.measure.tables import StyledTable, styled
from gammalike.measure.target import DETECTED, Target, check_confidence, fitted
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import PER_R68, Extended, Point
from gammalike.parallel import serial_blas
from gammalike.significance.calibrating import MAX_SIMULATIONS
from gammalike.significance.comparison import likelihood_ratio_test
from gammalike.significance.result import Significance
from gammalike.sky.directions import axes_at, separation, to_lonlat
from gammalike.sky.values import Array, count, positive
from gammalike.storage import Saved


@dataclass(frozen=True, eq=False, repr=False)
class Extension(Saved, kind="extension"):
    """The result of `extension`. The interval, the two points and the significance are computed when first used.

    Attributes
    ----------
    ts_extension
        Twice the gain in ln L over a point source, each at its own best position.
    model
        Fitted, with the source extended.
    """

    name: str
    shape: str
    ts_extension: float
    confidence: float
    model: Model
    _study: Any = None

    extensions: ClassVar = {"table": "EXTENSION", "profile": "PROFILE", "significance": ""}
    unsaved: ClassVar = ("_study",)

    @property
    def radius(self) -> Angle:
        """The disk's radius, or the Gaussian's sigma."""
        return Angle(size_of(self.model.source(self.name)), "deg")

    @property
    def position(self) -> SkyCoord:
        return self.model.source(self.name).position

    @cached_property
    def table(self) -> StyledTable:
        """One row: the fit, the size's 68% errors and upper limit, and the comparison with two point sources."""
        return styled([self._study.row(self.confidence) | {"ts_extension": self.ts_extension}])

    @cached_property
    def profile(self) -> StyledTable:
        """The fall `delta_ts` of the profile likelihood at each `radius`."""
        return styled(self._study.profile())

    @cached_property
    def significance(self) -> Significance:
        """The chance that a point source gives so high a `ts_extension`."""
        return self._study.significance(self.ts_extension)

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(filter(None, self.table["flags"][0].split(",")))

    def plot(self, ax: Any = None) -> Any:
        """Draw the profile likelihood of the size, with its upper limit marked. Returns the axes."""
        from gammalike.plots.measurements import draw_limit

        title, label = f"{self.name}: TS of extension {self.ts_extension:.1f}", f"{self._size_name.capitalize()} (deg)"
        return draw_limit(title, label, self.profile, self.table["radius_ul"][0], ax)

    @property
    def _size_name(self) -> str:
        return f"{self.shape} {list(SHAPES[self.shape].rules)[-1]}"

    def __repr__(self) -> str:
        row = self.table[0]
        return "\n".join(
            [
                f"{self.name}: {self._size_name} {row['radius']:.4f}° −{row['radius_errn']:.4f}° "
                f"+{row['radius_errp']:.4f}°, "
                f"below {row['radius_ul']:.4f}° at {100 * self.confidence:g}%",
                f"At ra {row['ra']:.4f}°, dec {row['dec']:.4f}°, with flux {row['flux']:.3e} and TS {row['ts']:.1f}",
                f"Against one point source: {self.significance}",
                f"Two point sources gain {row['ts_two_points']:.1f} in TS; "
                f"their AIC less the {self.shape}'s is {row['aic_difference']:.1f}",
                *(f"Flag: {flag}" for flag in self.flags),
            ]
        )


@serial_blas
def extension(
    data: Dataset,
    model: Model,
    name: str,
    *,
    shape: str = "disk",
    max_radius: Any = None,
    confidence: float = 0.95,
    simulations: int = SIMULATIONS,
    seed: int | None = None,
    systematics: bool | None = None,
) -> Extension:
    """Fit a source as a point and as a "disk" or "gaussian", with its position and the model's free parameters.

    Parameters
    ----------
    max_radius
        The largest radius or sigma. By default one that holds 68% within 2°, or within a third of the field's width.
    confidence
        Of the upper limit on the size.
    simulations, seed
        For the significance, where it needs them; see `compare`.
    systematics
        As in `fit`.
    """
    require_data_and_model(data, model)
    if not isinstance(shape, str) or (shape := shape.lower()) not in SHAPES:
        raise unknown("shape", shape, SHAPES)
    design, given, kind, confidence = Design(data), model.source(name), SHAPES[shape], check_confidence(confidence)
    if given.shape.ra.link or any(one.link in (f"{name}.ra", f"{name}.dec") for one in model.parameters.values()):
        raise InputError(f"The position of {name!r} is linked to another source's, so its size cannot be tested.")
    point = replace(given, shape=Point(*(replace(one, free=True) for one in (given.shape.ra, given.shape.dec))))
    largest = largest_size(design, point, kind) if max_radius is None else positive(max_radius, "deg", "max_radius")
    if not SMALLEST < largest <= 30:
        raise InputError(f"max_radius must be from {SMALLEST}° to 30°, not {max_radius}.")
    settings = count(simulations, "simulations", MAX_SIMULATIONS), generator(seed)

    def study_in(design: Design, model: Model) -> _Study:
        return _Study(fitted(design, model, name), given.shape.vector, kind, largest, *settings)

    study = study_in(design, model.replaced(point))
    if wanted(data, systematics):
        # The backgrounds' error is learnt with the source extended, or its extension would pass for one.
        best, keys = study.best.model, study.best.model.source(name).shape.parameters
        corrected = allowing_for_errors(data, best.frozen(*(f"{name}.{key}" for key in keys)), True)
        if (corrected := with_image_error(corrected, study.point.model, name)).correction:
            study = study_in(Design(corrected), study.point.model)
    return Extension(name, shape, study.ts_extension, confidence, study.best.model, study)


class _Study:
    def __init__(
        self, point: Target, given: Array, kind: type[Extended], largest: float, simulations: int, random: Any
    ) -> None:
        design, name = self.design, self.name = point.design, point.source.name
        self._kind, self._largest, self._simulations, self._random = kind, largest, simulations, random
        self.point = refitter = point.refitter
        scan = scan_sizes(refitter, name, kind, largest)
        starts = between_scanned(*scan, promising(*scan))
        self.best: Peak | Refit = fit_size(refitter, point.model, name, kind, starts, largest)
        source = self.best.model.source(name)
        if size_of(source) > image_width(design, point.source):
            # Within a wide source a point has many peaks, and the test is against the highest.
            centred = point.model.with_values({f"{name}.{key}": source.parameters[key].value for key in ("ra", "dec")})
            reach = 1.3 * size_of(source) / PER_R68[kind]
            rival = position_peaks(refitter, search_grid(design.data), centred, name, reach)[0]
            self.point = Refitter(design, rival.model) if rival.log_likelihood > refitter.log_likelihood else refitter
        if self.best.log_likelihood < self.point.log_likelihood + 1e-3:
            narrow = self.point.model.replaced(spread(self.point.model.source(name), kind, SMALLEST, largest))
            self.best = Peak(self.point.log_likelihood, narrow)
        found = self.best.model.source(name)
        reach = 2 * image_width(design, self.point.model.source(name)) + 1.5 * size_of(found)
        self._moved = separation(found.shape.vector, given) > reach
        self.ts_extension = 2 * (self.best.log_likelihood - self.point.log_likelihood)

    @cached_property
    def _local(self) -> Model:
        source = self.best.model.source(self.name)
        return Target(Refitter(self.design, self.best.model), source, math.nan).local_model()

    @cached_property
    def _profiler(self) -> Profiler:
        key, size = f"{self.name}.{list(self._kind.rules)[-1]}", self._local.source(self.name).shape
        # The error only sets the first step of the search for each crossing.
        step = 0.2 * image_width(self.design, self._local.source(self.name))
        start = self._local.with_parameters({key: replace(list(size.parameters.values())[-1], error=step)})
        return Profiler(self.design.data, start, self.best.log_likelihood, key)

    @serial_blas
    def row(self, confidence: float) -> dict[str, Any]:
        model, size, crossing = self.best.model, size_of(self.best.model.source(self.name)), self._profiler.crossing
        result, refitter = fit_with(self.design, self._local), Refitter(self.design, model)
        described = describe(self.design, result.model, self.name, result.model.free_parameters, result.covariance)
        row = {
            key: described.get(key, math.nan) for key in ("name", "ra", "dec", "flux", "flux_error", "index", "npred")
        }
        row["ts"] = refitter.ts_against(refitter.refit(model.without(self.name)))
        low, high, limit = crossing(1, -1), crossing(1, 1), crossing(float(ndtri(confidence)), 1)
        high, limit = (math.inf if one >= self._largest else one for one in (high, limit))
        row |= {"radius": size, "radius_errn": size - low, "radius_errp": high - size, "radius_ul": limit}
        row["ts_two_points"], extra = self._two_points()
        row["aic_difference"] = self.ts_extension - row["ts_two_points"] + 2 * (extra - 1)
        flags = {
            "size_unbounded": limit >= self._largest,
            "two_points_preferred": row["aic_difference"] < 0,
            "position_moved": self._moved,
            "not_detected": row["ts"] < DETECTED,
            "not_converged": "not_converged" in result.flags,
        }
        return row | {"flags": ",".join(flag for flag, raised in flags.items() if raised)}

    def _two_points(self) -> tuple[float, int]:
        """Their gain in TS over one, and how many more parameters they have."""
        single, extended = self.point.model.source(self.name), self.best.model.source(self.name)
        norm = next(iter(single.parameters))
        reach = math.radians(max(0.8 * size_of(extended) / PER_R68[self._kind], 0.5 * image_width(self.design, single)))
        own = {key: replace(one, link=None) for key, one in single.spectrum.parameters.items()}
        half = single.with_parameters(own | {norm: Parameter(single.parameters[norm].value / 2, min=0.0)})
        centre, east, north = axes_at(extended.shape.vector)
        gains, other = [0.0], self.name + "+" * max(map(len, self.point.model.names))

        def at(vector: Any, name: str) -> Any:
            return replace(half, name=name, shape=Point(*(Parameter(float(angle)) for angle in to_lonlat(vector))))

        for angle in np.arange(6) * math.pi / 3:
            step = reach * (math.cos(angle) * east + math.sin(angle) * north)
            # The pair straddles the centre, or the second joins the best single point.
            first = at(centre - step if angle < 3 else single.shape.vector, self.name)
            pair = self.point.model.replaced(first).with_sources(at(centre + step, other))
            gains.append(2 * (self.point.refit(pair).log_likelihood - self.point.log_likelihood))
        return max(gains), sum(one.free for one in half.parameters.values())

    @serial_blas
    def profile(self) -> dict[str, Any]:
        sizes = np.linspace(self._profiler.crossing(3, -1), self._profiler.crossing(3, 1), 21)
        return {"radius": sizes, "delta_ts": [self._profiler.delta_ts(size) for size in sizes]}

    @serial_blas
    def significance(self, ts: float) -> Significance:
        if not ts:
            return Significance(0.0, 0.0, 0.0, "chernoff", "No size fits better than a point.", "local")
        null, extended = self._local.replaced(self.point.model.source(self.name)), self._local
        return likelihood_ratio_test(
            Problem(self.design.data), null, extended, "auto", 0.1, self._simulations, self._random
        )
