import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

import gammalike as gl
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.quadratic import bounded_step
from tests import fields
from tests.fields import FIELDS


@pytest.mark.parametrize("name", FIELDS)
def test_predicted_counts_match_brute_force(name):
    make, photons, apart = FIELDS[name]
    field = make()
    source = field.source("s", 0.3 * apart, -0.4 * apart, photons, 2.7)
    found, expected = (
        gl.predict(field.empty, gl.Model([source]))[0].data,
        field.plain_counts(source.position, source.spectrum),
    )
    assert found.sum() == pytest.approx(expected.sum(), rel=3e-4)
    assert np.sqrt(((found - expected) ** 2 / expected).sum() / expected.sum()) < 1e-3


@pytest.mark.parametrize("name", FIELDS)
def test_log_likelihood_is_the_sum_over_every_bin(name):
    make, photons, apart = FIELDS[name]
    field = make()
    on_rim = gl.Point(field.grid.coordinates.ravel()[0])
    rim = gl.Source("rim", on_rim, field.source("s", 0, 0, photons).spectrum)
    data, model = field.observe(field.source("s", 0.3 * apart, 0.1 * apart, 3 * photons), rim)
    expected, counts = gl.predict(data, model)[0].data, data.components[0].counts.data
    plain = (field.bin_weights * (counts * np.log(expected) - expected)).sum()
    assert gl.fit(data, model.frozen()).log_likelihood == pytest.approx(plain, abs=0.01)


def every_kind_of_parameter():
    field = fields.masked()
    disk = gl.Disk(fields.offset(field.centre, 0.9, 0.9), radius=gl.Parameter(0.3))
    blob = gl.Gaussian(fields.offset(field.centre, 0, -0.7), sigma=gl.Parameter(0.15))
    data, model = field.observe(
        field.source("point", -0.31, 0.05, 500),
        gl.Source("disk", disk, gl.LogParabola(density=2e-13, curvature=0.2, reference=1e4)),
        gl.Source("blob", blob, gl.CutoffPowerLaw(density=4e-13, cutoff=4e4, index=1.8, reference=1e4)),
    )
    return data, model.freed("background.tilt", "point.position", "disk.position", "blob.dec").linked(
        "blob.index", to="point.index"
    )


def test_gradient_and_hessian_match_differences():
    data, model = every_kind_of_parameter()
    likelihood = SkyLikelihood(Design(data), gl.fit(data, model).model)
    hessian = likelihood.hessian(likelihood.start)
    errors = np.diag(hessian) ** -0.5
    steps, away = np.diag(errors), likelihood.start + 0.7 * errors

    slopes = [
        (likelihood.log_likelihood(away + 0.05 * step) - likelihood.log_likelihood(away - 0.05 * step)) / 0.1
        for step in steps
    ]
    np.testing.assert_allclose(likelihood.gradient(away) * errors, slopes, atol=0.02)
    curvature = [
        (likelihood.gradient(likelihood.start - 0.5 * step) - likelihood.gradient(likelihood.start + 0.5 * step))
        for step in steps
    ]
    np.testing.assert_allclose(hessian * np.outer(errors, errors), curvature * errors, atol=0.03)


@given(st.integers(0, 10_000), st.integers(1, 8))
def test_bounded_step_solves_the_quadratic_problem(seed, size):
    random = np.random.default_rng(seed)
    design, wanted = (
        random.normal(size=(size + 2, size)) * 10 ** random.uniform(-3, 3, size),
        3 * random.normal(size=size + 2),
    )
    reach = random.uniform(0.1, 3, (2, size)) / np.linalg.norm(design, axis=0)
    lower, upper = (-reach[0] * (random.random(size) < 0.7), np.where(random.random(size) < 0.3, np.inf, reach[1]))
    step, gain = bounded_step(design.T @ design, design.T @ wanted, lower, upper)
    assert ((step >= lower) & (step <= upper)).all()
    assert gain == pytest.approx(
        wanted @ wanted / 2 - lsq_linear(design, wanted, (lower, upper), "bvls", 1e-14).cost, abs=1e-7
    )


def test_simulated_counts_are_poisson_and_repeatable():
    field = fields.dense()
    data, model = field.observe(field.source("s", 0, 0, 5000), seed=3)
    expected, counts = gl.predict(data, model)[0].data, data.components[0].counts.data
    pulls = ((counts - expected) / np.sqrt(expected))[expected > 5]
    assert abs(pulls.mean()) < 4 / np.sqrt(pulls.size)
    assert pulls.std() == pytest.approx(1, abs=0.03)
    assert np.array_equal(gl.simulate(data, model, seed=3).components[0].counts.data, counts)
    assert not np.array_equal(gl.simulate(data, model, seed=4).components[0].counts.data, counts)


def test_a_dataset_reopens_with_the_same_likelihood(tmp_path):
    parts = [make().component for make in (fields.masked, FIELDS["HEALPix"][0], fields.weighted)]
    model = gl.Model([gl.Background(), fields.masked().source("s", 0, 0, 50)])
    data = gl.simulate(gl.Dataset(parts), model, seed=1)
    data.write(tmp_path / "data.fits")
    again = gl.read(tmp_path / "data.fits")
    assert gl.fit(again, model.frozen()).log_likelihood == pytest.approx(
        gl.fit(data, model.frozen()).log_likelihood, abs=1e-6
    )


@pytest.mark.parametrize("key", ["background", "weights", "exposure"])
@pytest.mark.parametrize("bad", [np.nan, -1.0])
def test_a_bad_value_is_named_with_its_place(key, bad):
    component = fields.sparse().component
    cube = np.ones(component.counts.data.shape)
    cube[2, 3, 4] = bad
    with pytest.raises(gl.InputError, match=rf"{key}.*{bad} at index \(2, 3, 4\)"):
        component.with_options(**{key: cube})
