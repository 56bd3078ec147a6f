"""The shortcuts of a large design, against the same sums over every bin."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gammalike as gl
from gammalike.fitting.local import FINE
from gammalike.fitting.refit import Refitter
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.quadratic import bounded_step, limited_step
from gammalike.likelihood.sums import listed_counts
from tests import fields, wrong_skies

EDGES = np.geomspace(200, 2e4, 7)
GRIDS = {
    "plain": lambda: gl.WcsGrid.around((90, 42), (83, 77), 0.1),
    "pole": lambda: gl.WcsGrid.around((0, 90), 80, 0.1, projection="TAN"),
    "HEALPix": lambda: gl.HealpixGrid.around((90, 42), 5, 512),
    "high-latitude CAR": fields.high_latitude_car,
    "whole sky": lambda: gl.HealpixGrid(32, frame="icrs"),
}


def large(name, seed=0):
    field = fields.Field(GRIDS[name](), EDGES, 2e6, 0.35)
    if name == "plain":
        random = np.random.default_rng(1)
        field.mask, field.weights = random.random(field.grid.shape) > 0.1, random.uniform(0.2, 1, field.grid.shape)
    if name == "whole sky":
        field.centre, field.sigma_at_1_gev = gl.Point(10, 85).position, 2.0
    step = 8 * field.grid.pixel_size
    disk = gl.Disk(fields.offset(field.centre, -step, 1.5 * step), radius=gl.Parameter(0.6 * step))
    sources = [field.source(f"s{n}", step * (n - 1), 0.6 * step * (n - 2), 3e3 * 2**n, 2.2) for n in range(4)]
    data, model = field.observe(*sources, replace(sources[3], name="disk", shape=disk), seed=seed)
    assert len(data.bins.lattice.spacings) > 1
    return data, model.freed("s2.position", "background.tilt")


def on_every_bin(data, monkeypatch):
    for module in ("bins", "design"):
        monkeypatch.setattr(f"gammalike.likelihood.{module}.FEW_BINS", np.inf)
    return data.with_counts([one.counts for one in data.components])


@pytest.mark.parametrize("name", GRIDS)
def test_the_pyramid_gives_each_bin_its_counts(name):
    data, model = large(name)
    bins = data.bins
    for source in model.sources:
        exact = gl.predict(data, gl.Model([source]))[0].data.reshape(len(EDGES) - 1, -1)[bins.plane, bins.pixel]
        found = listed_counts(Design(data), [source])
        assert np.sqrt(((found - exact) ** 2 / exact).sum() / exact.sum()) < 2e-3
        assert found.sum() == pytest.approx(exact.sum(), rel=1e-3) and (found > 0).all()


def test_gathering_is_the_transpose_of_spreading():
    lattice, random = large("plain")[0].bins.lattice, np.random.default_rng(0)
    sites, values = random.normal(size=lattice.size), random.normal(size=lattice.starts[-1])
    assert lattice.to_sites(values) @ sites == pytest.approx(values @ lattice.to_bins(sites.copy()), rel=1e-10)


def test_a_gaussian_psf_with_no_background_leaves_every_photon_possible():
    field = fields.Field(GRIDS["plain"](), EDGES, 1e3)
    empty = gl.Dataset(field.component.with_options(psf=gl.GaussianPSF(0.9), background=None))
    model = gl.Model([field.source("s", 0, 0, 3e7)])
    data = gl.simulate(empty, model, seed=1)
    best = gl.fit(data, model.freed("s.position"))
    assert data.bins.size > 20_000 and best.valid
    assert abs(best.values["s.flux"] - model["s"].spectrum.flux.value) < 4 * best.errors["s.flux"]


@pytest.mark.parametrize("name", ["plain", "HEALPix"])
def test_a_fit_and_its_table_are_those_of_every_bin(name, monkeypatch):
    data, model = large(name)
    quick = gl.fit(data, model.with_values({"s1.index": 1.5, "s3.flux": 1e-9}))
    table = quick.table
    data = on_every_bin(data, monkeypatch)
    exact = gl.fit(data, model)
    assert quick.valid and not len(data.bins.lattice.spacings)
    for key in model.free_parameters:
        assert abs(quick.values[key] - exact.values[key]) < 0.1 * exact.errors[key]
        assert quick.errors[key] == pytest.approx(exact.errors[key], rel=0.02, abs=0)
    for row in table:
        whole = 2 * (
            exact.log_likelihood - gl.fit(data, exact.model.without(row["name"]), systematics=False).log_likelihood
        )
        assert row["ts"] == pytest.approx(whole, abs=0.1, rel=0.002)


def test_a_wrong_background_is_allowed_for_alike_on_cells_and_on_every_bin(monkeypatch):
    field = fields.Field(gl.WcsGrid.around((90, 42), 64, 0.1), EDGES, 1e6, 0.35)
    sources = [field.source(f"s{n}", 0.7 * (n - 1), 0.4 * n, 3e3 * 2**n, 2.2) for n in range(3)]
    data = wrong_skies.observed(field, field.background * (1 + wrong_skies.blobs(field, 0.06, 1.0, 1)[1]), *sources)
    assert data.bins.size > 20_000

    def measure(data):
        best = gl.fit(data, gl.Model([gl.Background(), *sources]))
        return best, gl.upper_limit(data, best.model, "s0").table[0]

    (quick, limit), (exact, exact_limit) = measure(data), measure(on_every_bin(data, monkeypatch))
    assert quick.systematics.size == pytest.approx(exact.systematics.size, rel=0.05) and exact.systematics.size > 0.03
    for key in exact.model.free_parameters:
        assert abs(quick.values[key] - exact.values[key]) < 0.1 * exact.errors[key]
        assert quick.errors[key] == pytest.approx(exact.errors[key], rel=0.05, abs=0)
    for key in ("ts", "flux_errp", "flux_ul"):
        assert limit[key] == pytest.approx(exact_limit[key], rel=0.04, abs=0)


def test_measurements_on_cells_are_those_of_every_bin(monkeypatch):
    data, model = large("plain")

    def measure(data):
        fitted = gl.fit(data, model).model
        limit, points = gl.upper_limit(data, fitted, "s1").table, gl.sed(data, fitted, "s1").table
        where, odds = gl.localize(data, fitted, "s1"), gl.evidence(data, fitted, "s1").log_bayes_factor
        return limit, points, where, odds

    quick, exact = measure(data), measure(on_every_bin(data, monkeypatch))
    for found, wanted in zip(quick[:2], exact[:2], strict=True):
        for key in ("flux", "flux_errn", "flux_errp", "flux_ul"):
            assert (np.abs(found[key] - wanted[key]) < 0.05 * wanted["flux_errp"]).all(), key
        assert list(found["ts"]) == pytest.approx(list(wanted["ts"]), abs=0.1, rel=0.01)
    assert quick[2].position.separation(exact[2].position) < 0.05 * exact[2].r68
    assert quick[2].r95.deg == pytest.approx(exact[2].r95.deg, rel=0.02)
    assert quick[3] == pytest.approx(exact[3], abs=0.15)


def test_the_bands_of_a_template_with_lobes_are_those_of_every_bin(monkeypatch):
    field = fields.Field(gl.WcsGrid.around((90, 42), 100, 0.08), np.geomspace(1e3, 1e5, 9), 2e5, 0.3)
    grid = gl.WcsGrid.around(field.centre, 81, 0.05)
    y, x = np.indices(grid.shape)
    lobes = gl.Template(gl.SkyMap(1.0 * (np.hypot(np.abs(x - 40) - 25, y - 40) < 3), grid))
    data, model = field.observe(replace(field.source("lobes", 0, 0, 3000), shape=lobes), field.source("p", 2, 2, 500))
    quick = gl.sed(data, model, "lobes").table
    exact = gl.sed(on_every_bin(data, monkeypatch), model, "lobes").table
    assert list(quick["ts"]) == pytest.approx(list(exact["ts"]), rel=0.01)
    assert list(quick["flux_errp"]) == pytest.approx(list(exact["flux_errp"]), rel=0.02, abs=0)


def test_a_table_with_no_background_is_that_of_every_bin(monkeypatch):
    field = fields.Field(gl.WcsGrid.around((90, 42), 70, 0.1), EDGES, 1e6, 0.35)
    model = gl.Model([field.source("bright", 0, 0, 2e7, 2.2), field.source("faint", 2, 2, 150, 2.2)])
    data = gl.simulate(gl.Dataset(field.component.with_options(background=None)), model, seed=0)
    assert Design(data).is_large
    quick, exact = (gl.fit(one(), model).table[1] for one in (lambda: data, lambda: on_every_bin(data, monkeypatch)))
    assert quick["log_bayes_factor"] == pytest.approx(exact["log_bayes_factor"], abs=0.3)


@pytest.mark.parametrize("distance", [10, 30])
def test_a_free_source_far_off_the_map_has_the_errors_of_every_bin(distance, monkeypatch):
    field = fields.Field(gl.WcsGrid.around((90, 42), 70, 0.1), EDGES, 1e6, 0.35)
    data, model = field.observe(field.source("a", 0, 0, 1500), field.source("edge", 4, 0, 3e4))
    model = model.with_sources(field.source("far", distance, 0, 100)).frozen("far.index")
    quick = gl.fit(data, model)
    exact = gl.fit(on_every_bin(data, monkeypatch), model)
    assert quick.flags == exact.flags
    for key in model.free_parameters:
        assert quick.errors[key] == pytest.approx(exact.errors[key], rel=0.02, abs=0), key


def test_a_local_problem_has_the_height_and_the_errors_of_the_whole():
    data, model = large("HEALPix")
    best = gl.fit(data, model)
    design, near, _ = Refitter(Design(data), best.model).local([best.model["s0"]], FINE, neighbours=[])
    likelihood = SkyLikelihood(design, near)
    state, row = likelihood.at(likelihood.start), likelihood.names.index("s0.flux")
    assert design.bins.size < data.bins.size / 3 and near.names == ["background", "s0"]
    assert state.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-3)
    error = np.linalg.inv(likelihood.hessian(likelihood.start))[row, row] ** 0.5
    assert error == pytest.approx(best.errors["s0.flux"], rel=0.02, abs=0)


def test_a_measurement_does_not_fit_a_fitted_model_again(monkeypatch):
    data, model = large("HEALPix")
    fitted = gl.fit(data, model.frozen("s2.position", "disk.radius")).model
    monkeypatch.setattr("gammalike.likelihood.state.State._merged_information", None)
    assert gl.upper_limit(data, fitted, "s3").model.parameters["s0.flux"].value == fitted["s0"].spectrum.flux.value


def test_results_do_not_depend_on_what_was_asked_before():
    data, model = large("plain")
    first = gl.upper_limit(data, model, "s0").flux
    gl.fit(data, model.without("s1"))
    again = large("plain")[0]
    gl.localize(again, model, "s0")
    assert first == pytest.approx(gl.upper_limit(again, model, "s0").flux, rel=1e-6, abs=0)


@given(st.integers(0, 10_000))
def test_a_step_in_many_parameters_is_as_good_as_one_limit_at_a_time(seed):
    random = np.random.default_rng(seed)
    slopes = random.normal(size=(120, 150)) * 10 ** random.uniform(-3, 3, (120, 1))
    information, gradient = slopes @ slopes.T, slopes @ random.normal(size=150)
    reach = random.uniform(0, 3, (2, 120)) * (random.random((2, 120)) < 0.8) / np.linalg.norm(slopes, axis=1)
    step, gain = limited_step(information, gradient, -reach[0], reach[1])
    assert ((step >= -reach[0]) & (step <= reach[1])).all()
    assert gain == pytest.approx(step @ (gradient - information @ step / 2))
    assert gain == pytest.approx(bounded_step(information, gradient, -reach[0], reach[1])[1], rel=0.01)
