"""The ways to explore a `Density`: quadrature in a few dimensions, and emcee and dynesty in more."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.fitting.integrals import cubature
from gammalike.models.model import Model
from gammalike.progress import track
from gammalike.significance.bayes.density import Density
from gammalike.sky.values import Array

MOST_FOR_QUADRATURE = 3
SAMPLES = 2**16
USUAL_STEPS, MAX_STEPS = 20_000, 10_000_000
# By the number of dimensions: into how many parts a prior is cut at first, and the largest share of one cell.
_PRIOR_PARTS, _LARGEST = {1: 64, 2: 10, 3: 2}, {1: 2e-4, 2: 1e-3, 3: 5e-3}
_TOLERANCES = (1e-4, 1e-4, 2e-3, 2e-2)
_MOST_POINTS, _LEFT_OUT = 300_000, 1e-3
# A chain must be this many autocorrelation times long, and goes on until it is worth so many independent samples.
_LEAST_TIMES, _WANTED_SAMPLES, _STEPS_AT_ONCE = 50, 4000, 500
_AGREEMENT = 1.1
_LIVE_POINTS = 500
_FOLD = 5.0


class Draws(NamedTuple):
    """Weighted points of a posterior."""

    points: Array
    log_likelihoods: Array
    log_weights: Array
    effective_size: float
    """How many independent samples would be as precise."""
    boxes: tuple[Array, Array] | None = None
    """The corners and widths that quadrature points stand for."""


def choose_method(method: str, dimensions: int, sampler: str, most: int = MOST_FOR_QUADRATURE) -> str:
    if method not in ("auto", "quadrature", sampler):
        raise unknown("method", method, ("auto", "quadrature", sampler))
    if method == "quadrature" and dimensions > most:
        raise InputError(f'Quadrature takes up to {most} parameters here, not {dimensions}. Use method="{sampler}".')
    return ("quadrature" if dimensions <= most else sampler) if method == "auto" else method


def quadrature(density: Density, *, fine: bool = False) -> cubature.Nodes:
    """`fine` resolves the posterior, and not only its integral."""
    dimensions, costly = len(density.axes), isinstance(density.model, Model)
    largest = max(_LARGEST.get(dimensions, 1.0), 0.02 * costly) if fine else 1.0
    return cubature.integrate(
        density, _edges(density), [max(_TOLERANCES[dimensions], 0.01 * costly)], _MOST_POINTS, largest
    )


def log_part_below(density: Density, level: float) -> float:
    """ln ∫ L · prior where ln L is below a level far under its peak."""
    mode, reach = density.mode, math.sqrt(2 * max(density.highest_likelihood - level, 1))
    farther = mode.point[:, None] + np.outer(mode.errors, reach * np.array([-9, -3, -1.5, -1, 1, 1.5, 3, 9]))
    edges = [
        np.union1d(own, more.clip(*bounds))
        for own, more, bounds in zip(_edges(density), farther, density.bounds.T, strict=True)
    ]

    def folded(points: Array) -> Array:
        # A steep fall in place of a cliff shows the cells where the level is. It adds a known share.
        both = density(points)
        return np.asarray(both[:, :1] - _FOLD * np.maximum(both[:, 1:] - level, 0))

    return cubature.integrate(folded, edges, [0.03], _MOST_POINTS // 5).log_integral() - math.log(_FOLD / (_FOLD - 1))


def _edges(density: Density) -> list[Array]:
    edges, dimensions = [], len(density.axes)
    for row, axis in enumerate(density.axes):
        places = np.concatenate([*density.extent(row), density.mode.point[row : row + 1]])
        if axis.proper:
            parts = np.linspace(
                0, 1, min(_PRIOR_PARTS[dimensions], 6 if isinstance(density.model, Model) else 99) + 1
            ).clip(1e-9, 1 - 1e-9)
            places = np.append(
                places,
                axis.coordinate(axis.quantile(parts[1:-1] if np.isfinite(density.bounds[:, row]).all() else parts)),
            )
        places = np.unique(places)
        edges.append(places[np.diff(places, append=np.inf) > 1e-6 * density.mode.errors[row]])
    # A tail that widens as it goes holds more than any line through the mode shows.
    while np.isinf(density.bounds).any() and (wider := _widened(density, edges)):
        edges = wider
    return edges


def _widened(density: Density, edges: list[Array]) -> list[Array] | None:
    """More edges on each open side whose last cells hold a part of the integral; None if there is no such side."""
    nodes, mode, wider = cubature.integrate(density, edges, [0.3], _MOST_POINTS), density.mode, []
    shares = np.exp(nodes.log_masses() - max(nodes.log_integral(), -1e300))
    for row, (axis, places) in enumerate(zip(edges, nodes.points.T, strict=True)):
        for end, last, bound in zip(
            axis[[0, -1]], (places < axis[1], places > axis[-2]), density.bounds[:, row], strict=True
        ):
            if math.isinf(bound) and shares[last].sum() > _LEFT_OUT:
                density.require_within_reach(row, end)
                axis = np.sort(np.append(axis, mode.point[row] + (end - mode.point[row]) * np.array([4, 16])))
        wider.append(axis)
    return wider if sum(map(len, wider)) > sum(map(len, edges)) else None


def draw(density: Density, method: str, steps: int, random: np.random.Generator) -> Draws:
    if not density.axes:
        raise InputError("The model has no free parameter, so there is no posterior.")
    if method == "emcee":
        return _chain(density, steps, random)
    nodes = quadrature(density, fine=True)
    error = max(math.exp(nodes.log_masses().max() - nodes.log_integral()), nodes.errors[0])
    return Draws(nodes.points, nodes.values[:, 1], nodes.log_masses(), error**-2, (nodes.corners, nodes.widths))


def spread(corners: Array, widths: Array, log_weights: Array, random: np.random.Generator) -> Array:
    """Equally weighted points that fill weighted boxes."""
    cumulative = np.exp(log_weights - log_weights.max()).cumsum()
    chosen = np.searchsorted(cumulative, (np.arange(SAMPLES) + random.random()) / SAMPLES * cumulative[-1])
    return random.permutation(corners[chosen] + widths[chosen] * random.random((SAMPLES, corners.shape[1])))


def _chain(density: Density, most: int, random: np.random.Generator) -> Draws:
    import emcee

    mode, dimensions = density.mode, len(density.axes)
    for row in range(dimensions):
        density.extent(row)
    walkers = max(32, 4 * dimensions)
    trials = random.multivariate_normal(
        np.zeros(dimensions), mode.covariance / np.outer(mode.errors, mode.errors), 20 * walkers
    )
    low, high = density.bounds
    # Reflected at the bounds, since the mode may lie on some.
    trials = mode.point + 0.5 * trials * mode.errors
    trials = np.where(trials < low, 2 * low - trials, np.where(trials > high, 2 * high - trials, trials))
    starts = [point for point in trials[: 2 * walkers] if np.isfinite(density(point[None])[0, 0])]
    starts = starts if len(starts) >= walkers else list(trials[np.isfinite(density(trials)[:, 0])])
    if len(starts) < walkers:
        raise InputError("The posterior is zero almost everywhere round its peak, so no chain can start.")

    def log_density(scaled: Array) -> Array:
        return density(mode.point + scaled * mode.errors)

    moves = [(emcee.moves.DEMove(), 0.8), (emcee.moves.StretchMove(), 0.2)]
    sampler = emcee.EnsembleSampler(walkers, dimensions, log_density, moves=moves, vectorize=True)
    seeded = np.random.RandomState(random.integers(2**32)).get_state()
    state = emcee.State((np.array(starts[:walkers]) - mode.point) / mode.errors, random_state=seeded)
    for first in track(range(0, most, _STEPS_AT_ONCE), "Sampling", math.ceil(most / _STEPS_AT_ONCE)):
        state = sampler.run_mcmc(state, min(_STEPS_AT_ONCE, most - first))
        burn = sampler.iteration // 5
        chain = sampler.get_chain(discard=burn)
        with np.errstate(invalid="ignore", divide="ignore"):
            time = float(np.nan_to_num(emcee.autocorr.integrated_time(chain, tol=0), nan=np.inf).max(initial=1.0))
            disagreement = float(np.sqrt(1 + chain.mean(axis=0).var(axis=0) / chain.var(axis=0).mean(axis=0)).max())
        converged = len(chain) >= _LEAST_TIMES * max(time, 2) and disagreement < _AGREEMENT
        if converged and len(chain) * walkers / time >= _WANTED_SAMPLES:
            break
    if not converged:
        raise InputError(
            f"The chain is too short: after {most} steps it keeps {len(chain)}, but needs {_LEAST_TIMES} "
            f"autocorrelation times of {time:.0f} or more steps, and walkers that agree "
            f"(their R-hat is {disagreement:.2f}). Allow more steps."
        )
    thin = max(len(chain) * walkers // SAMPLES, int(time / 8), 1)
    points = mode.point + sampler.get_chain(discard=burn, thin=thin, flat=True) * mode.errors
    heights = sampler.get_blobs(discard=burn, thin=thin, flat=True)
    return Draws(points, heights, np.zeros(len(points)), len(chain) * walkers / time)


def log_evidence(density: Density, method: str, random: np.random.Generator) -> tuple[float, float]:
    """ln ∫ L^power · prior, and its error."""
    if method == "nested" and density.axes:
        return _nested(density, random)
    nodes = quadrature(density)
    return nodes.log_integral(), float(nodes.errors[0])


def _nested(density: Density, random: np.random.Generator) -> tuple[float, float]:
    """An improper or default prior is sampled through a Cauchy distribution round the mode, and divided by it."""
    import dynesty

    stand_in = np.array([not axis.proper for axis in density.axes]) | density.defaulted
    rows, others = np.flatnonzero(stand_in), np.flatnonzero(~stand_in)
    for row in rows.tolist():
        density.extent(row)
    centres, widths = (
        (density.mode.point[rows], 3 * density.mode.errors[rows]) if len(rows) else (np.empty(0), np.empty(0))
    )
    first, last = np.arctan((density.bounds[:, rows] - centres) / widths)

    def transform(unit: Array) -> Array:
        point = np.empty(len(unit))
        point[rows] = centres + widths * np.tan(first + unit[rows] * (last - first))
        point[others] = [density.axes[row].coordinate(density.axes[row].quantile(unit[row])) for row in others]
        return point

    def log_likelihood(point: Array) -> float:
        cauchy = -np.log((1 + ((point[rows] - centres) / widths) ** 2) * widths * (last - first)).sum()
        priors = (
            sum(float(density.axes[row].log_measure(point[row])) for row in rows) + density.log_areas(point[None])[0]
        )
        return float(density.power * density.log_likelihood(point[None])[0] + priors - cauchy)

    sampler = dynesty.NestedSampler(
        log_likelihood, transform, len(stand_in), nlive=_LIVE_POINTS, bootstrap=0, enlarge=1.5, rstate=random
    )
    with warnings.catch_warnings():
        # It remarks on its own efficiency, which does not bear on the result.
        warnings.simplefilter("ignore", UserWarning)
        sampler.run_nested(dlogz=0.1, print_progress=False)
    return float(sampler.results.logz[-1]), float(sampler.results.logzerr[-1])
