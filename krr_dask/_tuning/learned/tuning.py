"""A fit with the learned kernel: learn it, choose its penalty, fit all the rows, and calibrate the intervals."""

from dataclasses import replace
from functools import partial

import numpy as np

from krr_dask._formats.facts import Tuning
from krr_dask._linalg.threads import serial_blas
from krr_dask._model.model import Model
from krr_dask._model.parts import Importances
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once
from krr_dask._settings import Search
from krr_dask._solvers.base import Solver
from krr_dask._training.fit import finish
from krr_dask._training.problem import Problem
from krr_dask._tuning import outcome
from krr_dask._tuning.folds import Scheme
from krr_dask._tuning.learned import penalty
from krr_dask._tuning.learned.calibration import column_importances, conformal_scale
from krr_dask._tuning.learned.descent import Descent
from krr_dask._tuning.learned.design import Design, make_design
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.learned.effort import EFFORTS
from krr_dask._tuning.learned.nugget import SharedNoise
from krr_dask._tuning.learned.starting import usable
from krr_dask._tuning.learned.terms import Learned
from krr_dask._tuning.learned.variational import Variational, run_together
from krr_dask._tuning.marginal_likelihood import GRID_ROWS, weighted_sample
from krr_dask._tuning.path import Path, PenaltyGrid, given_grid, ridge_weight, searched
from krr_dask._tuning.scores import metric_name
from krr_dask.kernels._base import Kernel, Scaled, Sum


def _learn(
    context: Context, problem: Problem, design: Design, start: WarmStart | None
) -> tuple[Learned, list[Kernel], SharedNoise | None]:
    """Return the model's kernel, the kernels of a small table's folds, and any nugget that repeats call for.

    A large table's kernel is learned without its first fold, and serves all the folds. A small table cannot spare
    those rows, so its kernel is learned from all, and each fold learns its own.
    """
    settings = problem.settings
    pool = design.small_pool or next(design.fold_pools(context, problem))
    effort, of_folds = EFFORTS[settings.effort], []
    start = usable(start, pool.rows.X, effort, design.small_pool is not None)
    earlier = None
    if start is not None:
        effort = effort.warm(design.small_pool is not None)
        earlier = start.kernel(0, _mean_weight(context, problem))
    if design.small_pool is None:
        descent = Descent(pool, effort, problem.seed)
        if earlier is not None:
            descent.start_from(earlier)
        learned = descent.run(context)
    else:
        pools = [pool, *design.fold_pools(context, problem)]
        learners = [Variational(rows, effort, [problem.seed, number]) for number, rows in enumerate(pools)]
        if earlier is not None:
            for learner in learners:
                learner.start_from(earlier)
        learned, *of_folds = run_together(context, learners)
    # So scaled, one penalty is the same multiple of every kernel's noise.
    kernels: list[Kernel] = [Scaled(fold.kernel, learned.noise / fold.noise) for fold in of_folds]
    if design.repeats is None or problem.plan.method.approximate:
        return learned, kernels, None
    return learned, kernels, SharedNoise.of(design.repeats, pool, learned.error, settings.is_ridge)


def _with_kernel(problem: Problem, kernel: Kernel) -> Problem:
    return replace(problem, settings=problem.settings.replace(kernel=kernel), learned=True)


class _Solvers:
    """The solvers of the folds and of the last fit, of which one exists at a time. They are one where they can be."""

    def __init__(self, context: Context, problem: Problem, design: Design, fold_kernels: list[Kernel]) -> None:
        self._context, self._problem, self._design, self._kernels = context, problem, design, fold_kernels
        self._made: dict[str, Solver] = {}

    def _solver(self, name: str, problem: Problem) -> Solver:
        if name not in self._made:
            if self._made:
                self._made.clear()
                (self._context.scratch / "tiles").remove()
            self._made[name] = problem.solver(self._context.within(name) if name else self._context)
        return self._made[name]

    def of_fold(self, number: int) -> Solver:
        problem = replace(self._problem, rows=self._design.rows)
        if self._kernels:
            number //= self._design.folds_per_kernel
            return self._solver(f"kernel{number}", _with_kernel(problem, self._kernels[number]))
        return self._solver("" if self.are_one else "folds", problem)

    @property
    def are_one(self) -> bool:
        return not (self._kernels or self._design.repeats) and self._design.rows is self._problem.rows

    def last(self, problem: Problem) -> Solver:
        return self._solver("", problem)

    def release(self) -> None:
        """Free the memory of the solver that exists."""
        self._made.clear()


def _mean_weight(context: Context, problem: Problem) -> float:
    """Return the mean weight of a row in the ridge problems that the loss comes to."""
    weight = problem.survey.weight / problem.survey.active
    if problem.settings.is_ridge:
        return weight
    return weight * ridge_weight(problem, weighted_sample(context, problem, GRID_ROWS))


def _path(context: Context, validation: penalty.Validation, search: Search, grid: PenaltyGrid) -> Path:
    with context.progress.stage("validation"):
        grid = once(context, "grid", PenaltyGrid, lambda _: grid)
        return searched(context, grid, validation.scores, validation.problem.settings, search.alpha_per_target)


def tune_learned(
    context: Context,
    problem: Problem,
    search: Search,
    scheme: Scheme,
    columns: list[list[int]] | None,
    start: WarmStart | None,
) -> tuple[Model, Tuning]:
    """Return the model and the account of its tuning. ``columns`` lists the features of each input column."""
    with context.progress.stage("learning the kernel"), serial_blas():
        design = make_design(context, problem, search, scheme)
        learned, fold_kernels, nugget = _learn(context, problem, design, start)
    problem, per_target = _with_kernel(problem, learned.kernel), search.alpha_per_target
    solvers = _Solvers(context, problem, design, fold_kernels)
    validation = penalty.Validation(problem, design, solvers.of_fold)

    weight, given = _mean_weight(context, problem), given_grid(problem, search)
    grid = given or penalty.default_grid(learned.noise * weight, design.small_pool is not None)
    path = once(context, "width0", Path, partial(_path, validation=validation, search=search, grid=grid))
    judged = path
    if design.small_pool and not given:
        held_out_worth = design.small_pool.worth * design.held_out / problem.survey.active
        centre = learned.noise * weight * (design.repeats.multiplicity if design.repeats else 1)
        judged = penalty.with_prior(path, centre, held_out_worth, problem.settings)
    _, alphas = outcome.best_of([judged], per_target)
    outcome.warn_of_failures([path])
    if given:
        outcome.warn_of_edge("alpha", alphas, path.grid)
    else:
        penalty.warn_of_ends(path, alphas, problem.settings, per_target)
    positions = (path.alphas[:, None] == alphas).argmax(axis=0)
    values = np.asarray(path.values)[positions, :, np.arange(len(alphas))].T

    final = problem
    if nugget and not given:
        final = _with_kernel(problem, Sum(learned.kernel, nugget.term(float(alphas.mean()), weight)))
        alphas, path = alphas * nugget.penalty_factor, path.replace(alphas=path.alphas * nugget.penalty_factor)
    final = outcome.with_penalties(final, alphas, per_target)
    starts_warm = solvers.are_one and not (problem.calibrates or problem.settings.is_ridge)
    model = finish(context, final, solvers.last(final), alphas, values if starts_warm else None)
    solvers.release()
    model = model.with_parts(Importances(column_importances(context, problem, model, columns)))
    if problem.calibrates:
        held_out = validation.calibration_rows(context)
        model = model.with_parts(conformal_scale(context, design, model, held_out, values))
    metric = metric_name(problem.settings)
    results = outcome.results_table([path], [{}], metric, problem.survey.weight)
    return model, Tuning(metric=metric, cv=design.folds.description, results=results, width={})
