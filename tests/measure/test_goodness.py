import numpy as np
import pytest
from scipy import stats

import gammalike as gl
from gammalike.significance.residuals import signed_sigma
from gammalike.sky.directions import separation
from tests import fields

FIXED = gl.Model([gl.Background()]).frozen()


@pytest.mark.parametrize("mean", [0.02, 0.7, 6, 4000])
def test_one_count_s_sigma_lies_between_its_two_exact_tails(mean):
    counts = np.unique(np.round(mean + (np.sqrt(mean) + 1) * np.linspace(-5, 8, 30)).clip(0))
    sigma, exact = signed_sigma(counts[None], np.full((1, len(counts)), mean)), stats.poisson(mean)
    assert (stats.norm.isf(exact.sf(counts - 1)) - 0.02 < sigma).all() and (
        sigma < stats.norm.isf(exact.sf(counts)) + 0.02
    ).all()


@pytest.mark.parametrize(("name", "fields_drawn"), [("sparse", 40), ("dense", 60), ("masked", 40), ("HEALPix", 40)])
def test_the_residual_map_has_its_nominal_rates(name, fields_drawn):
    field = fields.FIELDS[name][0]()
    results = [gl.goodness_of_fit(field.observe(seed=seed)[0], FIXED, seed=seed) for seed in range(fields_drawn)]
    maps = np.array([one.residuals.data[np.isfinite(one.residuals.data)] for one in results])
    for sign in (1, -1):
        rates = (sign * maps > 2).mean(axis=1)
        assert rates.mean() == pytest.approx(stats.norm.sf(2), abs=3 * stats.sem(rates) + 0.002)
    assert stats.kstest([one.spectrum_test.p for one in results], "uniform").pvalue > 0.003


def test_a_missing_source_is_an_excess_and_a_spurious_one_a_deficit():
    field = fields.sparse()
    real, spurious = field.source("real", 0.5, 0, 40), field.source("spurious", -0.5, 0.3, 60)
    result = gl.goodness_of_fit(field.observe(real, seed=1)[0], FIXED.with_sources(spurious).frozen())
    assert result.residuals.at(real.position) > 6 and result.residuals.at(spurious.position) < -6
    assert set(np.sign(result.peaks(5)["sigma"])) == {1, -1}


def test_the_count_spectrum_shows_a_wrong_slope():
    data, model = fields.dense().observe(seed=1)
    result = gl.goodness_of_fit(data, model.with_values({"background.tilt": 0.03}), seed=1)
    assert np.array(result.table["counts"]) == pytest.approx(data.components[0].counts.data.sum(axis=(1, 2)))
    assert np.array(result.table["model"]) == pytest.approx(gl.predict(data, result.model)[0].data.sum(axis=(1, 2)))
    assert result.table["sigma"][0] < -2 and result.table["sigma"][4] > 2 and result.spectrum_test.p < 0.001


def plain_background(field, counts, pixel):
    centres, angles = (
        np.sqrt(field.edges[1:] * field.edges[:-1]),
        separation(field.grid.centres, field.grid.centres[pixel]),
    )
    kernels = (1 + (angles / field.sigma(centres)[:, None]) ** 2 / 4.4) ** -2.2
    return (centres >= centres[:, None] / 2) @ (kernels * counts.reshape(len(centres), -1)).sum(axis=1)


def test_weights_follow_their_formula_alone_and_jointly():
    wide, narrow = fields.dense(), fields.dense()
    narrow.sigma_at_1_gev = 0.25
    data = gl.simulate(gl.Dataset([wide.component, narrow.component]), FIXED, seed=1)
    alone, joint = gl.likelihood_weights(gl.Dataset(data.components[0])), gl.likelihood_weights(data)
    for pixel in (0, 500, 900):
        first, second = (
            plain_background(f, one.counts.data, pixel) for f, one in zip((wide, narrow), data.components, strict=True)
        )
        least = np.minimum(first, second)
        share = (1 + 0.03**2 * least) / (1 + 0.03**2 * least**3 * (first**-2 + second**-2))
        assert alone.maps[0].data.reshape(12, -1)[:, pixel] == pytest.approx(1 / (1 + 0.03**2 * first), rel=0.03)
        assert joint.maps[1].data.reshape(12, -1)[:, pixel] == pytest.approx(share / (1 + 0.03**2 * second), rel=0.03)


def test_photon_probabilities_are_the_true_shares():
    field = fields.sparse()
    source = field.source("s", 0, 0, 1500)
    own, rest = (
        gl.simulate(field.empty, gl.Model([source]), seed=1).components[0].counts.data,
        field.observe()[0].components[0].counts.data,
    )
    result = gl.photon_probabilities(field.empty.with_counts([own + rest]), gl.Model([gl.Background(), source]), "s")
    truth, counts = own[own + rest > 0], np.array(result.table["counts"])
    for low, high in ((0, 0.2), (0.2, 0.8), (0.8, 1)):
        chosen = (result["s"] > low) & (result["s"] <= high)
        expected = counts[chosen] @ result["s"][chosen]
        assert truth[chosen].sum() == pytest.approx(
            expected, abs=3 * np.sqrt(counts[chosen] @ (result["s"] * (1 - result["s"]))[chosen])
        )
