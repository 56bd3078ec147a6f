"""A source's error ellipses."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gammalike.plots.curves import plain_axes
from gammalike.sky.directions import axes_at, to_lonlat, to_vector
from gammalike.sky.values import Array


def draw_ellipses(name: str, centre: Array, ellipses: Mapping[str, Any], start: Any, ax: Any) -> Any:
    """Ellipses in arcminutes from `centre`, with north up and east to the left."""
    ax = plain_axes(ax, (6.5, 6))
    for (label, ellipse), style in zip(ellipses.items(), ("-", "--"), strict=False):
        if math.isinf(ellipse.semi_major):
            ax.plot([], [], style, color="C0", label=f"{label}: unbounded")
            continue
        ax.plot(*60 * ellipse.outline(), style, color="C0", label=label)
    ax.plot(0, 0, "+", color="C0", markersize=10, label="best position")
    if start is not None:
        ax.plot(*60 * np.degrees(axes_at(centre)[1:] @ to_vector(*start)), "x", color="C1", label="start")
    ra, dec = to_lonlat(centre)
    ax.set(xlabel=f"East of ra {ra:.4f}° (arcmin)", ylabel=f"North of dec {dec:.4f}° (arcmin)")
    ax.set_title(name, parse_math=False)
    ax.set_aspect("equal", adjustable="datalim")
    ax.invert_xaxis()
    ax.legend()
    return ax
