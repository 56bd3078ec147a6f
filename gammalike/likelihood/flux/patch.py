"""A test source anywhere in a small patch of sky, with any spectrum, at a cost that does not grow with the field.

Bins count in three ways. Those where the source may stand out enter exactly. Other nearby ones enter through
moments, which each position sums once for all spectra. The moments of the rest are smooth across the patch, and
are interpolated.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.flux.integral import FluxRule
from gammalike.likelihood.flux.marginal import log_volume, marginal_integral
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.linear import Linear, sum_of_products
from gammalike.likelihood.maps.block import Listed
from gammalike.likelihood.pixel_integrals import Edges, over_map, over_pixels
from gammalike.likelihood.poisson import SkyLikelihood, State
from gammalike.parallel import inner, kernel, thread_map
from gammalike.response.radial import Profiles
from gammalike.sky.directions import axes_at
from gammalike.sky.values import Array

# The columns of a result: the two integrals of `integrate`, the maximum of ln(L / L₀), and the flux there.
WHOLE, BELOW, HEIGHT, BEST_FLUX = range(4)
MOST_NODES = 600
_CHEBYSHEV = np.cos(np.pi * (np.arange(4) + 0.5) / 4)
_TO_WEIGHTS = np.linalg.inv(np.vander(_CHEBYSHEV))
# In half-widths of the patch: how far an image must be smooth for a bin to be interpolated.
_SMOOTH = 2.0
_FEW_BINS = 400
_LEAST_MEAN = 1e-30


def floored_height(state: State) -> float:
    """ln L, kept finite where the model forbids the data."""
    return float(state.counts @ np.log(np.maximum(state.expected, _LEAST_MEAN)) - state.total)


class Rest(NamedTuple):
    """The model without the test source, linear in the parameters that are marginalised, each over its `scales`."""

    inverse: Array
    slopes: Array
    """(parameters, bins): ∂ln λ."""
    totals: Array
    room: Array
    log_likelihood: float

    @classmethod
    def of(cls, likelihood: SkyLikelihood, scales: Array) -> Self:
        state = likelihood.at(likelihood.start)
        inverse = 1 / np.maximum(state.expected, _LEAST_MEAN)
        room = (np.array([likelihood.lower, likelihood.upper]) - likelihood.start) / scales
        return cls(
            inverse, state.slopes.scaled(scales, inverse), state.slopes.totals * scales, room, floored_height(state)
        )

    def log_volume(self, counts: Array) -> float:
        """See `marginal.log_volume`. The model must be at its maximum."""
        weighted, size = self.slopes * counts, len(self.totals)
        gradient, (lower, upper) = weighted.sum(axis=1) - self.totals, self.room
        return log_volume(weighted @ self.slopes.T, gradient, lower, upper, np.zeros(size), np.empty(size))


class _Bins(NamedTuple):
    listed: Listed
    starts: Array
    inverse: Array
    slopes: Array


class Patch:
    def __init__(
        self, folder: Folder, rest: Rest, image: Profiles, centre: Array, half_width: float, photons: Array, load: float
    ) -> None:
        """`photons` is the source's likely count in each plane. A bin is exact where that is `load` times its mean."""
        self._folder, self._rest, self._image, self._axes = folder, rest, image, axes_at(centre)
        self._half_width = half_width = math.radians(half_width)
        bins = folder.bins
        everything = Listed(bins.geometry, bins.corners, bins.plane, bins.counts, bins.sum_weight)
        ratios = np.empty((1, image.per_plane, bins.size))
        over_pixels(self._axes, image, bins.geometry, bins.corners, bins.plane, 0, bins.size, ratios)
        ratios = ratios[0].mean(axis=0) * rest.inverse
        information = np.bincount(bins.plane, bins.counts * ratios**2, len(photons))
        likely = 1.3 * photons + 2 + np.where(information > 0, np.maximum(information, 1e-200) ** -0.5, 0)
        self._limits = load / likely * (bins.size > _FEW_BINS)
        near = (ratios >= self._limits[bins.plane] / 2) | self._is_rough(bins.geometry[:3].T, image.core[bins.plane])
        chosen = np.flatnonzero(near)
        self._near = _Bins(
            Listed(bins.geometry.take(chosen, axis=1), *(array[chosen] for array in everything[1:])),
            np.searchsorted(chosen, bins.starts),
            rest.inverse[chosen],
            rest.slopes.take(chosen, axis=1),
        )
        self._beside_edge = any(
            self._is_rough(edges.ends.reshape(-1, 3), image.core.min()).any() for edges in bins.edges
        )

        counts = np.where(near, 0.0, bins.counts)
        far = _Bins(
            everything._replace(counts=counts, sum_weight=np.where(near, 0.0, bins.sum_weight)),
            bins.starts,
            rest.inverse,
            rest.slopes,
        )
        weighted = rest.slopes * counts
        self._totals, self._stiffness = rest.totals - weighted.sum(axis=1), weighted @ rest.slopes.T
        steps = _CHEBYSHEV * half_width if half_width else np.zeros(1)
        nodes = np.array([[1, east, north] for east in steps for north in steps]) @ self._axes
        nodes /= np.linalg.norm(nodes, axis=1, keepdims=True)
        self._far = np.array(list(thread_map(lambda node: _far_moments(node, image, far), nodes)))
        if not self._beside_edge:
            self._subtract_totals(nodes, self._far)

    def _is_rough(self, vectors: Array, core: Array) -> Array:
        """Whether an image changes quickly at these places as the source crosses the patch."""
        distance = np.sqrt(np.maximum(2 - 2 * vectors @ self._axes[0], 0))
        gap = np.maximum(np.minimum(distance, np.abs(distance - self._image.rim)) - 1.2 * self._half_width, 0)
        return np.asarray(core + gap**2 < (_SMOOTH * self._half_width) ** 2)

    def _subtract_totals(self, vectors: Array, moments: Array) -> None:
        bins, image = self._folder.bins, self._image
        for view, edges in zip(self._folder.instrument.views, bins.edges, strict=True):
            _subtract_totals(vectors, image, view.planes.start, edges, view.areas * ~bins.crowded[view.planes], moments)

    def integrate(
        self,
        vectors: Array,
        starts: Array,
        coefficients: Array,
        units: Array,
        origin: float,
        rule: FluxRule,
        nodes: Array,
    ) -> tuple[Array, Array]:
        """Rows `starts[i]:starts[i + 1]` of the (rows, planes, profiles) `coefficients` are spectra at `vectors[i]`.

        Each describes a flux of its `units`. Returns the (rows, 4) results, and how many of each row's `nodes` are set.
        """
        weights = np.ones((len(vectors), 1))
        if self._half_width:
            local = vectors @ self._axes.T
            east, north = (np.vander(local[:, k] / local[:, 0] / self._half_width, 4) @ _TO_WEIGHTS for k in (1, 2))
            weights = (east[:, :, None] * north[:, None]).reshape(len(vectors), -1)
        far = np.tensordot(weights, self._far, 1)
        if self._beside_edge:
            self._subtract_totals(vectors, far)
        results, used = np.empty((len(units), 4)), np.empty(len(units), np.int64)
        others = Linear(np.empty(0), self._near.slopes, self._totals, self._stiffness, *self._rest.room)
        arguments = coefficients, units, origin, rule, results, nodes, used
        _integrate(vectors, starts, self._image, self._near, self._limits, far, others, *arguments)
        return results, used


# A plane's moments are, for each profile: Σ n·r − T, then Σ n·r·∂ln λ for each parameter, then Σ n·r·r′ for each
# profile, and last Σ n·r³.


@kernel
def _subtract_totals(vectors: Array, image: Profiles, first: int, edges: Edges, areas: Array, moments: Array) -> None:
    axes, totals = np.zeros((3, 3)), np.empty((1, moments.shape[1], image.per_plane))
    for position in range(len(vectors)):
        axes[0, 0], axes[0, 1], axes[0, 2] = vectors[position, 0], vectors[position, 1], vectors[position, 2]
        totals[:] = 0.0
        over_map(axes, image, first, edges, areas, totals)
        for plane in range(moments.shape[1]):
            for j in range(image.per_plane):
                moments[position, plane, j, 0] -= totals[0, plane, j]


@kernel
def _shares(vector: Array, image: Profiles, bins: Listed) -> Array:
    axes, shares = np.zeros((3, 3)), np.empty((1, image.per_plane, len(bins.plane)))
    axes[0, 0], axes[0, 1], axes[0, 2] = vector[0], vector[1], vector[2]
    over_pixels(axes, image, bins.geometry, bins.corners, bins.plane, 0, len(bins.plane), shares)
    return shares[0]


@kernel
def _far_moments(vector: Array, image: Profiles, bins: _Bins) -> Array:
    moments = np.zeros((len(bins.starts) - 1, image.per_plane, len(bins.slopes) + image.per_plane + 2))
    _add_moments(_shares(vector, image, bins.listed), bins.listed.counts, bins, moments)
    return moments


@kernel
def _add_moments(shares: Array, counts: Array, bins: _Bins, moments: Array) -> None:
    parameters, space = len(bins.slopes), np.empty((2, 1024))
    for plane in range(len(moments)):
        for first in range(bins.starts[plane], bins.starts[plane + 1], 1024):
            last = min(first + 1024, bins.starts[plane + 1])
            once, twice = space[0, : last - first], space[1, : last - first]
            photons, inverse, summed = counts[first:last], bins.inverse[first:last], bins.listed.sum_weight[first:last]
            for j in range(len(shares)):
                share, row, linear, third = shares[j, first:last], moments[plane, j], 0.0, 0.0
                for i in range(len(share)):
                    once[i] = photons[i] * share[i] * inverse[i]
                    twice[i] = once[i] * inverse[i]
                    linear += once[i] - summed[i] * share[i]
                    third += twice[i] * inverse[i] * share[i] * share[i]
                row[0] += linear
                row[-1] += third
                for k in range(parameters):
                    row[1 + k] += sum_of_products(once, bins.slopes[k, first:last])
                for k in range(len(shares)):
                    row[1 + parameters + k] += sum_of_products(twice, shares[k, first:last])


@kernel
def _integrate(
    vectors: Array,
    starts: Array,
    image: Profiles,
    bins: _Bins,
    limits: Array,
    far: Array,
    others: Linear,
    coefficients: Array,
    units: Array,
    origin: float,
    rule: FluxRule,
    results: Array,
    nodes: Array,
    used: Array,
) -> None:
    for position in range(len(vectors)):
        shares, counts = _shares(vectors[position], image, bins.listed), bins.listed.counts.copy()
        exact, size = np.empty(len(counts) + 1, np.uint32), 0
        for i in range(len(counts)):
            stands_out = (shares[0, i] + shares[-1, i]) * bins.inverse[i] >= 2 * limits[bins.listed.plane[i]]
            exact[size] = i
            size += stands_out & (counts[i] > 0)
            counts[i] *= not stands_out
        _add_moments(shares, counts, bins, far[position])
        model = _linear_model(exact[:size], counts, bins, others)
        summed = Linear(
            counts, bins.slopes, model.totals[1:].copy(), model.stiffness[1:, 1:].copy(), others.lower, others.upper
        )
        point, work = np.zeros(len(model.totals)), np.empty((2, size + 1))
        for row in range(starts[position], starts[position + 1]):
            for k in range(size):
                i, ratio = exact[k], 0.0
                for j in range(len(shares)):
                    ratio += coefficients[row, bins.listed.plane[i], j] * shares[j, i]
                model.matrix[0, k] = max(ratio, 0.0) * bins.inverse[i]
            _set_far_bin(coefficients[row], far[position], summed, model)
            model.lower[0], model.upper[0] = math.exp(rule.low) / units[row], math.exp(rule.high) / units[row]
            point[:] = 0.0
            results[row, WHOLE], results[row, BELOW], results[row, HEIGHT], used[row] = marginal_integral(
                model, point, origin, len(point) > 1, rule, units[row], work, nodes[row]
            )
            results[row, BEST_FLUX] = point[0] * units[row]


@kernel
def _linear_model(exact: Array, summed: Array, bins: _Bins, others: Linear) -> Linear:
    """Of the amplitude and the `others`, in the `exact` bins and one more for all that are `summed` or far."""
    size = len(others.totals) + 1
    model = Linear(
        np.zeros(len(exact) + 1),
        np.zeros((size, len(exact) + 1)),
        np.zeros(size),
        np.zeros((size, size)),
        np.zeros(size),
        np.zeros(size),
    )
    for k, i in enumerate(exact):
        model.counts[k] = bins.listed.counts[i]
        for j in range(1, size):
            model.matrix[j, k] = bins.slopes[j - 1, i]
    weighted = np.empty(len(summed))
    for j in range(size - 1):
        total = others.totals[j]
        for i in range(len(summed)):
            weighted[i] = summed[i] * bins.slopes[j, i]
            total -= weighted[i]
        model.totals[j + 1], model.lower[j + 1], model.upper[j + 1] = total, others.lower[j], others.upper[j]
        for k in range(j + 1):
            stiffness = others.stiffness[j, k] + sum_of_products(weighted, bins.slopes[k])
            model.stiffness[j + 1, k + 1] = model.stiffness[k + 1, j + 1] = stiffness
    return model


@inner
def _set_far_bin(coefficients: Array, moments: Array, others: Linear, model: Linear) -> None:
    """The last bin is given the second and third moments of all that are not exact, as in `far_term`.

    It also takes the part of the `others` that resembles the source, which keeps the model concave.
    """
    parameters, cross = len(others.totals), model.matrix[1:, -1]
    linear, second, third = 0.0, 0.0, 0.0
    cross[:] = 0.0
    for plane in range(len(moments)):
        photons = 0.0
        for coefficient in coefficients[plane]:
            photons += coefficient
        for j, coefficient in enumerate(coefficients[plane]):
            row = moments[plane, j]
            linear += coefficient * row[0]
            second += coefficient * sum_of_products(coefficients[plane], row[1 + parameters :])
            third += coefficient * photons**2 * row[-1]
            for k in range(parameters):
                cross[k] += coefficient * row[1 + k]
    second = max(second, 1e-100)
    typical = min(max(third / second, 1e-4 * math.sqrt(second)), 10 * math.sqrt(second))
    count = second / typical**2
    model.counts[-1], model.matrix[0, -1], model.totals[0] = count, typical, second / typical - linear
    for j in range(parameters):
        most = math.sqrt(second * others.stiffness[j, j])
        cross[j] = min(max(cross[j], -most), most) / (count * typical)
        model.totals[j + 1] = others.totals[j] + count * cross[j]
        for k in range(j + 1):
            model.stiffness[j + 1, k + 1] = model.stiffness[k + 1, j + 1] = (
                others.stiffness[j, k] - count * cross[j] * cross[k]
            )
