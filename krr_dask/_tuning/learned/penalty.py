"""The learned kernel's penalty: a grid around the learned noise, and its scores on the held-out rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import join, over_blocks
from krr_dask._settings import CALIBRATION_ROWS, Settings
from krr_dask._solvers.base import Solver
from krr_dask._training.problem import Problem
from krr_dask._tuning.folds import thinned
from krr_dask._tuning.learned.design import FEW_ROWS, Design
from krr_dask._tuning.learned.effort import EFFORTS
from krr_dask._tuning.outcome import warn
from krr_dask._tuning.path import Path, PenaltyGrid, PenaltyScores, fit_fold, improves_at, over_folds
from krr_dask._tuning.scores import metric_name
from krr_dask._types import Array

#: The penalties, as multiples of the one that goes with the learned noise. The last gives a constant model.
_MULTIPLES = 10.0 ** np.array([-2.5, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 6])
#: How many of them wait at each end.
_WAITING = 4
#: A fold of a large table is not thinned to fewer rows than about this.
_FEWEST_ROWS = 1500
#: The best penalty hardly moves with more rows than this, and classes have no intervals to calibrate.
_MOST_CLASS_ROWS = 18_000
#: On a small table, the prior's deviation of the penalty's logarithm around the learned one.
_RIDGE_DEVIATION, _LOGISTIC_DEVIATION = 0.7, 2.0
#: A model that takes less than this share off a constant's score is no better than it.
_LEAST_GAIN = 0.01


def default_grid(centre: float, small: bool) -> PenaltyGrid:
    """Return the penalties around ``centre``. A small table is always compared with a constant."""
    return PenaltyGrid(centre * _MULTIPLES, _WAITING, 0 if small else _WAITING)


def _weighted_rows(blocks: Iterable[Block]) -> list[Block]:
    return [block.take(block.w > 0) for block in blocks]


def gathered(context: Context, rows: Rows) -> Block:
    """Return the rows that have weight."""
    return join([block for _, part in over_blocks(context, rows, _weighted_rows, row_seconds=0.0) for block in part])


@dataclass(frozen=True)
class Validation:
    """Scores penalties on the design's folds."""

    problem: Problem
    design: Design
    #: Gives the solver for the fold of a number, with a kernel that was learned without that fold.
    solver: Callable[[int], Solver]

    @property
    def _calibrating_folds(self) -> int:
        """Return how many folds have a kernel of their own, and so errors that are truly held out."""
        return len(self.design.folds.train) if self.design.small_pool else 1

    def _calibrating(self, rows: Rows, number: int) -> Rows:
        share = 1.001 * CALIBRATION_ROWS / self.design.held_out
        return rows.map(partial(thinned, share=share)).map(self.design.folds.test[number])

    def calibration_rows(self, context: Context) -> Block:
        """Return the held-out rows whose predictions are the values of the scores, in that order."""
        numbers = range(self._calibrating_folds)
        return join([gathered(context, self._calibrating(self.design.rows, number)) for number in numbers])

    def _economies(self) -> tuple[float, float]:
        """Return the share of its rows that a fold trains on, and its tolerance, which suit a coarse grid."""
        settings, rows = self.problem.settings, self.problem.survey.active
        effort = EFFORTS[settings.effort]
        share, tolerance = effort.ridge if settings.is_ridge else effort.others
        if self.problem.classes is not None:
            share = min(share, _MOST_CLASS_ROWS / rows)
        fewest = FEW_ROWS if self.design.small_pool else _FEWEST_ROWS
        return max(share, fewest / rows), max(settings.tol, tolerance)

    def _fold(self, context: Context, alphas: Array, number: int) -> PenaltyScores:
        share, tolerance = self._economies()
        problem = replace(self.problem, settings=self.problem.settings.replace(tol=tolerance))
        folds, solver = self.design.folds, self.solver(number)
        train = solver.rows.map(folds.train[number]).map(partial(thinned, share=share, seed=12))
        if self.design.small_pool:  # no work is shared between kernels
            context = context.within(f"scores{number}")
        fit = fit_fold(context, problem, solver, train, alphas, number, folds.parts)
        scores = fit.scores(folds.test[number])
        if problem.calibrates and number < self._calibrating_folds:
            values = np.asarray(gathered(fit.context, fit.predicted(self._calibrating(solver.rows, number))).f)
        elif number == 0:
            values = np.vstack([fit.solution.coefficients, fit.solution.intercept])
        else:
            return scores
        return scores.replace(values=values.reshape(-1, *scores.scores.shape).swapaxes(0, 1))

    def scores(self, context: Context, alphas: Array) -> PenaltyScores:
        """Return the scores of these penalties."""
        return over_folds(context, len(self.design.folds.train), partial(self._fold, context, alphas))


def with_prior(path: Path, centre: float, rows: float, settings: Settings) -> Path:
    """Return the path with negative log posteriors as its scores, given so many independent held-out ``rows``.

    The scores of few rows are noisy, and the learned noise is evidence too. Other losses are no likelihoods, and
    their scores stay as they are.
    """
    metric = metric_name(settings)
    means = path.scores.mean(axis=0, keepdims=True)
    if metric == "mse":
        likelihoods, deviation = np.log(means + 1e-300) * rows / 2, _RIDGE_DEVIATION
    elif metric == "log_loss":
        likelihoods, deviation = means * rows, _LOGISTIC_DEVIATION
    else:
        return path
    priors = (np.log(path.alphas / centre) / deviation) ** 2 / 2
    return path.replace(scores=likelihoods + priors[:, None])


def warn_of_ends(path: Path, alphas: Array, settings: Settings, per_target: bool) -> None:
    """Warn if the search of the default grid ended at its smallest penalty, or no better than its largest."""
    if np.any(alphas == path.grid[0]) and improves_at(path, 0, settings, per_target):
        warn(
            f"The search for the penalty ended at its smallest, {path.grid[0]:.3g}, with the held-out score still "
            "improving. The targets seem almost free of noise: check that no column gives them away."
        )
    if path.alphas[-1] == path.grid[-1] and len(path.grid) == len(_MULTIPLES):
        means = path.scores.mean(axis=0)
        chosen = means[np.searchsorted(path.alphas, alphas), np.arange(len(alphas))].mean()
        margin = 0 if metric_name(settings) == "loss" else _LEAST_GAIN  # such a loss has no natural zero
        if chosen >= (1 - margin) * means[-1].mean():
            warn(
                "On held-out rows the model is no better than a constant, which is the largest penalty of its search. "
                "The columns say little about the target, or the rows are too few to show it."
            )
