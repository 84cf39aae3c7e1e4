"""Solvers for growing sets of ranked rows, each of which takes over the arithmetic of the set before."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from krr_dask._jobs.curve.nesting import between
from krr_dask._linalg.factor import EPSILON, cholesky_in_place
from krr_dask._plan.shape import Work
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import RidgeProblem, Solution, Solver
from krr_dask._solvers.exact.dense import DensePlan, DenseSolver
from krr_dask._solvers.exact.dual import Dual, DualAnswer
from krr_dask._solvers.features.one_pass import GramSolver, OnePassSolver
from krr_dask._solvers.features.qr import QRSolver
from krr_dask._solvers.features.routes import FeaturePlan
from krr_dask._solvers.method import Plan, Training
from krr_dask._tiles.base import spans
from krr_dask._training.fit_plan import plan_fit
from krr_dask._training.problem import Data
from krr_dask._types import Array, State
from krr_dask.errors import BudgetError

#: Sets that double are together about one more fit, and need room for one more summary.
_WORK = Work(folds=1, share=0.5, divided=True)


class LeadingBlocks(DenseSolver):
    """A dense solver that factorises once for all the sets.

    With the rows in the order of their ranks, each set's Cholesky factor is a leading block of the largest one's.

    The factor lies below the diagonal of the one matrix, and the system stays above it.
    """

    _factor: Array | None = None
    _definite = True

    def _factorise(self, context: Context, shift: float) -> None:
        """Put the weighted, shifted kernel matrix in the order of the ranks, and factorise it in place."""
        labels = self.rows.block(0)
        assert labels.key is not None
        active = labels.w > 0
        order = np.argsort(labels.key[active])
        self._places = np.flatnonzero(active)[order]
        matrix = self._weighted(context, active, np.sqrt(labels.w[active]))
        with context.progress.stage("factorisation"):
            for part in spans(len(order), 256):
                matrix[part] = matrix[part].take(order, axis=1)
            for part in spans(len(order), 256):
                matrix[:, part] = matrix[order, part]
            self._diagonal = matrix.diagonal() + shift
            np.fill_diagonal(matrix, self._diagonal)
            self._definite = cholesky_in_place(matrix, context.budget.threads) and bool(
                np.all(matrix.diagonal() ** 2 > 8 * EPSILON * self._diagonal)
            )
        self._factor = matrix if self._definite else None

    def _padded(self, values: Array) -> Array:
        """Add zeros beyond a set's rows. They stand in for cutting the matrix, which would copy it."""
        return np.pad(values, [(0, len(self._places) - len(values)), (0, 0)])

    def _inverse_times(self, factor: Array, right: Array) -> Array:
        half = scipy.linalg.solve_triangular(factor, self._padded(right), lower=True, check_finite=False)
        half[len(right) :] = 0
        return scipy.linalg.solve_triangular(factor, half, lower=True, trans="T", check_finite=False)[: len(right)]

    def _system_times(self, factor: Array, u: Array) -> Array:
        pivots = factor.diagonal().copy()
        np.fill_diagonal(factor, self._diagonal)
        product = scipy.linalg.blas.dsymm(1.0, factor.T, self._padded(u), lower=1)
        np.fill_diagonal(factor, pivots)
        return product[: len(u)]

    def _solve(self, context: Context, dual: Dual, problem: RidgeProblem) -> DualAnswer:
        if self._factor is None and self._definite:
            self._factorise(context, dual.shifts[0])
        if self._factor is None:  # the smaller sets may still be definite
            return super()._solve(context, dual, problem)
        basis = dual.free.basis
        count = len(dual.shifts)
        order = (np.cumsum(dual.active) - 1)[self._places[: len(dual.scale)]]
        back = np.argsort(order)
        with context.progress.stage("factorisation"):
            solved = self._inverse_times(self._factor, np.hstack([dual.right, basis])[order])[back]
            u, extra = np.split(solved, [count], axis=1)
            u = u - extra @ (np.linalg.pinv(basis.T @ extra) @ (basis.T @ u - dual.total))
            remainder = dual.right - self._system_times(self._factor, u[order])[back]
        return DualAnswer(u, remainder, dual.norms(remainder) <= problem.tol * dual.reference)


@dataclass(frozen=True, kw_only=True)
class _LeadingBlocksPlan(DensePlan):
    def prepare(self, context: Context, training: Training) -> Solver:
        return LeadingBlocks(context, training, self)


class RunningSums(OnePassSolver):
    """A one-pass solver whose summary of the rows grows from set to set.

    Each row goes into the summary once, with the first set that holds it.
    """

    def solve_first(self, outer: Context, context: Context, size: int, problem: RidgeProblem) -> Solution:
        """Solve on the first ``size`` ranked rows.

        The summary is checkpointed in ``outer``, since it outlives one set.
        """
        sums: State = dict(outer.load("sums") or {"rows": 0})
        done = sums.pop("rows")
        if done > size:
            sums = {}
            done = 0
        if done < size:
            share = (size - done) / self.rows.count
            more = self._summary(context, between(self.rows, done, size), f"from{done}", problem, share)
            sums = self._merged(sums, {name: np.copy(value) for name, value in more.items()}) if done else more
            outer.record("sums", sums | {"rows": size})
        with context.progress.stage("factorisation"):
            return self._solve(context, sums, problem)


class _RunningGram(RunningSums, GramSolver):
    pass


class _RunningQR(RunningSums, QRSolver):
    pass


def _with_running_sums(plan: Plan) -> Plan:
    running: dict[type, type[RunningSums]] = {GramSolver: _RunningGram, QRSolver: _RunningQR}
    if isinstance(plan, FeaturePlan) and plan.solver in running:
        return replace(plan, solver=running[plan.solver])
    return plan


def _one_factor(context: Context, data: Data, settings: Settings, why: str) -> Plan:
    plan = plan_fit(context, data, settings.replace(solver="dense"))[0]
    return _LeadingBlocksPlan(**vars(replace(plan, reason=why)))


def shared_plans(context: Context, data: Data, settings: Settings) -> list[Plan]:
    """Return the plans for the largest set, the best first. All give the models that the job's solver would."""
    one_shift = settings.is_ridge and settings.lam is None and len(np.unique(settings.alpha or 1.0)) == 1
    if one_shift and settings.solver == "dense":
        return [_one_factor(context, data, settings, "it was asked for")]
    plans = plan_fit(context, data, settings, _WORK)
    if not settings.is_ridge:
        return plans
    if one_shift and settings.solver != "cg" and plans[0].method.model_kind.is_dual:
        with suppress(BudgetError):
            factor = _one_factor(context, data, settings, "one factorisation serves every size")
            is_quicker = plans[0].method is factor.method or factor.cost.seconds < plans[0].cost.seconds
            others = [plan for plan in plans if plan.method is not factor.method]
            return [factor, *others] if is_quicker else [*others, factor]
    return list(map(_with_running_sums, plans))
