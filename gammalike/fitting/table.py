"""The table of sources that results carry."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from astropy.table import Column, Table

from gammalike.fitting.ellipse import DROP_68, DROP_95, Ellipse
from gammalike.likelihood.design import Design
from gammalike.likelihood.overlap import unlinked
from gammalike.likelihood.prediction import predict
from gammalike.likelihood.sums import photons_of
from gammalike.models.model import Model
from gammalike.models.shapes import Extended
from gammalike.models.sources import Source
from gammalike.models.spectra import PowerLaw
from gammalike.sky.directions import named_axes, to_lonlat
from gammalike.sky.values import FLUX_UNIT, Array
from gammalike.storage import hdu_table, table_codec

# Name: unit, display format, description.
COLUMNS = {
    "name": (None, None, None),
    "ra": ("deg", "{:.4f}", "right ascension (ICRS)"),
    "dec": ("deg", "{:.4f}", "declination (ICRS)"),
    "glon": ("deg", "{:.4f}", "Galactic longitude"),
    "glat": ("deg", "{:.4f}", "Galactic latitude"),
    "r68": ("deg", "{:.4f}", "radius of a circle with the 68% ellipse's area"),
    "r95": ("deg", "{:.4f}", "radius of a circle with the 95% ellipse's area"),
    "semi_major_95": ("deg", "{:.4f}", "of the 95% position ellipse"),
    "semi_minor_95": ("deg", "{:.4f}", "of the 95% position ellipse"),
    "position_angle": ("deg", "{:.1f}", "of the major axis, east of celestial north"),
    "radius": ("deg", "{:.3f}", "of a disk, or a Gaussian's sigma"),
    "spectrum_type": (None, None, "the kind of spectrum"),
    "flux": (FLUX_UNIT, "{:.3e}", "photon flux over the analysed energies"),
    "flux_error": (FLUX_UNIT, "{:.2e}", "from the Hessian"),
    "index": (None, "{:.2f}", "positive for a falling spectrum"),
    "index_error": (None, "{:.2f}", "from the Hessian"),
    "pivot_energy": ("MeV", "{:.5g}", "where a power law's flux density is known best"),
    "flux_density": (f"{FLUX_UNIT} MeV-1", "{:.3e}", "dN/dE at the pivot energy"),
    "flux_density_error": (f"{FLUX_UNIT} MeV-1", "{:.2e}", "from the Hessian"),
    "npred": (None, "{:.1f}", "predicted photons in the bins used"),
    "ts": (None, "{:.1f}", "source removed, other free parameters and the model's errors refitted"),
    "ts_statistical": (None, "{:.1f}", "ts with the model taken as exact"),
    "ts_search": (None, "{:.1f}", "highest search-map value near the source"),
    "p_global": (None, "{:.2g}", "chance that noise gives a higher ts_search anywhere"),
    "sigma_global": (None, "{:.2f}", "p_global as a one-sided significance"),
    "log_bayes_factor": (None, "{:.1f}", "ln B against no source, with the default priors"),
    "plr": (None, "{:.3f}", "posterior probability of a likelihood ratio below 0.1"),
    "counterpart": (None, None, "the catalogue source within its error region"),
    "flags": (None, None, "comma-separated warnings"),
}
_TEXT = ("name", "spectrum_type", "counterpart", "flags")


def column(name: str, values: Any) -> Column:
    unit, display, description = COLUMNS[name]
    return Column(
        np.array(values, str if name in _TEXT else float), name, unit=unit, format=display, description=description
    )


def source_table(rows: Sequence[Mapping[str, Any]], energies: tuple[float, float] | None) -> Table:
    """Every column is present, in an empty table too. What a row lacks is NaN or empty.

    `energies` is the range of its fluxes.
    """
    columns = [column(name, [row.get(name, "" if name in _TEXT else math.nan) for row in rows]) for name in COLUMNS]
    return Table(columns, meta=dict(zip(("EMIN", "EMAX"), energies or (), strict=False)))


def read_source_table(hdu: Any) -> Table:
    stored, header = hdu_table(hdu), hdu.header
    # A file without that column is of an analysis that took the model as exact.
    rows = [{"ts_statistical": row["ts"]} | dict(row) for row in stored]
    return source_table(rows, (header["EMIN"], header["EMAX"]) if "EMIN" in header else None)


SourceTable = Annotated[Table, table_codec(read_source_table)]


def describe(design: Design, model: Model, name: str, names: Sequence[str], covariance: Array) -> dict[str, Any]:
    """A source's row, but for its TS and flags. `covariance` is that of the parameters in `names`."""
    source = model.source(name)

    def covariance_of(keys: Iterable[str]) -> Array:
        """Zero for fixed parameters."""
        owners = [source.parameters[key].link or f"{name}.{key}" for key in keys]
        rows = [names.index(owner) if owner in names else -1 for owner in owners]
        return np.pad(covariance, (0, 1))[np.ix_(rows, rows)]

    spectral = covariance_of(source.spectrum.parameters)
    slopes = source.spectrum.integral_gradient(*design.data.energy_range)
    # A shape parameter at its limit is held there; without a normalisation there is no error at all.
    flux_variance = math.nan if np.isnan(spectral[0, 0]) else slopes @ np.nan_to_num(spectral) @ slopes
    flux = source.spectrum.integral(*design.data.energy_range)
    glon, glat = to_lonlat(named_axes("galactic") @ source.shape.vector)
    row = {
        "name": name,
        "ra": source.shape.ra.value % 360,
        "dec": source.shape.dec.value,
        "glon": glon,
        "glat": glat,
        "spectrum_type": type(source.spectrum).__name__,
        "flux": flux,
        "flux_error": math.sqrt(flux_variance) if flux_variance > (1e-9 * flux) ** 2 else math.nan,
        "npred": _predicted_photons(design, source),
    }
    if isinstance(source.shape, Extended):
        row["radius"] = list(source.shape.parameters.values())[-1].value
    if "index" in source.parameters:
        row |= {
            "index": source.spectrum.typical_index,
            "index_error": math.sqrt(covariance_of(["index"])[0, 0]) or math.nan,
        }
    if isinstance(source.spectrum, PowerLaw):
        row |= _at_pivot(design, source.spectrum, spectral)
    to_arc = np.array([max(math.cos(math.radians(row["dec"])), 1e-12), 1])
    position = covariance_of(["ra", "dec"]) * np.outer(to_arc, to_arc)
    if (np.diag(position) > 0).all():
        row |= ellipse_columns(*(Ellipse.from_matrix(drop * position) for drop in (DROP_68, DROP_95)))
    return row


def _at_pivot(design: Design, spectrum: PowerLaw, covariance: Array) -> dict[str, float]:
    """Where the density's error is independent of the index's; or if that has none, at the photons' typical energy."""
    (norm, index), instrument = (one.value for one in spectrum.parameters.values()), design.instrument
    logs = np.log(instrument.rule.centres)
    pivot = math.exp(
        np.average(logs, weights=instrument.photons(spectrum.unit_form(instrument.rule.energies)) + 1e-300)
    )
    (form,), ((slope,),) = spectrum.form(np.array([pivot]), [index])
    variance, shift = covariance[0, 0] * form**2, 0.0
    if norm > 0 and covariance[1, 1] > 0:
        shift = np.clip(slope + covariance[0, 1] / norm / covariance[1, 1], -30, 30)
        variance -= (covariance[0, 1] * form) ** 2 / covariance[1, 1]
    fall, error = math.exp(-index * shift), math.sqrt(variance) if variance > 0 else math.nan
    return {
        "pivot_energy": pivot * math.exp(shift),
        "flux_density": norm * form * fall,
        "flux_density_error": error * fall,
    }


def ellipses_of(row: Mapping[str, Any]) -> dict[str, Ellipse]:
    """A row keeps only the area of its 68% ellipse, which is given the shape of the other."""
    if not math.isfinite(row["r95"]):
        return {"68%": Ellipse(row["r68"], row["r68"], 0.0), "95%": Ellipse.unbounded()}
    axes, angle = np.array([row["semi_major_95"], row["semi_minor_95"]]), row["position_angle"]
    return {f"{level}%": Ellipse(*(axes * row[f"r{level}"] / row["r95"]).tolist(), angle) for level in (68, 95)}  # type: ignore[call-arg]


def ellipse_columns(inner: Ellipse, outer: Ellipse) -> dict[str, float]:
    return {
        "r68": inner.radius,
        "r95": outer.radius,
        "semi_major_95": outer.semi_major,
        "semi_minor_95": outer.semi_minor,
        "position_angle": outer.position_angle,
    }


def _predicted_photons(design: Design, source: Source) -> float:
    data = design.data
    if all(component.weights is None for component in data.components):
        return photons_of(design, source)
    pairs = zip(predict(data, unlinked([source])), data.instrument.views, strict=True)
    return float(sum(cube.data.reshape(view.weights.shape)[view.weights > 0].sum() for cube, view in pairs))


def summary(table: Table, columns: Sequence[str]) -> str:
    """Some columns as text."""
    return "\n".join(table[list(columns)].pformat(max_lines=-1, max_width=-1))
