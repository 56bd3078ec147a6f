"""A simulated LAT-like field with known sources, for trying things out."""

import numpy as np
from astropy.table import Table

from gammalike.likelihood.component import Component
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.prediction import simulate
from gammalike.models.model import Model
from gammalike.models.shapes import Point
from gammalike.models.sources import Background, Source
from gammalike.models.spectra import PowerLaw
from gammalike.response.psf import KingPSF
from gammalike.sky.directions import named_axes, separation, to_lonlat, to_vector
from gammalike.sky.skymap import SkyMap
from gammalike.sky.wcs_grid import WcsGrid

_EDGES = np.geomspace(1e3, 3e5, 16)
_CENTRE = 30.0

# Name: Galactic longitude from the centre, latitude, flux, index.
_SOURCES = {
    "bright": (2.93, 1.71, 2.5e-9, 2.2),
    "on the ridge": (-1.52, 0.06, 2.4e-9, 2.3),
    "pair, east": (1.17, -1.48, 1.3e-9, 2.1),
    "pair, west": (0.88, -1.57, 1.0e-9, 2.1),
    "soft": (-3.64, -2.21, 1.2e-9, 3.3),
    "hard": (-2.78, 2.36, 1.2e-10, 1.4),
    "faint": (4.31, -2.63, 3.5e-10, 2.2),
    "too faint": (0.21, 2.87, 3e-11, 2.4),
}


def demo_field(seed: int | None = 1) -> tuple[Dataset, Model, Model]:
    """Ten years above 1 GeV on a Galactic ridge: the data, the model to start from, and the true model."""
    grid = WcsGrid.around((_CENTRE, 0), (160, 240), 0.05, frame="galactic", projection="CAR")
    lon, lat = (angle.reshape(grid.shape) for angle in to_lonlat(grid.centres @ named_axes("galactic").T))
    lon = lon - _CENTRE
    exposure = 4e11 * (1 + 0.01 * lon - 0.005 * lat)
    clouds = 1 + 0.25 * np.sin(1.3 * lon + 0.7) * np.cos(0.9 * lat) + 0.15 * np.sin(2.9 * lon - 2.1 * lat)
    ridge = 4e-5 * clouds * np.exp(-0.5 * ((lat - 0.15 * np.sin(0.6 * lon)) / 0.6) ** 2) + 8e-6 * np.exp(
        -np.abs(lat) / 3
    )
    per_intensity = exposure * grid.solid_angles.reshape(grid.shape)
    psf_energies = np.geomspace(_EDGES[0], _EDGES[-1], 30)
    component = Component(
        SkyMap(np.zeros((len(_EDGES) - 1, *grid.shape), int), grid, _EDGES),
        exposure=exposure,
        psf=KingPSF(np.hypot(0.33 * (psf_energies / 1e3) ** -0.8, 0.035), 2.2, energies=psf_energies),
        background=-np.diff((_EDGES / _EDGES[0]) ** -1.6)[:, None, None] * (ridge + 7e-7) * per_intensity,
    )
    sources = []
    for name, (offset, latitude, flux, index) in _SOURCES.items():
        ra, dec = to_lonlat(to_vector(_CENTRE + offset, latitude) @ named_axes("galactic"))
        sources.append(Source(name, Point(ra, dec), PowerLaw(flux=flux, index=index, emin=_EDGES[0], emax=_EDGES[-1])))
    start = Model([Background()])
    truth = start.with_sources(*sources)
    return simulate(Dataset(component), truth, seed=seed), start, truth


def compare_with_truth(found: Table, truth: Model) -> Table:
    """Each true source beside the found one that is nearest to it, if that is close and has no nearer match."""
    true_vectors = np.array([source.shape.vector for source in truth.sources])
    offsets = separation(true_vectors[:, None], to_vector(found["ra"].value, found["dec"].value)[None])
    rows = []
    for i, source in enumerate(truth.sources):
        flux, index = (parameter.value for parameter in source.spectrum.parameters.values())
        row = {"put in": source.name, "true flux": f"{flux:.2e}", "true index": f"{index:.2f}", "found as": "not found"}
        nearest = offsets[i].argmin() if len(found) else None
        if (
            nearest is not None
            and offsets[:, nearest].argmin() == i
            and offsets[i, nearest] < 3 * found["r95"][nearest]
        ):
            match = found[nearest]
            row["found as"], row["offset / r95"] = match["name"], f"{offsets[i, nearest] / match['r95']:.2f}"
            row["flux"] = f"{match['flux']:.2e} ± {match['flux_error'] / match['flux']:.0%}"
            row["index"] = f"{match['index']:.2f} ± {match['index_error']:.2f}"
        rows.append(row)
    names = ("put in", "found as", "offset / r95", "true flux", "flux", "true index", "index")
    return Table({name: [row.get(name, "") for row in rows] for name in names})
