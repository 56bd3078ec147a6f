"""Values on a pixel grid, with or without an energy axis."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

from gammalike.errors import InputError
from gammalike.sky.directions import as_radec, to_vector
from gammalike.sky.grid import Grid
from gammalike.sky.map_hdus import edges_hdu, map_hdu, read_edges, read_map
from gammalike.sky.values import Array, increasing, read_only
from gammalike.sky.wcs_grid import WcsGrid
from gammalike.storage import Saved

if TYPE_CHECKING:
    from astropy.coordinates import SkyCoord


@dataclass(frozen=True, init=False, eq=False, repr=False)
class SkyMap(Saved, kind="map"):
    """An image, or a cube whose first axis is energy.

    Parameters
    ----------
    data
        Of the grid's shape, preceded by one plane per energy bin if there are `energy_edges`.
    grid
        A `WcsGrid`, a `HealpixGrid` or an astropy `WCS`.
    energy_edges
        In MeV, one more than the planes.
    """

    data: Array
    grid: Grid
    energy_edges: Array | None
    unit: str

    def __init__(self, data: Any, grid: Grid | WCS, energy_edges: Any = None, *, unit: str = "") -> None:
        unit = unit or str(getattr(data, "unit", ""))
        data = read_only(data)
        if isinstance(grid, WCS):
            grid = WcsGrid(grid, data.shape[-2:])
        if not isinstance(grid, Grid):
            raise InputError(f"grid must be a WcsGrid, a HealpixGrid or a WCS, not {type(grid).__name__}.")
        expected = grid.shape
        if energy_edges is not None:
            energy_edges = increasing(energy_edges, "MeV", "energy_edges")
            if len(energy_edges) < 2 or energy_edges[0] == 0:
                raise InputError(f"energy_edges needs at least two values above zero, not {energy_edges}.")
            expected = (len(energy_edges) - 1, *expected)
        if data.shape != expected:
            raise InputError(f"The data have shape {data.shape}, but the grid and energy edges need {expected}.")
        vars(self).update(data=data, grid=grid, energy_edges=energy_edges, unit=unit)

    def __repr__(self) -> str:
        edges = self.energy_edges
        energy = "" if edges is None else f", {len(edges) - 1} bins from {edges[0]:g} to {edges[-1]:g} MeV"
        return f"SkyMap: {self.grid}{energy}"

    @property
    def wcs(self) -> WCS:
        """The astropy WCS of the two sky axes."""
        if not isinstance(self.grid, WcsGrid):
            raise AttributeError("A HEALPix map has no WCS; see its grid.")
        return self.grid.wcs.deepcopy()

    @property
    def coordinates(self) -> SkyCoord:
        """The pixel centres."""
        return self.grid.coordinates

    def with_data(self, data: Any) -> Self:
        """Other values on the same axes."""
        return type(self)(data, self.grid, self.energy_edges, unit=self.unit)

    def summed(self) -> Self:
        """The image summed over energy."""
        return self if self.energy_edges is None else type(self)(self.data.sum(axis=0), self.grid, unit=self.unit)

    def at(self, position: Any) -> Any:
        """The value, or one per energy bin, of the pixel that holds a SkyCoord or an (ra, dec) pair."""
        ra, dec = as_radec(position)
        pixel = self.grid.locate(to_vector(ra, dec)[None])[0]
        if pixel < 0:
            raise InputError(f"(ra, dec) = ({ra:.4f}, {dec:.4f}) lies outside the map.")
        return self.data[(..., *np.unravel_index(pixel, self.grid.shape))][()]

    def to_hdus(self, name: str) -> tuple[list[Any], Any]:
        record = {"extension": name or "SKYMAP"}
        hdus = [map_hdu(self.data, self.grid, record["extension"], self.unit)]
        if self.energy_edges is not None:
            record["edges"] = f"{name}_EBOUNDS" if name else "EBOUNDS"
            hdus.append(edges_hdu(self.energy_edges, record["edges"]))
        return hdus, record

    @classmethod
    def from_hdus(cls, hdus: fits.HDUList, record: Any) -> Self:
        hdu = hdus[record["extension"]]
        planes, grid = read_map(hdu)
        unit = hdu.header.get("BUNIT") if hdu.is_image else hdu.columns[-1].unit
        if "edges" in record:
            return cls(planes, grid, read_edges(hdus[record["edges"]]), unit=unit or "")
        return cls(planes[0], grid, unit=unit or "")
