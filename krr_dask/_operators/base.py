"""What the solvers and a model may ask of the kernel matrix."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from krr_dask._data.rows import loaded
from krr_dask._formats.facts import TreeCheck
from krr_dask._operators.rows import RowStore
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix, Precision
from krr_dask.kernels._bound import BoundKernel, Traits


@dataclass(frozen=True)
class OperatorPlan:
    """The size of the blocks that an operator would use, and what it would cost."""

    kind: "type[Operator]"
    block_rows: int
    #: Memory of one task, beyond its blocks of rows; and the disk.
    task_bytes: float = 0
    disk: float = 0
    #: The time that one core takes before the first product.
    setup_seconds: float = 0
    #: What it holds on the driver, and on all the workers together.
    driver_bytes: float = 0
    worker_bytes: float = 0


@dataclass(frozen=True)
class Allowance:
    """How far from the direct sums a product may be: a norm for each column, which may depend on the product."""

    norms: Callable[[Array], Array]
    #: The factor on each row's error.
    scale: Array


def _columns_task(kernel: BoundKernel, block: Any, Z: Matrix, values: Array) -> Array:
    return kernel.tile(loaded(block), Z).product(values)


@dataclass(frozen=True)
class Operator(ABC):
    """The kernel matrix K of some or all of the rows of a store."""

    #: Its values of the ``tiles`` and ``summation`` settings.
    name: ClassVar[str]
    summation: ClassVar[str] = "direct"
    kernel: BoundKernel
    rows: RowStore

    @classmethod
    @abstractmethod
    def plan(cls, request: Request, block_rows: int) -> OperatorPlan | None:
        """Return a plan, or None if it cannot serve or the settings ask for another.

        ``block_rows`` is the size of block that the solver would like.
        """

    @classmethod
    @abstractmethod
    def seconds(cls, kernel: Traits, rows: float, precision: Precision, columns: float) -> float:
        """Return the time of a product on one core."""

    @classmethod
    def open(cls, context: Context, settings: Settings, kernel: BoundKernel, rows: RowStore) -> Self:
        return cls(kernel, rows)

    @abstractmethod
    def product(self, vectors: Array, precision: Precision = np.float64) -> Array:
        """Return ``K @ vectors``, summed in float64 in a fixed order. Its entries need only have this precision."""

    def product_within(self, vectors: Array, precision: Precision, allowance: Allowance) -> tuple[Array, Array]:
        """Return the product, within the allowance if it can be, and the norms of its difference from direct sums."""
        return self.product(vectors, precision), np.zeros(vectors.shape[1])

    def rounding(self, typical: float) -> float:
        """Estimate the error of a rough product with a unit vector, given the entries' root mean square."""
        return 2e-7 * np.sqrt(self.rows.count) * typical  # the entries' errors add up like a random walk

    @property
    def check(self) -> TreeCheck | None:
        """How its products were checked, if they are not direct sums."""
        return None

    @abstractmethod
    def cross(self, X: Matrix, vectors: Array) -> Array:
        """Return ``k(X, rows) @ vectors``, computed in this thread."""

    @abstractmethod
    def matrix(self) -> Array:
        """Return the whole matrix, on the driver."""

    def columns_product(self, index: Array, values: Array) -> Array:
        """Return ``K[:, index] @ values``, for sorted positions."""
        rows = self.rows
        out = np.zeros((rows.count, values.shape[1]))
        for part in spans(len(index), int(rows.offsets[1])):
            Z = rows.tasks.share(rows.take(index[part]))
            tasks = ((self.kernel, block, Z, values[part]) for block in rows.shared)
            out += np.vstack(rows.tasks.map(_columns_task, tasks))
        return out

    def restricted(self, mask: Array) -> "Operator":
        """Return the operator of the rows where ``mask`` is true."""
        return dataclasses.replace(self, rows=self.rows.restricted(mask))

    def pass_seconds(self, precision: Precision = np.float64, columns: int = 1) -> float:
        return self.seconds(self.kernel.traits, self.rows.count, precision, columns)

    @property
    def quickest_precision(self) -> Precision:
        return np.float32 if self.pass_seconds(np.float32) < self.pass_seconds(np.float64) else np.float64
