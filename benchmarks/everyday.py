"""Times each function on the everyday hard case, and prints its table in docs/benchmarks.md.

That is 15 years from 100 MeV to 1 TeV in 15° of the Galactic plane, with four PSF types, energy dispersion and some 200
catalogue sources. The response is the real one, for the nova's pointings with their exposure scaled up.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from astropy.io import fits
from scipy.ndimage import gaussian_filter

import gammalike as gl

CONFIG = """\
data: {{evfile: photons.fits, scfile: {data}/nova/spacecraft.fits}}
binning: {{roiwidth: 15, binsz: 0.1, binsperdec: 8, coordsys: GAL}}
selection: {{glon: 48, glat: 0, emin: 100, emax: 1000000, zmax: 90}}
gtlike: {{expscale: 1900}}
model: {{galdiff: {data}/diffuse/gll_iem_v07_coarse.fits, catalogs: 4FGL-DR4, src_roiwidth: 27}}
components:
  - selection: {{evtype: 4}}
  - selection: {{evtype: 8}}
  - selection: {{evtype: 16}}
  - selection: {{evtype: 32}}
"""


def load(folder):
    """The nova's photons give the good times. They are replaced by simulated ones, so their recorded cuts can go."""
    with fits.open(gl.data_folder() / "nova/photons.fits") as hdus:
        del hdus["EVENTS"].header["DS*"]
        hdus.writeto(folder / "photons.fits")
    (folder / "config.yaml").write_text(CONFIG.format(data=gl.data_folder().resolve()))
    return gl.load(folder / "config.yaml")


def with_wrong_diffuse(data, truth):
    """New counts, with the backgrounds off by 3% over 1.4°, as far as a PSF shows that."""
    random = np.random.default_rng(1)
    error = gaussian_filter(random.normal(size=data.components[0].grid.shape), 10, mode="wrap")
    widths = 25 * (data.components[0].energy_edges[1:] / 100) ** -0.8
    errors = np.array([gaussian_filter(0.03 * error / error.std(), pixels, mode="wrap") for pixels in widths])
    pairs = zip(gl.predict(data, truth), gl.predict(data, gl.Model(truth.backgrounds)), strict=True)
    return data.with_counts([random.poisson(whole.data + diffuse.data * errors) for whole, diffuse in pairs])


def timed(label, work):
    start = time.perf_counter()
    result = work()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"| {label} | {time.perf_counter() - start:.3g} s | {megabytes:,.0f} MB |", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the rows to run after the fit; by default all")
    parser.add_argument("--exact", action="store_true", help="take the model as exact")
    parser.add_argument("--wrong", action="store_true", help="simulate diffuse emission that is 3%% off")
    options = parser.parse_args()
    only = options.only
    print("| Function | Time | Peak memory so far |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        empty, truth = timed("`load`", lambda: load(Path(folder)))
    data = timed("`simulate`", lambda: gl.simulate(empty, truth, seed=1))
    if options.wrong:
        data = with_wrong_diffuse(data, truth)
    if options.exact:
        data = gl.Dataset(data.components, systematics=False)
    fitted = timed("`fit`", lambda: gl.fit(data, truth))
    model, centre = fitted.model, np.nanmean(data.components[0].grid.centres, axis=0)
    free = [one for one in model.sources if isinstance(one.shape, gl.Point) and one.parameters["index"].free]
    name = max(free, key=lambda one: one.shape.vector @ centre).name
    rows = {
        "ts_map": lambda: gl.ts_map(data, model),
        "sed": lambda: gl.sed(data, model, name),
        "upper_limit": lambda: gl.upper_limit(data, model, name),
        "localize": lambda: gl.localize(data, model, name),
        "extension": lambda: gl.extension(data, model, name),
        "goodness_of_fit": lambda: gl.goodness_of_fit(data, model, seed=1),
        "likelihood_weights": lambda: gl.likelihood_weights(data, 0.03),
        "source_significance": lambda: gl.source_significance(data, model, name, seed=1),
        "evidence": lambda: gl.evidence(data, model, name, seed=1),
        "curvature": lambda: gl.curvature(data, model, name, seed=1),
        "calibrate": lambda: gl.calibrate(data, model, seed=1),
        "find_sources": lambda: gl.find_sources(data, model.without(name), seed=1),
        "Fit.table": lambda: fitted.table,
    }
    for key in only or rows:
        timed(f"`{key}`", rows[key])
    print(
        f"\n{data.bins.counts.sum():,.0f} photons, {len(model.sources)} sources, "
        f"{len(model.free_parameters)} free parameters"
    )


if __name__ == "__main__":
    main()
