"""Posteriors and the PLR."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gammalike.plots.curves import plain_axes
from gammalike.plots.sky import draw_map
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

_LEVELS = (0.68, 0.95)


def draw_corner(columns: Mapping[str, Array], figure: Any) -> Any:
    import corner
    from matplotlib import pyplot

    figure, scaled = figure or pyplot.figure(), {}
    figure.set_size_inches(*[1.5 + 2.1 * max(len(columns), 2)] * 2)
    for name, values in columns.items():
        power = math.floor(math.log10(np.quantile(np.abs(values), 0.9) or 1))
        scaled[f"{name} / 1e{power}" if abs(power) > 3 else name] = values / 10.0 ** (power if abs(power) > 3 else 0)
    corner.corner(
        np.column_stack(list(scaled.values())),
        fig=figure,
        labels=list(scaled),
        label_kwargs={"parse_math": False},
        range=[np.quantile(values, [5e-4, 1 - 5e-4]) for values in scaled.values()],
        bins=36,
        smooth=0.8,
        levels=_LEVELS,
        quantiles=[0.16, 0.5, 0.84],
        color="C0",
        plot_datapoints=False,
        fill_contours=True,
        max_n_ticks=4,
        labelpad=0.12,
        quiet=True,
    )
    figure.subplots_adjust(left=1.3 / figure.get_figwidth(), bottom=1.3 / figure.get_figheight())
    return figure


def draw_position_map(name: str, probability: SkyMap, level: Array, ax: Any) -> Any:
    ax, _ = draw_map(probability, ax, label="Probability per pixel", cmap="Blues")
    contours = ax.contour(level, _LEVELS, colors="0.15", linestyles=["-", "--"], linewidths=1)
    ax.legend(contours.legend_elements()[0], [f"{share:.0%}" for share in _LEVELS])
    ax.set_title(f"Posterior position of {name}", parse_math=False)
    return ax


def draw_plr(
    log_ratios: Array, cumulative: Array, errors: Array, marks: Mapping[str, float], zeta: float, p: float, ax: Any
) -> Any:
    ax, decades, threshold = plain_axes(ax), log_ratios / math.log(10), math.log10(zeta)
    if decades[0] == -math.inf:
        ax.text(0.5, 0.5, "The null forbids these data, so every likelihood ratio is zero.", ha="center")
        return ax
    low, high = (
        min(decades[0], *np.divide(list(marks.values()), math.log(10))),
        float(np.interp(0.998, cumulative, decades)),
    )
    span = max(high - low, 0.1)
    # A threshold far from a strong source's curve would squeeze that to a line.
    shown = low - span < threshold < high + span
    edges = np.linspace(decades[0], high, 21)
    heights = np.diff(np.interp(edges, decades, cumulative))
    ax.stairs(heights / max(heights.max(), 1e-300), edges, fill=True, color="0.85", label="histogram (scaled)")
    ax.plot(decades, cumulative, color="C0", label="PLR")
    ax.fill_between(decades, cumulative - errors, cumulative + errors, color="C0", alpha=0.3, linewidth=0)
    for (label, value), color in zip(marks.items(), ("C2", "C4"), strict=True):
        ax.axvline(value / math.log(10), color=color, linestyle="--", linewidth=1, label=label)
    ends = (min(low, threshold), max(high, threshold)) if shown else (low, high)
    ends = ends[0] - 0.05 * span, ends[1] + 0.05 * span
    marker = "o" if shown else "<>"[threshold > high]
    ax.plot(np.clip(threshold, *ends), p, marker, color="C3", clip_on=False, label=f"(ζ, p) = ({zeta:g}, {p:g})")
    ax.axhline(p, color="C3", linestyle=":", linewidth=1)
    ax.axvline(threshold, color="C3", linestyle=":", linewidth=1)
    ax.set(
        xlim=ends, ylim=(0, 1.03), xlabel="log₁₀ LR (null / alternative)", ylabel="Posterior probability of a lower LR"
    )
    ax.legend(loc="best", fontsize=9)
    return ax
