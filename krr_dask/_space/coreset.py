"""A few points that stand for all the data, as seen from a place: near ones themselves, and far boxes by one each."""

from typing import NamedTuple

import numpy as np

from krr_dask._space import kdtree
from krr_dask._tiles.compiling import compiled
from krr_dask._types import Array

#: A box is opened by its size over this power of its distance. Above one, near boxes go first at equal angles.
_NEARNESS = 1.3


class WeightedTree(NamedTuple):
    tree: kdtree.KDTree
    #: Of each point, in the tree's order.
    weights: Array
    #: Of each box: its weight, and the point nearest its centre of weight.
    totals: Array
    middles: Array


@compiled
def _summarise(summary: WeightedTree) -> None:
    tree, centre = summary.tree, np.empty(summary.tree.points.shape[1])
    for box in range(len(tree.starts)):
        centre[:], total, best = 0, 0.0, np.inf
        for i in range(tree.starts[box], tree.stops[box]):
            total += summary.weights[i]
            for axis in range(len(centre)):
                centre[axis] += summary.weights[i] * tree.points[i, axis]
        summary.totals[box], summary.middles[box] = total, tree.starts[box]
        for i in range(tree.starts[box], tree.stops[box]):
            distance = 0.0
            for axis in range(len(centre)):
                distance += (tree.points[i, axis] - centre[axis] / total) ** 2
            if distance < best:
                best, summary.middles[box] = distance, i


def summarised(points: Array, weights: Array) -> WeightedTree:
    """The weights are above zero. Reorders ``points``."""
    tree = kdtree.build(points, np.ones(points.shape[1]), 2)
    summary = WeightedTree(tree, weights[tree.order], np.empty(len(tree.starts)), np.empty(len(tree.starts), np.int32))
    _summarise(summary)
    return summary


@compiled
def _surround(summary: WeightedTree, places: Array, index: Array, weights: Array, opened: Array) -> None:
    tree, held, urgency = summary.tree, np.empty(index.shape[1], np.int64), np.empty(index.shape[1])
    for row in range(len(places)):
        x, count = places[row], 1
        held[0], urgency[0] = 0, tree.stops[0] - 1.0
        index[row], weights[row], weights[row, 0] = summary.middles[0], 0.0, summary.totals[0]
        while count < len(held):
            at, most = 0, 0.0
            for slot in range(count):
                if urgency[slot] > most:
                    at, most = slot, urgency[slot]
            if most == 0:
                break
            box = held[at]
            for side in range(2):
                slot, child, point = count if side else at, tree.children[box] + side, tree.starts[box] + side
                if tree.children[box] == 0:
                    index[row, slot], weights[row, slot], urgency[slot] = point, summary.weights[point], 0.0
                    continue
                size, gap = 0.0, 0.0
                for axis in range(len(x)):
                    size += (tree.highs[child, axis] - tree.lows[child, axis]) ** 2
                    gap += max(0.0, tree.lows[child, axis] - x[axis], x[axis] - tree.highs[child, axis]) ** 2
                held[slot], urgency[slot] = child, size / (gap + 0.05 * size) ** _NEARNESS if size else 0.0
                index[row, slot], weights[row, slot] = summary.middles[child], summary.totals[child]
            count += 1
            if len(opened):
                opened[box] = True


def around_each(summary: WeightedTree, places: Array, count: int, opened: Array | None = None) -> tuple[Array, Array]:
    """For each place, points by their position in the tree, and the weight that each stands for: zero for a vacancy."""
    index, weights = np.empty((len(places), count), np.int32), np.empty((len(places), count))
    _surround(summary, np.array(places, order="C"), index, weights, np.zeros(0, bool) if opened is None else opened)
    return index, weights


def around_all(summary: WeightedTree, places: Array, count: int) -> tuple[Array, Array]:
    """One set that is as fine near every place as its own would be."""
    tree, opened = summary.tree, np.zeros(len(summary.totals), bool)
    around_each(summary, places, count, opened)
    inner, pairs = tree.children[opened & (tree.children > 0)], tree.starts[opened & (tree.children == 0)]
    whole, single = np.concatenate([[0], inner, inner + 1]), np.concatenate([pairs, pairs + 1])
    whole = whole[~opened[whole]]
    return np.append(summary.middles[whole], single), np.append(summary.totals[whole], summary.weights[single])
