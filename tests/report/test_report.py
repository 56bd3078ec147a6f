import json
import math
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from matplotlib import pyplot

import gammalike as gl
from gammalike.report import cards
from gammalike.report.plain import plain
from gammalike.storage import write_table
from tests import fields

HOSTILE = "<script>document.title='run'</script> {x} $\\x$ é"


@pytest.fixture(scope="module")
def search():
    field = fields.sparse(shape=(30, 40))
    known = replace(field.source("known", 0.6, -0.4, 100), name=HOSTILE)
    data, _ = field.observe(
        known, *(field.source(*one) for one in [("a", 0, 0, 300), ("b", -0.6, 0.3, 90), ("c", 0.5, 0.4, 50)])
    )
    found = gl.find_sources(data, gl.Model([gl.Background(), known]), seed=7)
    table = found.table.copy()
    table.replace_column("name", [table["name"][0], HOSTILE, table["name"][2]])
    model = found.model.without(found.table["name"][1], HOSTILE)
    model = model.with_sources(
        replace(found.model[found.table["name"][1]], name=HOSTILE), replace(found.model[HOSTILE], name="<b>")
    )
    return replace(found, table=table, model=model), data


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def test_the_report_in_a_browser(search, browser, tmp_path):
    found, data = search
    gl.Report(found, data, title=HOSTILE, notes={"<i>": HOSTILE}).write(tmp_path / "report.html")
    page, problems, requests = browser.new_page(viewport={"width": 390, "height": 700}), [], []
    page.on("console", problems.append)
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := (tmp_path / "report.html").as_uri())

    def names():
        return page.locator("tbody a").all_inner_texts()

    assert (page.title(), page.locator("script").count(), names()) == (HOSTILE, 1, list(found.table["name"]))
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True] * 5
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert all(text in page.locator("#inputs").inner_text() for text in ("<b>: Point", "Seed\n7", gl.__version__))
    for heading, key in (("Flux", "flux"), ("RA", "ra"), ("Name", "name")):
        for sign in (1, -1):
            page.get_by_role("button", name=heading).click()
            assert names() == list(found.table["name"][np.argsort(found.table[key])[::sign]])
    page.get_by_role("link", name=HOSTILE).click()
    card = page.locator("article:target")
    assert HOSTILE in card.inner_text() and f"{found.table['ts'][1]:.1f}" in card.inner_text()
    assert card.locator("svg").count() == 2 and -1 < card.bounding_box()["y"] < 100
    assert (problems, [one for one in requests if not one.startswith(("data:", address))]) == ([], [])


def test_every_plot_takes_an_axis(search, catalogue):
    for report in (gl.Report(*search), gl.Report(catalogue)):
        name = report.found.table["name"][1]
        for plot in (one for one in dir(report) if one.startswith("plot_")):
            figure, ax = pyplot.subplots()
            drawn = getattr(report, plot)(*[name] * (plot in ("plot_position", "plot_spectrum")), ax=ax)
            assert drawn.figure is figure and drawn.has_data()
            pyplot.close(figure)
    with pytest.raises(gl.InputError, match="Unknown found source"):
        report.plot_spectrum("none")


def test_the_whole_skys_model_holds_its_photons_and_its_spectra_its_fluxes(catalogue):
    assert catalogue.predicted.data.sum() == pytest.approx(catalogue.counts.data.sum(), rel=0.01)
    best = catalogue.table[0]
    points = catalogue.spectra[catalogue.spectra["name"] == best["name"]]
    fitted = points["e_ref"] ** 2 * catalogue.model[best["name"]].spectrum(points["e_ref"])
    np.testing.assert_array_less(np.abs(points["e2dnde"] - fitted), 3 * points["e2dnde_errp"])
    # The whole sky's prior costs about 14 for the position, and a few for the flux and the index.
    clear = catalogue.table[1:15]
    np.testing.assert_allclose(clear["ts"] / 2 - clear["log_bayes_factor"], 21, atol=4)


def test_a_cards_band_is_that_of_the_fit(search):
    found, data = search
    name = found.table["name"][0]
    spectrum = gl.sed(data, found.model, name)
    band = cards.fitted_band(found.table[0], spectrum.table, found.model.source(name).spectrum)
    for key in ("dnde", "dnde_err"):
        expected = np.exp(np.interp(np.log(band["e_ref"]), np.log(spectrum.band["e_ref"]), np.log(spectrum.band[key])))
        np.testing.assert_allclose(band[key], expected, rtol=0.02)


def test_a_report_of_nothing_and_of_other_data(search):
    data = search[1]
    empty = data.with_counts([0 * data.components[0].counts.data])
    nothing = gl.find_sources(empty, gl.Model([gl.Background()]))
    assert "No source passed" in gl.Report(nothing, empty).html()
    with pytest.raises(gl.InputError, match="not the data that were searched"):
        gl.Report(nothing, data)
    with pytest.raises(gl.InputError, match="with its dataset"):
        gl.Report(nothing)


def test_results_show_in_a_notebook_with_their_names_as_text(search):
    found, data = search
    for result in (found, found.model, gl.Report(found, data)):
        assert "&lt;script&gt;" in (shown := result._repr_html_()) and "<script>" not in shown
    assert "<table" in found._repr_html_() and "<img" in found.ts_map._repr_html_()


def test_regions_have_the_ellipse_the_right_way_round(search, tmp_path):
    from regions import Regions

    found, data = search
    table = found.table.copy()
    table["semi_major_95"][0], table["semi_minor_95"][0], table["position_angle"][0] = 0.3, 0.05, 30
    table["semi_major_95"][2], table["radius"][2] = math.inf, 0.2
    gl.write_regions(table, tmp_path / "sources.reg")
    point, ellipse, hostile, _, _, circle = Regions.parse((tmp_path / "sources.reg").read_text(encoding="utf-8"), "ds9")
    assert (point.meta["text"], hostile.meta["text"], circle.radius.value) == (table["name"][0], HOSTILE, 0.2)
    for angle, inside in {30: True, 210: True, 120: False, 150: False, 60: False}.items():
        place = point.center.directional_offset_by(angle * circle.radius.unit, 0.25 * circle.radius.unit)
        assert ellipse.contains(place, data.components[0].counts.wcs) == inside


def test_tables_for_other_tools(search, tmp_path):
    found = search[0]
    write_table(found.table, tmp_path / "sources.ecsv")
    reread = Table.read(tmp_path / "sources.ecsv")
    assert (reread["name"][1], reread["flux"].unit) == (HOSTILE, found.table["flux"].unit)
    assert (reread.meta["EMIN"], reread.meta["EMAX"]) == search[1].energy_range
    write_table(gl.to_4fgl(reread), tmp_path / "4fgl.fits")
    with fits.open(tmp_path / "4fgl.fits") as hdus:
        hdus.verify("exception")
    row, own = Table.read(tmp_path / "4fgl.fits")[0], found.table[0]
    law = gl.PowerLaw(density=row["PL_Flux_Density"], reference=row["Pivot_Energy"], index=row["PL_Index"])
    assert law.integral(*search[1].energy_range) == pytest.approx(own["flux"], rel=1e-6, abs=0)
    assert math.sqrt(row["Conf_68_SemiMajor"] * row["Conf_68_SemiMinor"]) == pytest.approx(own["r68"])
    reread["ts"] = 25
    assert gl.to_4fgl(reread)["Signif_Avg"][0] == pytest.approx(4.054, abs=1e-3)
    with pytest.raises(gl.InputError, match="no column 'name'"):
        gl.to_4fgl(Table({"a": [1]}))


def test_plain_data_are_strict_json(search):
    parsed = json.loads(json.dumps(plain(search[0]), allow_nan=False))
    assert [row["ts"] for row in parsed["table"]] == list(search[0].table["ts"])
    assert (parsed["table"][1]["name"], parsed["table"][0]["radius"], parsed["seed"]) == (HOSTILE, None, 7)
