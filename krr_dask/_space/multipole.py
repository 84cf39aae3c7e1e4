"""Tree summation: K v in near-linear time, with boxes that lie far apart replaced by their proxies."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from krr_dask._space import chebyshev, kdtree
from krr_dask._space.geometry import Geometry
from krr_dask._space.interactions import Groups, group_sizes, interact
from krr_dask._types import Array

MOST_DIMENSIONS = 3


def serves(geometry: Geometry | None) -> bool:
    return geometry is not None and len(geometry.columns) <= MOST_DIMENSIONS and geometry.has_one_metric


def tree_of(geometry: Geometry, chart: Array) -> kdtree.KDTree:
    """Reorders the chart."""
    return kdtree.build(chart, geometry.units, chebyshev.FEWEST, geometry.spherical)


@dataclass(frozen=True)
class Share:
    """One task's tiles, and all that it needs to make them."""

    geometry: Geometry
    groups: Groups
    pairs: Array

    def potentials(self, charges: Array) -> Array:
        side = self.groups.side(self.geometry, charges)
        return interact(self.geometry, side, side, self.pairs)


class FastMultipole:
    """A tree at one accuracy."""

    def __init__(self, geometry: Geometry, tree: kdtree.KDTree, digits: float) -> None:
        self._geometry, self._tree, self._digits = geometry, tree, digits
        self._proxies = chebyshev.choose(tree, digits, geometry.roughness)

    @property
    def order(self) -> int:
        """The most proxies along one side of a box."""
        return int(self._proxies.orders[self._proxies.first >= 0].max(initial=0))

    def charges(self, vectors: Array) -> Array:
        """A line of slots for each column."""
        values = np.zeros((vectors.shape[1], self._proxies.slots))
        values[:, : len(vectors)] = vectors[self._tree.order].T
        chebyshev.carry(self._tree, self._proxies, values, True)
        return values

    def values(self, columns: int, parts: Iterable[tuple[Groups, Array]]) -> Array:
        """The sum at each point, from the potentials of groups."""
        potentials, out = np.zeros((columns, self._proxies.slots)), np.empty((len(self._tree.order), columns))
        for groups, own in parts:
            groups.add_to(potentials, np.require(own, requirements=["C", "W"]))
        chebyshev.carry(self._tree, self._proxies, potentials, False)
        out[self._tree.order] = potentials[:, : len(out)].T
        return out

    def _pairs(self, other: "FastMultipole") -> Array:
        needs, theirs = self._proxies.needs, other._proxies.needs
        return kdtree.box_pairs(self._tree, needs, other._tree, theirs, other is self, self._geometry.reach)

    def shares(self, least: int, most_entries: float) -> Iterator[Share]:
        """The tiles of the symmetric product, in a multiple of ``least`` compact regions of equal work."""
        pairs, sizes = self._pairs(self), group_sizes(self._tree, self._proxies)
        turned = sizes[pairs[:, 0]] < sizes[pairs[:, 1]]  # gathering a partner costs less for each row of a tall tile
        pairs[turned] = pairs[turned, ::-1]
        ranks = np.argsort(np.argsort(np.repeat(self._tree.starts, 2), kind="stable")).astype(np.int32)
        pairs = pairs[np.argsort(ranks[pairs[:, 0]], kind="stable")]
        work = np.cumsum((sizes[pairs[:, 0]] + 8) * sizes[pairs[:, 1]])
        count = least * int(np.ceil(work[-1] / (least * most_entries)))
        cuts = np.searchsorted(work, np.linspace(0, work[-1], count + 1)[1:-1])
        del work
        for own in filter(len, np.split(pairs, cuts)):
            yield Share(self._geometry, *Groups.of(self._tree, self._proxies, own))

    def at(self, chart: Array, charges: Array) -> Array:
        """The sums at other points, in this thread."""
        geometry = self._geometry
        targets = FastMultipole(geometry, tree_of(geometry, chart), self._digits)
        pairs = targets._pairs(self)
        if len(pairs) == 0:
            return np.zeros((len(chart), len(charges)))
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        own, pairs[:, 0] = Groups.of(targets._tree, targets._proxies, pairs[:, 0])
        theirs, pairs[:, 1] = Groups.of(self._tree, self._proxies, pairs[:, 1])
        one = own.side(geometry, np.zeros((len(charges), own.offsets[-1])))
        potentials = interact(geometry, one, theirs.side(geometry, theirs.taken(charges)), pairs)
        return targets.values(len(charges), [(own, potentials)])
