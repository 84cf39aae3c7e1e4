"""The tiles between groups of points, on the fused loops. A group is a box's own points, or its proxies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from krr_dask._space.chebyshev import ChebyshevGrids, proxy_points
from krr_dask._space.geometry import Geometry
from krr_dask._space.kdtree import KDTree
from krr_dask._tiles import loops
from krr_dask._tiles.compiling import compiled
from krr_dask._tiles.fused import aligned
from krr_dask._tiles.loops import STRIP_ROWS, TERM, X_AT, Z_AT, Operands, products
from krr_dask._tiles.vectors import PANEL_BYTES
from krr_dask._types import Array

#: The partners of a group are gathered this many points at a time.
_SPAN, _LANES = 512, PANEL_BYTES // 8


def group_sizes(tree: KDTree, proxies: ChebyshevGrids) -> Array:
    """By the numbers that ``box_pairs`` gives."""
    counts = tree.stops - tree.starts
    return np.column_stack([counts, np.where(proxies.first < 0, counts, proxies.orders.prod(axis=1))]).ravel()


def _runs(starts: Array, sizes: Array) -> Array:
    return np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())


@dataclass(frozen=True)
class Groups:
    """Some of a tree's groups, apart from the tree: first those of points, then those of proxies."""

    #: Each one's first slot in the tree, and its place among these groups' own slots.
    starts: Array
    offsets: Array
    points: Array
    lows: Array
    highs: Array
    orders: Array

    @classmethod
    def of(cls, tree: KDTree, proxies: ChebyshevGrids, numbers: Array) -> tuple["Groups", Array]:
        """With the position of each of the ``numbers`` among them."""
        boxes, count = numbers // 2, len(tree.starts)
        keys, positions = np.unique(boxes + count * (numbers % 2 * (proxies.first[boxes] >= 0)), return_inverse=True)
        plain, replaced = keys[keys < count], keys[keys >= count] - count
        starts, orders = tree.starts[plain], proxies.orders[replaced]
        sizes = tree.stops[plain] - starts
        groups = cls(
            np.concatenate([starts, proxies.first[replaced]]),
            np.concatenate([[0], sizes, orders.prod(axis=1)]).cumsum(),
            tree.points[_runs(starts, sizes)],
            tree.lows[replaced],
            tree.highs[replaced],
            orders,
        )
        return groups, positions.astype(np.int32).reshape(numbers.shape)

    def slots_only(self) -> "Groups":
        """Enough to move values to and from the tree."""
        return Groups(self.starts, self.offsets, *[np.empty(0)] * 4)

    def taken(self, values: Array) -> Array:
        """Their own slots of a tree's values."""
        own = np.zeros((len(values), self.offsets[-1]))
        _move(values, self.starts, self.offsets, own, False)
        return own

    def add_to(self, values: Array, own: Array) -> None:
        _move(values, self.starts, self.offsets, own, True)

    def side(self, geometry: Geometry, charges: Array) -> "_ChargedPoints":
        chart = np.empty((self.offsets[-1], self.points.shape[1]))
        chart[: len(self.points)] = self.points
        proxy_points(*map(np.array, (self.lows, self.highs, self.orders)), chart[len(self.points) :])
        return _ChargedPoints(
            geometry.embedded(chart), np.array(self.offsets), np.array(charges), np.zeros(charges.shape)
        )


@compiled
def _move(values: Array, starts: Array, offsets: Array, own: Array, back: bool) -> None:
    for k in range(len(values)):
        for group in range(len(starts)):
            there, here = values[k, starts[group] :], own[k, offsets[group] : offsets[group + 1]]
            for i in range(len(here)):
                if back:
                    there[i] += here[i]
                else:
                    here[i] = there[i]


class _ChargedPoints(NamedTuple):
    points: Array
    offsets: Array
    charges: Array
    potentials: Array


@compiled
def _pack(tile: Operands, scales: Array, where: int, width: int, points: Array, index: Array, origin: Array) -> None:
    features, data = points.shape[1], tile.data
    for step in range(len(scales)):
        if tile.program[step, 0] == TERM:
            for f in range(features):
                centre, scale = origin[f], scales[step, f]
                for first in range(0, len(index), width):
                    own, target = (
                        index[first : first + width],
                        data[tile.program[step, where] + first * features + f * width :],
                    )
                    for i in range(len(own)):
                        target[i] = (points[own[i], f] - centre) * scale


@compiled
def _interact(
    tile: Operands, scales: Array, strip: Array, lines: tuple, one: _ChargedPoints, other: _ChargedPoints, pairs: Array
) -> None:
    """Each run of pairs has one first group. If ``u`` has lines, each tile serves both ways."""
    (v, kv, u, ktu), index, pair, taken = lines, np.empty(_SPAN, np.uint32), 0, 0
    own = np.empty(kv.shape[1], np.uint32)
    while pair < len(pairs):
        owner = pairs[pair, 0]
        start, rows = one.offsets[owner], one.offsets[owner + 1] - one.offsets[owner]
        origin, padded = one.points[start], -(-rows // STRIP_ROWS) * STRIP_ROWS
        for i in range(rows):
            own[i] = start + i
        _pack(tile, scales, X_AT, STRIP_ROWS, one.points, own[:rows], origin)
        kv[:, :padded] = 0
        for k in range(len(u)):
            for i in range(padded):
                u[k, i] = one.charges[k, start + i] if i < rows else 0.0
        while pair < len(pairs) and pairs[pair, 0] == owner:
            count = 0
            while count < _SPAN and pair < len(pairs) and pairs[pair, 0] == owner:
                first, stop = other.offsets[pairs[pair, 1]] + taken, other.offsets[pairs[pair, 1] + 1]
                size = min(stop - first, _SPAN - count)
                for i in range(size):
                    index[count + i] = first + i
                count += size
                pair, taken = (pair + 1, 0) if first + size == stop else (pair, taken + size)
            columns = -(-count // _LANES) * _LANES
            _pack(tile, scales, Z_AT, _LANES, other.points, index[:count], origin)
            for k in range(len(v)):
                for i in range(count):
                    v[k, i] = other.charges[k, index[i]]
                v[k, count:columns] = 0
            ktu[:, :columns] = 0
            sized = Operands(tile.program, tile.factors, tile.data, tile.spare, padded, columns, _SPAN)
            products(sized, strip, len(pairs) < 0, v, kv, u, ktu)
            for k in range(len(u)):
                for i in range(count):
                    if not start <= index[i] < start + rows:  # a group's tile with itself is made whole
                        other.potentials[k, index[i]] += ktu[k, i]
        for k in range(len(v)):
            for i in range(rows):
                one.potentials[k, start + i] += kv[k, i]


def interact(geometry: Geometry, one: _ChargedPoints, other: _ChargedPoints, pairs: Array) -> Array:
    """The potentials of ``one`` side from the charges of the ``other``, which may be the same."""
    steps, factors, scales = map(np.array, geometry.program)
    rows, count, features = -(-np.diff(one.offsets).max() // 64) * 64, len(other.charges), scales.shape[1]
    steps[:, loops.X_AT] = np.arange(len(steps)) * (rows + _SPAN) * features
    steps[:, loops.Z_AT] = steps[:, loops.X_AT] + rows * features
    spare = int(len(steps) * (rows + _SPAN) * features)
    tile = Operands(steps, factors, aligned(spare + len(steps) * STRIP_ROWS * _SPAN, np.float64), spare, 0, 0, _SPAN)
    back = count if one is other else 0
    shapes = (count, _SPAN), (count, rows), (back, rows), (back, _SPAN)
    lines = tuple(aligned(height * width, np.float64).reshape(height, width) for height, width in shapes)
    _interact(tile, scales, aligned(STRIP_ROWS * _SPAN, np.float64), lines, one, other, np.array(pairs))
    return one.potentials
