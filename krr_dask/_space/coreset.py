"""A weighted coreset of the data as seen from a place: the near points themselves, and one for each far box.

Boxes of a k-d tree are opened by their size over their distance, as in a Barnes-Hut tree code.
"""

from typing import NamedTuple

import numpy as np

from krr_dask._space import kdtree
from krr_dask._tiles.compiling import compiled
from krr_dask._types import Array

#: A box is opened by its size over this power of its distance. Above one, near boxes go first at equal angles.
_NEARNESS = 1.3


class WeightedTree(NamedTuple):
    """A k-d tree of weighted points, with one point that represents each box."""

    tree: kdtree.KDTree
    #: The weight of each point, in the tree's order.
    weights: Array
    #: Each box's total weight, and the point nearest its centre of weight.
    totals: Array
    representatives: Array


@compiled
def _choose_representatives(weighted: WeightedTree) -> None:
    tree = weighted.tree
    centre = np.empty(weighted.tree.points.shape[1])
    for box in range(len(tree.starts)):
        centre[:] = 0
        total = 0.0
        best = np.inf
        for i in range(tree.starts[box], tree.stops[box]):
            total += weighted.weights[i]
            for axis in range(len(centre)):
                centre[axis] += weighted.weights[i] * tree.points[i, axis]
        weighted.totals[box] = total
        weighted.representatives[box] = tree.starts[box]
        for i in range(tree.starts[box], tree.stops[box]):
            distance = 0.0
            for axis in range(len(centre)):
                distance += (tree.points[i, axis] - centre[axis] / total) ** 2
            if distance < best:
                best, weighted.representatives[box] = distance, i


def summarised(points: Array, weights: Array) -> WeightedTree:
    """Build the tree of some points, which it reorders in place. Their weights must be above zero."""
    tree = kdtree.build(points, np.ones(points.shape[1]), 2)
    weighted = WeightedTree(tree, weights[tree.order], np.empty(len(tree.starts)), np.empty(len(tree.starts), np.int32))
    _choose_representatives(weighted)
    return weighted


@compiled
def _open_boxes(weighted: WeightedTree, places: Array, index: Array, weights: Array, opened: Array) -> None:
    """For each place, start from the root and split the box of highest priority until all slots are full."""
    tree = weighted.tree
    held = np.empty(index.shape[1], np.int64)
    priority = np.empty(index.shape[1])
    for row in range(len(places)):
        x = places[row]
        count = 1
        held[0] = 0
        priority[0] = tree.stops[0] - 1.0
        index[row] = weighted.representatives[0]
        weights[row] = 0.0
        weights[row, 0] = weighted.totals[0]
        while count < len(held):
            at, most = 0, 0.0
            for slot in range(count):
                if priority[slot] > most:
                    at = slot
                    most = priority[slot]
            if most == 0:
                break
            box = held[at]
            for side in range(2):
                slot = count if side else at
                child = tree.children[box] + side
                point = tree.starts[box] + side
                if tree.children[box] == 0:
                    index[row, slot], weights[row, slot], priority[slot] = point, weighted.weights[point], 0.0
                    continue
                size, gap = 0.0, 0.0
                for axis in range(len(x)):
                    size += (tree.highs[child, axis] - tree.lows[child, axis]) ** 2
                    gap += max(0.0, tree.lows[child, axis] - x[axis], x[axis] - tree.highs[child, axis]) ** 2
                held[slot] = child
                priority[slot] = size / (gap + 0.05 * size) ** _NEARNESS if size else 0.0
                index[row, slot], weights[row, slot] = weighted.representatives[child], weighted.totals[child]
            count += 1
            if len(opened):
                opened[box] = True


def around_each(weighted: WeightedTree, places: Array, count: int, opened: Array | None = None) -> tuple[Array, Array]:
    """Return each place's coreset: positions in the tree, and the weight that each stands for, or zero if vacant."""
    index = np.empty((len(places), count), np.int32)
    weights = np.empty((len(places), count))
    _open_boxes(weighted, np.array(places, order="C"), index, weights, np.zeros(0, bool) if opened is None else opened)
    return index, weights


def around_all(weighted: WeightedTree, places: Array, count: int) -> tuple[Array, Array]:
    """Return one coreset that is as fine near every place as that place's own would be."""
    tree = weighted.tree
    opened = np.zeros(len(weighted.totals), bool)
    around_each(weighted, places, count, opened)
    inner = tree.children[opened & (tree.children > 0)]
    leaf_starts = tree.starts[opened & (tree.children == 0)]
    whole = np.concatenate([[0], inner, inner + 1])
    single = np.concatenate([leaf_starts, leaf_starts + 1])
    whole = whole[~opened[whole]]
    return np.append(weighted.representatives[whole], single), np.append(
        weighted.totals[whole], weighted.weights[single]
    )
