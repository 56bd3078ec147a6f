"""A source's likelihood integrated over all of its priors."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.special import logsumexp

from gammalike.fitting.integrals.area import AreaIntegral, Precision
from gammalike.fitting.integrals.plateau import Plateau
from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.integrals.trials import Trials
from gammalike.fitting.statistic import mean_over_indices
from gammalike.likelihood.flux.integral import LOG_MASS, LOG_RATIO, FluxRule
from gammalike.likelihood.flux.patch import WHOLE
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.maps.sweep import COMPLEMENT, EVIDENCE, FIXED_EVIDENCE
from gammalike.likelihood.poisson import image_width
from gammalike.models.model import Model
from gammalike.models.parameter import owner_of
from gammalike.models.position_priors import AreaPrior, DiskPrior, FieldPrior
from gammalike.sky.directions import separation, to_lonlat, to_vector
from gammalike.sky.values import Array

# In widths of the source's image: the disk round a peak, and how near a neighbour is always marginalised.
_DISK, _NEIGHBOURING = 3.0, 2.5
# Another peak of the map gets a disk of its own if one pixel has this share of the whole.
_WORTH_A_DISK, _MOST_DISKS = 0.03, 5
# What pixel centres and three indices may miss of the map's part.
_MAP_ERROR = 0.1
_MOST_DRAWS = 200


class SourceIntegral:
    """∫ (L / L₀)^power · prior. A `FieldPrior` is split into disks round its peaks, and a map of the rest."""

    def __init__(
        self,
        folder: Folder,
        null: Model,
        priors: SourcePriors,
        coupled: Sequence[str],
        rule: FluxRule,
        precision: Precision,
        plateau: Plateau | None = None,
        fitted: Model | None = None,
    ) -> None:
        """`null` must be fitted. A `plateau` may have the source in its null. See `Trials` for the rest."""
        self.trials = Trials(folder, null, priors, coupled, rule, fitted)
        self.rule, self._precision = rule, precision
        self.parts: list[tuple[AreaIntegral, float]] = []
        """Each with the logarithm of its share of the prior."""
        self._rest = np.full(2, -math.inf)
        if not isinstance(priors.position, FieldPrior):
            self.parts.append((AreaIntegral(self.trials, priors.position, rule, precision), 0.0))
            return
        self._plateau = plateau or Plateau.of(folder, null, priors, rule, marginal=bool(coupled))
        self._column = FIXED_EVIDENCE if math.isfinite(rule.level) else EVIDENCE
        self._cover_field(self.trials.priors.source.shape.vector, more_disks=plateau is None)

    def _cover_field(self, centre: Array, *, more_disks: bool) -> None:
        plateau, disks, uncovered = self._plateau, list[DiskPrior](), 1.0
        maps = np.array([mean_over_indices(plateau.layers, column) for column in (self._column, COMPLEMENT)])
        self._weights, field = plateau.areas, plateau.areas.sum()
        u, v = np.meshgrid(*[np.linspace(-0.975, 0.975, 40)] * 2)
        while True:
            radius = min(max(_DISK * self.trials.width, 2 * plateau.targets.grid.pixel_size), 45)
            disk, allowed = DiskPrior(tuple(to_lonlat(centre)), radius), partial(self._is_left, list(disks))
            disks.append(disk)
            share, density = disk.solid_angle / field, np.exp(disk.log_density(u, v)).ravel()
            kept = density @ allowed(disk.vectors(u.ravel(), v.ravel())) / density.sum()
            if kept:
                part = AreaIntegral(self.trials, disk, self.rule, self._precision, None if kept > 0.9999 else allowed)
                self.parts.append((part, math.log(share)))
            uncovered -= share * kept
            self._weights = self._weights * (separation(plateau.targets.vectors, centre) > radius)
            if not self._weights.any() or (uncovered <= 0 and self.parts):
                self._rest[:] = -math.inf
                return
            self._weights *= uncovered / self._weights.sum()
            with np.errstate(divide="ignore"):
                masses = np.where(self._weights > 0, maps + np.log(self._weights), -math.inf)
            self._rest, highest = logsumexp(masses, axis=1), int(masses[0].argmax())
            stands_out = masses[0, highest] > self.log_whole + math.log(_WORTH_A_DISK)
            if self.parts and not (more_disks and stands_out and len(self.parts) < _MOST_DISKS):
                return
            centre = plateau.targets.vectors[highest]

    def _is_left(self, disks: list[DiskPrior], vectors: Array) -> Array:
        """Whether each direction was searched, and lies in none of these disks."""
        left = self._plateau.holds(vectors)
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

    @property
    def tangled(self) -> bool:
        """See `Trials.overlap`."""
        return self.trials.overlap(self.parts[self.main][0].summit)[1]

    def with_main(self, log_whole: float, error: float) -> tuple[float, float]:
        """`log_whole` and `error`, given a better integral over the main part."""
        logs, errors = self._log_parts, np.array([*(part.error for part, _ in self.parts), _MAP_ERROR])
        logs[self.main], errors[self.main] = log_whole + self.parts[self.main][1], error
        return float(logsumexp(logs)), float(np.linalg.norm(np.exp(logs - logsumexp(logs)) * errors))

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
        plateau, priors = self._plateau, self.trials.priors
        logs = np.where(self._weights > 0, [layer[:, self._column] for layer in plateau.layers], -math.inf)
        masses = (np.exp(logs - logs.max()) * self._weights).ravel()
        # In order of height, even steps through the total reach the rare high peaks in proportion.
        order = np.argsort(logs.ravel())
        steps = (np.arange(draws) + random.random(draws)) / draws * masses.sum()
        layer, target = np.divmod(order[np.searchsorted(masses[order].cumsum(), steps)], logs.shape[1])
        values = np.tile([priors.source.parameters[key].value for key in priors.shape], (draws, 1))
        values[:, [key == "index" for key in priors.shape]] = np.array(plateau.indices)[layer, None]
        vectors = plateau.targets.vectors[target]
        rule = self.rule._replace(level=-math.inf, fineness=2.0)
        results, nodes, rows = self.trials.integrate(
            vectors, values, np.pad(vectors, ((0, 0), (0, 1))), rule, with_nodes=True
        )
        return nodes[:, LOG_RATIO], nodes[:, LOG_MASS] - results[rows, WHOLE] - math.log(draws)


def coupled_emitters(folder: Folder, null: Model, priors: SourcePriors, responding: Sequence[str]) -> list[str]:
    """The backgrounds, then nearest first the sources that the prior reaches or that own a `responding` parameter."""
    source, free = priors.source, {owner_of(name) for name in null.free_parameters}
    centre, reach = source.shape.vector, _NEIGHBOURING * image_width(folder, source)
    if isinstance(priors.position, AreaPrior):
        centre, reach = to_vector(*priors.position.centre), reach + math.hypot(*priors.position.half_widths)
    owners = {owner_of(name) for name in responding}
    distances = {other.name: separation(other.shape.vector, centre) for other in null.sources if other.name in free}
    near = [name for name in sorted(distances, key=distances.__getitem__) if name in owners or distances[name] < reach]
    return [background.name for background in null.backgrounds if background.name in free] + near
