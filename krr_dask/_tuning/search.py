"""Tuning: for each kernel width, a path of penalties over the folds; then one fit of the best on all the rows."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from krr_dask._formats.facts import BY_LIKELIHOOD, Tuning
from krr_dask._formats.identity import search_identity
from krr_dask._model.model import Model
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.progress import paced
from krr_dask._runtime.stages import once
from krr_dask._settings import Search, Settings
from krr_dask._solvers.base import Solver
from krr_dask._solvers.method import Plan
from krr_dask._training.fit import finish
from krr_dask._training.problem import Data, Problem, prepared
from krr_dask._tuning import vecchia_likelihood
from krr_dask._tuning.banded import banded
from krr_dask._tuning.folds import Folds, Scheme
from krr_dask._tuning.hyperparameters import Hyperparameters, warn_of_unit_scales
from krr_dask._tuning.learned.tuning import tune_learned
from krr_dask._tuning.marginal_likelihood import Width, learned_width
from krr_dask._tuning.outcome import best_of, results_table, warn, warn_of_edge, warn_of_failures, with_penalties
from krr_dask._tuning.path import Path, penalty_path
from krr_dask._tuning.planning import plan_tuning
from krr_dask._tuning.repeats import LEAKING_SHARE, copied_share
from krr_dask._tuning.scores import metric_name
from krr_dask.errors import InputError

#: Copies are looked for among at most this many rows and values.
_COPY_ROWS, _COPY_VALUES = 20_000, 500_000


def _has_centers_for_each(problem: Problem, widths: int) -> bool:
    """Return whether each of so many widths draws centres or features of its own."""
    return widths > 1 and problem.plan.method.draws_by_kernel(problem.settings)


def _learn_width(context: Context, problem: Problem, search: Search) -> Width:
    """Learn the scales, and perhaps the noise, by a likelihood. They are empty if none is asked for."""
    settings, plan = problem.settings, problem.plan
    if vecchia_likelihood.is_used(plan.request, plan.method.approximate, settings, search):
        return once(context, "width", Width, partial(vecchia_likelihood.learned_from_all, problem=problem))
    if vecchia_likelihood.lacks_memory(plan.request, plan.method.approximate, settings):
        warn("The scale is learned from a sample, since all the rows do not fit in memory_limit. Raise it.")
    if isinstance(settings.length_scale, str):
        return once(context, "width", Width, partial(learned_width, problem=problem))
    return Width(np.zeros(0), np.zeros(0))


def _changed(problem: Problem, changes: dict[str, Any]) -> Problem:
    return dataclasses.replace(problem, settings=problem.settings.replace(**changes))


class _Widths:
    """The candidate widths as changes to the settings, with a solver for one of them at a time."""

    def __init__(self, context: Context, problem: Problem, search: Search) -> None:
        self._context = context
        self._solvers: dict[int, Solver] = {}
        #: What a likelihood learned, and what the account of the tuning says of it.
        self.width = _learn_width(context, problem, search)
        self.learned: dict[str, Any] = {}
        self.values: list[dict[str, Any]] = [{"gamma": gamma} for gamma in search.gammas or []]
        self.values += [{"length_scale": scale} for scale in search.length_scales or []]
        scale, composed = problem.settings.length_scale, problem.settings.family.composed
        if composed and isinstance(scale, str):
            problem = _changed(problem, Hyperparameters(problem).changes(self.width.scales))
        elif composed:
            warn_of_unit_scales(problem)
        elif scale == "per_feature":
            self.values = [{"length_scale": self.width.scales.tolist()}]
            self.learned = {"relevance": self.width.relevance.tolist()}
        elif scale == "auto":
            self.values = [{"length_scale": float(self.width.scales[0])}]
        self.values = self.values or [{}]
        self.problems = [_changed(problem, changes) for changes in self.values]
        for candidate in self.problems:  # refuse a bad one before any is tried
            candidate.settings.bound_kernel(problem.space)

    def solver(self, number: int) -> Solver:
        """Return the solver of one width, in place of the last one's."""
        if number not in self._solvers:
            self._solvers.clear()
            context, problem = self._context, self.problems[number]
            if len(self.values) > 1:
                (context.scratch / "tiles").remove()
            if _has_centers_for_each(problem, len(self.values)):
                context = context.within(f"drawn{number}")
            self._solvers[number] = problem.solver(context)
        return self._solvers[number]


def _folds(context: Context, problem: Problem, scheme: Scheme) -> Folds | None:
    """Return the folds, or None for leave-one-out."""
    if problem.plan.leaves_one_out and problem.plan.request.shape.work.leave_one_out:
        return None
    return scheme.folds(context, problem.rows)


def _paths(context: Context, widths: _Widths, search: Search, folds: Folds | None) -> list[Path]:
    """Return each width's scores. The likelihood has chosen the penalty already, and has just the one."""

    def path(inner: Context, number: int) -> Path:
        with context.progress.stage("validation"):
            return penalty_path(
                inner, widths.problems[number], widths.solver(number), search, folds, widths.width.noise
            )

    if search.by_likelihood:
        alphas, shape = np.array([widths.width.noise]), (1, widths.problems[0].rows.targets)
        return [Path(np.full((1, *shape), widths.width.cost), np.ones(shape, bool), alphas=alphas, grid=alphas)]
    numbers = paced(len(widths.values), "widths")
    return [once(context, f"width{number}", Path, partial(path, number=number)) for number in numbers]


def _tuned(context: Context, widths: _Widths, search: Search, folds: Folds | None) -> tuple[Model, Tuning]:
    """Score the candidates, and fit the best on all the rows."""
    paths = _paths(context, widths, search, folds)
    best, alphas = best_of(paths, search.alpha_per_target)
    warn_of_failures(paths)
    warn_of_edge("alpha", alphas, paths[best].grid)
    for name, value in widths.values[best].items():
        warn_of_edge(name, value, [width[name] for width in widths.values])
    problem = with_penalties(widths.problems[best], alphas, search.alpha_per_target)
    model = finish(context, problem, widths.solver(best), alphas)
    metric, cv = metric_name(problem.settings), "leave-one-out" if folds is None else folds.description
    if search.by_likelihood:
        metric, cv = "negative_log_likelihood", BY_LIKELIHOOD
    results = results_table(paths, widths.values, metric, problem.survey.weight)
    return model, Tuning(metric=metric, cv=cv, results=results, width=widths.values[best], **widths.learned)


def _warn_of_copies(context: Context, problem: Problem) -> None:
    """Warn if random folds, or the likelihood, will take copies of a row for independent evidence."""
    size = min(_COPY_ROWS, _COPY_VALUES // problem.rows.features)
    drawn = sample(context, problem.rows, size, problem.seed).relevant() if size > 1 else None
    share = copied_share(drawn, problem.survey.active) if drawn else 0.0
    if share > LEAKING_SHARE:
        warn(
            f"About {share:.0%} of the rows are copies of others. Tuning takes them for independent rows, so the "
            "penalty may be too small and the error bars too narrow. Drop the copies, hold them out together as "
            "groups, or use the learned kernel, which does so unasked."
        )


def _tune_given(context: Context, problem: Problem, search: Search, scheme: Scheme) -> tuple[Model, Tuning]:
    """Tune a kernel whose form the caller gave."""
    if scheme.split == "random":
        _warn_of_copies(context, problem)
    if _has_centers_for_each(problem, len(search.gammas or search.length_scales or [])):
        context = context.within("apart")  # outside it, format 1 has work on the centres of another width
    unfolded = search.by_likelihood or (search.weights_per_target and scheme.identity is None)
    folds = None if unfolded else _folds(context, problem, scheme)
    widths = _Widths(context, problem, search)
    if search.weights_per_target:
        return banded(context, widths.problems[0], search, folds)
    return _tuned(context, widths, search, folds)


def tune(
    context: Context, data: Data, settings: Settings, search: Search, scheme: Scheme, plans: list[Plan] | None = None
) -> Model:
    """Choose what the settings leave open, and fit. ``plans`` are those of ``plan_tuning``, if the caller has them."""
    search, settings = search.resolved(settings)
    plans = plans or plan_tuning(context, data, settings, search, scheme)
    extra = [search_identity(search, frozenset({"cv"})), scheme.identity]
    with prepared(context, data, settings, plans, extra) as (context, problem):
        if problem.survey.active < 2:
            raise InputError("Tuning needs at least two rows with weight; got n_samples=1.")
        if settings.family.learned:
            model, tuning = tune_learned(context, problem, search, scheme, data.groups)
        else:
            model, tuning = _tune_given(context, problem, search, scheme)
    return dataclasses.replace(model, facts=model.facts.model_copy(update={"tuning": tuning}))
