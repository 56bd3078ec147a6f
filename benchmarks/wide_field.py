"""Times a fit, its table and a search of one wide field with 100 and with 1,000 sources, for docs/benchmarks.md."""

import argparse
import resource
import time

import numpy as np
from fields import lat_like

import gammalike as gl

FIELD = {"shape": 400, "edges": np.geomspace(1e3, 1e5, 9), "counts": 3e5, "seed": 13}
WORK = {
    "fit": gl.fit,
    "table": lambda data, model: gl.fit(data, model).table,
    "find_sources": lambda data, model: gl.find_sources(data, gl.Model(model.backgrounds), seed=1),
}


def seconds(work, data, model):
    """On a new dataset, so that no earlier call helps."""
    data, start = gl.Dataset(data.components), time.perf_counter()
    work(data, model)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the rows to run; by default all")
    parser.add_argument("--sources", type=int, default=100, help="the smaller number")
    given = parser.parse_args()
    warm, few, many = (lat_like(**FIELD, sources=count) for count in (3, given.sources, 10 * given.sources))
    print(f"| Work | {given.sources} sources | {10 * given.sources:,} | Growth | Peak memory |\n|---|---|---|---|---|")
    for label in given.only or WORK:
        _, small, large = (seconds(WORK[label], *case) for case in (warm, few, many))
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(f"| `{label}` | {small:.3g} s | {large:.3g} s | {large / small:.3g}× | {megabytes:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
