"""What the solvers and a model may ask of the kernel matrix."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from krr_dask._formats.facts import TreeCheck
from krr_dask._operators.rows import RowStore
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._types import Array, Matrix
from krr_dask.kernels._bound import BoundKernel, Traits

#: The relative error allowed in a product: none but float64's own, and enough for a step that is checked later.
EXACT, ROUGH = 0.0, 1e-6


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
    def seconds(cls, kernel: Traits, rows: float, accuracy: float, columns: float) -> float:
        """Return the time of a product on one core."""

    @classmethod
    def open(cls, context: Context, settings: Settings, kernel: BoundKernel, rows: RowStore) -> Self:
        return cls(kernel, rows)

    @abstractmethod
    def product(self, vectors: Array, accuracy: float = EXACT) -> Array:
        """Return ``K @ vectors``, summed in float64 in a fixed order."""

    def product_within(self, vectors: Array, accuracy: float, allowance: Allowance) -> tuple[Array, Array]:
        """Return the product, within the allowance if it can be, and the norms of its difference from direct sums."""
        return self.product(vectors, accuracy), np.zeros(vectors.shape[1])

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

    def restricted(self, mask: Array) -> "Operator":
        """Return the operator of the rows where ``mask`` is true."""
        return dataclasses.replace(self, rows=self.rows.restricted(mask))

    def pass_seconds(self, accuracy: float = EXACT, columns: int = 1) -> float:
        return self.seconds(self.kernel.traits, self.rows.count, accuracy, columns)

    @property
    def gains_when_rough(self) -> bool:
        return self.pass_seconds(ROUGH) < self.pass_seconds(EXACT)
