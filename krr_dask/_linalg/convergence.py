"""The scalars of conjugate gradients: when a true residual is due, and what follows from it.

Products run in float32 while that helps: before their rounding errors catch up with the running residual, it is
replaced by the true one in float64, and the search directions are kept. This is residual replacement (van der Vorst and
Ye, 2000). Only a true residual can end a column.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from krr_dask._records import Record, stored
from krr_dask._types import Array, Precision

#: How far the running residual may fall on float32 products before it is recomputed, unless its goal is near.
_FLOAT32_DROP = 1e-3
_NEAR = 20
#: The share of the running residual that the expected rounding error may reach.
_DRIFT = 0.1
#: Less drift keeps the directions conjugate and saves steps. That repays a true residual after this many of them.
_SMALL_DRIFT, _REPAID_STEPS = 0.01, 12
#: Float32 repays its true residuals only if they are this many steps apart.
_FEWEST_STEPS = 3
#: The most steps between two true residuals, in float32 and in float64.
_CHECK_STEPS = {True: 80, False: 250}


def with_columns(array: Array, columns: Array, values: Array | bool | float) -> Array:
    """Return a copy with some columns replaced. No state changes in place, so an interrupt can save any."""
    changed = array.copy(order="K")
    changed[..., columns] = values
    return changed


@dataclass(frozen=True)
class Turn:
    """What CG does next."""

    #: Whether it takes a step, in the ``running`` columns. If not, a true residual is due.
    is_step: bool
    running: Array
    #: Whether rounding errors call for that residual, and whether it is the last.
    is_drifting: bool
    is_last: bool


@dataclass(frozen=True, kw_only=True)
class Convergence(Record):
    """How far CG has come. Each vector has an entry for each right-hand side."""

    #: The smallest norm of a true residual so far.
    best_norm: Array = stored("best_norm")
    #: The residual norm at which each column has converged, and whether it is still being solved.
    goal: Array = stored("goal")
    open: Array = stored("open")
    #: Columns that lost positive curvature and wait for the next true residual.
    broken: Array = stored("broken")
    #: Whether products are still made in float32.
    in_float32: bool = stored("fast")
    steps: int = stored("steps")
    #: The step at which the residual was last replaced by the true one.
    checked_at: int = stored("checked_at")
    #: The largest residual norm, in units of its goal, after each step.
    history: Array = stored("history")
    #: The error of a float32 product with a unit vector, and each column's squared steps since its true residual.
    noise: float = stored("noise", 0.0)
    moved: Array | float = stored("moved", 0.0)

    @property
    def precision(self) -> Precision:
        return np.float32 if self.in_float32 else np.float64

    @classmethod
    def at_start(cls, norms: Array, goal: Array, precision: Precision, /, **others: Any) -> Self:
        """Return the state before the first step, where the true residuals have these norms."""
        return cls(
            best_norm=norms,
            goal=goal,
            open=norms > goal,
            broken=np.zeros(len(goal), bool),
            in_float32=precision is np.float32,
            steps=0,
            checked_at=0,
            history=np.zeros(0),
            **others,
        )

    def turn(self, norms: Array, max_steps: int) -> Turn:
        """Decide what to do next, given the norms of the running residuals."""
        floor = (_FLOAT32_DROP if self.in_float32 else 0.0) * self.best_norm
        check_below = np.where(floor > _NEAR * self.goal, floor, 0.8 * self.goal)
        running = self.open & ~self.broken & (norms > check_below)
        drift = (self.noise if self.in_float32 else 0.0) * np.sqrt(self.moved)
        share = _SMALL_DRIFT if self.steps - self.checked_at >= _REPAID_STEPS else _DRIFT
        is_drifting = bool(np.any(running & (drift > np.maximum(share * norms, 0.4 * self.goal))))
        # An easy column that waits for its true residual must not lose its steps to a hard one.
        waiting = np.any(self.open & ~running & (norms > self.goal))
        patience = min(_CHECK_STEPS[self.in_float32], (max_steps - self.checked_at) / 3 if waiting else np.inf)
        is_overdue = self.steps - self.checked_at >= max(patience, 1)
        is_last = self.steps >= max_steps
        return Turn(bool(running.any()) and not (is_drifting or is_overdue or is_last), running, is_drifting, is_last)

    def after_step(self, norms: Array, columns: Array, has_curvature: Array, distances: Array) -> Self:
        """Count a step that moved these columns so far, and left the running residuals with these norms."""
        worst = np.max(norms[self.open] / np.maximum(self.goal[self.open], 1e-300))
        return self.replace(
            broken=with_columns(self.broken, columns, ~has_curvature),
            steps=self.steps + 1,
            history=np.append(self.history, worst),
            moved=self.moved + with_columns(np.zeros(len(self.goal)), columns, distances**2),
        )

    def after_true_residual(self, turn: Turn, norms: Array, drift: Array) -> tuple[Self, Array, Array]:
        """Close the columns that have converged or are stuck, and leave float32 if it has stopped making progress.

        The arguments are the norms of the open columns' true residuals, and of their differences from the running ones.
        It also returns the columns whose directions must restart, and those whose solution is the best so far.
        """
        columns = np.flatnonzero(self.open)
        before = self.best_norm[columns]
        unmet = ~(norms <= self.goal[columns])
        moved = np.sqrt(self.moved + np.zeros(len(self.goal)))[columns]
        drifted = ~(drift < 0.5 * norms) | self.broken[columns]
        if self.in_float32:
            gained = norms < 0.1 * before
            hurried = turn.is_drifting and self.steps - self.checked_at < _FEWEST_STEPS
            failed = unmet & ~gained & (drifted | (hurried & (drift > 0.5 * _DRIFT * norms)))
            in_float32 = not failed.any()
            stuck = np.zeros(len(columns), bool)
        else:
            in_float32 = False
            stuck = (~turn.running[columns] | drifted) & ~(norms < 0.5 * before)
        judged = self.replace(
            best_norm=with_columns(self.best_norm, columns, np.fmin(norms, before)),
            open=with_columns(self.open, columns, unmet & ~stuck & (not turn.is_last)),
            broken=np.zeros_like(self.broken),
            in_float32=in_float32,
            checked_at=self.steps,
            noise=float(np.divide(drift, moved, out=np.zeros(len(columns)), where=moved > 0).max()),
            moved=0.0,
        )
        return judged, columns[drifted], columns[norms < before]
