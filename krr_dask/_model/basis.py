"""The functions that a model combines. Exact, Nyström, random-feature and primal models differ only here."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import ClassVar

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Rows, dense
from krr_dask._formats.facts import TreeCheck
from krr_dask._model.made_once import MadeOnce
from krr_dask._operators.base import Operator
from krr_dask._operators.direct import Direct
from krr_dask._operators.rows import RowStore
from krr_dask._operators.tree import tree_bytes
from krr_dask._records import Record, stored
from krr_dask._settings import Settings
from krr_dask._space import kdtree
from krr_dask._space.geometry import Geometry
from krr_dask._space.multipole import FastMultipole, tree_of
from krr_dask._tiles.base import PIECE_ENTRIES, FunctionTile, Tile, spans
from krr_dask._tiles.distance import cosine_tile
from krr_dask._types import Array, Matrix, Precision
from krr_dask.errors import InputError
from krr_dask.kernels._base import summands
from krr_dask.kernels._bound import BoundKernel, Space, weighted_rows
from krr_dask.kernels._centers import FixedCenters

#: The stored name of a kernel basis's centres.
CENTERS = "centers"
#: Fewer rows than this are summed directly, which is quicker than cutting a tree.
_FEWEST_FOR_TREE = 200
#: A task copies the charges that reach its rows, so it takes at most so many columns of them at a time.
_TREE_COLUMNS = 32
#: The most centres that are in one tree, unless a budget is known to have room for more; and the fewest in a slab.
_SLAB_ROWS, _LEAST_SLAB_ROWS = 2_000_000, 100_000
#: The rows whose gradients come from one set of points and proxies.
_GRADIENT_BOX_ROWS = 256
#: About the most values that a gradient makes of the centres at a time.
_GRADIENT_VALUES = 1 << 19
#: The most values that are kept of the centres for predictions of a few rows.
_MOST_FIXED_VALUES = 1 << 22


@dataclass(frozen=True)
class DualForm:
    """A table of training rows, and its columns that hold their features and their coefficients."""

    table: Rows
    features: slice
    coefficients: slice
    #: Whether the table is in memory.
    is_held: bool


class Basis(ABC):
    """A set of functions of a row, which a model combines with its coefficients."""

    #: The first model format whose readers know it.
    first_format: ClassVar[int] = 1
    #: Whether a prediction reads only some rows of its tables, which may then be very long.
    reads_tables_in_part: ClassVar[bool] = False

    def tile(self, X: Matrix, precision: Precision = np.float64) -> Tile:
        """Return the values of the basis functions at the rows of X. The solvers of features need them."""
        raise NotImplementedError

    def product(self, X: Matrix, coefficients: Array) -> Array:
        """Return the combination of the basis functions at the rows of X."""
        return self.tile(X).product(coefficients)

    def for_few_rows(self, coefficients: Array) -> Callable[[Matrix], Array]:
        """Return ``product`` as a function of a few rows, which many threads may call.

        It keeps what a call would otherwise set up anew, and so may hold a few times the model's memory.
        """
        return partial(self.product, coefficients=coefficients)

    @abstractmethod
    def gradient(self, X: Array, coefficients: Array) -> Array:
        """Return the gradient of ``product``, by row, output and feature."""

    def rough_gradient(self, X: Array, coefficients: Array) -> Array | None:
        """Return slopes that rank the features about as the gradient does, if it has any that cost far less."""
        return None

    @property
    def entry_seconds(self) -> float:
        return costs.FUSED_ENTRY

    @property
    def sum_share(self) -> float:
        """The share of a row's entries that a product computes."""
        return 1.0

    def seconds(self, rows: float, coefficients: Array) -> float:
        """Return one core's time for a product at so many rows."""
        return rows * len(coefficients) * self.sum_share * costs.entry(self.entry_seconds, coefficients.shape[1])

    @property
    def gradient_cost(self) -> float:
        """The time of a gradient over that of a product."""
        return 3 / self.sum_share

    @property
    def least_task_rows(self) -> int:
        """The rows that a task should have at least, where each call has a cost of its own."""
        return 64

    @property
    def stage_count(self) -> int:
        """How many models it adds up, each of which was fitted to what the earlier ones left."""
        return 1

    def dual_form(self) -> DualForm | None:
        """Return the training rows with their coefficients, if the basis holds those and the model does not."""
        return None

    def working_bytes(self, columns: int) -> float:
        """Return the memory that a process needs for its products, beyond the model and each task's rows."""
        return 0

    def in_slabs(self, share: float) -> "Basis":
        """Return a basis whose products work on this share of it at a time, if that saves memory."""
        return self

    def arrays(self) -> dict[str, Array]:
        """Return the arrays that it stores, by key. Its solver's ``load_basis`` reads them."""
        return {}

    def tables(self) -> dict[str, Rows]:
        """Return the matrices of rows that it stores, which may be too large to hold."""
        return {}


@dataclass(frozen=True)
class KernelBasis(Basis):
    """The functions k(., z) for each centre z. The centres are ``Rows``, since they may be too many to hold."""

    kernel: BoundKernel
    centers: Rows

    def tile(self, X: Matrix, precision: Precision = np.float64) -> Tile:
        assert len(self.centers.parts) == 1, "only centres held as one block make one tile"
        return self.kernel.tile(X, self.centers.block(0).X, precision)

    @cached_property
    def operator(self) -> Operator:
        return Direct(self.kernel, RowStore.of(self.centers))

    def product(self, X: Matrix, coefficients: Array) -> Array:
        return self.operator.cross(X, coefficients)

    def for_few_rows(self, coefficients: Array) -> Callable[[Matrix], Array]:
        centers = self.centers
        values = centers.count * centers.features * len(self.kernel.leaves())
        is_held = centers.in_memory and (centers.sparse_width is None or self.kernel.traits.place_width > 0)
        if not is_held or values > _MOST_FIXED_VALUES or self.kernel.traits.precomputed:
            return super().for_few_rows(coefficients)
        fixed = FixedCenters(self.kernel, dense(centers.features_in_memory()))
        step = max(1, PIECE_ENTRIES // centers.count)
        return lambda X: np.concatenate([fixed.matrix(X[rows]) @ coefficients for rows in spans(X.shape[0], step)])

    def gradient(self, X: Array, coefficients: Array) -> Array:
        rows = self.operator.rows
        out = np.zeros((len(X), coefficients.shape[1], X.shape[1]))
        step = int(np.clip(_GRADIENT_VALUES // (coefficients.shape[1] * (X.shape[1] + 1)), 64, 4096))
        for number, block_rows in enumerate(rows.slices):
            block = rows.block(number)
            for part in spans(block.shape[0], step):
                out += self.kernel.gradient(X, dense(block[part]), coefficients[block_rows][part])
        return out

    @property
    def entry_seconds(self) -> float:
        return self.kernel.traits.entry_seconds

    def tables(self) -> dict[str, Rows]:
        return {CENTERS: self.centers}

    @staticmethod
    def checked_as(kernel: BoundKernel, centers: Rows, check: TreeCheck | None) -> "KernelBasis":
        """Return the basis of a fit. It predicts by a tree if the fit used one, and so has a ``check``."""
        return KernelBasis(kernel, centers) if check is None else TreeBasis(kernel, centers, check.digits + 1)


@dataclass(frozen=True)
class TreeBasis(KernelBasis):
    """A kernel basis that is summed by the fast multipole method.

    Each process builds the centres' tree once. If they are more than ``slab_rows``, each call builds it anew, for that
    many at a time.
    """

    digits: int
    slab_rows: int = _SLAB_ROWS
    _sums: MadeOnce[tuple[FastMultipole, Array]] = field(default_factory=MadeOnce, compare=False, repr=False)

    @property
    def _geometry(self) -> Geometry:
        assert self.kernel.traits.geometry is not None
        return self.kernel.traits.geometry

    def in_slabs(self, share: float) -> "TreeBasis":
        return replace(self, slab_rows=max(math.ceil(share * self.centers.count), _LEAST_SLAB_ROWS))

    def _charged(self, chart: Array, coefficients: Array) -> tuple[FastMultipole, Array]:
        """Build the tree of some centres, and run its upward pass with their coefficients as charges."""
        sums = FastMultipole(self._geometry, tree_of(self._geometry, chart), self.digits)
        return sums, sums.charges(coefficients)

    def _summed(self, part: Callable[[FastMultipole, Array], Array], coefficients: Array) -> Array:
        """Add up a function of a tree and its charges over the slabs."""
        rows, chart = self.operator.rows, self._geometry.chart
        if rows.count <= self.slab_rows:
            key = hashlib.sha1(np.ascontiguousarray(coefficients).data, usedforsecurity=False).digest()
            return part(*self._sums.get(lambda: self._charged(rows.mapped(chart), coefficients), key))
        slabs = spans(rows.count, self.slab_rows)
        return reduce(np.add, (part(*self._charged(chart(rows.run(slab)), coefficients[slab])) for slab in slabs))

    def product(self, X: Matrix, coefficients: Array) -> Array:
        if X.shape[0] < _FEWEST_FOR_TREE:
            return super().product(X, coefficients)
        targets = tree_of(self._geometry, self._geometry.chart(X))

        def part(sums: FastMultipole, charges: Array) -> Array:
            return np.hstack([sums.at(targets, charges[lines]) for lines in spans(len(charges), _TREE_COLUMNS)])

        return self._summed(part, coefficients)

    @property
    def _has_tree_gradient(self) -> bool:
        return self._geometry.has_inverse_chart and self.centers.count > self._gradient_entries

    @property
    def _gradient_entries(self) -> float:
        return costs.TREE_GRADIENT_ENTRIES[len(self._geometry.columns)]

    def gradient(self, X: Array, coefficients: Array) -> Array:
        """Each small box of rows takes the kernel's own gradient, from the points and proxies that it sees."""
        if len(X) < _FEWEST_FOR_TREE or not self._has_tree_gradient:
            return super().gradient(X, coefficients)
        geometry = self._geometry
        boxes = kdtree.build(geometry.chart(X), geometry.units, _GRADIENT_BOX_ROWS, geometry.spherical)

        def part(sums: FastMultipole, charges: Array) -> Array:
            out = np.zeros((len(X), len(charges), X.shape[1]))
            for box in np.flatnonzero(boxes.children == 0):
                groups = sums.seen_from(boxes.lows[box], boxes.highs[box])
                if len(groups):
                    chart, values = np.split(sums.equivalent_sources(groups, charges), [len(geometry.columns)], axis=1)
                    sources = KernelBasis(self.kernel, held(geometry.rows_at(chart, X.shape[1])))
                    rows = boxes.order[boxes.starts[box] : boxes.stops[box]]
                    out[rows] = sources.gradient(X[rows], values)
            return out

        return self._summed(part, coefficients)

    @property
    def sum_share(self) -> float:
        entries = 4 * costs.TREE_ENTRIES[len(self._geometry.columns)][1]
        return min(1, entries / self.centers.count)

    @property
    def gradient_cost(self) -> float:
        share = self._gradient_entries / self.centers.count if self._has_tree_gradient else 1
        return share * super().gradient_cost

    @property
    def least_task_rows(self) -> int:
        return super().least_task_rows if self.centers.count <= self.slab_rows else self.slab_rows // 4

    def working_bytes(self, columns: int) -> float:
        return 2 * tree_bytes(min(self.centers.count, self.slab_rows), len(self._geometry.columns), columns)


@dataclass(frozen=True)
class BandedBasis(KernelBasis):
    """The basis of banded ridge regression: a sum of kernels, whose terms each target weighs in its own way."""

    first_format = 2
    WEIGHTS_KEY = "kernel_weights"

    terms: list[BoundKernel]
    #: The weights, by target and term.
    weights: Array

    @staticmethod
    def terms_of(settings: Settings, space: Space) -> list[BoundKernel]:
        return [settings.replace(kernel=term).bound_kernel(space) for term in summands(settings.kernel)]

    def arrays(self) -> dict[str, Array]:
        return {self.WEIGHTS_KEY: self.weights}

    def product(self, X: Matrix, coefficients: Array) -> Array:
        parts = zip(self.terms, self.weights.T, strict=True)
        products = [Direct(term, self.operator.rows).cross(X, coefficients) * weights for term, weights in parts]
        return np.sum(products, axis=0)

    def for_few_rows(self, coefficients: Array) -> Callable[[Matrix], Array]:
        return Basis.for_few_rows(self, coefficients)

    def gradient(self, X: Array, coefficients: Array) -> Array:
        parts = zip(self.terms, self.weights.T, strict=True)
        gradients = [KernelBasis(term, self.centers).gradient(X, coefficients * weights) for term, weights in parts]
        return np.sum(gradients, axis=0)


@dataclass(frozen=True)
class FourierBasis(Basis, Record):
    """Random Fourier features (Rahimi and Recht, 2007): ``cos(2 pi (frequencies (x - origin) + phases))``."""

    origin: Array = stored("origin")
    frequencies: Array = stored("frequencies")
    phases: Array = stored("phases")

    def arrays(self) -> dict[str, Array]:
        return self.to_state()

    def tile(self, X: Matrix, precision: Precision = np.float64) -> Tile:
        return cosine_tile(X, self.origin, self.frequencies, self.phases, precision)

    def gradient(self, X: Array, coefficients: Array) -> Array:
        # A quarter of a turn makes the cosine its derivative.
        tile = cosine_tile(X, self.origin, self.frequencies, self.phases + 0.25, np.float64)
        by_output = [weighted_rows(tile, column[:, None], self.frequencies) for column in coefficients.T]
        return 2 * np.pi * np.hstack(by_output)


@dataclass(frozen=True)
class MapBasis(Basis):
    """The explicit features of a kernel that has them; without a kernel, the rows as they are."""

    kernel: BoundKernel | None = None

    def features(self, X: Matrix) -> Matrix:
        if self.kernel is None:
            return X
        assert self.kernel.traits.feature_map is not None
        return self.kernel.traits.feature_map(X)

    def tile(self, X: Matrix, precision: Precision = np.float64) -> Tile:
        width = self.features(X[:1]).shape[1]
        return FunctionTile(lambda rows: np.array(dense(self.features(X[rows]))), X.shape[0], width, precision)

    def product(self, X: Matrix, coefficients: Array) -> Array:
        step = max(128, (1 << 21) // len(coefficients))
        return np.concatenate([self.features(X[rows]) @ coefficients for rows in spans(X.shape[0], step)])

    def gradient(self, X: Array, coefficients: Array) -> Array:
        if self.kernel is None:
            raise InputError("A precomputed kernel has no features to take a gradient in. Fit the features themselves.")
        return self.kernel.map_gradient(X, coefficients)


def held(X: Matrix) -> Rows:
    """Return centres that are in memory as ``Rows`` of one block."""
    return Rows([(X, None, None)], np.array([0, X.shape[0]]), X.shape[1], 0, in_memory=True)
