"""How often `find_sources(false_alarm=0.05)` reports a source in fields that have none.

The background is fitted in each field, and all share one calibration. A few also get their own.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from fields import lat_like

import gammalike as gl
from gammalike.likelihood.prediction import null_simulator
from gammalike.models.sources import SEARCH_INDICES

RATE = 0.05
DENSE = {"shape": 40, "edges": np.geomspace(100, 1e5, 9), "counts": 4e5, "pixel": 0.2}
CASES = {
    "sparse, above 10 GeV": {"shape": 40, "edges": np.geomspace(1e4, 5e5, 9), "counts": 1000, "pixel": 0.05},
    "dense, from 100 MeV": DENSE,
    "dense, with weights and effective counts": DENSE
    | {"weights": np.array([0.02, 0.08, 0.3, 0.7, 0.95, 1, 1, 1])[:, None, None] * np.linspace(0.6, 1, 40)},
}


def reports(case, calibration, seeds):
    data, model = lat_like(**CASES[case])
    simulate = null_simulator(data, model)
    searches = (
        gl.find_sources(simulate(np.random.default_rng(seed)), model, false_alarm=RATE, calibration=calibration)
        for seed in seeds
    )
    return sum(len(found.table) > 0 for found in searches)


def use_one_thread():
    os.environ["GAMMALIKE_THREADS"] = "1"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fields", type=int, default=2000)
    total = parser.parse_args().fields
    print(f"{total} fields each. Three standard errors: {3 * np.sqrt(RATE * (1 - RATE) / total):.1%}.\n")
    print(
        "| Field | Shared threshold | Fields with a source | p at that threshold, from three fields' own calibrations |"
        "\n|---|---|---|---|"
    )
    for case, settings in CASES.items():
        data, model = lat_like(**settings)
        shared = gl.calibrate(data, model, index=SEARCH_INDICES, precision=0.035, sigma=2, seed=1)
        threshold, simulate = shared.threshold(false_alarm=RATE), null_simulator(data, model)
        own = [
            gl.find_sources(simulate(np.random.default_rng(seed)), model, false_alarm=RATE, seed=seed).calibration
            for seed in range(3)
        ]
        with ProcessPoolExecutor(initializer=use_one_thread) as pool:
            found = sum(pool.map(partial(reports, case, shared), np.array_split(np.arange(total), 20)))
        checks = ", ".join(f"{one.p_value(threshold).p:.3f} ± {one.p_value(threshold).error:.3f}" for one in own)
        print(f"| {case} | {threshold:.2f} | {found / total:.2%} | {checks} |", flush=True)
