"""An approximate maximin order of points, and each point's nearest neighbours among those before it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from krr_dask._space import kdtree
from krr_dask._tiles.base import spans
from krr_dask._tiles.compiling import compiled
from krr_dask._types import Array

#: Runs a function on each tuple of arguments, in threads of this process.
Map = Callable[..., list[Any]]
#: Rows in one task.
TASK_ROWS = 8192
#: In many dimensions a search would visit most points. It settles for the best of this many for each that it wants.
_MOST_VISITS = 100
#: One round of sorting leaves holes among the early points. More than this many gain nothing.
_ROUNDS = 3


@compiled
def _search(tree: kdtree.KDTree, ranks: Array, earliest: Array, places: Array, out: Array) -> None:
    """Write the ranks of each place's nearest earlier points into ``out``, by a depth-first search of the tree."""
    points = tree.points
    wanted = out.shape[1]
    distances = np.empty(out.shape[1])
    stack = np.empty(4096, np.int64)
    gaps = np.empty(4096)
    for row in range(len(places)):
        x, rank = points[places[row]], ranks[places[row]]
        found = out[row]
        visits = 0
        top = 1
        found[:] = rank
        distances[:] = np.inf
        stack[0] = 0
        gaps[0] = 0.0
        while top and visits < _MOST_VISITS * wanted:
            top -= 1
            box = stack[top]
            if gaps[top] >= distances[-1]:
                continue
            left = tree.children[box]
            below = top
            for i in range(tree.starts[box], tree.stops[box] if left == 0 else 0):
                if ranks[i] >= rank:
                    continue
                distance = 0.0
                at = wanted - 1
                visits += 1
                for axis in range(len(x)):
                    distance += (points[i, axis] - x[axis]) ** 2
                if distance < distances[at]:
                    while at and distances[at - 1] > distance:
                        distances[at], found[at] = distances[at - 1], found[at - 1]
                        at -= 1
                    distances[at], found[at] = distance, ranks[i]
            for child in range(left, left + 2 if left and top < len(stack) - 2 else 0):
                if earliest[child] < rank:
                    stack[top], gaps[top] = child, 0.0
                    for axis in range(len(x)):
                        gaps[top] += max(0.0, tree.lows[child, axis] - x[axis], x[axis] - tree.highs[child, axis]) ** 2
                    top += 1
            if top == below + 2 and gaps[below] < gaps[below + 1]:
                stack[below], stack[below + 1] = stack[below + 1], stack[below]
                gaps[below], gaps[below + 1] = gaps[below + 1], gaps[below]


def _in_steps(values: Array) -> Array:
    """Return positions from the largest value down, in small steps. Within a step they keep the tree's order.

    So rows that follow each other have their neighbours near each other in memory.
    """
    steps = np.floor(-4 * np.log2(np.clip(values, 1e-300, 1e300))).astype(np.int16)
    return np.argsort(steps, kind="stable").astype(np.int32)


def _nearest(tree: kdtree.KDTree, places: Array, count: int, run: Map) -> Array:
    """Return the ranks of each point's ``count`` nearest earlier points. ``places`` lists the points by rank."""
    size = len(places)
    ranks = np.empty(size, np.int32)
    found = np.empty((size, count), np.int32)
    ranks[places] = np.arange(size)
    earliest = kdtree.least_in_boxes(tree, ranks)
    run(_search, ((tree, ranks, earliest, places[rows], found[rows]) for rows in spans(size, TASK_ROWS)))
    return found


def _tree_of(points: Array) -> kdtree.KDTree:
    return kdtree.build(points, np.ones(points.shape[1]), 16)


def _squared_gaps(tree: kdtree.KDTree, run: Map) -> Array:
    """Return each point's squared distance from those before it, in the tree's order; in many dimensions, noise.

    The order is random at first. It is then sorted by those distances, again and again. That nears the maximin order,
    and on clustered rows saves most of CG's steps.
    """
    points = tree.points
    gaps = np.random.default_rng(0).random(len(points))
    for _ in range(_ROUNDS if points.shape[1] <= 4 else 0):
        places = _in_steps(gaps)
        gaps = np.zeros(len(points))
        nearest = places[_nearest(tree, places, 1, run)[:, 0]]
        for axis in points.T:
            gaps[places] += (axis[places] - axis[nearest]) ** 2
        gaps[places[0]] = np.inf
    return gaps


def earlier_neighbors(points: Array, count: int, run: Map) -> tuple[Array, Array]:
    """Return the order, and in that order the ranks of each point's neighbours. Its own rank fills any vacancy.

    It reorders ``points``.
    """
    tree = _tree_of(points)
    places = _in_steps(_squared_gaps(tree, run))
    return tree.order[places], _nearest(tree, places, count, run)


def maximin_gaps(points: Array, run: Map) -> Array:
    """Return each point's distance from those before it in the approximate maximin order; for the first, infinity."""
    tree = _tree_of(points.copy())
    gaps = np.empty(len(points))
    gaps[tree.order] = np.sqrt(_squared_gaps(tree, run))
    return gaps


def neighbors_by_gaps(points: Array, gaps: Array, count: int, run: Map) -> tuple[Array, Array]:
    """Return what ``earlier_neighbors`` does, for the order of falling gaps. Points of like gaps keep their order."""
    order = _in_steps(gaps**2)
    tree = _tree_of(points[order])
    return order, _nearest(tree, np.argsort(tree.order).astype(np.int32), count, run)
