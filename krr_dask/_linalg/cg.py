"""Preconditioned conjugate gradients on many columns, as a step from one explicit state to the next.

Columns share each product but keep their own scalars, which ``convergence.py`` follows.

Block CG would save about a tenth of the steps, which is less than its extra columns add to each product.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from krr_dask._linalg.convergence import Convergence, Turn, with_columns
from krr_dask._records import stored
from krr_dask._types import Array, Precision


class LinearSystem(Protocol):
    """A symmetric positive definite system. ``columns`` says which of its columns the vectors belong to."""

    def apply(self, vectors: Array, columns: Array, precision: Precision) -> Array:
        """Return the system's product with the vectors, in at least this precision."""

    def residual(self, solution: Array, columns: Array) -> Array:
        """Return the true residual, computed afresh in float64."""

    def precondition(self, residuals: Array, columns: Array) -> Array:
        """Apply the preconditioner's inverse to the residuals."""


@dataclass(frozen=True, kw_only=True)
class CGState(Convergence):
    """All that CG needs to go on. Each matrix has a column for each right-hand side."""

    solution: Array = stored("solution")
    residual: Array = stored("residual")
    direction: Array = stored("direction")
    #: The last product over its curvature, ``A p / p'A p``; zero restarts the column.
    conjugate: Array = stored("conjugate")
    #: The solution with the smallest true residual so far.
    best: Array = stored("best")


def _norms(vectors: Array) -> Array:
    return np.sqrt(column_dots(vectors, vectors))


def column_dots(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->j", a, b)


def start(solution: Array, residual: Array, goal: Array, precision: Precision, noise: float = 0.0) -> CGState:
    """Return the first state. ``noise`` is a guess at the rounding error, which each true residual corrects."""
    zeros = np.zeros_like(solution)
    vectors = {"solution": solution, "residual": residual, "direction": zeros, "conjugate": zeros, "best": solution}
    return CGState.at_start(_norms(residual), goal, precision, noise=noise, **vectors)


def advance(system: LinearSystem, state: CGState, max_steps: int) -> CGState:
    """Make one product: a CG step, or a true residual when one is due. Call it while any column is open."""
    turn = state.turn(_norms(state.residual), max_steps)
    return step(system, state, np.flatnonzero(turn.running)) if turn.is_step else _replace_residual(system, state, turn)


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
    residuals = with_columns(state.residual, columns, residual - length * product)
    return state.after_step(_norms(residuals), columns, positive, length * _norms(direction)).replace(
        solution=with_columns(state.solution, columns, state.solution[:, columns] + length * direction),
        residual=residuals,
        direction=with_columns(state.direction, columns, direction),
        conjugate=with_columns(state.conjugate, columns, product / curvature),
    )


def _replace_residual(system: LinearSystem, state: CGState, turn: Turn) -> CGState:
    """Replace the running residual of the open columns by the true one."""
    columns = np.flatnonzero(state.open)
    true_residual = system.residual(state.solution[:, columns], columns)
    drift = _norms(true_residual - state.residual[:, columns])
    judged, restarted, improved = state.after_true_residual(turn, _norms(true_residual), drift)
    return judged.replace(
        residual=with_columns(state.residual, columns, true_residual),
        conjugate=with_columns(state.conjugate, restarted, 0.0),
        best=with_columns(state.best, improved, state.solution[:, improved]),
    )
