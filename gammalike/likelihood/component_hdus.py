"""A component as FITS extensions. The names here are part of the saved-file format."""

from collections.abc import Sequence
from typing import Annotated, Any

from astropy.io import fits

from gammalike.likelihood.component import Component
from gammalike.response.dispersion import Dispersion
from gammalike.response.exposure import Exposure
from gammalike.response.psf import GaussianPSF, KingPSF, TablePSF
from gammalike.sky.grid import Grid
from gammalike.sky.map_hdus import edges_hdu, map_hdu, read_edges, read_map
from gammalike.sky.skymap import SkyMap
from gammalike.storage import Codec

_PSF_TYPES = {cls.__name__: cls for cls in (GaussianPSF, KingPSF, TablePSF)}


def _write(components: Sequence[Component], name: str) -> tuple[list[Any], Any]:
    parts = [_to_hdus(component, f"_{name}_{i}" if name else f"_{i}") for i, component in enumerate(components)]
    return [hdu for hdus, _ in parts for hdu in hdus], [record for _, record in parts]


def _read(hdus: fits.HDUList, records: Any) -> tuple[Component, ...]:
    grids: list[Grid] = []
    return tuple(_from_hdus(hdus, record, record.get("suffix", f"_{i}"), grids) for i, record in enumerate(records))


Components = Annotated[tuple[Component, ...], Codec(_write, _read)]


def _to_hdus(component: Component, suffix: str) -> tuple[list[Any], dict[str, Any]]:
    cubes = {"COUNTS": component.counts.data, "MASK": component.mask, "WEIGHTS": component.weights}
    cubes |= {f"BACKGROUND{i}": cube.data for i, cube in enumerate(component.backgrounds.values())}
    hdus = [map_hdu(cube, component.grid, name + suffix) for name, cube in cubes.items() if cube is not None]
    hdus.append(edges_hdu(component.energy_edges, f"EBOUNDS{suffix}"))
    hdus.append(map_hdu(component.exposure.values, component.exposure.grid, f"EXPOSURE{suffix}", "cm2 s"))
    if dispersion := component.dispersion:
        hdus += [
            fits.ImageHDU(dispersion.matrix, name=f"DISPERSION{suffix}"),
            edges_hdu(dispersion.true_edges, f"ETRUE{suffix}"),
        ]
    psf = {key: None if value is None else value.tolist() for key, value in component.psf.arguments().items()}
    return hdus, {
        "name": component.name,
        "suffix": suffix,
        "backgrounds": list(component.backgrounds),
        "exposure_energies": component.exposure.energies.tolist(),
        "exposure_scales": component.exposure_scales,
        "psf_type": type(component.psf).__name__,
        "psf": psf,
    }


def _from_hdus(hdus: fits.HDUList, record: dict[str, Any], suffix: str, grids: list[Grid]) -> Component:
    def on_shared_grid(name: str) -> tuple[Any, Grid]:
        """Equal grids become one, whose geometry is then worked out once."""
        values, grid = read_map(hdus[name + suffix])
        grids.append(next((other for other in grids if other == grid), grid))
        return values, grids[-1]

    def cube(name: str) -> Any:
        return read_map(hdus[name + suffix])[0] if name + suffix in hdus else None

    dispersed = f"DISPERSION{suffix}" in hdus
    return Component(
        SkyMap(*on_shared_grid("COUNTS"), read_edges(hdus[f"EBOUNDS{suffix}"])),
        exposure=Exposure(*on_shared_grid("EXPOSURE"), record["exposure_energies"]),
        psf=_PSF_TYPES[record["psf_type"]](**record["psf"]),
        dispersion=Dispersion(read_edges(hdus[f"ETRUE{suffix}"]), hdus[f"DISPERSION{suffix}"].data)
        if dispersed
        else None,
        background={name: cube(f"BACKGROUND{i}") for i, name in enumerate(record["backgrounds"])},
        mask=cube("MASK"),
        weights=cube("WEIGHTS"),
        exposure_scales=record.get("exposure_scales"),
        name=record["name"],
    )
