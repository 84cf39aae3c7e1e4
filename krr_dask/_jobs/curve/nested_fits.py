"""The models of nested training sets, from one solver that is prepared for the largest."""

import logging
from dataclasses import replace

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._model.model import Model
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solution, Solver, ranks_between
from krr_dask._solvers.method import Plan
from krr_dask._solvers.newton.path import newton_path
from krr_dask._training.fit import model_of
from krr_dask._training.problem import Data, Problem, prepared
from krr_dask._types import Array, State
from krr_dask.errors import InputError

_log = logging.getLogger("krr_dask")


def _weights(block: Block, sizes: list[int]) -> State:
    return {"weights": np.array([block.w @ (np.asarray(block.key) < size) for size in sizes])}


def _penalties(context: Context, problem: Problem, sizes: list[int]) -> list[Array]:
    """Return each set's ``alpha``. ``lam`` is a penalty for each unit of weight, and so grows with the set."""
    weights = context.once("weights", lambda inner: sum_blocks(inner, problem.rows, _weights, sizes))["weights"]
    if weights[0] == 0:
        raise InputError(f"None of the {sizes[0]:,} rows of the smallest set has weight. Give larger --sizes.")
    shares = np.ones(len(sizes)) if problem.settings.lam is None else weights / problem.survey.weight
    return [problem.alphas() * share for share in shares]


def _solved(
    context: Context, problem: Problem, solver: Solver, size: int, alphas: Array, before: Solution | None
) -> Solution:
    """Solve on the first ``size`` ranked rows. ``before`` is the solution of the set before, for a warm start."""
    rows = ranks_between(solver.rows, 0, size)
    if not problem.settings.is_ridge:
        return newton_path(context.within(f"rows{size}"), problem.settings, solver, rows, alphas[None])
    return solver.solve_first(context, size, problem.ridge(rows, alphas[None]), before)


def nested_models(context: Context, data: Data, settings: Settings, plan: Plan, sizes: list[int]) -> list[Model]:
    """Fit a model for each size.

    The rows must be ranked. The models share a basis, in which a smaller set's other rows have no coefficient.
    """
    with prepared(context, data, settings, [plan]) as (context, problem):
        penalties = _penalties(context, problem, sizes)
        solver = problem.solver(context)
        models: list[Model] = []
        solution = None
        for size, alphas in zip(sizes, penalties, strict=True):
            _log.info("Fitting %s rows.", f"{size:,}")
            solution = _solved(context, problem, solver, size, alphas, solution)
            if not np.isfinite(solution.coefficients).all():
                raise InputError(f"The fit of {size:,} rows overflowed. Scale the features and the targets.")
            exported = solver.export(context, solution.coefficients, False)
            models.append(model_of(context, problem, solution, exported, alphas))
    return [replace(model, basis=models[-1].basis) for model in models]
