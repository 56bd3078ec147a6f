"""Profile-likelihood TS maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table

from gammalike.fitting.allowance import allowing_in_search, wanted
from gammalike.fitting.mapper import (
    Layers,
    Mapper,
    check_indices,
    check_refit,
    peaks,
    probe_shape,
    shape_text,
    targets_in,
)
from gammalike.fitting.model_error import Systematics
from gammalike.fitting.table import column
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.maps.sweep import AMPLITUDE, ERROR, TS
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.models.model import Model
from gammalike.parallel import serial_blas
from gammalike.sky.directions import to_lonlat, to_skycoord
from gammalike.sky.grid import Grid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import FLUX_UNIT, Array
from gammalike.storage import Saved

_UNITS = {"ts": "", "flux": FLUX_UNIT, "flux_error": FLUX_UNIT, "index": ""}
_NULLS = {"none": "the model held fixed", "norms": "normalisations refitted", "all": "all free parameters refitted"}


class SearchMap(Saved):
    """What the maps of all three statistics share."""

    indices: tuple[float, ...]
    refit: str
    model: Model
    response: tuple[float, ...]
    photons: float

    pictured: ClassVar = True

    def heights(self) -> SkyMap:
        """The statistic."""
        raise NotImplementedError

    @property
    def peak(self) -> SkyCoord:
        """The centre of the highest pixel."""
        return to_skycoord(self.heights().grid.centres[np.nanargmax(self.heights().data)])

    def _peaks(self, above: float) -> tuple[Array, Table]:
        """The local maxima, and a table of their positions."""
        grid = self.heights().grid
        pixels = peaks(grid, np.arange(grid.size), self.heights().data.ravel(), above)
        ra, dec = to_lonlat(grid.centres[pixels])
        return pixels, Table([column("ra", ra), column("dec", dec)])

    def _known(self) -> Array:
        return np.array([source.shape.vector for source in self.model.sources]).reshape(-1, 3)

    def _highest(self, label: str) -> str:
        peak, height = self.peak, np.nanmax(self.heights().data)
        return f"Highest {label} {height:.1f} at ra {peak.ra.deg:.3f}°, dec {peak.dec.deg:.3f}°"


@dataclass(frozen=True, eq=False, repr=False)
class TSMap(SearchMap, kind="tsmap"):
    """The result of `ts_map`. Pixels that were not searched are NaN.

    Attributes
    ----------
    flux, flux_error
        The test source's photon flux over the analysed energies, and its error from the curvature.
    index
        Which of `indices` gave the highest TS.
    model
        The null model, after any refit.
    shape
        That of an extended test source, in words.
    response, photons
        A fingerprint of the data's response, and its weighted count, by which a calibration recognises it.
    systematics
        What was learnt of the null model's errors; None if it was taken as exact.
    """

    ts: SkyMap
    flux: SkyMap
    flux_error: SkyMap
    index: SkyMap
    indices: tuple[float, ...]
    refit: str
    model: Model
    response: tuple[float, ...]
    photons: float
    shape: str = ""
    systematics: Systematics | None = None

    extensions: ClassVar = {name: name.upper() for name in _UNITS} | {"systematics": "NULL"}

    @classmethod
    def from_layers(cls, layers: Layers, mapper: Mapper, refit: str) -> Self:
        (best, index), targets = layers.best(), mapper.targets
        errors = np.where(best[:, ERROR] < 1e20 * best[:, ERROR].min(), best[:, ERROR], np.nan)
        columns = zip(_UNITS.items(), (best[:, TS], best[:, AMPLITUDE], errors, index), strict=True)
        maps: dict[str, Any] = {name: targets.image(values, unit) for (name, unit), values in columns}
        return cls(
            **maps,
            indices=layers.indices,
            refit=refit,
            model=layers.model,
            response=mapper.design.instrument.fingerprint,
            photons=float(mapper.design.bins.counts.sum()),
            shape=shape_text(mapper.shape),
        )

    def heights(self) -> SkyMap:
        return self.ts

    def peaks(self, min_ts: float = 9.0) -> Table:
        """The local maxima above `min_ts`, highest first, at their pixel centres."""
        pixels, table = self._peaks(min_ts)
        table.add_columns([column(name, getattr(self, name).data.ravel()[pixels]) for name in _UNITS])
        return table

    def plot(self, ax: Any = None, *, sources: Any = None) -> Any:
        """Draw √TS, marking the model's sources and those of a source table. Returns the axes."""
        from gammalike.plots.sky import draw_ts_map

        return draw_ts_map(self.ts, ax, title=self._settings(), known=self._known(), found=sources)

    def _settings(self) -> str:
        indices = ", ".join(f"{index:g}" for index in self.indices)
        return (
            f"{'best of indices' if len(self.indices) > 1 else 'index'} {indices}; {_NULLS[self.refit]}"
            + f"; {self.shape}" * bool(self.shape)
        )

    def __repr__(self) -> str:
        return f"TS map of {self.ts.grid}: {self._settings()}\n{self._highest('TS')}" + (
            f"\n{self.systematics}" if self.systematics else ""
        )


@serial_blas
def ts_map(
    data: Dataset,
    model: Model,
    *,
    index: float | Sequence[float] = 2.0,
    refit: str = "norms",
    region: Any = None,
    grid: Grid | None = None,
    disk: Any = None,
    gaussian: Any = None,
    systematics: bool | None = None,
) -> TSMap:
    """The TS of one more point source at each pixel centre.

    Parameters
    ----------
    index
        The test source's power-law index, or several, of which each pixel takes the best.
    refit
        What is maximised with and without the test source: "none", the model's free "norms",
        or "all" its free parameters. With "none" the model is also taken as exact.
    region
        A part of the field: (centre, radius), or a boolean map.
    grid
        Where to put the test source. By default the finest component's grid, grown to cover the others.
    disk, gaussian
        A radius or a sigma, for a test source that is extended.
    systematics
        As in `fit`.
    """
    require_data_and_model(data, model)
    indices, refit = check_indices(index), check_refit(refit)
    targets, shape = targets_in(data, region, grid), probe_shape(disk, gaussian)
    mapper = Mapper(Design(allowing_in_search(data, model, refit, systematics)), targets, shape)
    made = TSMap.from_layers(mapper.finish(mapper.sketch(model, indices, refit)), mapper, refit)
    if refit == "none" or not wanted(data, systematics):
        return made
    return replace(made, systematics=Systematics.of(mapper.design.data, made.model))
