import numpy as np
import pytest

import gammalike as gl
from tests.products import CONFIG


def load(folder, text, encoding="utf-8"):
    (folder / "config.yaml").write_bytes(text.encode(encoding))
    return gl.load(folder / "config.yaml")


def with_source(entry):
    return CONFIG[: CONFIG.index("    - {")] + f"    - {{name: s, {entry}}}\n"


SAME = {
    "1e-11": CONFIG.replace("1.0e-11", "1e-11"),
    "quoted number": CONFIG.replace("1.0e-11", "'1e-11'"),
    "CRLF": CONFIG.replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + CONFIG,
    "repeated keys": CONFIG.replace("  psf: psf.fits\n", "  psf: psf.fits\n" * 2) + CONFIG[CONFIG.index("model:") :],
    "a list of one": CONFIG.replace("background.fits", "[background.fits]"),
    "variables": CONFIG.replace("counts.fits", "$HERE/counts.fits").replace("psf.fits", "$(HERE)/psf.fits"),
    "long form": CONFIG.replace("1.0e-11", "{value: 1, scale: 1e-11}").replace(
        "Index: 2.0", "Index: {value: -2, scale: 1}"
    ),
    "fermipy keys with no effect": CONFIG
    + "selection: {roicut: no, zmax: 90, emin: 5000, tmin: null}\nplotting: {format: png}\nfileio: {scratchdir: /x}\n"
    + "optimizer: {optimizer: NEWMINUIT}\ngtlike: {edisp: False, irfs: P8R3_SOURCE_V3}\ncomponents:\n",
}


@pytest.mark.parametrize("variant", [*SAME, "UTF-16"])
def test_files_as_people_write_them_give_the_same_result(products, variant, monkeypatch):
    monkeypatch.setenv("HERE", str(products))
    clean_data, clean = load(products, CONFIG)
    data, model = load(products, CONFIG, "utf-16") if variant == "UTF-16" else load(products, SAME[variant])
    assert model.to_record() == clean.to_record()
    assert np.array_equal(gl.predict(data, model)[0].data, gl.predict(clean_data, clean)[0].data)


@pytest.mark.parametrize(
    ("entry", "expected", "free"),
    [
        (
            "SpectrumType: PowerLaw2, Integral: 2e-9, Index: 3, LowerLimit: 10, UpperLimit: 99",
            gl.PowerLaw(flux=2e-9, index=3, emin=10, emax=99),
            "flux index",
        ),
        (
            "SpectrumType: LogParabola, norm: 1e-12, alpha: 2.2, beta: 0.1, Eb: 500, Scale: 500, free: beta",
            gl.LogParabola(density=1e-12, index=2.2, curvature=0.1, reference=500),
            "curvature",
        ),
        (
            "SpectrumType: PLSuperExpCutoff, Prefactor: 1e-12, Index1: 1.5, Cutoff: 3e3, free: [Cutoff, ra, dec]",
            gl.CutoffPowerLaw(density=1e-12, index=1.5, cutoff=3e3),
            "cutoff ra dec",
        ),
        ("Prefactor: 1e-12, Index: {value: 2.5, free: false}", gl.PowerLaw(density=1e-12, index=2.5), "density"),
        ("Prefactor: 1e-12, free: []", gl.PowerLaw(density=1e-12), ""),
    ],
)
def test_source_entries(products, entry, expected, free):
    _, model = load(products, with_source(f"ra: 1, dec: 2, {entry}"))
    np.testing.assert_allclose(model["s"].spectrum([50, 5e3]), expected([50, 5e3]))
    assert model.free_parameters == ["background.norm", *(f"s.{key}" for key in free.split())]


def test_galactic_positions_widths_and_limits(products):
    entry = "glon: 0, glat: 0, SpatialModel: RadialGaussian, SpatialWidth: 0.302, "
    entry += "Index: {value: -2, scale: 1, min: -4, max: -1}"
    source = load(products, with_source(entry))[1]["s"]
    assert (source.position.ra.deg, source.position.dec.deg) == pytest.approx((266.405, -28.936), abs=1e-3)
    assert source.shape.sigma.value == pytest.approx(0.2, rel=1e-3)
    assert source.spectrum.index.limits == (1, 4)


def test_components_select_energies_and_share_the_model(products):
    whole, model = load(products, CONFIG)
    data, same = load(
        products,
        CONFIG
        + "selection: {emin: 5000}\ncomponents:\n  - selection: {emax: 50000}\n  - selection: {logemin: 4.699}\n",
    )
    assert [len(component.counts.data) for component in data.components] == [4, 4]
    assert gl.fit(data, same).log_likelihood == pytest.approx(gl.fit(whole, model).log_likelihood, abs=0.005)


def test_cuts_that_ready_counts_cannot_follow_are_reported(products, caplog):
    load(products, CONFIG + "selection: {tmin: 3e8, roicut: no}\nbinning: {binsz: 0.2}\n")
    assert "not applied: binning.binsz, selection.tmin." in caplog.text


def test_each_background_in_a_list_has_its_own_norm(products):
    _, model = load(products, CONFIG.replace("background.fits", "[background.fits, background.fits]"))
    assert model.free_parameters[:2] == ["background_1.norm", "background_2.norm"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG.replace("exposure:", "exposur:"), "data: Unknown key 'exposur'. Did you mean 'exposure'"),
        (CONFIG.replace("model:", "modle:"), "Did you mean 'model'"),
        (CONFIG.replace("Index", "index"), r"model.sources\[0\].*Did you mean 'Index'"),
        (CONFIG + "gtlike: {src_expscale: {known: -2}}\n", "src_expscale.known"),
        (CONFIG + "gtlike: {edisp_disable: [known]}\n", "only diffuse emission"),
        (CONFIG + "gtlike: {expscale: -2}\n", "expscale"),
        (CONFIG + "  galdiff: cube.fits\n", "cube.fits does not exist"),
        (CONFIG + "data: {}\n", "line 9.*duplicate key"),
        (CONFIG + "selection: {emin: 100}\n", "selection.emin is 100 MeV, which is not an edge"),
        (CONFIG + "selection: {emin: 5e4, emax: 5e4}\n", "leave no energy bin"),
        (CONFIG + "    - {name: known, ra: 1, dec: 2}\n", "'known' is used 2 times"),
        (CONFIG.replace("psf.fits", "$NOT_SET/psf.fits"), "NOT_SET is not set"),
        (CONFIG.replace("psf.fits", "missing.fits"), "missing.fits does not exist"),
        (CONFIG.replace("  psf: psf.fits\n", ""), "data lacks psf"),
        (CONFIG.replace("2.0", ".nan"), "Index.*finite"),
        (CONFIG.replace("2.0", "two"), "Index.*number.*'two'"),
        (CONFIG.replace("1.0e-11", "-1.0e-11"), "'known'.*outside its limits"),
        (with_source("ra: 1"), "'s'.*needs a position"),
        (with_source("ra: 1, dec: 2, Radius: 1"), "Radius has no place in a PointSource"),
        (with_source("ra: 1, dec: 2, SpectrumType: LogParabola, Scale: 500"), "Scale has no place"),
        (with_source("ra: 1, dec: 2, SpectrumType: DMFitFunction"), "DMFitFunction"),
        (with_source("ra: 1, dec: 2, free: [Prefacter]"), "Did you mean 'Prefactor'"),
        (CONFIG.replace("Index: 2.0", "Index: -2"), "rise as E.2. For a falling one write Index: 2"),
        (CONFIG + "components: [{selection: {evtype: 1}}, {selection: {evtype: 2}}]\n", "count its photons twice"),
        (CONFIG + "selection: {emin: 5000, logemin: 4.699}\n", "disagree"),
        (CONFIG + "selection: {tmin: 2021-13-45}\n", "month must be in"),
        (CONFIG.replace("1.0e-11", "1e300"), "too large to compute with"),
        (with_source("ra: 1, dec: 2, Scale: 1e-320"), "too small to compute with"),
        ("{[[1]]: 2}", "cannot be read as a configuration"),
        ("data: [", "line 1"),
        ("&a {data: *a}", "once its aliases are written out"),
        (CONFIG.replace("psf.fits", "~no-such-user/psf.fits"), "does not exist"),
        (CONFIG.replace("psf.fits", '"\\0"'), "cannot be the name of a file"),
        (CONFIG + f"  galdiff: {'x' * 300}", "cannot be the name of a file"),
        (CONFIG.replace("counts: ", "counts:\xa0"), "non-breaking spaces"),
        ("", "no sections"),
    ],
    ids=lambda value: "" if "\n" in value else value[:30],
)
def test_mistakes_are_named(products, text, message):
    with pytest.raises(gl.InputError, match=message):
        load(products, text)
