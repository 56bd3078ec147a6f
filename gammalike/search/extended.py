"""Turns a found source into a disk where that fits better than the points that would tile it."""

from gammalike.fitting.refit import Outcome, Refitter
from gammalike.fitting.sizes import EXTENDED_TS, fit_size, largest_size, promising, scan_sizes, size_of
from gammalike.likelihood.folding import Folder
from gammalike.models.model import Model
from gammalike.models.shapes import Disk
from gammalike.sky.directions import separation

# A halo round a point gains less than the disk that replaces it, which can also move.
_WORTH_FITTING = 7.0
# By Akaike's criterion, what the four parameters of a point and the radius of a disk cost in TS.
_POINT_COST, _RADIUS_COST = 8.0, 2.0


def as_disk(folder: Folder, model: Model, name: str, tiles: list[str], *, early: bool) -> Model | None:
    """The refitted model with this point as a disk, and without those of the `tiles` that it replaces; or None.

    `early` in a search, a halo may be points that are still to be found, so the disk must replace at least two.
    """
    source = model.source(name)
    largest = largest_size(folder, source, Disk)
    sizes, gains = scan_sizes(folder, model, name, Disk, largest)
    if gains.max() < _WORTH_FITTING:
        return None
    refitter, starts = Refitter(folder, model), promising(sizes, gains)
    distances = {tile: separation(model.source(tile).shape.vector, source.shape.vector) for tile in tiles}
    inside = [tile for tile, distance in distances.items() if tile != name and distance < 2 * starts.max()]

    def merit(disk: Outcome) -> float:
        """Above zero if the disk is preferred."""
        gain, replaced = 2 * (disk.log_likelihood - refitter.log_likelihood), len(model) - len(disk.model)
        return gain + _POINT_COST * replaced - _RADIUS_COST if replaced else gain - EXTENDED_TS

    rests = [model] * (not early) + [model.without(*inside)] * (len(inside) > early)
    if not rests:
        return None
    best = max((fit_size(refitter, rest, name, Disk, starts, largest) for rest in rests), key=merit)
    # A disk that fills its range is making up for the diffuse model, and is no source.
    return best.model if merit(best) > 0 and size_of(best.model.source(name)) < 0.98 * largest else None
