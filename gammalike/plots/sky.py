"""Images of the sky."""

import math
from typing import Any

import numpy as np
from astropy.table import Table

from gammalike.sky.directions import ellipse_outline, local_axes, named_axes, separation, to_lonlat, to_vector
from gammalike.sky.healpix_grid import HealpixGrid
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array
from gammalike.sky.wcs_grid import WcsGrid

_MOST_LABELS = 60
_AXIS_LABELS = {"GLON": ("Galactic longitude", "Galactic latitude"), "RA": ("Right ascension", "Declination")}


def as_image(skymap: SkyMap) -> SkyMap:
    """A map on a WCS grid: itself, or a HEALPix map sampled on an Aitoff projection."""
    grid = skymap.grid
    if not isinstance(grid, HealpixGrid):
        return skymap
    middle = grid.centres.mean(axis=0)
    if np.linalg.norm(middle) < 0.5:
        flat = WcsGrid.around((0, 0), (560, 1100), 0.3, frame=grid.frame)
    else:
        middle /= np.linalg.norm(middle)
        width = 2 * (separation(grid.centres, middle).max() + grid.pixel_size)
        lon, lat = map(float, to_lonlat(named_axes(grid.frame) @ middle))
        flat = WcsGrid.around((lon, lat), 700, width / 700, frame=grid.frame)
    pixels = np.where(np.isfinite(flat.centres[:, 0]), grid.locate(np.nan_to_num(flat.centres, nan=1.0)), -1)
    return SkyMap(np.where(pixels >= 0, skymap.data[pixels], np.nan).reshape(flat.shape), flat, unit=skymap.unit)


def sky_axes(grid: WcsGrid, ax: Any) -> Any:
    """Axes with sky coordinates, in place of `ax`, or filling a figure, or in a new pyplot figure."""
    from astropy.visualization.wcsaxes import WCSAxes
    from matplotlib.figure import Figure

    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure()
    if isinstance(ax, Figure):
        aspect = min(max(grid.shape[0] / grid.shape[1], 0.25), 1.2)
        width = 11.0 if aspect < 0.8 else 8.0
        ax.set_size_inches(width, 0.79 * width * aspect + 1.2)
        margin = 0.7 / ax.get_figheight()
        ax = ax.add_axes(WCSAxes(ax, (0.1, margin, 0.79, 1 - 1.7 * margin), wcs=grid.wcs))
    elif not isinstance(ax, WCSAxes):
        figure, place = ax.figure, ax.get_subplotspec()
        ax.remove()
        ax = figure.add_subplot(place, projection=grid.wcs)
    labels = _AXIS_LABELS.get(grid.wcs.wcs.lngtyp, ("Longitude", "Latitude"))
    for axis, label in zip((grid.wcs.wcs.lng, grid.wcs.wcs.lat), labels, strict=True):
        ax.coords[axis].set_axislabel(label)
        ax.coords[axis].set_format_unit("deg", decimal=True)
    return ax


def draw_map(skymap: SkyMap, ax: Any, *, label: str, **style: Any) -> tuple[Any, WcsGrid]:
    """An image with a colour bar. `style` goes to `imshow`."""
    image = as_image(skymap)
    assert isinstance(image.grid, WcsGrid)
    ax = sky_axes(image.grid, ax)
    ax.set_facecolor("0.75")
    drawn = ax.imshow(image.data, origin="lower", **{"cmap": "magma", "interpolation": "nearest"} | style)
    ax.figure.colorbar(drawn, cax=ax.inset_axes((1.02, 0, 0.025, 1)), label=label)
    ax.set_autoscale_on(False)
    return ax, image.grid


def draw_photons(photons: SkyMap, scale: SkyMap, blur: float, title: str, ax: Any) -> Any:
    """Smoothed by a Gaussian of `blur` degrees, in colours that suit the map `scale`."""
    from matplotlib.colors import PowerNorm
    from scipy.ndimage import gaussian_filter

    image, other = as_image(photons), as_image(scale)
    known, pixels = np.isfinite(image.data), min(max(blur / image.grid.pixel_size, 1.0), 10)
    shares = np.where(known, gaussian_filter(known.astype(float), pixels), np.nan)
    shown, reference = (gaussian_filter(np.nan_to_num(one.data), pixels) / shares for one in (image, other))
    top = max(1.5 * np.nanquantile(reference, 0.998), 1e-9)
    ax = draw_map(image.with_data(shown), ax, label="Photons per pixel", norm=PowerNorm(0.5, 0, top))[0]
    ax.set_title(f"{title}, smoothed by {pixels * image.grid.pixel_size:.2g}°")
    return ax


def draw_ts_map(ts: SkyMap, ax: Any, *, title: str, known: Array, found: Table | None) -> Any:
    root = np.sqrt(ts.data)
    # One bright source must not hide those near the threshold.
    top = min(max(np.nanmax(root), 5), 10)
    label = r"√TS" + (f"  (peak {np.nanmax(root):.0f})" if np.nanmax(root) > top else "")
    ax, _ = draw_map(ts.with_data(root), ax, label=label, vmin=0, vmax=top)
    ax.set_title(f"TS map: {title}")
    return mark_sources(ax, known, found)


def draw_statistic_map(values: SkyMap, ax: Any, *, label: str, title: str, known: Array, found: Table | None) -> Any:
    lowest, peak = np.nanmin(values.data), np.nanmax(values.data)
    top = min(max(peak, 5), 20)
    shown = values.with_data(np.minimum(values.data, top))
    ax, _ = draw_map(shown, ax, label=label + f"  (peak {peak:.0f})" * int(peak > top), vmin=max(lowest, -3), vmax=top)
    ax.set_title(f"{label}: {title}", fontsize=9)
    return mark_sources(ax, known, found)


def mark_sources(ax: Any, known: Array, found: Table | None) -> Any:
    """Crosses on the `known` directions, and on the rows of `found` numbered rings, 95% ellipses and disks."""
    from matplotlib.patheffects import withStroke

    grid = WcsGrid(ax.wcs, (1, 1))
    outlined = {"path_effects": [withStroke(linewidth=2.2, foreground="0.1")]}
    if len(known):
        ax.plot(
            *grid.to_pixel(known),
            "+",
            color="white",
            markersize=8,
            markeredgewidth=0.9,
            label="in the model",
            **outlined,
        )
    if found is not None and len(found):
        places = grid.to_pixel(to_vector(found["ra"].value, found["dec"].value))
        ax.plot(
            *places, "o", color="cyan", fillstyle="none", markersize=12, markeredgewidth=0.9, label="found", **outlined
        )
        for row in found:
            ellipse = row["semi_major_95"], row["semi_minor_95"], row["position_angle"]
            for sizes, line in zip([ellipse, (row["radius"], row["radius"], 0.0)], ("-", "--"), strict=True):
                if np.isfinite(sizes).all():
                    offsets = np.radians(ellipse_outline(*sizes, points=60))
                    outline = np.column_stack([np.ones(60), *offsets]) @ local_axes(row["ra"], row["dec"])
                    ax.plot(*grid.to_pixel(outline), line, color="cyan", linewidth=0.7)
        for number, place in enumerate(places.T[:_MOST_LABELS]):
            # Each number goes on the side away from the nearest other source.
            others = np.delete(places.T, number, axis=0) - place
            away = -others[np.argmin(np.hypot(*others.T))] if len(others) else (1, 1)
            angle = math.atan2(away[1], away[0])
            offset = 13 * math.cos(angle), 13 * math.sin(angle)
            ax.annotate(
                str(number + 1),
                place,
                offset,
                textcoords="offset points",
                color="cyan",
                fontsize=8,
                ha="center",
                va="center",
                **outlined,
            )
    if ax.lines:
        ax.legend(loc="upper right", facecolor="0.15", labelcolor="white", fontsize=8, markerscale=0.7)
    return ax
