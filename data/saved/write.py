"""Write a small saved file of every kind into a folder, from generated data. See ../README.md."""

import contextlib
import gzip
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from scipy import stats

import gammalike as gl
from gammalike.lat.cache import _Prepared
from tests import fields, raw_files, whole_sky
from tests.saved_values import values_of

EDGES = np.geomspace(5e3, 5e5, 4)
BACKGROUND = gl.Model([gl.Background()])


class Normal(gl.Likelihood):
    parameters: ClassVar = {"mean": gl.Parameter(0), "sigma": gl.Parameter(1, min=0.1, max=10)}

    def log_likelihood(self, values, data):
        return stats.norm.logpdf(data, values["mean"], values["sigma"]).sum()


def observed(grid):
    field = fields.Field(grid, EDGES, 150)
    data, model = field.observe(field.source("a", 0.03, -0.02, 40), seed=1)
    return field, data, model


def thinned(posterior):
    return replace(posterior, samples=posterior.samples[:: len(posterior.samples) // 60])


def coarse(image):
    """A nested HEALPix map of the whole sky, averaged into 192 pixels."""
    return gl.SkyMap(image.data.reshape(192, -1).mean(axis=1), gl.HealpixGrid(4, frame="galactic", nested=True))


def without_folder(result):
    """A model names its diffuse cube by its whole path."""
    record = json.dumps(result.model.to_record()).replace(f"{Path.cwd()}/", "")
    return replace(result, model=gl.Model.from_record(json.loads(record)))


def of_a_wcs_field():
    field, data, start = observed(gl.WcsGrid.around((266.4, -29.0), (10, 12), 0.07))
    fit = gl.fit(data, start.freed("a.position"))
    model = fit.model.frozen("a.position")
    yield "map-wcs-cube", data.components[0].counts
    yield "map-wcs-image", gl.SkyMap(field.background[0].astype("f4"), field.grid, unit="cm-2 s-1")
    yield "dataset-wcs", data
    yield "prepared", _Prepared(list(data.components))
    yield "weights", gl.likelihood_weights(data)
    yield "fit-sky", fit
    yield "fit-frozen", gl.fit(data, model.frozen())
    yield "profile", fit.profile("a.index")
    yield "tsmap-wcs", gl.ts_map(data, BACKGROUND, index=(2.0, 3.0))
    yield "tsmap-disk", gl.ts_map(data, BACKGROUND, disk=0.1)
    yield "statistic_map-evidence", gl.evidence_map(data, BACKGROUND)
    yield "statistic_map-plr", gl.plr_map(data, BACKGROUND)
    yield "localization", gl.localize(data, model, "a", systematic=0.01)
    yield "calibration-importance", gl.calibrate(data, BACKGROUND, simulations=200, seed=1)
    plain = gl.calibrate(data, BACKGROUND, method="plain", simulations=100, seed=1)
    yield "calibration-plain", plain
    yield "significance", gl.source_significance(data, start, "a", seed=1)
    yield "search-calibrated", gl.find_sources(data, BACKGROUND, calibration=plain, seed=1)
    yield "search-uncalibrated", gl.find_sources(data, BACKGROUND, significance=False)
    yield "search-empty", gl.find_sources(data, BACKGROUND, min_ts=1e4, significance=False)
    plain = gl.calibrate(data, BACKGROUND, statistic="evidence", method="plain", simulations=100, seed=1)
    yield "search-evidence", gl.find_sources(data, BACKGROUND, false_alarm=0.05, calibration=plain, seed=1)
    yield "sed", gl.sed(data, model, "a")
    yield "goodness", gl.goodness_of_fit(data, model, seed=1)
    yield "flux_map-wcs", gl.limit_map(data, model)
    yield "upper_limit", gl.upper_limit(data, model, "a")
    yield "extension", gl.extension(data, model, "a", simulations=20, seed=1)
    yield "evidence-default", gl.evidence(data, model, "a", seed=1)
    priors = {"flux": gl.LogUniformPrior(1e-11, 1e-8), "index": gl.GaussianPrior(2, 0.5, low=1, high=4)}
    yield "evidence-priors", gl.evidence(data, model, "a", radius=0.1, seed=1, **priors)
    plr = gl.plr(data, model, "a", seed=1)
    yield "plr", replace(plr, log_ratios=plr.log_ratios[::20], cumulative=plr.cumulative[::20])
    posterior = gl.posterior(data, fit.model, "a", radius=0.1, steps=500, seed=1)
    yield "posterior-sky", thinned(posterior)
    position = posterior.position_map()
    maps = {name: getattr(position, name).data[::6, ::6] for name in ("probability", "level")}
    grid = gl.WcsGrid(position.level.wcs[::6, ::6], maps["level"].shape)
    yield "position_map", replace(position, **{name: gl.SkyMap(image, grid) for name, image in maps.items()})
    yield "ensemble", gl.simulate_fits(data, model, simulations=8, profile=True, seed=1)
    yield "detectability", gl.detection_probability(data, model, "a", [3e-11, 3e-10], simulations=8, seed=1)

    template = gl.Template(gl.SkyMap(field.background[0], field.grid))
    sources = [
        gl.Source("disk é", gl.Disk(266.3, -29.1, radius=0.2), gl.LogParabola(density=1e-13, curvature=0.1)),
        gl.Source("cloud", template, gl.TableSpectrum(energies=[1e3, 1e6], densities=[1e-12, 1e-18])),
    ]
    yield "model", fit.model.with_sources(*sources).linked("disk é.index", to="a.index")


def of_a_healpix_field():
    field, data, model = observed(gl.HealpixGrid.around((90, 42), 0.6, 512, frame="galactic"))
    yield "map-healpix-cube", data.components[0].counts
    yield "map-healpix-image", gl.SkyMap(np.arange(48.0), gl.HealpixGrid(2, frame="icrs", nested=True))
    yield "tsmap-healpix", gl.ts_map(data, BACKGROUND)
    yield "flux_map-healpix", gl.sensitivity_map(data, model)
    yield "search-healpix", gl.find_sources(data, BACKGROUND, significance=False)
    angles = np.linspace(0, 0.5, 30)
    second = gl.Component(
        data.components[0].counts,
        exposure=1e11,
        psf=gl.TablePSF(angles, np.exp(-0.5 * (angles / 0.1) ** 2) / (2 * np.pi * np.radians(0.1) ** 2)),
        dispersion=gl.Dispersion.lognormal(EDGES, 0.2),
        background={"background": field.background, "particles": field.background[::-1] / 9},
        mask=np.arange(field.grid.size) % 7 > 0,
        weights=np.linspace(0.5, 1, field.grid.size),
        name="back",
    )
    third = gl.Component(second.counts, exposure=2e11, psf=gl.GaussianPSF(0.1), background=field.background)
    yield "dataset-healpix", gl.Dataset([second, third], catalogues=["4FGL-DR4"])


def of_a_likelihood():
    data = np.random.default_rng(1).normal(0.5, 2, 30)
    yield "fit-likelihood", gl.fit(data, Normal())
    priors = {"mean": gl.UniformPrior(-5, 5), "sigma": gl.LogUniformPrior(0.1, 10)}
    yield "posterior-likelihood", thinned(gl.posterior(data, Normal(), priors=priors, steps=500, seed=1))


def of_raw_files():
    """The files are made in the working folder."""
    rows = raw_files.pointings(0, 6000)
    raw_files.write_response(Path("data"))
    os.environ.update(GAMMALIKE_DATA="data", GAMMALIKE_CACHE="cache")
    raw_files.write_spacecraft("spacecraft.fits", rows)
    raw_files.write_photons("photons.fits", raw_files.draw_photons(rows, 2e-8), [(rows["START"][0], rows["STOP"][-1])])
    raw_files.write_cube("cube.fits")
    Path("config.yaml").write_text(raw_files.CONFIG.replace("emin: 1000", "emin: 4000"))
    data, model = gl.load("config.yaml")
    yield "light_curve", without_folder(gl.light_curve(data, model, "target", bins=3, seed=1))
    yield "photon_probabilities", gl.photon_probabilities(data, model)
    whole_sky.write_sky(Path(), rows)
    sky = gl.load_sky("sky.yaml")
    found = without_folder(gl.search_sky(sky, workers=1, seed=1))
    maps = {name: coarse(getattr(found, name)) for name in ("ts_map", "counts", "predicted")}
    yield "sky_search", replace(found, **maps)
    population = gl.Population([2e-8, 2e-7], [8, 2], index=2.5)
    yield "population_study", gl.population_study(sky, population, skies=1, workers=1, seed=1)


def main(folder):
    expected = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for results in (of_a_likelihood(), of_a_wcs_field(), of_a_healpix_field(), of_raw_files()):
            for name, result in results:
                result.write(folder / f"{name}.fits.gz", overwrite=True)
                expected[name] = values_of(result)
    (folder / "values.json.gz").write_bytes(gzip.compress(json.dumps(expected).encode(), mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
