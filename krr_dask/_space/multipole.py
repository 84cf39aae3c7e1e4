"""Tree summation: K v in near-linear time, by a fast multipole method (FMM).

It interpolates the kernel on Chebyshev grids, as the black-box FMM of Fong and Darve (2009) does, so it needs only the
kernel's values. The entries of v are the *charges*, and those of K v the *potentials*. An upward pass moves the charges
to each box's grid. Well-separated boxes then interact through their grids, and near ones through their points. A
downward pass brings the grids' potentials back to the points.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from krr_dask._space import chebyshev, kdtree, orders
from krr_dask._space.geometry import Geometry
from krr_dask._space.interactions import Groups, group_sizes, interact
from krr_dask._types import Array, Precision

MOST_DIMENSIONS = 3
#: The number of the group that stands for a whole tree, as ``box_pairs`` gives it.
WHOLE_TREE = 1
#: About the most entries whose groups one thread gathers at a time.
_ENTRIES_AT_ONCE = 2e8


def serves(geometry: Geometry | None) -> bool:
    """Tell whether the fast multipole method can sum a kernel of this geometry."""
    return geometry is not None and len(geometry.columns) <= MOST_DIMENSIONS and geometry.has_one_metric


def tree_of(geometry: Geometry, chart: Array) -> kdtree.KDTree:
    """Build the k-d tree of some rows' chart coordinates, which it reorders in place."""
    return kdtree.build(chart, geometry.units, orders.FEWEST, geometry.spherical)


def _units(charges: Array) -> Array:
    """Return the largest of each line of charges, by which they are divided so that float32 has the range."""
    return np.maximum(np.abs(charges).max(axis=1, keepdims=True), 1e-300)


@dataclass(frozen=True)
class Share:
    """One task's share of the pairs of groups, with all that it needs to make their tiles."""

    geometry: Geometry
    groups: Groups
    pairs: Array

    def potentials(self, charges: Array, precision: Precision) -> Array:
        units = _units(charges)
        side = self.groups.side(self.geometry, charges / units)
        return units * interact(self.geometry, side, side, self.pairs, precision)


class FastMultipole:
    """The fast multipole method on one tree, at one accuracy."""

    def __init__(self, geometry: Geometry, tree: kdtree.KDTree, digits: float) -> None:
        self._geometry, self._tree, self._digits = geometry, tree, digits
        self._grids = orders.choose_grids(tree, digits, geometry.roughness)

    @property
    def order(self) -> int:
        """The most Chebyshev nodes along one side of a box."""
        return int(self._grids.orders[self._grids.first >= 0].max(initial=0))

    def charges(self, vectors: Array) -> Array:
        """Return the charges of all points and proxies, as a line of slots for each column of the vectors."""
        values = np.zeros((vectors.shape[1], self._grids.slots))
        values[:, : len(vectors)] = vectors[self._tree.order].T
        chebyshev.upward_pass(self._tree, self._grids, values)
        return values

    def values(self, columns: int, parts: Iterable[tuple[Groups, Array]]) -> Array:
        """Return the sum at each point, in the rows' original order, from the potentials of groups."""
        potentials = np.zeros((columns, self._grids.slots))
        out = np.empty((len(self._tree.order), columns))
        for groups, part in parts:
            groups.add_to(potentials, np.require(part, requirements=["C", "W"]))
        chebyshev.downward_pass(self._tree, self._grids, potentials)
        out[self._tree.order] = potentials[:, : len(out)].T
        return out

    def _pairs(self, other: "FastMultipole") -> Array:
        needs, their_needs = self._grids.needs, other._grids.needs
        return kdtree.box_pairs(self._tree, needs, other._tree, their_needs, other is self, self._geometry.reach)

    def shares(self, least: int, most_entries: float) -> Iterator[Share]:
        """Divide the tiles of the symmetric product into a multiple of ``least`` compact regions of equal work."""
        pairs = self._pairs(self)
        sizes = group_sizes(self._tree, self._grids)
        turned = sizes[pairs[:, 0]] < sizes[pairs[:, 1]]  # gathering a partner costs less for each row of a tall tile
        pairs[turned] = pairs[turned, ::-1]
        ranks = np.argsort(np.argsort(np.repeat(self._tree.starts, 2), kind="stable")).astype(np.int32)
        pairs = pairs[np.argsort(ranks[pairs[:, 0]], kind="stable")]
        work = np.cumsum((sizes[pairs[:, 0]] + 8) * sizes[pairs[:, 1]])
        count = least * int(np.ceil(work[-1] / (least * most_entries)))
        cuts = np.searchsorted(work, np.linspace(0, work[-1], count + 1)[1:-1])
        del work
        for region in filter(len, np.split(pairs, cuts)):
            yield Share(self._geometry, *Groups.of(self._tree, self._grids, region))

    def between_own(self, charges: Array, precision: Precision) -> Array:
        """Return the symmetric product, computed in this thread."""
        shares = self.shares(1, _ENTRIES_AT_ONCE)
        parts = ((share.groups, share.potentials(share.groups.taken(charges), precision)) for share in shares)
        return self.values(len(charges), parts)

    def at(self, tree: kdtree.KDTree, charges: Array, precision: Precision = np.float64) -> Array:
        """Return the sums at the points of another tree, computed in this thread."""
        geometry = self._geometry
        targets = FastMultipole(geometry, tree, self._digits)
        pairs = targets._pairs(self)
        if len(pairs) == 0:
            return np.zeros((len(tree.points), len(charges)))
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        target_groups, pairs[:, 0] = Groups.of(tree, targets._grids, pairs[:, 0])
        source_groups, pairs[:, 1] = Groups.of(self._tree, self._grids, pairs[:, 1])
        units = _units(charges)
        target_side = target_groups.side(geometry, np.zeros((len(charges), target_groups.offsets[-1])))
        source_side = source_groups.side(geometry, source_groups.taken(charges) / units)
        potentials = units * interact(geometry, target_side, source_side, pairs, precision)
        del source_side
        return targets.values(len(charges), [(target_groups, potentials)])

    def seen_from(self, low: Array, high: Array) -> Array:
        """Return the fewest groups that stand for all the points within reach of a box with these corners."""
        box = kdtree.of_boxes(self._tree, low[None], high[None])
        return kdtree.box_pairs(box, np.zeros(1), self._tree, self._grids.needs, False, self._geometry.reach)[:, 1]

    def equivalent_sources(self, numbers: Array, charges: Array) -> Array:
        """Return a row for each point or proxy of these groups: its coordinates in the chart, and then its charges."""
        groups, _ = Groups.of(self._tree, self._grids, numbers)
        return np.hstack([groups.chart(), groups.taken(charges).T])
