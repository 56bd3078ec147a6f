"""From generated photon and spacecraft files to counts, a response and a flux."""

import gzip
import os
import shutil
from pathlib import Path

import healpy
import numpy as np
import pytest
from astropy.io import fits

import gammalike as gl
from gammalike.lat import observation as preparation
from gammalike.models.sources import Diffuse
from tests import raw_files
from tests.configs import load
from tests.raw_files import START, unit


def counts(data):
    return sum(component.counts.data for component in data.components)


def plain_counts(photons, grid, chosen=True):
    column, row = grid.wcs.all_world2pix(photons["RA"].astype(float), photons["DEC"].astype(float), 0)
    edges = np.geomspace(1e3, 1e4, 4), np.arange(21) - 0.5, np.arange(21) - 0.5
    return np.histogramdd((photons["ENERGY"], row, column), edges, weights=chosen & (photons["ZENITH_ANGLE"] <= 100))[0]


def plain_exposure(rows, vector, weights=1):
    cosines = unit(rows["RA_SCZ"], rows["DEC_SCZ"]) @ vector
    in_view = (cosines > 0.2) & (unit(rows["RA_ZENITH"], rows["DEC_ZENITH"]) @ vector > np.cos(np.radians(100)))
    return 2e4 * raw_files.AREA * np.sum(weights * rows["LIVETIME"] * cosines * in_view)


@pytest.mark.parametrize("components", [[{}], [{"selection": {"evtype": 1}}, {"selection": {"convtype": 1}}]])
def test_photons_drawn_one_by_one_give_back_their_source(raw, observation, components):
    data, model = load(components=components)
    assert np.array_equal(counts(data), plain_counts(observation[2], data.components[0].grid))
    best = gl.fit(data, model.freed("target.position").frozen("isodiff", "galdiff"))
    truth = {"target.density": 2e-8, "target.index": 2.5, "target.ra": 83.7, "target.dec": 22.2}
    assert best.errors["target.density"] < 0.03 * 2e-8
    for name, value in truth.items():
        assert abs(best.values[name] - value) < 3 * best.errors[name]


def test_diffuse_photons_are_predicted_with_those_that_spill_in(raw, observation):
    rows = observation[1] | {"LIVETIME": observation[1]["LIVETIME"] * 100}
    raw_files.write_photons("photons.fits", raw_files.draw_photons(rows, 0), [(START, rows["STOP"][-1])])
    data, model = load(gtlike={"expscale": 100})
    expected, seen = gl.predict(data, model.without("target"))[0].data.sum(axis=(1, 2)), counts(data).sum(axis=(1, 2))
    assert seen.sum() > 3000 and (np.abs(seen - expected) < 3 * np.sqrt(expected)).all()


@pytest.mark.parametrize(
    ("selection", "row_weights", "photon_cut"),
    [
        ({}, lambda rows: 1, lambda photons: True),
        (
            {"tmin": START + 40_010, "tmax": "2020-01-07T10:39:55"},
            lambda rows: (
                (
                    np.clip(rows["STOP"], START + 40_010, START + 86_400)
                    - np.clip(rows["START"], START + 40_010, START + 86_400)
                )
                / 30
            ),
            lambda photons: (photons["TIME"] > START + 40_010) & (photons["TIME"] <= START + 86_400),
        ),
        (
            {"filter": "(DATA_QUAL>0) && rock_angle > 0"},
            lambda rows: (rows["DATA_QUAL"] > 0) & (rows["ROCK_ANGLE"] > 0),
            lambda photons: (
                ((photons["TIME"] - START) // 30 % 500 >= 25) & ((photons["TIME"] - START) // 5760 % 2 == 0)
            ),
        ),
        (
            {"phasemin": 0.8, "phasemax": 0.1},
            lambda rows: 0.3,
            lambda photons: (photons["PULSE_PHASE"] > 0.8) | (photons["PULSE_PHASE"] <= 0.1),
        ),
        ({"evtype": 2}, lambda rows: 0.5, lambda photons: photons["EVENT_TYPE"] == 2),
    ],
)
def test_a_cut_acts_on_the_photons_and_the_exposure_alike(raw, observation, selection, row_weights, photon_cut):
    _, rows, photons = observation
    (component,) = load(selection=selection, model={"galdiff": [], "isodiff": []})[0].components
    assert np.array_equal(component.counts.data, plain_counts(photons, component.grid, photon_cut(photons)))
    vector = unit(83.0, 21.5)
    assert component.exposure.at(vector[None])[:, 0] == pytest.approx(
        plain_exposure(rows, vector, row_weights(rows)), rel=0.012
    )


def test_roicut_keeps_only_times_with_the_whole_cone_clear_of_the_limb(raw, observation):
    _, rows, _ = observation
    (component,) = load(selection={"roicut": "yes", "radius": 5, "zmax": 60})[0].components
    clear = unit(rows["RA_ZENITH"], rows["DEC_ZENITH"]) @ unit(83.6, 22) > np.cos(np.radians(55))
    assert component.exposure.at(unit(83.6, 22)[None])[0, 0] == pytest.approx(
        plain_exposure(rows, unit(83.6, 22), clear), rel=0.012
    )


def test_a_cone_that_cuts_the_corners_masks_them(raw):
    (component,) = load(binning={"roiwidth": 10}, selection={"radius": 5.5})[0].components
    assert not component.mask[0, 0, 0] and component.mask[0, 25, 0]


def test_healpix_and_galactic_maps_hold_the_same_source(raw):
    for binning in ({"projtype": "HPX", "hpx_order": 8}, {"coordsys": "GAL", "proj": "CAR", "npix": [24, 16]}):
        best = gl.fit(*load(binning=binning))
        assert abs(best.values["target.density"] - 2e-8) < 3 * best.errors["target.density"] < 2e-9


def test_lists_in_any_order_overlapping_gzipped_and_in_lower_case_give_the_same(raw, observation):
    _, rows, photons = observation
    (clean,) = load()[0].components
    Path("week").mkdir()
    for name, (first, last) in {"late": (2500, 6000), "early": (0, 3000)}.items():
        times = rows["START"][first], rows["STOP"][last - 1]
        inside = (photons["TIME"] >= times[0]) & (photons["TIME"] < times[1])
        raw_files.write_photons(
            f"week/{name}.fits.gz", {key.lower(): one[inside] for key, one in photons.items()}, [times]
        )
        raw_files.write_spacecraft(
            f"week/sc {name}.fits.gz", {key.title(): one[first:last] for key, one in rows.items()}
        )
    Path("week/photons.txt").write_bytes(b"\xef\xbb\xbflate.fits.gz \r\n\r\n# again\r\nearly.fits.gz\r\nlate.fits.gz")
    (messy,) = load(data={"evfile": "week/photons.txt", "scfile": ["week/sc late.fits.gz", "week/sc early.fits.gz"]})[
        0
    ].components
    assert np.array_equal(messy.counts.data, clean.counts.data)
    assert np.allclose(messy.exposure.values, clean.exposure.values, rtol=1e-9)


def test_a_dataset_and_model_reopen_with_the_same_likelihood(raw):
    data, model = load()
    data.write("data.fits")
    model.write("model.fits")
    assert gl.fit(gl.read("data.fits"), gl.read("model.fits")).log_likelihood == pytest.approx(
        gl.fit(data, model).log_likelihood, abs=1e-6
    )
    assert (
        abs(
            gl.fit(load(gtlike={"edisp": False})[0], model.frozen()).log_likelihood
            - gl.fit(data, model.frozen()).log_likelihood
        )
        > 1
    )


def test_the_cache_serves_the_same_inputs_only(raw, observation, monkeypatch):
    first, made = load()[0], []
    components = preparation.Observation.components
    monkeypatch.setattr(preparation.Observation, "components", lambda self: made.append(1) or components(self))
    again = load(model={"sources": []})[0].components[0]
    assert not made and np.array_equal(
        again.backgrounds["galdiff"].data, first.components[0].backgrounds["galdiff"].data
    )

    # Neither the size nor the time of modification gives this change away.
    state = Path("photons.fits").stat()
    with fits.open("photons.fits", mode="update") as hdus:
        hdus["EVENTS"].data["ENERGY"] *= 2
    os.utime("photons.fits", ns=(state.st_atime_ns, state.st_mtime_ns))
    assert counts(load()[0]).sum() > 1.5 * counts(first).sum()
    load(selection={"zmax": 95})
    for entry in Path(os.environ["GAMMALIKE_CACHE"]).iterdir():
        entry.write_bytes(entry.read_bytes()[:5000])
    load()
    monkeypatch.setenv("GAMMALIKE_CACHE", "config.yaml/impossible")
    load()
    assert len(made) == 4


def test_a_fermitools_installation_is_used_and_a_missing_file_says_how_to_fetch_it(raw, observation, monkeypatch):
    monkeypatch.setenv("GAMMALIKE_DATA", "nowhere")
    with pytest.raises(gl.InputError, match=r"gammalike fetch diffuse/iso_P8R3_SOURCE_V3_v1.txt$"):
        load()
    monkeypatch.setenv("FERMI_DIFFUSE_DIR", str(observation[0] / "data/diffuse"))
    with pytest.raises(gl.InputError, match=r"gammalike fetch P8R3_SOURCE_V3$"):
        load()
    shutil.copytree(observation[0] / "data/caldb", "caldb/data/glast/lat")
    monkeypatch.setenv("CALDB", str(raw / "caldb"))
    assert load()[1].names == ["galdiff", "isodiff", "target"]
    for galdiff in (None, "$NOT_SET/refdata/gll_iem_v07.fits"):
        with pytest.raises(gl.InputError, match=r"gammalike fetch diffuse/gll_iem_v07.fits$"):
            load(model={"galdiff": galdiff})


def test_a_diffuse_model_that_ends_early_is_continued_and_flagged(raw):
    whole = load()[0].components[0].backgrounds["galdiff"].data
    raw_files.write_cube("short.fits", energies=(100, 500, 3000))
    data, model = load(model={"galdiff": "short.fits"})
    assert np.allclose(data.components[0].backgrounds["galdiff"].data, whole, rtol=3e-3, atol=0)
    assert "galdiff: extrapolated" in gl.fit(data, model).flags


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"selection": {"emin": 100}}, "photons.fits has only energies above 300 MeV"),
        ({"selection": {"emax": 2e5}}, "only energies below 100000"),
        ({"selection": {"evclass": 16}}, "only event class 128"),
        ({"selection": {"radius": 7}, "binning": {"roiwidth": 10}}, "only a cone of 6°"),
        ({"binning": {"roiwidth": 10}}, "only a cone of 6°.*selection.radius"),
        ({"selection": {"ra": 200}}, "only a cone"),
        ({"selection": {"evtype": 5}}, "types of one kind"),
        ({"selection": {"evclass": 129}}, "must be one of"),
        ({"gtlike": {"irfs": "P8R3_CLEAN_V3"}}, "need P8R3_SOURCE_V3"),
        ({"gtlike": {"irfs": "P8R2_SOURCE_V6"}}, "need P8R3_SOURCE_V3"),
        ({"selection": {"tmin": 7e8}}, "tmin and tmax leave no good time"),
        ({"selection": {"tmin": "12/01/2020"}}, "selection.tmin must be in MET"),
        ({"selection": {"filter": "DATA_QUAL > 5"}}, r"selection.filter \(DATA_QUAL > 5\) leaves no good time"),
        ({"selection": {"filter": "DATA_QUALITY > 0"}}, "Did you mean 'DATA_QUAL'"),
        ({"selection": {"filter": "DATA_QUAL > "}}, "has ended where"),
        ({"selection": {"zmax": 0.001}}, "No photon is left after selection.zmax"),
        ({"selection": {"evclass": 256}, "model": {"isodiff": []}}, "gammalike fetch P8R3_CLEAN_V3"),
        ({"selection": {"target": "tagret"}}, "Did you mean 'target'"),
        ({"components": [{"selection": {"evtype": 1}}, {}]}, "count them twice"),
        ({"binning": {"binsz": 1e-5}}, "between 1 and"),
        ({"ltcube": {"phibins": 5}}, "phibins is not supported"),
        ({"data": {"evfile": "spacecraft.fits"}}, "spacecraft.fits cannot be read as a LAT photon file"),
        ({"data": {"scfile": "photons.fits"}}, "photons.fits cannot be read as a LAT spacecraft file"),
        ({"data": {"evfile": "config.yaml"}}, "config.yaml names"),
        ({"data": {"scfile": None}}, "an scfile or ltcube"),
        ({"model": {"isodiff": "config.yaml"}}, "config.yaml cannot be read as columns"),
        ({"model": {"catalogs": "4FGL-DR5"}}, "Unknown catalogue"),
    ],
)
def test_bad_settings(raw, sections, message):
    with pytest.raises(gl.InputError, match=message):
        load(**sections)


def spoil(name, hdu, column, value):
    with fits.open(name, mode="update") as hdus:
        (hdus[hdu].data[column] if isinstance(column, str) else hdus[hdu].data[column[0]])[...] = value


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda rows, _: raw_files.write_spacecraft(
                "spacecraft.fits", rows | {"START": rows["START"] + 1e6, "STOP": rows["STOP"] + 1e6}
            ),
            "cover none of the photons' good times",
        ),
        (
            lambda rows, _: raw_files.write_spacecraft("spacecraft.fits", {k: v[::-1] for k, v in rows.items()}),
            "back in time",
        ),
        (
            lambda _, photons: raw_files.write_photons(
                "photons.fits", photons, [(START, START + 1e5)], [("ZENITH_ANGLE", ":90")]
            ),
            "zenith angles below 90°",
        ),
        (lambda *_: os.truncate("photons.fits", 30_000), "photons.fits.*truncated"),
        (
            lambda *_: Path("spacecraft.fits").write_bytes(
                gzip.compress(Path("spacecraft.fits").read_bytes())[:40_000]
            ),
            "spacecraft.fits",
        ),
        (
            lambda *_: Path("photons.fits").write_text("<html>Not found</html>"),
            "photons.fits cannot be read as a LAT photon file",
        ),
        (lambda *_: fits.setval("photons.fits", "PASS_VER", value="P7REP", ext=1), "only Pass 8"),
        (lambda *_: spoil("photons.fits", 1, "ENERGY", np.nan), "photons.fits: ENERGY is not a number"),
        (lambda *_: spoil("spacecraft.fits", 1, "RA_SCZ", np.nan), "spacecraft.fits: RA_SCZ is not a number"),
        (lambda *_: spoil("cube.fits", 0, [1], -1), "cube.fits: Its plane 2.*not negative"),
        (lambda *_: spoil("cube.fits", 0, [1], np.nan), "cube.fits: Its plane 2.*finite"),
        (
            lambda *_: raw_files.write_cube("cube.fits", extent=(20, 20)),
            "cube.fits: it does not cover 400 pixels.*longitude 18",
        ),
    ],
)
def test_bad_files(raw, observation, damage, message):
    damage(*observation[1:])
    with pytest.raises(gl.InputError, match=message):
        load()


def test_other_cubes_join_the_standard_emission_and_do_not_replace_it(raw):
    def backgrounds(text):
        Path("config.yaml").write_text(text)
        return {one.name: Path(one.diffuse.cube or "").name for one in gl.load("config.yaml")[1].backgrounds}

    raw_files.write_cube("sun.fits")
    raw_files.write_cube("gll_iem_v07.fits")
    gl.write_xml(gl.Model([gl.Background("Sun", diffuse=Diffuse(str(raw / "sun.fits")))]), "sun.xml")
    expected = {"Sun": "sun.fits", "galdiff": "cube.fits", "isodiff": ""}
    assert backgrounds(raw_files.CONFIG + "  diffuse_xml: sun.xml") == expected
    default = raw_files.CONFIG.replace("galdiff: cube.fits", "diffuse_xml: sun.xml")
    assert backgrounds(default) == expected | {"galdiff": "gll_iem_v07.fits"}
    listed = raw_files.CONFIG.replace("galdiff: cube.fits", "diffuse: gll_iem_v07.fits")
    assert backgrounds(listed) == {"diffuse": "gll_iem_v07.fits", "isodiff": ""}
    with pytest.raises(gl.InputError, match="edisp_disable names 'isodif'"):
        backgrounds(raw_files.CONFIG + "gtlike: {edisp_disable: isodif}")


@pytest.mark.parametrize(("emin", "zmax"), [(1000, 105), (400, 100)])
def test_photons_with_no_zenith_cut_get_the_usual_one(raw, observation, emin, zmax):
    _, rows, photons = observation
    limb = photons | {"ZENITH_ANGLE": np.resize(np.float32([50, 95, 102, 110]), len(photons["TIME"]))}
    raw_files.write_photons("photons.fits", limb, [(rows["START"][0], rows["STOP"][-1])])

    def loaded(cut):
        Path("config.yaml").write_text(
            raw_files.CONFIG.replace("emin: 1000", f"emin: {emin}").replace(", zmax: 100", cut)
        )
        component = gl.load("config.yaml")[0].components[0]
        return component.counts.data.sum(), component.exposure.values.sum()

    assert loaded("") == loaded(f", zmax: {zmax}") != loaded(", zmax: 180")


def test_a_livetime_cube_replaces_the_spacecraft_file_and_brings_its_zenith_cut(raw, observation):
    rows, nside = observation[1], 64
    seconds, sky = (
        np.zeros((2, 12 * nside**2, 40), "f4"),
        np.array(healpy.pix2vec(nside, np.arange(12 * nside**2), True)),
    )
    for pixel in healpy.query_disc(nside, unit(83.6, 22.0), np.radians(9), nest=True):
        in_view = unit(rows["RA_ZENITH"], rows["DEC_ZENITH"]) @ sky[:, pixel] > np.cos(np.radians(95))
        places = np.sqrt(1 - unit(rows["RA_SCZ"], rows["DEC_SCZ"]) @ sky[:, pixel])
        for own, weights in zip(seconds, (rows["LIVETIME"], rows["LIVETIME"] ** 2 / 30), strict=True):
            own[pixel] = np.histogram(places, 40, (0, 1), weights=weights * in_view)[0]
    header = {"NBRBINS": 40, "ORDERING": "NESTED", "NSIDE": nside, "ZENMAX": 95.0}
    cubes = [
        raw_files.table(name, {"COSBINS": own}, **header)
        for name, own in zip(("EXPOSURE", "WEIGHTED_EXPOSURE"), seconds, strict=True)
    ]
    fits.HDUList([fits.PrimaryHDU(), *cubes]).writeto("ltcube.fits")
    files = {"scfile": None, "ltcube": "ltcube.fits"}
    ready, followed = load(data=files, selection={"zmax": None}), load(selection={"zmax": 95})
    assert np.array_equal(counts(ready[0]), counts(followed[0]))
    np.testing.assert_allclose(gl.predict(*ready)[0].data, gl.predict(*followed)[0].data, rtol=1e-4)
    with pytest.raises(gl.InputError, match="made for zmax 95, but the selection has zmax 100"):
        load(data=files)


def test_a_configuration_is_named_from_any_folder(raw, monkeypatch):
    expected = gl.predict(*gl.load("config.yaml"))[0].data
    monkeypatch.chdir(raw.parent)
    data, model = gl.load(f"{raw.name}/config.yaml")
    monkeypatch.chdir(raw)
    np.testing.assert_array_equal(gl.predict(data, model)[0].data, expected)
    assert len(gl.photon_probabilities(data, model).table) == data.bins.counts.sum()
