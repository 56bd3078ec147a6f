"""From a configuration file to a dataset and a model."""

import math
from itertools import combinations
from pathlib import Path

import numpy as np

from gammalike.config.entries import source_from_entry
from gammalike.config.schema import Selection, Settings, read_settings
from gammalike.errors import InputError
from gammalike.lat.products import read_counts, read_exposure, read_model_cube, read_psf, read_weights
from gammalike.likelihood.component import Component, same_edges
from gammalike.likelihood.dataset import Dataset
from gammalike.models.model import Model
from gammalike.models.sources import Background, Source
from gammalike.sky.directions import frame_name
from gammalike.sky.healpix_grid import HealpixGrid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array
from gammalike.storage import PathLike, read_saved

_SAME_EDGE = 1e-3


def load(path: PathLike) -> tuple[Dataset, Model]:
    """The data and the starting model that a configuration file describes."""
    every = read_settings(Path(path))
    try:
        sources: dict[str, Source] = {}
        for settings in every:
            # Within one list a repeated name is a mistake, which Model reports.
            for source in Model(map(source_from_entry, settings.model.sources)).sources:
                if sources.setdefault(source.name, source) != source:
                    raise InputError(f"source {source.name!r} differs between components.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    loaded = [(settings, component) for settings in every for component in _components(settings)]
    for (one, first), (other, second) in combinations(loaded, 2):
        file, (low, high) = one.data.counts or one.data.dataset, first.energy_edges[[0, -1]]
        same_file = one is not other and file and Path(file).samefile(other.data.counts or other.data.dataset or "")
        if same_file and max(low, second.energy_edges[0]) < min(high, second.energy_edges[-1]):
            raise InputError(
                f"{path}: components {one.name} and {other.name} both use {file} at the same energies, which would "
                "count its photons twice. Give each its own data.counts, or its own selection.emin and emax."
            )
    saved = {settings.model.saved for settings in every if settings.model.saved}
    kept = [emitter for file in sorted(saved) for emitter in read_model(file)]
    try:
        data = Dataset(component for _, component in loaded)
        backgrounds = [Background(name) for name in data.background_names if name not in Model(kept)]
        return data, Model([*backgrounds, *kept, *sources.values()])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_model(path: PathLike) -> Model:
    """A saved model, or the one in a saved result."""
    saved = read_saved(path)
    if not isinstance(model := getattr(saved, "model", saved), Model):
        raise InputError(f"{path} holds a {saved.kind}, which has no sky model.")
    return model


def _components(settings: Settings) -> list[Component]:
    if not settings.data.dataset:
        return [_component(settings)]
    saved = read_saved(settings.data.dataset)
    if not isinstance(saved, Dataset):
        raise InputError(f"{settings.data.dataset} holds a {saved.kind}, where a dataset was expected.")
    return [_component(settings, component) for component in saved.components]


def _component(settings: Settings, saved: Component | None = None) -> Component:
    files, frame = settings.data, settings.binning.coordsys and frame_name(settings.binning.coordsys)
    if saved is None:
        assert files.counts and files.psf and settings.exposure
        counts = read_counts(files.counts, frame)
        frame = frame or _frame_of(counts)
        parts = {"exposure": read_exposure(settings.exposure, frame), "psf": read_psf(files.psf), "name": settings.name}
        backgrounds, mask, weights = {}, None, None
    else:
        counts, backgrounds, mask, weights = saved.counts, dict(saved.backgrounds), saved.mask, saved.weights
        parts = {"exposure": saved.exposure, "psf": saved.psf, "name": saved.name}
    assert counts.energy_edges is not None

    for number, file in enumerate(settings.model.background, start=1):
        cube = read_model_cube(file, frame)
        assert cube.energy_edges is not None
        if cube.grid != counts.grid or not same_edges(cube.energy_edges, counts.energy_edges):
            raise InputError(f"{file} has other pixels or energy bins ({cube}) than the counts ({counts}).")
        backgrounds["background" if len(settings.model.background) == 1 else f"background_{number}"] = cube
    if weights_file := files.weights or settings.gtlike.wmap:
        weights = read_weights(weights_file, counts, frame)

    first, last = _selected_edges(settings.selection, counts.energy_edges)

    def cut(cube: Array | None) -> Array | None:
        return cube if cube is None or len(cube) == 1 else cube[first:last]

    selected = SkyMap(counts.data[first:last], counts.grid, counts.energy_edges[first : last + 1])
    if counts.data.any() and not selected.data.any():
        raise InputError("The energy selection (selection.emin and emax) leaves no photons.")
    try:
        cubes = {name: cut(cube.data) for name, cube in backgrounds.items()}
        return Component(selected, background=cubes, mask=cut(mask), weights=cut(weights), **parts)  # type: ignore[arg-type]
    except InputError as error:
        culprit = files.dataset or (files.psf if "PSF" in str(error) else settings.exposure)
        raise InputError(f"{culprit}: {error}") from None


def _frame_of(counts: SkyMap) -> str:
    if isinstance(counts.grid, HealpixGrid):
        return counts.grid.frame
    return "galactic" if counts.wcs.wcs.lngtyp == "GLON" else "icrs"


def _selected_edges(selection: Selection, edges: Array) -> tuple[int, int]:
    """Which of the counts' bin edges the selection starts and ends at."""
    chosen = []
    for key, default in (("emin", 0), ("emax", len(edges) - 1)):
        energy, logarithm = getattr(selection, key), getattr(selection, f"log{key}")
        if energy is None and logarithm is None:
            chosen.append(default)
            continue
        if (
            energy is not None
            and logarithm is not None
            and not math.isclose(10 ** min(logarithm, 300), energy, rel_tol=_SAME_EDGE)
        ):
            raise InputError(f"selection.{key} and selection.log{key} disagree. Give one of them.")
        energy = 10 ** min(logarithm, 300) if energy is None else energy
        chosen.append(int(np.argmin(np.abs(edges - energy))))
        if not math.isclose(energy, edges[chosen[-1]], rel_tol=_SAME_EDGE):
            listed = ", ".join(f"{edge:.6g}" for edge in edges)
            raise InputError(f"selection.{key} is {energy:g} MeV, which is not an edge of the counts' bins: {listed}.")
    if chosen[0] >= chosen[1]:
        raise InputError("selection.emin and emax leave no energy bin.")
    return chosen[0], chosen[1]
