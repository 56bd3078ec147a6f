"""A component as FITS extensions. The names here are part of the saved-file format."""

from typing import Any

from astropy.io import fits

from gammalike.likelihood.component import Component
from gammalike.response.exposure import Exposure
from gammalike.response.psf import GaussianPSF, KingPSF, TablePSF
from gammalike.sky.map_hdus import edges_hdu, map_hdu, read_edges, read_map
from gammalike.sky.skymap import SkyMap

_PSF_TYPES = {cls.__name__: cls for cls in (GaussianPSF, KingPSF, TablePSF)}


def component_to_hdus(component: Component, suffix: str) -> tuple[list[Any], dict[str, Any]]:
    cubes = {"COUNTS": component.counts.data, "MASK": component.mask, "WEIGHTS": component.weights}
    cubes |= {f"BACKGROUND{i}": cube.data for i, cube in enumerate(component.backgrounds.values())}
    hdus = [map_hdu(cube, component.grid, name + suffix) for name, cube in cubes.items() if cube is not None]
    hdus.append(edges_hdu(component.energy_edges, f"EBOUNDS{suffix}"))
    hdus.append(map_hdu(component.exposure.values, component.exposure.grid, f"EXPOSURE{suffix}", "cm2 s"))
    psf = {key: None if value is None else value.tolist() for key, value in component.psf.arguments().items()}
    return hdus, {
        "name": component.name,
        "backgrounds": list(component.backgrounds),
        "exposure_energies": component.exposure.energies.tolist(),
        "psf_type": type(component.psf).__name__,
        "psf": psf,
    }


def component_from_hdus(hdus: fits.HDUList, record: dict[str, Any], suffix: str) -> Component:
    def cube(name: str) -> Any:
        return read_map(hdus[name + suffix])[0] if name + suffix in hdus else None

    return Component(
        SkyMap(*read_map(hdus[f"COUNTS{suffix}"]), read_edges(hdus[f"EBOUNDS{suffix}"])),
        exposure=Exposure(*read_map(hdus[f"EXPOSURE{suffix}"]), record["exposure_energies"]),
        psf=_PSF_TYPES[record["psf_type"]](**record["psf"]),
        background={name: cube(f"BACKGROUND{i}") for i, name in enumerate(record["backgrounds"])},
        mask=cube("MASK"),
        weights=cube("WEIGHTS"),
        name=record["name"],
    )
