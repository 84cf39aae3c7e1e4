"""Fitting and tuning with known noise, whose weights depend on the signal variance and on the penalty."""

import warnings
from functools import partial

import numpy as np

from krr_dask._model.model import Model
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once
from krr_dask._settings import Search, Settings
from krr_dask._solvers.base import Solver
from krr_dask._solvers.method import Plan
from krr_dask._training import fit as plain
from krr_dask._training.diagnostics import warn_of_unsuited_width
from krr_dask._training.fit_plan import plan_fit
from krr_dask._training.known_noise import KnownNoise, reweighted, weighting
from krr_dask._training.problem import Data, Problem, prepared
from krr_dask._tuning.folds import Folds
from krr_dask._tuning.likelihood.learning import Estimate, estimated
from krr_dask._tuning.marginal_likelihood import weighted_sample
from krr_dask._tuning.path import Path, PenaltyScores, fit_fold, given_grid, over_folds
from krr_dask._types import Array
from krr_dask.errors import SettingWarning

#: The signal variance is estimated from at most so many rows, and from fewer if they take more than this memory.
_MOST_ROWS, _MEMORY_SHARE = 50_000, 0.2
#: Default penalties, as multiples of the likeliest. Each needs solves of its own.
GRID = np.logspace(-2, 2, 5)


def _estimate(context: Context, problem: Problem, alpha: float | None) -> Estimate:
    fitting = _MEMORY_SHARE * context.budget.driver / (3 * problem.rows.row_bytes + 600)
    block = weighted_sample(context, problem, int(min(_MOST_ROWS, max(fitting, 500))))
    with context.progress.stage("length scales"):
        return estimated(context, problem, block, alpha=alpha)


def weighting_for(context: Context, problem: Problem, alpha: float, name: str = "signal") -> KnownNoise:
    """Return the weighting at this penalty, with the given signal variance or else the likeliest."""
    signal = problem.settings.signal_variance
    if signal is None:
        signal = once(context, name, Estimate, partial(_estimate, problem=problem, alpha=alpha)).signal
    assert signal is not None
    return weighting(context, problem, signal, alpha)


def finish(context: Context, problem: Problem, known: KnownNoise) -> Model:
    """Fit all the rows with this weighting."""
    problem = reweighted(context, problem, known)
    context = context.within("weighted")
    return plain.finish(context, problem, problem.solver(context), np.full(problem.rows.targets, known.alpha))


def fit(context: Context, data: Data, settings: Settings, plans: list[Plan] | None = None) -> Model:
    """Fit a model with the given kernel and penalty, to rows with or without known noise."""
    if not data.has_noise:
        return plain.fit(context, data, settings, plans)
    plain.require_nothing_open(settings)
    if settings.penalty is None:
        warnings.warn(
            "alpha is 1 by default, which adds noise of the signal's own variance to noise_variance. Give alpha=0 if "
            "the known noise is all there is, or tune it.",
            SettingWarning,
            stacklevel=2,
        )
    with prepared(context, data, settings, plans or plan_fit(context, data, settings)) as (context, problem):
        warn_of_unsuited_width(context, data.rows, problem.kernel, settings)
        return finish(context, problem, weighting_for(context, problem, float(problem.alphas()[0])))


def _scores(context: Context, problem: Problem, solver: Solver, folds: Folds, alpha: float) -> PenaltyScores:
    known = weighting_for(context, problem, alpha)

    def score(number: int) -> PenaltyScores:
        train = solver.rows.map(folds.train[number]).map(known.applied)
        return fit_fold(context, problem, solver, train, np.array([known.alpha]), number, None).scores(
            folds.test[number]
        )

    return over_folds(context, len(folds.train), score)


def _alphas(context: Context, problem: Problem, search: Search) -> Array:
    given = given_grid(problem, search)
    if given is not None:
        return given.alphas
    return GRID * once(context, "likeliest", Estimate, partial(_estimate, problem=problem, alpha=None)).noise


def penalty_path(context: Context, problem: Problem, solver: Solver, search: Search, folds: Folds) -> Path:
    """Return the scores of each penalty. The held-out rows count by their own weights, whatever their noise."""
    alphas = _alphas(context, problem, search)
    found = [_scores(context.within(f"alpha{at}"), problem, solver, folds, alpha) for at, alpha in enumerate(alphas)]
    scores = np.hstack([each.scores for each in found])
    return Path(scores, np.vstack([each.converged for each in found]), alphas=alphas, grid=alphas)
