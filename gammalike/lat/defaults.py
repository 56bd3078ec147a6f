"""What a model gets when the configuration does not say: its isotropic spectrum, and which sources are free."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from gammalike.lat.irfs import Response
from gammalike.lat.model_types import read_spectrum_table
from gammalike.lat.resources import resource
from gammalike.lat.selection import PARTITIONS, Selection
from gammalike.likelihood.dataset import Dataset
from gammalike.models.model import Model
from gammalike.models.more_spectra import TableSpectrum
from gammalike.models.parameter import Parameter
from gammalike.models.sources import Source
from gammalike.response.radial import NODES
from gammalike.sky.directions import separation

GALACTIC_MODEL = "gll_iem_v07.fits"
# The expected TS from which a source's normalisation is free, and from which its index is.
FREE_NORM, FREE_INDEX = 9.0, 100.0
_RINGS = slice(None, None, 8)


def isotropic_spectrum(selection: Selection, irfs: str, folders: Collection[Path]) -> TableSpectrum:
    """The published one for these photons. For part of a partition, the types' own are averaged by their acceptance."""
    suffixes = [""] if selection.evtype in PARTITIONS else [f"_{name}" for name in selection.types]
    version = "v06" if irfs.startswith("P8R2") else "v1"
    paths = [resource(f"diffuse/iso_{irfs}{suffix}_{version}.txt", *folders) for suffix in suffixes]
    tables = [TableSpectrum(**read_spectrum_table(path), norm=Parameter(1.0, False)) for path in paths]
    if len(tables) == 1:
        return tables[0]
    energies = np.array(tables[0].energies)
    shares = Response(irfs, selection.types, energies).acceptances(energies)
    densities = np.average([table(energies) for table in tables], axis=0, weights=shares + 1e-30)
    return TableSpectrum(energies=energies, densities=densities, norm=Parameter(1.0, False))


def free_detectable(data: Dataset, model: Model, names: Collection[str]) -> Model:
    """Free those of the named sources that these data can measure.

    One outside the map gets only its normalisation, and only if its tail alone would free an index.
    """
    freed = []
    totals = [sum(view.backgrounds.values(), np.zeros((view.plane_count, 1))) for view in data.instrument.views]
    for source in (source for source in model.sources if source.name in names):
        ts, inside = _expected_ts(data, totals, source)
        freed += [source.norm_name] * (ts >= (FREE_NORM if inside else FREE_INDEX))
        freed += [f"{source.name}.index"] * (inside and ts >= FREE_INDEX)
    return model.freed(*freed)


def _expected_ts(data: Dataset, backgrounds: list[np.ndarray], source: Source) -> tuple[float, bool]:
    """Against a background that is everywhere as it is in the nearest pixel; and whether it lies on any map."""
    instrument, vector, total, inside = data.instrument, source.shape.vector, 0.0, False
    rule, profiles, x = instrument.rule, instrument.profiles(source.shape), np.minimum(NODES[_RINGS], 4)
    photons = rule.coefficients(source.spectrum(rule.energies) * instrument.exposure_at(vector[None])[0] * rule.widths)
    densities = np.einsum("npj,pj->pn", profiles.density[_RINGS].reshape(len(x), *photons.shape), photons).clip(0)
    for view, background in zip(instrument.views, backgrounds, strict=True):
        pixel = int(np.argmax(np.where(view.used, view.grid.centres @ vector, -2)))
        gap = separation(view.grid.centres[pixel], vector)
        inside |= (on_map := bool(gap < view.grid.pixel_size))
        rings = np.pi * np.gradient(x) * (1 if on_map else (x > np.radians(gap) ** 2) / 4)
        floor = (
            np.maximum(background[:, min(pixel, background.shape[1] - 1)], 1e-6)[:, None]
            / view.grid.solid_angles[pixel]
        )
        own = densities[view.planes]
        total += 2 * view.weights[:, pixel] @ ((own + floor) * np.log1p(own / floor) - own) @ rings
    return float(total), inside
