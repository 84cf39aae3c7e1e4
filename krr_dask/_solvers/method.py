"""A value of the ``solver`` setting, and the plans that it offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from krr_dask._data.rows import Rows
from krr_dask._model.model import ModelKind
from krr_dask._model.trend import Trend
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solver
from krr_dask._types import Array
from krr_dask.kernels._bound import BoundKernel


@dataclass(frozen=True)
class Training:
    """What a solver is prepared from."""

    rows: Rows
    kernel: BoundKernel
    settings: Settings
    seed: int
    #: About the middle of the targets that ridge problems will have. Sums are taken from it, so that no digits cancel.
    offset: Array
    trend: Trend | None


@dataclass(frozen=True, kw_only=True)
class Cost:
    #: The driver's peak, with what it reserves, and each worker's data; and the scratch disk.
    memory: float
    worker_memory: float = 0
    disk: float = 0
    passes: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """One way to run a method within a budget."""

    #: What to change when it misses the tolerance.
    advice: ClassVar[str] = "Raise the penalty or tol"
    iterates: ClassVar[bool] = False
    leaves_one_out: ClassVar[bool] = False

    method: "Method"
    request: Request
    cost: Cost
    reason: str = ""
    route: str | None = None
    components: int | None = None
    #: If it approximates unasked: the time of the exact fit, where that is short.
    exact_seconds: float | None = None

    @property
    def tiles(self) -> str | None:
        return None

    @property
    def detail(self) -> str:
        return f"tiles: {self.tiles}" if self.tiles else f"route: {self.route}"

    @property
    def chose_to_store(self) -> bool:
        """Whether it keeps tiles on disk without having been asked to."""
        return False

    def longer_by(self, seconds: float) -> "Plan":
        return replace(self, cost=replace(self.cost, seconds=self.cost.seconds + seconds))

    @abstractmethod
    def prepare(self, context: Context, training: Training) -> Solver: ...


class Method(ABC):
    name: ClassVar[str]
    model_kind: ClassVar[ModelKind]
    approximate: ClassVar[bool] = False
    #: Whether it centres the features itself, so that it keeps the digits of those far from zero.
    centres_features: ClassVar[bool] = False
    #: The settings that only some methods take, and this one does.
    takes: ClassVar[tuple[str, ...]] = ()

    def unusable(self, request: Request, kernel: str) -> str | None:
        """Why it cannot fit the kernel, which a message calls by this name, and what to use instead."""
        if not request.shape.kernel.positive_definite:
            return f"The kernel {kernel!r} is not positive definite, which {self.name} needs. Use solver='dense'."
        if request.settings.trend is not None and "trend" not in self.takes:
            return f"A trend is fitted by the dense and cg solvers, and not by {self.name}. Set solver='exact'."
        return self.unsuited(request, kernel)

    def unsuited(self, request: Request, kernel: str) -> str | None:
        """The same, for reasons that are this method's alone. It is asked only once the common ones have passed."""
        return None

    def draws_by_kernel(self, settings: Settings) -> bool:
        """Whether what ``prepare`` keeps in checkpoints depends on the kernel's width."""
        return False

    @abstractmethod
    def plans(self, request: Request) -> list[Plan]:
        """Those that fit the budget, the best first. Raises ``TooSmallError`` if none does."""
