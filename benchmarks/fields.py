"""The fields and models that the benchmarks and studies use."""

import os
import sys
from pathlib import Path

import numpy as np
from astropy.table import Table

import gammalike as gl


def data_folder():
    if not os.environ.get("GAMMALIKE_DATA"):
        sys.exit("Set GAMMALIKE_DATA to the folder that holds galactic-centre/ and catalogs/.")
    return Path(os.environ["GAMMALIKE_DATA"])


def galactic_centre():
    """The data, the configuration's model, and the 46-parameter model with all 22 3FHL sources."""
    data, model = gl.load(data_folder() / "galactic-centre/config.yaml")
    catalogue = Table.read(data_folder() / "catalogs/gll_psch_v13.fit.gz", hdu=1, unit_parse_strict="silent")
    inside = (np.abs((catalogue["GLON"] + 180) % 360 - 180) < 10) & (np.abs(catalogue["GLAT"]) < 5)
    points = [
        gl.Source(
            row["Source_Name"].strip(),
            gl.Point(float(row["RAJ2000"]), float(row["DEJ2000"])),
            gl.PowerLaw(flux=float(row["Flux"]), index=float(row["PowerLaw_Index"]), emin=1e4, emax=5e5),
        )
        for row in catalogue[inside]
        if row["Source_Name"].strip() not in model
    ]
    return data, model, model.with_sources(*points).freed("background.tilt")


def lat_like(
    shape, edges, counts, *, pixel=0.1, sources=0, components=1, seed=0, weights=None, centre=(83.6, 22.0), frame="icrs"
):
    """A simulated field with a LAT-like PSF and exposure, a ridge, and `sources` random sources in its model.

    Several `components` share its exposure and counts, and differ in their PSFs.
    """
    random = np.random.default_rng(seed)
    grid = gl.WcsGrid.around(centre, shape, pixel, frame=frame)
    y, x = (np.indices(grid.shape) - (np.array(grid.shape)[:, None, None] - 1) / 2) * pixel
    exposure = 1e11 * (1 + 0.05 * np.sin(x / 8) + 0.03 * np.sin(y / 5)) / (1 + 300 / edges)[:, None, None]
    spectrum = -np.diff(edges**-1.3) / (1 + 300 / np.sqrt(edges[1:] * edges[:-1]))
    background = spectrum[:, None, None] * (1 + np.exp(-0.5 * ((y - 0.3 * x) / 2) ** 2))
    energies = np.geomspace(edges[0], edges[-1], 40)
    parts = [
        gl.Component(
            gl.SkyMap(np.zeros(background.shape, int), grid, edges),
            exposure=exposure / components,
            psf=gl.KingPSF(width * np.hypot(2.2 * (energies / 100) ** -0.8, 0.04), 2.2, energies=energies),
            background=background * counts / background.sum() / components,
            weights=weights,
        )
        for width in 2 ** ((np.arange(components) + 0.5) / components - 0.5)
    ]
    data, model = gl.Dataset(parts), gl.Model([gl.Background()])
    if sources:
        probe = gl.ts_map(gl.simulate(data, model, seed=random), model, refit="none")
        faint = 5 * np.nanmedian(probe.flux_error.data)
        for number, position in enumerate(grid.coordinates.ravel()[random.choice(grid.size, sources, replace=False)]):
            position = position.directional_offset_by(random.uniform(0, 6.28), np.radians(pixel * random.uniform()))
            spectrum = gl.PowerLaw(
                flux=faint * 10 ** random.uniform(0.2, 1), index=random.uniform(1.8, 2.4), emin=edges[0], emax=edges[-1]
            )
            model = model.with_sources(gl.Source(f"source {number}", gl.Point(position), spectrum))
    return gl.simulate(data, model, seed=random), model


def dense(sources=0, scale=1, seed=0):
    """100 × 100 × 24 bins from 100 MeV with a million background counts; `scale` times the area."""
    side = round(100 * scale**0.5)
    return lat_like(side, np.geomspace(100, 1e5, 25), 1e6 * scale, sources=sources, seed=seed)


def reference():
    """The Galactic-centre data cut to 100 × 100 pixels, and its background cube as a fixed null."""
    whole, cut = gl.load(data_folder() / "galactic-centre/config.yaml")[0].components[0], np.s_[:, 50:150, 150:250]
    counts = gl.SkyMap(whole.counts.data[cut], whole.counts.wcs[cut[1:]], whole.energy_edges)
    background = whole.backgrounds["background"].data[cut]
    return gl.Dataset(whole.with_options(counts=counts, background=background)), gl.Model([gl.Background()]).frozen()


def tenfold_reference():
    """The reference field repeated 2 × 5 times."""
    one = reference()[0].components[0]
    grid = gl.WcsGrid.around((0, 0), (200, 500), 0.05, frame="galactic", projection="CAR")
    counts, background = (np.tile(cube.data, (1, 2, 5)) for cube in (one.counts, one.backgrounds["background"]))
    exposure = one.exposure.values.mean(axis=(1, 2))
    return gl.Dataset(
        one.with_options(counts=gl.SkyMap(counts, grid, one.energy_edges), background=background, exposure=exposure)
    )
