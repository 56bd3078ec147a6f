import itertools

import numpy as np
import pytest
from astropy.io import fits
from scipy.special import ndtr

import gammalike as gl
from tests import fields

FIELD = fields.sparse(shape=(20, 24))
COMPONENT = FIELD.component
STEP = FIELD.edges[1] / FIELD.edges[0]
# As gammapy makes them from the LAT's exposure, the true bins are centred on the counts' edges.
TRUE = np.r_[FIELD.edges, FIELD.edges[-1] * STEP] / STEP**0.5
RADII = 15 * np.linspace(0, 1, 200) ** 2


def centres(edges):
    return np.sqrt(edges[1:] * edges[:-1]) if edges[0] else (edges[1:] + edges[:-1]) / 2


def with_bands(name, values, unit, *axes, grid=FIELD.grid):
    """`axes` are names and edges, the fastest first."""
    header = grid.wcs.to_header()
    header["BUNIT"], columns = unit, []
    for number, (axis, edges) in enumerate(axes):
        rows = [row[::-1][number] for row in itertools.product(*(range(len(one) - 1) for _, one in axes[::-1]))]
        scale, its_unit = {"RAD": (1, "deg"), "MIGRA": (1, None)}.get(axis, (1e-6, "TeV"))
        named = {f"{axis}_MIN": edges[:-1], f"{axis}_MAX": edges[1:], "ENERGY" if axis == "E" else axis: centres(edges)}
        columns += [fits.Column(key, "D", its_unit, array=scale * one[rows]) for key, one in named.items()]
    return [
        fits.ImageHDU(np.array(values, float), header, name=name),
        fits.BinTableHDU.from_columns(columns, name=f"{name}_BANDS"),
    ]


def write(path, counts, dispersion, true=TRUE, without=(), across=np.pad([[1.0]], 1)):  # noqa: B008
    coarse, measured = gl.WcsGrid.around(FIELD.grid.coordinates[10, 12], 3, 0.4), ("E", FIELD.edges)
    only_centre = np.pad([[1.0]], 1)
    psf = [COMPONENT.psf.density(energy, centres(RADII)) for energy in centres(true)]
    weights = COMPONENT.exposure.energy_weights(centres(true), COMPONENT.exposure.values.mean(axis=(1, 2)))
    hdus = [
        *with_bands("COUNTS", counts, "", measured),
        *with_bands("BACKGROUND", FIELD.background, "", measured),
        *with_bands("MASK_FIT", np.indices(counts.shape)[2] > 1, "", measured),
        *with_bands(
            "EXPOSURE", np.tensordot(weights, COMPONENT.exposure.values, 1) / 1e4, "m2 s", ("ENERGY_TRUE", true)
        ),
        *with_bands(
            "PSF", np.multiply.outer(psf, only_centre), "sr-1", ("RAD", RADII), ("ENERGY_TRUE", true), grid=coarse
        ),
        *with_bands(
            "EDISP", np.multiply.outer(dispersion[0], across), "", dispersion[1], ("ENERGY_TRUE", true), grid=coarse
        ),
    ]
    fits.HDUList([fits.PrimaryHDU(), *(hdu for hdu in hdus if hdu.name not in without)]).writeto(path)
    return path


def perfect():
    return np.diff(np.clip(FIELD.edges, TRUE[:-1, None], TRUE[1:, None])) / np.diff(TRUE)[:, None], ("E", FIELD.edges)


def source_counts(data, index):
    source = FIELD.source("s", 0, 0, 1000)
    return gl.predict(data, gl.Model([source]).with_values({"s.index": index}))[0].data.sum(axis=(1, 2))


@pytest.mark.parametrize("index", [1.5, 6.0])
def test_true_bins_centred_on_the_edges_give_the_right_counts_at_any_index(tmp_path, index):
    observed = FIELD.observe()[0].components[0].counts
    write(tmp_path / "dataset.fits.gz", observed.data, perfect())
    (tmp_path / "config.yaml").write_text("data: {dataset: dataset.fits.gz}")
    data, model = gl.load(tmp_path / "config.yaml")
    (read,) = data.components
    assert (read.dispersion, model.names, read.mask.mean()) == (None, ["background"], pytest.approx(22 / 24))
    np.testing.assert_array_equal(read.counts.data, observed.data)
    np.testing.assert_allclose(source_counts(data, index), source_counts(gl.Dataset(COMPONENT), index), rtol=0.005)


@pytest.mark.parametrize("kind", ["kernel", "migra"])
def test_a_real_dispersion_is_kept(tmp_path, kind):
    truth, ratios = gl.Dispersion.lognormal(FIELD.edges, 0.2), np.geomspace(0.2, 5, 200)
    densities = np.tile(np.diff(ndtr(np.log(ratios) / 0.2)) / np.diff(ratios), (len(truth.matrix), 1))
    given = (truth.matrix, ("E", FIELD.edges)) if kind == "kernel" else (densities, ("MIGRA", ratios))
    data = gl.read(write(tmp_path / "dataset.fits", 0 * FIELD.background, given, truth.true_edges))
    np.testing.assert_allclose(data.components[0].dispersion.matrix, truth.matrix, atol=1e-3)


def test_each_part_of_a_stack_gets_its_own_dispersion(tmp_path):
    truth, across = gl.Dispersion.lognormal(FIELD.edges, 0.2), np.tile([1.0, 1.0, 0.5], (3, 1))
    given = truth.matrix, ("E", FIELD.edges)
    data = gl.read(write(tmp_path / "dataset.fits", 0 * FIELD.background, given, truth.true_edges, across=across))
    whole, halved = sorted(data.components, key=lambda one: -one.dispersion.matrix.sum())
    np.testing.assert_allclose([whole.dispersion.matrix, 2 * halved.dispersion.matrix], [truth.matrix] * 2, atol=1e-6)
    np.testing.assert_array_equal(whole.mask ^ halved.mask, np.indices(whole.mask.shape)[2] > 1)
    assert halved.mask[0, 10, -1] and whole.mask[0, 10, 12]


def test_an_older_dataset_with_an_empty_background_is_read(tmp_path):
    path = write(tmp_path / "dataset.fits", 0 * FIELD.background, perfect())
    expected = source_counts(gl.read(path), 2.0)
    with fits.open(path, mode="update") as hdus:
        hdus["BACKGROUND"].data[...] = 0
        for bands, new, old in [("PSF", "RAD", "THETA"), ("EXPOSURE", "ENERGY_TRUE", "E")]:
            for end in ("_MIN", "_MAX", ""):
                hdus[f"{bands}_BANDS"].columns.change_name(new + end, "ENERGY" if old + end == "E" else old + end)
    data = gl.read(path)
    assert not data.background_names and np.array_equal(source_counts(data, 2.0), expected)


def test_a_dataset_with_no_psf_is_refused(tmp_path):
    with pytest.raises(gl.InputError, match=r"dataset\.fits: this gammapy dataset has no psf"):
        gl.read(write(tmp_path / "dataset.fits", 0 * FIELD.background, perfect(), without=["PSF"]))


def test_the_galactic_centre_is_the_same_as_from_the_fermitools_products(real_data):
    spectrum = gl.PowerLaw(flux=1e-10, emin=1e4, emax=5e5)
    model = gl.Model([gl.Background(), gl.Source("s", gl.Point(266.9958, -24.7776), spectrum)]).frozen("background")
    theirs = gl.read(real_data / "galactic-centre/gammapy-dataset.fits.gz")
    first, second = (
        gl.fit(data, model, systematics=False).values
        for data in (theirs, gl.load(real_data / "galactic-centre/config.yaml")[0])
    )
    assert first == pytest.approx(second, rel=0.005, abs=0)
