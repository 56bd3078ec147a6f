"""Squares of neighbouring bins, which can stand as one cell wherever a source's image is smooth across them."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from gammalike.likelihood.pixel_integrals import LONGEST, Pixels, column_of, dot, plus, row_of
from gammalike.parallel import kernel
from gammalike.sky.values import Array


class Focus(NamedTuple):
    """An image that the cells must resolve. Angles are in radians."""

    vector: Array
    core: Array
    """As in `Profiles`."""
    rim: float
    slack: float
    """How far its centre or its rim may move."""
    fineness: float
    """How many cells at least span its core, or the distance to it."""


class Quadtree(NamedTuple):
    """Each node is a run of two or more bins of one plane. A node comes just before those inside it."""

    nodes: Array
    """(nodes, 4): the first bin, the bin after the last, the next node that is not inside, and the plane."""
    squares: Array
    """(nodes, 5): the centroid of its counts, the side of an even square as widely spread, and the counts."""

    @classmethod
    def of(cls, codes: Array, starts: Array, pixels: Pixels, counts: Array) -> Self:
        """The `Grid.z_order` codes must not fall within a plane."""
        nodes = _split(codes.astype(np.int64), starts)
        return cls(nodes, _measure(nodes, pixels, counts))

    def sums(self, values: Array) -> Array:
        """Over the bins of each node."""
        return _sums(self.nodes, values)

    def cells(self, foci: Sequence[Focus], counts: Array, most: float) -> Cells:
        """The largest that resolve all the foci and hold at `most` so many counts. Empty ones are left out."""
        opened = self.squares[:, 4] > most
        for focus in foci:
            _open(self, focus._replace(rim=float(focus.rim), slack=float(focus.slack)), opened)
        return Cells(*_leaves(self, opened, counts))


class Cells(NamedTuple):
    first: Array
    """Each one's first bin."""
    node: Array
    """Its node, or -1 if it is that bin alone."""

    def pick(self, of_bins: Array, of_nodes: Array) -> Array:
        """A quantity for each cell, from its values in the bins and in the nodes."""
        return (
            np.where(self.node < 0, of_bins[self.first], of_nodes[self.node]) if len(of_nodes) else of_bins[self.first]
        )

    def pixels(self, tree: Quadtree, pixels: Pixels) -> Pixels:
        """A merged cell is represented by one pixel at its centroid, which gives an integral with no bias."""
        return Pixels(*_representatives(self, tree.squares, pixels), True)


@kernel
def _split(codes: Array, starts: Array) -> Array:
    nodes, count = np.empty((len(codes), 4), np.int32), 0
    path, begins = np.empty(64, np.int64), np.empty(64, np.int64)
    for plane in range(len(starts) - 1):
        depth, first, last = 0, starts[plane], starts[plane + 1]
        while True:
            if last - first > 1 and codes[first] != codes[last - 1]:
                nodes[count, 0], nodes[count, 1], nodes[count, 3] = first, last, plane
                path[depth], begins[depth] = count, first
                count, depth = count + 1, depth + 1
            while depth and begins[depth - 1] == nodes[path[depth - 1], 1]:
                depth -= 1
                nodes[path[depth], 2] = count
            if not depth:
                break
            # The next quarter of the innermost unfinished node.
            parent, shift = nodes[path[depth - 1]], 0
            while codes[parent[0]] >> shift + 2 != codes[parent[1] - 1] >> shift + 2:
                shift += 2
            first = last = begins[depth - 1]
            while last < parent[1] and codes[last] >> shift == codes[first] >> shift:
                last += 1
            begins[depth - 1] = last
    return nodes[:count].copy()


@kernel
def _measure(nodes: Array, pixels: Pixels, counts: Array) -> Array:
    squares = np.zeros((len(nodes), 5))
    for node in range(len(nodes)):
        moment, total = (0.0, 0.0, 0.0), 0.0
        for i in range(np.uint64(nodes[node, 0]), np.uint64(nodes[node, 1])):
            moment = plus(moment, counts[i], column_of(pixels.geometry, 0, pixels.column[i]))
            total += counts[i]
        if total > 0:
            mean = plus((0.0, 0.0, 0.0), 1 / total, moment)
            length = max(math.sqrt(dot(mean, mean)), 1e-9)
            squares[node, 0], squares[node, 1], squares[node, 2] = plus((0.0, 0.0, 0.0), 1 / length, mean)
            squares[node, 3], squares[node, 4] = math.sqrt(6 * max(1 - length**2, 0.0)), total
    return squares


@kernel
def _sums(nodes: Array, values: Array) -> Array:
    sums = np.empty(len(nodes))
    for node in range(len(nodes)):
        total = 0.0
        for i in range(np.uint64(nodes[node, 0]), np.uint64(nodes[node, 1])):
            total += values[i]
        sums[node] = total
    return sums


@kernel
def _open(tree: Quadtree, focus: Focus, opened: Array) -> None:
    """Mark the nodes that are too large for this focus."""
    source, node = (focus.vector[0], focus.vector[1], focus.vector[2]), 0
    while node < len(opened):
        offset, side = plus(source, -1.0, row_of(tree.squares, node)), tree.squares[node, 3]
        gap = max(abs(math.sqrt(dot(offset, offset)) - focus.rim) - focus.slack - side / 2, 0.0)
        if (side * focus.fineness) ** 2 > focus.core[tree.nodes[node, 3]] + gap**2:
            opened[node] = True
            node += 1
        else:
            node = tree.nodes[node, 2]


@kernel
def _leaves(tree: Quadtree, opened: Array, counts: Array) -> tuple[Array, Array]:
    firsts, nodes = np.empty(len(counts) + 1, np.int32), np.empty(len(counts) + 1, np.int32)
    size, node, i = 0, 0, 0
    while i < len(counts):
        if node == len(opened) or i < tree.nodes[node, 0]:
            firsts[size], nodes[size] = i, -1
            size += counts[i] > 0
            i += 1
        elif opened[node]:
            node += 1
        else:
            firsts[size], nodes[size] = i, node
            size += tree.squares[node, 4] > 0
            i, node = tree.nodes[node, 1], tree.nodes[node, 2]
    return firsts[:size].copy(), nodes[:size].copy()


@kernel
def _representatives(cells: Cells, squares: Array, pixels: Pixels) -> tuple[Array, Array, Array]:
    size = len(cells.first)
    geometry, columns = np.empty((len(pixels.geometry), size)), np.empty(size, np.uint32)
    for row in range(len(geometry)):
        for cell in range(size):
            geometry[row, cell] = pixels.geometry[row, pixels.column[cells.first[cell]]]
    for cell in range(size):
        columns[cell] = cell
        if cells.node[cell] >= 0:
            geometry[0, cell], geometry[1, cell], geometry[2, cell] = row_of(squares, cells.node[cell])
            # It is far enough from any focus to need no outline.
            geometry[LONGEST, cell] = 0.0
    return geometry, pixels.corners, columns
