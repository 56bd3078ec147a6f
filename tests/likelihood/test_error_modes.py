"""The modes of a model's errors, against plain matrices and closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import minimize

import gammalike as gl
from gammalike.fitting.allowance import allowing_for_errors
from gammalike.fitting.systematics import image_modes, with_correction
from gammalike.likelihood.design import Design
from gammalike.likelihood.mirror import mirrored_counts
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.prediction import null_simulator
from gammalike.likelihood.systematics.diffuse import DiffuseModes
from gammalike.likelihood.systematics.prior import ErrorPrior
from tests import wrong_skies
from tests.fields import Field


@pytest.fixture(scope="module")
def corrected():
    """With a diffuse error and an image's."""
    source = wrong_skies.plane().source("bright", 0.3, -0.2, 6000)
    data, model = wrong_skies.with_blobs(source), gl.Model([gl.Background(), source])
    data = allowing_for_errors(data, model, True)
    return with_correction(data, model, data.correction.diffuse, image_modes(Design(data), [source])), model


def test_transforms_equal_the_sums_over_a_plain_matrix(corrected):
    correction, random = corrected[0].correction, np.random.default_rng(0)
    matrix = correction.matrix().astype(float)
    shifts, weights = random.normal(size=len(matrix)), random.random(matrix.shape[1])
    for quick, plain in (
        (correction.counts(shifts), shifts @ matrix),
        (correction.project(weights), matrix @ weights),
        (np.tril(correction.information(weights)), np.tril(matrix * weights @ matrix.T)),
    ):
        np.testing.assert_allclose(quick, plain, atol=1e-5 * np.abs(plain).max())
    cube = np.zeros((6, 32 * 32))
    correction.add_to_cubes(shifts, [cube])
    bins = corrected[0].bins
    np.testing.assert_allclose(cube[bins.plane, bins.pixel], shifts @ matrix, atol=1e-3)
    assert cube.sum() == pytest.approx(shifts @ correction.totals, rel=1e-6)


def test_ln_l_is_the_maximum_of_the_penalised_likelihood(corrected):
    data, model = corrected
    plain = SkyLikelihood(Design(data._corrected(None)), model, []).at(np.empty(0))
    matrix, totals = data.correction.matrix().astype(float), data.correction.totals
    whitening = np.linalg.inv(np.linalg.cholesky(matrix * plain.weights @ matrix.T + np.eye(len(matrix)))).T

    def loss(white):
        shifts = whitening @ white
        expected = np.maximum(plain.expected + shifts @ matrix, 1e-9)
        value = plain.counts @ np.log(expected / plain.expected) - shifts @ totals - shifts @ shifts / 2
        return -value, -(matrix @ (plain.counts / expected) - totals - shifts) @ whitening

    gain = -minimize(loss, np.zeros(len(matrix)), jac=True, method="L-BFGS-B").fun
    ours = SkyLikelihood(Design(data), model, []).log_likelihood(np.empty(0))
    assert gain > 100
    assert ours - plain.log_likelihood == pytest.approx(gain, abs=0.01)


def test_the_information_is_the_curvature_of_that_maximum(corrected):
    likelihood = SkyLikelihood(Design(corrected[0]), gl.fit(*corrected).model)
    information = likelihood.at(likelihood.start).information
    for row in likelihood.rows("background.norm", "bright.flux"):
        step = np.eye(len(information))[row] * information[row, row] ** -0.5 / 3
        below, middle, above = (likelihood.log_likelihood(likelihood.start + sign * step) for sign in (-1, 0, 1))
        assert 9 * (2 * middle - below - above) == pytest.approx(1, abs=0.02)


def test_null_simulations_draw_errors_of_the_size_of_the_prior():
    field = Field(gl.WcsGrid.around((10, 20), 30, 0.2), np.array([2e4, 3e4]), 1e7, 0.2)
    data, model = field.observe()
    modes = DiffuseModes(data.bins, model.backgrounds)
    modes = modes.with_prior(ErrorPrior(0.05, 0.8, 3.0, 0.0, 0.0), modes.basis.information)
    simulate, random = null_simulator(with_correction(data, model, modes, []), model), np.random.default_rng(0)
    errors = np.array([simulate(random).components[0].counts.data / field.background - 1 for _ in range(60)])
    assert errors[..., 5:-5, 5:-5].std() == pytest.approx(0.05, rel=0.1)


@given(st.floats(-2, 3.5), st.integers(0, 1000))
def test_mirrored_counts_are_poisson_and_fall_as_the_counts_rise(exponent, seed):
    random, means = np.random.default_rng(seed), np.full(4000, 10**exponent)
    counts = random.poisson(means).astype(float)
    mirrored = mirrored_counts(counts, means, random.random(len(means)))
    shares = stats.poisson.cdf(mirrored - 1, means) + random.random(len(means)) * stats.poisson.pmf(mirrored, means)
    assert stats.kstest(shares, "uniform").pvalue > 1e-4
    assert mirrored[counts == counts.max()].max() <= mirrored[counts == counts.min()].max()
    assert exponent < 1 or np.corrcoef(counts, mirrored)[0, 1] < -0.95
