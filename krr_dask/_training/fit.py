"""Solving a problem for given penalties, and making the model."""

import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from krr_dask._blocked.passes import sample
from krr_dask._data.rows import Block, Rows
from krr_dask._model.model import Model, working_kernel
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import Ridge, Solution, Solver
from krr_dask._solvers.make import make_solver
from krr_dask._training.newton import Newton
from krr_dask._training.planning import make_plan, shape_of
from krr_dask._training.problem import Data, Problem, prepared
from krr_dask._training.rowwise import robust_spread
from krr_dask._types import Array
from krr_dask.errors import InputError


def solver_for(context: Context, problem: Problem) -> Solver:
    kernel = working_kernel(problem.settings, problem.features, problem.scaler)
    return make_solver(
        context, problem.rows, kernel, problem.settings, problem.plan, problem.seed, problem.survey.y_mean
    )


def _one_target(block: Block, column: int) -> Block:
    return block.replace(y=block.y[:, column : column + 1])


def _joined(solutions: Sequence[Solution]) -> Solution:
    longest = max(solutions, key=lambda solution: solution.steps)
    names = ("coefficients", "intercept", "residual", "gap", "converged", "signal")
    columns = {name: np.concatenate([getattr(solution, name) for solution in solutions], axis=-1) for name in names}
    return Solution(**columns, steps=longest.steps, history=longest.history)  # type: ignore[arg-type]


def newton_path(context: Context, problem: Problem, solver: Solver, rows: Rows, alphas: Array) -> Solution:
    """Each target alone, its penalties from the largest down, each warm-starting the next."""
    loss, found = problem.settings.make_loss(), {}
    labels = sample(context, rows.map(Block.without_features), 20_000, 0)
    for target in range(rows.targets):
        own, warm = rows.map(partial(_one_target, column=target), targets=1), None
        spread = robust_spread(labels.y[:, target], labels.w)
        for position in np.argsort(-alphas[:, target], kind="stable").tolist():

            def work(
                inner: Context,
                own: Rows = own,
                alpha: float = alphas[position, target],
                spread: float = spread,
                warm: Solution | None = warm,
            ) -> dict:
                return vars(Newton(inner, solver, own, loss, alpha, spread).run(warm))

            warm = found[position, target] = Solution(**context.once(f"target{target}-penalty{position}", work))
    return _joined([found[key] for key in sorted(found)])


def _report(solution: Solution, problem: Problem) -> None:
    settings = problem.settings
    if solution.least_squares:
        message = (
            "The system is singular or indefinite, so it was solved by least squares. A larger penalty avoids that."
        )
        warnings.warn(message, LinAlgWarning, stacklevel=2)
    if not solution.converged.all():
        measure = "residual" if settings.is_ridge else "gap"
        warnings.warn(
            f"The {problem.plan.solver} solver did not converge: after {solution.steps} iterations the "
            f"relative {measure} is "
            f"{solution.residual.max():.1e}, above tol={settings.tol:g}. Raise the penalty, tol, max_iter "
            "or memory_limit.",
            ConvergenceWarning,
            stacklevel=2,
        )


def finish(context: Context, problem: Problem, solver: Solver, alphas: Array) -> Model:
    """Fit all the rows at one penalty for each target."""
    settings, plan = problem.settings, problem.plan
    if not settings.is_ridge:
        solution = newton_path(context.within("final"), problem, solver, solver.rows, alphas[None])
    elif plan.components is None:
        solution = solver.solved(context, "final", Ridge(solver.rows, alphas[None]))
    else:  # not from a checkpoint of the answer, since the model also needs what the solver gathers on the way
        solution = solver.solve(context.within("final"), Ridge(solver.rows, alphas[None]))
    if not np.isfinite(solution.coefficients).all():
        raise InputError("The fit overflowed. Scale the features and the targets to moderate sizes.")
    _report(solution, problem)
    basis, coefficients, arrays = solver.export(context, solution.coefficients)
    facts = {
        "solver": plan.solver,
        "route": plan.route,
        "tiles": plan.tiles,
        "reason": plan.reason,
        "approximate": plan.approximate,
        "n_components": None if plan.components is None else len(coefficients),
        "alpha": alphas.tolist(),
        "n_train": problem.rows.count,
        "converged": bool(solution.converged.all()),
        "iterations": int(solution.steps),
        "resumed_from": context.progress.resumed_from,
        "preconditioner_rank": int(solution.rank),
        "residual": solution.residual.tolist(),
        "duality_gap": solution.gap.tolist(),
        "history": solution.history.tolist(),
    }
    arrays["signal_variance"] = solution.signal / problem.survey.active
    return Model(
        settings,
        problem.features,
        problem.scaler,
        basis,
        coefficients,
        solution.intercept,
        alphas,
        facts,
        arrays,
        problem.classes,
    )


def fit(context: Context, data: Data, settings: Settings) -> Model:
    if isinstance(settings.length_scale, str):
        raise InputError(
            f"length_scale={settings.length_scale!r} is learned by tuning. Use KernelRidgeCV, or tune: in a job."
        )
    kernel, shape = shape_of(data, settings)
    with prepared(context, data, settings, make_plan(context, kernel, settings, shape)) as (context, problem):
        return finish(context, problem, solver_for(context, problem), problem.alphas())
