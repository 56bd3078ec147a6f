"""Line plots."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gammalike.sky.values import Array


def plain_axes(ax: Any, size: tuple[float, float] = (7, 5)) -> Any:
    """`ax` itself, or new axes that fill a given figure or a new pyplot one."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure()
    if hasattr(ax, "plot"):
        return ax
    ax.set_size_inches(size)
    ax.set_layout_engine("constrained")
    return ax.add_subplot()


def draw_profile(name: str, values: Array, delta_ts: Array, ax: Any) -> Any:
    ax = plain_axes(ax)
    ax.plot(values, delta_ts)
    for sigma in (1, 2):
        ax.axhline(sigma**2, color="0.6", linestyle=":", linewidth=1)
    ax.set_xlabel(name, parse_math=False)
    ax.set(ylabel="2 Δln L", ylim=(0, None))
    return ax


def draw_calibration(
    title: str,
    xlabel: str,
    measured: tuple[Array, Array, Array],
    others: Mapping[str, tuple[Array, Array]],
    sigmas: Mapping[int, float],
    ax: Any,
) -> Any:
    """A measured (statistic, p, error) curve beside other labelled ones, with the p of each sigma marked."""
    ax = plain_axes(ax)
    levels, p, error = measured
    ax.plot(levels, p, color="C0", label="simulated")
    ax.fill_between(levels, np.maximum(p - error, p / 10), np.minimum(p + error, 1), color="C0", alpha=0.3, linewidth=0)
    styles = {"extrapolated": ("C0", "--"), "Wilks": ("C1", "-."), "Chernoff": ("C2", ":")}
    for label, curve in others.items():
        color, line = styles[label.split(",")[0]]
        ax.plot(*curve, color=color, linestyle=line, label=label)
    lowest = 1e-10 if others else p.min() / 3
    for sigma, level in sigmas.items():
        if level > lowest:
            ax.axhline(level, color="0.85", linewidth=0.8, zorder=0)
            ax.annotate(f"{sigma}σ", (1.01, level), xycoords=ax.get_yaxis_transform(), va="center", color="0.4")
    ax.set(yscale="log", ylim=(lowest, 1.5), xlabel=xlabel, ylabel="Chance of a higher value from noise")
    ax.set_title(title, fontsize=10, wrap=True)
    ax.margins(x=0)
    ax.legend(loc="upper right")
    return ax


def draw_estimates(name: str, estimates: Array, truth: float, ax: Any) -> Any:
    ax = plain_axes(ax)
    ax.hist(estimates, bins="sqrt", color="C0")
    ax.axvline(truth, color="C1", label="true value")
    ax.set_xlabel(f"Fitted {name}", parse_math=False)
    ax.set_ylabel("Simulations")
    ax.legend()
    return ax


def draw_detection(title: str, fluxes: Array, probability: Array, error: Array, ax: Any) -> Any:
    ax = plain_axes(ax)
    ax.errorbar(fluxes, probability, error, marker="o")
    ax.set(
        xlabel="Flux (cm⁻² s⁻¹)",
        ylabel="Detection probability",
        ylim=(-0.03, 1.03),
        xscale="log" if fluxes.min() > 0 else "linear",
    )
    ax.set_title(title, parse_math=False)
    return ax


def mark_on_curve(ax: Any, heights: Array, values: Array) -> Any:
    """Number sources on a falling curve, highest first. Those beyond its end are counted in the corner."""
    limits = ax.get_xlim(), ax.get_ylim()
    shown = np.flatnonzero((heights <= limits[0][1]) & (values >= limits[1][0]))
    ax.plot(heights[shown], values[shown], "o", color="C3", markersize=5 if len(shown) < 30 else 2.5, label="sources")
    for turn, row in enumerate(shown[:: len(shown) // 16 + 1]):
        offset = (7, 7) if turn % 2 else (-9, -12)
        ax.annotate(
            row + 1,
            (heights[row], values[row]),
            offset,
            textcoords="offset points",
            color="C3",
            fontsize=8,
            ha="center",
        )
    if beyond := np.isfinite(heights).sum() - len(shown):
        text = f"{f'Sources 1 to {beyond} lie' if beyond > 1 else 'Source 1 lies'} beyond the end of the curve"
        ax.annotate(
            text, (0.02, 0.02), xycoords="axes fraction", color="C3", fontsize=9, bbox={"color": "white", "pad": 1}
        )
    ax.set(xlim=limits[0], ylim=limits[1])
    ax.legend(loc="upper right")
    return ax
