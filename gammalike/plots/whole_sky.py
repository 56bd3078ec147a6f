"""Pictures of a search of the whole sky."""

from typing import Any

import numpy as np
from astropy.table import Table

from gammalike.plots.curves import plain_axes
from gammalike.sky.healpix_grid import healpy
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

_SHOWN_NSIDE, _COLUMNS = 128, 1400


def draw_whole_sky(ts: SkyMap, sources: Table, title: str, ax: Any) -> Any:
    """Each pixel shows the highest value within it."""
    coarse = np.sqrt(ts.data.reshape(min(len(ts.data), 12 * _SHOWN_NSIDE**2), -1).max(axis=1))
    return _draw(coarse, sources, title, "√TS", ax, cmap="magma", vmin=2.5, vmax=8)


def draw_sky_photons(photons: SkyMap, scale: SkyMap, sources: Table, title: str, ax: Any) -> Any:
    from matplotlib.colors import PowerNorm

    norm, label = PowerNorm(0.5, 0, np.quantile(scale.data, 0.998)), f"Photons per {photons.grid.pixel_size:.1f}° pixel"
    return _draw(photons.data, sources, title, label, ax, cmap="magma", norm=norm)


def draw_sky_residuals(sigmas: Array, sources: Table, ax: Any) -> Any:
    title = f"Counts − model: from {np.nanmin(sigmas):.1f}σ to {np.nanmax(sigmas):.1f}σ"
    return _draw(sigmas, sources, title, "Local significance (σ)", ax, "0.2", cmap="RdBu_r", vmin=-5, vmax=5)


def _draw(values: Array, sources: Table, title: str, label: str, ax: Any, marks: str = "cyan", **style: Any) -> Any:
    """A nested Galactic map in the Mollweide projection. `style` goes to `imshow`."""
    nside, projection = healpy().npix2nside(len(values)), healpy().projector.MollweideProj(xsize=_COLUMNS)
    image = projection.projmap(values.astype(float), lambda x, y, z: healpy().vec2pix(nside, x, y, z, nest=True))
    ax = plain_axes(ax, (12, 5.9))
    drawn = ax.imshow(np.ma.masked_invalid(image), origin="lower", extent=projection.get_extent(), **style)
    ax.figure.colorbar(drawn, cax=ax.inset_axes((1.01, 0.2, 0.015, 0.6)), label=label)
    along = np.linspace(-1, 1, 181)
    lines = [(lon + 0 * along, 90 * along) for lon in range(-120, 180, 60)]
    for line in lines + [(179.99 * along, lat + 0 * along) for lat in range(-60, 90, 30)]:
        ax.plot(*projection.ang2xy(*line, lonlat=True), color="0.6", linewidth=0.3)
    for lon in range(-120, 180, 60):
        ax.annotate(f"{lon % 360}°", projection.ang2xy(lon, -30.0, lonlat=True), color=marks, fontsize=8, va="top")
    for lat in range(-60, 90, 30):
        place = projection.ang2xy(179.99, float(lat), lonlat=True)
        ax.annotate(f"{lat}°", place, (-4, lat / 8), textcoords="offset points", fontsize=8, ha="right", va="center")
    if len(sources):
        places = projection.ang2xy(sources["glon"].value, sources["glat"].value, lonlat=True)
        ax.plot(*places, "o", color=marks, fillstyle="none", markersize=6, markeredgewidth=0.5)
    ax.set_title(f"{title} (Galactic coordinates)", fontsize=10)
    ax.set_axis_off()
    return ax


def draw_false_sources(curve: Table, threshold: float, ax: Any) -> Any:
    ax = plain_axes(ax)
    levels, expected, error = (curve[name] for name in ("threshold", "expected_false", "error"))
    ax.plot(levels, np.ma.masked_equal(curve["found"], 0), label="sources found")
    (line,) = ax.plot(levels, expected, label="expected from noise alone")
    ax.fill_between(levels, expected - error, expected + error, color=line.get_color(), alpha=0.3, linewidth=0)
    ax.axvline(threshold, color="0.4", linestyle="--", label=f"threshold {threshold:.1f}")
    ax.set(xlabel="Search TS", ylabel="Number above it, in the whole sky", yscale="log")
    ax.margins(x=0)
    ax.legend()
    return ax


def draw_population(table: Table, figure: Any) -> Any:
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure()
    figure.set_size_inches(11, 7.5)
    figure.set_layout_engine("constrained")
    (shares, bias), (coverage, counts) = axes = figure.subplots(2, 2, sharex=True)
    flux = np.sqrt(table["flux_min"] * table["flux_max"])
    shares.plot(flux, table["completeness"], "o-", label="completeness, by true flux")
    shares.plot(flux, table["purity"], "s-", label="purity, by measured flux")
    shares.set(ylabel="Share", ylim=(-0.03, 1.03), xscale="log")
    bias.plot(flux, table["bias"], "o-", label="median of those found")
    bias.axhline(1, color="0.6", linestyle=":")
    bias.set(ylabel="Measured flux / true flux", yscale="log")
    for level in (68, 95):
        (line,) = coverage.plot(flux, table[f"coverage_{level}"], "o-", label=f"{level}% ellipse")
        coverage.axhline(level / 100, color=line.get_color(), linestyle=":")
    coverage.set(ylabel="Holds the true position", ylim=(-0.03, 1.03))
    labels = {"true": "put in", "found": "found", "corrected": "found / completeness"}
    for (name, label), style in zip(labels.items(), ("-", "o", "s"), strict=True):
        counts.plot(table["flux_min"], np.ma.masked_equal(table[f"{name}_above"], 0), style, label=label)
    counts.set(ylabel="Sources above the flux, in one sky", yscale="log")
    for ax in axes.ravel():
        ax.legend()
    for ax in axes[1]:
        ax.set_xlabel("Photon flux (cm⁻² s⁻¹)")
    return figure
