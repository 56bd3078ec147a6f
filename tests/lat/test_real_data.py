"""Against the Fermitools' own products, and the catalogues' own fluxes."""

from pathlib import Path

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table

import gammalike as gl
from gammalike.lat.catalogues import Catalogue
from gammalike.lat.irfs import Response
from gammalike.lat.livetime import read_livetime_cube
from gammalike.lat.products import read_exposure


@pytest.fixture(scope="module")
def nova(real_data):
    return gl.load(real_data / "nova/config.yaml", model=real_data / "nova/reference/fit1_00.xml")


def configure(folder, text):
    (folder / "config.yaml").write_text(text)
    return gl.load(folder / "config.yaml")


def test_the_nova_s_counts_and_exposure_are_the_fermitools(real_data, nova):
    for number, component in enumerate(nova[0].components):
        assert np.array_equal(component.counts.data, fits.getdata(real_data / f"nova/reference/ccube_0{number}.fits"))
        reference, own = read_exposure(real_data / f"nova/reference/bexpmap_roi_0{number}.fits"), component.exposure
        planes = [np.abs(own.energies / energy - 1).argmin() for energy in reference.energies]
        # The Fermitools' equatorial frame is FK5, whose axes are 0.03″ from those of ICRS.
        place = reference.grid.coordinates.fk5.cartesian.xyz.value.reshape(3, -1).T
        found = own.at(own.grid.centres[own.grid.locate(place)])[planes]
        assert np.allclose(found, reference.values.reshape(25, -1), rtol=1e-4)


def test_the_nova_s_fit_and_position(nova):
    best = gl.fit(*nova)
    row = best.table[best.table["name"] == "NHer2021"][0]
    assert row["npred"] == pytest.approx(29.3, rel=0.03) and row["ts"] == pytest.approx(11.6, abs=0.5)
    assert best.log_likelihood == pytest.approx(-5011.6, abs=1)
    where = gl.localize(nova[0], best.model, "NHer2021")
    assert where.position.separation(SkyCoord(284.198, 16.733, unit="deg")).deg < 0.06
    assert where.r95.deg == pytest.approx(0.405, rel=0.1)


def test_a_fermipy_configuration_runs_in_its_own_layout(real_data, nova, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/PH00.fits").symlink_to(real_data / "nova/photons.fits")
    (tmp_path / "data/SC00.fits").symlink_to(real_data / "nova/spacecraft.fits")
    (tmp_path / "data/events.txt").write_text("PH00.fits\n")
    text = (real_data / "nova/reference/fermipy-config.yaml").read_text()
    data, model = configure(tmp_path, text.replace("gll_iem_v07.fits", "gll_iem_v07_coarse.fits"))
    assert all(
        np.array_equal(a.counts.data, b.counts.data) for a, b in zip(data.components, nova[0].components, strict=True)
    )
    assert isinstance(model["4FGL J1923.2+1408e"].shape, gl.Template) and len(model.sources) > 44
    found = gl.find_sources(data, model.without("NHer2021"), min_ts=12, significance=False)
    assert any(
        found.model[name].position.separation(model["NHer2021"].position).deg < 0.5 for name in found.table["name"]
    )


def galactic_centre(real_data, folder, npix, model):
    source = real_data / "galactic-centre"
    return configure(
        folder,
        f"data: {{evfile: {source}/events.fits.gz, exposure: {source}/exposure.fits.gz, psf: {source}/psf.fits.gz}}\n"
        f"binning: {{coordsys: GAL, proj: CAR, binsz: 0.05, npix: {npix}, enumbins: 11}}\n"
        f"selection: {{glon: 0, glat: 0, emin: 1e4, emax: 5e5}}\nmodel: {model}",
    )


def test_half_a_pixel_does_not_change_the_list(real_data, tmp_path):
    source, tables = real_data / "galactic-centre", []
    for shift in (0, 0.05):
        data, model = configure(
            tmp_path,
            f"data: {{evfile: {source}/events.fits.gz, exposure: {source}/exposure.fits.gz, "
            f"psf: {source}/psf.fits.gz}}\n"
            f"binning: {{coordsys: GAL, proj: CAR, binsz: 0.1, roiwidth: 3, enumbins: 11}}\n"
            f"selection: {{glon: {shift}, glat: {shift}, emin: 1e4, emax: 5e5}}\n"
            f"model: {{galdiff: {source}/gll_iem_v06_cutout.fits.gz}}",
        )
        tables.append(gl.find_sources(data, model, significance=False).table)
    first, second = tables
    assert len(first) == len(second) >= 2
    for key in ("ra", "dec"):
        assert (np.abs(first[key] - second[key]) < first["r95"]).all()
    np.testing.assert_array_equal(np.isnan(first["radius"]), np.isnan(second["radius"]))


def test_the_galactic_centre_s_photons_and_diffuse_model(real_data, tmp_path):
    folder = real_data / "galactic-centre"
    whole = galactic_centre(real_data, tmp_path, [400, 200], "{galdiff: []}")[0].components[0]
    assert np.abs(whole.counts.data - fits.getdata(folder / "counts.fits.gz")).sum() <= 2 * 12
    inner = galactic_centre(real_data, tmp_path, [200, 80], f"{{galdiff: {folder}/gll_iem_v06_cutout.fits.gz}}")[
        0
    ].components[0]
    reference = fits.getdata(folder / "background-galactic.fits.gz")[:, 60:140, 100:300]
    assert inner.backgrounds["galdiff"].data.sum() == pytest.approx(reference.sum(), rel=0.04)
    assert (
        np.corrcoef(inner.backgrounds["galdiff"].data.sum(axis=0).ravel(), reference.sum(axis=0).ravel())[0, 1] > 0.99
    )


def test_catalogue_sources_are_freed_by_their_expected_ts_and_found_ones_associated(real_data, tmp_path):
    background = real_data / "galactic-centre/background.fits.gz"
    data, model = galactic_centre(
        real_data,
        tmp_path,
        [400, 200],
        f"{{background: {background}, catalogs: 3FHL, sources: {{name: 3fhl J1748.0-2446, free: []}}}}",
    )
    free = set(model.free_parameters)
    assert {"3FHL J1745.6-2900.density", "3FHL J1745.6-2900.index", "3FHL J1811.2-2800.density"} <= free
    assert not {"3FHL J1811.2-2800.index", "3FHL J1748.0-2446.density"} & free
    removed = ["3FHL J1809.8-2332", "3FHL J1732.6-3131", "3FHL J1748.0-2446"]
    found = gl.find_sources(data, model.without(*removed), min_ts=45, significance=False, systematics=False)
    assert list(found.table["counterpart"]) == removed
    assert gl.associate(found.table, "4FGL-DR4")["counterpart"][0] == "4FGL J1809.8-2332"
    found.table["dec"] += 0.15
    assert not any(gl.associate(found.table, "3FHL")["counterpart"])


@pytest.mark.parametrize(
    ("name", "column", "energies"),
    [
        ("3FGL", "Flux1000", (1e3, 1e5)),
        ("4FGL-DR3", "Flux1000", (1e3, 1e5)),
        ("4FGL-DR4", "Flux1000", (1e3, 1e5)),
        ("3FHL", "Flux", (1e4, 1e6)),
        ("2FHL", "Flux50", (5e4, 2e6)),
    ],
)
def test_catalogue_spectra_give_the_catalogue_s_fluxes(real_data, name, column, energies):
    catalogue = Catalogue(name)
    spectra = [catalogue.spectrum(row) for row in range(len(catalogue.names))]
    ratios = np.array([spectrum.integral(*energies) for spectrum in spectra]) / fits.getdata(catalogue.path, 1)[column]
    for kind in {type(spectrum) for spectrum in spectra}:
        own = ratios[[type(spectrum) is kind for spectrum in spectra]]
        assert np.median(own) == pytest.approx(1, abs=0.004) and np.mean(np.abs(own - 1) < 0.02) > 0.97


def test_the_cutoffs_of_earlier_releases_and_a_missing_column(real_data, tmp_path):
    newest = Catalogue("4FGL-DR4")
    row, table = newest.find("psr j0835-4510"), Table.read(newest.path, hdu=1, unit_parse_strict="silent")
    old = table[
        "Source_Name", "RAJ2000", "DEJ2000", "SpectrumType", "Pivot_Energy", "PLEC_Flux_Density", "PLEC_Exp_Index"
    ][[row]]
    curvature, sharpness = table["PLEC_ExpfactorS"][row], table["PLEC_Exp_Index"][row]
    old["PLEC_Index"], old.meta = table["PLEC_IndexS"][row] - curvature / sharpness, {}
    for column in old.itercols():
        column.unit = None
    old.write(tmp_path / "broken.fits")
    with pytest.raises(gl.InputError, match="no column PLEC_Expfactor"):
        Catalogue(tmp_path / "broken.fits").source(0)
    old["PLEC_Expfactor"] = curvature / sharpness**2 / old["Pivot_Energy"] ** sharpness
    old.write(tmp_path / "old.fits")
    energies = np.geomspace(100, 1e4, 5)
    assert Catalogue(tmp_path / "old.fits").source(0).spectrum(energies) == pytest.approx(
        newest.spectrum(row)(energies), rel=1e-4, abs=0
    )


def test_a_gtltcube_file_gives_the_exposure_of_its_pointing(real_data):
    livetime = read_livetime_cube(real_data / "formats/ltcube.fits.gz", 0, 0, 180)
    exposure = Response("P8R3_SOURCE_V3", ["FRONT", "BACK"], np.array([1e4, 2e4])).exposure(livetime)
    # 20 s, most of it live, with about 0.9 m² on axis.
    assert exposure.values[np.abs(exposure.energies - 1e4).argmin()].max() == pytest.approx(
        9000 * livetime.seconds[..., 0].sum(axis=1).max(), rel=0.1
    )


def test_a_gtdrm_matrix_is_read_and_resembles_our_own(real_data, tmp_path):
    folder = real_data / "crab-sparse"
    files = ", ".join(f"{name}: {folder}/{name}.fits" for name in ("counts", "exposure", "psf", "drm", "weights"))
    (component,) = configure(tmp_path, f"data: {{{files}}}")[0].components
    first = int(np.abs(component.dispersion.true_edges / component.energy_edges[0] - 1).argmin())
    matrix = np.array(list(fits.getdata(folder / "drm.fits", "DRM")["MATRIX"]))
    assert np.array_equal(component.dispersion.matrix[first : first + 4], matrix)

    livetime = read_livetime_cube(real_data / "formats/ltcube.fits.gz", 0, 0, 180)
    survey = livetime._replace(seconds=np.broadcast_to(livetime.seconds.mean(axis=0), livetime.seconds.shape))
    own = Response("P8R3_SOURCEVETO_V3", ["PSF0"], component.energy_edges).dispersion(survey, np.array([1.0, 0, 0]))
    centres, wanted = (np.log(edges[1:] * edges[:-1]) / 2 for edges in (own.true_edges, component.energy_edges))
    assert np.abs(np.array([np.interp(wanted, centres, column) for column in own.matrix.T]).T - matrix).max() < 0.04


def test_the_example_configurations_that_fetch_writes(real_data, nova, tmp_path):
    for name in ("nova", "galactic-centre"):
        text = (Path(gl.__file__).parent / f"lat/examples/{name}.yaml").read_text()
        for file in (real_data / name).glob("*.fits*"):
            text = text.replace(f": {file.name}", f": {file}")
        own, given = configure(tmp_path, text), gl.load(real_data / name / "config.yaml")
        first, second = (gl.fit(*one, systematics=False).log_likelihood for one in (own, given))
        assert first == pytest.approx(second, abs=1e-3)


def test_a_source_under_an_associated_name_replaces_the_catalogue_s(real_data, tmp_path, caplog):
    def names(name):
        background = real_data / "galactic-centre/background.fits.gz"
        entry = f"{{name: {name}, ra: 267.0, dec: -24.78}}"
        return galactic_centre(
            real_data, tmp_path, [400, 200], f"{{background: {background}, catalogs: 3FHL, sources: {entry}}}"
        )[1].names

    assert "3FHL J1748.0-2446" not in names("Terzan 5") and not caplog.text
    assert "3FHL J1748.0-2446" in names("mine") and "share their photons" in caplog.text


def test_an_exposure_of_another_event_type_is_refused(real_data, tmp_path):
    def text(number):
        files = (
            real_data / f"nova/reference/{name}.fits"
            for name in ("ccube_01", f"bexpmap_roi_0{number}", "../spacecraft")
        )
        return (
            "data: {{counts: {}, exposure: {}, scfile: {}}}\nmodel: {{isodiff: iso_P8R3_SOURCE_V3_PSF1_v1.txt}}".format(
                *files
            )
        )

    configure(tmp_path, text(1))
    with pytest.raises(gl.InputError, match=r"made for evtype 32, but .* evtype 8"):
        configure(tmp_path, text(3))


def test_a_saved_model_leaves_each_event_type_its_isotropic_spectrum(real_data, tmp_path):
    folder = real_data / "nova"
    text = f"data: {{evfile: {folder}/photons.fits, scfile: {folder}/spacecraft.fits}}"
    text += """
binning: {roiwidth: 3, binsz: 0.5}
selection: {emin: 1000, emax: 1e4, zmax: 90}
components: [{selection: {evtype: 4}}, {selection: {evtype: 32}}]
model: {galdiff: []"""
    data, model = configure(tmp_path, text + "}")
    model.write(tmp_path / "saved.fits")
    gl.write_xml(model, tmp_path / "saved.xml")
    for key in ("saved: saved.fits", "catalogs: saved.xml"):
        for one, other in zip(data.components, configure(tmp_path, f"{text}, {key}}}")[0].components, strict=True):
            assert np.allclose(one.backgrounds["isodiff"].data, other.backgrounds["isodiff"].data, atol=0)
