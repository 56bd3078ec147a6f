"""A few hundred positions, with every test source there as a row of numbers over the cells round them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gammalike.likelihood.footprints import EVERYWHERE
from gammalike.likelihood.linear import sum_of_products
from gammalike.likelihood.logarithm import log
from gammalike.likelihood.pixel_integrals import Pixels, over_pixels
from gammalike.parallel import kernel
from gammalike.response.radial import Profiles
from gammalike.significance.nulls import peak
from gammalike.significance.nulls.cells import NullField, focus_round
from gammalike.significance.nulls.coupling import coupled_parameters, with_errors_following, with_faint_cells_reduced
from gammalike.significance.nulls.space import Space
from gammalike.sky.values import Array

_ROWS_AT_ONCE = 64


class Sources(NamedTuple):
    """Sources of fixed strength, as changes to the null. Column `row × strengths + strength` is one of them."""

    logs: Array
    """(columns, cells): ln(λ with the source / λ)."""
    offsets: Array
    """The log-likelihood ratio is (counts − means)·logs − offsets."""
    strengths: Array
    """The square root of each one's expected TS."""


class NullTile:
    def __init__(self, field: NullField, space: Space, own: Array, *, alone: bool) -> None:
        """A tile that is simulated `alone` has a margin of two steps, so that peaks there can be disowned.

        Its cells need not be those of any other tile, so the faint ones are replaced by a few that act alike.
        """
        instrument, rule = field.instrument, field.instrument.rule
        positions = np.concatenate([own, np.setdiff1d(space.within_two_steps(own), [-1, *own])]) if alone else own
        vectors, images = space.vectors[positions], [instrument.profiles(shape) for shape, _ in space.variants]
        core, rim = np.min([image.core for image in images], axis=0), max(image.rim for image in images)
        cells = field.cells([focus_round(space.vectors[own], core, rim)])
        self.starts, self.means = cells.starts, cells.means
        inverse = np.divide(1, self.means, out=np.zeros_like(self.means), where=self.means > 0)

        ratios: Array = np.empty((space.variant_count, len(positions), len(self.means)), np.float32)
        totals, first, exposure = np.empty(ratios.shape[:2]), 0, instrument.exposure_at(vectors)
        units, self._integrals = np.empty(space.variant_count), space.statistic.integrals
        for image, (_, spectra) in zip(images, space.variants, strict=True):
            forms = np.array([spectrum.unit_form(rule.energies) * rule.widths for spectrum in spectra])
            photons = forms @ instrument.typical_exposure
            forms /= photons[:, None]
            coefficients, chosen = rule.coefficients(exposure[:, None] * forms), slice(first, first + len(spectra))
            units[chosen] = [one.integral_gradient(*field.data.energy_range)[0] for one in spectra] / photons
            _fold(
                vectors,
                image,
                cells.rows.pixels,
                cells.rows.whole_planes,
                coefficients,
                cells.factors,
                inverse,
                ratios[chosen],
                totals[chosen],
            )
            first += len(spectra)
        ratios = ratios.reshape(totals.size, -1)

        slopes, photons = cells.slopes, totals.ravel() - ratios @ self.means
        self._mixing = np.zeros((0, 0))
        if cells.errors is not None:
            changes, self.means, self._mixing = with_errors_following(
                np.vstack([ratios, slopes]), self.means, cells.errors, field.factor
            )
            ratios, slopes = changes[: len(ratios)], changes[len(ratios) :].astype(float)
        slopes, room = coupled_parameters(ratios, slopes, cells.room, self.means)
        if alone:
            ratios, slopes, self.means = with_faint_cells_reduced(ratios, slopes, self.means)
        photons += ratios @ self.means
        self.tested = peak.TileModel(
            ratios, photons, units, slopes, slopes @ self.means, room, _links(space, positions), len(own)
        )
        loose = (room[0] < 0) & (room[1] > 0)
        self._loose_slopes, self._loose_room = slopes[loose].astype(np.float32), room[:, loose]
        weighted = slopes[loose] * self.means
        self._regression = (weighted.T @ np.linalg.pinv(weighted @ slopes[loose].T, 1e-8, hermitian=True)).astype(
            np.float32
        )

    def penalty_counts(self, errors: Array) -> Array:
        """Those of its last cells, from (simulations, modes) draws of the model's errors. It must not be `alone`."""
        means = self.means[len(self.starts) :]
        return np.asarray(means + np.sqrt(means) * (errors @ self._mixing.T))

    @property
    def own_rows(self) -> Array:
        return np.flatnonzero(np.arange(len(self.tested.totals)) % len(self.tested.links) < self.tested.owned)

    def sources(self, rows: Array | slice, strengths: Array) -> Sources:
        """Each test source with the refitted parameters lowered to match, as a fit would find them."""
        ratios = self.tested.ratios[rows]
        largest = np.full(len(ratios), math.inf)
        if len(self._loose_slopes):
            shifts = ratios @ self._regression
            ratios = ratios - shifts @ self._loose_slopes
            room = np.where(shifts > 0, -self._loose_room[0], self._loose_room[1])
            largest = (room / np.maximum(np.abs(shifts), 1e-30)).min(axis=1)
        return Sources(*_ladder(ratios, self.means, strengths, largest))

    def log_ratios(self, counts: Array, strengths: Array) -> tuple[Array, Array]:
        """(simulations, rows, strengths) log-likelihood ratios, and the (rows, strengths) strengths reached."""
        excess = counts - self.means.astype(np.float32)
        parts = [(excess @ part.logs.T - part.offsets, part.strengths) for part in self._all_sources(strengths)]
        ratios, reached = (np.concatenate(pieces, axis=-1) for pieces in zip(*parts, strict=True))
        return ratios.reshape(len(counts), -1, len(strengths)), reached.reshape(-1, len(strengths))

    def _all_sources(self, strengths: Array) -> Iterator[Sources]:
        for first in range(0, len(self.tested.totals), _ROWS_AT_ONCE):
            yield self.sources(slice(first, first + _ROWS_AT_ONCE), strengths)

    def fluxes(self, strength: float) -> Array:
        """For some of the test sources, the flux whose expected TS is about `strength` squared."""
        rows = self.own_rows[:: len(self.own_rows) // 24 + 1]
        ratios = self.tested.ratios[rows]
        logs = _ladder(ratios, self.means, np.array([strength]), np.full(len(rows), math.inf))[0]
        amplitudes = np.expm1(logs.max(axis=1).astype(float)) / np.maximum(ratios.max(axis=1), 1e-30)
        return np.asarray(amplitudes * self.tested.units[rows // len(self.tested.links)])

    def raise_to_highest(self, counts: Array, log_ratios: Array, reached: Array, highest: Array) -> None:
        """Raise each simulation's `highest` to the statistic of the best peak that this tile owns."""
        peak.raise_to_highest(
            self.tested, counts, _guesses(log_ratios, reached), self._integrals, peak.MARGIN, peak.PATIENCE, highest
        )


def _links(space: Space, positions: Array) -> Array:
    """For each position, itself and those within two steps, by their places in `positions`; then -1."""
    order = np.argsort(positions)
    near = np.hstack([positions[:, None], space.within_two_steps(positions)])
    places = order[np.searchsorted(positions[order], near).clip(max=len(order) - 1)]
    links = np.sort(np.where(positions[places] == near, places, -1), axis=1)
    links[:, :-1][links[:, :-1] == links[:, 1:]] = -1
    return np.ascontiguousarray(np.sort(links, axis=1)[:, :-26:-1])


@kernel
def _fold(
    vectors: Array,
    image: Profiles,
    pixels: Pixels,
    runs: Array,
    coefficients: Array,
    factors: Array,
    inverse: Array,
    ratios: Array,
    totals: Array,
) -> None:
    """Fill (spectra, positions, cells) `ratios` and `totals` from (positions, spectra, planes, j) coefficients."""
    size = len(factors)
    shares, counts = np.empty((1, image.per_plane, size)), np.empty(size)
    cuts, caps = np.full(len(runs), EVERYWHERE), np.zeros((len(runs) * image.per_plane, 4))
    for position in range(len(vectors)):
        over_pixels(vectors[position : position + 1], image, pixels, runs, cuts, caps, shares)
        for spectrum in range(len(ratios)):
            counts[:] = 0.0
            for plane in range(len(runs)):
                for j in range(image.per_plane):
                    coefficient = coefficients[position, spectrum, plane, j]
                    for cell in range(np.uint64(runs[plane, 1]), np.uint64(runs[plane, 1] + runs[plane, 2])):
                        counts[cell] += coefficient * shares[0, j, cell]
            for cell in range(size):
                ratios[spectrum, position, cell] = max(counts[cell], 0.0) * factors[cell] * inverse[cell]
            totals[spectrum, position] = sum_of_products(counts, factors)


@kernel
def _ladder(ratios: Array, means: Array, strengths: Array, largest: Array) -> tuple[Array, Array, Array]:
    """The arrays of `Sources`, with amplitudes up to `largest`. Any amplitude is valid; near the wanted one is best."""
    columns = len(ratios) * len(strengths)
    logs, offsets, reached = np.empty((columns, len(means)), np.float32), np.empty(columns), np.empty(columns)
    # Neighbouring rows need much the same correction to the first guess.
    correction = 1.0
    for row in range(len(ratios)):
        second, third = 1e-300, 0.0
        for cell in range(len(means)):
            second += means[cell] * ratios[row, cell] ** 2
            third += means[cell] * abs(ratios[row, cell]) ** 3
        # The expected TS grows as a² for a faint source, and more slowly once it outshines the background.
        plain_amplitude = strengths[0] / math.sqrt(second)
        plain_amplitude *= math.sqrt(1 + min(plain_amplitude * third / second, 30.0) / 3)
        amplitude = plain_amplitude * correction
        for rung in range(len(strengths)):
            column = row * len(strengths) + rung
            for _ in range(8):
                amplitude, plain, cross, excess = min(amplitude, largest[row], 1e30), 0.0, 0.0, 0.0
                for cell in range(len(means)):
                    x = max(amplitude * ratios[row, cell], -0.9)
                    logs[column, cell] = value = log(1 + x)
                    plain, cross, excess = (
                        plain + means[cell] * value,
                        cross + means[cell] * x * value,
                        excess + means[cell] * x,
                    )
                expected = max(2 * (plain + cross - excess), 1e-12)
                offsets[column], reached[column] = excess - plain, math.sqrt(expected)
                power = min(max(2 * cross / expected, 1.0), 2.0)
                if abs(reached[column] - strengths[rung]) < 0.5 or amplitude >= min(largest[row], 1e30):
                    break
                amplitude *= (strengths[rung] ** 2 / expected) ** (1 / power)
            if rung == 0 and abs(reached[column] - strengths[0]) < 0.5:
                correction = amplitude / plain_amplitude * (strengths[0] ** 2 / expected) ** (1 / power)
            amplitude *= (strengths[min(rung + 1, len(strengths) - 1)] ** 2 / expected) ** (1 / power)
    return logs, offsets, reached


@kernel
def _guesses(log_ratios: Array, reached: Array) -> Array:
    """√TS for each simulation and row, along the tangent at whichever strength fits best."""
    guesses = np.empty(log_ratios.shape[:2])
    for simulation in range(len(log_ratios)):
        for row in range(len(reached)):
            best = 0
            for rung in range(1, reached.shape[1]):
                best = rung if log_ratios[simulation, row, rung] > log_ratios[simulation, row, best] else best
            guesses[simulation, row] = reached[row, best] / 2 + log_ratios[simulation, row, best] / max(
                reached[row, best], 0.01
            )
    return guesses
