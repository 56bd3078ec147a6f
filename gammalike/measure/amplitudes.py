"""The likelihood of a source's photons in one band or time bin, where the model is a sum of fixed images."""

import math
from functools import partial

import numpy as np

from gammalike.likelihood.design import Modes
from gammalike.likelihood.linear import TOLERANCE, Linear, maximise_linear
from gammalike.likelihood.maps.amplitude import best_photons
from gammalike.likelihood.quadratic import bounded_step
from gammalike.measure.flux_curve import FluxCurve
from gammalike.sky.values import Array

# In TS: how well an emitter's expected photons must stand out to be refitted, or else how much refitting must gain.
_MEASURABLE, _DEMANDED = 9.0, 6.0


def amplitude_curve(
    counts: Array,
    own: Array,
    fixed: Array,
    total: float,
    loose: Array,
    photons: Array,
    always: Array,
    cost: float = 1.0,
    errors: Modes | None = None,
) -> FluxCurve:
    """For expected counts of amplitude × `own` + `fixed` + Σ `photons` × `loose`. `total` is that of `fixed`.

    `own` and each row of `loose` give one photon in all, but in a local problem `own` has a `cost` that only nears 1.
    A loose emitter is refitted `always`, or if these counts
    measure it or disagree with it. A faint one is otherwise held: it cannot go below zero, so it would only ever
    take photons. The model's `errors` are always refitted.
    """
    seen = counts > 0
    counts, own, fixed, loose = counts[seen], own[seen], fixed[seen], loose[:, seen]
    errors = errors or Modes(np.zeros((0, len(seen))), np.zeros(0), np.zeros((0, 0)))
    amplitudes = partial(_Amplitudes, counts, own, cost, errors._replace(counts=errors.counts[:, seen]))
    free = amplitudes(fixed, total, loose, photons).worth_refitting(always) if len(loose) else np.zeros(0, bool)
    held = photons * ~free
    return amplitudes(fixed + held @ loose, total + held.sum(), loose[free], photons[free]).curve()


class _Amplitudes:
    """The parameters are the photons of the source and of each loose emitter, less those at a starting point.

    The shifts of any errors come last.
    """

    def __init__(
        self,
        counts: Array,
        own: Array,
        cost: float,
        errors: Modes,
        fixed: Array,
        total: float,
        loose: Array,
        photons: Array,
    ) -> None:
        self._counts, self._own, self._total = counts, own, total
        self._costs = np.r_[cost, np.ones(len(loose)), errors.totals]
        self._rest = np.maximum(fixed + photons @ loose, 1e-30)
        self._first = best_photons(counts, own / self._rest / cost)[0] / cost
        self._point = np.r_[max(self._first, 1.0), photons, 0 * errors.totals]
        self._is_error = np.arange(len(self._point)) > len(loose)
        self._stiffness = np.pad(errors.stiffness, (1 + len(loose), 0))
        base = self._rest + self._point[0] * own
        self._matrix, self._work = np.vstack([own, loose, errors.counts]) / base, np.empty((2, len(counts)))
        self._origin = counts @ np.log(base) - total - self._point @ self._costs
        self._solved: dict[float, Array] = {}

    def _maximise(self, start: Array, free: Array) -> tuple[float, Array, Array]:
        shifts, lowest = start.copy(), np.where(self._is_error, -math.inf, -self._point)
        lower, upper = np.where(free, lowest, start), np.where(free, math.inf, start)
        model = Linear(self._counts, self._matrix, self._costs, self._stiffness, lower, upper)
        value, gradient, hessian = maximise_linear(model, shifts, self._work, TOLERANCE)
        # The value includes the gain of this last step, which matters to the errors.
        return (
            value + self._origin,
            shifts + bounded_step(hessian, gradient, lower - shifts, upper - shifts)[0],
            hessian,
        )

    def _start(self, amplitude: float) -> Array:
        return np.r_[amplitude - self._point[0], 0 * self._point[1:]]

    def worth_refitting(self, always: Array) -> Array:
        free = self._point**2 * (self._matrix**2 @ self._counts) > _MEASURABLE
        free |= np.r_[True, always, self._is_error[1 + len(always) :]]
        while not free.all():
            value, shifts, _ = self._maximise(self._start(self._first), free)
            held = np.flatnonzero(~free)
            gains = [2 * (self._maximise(shifts, free | (np.arange(len(free)) == row))[0] - value) for row in held]
            if max(gains) < _DEMANDED:
                break
            free[held[np.argmax(gains)]] = True
        return np.asarray(free[1 : 1 + len(always)])

    def _height(self, amplitude: float) -> float:
        if len(self._point) == 1:
            return float(
                self._counts @ np.log(self._rest + amplitude * self._own) - self._total - amplitude * self._costs[0]
            )
        start, others = self._start(amplitude), np.arange(len(self._point)) > 0
        nearest = self._solved[min(self._solved, key=lambda known: abs(known - amplitude))]
        value, self._solved[amplitude], _ = self._maximise(np.where(others, nearest, start), others)
        if value == -math.inf:
            value, self._solved[amplitude], _ = self._maximise(start, others)
        return value

    def curve(self) -> FluxCurve:
        _, shifts, hessian = self._maximise(self._start(self._first), np.ones(len(self._point), bool))
        self._solved[best := max(float(self._point[0] + shifts[0]), 0.0)] = shifts
        return FluxCurve(self._height, best, hessian[0, 0], self._counts.sum())
