"""Chebyshev points that stand in for the points of a box, and the passes that carry values up and down a tree.

Values lie in *slots*: first one for each point, in the tree's order, and then one for each proxy.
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
#: Along one axis.
_MOST = 40


class ChebyshevGrids(NamedTuple):
    #: For each box: its points along three axes, its first slot or -1 if it has none, and the gap that they need.
    orders: Array
    first: Array
    needs: Array
    slots: int


def choose(tree: KDTree, digits: float, roughness: float) -> ChebyshevGrids:
    """As many along each axis as leave errors of about ``10 ** -digits`` of the kernel's largest value.

    Two things set that number: the kink where points meet, which lies one gap away, and the kernel's own width.
    The kink's share of the kernel falls as a power of the box's size, so the many small boxes need few proxies.
    """
    sides, counts, wanted = half_sides(tree), tree.stops - tree.starts, digits * math.log(10)
    size, gaussian = sides.max(axis=1, keepdims=True), roughness == np.inf
    with np.errstate(all="ignore"):
        orders = wanted / np.log((2 if gaussian else 2 * _APART) + 3 / sides)
        if not gaussian:
            kink = np.maximum(wanted + roughness * np.log(np.minimum(size, 1)), 0.45 * wanted)
            orders = np.fmax(orders, kink / np.arcsinh(_APART * size / sides))
        # Far from zero, a thin box holds few numbers that differ.
        distinct = 1 + np.sqrt((tree.highs - tree.lows) / np.spacing(np.maximum(-tree.lows, tree.highs)) / 8)
    padded, size = np.ones((len(sides), 3), np.int32), size[:, 0]
    padded[:, 3 - sides.shape[1] :] = np.clip(np.fmin(np.ceil(orders), distinct), 1, _MOST)
    own = padded.prod(axis=1, dtype=np.int64)
    own[(counts <= np.maximum(own, FEWEST)) | (size > WIDEST)] = 0
    needs = np.where((own > 0) & (size > gaussian), _APART * size, 0)
    needs[size > WIDEST] = np.inf
    ends = len(tree.points) + np.cumsum(own)
    return ChebyshevGrids(padded, np.where(own > 0, ends - own, -1), needs, int(ends[-1]))


@compiled
def _place(lows: Array, highs: Array, orders: Array, nodes: Array) -> None:
    """A box's nodes along each of three axes. With fewer dimensions, the first axes have one node."""
    missing = 3 - len(lows)
    nodes[:missing, 0] = 0
    for axis in range(len(lows)):
        order, low, high = orders[missing + axis], lows[axis] / 2, highs[axis] / 2
        for j in range(order):
            nodes[missing + axis, j] = (low + high) + (high - low) * math.cos(math.pi * (j + 0.5) / order)


@compiled
def proxy_points(lows: Array, highs: Array, orders: Array, out: Array) -> None:
    nodes, at, missing = np.empty((3, _MOST)), 0, 3 - lows.shape[1]
    for box in range(len(lows)):
        _place(lows[box], highs[box], orders[box], nodes)
        for i in range(orders[box, 0]):
            for j in range(orders[box, 1]):
                for k in range(orders[box, 2]):
                    point = nodes[0, i], nodes[1, j], nodes[2, k]
                    for axis in range(lows.shape[1]):
                        out[at, axis] = point[missing + axis]
                    at += 1


@compiled
def _lagrange(nodes: Array, axis: int, order: int, at: Array, count: int, out: Array) -> None:
    """``out[axis, j, i]``: the polynomial of node j at ``at[axis, i]``. It is exact for the nodes as rounded."""
    unit = 1 / (nodes[axis, 0] - nodes[axis, order - 1]) if order > 1 else 1.0
    x, running = at[axis], out[axis, _MOST]
    for direction in range(2):
        running[:count] = 1
        for step in range(order):
            j = order - 1 - step if direction else step
            line, node, weight = out[axis, j], nodes[axis, j], 1.0
            if direction == 0:
                for k in range(order):
                    weight *= (node - nodes[axis, k]) * unit if k != j else 1.0
                line[:count] = 1 / weight
            for i in range(count):
                line[i] *= running[i]
                running[i] *= (x[i] - node) * unit


@compiled
def _with_points(basis: Array, orders: Array, count: int, own: Array, points: Array, up: bool) -> None:
    shared, slot = basis[0, _MOST], 0
    for a in range(orders[0]):
        for b in range(orders[1]):
            first, second = basis[0, a], basis[1, b]
            for i in range(count):
                shared[i] = first[i] * second[i] * (points[i] if up else 1.0)
            for c in range(orders[2]):
                third, total = basis[2, c], own[slot]
                if up:
                    for i in range(count):
                        total += shared[i] * third[i]
                    own[slot] = total
                else:
                    for i in range(count):
                        points[i] += total * shared[i] * third[i]
                slot += 1


@compiled
def _with_child(basis: Array, orders: Array, theirs: Array, own: Array, child: Array, up: bool, work: Array) -> None:
    """One axis at a time. Each turn takes the first axis of the values, and puts the new one last."""
    old, new = (theirs, orders) if up else (orders, theirs)
    source, size = child if up else own, np.int64(old[0] * old[1] * old[2])
    for axis in range(3):
        rest, target = size // old[axis], work[axis % 2]
        size = rest * new[axis]
        target[:size] = 0
        for i in range(old[axis]):
            for j in range(new[axis]):
                factor = basis[axis, j, i] if up else basis[axis, i, j]
                for k in range(rest):
                    target[k * new[axis] + j] += factor * source[i * rest + k]
        source = target
    result = own if up else child
    for i in range(size):
        result[i] += source[i]


@compiled
def carry(tree: KDTree, proxies: ChebyshevGrids, values: Array, up: bool) -> None:
    """Up: add each point's charge to the proxies of its boxes. Down: add their potentials to the points.

    ``values`` has a line of slots for each right-hand side.
    """
    nodes, at, basis = np.empty((3, _MOST)), np.zeros((3, 128)), np.empty((3, _MOST + 1, 128))
    work, missing, boxes = np.empty((2, _MOST**3)), 3 - tree.points.shape[1], len(tree.starts)
    for step in range(boxes):
        box = boxes - 1 - step if up else step
        first, orders, left = proxies.first[box], proxies.orders[box], tree.children[box]
        if first < 0:
            continue
        _place(tree.lows[box], tree.highs[box], orders, nodes)
        for part in range(left if left else box, left + 2 if left else box + 1):
            if part != box and proxies.first[part] >= 0:
                theirs = proxies.orders[part]
                _place(tree.lows[part], tree.highs[part], theirs, at)
                for axis in range(3):
                    _lagrange(nodes, axis, orders[axis], at, theirs[axis], basis)
                for line in values:
                    _with_child(basis, orders, theirs, line[first:], line[proxies.first[part] :], up, work)
                continue
            for start in range(tree.starts[part], tree.stops[part], at.shape[1]):
                count = min(at.shape[1], tree.stops[part] - start)
                for axis in range(3):
                    for i in range(count if axis >= missing else 0):
                        at[axis, i] = tree.points[start + i, axis - missing]
                    _lagrange(nodes, axis, orders[axis], at, count, basis)
                for line in values:
                    _with_points(basis, orders, count, line[first:], line[start:], up)
