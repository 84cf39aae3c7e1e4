"""Chebyshev grids that stand in for the points of a box, and the upward and downward passes over a tree.

Some nodes of a grid are *proxies* for the box's points: polynomial interpolation moves charges from the points to them,
and potentials back. Terms of high degree along several axes at once add little, so they are left out, and with them
the nodes of the same numbers. That is interpolation on a lower set (Dyn and Floater, 2014). It works in Newton's basis,
with each axis's nodes in Leja's order, which keeps that basis stable.

Values lie in *slots*: first one for each point, in the tree's order, and then one for each proxy.
"""

import math
from typing import NamedTuple

import numpy as np

from krr_dask._space.kdtree import KDTree
from krr_dask._tiles.compiling import compiled, compiled_in_place
from krr_dask._types import Array

#: The most nodes along one axis.
MOST_NODES = 40


def _leja_nodes() -> Array:
    """Return a row for each order with its Chebyshev nodes on [-1, 1], each as far as can be from those before it."""
    table = np.zeros((MOST_NODES + 1, MOST_NODES))
    for order in range(1, MOST_NODES + 1):
        nodes = np.cos(np.pi * (np.arange(order) + 0.5) / order)
        distances = np.ones(order)
        chosen = order // 2
        for position in range(order):
            table[order, position] = nodes[chosen]
            distances *= np.abs(nodes - nodes[chosen])
            chosen = int(np.argmax(distances >= 0.999 * distances.max()))  # so that rounding breaks no tie
    return table


_NODES = _leja_nodes()


class ChebyshevGrids(NamedTuple):
    """The tensor-product grid of each box of a tree."""

    #: For each box: its nodes along three axes, how many of them are proxies, its first slot or -1 if it has no grid,
    #: and the gap that it needs.
    orders: Array
    sizes: Array
    first: Array
    needs: Array
    slots: int


@compiled_in_place
def _depth(orders: Array, a: int, b: int) -> int:
    """Return how many nodes along the third axis are proxies, at these numbers along the first two.

    Their numbers lie within an ellipsoid: it is the Euclidean degree that sets a term's size (Trefethen, 2017).
    """
    left = 1 - (a / orders[0]) ** 2 - (b / orders[1]) ** 2
    return math.ceil(orders[2] * math.sqrt(left) - 1e-6) if left > 1e-9 else 0


@compiled
def proxy_counts(orders: Array) -> Array:
    """Return the number of proxies in each grid."""
    counts = np.zeros(len(orders), np.int64)
    for box in range(len(orders)):
        for a in range(orders[box, 0]):
            for b in range(orders[box, 1]):
                counts[box] += _depth(orders[box], a, b)
    return counts


@compiled_in_place
def _chebyshev_nodes(lows: Array, highs: Array, orders: Array, nodes: Array) -> None:
    """Write a box's nodes along each of three axes. With fewer dimensions, the first axes have one node."""
    missing = 3 - len(lows)
    nodes[:missing, 0] = 0
    for axis in range(len(lows)):
        order = orders[missing + axis]
        low = lows[axis] / 2
        high = highs[axis] / 2
        for j in range(order):
            nodes[missing + axis, j] = (low + high) + (high - low) * _NODES[order, j]


@compiled
def proxy_points(lows: Array, highs: Array, orders: Array, out: Array) -> None:
    """Write the coordinates of the boxes' proxies into ``out``, one grid after another."""
    nodes = np.empty((3, MOST_NODES))
    at = 0
    missing = 3 - lows.shape[1]
    for box in range(len(lows)):
        _chebyshev_nodes(lows[box], highs[box], orders[box], nodes)
        for i in range(orders[box, 0]):
            for j in range(orders[box, 1]):
                for k in range(_depth(orders[box], i, j)):
                    point = nodes[0, i], nodes[1, j], nodes[2, k]
                    for axis in range(lows.shape[1]):
                        out[at, axis] = point[missing + axis]
                    at += 1


@compiled
def _newton(nodes: Array, axis: int, order: int, at: Array, count: int, out: Array) -> None:
    """Put the j-th of Newton's polynomials on these nodes, at ``at[axis, i]``, in ``out[axis, j, i]``."""
    own = nodes[axis, :order]
    unit = 4 / (own.max() - own.min()) if order > 1 else 1.0  # on a length of 4 they neither grow nor shrink
    x = at[axis]
    out[axis, 0, :count] = 1
    for j in range(1, order):
        before, line = out[axis, j - 1], out[axis, j]
        for i in range(count):
            line[i] = before[i] * ((x[i] - own[j - 1]) * unit)


@compiled
def _differences(nodes: Array, axis: int, order: int, basis: Array, out: Array) -> None:
    """Put the weight of node i in the j-th divided difference in ``out[axis, i, j]``. ``basis`` is scratch."""
    _newton(nodes, axis, order, nodes, order, basis)
    for i in range(order):
        out[axis, i, :i] = 0
        for j in range(i, order):
            rest = 1.0 if i == j else 0.0
            for k in range(i, j):
                rest -= out[axis, i, k] * basis[axis, k, j]
            out[axis, i, j] = rest / basis[axis, j, j]


@compiled_in_place
def _transfer_points(basis: Array, orders: Array, depths: Array, grid: Array, points: Array, up: bool) -> None:
    """Add the points' charges to a box's moments if ``up`` (P2M), and otherwise its polynomial to the points (L2P)."""
    shared = basis[0, MOST_NODES]
    count = len(points)
    for a in range(orders[0]):
        for b in range(orders[1]):
            first, second = basis[0, a], basis[1, b]
            line = grid[(a * orders[1] + b) * orders[2] :]
            for i in range(count if depths[a, b] else 0):
                shared[i] = first[i] * second[i] * (points[i] if up else 1.0)
            for c in range(depths[a, b]):
                third = basis[2, c]
                total = line[c]
                if up:
                    for i in range(count):
                        total += shared[i] * third[i]
                    line[c] = total
                else:
                    for i in range(count):
                        points[i] += total * shared[i] * third[i]


@compiled
def _transformed(matrices: Array, old: Array, new: Array, source: Array, transposed: bool, work: Array) -> Array:
    """Multiply a whole grid of the ``old`` orders by a matrix along each axis. The result is a view of ``work``.

    Each turn takes the first axis of the values, and puts the new one last.
    """
    size = np.int64(old[0] * old[1] * old[2])
    for axis in range(3):
        rest = size // old[axis]
        target = work[axis % 2]
        size = rest * new[axis]
        target[:size] = 0
        for i in range(old[axis]):
            for j in range(new[axis]):
                factor = matrices[axis, i, j] if transposed else matrices[axis, j, i]
                for k in range(rest if factor else 0):
                    target[k * new[axis] + j] += factor * source[i * rest + k]
        source = target
    return source[:size]


@compiled_in_place
def _fill_depths(orders: Array, depths: Array) -> None:
    for a in range(orders[0]):
        for b in range(orders[1]):
            depths[a, b] = _depth(orders, a, b)


@compiled_in_place
def _spread(orders: Array, depths: Array, proxies: Array, grid: Array) -> None:
    """Write the proxies' values into a whole grid, with zero at its other nodes."""
    slot = 0
    for a in range(orders[0]):
        for b in range(orders[1]):
            for c in range(orders[2]):
                grid[(a * orders[1] + b) * orders[2] + c] = proxies[slot + c] if c < depths[a, b] else 0.0
            slot += depths[a, b]


@compiled_in_place
def _collect(orders: Array, depths: Array, grid: Array, proxies: Array) -> None:
    """Add the values that a whole grid has at its proxies to theirs."""
    slot = 0
    for a in range(orders[0]):
        for b in range(orders[1]):
            for c in range(depths[a, b]):
                proxies[slot + c] += grid[(a * orders[1] + b) * orders[2] + c]
            slot += depths[a, b]


@compiled_in_place
def _truncate(orders: Array, depths: Array, grid: Array) -> None:
    """Set the terms of a whole grid that have no proxy to zero."""
    for a in range(orders[0]):
        for b in range(orders[1]):
            start = (a * orders[1] + b) * orders[2]
            grid[start + depths[a, b] : start + orders[2]] = 0


class _Scratch(NamedTuple):
    """What a pass holds of the box that it is at."""

    nodes: Array
    depths: Array
    #: For each line of values, a whole grid in Newton's basis: moments on the way up, coefficients on the way down.
    terms: Array
    #: The coordinates of some points or of a child's nodes, and Newton's polynomials there.
    at: Array
    basis: Array
    differences: Array
    child_depths: Array
    #: Three whole grids.
    work: Array


@compiled
def _transfer_proxies(grids: ChebyshevGrids, box: int, values: Array, up: bool, held: _Scratch) -> None:
    """Turn a box's moments into its proxies' charges if ``up``, and otherwise their potentials into coefficients."""
    orders = grids.orders[box]
    for axis in range(3):
        _differences(held.nodes, axis, orders[axis], held.basis, held.differences)
    for line in range(len(values)):
        terms = held.terms[line]
        proxies = values[line, grids.first[box] :]
        if up:
            _truncate(orders, held.depths, terms)
            charges = _transformed(held.differences, orders, orders, terms, not up, held.work)
            _collect(orders, held.depths, charges, proxies)
        else:
            _spread(orders, held.depths, proxies, terms)
            coefficients = _transformed(held.differences, orders, orders, terms, not up, held.work)
            for i in range(len(coefficients)):
                terms[i] = coefficients[i]
            _truncate(orders, held.depths, terms)


@compiled
def _transfer_child(orders: Array, child_orders: Array, values: Array, first: int, up: bool, held: _Scratch) -> None:
    """Add a child's charges to its parent's moments if ``up`` (M2M), and otherwise the reverse (L2L)."""
    _fill_depths(child_orders, held.child_depths)
    for axis in range(3):
        _newton(held.nodes, axis, orders[axis], held.at, child_orders[axis], held.basis)
    for line in range(len(values)):
        terms = held.terms[line]
        proxies = values[line, first:]
        if up:
            _spread(child_orders, held.child_depths, proxies, held.work[2])
            moments = _transformed(held.basis, child_orders, orders, held.work[2], not up, held.work)
            for i in range(len(moments)):
                terms[i] += moments[i]
        else:
            potentials = _transformed(held.basis, orders, child_orders, terms, not up, held.work)
            _collect(child_orders, held.child_depths, potentials, proxies)


@compiled
def _tree_pass(tree: KDTree, grids: ChebyshevGrids, values: Array, up: bool, held: _Scratch) -> None:
    """Visit the boxes from the leaves to the root if ``up``, and otherwise from the root to the leaves."""
    at = held.at
    missing = 3 - tree.points.shape[1]
    boxes = len(tree.starts)
    for step in range(boxes):
        box = boxes - 1 - step if up else step
        orders = grids.orders[box]
        left = tree.children[box]
        if grids.first[box] < 0:
            continue
        _chebyshev_nodes(tree.lows[box], tree.highs[box], orders, held.nodes)
        _fill_depths(orders, held.depths)
        if up:
            held.terms[:, : orders[0] * orders[1] * orders[2]] = 0
        else:
            _transfer_proxies(grids, box, values, up, held)
        for part in range(left if left else box, left + 2 if left else box + 1):
            if part != box and grids.first[part] >= 0:
                _chebyshev_nodes(tree.lows[part], tree.highs[part], grids.orders[part], at)
                _transfer_child(orders, grids.orders[part], values, grids.first[part], up, held)
                continue
            for start in range(tree.starts[part], tree.stops[part], at.shape[1]):
                count = min(at.shape[1], tree.stops[part] - start)
                for axis in range(3):
                    for i in range(count if axis >= missing else 0):
                        at[axis, i] = tree.points[start + i, axis - missing]
                    _newton(held.nodes, axis, orders[axis], at, count, held.basis)
                for line in range(len(values)):
                    points = values[line, start : start + count]
                    _transfer_points(held.basis, orders, held.depths, held.terms[line], points, up)
        if up:
            _transfer_proxies(grids, box, values, up, held)


def _scratch(grids: ChebyshevGrids, lines: int) -> _Scratch:
    whole = int(grids.orders[grids.first >= 0].max(axis=0, initial=1).prod())
    return _Scratch(
        nodes=np.empty((3, MOST_NODES)),
        depths=np.empty((MOST_NODES, MOST_NODES), np.int64),
        terms=np.empty((lines, whole)),
        at=np.zeros((3, 128)),
        basis=np.empty((3, MOST_NODES + 1, 128)),
        differences=np.empty((3, MOST_NODES, MOST_NODES)),
        child_depths=np.empty((MOST_NODES, MOST_NODES), np.int64),
        work=np.empty((3, whole)),
    )


def upward_pass(tree: KDTree, grids: ChebyshevGrids, charges: Array) -> None:
    """Add each point's charge to the proxies of its boxes. ``charges`` has a line of slots for each right-hand side."""
    _tree_pass(tree, grids, charges, True, _scratch(grids, len(charges)))


def downward_pass(tree: KDTree, grids: ChebyshevGrids, potentials: Array) -> None:
    """Add the proxies' potentials to the points in their boxes. ``potentials`` has the layout of the charges."""
    _tree_pass(tree, grids, potentials, False, _scratch(grids, len(potentials)))
