"""What a report shows of a field, and of the whole sky."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError
from gammalike.fitting.allowance import allowing_for_errors
from gammalike.fitting.mapper import search_grid
from gammalike.fitting.refit import Refitter
from gammalike.fitting.statistic import LABELS
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.prediction import predict
from gammalike.measure.flux_points import brief_spectrum
from gammalike.measure.goodness import residual_map
from gammalike.measure.tables import styled
from gammalike.search.catalogue import Search
from gammalike.search.sky.result import SkySearch
from gammalike.significance.residuals import signed_sigma
from gammalike.sky.skymap import SkyMap

_RESIDUAL_INDEX = 2.3


def subject_of(found: Any, data: Any) -> Field | WholeSky:
    if isinstance(found, SkySearch):
        return WholeSky(found)
    if not isinstance(found, Search) or not isinstance(data, Dataset):
        raise InputError("A Report takes the result of find_sources with its dataset, or the result of search_sky.")
    made = found.ts_map
    same = len(made.response) == len(data.instrument.fingerprint) and search_grid(data) == made.ts.grid
    if not (same and math.isclose(made.photons, data.bins.counts.sum(), rel_tol=1e-6)):
        raise InputError("These are not the data that were searched: they have other bins or other photons.")
    return Field(found, data)


class Field:
    whole_sky, title = False, "Gamma-ray sources in a field"

    def __init__(self, found: Search, data: Dataset) -> None:
        self.found, self.data = found, data
        self.statistic, self.calibrated = found.statistic, found.calibration is not None
        self.has_photons = bool(data.bins.counts.any())
        self.systematics, self.notes = found.systematics, found.notes

    @cached_property
    def spectra(self) -> dict[str, Table]:
        data = allowing_for_errors(
            self.data, self.found.model, self.systematics is not None and len(self.found.table) > 0
        )
        refitter = Refitter(Design(data), self.found.model)
        return {name: styled(brief_spectrum(refitter, name)) for name in self.found.table["name"]}

    @property
    def place(self) -> str:
        """Where the search looked."""
        searched, used = (np.isfinite(one.data).sum() for one in (self.found.ts_map.ts, self._images[0]))
        return "the field" if searched >= used else f"the searched region ({searched:,} of the field's {used:,} pixels)"

    @property
    def known(self) -> list[str]:
        """The emitters that the model had already, as they were refitted."""
        return [repr(one) for one in self.found.model if one.name not in set(self.found.table["name"])]

    @property
    def inputs(self) -> dict[str, str]:
        data, indices = self.data, ", ".join(f"{index:g}" for index in self.found.ts_map.indices)
        cubes = [one.diffuse.cube for one in self.found.model.backgrounds if one.diffuse and one.diffuse.cube]
        files = dict.fromkeys(
            Path(path).name for path in [*(one for recipe in data.recipes for one in recipe.files), *cubes]
        )
        search = f"Of {self.place}, by {LABELS[self.statistic]}; test indices {indices}; "
        search += f'refit "{self.found.ts_map.refit}"'
        inputs = {"Data": "\n".join(map(repr, data.components)), "Files": ", ".join(files), "Search": search}
        return inputs | {"Calibration": repr(self.found.calibration) * self.calibrated}

    @cached_property
    def _images(self) -> list[SkyMap]:
        """Counts and model on the search grid, in the bins that are used."""
        data, grid = self.data, search_grid(self.data)
        images, covered = np.zeros((2, grid.size)), np.zeros(grid.size, bool)
        for component, cube, view in zip(
            data.components, predict(data, self.found.model), data.instrument.views, strict=True
        ):
            homes = np.where(grid.on_sky, view.grid.locate(np.nan_to_num(grid.centres, nan=1.0)), -1)
            inside = (homes >= 0) & view.used[homes]
            sums = [
                (one.data.reshape(view.weights.shape) * (view.weights > 0)).sum(axis=0)
                for one in (component.counts, cube)
            ]
            images[:, inside] += (
                np.array(sums)[:, homes[inside]] * grid.solid_angles[inside] / view.grid.solid_angles[homes[inside]]
            )
            covered |= inside
        return [SkyMap(np.where(covered, image, np.nan).reshape(grid.shape), grid) for image in images]

    def plot_photons(self, ax: Any, *, model: bool) -> Any:
        from gammalike.plots.sky import draw_photons

        bins, cores = self.data.bins, self.data.instrument.psf.core
        # A part of the typical photon's PSF core keeps sources sharp and still tames the noise.
        blur = math.degrees(math.sqrt(np.median(np.r_[cores[bins.plane[bins.counts > 0]], cores.min()]))) / 4
        ax = draw_photons(self._images[model], self._images[1], blur, "Model" if model else "Counts", ax)
        return self._marked(ax)

    def plot_residuals(self, ax: Any) -> Any:
        from gammalike.plots.measurements import draw_residuals

        return self._marked(draw_residuals(residual_map(self.data, self.found.model, _RESIDUAL_INDEX), ax))

    def _marked(self, ax: Any) -> Any:
        from gammalike.plots.sky import mark_sources

        known = [source.shape.vector for source in self.found.ts_map.model.sources]
        return mark_sources(ax, np.reshape(known, (-1, 3)), self.found.table)

    def plot_calibration(self, ax: Any) -> Any:
        from gammalike.plots.curves import mark_on_curve

        assert self.found.calibration
        table = self.found.table
        return mark_on_curve(self.found.calibration.plot(ax), table["ts_search"].value, table["p_global"].value)


class WholeSky:
    whole_sky, title = True, "Gamma-ray sources in the whole sky"
    statistic, calibrated, has_photons, known, place = "ts", True, True, (), "the sky"
    systematics, notes = None, ()

    def __init__(self, found: SkySearch) -> None:
        self.found = found

    @cached_property
    def spectra(self) -> dict[str, Table]:
        return {rows["name"][0]: rows for rows in self.found.spectra.group_by("name").groups}

    @property
    def inputs(self) -> dict[str, str]:
        found, indices = self.found, ", ".join(f"{index:g}" for index in self.found.indices)
        rule = f"a share of {found.false_discovery:g} false sources" if found.false_discovery else "min_ts"
        search = f"Test index {indices}; {len(found.tiles)} tiles; map of {found.ts_map.grid}; threshold set by {rule}"
        return {"Data": found.data_summary, "Files": ", ".join(found.files), "Search": search}

    def plot_photons(self, ax: Any, *, model: bool) -> Any:
        from gammalike.plots.whole_sky import draw_sky_photons

        found = self.found
        return draw_sky_photons(
            found.predicted if model else found.counts, found.predicted, found.table, "Model" if model else "Counts", ax
        )

    def plot_residuals(self, ax: Any) -> Any:
        from gammalike.plots.whole_sky import draw_sky_residuals

        # Four pixels together hold enough photons to show a deficit.
        counts, means = (
            one.data.reshape(1, -1, 4).sum(axis=2, dtype=float) for one in (self.found.counts, self.found.predicted)
        )
        return draw_sky_residuals(signed_sigma(counts, means), self.found.table, ax)

    def plot_calibration(self, ax: Any) -> Any:
        from gammalike.plots.curves import mark_on_curve

        heights = self.found.table["ts_search"].value
        return mark_on_curve(
            self.found.plot_false_sources(ax), heights, np.array([self.found.expected_false(ts) for ts in heights])
        )
