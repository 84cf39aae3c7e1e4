"""What the regions of a map must know of each other's rows, for a Vecchia approximation of the whole.

Vecchia's inverse has one term for each row, given its nearest earlier rows. A region takes the terms of its own rows,
and so needs those of other regions' rows that lie within a few times their own gap: all near its edge, and ever fewer
beyond. That is the sparsity pattern of Schäfer, Katzfuss and Owhadi (2021).

Where noise hides the signal between neighbours, each value must be smoothed over many rows. The regions then overlap by
a few widths of that smoothing, and share the terms there by a partition of unity. A row beyond the overlap is sent as
the mean of those around it.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from krr_dask._records import Record, stored
from krr_dask._space import kdtree
from krr_dask._space.conditioning import conditioned
from krr_dask._space.geometry import Geometry
from krr_dask._types import Array, Matrix

#: A row may be a neighbour of those within so many of its gaps, by the dimension.
_REACH = {1: 8.0, 2: 4.0, 3: 3.0}
#: The overlap is the largest box in which the signal's detail, summed over its rows, is below so many times the noise.
_SIGNAL_OVER_NOISE = 100
#: It spans at most this share of a region's side.
_MOST_OVERLAP = 1 / 6
_LEAF = 8


def fine_tree(geometry: Geometry, chart: Array) -> kdtree.KDTree:
    """Build the tree in which margins are found. It reorders the coordinates in place."""
    return kdtree.build(chart, geometry.units, _LEAF, geometry.spherical)


def _detail(geometry: Geometry, spacings: Array) -> Array:
    """Return the variance at a place, given the process at its neighbours on a line of each spacing."""
    table = np.logspace(-8, 2, 41)
    steps = np.array([-3, -2, -1, 1, 2, 3, 0])
    units = geometry.embedded_units
    places = np.zeros((table.size * steps.size, len(units)))
    places[:, 0] = np.outer(table, steps).ravel() / units[0]
    index = np.arange(len(places)).reshape(len(table), -1)
    variances = conditioned(geometry, places, index, np.full(index.shape, 1e-14 * geometry.variance))[1][:, 0, 0]
    logs = np.log(np.maximum.accumulate(np.maximum(variances, 1e-300)))
    return np.exp(np.interp(np.log(np.maximum(spacings, table[0])), np.log(table), logs))


def _overlaps(geometry: Geometry, tree: kdtree.KDTree, sides: Array, weights: Array, shift: float) -> Array:
    """Return the distance within which other regions share each point's term."""
    totals = np.append(0, weights.cumsum())
    signals = (totals[tree.stops] - totals[tree.starts]) * _detail(geometry, sides)
    signals[tree.stops - tree.starts > len(weights) * _MOST_OVERLAP ** tree.points.shape[1]] = np.inf
    signals[sides == np.inf] = np.inf
    boxes = kdtree.first_within(tree, signals, np.full(len(weights), _SIGNAL_OVER_NOISE * shift))
    return np.where(boxes < 0, 0.0, sides[boxes])


@dataclass(frozen=True)
class Margins(Record):
    """The rows, and means of rows, that one region sends to the others."""

    #: The matrix that takes values at the region's rows to those that are sent, and where each recipient's begin.
    means: Matrix = stored("means")
    offsets: Array = stored("offsets")
    #: For each that is sent: its gap, its weight, and the recipient's share of its term.
    sent_gaps: Array = stored("sent_gaps")
    sent_weights: Array = stored("sent_weights")
    sent_shares: Array = stored("sent_shares")
    #: The share that the region keeps of each of its rows.
    shares: Array = stored("shares")

    @classmethod
    def of(
        cls, geometry: Geometry, chart: Array, gaps: Array, weights: Array, shift: float, corners: Array, number: int
    ) -> "Margins":
        """Find them for the region of this number. ``corners`` has the low and the high corner of every region."""
        tree = fine_tree(geometry, chart)
        gaps, weights = gaps[tree.order], weights[tree.order]
        sides = 2 * kdtree.half_sides(tree).max(axis=1)
        overlaps = _overlaps(geometry, tree, sides, weights, shift)
        points, distances, offsets = _sent(tree, overlaps + _REACH[chart.shape[1]] * gaps, corners, number)

        is_shared = distances < overlaps[points]
        claims = 1 - np.divide(distances, overlaps[points], out=np.ones(len(points)), where=is_shared)
        totals = 1 + np.bincount(points, claims, len(gaps))
        shares = np.empty(len(gaps))
        shares[tree.order] = 1 / totals

        windows = kdtree.first_within(tree, sides, np.minimum(gaps, overlaps))[points]
        is_alone = is_shared | (windows < 0)
        starts = np.where(is_alone, points, tree.starts[windows])
        sizes = np.where(is_alone, 1, tree.stops[windows] - starts)
        members = kdtree.runs(starts, sizes)
        sent_weights = np.bincount(np.repeat(np.arange(len(points)), sizes), weights[members], len(points))
        entries = weights[members] / np.repeat(sent_weights, sizes), tree.order[members], np.append(0, sizes.cumsum())
        means = sparse.csr_matrix(entries, shape=(len(points), len(gaps)))
        return cls(means, offsets, gaps[points], sent_weights, claims / totals[points], shares)


def _sent(tree: kdtree.KDTree, radii: Array, corners: Array, number: int) -> tuple[Array, Array, Array]:
    """Return the points within their radii of each other region, their distances, and where each region's begin."""
    regions = kdtree.of_boxes(tree, corners[:, 0], corners[:, 1])
    box_radii = -kdtree.least_in_boxes(tree, -radii)
    found = [
        kdtree.reaching(tree, radii, box_radii, regions, other) for other in range(len(corners)) if other != number
    ]
    found.insert(number, (np.zeros(0, np.int64), np.zeros(0)))
    points, distances = zip(*found, strict=True)
    return np.concatenate(points), np.concatenate(distances), np.cumsum([0, *map(len, points)])
