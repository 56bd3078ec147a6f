"""Times gammalike beside gammapy in one run, and prints the table of docs/benchmarks.md.

Both get every core. Run it on an idle machine; gammapy's share takes about six minutes.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from statistics import median

import fields
import gammapy
import gammapy_side

import gammalike as gl
from gammalike.parallel import thread_count


def seconds(work, prepare=tuple, repeats=1):
    """The median time of `work(*prepare())`, with `prepare` untimed."""
    times = []
    for _ in range(repeats):
        arguments = prepare()
        start = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - start)
    return median(times)


def ours(work, data):
    """With the kernels loaded, but on a new dataset each time, so that no earlier call helps.

    The model is taken as exact, which is the work that gammapy does.
    """
    work(gl.Dataset(data.components, systematics=False))
    return seconds(work, lambda: [gl.Dataset(data.components, systematics=False)], repeats=7)


def gammapy_map(data, model, kernel_width):
    """The faster of one process and one per core."""
    field = gammapy_side.dataset(data, model)
    return min(seconds(gammapy_side.estimator(kernel_width, jobs).run, lambda: [field]) for jobs in {1, thread_count()})


def gammapy_fit(data, model, repeats):
    def converge(field):
        if not gammapy_side.fit(field, model).success:
            print("gammapy's fit did not converge", file=sys.stderr)

    return seconds(converge, lambda: [gammapy_side.dataset(data)], repeats)


def gammapy_null_map(data, model):
    """`fake` and the estimator, with the faster number of processes."""
    field = gammapy_side.dataset(data, model)

    def simulate_and_map(jobs):
        field.fake(random_state=1)
        gammapy_side.estimator(1, jobs).run(field)

    return min(seconds(simulate_and_map, lambda jobs=jobs: [jobs], repeats=3) for jobs in {1, thread_count()})


def null_simulations():
    data, model = fields.reference()
    larger = fields.tenfold_reference()
    one_map, maps = gammapy_null_map(data, model), 4000
    gl.calibrate(data, model, refit="none", method="plain", simulations=1)
    plain = seconds(lambda: gl.calibrate(data, model, refit="none", method="plain", simulations=maps, seed=1)) / maps
    print("\n| Work, on the reference field | gammalike | Beside gammapy |\n|---|---|---|")
    print(f"| Plain null maps | {1 / plain:.0f} a second | {one_map / plain:.0f}× its {1 / one_map:.2f} a second |")

    def five_sigma(data):
        return median(
            seconds(lambda seed=seed: gl.calibrate(data, model, refit="none", seed=seed)) for seed in range(5)
        )

    usual = five_sigma(data)
    print(f"| The 5σ threshold, with p known to 10% | {usual:.2g} s | {usual / one_map:.2g} of its maps |")
    wide = five_sigma(larger)
    print(f"| The same on ten times the area | {wide:.2g} s | {wide / usual:.2g}× our cost above |", flush=True)


def evidence(data):
    centre, flux = (270.597, -30.691), (1e-12, 1e-9)
    model = gl.Model([gl.Background(), gl.Source("new", gl.Point(*centre), gl.PowerLaw(density=1e-14))]).frozen()
    found = {}

    def own(data):
        result = gl.evidence(data, model, "new", flux=flux, priors={"position": gl.BoxPrior(centre, 0.5)})
        found["gammalike"] = result.log_bayes_factor, result.error

    reference = seconds(lambda: found.update(gammapy=gammapy_side.nested_evidence(data, centre, 0.5, flux)))
    row("Evidence for one source", reference, ours(own, data))
    print(*(f"{side}: ln B = {value:.2f} ± {error:.2f}" for side, (value, error) in found.items()), file=sys.stderr)


def measurements(data, catalogue):
    name = "3FHL J1748.0-2446"
    single = gl.fit(data, gl.Model([gl.Background(), catalogue[name]]).frozen("background")).model
    edges = data.components[0].energy_edges[[0, 3, 6, 9, 11]]
    reference = seconds(gammapy_side.flux_points, lambda: [gammapy_side.dataset(data), single[name], edges], 3)
    row("Four flux points with limits", reference, ours(lambda data: gl.sed(data, single, name), data))

    remnant = catalogue["3FHL J1804.7-2144e"]
    point, disk = (
        gl.Model([gl.Background(), gl.Source("new", shape, remnant.spectrum)]).frozen().freed("new", "new.position")
        for shape in (gl.Point(remnant.position), gl.Disk(remnant.position, radius=0.25))
    )
    reference = gammapy_fit(data, disk := disk.freed("new.radius"), 3)
    row("Position, radius, flux and index of a disk: `fit`", reference, ours(lambda data: gl.fit(data, disk), data))
    label = "The same by `extension`, with the point's fit and a scan of sizes"
    row(label, reference, ours(lambda data: gl.extension(data, point, "new"), data))


def lesser_tasks(data, catalogue):
    name, background, points = "3FHL J1748.0-2446", gl.Model([gl.Background()]), catalogue.frozen("background.tilt")
    single, field = gl.Model([gl.Background(), catalogue[name]]), partial(gammapy_side.dataset, data)
    reference = seconds(gammapy_side.fake, lambda: [field(), points], 3)
    row("Simulated counts, 22 sources", reference, ours(lambda data: gl.simulate(data, points), data))
    for label, extra, make in (("limits", "ul", gl.limit_map), ("sensitivity", "sensitivity", gl.sensitivity_map)):
        reference = seconds(gammapy_side.estimator(1, thread_count(), [extra]).run, lambda: [field()])
        row(f"Map of {label}", reference, ours(partial(make, model=background, refit="none"), data))
    reference = seconds(gammapy_side.residuals, lambda: [field()], 3)
    row("Residual map", reference, ours(lambda data: gl.goodness_of_fit(data, background.frozen()), data))
    best = gl.fit(data, single)
    for label, method in (("Profile errors of a flux", "minos"), ("Its profile at 31 values", "profile")):
        reference = seconds(getattr(gammapy_side, method), lambda: gammapy_side.fitted(field(), single))
        row(label, reference, seconds(partial(getattr(best, method), f"{name}.flux"), repeats=7))


def statistic_maps(cases):
    print("\n| Field | `refit` | TS map | Evidence map | PLR map |\n|---|---|---|---|---|")
    for (label, (data, model)), refit in product(cases.items(), ("none", "norms")):
        ts, *others = (
            ours(partial(make, model=model, refit=refit), data) for make in (gl.ts_map, gl.evidence_map, gl.plr_map)
        )
        print(f'| {label} | `"{refit}"` | {ts:.3g} s |', *(f"{other / ts:.2g}× |" for other in others), flush=True)


def command(*arguments, **environment):
    """The seconds and peak megabytes of one run of the command line."""
    # A child's peak memory starts from its parent's, so a small process goes between.
    probe = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-c", probe, sys.executable, "-m", "gammalike", *map(str, arguments)]
        elapsed, peak = subprocess.check_output(line, cwd=folder, env=os.environ | environment).split()
    return float(elapsed), int(peak) / (1e6 if sys.platform == "darwin" else 1e3)


def row(work, reference, own):
    print(f"| {work} | {reference:.3g} s | {own:.3g} s | {reference / own:.3g}× |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="skip gammapy's joint fit")
    quick = parser.parse_args().quick
    print(f"gammalike {gl.__version__}, gammapy {gammapy.__version__}, {thread_count()} cores, {platform.machine()}\n")
    centre, start, catalogue = fields.galactic_centre()
    dense, background = fields.dense()

    print("| Work | gammapy | gammalike | Ratio |\n|---|---|---|---|")
    one_map = gammapy_map(centre, start, 1)
    # Both sides get the three fixed disks as part of the background.
    folded = gl.Dataset(centre.components[0].with_options(background=gl.predict(centre, start)[0]))
    row("Galactic-centre TS map", one_map, ours(lambda data: gl.ts_map(data, background, refit="none"), folded))
    row(
        "Dense TS map",
        gammapy_map(dense, background, 6),
        ours(lambda data: gl.ts_map(data, background, refit="none"), dense),
    )
    if not quick:
        row(
            "Joint fit, 46 parameters",
            gammapy_fit(centre, catalogue, 1),
            ours(lambda data: gl.fit(data, catalogue), centre),
        )
    name = "3FHL J1748.0-2446"
    single = gl.Model([gl.Background(), catalogue[name]]).frozen().freed(name, f"{name}.position")
    one_fit = gammapy_fit(centre, single, 3)
    row("Position, flux and index of one source: `fit`", one_fit, ours(lambda data: gl.fit(data, single), centre))
    row(
        "The same by `localize`, with its scan and contours",
        one_fit,
        ours(lambda data: gl.localize(data, single, name), centre),
    )

    measurements(centre, catalogue)
    lesser_tasks(centre, catalogue)
    evidence(centre)
    print('\n| Map | `"none"` | `"norms"` | Cost |\n|---|---|---|---|')
    for label, (data, model) in {
        "Galactic centre, 22 free sources": (centre, catalogue),
        "Dense, 20 free sources": fields.dense(20),
    }.items():
        fitted = gl.fit(data, model).model
        none, norms = (
            ours(lambda data, m=fitted, r=refit: gl.ts_map(data, m, refit=r), data) for refit in ("none", "norms")
        )
        print(f"| {label} | {none:.3g} s | {norms:.3g} s | {norms / none:.2g}× |", flush=True)

    crowded, its_model = fields.dense(20)
    cases = {"Galactic centre": (centre, start), "Dense": (dense, background)}
    statistic_maps(
        cases
        | {
            "Dense, 20 sources left out of the model": (crowded, background),
            "Dense, 20 free sources": (crowded, gl.fit(crowded, its_model).model),
        }
    )
    null_simulations()
    print("\n| Command, on the Galactic centre | Time | In gammapy maps | Memory |\n|---|---|---|---|")
    config = fields.data_folder().resolve() / "galactic-centre/config.yaml"
    runs = {
        f"find {options}": ("find", config, *options.split())
        for options in ("--no-significance --no-report", "--no-report")
    }
    runs |= {name: (name, config) for name in ("find", "fit", "tsmap", "simulate", "calibrate")}
    runs |= {"localize": ("localize", config, "3FHL J1804.7-2144e"), "demo": ("demo",), "--help": ("--help",)}
    results = {f"`{name}`": sorted(command(*arguments) for _ in range(3))[1] for name, arguments in runs.items()}
    with tempfile.TemporaryDirectory() as empty:
        results["`find`, first run, compiling"] = command("find", config, NUMBA_CACHE_DIR=empty)
    for label, (elapsed, megabytes) in results.items():
        print(f"| {label} | {elapsed:.3g} s | {elapsed / one_map:.2f} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
