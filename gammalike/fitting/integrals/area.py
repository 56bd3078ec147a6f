"""A source's likelihood integrated over its flux, its spectrum and a part of the sky."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.integrals import cubature
from gammalike.fitting.integrals.importance import integrate_peak
from gammalike.fitting.integrals.trials import Trials
from gammalike.likelihood.flux.integral import LOG_FLUX, LOG_MASS, LOG_RATIO, WIDTH, FluxRule
from gammalike.likelihood.flux.patch import BELOW, BEST_FLUX, HEIGHT, WHOLE
from gammalike.models.position_priors import AreaPrior
from gammalike.models.priors import Prior
from gammalike.sky.values import Array

MOST_DIMENSIONS = 4
"""Besides the flux."""
# In widths of the source's image: the largest side of a patch, and of a first cell.
_PATCH, _CELL = 7.0, 2.8
# The ln(L / L₀) above which a peak outweighs its surroundings.
_LEAST_PEAK = 10.0
_MOST_CELLS = 40_000
_MOST_POINTS = 150_000


class Precision(NamedTuple):
    tolerance: float
    largest: float = 1.0
    """See `cubature.integrate`."""
    fineness: float = 1.0
    """See `FluxRule`."""
    at_peak: bool = False
    """Whether the source is known to lie on the highest peak, which allows a shortcut."""


class Cloud(NamedTuple):
    """Weighted points that stand for a posterior. Each has a box in the coordinates, the last of which is ln flux."""

    corners: Array
    widths: Array
    log_ratios: Array
    log_masses: Array


class AreaIntegral:
    """Its coordinates are u and v of any `area`, then those of the `shape` priors."""

    def __init__(
        self,
        trials: Trials,
        area: AreaPrior | None,
        rule: FluxRule,
        precision: Precision,
        allowed: Callable[[Array], Array] | None = None,
    ) -> None:
        """Directions that are not `allowed` are left out, and the prior is not scaled up for them."""
        self.trials, self.area, self.rule, self.allowed, self._precision = trials, area, rule, allowed, precision
        for again in (False, True, True):
            self._split_area()
            tolerances = [precision.tolerance, 0.1][: 1 + math.isfinite(rule.level)]
            edges = [np.linspace(-1, 1, count + 1) for count in self._cells]
            edges += map(_first_edges, trials.priors.shape.values())
            self.nodes = self._round_peak(edges) or cubature.integrate(
                self._integrand, edges, tolerances, _MOST_POINTS, precision.largest
            )
            # An exact fit at the best point measures what the approximations cost, and takes it out.
            best = int(np.argmax(self.nodes.values[:, HEIGHT]))
            vectors, values = self.places(self.nodes.points[best : best + 1])
            self.height = float(self.nodes.values[best, HEIGHT])
            self.summit = trials.fit(trials.source_at(vectors[0], values[0], self.nodes.values[best, BEST_FLUX]))
            self._miss = self.summit.gain - self.height if self.height > 2 else 0.0
            small = abs(self._miss) < 0.1 + 0.02 * math.sqrt(max(self.height, 0))
            if small or not (self.summit.gain > trials.summit.gain + 2 or (trials.about_null and not again)):
                break
            trials.expand_about(self.summit, closely=True)
        self.nodes.values[:, WHOLE] += rule.power * self._correction(self.nodes.values[:, HEIGHT])

    def _round_peak(self, edges: list[Array]) -> cubature.Nodes | None:
        summit, shape = self.trials.summit, self.trials.priors.shape
        if not (self._precision.at_peak and self.area and min(self.area.half_widths) and summit.gain > _LEAST_PEAK):
            return None
        fitted = [prior.coordinate(summit.source.parameters[key].value) for key, prior in shape.items()]
        quartiles = [prior.coordinate(prior.quantile([0.25, 0.5, 0.75])) for prior in shape.values()]
        plain = np.array([[0, 0.45]] * 2 + [[middle, 0.7 * (high - low)] for low, middle, high in quartiles]).T
        steps = np.r_[self.trials.width / np.array(self.area.half_widths), 1.5 * plain[1, 2:]] / math.sqrt(summit.gain)
        bounds = np.array([axis[[0, -1]] for axis in edges]).T
        peak = np.clip(
            np.r_[self.area.coordinates(summit.source.shape.vector), fitted], *(bounds + 1.5 * np.outer([1, -1], steps))
        )
        return integrate_peak(self._integrand, bounds, peak, steps, plain)

    def _correction(self, heights: Array) -> Array:
        return np.asarray(self._miss * np.clip(heights / max(self.height, 2), 0, 1))

    def _split_area(self) -> None:
        sides = 2 * np.array(self.area.half_widths if self.area else ()) / self.trials.width
        self._patches = np.maximum(np.ceil(sides / _PATCH), 1).astype(int)
        self._cells = self._patches * np.maximum(np.ceil(sides / self._patches / _CELL), 1).astype(int)
        if self._cells.prod() > _MOST_CELLS:
            raise InputError(f"The position's prior ({self.area}) is too large beside the PSF. Use a FieldPrior.")

    def places(self, points: Array) -> tuple[Array, Array]:
        """The directions at these coordinates, and the values of the other parameters."""
        priors = self.trials.priors
        values = np.array(
            [prior.value(z) for prior, z in zip(priors.shape.values(), points.T[len(self._cells) :], strict=False)]
        )
        vectors = (
            self.area.vectors(*points.T[:2]) if self.area else np.tile(priors.source.shape.vector, (len(points), 1))
        )
        return vectors, values.reshape(-1, len(points)).T

    def _trial(self, points: Array, rule: FluxRule, with_nodes: bool = False) -> tuple[Array, Array, Array, Array]:
        """`Trials.integrate`, and last the logarithm of the prior."""
        vectors, values = self.places(points)
        shape = zip(self.trials.priors.shape.values(), points.T[len(self._cells) :], strict=True)
        log_prior = sum((prior.log_measure(z) for prior, z in shape), np.zeros(len(points)))
        patches = np.column_stack([vectors, np.zeros(len(points))])
        if self.area:
            middles = (np.floor((points[:, :2] + 1) / 2 * self._patches) + 0.5) * 2 / self._patches - 1
            # A disk's patches are not square.
            half_width = max(np.divide(self.area.half_widths, self._patches)) * (1.2 if self._patches.max() > 1 else 1)
            patches = np.column_stack([self.area.vectors(*middles.T), np.full(len(points), half_width)])
            log_prior += self.area.log_density(*points.T[:2])
        if self.allowed:
            log_prior[~self.allowed(vectors)] = -math.inf
        return *self.trials.integrate(vectors, values, patches, rule, with_nodes=with_nodes), log_prior

    def _integrand(self, points: Array) -> Array:
        results, _, _, log_prior = self._trial(points, self.rule)
        results[:, [WHOLE, BELOW]] += log_prior[:, None]
        results[log_prior == -math.inf, HEIGHT] = -math.inf
        return results

    @property
    def log_whole(self) -> float:
        return self.nodes.log_integral(WHOLE)

    @property
    def log_below(self) -> float:
        return self.nodes.log_integral(BELOW)

    @cached_property
    def error(self) -> float:
        """Of `log_whole`."""
        overlap, tangled = self.trials.overlap(self.summit)
        return math.hypot(self.nodes.errors[WHOLE], 0.01, 0.1 * self._miss, 1.0 if tangled else 0.2 * overlap)

    def cloud(self) -> Cloud:
        masses = self.nodes.log_masses(WHOLE)
        chosen = np.flatnonzero(masses > self.log_whole - 20 + math.log(len(masses)) / 2)
        rule = self.rule._replace(fineness=self._precision.fineness, level=-math.inf, depth=9.0)
        results, nodes, owners, _ = self._trial(self.nodes.points[chosen], rule, with_nodes=True)
        rows = chosen[owners]
        return Cloud(
            np.column_stack([self.nodes.corners[rows], nodes[:, LOG_FLUX] - nodes[:, WIDTH] / 2]),
            np.column_stack([self.nodes.widths[rows], nodes[:, WIDTH]]),
            nodes[:, LOG_RATIO] + self._correction(nodes[:, LOG_RATIO]),
            nodes[:, LOG_MASS] + masses[rows] - results[owners, WHOLE],
        )


def _first_edges(prior: Prior) -> Array:
    """The prior's two halves, and any long tail apart."""
    low, first, middle, last, high = prior.coordinate([prior.low, *prior.quantile([0.005, 0.5, 0.995]), prior.high])
    reach = (last - first) / 4
    return np.array([low, *[first] * int(first - low > reach), middle, *[last] * int(high - last > reach), high])
