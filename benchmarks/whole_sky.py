"""Times and checks the search of the whole sky, and prints its tables in docs/benchmarks.md and docs/validation.md."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Thread

import fields
import numpy as np
import psutil
from astropy.coordinates import SkyCoord
from astropy.io import fits

import gammalike as gl
from gammalike import progress
from gammalike.executor import executor_for
from gammalike.search.sky.population import observe
from gammalike.search.sky.survey import Plan

CONFIG = fields.data_folder().resolve() / "all-sky/config.yaml"
POPULATION = gl.Population([1.5e-12, 1e-11, 1e-9], [3500, 250, 1], index=3.2, index_spread=0.6)
ALLSKY = [sys.executable, "-m", "gammalike", "allsky", str(CONFIG), "-o"]


def listed(name, keep=lambda rows: slice(None)):
    rows = fits.getdata(fields.data_folder() / "catalogs" / name, 1)
    return SkyCoord(rows["RAJ2000"], rows["DEJ2000"], unit="deg")[keep(rows)]


def positions(table):
    return SkyCoord(table["ra"], table["dec"])


def counterparts(places, catalogue):
    rows, offsets, _ = places.match_to_catalog_sky(catalogue)
    return f"{len(places)} | {len(set(rows[offsets.deg < 0.15]))} | {np.mean(offsets.deg < 0.15):.1%}"


def catalogue():
    sky, dr4 = gl.load_sky(CONFIG), listed("gll_psc_v35.fit", lambda rows: np.abs(rows["GLAT"]) > 9.8)
    found, deep = gl.search_sky(sky, seed=1), gl.search_sky(sky, min_ts=17, seed=1)
    bright = listed("gll_psch_v09.fit.gz", lambda rows: (np.abs(rows["GLAT"]) > 10) & (rows["TS"] > 35))
    recovered = (bright.match_to_catalog_sky(positions(found.table))[1].deg < 0.15).sum()
    print(f"{found.status}. {recovered} of 2FHL's {len(bright)} with TS above 35.\n")
    print(
        "| List | Expected false, whole sky | Sources | Distinct counterparts | Share with one |\n|---|---|---|---|---|"
    )
    print("| 2FHL | |", counterparts(listed("gll_psch_v09.fit.gz", lambda rows: np.abs(rows["GLAT"]) > 10), dr4), "|")
    for result, level in [(found, found.threshold), *((deep, level) for level in (22, 21, 20, 19, 18, 17))]:
        table = result.table[(np.abs(result.table["glat"]) > 10) & (result.table["ts_search"] >= level)]
        print(
            f"| `ts_search` above {level:.1f} | {result.expected_false(level):.1f} |",
            counterparts(positions(table), dr4),
            "|",
        )
    events = fits.getdata(CONFIG.with_name("events.fits.gz"), 1)
    near = SkyCoord(events["RA"], events["DEC"], unit="deg").search_around_sky(dr4, 0.2 * dr4.ra.unit)[0]
    print(f"\n{(np.bincount(near) >= 3).sum()} of these 4FGL-DR4 sources have three photons within 0.2°.")

    moved = gl.search_sky(sky, tile_frame="icrs", seed=1).table
    for first, second in ((found.table, moved), (moved, found.table)):
        clear = first[first["ts_search"] > found.threshold + 3]
        rows, offsets, _ = positions(clear).match_to_catalog_sky(positions(second))
        same = offsets.deg < 0.3 * clear["r95"]
        same &= np.abs(second["flux"][rows] - clear["flux"]) < 0.5 * clear["flux_error"]
        print(f"With other tiles, {same.sum()} of {len(clear)} sources stay the same. The rest:")
        print(clear[~same]["glon", "glat", "radius", "ts", "ts_search"], offsets.deg[~same])


def simulations():
    sky = gl.load_sky(CONFIG)
    false_sources(sky, np.array([17, 19, 21]), range(15))
    false_sources(sky, np.array([23, 25, 28, 32]), range(100, 242))
    print(gl.population_study(sky, POPULATION, skies=5, seed=1), flush=True)


def false_sources(sky, levels, seeds):
    """In skies with no source. They share one calibration, and their sources get no flux points."""
    plan, found = Plan(sky, None, levels[0], None, None, "galactic"), 0
    with executor_for(None) as executor:
        noise = plan.calibrate(*plan.start(sky, executor, None, 1), np.random.default_rng(1))
        for seed in seeds:
            result = plan.search(*plan.start(gl.simulate_sky(sky, seed=seed), executor, None, 1, in_full=False), noise)
            found += (result.table["ts_search"][:, None] >= levels).sum(axis=0)
    for level, count in zip(levels, found, strict=True):
        print(f"| {level} | {len(seeds)} | {len(seeds) * result.expected_false(level):.1f} | {count} |", flush=True)


@contextmanager
def watched(process):
    """Yields a dictionary that gets the seconds, and the peak megabytes of a process with its children."""
    result, start = {"megabytes": 0.0}, time.perf_counter()

    def watch():
        while "seconds" not in result:
            try:
                total = sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True)))
                result["megabytes"] = max(result["megabytes"], total / 1e6)
            except psutil.Error:
                pass
            time.sleep(0.5)

    Thread(target=watch).start()
    try:
        yield result
    finally:
        result["seconds"] = time.perf_counter() - start


def command(*arguments):
    with watched(process := psutil.Popen([*ALLSKY, *map(str, arguments)], stdout=subprocess.DEVNULL)) as cost:
        assert process.wait() == 0
    return cost


@contextmanager
def cluster(workers):
    """The commands of the manual. Yields the address, and the workers' processes."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    shared = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    lines = [["scheduler", "--port", str(port)], *[["worker", address, "--nthreads", "1", "--no-nanny"]] * workers]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(dask + line + shared, stderr=subprocess.DEVNULL)) for line in lines
        ]
        for process in processes:
            stack.callback(process.kill)
        time.sleep(4)
        yield address, processes[1:]


def after_pieces(folder, number, action):
    while len(list(folder.glob(".pieces/*/*.npz"))) < number:
        time.sleep(0.1)
    action()


def timing():
    from speed import gammapy_map

    one_map = gammapy_map(*fields.galactic_centre()[:2], 1)
    print(f"gammapy's map: {one_map:.3g} s\n\n| `allsky` | Time | In gammapy maps | Memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for label, options in {"two processes": ["--workers", 2], "one process": ["--workers", 1]}.items():
            cost = command(folder / label, *options)
            print(
                f"| {label} | {cost['seconds']:.1f} s | {cost['seconds'] / one_map:.1f} | {cost['megabytes']:.0f} MB |"
            )
        with cluster(2) as (address, _):
            seconds = command(folder / "dask", "--scheduler", address)["seconds"]
            print(f"| two Dask workers | {seconds:.1f} s | {seconds / one_map:.1f} | |")
        with cluster(2) as (address, workers):
            Thread(target=after_pieces, args=(folder / "killed", 60, workers[0].kill)).start()
            command(folder / "killed", "--scheduler", address)
        stopped = subprocess.Popen([*ALLSKY, folder / "resumed"], start_new_session=True)
        after_pieces(folder / "resumed", 120, lambda: os.killpg(stopped.pid, signal.SIGKILL))
        command(folder / "resumed")
        first, *others = paths = sorted(folder.glob("*/sources.fits"))
        same = all(
            fits.TableDataDiff(fits.getdata(first, 1), fits.getdata(one, 1), rtol=1e-10).identical for one in others
        )
        print(f"\nThe catalogues of {[path.parent.name for path in paths]} agree to ten digits: {same}", flush=True)


def growth():
    """The same simulated sources and diffuse emission, with one and ten times the exposure."""
    for factor in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            with watched(
                process := psutil.Popen([sys.executable, __file__, "_grown", "--factor", str(factor)], cwd=name)
            ) as cost:
                assert process.wait() == 0
            print(f"  and {cost['megabytes']:.0f} MB", flush=True)


def grown(factor):
    sky, random = gl.load_sky(CONFIG), np.random.default_rng(1)
    components = tuple(one.with_options(exposure=one.exposure.scaled(factor)) for one in sky.components)
    diffuse = {name: one._replace(factors=factor * one.factors) for name, one in sky.diffuse.items()}
    longer = type(sky)(components, diffuse, sky.pixels, sky.planes, sky.grades, sky.gamma_mix)
    simulated, marks = observe(longer, POPULATION.draw(random), random)[0], []
    progress.listener.set(lambda label, done, total: marks.append(time.perf_counter()) if done in (0, total) else None)
    start = time.perf_counter()
    found = gl.search_sky(simulated, seed=1)
    seconds, working = time.perf_counter() - start, np.diff(marks)[::2].sum()
    print(
        f"{len(simulated.pixels):,} photons, {found.status}: {seconds:.1f} s, "
        f"{1 - working / seconds:.1%} outside the workers"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["catalogue", "simulations", "timing", "growth"])
    parser.add_argument("--factor", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    for part in given.parts:
        grown(given.factor) if given.factor else globals()[part]()
