"""What every solver is asked and what it answers."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from krr_dask._data.rows import Rows, Step
from krr_dask._linalg import cg
from krr_dask._model.basis import Basis
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once
from krr_dask._types import Array

DEFAULT_STEPS = 500


@dataclass(frozen=True)
class Solution(Record):
    """The answer to a ``RidgeProblem``, with one column for each penalty and target, the targets changing fastest."""

    #: In the solver's own coordinates; ``Solver.export`` turns them into a model's.
    coefficients: Array = stored("coefficients")
    intercept: Array = stored("intercept")
    residual: Array = stored("residual")
    gap: Array = stored("gap")
    converged: Array = stored("converged")
    #: y'c, which is the minimum of the ridge objective over the penalty.
    signal: Array = stored("signal")
    steps: int = stored("steps")
    #: The largest relative residual, or gap, after each step.
    history: Array = stored("history")
    rank: int = stored("rank", 0)
    least_squares: bool = stored("least_squares", False)


@dataclass(frozen=True)
class RidgeProblem:
    """Minimise ``sum(w (y - f)^2 - 2 linear f) + alpha |f|^2`` over the given view of the solver's rows."""

    rows: Rows
    #: Shape (penalties, targets).
    alphas: Array
    #: The relative residual to reach, and the most steps.
    tol: float
    max_steps: int = DEFAULT_STEPS
    #: A warm start in the solver's coordinates, and its intercept. The rows' ``f`` holds its values.
    start: Array | None = None
    start_intercept: Array | float = 0.0
    #: For a rough step that its caller corrects: stop at this unnormalised duality gap, and not at ``tol``.
    gap: float | None = None

    def replace(self, **changes: Any) -> "RidgeProblem":
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class Exported:
    """A solver's share of a model: the basis, and the coefficients in that basis."""

    basis: Basis
    coefficients: Array
    #: What the posterior needs, and a linear kernel's coefficients.
    arrays: dict[str, Array] = field(default_factory=dict)


class Solver(ABC):
    """A ridge solver, prepared once and then asked for any weights, penalties, linear term and warm start."""

    #: The rows that problems are posed on. For the exact solvers they are the labels alone.
    rows: Rows
    #: The length of a column of coefficients.
    size: int
    #: Whether the rows that ``scored`` is asked to keep stay in memory.
    keeps_scores = True
    #: Set if its plan found the data unsuited, and took this route in place of its own.
    route: str | None = None
    #: A factorisation, with ``nbytes``, that a fit with more rows can extend. Before a solve, it is an earlier fit's.
    cached_factor: Any = None
    #: Whether rows may be added later, so that the factorisation is worth keeping.
    grows = False

    @property
    def facts(self) -> dict[str, Any]:
        """The fields that this solver adds to a model's ``Facts``."""
        return {}

    @abstractmethod
    def solve(self, context: Context, problem: RidgeProblem) -> Solution:
        """Solve the problem for each of its penalties and targets."""

    def solved(self, context: Context, name: str, problem: RidgeProblem) -> Solution:
        """Return the answer of ``solve``, from the checkpoint of this name if there is one."""
        return once(context, name, Solution, lambda inner: self.solve(inner, problem))

    def solve_last(self, context: Context, name: str, problem: RidgeProblem) -> Solution:
        """Solve the problem whose answer ``export`` will be given."""
        return self.solved(context, name, problem)

    def solve_fold(
        self, context: Context, number: int, problem: RidgeProblem, parts: Sequence[Step] | None
    ) -> Solution:
        """Solve without one fold. ``parts``, if given, divide all the rows, and ``parts[number]`` is left out."""
        return self.solved(context, f"fold{number}", problem)

    def leave_one_out(self, context: Context, alphas: Array) -> Array:
        """Return the weighted mean squared error for each penalty and target, if the plan ``leaves_one_out``."""
        raise NotImplementedError

    @abstractmethod
    def image(self, coefficients: Array) -> Array:
        """Return the vectors whose dot product with the coefficients is ``|f|^2``: for dual coefficients, ``K c``."""

    def next_image(self, coefficients: Array) -> Array:
        """Return the ``image`` of a column, more cheaply if it differs from the last one given here in few places."""
        return self.image(coefficients)

    @abstractmethod
    def scored(self, context: Context, rows: Rows, image: Array, intercept: Array, keep: bool = False) -> Rows:
        """Return the rows with ``f`` filled in. With ``keep``, they are held for several passes if they fit."""

    @abstractmethod
    def represent(self, context: Context, rows: Rows) -> Array:
        """Return the coefficients of the function ``sum(linear_i k(x_i, .))``."""

    def with_multipliers(self, rows: Rows, multipliers: Array) -> Rows:
        """Return the rows with ``linear`` set to these coefficients, if the solver has one for each row."""
        return rows

    @abstractmethod
    def export(self, context: Context, coefficients: Array, with_posterior: bool) -> Exported:
        """Return the model's basis and coefficients; ``with_posterior``, also what deviations and added rows need."""


def per_column(values: Array, alphas: Array) -> Array:
    """Repeat what is given for each target, along the last axis, once for each penalty."""
    return np.tile(values, len(alphas))


def relative(norms: Array, reference: Array) -> Array:
    """Return the norms over their references, or as they are where a reference is zero."""
    return norms / np.where(reference > 0, reference, 1.0)


def over_penalty(objective: Array, shifts: Array) -> Array:
    """Return each objective over its penalty, or NaN where that is zero."""
    return np.divide(objective, shifts, out=np.full(len(shifts), np.nan), where=shifts > 0)


def iterate(
    context: Context, system: cg.LinearSystem, state: cg.CGState, max_steps: int, tolerance: float
) -> cg.CGState:
    """Run CG to its end, from a fresh state or a checkpoint, recording every step."""
    with context.progress.stage("conjugate gradients"):
        context.progress.resumed(state.steps, "iteration")
        while state.open.any():
            state = cg.advance(system, state, max_steps)
            context.record("cg", state.to_state())
            if state.steps:
                span = math.log(max(state.history.max(), 2))
                left = math.log(max(state.history.min(), 1))
                detail = f"iteration {state.steps}, residual {state.history[-1] * tolerance:.1e}"
                context.progress.update(detail, 1 - left / span)
    return state
