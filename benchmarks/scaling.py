"""How time and memory grow with ten times the area, the photons or the sources, on simulated fields.

Tracing memory slows the Python parts, so the base times are somewhat longer than in real use.
"""

import time
import tracemalloc

import numpy as np
from fields import lat_like

import gammalike as gl

FIELDS = {
    "sparse": {
        "shape": 150,
        "edges": np.geomspace(5e3, 5e5, 13),
        "counts": 1e4,
        "pixel": 0.05,
        "sources": 5,
        "seed": 11,
    },
    "dense": {
        "shape": 80,
        "edges": np.geomspace(100, 1e5, 19),
        "counts": 5e5,
        "pixel": 0.125,
        "sources": 5,
        "seed": 12,
    },
}
WORK = {
    '`ts_map`, `"none"`': lambda data, model: gl.ts_map(data, model, refit="none"),
    '`ts_map`, `"norms"`': gl.ts_map,
    "`fit`": gl.fit,
    "`localize`": lambda data, model: gl.localize(data, model, "source 0"),
    "`simulate`": gl.simulate,
    "`calibrate`": lambda data, model: gl.calibrate(data, model, seed=1),
    "`find_sources`, without significances": lambda data, model: gl.find_sources(
        data, gl.Model(model.backgrounds), significance=False
    ),
}


def measure(settings):
    """Seconds and peak bytes of each piece of work."""
    data, model = lat_like(**settings)
    results = []
    for work in WORK.values():
        tracemalloc.start()
        start = time.perf_counter()
        work(data, model)
        results.append((time.perf_counter() - start, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    return np.array(results)


if __name__ == "__main__":
    measure(FIELDS["sparse"])
    print("| Field | Work | Base | 10× area | 10× photons | 10× sources |\n|---|---|---|---|---|---|")
    for name, base in FIELDS.items():
        changes = [
            {"shape": round(base["shape"] * 10**0.5), "counts": 10 * base["counts"]},
            {"counts": 10 * base["counts"]},
            {"sources": 10 * base["sources"]},
        ]
        usual, *larger = (measure(base | change) for change in [{}, *changes])
        for i, work in enumerate(WORK):
            growth = " | ".join("{:.2g}×, {:.2g}×".format(*one[i] / usual[i]) for one in larger)
            print(f"| {name} | {work} | {usual[i, 0]:.2g} s, {usual[i, 1] / 1e6:.0f} MB | {growth} |", flush=True)
