"""What every solver is asked and what it answers."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from krr_dask._data.rows import Block, Rows, Step
from krr_dask._linalg import cg
from krr_dask._linalg.convergence import Convergence
from krr_dask._model.basis import Basis
from krr_dask._model.parts import Part
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import CheckpointedLoop, once
from krr_dask._settings import Settings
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
    #: For a solver of features, the norm that each residual is relative to.
    reference: Array | float = stored("reference", 0.0)

    @classmethod
    def exact(cls, coefficients: Array, intercept: Array, signal: Array | None = None) -> "Solution":
        """Return the solution of a closed form, which has no residual."""
        zeros = np.zeros(len(intercept))
        return cls(
            coefficients=coefficients,
            intercept=intercept,
            residual=zeros,
            gap=zeros,
            converged=np.ones(len(intercept), bool),
            signal=np.full(len(intercept), np.nan) if signal is None else signal,
            steps=1,
            history=np.zeros(1),
        )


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
    parts: tuple[Part, ...] = ()
    trend_coefficients: Array | None = None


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

    def solve_first(self, context: Context, size: int, problem: RidgeProblem, before: Solution | None) -> Solution:
        """Solve a problem in which the rows of ranks below ``size`` have weight. ``before`` is a smaller set's."""
        return self.solved(context, f"rows{size}", problem)

    def minimise_all(self, context: Context, rows: Rows, settings: Settings, alphas: Array) -> Solution | None:
        """Minimise another loss for every penalty and target, if the solver needs no Newton's method around it."""
        return None

    def minimise_directly(self, context: Context, rows: Rows, settings: Settings, alphas: Array) -> Solution | None:
        """Minimise another loss for one target and penalty, if the solver has a quicker way than Newton's method."""
        return None

    def leave_one_out(self, context: Context, alphas: Array) -> Array:
        """Return the weighted mean squared error for each penalty and target, if the plan ``leaves_one_out``."""
        raise NotImplementedError

    def image(self, coefficients: Array) -> Array:
        """Return the vectors whose dot product with the coefficients is ``|f|^2``: for dual coefficients, ``K c``."""
        return coefficients

    def inner_products(self, first: Array, second: Array) -> Array:
        """Return the matrix of the kernel's inner products between two sets of functions, given by coefficients."""
        return first.T @ self.image(second)

    def next_image(self, coefficients: Array) -> Array:
        """Return the ``image`` of a column, more cheaply if it differs from the last one given here in few places."""
        return self.image(coefficients)

    @abstractmethod
    def scored(self, context: Context, rows: Rows, image: Array, intercept: Array, keep: bool = False) -> Rows:
        """Return the rows with ``f`` filled in. With ``keep``, they are held for several passes if they fit."""

    def represent(self, context: Context, rows: Rows) -> Array:
        """Return the coefficients of the function ``sum(linear_i k(x_i, .))``, which Newton's method needs."""
        raise NotImplementedError

    def with_multipliers(self, rows: Rows, multipliers: Array) -> Rows:
        """Return the rows with ``linear`` set to these coefficients, if the solver has one for each row."""
        return rows

    @abstractmethod
    def export(self, context: Context, coefficients: Array, with_posterior: bool) -> Exported:
        """Return the model's basis and coefficients; ``with_posterior``, also what deviations and added rows need."""


def _weighted_between(block: Block, start: int, stop: int) -> Block:
    assert block.key is not None
    return block.replace(w=block.w * ((start <= block.key) & (block.key < stop)))


def ranks_between(ranked: Rows, start: int, stop: int) -> Rows:
    """Return the view in which only the rows of these ranks have weight. Each row's key is its rank."""
    return ranked.map(partial(_weighted_between, start=start, stop=stop))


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
    loop = CheckpointedLoop(context, "cg", cg.CGState)
    with context.progress.stage("conjugate gradients"):
        context.progress.resumed(state.steps, "iteration")
        while state.open.any():
            state = cg.advance(system, state, max_steps)
            loop.record(state, *cg_progress(state, tolerance))
    return state


def cg_progress(state: Convergence, tolerance: float) -> tuple[str | None, float | None]:
    """Return how far CG has come, in words and as a share of the digits that it has to gain."""
    if state.steps == 0:
        return None, None
    span = math.log(max(state.history.max(), 2))
    left = math.log(max(state.history.min(), 1))
    return f"iteration {state.steps}, residual {state.history[-1] * tolerance:.1e}", 1 - left / span
