"""What fits, maps and measurements make of a model that is wrong."""

import numpy as np
import pytest

import gammalike as gl
from gammalike.fitting.allowance import allowing_in_search
from gammalike.fitting.newton import maximise
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood
from tests import wrong_skies
from tests.fields import assert_same_table, offset
from tests.wrong_skies import plane

BACKGROUND = gl.Model([gl.Background()])


@pytest.fixture(scope="module")
def fitted():
    source = plane().source("soft", 0.4, -0.3, 2500, index=2.6)
    data = wrong_skies.with_blobs(source)
    return data, gl.fit(data, BACKGROUND.with_sources(source).frozen("soft.index"))


def test_the_error_is_learnt_and_shown(fitted, tmp_path):
    result, truth = fitted[1], wrong_skies.blobs(plane(), 0.08, 0.7, 0)[0]
    learnt = result.systematics
    assert 0.6 < learnt.size / truth.std() < 1.8
    assert 0.4 < learnt.scale < 1.4
    assert np.corrcoef(learnt.correction.data.ravel(), truth.ravel())[0, 1] > 0.9
    assert result.table["ts"][0] < 0.8 * result.table["ts_statistical"][0]
    assert f"{learnt.size:.1%}" in repr(result) and f"{learnt.size:.1%}" in learnt.plot().get_title()
    result.write(tmp_path / "fit.fits")
    again = gl.read(tmp_path / "fit.fits").systematics
    assert (again.size, again.scale) == (learnt.size, learnt.scale)
    np.testing.assert_array_equal(again.correction.data, learnt.correction.data)


def test_switched_off_it_is_the_plain_poisson_result(fitted):
    data, result = fitted
    plain = gl.fit(data, result.model, systematics=False)
    means, counts = gl.predict(data, plain.model)[0].data, data.components[0].counts.data
    assert plain.systematics is None
    assert plain.log_likelihood == pytest.approx((counts * np.log(means) - means).sum(), abs=0.1)
    assert plain.table["ts"][0] == plain.table["ts_statistical"][0]
    assert plain.table["ts"][0] == pytest.approx(result.table["ts_statistical"][0], abs=0.1)
    assert_same_table(gl.fit(gl.Dataset(data.components, systematics=False), result.model).table, plain.table)
    assert gl.ts_map(data, result.model, refit="none").systematics is None
    with pytest.raises(gl.InputError, match="True or False"):
        gl.fit(data, result.model, systematics=0.03)


def test_a_right_model_pays_nothing_even_for_a_source_that_it_lacks():
    source = plane().source("missing", -0.5, 0.6, 1500, index=2.6)
    data, model = plane().observe(source)
    default, plain = (gl.ts_map(data, BACKGROUND, index=2.6, systematics=one) for one in (None, False))
    assert (
        default.systematics.size
        == gl.fit(data, model).systematics.size
        == gl.fit(data, BACKGROUND).systematics.size
        == 0
    )
    np.testing.assert_array_equal(default.ts.data, plain.ts.data)


def test_intervals_cover_where_plain_ones_do_not():
    source = plane().source("soft", 0.4, -0.3, 2500, index=2.6)
    model, pulls = BACKGROUND.with_sources(source).frozen("soft.index"), []
    for seed in range(20):
        data = wrong_skies.with_blobs(source, seed=seed)
        fluxes = (gl.fit(data, model, systematics=one).model.parameters["soft.flux"] for one in (True, False))
        pulls.append([(flux.value - source.parameters["flux"].value) / flux.error for flux in fluxes])
    allowed, plain = np.sqrt(np.mean(np.square(pulls), axis=0))
    assert 0.55 < allowed < 1.4 and plain > 2.5


def test_measurements_allow_for_as_much_as_the_fit(fitted):
    data, result = fitted
    row, model = result.table[0], result.model
    limit = gl.upper_limit(data, model, "soft").table[0]
    band = gl.sed(data, model, "soft", edges=data.energy_range).table[0]
    assert row["flux_error"] > 1.3 * gl.fit(data, model, systematics=False).errors["soft.flux"]
    for measured in (limit, band):
        assert measured["flux"] == pytest.approx(row["flux"], abs=0.05 * row["flux_error"])
        assert measured["flux_errp"] == pytest.approx(row["flux_error"], rel=0.05, abs=0)
        assert measured["ts"] == pytest.approx(row["ts"], rel=0.03)
    assert result.minos("soft.flux")[1] == pytest.approx(row["flux_error"], rel=0.05, abs=0)
    assert gl.source_significance(data, model, "soft", seed=1).ts == pytest.approx(row["ts"], abs=0.1)
    # Laplace's integral over a log-uniform prior.
    expected = row["ts"] / 2 + np.log((2 * np.pi) ** 0.5 * row["flux_error"] / row["flux"] / np.log(1e4))
    assert gl.evidence(data, model, "soft", flux=(1e-10, 1e-6)).log_bayes_factor == pytest.approx(
        expected, abs=0.2 + 0.01 * row["ts"]
    )
    assert gl.localize(data, model, "soft").r95 > 1.03 * gl.localize(data, model, "soft", systematics=False).r95


def test_maps_are_close_to_real_refits():
    data = wrong_skies.with_blobs(plane().source("missing", 0.45, -0.35, 1500, index=2.3))
    made, design = gl.ts_map(data, BACKGROUND, index=2.3), Design(allowing_in_search(data, BACKGROUND, "norms", True))
    null, ts = SkyLikelihood(design, made.model), made.ts.data.ravel()
    limits, evidence = (make(data, BACKGROUND, index=2.3) for make in (gl.limit_map, gl.evidence_map))
    for pixel in np.argsort(-ts)[[0, 3, 12, 40, 150]]:
        place = made.ts.grid.coordinates.ravel()[pixel]
        test = gl.Source("test", gl.Point(place), gl.PowerLaw(flux=0, index=2.3, emin=700, emax=7e4))
        optimum = maximise(SkyLikelihood(design, made.model.with_sources(test).frozen("test.index")))
        exact, flux = 2 * (optimum.log_likelihood - null.log_likelihood(null.start)), optimum.values[-1]
        error = np.linalg.inv(optimum.at.information)[-1, -1] ** 0.5
        assert ts[pixel] == pytest.approx(exact, rel=0.06, abs=0.1)
        assert made.flux.data.ravel()[pixel] == pytest.approx(flux, rel=0.1, abs=0)
        if exact > 4:
            assert limits.flux.data.ravel()[pixel] == pytest.approx(flux + 1.65 * error, rel=0.1, abs=0)
            laplace = exact / 2 + np.log((2 * np.pi) ** 0.5 * error / flux / np.log(1e7))
            assert evidence.values.data.ravel()[pixel] == pytest.approx(laplace, rel=0.06, abs=0.7)


def test_the_errors_of_an_image_go_with_their_source():
    field = plane()
    data = wrong_skies.observed(field, field.background, field.source("s", 0.03, 0.04, 2e4))
    model = BACKGROUND.with_sources(field.source("s", 0.055, 0.04, 2e4))
    result = gl.fit(data, model)
    row = result.table[0]
    assert result.systematics.images == ("s",)
    assert row["ts"] == pytest.approx(gl.localize(data, model, "s").ts, rel=0.01)
    assert gl.evidence(data, model, "s", seed=1).log_bayes_factor == pytest.approx(row["ts"] / 2, abs=20)
    assert gl.source_significance(data, model.frozen("s.index"), "s").method == "chernoff"
    assert gl.detection_probability(data, model, "s", [0.0], simulations=8, seed=1).table["probability"][0] == 0


def test_weights_that_cover_the_error_leave_none_to_learn():
    data = wrong_skies.with_blobs(size=0.02)
    assert gl.fit(data, BACKGROUND).systematics.size > 0.01
    assert gl.fit(gl.likelihood_weights(data, 0.1).data, BACKGROUND).systematics.size == 0


def test_a_psf_that_is_too_narrow_is_no_extension():
    field = plane(3e4)
    wider = wrong_skies.Field(field.grid, field.edges, field.photons, 1.06 * field.sigma_at_1_gev)
    source = field.source("bright", 0.03, 0.04, 1e5)
    data = field.empty.with_counts([wider.observe(source)[0].components[0].counts])
    model = BACKGROUND.with_sources(source)
    assert gl.extension(data, model, "bright", systematics=False).ts_extension > 25
    assert gl.extension(data, model, "bright").ts_extension < 6
    disk = gl.Source("bright", gl.Disk(offset(field.centre, 0.03, 0.04), radius=0.12), source.spectrum)
    assert gl.extension(field.observe(disk)[0], model, "bright").radius.deg == pytest.approx(0.12, abs=0.006)
