"""The fast multipole method as an operator, whose tree lies on the driver."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from krr_dask import _costs as costs
from krr_dask._formats.facts import TreeCheck
from krr_dask._operators.accuracy import CHECKED_ROWS, Digits, DirectSums, loneliest
from krr_dask._operators.base import Allowance, Operator, OperatorPlan
from krr_dask._operators.direct import Direct
from krr_dask._operators.rows import RowStore, select
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import TASK_SECONDS
from krr_dask._settings import Settings
from krr_dask._space import multipole
from krr_dask._space.interactions import Groups
from krr_dask._space.multipole import FastMultipole, Share
from krr_dask._types import Array, Matrix, Precision
from krr_dask.kernels._bound import BoundKernel, Traits

_log = logging.getLogger("krr_dask")
#: Direct sums replace a tree that fails only if a product then takes each thread less than this.
_FALLBACK_SECONDS = 600


def tree_bytes(rows: float, dimensions: int, columns: float) -> float:
    """Return the memory of a tree, its proxies at one accuracy, and their values."""
    return rows * (14 + 10 * dimensions + 8 * 3.5 * columns)


def _potentials(share: Share, charges: Array, precision: Precision) -> Array:
    return share.potentials(charges, precision)


def _direct_sums(kernel: BoundKernel, X: Matrix, handles: list[list[Any]], vectors: list[Array]) -> Array:
    pairs = zip(handles, vectors, strict=True)
    sums = [kernel.tile(X, select(block, keep)).product(part) for (_, block, keep), part in pairs]
    return np.sum(sums, axis=0)


@dataclass
class _Expansion:
    """The method at one accuracy, with its work shared out among tasks."""

    method: FastMultipole
    #: Each task's groups as the driver and as its worker has them.
    groups: list[Groups]
    shares: list[Any]


@dataclass(frozen=True)
class _Comparison:
    """Direct sums at some rows, and how far a product may be from them."""

    index: Array
    direct: DirectSums
    allowance: Allowance

    def excess(self, product: Array) -> float:
        return self.direct.excess(product[self.index], self.allowance.norms(product))


class _CheckedMultipole:
    """The tree of all the rows, and the accuracy that rough and exact products have so far needed."""

    def __init__(self, kernel: BoundKernel, rows: RowStore) -> None:
        assert kernel.traits.geometry is not None
        self._kernel = kernel
        self._rows = rows
        self._geometry = kernel.traits.geometry
        self._tree = tree = multipole.tree_of(self._geometry, rows.mapped(self._geometry.chart))
        self._digits = Digits()
        self._expansions: dict[int, _Expansion] = {}
        self.check: TreeCheck | None = None
        self.failed = False
        #: The vectors of the last exact product, and that product.
        self._last: tuple[Array, Array] | None = None
        self._isolated, _ = loneliest(tree, CHECKED_ROWS[np.float64])
        self._products = 0

    def _expansion(self, digits: int) -> _Expansion:
        """Return the expansion of so many digits. Beside it, only those of rough and exact products are kept."""
        kept = {digits, self._digits.rough, self._digits.exact}
        self._expansions = {known: self._expansions[known] for known in kept.intersection(self._expansions)}
        if digits not in self._expansions:
            runner = self._rows.tasks
            expansion = _Expansion(FastMultipole(self._geometry, self._tree, digits), [], [])
            for share in expansion.method.shares(runner.threads, TASK_SECONDS / 2 / costs.TREE_ENTRY):
                expansion.groups.append(share.groups.slots_only())
                expansion.shares.append(runner.share(share))
            self._expansions[digits] = expansion
        return self._expansions[digits]

    def _updated(self, vectors: Array, comparison: _Comparison) -> Array | None:
        """Return the last exact product plus that of the change since, if fewer digits for that pass the comparison."""
        if self._last is None or self._last[0].shape != vectors.shape:
            return None
        before, earlier = self._last
        change = vectors - before
        share = np.max(np.linalg.norm(change, axis=0) / np.maximum(np.linalg.norm(vectors, axis=0), 1e-300))
        digits = self._digits.for_change(share)
        if digits is None:
            return None
        product = earlier + self._product(digits, change, np.float64)
        return product if comparison.excess(product) <= 1 else None

    def _product(self, digits: int, vectors: Array, precision: Precision) -> Array:
        expansion = self._expansion(digits)
        charges = expansion.method.charges(vectors)
        pairs = zip(expansion.shares, expansion.groups, strict=True)
        tasks = ((share, groups.taken(charges), precision) for share, groups in pairs)
        parts = zip(expansion.groups, self._rows.tasks.stream(_potentials, tasks), strict=True)
        return expansion.method.values(vectors.shape[1], parts)

    def _sample(self, scale: Array, count: int) -> tuple[Array, Array]:
        """Return sorted rows to check, and factors that turn their errors' norm into an estimate for all the rows."""
        self._products += 1
        live = np.flatnonzero(scale)
        isolated = self._isolated[: count // 4]
        drawn = np.random.default_rng(self._products).choice(live, min(count, len(live)), replace=False)
        index = np.union1d(drawn, isolated)
        return index, scale[index] * np.where(np.isin(index, isolated), 1, math.sqrt(len(live) / len(drawn)))

    def _direct(self, index: Array, vectors: Array) -> Array:
        """Return the product's rows at ``index``, by direct sums."""
        rows = self._rows
        X = rows.take(index)
        slices = rows.slices
        runs = filter(len, np.array_split(rows.occupied, rows.tasks.threads * (1 + vectors.nbytes // (1 << 24))))
        tasks = ((self._kernel, X, rows.handles(run.tolist()), [vectors[slices[i]] for i in run]) for run in runs)
        return rows.tasks.reduce(_direct_sums, tasks, np.add)

    def _comparison(self, vectors: Array, precision: Precision, allowance: Allowance) -> _Comparison:
        index, factors = self._sample(allowance.scale, CHECKED_ROWS[precision])
        magnitudes = self._geometry.variance * np.linalg.norm(vectors, axis=0)
        return _Comparison(index, DirectSums(factors, self._direct(index, vectors), magnitudes), allowance)

    def product(self, vectors: Array, precision: Precision, allowance: Allowance) -> tuple[Array, Array]:
        """Return the product and its estimated errors, which are within the allowance unless it has ``failed``."""
        comparison = self._comparison(vectors, precision, allowance)

        def attempt(digits: int, tiles: Precision) -> tuple[Array, float]:
            sums = self._product(digits, vectors, tiles)
            return sums, comparison.excess(sums)

        product = self._updated(vectors, comparison) if precision is np.float64 else None
        if product is None:
            self._digits, product = self._digits.raised_until_passed(precision, attempt)
        excess = comparison.excess(product)
        self.failed = not excess <= 1
        if precision is np.float64:
            digits = self._digits.exact
            order = self._expansion(digits).method.order
            self.check = TreeCheck(digits=digits, order=order, rows=len(comparison.index), error=excess)
            self._last = vectors.copy(), product.copy()
        return product, comparison.direct.errors(product[comparison.index])


@dataclass(frozen=True)
class Tree(Direct):
    """Tree summation. Rows that are left out keep their place in the tree, with no charge."""

    summation = "tree"
    tol: float
    sums: _CheckedMultipole = field(repr=False)
    #: The rows of the tree that take part; None for all.
    mask: Array | None = None

    @classmethod
    def plan(cls, request: Request, block_rows: int) -> OperatorPlan | None:
        shape = request.shape
        geometry = request.shape.kernel.geometry
        direct = Direct.plan(request, block_rows)
        if direct is None or geometry is None or not multipole.serves(geometry):
            return None
        dimensions = len(geometry.columns)
        n = shape.rows
        shares = 2 * n * (10 + 10 * dimensions)
        held = tree_bytes(n, dimensions, 2 * shape.columns) + 16 * n * shape.columns
        if not request.budget.workers:
            held += shares
        return replace(
            direct,
            kind=cls,
            task_bytes=min(4 * n, 2e6) * 8 * (2 * dimensions + 3 * shape.columns) / request.threads**0.5,
            setup_seconds=costs.TREE_SETUP + n * costs.TREE_ROW,
            driver_bytes=held,
            worker_bytes=shares,
        )

    @classmethod
    def seconds(cls, kernel: Traits, rows: float, precision: Precision, columns: float) -> float:
        assert kernel.geometry is not None
        rough, exact = costs.TREE_ENTRIES[len(kernel.geometry.columns)]
        entries = min(rows / 2, rough) if precision is np.float32 else min(0.6 * rows, exact)
        return rows * entries * costs.entry(costs.TREE_ENTRY * len(kernel.geometry.terms), columns)

    @classmethod
    def open(cls, context: Context, settings: Settings, kernel: BoundKernel, rows: RowStore) -> Self:
        with context.progress.stage("tree"):
            return cls(kernel, rows, settings.tol, _CheckedMultipole(kernel, rows))

    def restricted(self, mask: Array) -> Operator:
        direct = Direct(self.kernel, self.rows.restricted(mask))
        if mask.all():
            return self
        return direct if direct.pass_seconds() < self.pass_seconds() else replace(self, rows=direct.rows, mask=mask)

    def _whole(self, values: Array) -> Array:
        """Return values for all the rows of the tree, with zero for those that are left out."""
        if self.mask is None:
            return values
        whole = np.zeros((len(self.mask), *values.shape[1:]))
        whole[self.mask] = values
        return whole

    def product_within(self, vectors: Array, precision: Precision, allowance: Allowance) -> tuple[Array, Array]:
        direct = Direct(self.kernel, self.rows)
        kept = slice(None) if self.mask is None else self.mask
        falls_back = direct.pass_seconds() < _FALLBACK_SECONDS * self.rows.tasks.threads
        if vectors.any() and not (self.sums.failed and falls_back):
            whole = Allowance(lambda product: allowance.norms(product[kept]), self._whole(allowance.scale))
            product, errors = self.sums.product(self._whole(vectors), precision, whole)
            if not (self.sums.failed and falls_back):
                return product[kept], errors
            self.sums.check = None
            _log.warning(
                "Tree summation cannot reach the tolerance on these rows, so the sums are direct from here on."
            )
        product = direct.product(vectors) if vectors.any() else np.zeros(vectors.shape)
        return product, np.zeros(vectors.shape[1])

    def product(self, vectors: Array, precision: Precision = np.float64) -> Array:
        allowance = Allowance(lambda sums: 0.01 * self.tol * np.linalg.norm(sums, axis=0), np.ones(len(vectors)))
        return self.product_within(vectors, precision, allowance)[0]

    def rounding(self, typical: float) -> float:
        return 0.0

    @property
    def check(self) -> TreeCheck | None:
        return self.sums.check
