"""Maps in the layout that gammapy writes."""

import numpy as np
import pytest
from astropy.io import fits

import gammalike as gl
from tests.products import table


def rewrite(path, unit, factor, columns):
    """The same planes in `unit`, with `columns` in TeV as their table of bands."""
    with fits.open(path) as hdus:
        image = fits.PrimaryHDU(factor * hdus[0].data, hdus[0].header)
    image.header.update(BANDSHDU="PRIMARY_BANDS", META="{}", BUNIT=unit)
    bands = table("PRIMARY_BANDS", **{name: ("D", "TeV", energies / 1e6) for name, energies in columns.items()})
    bands.header["AXCOLS1"] = ",".join(columns)
    fits.HDUList([image, bands]).writeto(path, overwrite=True)


def galactic_counts():
    return gl.load("config.yaml")[0].components[0].backgrounds["galdiff"].data


@pytest.mark.parametrize("factors", [{"ENERGY_TRUE": 1}, {"ENERGY_TRUE_MIN": 10**-0.5, "ENERGY_TRUE_MAX": 10**0.5}])
def test_a_diffuse_cube_gives_the_same_counts_in_either_layout(raw, factors):
    expected = galactic_counts()
    energies = fits.getdata("cube.fits", "ENERGIES")["Energy"]
    rewrite("cube.fits", "TeV-1 s-1 sr-1 m-2", 1e10, {name: energies * one for name, one in factors.items()})
    np.testing.assert_allclose(galactic_counts(), expected, rtol=1e-4)


def test_true_energies_in_the_fermitools_layout_are_not_mistaken_for_the_channels_before_them(raw):
    expected = galactic_counts()
    with fits.open("cube.fits", mode="update") as hdus:
        energies = hdus["ENERGIES"].data["Energy"] / 1e3
        hdus[1] = table("ENERGIES", CHANNEL=("K", "", np.arange(4)), ENERGY_TRUE=("D", "GeV", energies))
    np.testing.assert_allclose(galactic_counts(), expected, rtol=1e-4)


def test_a_cube_that_is_not_an_intensity_is_refused(raw):
    rewrite("cube.fits", "sr-1", 1, {"ENERGY_TRUE": fits.getdata("cube.fits", "ENERGIES")["Energy"]})
    with pytest.raises(gl.InputError, match=r"cube\.fits: its values are in sr-1"):
        gl.load("config.yaml")


def test_counts_and_exposure_are_the_same_in_either_layout(products):
    (expected,) = gl.load(products / "config.yaml")[0].components
    edges = expected.energy_edges
    rewrite(products / "counts.fits", "", 1, {"E_MIN": edges[:-1], "E_MAX": edges[1:]})
    rewrite(products / "exposure.fits", "m2 s", 1e-4, {"ENERGY_TRUE": edges})
    (read,) = gl.load(products / "config.yaml")[0].components
    np.testing.assert_allclose(read.energy_edges, edges)
    np.testing.assert_allclose(read.exposure.values, expected.exposure.values, rtol=1e-6)
