"""False alarms, TS and coverage when the diffuse model is wrong in ways that the prior on its error does not assume.

Each true sky is made on a grid wider than the field, and then convolved with the PSF by an FFT.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np
from false_alarms import use_one_thread
from scipy.fft import irfft2, rfft2
from scipy.ndimage import gaussian_filter
from scipy.optimize import brentq

import gammalike as gl
from gammalike.models.sources import SEARCH_INDICES

RATE, EXPOSURE, WHOLE, GAMMA = 0.05, 5e11, 192, 2.2
# The pixels to a side and their size, and the energy edges.
FIELDS = {"100 MeV": (40, 0.15, np.geomspace(100, 1e5, 10)), "1 GeV": (40, 0.125, np.geomspace(1e3, 1e5, 7))}


def width(energy):
    return np.hypot(2.2 * (energy / 100) ** -0.8, 0.04)


def intensity(pixel, edges, offset=0.0):
    """A ridge with clouds, as bright as the plane at l = 30°, in photons per cm², second and steradian."""
    y, x = (np.indices((WHOLE, WHOLE)) - (WHOLE - 1) / 2) * pixel
    y = y - offset
    ridge = np.exp(-0.5 * ((y - 0.15 * np.sin(0.6 * x)) / 0.7) ** 2) * (
        1 + 0.25 * np.sin(1.3 * x + 0.7) * np.cos(0.9 * y)
    )
    return 4e-5 * -np.diff(4 / (1 + 3 * (edges / 1e3) ** 0.8) / (1 + edges / 3e3) ** 0.8)[:, None, None] * (ridge + 0.3)


def counts_of(name, sky):
    side, pixel, edges = FIELDS[name]
    squares = (((np.indices((WHOLE, WHOLE)) + WHOLE // 2) % WHOLE - WHOLE // 2) ** 2).sum(axis=0) * pixel**2
    kings = (1 + squares / (2 * GAMMA * width(np.sqrt(edges[1:] * edges[:-1]))[:, None, None] ** 2)) ** -GAMMA
    seen = irfft2(rfft2(sky) * rfft2(kings / kings.sum(axis=(1, 2), keepdims=True)))
    inside = slice((WHOLE - side) // 2, (WHOLE + side) // 2)
    return seen[:, inside, inside].clip(0) * EXPOSURE * np.radians(pixel) ** 2


@cache
def field(name):
    side, pixel, edges = FIELDS[name]
    grid, energies = gl.WcsGrid.around((30, 0), side, pixel, frame="galactic"), np.geomspace(edges[0], edges[-1], 40)
    background = counts_of(name, intensity(pixel, edges))
    component = gl.Component(
        gl.SkyMap(np.random.default_rng(0).poisson(background), grid, edges),
        exposure=EXPOSURE,
        psf=gl.KingPSF(width(energies), GAMMA, energies=energies),
        background=background,
    )
    return gl.Dataset(component), gl.Model([gl.Background()])


def blobs(size, scale, pixel, random):
    """A field whose correlation is a Gaussian of this scale."""
    values = gaussian_filter(random.normal(size=(WHOLE, WHOLE)), scale / pixel / 2**0.5, mode="wrap")
    return size * values / values.std()


def all_scales(size, random):
    """With the same power in every octave."""
    wavenumbers = np.hypot(np.fft.fftfreq(WHOLE)[:, None], np.fft.rfftfreq(WHOLE))
    values = irfft2(rfft2(random.normal(size=(WHOLE, WHOLE))) / np.where(wavenumbers, wavenumbers, np.inf))
    return size * values / values.std()


def true_sky(error, name, random):
    _, pixel, edges = FIELDS[name]
    sky, logs = intensity(pixel, edges), np.log(np.sqrt(edges[1:] * edges[:-1]) / 1e3)[:, None, None]
    match error:
        case "none":
            return sky
        case "3% at 2°" | "5% at 1°" | "10% at 0.5°":
            size, scale = error.removesuffix("°").split("% at ")
            return sky * (1 + blobs(float(size) / 100, float(scale), pixel, random))
        case "5% on all scales":
            return sky * (1 + all_scales(0.05, random))
        case "index off by 0.04 at 1°":
            return sky * np.exp(blobs(0.04, 1.0, pixel, random) * logs)
        case "ridge 0.1° off":
            return intensity(pixel, edges, 0.1)
        case "a 5° hard patch missing":
            y, x = (np.indices((WHOLE, WHOLE)) - WHOLE / 2) * pixel - random.uniform(-2.5, 2.5, (2, 1, 1))
            # It has a tenth of the ridge's brightness at 1 GeV, and an index that is lower by 0.5.
            return sky + 0.1 * sky.max(axis=(1, 2), keepdims=True) * np.exp(logs / 2) * (np.hypot(x, y) < 2.5)


ERRORS = [
    *("none", "3% at 2°", "5% at 1°", "10% at 0.5°", "5% on all scales"),
    *("index off by 0.04 at 1°", "ridge 0.1° off", "a 5° hard patch missing"),
]


def drawn(error, name, seed, source=None):
    (data, _), random = field(name), np.random.default_rng([seed, ERRORS.index(error)])
    means = counts_of(name, true_sky(error, name, random))
    return data.with_counts([random.poisson(means + (gl.predict(data, gl.Model([source]))[0].data if source else 0))])


@cache
def shared_calibration(error, name):
    """Of one such field. It serves for all, which halves the time."""
    options = {"index": SEARCH_INDICES, "precision": 0.05, "sigma": 3, "seed": 1}
    return gl.calibrate(drawn(error, name, 10**6), field(name)[1], **options)


def false_alarm(error, name, seed):
    """The highest global sigma that a search reports, or −∞; and the size of the error that it learns."""
    calibration, data = shared_calibration(error, name), drawn(error, name, seed)
    found = gl.find_sources(data, field(name)[1], false_alarm=RATE, calibration=calibration, seed=seed)
    return max(found.table["sigma_global"], default=-np.inf), found.systematics.size


def false_alarms(pool, first, fields):
    print("| Error | From | Fields with a source | Above 3σ | Median size learnt |\n|---|---|---|---|---|")
    for name in FIELDS:
        for error in ERRORS:
            seeds = range(first, first + fields)
            sigmas, sizes = np.array(list(pool.map(partial(false_alarm, error, name), seeds, chunksize=5))).T
            shares = f"{np.mean(sigmas > -np.inf):.1%} | {np.mean(sigmas > 3):.1%} | {np.median(sizes):.1%}"
            print(f"| {error} | {name} | {shares} |", flush=True)


def source_of(name, ts, shape=None):
    """One of index 2.2 beside the ridge, with this expected TS when the model is right and known."""
    (data, model), edges = field(name), FIELDS[name][2]
    position = data.components[0].counts.wcs.pixel_to_world(22.3, 16.6)

    def source(flux):
        spectrum = gl.PowerLaw(flux=flux, index=2.2, emin=edges[0], emax=edges[-1])
        return gl.Source("real", (shape or gl.Point)(position), spectrum)

    null, unit = (gl.predict(data, one)[0].data for one in (model, gl.Model([source(1.0)])))
    return source(
        brentq(
            lambda flux: 2 * ((null + flux * unit) * np.log1p(flux * unit / null) - flux * unit).sum() - ts,
            0,
            1e-5,
            xtol=1e-16,
        )
    )


def kept_ts(name, seed):
    """With a right model: a point's TS over its statistical TS, and a disk's global sigma."""
    (_, model), calibration = field(name), shared_calibration("none", name)
    point, disk = source_of(name, 49), source_of(name, 200, partial(gl.Disk, radius=0.5))
    options = {"index": SEARCH_INDICES, "region": (point.position, 0.3)}
    data = drawn("none", name, seed, point)
    heights = [np.nanmax(gl.ts_map(data, model, systematics=one, **options).ts.data) for one in (True, False)]
    found = gl.find_sources(drawn("none", name, seed, disk), model, calibration=calibration, seed=seed).table
    return heights[0] / heights[1], max(found["sigma_global"], default=0.0)


def right_model(pool, first, fields):
    print(
        "| From | Mean share of TS kept | Fields that keep 90% | Disk above 5σ | Its median σ |\n|---|---|---|---|---|"
    )
    for name in FIELDS:
        shares, sigmas = np.array(list(pool.map(partial(kept_ts, name), range(first, first + fields)))).T
        cells = (
            f"{shares.mean():.1%} | {np.mean(shares > 0.9):.0%} | {np.mean(sigmas > 5):.0%} | {np.median(sigmas):.1f}"
        )
        print(f"| {name} | {cells} |", flush=True)


def covers(error, name, seed):
    """With and without the allowance: whether the 68% flux interval and the 95% ellipse hold the truth."""
    source = source_of(name, 200)
    data, model = drawn(error, name, seed, source), field(name)[1].with_sources(source).frozen("real.index")
    held = []
    for systematics in (True, False):
        flux = gl.fit(data, model, systematics=systematics).model.parameters["real.flux"]
        place = gl.localize(data, model, "real", systematics=systematics)
        offset = place.position.spherical_offsets_to(source.position)
        held += [
            abs(flux.value - source.parameters["flux"].value) < flux.error,
            place.ellipse_95.contains(*(one.deg for one in offset)),
        ]
    return held


def coverage(pool, first, fields):
    print(
        "| Error | From | 68% flux | 95% position | 68% flux, plain | 95% position, plain |\n|---|---|---|---|---|---|"
    )
    for name in FIELDS:
        for error in ("5% at 1°", "10% at 0.5°"):
            held = np.mean(
                list(pool.map(partial(covers, error, name), range(first, first + fields), chunksize=5)), axis=0
            )
            print(f"| {error} | {name} |", *(f"{share:.1%} |" for share in held), flush=True)


def peak_ts(error, name, ts, seed):
    """With the error learnt, and with 3% weights: the highest TS of the field, or if `ts` is given near its source."""
    source, model = source_of(name, ts) if ts else None, field(name)[1]
    data = drawn(error, name, seed, source)
    options = {"index": 2.2, "region": source and (source.position, 0.3)}
    maps = (
        gl.ts_map(data, model, **options),
        gl.ts_map(gl.likelihood_weights(data, 0.03).data, model, systematics=False, **options),
    )
    return [np.nanmax(one.ts.data) for one in maps]


def sensitivity(pool, first, fields):
    """Each method's threshold is what 5% of these empty fields exceed, so their false-alarm rates are equal."""
    print("| Error | From | Flux detected half the time | With 3% weights | Ratio |\n|---|---|---|---|---|")
    strengths = (20, 40, 80, 160, 400)
    for name in FIELDS:
        for error in ("5% at 1°",):
            peaks = [
                np.array(
                    list(
                        pool.map(
                            partial(peak_ts, error, name, ts), range(first, first + (fields // 4 if ts else fields))
                        )
                    )
                )
                for ts in (0, *strengths)
            ]
            thresholds, medians = np.quantile(peaks[0], 1 - RATE, axis=0), np.median(peaks[1:], axis=1)
            fluxes = np.log([source_of(name, ts).parameters["flux"].value for ts in strengths])
            learnt, weighted = (
                np.exp(np.interp(np.log(level), np.log(one), fluxes, np.nan, np.nan))
                for level, one in zip(thresholds, medians.T, strict=True)
            )
            print(f"| {error} | {name} | {learnt:.2e} | {weighted:.2e} | {learnt / weighted:.2f} |", flush=True)


STUDIES = {"alarms": false_alarms, "right": right_model, "coverage": coverage, "sensitivity": sensitivity}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--fields", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    with ProcessPoolExecutor(initializer=use_one_thread) as pool:
        STUDIES[options.study](pool, options.first, options.fields)
