"""TS maps against a slow plain sum and against full iminuit fits."""

from functools import partial

import numpy as np
import pytest
from iminuit import Minuit
from scipy.optimize import brentq

import gammalike as gl
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps import accuracy, scanner
from gammalike.likelihood.poisson import SkyLikelihood
from tests import fields
from tests.fields import FIELDS

# Plain sums and fits take the model as exact.
ts_map, fit = (partial(verb, systematics=False) for verb in (gl.ts_map, gl.fit))


def prefer_lattices(data, profiles, targets, parameters, choice):
    return 1e15 if choice is accuracy.EXACT else accuracy.cost(data, profiles, targets, parameters, choice)


@pytest.fixture(autouse=True)
def never_all_exact(monkeypatch):
    """These fields are small enough to be summed exactly, which would leave the fast sums untested."""
    monkeypatch.setattr(scanner, "cost", prefer_lattices)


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
    sources = (
        field.source("a", 0.3 * apart, 0.4 * apart, photons * brightness),
        field.source("b", -apart, -apart, photons, 2.6),
    )
    data, _ = field.observe(*sources)
    tsmap = ts_map(data, gl.Model([gl.Background()]), index=2.2, refit="none")
    pixels = sample_pixels(tsmap, 14, sources)
    counts, positions = data.components[0].counts.data, field.grid.coordinates.ravel()
    ts, flux = np.transpose(
        [plain_ts(counts, field.bin_weights, field.background, field.unit_source(positions[p], 2.2)) for p in pixels]
    )
    assert_within_tolerance(tsmap.ts.data.ravel()[pixels], ts)
    allowed = 0.02 * np.nan_to_num(tsmap.flux_error.data.ravel()[pixels]) + 0.005 * flux
    assert (np.abs(tsmap.flux.data.ravel()[pixels] - flux) <= allowed).all()


def minimum(cost, start, errors, limits):
    minuit = Minuit(cost, start)
    minuit.errordef, minuit.errors, minuit.limits, minuit.tol = 0.5, errors, limits, 0.01
    # Footprints are stored in single precision, so Minuit's differences must be wider than usual.
    minuit.precision = 1e-7
    return minuit.migrad().migrad()


def neighbourhood(name, brightness=1):
    """Two sources in the model, one of them bright, and one that is missing from it."""
    make, photons, apart = FIELDS[name]
    field = make()
    known = (
        field.source("faint", 0.31 * apart, 0.43 * apart, 3 * photons),
        field.source("bright", -apart, 0.1 * apart, 60 * photons, 2.4),
    )
    data, model = field.observe(*known, field.source("new", 0.1 * apart, 0.1 * apart, 1.5 * photons * brightness))
    return field, data, model.without("new"), known


@pytest.mark.parametrize(
    ("name", "brightness", "samples"),
    [
        *((name, brightness, 8) for name in ("sparse", "dense", "masked", "HEALPix") for brightness in (1, 100)),
        ("weighted", 100, 2),
        ("wide high-latitude CAR", 1, 2),
    ],
)
def test_refitted_norms_match_iminuit(name, brightness, samples):
    field, data, model, known = neighbourhood(name, brightness)
    tsmap = ts_map(data, model)
    counts, weights = data.components[0].counts.data.ravel(), field.bin_weights.ravel()
    templates = [field.background.ravel()] + [field.plain_counts(s.position, s.spectrum).ravel() for s in known]

    def best(templates):
        shapes = np.array([template / (weights @ template) for template in templates])
        start = [weights @ template for template in templates[:3]] + [10] * (len(templates) - 3)
        seen, reference = (counts > 0) & (weights > 0), start[:3] @ shapes[:3]

        weighted, ratios = (weights * counts)[seen], shapes[:, seen] / reference[seen]

        def logarithm(photons):
            return weighted @ np.log(photons @ ratios)

        return minimum(lambda photons: photons.sum() - logarithm(photons), start, np.sqrt(start), (0, None)).fval

    pixels, positions, null = sample_pixels(tsmap, samples, known), field.grid.coordinates.ravel(), best(templates)
    expected = [2 * (null - best([*templates, field.unit_source(positions[p], 2.0).ravel()])) for p in pixels]
    assert_within_tolerance(tsmap.ts.data.ravel()[pixels], expected)


@pytest.mark.parametrize("name", ["sparse", "dense", "wide high-latitude CAR", "HEALPix"])
def test_refitting_everything_matches_iminuit(name):
    field, data, model, known = neighbourhood(name)
    fitted = fit(data, model.freed("background.tilt", "faint.position", "bright.position")).model
    region = np.zeros(field.grid.size, bool)
    region[pixels := sample_pixels(ts_map(data, fitted), 6, known)] = True
    tsmap = ts_map(data, fitted, refit="all", region=region.reshape(field.grid.shape))
    folder, positions = Design(data), field.grid.coordinates.ravel()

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
        if (np.array(free.values)[norms] > limits[norms, 0] / 2).all() or np.abs(
            np.array(free.values)[positions]
        ).max() < 2:
            return free.fval - offset
        # A neighbour handed its photons to the test source and left. Keep it from doing so.
        limits[norms, 0] /= 2
        kept = minimum(cost, 0 * errors, 0.5, limits)
        return kept.fval - offset if np.abs(np.array(kept.values)[positions]).max() < 10 else np.nan

    expected, null = [], best(fitted)
    for pixel in pixels:
        spectrum = gl.PowerLaw(
            flux=known[0].spectrum.flux.value / 10,
            index=gl.Parameter(2, False),
            emin=field.edges[0],
            emax=field.edges[-1],
        )
        expected.append(2 * (null - best(fitted.with_sources(gl.Source("test", gl.Point(positions[pixel]), spectrum)))))
    assert_within_tolerance(tsmap.ts.data.ravel()[pixels], expected)


@pytest.fixture(scope="module")
def soft_and_hard():
    field = fields.dense()
    soft, hard = field.source("soft", 2, 2, 6000, 3.2), field.source("hard", -2, -1, 60, 1.3)
    return field.observe(soft, hard)[0], gl.Model([gl.Background()]), soft, hard


def test_several_indices_give_the_best_of_their_maps(soft_and_hard):
    data, model, soft, hard = soft_and_hard
    both = ts_map(data, model, index=[1.5, 3.0])
    assert_within_tolerance(
        both.ts.data, np.maximum(*(ts_map(data, model, index=index).ts.data for index in (1.5, 3.0)))
    )
    assert (both.index.at(soft.position), both.index.at(hard.position)) == (3.0, 1.5)


def test_a_region_gives_its_part_of_the_whole_map(soft_and_hard):
    data, model, _, hard = soft_and_hard
    part, whole = ts_map(data, model, region=(hard.position, 1.0)), ts_map(data, model)
    inside = whole.ts.coordinates.separation(hard.position).deg < 1
    assert np.array_equal(np.isfinite(part.ts.data), inside)
    assert_within_tolerance(part.ts.data[inside], whole.ts.data[inside])


def test_the_number_of_threads_changes_nothing(soft_and_hard, monkeypatch):
    maps = []
    for threads in "13":
        monkeypatch.setenv("GAMMALIKE_THREADS", threads)
        maps.append(ts_map(*soft_and_hard[:2]).ts.data)
    assert np.array_equal(*maps)


def test_flux_errors_are_those_of_a_fit():
    field, data, model, known = neighbourhood("dense")
    tsmap = ts_map(data, model)
    spectrum = gl.PowerLaw(flux=1e-9, index=gl.Parameter(2, False), emin=field.edges[0], emax=field.edges[-1])
    norms = model.frozen(*(f"{source.name}.index" for source in known))
    fitted = (
        fit(data, norms.with_sources(gl.Source("test", gl.Point(tsmap.peak), spectrum))).model["test"].spectrum.flux
    )
    assert tsmap.flux.at(tsmap.peak) == pytest.approx(fitted.value, rel=0.01, abs=0)
    assert tsmap.flux_error.at(tsmap.peak) == pytest.approx(fitted.error, rel=0.03, abs=0)


def test_components_with_different_grids_make_one_map_that_matches_the_plain_sum():
    centre = fields.sparse().centre
    parts = [
        fields.sparse(shape=(30, 30)),
        fields.Field(gl.WcsGrid.around(centre, (25, 21), 0.13, frame="galactic"), np.geomspace(1e3, 5e3, 4), 4000),
        fields.Field(gl.HealpixGrid.around(centre, 1.2, 512), np.geomspace(2e3, 2e4, 3), 400, 0.6),
    ]
    spectrum = gl.PowerLaw(density=2e-12)
    inner, outer = (
        gl.Source(name, gl.Point(fields.offset(centre, east, 0.2)), spectrum)
        for name, east in (("in", 0.3), ("out", -1.1))
    )
    data = gl.simulate(
        gl.Dataset([part.component for part in parts]), gl.Model([gl.Background(), inner, outer]), seed=1
    )
    tsmap = ts_map(data, gl.Model([gl.Background()]), refit="none")
    assert tsmap.peak.separation(inner.position).deg < 0.06
    assert tsmap.ts.at(outer.position) > 25

    def joined(arrays):
        return np.concatenate([array.ravel() for array in arrays])

    counts, null = joined(c.counts.data for c in data.components), joined(part.background for part in parts)
    pixels, positions = sample_pixels(tsmap, 14, [outer]), tsmap.ts.coordinates.ravel()
    expected = [
        plain_ts(counts, 1, null, joined(part.plain_counts(positions[p], lambda e: 1e3 / e**2) for part in parts))[0]
        for p in pixels
    ]
    assert_within_tolerance(tsmap.ts.data.ravel()[pixels], expected)


@pytest.mark.parametrize(
    "grid",
    [gl.HealpixGrid(16, frame="galactic"), gl.WcsGrid.around((0, 0), (36, 72), 5, projection="CAR")],
    ids=["HEALPix", "CAR"],
)
def test_a_map_of_the_whole_sky_has_no_seams(grid, monkeypatch):
    counts = gl.SkyMap(np.zeros((2, *grid.shape)), grid, [100, 300, 1000])
    background = 200 * grid.solid_angles.reshape(grid.shape)
    component = gl.Component(counts, exposure=1e9, psf=gl.KingPSF([12, 3], energies=[100, 1000]), background=background)
    sources = [
        gl.Source(f"{ra}", gl.Point(ra, dec), gl.PowerLaw(flux=1e-7, emin=100, emax=1000))
        for ra, dec in ((179, 3), (20, 88), (86, 29))
    ]
    model = gl.Model([gl.Background()])
    data = gl.simulate(gl.Dataset(component), model.with_sources(*sources), seed=1)
    fast = ts_map(data, model).ts.data
    monkeypatch.setattr(scanner, "cost", lambda *arguments: arguments[-1] is not accuracy.EXACT)
    assert_within_tolerance(fast, ts_map(data, model).ts.data)


def test_no_result_is_claimed_where_there_is_no_exposure():
    field = fields.sparse()
    y, x = np.indices(field.grid.shape)
    exposed = np.hypot(x - 28, y - 24) > 9
    component = field.component.with_options(exposure=1e11 * exposed, background=field.background * exposed)
    source, model = field.source("s", 0.62, 0, 300), gl.Model([gl.Background()])
    data = gl.simulate(gl.Dataset(component), model.with_sources(source), seed=1)
    tsmap, found = ts_map(data, model), gl.find_sources(data, model)
    others = gl.evidence_map(data, model).values, gl.limit_map(data, model).flux, gl.sensitivity_map(data, model).flux
    for image in (tsmap.ts, *others):
        assert np.array_equal(np.isfinite(image.data), exposed)
    assert tsmap.peak.separation(source.position).deg < 0.05
    assert len(found.table) == 1
    assert abs(found.table["flux"][0] - 3e-9) < 3 * found.table["flux_error"][0]


def test_a_map_of_no_photons_is_zero():
    tsmap = ts_map(fields.sparse().empty, gl.Model([gl.Background()]))
    assert not tsmap.ts.data.any()
    assert not tsmap.flux.data.any()


def test_a_map_reopens_and_plots(soft_and_hard, tmp_path):
    tsmap = ts_map(*soft_and_hard[:2], index=[2, 3])
    tsmap.write(tmp_path / "map.fits")
    again = gl.read(tmp_path / "map.fits")
    assert (again.indices, again.refit, repr(again)) == ((2, 3), "norms", repr(tsmap))
    assert np.array_equal(again.flux_error.data, tsmap.flux_error.data)
    assert np.array_equal(again.plot().images[0].get_array(), np.sqrt(tsmap.ts.data))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refit": "norm"}, "Did you mean 'norms'"),
        ({"index": []}, "index"),
        ({"index": np.nan}, "index"),
        ({"region": ((0, 0), 1)}, "no pixel with data"),
    ],
)
def test_bad_settings_are_refused(soft_and_hard, options, message):
    with pytest.raises(gl.InputError, match=message):
        ts_map(*soft_and_hard[:2], **options)


@pytest.mark.parametrize("photons", np.geomspace(5e3, 3e5, 8))
def test_a_source_that_outshines_the_whole_background_has_the_ts_of_a_fit(photons):
    field = fields.sparse(shape=(30, 31))
    data, truth = field.observe(field.source("s", 0.01, 0.02, photons))
    tsmap = ts_map(data, truth.without("s"))
    (row,) = fit(
        data, truth.replaced(gl.Source("s", gl.Point(tsmap.peak), truth["s"].spectrum)).frozen("s.index")
    ).table
    assert tsmap.ts.at(tsmap.peak) == pytest.approx(row["ts"], rel=1e-3)
    assert abs(tsmap.flux.at(tsmap.peak) - row["flux"]) < 0.5 * row["flux_error"]


ANGLES = np.linspace(0, 0.3, 100)
AWKWARD_PSFS = {
    "cut off while high": lambda: gl.TablePSF(ANGLES, gl.KingPSF(0.12).density(0, ANGLES)),
    "as wide as the field": lambda: gl.GaussianPSF(2.0),
}


@pytest.mark.parametrize("name", AWKWARD_PSFS)
def test_awkward_psfs_keep_the_tolerance(name):
    field, model = fields.sparse(), gl.Model([gl.Background()])
    source = field.source("s", 0.3, 0.2, 100 if "cut" in name else 2000)
    data = gl.simulate(
        gl.Dataset(field.component.with_options(psf=AWKWARD_PSFS[name]())), model.with_sources(source), seed=1
    )
    tsmap, positions = ts_map(data, model), field.grid.coordinates.ravel()
    pixels = sample_pixels(tsmap, 30)
    models = [
        model.with_sources(gl.Source("s", gl.Point(positions[p]), source.spectrum)).frozen("s.index") for p in pixels
    ]
    assert_within_tolerance(tsmap.ts.data.ravel()[pixels], [fit(data, one).table["ts"][0] for one in models])
