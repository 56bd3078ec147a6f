"""Evidence, the PLR and posteriors for users' own likelihoods, against closed forms and simulated p-values."""

from typing import ClassVar

import astropy.units as u
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import gammalike as gl

LOAVES = np.array([98.30, 99.90, 99.24, 100.54, 99.10])


class Normal(gl.Likelihood):
    parameters: ClassVar = {"mean": gl.Parameter(100), "sigma": gl.Parameter(1, free=False, min=0)}

    def log_likelihood(self, values, data):
        return -0.5 * np.sum((data - values["mean"]) ** 2) / values["sigma"] ** 2 - len(data) * np.log(values["sigma"])


class Gumbel(gl.Likelihood):
    parameters: ClassVar = {"place": gl.Parameter(0)}

    def log_likelihood(self, values, data):
        return values["place"] - data - np.exp(values["place"] - data)


class Exponential(gl.Likelihood):
    parameters: ClassVar = {"scale": gl.Parameter(1, min=0)}

    def log_likelihood(self, values, data):
        return -data / values["scale"] - np.log(values["scale"])


class Counts(gl.Likelihood):
    parameters: ClassVar = {"signal": gl.Parameter(1, min=0)}

    def log_likelihood(self, values, data):
        return data * np.log(values["signal"] + 2) - values["signal"]


class Polynomial(gl.Likelihood):
    parameters: ClassVar = {f"c{power}": gl.Parameter(0) for power in range(4)}
    design = np.vander(np.linspace(-0.5, 1, 20), 4, increasing=True)

    def log_likelihood(self, values, data):
        return -0.5 * np.sum((data - self.design @ list(values.values())) ** 2)


FAIR = Normal().fixed_at({"mean": 100})
CURVE = Polynomial.design @ [1, -2, 0.5, 1] + np.random.default_rng(1).normal(size=20)


@pytest.mark.parametrize(("width", "expected"), [(1, 1.0830), (2, 0.6569), (5, 0.2630)])
def test_the_evidence_of_the_loaves(width, expected):
    found = gl.evidence(LOAVES, FAIR, Normal(), priors={"mean": gl.UniformPrior(100 - width, 100 + width)})
    assert found.bayes_factor == pytest.approx(expected, abs=1e-4)
    assert found.method == "quadrature" and found.error < 1e-3


def test_the_plr_of_the_loaves():
    found = gl.plr(LOAVES, FAIR, Normal())
    assert found.probability([1, 0.5, 0.1]) == pytest.approx([0.8084, 0.4278, 0], abs=3e-4)
    assert found.glr == pytest.approx(0.4263, abs=1e-4)
    assert found.rejects(1, 0.8) and not found.rejects(1, 0.81) and not found.rejects()
    # ln LR is −TS/2 plus half a χ² variable.
    assert (found.log_mean, found.log_std) == pytest.approx((0.5 - 1.7053 / 2, 0.5**0.5), abs=1e-3)


def test_the_fractional_bayes_factor_of_the_loaves():
    assert 1 / gl.evidence(LOAVES, FAIR, Normal(), fraction=0.2).bayes_factor == pytest.approx(1.1304, abs=1e-4)


def test_prior_odds_outweigh_a_positive_test():
    class Test(gl.Likelihood):
        parameters: ClassVar = {"rate": gl.Parameter(0.05, free=False)}

        def log_likelihood(self, values, data):
            return np.log(values["rate"])

    found = gl.evidence(None, Test(), Test().with_values({"rate": 0.9}))
    assert found.bayes_factor == pytest.approx(18)
    assert found.posterior_probability(1e-5) == pytest.approx(1.8e-4, rel=1e-3, abs=0)
    assert found.posterior_odds(1 / 9) == pytest.approx(2)


def test_the_curve_leaves_zero_at_the_glr_with_infinite_slope():
    found = gl.plr(LOAVES, FAIR, Normal())
    steps = np.array([1e-1, 1e-2, 1e-3])
    slopes = found.probability(found.glr * (1 + steps)) / steps
    assert found.probability(0.999 * found.glr) == 0
    assert slopes[1:] / slopes[:-1] == pytest.approx(10**0.5, rel=0.1)


def test_moments_of_the_ratio_are_bayes_factors():
    found = gl.plr(LOAVES, FAIR, Normal(), priors={"mean": (98, 102)})
    means = np.linspace(98, 102, 4001)
    ratios = np.exp(2.5 * ((means - LOAVES.mean()) ** 2 - (100 - LOAVES.mean()) ** 2))
    assert found.moment(1) == pytest.approx(1 / 0.6569, rel=1e-3)
    for fraction in (0.2, 0.7):
        direct = np.trapezoid(ratios**-fraction) / np.trapezoid(1 / ratios)
        fractional = gl.evidence(LOAVES, FAIR, Normal(), priors={"mean": (98, 102)}, fraction=fraction)
        assert found.moment(1 - fraction) == pytest.approx(direct, rel=1e-3)
        assert 1 / fractional.bayes_factor == pytest.approx(direct, rel=1e-3)
    assert np.trapezoid(np.exp(0.3 * found.log_ratios), found.cumulative) == pytest.approx(found.moment(0.3), rel=2e-3)
    assert gl.plr(LOAVES, FAIR, Normal()).moment(1) == np.inf


@pytest.mark.parametrize("zeta", [0.02, 0.1, 1.0])
def test_the_plr_is_the_credible_level_of_a_likelihood_region(zeta):
    null, priors = Counts().fixed_at({"signal": 0}), {"signal": stats.gamma(2, scale=3)}
    signal = gl.posterior(7, Counts(), priors=priors, seed=1)["signal"]
    inside = 7 * np.log(2 / (signal + 2)) + signal <= np.log(zeta)
    assert gl.plr(7, null, Counts(), priors=priors).probability(zeta) == pytest.approx(inside.mean(), abs=2e-3)


def location_and_scale(samples):
    mean, spread = samples.mean(axis=-1) - 100, samples.std(axis=-1)
    return spread**5 * np.exp(-5 * (mean**2 + spread**2) / 2)


FAMILIES = {
    "location": (2.1, Gumbel(), {}, stats.gumbel_r.pdf, lambda random, n: random.gumbel(size=n)),
    "scale": (
        3.4,
        Exponential(),
        {"scale": gl.LogUniformPrior()},
        lambda t: t * np.exp(-t),
        lambda random, n: random.exponential(size=n),
    ),
    "location and scale": (
        LOAVES,
        Normal().freed("sigma"),
        {"sigma": gl.LogUniformPrior()},
        location_and_scale,
        lambda random, n: random.normal(100, 1, (n, 5)),
    ),
}


@pytest.mark.parametrize("method", ["quadrature", "emcee"])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_invariant_family_s_plr_is_a_frequency_under_the_null(family, method):
    data, model, priors, weighted_density, draw = FAMILIES[family]
    found = gl.plr(data, model.frozen(), model, priors=priors, method=method, seed=1)
    fresh = weighted_density(draw(np.random.default_rng(2), 400_000))
    for zeta in (0.6, 1.0, 3.0):
        simulated = np.mean(weighted_density(data) <= zeta * fresh)
        assert abs(found.probability(zeta) - simulated) < 3 * np.hypot(found.error(zeta), 8e-4)
    assert found.error(1.0) < (0.01 if method == "emcee" else 1e-3)


def test_nuisance_parameters_are_held_or_share_each_draw():
    null, alternative = FAIR.freed("sigma"), Normal().freed("sigma")
    held = gl.plr(LOAVES, null, alternative)
    sigma = np.sqrt(np.mean((LOAVES - 100) ** 2))
    assert held.probability(1) == pytest.approx(stats.chi2.cdf(5 * (LOAVES.mean() - 100) ** 2 / sigma**2, 1), abs=1e-3)
    # With a free scale, PLR(1) is one minus the p-value of Student's test.
    free = gl.plr(LOAVES, null, alternative, priors={"sigma": gl.LogUniformPrior()}, nuisance="free")
    assert free.probability(1) == pytest.approx(1 - stats.ttest_1samp(LOAVES, 100).pvalue, abs=2e-3)


PRIORS = {
    "uniform": (gl.UniformPrior(1, 30), stats.uniform(1, 29)),
    "log-uniform": (gl.LogUniformPrior(0.01, 1e4), stats.loguniform(0.01, 1e4)),
    "Gaussian, cut at zero": (gl.GaussianPrior(1, 2), stats.truncnorm(-0.5, np.inf, 1, 2)),
    "power law": (gl.PowerLawPrior(0.5), stats.pareto(1.5, scale=0.5)),
    "scipy, singular at zero": (stats.gamma(0.7, scale=5), stats.gamma(0.7, scale=5)),
    "narrow": (gl.GaussianPrior(20, 0.01), stats.norm(20, 0.01)),
}


@pytest.mark.parametrize("kind", PRIORS)
def test_every_kind_of_prior(kind, tmp_path):
    prior, plain = PRIORS[kind]
    found = gl.evidence(7, Counts().fixed_at({"signal": 0}), Counts(), priors={"signal": prior})
    expected = integrate.quad(lambda share: (1 + plain.ppf(share) / 2) ** 7 * np.exp(-plain.ppf(share)), 0, 1)[0]
    assert found.log_bayes_factor == pytest.approx(np.log(expected), abs=2e-3)
    found.write(tmp_path / "evidence.fits")
    assert str(gl.read(tmp_path / "evidence.fits")) == str(found)


@given(st.floats(-3, 6), st.floats(-30, 30))
def test_a_gaussian_prior_of_any_width_and_place(log_width, offset):
    width = 10**log_width
    found = gl.evidence(LOAVES, FAIR, Normal(), priors={"mean": gl.GaussianPrior(100 + offset, width)})
    alternative = stats.norm.logpdf(LOAVES.mean(), 100 + offset, np.hypot(width, 5**-0.5))
    assert found.log_bayes_factor == pytest.approx(
        alternative - stats.norm.logpdf(LOAVES.mean(), 100, 5**-0.5), abs=2e-3
    )


@pytest.mark.parametrize(("fixed", "method"), [(["c3"], "quadrature"), ([], "nested")])
def test_the_evidence_of_a_correlated_linear_model(fixed, method):
    model = Polynomial().frozen(*fixed) if fixed else Polynomial()
    design = Polynomial.design[:, : len(model.free_parameters)]
    priors = dict.fromkeys(model.free_parameters, gl.GaussianPrior(0, 3))
    found = gl.evidence(CURVE, Polynomial().frozen(), model, priors=priors, seed=1)
    expected = stats.multivariate_normal.logpdf(CURVE, cov=np.eye(20) + 9 * design @ design.T)
    assert found.method == method
    assert abs(found.log_bayes_factor - expected + stats.norm.logpdf(CURVE).sum()) < 3 * found.error < 0.6


def test_an_improper_prior_that_both_hypotheses_share_cancels():
    priors = {"mean": (95, 105), "sigma": gl.LogUniformPrior()}
    marginal = integrate.quad(
        lambda mean: (np.sum((LOAVES - mean) ** 2) / np.sum((LOAVES - 100) ** 2)) ** -2.5, 95, 105
    )
    for method in ("quadrature", "nested"):
        found = gl.evidence(LOAVES, FAIR.freed("sigma"), Normal().freed("sigma"), priors=priors, method=method, seed=1)
        assert abs(found.log_bayes_factor - np.log(marginal[0] / 10)) < 3 * found.error + 1e-3


def test_both_peaks_of_a_likelihood_count():
    class TwoPeaks(gl.Likelihood):
        parameters: ClassVar = {"x": gl.Parameter(1)}

        def log_likelihood(self, values, data):
            return np.logaddexp(
                -0.5 * ((values["x"] - 1) / 0.01) ** 2, np.log(3) - 0.5 * ((values["x"] + 7.3) / 0.01) ** 2
            )

    assert np.mean(gl.posterior(None, TwoPeaks(), priors={"x": (-10, 10)})["x"] < 0) == pytest.approx(0.75, abs=2e-3)


def test_intervals_and_limits():
    found = gl.posterior(LOAVES, Normal().freed("sigma"), priors={"sigma": gl.LogUniformPrior()}, seed=1)
    student = stats.t(4, LOAVES.mean(), stats.sem(LOAVES))
    assert found.interval("mean", 0.95) == pytest.approx(student.interval(0.95), abs=0.02)
    assert found.upper_limit("sigma", 0.9) == pytest.approx(
        np.sqrt(5 * LOAVES.var() / stats.chi2.ppf(0.1, 4)), rel=0.01
    )
    empty = gl.posterior(0, Counts(), seed=1)
    assert empty.upper_limit("signal") == pytest.approx(-np.log(0.05), rel=2e-3)
    assert empty.interval("signal", 0.9, shortest=True) == pytest.approx((0, np.log(10)), abs=0.01)


def test_emcee_takes_over_in_more_dimensions(tmp_path):
    found = gl.posterior(CURVE, Polynomial(), seed=1)
    covariance = np.linalg.inv(Polynomial.design.T @ Polynomial.design)
    errors = np.sqrt(np.diag(covariance))
    assert found.method == "emcee"
    assert (np.abs(found.samples.mean(axis=0) - covariance @ Polynomial.design.T @ CURVE) < 0.06 * errors).all()
    assert found.samples.std(axis=0) == pytest.approx(errors, rel=0.04)
    assert np.array_equal(gl.posterior(CURVE, Polynomial(), seed=1).samples, found.samples)
    assert len(found.plot().axes) == 16
    found.write(tmp_path / "posterior.fits")
    assert gl.read(tmp_path / "posterior.fits").interval("c2") == found.interval("c2")


def test_a_short_chain_is_refused():
    with pytest.raises(gl.InputError, match=r"too short.*more steps"):
        gl.posterior(CURVE, Polynomial(), steps=150, seed=1)


def test_sensitivity_recomputes_with_other_priors():
    table = gl.evidence(LOAVES, FAIR, Normal(), priors={"mean": (99, 101)}).sensitivity()
    assert np.exp(table["log_bayes_factor"][[0, 2, 3]]) == pytest.approx([1.0830, 0.6569, 0.2630], abs=1e-4)
    assert table["priors"][3] == "mean: uniform from 95 to 105"


def test_a_plr_is_saved_and_drawn(tmp_path):
    found = gl.plr(LOAVES, FAIR, Normal())
    found.write(tmp_path / "plr.fits")
    reopened = gl.read(tmp_path / "plr.fits")
    assert reopened.probability(0.7) == found.probability(0.7) and str(reopened) == str(found)
    assert {"generalised LR", "PLR"} <= set(reopened.plot().get_legend_handles_labels()[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gl.evidence(LOAVES, FAIR, Normal()), "improper.*fractional Bayes factor"),
        (
            lambda: gl.evidence(LOAVES, Normal(), Normal().freed("sigma"), priors={"sigma": gl.LogUniformPrior(1)}),
            "improper",
        ),
        (lambda: gl.posterior(70, Counts(), priors={"signal": gl.LogUniformPrior()}), "posterior is improper"),
        (lambda: gl.posterior(LOAVES[:2], Normal().freed("sigma")), "posterior is improper"),
        (lambda: gl.posterior(LOAVES, Normal(), priors={"maen": (0, 1)}), "Did you mean 'mean'"),
        (lambda: gl.posterior(LOAVES, Normal(), priors={"mean": (2, 1)}), "low end below"),
        (lambda: gl.posterior(LOAVES, Normal(), priors={"mean": (1 * u.m, 2 * u.m)}), "must be a number"),
        (lambda: gl.posterior(LOAVES, Normal(), priors={"mean": stats.poisson(3)}), "continuous scipy"),
        (lambda: gl.posterior(7, Counts(), priors={"signal": (-2, -1)}), "outside that parameter's limits"),
        (lambda: gl.posterior(LOAVES, FAIR), "no free parameter"),
        (lambda: gl.posterior(CURVE, Polynomial(), method="quadrature"), "up to 3"),
        (lambda: gl.evidence(LOAVES, Normal(), "mean"), "give the null and the alternative"),
        (lambda: gl.plr(LOAVES, FAIR, Normal(), flux=(1, 2)), "one named source"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gl.InputError, match=message):
        call()


@pytest.mark.parametrize("mean", [97, 94])
def test_the_complement_of_a_plr_that_has_rounded_to_one(mean):
    expected = stats.chi2.logsf(5 * (100 - mean) ** 2 - 2 * np.log(10), 1)
    assert gl.plr(LOAVES - LOAVES.mean() + mean, FAIR, Normal()).log_complement == pytest.approx(expected, abs=0.05)


def test_a_prior_from_the_far_tail_of_a_gaussian():
    plain = stats.truncnorm(9, np.inf, 90)
    expected = plain.expect(
        lambda mean: np.exp(2.5 * ((100 - LOAVES.mean()) ** 2 - (mean - LOAVES.mean()) ** 2)), ub=105
    )
    assert gl.evidence(
        LOAVES, FAIR, Normal(), priors={"mean": gl.GaussianPrior(90, 1, low=99)}
    ).bayes_factor == pytest.approx(expected, rel=1e-3)
