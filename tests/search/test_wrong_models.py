"""Searches of skies that differ from their models."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.coordinates import SkyCoord

import gammalike as gl
from gammalike.models.sources import SEARCH_INDICES
from tests import wrong_skies
from tests.fields import Field, offset
from tests.wrong_skies import plane

BACKGROUND = gl.Model([gl.Background()])


def positions(table):
    return SkyCoord(table["ra"].value, table["dec"].value, unit="deg")


@pytest.mark.parametrize("observe", [wrong_skies.with_blobs, wrong_skies.with_ridge_off])
def test_an_error_of_the_diffuse_model_is_no_source(observe):
    calibration, alarms = gl.calibrate(observe(seed=99), BACKGROUND, index=SEARCH_INDICES, sigma=2, seed=1), 0
    for seed in range(6):
        data = observe(seed=seed)
        assert np.nanmax(gl.ts_map(data, BACKGROUND, index=3.5, systematics=False).ts.data) > 30
        alarms += len(gl.find_sources(data, BACKGROUND, false_alarm=0.05, calibration=calibration, seed=1).table)
    assert alarms <= 1


def test_both_kinds_of_simulation_draw_the_errors_alike():
    data, options = wrong_skies.with_blobs(), {"index": 3.0, "seed": 1}
    weighted = gl.calibrate(data, BACKGROUND, sigma=2, **options)
    plain = gl.calibrate(data, BACKGROUND, method="plain", simulations=400, **options)
    level = weighted.threshold(false_alarm=0.2)
    assert plain.p_value(level).p == pytest.approx(0.2, abs=0.07)


def test_a_bright_source_with_an_uneven_image_is_one_source():
    field = plane(3e4)
    data = wrong_skies.observed(field, field.background, *wrong_skies.elongated(field, 6e4))
    found = gl.find_sources(data, BACKGROUND, significance=False)
    assert list(found.systematics.images) == list(found.table["name"]) and len(found.table) == 1
    assert np.isnan(found.table["radius"][0])
    assert found.table["flux"][0] == pytest.approx(6e-7, rel=0.03, abs=0)


def test_a_catalogue_source_that_is_a_little_off_is_not_found_again():
    field = plane(3e4)
    data, model = field.observe(field.source("known", 0.03, 0.04, 1e5))
    listed = model.replaced(field.source("known", 0.0375, 0.04, 1e5))
    assert np.nanmax(gl.ts_map(data, listed, systematics=False).ts.data) > 25
    found = gl.find_sources(data, listed, significance=False)
    assert not len(found.table)
    assert found.model.parameters["known.flux"].value == pytest.approx(1e-6, rel=0.02, abs=0)


def test_a_pulsar_gets_its_cutoff():
    field = Field(gl.WcsGrid.around((83.6, 22.0), 32, 0.25), np.geomspace(100, 1e5, 13), 2e5, 0.35)
    spectrum = gl.CutoffPowerLaw(density=3.5e-10, index=1.3, cutoff=2500)
    data, _ = field.observe(gl.Source("pulsar", gl.Point(offset(field.centre, 0.3, 0.2)), spectrum))
    found = gl.find_sources(data, BACKGROUND, seed=1)
    (row,) = found.table
    assert row["spectrum_type"] == "CutoffPowerLaw"
    assert row["flux"] == pytest.approx(spectrum.integral(100, 1e5), abs=3 * row["flux_error"])
    assert row["ts_search"] < row["ts"] and row["log_bayes_factor"] == pytest.approx(row["ts"] / 2, abs=60)
    assert "CutoffPowerLaw" in gl.Report(found, data).html()


def test_a_disk_has_one_significance_and_is_not_taken_for_an_error():
    field = plane(3e4)
    data, _ = field.observe(wrong_skies.disk(field, 0.5, 900))
    found = gl.find_sources(data, BACKGROUND, seed=1)
    (row,) = found.table
    assert row["radius"] == pytest.approx(0.5, abs=0.1) and found.systematics.size == 0
    again = gl.source_significance(data, found.model, row["name"], seed=2)
    assert again.ts == pytest.approx(row["ts_search"], rel=0.01)
    assert again.sigma == pytest.approx(row["sigma_global"], abs=0.15) and again.sigma > 5


def test_a_source_beyond_the_field_is_modelled_but_not_listed():
    field = Field(gl.WcsGrid.around((280, -5), 30, 0.1), np.geomspace(1e3, 1e5, 7), 1e4, 0.3)
    found = gl.find_sources(field.observe(field.source("outside", 2.3, 0, 2e5))[0], BACKGROUND, significance=False)
    assert not len(found.table)
    assert [flag.partition(": ")[0] for flag in found.flags if flag.endswith("not_measured")] == [
        found.model.sources[0].name
    ]


def test_deficits_that_are_too_sharp_to_correct_are_counted():
    field = plane()
    holes = gl.Model([field.source(f"hole {n}", 0.9 * n - 0.9, -0.9, 300, index=2.5) for n in range(3)])
    source = field.source("real", 0.5, 0.9, 1500)
    right = gl.find_sources(wrong_skies.observed(field, field.background, source), BACKGROUND, seed=1)
    assert (right.negative_peaks, right.flags) == (0, ())
    missing = gl.predict(field.empty, holes)[0].data
    # The catalogue lists three sources that are not there.
    model = BACKGROUND.with_sources(
        *(replace(one, spectrum=field.source("any", 0, 0, 1500, 1.8).spectrum) for one in holes.sources)
    )
    wrong = gl.find_sources(
        wrong_skies.observed(field, field.background + missing, source), model.frozen(*holes.names), seed=1
    )
    assert wrong.negative_peaks >= 3 and "negative_peaks" in wrong.flags


def counterparts(found, catalogue):
    return set(gl.associate(found.table, catalogue)["counterpart"])


def test_the_real_crab_is_one_source(real_data):
    found = gl.find_sources(*gl.load(real_data / "crab/config.yaml"), significance=False)
    offsets = positions(found.table).separation(SkyCoord(83.633, 22.0145, unit="deg")).deg
    assert (offsets < 1.5).sum() == 1 and offsets.min() < 0.02
    assert found.table["flux"][offsets.argmin()] == pytest.approx(1.88e-7, rel=0.12, abs=0)
    expected = {"4FGL J0521.7+2112", "4FGL J0536.2+1733", "4FGL J0528.3+1817"}
    assert expected <= counterparts(found, real_data / "catalogs/gll_psc_v35.fit")
