"""The profile likelihood of one flux, with errors and limits that hold at any number of photons."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gammalike.sky.values import Array

# In sigmas: how far the curve is always followed, and how closely it is interpolated where that matters.
_REACH, _TOLERANCE = 6.0, 0.01
_MOST_NODES = 200


class FluxCurve:
    """Amplitudes are in photons, as weighted over the bins that are used.

    What is interpolated is the signed root of the fall in TS against the root of the amplitude, which is nearly
    a straight line for few photons and a parabola for many.
    """

    def __init__(self, height: Callable[[float], float], best: float, curvature: float, photons: float) -> None:
        """`height` gives ln L with all else refitted, and is highest at `best`.

        A rough `curvature` there, and the `photons` of all emitters, set the first step.
        """
        self._height, self.best, self.top = height, best, height(best)
        self._nodes = {math.sqrt(best): 0.0}
        at_zero = height(0.0) if best else self.top
        self.ts = max(2 * (self.top - at_zero), 0.0)
        width = max(curvature, 1 / (1 + best + photons)) ** -0.5
        step = 0.8 * (math.sqrt(best + width) - math.sqrt(best))
        self._march(math.sqrt(best), step, 0.0)
        if best:
            self._march(math.sqrt(best), -step, 0.0)
        self._refine()

    def _root(self, place: float) -> float:
        fall = max(2 * (self.top - self._height(place**2)), 0.0)
        self._nodes[place] = math.copysign(math.sqrt(min(fall, 1e30)), place**2 - self.best)
        return self._nodes[place]

    def _march(self, place: float, step: float, until: float) -> None:
        """Upwards to `_REACH` and the amplitude `until`, or downwards to zero."""
        root = self._nodes[place]
        for _ in range(_MOST_NODES):
            if (step > 0 and root >= _REACH and place**2 >= until) or (step < 0 and place == 0):
                return
            if (ahead := max(place + step, 0.0)) == 0 and self.ts > root**2 + 100 and place > 0.01:
                # With next to no background the curve plunges just before zero.
                ahead = place / 2
            reached, wanted = self._root(ahead), max(1.2, 0.5 * abs(root))
            step = (ahead - place) * min(max(wanted / max(abs(reached - root), 1e-9), 0.5), 3.0)
            place, root = ahead, reached

    def _refine(self) -> None:
        pending = list(zip(places := sorted(self._nodes), places[1:], strict=False))
        while pending and len(self._nodes) < _MOST_NODES:
            self._interpolate()
            telling = [(a, b) for a, b in pending if self._nodes[a] < 2.5 and self._nodes[b] > -2.5]
            middles, pending = [(a + b) / 2 for a, b in telling], []
            for (a, b), middle, guess in zip(telling, middles, self._spline(middles), strict=True):
                # Close to the peak the root magnifies a fit's own tolerance.
                missed = abs(self._root(middle) - guess) > _TOLERANCE * (1 + 0.3 / (abs(guess) + 0.03))
                if missed or (self._nodes[b] - self._nodes[a] > 2 and b - a > 0.02):
                    pending += [(a, middle), (middle, b)]
        self._interpolate()
        near = [place for place, root in sorted(self._nodes.items()) if abs(root) < 2 * _REACH or place == 0]
        self._places = np.unique(np.linspace(near[:-1], near[1:], 25))
        self._roots = np.maximum.accumulate(self._spline(self._places))

    def _interpolate(self) -> None:
        from scipy.interpolate import Akima1DInterpolator

        places, roots = np.array(sorted(self._nodes.items())).T
        self._spline = Akima1DInterpolator(places, roots, method="makima")

    def crossing(self, sigma: Any) -> Any:
        """Where TS has fallen by sigma², below the peak if sigma is negative; or 0."""
        return np.interp(sigma, self._roots, self._places) ** 2

    def falls(self, amplitudes: Array) -> Array:
        """In TS, from the peak."""
        if amplitudes.max() > (last := max(self._nodes)) ** 2:
            self._march(last, last - sorted(self._nodes)[-2], float(amplitudes.max()))
            self._interpolate()
        return np.asarray(self._spline(np.sqrt(amplitudes)) ** 2)

    @property
    def errors(self) -> tuple[float, float]:
        """How far a 68% interval reaches below and above the best amplitude.

        The profile's own interval undercovers for few photons. These additions, of at most 1.4 photons, turn it into
        Garwood's exact interval for a bare Poisson count.
        """
        low, high = self.crossing([-1, 1])
        above = high - self.best
        return self.best - max(low - 1 / 3, 0.0), above + 2 / 3 + 0.36 / max(above, 0.5)

    def upper_limit(self, confidence: float) -> float:
        """For a flat prior.

        That is 3.0 photons at 95% when none is seen, and the profile's limit for a clear source.
        """
        heights, amplitudes = np.exp(-(self._roots**2) / 2), self._places**2
        areas = np.r_[0, np.cumsum(np.diff(amplitudes) * (heights[1:] + heights[:-1]))]
        return float(np.interp(confidence * areas[-1], areas, amplitudes))
