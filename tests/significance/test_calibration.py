import tracemalloc

import numpy as np
import pytest
from scipy import stats

import gammalike as gl
from gammalike.fitting.integrals.columns import BayesColumns
from gammalike.fitting.mapper import POINT, fit_null, probe_spectrum, targets_in
from gammalike.likelihood.design import Design
from gammalike.significance.calibrating import null_field
from gammalike.significance.nulls import coupling, peak, sampling
from gammalike.significance.nulls.space import Space
from gammalike.significance.nulls.tile import NullTile
from tests import fields

BACKGROUND = gl.Model([gl.Background()])


def agree(first, second):
    return abs(first.p - second.p) < 3 * np.hypot(first.error, second.error)


def small_weighted():
    field = fields.dense((24, 24))
    field.weights = 1 / (1 + 9 * field.background / field.background.max())
    return field


def with_neighbour(field, photons):
    return field.observe(field.source("known", 0.1, 0.05, photons))


CASES = {
    "sparse": (lambda: with_neighbour(fields.sparse(shape=(30, 34)), 200), {"index": [1.5, 3.5], "refit": "norms"}),
    "masked": (lambda: fields.masked().observe(), {"refit": "none"}),
    "weighted": (lambda: with_neighbour(small_weighted(), 5000), {"index": [2, 3], "refit": "norms"}),
    "HEALPix": (
        lambda: fields.Field(gl.HealpixGrid.around((90, 42), 1.8, 512), fields.HIGH / 3, 3000).observe(),
        {"refit": "norms"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_plain_simulation_has_the_peak_of_its_own_ts_map(name, monkeypatch):
    make, settings = CASES[name]
    data, model = make()
    view, drawn, draw = data.instrument.views[0], [], sampling._draw
    monkeypatch.setenv("GAMMALIKE_THREADS", "1")
    monkeypatch.setattr(sampling, "_draw", lambda *arguments: drawn.append(draw(*arguments)) or drawn[-1])
    spectra = [probe_spectrum(data, index) for index in np.atleast_1d(settings.get("index", 2.0))]
    space = Space.of_map(targets_in(data, None), POINT, spectra)
    field = null_field(*fit_null(Design(data), model, settings["refit"]), space)
    highest = sampling._plain_maxima((field, space), np.random.SeedSequence(1).spawn(25))

    peaks = []
    for bins, counts in drawn:
        cube = np.zeros(view.weights.shape)
        planes, places = np.nonzero(view.weights[:, view.z_sorted])
        cube[planes, view.z_sorted[places]] = np.bincount(bins, counts, len(field.means))
        cube = (cube / np.where(view.weights > 0, view.weights, 1)).reshape(-1, *view.grid.shape)
        peaks.append(np.nanmax(gl.ts_map(data.with_counts([cube]), field.model, **settings).ts.data))
    # Merging far bins adds a little noise to each peak, but no bias.
    assert np.std(highest - peaks) < 0.45
    assert abs(np.mean(highest - peaks)) < 0.15


@pytest.mark.parametrize("name", CASES)
def test_screening_misses_no_peak(name, monkeypatch):
    make, settings = CASES[name]
    screened = gl.calibrate(*make(), method="plain", simulations=60, seed=1, **settings)
    monkeypatch.setattr(peak, "MARGIN", 4.0)
    monkeypatch.setattr(peak, "PATIENCE", 1000)
    exhaustive = gl.calibrate(*make(), method="plain", simulations=60, seed=1, **settings)
    assert np.mean(exhaustive.tail.levels[1:-1]) == pytest.approx(np.mean(screened.tail.levels[1:-1]), abs=0.01)


@pytest.mark.parametrize("name", CASES)
def test_importance_sampling_agrees_with_plain_simulation(name):
    make, settings = CASES[name]
    weighted, plain = (
        gl.calibrate(*make(), seed=1, **settings),
        gl.calibrate(*make(), method="plain", simulations=4000 if name == "sparse" else 1500, seed=2, **settings),
    )
    assert weighted.mean_weight == pytest.approx(1, abs=0.15)
    for chance in (0.5, 0.1, 0.02):
        level = plain.threshold(false_alarm=chance)
        expected = weighted.p_value(level)
        # An error taken from a few plain simulations is too small whenever they happen to fall short.
        binomial = np.sqrt(expected.p * (1 - expected.p) / plain.simulations)
        assert abs(plain.p_value(level).p - expected.p) < 3 * np.hypot(expected.error, binomial)
    at_five = weighted.p_value(weighted.threshold(sigma=5))
    assert at_five.sigma == pytest.approx(5, abs=0.01)
    assert at_five.error <= 0.1 * at_five.p
    assert not at_five.flags


def test_refitting_everything_agrees_with_real_maps_of_simulations():
    data, model = with_neighbour(fields.sparse(shape=(14, 14)), 300)
    model = gl.fit(data, model.freed("known.position")).model
    region = np.indices((14, 14)).sum(axis=0) % 5 == 0
    real = gl.calibrate(
        data,
        model,
        statistic=lambda drawn: np.nanmax(gl.ts_map(drawn, model, refit="all", region=region).ts.data),
        simulations=100,
        seed=1,
    )
    fast = gl.calibrate(data, model, refit="all", region=region, method="plain", simulations=3000, seed=1)
    assert all(agree(real.p_value(level), fast.p_value(level)) for level in (2, 4, 6))


def test_one_pixel_among_many_counts_follows_chernoff_far_into_the_tail_with_or_without_weights():
    for field in (fields.dense((24, 24)), small_weighted()):
        curve = gl.calibrate(
            field.observe()[0], BACKGROUND, index=2.5, region=(field.centre, 0.01), precision=0.05, seed=1
        )
        for ts in (4, 16, 36):
            assert curve.p_value(ts).p == pytest.approx(stats.chi2.sf(ts, 1) / 2, rel=0.2, abs=0)


@pytest.fixture(scope="module")
def field_and_curve():
    data, _ = fields.sparse(shape=(24, 30)).observe()
    return data, gl.calibrate(data, BACKGROUND, seed=1)


def test_quoted_errors_match_the_scatter_between_seeds(field_and_curve):
    curves = [gl.calibrate(field_and_curve[0], BACKGROUND, simulations=350, seed=seed) for seed in range(20)]
    for level in (12, 30):
        results = [curve.p_value(level) for curve in curves]
        assert 0.55 < np.std([r.p for r in results], ddof=1) / np.mean([r.error for r in results]) < 1.5


def test_beyond_its_range_it_extrapolates_and_says_so(field_and_curve):
    data, curve = field_and_curve
    end = curve.tail.levels[-1]
    inside, outside = curve.p_value(end), curve.p_value(end + 1)
    assert (inside.flags, outside.flags) == ((), ("extrapolated",))
    assert outside.p == pytest.approx(inside.p * np.exp(-0.5), rel=0.02, abs=0)
    assert curve.p_value(curve.threshold(sigma=20)).sigma == pytest.approx(20)
    assert (curve.p_value(0).p, curve.p_value(0).sigma) == (1, 0)

    plain = gl.calibrate(data, BACKGROUND, method="plain", simulations=99, seed=1)
    assert (plain.p_value(500).p, plain.p_value(500).flags) == (pytest.approx(0.01), ("upper_limit",))
    with pytest.raises(gl.InputError, match="importance sampling"):
        plain.threshold(sigma=5)


@pytest.mark.parametrize("method", ["importance", "plain"])
def test_one_seed_gives_the_same_numbers_on_any_number_of_threads(field_and_curve, method, monkeypatch):
    tails = []
    for threads in "12":
        monkeypatch.setenv("GAMMALIKE_THREADS", threads)
        tails.append(gl.calibrate(field_and_curve[0], BACKGROUND, method=method, precision=0.15, seed=5).tail)
    assert np.array_equal(tails[0].levels, tails[1].levels)
    assert np.array_equal(tails[0].p, tails[1].p)


@pytest.mark.parametrize(("method", "few"), [("importance", 1000), ("plain", 2000)])
def test_memory_does_not_grow_with_the_number_of_simulations(field_and_curve, method, few, monkeypatch):
    monkeypatch.setenv("GAMMALIKE_THREADS", "1")
    peaks = []
    for simulations in (few, 5 * few):
        tracemalloc.start()
        gl.calibrate(field_and_curve[0], BACKGROUND, method=method, simulations=simulations, seed=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.15 * peaks[0]


def test_it_takes_a_map_with_its_own_settings_and_refuses_others(field_and_curve):
    data, curve = field_and_curve
    tsmap = gl.ts_map(data, BACKGROUND)
    assert curve.p_value(tsmap).p == curve.p_value(tsmap.ts.data.max()).p
    other_psf = gl.Dataset(data.components[0].with_options(psf=gl.GaussianPSF(0.2)))
    others = [
        gl.ts_map(data, BACKGROUND, **change)
        for change in ({"index": 3}, {"refit": "none"}, {"region": (tsmap.peak, 0.3)})
    ]
    for other in [
        *others,
        gl.ts_map(other_psf, BACKGROUND),
        gl.ts_map(fields.sparse((10, 10), (24, 30)).observe()[0], BACKGROUND),
    ]:
        with pytest.raises(gl.InputError, match="Calibrate again"):
            curve.p_value(other)
    with pytest.raises(gl.InputError, match="index 2;"):
        gl.find_sources(data, BACKGROUND, index=[2, 3], calibration=curve)
    with pytest.raises(gl.InputError, match="photons"):
        gl.find_sources(data.with_counts([5 * data.components[0].counts.data]), BACKGROUND, calibration=curve)


def test_it_reopens_and_plots(field_and_curve, tmp_path):
    data, curve = field_and_curve
    curve.write(tmp_path / "curve.fits")
    again = gl.read(tmp_path / "curve.fits")
    assert repr(again) == repr(curve)
    assert again.p_value(gl.ts_map(data, BACKGROUND)) == curve.p_value(gl.ts_map(data, BACKGROUND))
    assert [text.get_text().split(",")[0] for text in again.plot().get_legend().texts] == [
        "simulated",
        "Wilks",
        "Chernoff",
    ]


def test_a_users_statistic_is_simulated_with_effective_counts():
    field = fields.sparse(shape=(10, 10))
    field.weights = 0.25
    curve = gl.calibrate(
        field.empty, BACKGROUND, statistic=lambda drawn: drawn.components[0].counts.data.sum(), simulations=3000, seed=1
    )
    for effective in (12, 15, 22):
        result = curve.p_value(4 * effective)
        assert abs(result.p - stats.poisson.sf(effective - 1, 0.25 * 60)) < 3 * result.error


def test_the_finders_false_alarm_rate_is_what_was_asked_for(monkeypatch):
    """A short run of benchmarks/false_alarms.py, without the evidence and the PLR, which take most of its time."""
    monkeypatch.setattr(BayesColumns, "of", lambda self, name, height: {})
    field, trials = fields.sparse(shape=(20, 20)), 250
    curve = gl.calibrate(field.observe()[0], BACKGROUND, index=[1.5, 3], precision=0.05, sigma=2, seed=1)
    searches = [
        gl.find_sources(field.observe(seed=seed)[0], BACKGROUND, false_alarm=0.2, calibration=curve)
        for seed in range(trials)
    ]
    reported = [len(found.table) > 0 for found in searches]
    assert abs(np.mean(reported) - 0.2) < 3 * np.sqrt(0.2 * 0.8 / trials)
    assert reported == [curve.p_value(found.ts_map).p <= 0.2 for found in searches]
    assert all((found.table["p_global"] <= 0.2).all() for found in searches)


@pytest.mark.parametrize(("method", "simulations"), [("importance", None), ("plain", 1000)])
def test_the_reference_field(real_data, method, simulations):
    """The expected values are from six million plain simulations by an independent code, with the PSF cut at 0.5°."""
    whole = gl.load(real_data / "galactic-centre/config.yaml")[0].components[0]
    cut = np.s_[:, 50:150, 150:250]
    counts = gl.SkyMap(whole.counts.data[cut], whole.counts.wcs[cut[1:]], whole.energy_edges)
    data = gl.Dataset(whole.with_options(counts=counts, background=whole.backgrounds["background"].data[cut]))
    curve = gl.calibrate(data, BACKGROUND, refit="none", method=method, simulations=simulations, seed=1)
    for ts, expected in {12: 0.7317, 16: 0.1610, 20: 0.02296, 25: 0.00186}.items():
        assert abs(curve.p_value(ts).p - expected) < max(0.15 * expected, 3 * curve.p_value(ts).error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulations": 0}, "simulations"),
        ({"simulations": 10**12}, "100,000,000"),
        ({"precision": 5}, "between 0 and 1"),
        ({"method": "plane"}, "'plain'"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_settings_are_refused(field_and_curve, options, message):
    with pytest.raises(gl.InputError, match=message):
        gl.calibrate(field_and_curve[0], BACKGROUND, **options)


def tile_and_counts(data, model, simulations):
    space = Space.of_map(targets_in(data, None), POINT, [probe_spectrum(data, index) for index in (1.7, 3)])
    tile = NullTile(null_field(*fit_null(Design(data), model, "norms"), space), space, space.tiles()[1], alone=False)
    return tile, np.random.default_rng(1).poisson(tile.means, (simulations, len(tile.means))).astype(np.float32)


def peaks_of(tile, counts):
    tile.raise_to_highest(counts, *tile.log_ratios(counts, np.array([3.0, 4.4])), highest := np.zeros(len(counts)))
    return highest


def test_combinations_stand_for_a_crowded_field_s_parameters(monkeypatch):
    data, model = fields.crowded(40)
    few, counts = tile_and_counts(data, model, 100)
    monkeypatch.setattr(coupling, "MOST_SINGLY", 100)
    every = tile_and_counts(data, model, 0)[0]
    assert len(few.tested.slopes) < len(every.tested.slopes)
    differences = peaks_of(few, counts) - peaks_of(every, counts)
    assert abs(differences.mean()) < 0.05 and differences.std() < 0.25


@pytest.mark.parametrize("name", ["sparse", "weighted"])
def test_the_patience_that_is_learnt_loses_no_peak(name):
    tile, counts = tile_and_counts(*CASES[name][0](), 320)
    patient = np.concatenate([peaks_of(tile, batch) for batch in np.split(counts, 20)])
    assert peaks_of(tile, counts).mean() == pytest.approx(patient.mean(), abs=0.01)
