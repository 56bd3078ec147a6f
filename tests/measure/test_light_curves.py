import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import gammalike as gl
from gammalike.lat import time_bins
from gammalike.significance.series import Classes, chance_of, detection_tails, variability
from tests import raw_files

CONFIG = raw_files.CONFIG.replace("zmax: 100", "zmax: 100, filter: DATA_QUAL>0").replace(
    "Index: 2.5", "Index: 2.5, free: Prefactor"
)
START = raw_files.START


def load(text=CONFIG):
    Path("config.yaml").write_text(text)
    return gl.load("config.yaml")


def test_each_time_bin_is_the_analysis_of_those_times(raw):
    components = "components: [{selection: {evtype: 1}}, {selection: {evtype: 2, zmax: 60}}]\n"
    pairs = START + np.array([[1000.5, 9000], [9000, 70_010], [100_000, 170_000]])
    data, model = load(CONFIG + components)
    curve = gl.light_curve(data, model.frozen(), "target", bins=pairs, seed=1)
    for row in curve.table:
        data = load(
            CONFIG.replace("zmax: 100", f"zmax: 100, tmin: {row['met_start']}, tmax: {row['met_stop']}") + components
        )[0]
        direct = gl.upper_limit(data, curve.model.frozen(), "target").table[0]
        for key in ("flux", "flux_errn", "flux_ul", "npred", "ts"):
            assert row[key] == pytest.approx(direct[key], rel=0.01, abs=0)


def test_a_flare_is_found_and_a_steady_source_is_not_variable(raw, observation):
    steady = gl.light_curve(*load(), "target", bins=12, refit="none", seed=1)
    assert steady.variability.p > 0.01
    assert steady.steady_flux == pytest.approx(steady.model["target"].spectrum.integral(1e3, 1e4), rel=0.005, abs=0)
    rows = observation[1]
    quiet, bright = raw_files.draw_photons(rows, 0, seed=1), observation[2]
    during = [(one["TIME"] - START) // 15_000 == 5 for one in (quiet, bright)]
    photons = {key: np.concatenate([quiet[key][~during[0]], bright[key][during[1]]]) for key in quiet}
    raw_files.write_photons("photons.fits", photons, [(rows["START"][0], rows["STOP"][-1])])
    flaring = gl.light_curve(*load(), "target", step=15_000, seed=1)
    assert np.flatnonzero(flaring.table["sigma_global"] > 3).tolist() == [5] and flaring.variability.sigma > 5
    assert flaring.table["flux"][5] == pytest.approx(steady.table["flux"][5], rel=0.02, abs=0)
    assert flaring.flare.sigma == flaring.table["sigma_global"][5] < flaring.table["sigma"][5]


def test_a_bin_with_the_instrument_off_is_flagged_and_times_take_any_form(raw):
    # The first 25 rows fail the filter, and the data end after two days.
    edges = [START, START + 700, "2020-01-07", 58856.0, "MET 700000000", 8e8]
    table = gl.light_curve(*load(), "target", bins=edges, seed=1).table
    assert [flags == "no_exposure" for flags in table["flags"]] == [True, False, False, False, True]
    assert np.isnan(table["flux"][[0, 4]]).all() and (table["flux"][1:4] > 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 0.1}, "above the limit"),
        ({"step": 10, "bins": 3}, "not both"),
        ({"bins": [START + 10, START]}, "in order"),
        ({"bins": [[START, START + 100], [START + 50, START + 200]]}, "overlap"),
        ({"bins": [7e8, 8e8]}, "no exposure in any time bin"),
        ({"bins": ["yesterday", "today"]}, "ISO date"),
        ({"bins": "daily"}, "bins must be"),
    ],
)
def test_bad_time_bins(raw, options, message):
    with pytest.raises(gl.InputError, match=message):
        gl.light_curve(*load(), "target", **options)


def test_many_bins_take_one_pass_and_little_more_memory(raw, monkeypatch):
    field, passes, read = load(), [], time_bins.spacecraft_rows
    monkeypatch.setattr(time_bins, "spacecraft_rows", lambda *given: passes.append(given) or read(*given))
    monkeypatch.setattr("gammalike.lat.tables._PIECE_BYTES", 20_000)
    peaks, exposures = [], []
    for bins in (2, 100):
        tracemalloc.start()
        exposures.append(gl.light_curve(*field, "target", bins=bins, seed=1).table["exposure"].sum())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(passes) == 2 and peaks[1] < peaks[0] + 1e6 and exposures[1] == pytest.approx(exposures[0], rel=1e-6)


@pytest.mark.parametrize("background", [0.3, 300])
def test_the_chances_of_a_series_are_those_of_plain_poisson_counts(background):
    random, means = np.random.default_rng(1), background * np.linspace(0.5, 1.5, 15)
    classes, steady = Classes(means[:, None], means[:, None]), 2.0

    def gains(counts, rates):
        best = np.maximum(counts, means)
        return 2 * (counts * np.log(best / rates) - best + rates)

    anywhere = detection_tails(classes, random)[1]
    for ts in (6.25, 25.0):
        counts = np.arange(2000)[:, None]
        expected = 1 - np.prod(1 - (stats.poisson(means).pmf(counts) * (gains(counts, means) >= ts)).sum(axis=0))
        assert np.exp(chance_of(anywhere, ts)[0]) == pytest.approx(expected, rel=0.12, abs=0)
    counts = random.poisson((1 + steady) * means, (100_000, len(means)))
    simulated = gains(counts, np.maximum(counts.sum(axis=1, keepdims=True) / means.sum(), 1) * means).sum(axis=1)
    for p, tolerance in ((0.3, 0.15), (0.05, 0.3), (0.001, 0.8)):
        assert variability(np.quantile(simulated, 1 - p), steady, classes, random).p == pytest.approx(p, rel=tolerance)


def test_photon_probabilities_follow_each_photon_s_time_and_place(raw):
    data, model = load()
    result = gl.photon_probabilities(data, model)
    assert len(result.table) == data.components[0].counts.data.sum() and (np.diff(result.table["met"]) >= 0).all()
    assert np.asarray(result.table["probability"]).sum(axis=1) == pytest.approx(1, abs=1e-5)
    best = gl.fit(data, model).model
    own, whole = (gl.predict(data, one)[0] for one in (gl.Model([best["target"]]), best))
    for row, chance in zip(result.table[::50], result["target"][::50], strict=True):
        plane, place = np.searchsorted(own.energy_edges, row["e_ref"]) - 1, (row["ra"], row["dec"])
        assert chance == pytest.approx(own.at(place)[plane] / whole.at(place)[plane], abs=0.01)


def test_weights_from_the_configuration_reach_the_light_curve(raw):
    plain, weighted = (
        gl.light_curve(*load(CONFIG + extra), "target", bins=2, seed=1) for extra in ("", "gtlike: {systematic: 0.2}")
    )
    assert (weighted.table["ts"] < 0.8 * plain.table["ts"]).all()
    assert (abs(weighted.table["flux"] - plain.table["flux"]) < weighted.table["flux_errp"]).all()


def test_a_frozen_neighbour_s_flare_is_not_the_source_s(raw, observation):
    rows = observation[1]
    quiet, flare = (
        raw_files.draw_photons(rows, 0, seed=1),
        raw_files.draw_photons(rows, 2e-8, seed=2, source=(83.7, 22.6)),
    )
    during = [(one["TIME"] - START) // 15_000 == 5 for one in (quiet, flare)]
    photons = {key: np.concatenate([quiet[key][~during[0]], flare[key][during[1]]]) for key in quiet}
    raw_files.write_photons("photons.fits", photons, [(rows["START"][0], rows["STOP"][-1])])
    field = load(CONFIG + "    - {name: near, ra: 83.7, dec: 22.6, Prefactor: 1e-12, Index: 2.5, free: []}")
    usual, held = (gl.light_curve(*field, "target", step=15_000, refit=refit, seed=1) for refit in ("norms", "none"))
    assert usual.flare.sigma < 2.5 and held.flare.sigma > 5


def test_two_photons_with_a_free_background_are_no_strong_detection(raw, observation):
    _, rows, photons = observation
    near = np.flatnonzero((np.hypot(photons["RA"] - 83.7, photons["DEC"] - 22.2) < 0.1) & (photons["ENERGY"] > 1e3))
    two = {key: values[near[5:7]] for key, values in photons.items()}
    raw_files.write_photons("photons.fits", two, [(rows["START"][0], rows["STOP"][-1])])
    field = load()
    whole = gl.fit(*field).table["ts"][0]
    assert gl.light_curve(*field, "target", bins=1, seed=1).table["ts"][0] == pytest.approx(whole, abs=1.5)
    assert gl.light_curve(*field, "target", bins=4, seed=1).flare.sigma < 4.5
    assert gl.sed(*field, "target").table["ts"].sum() < whole + 2
