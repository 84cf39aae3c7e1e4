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
    #: In banded ridge, the terms of the kernel that each target weighs for itself.
    bands: int = 0
    #: Where rows are added to a model: the earlier ones that may be solved again with them.
    earlier_rows: int = 0

    @property
    def solves(self) -> float:
        return self.folds * self.fold_solves + self.final_solves

    @property
    def repeated(self) -> bool:
        return self.solves > 1

    def seconds(self, prepare: float, solve: Callable[[float, int], float]) -> float:
        """Return the time of all the work.

        ``prepare`` is the time to prepare one solver. ``solve`` gives the time of one ridge problem, from the share of
        the rows that it fits and the number of its penalties.
        """
        folds = self.folds * self.fold_solves * solve(self.share, self.penalties) if self.folds else 0
        # The best width is seldom the last, so it is prepared again.
        again = prepare if self.widths > 1 else 0
        return self.widths * (prepare + folds) + again + self.final_solves * solve(1, 1)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a problem, and the traits of its kernel."""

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
    #: The number of the trend's terms, or zero without a trend.
    terms: int
    work: Work

    @property
    def columns(self) -> int:
        """The number of right-hand sides that are solved at once."""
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
        """Return the bytes of coefficients that wait for the other targets' solves, with their joined copy."""
        copies = 0
        if self.targets != self.outputs or self.work.joint:
            copies += 3 * self.work.fold_penalties
        if self.work.joint:
            copies += 24
        return 8.0 * size * self.outputs * copies


@dataclass(frozen=True)
class Request:
    """What a solver, an operator or a preconditioner is asked to plan for."""

    shape: Shape
    settings: Settings
    budget: Budget
    free_disk: float
    #: Whether ``partial_fit`` is going to add rows to the model.
    rows_follow: bool = False

    @property
    def threads(self) -> int:
        """The number of threads that run tasks: the workers', or without workers the driver's."""
        return self.budget.workers * self.budget.worker_threads or self.budget.threads

    @property
    def distinct_penalties(self) -> int:
        """The number of different penalties that the targets are given."""
        return len(np.unique(self.settings.penalty or 1.0))

    @property
    def distinct_shifts(self) -> int:
        """The most different penalties that one solve may be given."""
        return self.shape.work.penalties * (self.shape.targets if isinstance(self.settings.penalty, list) else 1)

    @property
    def least_penalty(self) -> float:
        """The smallest penalty that is given, as alpha for rows without weights; 1 if none is given."""
        penalty = self.settings.penalty
        if penalty is None:
            return 1.0
        least = float(np.min(penalty))
        return least if self.settings.lam is None else least * self.shape.rows
