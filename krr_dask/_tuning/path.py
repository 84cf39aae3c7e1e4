"""The path of one kernel: which penalties to try, their scores on the folds, and the best of them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from krr_dask._data.rows import Block, Rows, Step
from krr_dask._linalg.factor import inverse_from, shifted_cholesky
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._runtime.progress import paced
from krr_dask._runtime.stages import once
from krr_dask._settings import Search, Settings
from krr_dask._solvers.base import Solution, Solver
from krr_dask._solvers.newton.path import newton_path
from krr_dask._training.problem import Problem
from krr_dask._tuning.folds import Folds
from krr_dask._tuning.marginal_likelihood import GRID_ROWS, noise_ratio, weighted_sample
from krr_dask._tuning.scores import held_out_scores, metric_name
from krr_dask._types import Array, State
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel

_log = logging.getLogger("krr_dask")
#: Default penalties, as multiples of the one that the sample suggests.
_RIDGE_GRID = np.logspace(-2.5, 2, 10)
_NEWTON_GRID = np.logspace(-3, 1, 5)
#: Larger ones for other losses than ridge, which are tried only while the score improves.
_LARGER = np.logspace(2, 5, 4)
#: The least share of the variance that a sample must explain, and the noise over the signal if it does not.
_CLEAR_GAIN, _MOSTLY_NOISE = 0.02, 30.0
#: A mean squared error that falls by less than this share from one penalty to the next has levelled off.
_LEVEL = 2e-3


@dataclass(frozen=True)
class PenaltyGrid(Record):
    alphas: Array = stored("alphas")
    #: How many of the smallest, and of the largest, wait until the others show that they are wanted.
    waiting_below: int = stored("waiting", 0)
    waiting_above: int = stored("waiting_above", 0)


@dataclass(frozen=True)
class PenaltyScores(Record):
    #: By penalty and target, after the fold if there are several.
    scores: Array = stored("scores")
    converged: Array = stored("converged")
    #: What the learned kernel keeps of each fit, by penalty, row and target: f at the rows that calibrate a
    #: regression's intervals, or else the coefficients and the intercept, from which the last fit starts.
    values: Array | float = stored("values", 0.0)

    def followed_by(self, larger: "PenaltyScores") -> "PenaltyScores":
        """Return these scores of some folds together with those of larger penalties."""
        values = np.concatenate([self.values, larger.values]) if np.ndim(self.values) else 0.0
        return PenaltyScores(
            np.hstack([self.scores, larger.scores]), np.vstack([self.converged, larger.converged]), values
        )


@dataclass(frozen=True, kw_only=True)
class Path(PenaltyScores):
    #: The penalties that were tried, and the whole grid.
    alphas: Array = stored("alphas")
    grid: Array = stored("grid")


def penalty_count(settings: Settings, search: Search) -> int:
    """Return how many penalties a given kernel is tried with."""
    return len(search.alphas or search.lams or (_RIDGE_GRID if settings.is_ridge else _NEWTON_GRID))


def given_grid(problem: Problem, search: Search) -> PenaltyGrid | None:
    """Return the caller's own penalties, if there are any."""
    if search.lams:
        return PenaltyGrid(np.array(search.lams) * problem.survey.weight)
    return PenaltyGrid(np.array(search.alphas)) if search.alphas else None


def ridge_weight(problem: Problem, sample: Block) -> float:
    """Return the weight with which ridge acts like the loss: half its curvature, at a middling prediction."""
    settings = problem.settings
    spread = float(problem.survey.y_deviation.mean()) or 1.0
    if settings.loss_traits.link:
        middle = settings.loss_traits.link(np.maximum(sample.y.mean(axis=0), 1e-3), np.zeros(1))
    else:
        middle = np.zeros(sample.y.shape[1]) if settings.classifies else np.median(sample.y, axis=0)
    curvatures = settings.make_loss().smoothed(2 * spread).curvature(middle, sample.y)
    return (float(np.mean(curvatures)) or 1 / spread) / 2


def _beats_constant(sample: Block, kernel: BoundKernel, alpha: float, threads: int) -> bool:
    """Return whether ridge has clearly less leave-one-out error on the sample than its mean has."""
    scale = np.sqrt(sample.w)[:, None]
    y = scale * (sample.y - np.average(sample.y, axis=0, weights=sample.w))
    matrix = kernel.tile(sample.X, sample.X).matrix() * scale * scale.T
    inverse = inverse_from(shifted_cholesky(matrix, alpha, threads))
    residuals = inverse @ y / inverse.diagonal()[:, None]
    return bool(np.sum(residuals**2) < (1 - _CLEAR_GAIN) * np.sum(y**2))


def _default_grid(context: Context, problem: Problem, noise: float) -> PenaltyGrid:
    settings, sampled = problem.settings, cache(partial(weighted_sample, context, problem, GRID_ROWS))
    centre = noise or noise_ratio(sampled(), problem.kernel, settings.fit_intercept, context.budget.threads)
    if settings.is_ridge:
        return PenaltyGrid(
            centre * _RIDGE_GRID, 4 if problem.plan.iterates and not problem.plan.method.approximate else 0
        )
    block = sampled()
    preferred, centre = centre, max(centre, 1e-3 * block.w.mean())
    # A very wide kernel shows its signal only at the small end of the grid.
    trials = sorted({centre, max(preferred, centre * _NEWTON_GRID[0])})
    has_signal = (_beats_constant(block, problem.kernel, alpha, context.budget.threads) for alpha in trials)
    if settings.fit_intercept and not any(has_signal):
        # The likelihood took noise for a signal of very short range. So the grid lies around a model that is mostly
        # noise, lest a lucky hold-out choose one that is sure of itself.
        centre = max(centre, _MOSTLY_NOISE * float(np.mean(block.w * problem.kernel.diagonal(block.X))))
    return PenaltyGrid(centre * ridge_weight(problem, block) * np.append(_NEWTON_GRID, _LARGER), 2, len(_LARGER))


def _weight(block: Block) -> State:
    return {"weight": block.w.sum()}


@dataclass(frozen=True)
class FoldFit:
    """One fold's solutions for several penalties."""

    context: Context
    problem: Problem
    solver: Solver
    solution: Solution
    image: Array

    def predicted(self, rows: Rows) -> Rows:
        """Return a view of the solver's rows with ``f`` filled in, for each penalty and target."""
        return self.solver.scored(self.context, rows, self.image, self.solution.intercept)

    def scores(self, test: Step) -> PenaltyScores:
        """Return the scores on the rows that this step leaves with weight."""
        held_out = self.predicted(self.solver.rows.map(test))
        scores = held_out_scores(self.context, self.problem.settings, held_out, self.solver.size)
        return PenaltyScores(scores, self.solution.converged.reshape(scores.shape))


def fit_fold(
    context: Context,
    problem: Problem,
    solver: Solver,
    train: Rows,
    alphas: Array,
    number: int,
    parts: list[Step] | None,
) -> FoldFit:
    """Solve the fold of this number, whose ``train`` is a view of the solver's rows."""
    _log.info("Fold %d, with alpha from %.3g to %.3g.", number + 1, alphas.min(), alphas.max())
    inner, grid = context.within(f"scores{number}"), np.repeat(alphas[:, None], problem.rows.targets, axis=1)
    if problem.survey.active < problem.rows.count and sum_blocks(inner, train, _weight)["weight"] == 0:
        raise InputError("A fold leaves no row with weight to train on. Use fewer folds, or shuffle the rows.")
    if problem.settings.is_ridge:  # the parts' summaries outlive a fold, so they go in the outer scope
        solution = solver.solve_fold(context, number, problem.ridge(train, grid), parts)
    else:
        solution = newton_path(inner, problem.settings, solver, train, grid)
    return FoldFit(inner, problem, solver, solution, solver.image(solution.coefficients))


def over_folds(context: Context, count: int, score: Callable[[int], PenaltyScores]) -> PenaltyScores:
    """Return the checkpointed scores of each fold, stacked, with the rows of their values end to end."""

    def scored(_: Context, number: int) -> PenaltyScores:
        return score(number)

    folds = [
        once(context, f"scores{number}", PenaltyScores, partial(scored, number=number))
        for number in paced(count, "folds")
    ]
    kept = [fold.values for fold in folds if np.ndim(fold.values)]
    converged = np.all([fold.converged for fold in folds], axis=0)
    return PenaltyScores(np.stack([fold.scores for fold in folds]), converged, np.hstack(kept) if kept else 0.0)


def _scores(problem: Problem, solver: Solver, folds: Folds | None, context: Context, alphas: Array) -> PenaltyScores:
    if folds is None:
        scores = solver.leave_one_out(context, alphas)
        return PenaltyScores(scores[None], np.isfinite(scores))

    def score(number: int) -> PenaltyScores:
        train = solver.rows.map(folds.train[number])
        return fit_fold(context, problem, solver, train, alphas, number, folds.parts).scores(folds.test[number])

    return over_folds(context, len(folds.train), score)


def improves_at(found: PenaltyScores, edge: int, settings: Settings, per_target: bool) -> bool:
    """Return whether the score is still falling at the smallest penalty (``edge`` 0) or at the largest (-1)."""
    scores = found.scores.mean(axis=0)
    scores = scores if per_target else scores.mean(axis=1, keepdims=True)
    margin = _LEVEL if metric_name(settings) == "mse" and edge == 0 else 0
    others = np.delete(scores, edge, axis=0).min(axis=0)
    return bool(found.converged[edge].all() and np.any(scores[edge] <= (1 - margin) * others))


def searched(
    context: Context,
    grid: PenaltyGrid,
    score: Callable[[Context, Array], PenaltyScores],
    settings: Settings,
    per_target: bool,
) -> Path:
    """Score the middle of a grid, and then each of its waiting ends in two steps, while the score improves there.

    An iterative solver's cost rises steeply as the penalty falls, and the largest penalties are seldom wanted.
    """
    alphas, low, high = grid.alphas, grid.waiting_below, len(grid.alphas) - grid.waiting_above
    found = score(context, alphas[low:high])
    while low and improves_at(found, 0, settings, per_target):
        more = slice(low - grid.waiting_below // 2, low)
        low = more.start
        found = score(context.within(f"from{low}"), alphas[more]).followed_by(found)
    while high < len(alphas) and improves_at(found, -1, settings, per_target):
        more = slice(high, high + grid.waiting_above // 2)
        high = more.stop
        found = found.followed_by(score(context.within(f"to{high}"), alphas[more]))
    return Path(found.scores, found.converged, found.values, alphas=alphas[low:high], grid=alphas)


def penalty_path(
    context: Context, problem: Problem, solver: Solver, search: Search, folds: Folds | None, noise: float
) -> Path:
    """Return the scores of a given kernel. A default grid lies around ``noise``, or if that is zero a sample's."""
    grid = once(
        context, "grid", PenaltyGrid, lambda inner: given_grid(problem, search) or _default_grid(inner, problem, noise)
    )
    return searched(context, grid, partial(_scores, problem, solver, folds), problem.settings, search.alpha_per_target)
