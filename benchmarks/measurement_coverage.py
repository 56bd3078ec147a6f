"""How often limits and intervals hold the truth, and how often the tests raise false alarms.

Prints the tables of docs/validation.md.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from false_alarms import use_one_thread
from fields import lat_like

import gammalike as gl

sys.path.append(str(Path(__file__).parent.parent))
from tests import raw_files

FIELDS = {
    "sparse": {"shape": (24, 24), "edges": np.geomspace(1e4, 5e5, 7), "counts": 300, "pixel": 0.06},
    "dense": {"shape": (20, 20), "edges": np.geomspace(300, 3e4, 9), "counts": 1e5, "pixel": 0.2},
}
# The photons of a source of about 1σ in each.
FAINT = {"sparse": 2, "dense": 100}


@cache
def field(name):
    return lat_like(**FIELDS[name])[0]


def truth(name, photons, radius=None):
    data = field(name)
    position, (emin, emax) = data.components[0].counts.wcs.pixel_to_world(10.3, 9.6), data.energy_range
    shape = gl.Disk(position, radius=radius) if radius else gl.Point(position)
    unit = gl.Source("s", shape, gl.PowerLaw(flux=1, index=2.2, emin=emin, emax=emax))
    flux = photons / gl.predict(data, gl.Model([unit]))[0].data.sum()
    return gl.Model([gl.Background(), unit]).with_values({"s.flux": flux})


def holds(table, key, value):
    """Whether the limit, and the 68% interval, of each row hold the true value."""
    best, below, above, limit = (np.array(table[key + suffix]) for suffix in ("", "_errn", "_errp", "_ul"))
    return value <= limit, (best - below <= value * (1 + 1e-9)) & (value <= best + above)


def fluxes(name, strength, seed):
    model = truth(name, strength * FAINT[name])
    data, spectrum = gl.simulate(field(name), model, seed=seed), model["s"].spectrum
    points = gl.sed(data, model, "s").table
    bands = holds(points, "flux", np.array([spectrum.integral(*ends) for ends in points.iterrows("e_min", "e_max")]))
    whole = holds(gl.upper_limit(data, model, "s").table, "flux", spectrum.flux.value)
    return [one[row] for row, part in ((0, whole), (0, bands), (-1, bands)) for one in part]


def sizes(name, widths, seed):
    radius = widths * FIELDS[name]["pixel"]
    data = gl.simulate(field(name), truth(name, 40 * FAINT[name], radius), seed=seed)
    return [one[0] for one in holds(gl.extension(data, truth(name, 10), "s").table, "radius", radius)]


def null_statistics(name, seed):
    data = gl.simulate(field(name), model := truth(name, 20 * FAINT[name]), seed=seed)
    return gl.extension(data, model, "s").ts_extension, gl.curvature(data, model, "s", simulations=1, seed=seed).ts


def null_tests(name, pool, trials):
    """A test's p falls with its TS, so one p-value at the edge of the highest 5% checks its rate."""
    statistics, cells = np.array(list(pool.map(partial(null_statistics, name), range(trials), chunksize=20))), []
    for column, test in enumerate(
        (lambda *given, **options: gl.extension(*given, **options).significance, gl.curvature)
    ):
        seed = int(np.argsort(statistics[:, column])[round(0.95 * trials) - 1])
        data = gl.simulate(field(name), model := truth(name, 20 * FAINT[name]), seed=seed)
        chance = test(data, model, "s", simulations=1000, seed=1)
        cells.append(f"{chance.p:.1%} ({chance.method})")
    return cells


def residual_rates(name, seed):
    data = gl.simulate(field(name), model := gl.Model([gl.Background()]), seed=seed)
    sigma = gl.goodness_of_fit(data, model, seed=seed).residuals.data
    return [np.mean(sign * sigma > level) for level in (2, 3) for sign in (1, -1)]


def light_curve_chances(density, seed):
    """From photons that are drawn one by one, with no use of gammalike."""
    rows = raw_files.pointings(0, 3000)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(GAMMALIKE_DATA=temporary, GAMMALIKE_CACHE=temporary)
        raw_files.write_response(folder := Path(temporary))
        raw_files.write_spacecraft(folder / "spacecraft.fits", rows)
        photons = raw_files.draw_photons(rows, density, seed)
        raw_files.write_photons(folder / "photons.fits", photons, [(rows["START"][0], rows["STOP"][-1])])
        raw_files.write_cube(folder / "cube.fits", step=6.0)
        (folder / "config.yaml").write_text(raw_files.CONFIG)
        curve = gl.light_curve(*gl.load(folder / "config.yaml"), "target", bins=20, seed=seed)
    return curve.variability.p < 0.1, curve.flare.p < 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    trials = parser.parse_args().trials
    with ProcessPoolExecutor(initializer=use_one_thread) as pool:

        def rates(function, *arguments, digits=1):
            means = np.mean(list(pool.map(partial(function, *arguments), range(trials), chunksize=20)), axis=0)
            return [f"{mean:.{digits}%}" for mean in means]

        def row(*cells):
            print("|", " | ".join(map(str, cells)), "|", flush=True)

        print("| Field | Photons | Limit | Interval | Lowest band: limit | interval | Highest band: limit | interval |")
        for name in FIELDS:
            for strength in (0, 1, 3, 30):
                row(name, strength * FAINT[name], *rates(fluxes, name, strength))
        print("| Field | Radius | Limit | Interval |")
        for name in FIELDS:
            for widths in (0.5, 3):
                row(name, f"{widths * FIELDS[name]['pixel']:.2g}°", *rates(sizes, name, widths))
        print("| Field | Extension | Curvature | Above 2σ | Below −2σ | Above 3σ | Below −3σ |")
        for name in FIELDS:
            row(name, *null_tests(name, pool, trials), *rates(residual_rates, name, digits=2))
        print("| Density at 1 GeV | Variable | Flare |")
        for density in (0, 5e-10, 1e-8):
            row(f"{density:g}", *rates(light_curve_chances, density))


if __name__ == "__main__":
    main()
