"""The bins that the likelihood has to visit one by one."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gammalike.errors import InputError
from gammalike.likelihood.component import Component
from gammalike.likelihood.groups import Groups
from gammalike.likelihood.instrument import Instrument
from gammalike.sky.values import Array

_CROWDED = 0.5


class Bins:
    """The occupied bins of all components, in order of plane.

    Only they enter the logarithm; the sum of the predicted counts comes from the map's outline.
    A crowded plane lists its empty bins too and is summed bin by bin. That costs little more, and
    the two terms, which nearly cancel at high counts, then share their integration errors.
    """

    def __init__(self, components: Sequence[Component], instrument: Instrument) -> None:
        self._components, self._instrument = components, instrument
        crowded, parts = [], []
        for component, view in zip(components, instrument.views, strict=True):
            counts = component.counts.data.reshape(view.plane_count, -1)
            used = view.distinct_weights > 0
            listed = (counts > 0) & used
            full = np.count_nonzero(listed, axis=1) > _CROWDED * np.count_nonzero(used, axis=1)
            listed[full] = np.broadcast_to(used, listed.shape)[full]
            plane, pixel = np.divmod(np.flatnonzero(listed), view.grid.size)
            weight = view.weights[plane, pixel]
            crowded.append(full)
            parts.append((plane + view.planes.start, pixel, weight * counts[plane, pixel], weight * full[plane]))
            _require_exposure(component, counts, view.live, list(view.backgrounds.values()))

        self.crowded = np.concatenate(crowded)
        self.plane, self.pixel, self.counts, self.sum_weight = map(np.concatenate, zip(*parts, strict=True))
        """`counts` is weight × counts. `sum_weight` is the weight in a crowded plane, and 0 elsewhere."""
        self.size = len(self.plane)
        self.starts = np.searchsorted(self.plane, np.arange(instrument.plane_count + 1))
        self.spans = [slice(self.starts[v.planes.start], self.starts[v.planes.stop]) for v in instrument.views]
        pairs = [(view, self.pixel[span]) for view, span in zip(instrument.views, self.spans, strict=True)]
        self.geometry = np.hstack([view.geometry.take(pixels, axis=1) for view, pixels in pairs])
        most = max(view.corners.shape[1] for view in instrument.views)
        self.corners = np.vstack(
            [view.corners[pixels].repeat(most // view.corners.shape[1], axis=1) for view, pixels in pairs]
        )
        self.edges = []
        for view in instrument.views:
            summed = ~self.crowded[view.planes]
            needed = view.edges.step[:, summed].any(axis=1)
            ends, inner, step = (array[needed] for array in view.edges)
            self.edges.append(view.edges._replace(ends=ends, inner_weight=inner * summed, step=step * summed))

    @cached_property
    def groups(self) -> Groups:
        names = {name for view in self._instrument.views for name in view.backgrounds}
        backgrounds = (self.background(name)[0] for name in names)
        return Groups.of(self._instrument, self.plane, self.pixel, self.counts, backgrounds)

    def background(self, name: str) -> tuple[Array, Array]:
        """Its counts in the listed bins, and its weighted total in each plane."""
        values, totals = np.zeros(self.size), np.zeros(self._instrument.plane_count)
        for view, span in zip(self._instrument.views, self.spans, strict=True):
            if name in view.backgrounds:
                values[span] = view.backgrounds[name][self.plane[span] - view.planes.start, self.pixel[span]]
                totals[view.planes] = view.background_totals[name]
        return values, totals

    def describe(self, index: int) -> str:
        owner = next(i for i, span in enumerate(self.spans) if index < span.stop)
        plane = self.plane[index] - self._instrument.views[owner].planes.start
        return self._components[owner].describe_bin(plane, self.pixel[index])


def _require_exposure(component: Component, counts: np.ndarray, live: np.ndarray, backgrounds: list) -> None:
    """Refuse photons that nothing can account for, unless the user has masked them."""
    if live.all():
        return
    stray = (counts > 0) & ~live & component.grid.on_sky
    for factor in (component.mask, component.weights):
        if factor is not None:
            stray &= factor.reshape(len(factor), -1) > 0
    for cube in backgrounds:
        stray &= cube == 0
    if stray.any():
        plane, pixel = np.argwhere(stray)[0]
        raise InputError(
            f"There is a photon in {component.describe_bin(plane, pixel)}, which has neither exposure nor "
            "background. Check that the files belong together, or mask that bin."
        )
