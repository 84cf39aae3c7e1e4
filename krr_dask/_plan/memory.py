"""The arithmetic of memory that all solvers share."""

import math
from dataclasses import dataclass

from krr_dask._data.sizes import size_text
from krr_dask._runtime.budget import Budget
from krr_dask.errors import BudgetError

#: The allocator's slack and the compiled loops.
_SLACK_BYTES = 30e6


class TooSmallError(BudgetError):
    """A refusal that knows the limit that would do, so that the smallest of several can be named."""

    def __init__(self, message: str, needed: float = math.inf) -> None:
        super().__init__(message)
        self.needed = needed


def _rounded_up(size: float) -> float:
    """Round up to the digits that a message prints, so that the size it names is one that works."""
    if size < 1e9:
        step = 1e7
    elif size < 1e11:
        step = 1e8
    else:
        step = 1e9
    return math.ceil(size / step) * step


@dataclass(frozen=True)
class Needs:
    """Bytes on the driver, in each running task, once on every worker, and in each result on its way back."""

    driver: float
    task: float = 0
    every_worker: float = 0
    result: float = 0

    def on_driver(self, budget: Budget, tasks: int) -> float:
        """Return the driver's peak with so many tasks under way. Without workers, it runs them itself."""
        if budget.workers:
            return _SLACK_BYTES + self.driver + (tasks + 1) * self.result
        return _SLACK_BYTES + self.driver + tasks * (self.task + self.result)

    def on_worker(self, budget: Budget, tasks: int) -> float:
        """Return one worker's peak with so many tasks under way."""
        each = min(budget.worker_threads, tasks)
        return self.every_worker + each * (self.task + self.result) if budget.workers else 0

    def fits(self, budget: Budget, tasks: int) -> bool:
        on_workers = not budget.workers or self.on_worker(budget, tasks) <= budget.worker
        return on_workers and self.on_driver(budget, tasks) <= budget.driver

    def refusal(self, budget: Budget, tasks: int, what: str, fix: str) -> TooSmallError:
        """Return the error that says how much memory ``what`` needs, and offers ``fix`` or a higher limit."""
        if self.on_driver(budget, tasks) > budget.driver:
            needed = _rounded_up(1.02 * (self.on_driver(budget, tasks) + budget.reserved))
            return TooSmallError(
                f"{what} needs {size_text(needed)} of memory, but memory_limit is {size_text(budget.limit)}. "
                f"{fix}, or raise the limit.",
                needed,
            )
        needed = budget.worker_limit_for(self.on_worker(budget, tasks))
        return TooSmallError(
            f"{what} needs workers with a memory limit of {size_text(1.02 * needed)}, but one has "
            f"{size_text(budget.worker_limit)}. {fix}, or give the workers more memory or fewer threads.",
            needed,
        )
