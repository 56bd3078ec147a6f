"""Runs each tutorial as a notebook would, showing every cell's result, and checks what its text claims."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits

FOLDER = Path(__file__).parent.parent / "tutorials"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_cells(name):
        names = {"__name__": "tutorial"}
        for cell in re.split(r"^# %%.*$", (FOLDER / f"{name}.py").read_text(encoding="utf-8"), flags=re.MULTILINE):
            body = ast.parse(cell).body
            last = (
                body.pop().value
                if body and isinstance(body[-1], ast.Expr)
                else ast.Constant(None, lineno=1, col_offset=0)
            )
            exec(compile(ast.Module(body, []), name, "exec"), names)
            shown = eval(compile(ast.Expression(last), name, "eval"), names)
            assert getattr(shown, "_repr_html_", shown.__repr__)()
        return names

    return run_cells


def test_every_tutorial_has_its_test():
    assert {f"test_{path.stem}" for path in FOLDER.glob("*.py")} == {
        name for name in globals() if re.match(r"test_\d", name)
    }


def test_1_likelihood(run):
    names = run("1_likelihood")
    assert (names["test"].method, names["test"].p) == ("wilks", pytest.approx(0.1916, abs=1e-4))
    assert names["factors"] == pytest.approx({1: 1.083, 2: 0.657, 5: 0.263}, abs=0.002)
    assert names["mixture"].method == "simulation"
    assert names["known"].sigma > names["searched"].sigma + 0.5


def test_2_galactic_centre(run, real_data):
    table = run("2_galactic_centre")["found"].table
    catalogue = fits.getdata(real_data / "catalogs/gll_psch_v13.fit.gz", 1)
    strong = catalogue[(np.abs((catalogue["GLON"] + 180) % 360 - 180) < 10) & (np.abs(catalogue["GLAT"]) < 5)]
    strong = {name for name in strong["Source_Name"][strong["Signif_Avg"] > 6] if not name.endswith("e")}
    assert strong <= set(table["counterpart"])
    assert np.sum(table["counterpart"] == "") <= 1 < 13 <= len(table)
    assert table["sigma_global"][-1] < 2 < 5 < table["ts"][-1] ** 0.5


def test_3_nova(run, real_data):
    names = run("3_nova")
    assert names["where"].position.separation(names["optical"]) < names["where"].r95


def test_4_calibration(run):
    names = run("4_calibration")
    assert names["plain"].p_value(names["noise"]).p > 0.1
    assert names["plain"].p_value(16).p == pytest.approx(names["null"].p_value(16).p, rel=0.4, abs=0)
    assert len(names["found"].table) == 1


def test_5_your_own(run):
    names = run("5_your_own")
    (row,), (on, off) = names["found"].table, names["on_off"]
    assert abs(row["flux"] - 3e-12) < 3 * row["flux_error"]
    li_ma = 2 * (on * np.log(6 * on / (on + off)) + off * np.log(1.2 * off / (on + off)))
    assert names["test"].ts == pytest.approx(li_ma, abs=0.01)


def test_6_all_sky(run, real_data):
    high = run("6_all_sky")["high"]
    listed = fits.getdata(real_data / "catalogs/gll_psch_v09.fit.gz", 1)
    listed = listed[(np.abs(listed["GLAT"]) > 10.1) & (listed["TS"] > 35)]
    theirs = SkyCoord(listed["RAJ2000"], listed["DEJ2000"], unit="deg")
    assert np.sum(theirs.match_to_catalog_sky(SkyCoord(high["ra"], high["dec"]))[1].deg > 0.15) <= 4
    assert np.sum(high["counterpart"] != "") > max(240, 0.95 * len(high))
