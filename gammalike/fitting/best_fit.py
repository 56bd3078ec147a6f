"""Maximum-likelihood fits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError
from gammalike.fitting.allowance import allowing_for_errors, wanted
from gammalike.fitting.integrals.columns import BayesColumns
from gammalike.fitting.minuit import Maximum, find_maximum
from gammalike.fitting.model_error import Systematics
from gammalike.fitting.problem import Hypothesis, Problem, check_hypothesis
from gammalike.fitting.profile import Profile, Profiler
from gammalike.fitting.refit import Refitter
from gammalike.fitting.table import describe, read_source_table, source_table, summary
from gammalike.likelihood.design import Design
from gammalike.likelihood.objective import Objective
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.protocol import Likelihood
from gammalike.models.model import Model
from gammalike.models.records import parameters_from_record, parameters_to_record
from gammalike.models.sources import Source
from gammalike.parallel import serial_blas, tracked_map
from gammalike.progress import track
from gammalike.sky.values import Array, in_unit, positive, read_only
from gammalike.storage import Saved, hdu_table, record_codec, table_codec

_SUMMARY = (
    "name",
    "flux",
    "flux_error",
    "index",
    "index_error",
    "npred",
    "ts",
    "ts_statistical",
    "log_bayes_factor",
    "plr",
)


def _to_record(model: Hypothesis) -> Any:
    """A user's code is not saved, so only its parameters come back."""
    return model.to_record() if isinstance(model, Model) else parameters_to_record(model.parameters)


def _from_record(record: Any) -> Hypothesis:
    if isinstance(record, list):
        return Model.from_record(record)
    likelihood = Likelihood()
    likelihood.parameters = parameters_from_record(record)
    return likelihood


def _read_table(hdu: Any) -> Table:
    return read_source_table(hdu) if hdu.name == "SOURCES" else hdu_table(hdu)


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Saved, kind="fit"):
    """The result of `fit`.

    Attributes
    ----------
    model
        With the best values and their errors.
    covariance
        Of `model.free_parameters`, in that order. NaN for a parameter that is flagged.
    valid
        The fit converged and no parameter is degenerate.
    flags
        "not_converged", or "<source>: <warning>" with zero_flux, or <parameter>_at_limit, _degenerate or
        _unconstrained. A `Likelihood` has no sources, so its flags are the warnings alone.
    systematics
        What was learnt of a sky model's errors; None if it was taken as exact. A `Joint` allows for the errors of each
        of its sky models too, but does not report them.
    """

    model: Annotated[Hypothesis, record_codec(_to_record, _from_record)]
    log_likelihood: float
    covariance: Array
    valid: bool
    flags: tuple[str, ...]
    systematics: Systematics | None = None
    data: Any = field(default=None, kw_only=True)
    """What was fitted. It is not saved."""
    _corrected: Any = field(default=None, kw_only=True)

    shown_columns: ClassVar = _SUMMARY
    extensions: ClassVar = {"table": "SOURCES", "covariance": "COVARIANCE"}
    unsaved: ClassVar = ("data", "_corrected")

    @cached_property
    def table(self) -> Annotated[Table, table_codec(_read_table)]:
        """One row per source, or per parameter of a `Likelihood`. Each TS is a refit, so it is made on first use."""
        if isinstance(self.model, Model):
            return _source_rows(self)
        return Table(
            {"name": list(self.values), "value": list(self.values.values()), "error": list(self.errors.values())}
        )

    @property
    def values(self) -> dict[str, float]:
        return {name: parameter.value for name, parameter in self.model.parameters.items()}

    @property
    def errors(self) -> dict[str, float]:
        """From the Hessian; NaN for fixed and flagged parameters."""
        return {name: parameter.error for name, parameter in self.model.parameters.items()}

    @serial_blas
    def minos(self, name: str, sigma: float = 1.0) -> tuple[float, float]:
        """The errors below (negative) and above, to where the profile likelihood has fallen by sigma² in TS.

        Where it does not fall that far, they reach to the parameter's limit.
        """
        profiler, sigma = self._profiler(name), positive(sigma, "", "sigma")
        below, above = (profiler.crossing(sigma, direction) - profiler.parameter.value for direction in (-1, 1))
        return below, above

    @serial_blas
    def profile(self, name: str, values: Any = None) -> Profile:
        """The profile likelihood of one parameter at these values, by default 31 that span 3σ each way."""
        profiler = self._profiler(name)
        if values is None:
            ends = [profiler.crossing(3.0, direction) for direction in (-1, 1)]
            if not math.isfinite(sum(ends)):
                raise InputError(f"The data do not bound {name}, so give the values at which to profile it.")
            values = np.linspace(ends[0], ends[1], 31)
        values = np.atleast_1d(in_unit(values, self.model._rule(name).unit, name))
        falls = [profiler.delta_ts(value) for value in track(values, "Profile", len(values))]
        return Profile(name, read_only(values), read_only(falls))

    def _profiler(self, name: str) -> Profiler:
        if self.data is None:
            raise InputError("A reopened fit has no data to profile. Fit its model again first.")
        return Profiler(self._corrected, self.model, self.log_likelihood, name)

    def flags_of(self, name: str) -> list[str]:
        """Those that bear on one source."""
        split = [flag.rpartition(": ") for flag in self.flags]
        return [flag for owner, _, flag in split if owner in ("", name)]

    @property
    def status(self) -> str:
        """One line that says how the fit went."""
        verdict = "valid" if self.valid else "NOT VALID"
        return f"Fit of {len(self.covariance)} parameters: {verdict}, ln L = {self.log_likelihood:.3f}"

    def __repr__(self) -> str:
        lines = [self.status]
        if isinstance(self.model, Likelihood):
            lines += [f"{name} = {parameter}" for name, parameter in self.model.parameters.items()]
        else:
            lines += map(repr, [*self.model.backgrounds, *filter(None, [self.systematics])])
            lines += [summary(self.table, _SUMMARY)] if self.model.sources else []
        return "\n".join(lines + [f"Flag: {flag}" for flag in self.flags])

    def _extension_names(self) -> Mapping[str, str]:
        return self.extensions if isinstance(self.model, Model) else self.extensions | {"table": "PARAMETERS"}


@serial_blas
def fit(data: Any, model: Model | Likelihood, *, systematics: bool | None = None) -> Fit:
    """Maximise the likelihood over the free parameters of a sky model or a `Likelihood`. The start can be rough.

    Parameters
    ----------
    systematics
        Whether to learn the sky model's errors from the data, and allow for them. That is the default, unless the
        dataset says otherwise. False gives the plain Poisson result.
    """
    model = check_hypothesis(data, model)
    plain = cache(lambda: _fit(Problem(data).objective(model), data))
    corrected = allowing_for_errors(data, model, systematics, lambda: plain().model)
    result = plain() if corrected is data else _fit(Problem(corrected).objective(model), corrected)
    result = replace(result, data=data)
    if isinstance(result.model, Model) and wanted(data, systematics):
        return replace(result, systematics=Systematics.of(corrected, result.model))
    return result


def fit_with(design: Design, model: Model) -> Fit:
    return _fit(SkyLikelihood(design, model), design.data)


def _fit(likelihood: Objective, data: Any) -> Fit:
    best = find_maximum(likelihood)
    unknown = np.isnan(np.diag(best.covariance))
    to_model = likelihood.to_model_units(best.values)
    covariance = to_model @ np.nan_to_num(best.covariance) @ to_model.T
    covariance[unknown], covariance[:, unknown] = np.nan, np.nan
    fitted = likelihood.model_at(best.values, np.sqrt(np.diag(covariance)))
    valid = best.converged and not best.degenerate.any()
    return Fit(fitted, best.log_likelihood, read_only(covariance), valid, _flags(fitted, best), _corrected=data)


def _flags(model: Hypothesis, best: Maximum) -> tuple[str, ...]:
    flags, rows = [] if best.converged else ["not_converged"], {name: i for i, name in enumerate(model.free_parameters)}
    sky = isinstance(model, Model)
    for name, parameter in model.parameters.items():
        row = rows.get(parameter.link or name)
        owner, _, key = name.rpartition(".") if sky else ("", "", name)
        prefix = f"{owner}: " if sky else ""
        if row is not None and best.at_limit[row]:
            is_norm = sky and key == next(iter(model[owner].parameters))
            flags.append(prefix + ("zero_flux" if is_norm and parameter.value == 0 else f"{key}_at_limit"))
        elif row is not None and best.degenerate[row]:
            flags.append(f"{prefix}{key}_degenerate")
        elif row is not None and parameter.error > (parameter.limits[1] - parameter.limits[0]) / 2:
            flags.append(f"{prefix}{key}_unconstrained")
    for background in model.backgrounds if sky else ():
        flags += [f"{background.name}: extrapolated"] * bool(background.diffuse and background.diffuse.extrapolated)
    return tuple(flags)


def row_of(design: Design, result: Fit, name: str, ts: float, *flags: str) -> dict[str, Any]:
    row = describe(design, result.model, name, result.model.free_parameters, result.covariance)
    return row | {"ts": ts, "ts_statistical": ts, "flags": ",".join([*result.flags_of(name), *flags])}


@serial_blas
def _source_rows(result: Fit) -> Table:
    design, sources = Design(result._corrected), result.model.sources
    refitter = Refitter(design, result.model, [source.name for source in sources])
    bayes = BayesColumns(refitter)

    def row(source: Source) -> dict[str, Any]:
        height = refitter.height_without(source.name)
        ts = max(2 * (refitter.log_likelihood - height), 0.0)
        return row_of(design, result, source.name, ts) | bayes.of(source.name, height)

    rows = with_statistical_ts(design, result.model, tracked_map(row, sources, "Testing sources"))
    return source_table(rows, result.data.energy_range)


def with_statistical_ts(design: Design, model: Model, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """These rows of a fitted model's sources, with the TS that each has when the model is taken as exact."""
    if not design.correction or not rows:
        return rows
    problem, names = Problem(design.data._corrected(None)), [row["name"] for row in rows]
    refitter = Refitter(problem.design, problem.peak(model).model, names)
    heights = tracked_map(refitter.height_without, names, "Statistical TS")
    falls = (max(2 * (refitter.log_likelihood - height), 0.0) for height in heights)
    return [row | {"ts_statistical": ts} for row, ts in zip(rows, falls, strict=True)]
