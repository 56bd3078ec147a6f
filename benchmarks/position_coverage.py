"""How often position regions hold the truth, and how flux errors compare with the scatter.

Injects a source with an expected TS of 50 at a random place in a pixel, and localises it from a wrong start.
"""

import argparse

import numpy as np
from astropy.coordinates import SkyCoord
from fields import lat_like
from scipy.optimize import brentq

import gammalike as gl

SPARSE = {"shape": 40, "edges": np.geomspace(1e4, 5e5, 12), "counts": 1000, "pixel": 0.05}
DENSE = {"shape": 40, "edges": np.geomspace(100, 1e5, 13), "counts": 4e5, "pixel": 0.2}
MEDIUM = {"shape": 40, "edges": np.geomspace(1e3, 5e5, 12), "counts": 2e4, "pixel": 0.1}
CASES = {
    "sparse": (SPARSE, (83.6, 22.0), "icrs"),
    "sparse, on the pole": (SPARSE, (0, 90), "icrs"),
    "sparse, across longitude 0": (SPARSE, (0, 0), "galactic"),
    "dense": (DENSE, (83.6, 22.0), "icrs"),
    "dense, on the Galactic pole": (DENSE, (0, 90), "galactic"),
    "dense, across right ascension 0": (DENSE, (0, -30), "icrs"),
    "medium": (MEDIUM, (83.6, 22.0), "icrs"),
}


def study(settings, centre, frame, trials, random):
    data, background = lat_like(**settings, centre=centre, frame=frame)
    middle, (emin, emax) = SkyCoord(*centre, unit="deg", frame=frame).icrs, data.energy_range

    def model(position, flux, index=2.2):
        return background.with_sources(
            gl.Source("s", gl.Point(position), gl.PowerLaw(flux=flux, index=index, emin=emin, emax=emax))
        )

    def expected_ts(log_flux):
        truth = model(middle, 10**log_flux)
        return gl.fit(data.with_counts(gl.predict(data, truth)), truth).table["ts"][0]

    flux = 10 ** brentq(lambda log_flux: expected_ts(log_flux) - 50, -12, -6, xtol=1e-3)
    inside, pulls, strengths = [], [], []
    for _ in range(trials):
        truth = middle.directional_offset_by(
            random.uniform(0, 2 * np.pi), np.radians(2 * settings["pixel"] * random.uniform() ** 0.5)
        )
        where = gl.localize(gl.simulate(data, model(truth, flux), seed=random), model(middle, 3 * flux, 2.0), "s")
        angle, distance = where.position.position_angle(truth).rad, where.position.separation(truth).deg
        inside.append(
            [
                ellipse.contains(distance * np.sin(angle), distance * np.cos(angle))
                for ellipse in (where.ellipse_68, where.ellipse_95)
            ]
        )
        pulls.append((where.table["flux"][0] - flux) / where.table["flux_error"][0])
        strengths.append(where.ts)
    return np.median(strengths), *np.mean(inside, axis=0), np.mean(pulls), np.std(pulls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    errors = [3 * np.sqrt(rate * (1 - rate) / trials) for rate in (0.68, 0.95)]
    print(f"{trials} injections each. Three standard errors: {errors[0]:.1%} at 68% and {errors[1]:.1%} at 95%.\n")
    print(
        "| Field | Median TS | Inside 68% | Inside 95% | Flux pull mean | Flux pull width |\n|---|---|---|---|---|---|"
    )
    for seed, (name, case) in enumerate(CASES.items(), start=200):
        ts, inner, outer, mean, width = study(*case, trials, np.random.default_rng(seed))
        print(f"| {name} | {ts:.0f} | {inner:.1%} | {outer:.1%} | {mean:.2f} | {width:.2f} |", flush=True)
