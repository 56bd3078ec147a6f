"""Files are found where fermipy looks, and what their headers record holds."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits

import gammalike as gl
from gammalike.config import memory
from gammalike.lat.photons import PhotonFile, select
from gammalike.lat.selection import Selection
from tests import configs, raw_files
from tests.configs import BARE
from tests.products import CONFIG, table
from tests.raw_files import RECORDED, START

END, MIDDLE = START + 180_000, START + 90_000
CLASS, ZENITH = RECORDED[0], ("ZENITH_ANGLE", "0:100")


def component(**sections):
    return configs.load(model=BARE, **sections)[0].components[0]


def assert_same(first, second):
    assert first.counts.data.any() and np.array_equal(first.counts.data, second.counts.data)
    np.testing.assert_allclose(first.exposure.values, second.exposure.values, rtol=1e-9)


@pytest.fixture
def rewrite(raw, observation):
    def write(cuts=(), rows=slice(None), **options):
        photons = {key: values[rows] for key, values in observation[2].items()}
        raw_files.write_photons("photons.fits", photons, [(START, END)], cuts, **options)

    return write


def test_inputs_are_found_in_the_output_folder_and_lists_in_every_spelling(raw, monkeypatch):
    expected = configs.load()[0].components[0]
    Path("out/raw").mkdir(parents=True)
    for name in ("photons.fits", "spacecraft.fits", "cube.fits"):
        shutil.move(name, "out")
    monkeypatch.setenv("HERE", str(raw))
    spellings = ["out/photons.fits", "photons.fits", "../photons.fits", "$HERE/out/photons.fits"]
    Path("out/raw/ft1.fits.lst").write_text("\n".join(spellings))
    for evfile in ("raw/ft1.fits.lst", f"@{raw}/out/raw/ft1.fits.lst"):
        monkeypatch.chdir(raw)
        path = configs.write_config(data={"evfile": evfile}, fileio={"outdir": "out"}).absolute()
        monkeypatch.chdir(raw.parent)
        assert_same(gl.load(path)[0].components[0], expected)


@pytest.mark.parametrize("value", [f"{START}:{MIDDLE}", f":{MIDDLE}", f"0:{START + 99},{START + 99}:{MIDDLE}"])
def test_a_time_range_in_the_header_cuts_the_exposure(rewrite, observation, value):
    expected = component(selection={"tmax": MIDDLE})
    rewrite([("TIME", "TABLE"), ("TIME", value)], observation[2]["TIME"] < MIDDLE)
    assert_same(component(), expected)


@pytest.mark.parametrize(
    "cut",
    [("THETA", "0:60"), ("ZENITH_ANGLE", "20:100"), ("B", "10:"), ("ENERGY", "1:2,3:4"), ("POS(L,B)", "CIRCLE(0,0,1)")],
)
def test_a_cut_that_the_exposure_cannot_follow_is_refused(rewrite, cut):
    rewrite([cut])
    with pytest.raises(gl.InputError, match=r"photons\.fits: its header records the cut"):
        component()


def test_what_removes_no_photon_changes_nothing(rewrite, observation):
    expected, size = component(), len(observation[2]["TIME"])
    harmless = [("THETA", "0:180"), ("CONVERSION_TYPE", "0:1"), ("PULSE_PHASE", "0:1"), ("TIME", "0:0")]
    extended = ("BIT_MASK(EVENT_CLASS,65544,P8R3)", "1:1")
    rewrite(harmless, np.r_[:size, : size // 2], recorded=[extended, *RECORDED[1:]])
    with fits.open("photons.fits", mode="update") as hdus:
        hdus["EVENTS"].columns.del_col("PULSE_PHASE")
    assert_same(component(selection={"phasemin": 0, "phasemax": 1, "radius": 25}), expected)


def test_sourceveto_photons_do_not_hold_the_ultracleanveto_ones(rewrite):
    rewrite(recorded=[("BIT_MASK(EVENT_CLASS,2048,P8R3)", "1:1")])
    with pytest.raises(gl.InputError, match="only event class 2048"):
        component(selection={"evclass": 1024})


def test_a_class_is_selected_from_a_file_that_names_no_release(rewrite):
    rewrite(recorded=RECORDED[1:])
    fits.delval("photons.fits", "PASS_VER", "EVENTS")
    assert component().counts.data.any()
    file = PhotonFile.of(Path("photons.fits"))
    (chosen,) = select([file], [(Selection(evclass=256, evtype=3), file.good)])
    assert chosen.emptied_by == "selection.evclass (256)"


def test_a_gap_in_the_pointings_is_left_out_and_reported_each_time(raw, observation, caplog):
    fits.HDUList(
        [fits.PrimaryHDU(), raw_files.table("GTI", {"START": np.array([START]), "STOP": np.array([MIDDLE - 1])})]
    ).writeto("Times.fits")
    expected = component(selection={"tmax": MIDDLE})
    for file in ("'Times.fits'", '"Times.fits[GTI]"', "'Times.fits+1'"):
        assert_same(component(selection={"filter": f"LIVETIME>0 && gtifilter({file}, START)"}), expected)
    raw_files.write_spacecraft("spacecraft.fits", {key: values[:3000] for key, values in observation[1].items()})
    for _ in range(2):
        caplog.clear()
        assert_same(component(), expected)
        assert "lack 90000 s of the good times (50%)" in caplog.text


def test_a_null_width_is_the_whole_sky(rewrite):
    rewrite(recorded=RECORDED[:2])
    coarse = {"roiwidth": None, "binsz": 6, "proj": "CAR", "hpx_order": 2}
    for projtype in ("WCS", "HPX"):
        grid = component(binning=coarse | {"projtype": projtype}, ltcube={"binsz": 20}).grid
        assert grid.solid_angles.sum() == pytest.approx(4 * np.pi, rel=0.01)


def test_a_map_too_large_for_the_memory_is_refused_before_the_work(raw, monkeypatch):
    assert memory.available_bytes() > 1e8
    monkeypatch.setattr(memory, "available_bytes", lambda: 8e9)
    for binning in ({"binsz": 0.001}, {"projtype": "HPX", "hpx_order": 16}):
        with pytest.raises(gl.InputError, match=r"needs about \d+\.\d GB of memory, and there are 8.0 GB"):
            component(binning=binning)


def record(path, *cuts, times=None):
    with fits.open(path, mode="update") as hdus:
        hdus[0].header["NDSKEYS"] = len(cuts)
        for number, (kind, value) in enumerate(cuts, start=1):
            hdus[0].header.update({f"DSTYP{number}": kind, f"DSVAL{number}": value})
        if times:
            hdus.append(table("GTI", START=("D", "s", times[:1]), STOP=("D", "s", times[1:])))


def write_exposure(*cuts, times=(START, END)):
    grid = gl.WcsGrid.around(raw_files.CENTRE, 30, 1.0)
    hdus = [fits.PrimaryHDU(np.full((2, 30, 30), 1e8), grid.wcs.to_header())]
    fits.HDUList([*hdus, table("ENERGIES", Energy=("D", "MeV", [100, 1e6]))]).writeto("exposure.fits", overwrite=True)
    record("exposure.fits", *cuts, times=times)
    return {"exposure": "exposure.fits"}


def write_livetime(times=(START, END), **header):
    header |= {"NBRBINS": 40, "ORDERING": "NESTED", "NSIDE": 2}
    cubes = [
        raw_files.table(name, {"COSBINS": np.ones((48, 40), "f4")}, **header)
        for name in ("EXPOSURE", "WEIGHTED_EXPOSURE")
    ]
    good = table("GTI", START=("D", "s", times[:1]), STOP=("D", "s", times[1:]))
    fits.HDUList([fits.PrimaryHDU(), *cubes, good]).writeto("ltcube.fits", overwrite=True)
    return {"ltcube": "ltcube.fits", "scfile": None}


@pytest.mark.parametrize(
    ("write", "selection", "message"),
    [
        (lambda: write_exposure(("ZENITH_ANGLE", "0:105")), {"zmax": 90}, "made for zmax 105, but .* zmax 90"),
        (write_exposure, {"zmax": None}, "Set selection.zmax to the cut that .*exposure.fits"),
        (write_livetime, {"zmax": None}, "Set selection.zmax to the cut that .*ltcube.fits"),
        (write_livetime, {}, "made for zmax 180, but .* zmax 100.*roicut"),
        (lambda: write_exposure(("IRF_VERSION", "P8R3_CLEAN_V3")), {}, "made for evclass 256"),
        (lambda: write_exposure(("IRF_VERSION", "P8R2_SOURCE_V6")), {}, "made for release P8R2"),
        (lambda: write_exposure(("IRF_VERSION", "P8R3_SOURCE_V3 (PSF)")), {"evtype": 1}, "made for PSF types"),
        (lambda: write_exposure(("BIT_MASK(EVENT_TYPE,1,P8R3)", "1:1")), {}, "made for evtype 1"),
        (lambda: write_exposure(times=(START, MIDDLE)), {"tmax": END}, "only 90000 s are in .*exposure.fits"),
        (write_exposure, {"tmax": MIDDLE}, "only 90000 s are in the selected photons"),
        (lambda: write_livetime((START, MIDDLE), ZENMAX=100) | write_exposure(), {}, "only 90000 s are in .*ltcube"),
    ],
)
def test_a_product_for_other_photons_is_refused(raw, write, selection, message):
    with pytest.raises(gl.InputError, match=message):
        component(data=write(), selection=selection)


def test_a_livetime_cube_from_fermipy_is_read_though_it_records_no_cut(raw):
    expected = component(data=write_livetime(ZENMAX=100))
    data = write_livetime(ZENMAX=180.0, COORDSYS="CEL")
    with fits.open("ltcube.fits", mode="update") as hdus:
        hdus["GTI"].data = hdus["GTI"].data[:0]
    assert_same(component(data=data), expected)


def test_photons_that_were_cut_for_a_ready_exposure_are_not_cut_further(rewrite):
    rewrite([("ZENITH_ANGLE", "0:105")])
    assert component(data=write_exposure(), selection={"zmax": None}).counts.data.any()
    with pytest.raises(gl.InputError, match="zmax is 100°, but the photons were cut at 105°"):
        component(data=write_exposure())
    assert component(data=write_exposure() | write_livetime(ZENMAX=100)).counts.data.any()


def test_a_ready_exposure_brings_its_zenith_cut_and_its_times(raw):
    ready = component(data=write_exposure(("ZENITH_ANGLE", "0:60"), times=(START, MIDDLE)), selection={"zmax": None})
    assert np.array_equal(ready.counts.data, component(selection={"zmax": 60, "tmax": MIDDLE}).counts.data)
    assert component(data=write_livetime(), selection={"roicut": True}).counts.data.any()


@pytest.mark.parametrize(
    ("name", "cuts", "times", "keys", "message"),
    [
        ("exposure", [], (START, START + 20), "", "only 20 s are in .*exposure.fits"),
        ("background", [], (START, MIDDLE), "", "only 90000 s are in .*background.fits"),
        ("psf", [("IRF_VERSION", "P8R3_CLEAN_V3")], None, "", "psf.fits was made for evclass 256"),
        ("psf", [], None, "selection: {zmax: 90}", "counts.fits was made for zmax 100"),
        ("psf", [], None, "selection: {evtype: 32}", "counts.fits was made for evtype 3"),
        ("psf", [], None, f"selection: {{tmin: {MIDDLE}}}", "only 90000 s are in selection.tmin"),
        ("counts", [CLASS, ("ENERGY", "6000:1e6")], None, "", "photons only from 6000"),
    ],
)
def test_ready_counts_must_agree_with_their_products_and_selection(products, name, cuts, times, keys, message):
    record(products / "counts.fits", CLASS, ZENITH, times=(START, END))
    record(products / f"{name}.fits", *cuts, times=times)
    (products / "config.yaml").write_text(CONFIG + keys)
    with pytest.raises(gl.InputError, match=message):
        gl.load(products / "config.yaml")


def test_ready_counts_with_a_livetime_cube_of_other_times_are_refused(raw, products):
    record("counts.fits", CLASS, ZENITH, times=(START, END))
    write_livetime((2.5e8, 2.5e8 + 20), ZENMAX=100)
    Path("config.yaml").write_text(CONFIG.replace("psf: psf.fits", "ltcube: ltcube.fits"))
    with pytest.raises(gl.InputError, match=r"good times differ: of the 20 s of .*ltcube\.fits"):
        gl.load("config.yaml")


def test_the_cone_and_the_phases_of_ready_counts_act(products):
    (whole,) = gl.load(products / "config.yaml")[0].components
    record(products / "counts.fits", ("POS(RA,DEC)", "CIRCLE(266.4,-29.0,1)"), ("PULSE_PHASE", "0.1:0.4"))
    (cut,) = gl.load(products / "config.yaml")[0].components
    assert whole.mask is None and cut.mask[0, 15, 20] and not cut.mask[0, 0, 0]
    np.testing.assert_allclose(cut.exposure.values, 0.3 * whole.exposure.values, rtol=1e-6)


def test_energies_that_were_rounded_differently_are_the_same_bins(products):
    expected = gl.predict(*gl.load(products / "config.yaml"))[0].data
    for name, hdu, columns in [
        ("background", 1, ("E_MIN", "E_MAX")),
        ("exposure", 1, ("Energy",)),
        ("psf", 1, ("Energy",)),
    ]:
        with fits.open(products / f"{name}.fits", mode="update") as hdus:
            for column in columns:
                hdus[hdu].data[column] *= 316.228 / 316
    np.testing.assert_allclose(gl.predict(*gl.load(products / "config.yaml"))[0].data, expected, rtol=3e-3)
