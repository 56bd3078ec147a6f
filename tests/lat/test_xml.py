"""XML models, against the formulas of the Fermitools' manual."""

from pathlib import Path

import numpy as np
import pytest
from scipy.integrate import quad

import gammalike as gl
from gammalike.models.records import emitter_to_record
from tests import raw_files

POINT = """<spatialModel type="SkyDirFunction">
<parameter name="RA" value="83.7" scale="1" free="0" min="-360" max="360"/><parameter name="DEC" value="22.2" free="0"/>
</spatialModel>"""


def broken(e):
    return np.where(e < 2e3, (e / 2e3) ** -1.5, (e / 2e3) ** -2.7)


CUT = {"Prefactor": 3e-9, "Scale": 800, "Index2": 0.6}
BREAK = {"Index1": -1.5, "Index2": -2.7, "BreakValue": 2e3}
LIMITS = {"LowerLimit": 100, "UpperLimit": 1e5}
SPECTRA = {
    "PowerLaw": ({"Prefactor": 3e-9, "Index": -2.1, "Scale": 800}, lambda e: 3e-9 * (e / 800) ** -2.1),
    "PowerLaw2": ({"Integral": 1e-6, "Index": -1} | LIMITS, lambda e: 1e-6 / e / np.log(1e3)),
    "BrokenPowerLaw": ({"Prefactor": 3e-9} | BREAK, lambda e: 3e-9 * broken(e)),
    "BrokenPowerLaw2": (
        {"Integral": 1e-6} | BREAK | LIMITS,
        lambda e: 1e-6 * broken(e) / quad(broken, 100, 1e5, points=[2e3])[0],
    ),
    "SmoothBrokenPowerLaw": (
        {"Prefactor": 3e-9, "Scale": 800, "Beta": 0.3} | BREAK,
        lambda e: 3e-9 * (e / 800) ** -1.5 * (1 + (e / 2e3) ** 4) ** -0.3,
    ),
    "LogParabola": (
        {"norm": 3e-9, "alpha": 2.1, "beta": 0.2, "Eb": 800},
        lambda e: 3e-9 * (e / 800) ** (-2.1 - 0.2 * np.log(e / 800)),
    ),
    "ExpCutoff": (
        {"Prefactor": 3e-9, "Index": -1.5, "Scale": 800, "Ebreak": 2e3, "P1": 5e3, "P2": 0.3, "P3": 0.1},
        lambda e: (
            3e-9
            * (e / 800) ** -1.5
            * np.exp(-(e > 2e3).astype(float) * ((e - 2e3) / 5e3 + 0.3 * np.log(e / 2e3) + 0.1 * np.log(e / 2e3) ** 2))
        ),
    ),
    "PLSuperExpCutoff": (
        CUT | {"Index1": -1.5, "Cutoff": 3e3},
        lambda e: 3e-9 * (e / 800) ** -1.5 * np.exp(-((e / 3e3) ** 0.6)),
    ),
    "PLSuperExpCutoff2": (
        CUT | {"Index1": -1.5, "Expfactor": 0.01},
        lambda e: 3e-9 * (e / 800) ** -1.5 * np.exp(-0.01 * e**0.6),
    ),
    "PLSuperExpCutoff3": (
        CUT | {"IndexS": -1.5, "Expfactor2": 0.7},
        lambda e: 3e-9 * (e / 800) ** (-1.5 + 0.42) * np.exp(0.7 * (1 - (e / 800) ** 0.6)),
    ),
    "PLSuperExpCutoff4": (
        CUT | {"IndexS": -1.5, "ExpfactorS": 0.3},
        lambda e: 3e-9 * (e / 800) ** -1.0 * np.exp(0.3 / 0.36 * (1 - (e / 800) ** 0.6)),
    ),
    "BPLExpCutoff": (
        {"Prefactor": 3e-9, "Eabs": 1e3, "P1": 4e3} | BREAK,
        lambda e: 3e-9 * broken(e) * np.exp(-np.maximum(e - 1e3, 0) / 4e3),
    ),
    "BandFunction": (
        {"norm": 3e-9, "alpha": -1.2, "beta": -2.7, "Ep": 1.5e3, "Scale": 800},
        lambda e: 3e-9 * (np.minimum(e, 2250) / 800) ** 1.5 * np.exp(-np.minimum(e, 2250) / 1.5e3) * (e / 800) ** -2.7,
    ),
    "FileFunction": ({"Normalization": 2}, lambda e: 2e-9 * (e / 1e3) ** -2),
    "ConstantValue": ({"Value": 1e-11}, lambda e: 1e-11 + 0 * e),
    "Gaussian": (
        {"Prefactor": 1e-6, "Mean": 3e3, "Sigma": 900},
        lambda e: 1e-6 * np.exp(-(((e - 3e3) / 900) ** 2) / 2) / 900 / np.sqrt(2 * np.pi),
    ),
}


def parameters(values, free=1):
    return "".join(
        f'<parameter name="{k}" value="{v / -4}" scale="-4" min="-1e9" max="1e9" free="{free}"/>'
        for k, v in values.items()
    )


def source(name, kind, spatial=POINT, values=None, extra="", free=1):
    listed = parameters(values or SPECTRA[kind][0], free)
    spectrum = f'<spectrum type="{kind}" file="table.txt" {extra}>{listed}</spectrum>'
    return f'<source name="{name}" type="PointSource">{spectrum}{spatial}</source>'


def write(*sources):
    Path("table.txt").write_bytes(b"\xef\xbb\xbf# MeV, dN/dE\r\n10\t1e-5\r\n1e6  1e-15\r\n\r\n")
    Path("model.xml").write_text(f"<source_library>{''.join(sources)}</source_library>", encoding="utf-8")


def assert_same(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first.keys() - {"min", "max"} if first.get("free") is False else first:
            assert_same(first[key], second[key])
    else:
        assert first == (pytest.approx(second, rel=1e-12, abs=0) if isinstance(first, float) else second)


def assert_survives(model, folder):
    gl.write_xml(model, folder / "again.xml", overwrite=True)
    for one, other in zip(model, gl.read_xml(folder / "again.xml"), strict=True):
        assert_same(emitter_to_record(one), emitter_to_record(other))


def assert_derivatives(spectrum, energies):
    values = np.array([one.value for one in spectrum.parameters.values()][1:])
    for slope, step in zip(spectrum.form(energies, values)[1], np.diag(1e-6 * values), strict=True):
        change = np.log(spectrum.form(energies, values + step)[0] / spectrum.form(energies, values - step)[0])
        assert slope * 2 * step.sum() == pytest.approx(change, rel=1e-4, abs=1e-12)


@pytest.mark.parametrize("kind", SPECTRA)
def test_each_spectrum_has_its_formula_and_derivatives_and_survives(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(source("a &lt;b&gt; é/c", kind))
    model, energies = gl.read_xml("model.xml"), np.array([150, 803, 1900, 2500, 9e3])
    spectrum = model["a <b> é/c"].spectrum
    assert spectrum(energies) == pytest.approx(SPECTRA[kind][1](energies), rel=1e-7, abs=0)
    assert_derivatives(spectrum, energies)
    assert_survives(model, tmp_path)
    model.write("model.fits")
    assert_same(*(emitter_to_record(one.sources[0]) for one in (model, gl.read("model.fits"))))


def test_an_absorbed_spectrum_in_the_model_editor_s_namespace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = SPECTRA["PowerLaw2"][0] | {"tau_norm": 0.8, "redshift": 0.5031, "ebl_model": 14}
    write(source("s", "EblAtten::PowerLaw2", values=values))
    text = Path("model.xml").read_text().replace("<source_library", '<source_library xmlns="urn:sources"')
    Path("model.xml").write_text(text)
    model, energies = gl.read_xml("model.xml"), np.array([1e5, 5.01187e5])
    spectrum = model["s"].spectrum
    # The Fermitools' table of this model, at a redshift of 0.5.
    assert -np.log(spectrum(energies) / SPECTRA["PowerLaw2"][1](energies)) / 0.8 == pytest.approx(
        [0.334, 4.11], rel=0.02
    )
    assert_derivatives(spectrum, energies)
    assert_survives(model, tmp_path)


def test_every_spatial_type_is_predicted_and_survives(raw):
    grid = gl.WcsGrid.around((83, 22), 30, 0.02)
    gl.SkyMap(np.full(grid.shape, 3 / grid.solid_angles.sum()), grid).write("template.fits")
    disk = POINT.replace("SkyDirFunction", "RadialDisk").replace(
        "</sp", '<parameter name="Radius" value="0.3" scale="9" free="1" min="0.1" max="1"/></sp'
    )
    power = {"Prefactor": raw_files.ISOTROPIC, "Index": -2.5, "Scale": 1e3}
    write(
        source("disk", "LogParabola", disk),
        source("blob", "Gaussian", disk.replace("RadialDisk", "RadialGaussian").replace("Radius", "Sigma")),
        source(
            "map",
            "PowerLaw",
            f'<spatialModel type="SpatialMap" file="template.fits">{parameters({"Prefactor": 2}, 0)}</spatialModel>',
        ),
        source(
            "ridge",
            "ConstantValue",
            f'<spatialModel type="MapCubeFunction" file="cube.fits">{parameters({"Normalization": 3}, 0)}'
            "</spatialModel>",
            {"Value": 0.5},
        ),
        source(
            "even",
            "PowerLaw",
            f'<spatialModel type="ConstantValue">{parameters({"Value": 2}, 0)}</spatialModel>',
            power,
            'apply_edisp="false"',
        ),
    )
    (data, model), (usual, its_model) = gl.load("config.yaml", model="model.xml"), gl.load("config.yaml")
    assert model.names == ["ridge", "even", "disk", "blob", "map"] and model["disk"].shape.radius.value == 0.3
    assert model["map"].spectrum.density.value == pytest.approx(6 * 3e-9, rel=1e-6, abs=0)
    for name, same, factor in (("ridge", "galdiff", 1.5), ("even", "isodiff", 2)):
        found, expected = (
            gl.predict(d, gl.Model([m[n]]))[0].data for d, m, n in ((data, model, name), (usual, its_model, same))
        )
        assert np.allclose(found, factor * expected, rtol=1e-3, atol=0)
    assert_survives(gl.read_xml("model.xml"), raw)
    assert len(gl.fit(data, model.frozen().freed("map.density", "blob.flux")).table) == 3


def test_a_search_s_model_comes_back_through_xml(raw):
    data, model = gl.load("config.yaml")
    found = gl.find_sources(data, model.without("target"), significance=False)
    gl.write_xml(found.model, "found.xml")
    again = gl.load("config.yaml", model="found.xml")
    assert gl.fit(again[0], again[1].frozen()).log_likelihood == pytest.approx(found.log_likelihood, abs=1e-4)
    assert again[1].sources[0].searched == found.model.sources[0].searched


@pytest.mark.parametrize(
    "name", ["formats/large-model.xml", "nova/reference/srcmdl_00.xml", "nova/reference/fit1_00.xml"]
)
def test_real_models_survive(real_data, name, tmp_path):
    model = gl.read_xml(real_data / name)
    assert len(model) == (real_data / name).read_text().count("<source ") and len(model.backgrounds) == 2
    assert_survives(model, tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('value="-200.0"', 'value="nan"', "source 's': the value of Scale must be a number"),
        ('value="-7.5e-10"', 'value="7.5e-10"', "source 's': density is -3e-09, outside its limits"),
        (
            'value="0.525" scale="-4" min="-1e9"',
            'value="0.525" scale="-4" min="1"',
            "Index is 0.525, outside its limits",
        ),
        ('"PowerLaw"', '"PowerLow"', "Did you mean 'PowerLaw'"),
        ('"Index"', '"Indx"', "Did you mean 'Index'"),
        ('"SkyDirFunction"', '"SkyDirFunction" apply_psf="false"', "apply_psf"),
        (POINT, "", "needs one <spatialModel>"),
        ("</source_library>", "", "cannot be read as an XML model.*line 3"),
        ("source_library", "html", "holds <html>"),
        ("<source_library>", '<!DOCTYPE a [<!ENTITY b "c">]><source_library>', "cannot be read as an XML model"),
    ],
)
def test_bad_models(old, new, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(source("s", "PowerLaw"))
    text = Path("model.xml").read_text()
    assert old in text
    Path("model.xml").write_text(text.replace(old, new))
    with pytest.raises(gl.InputError, match=f"model.xml.*{message}"):
        gl.read_xml("model.xml")
