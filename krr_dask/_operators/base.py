"""What the solvers and a model may ask of the kernel matrix."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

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
    kind: "type[Operator]"
    block_rows: int
    #: Memory of one task, beyond its blocks of rows; and the disk.
    task_bytes: float = 0
    disk: float = 0
    #: On one core, before the first product.
    setup_seconds: float = 0


@dataclass(frozen=True)
class Operator(ABC):
    """K for some or all of the rows of a store."""

    #: Its value of the ``tiles`` setting.
    name: ClassVar[str]
    kernel: BoundKernel
    rows: RowStore

    @classmethod
    @abstractmethod
    def plan(cls, request: Request, block_rows: int) -> OperatorPlan | None:
        """None if it cannot serve, or the settings ask for another. ``block_rows`` is what the solver would like."""

    @classmethod
    @abstractmethod
    def entry_seconds(cls, kernel: Traits, accuracy: float, columns: float) -> float:
        """The time of a product on one core, over half of n squared."""

    @classmethod
    def open(cls, context: Context, settings: Settings, kernel: BoundKernel, rows: RowStore) -> Self:
        return cls(kernel, rows)

    @abstractmethod
    def product(self, vectors: Array, accuracy: float = EXACT) -> Array:
        """``K @ vectors``, summed in float64 in a fixed order."""

    @abstractmethod
    def cross(self, X: Matrix, vectors: Array) -> Array:
        """``k(X, rows) @ vectors``, in this thread."""

    @abstractmethod
    def matrix(self) -> Array:
        """The whole matrix, on the driver."""

    def restricted(self, mask: Array) -> Self:
        return dataclasses.replace(self, rows=self.rows.restricted(mask))

    def pass_seconds(self, accuracy: float = EXACT, columns: int = 1) -> float:
        return self.rows.count**2 / 2 * self.entry_seconds(self.kernel.traits, accuracy, columns)

    @property
    def gains_when_rough(self) -> bool:
        return self.pass_seconds(ROUGH) < self.pass_seconds(EXACT)
