"""What gammalike writes, opened by the tools that it is for."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

import gammalike as gl
from gammalike.cli.outputs import Outputs
from gammalike.fitting.table import source_table
from tests.other_tools import catalog, roi_model

# gammapy and fermipy warn of their own use of older interfaces.
pytestmark = pytest.mark.filterwarnings("ignore")

ENERGIES = np.array([300.0, 2e3, 2e4])
SOURCES = [
    gl.Source("point", gl.Point(10, 20), gl.PowerLaw(density=2e-12, index=2.3)),
    gl.Source("disk", gl.Disk(11, 20, radius=0.4), gl.LogParabola(density=1e-12, curvature=0.2, reference=800)),
    gl.Source("halo", gl.Gaussian(12, 20, sigma=0.2), gl.CutoffPowerLaw(density=1e-11, cutoff=3e3, sharpness=0.7)),
]


@pytest.fixture(autouse=True)
def collect_their_open_files():
    """Or else a later test would get the warning."""
    yield
    gc.collect()


def result(sources):
    rows = [{"name": one.name, "ra": one.shape.ra.value, "dec": 20, "glon": 0, "glat": 0, "ts": 50} for one in sources]
    own = [{"pivot_energy": 1e3, "flux_density": 2e-12, "index": 2.3}, {"radius": 0.4}, {"radius": 0.2}]
    table = source_table([row | more for row, more in zip(rows, own, strict=False)], (100, 1e5))
    return SimpleNamespace(table=table, model=gl.Model(sources))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_gammapy_and_fermipy_open_the_catalogue(tmp_path, count):
    import astropy.units as u
    from gammapy.catalog import SourceCatalog4FGL

    gl.write_4fgl(result(SOURCES[:count]), path := tmp_path / "sources_4fgl.fits")
    gammapy = SourceCatalog4FGL(path)
    assert len(gammapy.table) == len(catalog.Catalog.create(str(path)).table) == count
    for source, tag in zip(SOURCES[:count], ("point", "disk", "gauss"), strict=False):
        model, fermipy = gammapy[source.name].sky_model(), roi_model.ROIModel({"catalogs": [str(path)]})[source.name]
        densities = model.spectral_model(ENERGIES * u.MeV).to_value("cm-2 s-1 MeV-1")
        assert densities == pytest.approx(source.spectrum(ENERGIES), rel=1e-4, abs=0)
        assert tag in model.spatial_model.tag
        assert fermipy.get_norm() == pytest.approx(source.spectrum(source.spectrum.reference), rel=1e-5, abs=0)
        sizes = [one["value"] for name, one in fermipy.spatial_pars.items() if name not in ("RA", "DEC")]
        assert sizes == pytest.approx([one.value for one in source.shape.parameters.values()][2:], rel=0.005)


def test_fermipy_opens_an_xml_model(raw):
    absorbed = gl.Absorbed(gl.LogParabola(density=1e-12), redshift=0.5, ebl="finke")
    model = gl.load("config.yaml")[1].with_sources(*SOURCES, gl.Source("far", gl.Point(1, 2), absorbed))
    gl.write_xml(model, "model.xml")
    theirs = roi_model.ROIModel({"catalogs": ["model.xml"]})
    assert {source.name for source in theirs} == set(model.names)
    assert theirs["point"].params["Index"]["value"] == -2.3 and theirs["far"].params["ebl_model"]["value"] == 5


def test_of_two_commands_that_start_in_one_new_folder_the_second_is_refused(tmp_path):
    first, second = (Outputs(tmp_path / "out", names, overwrite=False) for names in (["b.txt"], ["a.txt", "b.txt"]))
    first.save("first")
    with pytest.raises(gl.InputError, match=r"Another command wrote .*b\.txt"):
        second.save("second", "second")
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"b.txt": "first"}
