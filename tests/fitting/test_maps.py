"""TS maps against a slow plain sum and against full iminuit fits."""

import numpy as np
import pytest
from iminuit import Minuit
from scipy.optimize import brentq

import gammalike as gl
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.maps import scanner
from gammalike.likelihood.poisson import SkyLikelihood
from tests import fields
from tests.fields import Field

HIGH = np.geomspace(3e3, 3e5, 9)


def weighted():
    field = fields.dense()
    y, x = np.indices(field.grid.shape)
    field.weights = 1 / (1 + 3 * field.background / field.background.max()) * (1 + 0.1 * np.sin(x / 3))
    return field


def masked():
    field = fields.sparse()
    y, x = np.indices(field.grid.shape)
    field.mask = (np.hypot(x - 33, y - 21) > 4) & ((y < 40) | (np.arange(8)[:, None, None] > 1))
    return field


# Each with the photons of a faint source, and the offset in degrees that sets the sources apart.
FIELDS = {
    "sparse": (fields.sparse, 15, 0.5),
    "dense": (fields.dense, 700, 1.5),
    "masked": (masked, 15, 0.5),
    "weighted": (weighted, 900, 1.5),
    "coarse pixels": (lambda: Field(gl.WcsGrid.around((10, 5), 40, 0.3), HIGH, 2000), 15, 2.0),
    "wide high-latitude CAR": (lambda: Field(high_latitude_car(), np.geomspace(300, 3e4, 9), 2e4, 0.5), 120, 4.0),
    "pole": (lambda: Field(gl.WcsGrid.around((0, 90), 44, 0.06, projection="TAN"), HIGH, 1500), 15, 0.5),
    "HEALPix": (lambda: Field(gl.HealpixGrid.around((90, 42), 2.6, 512, frame="galactic"), HIGH / 3, 6000), 40, 1.0),
    "HEALPix pole": (lambda: Field(gl.HealpixGrid.around((0, 89), 5, 256, nested=True), HIGH / 20, 2e5), 600, 2.0),
}


def high_latitude_car():
    """Plain longitude and latitude from 52° to 76°, so that pixels narrow to a quarter."""
    wcs = gl.WcsGrid.around((0, 0), (48, 120), 0.5, frame="galactic", projection="CAR").wcs
    wcs.wcs.crpix[1] -= 128
    return gl.WcsGrid(wcs, (48, 120))


@pytest.fixture(autouse=True)
def never_all_exact(monkeypatch):
    """These fields are small enough to be summed exactly, which would leave the fast sums untested."""
    monkeypatch.setattr(scanner, "_EXACT_PAIRS", 0)


def sample_pixels(tsmap, count, sources=()):
    """The peak, the map's rim, pixels round each source, and a spread of TS values."""
    ts, grid = tsmap.ts.data.ravel(), tsmap.ts.grid
    random = np.random.default_rng(1)
    ranked = np.argsort(-np.nan_to_num(ts, nan=-1))[: (ts > 0).sum()]
    rim = np.flatnonzero((grid.neighbours < 0).any(axis=1) & np.isfinite(ts))
    chosen = [*ranked[np.geomspace(1, len(ranked), count).astype(int) - 1], *rim[np.argsort(-ts[rim])[:2]]]
    chosen += [*random.permutation(np.flatnonzero(ts == 0))[:2]]
    for source in sources:
        chosen += [*np.argsort(-grid.centres @ source.shape.vector)[[0, 2, 7, 20]]]
    return [pixel for pixel in np.unique(chosen) if np.isfinite(ts[pixel])]


def assert_within_tolerance(found, expected):
    found, expected = np.array(found), np.array(expected)
    assert np.nanmax(expected) > 5
    assert np.isfinite(found).all()
    assert np.isnan(expected).sum() <= 2
    wrong = np.abs(found - expected) > np.maximum(0.05, 0.005 * expected)
    assert not wrong.any(), f"{found[wrong]} should be {expected[wrong]}"


def plain_ts(counts, weights, null, template):
    def slope(flux):
        return (weights * (counts * template / (null + flux * template) - template)).sum()

    if slope(0) <= 0:
        return 0.0, 0.0
    flux = brentq(slope, 0, 1e-3, xtol=1e-20)
    return 2 * (weights * (counts * np.log1p(flux * template / null) - flux * template)).sum(), flux


@pytest.mark.parametrize("brightness", [1, 1000], ids=["faint", "very bright"])
@pytest.mark.parametrize("name", FIELDS)
def test_fixed_model_matches_plain_sum(name, brightness):
    make, photons, apart = FIELDS[name]
    field = make()
    sources = field.source("a", 0.3 * apart, 0.4 * apart, photons * brightness), field.source("b", -apart, -apart, photons, 2.6)
    data, _ = field.observe(*sources)
    tsmap = gl.ts_map(data, gl.Model([gl.Background()]), index=2.2, refit="none")
    pixels = sample_pixels(tsmap, 14, sources)
    counts, positions = data.components[0].counts.data, field.grid.coordinates.ravel()
    ts, flux = np.transpose([plain_ts(counts, field.bin_weights, field.background, field.unit_source(positions[p], 2.2)) for p in pixels])
    assert_within_tolerance(tsmap.ts.data.ravel()[pixels], ts)
    allowed = 0.02 * np.nan_to_num(tsmap.flux_error.data.ravel()[pixels]) + 0.005 * flux
    assert (np.abs(tsmap.flux.data.ravel()[pixels] - flux) <= allowed).all()


def minimum(cost, start, errors, limits):
    minuit = Minuit(cost, start)
    minuit.errordef, minuit.errors, minuit.limits, minuit.tol = 0.5, errors, limits, 0.01
    return minuit.migrad().migrad()


def neighbourhood(name, brightness=1):
    """Two sources in the model, one of them bright, and one that is missing from it."""
    make, photons, apart = FIELDS[name]
    field = make()
    known = field.source("faint", 0.31 * apart, 0.43 * apart, 3 * photons), field.source("bright", -apart, 0.1 * apart, 60 * photons, 2.4)
    data, model = field.observe(*known, field.source("new", 0.1 * apart, 0.1 * apart, 1.5 * photons * brightness))
    return field, data, model.without("new"), known


@pytest.mark.parametrize("brightness", [1, 100], ids=["faint", "very bright"])
@pytest.mark.parametrize("name", ["sparse", "dense", "masked", "weighted", "wide high-latitude CAR", "HEALPix"])
def test_refitted_norms_match_iminuit(name, brightness):
    field, data, model, known = neighbourhood(name, brightness)
    tsmap = gl.ts_map(data, model)
    counts, weights = data.components[0].counts.data.ravel(), field.bin_weights.ravel()
    templates = [field.background.ravel()] + [field.plain_counts(s.position, s.spectrum).ravel() for s in known]

    def best(templates):
        shapes = np.array([template / (weights @ template) for template in templates])
        start = [weights @ template for template in templates[:3]] + [10] * (len(templates) - 3)
        seen, reference = (counts > 0) & (weights > 0), start[:3] @ shapes[:3]
        logarithm = lambda photons: (weights * counts)[seen] @ np.log(photons @ shapes[:, seen] / reference[seen])  # noqa: E731
        return minimum(lambda photons: photons.sum() - logarithm(photons), start, np.sqrt(start), (0, None)).fval

    pixels, positions, null = sample_pixels(tsmap, 8, known), field.grid.coordinates.ravel(), best(templates)
    expected = [2 * (null - best([*templates, field.unit_source(positions[p], 2.0).ravel()])) for p in pixels]
    assert_within_tolerance(tsmap.ts.data.ravel()[pixels], expected)


@pytest.mark.parametrize("name", ["sparse", "dense", "wide high-latitude CAR", "HEALPix"])
def test_refitting_everything_matches_iminuit(name):
    field, data, model, known = neighbourhood(name)
    fitted = gl.fit(data, model.freed("background.tilt", "faint.position", "bright.position")).model
    region = np.zeros(field.grid.size, bool)
    region[pixels := sample_pixels(gl.ts_map(data, fitted), 6, known)] = True
    tsmap = gl.ts_map(data, fitted, refit="all", region=region.reshape(field.grid.shape))
    folder, positions = Folder(data), field.grid.coordinates.ravel()

    def best(model):
        likelihood = SkyLikelihood(folder, model)
        errors = np.diag(likelihood.at(likelihood.start).information) ** -0.5
        limits = (np.c_[likelihood.lower, likelihood.upper] - likelihood.start[:, None]) / errors[:, None]
        offset = likelihood.log_likelihood(likelihood.start)

        def cost(z):
            return offset - likelihood.log_likelihood(likelihood.start + z * errors)

        free = minimum(cost, 0 * errors, 0.5, limits)
        norms = likelihood.rows("faint.flux", "bright.flux")
        positions = [row for row, name in enumerate(likelihood.names) if name.endswith((".ra", ".dec"))]
        if (np.array(free.values)[norms] > limits[norms, 0] / 2).all() or np.abs(np.array(free.values)[positions]).max() < 2:
            return free.fval - offset
        # A neighbour handed its photons to the test source and left. Keep it from doing so.
        limits[norms, 0] /= 2
        kept = minimum(cost, 0 * errors, 0.5, limits)
        return kept.fval - offset if np.abs(np.array(kept.values)[positions]).max() < 10 else np.nan

    expected, null = [], best(fitted)
    for pixel in pixels:
        spectrum = gl.PowerLaw(flux=known[0].spectrum.flux.value / 10, index=gl.Parameter(2, False), emin=field.edges[0], emax=field.edges[-1])
        expected.append(2 * (null - best(fitted.with_sources(gl.Source("test", gl.Point(positions[pixel]), spectrum)))))
    assert_within_tolerance(tsmap.ts.data.ravel()[pixels], expected)
