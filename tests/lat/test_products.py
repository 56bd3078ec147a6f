import gzip

import numpy as np
import pytest
from astropy.io import fits

import gammalike as gl
from gammalike.lat.products import read_counts, read_exposure, read_psf
from tests.products import CONFIG, table, write_products


def log_likelihood(folder):
    data, model = gl.load(folder / "config.yaml")
    return gl.fit(data, model.frozen()).log_likelihood


def test_files_give_the_likelihood_of_the_arrays_they_came_from(tmp_path):
    original = write_products(tmp_path)
    data, model = gl.load(tmp_path / "config.yaml")
    assert gl.fit(data, model).log_likelihood == pytest.approx(gl.fit(original, model).log_likelihood, abs=0.05)


def test_gzip_column_case_and_energy_units_change_nothing(products):
    clean = log_likelihood(products)
    with fits.open(products / "psf.fits", mode="update") as hdus:
        hdus["PSF"].columns.change_name("Energy", "ENERGY")
        hdus["THETA"].columns.change_name("Theta", "theta")
    with fits.open(products / "exposure.fits", mode="update") as hdus:
        hdus[1] = table("ENERGIES", energy=("D", "GeV", hdus[1].data["Energy"] / 1e3))
    (products / "counts.fits.gz").write_bytes(gzip.compress((products / "counts.fits").read_bytes()))
    (products / "config.yaml").write_text(CONFIG.replace("counts.fits", "counts.fits.gz"))
    assert log_likelihood(products) == pytest.approx(clean, abs=1e-6)


SPOILERS = {
    "truncated": lambda content: content[: len(content) // 2],
    "truncated gzip": lambda content: gzip.compress(content)[:-200],
    "web page": lambda content: b"<!DOCTYPE html><html>404 Not Found</html>",
    "empty": lambda content: b"",
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize(
    ("name", "tool"), [("counts", "gtbin"), ("exposure", "gtexpcube2"), ("psf", "gtpsf"), ("background", "gtmodel")]
)
def test_a_damaged_file_is_named_with_what_was_expected(products, name, tool, spoiler):
    path = products / f"{name}.fits"
    path.write_bytes(SPOILERS[spoiler](path.read_bytes()))
    with pytest.raises(gl.InputError, match=f"{name}.fits.*{tool}"):
        gl.load(products / "config.yaml")


@pytest.mark.parametrize(
    ("wanted", "given"),
    [
        ("counts", "exposure"),
        ("counts", "psf"),
        ("exposure", "counts"),
        ("psf", "counts"),
        ("background", "counts"),
        ("background", "exposure"),
    ],
)
def test_the_wrong_kind_of_file_is_refused(products, wanted, given):
    (products / "config.yaml").write_text(CONFIG.replace(f"{wanted}.fits", f"{given}.fits"))
    with pytest.raises(gl.InputError, match=f"{given}.fits.* from gt"):
        gl.load(products / "config.yaml")


@pytest.mark.parametrize(
    ("name", "value"), [("counts", -1), ("exposure", np.nan), ("exposure", -1), ("background", np.nan)]
)
def test_a_bad_value_is_named_with_its_file_and_place(products, name, value):
    with fits.open(products / f"{name}.fits", mode="update") as hdus:
        hdus[0].data[1, 2, 3] = value
    with pytest.raises(gl.InputError, match=rf"{name}.fits.*index \(1, 2, 3\)"):
        gl.load(products / "config.yaml")


def test_exposure_that_does_not_cover_the_counts_is_named(products):
    fits.setval(products / "exposure.fits", "CRVAL2", value=-28.5)
    with pytest.raises(gl.InputError, match=r"exposure.fits.*does not cover.*dec -29.7\d° to -29.2\d°"):
        gl.load(products / "config.yaml")


def test_a_healpix_exposure_without_a_frame_is_never_guessed(products):
    grid = gl.HealpixGrid(2, frame="icrs")
    exposure = table("HPXEXPOSURES", **{f"ENERGY{i}": ("D", None, 1e11 * (2 + grid.centres[:, 2])) for i in (1, 2)})
    exposure.header.update(NSIDE=2, ORDERING="RING")
    fits.HDUList([fits.PrimaryHDU(), exposure, table("ENERGIES", Energy=("D", None, [5e3, 5e5]))]).writeto(
        products / "exposure.fits", overwrite=True
    )
    with pytest.raises(gl.InputError, match=r"exposure\.fits.*binning\.coordsys"):
        read_exposure(products / "exposure.fits")
    assert gl.load(products / "config.yaml")[0].components[0].exposure.grid.frame == "icrs"
    (products / "config.yaml").write_text(CONFIG + "binning: {coordsys: GAL}\n")
    assert gl.load(products / "config.yaml")[0].components[0].exposure.grid.frame == "galactic"


def test_weights_are_sampled_onto_the_counts_and_are_one_outside(products):
    grid = gl.WcsGrid.around((266.4, -29.0), 4, 0.25)
    gl.SkyMap(np.full((1, 4, 4), 0.5), grid, [1e3, 1e4]).write(products / "weights.fits")
    (products / "config.yaml").write_text(CONFIG.replace("data:\n", "data:\n  weights: weights.fits\n"))
    expected = np.ones((8, 30, 40))
    expected[0, 5:25, 10:30] = 0.5
    assert np.array_equal(gl.load(products / "config.yaml")[0].components[0].weights, expected)


def test_real_healpix_products(real_data):
    folder = real_data / "all-sky"
    counts = read_counts(folder / "counts-healpix.fits.gz")
    assert (counts.data.shape, counts.grid.frame) == ((17, 12288), "galactic")
    per_pixel = counts.data.sum(axis=(1,), keepdims=True) / 12288
    component = gl.Component(
        counts,
        exposure=read_exposure(folder / "exposure.fits.gz", "GAL"),
        psf=read_psf(folder / "psf.fits.gz"),
        background=per_pixel,
    )
    mrk421 = gl.Point(166.114, 38.209).position
    tsmap = gl.ts_map(gl.Dataset(component), gl.Model([gl.Background()]), region=(mrk421, 20), systematics=False)
    assert tsmap.peak.separation(mrk421).deg < 1.5
    # 2FHL gives 1.24e-9 above 50 GeV.
    assert tsmap.flux.at(tsmap.peak) == pytest.approx(1.24e-9, rel=0.25, abs=0)


def test_the_nearly_empty_crab_field(real_data, tmp_path):
    keys = "\n".join(f"  {key}: {real_data}/crab-sparse/{key}.fits" for key in ("counts", "exposure", "psf", "weights"))
    (tmp_path / "config.yaml").write_text(
        f"data:\n{keys}\nmodel:\n  sources: {{name: Crab, ra: 83.633, dec: 22.014}}\n"
    )
    data, model = gl.load(tmp_path / "config.yaml")
    component = data.components[0]
    weighted = gl.predict(data, gl.fit(data, model).model)[0].data * component.weights
    assert weighted.sum() == pytest.approx((component.counts.data * component.weights).sum(), rel=0.01)
