import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import brentq, minimize_scalar

import gammalike as gl
from gammalike.measure.amplitudes import amplitude_curve
from tests import fields

BACKGROUND = gl.Model([gl.Background()])


def counting(seen, background):
    one = np.ones(1)
    return amplitude_curve(
        seen * one, one, background * one, background, np.empty((0, 1)), np.empty(0), np.empty(0, bool)
    )


def quantile(values, log_likelihoods, share):
    heights = np.exp(log_likelihoods - np.max(log_likelihoods))
    areas = np.r_[0, np.cumsum(heights[1:] + heights[:-1])]
    return np.interp(share * areas[-1], areas, values)


@given(st.integers(0, 12) | st.integers(0, 10**6), st.sampled_from([0, 1e-3, 0.5, 1.2]), st.sampled_from([0.9, 0.999]))
def test_a_count_over_a_background_has_the_closed_form_limit(seen, share, confidence):
    background = share * max(seen, 1)
    mean = stats.gamma(seen + 1)
    if (above := mean.sf(background)) > 1e-200:
        expected = mean.isf((1 - confidence) * above) - background
        scale = min(expected, 3 * np.sqrt(seen + 1))
        assert counting(seen, background).upper_limit(confidence) == pytest.approx(expected, abs=0.01 * scale)


@pytest.mark.parametrize("seen", [0, 1, 2, 5, 30, 10_000])
def test_a_bare_count_has_garwood_s_interval(seen):
    below, above = counting(seen, 0).errors
    low, high = stats.gamma(seen).ppf(0.1587) if seen else 0, stats.gamma(seen + 1).ppf(0.8413)
    assert high - 0.01 * np.sqrt(seen + 1) <= seen + above <= high + 0.05 + 0.01 * np.sqrt(seen)
    assert low - 0.2 - 0.01 * np.sqrt(seen) <= seen - below <= low + 0.01 * np.sqrt(seen)


@pytest.mark.parametrize("background", [0, 0.3, 3, 300])
def test_limits_and_intervals_cover_a_poisson_mean_from_zero_up(background):
    counts = np.arange(max(background - 90, 0), background + 60 + 6 * np.sqrt(background), dtype=int)
    curves = [counting(seen, background) for seen in counts]
    limits, low, high = np.transpose(
        [(one.upper_limit(0.95), one.best - one.errors[0], one.best + one.errors[1]) for one in curves]
    )
    for signal in np.linspace(0, 25, 101):
        chances = stats.poisson(background + signal).pmf(counts)
        assert chances[limits >= signal].sum() > 0.949
        assert chances[(low <= signal + 1e-9) & (signal <= high)].sum() > 0.68


def test_no_photons_give_three():
    field = fields.sparse(shape=(20, 20))
    model = gl.Model([gl.Background(), field.source("s", 0, 0, 5)])
    limit = gl.upper_limit(field.empty, model, "s")
    assert limit.flux * field.unit_source(model["s"].position, 2.0).sum() == pytest.approx(2.996, rel=0.005)
    assert (limit.table["flux"][0], limit.table["ts"][0], limit.table["flux_errn"][0]) == (0, 0, 0)


@pytest.mark.parametrize(("photons", "free_index"), [(0, False), (150, True)])
def test_the_limit_refits_a_neighbour_and_only_a_detected_source_s_index(photons, free_index):
    field = fields.sparse(shape=(24, 24))
    data, model = field.observe(field.source("s", 0, 0, photons, 2.4), field.source("near", 0.08, 0, 80), seed=2)
    limit = gl.upper_limit(data, model, "s")
    assert limit.model["s"].spectrum.index.free == free_index
    held, fluxes = model if free_index else model.frozen("s.index"), np.linspace(0, 2.5 * limit.flux, 60)
    heights = np.array([gl.fit(data, held.fixed_at({"s.flux": flux})).log_likelihood for flux in fluxes])
    assert limit.flux == pytest.approx(quantile(fluxes, heights, 0.95), rel=0.015, abs=0)


def test_the_limit_is_on_the_flux_whatever_the_spectrum_s_parameters():
    field = fields.sparse(shape=(24, 24))
    data, model = field.observe(field.source("s", 0, 0, 60), seed=1)
    other = model.replaced(gl.Source("s", model["s"].shape, gl.PowerLaw(density=1e-12, reference=100)))
    assert gl.upper_limit(data, other, "s").flux == pytest.approx(
        gl.upper_limit(data, model, "s").flux, rel=0.005, abs=0
    )


def test_an_index_that_was_fitted_to_noise_is_not_assumed():
    field = fields.sparse(shape=(20, 20))
    data, model = field.observe(field.source("s", 0, 0, 2, 4.0), seed=3)
    limit = gl.upper_limit(data, gl.fit(data, model).model, "s")
    assert limit.flux == pytest.approx(gl.upper_limit(data, model, "s", index=2).flux, rel=1e-3, abs=0)
    assert "index 2 (held)" in str(limit)


@pytest.mark.parametrize("name", ["sparse", "dense", "masked", "weighted", "HEALPix"])
@pytest.mark.parametrize("refit", ["none", "norms"])
def test_limit_and_sensitivity_maps_match_plain_sums(name, refit):
    make, photons, _ = fields.FIELDS[name]
    data = (field := make()).observe(field.source("s", 0.1, 0, photons), seed=1)[0]
    limits, reach = (
        one(data, BACKGROUND, refit=refit, systematics=False).flux for one in (gl.limit_map, gl.sensitivity_map)
    )
    counts, weights, background = data.components[0].counts.data, field.bin_weights, field.background
    null = background * ((weights * counts).sum() / (weights * background).sum() if refit == "norms" else 1)

    def height(seen, source):
        def at(norm):
            means = norm * null + source
            return (weights * (seen * np.log(means) - means)).sum()

        return at(1) if refit == "none" else -minimize_scalar(lambda norm: -at(norm), bounds=(0.5, 1.5)).fun

    searched = np.flatnonzero(np.isfinite(limits.data))
    for pixel in (searched[0], searched[len(searched) // 3], np.nanargmax(limits.data)):
        unit = field.unit_source(limits.coordinates.ravel()[pixel], 2.0)
        fluxes = np.linspace(0, 3 * limits.data.flat[pixel], 50)
        expected = quantile(fluxes, np.array([height(counts, flux * unit) for flux in fluxes]), 0.95)
        assert limits.data.flat[pixel] == pytest.approx(expected, rel=0.03, abs=0)

        def excess(factor, source=reach.data.flat[pixel] * unit):
            seen = null + factor * source
            return 2 * (height(seen, factor * source) - height(seen, 0)) - 25

        assert brentq(excess, 0.3, 3, xtol=1e-3) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *field: gl.upper_limit(*field, "s", confidence=95), "between 0 and 1"),
        (lambda *field: gl.upper_limit(*field, "s", confidence=0.05), "from 0.5"),
        (lambda *field: gl.upper_limit(*field, "background"), "not a source"),
        (lambda *field: gl.upper_limit(*field, "s", index=[2, 3]), "one number"),
        (lambda *field: gl.limit_map(*field, refit="all"), "norms"),
        (lambda *field: gl.sensitivity_map(*field, ts=0), "above zero"),
        (lambda *field: gl.sed(*field, "s", edges=[5000, 5100, 1e5]), "each nearest to another edge"),
        (lambda *field: gl.sed(*field, "s", refit="all"), "refit"),
        (lambda *field: gl.extension(*field, "s", shape="ring"), "shape"),
        (lambda *field: gl.extension(*field, "s", max_radius=100), "max_radius"),
        (lambda *field: gl.light_curve(*field, "s"), "photon files"),
        (lambda *field: gl.likelihood_weights(field[0], 3), "between 0 and 1"),
        (lambda *field: gl.photon_probabilities(*field, "t"), "Unknown source"),
        (lambda *field: gl.ts_map(*field, disk=0.1, gaussian=0.1), "not both"),
    ],
)
def test_bad_input(call, message):
    field = fields.sparse(shape=(12, 12))
    with pytest.raises(gl.InputError, match=message):
        call(*field.observe(field.source("s", 0, 0, 20)))


def test_a_faint_neighbour_is_held_until_it_flares():
    own, other, even = np.array([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5], [1.0, 1.0, 1.0]])

    def photons(counts):
        return amplitude_curve(counts, own, even, 3.0, other[None], np.array([0.3]), np.array([False])).best

    random = np.random.default_rng(1)
    assert np.mean([photons(1.0 * random.poisson(6 * own + 0.3 * other + even)) for _ in range(500)]) == pytest.approx(
        6, abs=0.4
    )
    assert photons(6 * own + 200 * other + even) == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize(("follower", "owner"), [("faint", "bright"), ("bright", "faint")])
def test_a_faint_source_keeps_an_index_that_it_shares(follower, owner):
    field = fields.sparse(shape=(24, 24))
    data, model = field.observe(field.source("bright", 0.4, 0, 2000, 3.2), field.source("faint", -0.3, 0, 1), seed=1)
    limit = gl.upper_limit(data, model.linked(f"{follower}.index", to=f"{owner}.index"), "faint")
    assert limit.flux == pytest.approx(gl.upper_limit(data, model, "faint", index=3.2).flux, rel=0.03, abs=0)


def test_sensitivity_can_be_forecast_with_no_counts():
    field = fields.sparse(shape=(16, 16))
    forecast, observed = (
        gl.sensitivity_map(data, BACKGROUND).flux.data
        for data in (field.empty, field.empty.with_counts([field.background]))
    )
    assert forecast == pytest.approx(observed, rel=1e-3, abs=0)
