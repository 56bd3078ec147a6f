"""A source's evidence, posterior and PLR on the kernels, against plain sums, dynesty and emcee."""

from dataclasses import replace

import astropy.units as u
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import gammalike as gl
from gammalike.significance.bayes import samplers
from tests.fields import FIELDS, Field, crowded, dense, offset, sparse

FLUX = (1e-11, 1e-6)


def small():
    return sparse(shape=(24, 24))


def observe(field, photons, *others, seed=0, index=2.0):
    return field.observe(field.source("new", 0.013, -0.021, photons, index), *others, seed=seed)


def plain_log_ratios(field, data, unit, fluxes, norms):
    """(fluxes, background norms) ln L, less a constant."""
    weights, counts = field.bin_weights, data.components[0].counts.data
    used = weights * counts > 0
    means = fluxes[:, None, None] * unit[used] + norms[:, None] * field.background[used]
    totals = fluxes[:, None] * (weights * unit).sum() + norms * (weights * field.background).sum()
    return np.log(means) @ (weights * counts)[used] - totals


@pytest.mark.parametrize("name", FIELDS)
def test_flux_and_background_are_integrated_as_by_a_plain_sum(name):
    make, photons, _ = FIELDS[name]
    field = make()
    data, model = observe(field, 0.8 * photons)
    unit = field.unit_source(model["new"].position, 2.0)
    fluxes = np.geomspace(1e-12, 1e-7, 121)
    norms = 1 + np.linspace(-7, 7, 15) / np.sqrt((field.bin_weights * field.background).sum())
    logs = plain_log_ratios(field, data, unit, np.r_[0, fluxes], norms)
    expected = np.log(np.trapezoid(np.exp(logsumexp(logs[1:], axis=1) - logsumexp(logs[0]))) / 120)
    found = gl.evidence(data, model, "new", flux=(1e-12, 1e-7), index=2.0)
    assert found.log_bayes_factor == pytest.approx(expected, abs=0.04)


def test_a_background_of_a_few_photons_is_marginalised():
    field = replace(small(), photons=6)
    data, model = observe(field, 4, seed=2)
    fluxes, norms = np.geomspace(1e-12, 1e-8, 200), np.linspace(1e-4, 6, 600)
    logs = plain_log_ratios(field, data, field.unit_source(model["new"].position, 2.0), np.r_[0, fluxes], norms)
    expected = logsumexp(logs[1:]) - np.log(200) - logsumexp(logs[0])
    assert gl.evidence(data, model, "new", flux=(1e-12, 1e-8), index=2.0).log_bayes_factor == pytest.approx(
        expected, abs=0.05
    )


@pytest.mark.parametrize("photons", [12, 2300])
def test_quadrature_agrees_with_dynesty(photons, monkeypatch):
    monkeypatch.setattr(samplers, "_LIVE_POINTS", 125)
    data, model = observe(small(), photons, seed=1)
    settings = {"flux": FLUX, "radius": 0.2, "index": 2.0}
    quick, nested = (gl.evidence(data, model, "new", method=m, seed=1, **settings) for m in ("quadrature", "nested"))
    assert abs(quick.log_bayes_factor - nested.log_bayes_factor) < 3 * nested.error < 1.4
    assert (quick.log_bayes_factor > 5000) == (photons > 100) and quick.error < 0.05


def test_two_sources_against_one_agrees_with_dynesty(monkeypatch):
    monkeypatch.setattr(samplers, "_LIVE_POINTS", 125)
    field = small()
    data, model = observe(field, 25, field.source("old", 0.1, 0.03, 150), seed=1)
    model = model.frozen("background", "old.index", "new.index")
    settings = {"flux": FLUX, "radius": 0.15}
    quick = gl.evidence(
        data, model.without("new"), model, priors={"flux": FLUX, "position": gl.DiskPrior(model["new"].position, 0.15)}
    )
    nested = gl.evidence(data, model, "new", method="nested", seed=1, **settings)
    assert abs(quick.log_bayes_factor - nested.log_bayes_factor) < 3 * nested.error < 1


@pytest.mark.parametrize("photons", [12, 2300])
def test_quadrature_agrees_with_emcee(photons, monkeypatch):
    # Short chains, worth about 500 independent samples.
    monkeypatch.setattr(samplers, "_WANTED_SAMPLES", 1)
    monkeypatch.setattr(samplers, "_LEAST_TIMES", 15)
    monkeypatch.setattr(samplers, "_STEPS_AT_ONCE", 50)
    data, model = observe(small(), photons, seed=1)
    quick, chain = (gl.posterior(data, model, "new", radius=0.2, method=m, seed=1) for m in ("quadrature", "emcee"))
    for name in quick.names:
        shares = [0.05, 0.16, 0.5, 0.84, 0.95]
        below = [np.mean(chain[name] < level) for level in np.quantile(quick[name], shares)]
        assert below == pytest.approx(shares, abs=3 * 0.5 / chain.effective_size**0.5)
    assert np.corrcoef(quick["flux"], quick["index"])[0, 1] == pytest.approx(
        np.corrcoef(chain["flux"], chain["index"])[0, 1], abs=3 / chain.effective_size**0.5
    )

    quick, chain = (
        gl.plr(data, model, "new", flux=FLUX, radius=0.2, index=2.0, method=m, seed=1) for m in ("quadrature", "emcee")
    )
    shares = [0.1, 0.5, 0.9]
    assert np.interp(
        np.interp(shares, quick.cumulative, quick.log_ratios), chain.log_ratios, chain.cumulative
    ) == pytest.approx(shares, abs=3 * 0.5 / chain.effective_size**0.5)
    assert quick.log_glr == pytest.approx(chain.log_glr, abs=0.03)
    assert abs(quick.probability() - chain.probability()) <= 3 * chain.error()


@pytest.mark.parametrize(
    ("name", "photons"), [("sparse", 1600), ("dense", 3e4), ("coarse pixels", 1500), ("pole", 3e4)]
)
def test_a_posterior_far_narrower_than_a_pixel_is_laplace_s(name, photons):
    field = FIELDS[name][0]()
    corner = field.grid.pixel_size * 0.13
    data, model = field.observe(field.source("new", corner, -corner, photons))
    model = model.freed("new.position")
    best, null = gl.fit(data, model), gl.fit(data, model.without("new"), systematics=False)
    assert best.log_likelihood - null.log_likelihood > 5000
    to_sky = np.cos(np.radians(best.values["new.dec"]))
    volume = np.linalg.slogdet(2 * np.pi * best.covariance)[1] / 2 - np.log(2 * np.pi * null.covariance[0, 0]) / 2
    radius = 4 * field.grid.pixel_size
    prior = to_sky / (np.pi * radius**2) / best.values["new.flux"] / np.log(FLUX[1] / FLUX[0]) / 3
    found = gl.evidence(
        data,
        model,
        "new",
        flux=FLUX,
        index=(1, 4),
        priors={"position": gl.DiskPrior(offset(field.centre, radius / 3, 0), radius)},
    )
    assert found.log_bayes_factor == pytest.approx(
        best.log_likelihood - null.log_likelihood + volume + np.log(prior), abs=0.1
    )

    where = gl.posterior(data, model, "new", radius=radius, seed=1)
    assert where["flux"].std() == pytest.approx(best.errors["new.flux"], rel=0.05, abs=0)
    assert abs(where["flux"].mean() - best.values["new.flux"]) < 0.15 * best.errors["new.flux"]
    assert where.position_map().r95.deg == pytest.approx(gl.localize(data, model, "new").r95.deg, rel=0.06)
    assert where.position_map().r95.deg < field.grid.pixel_size / 4


def test_the_galactic_centre_reference(real_data):
    data, _ = gl.load(real_data / "galactic-centre/config.yaml")
    centre = (270.597, -30.691)
    source = gl.Source("new", gl.Point(*centre), gl.PowerLaw(density=1e-14))
    model, settings = (
        gl.Model([gl.Background(), source]).frozen(),
        {"flux": (1e-12, 1e-9), "index": 2.0, "systematics": False},
    )
    square = gl.evidence(data, model, "new", priors={"position": gl.BoxPrior(centre, 0.5)}, **settings)
    assert square.log_bayes_factor == pytest.approx(12.07, abs=0.1)
    assert gl.evidence(data, model, "new", radius=15 * u.arcmin, **settings).log_bayes_factor == pytest.approx(
        12.31, abs=0.1
    )


def test_a_source_s_plr_glr_and_moments_match_a_plain_sum():
    field = small()
    data, model = observe(field, 5, seed=3)
    model, fluxes = model.frozen(), np.geomspace(*FLUX, 20001)
    logs = plain_log_ratios(field, data, field.unit_source(model["new"].position, 2.0), np.r_[0, fluxes], np.ones(1))
    logs = logs[1:, 0] - logs[0]
    weights = np.exp(logs - logsumexp(logs))
    found = gl.plr(data, model, "new", flux=FLUX)
    for zeta in (0.1, 0.3, 1.0):
        assert found.probability(zeta) == pytest.approx(weights[-logs <= np.log(zeta)].sum(), abs=0.015)
    assert found.log_glr == pytest.approx(-logs.max(), abs=0.01)
    assert found.moment(1) == pytest.approx(1 / np.exp(logs).mean(), rel=0.02, abs=0)
    fractional = gl.evidence(data, model, "new", flux=FLUX, fraction=0.2)
    assert (
        found.moment(0.8)
        == pytest.approx(1 / fractional.bayes_factor, rel=1e-6, abs=0)
        == pytest.approx(weights @ np.exp(np.minimum(-0.8 * logs, 700)), rel=0.02, abs=0)
    )


def test_limits_with_no_photons_and_with_no_background():
    field = small()
    model = gl.Model([gl.Background(), field.source("new", 0, 0, 5)]).frozen("new.index")
    per_flux = field.unit_source(model["new"].position, 2.0).sum()
    assert gl.posterior(field.empty, model, "new").upper_limit() * per_flux == pytest.approx(-np.log(0.05), rel=0.02)

    alone = model.without("background")
    data = gl.simulate(field.empty, alone, seed=1)
    photons = data.components[0].counts.data.sum()
    interval = np.array(gl.posterior(data, alone, "new").interval("flux", 0.9)) * per_flux
    assert interval == pytest.approx(stats.gamma(photons + 1).interval(0.9), rel=0.015)
    assert gl.evidence(data, alone, "new").log_bayes_factor == np.inf
    assert gl.plr(data, alone, "new").rejects()


def test_posteriors_cover_sources_drawn_from_their_prior():
    field, random, ranks, inside = small(), np.random.default_rng(0), [], []
    priors = {"flux": (1e-10, 1e-9), "index": 2.0, "position": gl.BoxPrior(field.centre, 0.3)}
    for seed in range(12):
        source = field.source("new", *random.uniform(-0.15, 0.15, 2), 10 ** random.uniform(1, 2))
        found = gl.posterior(*field.observe(source, seed=seed), "new", priors=priors, seed=seed)
        ranks.append(np.mean(found["flux"] < source.spectrum.flux.value))
        inside.append(found.position_map().level.at(source.position))
    assert min(stats.kstest(values, "uniform").pvalue for values in (ranks, inside)) > 0.01


@pytest.mark.parametrize("photons", [0, 14, 60])
def test_a_found_source_s_prior_spans_the_field(photons):
    field = Field(gl.WcsGrid.around((40, 10), 40, 0.05, projection="TAN"), sparse().edges, 900)
    data, model = observe(field, photons, seed=4)
    whole = gl.evidence(data, model.freed("new.position"), "new")
    box = {"position": gl.BoxPrior(field.centre, 2.0)}
    assert (
        abs(whole.log_bayes_factor - gl.evidence(data, model, "new", priors=box).log_bayes_factor)
        < 2 * whole.error
        < 0.25
    )
    spread, exact = gl.plr(data, model.freed("new.position"), "new", seed=1), gl.plr(data, model, "new", priors=box)
    assert spread.log_complement == pytest.approx(exact.log_complement, abs=0.15)
    assert abs(spread.probability(0.5) - exact.probability(0.5)) < 3 * spread.error(0.5) + 0.01


def test_every_source_table_has_the_same_evidence_and_plr_as_the_functions():
    field = sparse()
    data, model = field.observe(field.source("a", 0.5, 0.2, 60), field.source("b", -0.6, -0.3, 17), seed=5)
    found = gl.find_sources(data, model.without("a", "b"), min_ts=16, seed=1)
    fitted, located = gl.fit(data, model), gl.localize(data, model, "b")
    assert len(found.table) == 2
    for result in (found, fitted, located):
        for row in result.table:
            direct = gl.evidence(data, result.model, row["name"])
            assert row["log_bayes_factor"] == pytest.approx(direct.log_bayes_factor, abs=0.15) and not direct.flags
            assert row["plr"] == pytest.approx(gl.plr(data, result.model, row["name"]).probability(0.1), abs=0.02)
    assert (
        found.table["log_bayes_factor"][1] + 1
        < located.table["log_bayes_factor"][0]
        < fitted.table["log_bayes_factor"][1] - 1
    )


def test_a_table_does_not_credit_a_source_with_an_excess_elsewhere():
    field = sparse()
    data, model = field.observe(field.source("a", 0.5, 0.2, 60), field.source("b", -0.6, -0.3, 17), seed=5)
    modelled, left_out = (gl.localize(data, one, "b").table[0] for one in (model, model.without("a")))
    assert left_out["log_bayes_factor"] == pytest.approx(modelled["log_bayes_factor"], abs=1)
    assert left_out["plr"] < 0.95


def test_the_flux_prior_is_on_the_same_flux_for_any_spectrum_and_other_shapes_are_integrated():
    field = small()
    data, model = observe(field, 40)
    source, usual = model["new"], gl.evidence(data, model, "new").log_bayes_factor

    def with_source(**changes):
        return gl.evidence(data, model.replaced(replace(source, **changes)), "new")

    assert with_source(spectrum=gl.PowerLaw(density=1e-20)).log_bayes_factor == pytest.approx(usual, abs=0.02)
    for parameter, values, changed in (
        (
            "curvature",
            np.linspace(-0.9, 1.1, 15),
            lambda x: {"spectrum": gl.LogParabola(density=1e-14, curvature=x, reference=1e4)},
        ),
        ("radius", np.geomspace(0.01, 0.3, 15), lambda x: {"shape": gl.Disk(source.position, radius=x)}),
    ):
        fixed = [with_source(**changed(gl.Parameter(value, False))).log_bayes_factor for value in values]
        free = with_source(**changed(gl.Parameter(0.1, min=values[0], max=values[-1])))
        weights = stats.norm.pdf(values, 0.1, 0.3) if parameter == "curvature" else np.ones(15)
        expected = np.log(np.trapezoid(np.exp(fixed) * weights) / np.trapezoid(weights))
        assert free.log_bayes_factor == pytest.approx(expected, abs=0.05) and f"new.{parameter}" in free.priors


def test_flags_say_when_the_priors_mislead():
    field = sparse()
    data, model = field.observe(field.source("new", 0.5, 0.2, 30), field.source("other", -0.6, -0.3, 200))
    moved = gl.fit(data, model.freed("new.position")).model
    assert gl.evidence(data, moved, "new", radius=0.1).flags == ("prior_centred_on_fit",)
    assert gl.evidence(data, moved.without("other"), "new").flags == ("dominated_elsewhere",)
    assert gl.evidence(data, model, "other", flux=(1e-12, 1e-10)).flags == ("beyond_prior",)


def test_wider_priors_cost_their_volume():
    data, model = observe(small(), 60)
    table = gl.evidence(data, model, "new", flux=FLUX, radius=0.2, index=2.0).sensitivity()
    changes = dict(zip(table["priors"], table["log_bayes_factor"] - table["log_bayes_factor"][0], strict=True))
    assert changes["position: disk of radius 0.4°"] == pytest.approx(-np.log(4), abs=0.03)
    assert changes["flux: log-uniform from 1e-11 to 1e-05"] == pytest.approx(np.log(5 / 6), abs=0.03)


def test_a_position_map_is_saved_and_drawn(tmp_path):
    data, model = observe(small(), 60)
    where = gl.posterior(data, model, "new", radius=0.3, seed=1).position_map()
    where.write(tmp_path / "where.fits")
    reopened = gl.read(tmp_path / "where.fits")
    assert reopened.r95.deg == pytest.approx(where.r95.deg) and reopened.contains(model["new"].position, 0.999)
    assert [text.get_text() for text in reopened.plot().get_legend().get_texts()] == ["68%", "95%"]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (gl.evidence, {"flux": gl.UniformPrior(0)}, "improper.*fractional"),
        (gl.plr, {"flux": gl.LogUniformPrior()}, "posterior is improper"),
        (gl.evidence, {"flux": (0, 1e-9)}, "improper"),
        (gl.evidence, {"flux": 1e-9}, r"\(low, high\)"),
        (gl.evidence, {"flux": (1 * u.MeV, 2 * u.MeV)}, "cm-2 s-1"),
        (gl.evidence, {"radius": -1}, "above zero"),
        (gl.evidence, {"radius": 40}, "FieldPrior"),
        (gl.evidence, {"radius": 0.1, "priors": {"position": None}}, "given twice"),
        (gl.evidence, {"priors": {"new.indx": (1, 2)}}, "Did you mean 'new.index'"),
        (gl.evidence, {"priors": {"position": gl.FieldPrior()}, "method": "nested"}, "whole field"),
        (gl.evidence, {"fraction": 1}, "between 0 and 1"),
        (gl.plr, {"nuisance": "marginal"}, "nuisance"),
    ],
)
def test_bad_input(function, options, message):
    with pytest.raises(gl.InputError, match=message):
        function(*observe(small(), 10), "new", **options)


def with_neighbour(east, photons, own=20):
    field = small()
    return field, *field.observe(field.source("new", 0, 0, own), field.source("old", east, 0, photons), seed=1)


def in_general(data, model, **options):
    """A prior on another parameter, however flat, takes the integral off the kernels."""
    return gl.evidence(data, model, "new", priors={"background.norm": gl.UniformPrior(0)}, **options)


@pytest.mark.parametrize("east", [1.2, 2.0])
def test_a_source_off_the_map_is_not_detected_in_place_of_the_background(east):
    field, data, model = with_neighbour(0.3, 100)
    model = model.replaced(field.source("new", east, 0, 20))
    table = gl.fit(data, model).table
    assert (table["log_bayes_factor"] < table["ts"] / 2 + 0.1).all()
    model = model.frozen("old", "new.index")
    assert gl.evidence(data, model, "new").log_bayes_factor == pytest.approx(
        in_general(data, model).log_bayes_factor, abs=0.1
    )


def test_a_faint_neighbour_with_a_free_index_is_marginalised_exactly():
    field, data, model = with_neighbour(0.1, 8, own=25)
    model, indices = model.frozen("background", "new.index"), np.linspace(0.05, 9.95, 34)
    counts, own = data.components[0].counts.data, field.unit_source(model["new"].position, 2.0)
    fluxes, theirs, logs = np.r_[0, np.geomspace(1e-11, 1e-7, 90)], np.linspace(2e-12, 8e-10, 200), []
    for unit in (field.unit_source(model["old"].position, index) for index in indices):
        means = (
            field.background[counts > 0] + fluxes[:, None, None] * own[counts > 0] + theirs[:, None] * unit[counts > 0]
        )
        logs.append(np.log(means) @ counts[counts > 0] - fluxes[:, None] * own.sum() - theirs * unit.sum())
    marginal = logsumexp(logs, axis=(0, 2))
    expected = logsumexp(marginal[1:]) - np.log(89) - marginal[0]
    assert gl.evidence(data, model, "new", flux=(1e-11, 1e-7)).log_bayes_factor == pytest.approx(expected, abs=0.1)
    default = gl.evidence(data, model, "new").log_bayes_factor
    assert gl.fit(data, model).table["log_bayes_factor"][0] == pytest.approx(default, abs=0.2)


@pytest.mark.parametrize(("own", "theirs", "east"), [(40, 0.01, 0.02), (40, 0.01, 0.12), (150, 15, 0.02)])
def test_a_source_that_can_take_all_of_a_neighbour_s_photons(own, theirs, east):
    field = small()
    data, model = field.observe(field.source("new", 0, 0, own), field.source("old", east, 0, theirs), seed=0)
    model, counts = model.frozen("background", "new.index", "old.index"), data.components[0].counts.data
    new, old = (field.unit_source(model[name].position, 2.0) for name in ("new", "old"))
    used, taken = counts > 0, (np.arange(2000)[:, None] + 0.5) * 0.2 / old.sum()
    logs = [
        logsumexp(
            np.log(field.background[used] + flux * new[used] + taken * old[used]) @ counts[used]
            - flux * new.sum()
            - taken[:, 0] * old.sum()
        )
        for flux in np.r_[0, np.geomspace(1e-12, 1e-7, 201)]
    ]
    expected = logsumexp(logs[1:]) - np.log(200) - logs[0]
    assert gl.evidence(data, model, "new", flux=(1e-12, 1e-7)).log_bayes_factor == pytest.approx(expected, abs=0.07)


def test_limits_on_a_position_are_its_prior():
    field, data, model = with_neighbour(0.3, 100)
    model, (ra, dec) = model.frozen(), (field.centre.ra.deg, field.centre.dec.deg)
    boxed = model.freed("new.position").bounded("new.ra", ra - 0.1, ra + 0.1).bounded("new.dec", dec - 0.02, dec + 0.02)
    for limited, height in ((boxed, 0.04), (boxed.frozen("new.dec"), 1e-5)):
        box = gl.BoxPrior(field.centre, 0.2 * np.cos(np.radians(dec)), height)
        expected = gl.evidence(data, model, "new", priors={"position": box}).log_bayes_factor
        assert gl.evidence(data, limited, "new").log_bayes_factor == pytest.approx(expected, abs=0.03)


def test_the_posterior_of_a_source_near_the_edge_stays_on_the_map():
    field = small()
    data, model = field.observe(field.source("new", 0.55, 0, 10), seed=2)
    best = gl.fit(data, model.freed("new.position"))
    assert (
        gl.posterior(data, best.model, "new").interval("flux")[1]
        < best.values["new.flux"] + 3 * best.errors["new.flux"]
    )


def test_a_linked_index_is_shared_and_not_frozen():
    _, data, model = with_neighbour(0.3, 100)
    model = model.frozen("background", "old.flux").with_values({"old.index": 3.5})
    one_way, other = model.linked("new.index", to="old.index"), model.linked("old.index", to="new.index")
    settled = gl.evidence(data, gl.fit(data, one_way).model.frozen(), "new").log_bayes_factor
    assert gl.evidence(data, one_way, "new").log_bayes_factor == pytest.approx(settled, abs=0.5)
    assert gl.posterior(data, other, "new", index=(0, 10))["index"].mean() == pytest.approx(
        gl.fit(data, other).values["new.index"], abs=0.05
    )


def test_the_plr_of_a_change_of_index_does_not_depend_on_the_reference_energy():
    data, model = observe(small(), 100, index=2.8, seed=2)
    found = []
    for reference in (1e3, 1e4):
        free = model.replaced(replace(model["new"], spectrum=gl.PowerLaw(density=1e-13, reference=reference)))
        found.append(gl.plr(data, free.frozen("new.index"), free, priors={"new.index": (1, 4)}).log_complement)
    assert found[0] == pytest.approx(found[1], abs=0.1) and found[0] < -10


def test_a_flux_prior_with_a_gap():
    field = small()
    data, model = observe(field, 2000)
    prior = stats.rv_histogram(([1, 0, 1], 2e-8 * np.array([0.5, 0.9, 1.3, 2])), density=True)
    fluxes = np.linspace(1e-8, 4e-8, 30001)
    logs = plain_log_ratios(field, data, field.unit_source(model["new"].position, 2.0), np.r_[0, fluxes], np.ones(1))[
        :, 0
    ]
    expected = logsumexp(logs[1:] - logs[0], b=prior.pdf(fluxes) * 1e-12)
    assert gl.evidence(data, model.frozen(), "new", flux=prior).log_bayes_factor == pytest.approx(expected, abs=0.3)


def test_a_crowded_source_has_the_same_evidence_in_its_table():
    data, model = crowded(12)
    table = gl.fit(data, model).table
    for row in table[[5, 8, 11]]:
        found = gl.evidence(data, model, row["name"])
        assert (found.method, found.flags) == ("quadrature", ()) and found.error < 0.1
        assert row["log_bayes_factor"] == pytest.approx(found.log_bayes_factor, abs=0.25)
    # Without this source, an undetected neighbour turns from hard to soft.
    assert table["log_bayes_factor"][0] == pytest.approx(gl.evidence(data, model, "s0").log_bayes_factor, abs=1)


@pytest.mark.parametrize("function", [gl.evidence, gl.plr, gl.posterior])
def test_a_photon_that_the_source_cannot_explain_is_no_evidence(function):
    field = small()
    background, counts = field.background.copy(), np.zeros(field.background.shape)
    background[0, 2, 2], counts[0, 2, 2] = 0, 1
    component = field.component.with_options(psf=gl.GaussianPSF(0.01), background=background).with_counts(counts)
    with pytest.raises(gl.InputError, match=r"photon in bin \(0, 2, 2\)"):
        function(gl.Dataset(component), gl.Model([gl.Background(), field.source("new", 0, 0, 10)]), "new")


def test_the_plr_of_a_soft_source_in_a_dense_field_allows_for_the_background_that_took_its_photons():
    field = dense((24, 24))
    data, model = field.observe(field.source("new", 0, 0, 5000, 3.5), seed=3)
    model = model.frozen("new.index")
    counts, unit = data.components[0].counts.data, field.unit_source(model["new"].position, 3.5)
    fluxes, norms = np.geomspace(1e-9, 1e-6, 300), 1 + np.linspace(-0.08, 0.08, 81)
    logs = np.array([plain_log_ratios(field, data, unit, np.array([flux]), norms)[0] for flux in np.r_[0, fluxes]])
    ratios = logsumexp(logs[1:], axis=1) - logsumexp(logs[0])
    expected = logsumexp(ratios[ratios < np.log(10)]) - logsumexp(ratios)
    assert counts.sum() > 1e5 and expected < -2
    found, held = (gl.plr(data, model, "new", flux=(1e-9, 1e-6), nuisance=one) for one in (None, "fixed"))
    assert found.log_complement == pytest.approx(expected, abs=0.15) and held.log_complement > expected + 1
    mapped = gl.plr_map(data, model.without("new"), flux=(1e-9, 1e-6), index=3.5).values.data[11:13, 11:13]
    assert mapped.mean() == pytest.approx(-expected, rel=0.1)
