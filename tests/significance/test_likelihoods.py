"""Worked examples with known answers, after M. Kerr's lecture at the 2023 Fermi Summer School."""

from typing import ClassVar

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import brentq
from scipy.special import erf

import gammalike as gl
from gammalike import Parameter
from tests import fields

LOAVES = np.array([98.30, 99.90, 99.24, 100.54, 99.10])


def log_normal(x, mean, sigma):
    return -0.5 * ((x - mean) / sigma) ** 2 - np.log(sigma)


class Normal(gl.Likelihood):
    def __init__(self, width="sigma"):
        self.width = width
        self.parameters = {"mean": Parameter(0), width: Parameter(1, min=0)}

    def log_likelihood(self, values, data):
        return log_normal(data, values["mean"], values[self.width]).sum()

    def simulate(self, values, data, random):
        return random.normal(values["mean"], values[self.width], len(data))


class Mixture(gl.Likelihood):
    parameters: ClassVar = {
        "first": Parameter(-1),
        "second": Parameter(1, min=-5, max=5),
        "fraction": Parameter(0.3, min=0, max=0.5),
    }

    def log_likelihood(self, values, data):
        first, second = (np.exp(log_normal(data, values[key], 1)) for key in ("first", "second"))
        return np.log(first + values["fraction"] * (second - first)).sum()

    def simulate(self, values, data, random):
        return random.normal(np.where(random.random(len(data)) < values["fraction"], values["second"], values["first"]))


class Line(gl.Likelihood):
    """Photons in 0.1° pixels, from a source with a 1° Gaussian PSF and no background."""

    parameters: ClassVar = {"photons": Parameter(1, min=0), "position": Parameter(0.5)}

    def expected(self, values):
        return values["photons"] * np.diff(erf((np.linspace(-6, 6, 121) - values["position"]) / 2**0.5)) / 2

    def log_likelihood(self, values, data):
        expected = self.expected(values)
        return data[data > 0] @ np.log(expected[data > 0]) - expected.sum()

    def simulate(self, values, data, random):
        return random.poisson(self.expected(values))


class Counter(gl.Likelihood):
    def __init__(self, background):
        self.parameters = {"signal": Parameter(1, min=0), "background": Parameter(background, False)}

    def log_likelihood(self, values, data):
        return stats.poisson.logpmf(data, values["signal"] + values["background"])

    def simulate(self, values, data, random):
        return random.poisson(values["signal"] + values["background"])


def standardised(size, seed=0):
    sample = np.random.default_rng(seed).normal(size=size)
    return (sample - sample.mean()) / sample.std()


def test_five_loaves():
    scale = Normal().frozen("sigma")
    best = gl.fit(LOAVES, scale)
    assert best.valid
    assert (best.values["mean"], best.errors["mean"]) == pytest.approx((99.416, 0.447), abs=5e-4)
    assert best.minos("mean") == pytest.approx((-0.447, 0.447), abs=1e-3)
    np.testing.assert_allclose(best.profile("mean", [99, 100]).delta_ts, 5 * np.array([0.416, 0.584]) ** 2, atol=1e-4)
    result = gl.compare(LOAVES, scale.fixed_at({"mean": 100}), scale)
    assert (result.method, result.scope, result.flags, result.error) == ("wilks", "local", (), 0)
    assert (result.ts, result.p, result.sigma) == pytest.approx((1.7053, 0.1916, stats.norm.isf(0.1916)), abs=1e-4)


def test_simulating_the_loaves_agrees_with_wilks_and_stops_at_the_precision():
    scale = Normal().frozen("sigma")
    result = gl.compare(LOAVES, scale.fixed_at({"mean": 100}), scale, method="simulation", precision=0.08, seed=1)
    assert (result.method, result.flags) == ("simulation", ())
    assert abs(result.p - 0.1916) < 3 * result.error <= 0.24 * result.p
    assert 400 < result.simulations < 1200


def test_a_free_width():
    sample = 100 + 1.25 * standardised(210)
    assert gl.fit(sample, Normal()).errors["sigma"] == pytest.approx(0.061, abs=5e-4)
    result = gl.compare(sample, Normal().fixed_at({"sigma": 1}), Normal())
    assert result.method == "wilks"
    assert result.ts / 2 == pytest.approx(12.20, abs=0.005)
    assert result.p == pytest.approx(7.8e-7, rel=0.01, abs=0)


def test_five_points_with_an_unknown_width_need_simulation_and_give_students_p():
    result = gl.compare(
        LOAVES, Normal().with_values({"mean": 99}).fixed_at({"mean": 100}), Normal().with_values({"mean": 99}), seed=1
    )
    assert result.method == "simulation"
    assert "too few" in result.reason
    assert abs(result.p - stats.ttest_1samp(LOAVES, 100).pvalue) < 3 * result.error


def test_two_labelled_samples_that_share_a_mean():
    samples = [0.3 + standardised(80), 0.1 + 2 * standardised(120, 1)]
    joint = gl.Joint([Normal("narrow"), Normal("wide")])
    best = gl.fit(samples, joint)
    weights = np.array([80 / best.values["narrow"] ** 2, 120 / best.values["wide"] ** 2])
    assert best.values["mean"] == pytest.approx(weights @ [0.3, 0.1] / weights.sum(), abs=1e-3)
    assert best.errors["mean"] == pytest.approx(weights.sum() ** -0.5, rel=0.02)
    for null in (joint.fixed_at({"mean": 0}), joint.linked("wide", to="narrow")):
        result = gl.compare(samples, null, joint)
        assert result.method == "wilks"
        assert result.p == pytest.approx(
            stats.chi2.sf(2 * (best.log_likelihood - gl.fit(samples, null).log_likelihood), 1), rel=1e-3, abs=0
        )


def test_a_mixture_with_a_free_fraction_has_an_unidentified_mean():
    sample = np.r_[standardised(70), 3.5 + standardised(30, 1)]
    null = Mixture().fixed_at({"fraction": 0, "second": 1})
    result = gl.compare(sample, null, Mixture(), simulations=100, seed=1)
    assert (result.method, result.p, result.flags) == ("simulation", pytest.approx(1 / 101), ("upper_limit",))
    assert "second has no effect" in result.reason
    assert gl.compare(sample, null, Mixture(), method="wilks").flags == ("invalid_method",)


def test_a_mixture_with_a_fixed_fraction_is_singular_and_half_its_null_ts_are_zero():
    sample, alternative = 1.15 * standardised(200), Mixture().fixed_at({"fraction": 0.5})
    null = alternative.linked("second", to="first").with_values({"first": 0})
    result = gl.compare(sample, null, alternative, simulations=100, seed=1)
    assert result.method == "simulation"
    assert "singular" in result.reason

    def ts(drawn):
        return 2 * (gl.fit(drawn, alternative).log_likelihood - gl.fit(drawn, null).log_likelihood)

    curve = gl.calibrate(sample, null, statistic=ts, simulations=300, seed=1)
    assert curve.p_value(1e-3).p == pytest.approx(0.47, abs=0.09)


def test_five_photons_have_asymmetric_errors():
    counts = np.bincount([50, 57, 60, 66, 71], minlength=120)
    best = gl.fit(counts, Line())
    ends = [brentq(lambda mean: 2 * (mean - 5 - 5 * np.log(mean / 5)) - 1, *bracket) for bracket in ((1, 5), (5, 20))]
    assert (best.values["photons"], best.errors["photons"]) == pytest.approx((5, 5**0.5), rel=2e-3)
    assert best.minos("photons") == pytest.approx((ends[0] - 5, ends[1] - 5), abs=5e-3)


def test_a_shift_of_a_bright_source_on_a_line_follows_wilks():
    counts = Line().simulate({"photons": 300, "position": 0.1}, None, np.random.default_rng(1))
    result = gl.compare(counts, Line().fixed_at({"position": 0}), Line())
    centroid = counts @ np.linspace(-5.95, 5.95, 120) / counts.sum()
    assert result.method == "wilks"
    assert result.ts == pytest.approx(counts.sum() * centroid**2, rel=0.01)


def test_one_source_against_two_on_a_line_needs_a_profile_map_and_simulation():
    grid = gl.WcsGrid.around((0, 0), (1, 120), 0.1, projection="CAR")
    empty = gl.Dataset(
        gl.Component(gl.SkyMap(np.zeros((1, 1, 120)), grid, [1e3, 2e3]), exposure=25.0, psf=gl.GaussianPSF(1.0))
    )

    def source(name, ra, photons):
        return gl.Source(
            name, gl.Point(Parameter(ra), 0), gl.PowerLaw(flux=photons, index=Parameter(2, False), emin=1e3, emax=2e3)
        )

    one, two = gl.Model([source("a", 0.3, 300)]), gl.Model([source("a", 0.0, 200), source("b", 1.7, 100)])
    data = gl.simulate(empty, two, seed=1)
    result, tsmap = gl.compare(data, one, two, seed=1), gl.ts_map(data, gl.fit(data, one).model, refit="all")
    assert (result.method, result.scope) == ("simulation", "global")
    assert result.ts == pytest.approx(tsmap.ts.data.max(), rel=0.02)
    assert result.ts == pytest.approx(
        2 * (gl.fit(data, two).log_likelihood - gl.fit(data, one).log_likelihood), rel=0.02
    )
    assert stats.chi2.sf(result.ts, 1) / 2 < result.p < 0.01


@pytest.mark.parametrize(("background", "seen", "method"), [(400, 440, "chernoff"), (0.5, 2, "simulation")])
def test_a_count_over_a_known_background(background, seen, method):
    result = gl.compare(seen, Counter(background).fixed_at({"signal": 0}), Counter(background), precision=0.2, seed=1)
    assert result.method == method
    assert result.p == pytest.approx(stats.poisson.sf(seen - 1, background), rel=0.1, abs=3 * result.error)


def test_hypotheses_that_are_not_nested_are_simulated():
    scale = Normal().frozen("sigma")
    result = gl.compare(LOAVES, scale.fixed_at({"mean": 100}), scale.fixed_at({"mean": 99}), seed=1)
    assert "not a special case" in result.reason
    assert abs(result.p - 0.1916 / 2) < 3 * result.error


def test_a_likelihood_that_cannot_simulate_says_what_that_costs():
    class Plain(gl.Likelihood):
        parameters: ClassVar = {"mean": Parameter(1e-12)}

        def log_likelihood(self, values, data):
            return log_normal(data, values["mean"], 1e-12).sum()

        def gradient(self, values, data):
            return {"mean": (data - values["mean"]).sum() / 1e-24}

    data, null = 1e-12 * LOAVES, Plain().fixed_at({"mean": 1e-10})
    result = gl.compare(data, null, Plain())
    assert (result.method, result.flags, round(result.p, 4)) == ("wilks", ("unchecked",), 0.1916)
    with pytest.raises(gl.InputError, match="must define simulate"):
        gl.compare(data, null, Plain(), method="simulation")


def test_a_sky_model_sums_with_an_outside_measurement():
    class Measured(gl.Likelihood):
        parameters: ClassVar = {"s.index": Parameter(2)}

        def log_likelihood(self, values, data):
            return log_normal(data, values["s.index"], 0.05)

    field = fields.sparse(shape=(20, 20))
    data, model = field.observe(field.source("s", 0, 0, 300))
    alone = gl.fit(data, model).model["s"].spectrum.index
    both, weights = gl.fit([data, 2.1], gl.Joint([model, Measured()])), np.array([alone.error, 0.05]) ** -2
    assert both.values["s.index"] == pytest.approx(weights @ [alone.value, 2.1] / weights.sum(), abs=0.01)
    assert both.errors["s.index"] == pytest.approx(weights.sum() ** -0.5, rel=0.05)


def test_simulated_fits_give_the_estimators_distribution_and_coverage(tmp_path):
    ensemble = gl.simulate_fits(LOAVES, Normal(), simulations=600, profile=True, seed=1)
    assert ensemble.table["scatter"][0] == pytest.approx(5**-0.5, rel=0.1)
    assert np.mean(ensemble.estimates[:, 1] ** 2) == pytest.approx(0.8, abs=0.07)
    assert ensemble.coverage("mean") == pytest.approx(2 * stats.t.cdf(0.8**0.5, 4) - 1, abs=0.06)
    assert ensemble.coverage("mean", 0.95, profile=True) == pytest.approx(
        2 * stats.t.cdf(2 * np.expm1(3.841 / 5) ** 0.5, 4) - 1, abs=0.04
    )
    ensemble.write(tmp_path / "ensemble.fits")
    assert repr(gl.read(tmp_path / "ensemble.fits")) == repr(ensemble)
    assert sum(bar.get_height() for bar in ensemble.plot(name="sigma").patches) == 600


def test_results_of_a_users_likelihood_reopen(tmp_path):
    best = gl.fit(LOAVES, Normal())
    for number, result in enumerate(
        [best, best.profile("sigma"), gl.compare(LOAVES, Normal().fixed_at({"mean": 100}), Normal(), method="wilks")]
    ):
        result.write(tmp_path / f"{number}.fits")
        assert repr(gl.read(tmp_path / f"{number}.fits")) == repr(result)
    assert best.profile("sigma").plot().lines[0].get_ydata()[[0, -1]] == pytest.approx(9, abs=0.1)


@pytest.mark.parametrize(("size", "method"), [(8, "simulation"), (20, "simulation"), (400, "wilks")])
def test_wilks_is_refused_where_it_would_be_far_off_in_the_tail(size, method):
    sample = standardised(size) + 6 / np.sqrt(size - 1)
    result = gl.compare(sample, Normal().fixed_at({"mean": 0}), Normal(), simulations=10, seed=1)
    assert result.method == method
    assert result.p > stats.ttest_1samp(sample, 0).pvalue / 1.35


class Bump(gl.Likelihood):
    parameters: ClassVar = {"height": Parameter(1, min=0), "place": Parameter(50, min=0, max=99)}

    def expected(self, values):
        return values["height"] * np.exp(-0.5 * ((np.arange(100) - values["place"]) / 1.5) ** 2)

    def log_likelihood(self, values, data):
        return log_normal(data, self.expected(values), 1).sum()

    def simulate(self, values, data, random):
        return random.normal(self.expected(values))


def test_an_unidentified_parameter_is_searched_over_its_whole_range():
    random = np.random.default_rng(2)
    shapes = np.array([Bump().expected({"height": 1, "place": place}) for place in np.linspace(0, 99, 1000)])
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
    data, null = (
        Bump().simulate({"height": 1.3, "place": 20}, None, random),
        Bump().fixed_at({"height": 0, "place": 50}),
    )
    result = gl.compare(data, null, Bump(), simulations=300, seed=1)
    assert result.scope == "global"
    assert result.ts == pytest.approx((shapes @ data).max() ** 2, abs=0.02)
    assert (
        abs(result.p - np.mean((shapes @ random.normal(size=(100, 5000))).max(axis=0) ** 2 > result.ts))
        < 3 * result.error
    )
    with pytest.raises(gl.InputError, match=r"place.*both a min and a max"):
        gl.compare(data, null, Bump().bounded("place", max=np.inf))


def test_a_statistic_far_from_zero_keeps_its_resolution():
    curve = gl.calibrate(
        [0], Normal().with_values({"mean": 55000}), statistic=lambda drawn: drawn[0], simulations=5000, seed=1
    )
    assert abs(curve.p_value(55002).p - stats.norm.sf(2)) < 3 * curve.p_value(55002).error


def test_mistakes_are_named():
    with pytest.raises(gl.InputError, match="simpler hypothesis first"):
        gl.compare(LOAVES, Normal(), Normal().fixed_at({"mean": 100}))
    with pytest.raises(gl.InputError, match="one number"):
        gl.calibrate(LOAVES, Normal(), statistic=lambda drawn: drawn)
    with pytest.raises(gl.InputError, match="not finite"):
        gl.fit(LOAVES, Normal().with_values({"sigma": 0}))
