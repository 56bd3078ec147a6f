import numpy as np
import pytest

import gammalike as gl
from tests import fields

BACKGROUND = gl.Model([gl.Background()])


def spread(field, shape, photons, **size):
    point = field.source("s", 0.03, -0.02, photons)
    return gl.Source("s", shape(point.position, **size), point.spectrum)


@pytest.mark.parametrize(
    ("name", "shape", "size", "photons"),
    [
        ("sparse", gl.Disk, {"radius": 0.4}, 500),
        ("dense", gl.Gaussian, {"sigma": 0.5}, 2e4),
        ("pole", gl.Disk, {"radius": 0.2}, 300),
    ],
)
def test_the_size_of_a_source_that_starts_as_a_misplaced_point(name, shape, size, photons):
    field = fields.FIELDS[name][0]()
    data, truth = field.observe(source := spread(field, shape, photons, **size), seed=1)
    ((key, value),) = size.items()
    start = gl.Model([gl.Background(), field.source("s", value / 2, 0, 10)])
    result, best = (
        gl.extension(data, start, "s", shape=shape.__name__),
        gl.fit(data, truth.freed(f"s.{key}", "s.position")),
    )
    row = result.table[0]
    assert result.radius.deg == pytest.approx(best.values[f"s.{key}"], abs=0.3 * row["radius_errp"])
    assert abs(row["radius"] - value) < 3 * max(row["radius_errn"], row["radius_errp"]) < value / 2
    assert result.position.separation(source.position).deg < value / 4
    assert result.ts_extension > 50 and row["aic_difference"] > 0 and not result.flags


def test_a_point_gets_a_limit_and_a_pair_is_told_from_a_disk():
    field = fields.sparse(shape=(24, 24))
    data, model = field.observe(field.source("s", 0, 0, 200), seed=1)
    point = gl.extension(data, model, "s", seed=1)
    assert point.significance.p > 0.02 and 0.02 < point.table["radius_ul"][0] < 0.12
    pair = field.observe(field.source("s", -0.1, 0, 200), field.source("t", 0.1, 0.05, 150), seed=1)[0]
    result = gl.extension(pair, model, "s", simulations=100, seed=1)
    assert result.flags == ("two_points_preferred",) and result.significance.sigma > 6


def test_a_map_with_an_extended_test_source_has_its_own_calibration():
    field = fields.sparse(shape=(24, 24))
    data, model = field.observe(spread(field, gl.Gaussian, 150, sigma=0.15), seed=1)
    tsmap = gl.ts_map(data, BACKGROUND, gaussian=0.15)
    at_peak = gl.Source("s", gl.Gaussian(tsmap.peak, sigma=0.15), model["s"].spectrum)
    assert tsmap.ts.data.max() == pytest.approx(
        gl.fit(data, model.replaced(at_peak).frozen("s.index")).table["ts"][0], rel=0.006
    )
    with pytest.raises(gl.InputError, match="Gaussian of sigma"):
        gl.calibrate(data, BACKGROUND, simulations=50).p_value(tsmap)
    null = gl.calibrate(field.observe()[0], BACKGROUND, gaussian=0.15, method="plain", seed=1)
    maps = (gl.ts_map(field.observe(seed=seed)[0], BACKGROUND, gaussian=0.15) for seed in range(60))
    assert np.mean([null.p_value(one).p for one in maps]) == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(
    ("photons", "radius", "significance"), [(400, 0.4, True), (1500, 0.18, False), (8000, 0.18, False)]
)
def test_the_finder_reports_one_disk_and_not_its_tiles(photons, radius, significance):
    field = fields.sparse()
    data = field.observe(spread(field, gl.Disk, photons, radius=radius), field.source("p", 0.9, 0.5, 60), seed=1)[0]
    found = gl.find_sources(data, BACKGROUND, significance=significance, seed=1)
    assert ["extended" in flags for flags in found.table["flags"]] == [True, False]
    assert found.table["radius"][0] == pytest.approx(radius, rel=0.1)
    assert (found.table["sigma_global"][0] > 4) == significance
    assert found.table["flux"][0] == pytest.approx(photons / 1e11, rel=0.2, abs=0)


def test_the_galactic_centre_s_remnant_and_pulsar(real_data):
    data, model = gl.load(real_data / "galactic-centre/config.yaml")
    remnant = model["3FHL J1804.7-2144e"]
    spectrum = gl.PowerLaw(flux=1e-10, emin=1e4, emax=5e5)
    points = (
        gl.Source("W30", gl.Point(remnant.position), spectrum),
        gl.Source("pulsar", gl.Point(272.46, -23.54), spectrum),
    )
    model = model.without(remnant.name).with_sources(*points)
    wide, narrow = (gl.extension(data, model, point.name, systematics=False) for point in points)
    assert wide.radius.deg == pytest.approx(0.378, abs=0.06) and wide.ts_extension > 100 and narrow.ts_extension < 4


def test_a_fit_that_leaves_for_another_source_says_so():
    field = fields.sparse()
    data = field.observe(field.source("other", 0.5, 0, 60), seed=1)[0]
    assert "position_moved" in gl.extension(data, BACKGROUND.with_sources(field.source("s", 0, 0, 1)), "s").flags


def test_masked_photons_change_no_measurement():
    field = fields.masked()
    data, model = field.observe(field.source("s", 0.1, 0.1, 200))
    spoilt = data.with_counts([data.components[0].counts.data + 50 * ~field.mask])

    def measured(data):
        limit, points, size = (measure(data, model, "s") for measure in (gl.upper_limit, gl.sed, gl.extension))
        return repr(limit), repr(points), repr(size)

    assert measured(spoilt) == measured(data)
