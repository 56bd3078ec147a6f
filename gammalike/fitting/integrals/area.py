"""A source's likelihood integrated over its flux, its spectrum and a part of the sky."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.integrals import cubature
from gammalike.fitting.integrals.importance import integrate_adaptively
from gammalike.fitting.integrals.marginal import BELOW, BEST_FLUX, HEIGHT, WHOLE
from gammalike.fitting.integrals.trials import Best, Trials, shapes_at
from gammalike.likelihood.flux.integral import LOG_FLUX, LOG_MASS, LOG_RATIO, WIDTH
from gammalike.likelihood.poisson import image_width
from gammalike.models.position_priors import AreaPrior
from gammalike.models.priors import Prior
from gammalike.sky.directions import separation
from gammalike.sky.values import Array

MOST_DIMENSIONS = 4
"""Besides the flux."""
# In widths of the source's image: the largest side of a first cell.
_CELL = 2.8
# The ln(L / L₀) of a peak that outweighs its surroundings.
_STRONG = 50.0
# Points for a posterior, times the largest share that a cell of it may have.
_POSTERIOR_POINTS = 10
_MOST_CELLS = 40_000
_MOST_POINTS = 150_000
# In ln L: the part of a peak that holds all of an integral.
_TOP = 20.0


class Precision(NamedTuple):
    tolerance: float
    largest: float = 1.0
    """See `cubature.integrate`."""
    fineness: float = 1.0
    """See `FluxRule`."""
    at_peak: bool = False
    """Whether the source is known to lie on the highest peak, so that a few points round it will do."""


class Cloud(NamedTuple):
    """Weighted points that stand for a posterior. Each has a box in the coordinates, the last of which is ln flux."""

    corners: Array
    widths: Array
    log_ratios: Array
    log_masses: Array


class AreaIntegral:
    """Its coordinates are those of the source's priors, and then those of any blended neighbours.

    With a finite level in the rule the neighbours stay linear, since each point must be a ratio to the same null.
    """

    def __init__(self, trials: Trials, precision: Precision, allowed: Callable[[Array], Array] | None = None) -> None:
        """Directions that are not `allowed` are left out, and the prior is not scaled up for them."""
        self.trials, self.rule, self.allowed, self._precision = trials, trials.rule, allowed, precision
        priors = trials.priors
        assert isinstance(priors.position, AreaPrior | None)
        self.area = priors.position
        sampled = precision.at_peak and priors.dimensions and (not self.area or min(self.area.half_widths))
        best = trials.fit(priors.source, priors.shape, moves=bool(sampled and self.area))
        if not sampled and self.area and min(self.area.half_widths) and (peak := self._lone_peak(best)):
            sampled, best = True, peak
        elif not sampled:
            best = self._by_quadrature(best)
        self.blended = trials.blends_with(best)
        if sampled or (self.blended and self.rule.level == -math.inf):
            self._by_sampling(best)
        self.best, self.source = best, best.model.source(trials.name)
        self.height = float(self.nodes.values[:, HEIGHT].max())
        # An exact fit at the best point measures what the approximations cost, and takes it out.
        self._miss = trials.shortfall(best) if self.height > 2 else 0.0
        self.nodes.values[:, WHOLE] += self.rule.power * self._correction(self.nodes.values[:, HEIGHT])

    def _first_cells(self, best: Best) -> list[Array]:
        width = image_width(self.trials.design, best.model.source(self.trials.name))
        cells = np.ceil(2 * np.array(self.area.half_widths if self.area else ()) / width / _CELL).clip(1).astype(int)
        if cells.prod() > _MOST_CELLS:
            raise InputError(f"The position's prior ({self.area}) is too large beside the PSF. Use a FieldPrior.")
        return [
            *(np.linspace(-1, 1, count + 1) for count in cells),
            *map(_first_edges, self.trials.priors.shape.values()),
        ]

    def _lone_peak(self, best: Best) -> Best | None:
        """The fit of a strong peak that has no rival, for which points round it do better than ever smaller cells."""
        trials, area = self.trials, self.area
        if area is None or self.allowed or trials.gain(best) < _STRONG / 10:
            return None
        peak = trials.fit(best.model.source(trials.name), trials.priors.shape, moves=True)
        source = peak.model.source(trials.name)
        if (
            trials.gain(peak) < _STRONG
            or separation(area.vectors(*area.coordinates(source.shape.vector)), source.shape.vector) > 1e-6
        ):
            return None
        trials.expand_about(peak)
        nodes = cubature.integrate(self._integrand, self._first_cells(best), [1.0], 0)
        away = separation(trials.priors.places(nodes.points)[0], source.shape.vector) > 2 * image_width(
            trials.design, source
        )
        return None if (nodes.values[away, HEIGHT] > trials.gain(peak) / 2).any() else peak

    def _by_quadrature(self, best: Best) -> Best:
        """The rest is made linear again if the highest point turns out to lie elsewhere."""
        trials, precision, edges = self.trials, self._precision, self._first_cells(best)
        tolerances = [precision.tolerance, 0.1] if math.isfinite(self.rule.level) else [precision.tolerance]
        for _ in range(3):
            trials.expand_about(best)
            self.nodes = cubature.integrate(self._integrand, edges, tolerances, _MOST_POINTS, precision.largest)
            if not self.area:
                break
            top = int(np.argmax(self.nodes.values[:, HEIGHT]))
            shapes = shapes_at([trials.priors], self.nodes.points[top : top + 1])[0][0]
            start = trials.source_at(shapes, self.nodes.values[top, BEST_FLUX])
            best, height = trials.fit(start), self.nodes.values[top, HEIGHT]
            if abs(trials.gain(best) - height) < 0.05 or height < 2:
                return trials.fit(start, trials.priors.shape)
        return best

    def _by_sampling(self, best: Best) -> None:
        trials, (tolerance, largest, _, _) = self.trials, self._precision
        blended = self.blended if self.rule.level == -math.inf else []
        sources = [trials.priors, *blended]
        source = best.model.source(trials.name)
        if self.area and not source.shape.ra.free:
            best = trials.fit(source, trials.priors.shape, moves=True)
        trials.expand_about(best, blended, tolerance)
        peaks = [best.proposal(sources)]
        if blended:
            # In a blend the neighbour may also keep the shape that it has without the source.
            faint = peaks[0]._replace(
                middle=np.r_[peaks[0].middle[: sources[0].dimensions], trials.null.proposal(blended).middle]
            )
            peaks.append(faint)
        self.nodes = integrate_adaptively(
            self._integrand, sources, peaks, tolerance, round(_POSTERIOR_POINTS / largest) if largest < 1 else 0
        )

    def _correction(self, heights: Array) -> Array:
        return np.asarray(self._miss * np.clip(heights / max(self.height, 2), 0, 1))

    def _integrand(self, points: Array) -> Array:
        shapes, log_prior = shapes_at([self.trials.priors, *self.trials.blended], points)
        if self.allowed:
            log_prior[~self.allowed(shapes[0].vectors)] = -math.inf
        results = self.trials.integrate(shapes, self.rule)[0]
        results[:, [WHOLE, BELOW]] += log_prior[:, None]
        results[log_prior == -math.inf, HEIGHT] = -math.inf
        return results

    @property
    def log_whole(self) -> float:
        return self.nodes.log_integral(WHOLE)

    @property
    def log_below(self) -> float:
        return self.nodes.log_integral(BELOW)

    @property
    def error(self) -> float:
        """Of `log_whole`."""
        # The miss is taken out in proportion to height, and only the top of a high peak counts.
        miss = 0.1 * self._miss * min(_TOP / max(self.height, 1), 1)
        return math.hypot(self.nodes.errors[WHOLE], self.trials.null_error, 0.01, miss)

    def cloud(self) -> Cloud:
        masses, own = self.nodes.log_masses(WHOLE), self.trials.priors.dimensions
        chosen = np.flatnonzero(masses > self.log_whole - 20 + math.log(len(masses)) / 2)
        rule = self.rule._replace(fineness=self._precision.fineness, level=-math.inf, depth=9.0)
        shapes = shapes_at([self.trials.priors, *self.trials.blended], self.nodes.points[chosen])[0]
        results, nodes, owners = self.trials.integrate(shapes, rule, with_nodes=True)
        rows = chosen[owners]
        return Cloud(
            np.column_stack([self.nodes.corners[rows, :own], nodes[:, LOG_FLUX] - nodes[:, WIDTH] / 2]),
            np.column_stack([self.nodes.widths[rows, :own], nodes[:, WIDTH]]),
            nodes[:, LOG_RATIO] + self._correction(nodes[:, LOG_RATIO]),
            nodes[:, LOG_MASS] + masses[rows] - results[owners, WHOLE],
        )


def _first_edges(prior: Prior) -> Array:
    """The prior's two halves, and any long tail apart."""
    low, first, middle, last, high = prior.coordinate([prior.low, *prior.quantile([0.005, 0.5, 0.995]), prior.high])
    reach = (last - first) / 4
    before = [first] if first - low > reach else []
    after = [last] if high - last > reach else []
    return np.array([low, *before, middle, *after, high])
