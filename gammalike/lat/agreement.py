"""Checks that ready products were made for the same photons, as far as their headers tell."""

import math
from typing import Any

from gammalike.errors import InputError
from gammalike.lat.livetime import LIVETIME_CUBE
from gammalike.lat.products import COUNTS
from gammalike.lat.recipe import Recipe
from gammalike.lat.recorded import read_good_times, recorded_cuts, recorded_response
from gammalike.lat.selection import PARTITIONS, Selection
from gammalike.lat.times import Intervals

# The share by which the good times of one analysis may differ, as those before and after gtmktime do.
_MISMATCH = 0.005


def _compared(selection: Selection) -> dict[str, Any]:
    """What products must share, where it is known. Each whole partition of the types is all photons."""
    cuts = {
        "release": selection.release,
        "evclass": selection.evclass,
        "evtype": 3 if selection.evtype in PARTITIONS else selection.evtype,
        "zmax": selection.zmax and f"{selection.zmax:.4g}",
    }
    return {key: value for key, value in cuts.items() if value}


def require_same_cuts(recipe: Recipe) -> None:
    own = recipe.selection
    known = {key: (value, "the selection has") for key, value in _compared(own).items()}
    files = ({recipe.counts_file: COUNTS} if recipe.counts_file else {}) | recipe.products
    for path, kind in files.items():
        response, partition = recorded_response(path, kind)
        cuts = recorded_cuts(path, kind)
        made_for = Selection().or_recorded(cuts).or_recorded([response])
        if kind == COUNTS and cuts:
            # gtbin records every cut, so one that is missing was not made.
            made_for = made_for.or_recorded([Selection(evtype=3, zmax=180)])
        advice = "Give files that were made with the same cuts, and leave out the selection's keys that differ."
        if kind == LIVETIME_CUBE and made_for.zmax == 180:
            if own.roicut:
                continue
            advice = (
                "Give data.scfile in its place. Or, if its good times keep the field within that angle, "
                "say so with selection.roicut: yes."
            )
        for key, value in _compared(made_for).items():
            other, whose = known.setdefault(key, (value, f"{path} for"))
            if value != other:
                raise InputError(f"{path} was made for {key} {value}, but {whose} {key} {other}. {advice}")
        types = Selection(evtype=known.get("evtype", [3])[0])
        if partition in PARTITIONS.values() and types.evtype != 3 and partition != types.partition:
            raise InputError(f"{path} was made for {partition} types, but the photons have evtype {types.evtype}.")


def exposed_times(recipe: Recipe) -> Intervals | None:
    """Those of its ready exposure or livetime cube."""
    paths = filter(None, (recipe.exposure_file, recipe.livetime_cube))
    return next(filter(None, (read_good_times(path, recipe.products[path]) for path in paths)), None)


def shared_times(recipe: Recipe, times: Intervals | None) -> Intervals | None:
    """The good times of a component, which all its products must have. `times` are those that the spacecraft covers.

    Photons count only while they are exposed. Ready counts cannot be cut any more.
    """
    owner, (tmin, tmax) = "the selected photons", recipe.selection.time_range
    if recipe.counts_file:
        owner, covered = str(recipe.counts_file), times
        times = read_good_times(recipe.counts_file, COUNTS)
        if times:
            _require_covered(times, owner, Intervals.of(tmin, tmax), "selection.tmin and tmax")
            _require_covered(times, owner, covered or times, "the spacecraft data")
    elif times and (exposed := exposed_times(recipe)):
        # Whoever states a time range gets all of it, or is told.
        first = exposed.starts.min(initial=math.inf) if tmin > 0 else 0
        span = Intervals.of(first, exposed.stops.max(initial=0) if tmax < math.inf else math.inf)
        product = recipe.exposure_file or recipe.livetime_cube
        _require_covered(times, "the range from selection.tmin to tmax", span, str(product))
        times = times.intersection(exposed)
    for path, kind in recipe.products.items():
        if not (own := read_good_times(path, kind)):
            continue
        if not times:
            owner, times = str(path), own
        _require_covered(own, str(path), times, owner)
        _require_covered(times, owner, own, str(path))
    return times


def _require_covered(times: Intervals, owner: str, cover: Intervals, its_owner: str) -> None:
    if (shared := times.intersection(cover).duration) < (1 - _MISMATCH) * times.duration:
        raise InputError(
            f"The good times differ: of the {times.duration:.0f} s of {owner} ({times}), only {shared:.0f} s "
            f"are in {its_owner}. Use the same times for both."
        )
