import numpy as np
import pytest

import gammalike as gl
from tests import fields


@pytest.fixture(scope="module")
def pair():
    field = fields.sparse()
    return field.observe(field.source("a", 0.1, 0, 300, 2.0), field.source("b", -0.1, 0.1, 150, 2.6))


def test_a_background_alone_has_the_closed_form_answer():
    field = fields.weighted()
    data, model = field.observe()
    counts, expected = ((field.weights * cube).sum() for cube in (data.components[0].counts.data, field.background))
    norm = gl.fit(data, model).model["background"].norm
    assert norm.value == pytest.approx(counts / expected, abs=0.03 * norm.error)
    assert norm.error == pytest.approx(np.sqrt(counts) / expected, rel=1e-3)


@pytest.mark.parametrize(("flux", "index", "norm"), [(0, 2, 1), (1e-25, 9, 1e-6), (1e-2, 0.1, 1e4), (1e-9, 5, 0)])
def test_the_start_does_not_matter(pair, flux, index, norm):
    data, model = pair
    rough = gl.fit(data, model.with_values({"a.flux": flux, "b.flux": flux, "a.index": index, "background.norm": norm}))
    assert rough.valid
    assert rough.log_likelihood == pytest.approx(gl.fit(data, model).log_likelihood, abs=0.005)


def test_a_fit_that_starts_on_the_saddle_between_two_sources_climbs_to_one():
    field = fields.sparse()
    data, truth = field.observe(field.source("a", -0.2, 0, 200), field.source("b", 0.2, 0, 200))
    data = data.with_counts(gl.predict(data, truth))

    def fit_from(east):
        return gl.fit(
            data, truth.without("a", "b").with_sources(field.source("one", east, 0, 50)).freed("one.position")
        )

    def side(result):
        return result.model["one"].position.separation(truth["a"].position).deg < 0.2

    # Close in on the start from which the fit cannot tell which way to go.
    low, high = -0.1, 0.1
    least = min(fit_from(low).log_likelihood, fit_from(high).log_likelihood)
    for _ in range(14):
        result = fit_from(middle := (low + high) / 2)
        assert result.log_likelihood > least - 0.01
        low, high = (middle, high) if side(result) else (low, middle)


def test_a_reference_energy_far_from_the_photons_gives_the_same_flux_and_error(pair):
    data, model = pair
    by_density = gl.Source("a", model["a"].shape, gl.PowerLaw(density=1e-12, index=3, reference=10))
    usual, other = gl.fit(data, model).table[0], gl.fit(data, model.replaced(by_density)).table[0]
    for key in ("flux", "flux_error", "index", "index_error", "ts", "npred"):
        assert other[key] == pytest.approx(usual[key], rel=0.01, abs=0)


def test_errors_are_the_width_of_the_profile_likelihood(pair):
    data, model = pair
    best = gl.fit(data, model.freed("a.position", "background.tilt"))
    assert np.allclose(
        np.sqrt(np.diag(best.covariance)),
        [best.model.parameters[name].error for name in best.model.free_parameters],
        atol=0,
    )
    for name in best.model.free_parameters:
        parameter = best.model.parameters[name]
        sides = [
            gl.fit(data, best.model.with_values({name: parameter.value + sign * parameter.error}).frozen(name))
            for sign in (1, -1)
        ]
        assert 2 * best.log_likelihood - sum(side.log_likelihood for side in sides) == pytest.approx(1, abs=0.06), name


def test_ts_refits_the_null(pair):
    data, model = pair
    best = gl.fit(data, model)
    for row in best.table:
        assert row["ts"] == pytest.approx(
            2 * (best.log_likelihood - gl.fit(data, model.without(row["name"])).log_likelihood), abs=0.03
        )


def test_fixed_bounded_and_linked_parameters(pair):
    data, model = pair
    free = gl.fit(data, model).model
    linked = gl.fit(data, model.linked("b.index", to="a.index").frozen("background"))
    assert (
        free["a"].spectrum.index.value
        < linked.table["index"][0]
        == linked.table["index"][1]
        < free["b"].spectrum.index.value
    )
    assert linked.table["index_error"][1] < free["a"].spectrum.index.error
    assert linked.model["background"].norm.value == 1

    bounded = gl.fit(data, model.with_values({"b.index": 1}).bounded("b.index", max=1.5))
    assert bounded.valid
    assert bounded.flags == ("b: index_at_limit",)
    assert (bounded.table["index"][1], bounded.table["flags"][1]) == (1.5, "index_at_limit")
    assert np.isnan(bounded.table["index_error"][1])


def test_extended_shapes_and_curved_spectra_are_recovered():
    field = fields.sparse()
    disk = gl.Source(
        "disk",
        gl.Disk(fields.offset(field.centre, 0.6, 0), radius=0.3),
        gl.LogParabola(density=2e-12, curvature=0.2, reference=1e4),
    )
    blob = gl.Source(
        "blob",
        gl.Gaussian(fields.offset(field.centre, -0.6, 0), sigma=0.15),
        gl.CutoffPowerLaw(density=3e-12, cutoff=3e4, reference=1e4),
    )
    data, truth = field.observe(disk, blob)
    start = truth.freed("disk.radius", "blob.sigma", "disk.position").with_values(
        {"disk.radius": 0.1, "blob.sigma": 0.4, "blob.cutoff": 1e6, "disk.curvature": 0}
    )
    best = gl.fit(data, start)
    assert best.valid
    assert not best.flags
    for name in start.free_parameters:
        assert (
            abs(best.model.parameters[name].value - truth.parameters[name].value)
            < 3.5 * best.model.parameters[name].error
        ), name


def test_a_deficit_gives_zero_flux_and_zero_ts():
    field = fields.sparse()
    source = field.source("s", 0, 0, 20)
    counts = field.observe()[0].components[0].counts.data * (
        field.grid.coordinates.separation(source.position).deg > 0.4
    )
    best = gl.fit(field.empty.with_counts([counts]), gl.Model([gl.Background(), source]))
    assert best.valid
    assert (best.table["flux"][0], best.table["flags"][0]) == (0, "zero_flux")
    assert best.table["ts"][0] == pytest.approx(0, abs=1e-3)


def test_hundreds_of_faint_free_sources():
    field = fields.sparse(shape=(90, 90))
    places = np.random.default_rng(0).uniform(-2.2, 2.2, (200, 2))
    data, model = field.observe(*(field.source(f"s{i}", *place, 0.5, 2.3) for i, place in enumerate(places)))
    best = gl.fit(data, model)
    assert best.valid
    at_zero = [source.name for source in best.model.sources if source.spectrum.flux.value == 0]
    assert 40 < len(at_zero) < 160
    assert [flag for flag in best.flags if flag.endswith("zero_flux")] == [f"{name}: zero_flux" for name in at_zero]


def test_two_copies_of_a_source_are_not_a_valid_fit(pair):
    data, model = pair
    twin = gl.Source("twin", model["a"].shape, model["a"].spectrum)
    best = gl.fit(data, model.with_sources(twin).frozen("a.index", "twin.index"))
    assert not best.valid
    assert set(best.flags) == {"a: flux_degenerate", "twin: flux_degenerate"}
    assert np.isnan(best.table["flux_error"][[0, 2]]).all()
    assert np.isfinite(best.table["flux_error"][1])


@pytest.mark.parametrize("east", [1.4, 1.5], ids=["on the edge", "outside"])
def test_the_flux_of_a_source_at_the_edge_is_unbiased(east):
    field = fields.sparse()
    source = field.source("s", east, 0, 1e5)
    counts = np.random.default_rng(1).poisson(field.background + field.plain_counts(source.position, source.spectrum))
    flux = gl.fit(field.empty.with_counts([counts]), gl.Model([gl.Background(), source])).model["s"].spectrum.flux
    assert abs(flux.value - 1e-6) < 3 * flux.error < 0.06e-6


def test_masked_bins_do_not_matter_and_weights_scale_the_likelihood(pair):
    data, model = pair
    component, mask = data.components[0], fields.masked().mask
    spoiled = component.with_counts(np.where(mask, component.counts.data, 99))
    clean, dirty = (gl.fit(gl.Dataset(one.with_options(mask=mask)), model) for one in (component, spoiled))
    assert dirty.log_likelihood == clean.log_likelihood
    whole, quarter = (gl.fit(data, model).table, gl.fit(gl.Dataset(component.with_options(weights=0.25)), model).table)
    for key, factor in (("ts", 0.25), ("flux_error", 2), ("npred", 1)):
        np.testing.assert_allclose(quarter[key], factor * whole[key], rtol=5e-3)


def test_two_components_are_one_joint_likelihood(pair):
    data, model = pair
    whole = data.components[0]

    def part(first, last):
        counts = gl.SkyMap(whole.counts.data[first:last], whole.grid, whole.energy_edges[first : last + 1])
        return whole.with_options(counts=counts, background=whole.backgrounds["background"].data[first:last])

    joint = gl.fit(gl.Dataset([part(0, 3), part(3, 8)]), model)
    assert joint.log_likelihood == pytest.approx(gl.fit(data, model).log_likelihood, abs=0.005)


def test_without_a_background_the_flux_is_the_count_and_ts_is_infinite():
    field = fields.sparse()
    model = gl.Model([field.source("s", 0, 0, 5)]).frozen("s.index")
    data = gl.simulate(gl.Dataset(field.component.with_options(psf=gl.GaussianPSF(0.1), exposure=1e11)), model, seed=2)
    row, photons = gl.fit(data, model).table[0], data.components[0].counts.data.sum()
    assert row["flux"] * 1e11 == pytest.approx(photons, rel=0.01)
    assert row["flux_error"] * 1e11 == pytest.approx(photons**0.5, rel=0.01)
    assert row["ts"] == np.inf


def test_a_photon_that_nothing_can_explain_is_an_error():
    field = fields.sparse()
    counts, exposure = np.zeros(field.background.shape), np.full(field.grid.shape, 1e11)
    counts[1, 2, 3], exposure[2, 3] = 1, 0
    narrow = field.component.with_counts(counts).with_options(psf=gl.GaussianPSF(0.01), background=None)
    with pytest.raises(gl.InputError, match=r"photon in bin \(1, 2, 3\).*predicts nothing"):
        gl.fit(gl.Dataset(narrow), gl.Model([field.source("s", 0, 0, 5)]))
    with pytest.raises(gl.InputError, match=r"photon in bin \(1, 2, 3\).*neither exposure nor background"):
        gl.Dataset(narrow.with_options(exposure=exposure))


def test_a_fit_reopens_whole(pair, tmp_path):
    data, model = pair
    name = "=Ωmega <b> é/../x"
    best = gl.fit(data, model.without("a").with_sources(gl.Source(name, model["a"].shape, model["a"].spectrum)))
    best.write(tmp_path / "fit.fits")
    again = gl.read(tmp_path / "fit.fits")
    assert list(again.table["name"]) == ["b", name]
    assert repr(again) == repr(best)
    assert np.array_equal(again.covariance, best.covariance)
    assert gl.fit(data, again.model.frozen()).log_likelihood == pytest.approx(best.log_likelihood, abs=1e-6)
    with pytest.raises(gl.InputError, match="exists already"):
        best.write(tmp_path / "fit.fits")


@pytest.mark.parametrize("seed", range(6))
def test_a_poor_starting_shape_does_not_leave_a_real_source_at_zero(seed):
    field = fields.sparse()
    data, model = field.observe(field.source("s", 0, 0, 6, 0.5), seed=seed)
    best = gl.fit(data, model).log_likelihood
    assert gl.fit(data, model.with_values({"s.index": 9})).log_likelihood == pytest.approx(best, abs=0.01)
    wide = gl.Source("s", gl.Gaussian(model["s"].position, sigma=0.4), gl.PowerLaw(density=1e-13))
    assert gl.fit(data, model.replaced(wide).freed("s.sigma", "s.position")).log_likelihood > best - 0.5


def test_an_index_that_the_data_barely_touch_is_flagged_and_a_fixed_flux_has_no_error(pair):
    field = fields.Field(fields.sparse().grid, np.array([5e3, 6e3]), 1000)
    data, model = field.observe(field.source("s", 0, 0, 100))
    assert gl.fit(data.with_counts(gl.predict(data, model)), model).flags == ("s: index_unconstrained",)
    assert np.isnan(gl.fit(pair[0], pair[1].frozen("a.flux")).table["flux_error"][0])


def test_a_source_beside_an_unexposed_area_keeps_its_flux():
    field = fields.sparse()
    exposed = np.indices(field.grid.shape)[1] < 28
    empty = gl.Dataset(field.component.with_options(exposure=1e11 * exposed, background=field.background * exposed))
    model = gl.Model([gl.Background(), field.source("s", 0.025, 0, 300)])
    fits = [gl.fit(gl.simulate(empty, model, seed=seed), model.freed("s.position")) for seed in range(8)]
    fluxes = [one.values["s.flux"] for one in fits]
    np.testing.assert_allclose(fluxes, 3e-9, rtol=0.6)
    assert np.median(fluxes) == pytest.approx(3e-9, rel=0.2, abs=0)


def test_a_step_stays_finite_when_there_are_far_fewer_photons_than_parameters():
    from gammalike.likelihood.quadratic import bounded_step

    random = np.random.default_rng(1)
    slopes = random.normal(size=(150, 60)) * 10 ** random.uniform(-3, 3, (150, 60))
    step, gain = bounded_step(slopes @ slopes.T, random.normal(size=150), -np.ones(150), np.ones(150))
    assert np.isfinite(step).all() and gain > 0


@pytest.mark.parametrize("merged", [False, True], ids=["on the bins", "on cells"])
def test_a_crowded_table_has_the_ts_of_whole_refits(merged, monkeypatch):
    """Among them is a neighbour with no flux, which can take a source's photons once its index has changed."""
    data, model = fields.crowded(seed=3 if merged else 1)
    best = gl.fit(data, model)
    wholes = [2 * (best.log_likelihood - gl.fit(data, model.without(f"s{n}")).log_likelihood) for n in (11, 20, 21)]
    monkeypatch.setattr("gammalike.likelihood.design.FEW_BINS", 0 if merged else 1e9)
    monkeypatch.setattr("gammalike.fitting.best_fit.BayesColumns.of", lambda self, name, height: {})
    assert list(best.table["ts"][[11, 20, 21]]) == pytest.approx(wholes, abs=0.05, rel=0.005)
