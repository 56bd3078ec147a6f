"""Dispersion, templates and diffuse emission against plain sums."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtr

import gammalike as gl
from gammalike.lat.diffuse import predict_diffuse
from gammalike.models.sources import Diffuse
from gammalike.sky.directions import named_axes, separation, to_lonlat
from tests import raw_files
from tests.fields import FIELDS, Field, dense, offset, sparse, vectors


def dispersed(field, resolution=0.2):
    wide = replace(field, edges=np.geomspace(field.edges[0] / 4, field.edges[-1] * 4, 60))
    response = {"exposure": wide.component.exposure, "psf": wide.component.psf}
    return wide, gl.Dataset(
        field.component.with_options(dispersion=gl.Dispersion.lognormal(field.edges, resolution), **response)
    )


@pytest.mark.parametrize("bins", [3, 12])
@pytest.mark.parametrize(
    "spectrum", [gl.PowerLaw(density=1e-11, index=3), gl.CutoffPowerLaw(density=1e-11, index=1, cutoff=1500)]
)
def test_dispersed_counts_match_a_plain_sum_over_true_energies(bins, spectrum):
    field = Field(gl.WcsGrid.around((30, 10), 24, 0.15), np.geomspace(300, 1e4, bins + 1), 1000)
    (wide, data), position = dispersed(field), offset(field.centre, 0.1, 0.03)
    shares = np.diff(ndtr(np.log(field.edges / np.sqrt(wide.edges[1:] * wide.edges[:-1])[:, None]) / 0.2))
    expected = np.tensordot(shares, wide.plain_counts(position, spectrum), (0, 0))
    found = gl.predict(data, gl.Model([gl.Source("s", gl.Point(position), spectrum)]))[0].data
    assert found.sum() == pytest.approx(expected.sum(), rel=0.01)
    assert (np.abs(found - expected).sum(axis=(1, 2)) < 0.03 * expected.sum(axis=(1, 2)) + 1e-3 * expected.sum()).all()


@pytest.mark.parametrize(("make", "photons"), [(sparse, 40), (dense, 1500)])
def test_fits_maps_evidence_and_null_simulations_all_use_the_dispersion(make, photons):
    field = make(shape=(21, 21))
    model = gl.Model([gl.Background(), field.source("s", 0, 0, photons, 3.0)]).frozen("s.index")
    empty = dispersed(field, 0.3)[1]
    perfect = empty.with_counts(gl.predict(empty, model))
    best, tsmap = gl.fit(perfect, model), gl.ts_map(perfect, model.without("s"), index=3.0)
    assert best.values["s.flux"] == pytest.approx(model["s"].spectrum.flux.value, rel=5e-3, abs=0)
    assert tsmap.flux.data[10, 10] == pytest.approx(best.values["s.flux"], rel=0.01, abs=0)
    assert tsmap.ts.data[10, 10] == pytest.approx(best.table["ts"][0], rel=5e-3, abs=0.05)
    assert gl.evidence_map(perfect, model.without("s"), index=3.0).values.data[10, 10] == pytest.approx(
        best.table["log_bayes_factor"][0], abs=0.1
    )
    undispersed = gl.predict(field.empty, model.without("background"))[0].data.sum(axis=(1, 2))
    assert gl.predict(empty, model.without("background"))[0].data.sum(axis=(1, 2)) != pytest.approx(
        undispersed, rel=0.05
    )
    null = gl.calibrate(
        empty.with_counts([field.background]),
        gl.Model([gl.Background()]),
        index=3.0,
        method="plain",
        simulations=1000,
        seed=1,
    )
    maps = (
        gl.ts_map(gl.simulate(empty, model.without("s"), seed=seed), model.without("s"), index=3.0)
        for seed in range(60)
    )
    assert np.mean([null.p_value(one).p for one in maps]) == pytest.approx(0.5, abs=0.12)


def gaussian_template(position, sigma, pixel):
    grid = gl.WcsGrid.around(position, round(10 * sigma / pixel), pixel, frame="galactic", projection="TAN")
    return gl.Template(
        gl.SkyMap(
            7 * np.exp(-0.5 * (separation(grid.centres, vectors(position)) / sigma) ** 2).reshape(grid.shape), grid
        )
    )


@pytest.mark.parametrize(
    "name", ["sparse", "dense", "masked", "coarse pixels", "pole", "HEALPix", "wide high-latitude CAR"]
)
@pytest.mark.parametrize("size", [0.3, 3])
def test_a_template_of_a_gaussian_is_that_gaussian(name, size):
    field = FIELDS[name][0]()
    sigma, position = size * field.grid.pixel_size, offset(field.centre, 3.3 * field.grid.pixel_size, 0)
    data, model = field.observe(replace(field.source("s", 0, 0, 300), shape=gl.Gaussian(position, sigma=sigma)))
    template = model.replaced(replace(model["s"], shape=gaussian_template(position, sigma, sigma / 6)))
    exact, found = (gl.predict(data, one.without("background"))[0].data for one in (model, template))
    assert found.sum() == pytest.approx(exact.sum(), rel=4e-3)
    assert np.abs(found - exact).sum() < 0.025 * exact.sum()
    one, other = gl.fit(data, model), gl.fit(data, template)
    assert abs(other.values["s.flux"] - one.values["s.flux"]) < 0.2 * one.errors["s.flux"]


def test_a_template_source_is_saved_and_tested_but_cannot_move(tmp_path):
    field = sparse(shape=(20, 20))
    source = replace(field.source("s", 0, 0, 30), shape=gaussian_template(field.centre, 0.1, 0.02))
    data, model = field.observe(source)
    model, round_one = (
        model.frozen("s.index"),
        model.replaced(replace(source, shape=gl.Gaussian(field.centre, sigma=0.1))).frozen("s.index"),
    )
    model.write(tmp_path / "model.fits")
    assert gl.fit(data, gl.read(tmp_path / "model.fits")).log_likelihood == pytest.approx(
        gl.fit(data, model).log_likelihood, abs=1e-4
    )
    assert gl.evidence(data, model, "s").log_bayes_factor == pytest.approx(
        gl.evidence(data, round_one, "s").log_bayes_factor, abs=0.15
    )
    assert gl.source_significance(data, model, "s", seed=1).sigma == pytest.approx(
        gl.source_significance(data, round_one, "s", seed=1).sigma, abs=0.1
    )
    with pytest.raises(gl.InputError, match="position cannot vary"):
        gl.localize(data, model, "s")


@pytest.mark.parametrize(
    ("grid", "edges"),
    [
        (gl.WcsGrid.around((0.5, 0.6), (16, 20), 0.1, frame="galactic"), np.array([3e3, 6e3])),
        (gl.WcsGrid.around((179, 5), 20, 0.25, frame="galactic"), np.array([100.0, 150])),
        (gl.HealpixGrid.around((266.4, -28), 2, 256), np.array([500.0, 1000])),
    ],
    ids=["sharp", "wide, beside the ridge and across the cube's seam", "HEALPix"],
)
def test_a_ridge_is_spread_as_by_a_plain_sum(grid, edges, tmp_path):
    def ridge(lon, lat):
        return 0.02 + np.exp(-0.5 * (lat / 0.4) ** 2) * (1 + 0.5 * np.cos(np.radians(30 * lon)))

    raw_files.write_cube(tmp_path / "cube.fits", ridge, step=0.125, energies=(50, 1e4), extent=(360, 100))
    energies = np.geomspace(*edges, 10)
    psf = gl.KingPSF(np.degrees(raw_files.psf_sigma(energies)) * 2, 2.2, energies=energies)
    component = gl.Component(gl.SkyMap(np.zeros((1, *grid.shape)), grid, edges), exposure=1e11, psf=psf)
    (found,) = predict_diffuse([component], [Diffuse(str(tmp_path / "cube.fits"))])

    nodes, weights = np.polynomial.legendre.leggauss(4)
    radii, turns = np.geomspace(1e-3, 80, 500), np.linspace(0, 2 * np.pi, 1500, endpoint=False)
    rings = np.sin(np.radians(radii)) * np.gradient(radii)
    kernel = 0
    for energy, weight in zip(edges[0] * (edges[1] / edges[0]) ** ((nodes + 1) / 2), weights, strict=True):
        shares = psf.density(energy, radii) * rings
        kernel = (
            kernel + shares / shares.sum() * (energy / 1e3) ** -2.5 * energy * weight * np.log(edges[1] / edges[0]) / 2
        )
    for pixel in range(0, grid.size, grid.size // 7):
        values = []
        for point in Field(grid, edges, 1).samples([pixel], 2)[0][0][:: 1 + 4 * isinstance(grid, gl.HealpixGrid)]:
            east = np.cross([0, 0, 1], point) / np.hypot(*point[:2])
            aside = np.outer(np.cos(turns), east) + np.outer(np.sin(turns), np.cross(point, east))
            around = np.cos(np.radians(radii))[:, None, None] * point + np.sin(np.radians(radii))[:, None, None] * aside
            values.append(kernel @ ridge(*to_lonlat(around @ named_axes("galactic").T)).mean(axis=1))
        expected = np.mean(values) * raw_files.GALACTIC * 1e11 * grid.solid_angles[pixel]
        assert found.ravel()[pixel] == pytest.approx(expected, rel=0.02)
