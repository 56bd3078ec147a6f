import pickle

import astropy.units as u
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

import gammalike as gl


def source(name, index=2.0):
    return gl.Source(name, gl.Point(10, 20), gl.PowerLaw(flux=1e-9, index=index, emin=1e3, emax=1e5))


@pytest.fixture
def model():
    return gl.Model([gl.Background(), source("J1.5 a", 2.1), source("b", 2.2), source("c", 2.3)])


@given(st.one_of(st.floats(-1, 8), st.sampled_from([1.0, 1 + 1e-7, 1.0001])))
def test_a_power_law_by_flux_has_that_flux_at_any_index(index):
    spectrum = gl.PowerLaw(flux=3e-9, index=index, emin=200, emax=3e4)
    integral = quad(lambda x: np.exp(x) * spectrum(np.exp(x)), np.log(200), np.log(3e4), epsabs=0)[0]
    assert integral == pytest.approx(3e-9, rel=1e-7, abs=0)
    assert spectrum.integral(200, 3e4) == pytest.approx(3e-9, rel=1e-7, abs=0)


def test_spectra_follow_their_formulas():
    assert gl.PowerLaw(density=2, index=2, reference=10)(100) == pytest.approx(0.02)
    assert gl.LogParabola(density=2, index=2, curvature=0.5, reference=1)(np.e**2) == pytest.approx(2 * np.exp(-6))
    assert gl.CutoffPowerLaw(density=2, index=1, cutoff=50, sharpness=2, reference=10)(100) == pytest.approx(
        0.2 * np.exp(-4)
    )


def test_quantities_are_converted():
    index = gl.Parameter(2.5 * u.one, max=3)
    spectrum = gl.PowerLaw(density=1e-5 / (u.m**2 * u.s * u.GeV), index=index, reference=2 * u.GeV)
    assert spectrum(2 * u.GeV) == pytest.approx(1e-12, abs=0)
    assert gl.Disk(1 * u.hourangle, 0, radius=30 * u.arcmin).radius.value == pytest.approx(0.5)


def test_changes_leave_the_original_alone(model):
    changed = model.with_values({"b.index": 3}).frozen("c").freed("J1.5 a.position").bounded("b.index", 1, 4)
    assert changed.free_parameters == [
        "background.norm",
        *(f"J1.5 a.{key}" for key in ("flux", "index", "ra", "dec")),
        "b.flux",
        "b.index",
    ]
    assert changed.parameters["b.index"].limits == (1, 4)
    assert (model["b"].spectrum.index.value, len(model.free_parameters)) == (2.2, 7)
    assert model.frozen().free_parameters == []
    assert model.without("b").names == ["background", "J1.5 a", "c"]
    with pytest.raises(AttributeError):
        model["b"].spectrum.index = 3


def test_links_follow_chains_and_outlive_their_owner(model):
    linked = model.linked("c.index", to="b.index").linked("b.index", to="J1.5 a.index").with_values({"c.index": 2.9})
    assert [source.spectrum.index.value for source in linked.sources] == [2.9] * 3
    assert [name for name in linked.free_parameters if "index" in name] == ["J1.5 a.index"]
    assert linked.without("J1.5 a").with_values({"b.index": 1.5})["c"].spectrum.index.value == 1.5


def test_a_model_survives_saving_and_pickling(model, tmp_path):
    curved = gl.Source("<b>é/=", gl.Gaussian(1, 2, sigma=0.3), gl.CutoffPowerLaw(density=1e-12, cutoff=4e3))
    model = model.with_sources(curved).linked("c.index", to="b.index").bounded("<b>é/=.cutoff", max=np.inf)
    model.write(tmp_path / "model.fits")
    assert gl.read(tmp_path / "model.fits").to_record() == model.to_record()
    assert pickle.loads(pickle.dumps(model)).to_record() == model.to_record()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.without("J1.5 b"), "Did you mean 'J1.5 a'"),
        (lambda m: m.frozen("b.indx"), "Did you mean 'b.index'"),
        (lambda m: m.with_sources(source("b")), "used 2 times"),
        (lambda m: m.with_values({"b.flux": -1}), "outside its limits"),
        (lambda m: m.with_values({"b.flux": np.nan}), "finite"),
        (lambda m: m.with_values({"b.flux": 3 * u.deg}), "cm-2 s-1"),
        (lambda m: m.bounded("b.index", 3, 4), "2.2, outside its limits of 3 to 4"),
        (lambda m: m.linked("b.index", to="c.flux"), "another kind"),
        (lambda m: m.linked("b.index", to="c.index").linked("c.index", to="b.index"), "circle"),
        (lambda m: m.source("background"), "not a source"),
        (lambda m: gl.PowerLaw(flux=1e-9), "emin and emax"),
        (lambda m: gl.Point(10, 91), "dec"),
        (lambda m: gl.Disk(1, 2, radius=0), "radius"),
    ],
)
def test_mistakes_are_named(model, change, message):
    with pytest.raises(gl.InputError, match=message):
        change(model)
