"""The single photons behind a dataset, and the chance that each came from each source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.problem import Problem
from gammalike.fitting.table import summary
from gammalike.lat.observation import Observation, Recipe
from gammalike.lat.photons import bin_numbers
from gammalike.lat.times import Intervals
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.likelihood.sums import listed_counts
from gammalike.measure.tables import StyledTable, styled
from gammalike.models.model import Model
from gammalike.parallel import serial_blas
from gammalike.sky.directions import to_lonlat
from gammalike.sky.values import Array
from gammalike.storage import Saved

_MOST_VALUES = 5e8


def recipes_of(data: Dataset, purpose: str) -> Sequence[Recipe]:
    if not _has_photons(data):
        raise InputError(f"{purpose} needs a dataset that `load` made from photon files (data.evfile) alone.")
    return data.recipes


def _has_photons(data: Dataset) -> bool:
    return bool(data.recipes) and all(recipe.photon_files for recipe in data.recipes)


def listed_photons(data: Dataset, observation: Observation, times: Sequence[Intervals]) -> list[tuple[Array, Array]]:
    """For each component: its photons in order of time, and each one's place among the dataset's bins, or -1."""
    found, bins = [], data.bins
    for chosen, component, view, span in zip(
        observation.photons(times), data.components, data.instrument.views, bins.spans, strict=True
    ):
        photons = chosen.photons[np.argsort(chosen.photons["time"], kind="stable")]
        places = np.full(component.counts.data.size + 1, -1)
        places[(bins.plane[span] - view.planes.start) * view.grid.size + bins.pixel[span]] = range(
            span.start, span.stop
        )
        found.append((photons, places[bin_numbers(photons, component.grid, component.energy_edges)]))
    return found


@dataclass(frozen=True, eq=False, repr=False)
class PhotonProbabilities(Saved, kind="photon_probabilities"):
    """The result of `photon_probabilities`. `result[name]` is one emitter's chance for every row.

    Attributes
    ----------
    table
        A row for each photon, or for each occupied bin with its `counts`. `probability` has one value for each emitter.
    emitters
        Their `name`, in that order, and the `photons` that their chances add up to.
    """

    extensions: ClassVar = {"table": "PHOTONS", "emitters": "EMITTERS"}
    table: StyledTable
    emitters: StyledTable

    def __getitem__(self, name: str) -> Array:
        if name not in (names := list(self.emitters["name"])):
            raise InputError(f"There are probabilities for {', '.join(names)[:300]}, but not for {name!r}.")
        return np.asarray(self.table["probability"]).reshape(len(self.table), len(names))[:, names.index(name)]

    def plot(self, ax: Any = None, *, name: str | None = None) -> Any:
        """Draw each photon's chance for one emitter, by default the first, against its energy. Returns the axes."""
        from gammalike.plots.measurements import draw_probabilities

        name = name or self.emitters["name"][0]
        return draw_probabilities(name, np.asarray(self.table["e_ref"]), self[name], ax)

    def __repr__(self) -> str:
        return (
            f"The origins of {self.table['counts'].sum():.0f} photons\n{summary(self.emitters, self.emitters.colnames)}"
        )


@serial_blas
def photon_probabilities(data: Dataset, model: Model, *names: str) -> PhotonProbabilities:
    """For each photon, the share of the fitted model's counts in its bin that these emitters give; by default all.

    Data that were not made from photon files get a row for each occupied bin, at its centre.
    """
    require_data_and_model(data, model)
    problem, wanted = (
        Problem(data),
        [model[name].name for name in names]
        or [*(s.name for s in model.sources), *(b.name for b in model.backgrounds)],
    )
    columns, places = _single_photons(data) if _has_photons(data) else _occupied_bins(data)
    if len(places) * len(wanted) > _MOST_VALUES:
        raise InputError(f"{len(places):,} photons and {len(wanted)} emitters are too many. Name the sources you need.")
    likelihood = problem.objective(best := problem.peak(model).model)
    likelihood.require_possible(likelihood.start)
    whole = listed_counts(problem.design, best.emitters)[places]
    chances = np.empty((len(places), len(wanted)), np.float32)
    for column, name in enumerate(wanted):
        chances[:, column] = listed_counts(problem.design, [best[name]])[places] / whole
    emitters = {"name": wanted, "photons": columns["counts"] @ chances, "above_90": columns["counts"] @ (chances > 0.9)}
    return PhotonProbabilities(styled(columns | {"probability": chances}), styled(emitters))


def _single_photons(data: Dataset) -> tuple[dict[str, Array], Array]:
    observation = Observation(data.recipes)
    parts = listed_photons(data, observation, observation.follow_spacecraft(with_livetime=False)[0])
    photons, places = map(np.concatenate, zip(*parts, strict=True))
    component = np.repeat(range(len(parts)), [len(own) for own, _ in parts])
    kept = np.flatnonzero(places >= 0)
    kept = kept[np.argsort(photons["time"][kept], kind="stable")]
    fields = {"met": "time", "e_ref": "energy", "ra": "ra", "dec": "dec"}
    columns = {name: photons[field][kept] for name, field in fields.items()}
    return columns | {"component": component[kept], "counts": np.ones(len(kept), int)}, places[kept]


def _occupied_bins(data: Dataset) -> tuple[dict[str, Array], Array]:
    bins, parts = data.bins, []
    for number, (component, view, span) in enumerate(
        zip(data.components, data.instrument.views, bins.spans, strict=True)
    ):
        places = span.start + np.flatnonzero(bins.counts[span])
        planes, pixels = bins.plane[places], bins.pixel[places]
        counts = component.counts.data.reshape(view.plane_count, -1)[planes - view.planes.start, pixels]
        energies = data.instrument.rule.centres[planes]
        order = np.lexsort([pixels, planes])
        places, planes, pixels, counts, energies = (one[order] for one in (places, planes, pixels, counts, energies))
        parts.append((energies, *to_lonlat(view.grid.centres[pixels]), np.full(len(places), number), counts, places))
    *columns, places = map(np.concatenate, zip(*parts, strict=True))
    return dict(zip(("e_ref", "ra", "dec", "component", "counts"), columns, strict=True)), places
