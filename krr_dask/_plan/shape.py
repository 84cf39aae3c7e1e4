"""All that a plan knows of the problem."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from krr_dask._runtime.budget import Budget
from krr_dask._settings import Settings
from krr_dask.kernels._bound import Traits

#: The softmax scores this many models at once: its own, a new direction, and its last steps.
SOFTMAX_LAYERS = 5


@dataclass(frozen=True, kw_only=True)
class Work:
    """The ridge problems that one solver will be given."""

    #: Fits that hold rows out, the share of the rows that each trains on, and the penalties that it solves at once.
    folds: int = 0
    share: float = 1.0
    penalties: int = 1
    #: The penalties that each such fit tries in all.
    fold_penalties: int = 1
    #: Whether smaller ones follow while they score better.
    open_ended: bool = False
    #: Whether the folds' test parts divide the rows, so that one summary of each serves them all.
    divided: bool = False
    #: Whether leave-one-out replaces the folds, where the solver can do it.
    leave_one_out: bool = False
    #: Kernel widths, each with a solver and folds of its own.
    widths: int = 1
    #: Ridge problems in each of those fits, and in the final one: more than one for Newton's method.
    fold_solves: float = 1
    final_solves: float = 1
    #: Whether they are a softmax's, which keeps its last steps beside them.
    joint: bool = False

    @property
    def solves(self) -> float:
        return self.folds * self.fold_solves + self.final_solves

    @property
    def repeated(self) -> bool:
        return self.solves > 1

    def seconds(self, prepare: float, solve: Callable[[float, int], float]) -> float:
        """All of it, from the time to prepare a solver and to ``solve`` a share of the rows for some penalties."""
        folds = self.folds * self.fold_solves * solve(self.share, self.penalties) if self.folds else 0
        # The best width is seldom the last, so it is prepared again.
        return self.widths * (prepare + folds) + (self.widths > 1) * prepare + self.final_solves * solve(1, 1)


@dataclass(frozen=True, kw_only=True)
class Shape:
    rows: int
    features: int
    #: Columns of y, and how many of them one ridge problem solves.
    outputs: int
    targets: int
    row_bytes: float
    #: The most rows in one block of the input.
    block_rows: int
    in_memory: bool
    kernel: Traits
    #: Width of the kernel's explicit feature map, if it has one.
    map_width: int | None
    #: Of the trend.
    terms: int
    work: Work

    @property
    def columns(self) -> int:
        return self.targets * self.work.penalties

    @property
    def label_bytes(self) -> float:
        return 8.0 * self.rows * (self.outputs + 2)

    @property
    def data_bytes(self) -> float:
        return self.rows * self.row_bytes + self.label_bytes

    @property
    def score_bytes(self) -> float:
        """The models' values at all the rows, which Newton's method keeps between passes if the rows are kept."""
        columns = (SOFTMAX_LAYERS + 1) * self.outputs if self.work.joint else 0
        return 8.0 * self.rows * (columns + 6) if self.work.repeated else 0

    @property
    def _block_columns(self) -> int:
        """The most values that a task holds for each row of its block, beside the features."""
        # A fold scores every penalty at once, even where they were solved one by one.
        scored = max(self.columns, self.outputs * self.work.fold_penalties)
        # A block's layers are made while the last one's are still held.
        layered = (2 * SOFTMAX_LAYERS + 4) * self.outputs if self.work.joint else 0
        return max(4 * scored, layered) + 12

    @property
    def reading_bytes(self) -> float:
        """One task's copies of a block, and what the allocator keeps of small ones after they are freed."""
        block = self.block_rows * self.row_bytes
        return 3 * block + min(4 * block, 32e6) + 8 * self.block_rows * self._block_columns

    def result_bytes(self, size: int) -> float:
        """Coefficients of targets that are solved one at a time, which wait for the rest, and their joined copy."""
        waiting = 3 * self.work.fold_penalties * (self.targets != self.outputs or self.work.joint)
        return 8.0 * size * self.outputs * (waiting + 24 * self.work.joint)


@dataclass(frozen=True)
class Request:
    """What a solver, an operator or a preconditioner is asked to plan for."""

    shape: Shape
    settings: Settings
    budget: Budget
    free_disk: float

    @property
    def threads(self) -> int:
        """That run tasks."""
        return self.budget.workers * self.budget.worker_threads or self.budget.threads

    @property
    def least_penalty(self) -> float:
        """As alpha, if the rows have no weights."""
        penalty, rows = self.settings.penalty, 1 if self.settings.lam is None else self.shape.rows
        return 1.0 if penalty is None else float(np.min(penalty)) * rows
