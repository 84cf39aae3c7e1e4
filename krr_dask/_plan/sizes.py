"""The inputs and the result of planning, and the arithmetic of memory that all solvers share."""

import math
from dataclasses import dataclass

from krr_dask._data.sizes import size_text
from krr_dask._runtime.budget import Budget
from krr_dask.errors import BudgetError

#: Float64 operations in a second on one core. Only ratios of the cost constants steer a choice.
FLOPS = 35e9
#: The allocator's slack and the compiled loops.
_SLACK_BYTES = 30e6


@dataclass(frozen=True)
class Shape:
    """All that a plan knows of the problem."""

    rows: int
    features: int
    targets: int
    row_bytes: float
    #: The most rows in one block of the input.
    block_rows: int
    in_memory: bool
    entry_seconds: float
    #: Width of the kernel's explicit feature map, if it has one.
    map_width: int | None = None
    #: Penalties solved at once, and the solves that one solver will be asked for.
    penalties: int = 1
    solves: int = 1
    folds: int = 0

    @property
    def columns(self) -> int:
        return self.targets * self.penalties

    @property
    def data_bytes(self) -> float:
        return self.rows * (self.row_bytes + 8 * (self.targets + 2))

    @property
    def reading_bytes(self) -> float:
        """One task's copies of a block, and what the allocator keeps of small ones after they are freed."""
        block = self.block_rows * self.row_bytes
        return 3 * block + min(4 * block, 32e6) + self.block_rows * 8 * (4 * self.columns + 12)


@dataclass(frozen=True)
class Plan:
    solver: str
    #: The driver's peak, with what it reserves, and each worker's data; and the scratch disk.
    memory: float
    worker_memory: float
    disk: float
    passes: int
    seconds: float
    reason: str = ""
    route: str | None = None
    components: int | None = None
    #: Whether blocks of rows stay in memory between passes.
    resident: bool = True
    #: Whether the solver will be asked for more than one solve.
    repeated: bool = False
    block_rows: int = 0
    tiles: str | None = None
    max_rank: int = 0
    #: Memory for the preconditioner's factor, past which it spills, and whether the driver holds it.
    factor_bytes: float = 0
    factor_on_driver: bool = False
    #: Tasks with large results that may be under way at once.
    window: int = 1
    sketch_rows: int = 0
    sketch_rounds: int = 1

    @property
    def approximate(self) -> bool:
        return self.solver in ("nystrom", "random_features")


@dataclass(frozen=True)
class Needs:
    """Bytes on the driver, in each running task, once on every worker, and in each result on its way back."""

    driver: float
    task: float = 0
    every_worker: float = 0
    result: float = 0

    def on_driver(self, budget: Budget, tasks: int) -> float:
        if budget.workers:
            return _SLACK_BYTES + self.driver + (tasks + 1) * self.result
        return _SLACK_BYTES + self.driver + tasks * (self.task + self.result)

    def on_worker(self, budget: Budget, tasks: int) -> float:
        each = min(budget.worker_threads, tasks)
        return self.every_worker + each * (self.task + self.result) if budget.workers else 0

    def fits(self, budget: Budget, tasks: int) -> bool:
        on_workers = not budget.workers or self.on_worker(budget, tasks) <= budget.worker
        return on_workers and self.on_driver(budget, tasks) <= budget.driver

    def refusal(self, budget: Budget, tasks: int, what: str, fix: str) -> BudgetError:
        if self.on_driver(budget, tasks) > budget.driver:
            # Rounded up, so that the size named is one that works.
            needed = math.ceil(1.02 * (self.on_driver(budget, tasks) + budget.reserved) / 1e7) * 1e7
            return BudgetError(
                f"{what} needs {size_text(needed)} of memory, but memory_limit is {size_text(budget.limit)}. "
                f"{fix}, or raise the limit."
            )
        needed = budget.worker_limit_for(self.on_worker(budget, tasks))
        return BudgetError(
            f"{what} needs workers with a memory limit of {size_text(1.02 * needed)}, but one has "
            f"{size_text(budget.worker_limit)}. {fix}, or give the workers more memory or fewer threads."
        )


def all_threads(budget: Budget) -> int:
    return budget.workers * budget.worker_threads or budget.threads
