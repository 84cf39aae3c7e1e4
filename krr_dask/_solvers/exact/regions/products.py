"""The fast multipole method across regions.

Each region sums its own rows by its own tree. For every other region it cuts that tree into the fewest points and
proxies that stand for its rows there, which is a *locally essential tree* (Warren and Salmon, 1992). The recipient sums
those like any charged points. For far regions the root's proxies suffice, and all of them share one copy.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from krr_dask._linalg.cg import column_dots
from krr_dask._operators.accuracy import CHECKED_ROWS, DirectSums
from krr_dask._records import Record, stored
from krr_dask._solvers.exact.regions.layout import Layout, MapRegion
from krr_dask._solvers.exact.regions.mail import Mail, delivered
from krr_dask._solvers.exact.regions.rounds import Rounds, Spread
from krr_dask._space.geometry import Geometry
from krr_dask._space.multipole import WHOLE_TREE, FastMultipole, tree_of
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Precision
from krr_dask.kernels._bound import BoundKernel

#: The rows of a region that are summed directly at a time.
_DIRECT_ROWS = 16384


@dataclass(frozen=True)
class Product(Record):
    """Some vectors v at a region's rows, and the sums ``K s v`` there."""

    vectors: Array = stored("vectors")
    sums: Array = stored("sums")

    def image(self, region: MapRegion, shifts: Array) -> Array:
        """Return ``(s K s + shifts) v``."""
        return region.scale[:, None] * self.sums + shifts * self.vectors


@dataclass(frozen=True)
class CheckedRows:
    """The rows at which a product is compared with direct sums, in the order of their regions."""

    X: Array
    #: Their positions in each region, and the factors that turn their errors into an estimate for all the rows.
    positions: list[Array]
    factors: Array

    @classmethod
    def drawn(cls, layout: Layout, precision: Precision, seed: int) -> "CheckedRows":
        outlines = layout.outlines
        regions = np.repeat(np.arange(len(outlines)), [len(outline.checkable) for outline in outlines])
        positions, X, scale, isolation = (
            np.concatenate([getattr(outline, name) for outline in outlines])
            for name in ("checkable", "checkable_X", "checkable_scale", "isolation")
        )
        count = CHECKED_ROWS[precision]
        at_random = np.random.default_rng(seed).permutation(np.flatnonzero(isolation < 0))[:count]
        chosen = np.union1d(at_random, np.argsort(-isolation, kind="stable")[: count // 4])
        factors = scale[chosen] * np.where(isolation[chosen] < 0, math.sqrt(layout.rows / len(at_random)), 1)
        by_region = np.split(positions[chosen], np.searchsorted(regions[chosen], np.arange(1, len(outlines))))
        return cls(X[chosen], by_region, factors)


@dataclass(frozen=True)
class _Sources:
    """What a region's rows add elsewhere. Each source is a row of its coordinates and its charges."""

    near: Mail
    #: The proxies of the root, and the regions for which those suffice.
    root: Array
    is_far: Array
    #: Its direct sums at the checked rows, the squared norms of its charges, and the order of its tree.
    direct: Array
    squares: Array
    order: int


@dataclass(frozen=True)
class Multiplied:
    """A product, how it compares with direct sums, and the sum of what the regions measured of it."""

    product: Spread
    direct: DirectSums
    checked_sums: Array
    order: int
    measures: Array

    def excess(self, allowed: Array) -> float:
        return self.direct.excess(self.checked_sums, allowed)


@dataclass(frozen=True)
class _Summation:
    """The tasks of one product."""

    kernel: BoundKernel
    digits: int
    precision: Precision

    @property
    def _geometry(self) -> Geometry:
        assert self.kernel.traits.geometry is not None
        return self.kernel.traits.geometry

    def _sources(self, method: FastMultipole, charges: Array, corners: Array, number: int) -> tuple[Mail, Array, Array]:
        """Return the sources for near regions, those of the root, and the regions that are far."""
        seen = [method.seen_from(low, high) for low, high in corners]
        seen[number] = seen[number][:0]
        is_far = np.array([groups.tolist() == [WHOLE_TREE] for groups in seen])
        nothing = np.empty((0, corners.shape[2] + len(charges)))
        parcels = [
            nothing if far or len(groups) == 0 else method.equivalent_sources(groups, charges)
            for groups, far in zip(seen, is_far, strict=True)
        ]
        root = method.equivalent_sources(np.array([WHOLE_TREE]), charges) if is_far.any() else nothing
        return Mail(np.vstack(parcels), np.cumsum([0, *map(len, parcels)])), root, is_far

    def of_own_rows(
        self, region: MapRegion, vectors: Array, earlier: Product | None, corners: Array, checked_X: Array, number: int
    ) -> tuple[Product, _Sources]:
        """Sum the region's own rows. With an ``earlier`` product, only the change in the vectors is summed."""
        scaled = region.scale[:, None] * vectors
        change = scaled if earlier is None else region.scale[:, None] * (vectors - earlier.vectors)
        method = FastMultipole(self._geometry, tree_of(self._geometry, self._geometry.chart(region.X)), self.digits)
        charges = method.charges(change)
        sums = method.between_own(charges, self.precision)
        parts = spans(len(scaled), _DIRECT_ROWS)
        direct = np.sum([self.kernel.tile(checked_X, region.X[rows]).product(scaled[rows]) for rows in parts], axis=0)
        sources = _Sources(
            *self._sources(method, charges, corners, number), direct, column_dots(scaled, scaled), method.order
        )
        return Product(vectors, sums if earlier is None else sums + earlier.sums), sources

    def with_other_rows(
        self, region: MapRegion, inside: Product, near: Array, roots: list[Array], far: Array
    ) -> Product:
        """Add what the other regions' sources give. ``far`` has the numbers of those whose roots count here."""
        sources = np.vstack([near, *(roots[number] for number in far)])
        if len(sources) == 0:
            return inside
        geometry = self._geometry
        chart, charges = np.split(sources, [len(geometry.columns)], axis=1)
        method = FastMultipole(geometry, tree_of(geometry, np.array(chart, order="C")), self.digits)
        sums = method.at(tree_of(geometry, geometry.chart(region.X)), method.charges(charges), self.precision)
        return inside.replace(sums=inside.sums + sums)


@dataclass(frozen=True)
class Operand:
    """The vectors of a product. ``make`` forms them from a region and its part of each spread that is ``held``."""

    make: Callable[..., Array]
    held: Sequence[Spread]
    #: Takes a region, its part of the first spread and its finished product to numbers that are added up.
    measure: Callable[[MapRegion, Any, Product], Array]


def _first_round(
    summation: _Summation, make: Callable[..., Array], is_update: bool, region: MapRegion, *rest: Any
) -> tuple[Product, _Sources]:
    *held, corners, checked_X, number = rest
    earlier = held.pop() if is_update else None
    return summation.of_own_rows(region, make(region, *held), earlier, corners, checked_X, number)


def _second_round(
    summation: _Summation,
    measure: Callable[..., Array],
    region: MapRegion,
    inside: Product,
    held: Any,
    near: Array,
    roots: list[Array],
    far: Array,
    checked: Array,
) -> tuple[Product, tuple[Array, Array]]:
    product = summation.with_other_rows(region, inside, near, roots, far)
    return product, (product.sums[checked], measure(region, held, product))


@dataclass(frozen=True)
class RegionTrees:
    """The kernel matrix of all the regions."""

    kernel: BoundKernel
    layout: Layout
    rounds: Rounds

    def multiply(
        self, operand: Operand, checked: CheckedRows, digits: int, precision: Precision, earlier: Spread | None = None
    ) -> Multiplied:
        """Make a product in two rounds, as an update of the ``earlier`` one if that is given."""
        regions, corners = self.layout.regions, self.layout.corners
        summation = _Summation(self.kernel, digits, precision)
        held = [regions, *operand.held, *([] if earlier is None else [earlier])]
        work = partial(_first_round, summation, operand.make, earlier is not None)
        inside, sources = self.rounds.run(work, held, ((corners, checked.X, number) for number in range(len(corners))))

        assert self.kernel.traits.geometry is not None
        magnitudes = self.kernel.traits.geometry.variance * np.sqrt(sum(source.squares for source in sources))
        direct = DirectSums(checked.factors, np.sum([source.direct for source in sources], axis=0), magnitudes)
        order = max(source.order for source in sources)
        roots = self.rounds.runner.share([source.root for source in sources])
        is_far = np.array([source.is_far for source in sources])
        received = delivered([source.near for source in sources])
        del sources

        by_region = zip(received, is_far.T, checked.positions, strict=True)
        arguments = ((mail.rows, roots, np.flatnonzero(far), positions) for mail, far, positions in by_region)
        finishing = partial(_second_round, summation, operand.measure)
        product, reports = self.rounds.run(finishing, [regions, inside, operand.held[0]], arguments)
        checked_sums, measures = zip(*reports, strict=True)
        return Multiplied(product, direct, np.vstack(checked_sums), order, np.sum(measures, axis=0))
