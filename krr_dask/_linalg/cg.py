"""Preconditioned conjugate gradients on many columns, as a step from one explicit state to the next.

Columns share each product but keep their own scalars. Products run in float32 while that helps: before
their rounding errors catch up with the running residual, it is replaced by the true one in float64, and
the search directions are kept. This is residual replacement (van der Vorst and Ye, 2000). Only a true
residual can end a column.

Block CG would save about a tenth of the steps, which is less than its extra columns add to each product.
"""

from dataclasses import dataclass
from typing import Protocol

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
_FEWEST_STEPS = 4
#: The most steps between two true residuals, in float32 and in float64.
_CHECK_STEPS = {True: 80, False: 250}


class LinearSystem(Protocol):
    """A symmetric positive definite system. ``columns`` says which of its columns the vectors belong to."""

    def apply(self, vectors: Array, columns: Array, precision: Precision) -> Array:
        """Return the system's product with the vectors, in at least this precision."""

    def residual(self, solution: Array, columns: Array) -> Array:
        """Return the true residual, computed afresh in float64."""

    def precondition(self, residuals: Array, columns: Array) -> Array:
        """Apply the preconditioner's inverse to the residuals."""


@dataclass(frozen=True)
class CGState(Record):
    """All that CG needs to go on. Each matrix has a column, and each vector an entry, for each right-hand side."""

    solution: Array = stored("solution")
    residual: Array = stored("residual")
    direction: Array = stored("direction")
    #: The last product over its curvature, ``A p / p'A p``; zero restarts the column.
    conjugate: Array = stored("conjugate")
    #: The solution with the smallest true residual so far, and that residual's norm.
    best: Array = stored("best")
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


def _norms(vectors: Array) -> Array:
    return np.sqrt(column_dots(vectors, vectors))


def column_dots(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->j", a, b)


def _with(array: Array, columns: Array, values: Array | bool | float) -> Array:
    """Return a copy with some columns replaced. No state changes in place, so an interrupt can save any."""
    changed = array.copy(order="K")
    changed[..., columns] = values
    return changed


def start(solution: Array, residual: Array, goal: Array, precision: Precision, noise: float = 0.0) -> CGState:
    """Return the first state. ``noise`` is a guess at the rounding error, which each true residual corrects."""
    norms = _norms(residual)
    zeros = np.zeros_like(solution)
    return CGState(
        solution=solution,
        residual=residual,
        direction=zeros,
        conjugate=zeros,
        best=solution,
        best_norm=norms,
        goal=goal,
        open=norms > goal,
        broken=np.zeros(len(goal), bool),
        in_float32=precision is np.float32,
        steps=0,
        checked_at=0,
        history=np.zeros(0),
        noise=noise,
    )


def advance(system: LinearSystem, state: CGState, max_steps: int) -> CGState:
    """Make one product: a CG step, or a true residual when one is due. Call it while any column is open."""
    norms = _norms(state.residual)
    floor = (_FLOAT32_DROP if state.in_float32 else 0.0) * state.best_norm
    check_below = np.where(floor > _NEAR * state.goal, floor, 0.8 * state.goal)
    running = state.open & ~state.broken & (norms > check_below)
    drift = (state.noise if state.in_float32 else 0.0) * np.sqrt(state.moved)
    share = _SMALL_DRIFT if state.steps - state.checked_at >= _REPAID_STEPS else _DRIFT
    drifting = bool(np.any(running & (drift > np.maximum(share * norms, 0.4 * state.goal))))
    # An easy column that waits for its true residual must not lose its steps to a hard one.
    waiting = np.any(state.open & ~running & (norms > state.goal))
    patience = min(_CHECK_STEPS[state.in_float32], (max_steps - state.checked_at) / 3 if waiting else np.inf)
    overdue = state.steps - state.checked_at >= max(patience, 1)
    if running.any() and not (drifting or overdue) and state.steps < max_steps:
        return step(system, state, np.flatnonzero(running))
    return _replace_residual(system, state, ~running, drifting, last=state.steps >= max_steps)


def step(system: LinearSystem, state: CGState, columns: Array) -> CGState:
    """Take one step of preconditioned CG in the given columns."""
    residual = state.residual[:, columns]
    direction = system.precondition(residual, columns)
    # Conjugating explicitly tolerates a rounded preconditioner and a replaced residual.
    direction = direction - state.direction[:, columns] * column_dots(direction, state.conjugate[:, columns])
    # Unit directions keep float32 products clear of overflow and underflow, whatever the targets' scale.
    direction /= np.maximum(np.abs(direction).max(axis=0), 1e-300)
    product = system.apply(direction, columns, state.precision)
    curvature = column_dots(direction, product)
    positive = curvature > 0
    curvature = np.where(positive, curvature, np.inf)
    length = column_dots(direction, residual) / curvature
    residuals = _with(state.residual, columns, residual - length * product)
    worst = np.max(_norms(residuals)[state.open] / np.maximum(state.goal[state.open], 1e-300))
    return state.replace(
        solution=_with(state.solution, columns, state.solution[:, columns] + length * direction),
        residual=residuals,
        direction=_with(state.direction, columns, direction),
        conjugate=_with(state.conjugate, columns, product / curvature),
        broken=_with(state.broken, columns, ~positive),
        steps=state.steps + 1,
        history=np.append(state.history, worst),
        moved=state.moved + _with(np.zeros(len(state.goal)), columns, (length * _norms(direction)) ** 2),
    )


def _replace_residual(system: LinearSystem, state: CGState, paused: Array, drifting: bool, last: bool) -> CGState:
    """Replace the running residual by the true one, and close the columns that have converged or are stuck.

    ``paused`` marks the columns that were waiting for this, and ``drifting`` says that rounding errors called for it.
    Products switch to float64 if float32 has stopped making progress.
    """
    columns = np.flatnonzero(state.open)
    true_residual = system.residual(state.solution[:, columns], columns)
    norms = _norms(true_residual)
    before = state.best_norm[columns]
    unmet = ~(norms <= state.goal[columns])
    drift = _norms(true_residual - state.residual[:, columns])
    moved = np.sqrt(state.moved + np.zeros(len(state.goal)))[columns]
    drifted = ~(drift < 0.5 * norms) | state.broken[columns]
    if state.in_float32:
        gained = norms < 0.1 * before
        hurried = drifting and state.steps - state.checked_at < _FEWEST_STEPS
        failed = unmet & ~gained & (drifted | (hurried & (drift > 0.5 * _DRIFT * norms)))
        in_float32 = not failed.any()
        stuck = np.zeros(len(columns), bool)
    else:
        in_float32 = False
        stuck = (paused[columns] | drifted) & ~(norms < 0.5 * before)
    better = columns[norms < before]
    return state.replace(
        residual=_with(state.residual, columns, true_residual),
        conjugate=_with(state.conjugate, columns[drifted], 0.0),
        best=_with(state.best, better, state.solution[:, better]),
        best_norm=_with(state.best_norm, columns, np.fmin(norms, before)),
        open=_with(state.open, columns, unmet & ~stuck & (not last)),
        broken=np.zeros_like(state.broken),
        in_float32=in_float32,
        checked_at=state.steps,
        noise=float(np.divide(drift, moved, out=np.zeros(len(columns)), where=moved > 0).max()),
        moved=0.0,
    )
