"""The global significance of an extended source, from the search for disks."""

import math
from dataclasses import replace

import numpy as np

from gammalike.fitting.disks import DiskSearch, blurred_disk
from gammalike.fitting.mapper import shape_text
from gammalike.fitting.statistic import TS_STATISTIC
from gammalike.likelihood.design import Design
from gammalike.models.model import Model
from gammalike.models.sources import SearchRegion, Source
from gammalike.significance.calibrating import calibrate_map
from gammalike.significance.calibration import Calibration
from gammalike.significance.peaks import search_ts
from gammalike.significance.result import Significance
from gammalike.significance.settings import Settings
from gammalike.significance.sigma import from_sigma
from gammalike.significance.tail import error_down_to

SHARE = 0.1
"""Of the false alarms that a search for points is allowed, what its disks of all radii may add."""
_PRECISION = 0.2


class DiskSignificance:
    """Each radius has its own calibration, and its p-values are raised to make up for its small `SHARE`."""

    def __init__(self, disks: DiskSearch, search: SearchRegion, random: np.random.Generator) -> None:
        self.disks, self._search, self._random = disks, search, random
        self._calibrations: dict[float, Calibration] = {}

    def peak(self, design: Design, source: Source, null: Model, radius: float) -> float:
        """As `search_ts`."""
        return search_ts(design, self.disks.targets(radius), source, null, self._search, blurred_disk(radius))

    def chance(self, design: Design, null: Model, radius: float, ts: float) -> Significance:
        """The first `null` that is given for a radius serves for all later ones."""
        if radius not in self._calibrations:
            targets, shape, search = self.disks.targets(radius), blurred_disk(radius), self._search
            settings = Settings.of(design.data, targets, search.indices, search.refit, TS_STATISTIC)
            settings, goal = replace(settings, shape=shape_text(shape)), error_down_to(from_sigma(4))
            self._calibrations[radius] = calibrate_map(
                design, null, targets, settings, TS_STATISTIC, self._random, goal, _PRECISION, shape=shape
            )
        found, radii = self._calibrations[radius].p_value(ts), self.disks.radii
        trials = len(radii) / SHARE
        reason = (
            f"The TS is its peak in {self._calibrations[radius].settings}. Disks of {len(radii)} radii are searched "
            f"for besides points, so that map's p-value is multiplied by {trials:g}."
        )
        return replace(found, log_p=min(found.log_p + math.log(trials), 0.0), reason=reason, scope="global")
