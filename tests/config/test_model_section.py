"""How a configuration's sources and diffuse emission are found, merged and shared between components."""

import re
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import gammalike as gl
from gammalike.lat.catalogues import Catalogue
from gammalike.models.sources import Diffuse
from tests import raw_files
from tests.configs import BARE, load, write_config
from tests.other_tools import roi_model

TYPES = [{"selection": {"evtype": 1}}, {"selection": {"evtype": 2}}]


def write_catalogue(path, rows, extended=None, **meta):
    """Rows of name, association, dec and index, all at the field's ra."""
    table = Table(rows=rows, names=["Source_Name", "ASSOC1", "DEJ2000", "Spectral_Index"], meta=meta)
    for name, value in {
        "RAJ2000": 83.6,
        "SpectrumType": "PowerLaw",
        "Pivot_Energy": 1e3,
        "Flux_Density": 1e-12,
    }.items():
        table[name] = value
    more = [fits.BinTableHDU(Table(extended), name="ExtendedSources")] if extended else []
    fits.HDUList([fits.PrimaryHDU(), fits.table_to_hdu(table), *more]).writeto(path)


@pytest.fixture
def catalogues(raw):
    write_catalogue("old.fits", [("A", "3C 1", 22.5, 2.1), ("B", "", 23.5, 2.1), ("C", "", 25.0, 2.1)])
    write_catalogue("new.fits", [("A2", "3C 1", 22.5, 2.9), ("B", "", 23.5, 2.9)])


def indices(**model):
    sources = load(model=BARE | {"sources": []} | model)[1].sources
    return {source.name: round(source.spectrum.typical_index, 1) for source in sources}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"A2": 2.9, "B": 2.9, "C": 2.1}),
        ({"merge_sources": False}, {"A": 2.1, "B": 2.1, "C": 2.1}),
        ({"assoc_xmatch_columns": ["3FGL_Name"]}, {"A": 2.1, "A2": 2.9, "B": 2.9, "C": 2.1}),
        ({"src_radius_roi": 2}, {"A2": 2.9, "B": 2.9}),
        ({"src_radius_roi": 2, "src_roiwidth": 2}, {"A2": 2.9}),
        ({"src_roiwidth": 20, "src_radius": 1}, {"A2": 2.9}),
        ({"merge_sources": False, "sources": [{"name": "b", "Index": 3.3}]}, {"A": 2.1, "b": 3.3, "C": 2.1}),
    ],
)
def test_catalogues_are_cut_and_merged(catalogues, keys, expected):
    assert indices(catalogs=["old.fits", "new.fits"], **keys) == expected


def test_an_entry_without_a_position_has_the_catalogue_s_or_else_the_centre(catalogues):
    entries = [{"name": name, "SpectrumType": "PowerLaw"} for name in ("3C 1", "C", "new")]
    model = load(
        selection={"target": "3C 1"}, model=BARE | {"catalogs": "old.fits", "src_radius": 2, "sources": entries}
    )[1]
    assert {one.name: round(one.shape.dec.value, 6) for one in model} == {"3C 1": 22.5, "C": 25, "new": 22.5, "B": 23.5}
    assert model["3C 1"].spectrum.index.value == 2


def photons_of(name, data, model):
    return np.array([cube.data.sum() for cube in gl.predict(data, gl.Model([model[name]]))])


def test_a_source_that_one_component_lists_is_predicted_and_fitted_in_that_one(raw):
    extra = {"name": "extra", "ra": 84.5, "dec": 21.5, "Prefactor": 1e-9}
    data, model = load(components=[TYPES[0], TYPES[1] | {"model": {"sources": [extra]}}])
    assert list(photons_of("target", data, model) > 0) == [True, False]
    assert list(photons_of("extra", data, model) > 0) == [False, True]
    alone, its_model = load(components=TYPES[:1])
    held = ("galdiff", "isodiff")
    assert gl.fit(data, model.frozen(*held, "extra"), systematics=False).values["target.density"] == pytest.approx(
        gl.fit(alone, its_model.frozen(*held), systematics=False).values["target.density"], rel=2e-3, abs=0
    )
    data.write("data.fits")
    assert gl.read("data.fits").components[1].exposure_scales == {"target": 0}


def test_an_xml_model_in_place_of_the_sources_keeps_each_to_its_components(raw):
    path = write_config(model=BARE, components=[TYPES[0], TYPES[1] | {"model": {"sources": []}}])
    gl.write_xml(gl.load(path)[1], "fitted.xml")
    assert list(photons_of("target", *gl.load(path, model="fitted.xml")) > 0) == [True, False]


def test_src_expscale_takes_the_place_of_expscale(raw):
    plain, scaled = load(), load(gtlike={"expscale": 0.5, "src_expscale": {"target": 0.8, "isodiff": 2}})
    for name, factor in {"target": 0.8, "isodiff": 2, "galdiff": 0.5}.items():
        assert photons_of(name, *scaled) == pytest.approx(factor * photons_of(name, *plain), rel=1e-5)
    plain[0].write("data.fits")
    Path("saved.yaml").write_text("data: {dataset: data.fits}\ngtlike: {expscale: 0.5}")
    halved = photons_of("target", gl.load("saved.yaml")[0], plain[1])
    assert halved == pytest.approx(photons_of("target", *plain) / 2, rel=1e-5)


def test_gtlike_s_keys_find_a_saved_source_as_they_do_a_listed_one(raw):
    plain = load(model=BARE)
    plain[1].write("model.fits")
    saved = BARE | {"saved": "model.fits", "sources": []}
    halved = load(model=saved, gtlike={"src_expscale": {"Target": 0.5}})
    assert photons_of("target", *halved) == pytest.approx(photons_of("target", *plain) / 2, rel=1e-5)
    with pytest.raises(gl.InputError, match="names the source 'target'"):
        load(model=saved, gtlike={"edisp_disable": "target"})


def test_an_empty_section_in_a_component_changes_nothing_and_commas_make_a_list(raw):
    components = [TYPES[0] | {"model": None}, TYPES[1] | {"gtlike": {"edisp_disable": "isodiff,galdiff"}}]
    data, model = load(components=components)
    assert model.names == ["galdiff", "isodiff", "target"]
    first, second = photons_of("galdiff", data, model)
    assert abs(first / second - 1) > 0.002


def files(**model):
    return {one.name: Path(one.diffuse.cube or "").name for one in load(model=model)[1].backgrounds}


def write_cube_model(path, name, file):
    raw_files.write_cube(file, step=10.0)
    gl.write_xml(gl.Model([gl.Background(name, norm=3.0, diffuse=Diffuse(file))]), path)


def test_a_name_never_changes_which_file_is_used(raw):
    write_cube_model("halo.xml", "Galactic_halo", "gll_iem_halo.fits")
    expected = {"Galactic_halo": "gll_iem_halo.fits", "galdiff": "cube.fits", "isodiff": ""}
    assert files(diffuse=[{"name": "Galactic_halo", "file": "gll_iem_halo.fits"}]) == expected
    assert files(diffuse_xml="halo.xml") == files(catalogs="halo.xml") == expected
    entry = {"name": "Galactic_halo", "SpatialModel": "MapCubeFunction", "Spatial_Filename": "gll_iem_halo.fits"}
    assert files(sources=[entry]) == expected


def test_another_file_of_the_same_name_is_kept_if_its_path_leads_to_it(raw, monkeypatch):
    Path("halo").mkdir()
    write_cube_model("halo.xml", "halo", "halo/cube.fits")
    Path("halo.xml").write_text(re.sub('file="[^"]*"', 'file="$(HALO)/cube.fits"', Path("halo.xml").read_text()))
    assert list(files(diffuse_xml="halo.xml", isodiff=[])) == ["halo"]
    monkeypatch.setenv("HALO", str(raw / "halo"))
    assert list(files(diffuse_xml="halo.xml", isodiff=[])) == ["halo", "galdiff"]


@pytest.mark.parametrize(("name", "file"), [("galdiff", "other.fits"), ("ridge", "gll_iem_v07.fits")])
def test_a_whole_model_s_galactic_emission_keeps_its_parameters_and_takes_the_key_s_file(raw, name, file):
    write_cube_model("whole.xml", name, file)
    model = load(model={"catalogs": "whole.xml", "isodiff": []}, gtlike={"edisp_disable": ["galdiff", "absent"]})[1]
    (only,) = model.backgrounds
    assert (only.name, only.norm.value, Path(only.diffuse.cube).name) == (name, 3, "cube.fits")
    assert not only.diffuse.dispersed


def test_a_galdiff_entry_has_its_name_and_parameters(raw):
    given = {"Prefactor": {"value": 1.2, "min": 1, "max": 2, "free": False}, "Index": {"value": 0.1, "scale": -1}}
    ridge = load(model={"galdiff": [{"name": "ridge", "file": "cube.fits", "spectral_pars": given}]})[1]["ridge"]
    found = [(one.value, one.free, one.limits) for one in (ridge.norm, ridge.tilt)]
    assert found == [(1.2, False, (1, 2)), (0.1, True, (-1, 1))]


@pytest.mark.filterwarnings("ignore")
def test_a_table_from_fermipy_s_write_roi_is_read_as_written(raw):
    grid = gl.WcsGrid.around((83, 22), 20, 0.05)
    gl.SkyMap(np.full(grid.shape, 1 / grid.solid_angles.sum()), grid).write("blob.fits")
    entries = [
        {"name": "cut", "SpectrumType": "PLSuperExpCutoff", "Prefactor": 3e-11, "Cutoff": 900.0, "Index2": 0.7},
        {"name": "disk", "SpatialModel": "RadialDisk", "SpatialWidth": 0.4, "SpectrumType": "PLSuperExpCutoff4"},
        {"name": "halo", "SpatialModel": "RadialGaussian", "SpatialWidth": 0.4, "SpectrumType": "PowerLaw2"},
        {"name": "map", "SpatialModel": "SpatialMap", "Spatial_Filename": "blob.fits"},
    ]
    entries = [entry | {"ra": 83.0, "dec": 22.0} for entry in entries]
    roi_model.ROIModel({"sources": entries}).create_table().write("fit.fits")
    written, read = (
        load(model=BARE | {"sources": entries})[1],
        load(model=BARE | {"sources": [], "catalogs": "fit.fits"})[1],
    )
    for source in written:
        other = read[source.name]
        assert type(other.shape) is type(source.shape)
        values = [[one.value for one in each.parameters.values()] for each in (source, other)]
        assert values[1] == pytest.approx(values[0], rel=1e-4, abs=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("more", [{}, {"spatial_pars": {"Prefactor": {"value": 2.0, "scale": 1.0}}}])
def test_the_scale_of_an_entry_s_template_counts_as_in_the_xml_that_fermipy_makes_of_it(raw, more):
    grid = gl.WcsGrid.around((83, 22), 20, 0.05)
    gl.SkyMap(np.full(grid.shape, 3 / grid.solid_angles.sum()), grid).write("blob.fits")
    entry = {"name": "map", "ra": 83.0, "dec": 22.0, "SpatialModel": "SpatialMap", "Spatial_Filename": "blob.fits"}
    roi_model.ROIModel({"sources": [entry | more]}).write_xml("fermipy.xml")
    own, expected = load(model=BARE | {"sources": [entry | more]})[1], gl.read_xml("fermipy.xml")
    assert own["map"].spectrum(1e3) == pytest.approx(expected["map"].spectrum(1e3), rel=1e-9, abs=0)


def test_a_catalogue_takes_its_templates_from_its_own_archive(raw, monkeypatch):
    monkeypatch.setenv("GAMMALIKE_DATA", "public")
    extended = {"Source_Name": ["LMC"], "Model_Form": ["Disk"], "Spatial_Filename": ["$LATEXTDIR/Templates/LMC.fits"]}
    write_catalogue("mine.fit", [("LMC", "", 22.0, 2.0)], extended, **{"CDS-NAME": "3FGL"})
    with pytest.raises(gl.InputError, match=r"gammalike fetch catalogs/Extended_archive_v15/Templates/LMC.fits$"):
        Catalogue("mine.fit").source(0)
    gl.SkyMap(np.ones((4, 4)), gl.WcsGrid.around((83, 22), 4, 0.1)).write(
        "public/catalogs/Extended_archive_v15/Templates/LMC.fits"
    )
    assert isinstance(Catalogue("mine.fit").source(0).shape, gl.Template)


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        ({"catalogs": "gll_psc_v14.fit"}, "gammalike fetch catalogs/gll_psc_v14.fit$"),
        ({"catalogs": "FL8Y"}, "gammalike fetch catalogs/gll_psc_8year_v5.fit$"),
        ({"catalogs": "/elsewhere/gll_psc_v22.fit"}, "write 4FGL-DR1"),
        ({"catalogs": "gll_psc_v31.fit"}, "write 4FGL-DR3"),
        ({"catalogs": "gll_psc_v32.fit"}, "write 4FGL-DR4"),
        ({"galdiff": "$NOT_SET/gll_iem_v06.fits"}, "gll_iem_v07.fits, in its place"),
        ({"isodiff": "iso_P8R3_SOURCE_V2_v1.txt"}, "gammalike fetch diffuse/iso_P8R3_SOURCE_V2_v1.txt$"),
    ],
)
def test_an_older_public_file_can_be_fetched_or_has_a_stand_in(raw, model, remedy):
    with pytest.raises(gl.InputError, match=remedy):
        load(model=model)


def test_an_absorbed_spectrum_is_fitted_and_survives(raw):
    entry = {"name": "s", "ra": 83.7, "dec": 22.2, "SpectrumType": "EblAtten::PowerLaw", "Prefactor": 1e-8}
    data, model = load(model={"sources": [entry | {"redshift": 2, "ebl_model": 4}]})
    energies = np.array([1e3, 1e4, 1e5])
    # The table of Franceschini et al. begins at 20 GeV.
    depths = -np.log(model["s"].spectrum(energies) / (1e-8 * (energies / 1e3) ** -2))
    assert depths[:2] == pytest.approx(0, abs=1e-12) and 2 < depths[2] < 4
    best = gl.fit(data, model.frozen("galdiff", "isodiff"))
    assert abs(best.values["s.density"] - 2e-8) < 3 * best.errors["s.density"]
    best.write("fit.fits")
    assert np.array_equal(gl.read("fit.fits").model["s"].spectrum(energies), best.model["s"].spectrum(energies))
    for keys, message in [({"redshift": 3, "ebl_model": 4}, "redshift is 3"), ({"redshift": 1}, r"4 \(franceschini\)")]:
        with pytest.raises(gl.InputError, match=message):
            load(model={"sources": [entry | keys]})
