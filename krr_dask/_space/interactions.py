"""The interactions of the fast multipole method: tiles between groups of points, made by the fused loops.

A group is either the points of a box or its Chebyshev proxies, so one loop serves both the near and the far field.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from krr_dask._space.chebyshev import ChebyshevGrids, proxy_points
from krr_dask._space.geometry import Geometry
from krr_dask._space.kdtree import KDTree, runs
from krr_dask._tiles import loops
from krr_dask._tiles.compiling import compiled, compiled_in_place
from krr_dask._tiles.fused import aligned
from krr_dask._tiles.loops import STRIP_ROWS, TERM, X_AT, Z_AT, Operands, products
from krr_dask._tiles.vectors import PANEL_BYTES, itemsize
from krr_dask._types import Array, Precision

#: The partners of a group are gathered this many points at a time.
_SPAN = 512


def group_sizes(tree: KDTree, grids: ChebyshevGrids) -> Array:
    """Return the size of each group, indexed by the numbers that ``box_pairs`` gives."""
    counts = tree.stops - tree.starts
    return np.column_stack([counts, np.where(grids.first < 0, counts, grids.sizes)]).ravel()


@dataclass(frozen=True)
class Groups:
    """Some of a tree's groups, apart from the tree: first those of points, then those of proxies."""

    #: Each group's first slot in the tree, and its first among the slots of these groups alone.
    starts: Array
    offsets: Array
    points: Array
    lows: Array
    highs: Array
    orders: Array

    @classmethod
    def of(cls, tree: KDTree, grids: ChebyshevGrids, numbers: Array) -> tuple["Groups", Array]:
        """Return the groups that ``box_pairs``'s numbers stand for, and the position of each number among them."""
        boxes = numbers // 2
        count = len(tree.starts)
        uses_grid = (numbers % 2 == 1) & (grids.first[boxes] >= 0)
        keys, positions = np.unique(np.where(uses_grid, boxes + count, boxes), return_inverse=True)
        plain = keys[keys < count]
        replaced = keys[keys >= count] - count
        starts, orders = tree.starts[plain], grids.orders[replaced]
        sizes = tree.stops[plain] - starts
        groups = cls(
            np.concatenate([starts, grids.first[replaced]]),
            np.concatenate([[0], sizes, grids.sizes[replaced]]).cumsum(),
            tree.points[runs(starts, sizes)],
            tree.lows[replaced],
            tree.highs[replaced],
            orders,
        )
        return groups, positions.astype(np.int32).reshape(numbers.shape)

    def slots_only(self) -> "Groups":
        """Return the groups without their coordinates, which is enough to move values to and from the tree."""
        return Groups(self.starts, self.offsets, *[np.empty(0)] * 4)

    def taken(self, values: Array) -> Array:
        """Gather these groups' slots from a tree's values."""
        gathered = np.zeros((len(values), self.offsets[-1]))
        _move(values, self.starts, self.offsets, gathered, False)
        return gathered

    def add_to(self, values: Array, gathered: Array) -> None:
        """Add values in these groups' slots to those of the tree."""
        _move(values, self.starts, self.offsets, gathered, True)

    def chart(self) -> Array:
        """Return the coordinates of the groups' points and proxies."""
        chart = np.empty((self.offsets[-1], self.points.shape[1]))
        chart[: len(self.points)] = self.points
        proxy_points(*map(np.array, (self.lows, self.highs, self.orders)), chart[len(self.points) :])
        return chart

    def side(self, geometry: Geometry, charges: Array) -> "_ChargedPoints":
        """Return the groups' places with these charges, and with potentials of zero."""
        places = geometry.embedded(self.chart())
        return _ChargedPoints(places, np.array(self.offsets), np.array(charges), np.zeros(charges.shape))


@compiled_in_place
def _move(values: Array, starts: Array, offsets: Array, gathered: Array, back: bool) -> None:
    """Gather the groups' slots from a tree's values, or with ``back`` add them to those values."""
    for k in range(len(values)):
        for group in range(len(starts)):
            there = values[k, starts[group] :]
            here = gathered[k, offsets[group] : offsets[group + 1]]
            for i in range(len(here)):
                if back:
                    there[i] += here[i]
                else:
                    here[i] = there[i]


class _ChargedPoints(NamedTuple):
    """One side of an interaction: the points of some groups, which begin at ``offsets``."""

    points: Array
    offsets: Array
    charges: Array
    potentials: Array


@compiled_in_place
def _pack(tile: Operands, scales: Array, where: int, width: int, points: Array, index: Array, origin: Array) -> None:
    """Write the indexed points, centred and scaled for each term, as the panels that the fused loops read."""
    features = points.shape[1]
    data = tile.data
    for step in range(len(scales)):
        if tile.program[step, 0] == TERM:
            for f in range(features):
                centre = origin[f]
                scale = scales[step, f]
                for first in range(0, len(index), width):
                    panel = index[first : first + width]
                    target = data[tile.program[step, where] + first * features + f * width :]
                    for i in range(len(panel)):
                        target[i] = (points[panel[i], f] - centre) * scale


@compiled
def _interact(
    tile: Operands, scales: Array, strip: Array, lines: tuple, one: _ChargedPoints, other: _ChargedPoints, pairs: Array
) -> None:
    """Add the potentials that each pair of groups gives. Pairs with the same first group must be adjacent.

    If ``u`` has lines, each tile serves in both directions.
    """
    v, kv, u, ktu = lines
    lanes = PANEL_BYTES // itemsize(strip)
    index = np.empty(_SPAN, np.uint32)
    pair, taken = 0, 0
    owner_index = np.empty(kv.shape[1], np.uint32)
    while pair < len(pairs):
        owner = pairs[pair, 0]
        start = one.offsets[owner]
        rows = one.offsets[owner + 1] - one.offsets[owner]
        origin = one.points[start]
        padded = -(-rows // STRIP_ROWS) * STRIP_ROWS
        for i in range(rows):
            owner_index[i] = start + i
        _pack(tile, scales, X_AT, STRIP_ROWS, one.points, owner_index[:rows], origin)
        kv[:, :padded] = 0
        for k in range(len(u)):
            for i in range(padded):
                u[k, i] = one.charges[k, start + i] if i < rows else 0.0
        while pair < len(pairs) and pairs[pair, 0] == owner:
            count = 0
            while count < _SPAN and pair < len(pairs) and pairs[pair, 0] == owner:
                first = other.offsets[pairs[pair, 1]] + taken
                stop = other.offsets[pairs[pair, 1] + 1]
                size = min(stop - first, _SPAN - count)
                for i in range(size):
                    index[count + i] = first + i
                count += size
                pair, taken = (pair + 1, 0) if first + size == stop else (pair, taken + size)
            columns = -(-count // lanes) * lanes
            _pack(tile, scales, Z_AT, lanes, other.points, index[:count], origin)
            for k in range(len(v)):
                for i in range(count):
                    v[k, i] = other.charges[k, index[i]]
                v[k, count:columns] = 0
            ktu[:, :columns] = 0
            sized = Operands(tile.program, tile.factors, tile.tables, tile.data, tile.spare, padded, columns, _SPAN)
            products(sized, strip, len(pairs) < 0, v, kv, u, ktu)
            for k in range(len(u)):
                for i in range(count):
                    if not start <= index[i] < start + rows:  # a group's tile with itself is made whole
                        other.potentials[k, index[i]] += ktu[k, i]
        for k in range(len(v)):
            for i in range(rows):
                one.potentials[k, start + i] += kv[k, i]


def interact(
    geometry: Geometry, one: _ChargedPoints, other: _ChargedPoints, pairs: Array, precision: Precision = np.float64
) -> Array:
    """Return the potentials of ``one`` side from the charges of the ``other``, which may be the same."""
    steps, factors, scales, tables = map(np.array, geometry.program)
    rows = -(-np.diff(one.offsets).max() // 64) * 64
    count = len(other.charges)
    features = scales.shape[1]
    steps[:, loops.X_AT] = np.arange(len(steps)) * (rows + _SPAN) * features
    steps[:, loops.Z_AT] = steps[:, loops.X_AT] + rows * features
    spare = int(len(steps) * (rows + _SPAN) * features)
    data = aligned(spare + len(steps) * STRIP_ROWS * _SPAN, precision)
    tile = Operands(steps, factors, tables, data, spare, 0, 0, _SPAN)
    back = count if one is other else 0
    shapes = (count, _SPAN), (count, rows), (back, rows), (back, _SPAN)
    lines = tuple(aligned(height * width, precision).reshape(height, width) for height, width in shapes)
    _interact(tile, scales, aligned(STRIP_ROWS * _SPAN, precision), lines, one, other, np.array(pairs))
    return one.potentials
