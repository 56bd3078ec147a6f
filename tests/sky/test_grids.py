import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st

import gammalike as gl
from tests.fields import vectors

GRIDS = {
    "AIT": lambda: gl.WcsGrid.around((359.9, -60), (7, 10), 0.5),
    "Galactic CAR": lambda: gl.WcsGrid.around((0, 0), (6, 9), 1.0, frame="galactic", projection="CAR"),
    "pole": lambda: gl.WcsGrid.around((0, 90), 8, 0.3, projection="ZEA"),
    "partial ring": lambda: gl.HealpixGrid.around((10, 80), 15, 16, frame="galactic"),
    "whole nested": lambda: gl.HealpixGrid(4, frame="icrs", nested=True),
}


@given(
    st.floats(0, 360),
    st.floats(-90, 90),
    st.sampled_from(["AIT", "CAR", "TAN", "STG", "ZEA"]),
    st.sampled_from(["icrs", "galactic"]),
)
def test_pixel_centres_agree_with_astropy_and_are_found_again(lon, lat, projection, frame):
    grid = gl.WcsGrid.around((round(lon, 3), round(lat, 3)), (5, 6), 0.4, frame=frame, projection=projection)
    rows, columns = np.indices(grid.shape)
    np.testing.assert_allclose(grid.centres, vectors(grid.wcs.pixel_to_world(columns, rows)).reshape(-1, 3), atol=1e-9)
    assert np.array_equal(grid.locate(grid.centres), np.arange(grid.size))
    np.testing.assert_allclose(grid.solid_angles, np.radians(0.4) ** 2, rtol=2e-3)


@pytest.mark.parametrize("name", GRIDS)
def test_each_side_faces_its_neighbour(name):
    grid = GRIDS[name]()
    corners = grid.outlines[:, :: grid.outlines.shape[1] // 4]
    for side in range(4):
        beyond = 0.65 * (corners[:, side] + corners[:, (side + 1) % 4]) - 0.3 * grid.centres
        assert np.array_equal(
            grid.locate(beyond / np.linalg.norm(beyond, axis=1, keepdims=True)), grid.neighbours[:, side]
        )


def test_healpix_pixels_have_equal_areas_that_cover_the_sphere():
    areas = gl.HealpixGrid(8, frame="icrs").solid_angles
    assert areas.sum() == pytest.approx(4 * np.pi, rel=1e-12)
    np.testing.assert_allclose(areas, 4 * np.pi / 768, rtol=1e-3)


def test_pixels_off_an_all_sky_projection_have_no_area():
    grid = gl.WcsGrid.around((0, 0), (90, 180), 2.0, frame="galactic")
    assert 0.93 < grid.solid_angles.sum() / (4 * np.pi) <= 1
    assert not grid.on_sky[0]


@pytest.mark.parametrize("name", ["AIT", "partial ring"])
def test_a_grid_grows_to_cover_another(name):
    grid = GRIDS[name]()
    other = gl.WcsGrid.around(grid.coordinates.ravel()[0], 12, grid.pixel_size, frame="galactic")
    grown = grid.covering(other.centres)
    assert (grid.locate(other.centres) < 0).any()
    assert (grown.locate(other.centres) >= 0).all()
    np.testing.assert_allclose(grown.centres[grown.locate(grid.centres)], grid.centres, atol=1e-12)


@pytest.mark.parametrize("suffix", [".fits", ".fits.gz"])
@pytest.mark.parametrize("name", GRIDS)
def test_maps_reopen_exactly(name, suffix, tmp_path):
    grid = GRIDS[name]()
    cube = gl.SkyMap(np.random.default_rng(0).random((11, *grid.shape)), grid, np.geomspace(100, 1e4, 12), unit="cm2 s")
    cube.write(tmp_path / f"map{suffix}")
    again = gl.read(tmp_path / f"map{suffix}")
    assert (again.grid, again.unit) == (grid, "cm2 s")
    assert np.array_equal(again.data, cube.data)
    assert np.array_equal(again.energy_edges, cube.energy_edges)


def test_other_tools_read_the_coordinates_of_a_saved_map(tmp_path):
    image = gl.SkyMap(np.arange(54.0).reshape(6, 9), GRIDS["Galactic CAR"]())
    image.write(tmp_path / "map.fits")
    position = SkyCoord(357, 1.5, unit="deg", frame="galactic")
    row, column = WCS(fits.getheader(tmp_path / "map.fits")).world_to_array_index(position)
    assert fits.getdata(tmp_path / "map.fits")[row, column] == image.at(position) == 4 * 9 + 7


def test_a_map_is_a_copy_that_cannot_change():
    values = np.ones((7, 10))
    image = gl.SkyMap(values, GRIDS["AIT"]())
    values[0, 0] = 5
    assert image.data[0, 0] == 1
    with pytest.raises(ValueError, match="read-only"):
        image.data[0, 0] = 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gl.WcsGrid.around((0, 0), 100_000, 0.001), "50,000,000 pixels"),
        (lambda: gl.WcsGrid.around((0, 0), 5, 0.1, projection="XYZ"), "projection"),
        (lambda: gl.WcsGrid.around((0, 95), 5, 0.1), "latitude"),
        (lambda: gl.HealpixGrid(48, frame="icrs"), "power of two"),
        (lambda: gl.HealpixGrid(2, frame="icrs", pixels=[3, 3]), "distinct"),
        (lambda: gl.HealpixGrid(2, frame="galatic"), "Did you mean 'galactic'"),
        (lambda: gl.SkyMap(np.ones((3, 7, 10)), GRIDS["AIT"](), [1, 2, 3]), "shape"),
        (lambda: gl.SkyMap(np.ones((2, 7, 10)), GRIDS["AIT"](), [1, 3, 2]), "increasing"),
    ],
)
def test_bad_geometry_is_refused(make, message):
    with pytest.raises(gl.InputError, match=message):
        make()
