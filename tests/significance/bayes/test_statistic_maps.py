"""Maps of the evidence and the PLR, their calibration, and searches by them."""

import numpy as np
import pytest
from scipy import integrate, optimize, stats
from scipy.special import logsumexp

import gammalike as gl
from tests.fields import FIELDS, dense, sparse

FLUX = (3e-12, 1e-5)
MAPS = {"evidence": gl.evidence_map, "plr": gl.plr_map}


def careful_integrals(field, data, null, unit):
    """ln B and ln of its part where the ratio is below 10, by scipy's quadrature of the plain sum."""
    photons = field.bin_weights * data.components[0].counts.data
    counts, ratios, total = photons[photons > 0], (unit / null)[photons > 0], (field.bin_weights * unit).sum()
    low, high = np.log(FLUX)

    def gain(log_flux):
        return counts @ np.log1p(np.exp(log_flux) * ratios) - np.exp(log_flux) * total

    def downhill(start, end):
        points = start + (end - start) * np.geomspace(1e-7, 0.5, 8)
        area = integrate.quad(
            lambda x: np.exp(gain(x) - gain(start)), start, end, points=points, epsrel=1e-3, epsabs=0
        )[0]
        return gain(start) + np.log(max(abs(area), 1e-300) / (high - low))

    peak = optimize.minimize_scalar(lambda x: -gain(x), bounds=(low, high), method="bounded").x
    whole = np.logaddexp(downhill(peak, low), downhill(peak, high))
    if gain(peak) < np.log(10):
        return whole, whole
    ends = [end for end in (low, high) if gain(end) < np.log(10)]
    return whole, logsumexp([downhill(optimize.brentq(lambda x: gain(x) - np.log(10), peak, end), end) for end in ends])


def sample_pixels(values, count=3):
    """The highest, and some others from the whole range."""
    order = np.argsort(-np.nan_to_num(values.data.ravel(), nan=-np.inf))[: np.isfinite(values.data).sum()]
    return order[np.unique(np.geomspace(1, len(order), count + 3).astype(int) - 1)]


@pytest.mark.parametrize("name", FIELDS)
def test_maps_match_careful_quadrature(name):
    make, photons, apart = FIELDS[name]
    field = make()
    data, model = field.observe(
        field.source("faint", apart, 0, photons), field.source("bright", -apart, 0, 8 * photons)
    )
    null = model.without("faint", "bright")
    evidence, plr = (make_map(data, null, flux=FLUX, refit="none") for make_map in MAPS.values())
    for pixel in sample_pixels(evidence.values):
        unit = field.unit_source(field.grid.coordinates.ravel()[pixel], 2.0)
        whole, below = careful_integrals(field, data, field.background, unit)
        assert evidence.log_bayes_factor.data.ravel()[pixel] == pytest.approx(whole, abs=0.1)
        assert plr.values.data.ravel()[pixel] == pytest.approx(whole - below, abs=0.1)
    assert np.nanmax(plr.plr.data) == 1 and np.nanmin(plr.plr.data) == 0


@pytest.mark.parametrize(("make", "photons", "apart"), [(sparse, 20, 0.12), (dense, 900, 0.8)])
def test_refitted_maps_of_several_indices_match_single_sources(make, photons, apart):
    field = make()
    data, model = field.observe(field.source("old", 0, 0, 5 * photons), field.source("new", apart, 0, 1.5 * photons))
    data, null = gl.Dataset(data.components, systematics=False), model.without("new").frozen("old.index")
    evidence, plr = (make_map(data, null, flux=FLUX, index=[1.7, 3]) for make_map in MAPS.values())
    on_neighbour = field.grid.locate(null["old"].shape.vector[None])
    for pixel in [*sample_pixels(evidence.values), *on_neighbour]:
        test = gl.Source("test", gl.Point(field.grid.coordinates.ravel()[pixel]), gl.PowerLaw(density=1e-15))
        arguments = data, null.with_sources(test), "test"
        each = [gl.evidence(*arguments, flux=FLUX, index=index).log_bayes_factor for index in (1.7, 3)]
        assert evidence.values.data.ravel()[pixel] == pytest.approx(logsumexp(each) - np.log(2), abs=0.1)
        ratios = [gl.plr(*arguments, flux=FLUX, index=index) for index in (1.7, 3)]
        wholes = -np.log([one.moment(1) for one in ratios])
        below = logsumexp(wholes + [one.log_complement for one in ratios])
        assert plr.values.data.ravel()[pixel] == pytest.approx(logsumexp(wholes) - below, abs=0.1)


@pytest.mark.parametrize(
    ("statistic", "make", "shape", "trials"),
    [("evidence", sparse, (20, 24), 120), ("plr", sparse, (12, 14), 80), ("evidence", dense, (10, 12), 80)],
)
def test_calibrations_give_the_distribution_of_real_maps_peaks(statistic, make, shape, trials):
    field = make(shape=shape)
    data, model = field.observe()
    model, settings = gl.fit(data, model).model, {"index": [1.7, 3], "statistic": statistic, "seed": 1}
    weighted = gl.calibrate(data, model, precision=0.05, sigma=2.5, **settings)
    plain = gl.calibrate(data, model, method="plain", simulations=25 * trials, **settings)
    for chance in (0.3, 0.05, 0.01):
        level = weighted.threshold(false_alarm=chance)
        assert (
            abs(plain.p_value(level).p - chance)
            < 3 * np.hypot(plain.p_value(level).error, weighted.p_value(level).error) + 0.03 * chance
        )
    maps = (MAPS[statistic](gl.simulate(data, model, seed=seed), model, index=[1.7, 3]) for seed in range(trials))
    chances = np.array([plain.p_value(one).p for one in maps])
    assert stats.kstest(chances[chances < 0.6] / 0.6, "uniform").pvalue > 0.01
    assert np.mean(chances < 0.6) == pytest.approx(0.6, abs=3 * np.sqrt(0.6 * 0.4 / trials))


@pytest.mark.parametrize("statistic", ["evidence", "plr"])
def test_a_search_by_another_statistic(statistic, tmp_path):
    field = sparse(shape=(24, 24))
    truth = [field.source("a", 0.3, 0.3, 250), field.source("b", -0.4, 0.1, 100), field.source("c", 0.1, -0.4, 30)]
    data, model = field.observe(*truth)
    found = gl.find_sources(data, model.without("a", "b", "c"), statistic=statistic, false_alarm=0.01, seed=1)
    assert found.statistic == found.calibration.statistic == statistic
    assert len(found.table) == 3 and (np.diff(found.table["ts_search"]) < 0).all()
    for row, source in zip(found.table, truth, strict=True):
        assert found.model[row["name"]].position.separation(source.position).deg < 2 * row["r95"]
        assert row["p_global"] == found.calibration.p_value(row["ts_search"]).p < 0.01
        gain = row["ts"] / 2
        if statistic == "plr":
            # It holds the other normalisations at the null's fit, where they have taken up the source's photons.
            others = found.model.without(row["name"])
            norms = [name for name in others.free_parameters if name.endswith((".norm", ".flux"))]
            null = gl.fit(data, others.frozen().freed(*norms))
            held = null.model.frozen().with_sources(found.model[row["name"]])
            gain = gl.fit(data, held).log_likelihood - null.log_likelihood
        assert row["ts_search"] == pytest.approx(gain, rel=0.2, abs=9)
    found.write(tmp_path / "found.fits")
    reopened = gl.read(tmp_path / "found.fits")
    assert str(reopened) == str(found) and reopened.calibration.p_value(300.0) == found.calibration.p_value(300.0)
    assert np.array_equal(reopened.statistic_map.values.data, found.statistic_map.values.data)
    assert reopened.plot().images and reopened.calibration.plot().lines


def test_calibrations_refuse_other_statistics_and_priors():
    data, model = sparse(shape=(16, 16)).observe()
    null = gl.calibrate(data, model, statistic="evidence", simulations=100, seed=1)
    for other in (gl.ts_map(data, model), gl.plr_map(data, model), gl.evidence_map(data, model, flux=FLUX)):
        with pytest.raises(gl.InputError, match="Calibrate again"):
            null.p_value(other)
    assert null.p_value(-50.0).p == 1
    for options, message in (
        ({"statistic": "evidence", "flux": (1e-8, 1e-6)}, "must be broad"),
        ({"statistic": "evidence", "refit": "all"}, "normalisations only"),
        ({"statistic": "evidense"}, "Did you mean 'evidence'"),
        ({"flux": FLUX}, "TS has no prior"),
    ):
        with pytest.raises(gl.InputError, match=message):
            gl.calibrate(data, model, **options)
