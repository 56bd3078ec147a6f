"""Times every function and command on simulated fields, and with ten times the area, photons, sources or components.

Tracing memory slows the Python parts, so the base times are somewhat longer than in real use.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from fields import lat_like

import gammalike as gl

FIELDS = {
    "sparse": {"shape": 150, "edges": np.geomspace(5e3, 5e5, 13), "counts": 1e4, "pixel": 0.05, "seed": 11},
    "dense": {"shape": 80, "edges": np.geomspace(100, 1e5, 19), "counts": 5e5, "pixel": 0.125, "seed": 12},
}
NAME = "source 0"
# Results that are worked out on first use are asked for.
FUNCTIONS = {
    "predict": gl.predict,
    "simulate": gl.simulate,
    "fit": gl.fit,
    "fit().table": lambda data, model: gl.fit(data, model).table,
    "ts_map": gl.ts_map,
    "evidence_map": gl.evidence_map,
    "plr_map": gl.plr_map,
    "limit_map": gl.limit_map,
    "sensitivity_map": gl.sensitivity_map,
    "localize": lambda data, model: gl.localize(data, model, NAME),
    "find_sources": lambda data, model: gl.find_sources(data, gl.Model(model.backgrounds), seed=1),
    "calibrate": lambda data, model: gl.calibrate(data, model, seed=1),
    "source_significance": lambda data, model: gl.source_significance(data, model, NAME, seed=1),
    "compare": lambda data, model: gl.compare(data, model, model.freed("background.tilt"), simulations=100, seed=1),
    "evidence": lambda data, model: gl.evidence(data, model, NAME, seed=1),
    "plr": lambda data, model: gl.plr(data, model, NAME, seed=1),
    "posterior": lambda data, model: gl.posterior(data, model, NAME, seed=1),
    "simulate_fits": lambda data, model: gl.simulate_fits(data, model, simulations=5, seed=1),
    "detection_probability": lambda data, model: gl.detection_probability(
        data, model, NAME, [model[NAME].parameters["flux"].value], simulations=5, seed=1
    ),
    "upper_limit": lambda data, model: gl.upper_limit(data, model, NAME),
    "sed": lambda data, model: gl.sed(data, model, NAME),
    "curvature": lambda data, model: gl.curvature(data, model, NAME, simulations=20, seed=1),
    "extension": lambda data, model: gl.extension(data, model, NAME).table,
    "goodness_of_fit": lambda data, model: gl.goodness_of_fit(data, model, seed=1),
    "likelihood_weights": lambda data, model: gl.likelihood_weights(data, 0.03),
}
COMMANDS = {
    **{name: [] for name in ("simulate", "fit", "tsmap", "find", "calibrate", "limitmap", "residuals", "weights")},
    **{name: [NAME] for name in ("localize", "significance", "limit", "sed", "extension")},
}


def fields(name):
    """The base field, and then its four tenfold ones."""
    base = FIELDS[name] | {"sources": 5}
    area, photons = {"shape": round(base["shape"] * 10**0.5)}, {"counts": 10 * base["counts"]}
    return [lat_like(**base | change) for change in ({}, area | photons, photons, {"sources": 50}, {"components": 10})]


def measure(work, data, model):
    """Seconds and peak bytes."""
    tracemalloc.start()
    start = time.perf_counter()
    work(data, model)
    result = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array(result)


def time_functions(name, only):
    print(f"\n| {name} | Base | 10× area | 10× photons | 10× sources | 10× components |\n|---|---|---|---|---|---|")
    cases = fields(name)
    for label in only or FUNCTIONS:
        FUNCTIONS[label](*cases[0])
        usual, *larger = (measure(FUNCTIONS[label], *case) for case in cases)
        growth = " | ".join("{:.3g}×, {:.2g}×".format(*np.round(one / usual, 1)) for one in larger)
        print(f"| `{label}` | {usual[0]:.2g} s, {usual[1] / 1e6:.0f} MB | {growth} |", flush=True)


def time_commands(only):
    print("\n| Command | sparse | dense, with 10× area |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as top:
        folders = [Path(top, name) for name in FIELDS]
        for folder, (data, model) in zip(folders, (fields("sparse")[0], fields("dense")[1]), strict=True):
            data.write(folder / "data.fits")
            model.write(folder / "model.fits")
            (folder / "config.yaml").write_text("data: {dataset: data.fits}\nmodel: {saved: model.fits}\n")
        for command in only or COMMANDS:
            cells = []
            for folder in folders:
                start, words = time.perf_counter(), [command, "config.yaml", *COMMANDS[command]]
                subprocess.run([sys.executable, "-m", "gammalike", *words], cwd=folder, check=True, capture_output=True)
                cells.append(f"{time.perf_counter() - start:.1f} s")
            print(f"| `{command}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=[*FIELDS, "commands"])
    parser.add_argument("only", nargs="*", help="the rows to run; by default all")
    given = parser.parse_args()
    time_commands(given.only) if given.table == "commands" else time_functions(given.table, given.only)
