"""The two ways to simulate a search: plainly, and with injected sources that are weighted back to the null."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gammalike.executor import IN_LINE, THREADS, Executor
from gammalike.parallel import kernel, thread_map
from gammalike.progress import track
from gammalike.significance.nulls.cells import NullField
from gammalike.significance.nulls.space import Space
from gammalike.significance.nulls.tile import NullTile
from gammalike.significance.tail import PlainSampler, Tail, weighted_tail
from gammalike.sky.values import Array

_LEVELS = np.arange(7000) * 0.02

# The square roots of the injected sources' expected TS. One simulation in eight has no source.
_STRENGTHS = np.array([3.0, 4.4, 5.8, 7.2])
_NULL_SHARE = 1 / 8
# A tile takes as long to set up as hundreds of its simulations do. So many tiles show how much they differ.
_PER_TILE, _FIRST_TILES = 256, 6
_FIRST_PLAIN = 500
_TRUSTED_ERROR = 0.25

_PLAIN_STRENGTH = np.array([4.0])
_CHAINS, _PLAIN_TILE = 4, 256
_BATCH_BINS, _BATCH_SIMULATIONS = 2e7, 2000


class _Sample(NamedTuple):
    """One tile's chance of a peak at or above each level."""

    chance: Array
    variance: Array
    weight: float


class ImportanceSampler:
    """High peaks are rare and nearly independent, so tiles are sampled and their chances combined.

    The work therefore does not grow with the field.
    """

    def __init__(
        self, field: NullField, space: Space, random: np.random.Generator, executor: Executor = THREADS
    ) -> None:
        self.space, self.random, self.tiles = space, random, space.tiles()
        self._executor, self._shared = executor, (field, space)
        # Steps of the golden ratio spread any number of tiles evenly over the field.
        self._order = np.argsort(np.argsort((random.random() + np.arange(len(self.tiles)) * (5**0.5 - 1) / 2) % 1))
        self._levels = space.statistic.lowest + space.statistic.per_ts * _LEVELS
        self._sums, self._units, self._weight = np.zeros((3, len(_LEVELS))), 0, 0.0

    @property
    def simulations(self) -> int:
        return self._units * _PER_TILE

    @property
    def mean_weight(self) -> float:
        """It should be 1."""
        return self._weight / self._units

    @property
    def first_round(self) -> int:
        return _PER_TILE * min(_FIRST_TILES, 2 * len(self.tiles))

    def run(self, simulations: int) -> None:
        """At least so many more."""
        units = range(self._units, self._units + 2 * math.ceil(simulations / _PER_TILE / 2))
        tiles = (self.tiles[self._order[unit % len(self.tiles)]] for unit in units)
        work = ((tile, _PER_TILE, self._levels, self.random.spawn(1)[0]) for tile in tiles)
        for sample in track(self._executor.map(_sample, self._shared, work), "Null simulations", len(units)):
            self._sums += sample.chance, sample.chance**2, sample.variance
            self._units, self._weight = self._units + 1, self._weight + sample.weight

    def tail(self) -> Tail:
        tiles, units = len(self.tiles), self._units
        chance, squares, noise = self._sums / units
        # Tiles differ too, but only those left over after whole passes through them make that an error.
        spread = np.maximum((squares - chance**2) * units / (units - 1) - noise, 0)
        left_over = units % tiles
        error = np.sqrt(noise.clip(0) / units + spread * left_over * (1 - left_over / tiles) / units**2)
        chance = chance.clip(max=1 - 1e-12)
        p, error = -np.expm1(tiles * np.log1p(-chance)), error * tiles * (1 - chance) ** (tiles - 1)
        p[0], error[0] = 1, 0
        trusted = np.flatnonzero(error < _TRUSTED_ERROR * p)[-1] + 1
        dimensions = 2 * (len(self.space.vectors) > 1) + (self.space.variant_count > 1)
        per_ts = self.space.statistic.per_ts
        # An integral over the flux falls behind TS/2 by the logarithm of its peak's width.
        power = max(dimensions - 1, 0) / 2 - (self.space.statistic.name != "ts") / 2
        return Tail(self._levels[:trusted], p[:trusted], error[:trusted], power, 0.5 / per_ts)


def _sample(shared: tuple[NullField, Space], unit: tuple[Array, int, Array, np.random.Generator]) -> _Sample:
    positions, simulations, levels, random = unit
    tile = NullTile(*shared, positions, alone=True)
    own, nulls = tile.own_rows, int(simulations * _NULL_SHARE)
    counts = np.empty((simulations, len(tile.means)), np.float32)
    counts[:nulls] = random.poisson(tile.means, (nulls, len(tile.means)))
    for simulation, row in enumerate(random.choice(own, simulations - nulls)):
        logs = tile.sources(slice(row, row + 1), _STRENGTHS).logs[simulation % len(_STRENGTHS)]
        counts[nulls + simulation] = random.poisson(tile.means * np.exp(logs))
    log_ratios, reached = tile.log_ratios(counts, _STRENGTHS)
    # The ratio of the distribution that was sampled, the mixture of all these sources and the null, to the null.
    weights = 1 / (_NULL_SHARE + (1 - _NULL_SHARE) * np.exp(log_ratios[:, own].clip(max=300)).mean(axis=(1, 2)))
    highest = np.full(simulations, levels[0])
    tile.raise_to_highest(counts, log_ratios, reached, highest)
    return _Sample(*weighted_tail(highest, weights, levels), weights.mean())


def plain_sampler(
    field: NullField, space: Space, random: np.random.Generator, executor: Executor = IN_LINE
) -> PlainSampler:
    """Of the highest statistic in null simulations of the whole field."""
    most, shared = int(min(max(_BATCH_BINS / -np.expm1(-field.means).sum(), 1), _BATCH_SIMULATIONS)), (field, space)

    def draw(simulations: int) -> Iterator[Array]:
        seeds = random.bit_generator.seed_seq
        batches = (seeds.spawn(min(most, simulations - first)) for first in range(0, simulations, most))  # type: ignore[attr-defined]
        return executor.map(_plain_maxima, shared, batches)

    return PlainSampler(draw, _FIRST_PLAIN)


def _plain_maxima(shared: tuple[NullField, Space], seeds: list[np.random.SeedSequence]) -> Array:
    (field, space), randoms = shared, list(map(np.random.default_rng, seeds))
    draws = list(thread_map(partial(_draw, field.means, np.cumsum(field.means)), randoms))
    starts, tiles = np.cumsum([0] + [len(bins) for bins, _ in draws]), space.tiles(_PLAIN_TILE)
    bins, counts = (np.concatenate(arrays) for arrays in zip(*draws, strict=True))
    del draws
    errors = np.array([random.normal(size=field.error_count) for random in randoms])
    chain = partial(_highest_over, field, space, starts, bins, counts, errors)
    chains = thread_map(chain, [tiles[start::_CHAINS] for start in range(_CHAINS)])
    return np.max(list(track(chains, "Null simulations", _CHAINS)), axis=0)


def _draw(means: Array, cumulative: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Bins, possibly repeated, and their counts. A sparse field is drawn photon by photon."""
    if cumulative[-1] > len(means) / 4:
        counts = random.poisson(means)
        return np.flatnonzero(counts).astype(np.uint32), counts[counts > 0].astype(np.float32)
    places = np.sort(random.uniform(0, cumulative[-1], random.poisson(cumulative[-1])))
    return np.searchsorted(cumulative, places).astype(np.uint32), np.ones(len(places), np.float32)


def _highest_over(
    field: NullField, space: Space, starts: Array, bins: Array, counts: Array, errors: Array, tiles: list[Array]
) -> Array:
    highest = np.full(len(starts) - 1, space.statistic.lowest)
    for own in tiles:
        tile = NullTile(field, space, own, alone=False)
        sources = tile.sources(slice(None), _PLAIN_STRENGTH)
        cell_of = np.repeat(np.arange(len(tile.starts), dtype=np.uint32), np.diff(tile.starts, append=len(field.means)))
        by_cell, offsets = np.ascontiguousarray(sources.logs.T), sources.offsets + sources.logs @ tile.means
        for first in range(0, len(highest), 16):
            merged, sums = _merge_and_sum(starts[first : first + 17], bins, counts, cell_of, by_cell)
            merged[:, len(tile.starts) :] = penalties = tile.penalty_counts(errors[first : first + 16])
            sums += penalties @ by_cell[len(tile.starts) :]
            tile.raise_to_highest(
                merged, (sums - offsets)[:, :, None], sources.strengths[:, None], highest[first : first + 16]
            )
    return highest


@kernel
def _merge_and_sum(starts: Array, bins: Array, counts: Array, cell_of: Array, logs: Array) -> tuple[Array, Array]:
    """Each simulation's counts per cell, and their product with (cells, rows) `logs`, skipping empty cells."""
    merged = np.zeros((len(starts) - 1, len(logs)), np.float32)
    sums, partial_sums = np.zeros((len(merged), logs.shape[1])), np.zeros(logs.shape[1], np.float32)
    occupied = np.empty(len(logs) + 1, np.uint32)
    for simulation in range(len(merged)):
        size = 0
        for i in range(np.uint64(starts[simulation]), np.uint64(starts[simulation + 1])):
            cell = occupied[size] = cell_of[bins[i]]
            size += merged[simulation, cell] == 0
            merged[simulation, cell] += counts[i]
        for first in range(0, size, 256):
            partial_sums[:] = 0
            for cell in occupied[first : min(first + 256, size)]:
                count = merged[simulation, cell]
                for row in range(len(partial_sums)):
                    partial_sums[row] += count * logs[cell, row]
            for row in range(len(partial_sums)):
                sums[simulation, row] += partial_sums[row]
    return merged, sums
