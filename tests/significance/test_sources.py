from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import gammalike as gl
from gammalike.significance.sigma import log_chi2_tail, log_half_chi2_tail, to_sigma
from tests import fields


def observed(field, photons, seed=1):
    return field.observe(field.source("s", 0.013, 0.021, photons), seed=seed)


@given(st.floats(0.01, 1e3), st.integers(1, 6))
def test_closed_forms_match_scipy(ts, dof):
    assert log_chi2_tail(ts, dof) == pytest.approx(stats.chi2.logsf(ts, dof), rel=1e-9, abs=1e-14)


@given(st.floats(0.1, 4).map(lambda power: 10**power))
def test_chernoffs_sigma_is_the_root_of_any_ts(sigma):
    assert to_sigma(log_half_chi2_tail(sigma**2, 1)) == pytest.approx(sigma, rel=1e-6)


def test_the_catalogues_convention_has_its_own_name():
    assert to_sigma(log_half_chi2_tail(25, 4)) == pytest.approx(4.054, abs=1e-3)
    result = gl.source_significance(*observed(fields.sparse(), 30), "s", method="catalog")
    assert result.p == pytest.approx(stats.chi2.sf(result.ts, 4) / 2, rel=1e-9, abs=0)
    assert (result.method, result.flags) == ("catalog", ("invalid_method",))


def test_a_known_source_among_many_counts_follows_chernoff_and_simulation_agrees():
    data, model = observed(fields.dense(), 900)
    model = model.frozen("s.index")
    result = gl.source_significance(data, model, "s")
    assert (result.method, result.scope, result.flags) == ("chernoff", "local", ())
    assert result.ts == pytest.approx(gl.fit(data, model).table["ts"][0], abs=0.02)
    assert 3 < result.sigma == pytest.approx(result.ts**0.5)
    simulated = gl.source_significance(data, model, "s", method="simulation", seed=1)
    assert simulated.p == pytest.approx(result.p, rel=0.35, abs=0)
    assert (
        gl.compare(data, model.without("s"), model).p
        == gl.compare(data, model.fixed_at({"s.flux": 0}), model).p
        == result.p
    )


def test_few_counts_are_simulated_and_give_the_poisson_tail():
    grid = gl.WcsGrid.around((10, 10), 5, 1.0)
    counts = np.zeros((1, 5, 5))
    counts[0, 2, 2] = 7
    data = gl.Dataset(
        gl.Component(gl.SkyMap(counts, grid, [1e3, 2e3]), exposure=1e10, psf=gl.GaussianPSF(0.01), background=0.3)
    )
    source = gl.Source("s", gl.Point(10, 10), gl.PowerLaw(density=1e-13))
    result = gl.source_significance(data, gl.Model([gl.Background(), source]).frozen(), "s", seed=1)
    assert result.method == "simulation"
    assert "too few counts" in result.reason
    assert abs(result.p - stats.poisson.sf(6, 0.3)) < 3 * result.error <= 0.3 * result.p


def test_a_free_index_is_simulated_and_matches_plain_refits():
    field = fields.sparse(shape=(20, 20))
    data, model = observed(field, 5, seed=3)
    result = gl.source_significance(data, model, "s", precision=0.08, seed=1)
    assert (result.method, result.scope) == ("simulation", "local")
    assert "s.index has no effect" in result.reason
    null = gl.fit(data, model.without("s")).model
    plain = gl.calibrate(
        data, null, statistic=lambda drawn: gl.fit(drawn, model).table["ts"][0], simulations=300, seed=1
    ).p_value(result.ts)
    assert 0.02 < result.p < 0.4
    assert abs(result.p - plain.p) < 3 * np.hypot(result.error, plain.error)


def test_a_searched_position_stays_global_when_frozen():
    field = fields.sparse(shape=(30, 30))
    data, _ = observed(field, 28)
    found = gl.find_sources(data, gl.Model([gl.Background()]), seed=1)
    (row,) = found.table
    result = gl.source_significance(data, found.model, row["name"], calibration=found.calibration)
    assert (result.ts, result.p, result.sigma) == pytest.approx(
        (row["ts_search"], row["p_global"], row["sigma_global"]), rel=0.02, abs=0
    )
    frozen = gl.source_significance(data, found.model.frozen(), row["name"], seed=2)
    assert (frozen.method, frozen.scope) == ("simulation", "global")
    assert frozen.p > 100 * stats.chi2.sf(frozen.ts, 1) / 2
    forced = gl.source_significance(data, found.model.frozen(), row["name"], method="chernoff")
    assert (forced.flags, forced.scope) == (("invalid_method", "frozen_after_fit"), "local")


def test_a_smaller_search_pays_fewer_trials():
    data, model = observed(fields.sparse(), 25)
    model = model.frozen("s.index")
    known = gl.source_significance(data, model, "s", seed=1)
    nearby = gl.source_significance(data, gl.localize(data, model, "s", radius=0.3).model, "s", seed=1)
    anywhere = gl.source_significance(data, model.freed("s.position"), "s", seed=1)
    assert [result.scope for result in (known, nearby, anywhere)] == ["local", "global", "global"]
    assert anywhere.ts == pytest.approx(nearby.ts, rel=0.01)
    assert anywhere.p / nearby.p == pytest.approx(48 * 56 / (np.pi * 6**2), rel=0.5)


@pytest.mark.parametrize("free", [(), ("s.index",), ("s.index", "s.position")])
def test_a_source_of_enormous_ts_has_a_finite_significance(free):
    data, model = observed(fields.sparse(), 1e4)
    result = gl.source_significance(data, model.frozen("s.index").freed(*free), "s", seed=1)
    assert result.ts > 5e4
    assert result.sigma == pytest.approx(result.ts**0.5, rel=1e-3)
    assert result.p > 0
    assert "10^-" in repr(result)


def test_nothing_at_all_has_p_1_and_photons_that_the_null_forbids_have_infinite_sigma():
    field = fields.sparse()
    data, model = observed(field, 30)
    nothing = gl.source_significance(data.with_counts([0.9 * field.background]), model.frozen("background"), "s")
    assert (nothing.ts, nothing.p, nothing.sigma) == (0, 1, 0)
    forbidden = gl.source_significance(data, model.without("background"), "s")
    assert forbidden.ts == forbidden.sigma == np.inf


@pytest.fixture(scope="module")
def bright():
    field = fields.sparse(shape=(30, 30))
    return field, *observed(field, 1500)


def test_curvature_and_a_shift_follow_wilks(bright):
    _, data, model = bright
    curved = model.replaced(replace(model["s"], spectrum=gl.LogParabola(density=1e-12, reference=1e4)))
    for alternative, dof in ((curved, 1), (model.freed("s.position"), 2)):
        result = gl.compare(data, model, alternative)
        assert (result.method, result.scope) == ("wilks", "local")
        assert result.ts == pytest.approx(
            2 * (gl.fit(data, alternative).log_likelihood - gl.fit(data, model).log_likelihood), abs=0.02
        )
        assert result.p == pytest.approx(stats.chi2.sf(result.ts, dof), rel=1e-6, abs=0)
    simulated = gl.compare(data, model, curved, method="simulation", simulations=150, seed=1)
    assert abs(simulated.p - gl.compare(data, model, curved).p) < 3 * simulated.error


def test_a_width_follows_chernoff(bright):
    field, _, model = bright
    wide = model.replaced(replace(model["s"], shape=gl.Gaussian(model["s"].position, sigma=gl.Parameter(0.02))))
    result = gl.compare(gl.simulate(field.empty, wide, seed=1), model, wide)
    assert result.method == "chernoff"
    assert 2 < result.sigma == pytest.approx(result.ts**0.5)


def test_a_shift_of_a_few_photons_is_simulated():
    data, model = observed(fields.sparse(shape=(20, 20)), 6, seed=4)
    result = gl.compare(
        data, model.frozen("s.index"), model.frozen("s.index").freed("s.position"), simulations=20, seed=1
    )
    assert "too few counts" in result.reason


def test_minos_errors_of_a_sky_fit_reach_the_right_fall(bright):
    _, data, model = bright
    best = gl.fit(data, model)
    for error in best.minos("s.flux", sigma=2):
        there = gl.fit(data, best.model.fixed_at({"s.flux": best.values["s.flux"] + error}))
        assert 2 * (best.log_likelihood - there.log_likelihood) == pytest.approx(4, abs=0.05)


def test_detection_probability_rises_through_a_half_near_the_threshold(tmp_path):
    field = fields.dense(shape=(21, 21))
    data, model = observed(field, 1000)
    expected_ts = gl.fit(data.with_counts(gl.predict(data, model)), model).table["ts"][0]
    curve = gl.detection_probability(
        data, model, "s", [0, 1e-8, 3e-8], threshold=expected_ts, index=2, simulations=50, seed=1
    )
    assert list(curve.table["probability"][[0, 2]]) == [0, 1]
    assert 0.35 < curve.table["probability"][1] < 0.8
    curve.write(tmp_path / "curve.fits")
    assert repr(gl.read(tmp_path / "curve.fits")) == repr(curve)
    assert list(curve.plot().lines[0].get_xdata()) == [0, 1e-8, 3e-8]


def test_what_a_fit_chose_is_remembered_after_freezing():
    data, model = observed(fields.sparse(shape=(24, 24)), 20)
    free = gl.source_significance(data, model.freed("s.position"), "s", seed=1)
    fitted = gl.fit(data, model.freed("s.position")).model
    pinned = gl.source_significance(data, fitted.frozen("s.position"), "s", seed=1)
    assert (pinned.scope, pinned.p, pinned.flags) == ("global", pytest.approx(free.p, rel=0.05, abs=0), ())
    frozen = gl.source_significance(data, fitted.frozen(), "s", seed=1)
    assert (frozen.flags, frozen.reason.endswith("The null is held fixed.")) == (("frozen_after_fit",), True)
    assert gl.compare(data, fitted.fixed_at({"s.flux": 1e-20}), fitted, seed=1).scope == "global"
    with pytest.raises(gl.InputError, match="adds that one source"):
        gl.compare(data, fitted.without("s"), fitted.freed("background.tilt"))


def test_a_search_over_a_boolean_map_is_remembered(tmp_path):
    field = fields.sparse(shape=(24, 24))
    region = field.grid.coordinates.separation(field.centre).deg < 0.2
    data, background = observed(field, 28)[0], gl.Model([gl.Background()])
    gl.find_sources(data, background, region=region, seed=1).write(tmp_path / "found.fits")
    found = gl.read(tmp_path / "found.fits")
    result = gl.source_significance(data, found.model, found.table["name"][0], calibration=found.calibration)
    assert result.p == pytest.approx(found.table["p_global"][0], rel=0.03, abs=0)


@pytest.mark.parametrize("refit", ["none", "norms"])
def test_a_background_that_a_source_has_drained_does_not_inflate_its_search_ts(refit):
    wide = fields.Field(gl.WcsGrid.around((10, 10), 20, 0.05), np.geomspace(1e3, 1e4, 3), 2e4, 1.0)
    data, background = observed(wide, 6000)[0], gl.Model([gl.Background()])
    found = gl.find_sources(data, background, min_ts=5, refit=refit, seed=1)
    assert found.table["ts_search"][0] == pytest.approx(found.ts_map.ts.data.max(), rel=0.02)


def test_a_few_photons_are_judged_against_a_background_that_could_have_made_them():
    field, background = fields.sparse(shape=(24, 24)), gl.Model([gl.Background()])
    counts = np.zeros(field.background.shape)
    counts[[1, 3, 4], 10, 12] = 1
    data = field.empty.with_counts([counts])
    (row,) = gl.find_sources(data, background, min_ts=10, seed=1).table
    direct = gl.calibrate(data, background, index=(1.5, 2.3, 3.5), seed=2).p_value(row["ts_search"])
    assert row["ts_search"] <= row["ts"] < 60
    assert row["p_global"] == pytest.approx(direct.p, rel=0.5, abs=0)
    assert not len(gl.find_sources(field.empty, background, false_alarm=0.05).table)


@pytest.mark.parametrize(("distance", "method"), [(0.1, "simulation"), (0.9, "chernoff")])
def test_a_neighbour_at_zero_flux_matters_only_if_it_can_stand_in_for_the_source(distance, method):
    field = fields.dense((24, 24))
    model = gl.Model([gl.Background(), field.source("s", 0, 0, 100), field.source("idle", distance, 0, 100)])
    # A deficit holds both at zero.
    counts = field.background - gl.predict(field.empty, model.without("background"))[0].data
    data = field.empty.with_counts([counts.clip(0)])
    assert gl.source_significance(data, model.frozen("s.index", "idle.index"), "s", seed=1).method == method
