"""The Pass 8 instrument response, folded with a livetime into an exposure, a PSF and a dispersion.

The tables' arrays are [cos θ, energy], and their nodes are the centres of their bins.
"""

import math
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import gammainc

from gammalike.lat.livetime import LEAST_COSINE, Livetime
from gammalike.lat.resources import resource
from gammalike.response.dispersion import Dispersion, true_edges
from gammalike.response.exposure import Exposure
from gammalike.response.psf import TablePSF
from gammalike.sky.values import Array
from gammalike.storage import open_fits

# How far below and above the counts' energies true ones are followed.
_BELOW, _ABOVE = 3.0, 4.0
_ENERGY_STEP = 0.15
_ANGLES = np.r_[0, np.geomspace(1e-4, 70, 400)]
# Each node's dispersion is tabulated in a variable that crowds its points round the peak.
_PLACES = np.linspace(-6, 6, 481)


class _Table(NamedTuple):
    logs: Array
    """log10 of the energies."""
    cosines: Array
    values: dict[str, Array]

    @classmethod
    def of(cls, hdu: Any) -> Self:
        row = {name.upper(): np.asarray(hdu.data[name][0], float) for name in hdu.columns.names}
        logs, cosines = np.log10(row["ENERG_LO"] * row["ENERG_HI"]) / 2, (row["CTHETA_LO"] + row["CTHETA_HI"]) / 2
        grid = len(cosines), len(logs)
        return cls(logs, cosines, {name: one.reshape(grid) for name, one in row.items() if one.size == math.prod(grid)})

    def weights(self, energies: Array, cosines: Array) -> tuple[Array, Array]:
        """(energies, nodes) and (cosines, nodes): linear interpolation, which is constant beyond the ends."""
        pairs = (np.log10(energies), self.logs), (cosines, self.cosines)
        first, second = (np.array([np.interp(x, nodes, hat) for hat in np.eye(len(nodes))]).T for x, nodes in pairs)
        return first, second


class _EventType:
    def __init__(self, files: dict[str, Path], name: str) -> None:
        self._files, self._name = files, name

    def _read(self, kind: str, table: str, parameters: str) -> tuple[_Table, Array]:
        with open_fits(self._files[kind], "a response table of the LAT's CALDB") as hdus:
            return _Table.of(hdus[f"{table}_{self._name}"]), np.array(
                hdus[f"{parameters}_{self._name}"].data.field(0), float
            )

    @cached_property
    def _area(self) -> tuple[_Table, Array]:
        return self._read("aeff", "EFFECTIVE AREA", "EFFICIENCY_PARAMS")

    def areas(self, energies: Array, cosines: Array) -> Array:
        """(energies, cosines, 2) in cm²: what multiplies the two parts of a livetime, for the efficiency's sake."""
        table, lines = self._area
        along, across = table.weights(energies, cosines)
        area, x = 1e4 * along @ table.values["EFFAREA"].T @ across.T * (cosines >= LEAST_COSINE), np.log10(energies)
        slope, offset = (
            b0 + a0 * np.minimum(x, x1) + a1 * (np.clip(x, x1, x2) - x1) + a2 * np.maximum(x - x2, 0)
            for a0, b0, a1, x1, a2, x2 in lines
        )
        return np.asarray(area[..., None] * np.column_stack([offset if lines.any() else 1 + 0 * x, slope])[:, None])

    def azimuth_factors(self, energies: Array, cosines: Array, bins: int) -> Array:
        """(bins, energies, cosines): the area's dependence on φ, averaged over each bin from 0° to 45°."""
        table = self._read("aeff", "PHI_DEPENDENCE", "EFFICIENCY_PARAMS")[0]
        along, across = (weights.argmax(axis=1) for weights in table.weights(energies, cosines))
        size, power = (table.values[name][np.ix_(across, along)].T for name in ("PHIDEP0", "PHIDEP1"))
        ends = np.linspace(1, 0, bins + 1)[:, None, None] ** (1 + power) / (1 + power)
        return np.asarray((1 - size * bins * np.diff(ends, axis=0)) / (1 + size / (1 + power)))

    def psf(self, energies: Array, cosines: Array, exposures: Array) -> Array:
        """(energies, `_ANGLES`): summed over the cosines with these (energies, cosines) weights."""
        table, ((low, floor, power),) = self._read("psf", "RPSF", "PSF_SCALING_PARAMS")
        scale, radii = np.hypot(low * (10**table.logs / 100) ** power, floor), np.radians(_ANGLES)

        def king(part: str) -> Array:
            gamma = np.where(table.values[f"G{part}"] == 1, 1.001, table.values[f"G{part}"])[..., None]
            return np.asarray(
                (1 - 1 / gamma)
                * (1 + (radii / (table.values[f"S{part}"] * scale)[..., None]) ** 2 / (2 * gamma)) ** -gamma
            )

        nodes = _normalised(king("CORE") + table.values["NTAIL"][..., None] * king("TAIL"))
        along, across = table.weights(energies, cosines)
        return np.asarray(np.tensordot((exposures @ across)[:, :, None] * along[:, None], nodes, 2))

    def measured_below(self, energies: Array, edges: Array, cosines: Array, exposures: Array) -> Array:
        """(energies, edges): the chance of being measured below each edge, summed over the cosines as in `psf`."""
        table, (terms,) = self._read("edisp", "ENERGY DISPERSION", "EDISP_SCALING_PARAMS")
        x, mu = np.log10(energies)[:, None], cosines
        scale = terms[0] * x**2 + terms[1] * mu**2 + terms[2] * x + terms[3] * mu + terms[4] * x * mu + terms[5]
        share, values = table.values["F"][..., None], table.values
        first, second = (
            _skewed_below(np.array([values[name] for name in names]).tobytes()).reshape(*share.shape[:2], -1)
            for names in (("S1", "K1", "BIAS", "PINDEX1"), ("S2", "K2", "BIAS2", "PINDEX2"))
        )
        nodes = share * first + (1 - share) * second
        along, across = table.weights(energies, cosines)
        curves = across @ np.tensordot(along, nodes, (1, 1))
        wanted = np.arcsinh(2 * (edges / energies[:, None] - 1)[:, None] / np.maximum(scale, 1e-3)[..., None])
        step = np.clip((wanted - _PLACES[0]) / (_PLACES[1] - _PLACES[0]), 0, len(_PLACES) - 1.000001)
        lower, upper = (np.take_along_axis(curves, step.astype(int) + k, axis=2) for k in (0, 1))
        return np.asarray(np.einsum("ec,eck->ek", exposures, lower + (upper - lower) * (step % 1)))


@lru_cache(16)
def _skewed_below(parameters: bytes) -> Array:
    """(nodes, `_PLACES`): the cumulative skewed exponential power distribution. As bytes, its parameters are a key."""
    sigma, skew, bias, power = np.frombuffer(parameters).reshape(4, -1, 1)
    offsets = 0.5 * np.sinh(_PLACES) - bias
    inside = gammainc(1 / power, (np.abs(offsets) / sigma * np.where(offsets >= 0, skew, 1 / skew)) ** power)
    return np.asarray(np.where(offsets >= 0, skew**2 + inside, skew**2 * (1 - inside)) / (1 + skew**2))


def _normalised(densities: Array) -> Array:
    radii = np.radians(_ANGLES)
    return np.asarray(densities / np.trapezoid(2 * np.pi * np.sin(radii) * densities, radii)[..., None])


class Response:
    """Of some event types of one class, such as "P8R3_SOURCE_V3" with ["PSF2", "PSF3"], for counts with these edges."""

    def __init__(self, irfs: str, types: list[str], edges: Array) -> None:
        self.files, self.edges = response_files(irfs, types), edges
        self._types = [_EventType(self.files, name) for name in types]
        ends = np.log(np.r_[edges[0] / _BELOW, edges, edges[-1] * _ABOVE])
        steps = np.ceil(np.diff(ends) / _ENERGY_STEP).astype(int)
        self.energies = np.exp(np.interp(np.arange(steps.sum() + 1), np.r_[0, steps.cumsum()], ends))
        """Where the exposure and the PSF are tabulated. They include the edges."""

    def exposure(self, livetime: Livetime) -> Exposure:
        cosines, values = livetime.cosines, np.zeros((len(self.energies), livetime.grid.size))
        for kind in self._types:
            areas = kind.areas(self.energies, cosines)
            if livetime.by_azimuth is None:
                values += np.tensordot(areas, livetime.seconds, ([1, 2], [1, 2]))
            else:
                factors = kind.azimuth_factors(self.energies, cosines, len(livetime.by_azimuth))
                values += np.tensordot(factors[..., None] * areas, livetime.by_azimuth, ([0, 2, 3], [0, 2, 3]))
        return Exposure(values.clip(0), livetime.grid, self.energies)

    def areas(self, energies: Array, cosines: Array) -> Array:
        """`_EventType.areas` of all the types together."""
        return np.asarray(sum(kind.areas(energies, cosines) for kind in self._types))

    def acceptances(self, energies: Array) -> Array:
        """(types, energies): the area averaged over the hemisphere."""
        return np.array(
            [kind.areas(energies, np.linspace(0.01, 0.99, 50)).sum(axis=2).mean(axis=1) for kind in self._types]
        )

    def shares(self, energies: Array, livetime: Livetime, vector: Array) -> Array:
        """(types, energies, cosines): each one's part of the exposure in a direction."""
        parts = np.array(
            [(kind.areas(energies, livetime.cosines) * livetime.at(vector)).sum(axis=2) for kind in self._types]
        )
        # Where there is no area any mean will do.
        parts = parts.clip(0) + 1e-30 * (livetime.cosines > LEAST_COSINE)
        return np.asarray(parts / parts.sum(axis=(0, 2), keepdims=True))

    def psf(self, livetime: Livetime, vector: Array) -> TablePSF:
        pairs = zip(self._types, self.shares(self.energies, livetime, vector), strict=True)
        mean = sum(kind.psf(self.energies, livetime.cosines, own) for kind, own in pairs)
        return TablePSF(_ANGLES, mean, energies=self.energies)

    def dispersion(self, livetime: Livetime, vector: Array) -> Dispersion:
        true = true_edges(self.edges, _BELOW, _ABOVE)
        energies = np.sqrt(true[1:] * true[:-1])
        pairs = zip(self._types, self.shares(energies, livetime, vector), strict=True)
        below = sum(kind.measured_below(energies, self.edges, livetime.cosines, own) for kind, own in pairs)
        return Dispersion(true, np.diff(below).clip(0))


def response_files(irfs: str, types: list[str]) -> dict[str, Path]:
    partition = "FB" if types[0] in ("FRONT", "BACK") else types[0][:-1]
    folders = {"aeff": "ea", "psf": "psf", "edisp": "edisp"}
    return {kind: resource(f"caldb/bcf/{folder}/{kind}_{irfs}_{partition}.fits") for kind, folder in folders.items()}
