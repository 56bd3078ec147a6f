"""Where Chernoff's p-value for a source at a known position fails, beside the error that gammalike predicts for it."""

import numpy as np
from fields import lat_like
from scipy.stats import norm

import gammalike as gl
from gammalike.significance.regularity import TOLERATED, tail_error

FIELDS = {
    "above 10 GeV": ({"shape": 41, "edges": np.geomspace(1e4, 5e5, 12), "pixel": 0.05}, (30, 300, 3e3, 3e4, 3e5)),
    "above 100 MeV": ({"shape": 41, "edges": np.geomspace(100, 1e5, 13), "pixel": 0.2}, (300, 3e3, 3e4, 3e5, 3e6)),
}

if __name__ == "__main__":
    print(
        "Chernoff's p over the simulated one, with the predicted ratio in brackets. * marks where Chernoff is chosen.\n"
    )
    print("| Field | Background photons | 2σ | 3σ | 5σ |\n|---|---|---|---|---|")
    for name, (settings, levels) in FIELDS.items():
        for photons in levels:
            data, model = lat_like(**settings, counts=photons)
            centre = data.components[0].grid.coordinates[20, 20]
            curve = gl.calibrate(data, model, refit="none", region=(centre, 1e-3), simulations=20_000, seed=1)
            source = gl.Model([gl.Source("s", gl.Point(centre), gl.PowerLaw(density=1))])
            means, image = (gl.predict(data, one)[0].data.ravel() for one in (model, source))
            cells = []
            for sigma in (2, 3, 5):
                predicted = tail_error(image / means, means, sigma)
                cells.append(
                    f"{norm.sf(sigma) / curve.p_value(sigma**2).p:.2f} ({1 + predicted:.2f})"
                    f"{'*' * (predicted <= TOLERATED)}"
                )
            print(f"| {name} | {photons:,.0f} | {' | '.join(cells)} |", flush=True)
