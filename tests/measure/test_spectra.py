import numpy as np
import pytest
from astropy.table import Table

import gammalike as gl
from tests import fields


@pytest.mark.parametrize(("name", "photons"), [("sparse", 150), ("weighted", 20_000)])
def test_flux_points_are_fits_to_their_own_bins(name, photons):
    make, _, apart = fields.FIELDS[name]
    field = make()
    data, model = field.observe(field.source("s", 0, 0, photons), field.source("near", apart / 4, 0, photons), seed=1)
    result = gl.sed(data, model, "s")
    assert [result.table["e_min"][0], result.table["e_max"][-1]] == pytest.approx(data.energy_range)
    for row in result.table[:3]:
        first, last = (np.abs(field.edges / row[key] - 1).argmin() for key in ("e_min", "e_max"))
        band = gl.Dataset(data.components[0].for_bins(first, last))
        best = gl.fit(band, start := result.model.frozen("s.index", "near.index"))
        assert row["flux"] == pytest.approx(best.table["flux"][0], abs=0.03 * row["flux_err"])
        assert row["ts"] == pytest.approx(best.table["ts"][0], abs=0.05, rel=2e-3)
        point = np.abs(row["dloglike_scan"] + 2).argmin()
        moved = start.fixed_at({"s.flux": row["norm_scan"][point] * start["s"].spectrum.flux.value})
        assert row["dloglike_scan"][point] == pytest.approx(
            gl.fit(band, moved).log_likelihood - best.log_likelihood, abs=0.05
        )


def test_the_band_is_the_scatter_of_fitted_spectra():
    field = fields.sparse(shape=(20, 20))
    model = gl.Model([gl.Background(), field.source("s", 0, 0, 500)])
    band = gl.sed(field.empty.with_counts(gl.predict(field.empty, model)), model, "s").band[::20]
    spectra = [gl.fit(gl.simulate(field.empty, model, seed=seed), model).model["s"].spectrum for seed in range(200)]
    assert np.std([one(band["e_ref"]) for one in spectra], axis=0) == pytest.approx(
        band["dnde_err"].value, rel=0.15, abs=0
    )


def test_components_with_other_bins_share_bands_and_a_masked_band_is_empty():
    field = fields.sparse(shape=(16, 16))
    field.mask = np.arange(8)[:, None, None] < 6
    other = fields.Field(field.grid, field.edges[:5:2], 100)
    model = gl.Model([gl.Background(), field.source("s", 0, 0, 100)])
    table = gl.sed(
        gl.simulate(gl.Dataset([field.component, other.component]), model, seed=1), model, "s", per_decade=50
    ).table
    assert np.array(table["e_min"]) == pytest.approx(field.edges[[0, 2, 4, 5, 6, 7]])
    assert np.isfinite(table["flux_ul"]).tolist() == [True] * 4 + [False] * 2


def test_curvature_is_found_where_it_is():
    field = fields.dense(shape=(20, 20))
    straight = field.source("s", 0, 0, 5000)
    bent = gl.Source("s", straight.shape, gl.LogParabola(density=1e-11, curvature=0.3))
    assert gl.curvature(*field.observe(straight, seed=1), "s", seed=1).p > 0.01
    assert gl.curvature(*field.observe(bent, seed=1), "s", seed=1).sigma > 6


def test_terzan_5(real_data):
    data = gl.load(real_data / "galactic-centre/config.yaml")[0]
    source = gl.Source("s", gl.Point(266.9958, -24.7776), gl.PowerLaw(flux=1e-10, emin=1e4, emax=5e5))
    table = gl.sed(data, gl.Model([gl.Background(), source]).frozen("background"), "s", systematics=False).table
    assert table["e_max"][0] == pytest.approx(29064, rel=1e-3) and table["flux"][0] == pytest.approx(
        9.9e-11, rel=0.03, abs=0
    )
    assert len(table) == 4 and table["is_ul"][-1] and table["flux_ul"][-1] > 0


def test_the_nova_against_fermipy_and_day_by_day(real_data):
    field = gl.load(real_data / "nova/config.yaml", model=real_data / "nova/reference/fit1_00.xml")
    own, reference = (
        gl.sed(*field, "NHer2021", per_decade=8, refit="none").table,
        Table.read(real_data / "nova/reference/sed.fits", 1),
    )
    assert (np.abs(own["dnde"].value - reference["dnde"].value) < own["dnde_errp"].value).all()
    daily = gl.light_curve(*field, "NHer2021", step=86400, seed=1)
    assert daily.table["is_ul"].tolist() == [False, True, True] and daily.variability.sigma > 2


def test_the_points_of_a_curved_spectrum_lie_on_it():
    field, spectrum = fields.dense(shape=(20, 20)), gl.CutoffPowerLaw(density=3e-10, cutoff=1000, index=1.2)
    model = gl.Model([gl.Background(), gl.Source("s", gl.Point(field.centre), spectrum)])
    table = gl.sed(field.empty.with_counts(gl.predict(field.empty, model)), model, "s").table
    assert table["dnde"].value[:4] == pytest.approx(spectrum(table["e_ref"])[:4], rel=0.01, abs=0)
    assert table["is_ul"][4:].all() and (table["flux_ul"][4:] > 0).all()


def test_components_whose_bins_share_no_edge_still_give_several_points():
    field = fields.sparse(shape=(16, 16))
    data = gl.Dataset([field.component, fields.Field(field.grid, np.geomspace(5e3, 5e5, 8), 100).component])
    model = gl.Model([gl.Background(), source := field.source("s", 0, 0, 300)])
    table = gl.sed(data.with_counts(gl.predict(data, model)), model, "s").table
    assert len(table) == 4 and table["dnde"].value == pytest.approx(source.spectrum(table["e_ref"]), rel=0.01, abs=0)
