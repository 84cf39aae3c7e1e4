"""Cutting space into regions that hold equally many rows, by a k-d tree of a sample."""

from dataclasses import dataclass

import numpy as np

from krr_dask._data.shuffle import mix
from krr_dask._records import Record, stored
from krr_dask._space.geometry import Geometry
from krr_dask._types import Array

_LEAF = -1


def _with_lots(chart: Array, index: Array) -> Array:
    """Return the coordinates and one more, a hash of the row's position, along which even equal rows can be cut."""
    return np.column_stack([chart, mix(index, 6) >> np.uint64(11)])


def _longest_axis(geometry: Geometry, chart: Array) -> int:
    """Return the axis along which most of the points spread farthest, or the one after the last if they are equal."""
    units = geometry.units.copy()
    if geometry.spherical:
        units[0] *= np.cos(np.median(chart[:, 1]))
    for tail in (0.05, 0.0):
        lows, highs = np.quantile(chart / 2, [tail, 1 - tail], axis=0)
        if np.any(highs > lows):
            return int(np.argmax(np.where(highs > lows, (highs - lows) * units, -1)))
    return chart.shape[1]


def _cut_near(values: Array, share: float) -> float:
    """Return the value, below the largest, up to which the share of the values is nearest to this."""
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[np.argmin(np.abs(counts.cumsum()[:-1] - share * len(values)))])


@dataclass(frozen=True)
class Cuts(Record):
    """The nodes of the tree. A row goes to a node's second child if its coordinate is above the node's value."""

    axes: Array = stored("axes")
    values: Array = stored("values")
    #: The first of a node's two children; for a leaf, the number of its region.
    children: Array = stored("children")

    @classmethod
    def of(cls, geometry: Geometry, chart: Array, index: Array, count: int) -> "Cuts":
        """Cut about ``count`` regions from a sample of the rows, at these positions. Each holds some of the sample."""
        size = max(len(chart) / count, 1)
        pending = [_with_lots(chart, index)]
        nodes = []
        regions = 0
        for points in pending:
            parts = round(len(points) / size)
            if parts <= 1:
                nodes.append((_LEAF, 0.0, regions))
                regions += 1
                continue
            axis = _longest_axis(geometry, points[:, :-1])
            value = _cut_near(points[:, axis], parts // 2 / parts)
            nodes.append((axis, value, len(pending)))
            is_above = points[:, axis] > value
            pending += [points[~is_above], points[is_above]]
        return cls(*map(np.array, zip(*nodes, strict=True)))

    def __len__(self) -> int:
        return int(np.sum(self.axes == _LEAF))

    def assigned(self, chart: Array, index: Array) -> Array:
        """Return the region of each row, from its coordinates and its position."""
        points = _with_lots(chart, index)
        nodes = np.zeros(len(points), np.intp)
        while len(rows := np.flatnonzero(self.axes[nodes] != _LEAF)):
            at = nodes[rows]
            nodes[rows] = self.children[at] + (points[rows, self.axes[at]] > self.values[at])
        return self.children[nodes]
