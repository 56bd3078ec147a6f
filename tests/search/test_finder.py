from functools import partial

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import Table

import gammalike as gl
from gammalike.fitting.table import COLUMNS
from tests import fields

BACKGROUND = gl.Model([gl.Background()])


def positions(table):
    return SkyCoord(table["ra"], table["dec"])


def assert_finds_exactly(found, sources):
    assert len(found.table) == len(sources), found
    for source in sources:
        row = found.table[np.argmin(positions(found.table).separation(source.position))]
        assert positions(found.table).separation(source.position).deg.min() < 1.6 * row["semi_major_95"]
        assert abs(row["flux"] - source.spectrum.flux.value) < 3.5 * row["flux_error"]


@pytest.mark.parametrize("name", fields.FIELDS)
def test_injected_sources_are_found_and_nothing_else(name):
    make, photons, apart = fields.FIELDS[name]
    field = make()
    sources = (
        field.source("a", apart, 0.3 * apart, 5 * photons),
        field.source("b", -0.2 * apart, -apart, 8 * photons, 2.4),
    )
    assert_finds_exactly(gl.find_sources(field.observe(*sources)[0], BACKGROUND, significance=False), sources)


def test_soft_and_hard_sources_are_both_found():
    field = fields.dense()
    sources = field.source("soft", 2, 2, 9000, 3.5), field.source("hard", -2, -1, 25, 1.0)
    assert_finds_exactly(gl.find_sources(field.observe(*sources)[0], BACKGROUND, significance=False), sources)


@pytest.mark.parametrize("seed", range(4))
def test_a_pair_closer_than_the_psf_is_separated(seed):
    field = fields.sparse()
    sources = field.source("a", 0.05, 0, 400), field.source("b", -0.05, 0.01, 250)
    assert_finds_exactly(
        gl.find_sources(field.observe(*sources, seed=seed)[0], BACKGROUND, significance=False), sources
    )


@pytest.mark.parametrize(("make", "photons"), [(fields.sparse, 1e4), (fields.dense, 1e5)])
def test_a_very_bright_source_has_no_ring_of_false_neighbours(make, photons):
    field = make()
    source = field.source("s", 0.112, 0.037, photons)
    counts = np.random.default_rng(0).poisson(field.background + field.plain_counts(source.position, source.spectrum))
    found = gl.find_sources(field.empty.with_counts([counts]), BACKGROUND)
    assert_finds_exactly(found, [source])
    assert 5e4 < found.table["ts"][0] < np.inf


def test_an_empty_field_gives_an_empty_table_with_every_column(tmp_path):
    found = gl.find_sources(fields.sparse().observe()[0], BACKGROUND)
    found.write(tmp_path / "sources.fits")
    for table in (found.table, gl.read(tmp_path / "sources.fits").table):
        assert (len(table), table.colnames, table["flux"].unit) == (0, list(COLUMNS), "cm-2 s-1")


def test_known_sources_stay_and_the_table_agrees_with_the_model(tmp_path):
    field = fields.sparse()
    known, *new = (field.source("known", 0, 0, 200), field.source("a", 0.2, 0, 60), field.source("b", -0.9, 0.7, 90))
    data, _ = field.observe(known, *new)
    found = gl.find_sources(data, BACKGROUND.with_sources(known))
    assert_finds_exactly(found, new)
    assert found.model.names == ["background", "known", *found.table["name"]]
    assert all(found.model.frozen()[name].searched for name in found.table["name"])
    np.testing.assert_allclose(gl.fit(data, found.model).table["ts"][1:], found.table["ts"], atol=0.05)
    again = partial(gl.find_sources, data, BACKGROUND.with_sources(known))
    assert_finds_exactly(again(region=(new[0].position, 0.4)), new[:1])
    assert len(again(min_ts=found.table["ts"].mean(), significance=False).table) == 1

    found.write(tmp_path / "sources.fits")
    assert repr(gl.read(tmp_path / "sources.fits")) == repr(found)
    assert [text.get_text() for text in found.plot().texts] == ["1", "2"]


def test_a_masked_source_is_not_found():
    field = fields.sparse()
    hidden, seen = field.source("hidden", 0.5, 0.5, 40), field.source("seen", -0.5, -0.5, 40)
    field.mask = field.grid.coordinates.separation(hidden.position).deg > 0.4
    assert_finds_exactly(gl.find_sources(field.observe(hidden, seen)[0], BACKGROUND), [seen])


def test_the_galactic_centre(real_data):
    found = gl.find_sources(*gl.load(real_data / "galactic-centre/config.yaml"), seed=1, systematics=False)
    hard, deep = (
        Table.read(real_data / "catalogs" / name, hdu=1, unit_parse_strict="silent")
        for name in ("gll_psch_v13.fit.gz", "gll_psc_v35.fit")
    )
    hard = hard[(np.abs((hard["GLON"] + 180) % 360 - 180) < 10) & (np.abs(hard["GLAT"]) < 5)]
    to_hard, to_deep = (
        positions(found.table)[:, None].separation(SkyCoord(c["RAJ2000"].value, c["DEJ2000"].value, unit="deg")).deg
        for c in (hard, deep)
    )
    names = [name.strip() for name in hard["Source_Name"]]
    point_like, recovered = np.array([not name.endswith("e") for name in names]), to_hard.min(axis=0) < 0.1
    assert (point_like.sum(), (point_like & (hard["Signif_Avg"] > 6)).sum()) == (19, 10)
    assert recovered[point_like & (hard["Signif_Avg"] > 6)].all()
    assert recovered[point_like].sum() >= 15
    assert (np.minimum(to_hard.min(axis=1), to_deep.min(axis=1)) > 0.1).sum() <= 1

    nearest = dict(zip(names, to_hard.argmin(axis=0), strict=True))
    assert nearest["3FHL J1745.6-2900"] != nearest["3FHL J1746.2-2852"]
    row = found.table[nearest["3FHL J1748.0-2446"]]
    assert SkyCoord(row["ra"], row["dec"], unit="deg").separation(SkyCoord(266.996, -24.778, unit="deg")).deg < 0.005
    assert row["flux"] == pytest.approx(1.04e-10, rel=0.05, abs=0)
    assert row["index"] == pytest.approx(3.42, abs=0.1)
    assert found.calibration.p_value(25).relative_error < 0.2
    assert 4.5 < row["sigma_global"] < row["ts_search"] ** 0.5 - 1.5
