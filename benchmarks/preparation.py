"""Times the way from raw files to a dataset, and prints the tables of docs/benchmarks.md. It needs 3 GB of disk."""

import os
import sys
import tempfile
from pathlib import Path

import fields
import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table
from fermipy.ltcube import fill_livetime_hist
from speed import command, gammapy_map, seconds

from gammalike.lat.livetime import LEAST_COSINE, Livetime, livetime_grid
from gammalike.lat.selection import Selection
from gammalike.lat.spacecraft import Watch, follow
from gammalike.lat.times import Intervals

sys.path.append(str(Path(__file__).parent.parent))
from tests import raw_files

ROWS_A_YEAR = 1_051_920
CONFIG = """\
data: {evfile: photons.fits, scfile: spacecraft.fits}
binning: {roiwidth: 8, binsz: 0.1, binsperdec: 8}
selection: {ra: 83.6, dec: 22.0, emin: 300, emax: 100000, zmax: 100, filter: DATA_QUAL>0}
model: {galdiff: cube.fits}
components: [{selection: {evtype: 4}}, {selection: {evtype: 8}}, {selection: {evtype: 16}}, {selection: {evtype: 32}}]
"""


def livetime(folder):
    """fermipy starts from a table in memory, and gammalike from the file."""
    rows, grid = raw_files.pointings(0, ROWS_A_YEAR), livetime_grid(*raw_files.CENTRE, 20)
    raw_files.write_spacecraft(path := folder / "spacecraft.fits", rows)
    span, made = (rows["START"][0], rows["STOP"][-1]), {}

    def own():
        made["own"] = Livetime.empty(grid)
        follow([path], [Watch(Selection(zmax=100), Intervals.of(*span), made["own"])])

    def reference():
        directions, edges = SkyCoord(*raw_files.angles(grid.centres), unit="deg"), 1 - np.linspace(1, 0, 41) ** 2
        good = Table([span[:1], span[1:]], names=["START", "STOP"])
        made["fermipy"] = fill_livetime_hist(directions, Table(rows), good, 100, edges)[0][::-1].T

    ours, theirs = seconds(own, repeats=3), seconds(reference)
    seen = made["own"].cosines > LEAST_COSINE
    gap = np.abs(made["own"].seconds[:, seen, 0] - made["fermipy"][:, seen]).sum() / made["fermipy"][:, seen].sum()
    print(f"Livetime in {grid.size} pixels: fermipy {theirs:.3g} s, gammalike {ours:.3g} s, {theirs / ours:.0f}×.")
    print(f"They differ by {gap:.1g} of the total.", flush=True)


def write_mission(folder, years, photons):
    rows, random = raw_files.pointings(0, round(years * ROWS_A_YEAR)), np.random.default_rng(1)
    raw_files.write_spacecraft(folder / "spacecraft.fits", rows)
    span = rows["START"][0], rows["STOP"][-1]
    ra, dec = (raw_files.CENTRE + random.uniform(-4.4, 4.4, (photons, 2))).T
    columns = {"ENERGY": 300 * random.random(photons) ** (-1 / 1.5), "RA": ra, "DEC": dec}
    columns = {key: one.astype("f4") for key, one in (columns | {"ZENITH_ANGLE": np.full(photons, 50)}).items()}
    columns |= {
        "TIME": np.sort(random.uniform(*span, photons)),
        "EVENT_CLASS": np.full(photons, 128),
        "EVENT_TYPE": 4 << random.integers(0, 4, photons),
    }
    raw_files.write_photons(folder / "photons.fits", columns, [span])


def missions(folder):
    raw_files.write_cube(folder / "cube.fits", step=0.125, energies=np.geomspace(50, 8e5, 28))
    (config := folder / "config.yaml").write_text(CONFIG)
    print("\n| Years | Photons | `fit` | Memory | Again, from the cache |\n|---|---|---|---|---|")
    for years, photons in ((1.6, 10**6), (16, 10**7)):
        write_mission(folder, years, photons)
        (first, peak), (again, _) = (command("fit", config) for _ in range(2))
        print(f"| {years} | {photons:,} | {first:.3g} s | {peak:.0f} MB | {again:.2g} s |", flush=True)
    config.write_text(CONFIG.replace("cube.fits}", "cube.fits, sources: {name: target, ra: 83.6, dec: 22.0}}"))
    command("fit", config)
    print("\n| `lightcurve` of those 16 years | Time | Memory |\n|---|---|---|")
    for bins in (100, 1000):
        elapsed, peak = command("lightcurve", config, "target", "--bins", bins)
        print(f"| {bins:,} bins | {elapsed:.3g} s | {peak:.0f} MB |", flush=True)


def nova(folder):
    config = fields.data_folder().resolve() / "nova/config.yaml"
    command("find", config)
    runs = sorted(command("find", config, GAMMALIKE_CACHE=str(folder / f"nova-{run}")) for run in range(3))
    one_map = gammapy_map(*fields.galactic_centre()[:2], 1)
    print(f"\nThe nova: {runs[1][0]:.3g} s and {runs[1][1]:.0f} MB, {runs[1][0] / one_map:.2f} gammapy maps.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["GAMMALIKE_CACHE"] = temporary
        for part in (nova, missions, livetime):
            part(Path(temporary))
