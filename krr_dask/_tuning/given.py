"""Tuning a given kernel: a path of penalties over the folds for each width, and then one fit of the best."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from krr_dask import _costs as costs
from krr_dask._formats.facts import BY_LIKELIHOOD, Tuning
from krr_dask._model.model import Model
from krr_dask._plan.shape import Work
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.progress import paced
from krr_dask._runtime.stages import once
from krr_dask._settings import Search
from krr_dask._solvers.base import Solver
from krr_dask._solvers.method import Plan
from krr_dask._training.fit import finish
from krr_dask._training.fit_plan import plan_fit
from krr_dask._training.problem import Problem
from krr_dask._tuning import banded, vecchia_likelihood
from krr_dask._tuning.folds import Folds, Scheme
from krr_dask._tuning.hyperparameters import Hyperparameters, warn_of_unit_scales
from krr_dask._tuning.learner import KernelLearner, require_memory
from krr_dask._tuning.marginal_likelihood import GRID_ROWS, SAMPLE_ROWS, Width, learned_width
from krr_dask._tuning.outcome import best_of, results_table, warn, warn_of_edge, warn_of_failures, with_penalties
from krr_dask._tuning.path import Path, penalty_path
from krr_dask._tuning.repeats import LEAKING_SHARE, copied_share
from krr_dask._tuning.scores import metric_name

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


class GivenKernel(KernelLearner):
    """Tunes the penalty, and perhaps the widths, of a kernel whose form the caller gave."""

    def _work(self) -> Work | None:
        """Return the ridge problems that the search will pose, or None if it holds no rows out."""
        if self.search.by_likelihood:
            return None
        return dataclasses.replace(
            self.path_work(),
            leave_one_out=self.scheme.identity is None and not self.settings.classifies,
            widths=self._width_count or 1,
        )

    @property
    def _width_count(self) -> int:
        return len(self.search.gammas or self.search.length_scales or [])

    def _learning_seconds(self, plan: Plan) -> float:
        """Return the time to learn the width, and to find the middle of each width's grid."""
        settings, request, shape = self.settings, plan.request, plan.request.shape
        per_feature = settings.length_scale == "per_feature"
        if vecchia_likelihood.is_used(request, plan.method.approximate, settings, self.search):
            return vecchia_likelihood.seconds(request, per_feature)
        seconds = 0.0
        if isinstance(settings.length_scale, str):
            rows = min(shape.rows, SAMPLE_ROWS)
            factorising = rows / costs.FLOPS / request.budget.threads
            evaluation = rows**2 * (factorising + costs.LIKELIHOOD_ENTRY + 3 * shape.kernel.entry_seconds)
            evaluations = costs.ONE_SCALE_EVALUATIONS + (costs.EACH_SCALE_EVALUATIONS if per_feature else 0)
            seconds += evaluation * evaluations
        if not (self.search.alphas or self.search.lams):
            seconds += shape.work.widths * costs.EIGEN * min(shape.rows, GRID_ROWS) ** 3 / costs.FLOPS
        return seconds

    def plans(self, context: Context) -> list[Plan]:
        data, settings, search = self.data, self.settings, self.search
        if isinstance(settings.length_scale, str) or not (search.alphas or search.lams):
            rows = min(data.rows.count, SAMPLE_ROWS)
            size = 8 * rows * (8 * rows + 4 * data.outputs) + 4 * rows * data.rows.row_bytes
            require_memory(context, size, "Learning a width or a grid of penalties", "Give both")
        plans = plan_fit(context, data, settings, self._work())
        request = plans[0].request
        if vecchia_likelihood.is_used(request, plans[0].method.approximate, settings, search):
            fix = "Give length_scale as a number" + (", and use another cv" if search.by_likelihood else "")
            require_memory(context, vecchia_likelihood.needed_bytes(request), "Learning from all the rows", fix)
        return [plan.longer_by(self._learning_seconds(plan)) for plan in plans]

    @property
    def _has_folds(self) -> bool:
        return not self.search.by_likelihood

    def _fit_best(self, context: Context, widths: _Widths, folds: Folds | None) -> tuple[Model, Tuning]:
        return _tuned(context, widths, self.search, folds)

    def fit(self, context: Context, problem: Problem) -> tuple[Model, Tuning]:
        if self.scheme.split == "random":
            _warn_of_copies(context, problem)
        if _has_centers_for_each(problem, self._width_count):
            context = context.within("apart")  # outside it, format 1 has work on the centres of another width
        folds = _folds(context, problem, self.scheme) if self._has_folds else None
        return self._fit_best(context, _Widths(context, problem, self.search), folds)


class BandedKernel(GivenKernel):
    """Finds, for each target, the weights of the terms of a given sum of kernels."""

    def _work(self) -> Work:
        bands = banded.term_count(self.data.located(self.settings).kernel, self.settings)
        return dataclasses.replace(super()._work() or Work(), penalties=1, bands=bands)

    def _learning_seconds(self, plan: Plan) -> float:
        further_candidates = len(banded.candidates(plan.request.shape.work.bands)) - 1
        return super()._learning_seconds(plan) + further_candidates * plan.cost.seconds

    @property
    def _has_folds(self) -> bool:
        return super()._has_folds and self.scheme.identity is not None

    def _fit_best(self, context: Context, widths: _Widths, folds: Folds | None) -> tuple[Model, Tuning]:
        return banded.banded(context, widths.problems[0], self.search, folds)
