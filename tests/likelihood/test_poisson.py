import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import eigvalsh
from scipy.optimize import lsq_linear

import gammalike as gl
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.quadratic import bounded_step
from gammalike.likelihood.sums import counts_of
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
    likelihood = SkyLikelihood(Folder(data), gl.fit(data, model).model)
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


def test_a_large_fit_takes_its_derivatives_in_strips_and_its_fixed_sources_as_one_sum(monkeypatch):
    field = fields.dense()
    sources = [field.source(f"s{n}", 0.1 * n - 1, 0.07 * n - 1, 300) for n in range(24)]
    data, model = field.observe(*sources)
    model = model.frozen().freed("background", "s0", "s0.position", "s9")

    def evaluate():
        likelihood = SkyLikelihood(Folder(data), model)
        state = likelihood.at(likelihood.start)
        return state.log_likelihood, state.gradient, state.information

    grouped = evaluate()
    monkeypatch.setattr("gammalike.likelihood.jacobian._MOST_DENSE", 0)
    monkeypatch.setattr("gammalike.likelihood.jacobian._THREADED_BINS", 0)
    monkeypatch.setattr("gammalike.likelihood.jacobian._CACHED_VALUES", 5000)
    monkeypatch.setattr("gammalike.likelihood.sums._MANY", 100)
    for first, second in zip(grouped, evaluate(), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-7)


@pytest.mark.parametrize("kind", ["plain", "HEALPix", "masked and weighted", "patchy background"])
def test_steps_from_grouped_bins_reach_the_same_maximum(kind, monkeypatch):
    grid = gl.HealpixGrid.around((90, 42), 3, 512) if kind == "HEALPix" else gl.WcsGrid.around((90, 42), (53, 47), 0.1)
    field, random = fields.Field(grid, np.geomspace(100, 3e3, 7), 5e5, 0.35), np.random.default_rng(1)
    if kind == "masked and weighted":
        field.mask, field.weights = random.random(grid.shape) > 0.3, random.uniform(0.2, 1, grid.shape)
    if kind == "patchy background":
        field.background[:, 20:30] *= 10 ** random.uniform(-4, 1, (10, 47))
    data, model = field.observe(*(field.source(f"s{n}", n - 1, 0.6 * n - 1, 1e4, 2.5) for n in range(3)))
    model = model.freed("s0.position", "background.tilt").with_values({"s1.index": 1.5, "s2.flux": 1e-8})
    exact = gl.fit(data, model)
    monkeypatch.setattr("gammalike.likelihood.jacobian._MOST_DENSE", 0)
    likelihood = SkyLikelihood(Folder(data), exact.model)
    state = likelihood.at(likelihood.start)
    assert len(data.bins.groups.middles) < data.bins.size / 2
    assert eigvalsh(state.rough_information, state.information) == pytest.approx(1, abs=0.3)
    grouped = gl.fit(data, model)
    assert grouped.valid and grouped.log_likelihood == pytest.approx(exact.log_likelihood, abs=2e-3)
    for name in model.free_parameters:
        assert abs(grouped.values[name] - exact.values[name]) < 0.05 * exact.errors[name]
        assert grouped.errors[name] == pytest.approx(exact.errors[name], rel=0.03, abs=0)


def test_a_sum_made_from_an_earlier_one_is_the_plain_sum():
    field = fields.sparse(shape=(20, 20))
    data, model = field.observe()
    model = model.with_sources(
        *(field.source(f"s{n}", 0.03 * n, 0.02 * n, 10.0 ** (n if n < 13 else 28)) for n in range(16))
    )
    folder = Folder(data)
    # Without the brightest, too few digits would be left.
    for changed in (model, model.without("s3"), model.with_values({"s4.index": 3}), model.without("s15", "s14", "s13")):
        np.testing.assert_allclose(
            counts_of(folder, changed.emitters)[0], counts_of(Folder(data), changed.emitters)[0], rtol=1e-6
        )
