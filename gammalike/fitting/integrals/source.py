"""A source's likelihood integrated over all of its priors."""

import math
from functools import partial

import numpy as np
from scipy.special import logsumexp

from gammalike.fitting.integrals.area import AreaIntegral, Precision
from gammalike.fitting.integrals.marginal import WHOLE, Shapes
from gammalike.fitting.integrals.plateau import Plateau
from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.integrals.trials import Trials, placed
from gammalike.fitting.local import FINE, QUICK
from gammalike.fitting.refit import Refitter
from gammalike.fitting.statistic import mean_over_indices
from gammalike.likelihood.flux.integral import LOG_MASS, LOG_RATIO, FluxRule
from gammalike.likelihood.maps.sweep import COMPLEMENT, EVIDENCE
from gammalike.likelihood.poisson import image_width
from gammalike.models.position_priors import AreaPrior, DiskPrior, FieldPrior
from gammalike.sky.directions import separation, to_lonlat, to_vector
from gammalike.sky.values import Array

# In widths of the source's image: the disk round a peak.
_DISK = 3.0
# A table's source with so high a ln B from its own peak has next to nothing from the rest of the field.
_DOMINANT = 9.0
# Another peak of the map gets a disk of its own if one pixel has this share of the whole.
_WORTH_A_DISK, _MOST_DISKS = 0.03, 5
# What pixel centres and three indices may miss of the map's part.
_MAP_ERROR = 0.1
_MOST_DRAWS = 200


class SourceIntegral:
    """∫ (L / L₀)^power · prior. A `FieldPrior` is split into disks round its peaks, and a map of the rest."""

    def __init__(
        self,
        refitter: Refitter,
        null_height: float,
        priors: SourcePriors,
        rule: FluxRule,
        precision: Precision,
        plateau: Plateau | None,
    ) -> None:
        """A `FieldPrior` needs a `plateau`, whose null may hold the source. See `Trials` for the rest."""
        self.priors, self.rule, self.width = priors, rule, image_width(refitter.design, priors.source)
        self._refitter, self._null_height, self._precision, self._plateau = refitter, null_height, precision, plateau
        self.parts: list[tuple[AreaIntegral, float]] = []
        """Each with the logarithm of its share of the prior."""
        self._rest = np.full(2, -math.inf)
        if isinstance(priors.position, FieldPrior):
            self._cover_field(priors.source.shape.vector)
        else:
            self.parts.append((AreaIntegral(self._trials(priors), precision), 0.0))

    def with_rule(self, rule: FluxRule) -> SourceIntegral:
        return SourceIntegral(self._refitter, self._null_height, self.priors, rule, self._precision, self._plateau)

    def _trials(self, priors: SourcePriors) -> Trials:
        source, area, quick = priors.source, priors.position, self._precision.at_peak
        sources, reach = [source], 0.0
        if isinstance(area, AreaPrior):
            sources.append(placed(source, to_vector(*area.centre)))
            reach = min(math.hypot(*area.half_widths), self.width if quick else math.inf)
        if priors.is_sized:
            reach += (source.shape.size or 0.0) * (0.2 if quick else 1)
        local = self._refitter.local(sources, QUICK if quick else 0.7 * FINE, reach=reach)
        return Trials(self._refitter, local, priors, self.rule, self._null_height)

    def _cover_field(self, centre: Array) -> None:
        plateau, disks, uncovered = self.plateau, list[DiskPrior](), 1.0
        self._weights, field = plateau.areas, plateau.areas.sum()
        u, v = np.meshgrid(*[np.linspace(-0.975, 0.975, 40)] * 2)
        while True:
            radius = min(max(_DISK * self.width, 2 * plateau.targets.grid.pixel_size), 45)
            disk, allowed = DiskPrior(tuple(to_lonlat(centre)), radius), partial(self._is_left, list(disks))
            disks.append(disk)
            share, density = disk.solid_angle / field, np.exp(disk.log_density(u, v)).ravel()
            kept = density @ allowed(disk.vectors(u.ravel(), v.ravel())) / density.sum()
            if kept:
                source = placed(self.priors.source, centre)
                trials = self._trials(self.priors._replace(source=source, position=disk))
                part = AreaIntegral(trials, self._precision, None if kept > 0.9999 else allowed)
                self.parts.append((part, math.log(share)))
            uncovered -= share * kept
            self._weights = self._weights * (separation(plateau.targets.vectors, centre) > radius)
            dominant = self._precision.at_peak and self.log_whole > _DOMINANT
            if dominant or not self._weights.any() or (uncovered <= 0 and self.parts):
                self._rest[:] = -math.inf
                return
            self._weights *= uncovered / self._weights.sum()
            maps = np.array([mean_over_indices(plateau.layers, column) for column in (EVIDENCE, COMPLEMENT)])
            with np.errstate(divide="ignore"):
                masses = np.where(self._weights > 0, maps + np.log(self._weights), -math.inf)
            self._rest, highest = logsumexp(masses, axis=1), int(masses[0].argmax())
            stands_out = masses[0, highest] > self.log_whole + math.log(_WORTH_A_DISK)
            if self.parts and self._precision.at_peak:
                # Noise gives the rest a Bayes factor of 1 on average. More than that is another source's doing.
                self._rest = np.minimum(self._rest, math.log(uncovered))
                return
            if self.parts and (not stands_out or len(self.parts) >= _MOST_DISKS):
                return
            centre = plateau.targets.vectors[highest]

    @property
    def plateau(self) -> Plateau:
        assert self._plateau
        return self._plateau

    def _is_left(self, disks: list[DiskPrior], vectors: Array) -> Array:
        """Whether each direction was searched, and lies in none of these disks."""
        left = self.plateau.holds(vectors)
        for disk in disks:
            left &= separation(vectors, to_vector(*disk.centre)) > disk.radius
        return left

    @property
    def _log_parts(self) -> Array:
        return np.array([part.log_whole + share for part, share in self.parts] + [self._rest[0]])

    @property
    def log_whole(self) -> float:
        return float(logsumexp(self._log_parts))

    @property
    def log_complement(self) -> float:
        """ln of the posterior's share in which ln(L / L₀) is below the rule's level."""
        below = logsumexp([part.log_below + share for part, share in self.parts] + [self._rest[1]])
        return min(float(below) - self.log_whole, 0.0)

    @property
    def shares(self) -> Array:
        """Of the posterior, in each part and then in the map."""
        return np.asarray(np.exp(self._log_parts - self.log_whole))

    @property
    def error(self) -> float:
        return float(np.linalg.norm(self.shares * [*(part.error for part, _ in self.parts), _MAP_ERROR]))

    @property
    def main(self) -> int:
        """The part that holds most."""
        return int(np.argmax(self.shares[:-1]))

    def log_ratios(self, random: np.random.Generator) -> tuple[Array, Array, float]:
        """The posterior of ln(L / L₀) as values and log weights, and the sample size that would be as precise."""
        clouds = [(part.cloud(), share) for part, share in self.parts]
        values, weights = [c.log_ratios for c, _ in clouds], [c.log_masses + share for c, share in clouds]
        largest = max(part.nodes.log_masses().max() + share for part, share in self.parts) - self.log_whole
        variance = max(math.exp(largest) if self.parts[0][0].nodes.points.size else 0.0, self.error) ** 2
        if (share := self.shares[-1]) > 1e-6:
            draws = math.ceil(_MOST_DRAWS * math.sqrt(share))
            drawn, masses = self._draw_from_map(draws, random)
            values, weights = [*values, drawn], [*weights, masses + self._rest[0]]
            variance += share**2 / draws
        return np.concatenate(values), np.concatenate(weights), 1 / variance

    def _draw_from_map(self, draws: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Flux nodes at pixels and indices that are drawn by their share of the map."""
        plateau, priors = self.plateau, self.priors
        logs = np.where(self._weights > 0, [layer[:, EVIDENCE] for layer in plateau.layers], -math.inf)
        masses = (np.exp(logs - logs.max()) * self._weights).ravel()
        # In order of height, even steps through the total reach the rare high peaks in proportion.
        order = np.argsort(logs.ravel())
        steps = (np.arange(draws) + random.random(draws)) / draws * masses.sum()
        layer, target = np.divmod(order[np.searchsorted(masses[order].cumsum(), steps)], logs.shape[1])
        values = np.tile([priors.source.parameters[key].value for key in priors.shape], (draws, 1))
        values[:, [key == "index" for key in priors.shape]] = np.array(plateau.indices)[layer, None]
        vectors = plateau.targets.vectors[target]
        rule = self.rule._replace(level=-math.inf, fineness=2.0)
        local = self._refitter.local(
            [placed(priors.source, one) for one in (priors.source.shape.vector, *vectors)], QUICK
        )
        trials = Trials(self._refitter, local, priors, self.rule, self._null_height)
        trials.expand_about(trials.fit(trials.source_at(Shapes(vectors, values), 0.0)))
        results, nodes, rows = trials.integrate([Shapes(vectors, values)], rule, with_nodes=True)
        return nodes[:, LOG_RATIO], nodes[:, LOG_MASS] - results[rows, WHOLE] - math.log(draws)
