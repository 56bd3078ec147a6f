"""The PSF and exposure, seen through predicted counts and checked against closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import erf
from scipy.stats import ncx2

import gammalike as gl
from tests.fields import offset, vectors

EDGES = np.geomspace(1e3, 1e5, 9)
CENTRE = gl.Point(40, -30).position


def counts_of(shape, psf, *, side=41, pixel=0.05, exposure=1e10, edges=EDGES, index=2.0, grid=None):
    grid = grid or gl.WcsGrid.around(CENTRE, side, pixel, projection="TAN")
    data = gl.Dataset(
        gl.Component(gl.SkyMap(np.zeros((len(edges) - 1, *grid.shape)), grid, edges), exposure=exposure, psf=psf)
    )
    spectrum = gl.PowerLaw(flux=1e-10, index=index, emin=edges[0], emax=edges[-1])
    return gl.predict(data, gl.Model([gl.Source("s", shape, spectrum)]))[0]


@given(st.floats(-2.7, -0.5), st.floats(-0.05, 0.05), st.floats(-0.05, 0.05))
def test_a_gaussian_is_integrated_over_each_pixel_however_narrow(log_sigma, east, north):
    sigma, position = 10**log_sigma, offset(CENTRE, east, north)
    image = counts_of(gl.Point(position), gl.GaussianPSF(sigma), side=12).summed()
    bounds = np.arange(13) - 0.5
    x, y = (
        np.diff(erf((bounds - centre) * 0.05 / sigma / 2**0.5)) / 2 for centre in image.wcs.world_to_pixel(position)
    )
    np.testing.assert_allclose(image.data, np.outer(y, x), atol=2e-4 * image.data.max())


@pytest.mark.parametrize(
    "grid",
    [gl.HealpixGrid(8, frame="galactic"), gl.WcsGrid.around((0, 0), (45, 90), 4, projection="CAR")],
    ids=["HEALPix", "CAR"],
)
@pytest.mark.parametrize("sigma", [0.05, 3, 30])
@pytest.mark.parametrize("position", [(40, -30), (180, 0), (0, 90)])
def test_the_whole_sky_receives_every_photon(grid, sigma, position):
    assert counts_of(gl.Point(*position), gl.KingPSF(sigma), grid=grid).data.sum() == pytest.approx(1, abs=1e-3)


def test_a_coarse_table_reproduces_the_function_it_came_from():
    energies, angles = np.geomspace(1e3, 1e5, 5), 20 * np.linspace(0, 1, 100) ** 2
    king = gl.KingPSF(0.3 * (energies / 1e3) ** -0.5, 2.5, energies=energies)
    table = gl.TablePSF(angles, [king.density(energy, angles) for energy in energies], energies=energies)
    np.testing.assert_allclose(
        counts_of(gl.Point(CENTRE), table).data, counts_of(gl.Point(CENTRE), king).data, rtol=0.01
    )


def test_a_table_that_stops_early_keeps_its_scale():
    angles, king = np.linspace(0, 0.3, 200), gl.KingPSF(0.1, 2)
    cut = counts_of(gl.Point(CENTRE), gl.TablePSF(angles, king.density(0, angles))).data
    assert cut.sum() == pytest.approx(1 - 1 / (1 + 9 / 4), rel=5e-3)
    assert cut.max() == pytest.approx(counts_of(gl.Point(CENTRE), king).data.max(), rel=5e-3)


@pytest.mark.parametrize("size", [0.01, 0.1, 0.3])
def test_a_gaussian_source_widens_a_gaussian_psf_in_quadrature(size):
    spread = counts_of(gl.Gaussian(CENTRE, sigma=size), gl.GaussianPSF(0.08)).data
    expected = counts_of(gl.Point(CENTRE), gl.GaussianPSF(np.hypot(size, 0.08))).data
    np.testing.assert_allclose(spread, expected, atol=3e-3 * expected.max())


@pytest.mark.parametrize("radius", [0.03, 0.2, 0.7])
def test_a_disk_under_a_gaussian_psf_follows_the_marcum_function(radius):
    image = counts_of(gl.Disk(CENTRE, radius=radius), gl.GaussianPSF(0.1), side=201, pixel=0.01).summed()
    distance = np.degrees(np.linalg.norm(image.grid.centres - vectors(CENTRE), axis=1))
    expected = ncx2.cdf((radius / 0.1) ** 2, 2, (distance / 0.1) ** 2) / (np.pi * radius**2) * 0.01**2
    np.testing.assert_allclose(image.data.ravel(), expected, atol=3e-3 * expected.max())


@pytest.mark.parametrize("index", [0.0, 2.0, 6.0])
@pytest.mark.parametrize("edges", [EDGES, EDGES[[0, -1]]], ids=["narrow bins", "one wide bin"])
def test_exposure_on_another_grid_frame_and_energies_gives_the_right_counts(index, edges):
    grid, energies = gl.HealpixGrid.around(CENTRE, 4, 64, frame="galactic"), np.geomspace(500, 2e5, 5)
    gradient = 1 + 5 * (grid.centres - vectors(CENTRE))[:, 2]
    exposure = gl.Exposure(1e10 * np.outer((energies / 1e3) ** 0.4, gradient), grid, energies)
    found = counts_of(gl.Point(CENTRE), gl.GaussianPSF(0.1), exposure=exposure, index=index, edges=edges).data.sum(
        axis=(1, 2)
    )
    expected = (
        np.diff(edges ** (1.4 - index))
        / (1.4 - index)
        / 1e3**0.4
        / (np.diff(edges[[0, -1]] ** (1 - index)) / (1 - index))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_exposure_at_bin_centres_equals_exposure_at_bin_edges():
    by_edges = counts_of(gl.Point(CENTRE), gl.GaussianPSF(0.1), exposure=EDGES**0.5, index=5)
    by_centres = counts_of(gl.Point(CENTRE), gl.GaussianPSF(0.1), exposure=(EDGES[1:] * EDGES[:-1]) ** 0.25, index=5)
    np.testing.assert_allclose(by_centres.data, by_edges.data, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda: {"exposure": gl.Exposure(np.ones((2, 10, 10)), gl.WcsGrid.around(CENTRE, 10, 0.1), [1e3, 1e5])},
            r"does not cover \d+ pixels.*dec -3",
        ),
        (
            lambda: {"exposure": gl.Exposure(np.ones((2, 48)), gl.HealpixGrid(2, frame="icrs"), [2e3, 1e5])},
            "covers 2000 to 100000 MeV",
        ),
        (lambda: {"exposure": np.ones(5)}, "shape"),
        (lambda: {"exposure": 0}, "exposure leaves no bin"),
        (lambda: {"psf": gl.KingPSF([0.3, 0.1], energies=[1e3, 1e4])}, "PSF covers 1000 to 10000 MeV"),
        (lambda: {"psf": gl.KingPSF(0.1, gamma=1)}, "gamma must be finite and above 1"),
        (lambda: {"psf": gl.GaussianPSF([0.3, 0.1])}, "energies"),
        (lambda: {"psf": gl.TablePSF([0, 0.1, 0.2], [16, 10, 2])}, "per steradian"),
    ],
)
def test_a_response_that_cannot_serve_is_refused(options, message):
    with pytest.raises(gl.InputError, match=message):
        counts_of(gl.Point(CENTRE), **{"psf": gl.GaussianPSF(0.1)} | options())
