"""Where one emitter's photons land: exact in the bins near it, and on ever coarser levels further out."""

import math
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.bins import Blocks, Rows
from gammalike.likelihood.lattice import CUT, MARGIN, RESOLVED, Lattice
from gammalike.likelihood.pixel_integrals import Pixels, cap_at, cap_terms, column_of, dot, over_pixels, plus, row_of
from gammalike.parallel import inner, kernel
from gammalike.response.radial import NODES, X0, Profiles, density_at, interval, line_at
from gammalike.sky.values import Array

EVERYWHERE = 5.0
"""A squared chord that holds the whole sphere."""
# A profile that falls by more than this factor as x doubles has no smooth tail there. A King function's is below 2^γ.
_STEEP = 2**4.5
_LONGEST_GAP = 6
COMPACT = ("source", "size_slope")


class Footprint(NamedTuple):
    """The first axis of each array but `runs` is the value, then any position derivatives."""

    runs: Array
    """(runs, 3): a plane, a first site and a number of sites."""
    values: Array
    """(1 or 3, profiles, the sites of all runs): each profile's share, in single precision."""
    totals: Array
    """(1 or 3, planes, profiles): its weighted sum over the whole map."""
    exposure: Array
    """(1 or 3, energies): the exposure times the energy rule's widths."""
    recipe: tuple
    """The method of `Design` that made it, and its arguments."""

    @property
    def is_compact(self) -> bool:
        """Whether it is a radial image, and not one with a value in every bin."""
        return self.recipe[0] in COMPACT

    def add(self, order: int, coefficients: Array, sites: Array) -> None:
        """Add it to the sites, times (planes, profiles) coefficients."""
        _add(self.runs, self.values[order], coefficients, sites)

    def products(self, order: int, sites: Array) -> Array:
        """(planes, profiles): its product with a vector over the sites."""
        return products(self.runs, self.values[order], sites, self.totals.shape[1])


class Split(NamedTuple):
    """How images are shared out. On each level the middle of a profile is replaced by a cap that the level resolves."""

    cuts: Array
    """(levels + 1, planes): the squared radius of the cap. The last is `EVERYWHERE`, with a cap of zero."""
    caps: Array
    """(levels + 1, profiles, 4): cubics in 1 − x / cut."""

    @classmethod
    def of(cls, profiles: Profiles, lattice: Lattice) -> Self:
        octaves = profiles.density[:-1:64]
        steep = ((octaves[:-1] > _STEEP * octaves[1:]) & (octaves[1:] > 0)).reshape(
            len(octaves) - 1, -1, profiles.per_plane
        )
        rough = np.sqrt(np.where(steep.any(axis=2), NODES[64:-1:64, None], 0).max(axis=0))
        spacings = lattice.spacings[:, None]
        cuts = (np.maximum(rough, profiles.rim) + CUT * spacings) ** 2
        cuts[((RESOLVED * spacings) ** 2 <= profiles.core) & (rough == 0)] = 0
        cuts = np.vstack([np.where(cuts < 3, cuts, EVERYWHERE), np.full(len(rough), EVERYWHERE)])
        return cls(cuts, fit_caps(profiles, cuts))

    @classmethod
    def within(cls, profiles: Profiles, cuts: Array) -> Self:
        """With no levels, and nothing beyond these (planes,) squared radii."""
        return cls(cuts[None], np.zeros((1, profiles.density.shape[1], 4)))


def fold(rows: Rows, lattice: Lattice, profiles: Profiles, split: Split, axes: Array) -> tuple[Array, Array]:
    """The runs and values, in double precision, of an image at `axes[0]`. Any other axes ask for derivatives."""
    planes = np.arange(len(lattice.base))
    cuts = split.cuts[lattice.base, planes]
    caps = split.caps[lattice.base.repeat(profiles.per_plane), np.arange(split.caps.shape[1])]
    exact = (cuts == EVERYWHERE).all()
    near = rows.whole_planes if exact else _runs_within(axes[0], rows.blocks, rows.pixels, cuts)
    if not len(lattice.spacings):
        values = np.empty((len(axes), profiles.per_plane, near[:, 2].sum()))
        over_pixels(axes, profiles, rows.pixels, near, cuts, caps, values)
        return near, values
    runs, values = _on_lattice(axes, profiles, lattice, split, near)
    over_pixels(axes, profiles, rows.pixels, near, cuts, caps, values)
    return runs, values


@kernel
def to_single(values: Array) -> Array:
    """What is positive stays so, since a photon must remain possible there."""
    flat, out = values.reshape(values.size), np.empty(values.size, np.float32)
    for i in range(len(flat)):
        out[i] = flat[i] if abs(flat[i]) > 1e-37 else 1e-37 * (flat[i] > 0)
    return out.reshape(values.shape)


@kernel
def fit_caps(profiles: Profiles, cuts: Array) -> Array:
    """Cubics that join on smoothly at (levels, planes) cuts.

    Their derivatives come from the King function that matches the profile at three points round the cut, since a
    table's own third differences are mostly noise.
    """
    caps, step = np.zeros((len(cuts), profiles.density.shape[1], 4)), 0.15
    for level in range(len(cuts)):
        for row in range(caps.shape[1]):
            cut = cuts[level, row // profiles.per_plane]
            if not 0 < cut < EVERYWHERE:
                continue
            inner = max(density_at(profiles, row, *interval(cut * math.exp(-step))), 1e-300)
            value = density_at(profiles, row, *interval(cut))
            outer = max(density_at(profiles, row, *interval(min(cut * math.exp(step), 4.0))), 1e-300)
            before = min(max(math.log(inner / max(value, 1e-300)) / step, -5.0), 30.0)
            after = min(max(math.log(max(value, 1e-300) / outer) / step, -5.0), 30.0)
            slope = (before + after) / 2
            bend = min(max(1 - (after - before) / step / max(slope, 1e-3), 0.0), 2.0)
            second = value * slope * (slope + bend)
            caps[level, row, 0], caps[level, row, 1] = value, value * slope
            caps[level, row, 2], caps[level, row, 3] = second / 2, second * (slope + 2 * bend) / 6
    return caps


@kernel
def _runs_within(vector: Array, blocks: Blocks, pixels: Pixels, cuts: Array) -> Array:
    """Runs that hold the rows within their plane's cut, and few others."""
    source, runs, count = (vector[0], vector[1], vector[2]), np.empty((len(pixels.column) + 1, 3), np.int64), 0
    for block, plane in enumerate(blocks.planes):
        offset, reach = plus(source, -1.0, column_of(blocks.balls, 0, block)), math.sqrt(cuts[plane])
        if not reach or dot(offset, offset) > (reach + blocks.balls[3, block]) ** 2:
            continue
        for i in range(blocks.starts[block], blocks.starts[block + 1]):
            offset = plus(source, -1.0, column_of(pixels.geometry, 0, pixels.column[i]))
            if dot(offset, offset) >= cuts[plane]:
                continue
            if not count or runs[count - 1, 0] != plane or i > runs[count - 1, 1] + runs[count - 1, 2] + _LONGEST_GAP:
                runs[count, 0], runs[count, 1] = plane, i
                count += 1
            runs[count - 1, 2] = i + 1 - runs[count - 1, 1]
    return runs[:count].copy()


@kernel
def _nodes_within(axes: Array, lattice: Lattice, level: int, cut: float) -> tuple[Array, Array]:
    """A level's runs, as a first node and a count; and for each of their nodes, x + X0 and its two derivatives."""
    (rows, columns), spacing = lattice.shapes[level], lattice.spacings[level]
    own = np.zeros((3, 3))
    for k in range(len(axes)):
        for axis in range(3):
            own[k, axis] = dot(row_of(axes, k), row_of(lattice.frame, axis))
    turns = np.empty((2, columns))
    for column in range(columns):
        longitude = lattice.origin[1] + (column - MARGIN) * spacing
        turns[0, column], turns[1, column] = math.cos(longitude), math.sin(longitude)
    runs, places, count, size = np.empty((3 * rows, 2), np.int64), np.empty((3, rows * columns)), 0, 0
    for row in range(rows):
        latitude = lattice.origin[0] + (row - MARGIN) * spacing
        radius, height, inside = math.cos(latitude), math.sin(latitude), False
        for column in range(columns if (height - own[0, 2]) ** 2 < cut else 0):
            offset = plus(row_of(own, 0), -1.0, (radius * turns[0, column], radius * turns[1, column], height))
            if dot(offset, offset) >= cut:
                inside = False
                continue
            if not inside:
                runs[count, 0], runs[count, 1] = row * columns + column, 0
                count, inside = count + 1, True
            runs[count - 1, 1] += 1
            places[0, size] = dot(offset, offset) + X0
            places[1, size], places[2, size] = 2 * dot(offset, row_of(own, 1)), 2 * dot(offset, row_of(own, 2))
            size += 1
    return runs[:count], places[:, :size].copy()


@inner
def _has_part(lattice: Lattice, split: Split, level: int, plane: int, per_plane: int) -> bool:
    if level < lattice.base[plane] or not split.cuts[level + 1, plane]:
        return False
    return (
        split.cuts[level, plane] == 0
        or split.caps[level, (plane + 1) * per_plane - 1, 0] + split.caps[level, plane * per_plane, 0] > 0
    )


@kernel
def _on_lattice(axes: Array, profiles: Profiles, lattice: Lattice, split: Split, near: Array) -> tuple[Array, Array]:
    """The runs and values of what each level adds to the next, after room for those of the `near` bins."""
    per_plane, planes, levels = profiles.per_plane, len(lattice.base), []
    count, entry = len(near), near[:, 2].sum()
    all_runs, all_entries = count, entry
    for level in range(len(lattice.spacings)):
        users, cut = 0, 0.0
        for plane in range(planes):
            if _has_part(lattice, split, level, plane, per_plane):
                users, cut = users + 1, max(cut, split.cuts[level + 1, plane])
        own, places = _nodes_within(axes, lattice, level, cut)
        levels.append((own, places))
        all_runs, all_entries = all_runs + users * len(own), all_entries + users * places.shape[1]

    runs, values = np.empty((all_runs, 3), np.int64), np.empty((len(axes), per_plane, all_entries))
    for run in range(count):
        runs[run, 0], runs[run, 1], runs[run, 2] = near[run, 0], near[run, 1], near[run, 2]
    for level, (own, places) in enumerate(levels):
        x, slopes = places[0], np.empty(places.shape[1])
        for plane in range(planes):
            if not _has_part(lattice, split, level, plane, per_plane):
                continue
            for run in range(len(own)):
                runs[count, 0], runs[count, 1] = plane, lattice.offsets[plane, level] + own[run, 0]
                runs[count, 2] = own[run, 1]
                count += 1
            inner, outer = split.cuts[level, plane], split.cuts[level + 1, plane]
            for j in range(per_plane):
                row, part = plane * per_plane + j, values[0, j, entry : entry + len(x)]
                for i in range(len(x)):
                    part[i], slopes[i] = line_at(profiles.lines, row, x[i])
                own_cap, next_cap = cap_terms(split.caps[level, row]), cap_terms(split.caps[level + 1, row])
                for i in range(len(x)):
                    value, slope = cap_at(own_cap, inner, x[i]) if x[i] < inner else (part[i], slopes[i])
                    above, above_slope = cap_at(next_cap, outer, x[i])
                    part[i] = value - above if x[i] < outer else 0.0
                    slopes[i] = slope - above_slope if x[i] < outer else 0.0
                for order in range(1, len(axes)):
                    derivative = values[order, j, entry : entry + len(x)]
                    for i in range(len(x)):
                        derivative[i] = slopes[i] * places[order, i]
            entry += len(x)
    return runs, values


@inner
def add_run(values: Array, entry: int, coefficients: Array, target: Array) -> None:
    """Profiles come in pairs, but for a background's one."""
    for j in range(0, len(values), 2):
        other = min(j + 1, len(values) - 1)
        first, second = coefficients[j], coefficients[other] * (other - j)
        for i in range(len(target)):
            at = np.uint64(entry + i)
            target[i] += first * values[j, at] + second * values[other, at]


@kernel
def _add(runs: Array, values: Array, coefficients: Array, sites: Array) -> None:
    entry = 0
    for run in range(len(runs)):
        add_run(values, entry, coefficients[runs[run, 0]], sites[runs[run, 1] : runs[run, 1] + runs[run, 2]])
        entry += runs[run, 2]


@kernel
def products(runs: Array, values: Array, sites: Array, planes: int) -> Array:
    sums, entry = np.zeros((planes, len(values))), 0
    for run in range(len(runs)):
        for j in range(0, len(values), 2):
            other, first, second = min(j + 1, len(values) - 1), 0.0, 0.0
            for i in range(runs[run, 2]):
                site = sites[np.uint64(runs[run, 1] + i)]
                first += site * values[j, np.uint64(entry + i)]
                second += site * values[other, np.uint64(entry + i)]
            sums[runs[run, 0], j] += first
            sums[runs[run, 0], other] += second * (other - j)
        entry += runs[run, 2]
    return sums
