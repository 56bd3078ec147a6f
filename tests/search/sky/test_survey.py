import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from scipy import optimize, stats

import gammalike as gl
from gammalike.fitting.integrals.columns import BayesColumns
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.sparse.levels import require_whole
from gammalike.likelihood.sparse.pixels import PHOTON_ORDER, centres_of, children
from gammalike.likelihood.sparse.region import Region
from gammalike.likelihood.sparse.scanner import positive_ts
from gammalike.response.radial import NODES
from gammalike.search.sky import survey, tile_search
from gammalike.search.sky.candidates import merged
from gammalike.search.sky.tiles import tiles_of
from gammalike.sky.directions import to_lonlat, to_vector
from tests import whole_sky
from tests.fields import assert_same_table

TRUTH = SkyCoord(whole_sky.RA, whole_sky.DEC, unit="deg")


def positions(table):
    return SkyCoord(table["ra"], table["dec"])


def assert_same_catalogue(first, second):
    assert_same_table(first.table, second.table)
    np.testing.assert_allclose(first.ts_map.data, second.ts_map.data, rtol=1e-6, atol=1e-6)
    assert first.threshold == pytest.approx(second.threshold, rel=1e-9)


def test_each_source_is_found_once_with_its_flux_and_position(sky, catalogue):
    assert [one.name for one in sky.components] == ["PSF0", "PSF1", "PSF2", "PSF3"]
    rows, offsets, _ = TRUTH.match_to_catalog_sky(positions(catalogue.table))
    assert len(set(rows)) == len(TRUTH) >= len(catalogue.table) - 2
    found = catalogue.table[rows]
    assert (offsets.deg < 1.6 * found["semi_major_95"]).all()
    assert stats.chi2.sf((((found["flux"] - whole_sky.FLUXES) / found["flux_error"]) ** 2).sum(), len(TRUTH)) > 1e-3
    assert found["flux"][0] == pytest.approx(whole_sky.FLUXES[0], rel=0.05, abs=0)
    assert found["index"][0] == pytest.approx(2.5, abs=0.1)
    assert catalogue.expected_false() == pytest.approx(0.01 * len(catalogue.table), rel=0.03)
    assert catalogue.ts_map.at(TRUTH[0]) > 1e4


def test_the_backgrounds_learn_which_class_the_charged_particles_are_in(sky):
    assert sky.gamma_mix[:, 0].mean() == pytest.approx(0.1, abs=0.04)
    assert sky.diffuse["isodiff"].mix[:, 0].mean() == pytest.approx(0.55, abs=0.05)


def test_the_map_is_the_plain_sum_over_photons(sky):
    shared = tile_search.Survey(sky, (2.5,))
    (stencil,), cell = shared.stencils, sky.pixels[len(sky.pixels) // 2] >> 18
    region = Region(sky, np.arange(cell // 16 * 16, cell // 16 * 16 + 16))
    likelihood = SkyLikelihood(Design(region), shared.backgrounds(), [])
    inverse, bins = likelihood.at(np.empty(0)).inverse, region.bins
    listed, ts = positive_ts(region, stencil, inverse, np.array([cell]), shared.order)
    pixels, plain = children(np.array([cell]), 5, shared.order), []
    for vector in centres_of(shared.order, pixels):
        x = ((bins.pixels.geometry[:3].T - vector) ** 2).sum(axis=1)
        density = [
            np.interp(one, NODES, stencil.image.density[:, plane]) for one, plane in zip(x, bins.plane, strict=True)
        ]
        ratios = density * (x < stencil.cuts[bins.plane]) * stencil.shares[bins.plane] * bins.areas * inverse
        best = optimize.minimize_scalar(
            lambda a, ratios=ratios: a * stencil.inside.sum() - bins.counts @ np.log1p(a * ratios), bounds=(0, 50)
        )
        plain.append(max(-2 * best.fun, 0))
    image = np.zeros(len(pixels))
    image[listed - pixels[0]] = ts
    assert image.max() > 3
    np.testing.assert_allclose(image, plain, atol=0.02)


@pytest.mark.parametrize("index", [2.5, (1.5, 3.5)])
def test_skies_with_no_source_have_the_expected_number_of_false_ones(sky, index, monkeypatch):
    monkeypatch.setattr(BayesColumns, "of", lambda self, name, height: {})
    found = gl.search_sky(gl.simulate_sky(sky, seed=3), min_ts=15.5, index=index, workers=1, seed=1)
    assert found.expected_false() > 25
    for row in found.false_sources[found.false_sources["threshold"] >= found.threshold][:16:5]:
        assert abs(row["found"] - row["expected_false"]) < 3 * math.sqrt(row["expected_false"])


def test_a_sky_with_no_source_gives_an_empty_table_with_every_column(sky, catalogue, tmp_path):
    found = gl.search_sky(gl.simulate_sky(sky, seed=1), workers=1, seed=1)
    assert (len(found.table), found.table.colnames) == (0, catalogue.table.colnames)
    assert found.expected_false() == pytest.approx(0.01, rel=0.03)
    found.write(tmp_path / "empty.fits")
    assert str(gl.read(tmp_path / "empty.fits")) == str(found)
    assert found.plot().images


def test_other_tiles_give_the_same_sources(sky, catalogue):
    moved = gl.search_sky(sky, tile_nside=1, tile_frame="icrs", workers=1, seed=1).table
    clear, moved = (table[table["ts_search"] > 40] for table in (catalogue.table, moved))
    rows, offsets, _ = positions(clear).match_to_catalog_sky(positions(moved))
    assert len(set(rows)) == len(moved) == len(clear) >= 15
    assert (offsets.deg < 0.2 * clear["r95"]).all()
    assert (np.abs(moved["flux"][rows] - clear["flux"]) < 0.2 * clear["flux_error"]).all()


@pytest.mark.parametrize("owned", [(True, True), (False, False), (False, True)])
def test_a_source_on_a_border_is_listed_once_whoever_claims_it(sky, owned):
    def piece(name, ra, own):
        source = gl.Model([gl.Source(name, gl.Point(ra, 0), gl.PowerLaw(flux=1e-9, emin=2e4, emax=2e5))]).to_record()
        return {"candidates": [{"source": source, "ts_search": 50 - ra, "width": 0.05, "owned": own}]}

    (kept,) = merged(tiles_of(sky, 1, "icrs", 1.0)[:2], [piece("a", 10, owned[0]), piece("b", 10.01, owned[1])])
    assert kept.source.name == ("b" if owned == (False, True) else "a")


def test_the_tiles_cover_the_sky_once(sky):
    tiles = tiles_of(sky, 4, "icrs", 2.0)
    np.testing.assert_array_equal(np.sort(np.concatenate([tile.core for tile in tiles])), np.arange(12288))
    assert all(len(np.setdiff1d(tile.cells, tile.core)) > 60 for tile in tiles)


def test_failed_tiles_are_named_and_the_next_run_does_only_those(sky, catalogue, tmp_path, monkeypatch):
    searched, broken = [], {3, 7}

    def search_tile(shared, task):
        searched.append(task[0].number)
        if task[0].number in broken:
            raise MemoryError("no room")
        return tile_search.search_tile(shared, task)

    monkeypatch.setattr(survey, "search_tile", search_tile)
    with pytest.raises(gl.PieceError, match=r"(?s)2 of 48.*tile [37] \(l .*no room.*tile [37] \(l "):
        gl.search_sky(sky, workers=1, resume=tmp_path, seed=1)
    pieces = sorted(tmp_path.glob("*/*.npz"), key=lambda path: path.stat().st_mtime_ns)
    pieces[-1].write_bytes(pieces[-1].read_bytes()[:500])
    searched.clear()
    broken.clear()
    assert_same_catalogue(gl.search_sky(sky, workers=1, resume=tmp_path, seed=1), catalogue)
    assert len(searched) == 3 and {3, 7} < set(searched)

    broken.update(range(48))
    with pytest.raises(gl.PieceError, match="48 of 48"):
        gl.search_sky(gl.simulate_sky(sky, seed=1), tile_nside=2, workers=1, resume=tmp_path, seed=1)


def test_local_processes_give_the_same_catalogue(sky, catalogue):
    assert_same_catalogue(gl.search_sky(sky, workers=2, seed=1), catalogue)


def test_so_does_a_cluster_that_loses_a_worker(sky, catalogue, cluster, kill_worker_during):
    with kill_worker_during("Searching tiles"):
        found = gl.search_sky(sky, scheduler=cluster.scheduler.address, seed=1)
    assert_same_catalogue(found, catalogue)


def test_a_catalogue_is_saved_whole(catalogue, tmp_path):
    catalogue.write(tmp_path / "sources.fits")
    reopened = gl.read(tmp_path / "sources.fits")
    assert_same_catalogue(reopened, catalogue)
    assert reopened.model == catalogue.model
    assert (reopened.false_sources == catalogue.false_sources).all()
    with fits.open(tmp_path / "sources.fits") as hdus:
        hdus.verify("exception")


def test_a_simulated_source_has_the_photons_and_the_spread_of_the_files_own(sky):
    spectrum = gl.PowerLaw(flux=whole_sky.FLUXES[0], index=2.5, emin=2e4, emax=2e5)
    simulated = gl.simulate_sky(sky, gl.Model([gl.Source("s", gl.Point(TRUTH[0]), spectrum)]), seed=1)
    offsets = [90 - to_lonlat(centres_of(PHOTON_ORDER, one.pixels))[1] for one in (sky, simulated)]
    real, drawn = (one[one < 2] for one in offsets)
    assert len(drawn) == pytest.approx(len(real), rel=0.06)
    assert stats.ks_2samp(real, drawn).pvalue > 1e-3
    assert pickle.loads(pickle.dumps(simulated)).digest() == simulated.digest() != sky.digest()


def test_a_population_study_recovers_what_was_put_in(sky, tmp_path, monkeypatch):
    population = gl.Population([2e-9, 2e-7], [100, 20], index=[2.0, 3.0], index_spread=0.2)
    study = gl.population_study(sky, population, skies=2, workers=1, resume=tmp_path, seed=1)
    faint, bright = study.table[0], study.table[-1]
    assert faint["completeness"] < 0.1 < 0.9 < bright["completeness"]
    strong = study.sources[study.sources["flux_true"] > 5e-8]
    assert np.mean(strong["flux"] / strong["flux_true"]) == pytest.approx(1, abs=0.1)
    assert study.table["bias"][study.table["completeness"] > 0][0] > 1.3
    assert study.purity > 0.93 and study.coverage[1] > 0.85
    assert study.table["true_above"][0] == pytest.approx(80, abs=20)
    assert study.table["corrected_above"][-3] == pytest.approx(study.table["true_above"][-3], rel=0.3)
    study.write(tmp_path / "study.fits")
    assert str(gl.read(tmp_path / "study.fits")) == str(study)
    assert len(study.plot().axes) == 4

    monkeypatch.setattr(survey, "search_tile", None)
    assert str(gl.population_study(sky, population, skies=2, workers=1, resume=tmp_path, seed=1)) == str(study)


def test_a_population_follows_its_counts():
    drawn = gl.Population([1e-12, 1e-11, 1e-9], [40_000, 10_000, 10], index=2.5, index_spread=0.4).draw(
        np.random.default_rng(1)
    )
    for flux, above in {1e-12: 39_990, 1e-11: 9990, 1e-10: 306}.items():
        assert (drawn["flux"] > flux).sum() == pytest.approx(above, abs=4 * math.sqrt(above))
    assert (drawn["index"].mean(), drawn["index"].std()) == pytest.approx((2.5, 0.4), abs=0.01)
    assert np.abs(to_vector(drawn["ra"].value, drawn["dec"].value).mean(axis=0)).max() < 0.015


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sky: gl.search_sky("sky.yaml"), "load_sky"),
        (lambda sky: gl.search_sky(sky, min_ts=20, false_discovery=0.1), "not both"),
        (lambda sky: gl.search_sky(sky, false_discovery=1), "between 0 and 1"),
        (lambda sky: gl.search_sky(sky, min_ts=1, workers=1), "false sources, above the limit"),
        (lambda sky: gl.search_sky(sky, tile_nside=3), "tile_nside"),
        (lambda sky: gl.search_sky(sky, workers=0), "workers must be"),
        (lambda sky: gl.search_sky(sky, scheduler=8786), "address or"),
        (lambda sky: gl.Population([1e-9, 1e-8], [1, 10], index=2), "must fall"),
        (lambda sky: gl.Population([1e-9], [1], index=2), "at least two"),
        (lambda sky: gl.population_study(sky, gl.Population([1, 2], [9, 1], index=2), workers=1), "above the limit"),
    ],
)
def test_bad_input(sky, call, message):
    with pytest.raises(gl.InputError, match=message):
        call(sky)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("zmax: 105", "zmax: 105, ra: 1, dec: 2", "selection.ra is for a single field"),
        ("cube.fits", "cube.fits, sources: [{name: a, ra: 1, dec: 2}]", "model.sources is for a single field"),
        ("galdiff: cube.fits", "galdiff: [], isodiff: []", "needs diffuse emission"),
        ("emin: 20000, emax: 200000", "emin: 300000, emax: 400000", "No photon is left after the energy range"),
    ],
)
def test_configurations_that_are_not_for_the_whole_sky(sky_files, old, new, message):
    Path(changed := sky_files / "changed.yaml").write_text(whole_sky.CONFIG.replace(old, new))
    with pytest.raises(gl.InputError, match=message):
        gl.load_sky(changed)


def test_photons_from_a_cone_are_refused(raw):
    Path("config.yaml").write_text(whole_sky.CONFIG.replace("sky.fits", "photons.fits").replace("200000", "90000"))
    with pytest.raises(gl.InputError, match=r"only.* 6° round"):
        gl.load_sky("config.yaml")


def test_photons_that_leave_out_a_part_of_the_sky_are_refused(sky):
    north = centres_of(PHOTON_ORDER, sky.pixels)[:, 2] > -0.5
    with pytest.raises(gl.InputError, match="no photon round l"):
        require_whole(sky.with_photons(sky.pixels[north], sky.planes[north], sky.grades[north]))


def test_a_disk_beyond_the_usual_sizes_is_still_one_source(sky):
    spectrum = gl.PowerLaw(flux=8e-7, index=2.3, emin=2e4, emax=2e5)
    simulated = gl.simulate_sky(sky, gl.Model([gl.Source("s", gl.Disk(245, 59, radius=2.6), spectrum)]), seed=1)
    (row,) = gl.search_sky(simulated, min_ts=25, workers=1, seed=1).table
    assert (row["radius"], row["flux"]) == pytest.approx((2.6, 8e-7), rel=0.15, abs=0)
