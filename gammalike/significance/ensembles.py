"""Simulations of a model that is true: how its estimates scatter, and how often its sources are detected."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from astropy.table import Table
from scipy.special import chdtri

from gammalike.errors import InputError, unknown
from gammalike.fitting.allowance import allowing_for_source
from gammalike.fitting.best_fit import fit
from gammalike.fitting.mapper import check_indices, check_refit, targets_in
from gammalike.fitting.problem import Hypothesis, Problem, check_hypothesis
from gammalike.fitting.table import summary
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.prediction import generator, require_data_and_model
from gammalike.models.model import Model
from gammalike.models.sources import SEARCH_INDICES, SearchRegion
from gammalike.parallel import serial_blas
from gammalike.progress import track
from gammalike.significance.peaks import search_ts
from gammalike.sky.values import FLUX_UNIT, Array, count, increasing, positive, probability, read_only
from gammalike.storage import Saved

MAX_FITS = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble(Saved, kind="ensemble"):
    """The result of `simulate_fits`. Each array has a row per simulation and a column per free parameter.

    Attributes
    ----------
    delta_ts
        The profile likelihood's fall at the true value; NaN unless it was asked for.
    """

    names: tuple[str, ...]
    truth: Array
    estimates: Array
    errors: Array
    delta_ts: Array

    extensions: ClassVar = {"table": "PARAMETERS", "_image": "FITS"}

    def coverage(self, name: str, level: float = 0.6827, *, profile: bool = False) -> float:
        """How often the Hessian or profile interval of this level holds the truth. A missing error counts as a miss."""
        column, limit = self._column(name), chdtri(1, 1 - probability(level, "level"))
        if profile and np.isnan(self.delta_ts).all():
            raise InputError("Profile intervals need simulate_fits(..., profile=True).")
        return float(np.mean((self.delta_ts if profile else self.pulls**2)[:, column] <= limit))

    @property
    def pulls(self) -> Array:
        return np.asarray((self.estimates - self.truth) / self.errors)

    @property
    def table(self) -> Table:
        """For each parameter: the truth, the estimates' mean and scatter, and the coverage of 1σ Hessian intervals."""
        columns = {
            "name": self.names,
            "truth": self.truth,
            "mean": self.estimates.mean(axis=0),
            "scatter": self.estimates.std(axis=0),
        }
        table = Table(columns | {"coverage": [self.coverage(name) for name in self.names]})
        for name in table.colnames[1:]:
            table[name].format = "{:.4g}"
        return table

    def _column(self, name: str) -> int:
        if name not in self.names:
            raise unknown("free parameter", name, self.names)
        return self.names.index(name)

    def plot(self, ax: Any = None, *, name: str | None = None) -> Any:
        """Draw a histogram of one parameter's estimates, by default the first. Returns the axes."""
        from gammalike.plots.curves import draw_estimates

        column = self._column(name or self.names[0])
        return draw_estimates(self.names[column], self.estimates[:, column], self.truth[column], ax)

    def __repr__(self) -> str:
        return f"Fits to {len(self.estimates)} simulations\n{summary(self.table, self.table.colnames)}"

    @property
    def _image(self) -> Array:
        return np.array([self.estimates, self.errors, self.delta_ts])


@serial_blas
def simulate_fits(
    data: Any, model: Hypothesis, *, simulations: int = 200, profile: bool = False, seed: int | None = None
) -> Ensemble:
    """Draw data from a sky model or a `Likelihood` as it is, and fit each set.

    With `profile`, each is also refitted with every parameter in turn held at its true value.
    """
    model, total, random = check_hypothesis(data, model), count(simulations, "simulations", MAX_FITS), generator(seed)
    names, simulate = model.free_parameters, Problem(data).simulator(model)
    if not names:
        raise InputError("The model has no free parameter to estimate.")
    truth = np.array([model.parameters[name].value for name in names])
    results = np.full((3, total, len(names)), np.nan)
    for row in track(range(total), "Simulated fits", total):
        problem = Problem(simulate(random))
        best = fit(problem.data, model, systematics=False)
        results[:2, row] = [[column[name] for name in names] for column in (best.values, best.errors)]
        if profile:
            results[2, row] = [
                2 * (best.log_likelihood - problem.peak(model.frozen(name)).log_likelihood) for name in names
            ]
    turns = np.array([isinstance(model, Model) and name.endswith(".ra") for name in names])
    results[0][:, turns] = (results[0][:, turns] - truth[turns] + 180) % 360 - 180 + truth[turns]
    return Ensemble(tuple(names), read_only(truth), *read_only(results))


@dataclass(frozen=True, eq=False, repr=False)
class Detectability(Saved, kind="detectability"):
    """The result of `detection_probability`. Its `table` has `flux`, `probability` and `error`."""

    name: str
    threshold: float
    table: Table

    extensions: ClassVar = {"table": "DETECTION"}

    @property
    def _title(self) -> str:
        return f"Chance that {self.name} reaches a search TS of {self.threshold:.4g}"

    def plot(self, ax: Any = None) -> Any:
        """Draw the probability against flux. Returns the axes."""
        from gammalike.plots.curves import draw_detection

        fluxes, chances, errors = (np.array(column) for column in self.table.columns.values())
        return draw_detection(self._title, fluxes, chances, errors, ax)

    def __repr__(self) -> str:
        rows = [f"{flux:.3e} {FLUX_UNIT}: {chance:.3f} ± {error:.3f}" for flux, chance, error in self.table.iterrows()]
        return "\n".join([self._title, *rows])


@serial_blas
def detection_probability(
    data: Dataset,
    model: Model,
    name: str,
    fluxes: Any,
    *,
    threshold: float = 25.0,
    index: float | Sequence[float] = SEARCH_INDICES,
    refit: str = "norms",
    simulations: int = 100,
    seed: int | None = None,
    systematics: bool | None = None,
) -> Detectability:
    """How often a source's `ts_search` reaches a threshold, for each of its possible fluxes.

    `Calibration.threshold` gives the threshold for a false-alarm rate. `index` and `refit` are as in `ts_map`.
    """
    require_data_and_model(data, model)
    source, fluxes, indices = model.source(name), increasing(fluxes, FLUX_UNIT, "fluxes"), check_indices(index)
    threshold, total, random = (
        positive(threshold, "", "threshold"),
        count(simulations, "simulations", MAX_FITS),
        generator(seed),
    )
    per_norm, targets, refit = (
        source.spectrum.integral_gradient(*data.energy_range)[0],
        targets_in(data, None),
        check_refit(refit),
    )
    detected, data = np.zeros(len(fluxes)), allowing_for_source(data, model, name, refit != "none" and systematics)
    # The errors of its image are those for the flux that it has now.
    data = data._corrected(data.correction and data.correction.without([name]))
    for row, flux in enumerate(fluxes):
        truth = model.with_values({source.norm_name: flux / per_norm})
        simulate = Problem(data).simulator(truth)
        for _ in track(range(total), f"Flux {row + 1} of {len(fluxes)}", total):
            problem = Problem(simulate(random))
            null = problem.peak(truth.without(name)).model
            detected[row] += (
                search_ts(problem.design, targets, source, null, SearchRegion(indices=indices, refit=refit))
                >= threshold
            )
    # The error stays above zero when all or none are detected.
    eased = (detected + 1) / (total + 2)
    columns = {"flux": fluxes, "probability": detected / total, "error": np.sqrt(eased * (1 - eased) / total)}
    return Detectability(name, threshold, Table(columns, units={"flux": FLUX_UNIT}))
