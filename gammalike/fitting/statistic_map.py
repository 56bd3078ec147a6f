"""Maps of the evidence and of the PLR."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from astropy.table import Table

from gammalike.fitting.allowance import allowing_in_search
from gammalike.fitting.mapper import Layers, Mapper, check_indices, check_refit, targets_in
from gammalike.fitting.maps import SearchMap
from gammalike.fitting.statistic import LABELS, ZETA, Statistic
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.models.model import Model
from gammalike.parallel import serial_blas
from gammalike.sky.skymap import SkyMap

_NAMES = {"evidence": "log_bayes_factor", "plr": "plr_strength"}


@dataclass(frozen=True, eq=False, repr=False)
class StatisticMap(SearchMap, kind="statistic_map"):
    """The result of `evidence_map` or `plr_map`. Pixels that were not searched are NaN.

    Attributes
    ----------
    values
        ln B, or −ln(1 − PLR), which goes on rising where the PLR itself has rounded to 1.
    assumptions
        The prior on the flux, and the PLR's ζ.
    """

    statistic: str
    values: SkyMap
    assumptions: str
    indices: tuple[float, ...]
    refit: str
    model: Model
    response: tuple[float, ...]
    photons: float

    @classmethod
    def from_layers(cls, layers: Layers, mapper: Mapper, refit: str) -> Self:
        statistic, design = mapper.statistic, mapper.design
        return cls(
            statistic.name,
            mapper.targets.image(statistic.values(layers.results)),
            statistic.assumptions,
            layers.indices,
            refit,
            layers.model,
            design.instrument.fingerprint,
            float(design.bins.counts.sum()),
        )

    @property
    def log_bayes_factor(self) -> SkyMap:
        if self.statistic != "evidence":
            raise AttributeError("This is a map of the PLR; see its plr and values.")
        return self.values

    @property
    def plr(self) -> SkyMap:
        if self.statistic != "plr":
            raise AttributeError("This is a map of the evidence; see its log_bayes_factor.")
        return self.values.with_data(-np.expm1(-self.values.data))

    def heights(self) -> SkyMap:
        return self.values

    def peaks(self, above: float = 2.0) -> Table:
        """The local maxima above a value, highest first, at their pixel centres."""
        pixels, table = self._peaks(above)
        table[_NAMES[self.statistic]] = self.values.data.ravel()[pixels]
        table.columns[-1].format = "{:.2f}"
        return table

    def plot(self, ax: Any = None, *, sources: Any = None) -> Any:
        """Draw the values, marking the model's sources and those of a source table. Returns the axes."""
        from gammalike.plots.sky import draw_statistic_map

        return draw_statistic_map(
            self.values, ax, label=LABELS[self.statistic], title=self._settings(), known=self._known(), found=sources
        )

    def _settings(self) -> str:
        indices = ", ".join(f"{index:g}" for index in self.indices)
        return f'{"indices" if len(self.indices) > 1 else "index"} {indices}; refit "{self.refit}"; {self.assumptions}'

    def __repr__(self) -> str:
        label = LABELS[self.statistic]
        return f"Map of {label} on {self.values.grid}: {self._settings()}\n{self._highest(label)}"

    def _extension_names(self) -> Mapping[str, str]:
        return {"values": _NAMES[self.statistic]}


@serial_blas
def evidence_map(
    data: Dataset,
    model: Model,
    *,
    flux: Any = None,
    index: float | Sequence[float] = 2.0,
    refit: str = "norms",
    region: Any = None,
    systematics: bool | None = None,
) -> StatisticMap:
    """ln B for one more point source at each pixel centre, within 0.1.

    Parameters
    ----------
    flux
        Its prior, or the ends of a log-uniform one. By default from one photon to ten million.
    index
        Several test indices share the prior equally.
    refit
        "norms" marginalises over the model's free normalisations, and "none" holds the model as it is.
    region
        As in `ts_map`.
    systematics
        As in `fit`.
    """
    require_data_and_model(data, model)
    statistic = Statistic.of(data, "evidence", flux, refit=check_refit(refit))
    mapper = Mapper(
        Design(allowing_in_search(data, model, refit, systematics)), targets_in(data, region), statistic=statistic
    )
    return StatisticMap.from_layers(mapper.finish(mapper.sketch(model, check_indices(index), refit)), mapper, refit)


@serial_blas
def plr_map(
    data: Dataset,
    model: Model,
    *,
    flux: Any = None,
    zeta: float = ZETA,
    index: float | Sequence[float] = 2.0,
    refit: str = "norms",
    region: Any = None,
    systematics: bool | None = None,
) -> StatisticMap:
    """PLR(zeta) for one more point source at each pixel centre, within 0.1 in the logarithm of its complement.

    It is as `evidence_map`, but also takes refit="all", which first fits every free parameter without the test source.
    """
    require_data_and_model(data, model)
    indices, statistic = check_indices(index), Statistic.of(data, "plr", flux, zeta)
    mapper = Mapper(
        Design(allowing_in_search(data, model, check_refit(refit), systematics)),
        targets_in(data, region),
        statistic=statistic,
    )
    layers = mapper.finish(mapper.sketch(model, indices, check_refit(refit)))
    return StatisticMap.from_layers(layers, mapper, refit)
