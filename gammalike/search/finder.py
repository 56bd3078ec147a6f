"""The search loop: map, add the peaks, refit, and drop what is no longer significant."""

import logging
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gammalike.fitting.allowance import allowing_for_errors
from gammalike.fitting.curved import with_best_spectra
from gammalike.fitting.disks import DiskSearch
from gammalike.fitting.mapper import Layers, Mapper, peaks
from gammalike.fitting.newton import maximise
from gammalike.fitting.position import position_peaks
from gammalike.fitting.problem import Peak
from gammalike.fitting.refit import Refitter
from gammalike.fitting.scouting import disk_seeds, trial_source
from gammalike.fitting.sizes import EXTENDED_TS
from gammalike.fitting.systematics import with_correction, with_image_errors
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.sweep import AMPLITUDE, TS
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.state import State
from gammalike.models.model import Model
from gammalike.models.shapes import Point
from gammalike.models.sources import SearchRegion, Source
from gammalike.models.spectra import PowerLaw
from gammalike.progress import track
from gammalike.search.extended import as_disk, fills_range
from gammalike.sky.directions import separation

log = logging.getLogger("gammalike")

MAX_ROUNDS = 30

# Shares of the TS threshold. A peak gains TS once its position and index are tuned; beside a source it
# gains far more, because that source's position and spectrum had absorbed most of it.
_SEED, _SEED_BESIDE_SOURCE, _KEEP_FOR_JOINT_FIT = 0.5, 0.25, 0.9
# In widths of the two sources' images, summed.
_BLENDED, _NEIGHBOURING = 1.5, 4.0
# A round that raises ln L by less than this leaves the map as it was beyond so many widths from its sources.
_LOCAL_GAIN, _REACHED = 100.0, 25.0
# Beyond these fewer widths it cannot lift a TS below this share of the threshold to that of a seed.
_STIRRED, _DORMANT = 5.0, 0.125
_SAFE = 1.3
_DISK_SEED, _DISK_ROUNDS = 0.65, 2


class Finder:
    """The state of one search. Found sources have free positions and provisional names until it ends."""

    def __init__(
        self,
        mapper: Mapper,
        model: Model,
        searched: SearchRegion,
        threshold: float,
        *,
        on_map: bool,
        systematics: bool = False,
    ) -> None:
        """With `on_map`, `threshold` is of the search map's statistic. Otherwise it is of the fitted TS.

        With `systematics`, the errors that the mapper's data allow for are learnt again as sources are found.
        """
        self.mapper, self.design, self.searched = mapper, mapper.design, searched
        self.disks, self._systematics = DiskSearch(mapper.design, mapper.targets), systematics
        self._given = [one.name for one in model.sources if _has_free_power_law(one)]
        self.indices, self.refit, self.min_ts = searched.indices, searched.refit, threshold
        self.threshold, self._on_map = threshold, on_map
        # After the first map, only TS is needed unless the threshold is on the map.
        self._later = mapper if on_map or mapper.statistic.name == "ts" else Mapper(mapper.design, mapper.targets)
        self.model, self.found = model, list[str]()
        self._prefix, self._numbered = "#" * (1 + max(map(len, model.names), default=0)), 0
        self._tried = np.zeros(mapper.targets.grid.size + 1)
        self._mapped = np.zeros_like(self._tried)
        """For each pixel, the TS when it was last mapped."""
        self._log_likelihood = -math.inf
        self._places: dict[str, tuple[Source, tuple]] = {}
        """Each source's direction and width."""
        self._state: State
        """Of the present model."""
        self._sized: set[str] = set()
        self._safe: set[str] = set()
        """Sources that were well above the threshold, and have had no new neighbour since."""
        self._maximise()

    def run(self) -> tuple[Layers, bool]:
        """Search until a round changes nothing. Returns the first map, and whether that happened in time."""
        mapper = self.mapper
        first = layers = mapper.finish(mapper.sketch(self.model, self.indices, self.refit))
        if self._on_map and mapper.statistic.name != "ts":
            self.min_ts = self._least_ts(first)
        # A model that is taken as exact would get a disk for each patch where it is too low.
        finishing = [self._add_disks, self._reconsider] if self._systematics else [self._reconsider]
        for _ in range(MAX_ROUNDS):
            before, gained = self.model, -self._log_likelihood
            self.advance(layers, mapper.targets)
            changed = _differences(before, self.model)
            changed += self._widen(early=bool(changed))
            while finishing and not changed:
                changed = finishing.pop(0)()
            if not changed:
                return first, True
            mapper = self._mapper_round(changed) if gained + self._log_likelihood < _LOCAL_GAIN else self._later
            layers = mapper.on(self._without_images()).sketch(self.model, self.indices, self.refit, rough=True)
        return first, False

    def _without_images(self) -> Design:
        """A map holds positions, so with the errors of images allowed for it would hardly show a close neighbour."""
        correction = self.design.correction
        if not correction or not correction.images:
            return self.design
        return Design(with_correction(self.design.data, self.model, correction.diffuse, []))

    def _add_disks(self) -> list[Source]:
        """Add those whose maps have peaks that the points leave, and return the sources that this changes."""
        before = self.model
        for _ in range(_DISK_ROUNDS):
            count = len(self.found)
            for seed in disk_seeds(self.disks, self.design, self.model, _DISK_SEED * max(self.min_ts, EXTENDED_TS)):
                source = self._named(seed.source)
                if len(self.found) == count or not self._is_explained(source, seed.ts):
                    self._try_adding(source)
            if len(self.found) == count:
                break
            self._settle_in(self.found[count:])
        return _differences(before, self.model)

    def _reconsider(self) -> list[Source]:
        """Choose each spectrum and learn the errors again, with all sources in the model. Returns those that change."""
        before, correction = self.model, self.design.correction
        self._choose_spectra([*self.found, *(one for one in self._given if _has_free_power_law(before.source(one)))])
        if self._systematics and (self.found or _differences(before, self.model)):
            self._use(allowing_for_errors(self.design.data, self.model, True))
        if self.design.correction is not correction or _differences(before, self.model):
            self._safe.clear()
            self.prune()
        return _differences(before, self.model)

    def _settle_in(self, names: list[str]) -> None:
        """Refit after these sources were added. A bright one must fit well before its residuals are searched."""
        self._maximise()
        self._choose_spectra(names)
        if self._systematics:
            self._use(with_image_errors(self.design.data, self._state, self.model))
        self.prune()

    def _choose_spectra(self, names: list[str]) -> None:
        if names and _differences(self.model, model := with_best_spectra(Refitter(self.design, self.model), names)):
            self.model = model
            self._maximise()

    def _use(self, data: Dataset) -> None:
        """With another correction."""
        if data.correction is not self.design.correction:
            self.design = Design(data)
            self._maximise()

    def _widen(self, *, early: bool) -> list[Source]:
        """Make disks of the found points that prefer it, strongest first, and return those.

        `early` in the search only those in a cluster are tried, before it grows. At its end each is tried once.
        """
        widened, failed, refitter = [], set[str](), None
        for name in list(self.found):
            points = [one for one in self.found if isinstance(self.model.source(one).shape, Point)]
            if name not in points or name in self._sized or name in failed:
                continue
            cluster = set(points).intersection(self._within(self.model, self.model.source(name), _NEIGHBOURING))
            if not early:
                self._sized.add(name)
            elif len(cluster) < 3:
                continue
            refitter = refitter or Refitter(self.design, self._with_disks_held(self.model))
            if (model := as_disk(refitter, name, points, early=early)) is not None:
                refitter, model = None, model.freed(*self._disk_keys(model))
                self.model, self.found = model, [one for one in self.found if one in model]
                widened.append(model.source(name))
                self._safe.clear()
                self._maximise()
            elif early:
                failed |= cluster
        if widened:
            self.prune()
        return widened

    def _disk_keys(self, model: Model) -> list[str]:
        disks = (name for name in self.found if name in model and model.source(name).shape.size)
        return [f"{name}.{key}" for name in disks for key in model.source(name).shape.parameters]

    def _with_disks_held(self, model: Model) -> Model:
        """A disk is dear to move, and hardly does for a change to one neighbour."""
        return model.frozen(*keys) if (keys := self._disk_keys(model)) else model

    def _least_ts(self, layers: Layers) -> float:
        """About the lowest TS at which a peak's evidence or PLR reaches the threshold."""
        ts = layers.best()[0][:, TS]
        handicaps = (ts - 2 * self.mapper.statistic.values(layers.results))[(ts > 6) & (ts < 50)]
        return max(2 * self.threshold + max(handicaps.min() if len(handicaps) else 0.0, 0.0), 1.0)

    def _mapper_round(self, sources: list[Source]) -> Mapper:
        """For the part of the field where a change to these sources could bring a seed, if that is much less."""
        targets = self.mapper.targets
        widths = np.min([separation(targets.vectors, one.shape.vector) / self._width(one) for one in sources], axis=0)
        around = np.column_stack([targets.pixels, targets.grid.neighbours[targets.pixels]])
        lively = self._mapped[around].max(axis=1) > _DORMANT * self.min_ts
        reached = widths < np.where(lively, _REACHED, _STIRRED)
        if not 0 < reached.mean() < 0.5:
            return self._later
        return Mapper(self.design, targets.subset(np.flatnonzero(reached)), statistic=self._later.statistic)

    def advance(self, layers: Layers, targets: Targets) -> None:
        """One round, from a map of the present model."""
        best, indices = layers.best()
        self._mapped[targets.pixels] = best[:, TS]
        heights = self.mapper.statistic.values(layers.results) if self._on_map else best[:, TS]
        plausible = np.where(best[:, TS] > _SEED_BESIDE_SOURCE * self.min_ts, heights, -math.inf)
        candidates = peaks(targets.grid, targets.pixels, plausible, -math.inf)
        wanted = heights[candidates] >= self.threshold * (1 if self._on_map else _SEED)
        for source in self.model.sources:
            if source.shape.ra.free:
                beside = 2 * _BLENDED * self._width(source) + targets.grid.pixel_size
                wanted |= separation(targets.vectors[candidates], source.shape.vector) < beside
        # A peak that failed is tried again only once it has grown.
        seeds = candidates[wanted & (best[candidates, TS] > 1.25 * self._tried[targets.pixels[candidates]])]
        added, count = False, len(self.found)
        for seed in track(seeds, "Fitting peaks", len(seeds)):
            source = self._named(
                trial_source(self.design, "seed", targets.vectors[seed], best[seed, AMPLITUDE], indices[seed])
            )
            if added and self._is_explained(source, best[seed, TS]):
                continue
            pixel, kept = targets.pixels[seed], self._try_adding(source, unsettled=self.found[count:])
            if kept is None:
                continue
            # The next pixel to a new source's may hold a blended neighbour's peak.
            self._tried[[pixel] if kept else [pixel, *targets.grid.neighbours[pixel]]] = best[seed, TS]
            added |= kept
        if added:
            self._settle_in(self.found[count:])
        log.debug("%d peaks tried, %d sources so far", len(seeds), len(self.found))

    def _named(self, source: Source) -> Source:
        self._numbered += 1
        return replace(source, name=f"{self._prefix}{self._numbered}", searched=self.searched)

    def _is_explained(self, source: Source, ts: float) -> bool:
        """Whether sources added since the map was made account for most of its peak."""
        likelihood = SkyLikelihood(self._state.holding_all_but([]), Model([source]), [f"{source.name}.flux"])
        gain = maximise(likelihood, tolerance=0.1).log_likelihood - self._state.log_likelihood
        return 2 * gain < min(0.3 * ts, _SEED * self.min_ts)

    def _try_adding(self, source: Source, unsettled: Collection[str] = ()) -> bool | None:
        """Fit it with the backgrounds and its neighbours, and keep it if it comes near the threshold.

        None means that it must wait, since it would split an `unsettled` source. That one's spectrum and image are
        yet to be chosen.
        """
        owners = {background.name for background in self.model.backgrounds} | set(
            self._within(self.model, source, _NEIGHBOURING)
        )
        near = self.model.with_linked(owners)
        model = Model([*near, source])
        held = set(self._disk_keys(model))
        free = [name for name in model.free_parameters if name not in held]
        likelihood = SkyLikelihood(design := self._state.holding_all_but(near), model, free)
        goal = self._log_likelihood + _KEEP_FOR_JOINT_FIT * self.min_ts / 2
        optimum = maximise(likelihood, tolerance=0.1, goal=goal)
        if optimum.log_likelihood < goal:
            return False
        fitted = likelihood.model_at(optimum.values)
        if set(unsettled).intersection(self._within(fitted, fitted.source(source.name), _BLENDED)):
            return None
        if source.shape.size:
            # A disk that fills its range is making up for the diffuse model, and one that is a point was tried as such.
            disk = fitted.source(source.name)
            point = fitted.replaced(replace(disk, shape=Point(disk.shape.ra, disk.shape.dec)))
            narrow = maximise(
                SkyLikelihood(design, point, [one for one in free if one in point.parameters]), tolerance=0.1
            )
            if fills_range(disk) or 2 * (optimum.log_likelihood - narrow.log_likelihood) < EXTENDED_TS:
                return False
        self.model = self.model.with_sources(source).replaced(*fitted)
        self._state, self._log_likelihood = optimum.at, optimum.log_likelihood
        self.found.append(source.name)
        self._safe -= owners
        return True

    def _maximise(self) -> None:
        likelihood = SkyLikelihood(self.design, self.model)
        optimum = maximise(likelihood, tolerance=0.03)
        likelihood.require_possible(optimum.values)
        self._state = optimum.at
        self.model, self._log_likelihood = likelihood.model_at(optimum.values), optimum.log_likelihood

    def pinned(self) -> Model:
        """The model with the found positions and sizes fixed."""
        shapes = [f"{name}.{key}" for name in self.found for key in self.model.source(name).shape.parameters]
        return self.model.frozen(*shapes) if shapes else self.model

    def prune(self) -> None:
        """Drop sources below the threshold, weakest first.

        A close neighbour may move into a removed source's place. Otherwise two halves of one
        source would each prop up the other's TS.
        """
        while self.found:
            refitter = Refitter(self.design, self.pinned())
            strengths = {}
            for name in (name for name in self.found if name not in self._safe):
                blended = set(self._within(self.model, self.model.source(name), _BLENDED)).intersection(self.found) - {
                    name
                }
                without = refitter.model.without(name).freed(*(f"{other}.position" for other in sorted(blended)))
                strengths[name] = 2 * (refitter.log_likelihood - refitter.refit(without).log_likelihood)
            self._safe |= {name for name, strength in strengths.items() if strength > _SAFE * self.min_ts}
            if not self.drop_weakest(strengths, self.min_ts):
                return

    def drop_weakest(self, strengths: dict[str, float], threshold: float) -> bool:
        """Drop those below the threshold, but for any that a weaker neighbour's going may lift. Were there any?"""
        dropped: list[str] = []
        for name in sorted(strengths, key=strengths.__getitem__):
            if strengths[name] < threshold and not set(dropped) & set(
                self._within(self.model, self.model.source(name), _NEIGHBOURING)
            ):
                dropped.append(name)
        if dropped:
            self.model, self.found = self.model.without(*dropped), [name for name in self.found if name not in dropped]
            self._maximise()
        return bool(dropped)

    def settle(self, only: Collection[str] | None = None) -> dict[str, list[Peak]]:
        """Move each source, or `only` some, to the highest peak of its likelihood.

        Returns each one's competing peaks.
        """
        optima, moved = {}, False
        refitter = Refitter(self.design, self.model)
        names = [name for name in self.found if only is None or name in only]
        for name in track(names, "Localising", len(names)):
            if self.model.source(name).shape.size:
                # A disk has been fitted from several starts, and its likelihood is smooth in position.
                optima[name] = [Peak(refitter.log_likelihood, self.model)]
                continue
            radius = 3 * self._width(self.model.source(name))
            optima[name] = position_peaks(refitter, self.mapper.targets.grid, self.model, name, radius)
            if optima[name][0].log_likelihood > refitter.log_likelihood + 0.05:
                self.model, moved = optima[name][0].model, True
                self._maximise()
                refitter = Refitter(self.design, self.model)
        if moved:
            self._safe.clear()
            self.prune()
        return optima

    def _width(self, source: Source) -> float:
        return image_width(self.design, source)

    def _within(self, model: Model, source: Source, widths: float) -> list[str]:
        """The sources, itself included, whose images lie within so many widths of its own."""
        others = model.sources
        for other in others:
            if self._places.get(other.name, (None,))[0] is not other:
                self._places[other.name] = other, (*other.shape.vector, self._width(other))
        places = np.array([self._places[other.name][1] for other in others]).reshape(-1, 4)
        near = separation(places[:, :3], source.shape.vector) < widths * (self._width(source) + places[:, 3])
        return [others[number].name for number in np.flatnonzero(near)]


def _has_free_power_law(source: Source) -> bool:
    return isinstance(source.spectrum, PowerLaw) and all(one.free for one in source.spectrum.parameters.values())


def _differences(before: Model, after: Model) -> list[Source]:
    """The sources that came, went, or changed their kind of spectrum."""
    pairs = ((one, other) for model, other in ((before, after), (after, before)) for one in model.sources)
    return [
        one
        for one, other in pairs
        if one.name not in other or type(other.source(one.name).spectrum) is not type(one.spectrum)
    ]
