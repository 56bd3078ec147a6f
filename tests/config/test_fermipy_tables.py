"""Against the installed fermipy's own tables of keys and models, and its own reading of source entries."""

import re
from pathlib import Path

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from ruamel.yaml import YAML

import gammalike as gl
from gammalike.config import schema
from gammalike.config.entries import source_from_entry
from gammalike.lat.model_types import SPECTRA, type_of
from gammalike.lat.places import Places
from gammalike.sky.directions import to_vector
from tests.other_tools import defaults, fermipy, roi_model

pytestmark = pytest.mark.filterwarnings("ignore:::fermipy", "ignore::ResourceWarning")

FOLDER = Path(fermipy.__file__).parent
MODELS = YAML(typ="safe").load(FOLDER / "data/models.yaml")
SPATIAL = {"SkyDirFunction", "RadialDisk", "RadialGaussian", "RadialProfile", "SpatialMap", "MapCubeFunction"}
SECTIONS = {
    "data": schema.Data,
    "binning": schema.Binning,
    "selection": schema.Selection,
    "ltcube": schema.Ltcube,
    "gtlike": schema.Gtlike,
    "model": schema.ModelSection,
}
CENTRE = 83.6, 22.0


def ours(entry):
    return source_from_entry(schema.Entry(**entry), Places((Path(),)), to_vector(*CENTRE))


def theirs(entry):
    return roi_model.Source.create_from_dict(entry, SkyCoord(*CENTRE, unit="deg"), rescale=True)


@pytest.mark.parametrize("name", SECTIONS)
def test_every_key_acts_or_is_refused_or_is_listed_in_the_manual_as_having_no_effect(name):
    section, table = SECTIONS[name], getattr(defaults, name)
    passive = {*section.no_effect.split(), *section.unsupported}
    assert table.keys() <= section.model_fields.keys() | passive
    page = (Path(__file__).parents[2] / "docs/fermipy.md").read_text(encoding="utf-8")
    assert passive <= set(re.findall(r"(\w+)(?:: \w+)?`", page))
    for key, (usual, _) in section.unsupported.items():
        assert bool(table[key][0]) == usual
        with pytest.raises(ValueError, match=f"{key} is not supported"):
            section.model_validate({key: not usual})
    # The fermipy page has the reasons for these.
    own_default = {"edisp", "coordsys", "assoc_xmatch_columns"}
    written = section.model_validate({key: default for key, (default, *_) in table.items() if key not in own_default})
    assert written.model_dump() == section.model_construct().model_dump()


def test_every_section_is_known():
    listed = re.search(r"defaults = \{(.*?)\}", (FOLDER / "gtanalysis.py").read_text(), re.DOTALL)[1]
    sections = set(re.findall(r"'(\w+)':", listed)) - {"components"}
    assert len(sections) > 20
    assert sections <= schema.Settings.model_fields.keys() | set(schema.Settings.no_effect.split())


def assert_same_parameters(entry):
    spectrum, expected = ours(entry).spectrum, theirs(entry).spectral_pars
    kind, keys = type_of(spectrum)
    assert kind == entry["SpectrumType"] and list(keys) == MODELS[kind]["par_names"]
    for number, (name, key) in enumerate(keys.items()):
        value, low, high = (key.sign * expected[name]["scale"] * expected[name][end] for end in ("value", "min", "max"))
        if key.free is None:
            assert name == "ebl_model" or spectrum.constants[key.argument] == pytest.approx(value)
            continue
        parameter, possible = spectrum.parameters[key.argument], spectrum.rules[key.argument].possible
        assert parameter.value == pytest.approx(value, rel=1e-12, abs=0), name
        # A normalisation has only the limits that are written.
        if max(abs(low), abs(high)) < 1e30 and (number or isinstance(entry.get(name), dict)):
            assert parameter.limits == pytest.approx(np.clip(sorted([low, high]), *possible), abs=0), name


@pytest.mark.parametrize("kind", sorted(MODELS.keys() - SPATIAL))
def test_every_spectrum_has_fermipy_s_defaults_or_is_refused_by_name(kind, tmp_path):
    entry = {"name": "s", "SpectrumType": kind}
    if kind.removeprefix("EblAtten::") not in SPECTRA:
        with pytest.raises(ValueError, match=f"{kind}.*FileFunction"):
            ours(entry | dict.fromkeys(MODELS[kind]["par_names"], 1))
        return
    if kind.endswith("FileFunction"):
        np.savetxt(table := tmp_path / "table.txt", [[10, 1e-5], [1e6, 1e-15]])
        entry["file"] = str(table)
    # fermipy shrinks its default limits with this default of 0.2.
    assert_same_parameters(entry | ({"Beta": 0.5} if "Smooth" in kind else {}))


@pytest.mark.parametrize(
    "entry",
    [
        {"SpectrumType": "PLSuperExpCutoff2", "Prefactor": 1e-10, "Index1": 1.8, "Expfactor": 0.4},
        {"SpectrumType": "PLSuperExpCutoff", "Cutoff": {"value": 3e3, "min": 0.1, "max": 50}, "Index1": 6},
        {"SpectrumType": "ExpCutoff", "Index": -1.7, "P1": 3e3},
        {"SpectrumType": "PowerLaw", "Prefactor": {"value": 4e-11, "min": 0.01, "max": 100}},
        {"SpectrumType": "PowerLaw", "Prefactor": {"value": 3, "scale": 1e-13, "min": 1, "max": 2}},
        {"SpectrumType": "PowerLaw", "Index": {"min": 1, "max": 3}},
        {"SpectrumType": "LogParabola", "spectral_pars": {"alpha": {"value": 1.5}, "Eb": {"value": 2, "scale": 100}}},
    ],
)
def test_written_values_scales_and_limits_mean_what_they_do_in_fermipy(entry):
    assert_same_parameters({"name": "s", **entry})


def test_limits_that_differ_on_purpose():
    spectrum = ours(
        {"name": "s", "SpectrumType": "LogParabola", "norm": {"value": 1e-11, "min": 1e-13, "max": 1e-9}, "beta": 0.01}
    ).spectrum
    assert spectrum.density.limits == (1e-13, 1e-9) and spectrum.curvature.limits == (-2, 2)
    assert ours({"name": "s"}).spectrum.density.limits == (0, np.inf)
    with pytest.raises(gl.InputError, match="For a falling one write Index: -2"):
        ours({"name": "s", "SpectrumType": "ExpCutoff", "Index": 2})


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"radec": [80.0, 20.0], "SpatialModel": "RadialDisk"},
        {"radec": "80.5 -20.5", "SpatialModel": "RadialGaussian", "Sigma": 3, "SpatialWidth": 0.5},
        {"glon": 180.0, "glat": -5.0, "SpatialModel": "RadialDisk", "spatial_pars": {"Radius": {"value": 0.3}}},
        {"offset_ra": 2.0, "offset_dec": -1.0},
        {"offset_glon": 2.0, "offset_glat": -1.0},
    ],
)
def test_positions_and_sizes_are_fermipy_s(keys):
    shape, expected = ours({"name": "s", **keys}).shape, theirs({"name": "s", **keys}).spatial_pars
    for name, key in type_of(shape)[1].items():
        assert shape.parameters[key.argument].value == pytest.approx(expected[name]["value"], abs=1e-4)
