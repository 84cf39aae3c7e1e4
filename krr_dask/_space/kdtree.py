"""A k-d tree: nested boxes around points, each split at the middle of its longest side."""

import math
from typing import NamedTuple

import numpy as np

from krr_dask._tiles.compiling import compiled, compiled_in_place
from krr_dask._types import Array

#: On the globe, a box is close to flat only up to this span of longitude.
_FLAT_RADIANS = math.pi / 4
#: Differences from one point of a box lose as many digits as its size has, so no leaf is larger.
WIDEST = 1e4


class KDTree(NamedTuple):
    """A tree as flat arrays, which compiled loops can read. Box 0 is the root."""

    #: The points in the tree's order, and the position that each was given at.
    points: Array
    order: Array
    #: Each box holds the run of points from its start to its stop.
    starts: Array
    stops: Array
    #: The first of each box's two children, which come after it; zero for a leaf.
    children: Array
    #: The corners of each box.
    lows: Array
    highs: Array
    #: What distances along each axis are multiplied by, and whether the first two are longitude and latitude.
    units: Array
    spherical: bool


@compiled_in_place
def _half_side(tree: KDTree, box: int, axis: int) -> float:
    half = (tree.highs[box, axis] / 2 - tree.lows[box, axis] / 2) * tree.units[axis]
    if not (tree.spherical and axis == 0):
        return half
    if tree.highs[box, 0] - tree.lows[box, 0] > _FLAT_RADIANS:
        return np.inf
    return half * math.cos(min(max(0.0, tree.lows[box, 1]), tree.highs[box, 1]))


@compiled
def half_sides(tree: KDTree) -> Array:
    """Return half the length of each box's sides, in the tree's ``units``."""
    sides = np.empty(tree.lows.shape)
    for box in range(len(sides)):
        for axis in range(len(tree.units)):
            sides[box, axis] = _half_side(tree, box, axis)
    return sides


@compiled_in_place
def _fit_box(tree: KDTree, box: int) -> None:
    """Set a box's corners to the bounding box of its points."""
    points = tree.points
    for axis in range(points.shape[1]):
        low = high = points[tree.starts[box], axis]
        for i in range(tree.starts[box], tree.stops[box]):
            low, high = min(low, points[i, axis]), max(high, points[i, axis])
        tree.lows[box, axis], tree.highs[box, axis] = low, high


@compiled_in_place
def _partition(tree: KDTree, box: int, axis: int) -> int:
    """Put the points of the box's lower half first, and return where the others start."""
    points = tree.points
    order = tree.order
    low, high = tree.lows[box, axis], tree.highs[box, axis]
    middle = low / 2 + high / 2
    i = tree.starts[box] + 0
    j = tree.stops[box] - 1
    middle = middle if low <= middle < high else low
    while True:
        while points[i, axis] <= middle:
            i += 1
        while points[j, axis] > middle:
            j -= 1
        if i > j:
            return i
        order[i], order[j] = order[j], order[i]
        for k in range(points.shape[1]):
            points[i, k], points[j, k] = points[j, k], points[i, k]


@compiled_in_place
def _grow(tree: KDTree, leaf: int, done: int, count: int) -> tuple[int, int]:
    """Split the boxes from ``done`` on while the arrays have room. Return how many are done, and how many exist."""
    while done < count <= len(tree.starts) - 2:
        _fit_box(tree, done)
        start = tree.starts[done]
        stop = tree.stops[done]
        longest = 0
        size = 0.0
        for axis in range(tree.points.shape[1]):
            if _half_side(tree, done, axis) > size:
                longest = axis
                size = _half_side(tree, done, axis)
        if stop - start > leaf or size > WIDEST:
            middle = _partition(tree, done, longest) if size > 0 else start + (stop - start) // 2
            tree.children[done] = count
            tree.starts[count], tree.stops[count] = start, middle
            tree.starts[count + 1], tree.stops[count + 1] = middle, stop
            count += 2
        done += 1
    return done, count


def _resized(tree: KDTree, size: int) -> KDTree:
    arrays = {}
    for name in ("starts", "stops", "children", "lows", "highs"):
        old = getattr(tree, name)
        arrays[name] = np.zeros((size, *old.shape[1:]), old.dtype)
        arrays[name][: len(old)] = old[:size]
    return tree._replace(**arrays)  # type: ignore[arg-type]


def build(points: Array, units: Array, leaf: int, spherical: bool = False) -> KDTree:
    """Build a tree with at most ``leaf`` points in a leaf. ``points`` must not be empty, and is reordered in place."""
    count = len(points)
    corner = np.zeros((1, points.shape[1]))
    starts, stops, children = (np.array([value], np.int32) for value in (0, count, 0))
    order = np.arange(count, dtype=np.int32)
    tree = KDTree(points, order, starts, stops, children, corner, corner, np.array(units), spherical)
    done = 0
    boxes = 1
    size = 3 * count // leaf + 8
    while done < boxes:
        tree = _resized(tree, size)
        size += size // 2
        done, boxes = _grow(tree, leaf, done, boxes)
    return _resized(tree, boxes)


@compiled_in_place
def _box_distance(one: KDTree, a: int, other: KDTree, b: int) -> float:
    """Return a lower bound on the distance between any point of box a and any point of box b."""
    total = 0.0
    from_meridian = 0.0
    for axis in range(one.lows.shape[1]):
        low, high = one.lows[a, axis], one.highs[a, axis]
        their_low, their_high = other.lows[b, axis], other.highs[b, axis]
        apart = max(0.0, low - their_high, their_low - high)
        if one.spherical and axis == 1:
            apart = 2 * math.sin(apart / 2)
        elif one.spherical and axis == 0:
            apart = max(0.0, min(apart, 2 * math.pi - max(high, their_high) + min(low, their_low)))
            latitude = max(-one.lows[a, 1], one.highs[a, 1])
            their_latitude = max(-other.lows[b, 1], other.highs[b, 1])
            least = math.cos(latitude) * math.cos(their_latitude)
            # Where one box reaches a pole, the other is still this far from the plane of its nearest meridian.
            from_meridian = math.cos(min(latitude, their_latitude)) * math.sin(min(apart, math.pi / 2))
            from_meridian *= min(one.units[0], one.units[1])
            apart = 2 * math.sin(apart / 2) * math.sqrt(max(least, 0.0))
        total += (apart * one.units[axis]) ** 2
    return max(math.sqrt(total), from_meridian)


def of_boxes(like: KDTree, lows: Array, highs: Array) -> KDTree:
    """Return boxes with these corners as leaves without points, in the space of another tree."""
    zeros = np.zeros(len(lows), np.int32)
    return like._replace(starts=zeros, stops=zeros, children=zeros, lows=np.array(lows), highs=np.array(highs))


@compiled
def reaching(tree: KDTree, radii: Array, box_radii: Array, boxes: KDTree, target: int) -> tuple[Array, Array]:
    """Return the points that lie nearer than their radii to one of the ``boxes``, and their distances from it.

    Points go by their positions in the tree's order, and ``box_radii`` has the largest radius in each of its boxes.
    """
    points = KDTree(
        tree.points,
        tree.order,
        tree.starts,
        tree.stops,
        tree.children,
        tree.points,
        tree.points,
        tree.units,
        tree.spherical,
    )
    found = np.empty(len(radii), np.int64)
    distances = np.empty(len(radii))
    count = 0
    stack = [0]
    while stack:
        box = stack.pop()
        if _box_distance(tree, box, boxes, target) >= box_radii[box]:
            continue
        left = tree.children[box] + 0
        if left:
            stack.append(left + 1)
            stack.append(left)
            continue
        for point in range(tree.starts[box], tree.stops[box]):
            distances[count] = _box_distance(points, point, boxes, target)
            found[count] = point
            count += distances[count] < radii[point]
    return found[:count].copy(), distances[:count].copy()


@compiled
def least_in_boxes(tree: KDTree, values: Array) -> Array:
    """Return the least of each box's values, given one for each point in the tree's order."""
    least = np.empty(len(tree.starts), values.dtype)
    for box in range(len(least) - 1, -1, -1):
        left = tree.children[box]
        least[box] = min(least[left], least[left + 1]) if left else values[tree.starts[box] : tree.stops[box]].min()
    return least


@compiled
def box_pairs(one: KDTree, needs: Array, other: KDTree, their_needs: Array, same: bool, reach: float) -> Array:
    """Return pairs of boxes that hold each pair of points within ``reach`` once, by a dual tree traversal.

    If the two trees are the ``same``, a pair is given in one order only. A box is well separated from its partner if
    the gap between them is as large as it ``needs``; any other box is split until it is a leaf. Each box is given as
    twice its number, plus one if it is well separated.
    """
    pairs = np.empty((1024, 2), np.int32)
    count = 0
    stack = [(0, 0)]
    while stack:
        a, b = stack.pop()
        gap = _box_distance(one, a, other, b)
        if gap > reach:
            continue
        left, right = one.children[a] + 0, other.children[b] + 0
        splits, they_split = left > 0 and needs[a] > gap, right > 0 and their_needs[b] > gap
        if splits and same and a == b:
            stack.append((left + 1, left + 1))
            stack.append((left, left + 1))
            stack.append((left, left))
        elif splits and (not they_split or needs[a] >= their_needs[b]):
            stack.append((left + 1, b))
            stack.append((left, b))
        elif they_split:
            stack.append((a, right + 1))
            stack.append((a, right))
        else:
            if count == len(pairs):
                pairs = np.concatenate((pairs, pairs))
            pairs[count, 0], pairs[count, 1] = 2 * a + (needs[a] <= gap), 2 * b + (their_needs[b] <= gap)
            count += 1
    return pairs[:count]


@compiled
def first_within(tree: KDTree, values: Array, limits: Array) -> Array:
    """Return for each point the largest of its boxes whose value is at most the point's limit, or -1 if it has none."""
    boxes = np.zeros(len(limits), np.int64)
    for point in range(len(limits)):
        box = 0
        while box >= 0 and values[box] > limits[point]:
            left = tree.children[box] + 0
            box = left + (point >= tree.stops[left]) if left else -1
        boxes[point] = box
    return boxes


def runs(starts: Array, sizes: Array) -> Array:
    """Return the concatenation of ``range(start, start + size)`` for each start and size."""
    return np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
