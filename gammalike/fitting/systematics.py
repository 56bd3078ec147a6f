"""Learns from a field how wrong its model is, so that an analysis can allow for that."""

import math
from collections.abc import Sequence

import numpy as np

from gammalike.fitting.newton import maximise
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.state import State
from gammalike.likelihood.sums import parts_of, plane_information
from gammalike.likelihood.systematics.correction import Correction
from gammalike.likelihood.systematics.diffuse import DiffuseModes
from gammalike.likelihood.systematics.images import PLACE, SHAPE, ImageModes
from gammalike.likelihood.systematics.marginal import likeliest_factor, likeliest_prior
from gammalike.models.model import Model
from gammalike.models.shapes import Point
from gammalike.models.sources import Source
from gammalike.parallel import thread_map
from gammalike.sky.values import Array

BRIGHT = 300.0
"""The square of a source's signal-to-noise ratio from which the PSF's error is as large as the noise in its image."""
# With fewer photons than this, no error of a likely size would show.
_LEAST_PHOTONS = 50
# An error is learnt to first order about the last one. That is repeated if its size changes by more than this.
_LINEAR, _MOST_ROUNDS = 0.08, 3
_TOLERANCE = 0.03
# An error whose hard part is above this share of its even part may be emission that the model lacks.
_MISSING = 0.7


def learn(data: Dataset, model: Model) -> tuple[Dataset, Model]:
    """The data with the likeliest correction, starting from theirs; and the model at the last fit on the way."""
    if not model.backgrounds or data.bins.photons < _LEAST_PHOTONS:
        return data._corrected(None), model
    for _ in range(_MOST_ROUNDS):
        likelihood, old = SkyLikelihood(Design(data), model), data.correction
        values = maximise(likelihood, tolerance=_TOLERANCE).values if likelihood.names else likelihood.start
        if (state := likelihood.at(values)).log_likelihood == -math.inf:
            break
        model = likelihood.model_at(values)
        images = _image_errors(state, model)
        data = with_correction(data, model, _diffuse_error(likelihood, state, model, images), images)
        if abs(error_size(data.correction) - error_size(old)) < _LINEAR and _imaged(data.correction) == _imaged(old):
            break
    return data, model


def with_image_errors(data: Dataset, state: State, model: Model) -> Dataset:
    """With only those learnt again, at this state of a fitted model."""
    images = _image_errors(state, model) if model.backgrounds else []
    return with_correction(data, model, data.correction and data.correction.diffuse, images)


def with_correction(data: Dataset, model: Model, diffuse: DiffuseModes | None, images: Sequence[ImageModes]) -> Dataset:
    """Of these modes. It starts at its best for the model."""
    if not diffuse and not images:
        return data._corrected(None)
    correction = Correction(data.bins.size, diffuse, images)
    if data.correction and data.correction.fingerprint == correction.fingerprint:
        return data
    solution = SkyLikelihood(Design(data._corrected(correction)), model, []).at(np.empty(0)).solution
    return data._corrected(correction.starting_at(solution or correction.start))


def with_image_error(data: Dataset, model: Model, name: str) -> Dataset:
    """With at least the nominal error in the shape of one point's image, if it is bright. `model` is fitted."""
    if not model.backgrounds or not (nominal := image_modes(Design(data), [model.source(name)])):
        return data
    diffuse = data.correction and data.correction.diffuse
    images: Sequence[ImageModes] = data.correction.images if data.correction else ()
    amplitudes = sum((one.amplitudes for one in images if one.source.name == name), np.zeros(nominal[0].size))
    amplitudes[SHAPE] = amplitudes[SHAPE].clip(1)
    others = [one for one in images if one.source.name != name]
    return with_correction(data, model, diffuse, [*others, nominal[0].scaled(amplitudes)])


def error_size(correction: Correction | None) -> float:
    prior = correction and correction.diffuse and correction.diffuse.prior
    return math.hypot(prior.size, prior.energy_size, prior.hard_size) if prior else 0.0


def _imaged(correction: Correction | None) -> set[str]:
    return {one.source.name for one in correction.images} if correction else set()


def _pulls(state: State, shifts: Array | None) -> Array:
    """n / λ in the rows, as it would be to first order without these shifts of the state's correction."""
    ratios, correction = state.counts * state.inverse, state.design.correction
    return ratios + state.weights * correction.counts(shifts) if correction and shifts is not None else ratios


def image_modes(design: Design, sources: Sequence[Source]) -> list[ImageModes]:
    """The nominal ones of those sources that are bright points."""
    points, bright = [one for one in sources if isinstance(one.shape, Point)], []
    for source, (_, footprint, _, coefficients) in zip(points, parts_of(design, points), strict=True):
        if (information := plane_information(design, (footprint.totals[0] * coefficients).sum(axis=1))).sum() > BRIGHT:
            bright.append((source, information))
    return list(thread_map(lambda pair: ImageModes(design.data, *pair), bright))


def _image_errors(state: State, model: Model) -> list[ImageModes]:
    """Those that the data ask for, with the diffuse error held."""
    if not (nominal := image_modes(state.design, model.sources)):
        return []
    shifts = None
    if state.design.correction and state.solution:
        shifts = state.solution.shifts * (
            np.arange(state.design.correction.size) >= state.design.correction.diffuse_size
        )
    pulls, weights, needed = _pulls(state, shifts), state.weights, []
    for modes in nominal:
        gradient, information = modes.project(pulls) - modes.totals, modes.gram(weights)
        amplitudes, moves = np.zeros(modes.size), modes.source.shape.ra.free and modes.source.shape.dec.free
        # More freedom of shape than the nominal would hide close pairs. A catalogue's position can be further off.
        for group, largest in ((SHAPE, 1.0), (slice(PLACE.start + 2 * moves, PLACE.stop), 2.0)):
            amplitudes[group] = likeliest_factor(gradient[group], information[group, group], largest)
        if amplitudes.any():
            needed.append(modes.scaled(amplitudes))
    return needed


def _diffuse_error(
    likelihood: SkyLikelihood, state: State, model: Model, images: Sequence[ImageModes]
) -> DiffuseModes | None:
    """The likeliest, or None. Where it seems to be missing emission, a flatter one is tried too."""
    bins = likelihood.design.data.bins
    gain, modes = _likeliest(likelihood, state, DiffuseModes(bins, model.backgrounds), images)
    if modes and modes.prior and modes.prior.hard_size > _MISSING * modes.prior.size:
        other_gain, other = _likeliest(likelihood, state, DiffuseModes(bins, model.backgrounds, flat=True), images)
        return other if other_gain > gain else modes
    return modes


def _likeliest(
    likelihood: SkyLikelihood, state: State, modes: DiffuseModes, images: Sequence[ImageModes]
) -> tuple[float, DiffuseModes | None]:
    """These modes with their best prior, and its gain. Fitted parameters and the images' errors are marginalised."""
    bins, values = likelihood.design.data.bins, np.array(state.values)
    every, size = Correction(bins.size, modes, images), modes.size
    pulls = _pulls(state, state.solution and state.solution.shifts)
    gradient, information = every.project(pulls) - every.totals, every.information(state.weights)

    own = state.information_alone
    loose = likelihood.inside_limits(values) & (np.diag(own) > 0)
    cross, own = state.cross_with(every)[:, loose], own[np.ix_(loose, loose)]
    # A shape that the data hardly fix cannot go beyond its linear range.
    own = own + np.diag(likelihood.trust_radii(values)[loose].clip(1e-100) ** -2 + 1e-9 * np.diag(own))
    penalised = information[size:, size:] + np.eye(every.size - size)
    others = np.block([[own, cross[size:].T], [cross[size:], penalised]])
    scale = np.diag(others) ** -0.5
    shared = np.vstack([cross[:size].T, information[size:, :size]]) * scale[:, None]
    their_gradient = np.r_[
        (state.slopes.dot(likelihood.design.lattice.to_sites(pulls)) - state.photons)[loose], gradient[size:]
    ]
    scaled = np.tril(others * np.outer(scale, scale))
    response = np.linalg.pinv(scaled + np.tril(scaled, -1).T, 1e-10, hermitian=True) @ shared

    left = information[:size, :size] - shared.T @ response
    gain, prior = likeliest_prior(modes.basis, gradient[:size] - (their_gradient * scale) @ response, left)
    return gain, modes.with_prior(prior, np.diag(information)[:size]) if prior else None
