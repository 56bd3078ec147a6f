import errno
import json
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import yaml
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from matplotlib.figure import Figure
from matplotlib.image import imread

import gammalike as gl
from gammalike.cli.app import main
from tests.products import CONFIG


@pytest.fixture
def run(products, monkeypatch, capsys):
    """Runs a command in the products' folder, and returns its exit code, output and error output."""
    monkeypatch.chdir(products)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["gammalike", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return command


def test_help_loads_no_numerical_library():
    traced = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gammalike", "--help"], capture_output=True, text=True, check=True
    )
    assert "localize" in traced.stdout
    assert not {line.split()[-1] for line in traced.stderr.splitlines()} & {"numpy", "astropy", "numba", "matplotlib"}


def test_a_key_or_an_option_takes_the_model_as_exact(run, products):
    def learnt(config, *options):
        assert run("fit", config, "-o", "out", "--overwrite", *options)[0] == 0
        return gl.read(products / "out/fit.fits").systematics is not None

    settings = yaml.safe_load(CONFIG)
    settings["model"]["systematics"] = False
    (products / "exact.yaml").write_text(yaml.safe_dump(settings))
    assert learnt("config.yaml") and learnt("exact.yaml", "--systematics")
    assert not learnt("exact.yaml") and not learnt("config.yaml", "--no-systematics")


def test_demo_finds_what_it_put_in(run, products):
    code, out, _ = run("demo", "-o", "out")
    assert code == 0
    assert [line.split("not found")[0].strip() for line in out.splitlines() if "not found" in line] == ["too faint"]
    assert len(Table.read(products / "out/sources.fits", hdu=1)) == 7


def test_find_writes_valid_files_that_the_next_command_can_use(run, products):
    code, out, _ = run("find", "config.yaml", "-o", "out")
    (row,) = Table.read(products / "out/sources.fits", hdu=1)
    assert code == 0
    assert row["name"] in out
    with fits.open(products / "out/tsmap.fits") as hdus:
        hdus.verify("exception")
        peak = WCS(hdus[0].header).array_index_to_world(*np.unravel_index(hdus[0].data.argmax(), hdus[0].shape))
    assert peak.separation(gl.Point(row["ra"], row["dec"]).position).deg < 0.05
    assert imread(products / "out/tsmap.png").std() > 0.1

    assert run("localize", "config.yaml", row["name"], "--model", "out/sources.fits", "-o", "where")[0] == 0
    assert gl.read(products / "where/localization.fits").r95.deg == pytest.approx(row["r95"], rel=0.03)
    assert run("find", "config.yaml", "--model", "out/sources.fits", "-o", "again")[0] == 0
    assert len(Table.read(products / "again/sources.fits", hdu=1)) == 0


def test_tsmap_takes_its_settings(run, products):
    assert (
        run(
            "tsmap",
            "config.yaml",
            "-o",
            "out",
            "--index",
            "2",
            "--index",
            "3",
            "--refit",
            "none",
            "--region",
            "266.4",
            "-29",
            "0.2",
        )[0]
        == 0
    )
    tsmap = gl.read(products / "out/tsmap.fits")
    assert (tsmap.indices, tsmap.refit, np.isfinite(tsmap.ts.data).sum()) == ((2, 3), "none", 52)


def test_simulated_data_can_be_fitted(run, products):
    name = "=é <b>/../[red]x"
    (products / "config.yaml").write_text(CONFIG.replace("known", f"'{name}'"), encoding="utf-8")
    assert run("simulate", "config.yaml", "-o", "sim", "--seed", "5")[0] == 0
    code, out, _ = run("fit", "sim/config.yaml", "-o", "fit")
    assert code == 0
    assert name in out
    assert list(Table.read(products / "fit/fit.fits", hdu=1)["name"]) == [name]
    density = gl.read(products / "fit/fit.fits").model[name].spectrum.density
    assert abs(density.value - 1e-11) < 3 * density.error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "missing.yaml"], "missing.yaml"),
        (["fit", "counts.fits"], "counts.fits cannot be read as a configuration file"),
        (["localize", "config.yaml", "knwon"], "Did you mean 'known'"),
        (["tsmap", "config.yaml", "--refit", "some"], "refit mode"),
        (["find", "config.yaml", "--min-ts", "-1"], "min_ts"),
        (["fit", "config.yaml", "--model", "psf.fits"], "not saved by gammalike"),
        (["fit", "config.yaml", "-o", "psf.fits/out"], "cannot be written"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(run, products, arguments, message):
    before = set(products.iterdir())
    code, out, error = run(*arguments)
    assert (code, out, len(error.splitlines())) == (2, "", 1)
    assert message in error
    assert set(products.iterdir()) == before


def test_earlier_results_are_replaced_only_on_request_and_only_whole(run, products, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in (products / "out").iterdir()}

    def full_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    run("tsmap", "config.yaml", "-o", "out")
    earlier, again = contents(), ["tsmap", "config.yaml", "-o", "out", "--index", "3"]
    code, _, error = run(*again)
    assert (code, "--overwrite" in error, contents()) == (2, True, earlier)
    with monkeypatch.context() as patch:
        patch.setattr(Figure, "savefig", full_disk)
        code, _, error = run(*again, "--overwrite")
    assert (code, "No space" in error, contents()) == (1, True, earlier)
    assert run(*again, "--overwrite")[0] == 0
    assert gl.read(products / "out/tsmap.fits").indices == (3,)


def test_a_calibration_serves_the_search_and_the_significance(run, products):
    assert run("calibrate", "config.yaml", "-o", "null", "--precision", "0.2")[0] == 0
    reuse = ["--calibration", "null/calibration.fits"]
    code, out, _ = run("find", "config.yaml", "-o", "found", "--false-alarm", "0.01", *reuse)
    found, curve = gl.read(products / "found/sources.fits"), gl.read(products / "null/calibration.fits")
    (row,) = found.table
    assert (code, found.min_ts) == (0, curve.threshold(false_alarm=0.01))
    assert row["sigma_global"] == curve.p_value(row["ts_search"]).sigma
    assert "global p below 0.01" in out

    code, out, _ = run("significance", "config.yaml", row["name"], "--model", "found/sources.fits", "-o", "one", *reuse)
    assert (code, "global p" in out, "Method: simulation" in out) == (0, True, True)
    assert gl.read(products / "one/significance.fits").sigma == pytest.approx(row["sigma_global"], rel=0.01)
    assert run("find", "config.yaml", "-o", "other", "--index", "2", *reuse)[0] == 2


def test_simulate_never_replaces_its_own_configuration(run, products):
    assert run("simulate", "config.yaml", "-o", ".", "--overwrite")[0] == 2
    assert (products / "config.yaml").read_text() == CONFIG


def test_the_evidence_and_the_plr_on_the_command_line(run, products):
    code, out, _ = run(
        "significance", "config.yaml", "known", "--flux", "1e-12", "1e-8", "--radius", "0.2", "-o", "out"
    )
    direct = gl.evidence(*gl.load("config.yaml"), "known", flux=(1e-12, 1e-8), radius=0.2)
    header = next(line for line in out.splitlines() if "PLR" in line)
    assert code == 0 and header.split() == ["TS", "ln", "B", "PLR(0.1)"] and f"{direct.log_bayes_factor:.2f}" in out
    assert gl.read(products / "out/evidence.fits").priors == direct.priors

    region = "--index", "2", "--statistic", "plr"
    assert run("calibrate", "config.yaml", *region, "--simulations", "600", "-o", "null")[0] == 0
    assert run("tsmap", "config.yaml", *region, "-o", "map")[0] == 0
    assert gl.read("null/calibration.fits").p_value(gl.read("map/tsmap.fits")).p < 1e-6
    code, out, _ = run(
        "find", "config.yaml", "--calibration", "null/calibration.fits", "--false-alarm", "0.01", "-o", "found"
    )
    assert code == 0 and "1 new source" in out and "1 − PLR" in out


@pytest.mark.parametrize(
    "arguments",
    [
        "limit known --confidence 0.9 --index 2.5",
        "limitmap --min-ts 16",
        "sed known --per-decade 1",
        "sed known --no-curvature --edge 5000 --edge 500000",
        "extension known --shape gaussian",
        "tsmap --disk 0.2",
        "residuals",
        "weights --systematic 0.1",
        "photons known",
    ],
)
def test_measurements_write_files_that_reopen_and_plots(run, arguments):
    name, *options = arguments.split()
    check_written(*run(name, "config.yaml", *options, "-o", "out")[:2])


def test_a_light_curve_from_raw_files(run, raw):
    check_written(*run("lightcurve", "config.yaml", "target", "--days", "0.5", "-o", "out")[:2])
    assert len(Table.read("out/lightcurve.fits", 1)) == 5


def check_written(code, out):
    assert code == 0 and list(Path("out").glob("*.fits")) and list(Path("out").glob("*.png"))
    for path in Path("out").iterdir():
        if path.suffix == ".png":
            assert imread(path).std() > 0.05
            continue
        with fits.open(path) as hdus:
            hdus.verify("exception")
        assert str(gl.read(path)) in out


def test_allsky_writes_a_catalogue_and_a_healpix_map(run, sky_files, catalogue):
    import healpy

    code, out, _ = run("allsky", str(sky_files / "sky.yaml"), "-o", "out", "--workers", "1")
    assert code == 0
    assert catalogue.status in out
    assert list(Table.read("out/sources.fits", hdu=1)["name"]) == list(catalogue.table["name"])
    image, best = healpy.read_map("out/tsmap.fits"), catalogue.table[0]
    peak = healpy.pix2ang(healpy.get_nside(image), image.argmax(), lonlat=True)
    assert peak == pytest.approx((best["glon"], best["glat"]), abs=0.15)
    assert not Path("out/.pieces").exists()


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        (["find", "--no-significance", "--no-report"], ["sources", "table", 0, "flux"]),
        (["fit"], ["fit", "model", "known.density", "error"]),
        (["tsmap"], ["tsmap", "ts", "max"]),
        (["localize", "known"], ["localization", "r95"]),
        (["significance", "known"], ["significance", "sigma"]),
        (["calibrate", "--simulations", "64"], ["calibration", "table", 0, "p"]),
        (["limit", "known"], ["limit", "flux"]),
        (["sed", "known", "--no-curvature"], ["sed", "table", 0, "e2dnde"]),
        (["extension", "known"], ["extension", "radius"]),
        (["residuals"], ["residuals", "spectrum_test", "p"]),
        (["weights"], ["weights", "systematic"]),
        (["simulate"], ["model", "known.index", "value"]),
    ],
)
def test_json_is_all_that_is_printed_and_every_file_is_valid(run, arguments, path):
    code, out, _ = run(arguments[0], "config.yaml", *arguments[1:], "-o", "out", "--json")
    parsed = json.loads(out)
    assert code == 0
    assert reduce(getitem, path, parsed) > 0
    assert set(parsed["files"]) == {str(file) for file in Path("out").iterdir()}
    for file in Path("out").glob("*.fits"):
        with fits.open(file) as hdus:
            hdus.verify("exception")


def test_a_report_does_not_outlive_the_results_that_it_describes(run):
    assert run("find", "config.yaml", "-o", "out", "--no-significance")[0] == 0
    assert "counts: counts.fits" in Path("out/report.html").read_text(encoding="utf-8")
    assert run("find", "config.yaml", "-o", "out", "--no-significance", "--no-report", "--overwrite")[0] == 0
    assert not Path("out/report.html").exists()


@pytest.mark.parametrize("command", ["limit", "sed", "extension", "localize"])
def test_an_awkward_name_stays_text_and_makes_no_path(run, products, command):
    name = "=../Vélà <b> $x^{"
    Path("config.yaml").write_text(CONFIG.replace("known", f"'{name}'"), encoding="utf-8")
    before = set(products.iterdir())
    code, out, _ = run(command, "config.yaml", name, "-o", "out")
    assert code == 0 and name in out
    assert set(products.iterdir()) - before == {products / "out"}
    assert name in [getattr(gl.read(path), "name", None) for path in Path("out").glob("*.fits")]
