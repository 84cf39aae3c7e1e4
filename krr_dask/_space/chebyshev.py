"""Chebyshev grids that stand in for the points of a box, and the upward and downward passes over a tree.

The nodes of a grid are *proxies* for the box's points: polynomial interpolation moves charges from the points to them,
and potentials back. Values lie in *slots*: first one for each point, in the tree's order, and then one for each proxy.
"""

import math
from typing import NamedTuple

import numpy as np

from krr_dask._space.kdtree import WIDEST, KDTree, half_sides
from krr_dask._tiles.compiling import compiled
from krr_dask._types import Array

#: Proxies serve across a gap of this many of their box's longest half sides.
_APART = 1.9
#: A box of so few points is not worth splitting or replacing.
FEWEST = 40
#: The most nodes along one axis.
_MOST_NODES = 40


class ChebyshevGrids(NamedTuple):
    """The tensor-product grid of each box of a tree."""

    #: For each box: its nodes along three axes, its first slot or -1 if it has no grid, and the gap that it needs.
    orders: Array
    first: Array
    needs: Array
    slots: int


def choose(tree: KDTree, digits: float, roughness: float) -> ChebyshevGrids:
    """Choose grids that leave errors of about ``10 ** -digits`` of the kernel's largest value.

    Two things set their order: the kink where points meet, which lies one gap away, and the kernel's width.
    The kink's share of the kernel falls as a power of the box's size, so the many small boxes need few proxies.
    """
    sides = half_sides(tree)
    counts = tree.stops - tree.starts
    wanted = digits * math.log(10)
    size = sides.max(axis=1, keepdims=True)
    gaussian = roughness == np.inf
    with np.errstate(all="ignore"):
        orders = wanted / np.log((2 if gaussian else 2 * _APART) + 3 / sides)
        if not gaussian:
            kink = np.maximum(wanted + roughness * np.log(np.minimum(size, 1)), 0.45 * wanted)
            orders = np.fmax(orders, kink / np.arcsinh(_APART * size / sides))
        # Far from zero, a thin box holds few numbers that differ.
        distinct = 1 + np.sqrt((tree.highs - tree.lows) / np.spacing(np.maximum(-tree.lows, tree.highs)) / 8)
    padded = np.ones((len(sides), 3), np.int32)
    size = size[:, 0]
    padded[:, 3 - sides.shape[1] :] = np.clip(np.fmin(np.ceil(orders), distinct), 1, _MOST_NODES)
    nodes = padded.prod(axis=1, dtype=np.int64)
    nodes[(counts <= np.maximum(nodes, FEWEST)) | (size > WIDEST)] = 0
    needs_gap_above = 1 if gaussian else 0  # a Gaussian has no kink, so a small box needs no gap at all
    needs = np.where((nodes > 0) & (size > needs_gap_above), _APART * size, 0)
    needs[size > WIDEST] = np.inf
    ends = len(tree.points) + np.cumsum(nodes)
    return ChebyshevGrids(padded, np.where(nodes > 0, ends - nodes, -1), needs, int(ends[-1]))


@compiled
def _chebyshev_nodes(lows: Array, highs: Array, orders: Array, nodes: Array) -> None:
    """Write a box's nodes along each of three axes. With fewer dimensions, the first axes have one node."""
    missing = 3 - len(lows)
    nodes[:missing, 0] = 0
    for axis in range(len(lows)):
        order = orders[missing + axis]
        low = lows[axis] / 2
        high = highs[axis] / 2
        for j in range(order):
            nodes[missing + axis, j] = (low + high) + (high - low) * math.cos(math.pi * (j + 0.5) / order)


@compiled
def proxy_points(lows: Array, highs: Array, orders: Array, out: Array) -> None:
    """Write the coordinates of the boxes' proxies into ``out``, one grid after another."""
    nodes = np.empty((3, _MOST_NODES))
    at = 0
    missing = 3 - lows.shape[1]
    for box in range(len(lows)):
        _chebyshev_nodes(lows[box], highs[box], orders[box], nodes)
        for i in range(orders[box, 0]):
            for j in range(orders[box, 1]):
                for k in range(orders[box, 2]):
                    point = nodes[0, i], nodes[1, j], nodes[2, k]
                    for axis in range(lows.shape[1]):
                        out[at, axis] = point[missing + axis]
                    at += 1


@compiled
def _lagrange(nodes: Array, axis: int, order: int, at: Array, count: int, out: Array) -> None:
    """Put node j's Lagrange polynomial at ``at[axis, i]`` in ``out[axis, j, i]``, exact for the rounded nodes."""
    unit = 1 / (nodes[axis, 0] - nodes[axis, order - 1]) if order > 1 else 1.0
    x = at[axis]
    running = out[axis, _MOST_NODES]
    for direction in range(2):
        running[:count] = 1
        for step in range(order):
            j = order - 1 - step if direction else step
            line = out[axis, j]
            node = nodes[axis, j]
            weight = 1.0
            if direction == 0:
                for k in range(order):
                    weight *= (node - nodes[axis, k]) * unit if k != j else 1.0
                line[:count] = 1 / weight
            for i in range(count):
                line[i] *= running[i]
                running[i] *= (x[i] - node) * unit


@compiled
def _transfer_points(basis: Array, orders: Array, count: int, grid: Array, points: Array, up: bool) -> None:
    """Add the points' charges to a grid if ``up`` (P2M), and otherwise the grid's potentials to the points (L2P)."""
    shared = basis[0, _MOST_NODES]
    slot = 0
    for a in range(orders[0]):
        for b in range(orders[1]):
            first, second = basis[0, a], basis[1, b]
            for i in range(count):
                shared[i] = first[i] * second[i] * (points[i] if up else 1.0)
            for c in range(orders[2]):
                third = basis[2, c]
                total = grid[slot]
                if up:
                    for i in range(count):
                        total += shared[i] * third[i]
                    grid[slot] = total
                else:
                    for i in range(count):
                        points[i] += total * shared[i] * third[i]
                slot += 1


@compiled
def _transfer_child(
    basis: Array, orders: Array, child_orders: Array, parent: Array, child: Array, up: bool, work: Array
) -> None:
    """Add a child's charges to its parent's grid if ``up`` (M2M), and otherwise the parent's potentials to it (L2L).

    It works on one axis at a time. Each turn takes the first axis of the values, and puts the new one last.
    """
    old, new = (child_orders, orders) if up else (orders, child_orders)
    source = child if up else parent
    size = np.int64(old[0] * old[1] * old[2])
    for axis in range(3):
        rest = size // old[axis]
        target = work[axis % 2]
        size = rest * new[axis]
        target[:size] = 0
        for i in range(old[axis]):
            for j in range(new[axis]):
                factor = basis[axis, j, i] if up else basis[axis, i, j]
                for k in range(rest):
                    target[k * new[axis] + j] += factor * source[i * rest + k]
        source = target
    result = parent if up else child
    for i in range(size):
        result[i] += source[i]


@compiled
def _tree_pass(tree: KDTree, grids: ChebyshevGrids, values: Array, up: bool) -> None:
    """Visit the boxes from the leaves to the root if ``up``, and otherwise from the root to the leaves."""
    nodes = np.empty((3, _MOST_NODES))
    at = np.zeros((3, 128))
    basis = np.empty((3, _MOST_NODES + 1, 128))
    work = np.empty((2, _MOST_NODES**3))
    missing = 3 - tree.points.shape[1]
    boxes = len(tree.starts)
    for step in range(boxes):
        box = boxes - 1 - step if up else step
        first = grids.first[box]
        orders = grids.orders[box]
        left = tree.children[box]
        if first < 0:
            continue
        _chebyshev_nodes(tree.lows[box], tree.highs[box], orders, nodes)
        for part in range(left if left else box, left + 2 if left else box + 1):
            if part != box and grids.first[part] >= 0:
                child_orders = grids.orders[part]
                _chebyshev_nodes(tree.lows[part], tree.highs[part], child_orders, at)
                for axis in range(3):
                    _lagrange(nodes, axis, orders[axis], at, child_orders[axis], basis)
                for line in values:
                    _transfer_child(basis, orders, child_orders, line[first:], line[grids.first[part] :], up, work)
                continue
            for start in range(tree.starts[part], tree.stops[part], at.shape[1]):
                count = min(at.shape[1], tree.stops[part] - start)
                for axis in range(3):
                    for i in range(count if axis >= missing else 0):
                        at[axis, i] = tree.points[start + i, axis - missing]
                    _lagrange(nodes, axis, orders[axis], at, count, basis)
                for line in values:
                    _transfer_points(basis, orders, count, line[first:], line[start:], up)


def upward_pass(tree: KDTree, grids: ChebyshevGrids, charges: Array) -> None:
    """Add each point's charge to the proxies of its boxes. ``charges`` has a line of slots for each right-hand side."""
    _tree_pass(tree, grids, charges, True)


def downward_pass(tree: KDTree, grids: ChebyshevGrids, potentials: Array) -> None:
    """Add the proxies' potentials to the points in their boxes. ``potentials`` has the layout of the charges."""
    _tree_pass(tree, grids, potentials, False)
