"""Turns a found source into a disk where that fits better than the points that would tile it."""

import numpy as np

from gammalike.fitting.newton import maximise
from gammalike.fitting.refit import Refitter
from gammalike.fitting.sizes import EXTENDED_TS, fit_size, largest_size, promising, scan_sizes, size_of, spread
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.models.model import Model
from gammalike.models.shapes import Disk
from gammalike.models.sources import Source
from gammalike.sky.directions import separation

# A halo round a point gains less than the disk that replaces it, which can also move.
_WORTH_FITTING = 7.0
# In TS: what freeing the radius and the neighbours may add to a first try, and more for each point that it replaces.
_MARGIN, _PER_TILE = 1.0, 30.0
# In widths of a point's image.
_CLUSTER = 8.0
# A bright disk is far off at any size but its own, and so many points close by always earn a full fit.
_SURELY_TILED = 3
# The share of its range that a disk may fill; and in degrees, the 68% radius that one with many tiles may then reach.
_FILLED, _WIDEST = 0.98, 6.0
# By Akaike's criterion, what the four parameters of a point and the radius of a disk cost in TS.
_POINT_COST, _RADIUS_COST = 8.0, 2.0
# In ln L. The search refits whatever it keeps.
_TOLERANCE = 0.1


def fills_range(disk: Source) -> bool:
    return size_of(disk) > _FILLED * disk.parameters["radius"].limits[1]


def as_disk(refitter: Refitter, name: str, tiles: list[str], *, early: bool) -> Model | None:
    """The refitted model with this point as a disk, and without those of the `tiles` that it replaces; or None.

    `early` in a search, a halo may be points that are still to be found, so the disk must replace at least two.
    """
    design, model = refitter.design, refitter.model
    source = model.source(name)
    largest = largest_size(design, source, Disk)
    sizes, gains = scan_sizes(refitter, name, Disk, largest)
    distances = {
        tile: separation(model.source(tile).shape.vector, source.shape.vector) for tile in tiles if tile != name
    }
    starts = promising(sizes, gains) if gains.max() > _WORTH_FITTING else sizes[:0]
    # Points that tile a small disk leave no halo, so their own spread is tried too.
    if len(cluster := [one for one in distances.values() if one < _CLUSTER * image_width(design, source)]) > 1:
        starts = np.union1d(starts, sizes[np.abs(np.log(sizes / (0.7 * max(cluster) + 1e-9))).argmin()])
    if not len(starts):
        return None
    points = refitter.log_likelihood
    inside = [tile for tile, distance in distances.items() if distance < 2 * starts.max()]

    def needed(disk: Model) -> float:
        """The ln L from which this model is preferred."""
        replaced = len(model) - len(disk)
        return points + (_RADIUS_COST - _POINT_COST * replaced if replaced else EXTENDED_TS) / 2

    def comes_close(rest: Model, size: float) -> bool:
        """At a size of the scan, which costs no new convolution."""
        if (replaced := len(model) - len(rest)) and len(cluster) >= _SURELY_TILED:
            return True
        free = [*(f"{name}.{key}" for key in source.parameters), *(f"{one.name}.norm" for one in model.backgrounds)]
        gone = [one.name for one in model.sources if one.name not in rest]
        near = model.with_linked([name, *gone, *(one.name for one in model.backgrounds)])
        disk = Model(near).without(*gone).replaced(spread(source, Disk, size, largest))
        free = [one for one in free if one in disk.free_parameters]
        likelihood = SkyLikelihood(refitter.state.holding_all_but(near), disk, free)
        goal = needed(rest) - (_MARGIN + 0.3 * gains.max() + _PER_TILE * replaced) / 2
        return maximise(likelihood, tolerance=0.5, goal=goal).log_likelihood > goal

    rests = [] if early else [model]
    if len(inside) >= (2 if early else 1):
        rests.append(model.without(*inside))
    trials = [size for size in sizes if starts.min() / 2 <= size <= starts.max()]
    if not (rests := [rest for rest in rests if any(comes_close(rest, size) for size in trials)]):
        return None
    fits = (fit_size(refitter, rest, name, Disk, starts, largest, _TOLERANCE) for rest in rests)
    best = max(fits, key=lambda disk: disk.log_likelihood - needed(disk.model))
    if best.log_likelihood <= needed(best.model):
        return None
    # Replacing faint points of noise must not pass for extension.
    if len(best.model) < len(model):
        alone = refitter.refit(best.model.replaced(source), _TOLERANCE)
        if 2 * (best.log_likelihood - alone.log_likelihood) < EXTENDED_TS:
            return None
    if not fills_range(best.model.source(name)):
        return best.model
    # A disk that fills its range is making up for the diffuse model, and is no source. If it has many points to
    # replace, it is still a better account than they are.
    if len(model) - len(best.model) < _SURELY_TILED:
        return None
    widest = largest_size(design, source, Disk, _WIDEST)
    inside = [tile for tile, distance in distances.items() if distance < widest and tile in best.model]
    rests = [best.model, best.model.without(*inside)] if inside else [best.model]
    grown = (fit_size(refitter, rest, name, Disk, np.array([largest]), widest, _TOLERANCE) for rest in rests)
    return max(grown, key=lambda disk: disk.log_likelihood - needed(disk.model)).model
