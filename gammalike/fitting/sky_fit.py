"""Maximum-likelihood fits of a sky model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from astropy.io import fits
from astropy.table import Table

from gammalike.fitting.minuit import maximise
from gammalike.fitting.refit import Refitter
from gammalike.fitting.table import describe, read_source_table, source_table, summary
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.prediction import require_data_and_model
from gammalike.models.model import Model
from gammalike.parallel import serial_blas
from gammalike.progress import track
from gammalike.sky.values import Array, read_only
from gammalike.storage import Saved, table_hdu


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
        "not_converged", or "<source>: <warning>" with zero_flux, <parameter>_at_limit or <parameter>_degenerate.
    """

    model: Model
    log_likelihood: float
    covariance: Array
    valid: bool
    flags: tuple[str, ...]
    _make_table: Callable[[Self], Table] = field(kw_only=True)

    @cached_property
    def table(self) -> Table:
        """One row per source. Each TS is a refit, so it is made when first asked for."""
        return self._make_table(self)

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
        lines = [self.status, *map(repr, self.model.backgrounds)]
        if self.model.sources:
            lines.append(summary(self.table, ["name", "flux", "flux_error", "index", "index_error", "npred", "ts"]))
        return "\n".join(lines + [f"Flag: {flag}" for flag in self.flags])

    def to_hdus(self) -> tuple[list[Any], dict[str, Any]]:
        record = {
            "model": self.model.to_record(),
            "log_likelihood": self.log_likelihood,
            "valid": self.valid,
            "flags": self.flags,
        }
        return [table_hdu(self.table, "SOURCES"), fits.ImageHDU(self.covariance, name="COVARIANCE")], record

    @classmethod
    def from_hdus(cls, hdus: fits.HDUList, record: dict[str, Any]) -> Self:
        model, table = Model.from_record(record["model"]), read_source_table(hdus["SOURCES"])
        covariance = read_only(hdus["COVARIANCE"].data if model.free_parameters else np.empty((0, 0)))
        return cls(
            model,
            record["log_likelihood"],
            covariance,
            record["valid"],
            tuple(record["flags"]),
            _make_table=lambda _: table,
        )


@serial_blas
def fit(data: Dataset, model: Model) -> Fit:
    """Maximise the likelihood over a model's free parameters. Their starting values can be rough."""
    require_data_and_model(data, model)
    return fit_with(Folder(data), model)


def fit_with(folder: Folder, model: Model) -> Fit:
    likelihood = SkyLikelihood(folder, model)
    best = maximise(likelihood)
    unknown = np.isnan(np.diag(best.covariance))
    to_model = likelihood.to_model_units(best.values)
    covariance = to_model @ np.nan_to_num(best.covariance) @ to_model.T
    covariance[unknown], covariance[:, unknown] = np.nan, np.nan
    fitted = likelihood.model_at(best.values, np.sqrt(np.diag(covariance)))

    flags = [] if best.converged else ["not_converged"]
    rows = {name: row for row, name in enumerate(likelihood.names)}
    for emitter in fitted:
        for place, (key, parameter) in enumerate(emitter.parameters.items()):
            row = rows.get(parameter.link or f"{emitter.name}.{key}")
            if row is not None and best.at_limit[row]:
                flags.append(f"{emitter.name}: {'zero_flux' if place == 0 == parameter.value else f'{key}_at_limit'}")
            elif row is not None and best.degenerate[row]:
                flags.append(f"{emitter.name}: {key}_degenerate")
    valid = best.converged and not best.degenerate.any()
    return Fit(
        fitted,
        best.log_likelihood,
        read_only(covariance),
        valid,
        tuple(flags),
        _make_table=partial(_table, folder.data),
    )


def row_of(folder: Folder, result: Fit, name: str, ts: float, *flags: str) -> dict[str, Any]:
    row = describe(folder, result.model, name, result.model.free_parameters, result.covariance)
    return row | {"ts": ts, "flags": ",".join([*result.flags_of(name), *flags])}


@serial_blas
def _table(data: Dataset, result: Fit) -> Table:
    folder, sources = Folder(data), result.model.sources
    refitter = Refitter(folder, result.model)
    return source_table(
        [row_of(folder, result, s.name, refitter.ts(s.name)) for s in track(sources, "Source TS", len(sources))]
    )
