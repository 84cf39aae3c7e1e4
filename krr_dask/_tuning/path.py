"""The path of one kernel width: which penalties to try, and their scores on the folds."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from krr_dask._data.rows import Block, Rows, Step
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import join, over_blocks, sum_blocks
from krr_dask._runtime.progress import paced
from krr_dask._runtime.stages import once
from krr_dask._settings import CALIBRATION_ROWS, Search, Settings
from krr_dask._solvers.base import Solver
from krr_dask._training.newton.path import newton_path
from krr_dask._training.problem import Problem
from krr_dask._tuning.evidence import GRID_ROWS, noise_ratio, weighted_sample
from krr_dask._tuning.folds import Folds, thinned
from krr_dask._tuning.learned.descent import EFFORTS
from krr_dask._tuning.scores import held_out_scores, metric_name
from krr_dask._types import Array, State
from krr_dask.errors import InputError

_log = logging.getLogger("krr_dask")
#: Default penalties, as multiples of the one that the sample suggests.
_RIDGE_GRID = np.logspace(-2.5, 2, 10)
_NEWTON_GRID = np.logspace(-3, 1, 5)
#: The learned kernel comes with a better guess. The smallest four wait.
_LEARNED_GRID = np.logspace(-2.5, 1, 8)
#: A fold of the learned kernel is not thinned to fewer rows than about this.
_FEWEST_ROWS = 1500
#: The best penalty hardly moves with more rows than this, and classes have no intervals to calibrate.
_MOST_CLASS_ROWS = 18_000
#: A mean squared error that falls by less than this share from one penalty to the next has levelled off.
_LEVEL = 2e-3


@dataclass(frozen=True)
class _Grid(Record):
    alphas: Array = stored("alphas")
    #: How many of the smallest wait until the others show that they are wanted.
    waiting: int = stored("waiting", 0)


@dataclass(frozen=True)
class _Scores(Record):
    #: By penalty and target, after the fold if there are several.
    scores: Array = stored("scores")
    converged: Array = stored("converged")
    #: With the learned kernel, by penalty, row and target, from the first fold: f at its ``witnesses`` for a
    #: regression's intervals, or else the coefficients and the intercept, from which the last fit starts.
    values: Array | float = stored("values", 0.0)


@dataclass(frozen=True, kw_only=True)
class Path(_Scores):
    #: The penalties that were tried, and the whole grid.
    alphas: Array = stored("alphas")
    grid: Array = stored("grid")


def penalty_count(settings: Settings, search: Search) -> int:
    default = _LEARNED_GRID[4:] if settings.family.learned else _RIDGE_GRID if settings.is_ridge else _NEWTON_GRID
    return len(search.alphas or search.lams or default)


def _grid(context: Context, problem: Problem, search: Search, noise: float) -> _Grid:
    if search.alphas or search.lams:
        return _Grid(np.array(search.alphas) if search.alphas else np.array(search.lams) * problem.survey.weight)
    settings, sampled = problem.settings, cache(partial(weighted_sample, context, problem, GRID_ROWS))
    centre = noise or noise_ratio(sampled(), problem.kernel, settings.fit_intercept, context.budget.threads)
    if settings.is_ridge and problem.learned:
        return _Grid(centre * _LEARNED_GRID, 4)
    if settings.is_ridge:
        return _Grid(centre * _RIDGE_GRID, 4 if problem.plan.iterates and not problem.plan.method.approximate else 0)
    block = sampled()
    # A loss acts like ridge with weights of half its curvature, taken here at a middling prediction.
    spread = float(problem.survey.y_deviation.mean()) or 1.0
    loss, middle = settings.make_loss(), np.median(block.y, axis=0) * (not settings.classifies)
    if link := settings.loss_traits.link:
        middle = link(np.maximum(block.y.mean(axis=0), 1e-3), np.zeros(1))
    curvature = float(np.mean(loss.smoothed(2 * spread).curvature(middle, block.y))) or 1 / spread
    if problem.learned:
        return _Grid(centre * curvature / 2 * _LEARNED_GRID, 4)
    return _Grid(max(centre, 1e-3 * block.w.mean()) * curvature / 2 * _NEWTON_GRID, 2)


def _weight(block: Block) -> State:
    return {"weight": block.w.sum()}


def _weighted_rows(blocks: Iterable[Block]) -> list[Block]:
    return [block.take(block.w > 0) for block in blocks]


def witnesses(context: Context, problem: Problem, held_out: Callable[[Step], Rows]) -> Block:
    """The held-out rows that calibrate intervals. ``held_out`` is given the step that thins them."""
    count = problem.survey.active * (1 - problem.plan.request.shape.work.share)
    rows = held_out(partial(thinned, share=1.001 * CALIBRATION_ROWS / count))
    return join([block for _, part in over_blocks(context, rows, _weighted_rows, row_seconds=0.0) for block in part])


def _scores(context: Context, problem: Problem, solver: Solver, folds: Folds | None, alphas: Array) -> _Scores:
    if folds is None:
        scores = solver.leave_one_out(context, alphas)
        return _Scores(scores[None], np.isfinite(scores))
    effort = EFFORTS[problem.settings.effort]
    share, rough = effort.ridge if problem.settings.is_ridge else effort.others
    if problem.classes is not None:
        share = min(share, _MOST_CLASS_ROWS / problem.survey.active)
    if problem.learned:  # its grid is coarse, and its held-out rows few
        problem = replace(problem, settings=problem.settings.replace(tol=max(problem.settings.tol, rough)))
    grid = np.repeat(alphas[:, None], problem.rows.targets, axis=1)

    def fold(inner: Context, number: int) -> _Scores:
        _log.info("Fold %d of %d, with alpha from %.3g to %.3g.", number + 1, len(folds.train), grid.min(), grid.max())
        train = solver.rows.map(folds.train[number])
        if problem.learned:
            train = train.map(partial(thinned, share=max(share, _FEWEST_ROWS / problem.survey.active), seed=12))
        if problem.survey.active < problem.rows.count and sum_blocks(inner, train, _weight)["weight"] == 0:
            raise InputError("A fold leaves no row with weight to train on. Use fewer folds, or shuffle the rows.")
        if problem.settings.is_ridge:  # the parts' summaries outlive a fold, so they go in the width's scope
            solution = solver.solve_fold(context, number, problem.ridge(train, grid), folds.parts)
        else:
            solution = newton_path(inner, problem.settings, solver, train, grid)
        image = solver.image(solution.coefficients)

        def scored(rows: Rows) -> Rows:
            return solver.scored(inner, rows.map(folds.test[number]), image, solution.intercept)

        found = _Scores(
            held_out_scores(inner, problem.settings, scored(solver.rows), solver.size),
            solution.converged.reshape(grid.shape),
        )
        if number or not problem.learned:
            return found
        if problem.calibrates:
            values = np.asarray(witnesses(inner, problem, lambda few: scored(solver.rows.map(few))).f)
        else:
            values = np.vstack([solution.coefficients, solution.intercept])
        return found.replace(values=values.reshape(-1, *grid.shape).swapaxes(0, 1))

    results = [
        once(context, f"scores{number}", _Scores, partial(fold, number=number))
        for number in paced(len(folds.train), "folds")
    ]
    converged = np.all([own.converged for own in results], axis=0)
    return _Scores(np.stack([own.scores for own in results]), converged, results[0].values)


def _wants_smaller(found: _Scores, settings: Settings, per_target: bool) -> bool:
    scores = found.scores.mean(axis=0)
    scores = scores if per_target else scores.mean(axis=1, keepdims=True)
    margin = _LEVEL if metric_name(settings) == "mse" else 0
    return bool(found.converged[0].all() and np.any(scores[0] <= (1 - margin) * scores[1:].min(axis=0)))


def penalty_path(
    context: Context, problem: Problem, solver: Solver, search: Search, folds: Folds | None, noise: float
) -> Path:
    """The scores of one width. A default grid lies around ``noise``, or if that is zero around a sample's.

    An iterative solver's cost rises steeply as the penalty falls, so the low end of a default grid is tried
    in two steps, and only while the score still improves.
    """
    grid = once(context, "grid", _Grid, lambda inner: _grid(inner, problem, search, noise))
    alphas, low = grid.alphas, grid.waiting
    step, found = low // 2, _scores(context, problem, solver, folds, alphas[low:])
    while low and _wants_smaller(found, problem.settings, search.alpha_per_target):
        low -= step
        more = _scores(context.within(f"from{low}"), problem, solver, folds, alphas[low : low + step])
        values = np.concatenate([more.values, found.values]) if problem.learned else 0.0
        found = _Scores(np.hstack([more.scores, found.scores]), np.vstack([more.converged, found.converged]), values)
    return Path(found.scores, found.converged, found.values, alphas=alphas[low:], grid=alphas)
