import numpy as np
import pytest
from astropy.coordinates import SkyCoord

import gammalike as gl
from tests import fields


def moved(source, position):
    return gl.Source(source.name, gl.Point(position), source.spectrum)


@pytest.mark.parametrize(
    ("centre", "frame", "trials"), [((0, 90), "icrs", 250), ((0, 0), "galactic", 100)], ids=["pole", "longitude 0"]
)
def test_regions_cover_and_flux_pulls_are_standard(centre, frame, trials):
    """A short run of benchmarks/position_coverage.py."""
    field, random = fields.sparse(centre, (30, 30), frame=frame), np.random.default_rng(1)
    inside, pulls, strengths = [], [], []
    for _ in range(trials):
        source = field.source("s", *random.uniform(-0.1, 0.1, 2), 32)
        data, _ = field.observe(source, seed=random)
        where = gl.localize(data, gl.Model([gl.Background(), moved(source, field.centre)]), "s")
        angle, distance = (
            where.position.position_angle(source.position).rad,
            where.position.separation(source.position).deg,
        )
        inside.append(
            [
                ellipse.contains(distance * np.sin(angle), distance * np.cos(angle))
                for ellipse in (where.ellipse_68, where.ellipse_95)
            ]
        )
        flux = where.model.parameters["s.flux"]
        pulls.append((flux.value - source.spectrum.flux.value) / flux.error)
        strengths.append(where.ts)
    assert 40 < np.median(strengths) < 65
    rates = np.array([0.68, 0.95])
    assert (np.abs(np.mean(inside, axis=0) - rates) < 3 * np.sqrt(rates * (1 - rates) / trials)).all()
    assert abs(np.mean(pulls)) < 0.3
    assert 0.85 < np.std(pulls) < 1.25


def test_a_gaussian_psf_without_background_gives_the_closed_form():
    field = fields.sparse()
    model = gl.Model([field.source("s", 0.113, -0.207, 400)])
    data = gl.simulate(gl.Dataset(field.component.with_options(psf=gl.GaussianPSF(0.15), exposure=1e11)), model, seed=1)
    image = data.components[0].counts.summed()
    where = gl.localize(data, gl.Model([field.source("s", 0, 0, 1)]), "s")
    sigma = np.hypot(0.15, 0.05 / 12**0.5) / np.sqrt(image.data.sum())
    centroid = image.data.ravel() @ image.grid.centres
    assert (
        np.degrees(np.linalg.norm(centroid / np.linalg.norm(centroid) - fields.vectors(where.position))) < 0.05 * sigma
    )
    assert where.r68.deg == pytest.approx(1.5096 * sigma, rel=0.02)
    assert where.r95.deg == pytest.approx(2.4477 * sigma, rel=0.02)

    widened = gl.localize(data, where.model, "s", systematic=0.03)
    assert widened.r95.deg == pytest.approx(np.hypot(where.r95.deg, 0.03), rel=0.01)
    assert widened.r95.deg / widened.r68.deg == pytest.approx(1.6214, rel=0.01)


def layout(change):
    wcs = gl.WcsGrid.around((0, 0), (30, 41), 0.05).wcs
    change(wcs.wcs)
    return gl.WcsGrid(wcs, (30, 41))


LAYOUTS = {
    "ICRS pole": lambda: gl.WcsGrid.around((0, 90), (30, 41), 0.05),
    "south pole": lambda: gl.WcsGrid.around((123, -90), (30, 41), 0.05, projection="TAN"),
    "Galactic pole": lambda: gl.WcsGrid.around((0, 90), (30, 41), 0.05, frame="galactic", projection="CAR"),
    "Galactic longitude 0": lambda: gl.WcsGrid.around((0, 0), (30, 41), 0.05, frame="galactic", projection="CAR"),
    "CRVAL1 = 360": lambda: layout(lambda wcs: setattr(wcs, "crval", [360, 0])),
    "longitude to the right": lambda: layout(lambda wcs: setattr(wcs, "cdelt", [0.05, 0.05])),
    "rotated": lambda: layout(lambda wcs: setattr(wcs, "pc", [[0.8, -0.6], [0.6, 0.8]])),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_same_pixels_give_the_same_source_anywhere_on_the_sky(name):
    field = fields.sparse((120, 20), (30, 41))
    counts = field.observe(field.source("s", 0.03, -0.02, 60))[0].components[0].counts.data

    def search(grid):
        component = field.component.with_options(
            counts=gl.SkyMap(counts, grid, field.edges), exposure=1e11, background=field.background
        )
        (row,) = gl.find_sources(gl.Dataset(component), gl.Model([gl.Background()]), significance=False).table
        return [
            *grid.wcs.world_to_pixel(SkyCoord(row["ra"], row["dec"], unit="deg")),
            row["ts"],
            row["r95"],
            row["flux"],
        ]

    np.testing.assert_allclose(search(LAYOUTS[name]()), search(field.grid), rtol=3e-3)


@pytest.mark.parametrize("frame", ["icrs", "galactic"])
def test_an_elongated_ellipse_is_measured_from_celestial_north(frame):
    """A narrow strip of data says little about the position across it."""
    field = fields.sparse((10, 30), (41, 41), frame=frame)
    field.mask = np.abs(np.indices(field.grid.shape)[0] - 20) <= 4
    model = gl.Model([field.source("s", 0, 0, 5000)])
    data = gl.simulate(gl.Dataset(field.component.with_options(psf=gl.GaussianPSF(0.3))), model, seed=1)
    where = gl.localize(data, model, "s")
    across = field.centre.position_angle(field.grid.coordinates[40, 20]).deg
    assert where.ellipse_95.semi_major > 1.8 * where.ellipse_95.semi_minor
    assert abs((where.table["position_angle"][0] - across + 90) % 180 - 90) < 4


@pytest.mark.parametrize(("photons", "flags"), [(20, ()), (39, ("multiple_peaks",))])
def test_of_two_peaks_the_higher_is_taken(photons, flags):
    field = fields.sparse()
    low, high = field.source("s", 0.2, 0, photons), field.source("high", -0.2, 0, 40)
    flat = gl.Dataset(field.component.with_options(background=np.full(field.background.shape, 0.05), exposure=1e11))
    expected = gl.predict(flat, gl.Model([gl.Background(), low, high]))
    where = gl.localize(flat.with_counts(expected), gl.Model([gl.Background(), low]), "s")
    assert where.position.separation(high.position).deg < 0.02
    assert where.flags == flags


def test_a_source_that_is_not_there_has_no_bounded_region():
    field = fields.sparse()
    where = gl.localize(
        field.empty.with_counts([field.background]), gl.Model([gl.Background(), field.source("s", 0, 0, 9)]), "s"
    )
    assert where.ts < 0.01
    assert np.isinf(where.r95.deg)
    assert "position_unbounded" in where.flags


def test_a_disk_is_localised_and_remembers_its_search(tmp_path):
    field = fields.sparse()
    disk = gl.Source(
        "s", gl.Disk(fields.offset(field.centre, 0.3, 0.2), radius=0.3), field.source("s", 0, 0, 400).spectrum
    )
    data, _ = field.observe(disk)
    start = gl.Model([gl.Background(), gl.Source("s", gl.Disk(field.centre, radius=0.3), disk.spectrum)]).frozen()
    where = gl.localize(data, start, "s", radius=0.6)
    assert where.position.separation(disk.position) < 1.5 * where.r95
    assert where.model.free_parameters == []
    assert where.model["s"].searched.radius == 0.6
    where.write(tmp_path / "where.fits")
    again = gl.read(tmp_path / "where.fits")
    assert (repr(again), again.model["s"].searched) == (repr(where), where.model["s"].searched)
    assert np.ptp(again.plot().lines[1].get_xdata()) == pytest.approx(120 * where.r95.deg, rel=0.2)


def test_a_source_far_from_the_data_is_an_error():
    field = fields.sparse()
    data, model = field.observe(field.source("s", 30, 0, 10))
    with pytest.raises(gl.InputError, match="no data within"):
        gl.localize(data, model, "s")


def test_limits_on_the_position_are_kept():
    field = fields.sparse()
    data, model = field.observe(field.source("s", 0, 0, 200))
    start = model.with_values({"s.dec": -28.9}).bounded("s.dec", -28.97, -28.8)
    where = gl.localize(data, start, "s")
    assert (where.position.dec.deg, where.model.parameters["s.dec"].limits) == (-28.97, (-28.97, -28.8))
    assert "dec_at_limit" in where.flags
