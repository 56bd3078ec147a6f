"""From a configuration file to the photons of the whole sky."""

from dataclasses import replace
from pathlib import Path

from gammalike.config.loader import Configuration
from gammalike.config.reader import read_settings
from gammalike.config.schema import Settings
from gammalike.errors import InputError
from gammalike.lat.recipe import require_distinct
from gammalike.lat.whole_sky import whole_sky
from gammalike.likelihood.sparse.all_sky import AllSky
from gammalike.likelihood.sparse.pixels import CELL_ORDER, grid_of
from gammalike.parallel import serial_blas
from gammalike.storage import PathLike

# The widest bins in which one slice of the energy rule does.
_BINS_PER_DECADE = 6
_FIELD_KEYS = {
    "data": ("counts", "dataset", "weights"),
    "gtlike": ("wmap", "systematic", "src_expscale"),
    "model": ("sources", "saved", "background"),
    "selection": ("target", "ra", "dec", "glon", "glat", "radius"),
}


@serial_blas
def load_sky(path: PathLike, *, psf_types: bool = True) -> AllSky:
    """The photons, response and diffuse emission of a configuration for the whole sky.

    With `psf_types`, photons of all event types are split by their PSF type, and each gets that type's PSF.
    """
    every = read_settings(Path(path))
    try:
        configuration = Configuration([_on_cells(settings) for settings in every])
        recipes = [replace(recipe, grid=grid_of(CELL_ORDER)) for recipe in configuration.recipes if recipe]
        for _, cone in (pair for recipe in recipes for pair in recipe.cones):
            raise InputError(
                f"the photons cover only {cone[2]:.3g}° round one position, and not the whole sky. Use find."
            )
        if not all(configuration.backgrounds):
            raise InputError("a search of the whole sky needs diffuse emission: model.galdiff or model.isodiff.")
        if configuration.sky.xml_sources:
            raise InputError("an XML model with sources cannot be used for the whole sky, which is searched blind.")
        require_distinct(recipes)
        sky = whole_sky(recipes, configuration.backgrounds, psf_types=psf_types)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    described = configuration.described(sky.energy_range).values()
    flags = tuple(f"{one.name}: extrapolated" for one in described if one.diffuse and one.diffuse.extrapolated)
    emission = [one.diffuse for own in configuration.backgrounds for one in own if one.diffuse]
    paths = [*(file for recipe in recipes for file in recipe.files), *(one.cube for one in emission)]
    files = tuple(dict.fromkeys(Path(path).name for path in paths if path))
    return sky.changed(catalogues=tuple(configuration.catalogues), flags=sky.flags + flags, files=files)


def _on_cells(settings: Settings) -> Settings:
    for section, keys in _FIELD_KEYS.items():
        for key in keys:
            if getattr(getattr(settings, section), key) not in (None, (), [], {}):
                raise InputError(
                    f"{section}.{key} is for a single field. The whole sky is searched blind, from data.evfile."
                )
    changes = {"projtype": "HPX", "hpx_order": CELL_ORDER, "roiwidth": (360.0,)}
    if "binsperdec" not in settings.binning.model_fields_set:
        changes["binsperdec"] = _BINS_PER_DECADE
    return settings.model_copy(update={"binning": settings.binning.model_copy(update=changes)})
