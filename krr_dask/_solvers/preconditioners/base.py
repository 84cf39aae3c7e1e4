"""What the exact iterative solver asks of a preconditioner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

from krr_dask._operators.rows import RowStore
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._types import Array
from krr_dask.kernels._bound import BoundKernel


@dataclass(frozen=True, kw_only=True)
class Room:
    """The memory that the solver's plan leaves for a preconditioner, and how that plan holds the rows."""

    #: Spare bytes on the driver, and on all the workers together.
    driver: float
    workers: float
    block_rows: int
    rows_on_driver: bool
    #: The time of one step's product on one core, over half of n squared.
    entry_seconds: float


class NoRoomError(Exception):
    """Raised by a preconditioner that cannot be made small enough for its room."""

    def __init__(self, needed: float) -> None:
        #: Spare bytes on the driver that would do.
        self.needed = needed


@dataclass(frozen=True, kw_only=True)
class ShiftedSystem:
    """The system ``s K s + shifts``, and what CG has to do with it."""

    kernel: BoundKernel
    rows: RowStore
    scale: Array
    shifts: Array
    #: About the largest eigenvalue, the factor by which the residual must fall, and one product's time on one core.
    top: float
    reduction: float
    pass_seconds: float
    #: Whether rows may be added later.
    grows: bool = False


class Inverse(Protocol):
    """An approximation of the system's inverse, up to a factor for each column."""

    name: str
    rank: int

    def __call__(self, vectors: Array, columns: Array) -> Array: ...


@dataclass(frozen=True, kw_only=True)
class Preconditioner(ABC):
    """A planned preconditioner: the memory and time that it takes, and how to build it."""

    #: Its value of the ``preconditioner`` setting.
    name: ClassVar[str]
    #: The least that the solver must set aside for it: on the driver, and in a task for each row of its block.
    LEAST_BYTES: ClassVar[float]
    TASK_ROW_BYTES: ClassVar[float]

    driver_bytes: float
    worker_bytes: float
    disk: float

    @classmethod
    @abstractmethod
    def plan(cls, request: Request, room: Room) -> "Preconditioner | None":
        """Return the preconditioner that fits the room, or None if this kind does not apply.

        Raises ``NoRoomError`` if it applies but cannot be made small enough.
        """

    @property
    def description(self) -> str:
        return self.name

    @abstractmethod
    def seconds(self, rows: float, columns: float, steps: float) -> tuple[float, float]:
        """Return one core's times to build it for so many rows and steps, and to apply it to so many columns."""

    @abstractmethod
    def steps(self, tol: float) -> float:
        """Return about how many steps CG will take to reach this tolerance."""

    @abstractmethod
    def build(self, context: Context, system: ShiftedSystem) -> Inverse:
        """Build it for the system.

        Any files go in ``context.scratch / f"{context.scope}factor"``, which the solver removes.
        """
