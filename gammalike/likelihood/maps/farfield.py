"""The sums over one component's bins of the smooth part of a test source, at every position."""

import math

import numpy as np

from gammalike.likelihood.bins import Bins
from gammalike.likelihood.instrument import View
from gammalike.likelihood.lattice import latitude_longitude, tight_frame
from gammalike.likelihood.maps.accuracy import RESOLVED, Accuracy, is_sharp
from gammalike.likelihood.maps.multigrid import MARGIN, coarser, convolve, deposit, interpolate
from gammalike.likelihood.maps.probe import Null, Probe
from gammalike.likelihood.maps.split import soften
from gammalike.likelihood.maps.targets import Targets
from gammalike.likelihood.pixel_integrals import AREA
from gammalike.parallel import kernel, thread_map
from gammalike.response.radial import NODES, Profiles
from gammalike.sky.values import Array

# The columns of the far sums: Σ n·r − T, Σ n·r², Σ n·r³, twice the likely error of the first, and from CROSS on
# Σ n·r·∂ln λ for each parameter. On the lattice there is no error column.
FIRST, SECOND, THIRD, FIRST_ERROR, CROSS = range(5)

_TOP_LEVEL_NODES = 18
_BATCH_BYTES = 150e6
_CHUNK = 8192


class FarField:
    """Holds a lattice fitted round one component and the positions, with everything placed on it."""

    def __init__(
        self, view: View, bins: Bins, profiles: Profiles, targets: Targets, spacing: float, accuracy: Accuracy
    ) -> None:
        self.view, self.bins, self.spacing = view, bins, spacing
        self._used = np.flatnonzero(view.used)
        pixels = view.geometry[:3].take(self._used, axis=1)
        frame = tight_frame(view.geometry, self._used)
        pixel_places, self._target_places = (
            latitude_longitude(frame @ v) / spacing for v in (pixels, targets.vectors.T)
        )
        origin = np.minimum(pixel_places.min(axis=1), self._target_places.min(axis=1)) - (MARGIN + 1.001)
        pixel_places -= origin[:, None]
        self._target_places -= origin[:, None]
        self._pixel_places = np.zeros((2, view.grid.size))
        self._pixel_places[:, self._used] = pixel_places
        self._latitude = origin[0] * spacing
        low, high = (self._target_places.min(axis=1).astype(int) - 1, self._target_places.max(axis=1).astype(int) + 3)
        self._box = np.array([low[0], high[0], low[1], high[1]])
        self._shape = tuple(np.maximum(pixel_places.max(axis=1).astype(int) + 3, high) + MARGIN)

        self._radii, size = [accuracy.cut_in_nodes * spacing], max(self._shape)
        while size > _TOP_LEVEL_NODES and self._radii[-1] < 0.5:
            self._radii.append(2 * self._radii[-1])
            size = coarser(size)
        widths = np.sqrt(profiles.core[view.planes]) / (RESOLVED * self._radii[0])
        self._first_level = np.minimum(np.floor(np.log2(widths)).astype(int), len(self._radii) - 1)
        """The level whose lattice resolves a plane's whole image; negative if none does."""
        self._sharp = is_sharp(profiles, view, self._radii[0])
        self._errors = accuracy.lattice_error * np.where(self._sharp, 1, 0.3)
        self._weight_images = [self._weight_image(pixel_places, weights) for weights in view.distinct_weights]

    def _weight_image(self, places: Array, weights: Array) -> Array:
        image = np.zeros((*self._shape, 1), np.float32)
        deposit(places, (weights * self.view.grid.solid_angles)[self._used, None].astype(np.float32), image)
        return image[..., 0]

    def smooth_parts(self, density: Array) -> tuple[Array, Array]:
        """(planes, levels, nodes): pixel-averaged profiles as each level resolves it; and the cap of the finest."""
        softened = [soften(density, radius**2) for radius in self._radii]
        levels = np.stack([profiles for profiles, _ in softened], axis=1)
        for plane, first in enumerate(self._first_level):
            levels[plane, : max(first + 1, 0)] = density[plane]
        return levels, softened[0][1]

    def add_sums(self, levels: Array, probe: Probe, null: Null, sums: Array, coupled: Array) -> None:
        """Add this component's part to the (positions, CROSS + parameters) far sums. See `Split.coupled`."""
        for planes, columns in ((np.flatnonzero(coupled), sums.shape[1] - 1), (np.flatnonzero(~coupled), THIRD + 1)):
            batch = int(max(_BATCH_BYTES // (4 * math.prod(self._shape) * columns), 1))
            for first in range(0, len(planes), batch):
                self._add_batch(planes[first : first + batch], columns, levels, probe, null, sums)

    def _add_batch(self, planes: Array, columns: int, levels: Array, probe: Probe, null: Null, sums: Array) -> None:
        fields = np.empty((*self._shape, len(planes), columns), np.float32)
        list(thread_map(lambda i: self._fill(planes[i], levels[planes[i]], null, fields[:, :, i]), range(len(planes))))
        flat, numbered = fields.reshape(*self._shape, -1), planes + self.view.planes.start
        errors = self._errors[planes]

        def collect(first: int) -> None:
            _collect(
                flat, self._target_places, probe.photons, numbered, errors, first, min(first + _CHUNK, len(sums)), sums
            )

        list(thread_map(collect, range(0, len(sums), _CHUNK)))

    def _fill(self, plane: int, levels: Array, null: Null, field: Array) -> None:
        """One plane's far sums on the lattice, for a source that gives it one photon."""
        bins, numbered = self.bins, self.view.planes.start + plane
        span = slice(bins.starts[numbered], bins.starts[numbered + 1])
        # Kernels of unit height keep the cubes within single precision.
        peak = max(levels[0].max(), 1e-30)
        places, share = (
            self._pixel_places.take(bins.pixel[span], axis=1),
            peak * self.view.geometry[AREA, bins.pixel[span]],
        )
        ratio = share * null.inverse[span]
        first = bins.counts[span] * ratio
        linear = np.empty((len(first), field.shape[2] - 2), np.float32)
        linear[:, 0], linear[:, 1:] = (
            first - bins.sum_weight[span] * share,
            first[:, None] * null.slopes[span, : linear.shape[1] - 1],
        )
        with np.errstate(over="ignore"):
            higher = [(first * ratio**power)[:, None].astype(np.float32) for power in (1, 2)]
        for power, values in enumerate([linear, *higher], start=1):
            image = np.zeros((*self._shape, values.shape[1]), np.float32)
            deposit(places, values, image)
            if power == 1 and not bins.crowded[numbered]:
                image[..., 0] -= np.float32(peak) * self._weight_images[plane % len(self._weight_images)]
            convolved = convolve(image, *_pieces(levels, peak, power), self._latitude, self.spacing, self._box)
            field[..., power - 1] = convolved[..., 0]
            if power == 1:
                field[..., THIRD + 1 :] = convolved[..., 1:]


@kernel
def _pieces(levels: Array, peak: float, power: int) -> tuple[Array, Array]:
    """What each level adds to the next for this power of the kernel, and the x beyond which that is nothing."""
    pieces, supports, needed = np.zeros(levels.shape), np.zeros(len(levels)), 1
    for level in range(len(levels)):
        for node in range(levels.shape[1] - 1):
            own, above = (
                levels[level, node] / peak,
                levels[level + 1, node] / peak if level + 1 < len(levels) else 0.0,
            )
            piece = own - above if power == 1 else own**2 - above**2 if power == 2 else own**3 - above**3
            if abs(piece) > (1e-10 if power == 1 else 1e-7):
                pieces[level, node], supports[level], needed = piece, NODES[node + 1], level + 1
    return pieces[:needed], supports


@kernel
def _collect(
    fields: Array, places: Array, photons: Array, planes: Array, errors: Array, first: int, last: int, sums: Array
) -> None:
    columns = fields.shape[2] // len(planes)
    values = np.empty(fields.shape[2], np.float32)
    for target in range(first, last):
        interpolate(fields, places[0, target], places[1, target], values)
        for plane in range(len(errors)):
            count, start = photons[target, np.uint64(planes[plane])], np.uint64(plane * columns)
            sums[target, FIRST] += count * values[start]
            sums[target, SECOND] += count**2 * values[start + np.uint64(SECOND)]
            sums[target, THIRD] += count**3 * values[start + np.uint64(THIRD)]
            sums[target, FIRST_ERROR] += errors[plane] * count * values[start]
            for column in range(np.uint64(THIRD + 1), np.uint64(columns)):
                sums[target, column + np.uint64(1)] += count * values[start + column]
