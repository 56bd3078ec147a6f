"""Limits, spectra, light curves and residuals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from astropy.table import Table

from gammalike.plots.curves import draw_profile, plain_axes
from gammalike.plots.sky import draw_map
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

_MOST_PARTS = 6


def _columns(table: Table, *names: str) -> list[Array]:
    return [np.asarray(table[name]) for name in names]


def draw_limit(title: str, label: str, profile: Table, limit: float, ax: Any) -> Any:
    values, falls = _columns(profile, *profile.colnames)
    ax = draw_profile(label, values, falls, ax)
    ax.axvline(limit if np.isfinite(limit) else np.nan, color="C3", linestyle="--", label="upper limit")
    ax.set_title(title, parse_math=False)
    ax.legend(loc="upper left")
    return ax


def _draw_points(ax: Any, table: Table, prefix: str, places: Sequence[Array], confidence: float) -> None:
    """`places` are each point's start, middle and stop."""
    value, below, above, limit = _columns(table, *(prefix + suffix for suffix in ("", "_errn", "_errp", "_ul")))
    (start, middle, stop), weak = places, np.asarray(table["is_ul"])
    widths, style = np.array([middle - start, stop - middle]), {"linestyle": "none", "linewidth": 1}
    if (shown := ~weak & np.isfinite(value)).any():
        errors = below[shown], above[shown]
        ax.errorbar(
            middle[shown], value[shown], errors, widths[:, shown], marker="o", markersize=4, label="flux", **style
        )
    if weak.any():
        label = f"{100 * confidence:g}% limit"
        ax.errorbar(
            middle[weak],
            limit[weak],
            None,
            widths[:, weak],
            marker="v",
            markersize=5,
            color="0.5",
            label=label,
            **style,
        )


def draw_sed(name: str, table: Table, band: Table, confidence: float, ax: Any) -> Any:
    ax = plain_axes(ax)
    _draw_points(ax, table, "e2dnde", _columns(table, "e_min", "e_ref", "e_max"), confidence)
    ax.set(xscale="log", yscale="log", xlabel="Energy (MeV)", ylabel="E² dN/dE (MeV cm⁻² s⁻¹)")
    shown = np.where(table["is_ul"], table["e2dnde_ul"], table["e2dnde"])
    ax.set_ylim(np.nanmin(shown) / 10, np.nanmax(shown) * 4)
    energies, model, error = _columns(band, "e_ref", "dnde", "dnde_err")
    if model.any():
        ax.plot(energies, energies**2 * model, color="C1", label="fitted model")
        factor = np.exp(np.minimum(error / np.maximum(model, 1e-300), 30))
        ax.fill_between(
            energies, *(energies**2 * model * factor**sign for sign in (-1, 1)), color="C1", alpha=0.25, linewidth=0
        )
    ax.set_title(name, parse_math=False)
    ax.legend()
    return ax


def draw_light_curve(name: str, table: Table, steady: float, confidence: float, ax: Any) -> Any:
    ax, (start, stop) = plain_axes(ax, (9, 4.5)), _columns(table, "mjd_start", "mjd_stop")
    _draw_points(ax, table, "flux", (start, (start + stop) / 2, stop), confidence)
    ax.axhline(steady, color="C1", linewidth=1, label="steady flux")
    # A bin with hardly any exposure has a limit that would squash all the others.
    limits = np.asarray(table["flux_ul"])
    top = np.nanmax(np.where(table["is_ul"], np.minimum(limits, 3 * np.nanmedian(limits)), limits))
    ax.set(xlabel="MJD (TT)", ylabel="Flux (cm⁻² s⁻¹)", ylim=(0, 1.1 * top))
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.set_title(name, parse_math=False)
    ax.legend()
    return ax


def draw_flux_map(flux: SkyMap, title: str, ax: Any) -> Any:
    ax = draw_map(flux, ax, label="Flux (cm⁻² s⁻¹)", vmin=0, vmax=np.nanquantile(flux.data, 0.995), cmap="viridis")[0]
    ax.set_title(title)
    return ax


def draw_correction(correction: SkyMap, title: str, ax: Any) -> Any:
    reach, label = 100 * np.nanmax(np.abs(correction.data)), "Correction to the backgrounds (%)"
    ax = draw_map(correction.with_data(100 * correction.data), ax, label=label, cmap="RdBu_r", vmin=-reach, vmax=reach)[
        0
    ]
    ax.set_title(title)
    return ax


def draw_residuals(sigma: SkyMap, ax: Any) -> Any:
    ax = draw_map(sigma, ax, label="Local significance (σ)", cmap="RdBu_r", vmin=-5, vmax=5)[0]
    ax.set_title(f"Counts − model: from {np.nanmin(sigma.data):.1f}σ to {np.nanmax(sigma.data):.1f}σ")
    return ax


def draw_count_spectrum(table: Table, names: Sequence[str], ax: Any) -> Any:
    ax, (low, high, counts, model, sigma) = (
        plain_axes(ax, (7, 6)),
        _columns(table, "e_min", "e_max", "counts", "model", "sigma"),
    )
    middles, edges, parts = np.sqrt(low * high), np.r_[low, high[-1]], np.reshape(table["parts"], (len(table), -1)).T
    drawn = [ax.plot(middles, counts, "ko", markersize=4)[0], ax.stairs(model, edges, color="k", baseline=None)]
    brightest = np.argsort(-parts.sum(axis=1))[:_MOST_PARTS]
    drawn += [ax.stairs(parts[row], edges, baseline=None, linewidth=0.9) for row in brightest]
    for text in ax.legend(drawn, ["counts", "model", *(names[row] for row in brightest)], fontsize=8).get_texts():
        text.set_parse_math(False)
    ax.set(xscale="log", yscale="log", ylabel="Photons in each bin", ylim=(min(0.1, model.max() / 10), 3 * model.max()))
    ax.tick_params(labelbottom=False, which="both")
    below = ax.inset_axes((0, -0.33, 1, 0.3), sharex=ax)
    below.axhspan(-1, 1, color="0.9")
    below.plot(middles, sigma, "ko", markersize=4)
    below.set(xlabel="Energy (MeV)", ylabel="Residual (σ)")
    return ax


def draw_weights(table: Table, systematic: float, ax: Any) -> Any:
    ax = plain_axes(ax)
    for number, own in enumerate(table.group_by("component").groups):
        low, high, lowest, median = _columns(own, "e_min", "e_max", "lowest", "median")
        ax.plot(np.sqrt(low * high), median, color=f"C{number}", label=f"component {number}: median")
        ax.plot(np.sqrt(low * high), lowest, color=f"C{number}", linestyle=":", label="lowest" if not number else None)
    ax.set(
        xscale="log",
        xlabel="Energy (MeV)",
        ylabel="Weight",
        ylim=(0, 1.05),
        title=f"Systematic error {100 * systematic:g}%",
    )
    ax.legend()
    return ax


def draw_probabilities(name: str, energies: Array, chances: Array, ax: Any) -> Any:
    ax, shown = plain_axes(ax), chances > 0.01
    ax.plot(energies[shown], chances[shown], ".", markersize=4, rasterized=True)
    ax.set(xscale="log", xlabel="Energy (MeV)", ylabel="Chance that it is from the source", ylim=(0, 1.02))
    ax.set_title(f"{name}: photons with a chance above 1%", parse_math=False)
    return ax
