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
from krr_dask._solvers.choice import choose
from krr_dask._solvers.method import Plan
from krr_dask._training.fit import finish
from krr_dask._training.fit_plan import plan_fit
from krr_dask._training.known_noise import weighting
from krr_dask._training.problem import Problem
from krr_dask._tuning import banded, known_noise
from krr_dask._tuning.estimation import Estimation
from krr_dask._tuning.folds import Folds, Scheme
from krr_dask._tuning.learner import KernelLearner, require_memory
from krr_dask._tuning.likelihood import learning
from krr_dask._tuning.likelihood.hyperparameters import warn_of_unit_scales
from krr_dask._tuning.likelihood.learning import Estimate
from krr_dask._tuning.marginal_likelihood import GRID_ROWS, SAMPLE_ROWS
from krr_dask._tuning.outcome import best_of, results_table, warn, warn_of_edge, warn_of_failures, with_penalties
from krr_dask._tuning.path import Path, penalty_path
from krr_dask._tuning.repeats import LEAKING_SHARE, copied_share
from krr_dask._tuning.scores import metric_name
from krr_dask._types import Array

#: Copies are looked for among at most this many rows and values.
_COPY_ROWS, _COPY_VALUES = 20_000, 500_000


def _has_centers_for_each(problem: Problem, widths: int) -> bool:
    """Return whether each of so many widths draws centres or features of its own."""
    return widths > 1 and problem.plan.method.draws_by_kernel(problem.settings)


def _changed(problem: Problem, changes: dict[str, Any]) -> Problem:
    return dataclasses.replace(problem, settings=problem.settings.replace(**changes))


def _planned_again(problem: Problem) -> Problem:
    """Return the problem with a new plan if its kernel has gained coordinates, from terms with axes of their own."""
    plan, kernel = problem.plan, problem.kernel.traits
    before = plan.request.shape.kernel.geometry
    if (
        plan.method.name != "cg"
        or not (before and kernel.geometry)
        or len(before.columns) == len(kernel.geometry.columns)
    ):
        return problem
    shape = dataclasses.replace(plan.request.shape, kernel=kernel)
    request = dataclasses.replace(plan.request, shape=shape, settings=plan.request.settings.replace(solver="cg"))
    return dataclasses.replace(problem, plan=dataclasses.replace(choose(request)[0], reason=plan.reason))


class _Widths:
    """The candidate widths as changes to the settings, with a solver for one of them at a time."""

    def __init__(self, context: Context, problem: Problem, estimation: Estimation) -> None:
        self._context = context
        self._solvers: dict[int, Solver] = {}
        settings, search = problem.settings, estimation.search
        self.has_noise = estimation.data.has_noise
        estimation.warn_of_sample()
        #: What a likelihood learned, and what the account of the tuning says of it.
        self.estimate = once(context, "width", Estimate, partial(estimation.run, problem=problem))
        self.learned: dict[str, Any] = {}
        if len(self.estimate.relevance) and settings.length_scale == "per_feature":
            self.learned["relevance"] = self.estimate.relevance.tolist()
        if search.by_likelihood and self.estimate.log_likelihood is not None:
            self.learned |= {"log_likelihood": self.estimate.log_likelihood, "likelihood": self.estimate.method}
        if settings.family.composed and not isinstance(settings.length_scale, str):
            warn_of_unit_scales(settings, problem.space)
        changes = estimation.changes(self.estimate, problem.space)
        problem = _planned_again(_changed(problem, changes))
        self.values: list[dict[str, Any]] = [{"gamma": gamma} for gamma in search.gammas or []]
        self.values += [{"length_scale": scale} for scale in search.length_scales or []]
        if changes.get("length_scale") is not None:
            self.values = [{"length_scale": changes["length_scale"]}]
        self.values = self.values or [{}]
        self.problems = [_changed(problem, changes) for changes in self.values]
        for candidate in self.problems:  # refuse a bad one before any is tried
            candidate.settings.bound_kernel(problem.space)

    def finish(self, number: int, problem: Problem, alphas: Array, by_likelihood: bool) -> Model:
        """Fit all the rows with one width, whose problem now has the chosen penalties."""
        context = self._context
        if not self.has_noise:
            return finish(context, problem, self.solver(number), alphas)
        self._solvers.clear()
        alpha, signal = float(alphas[0]), self.estimate.signal
        if by_likelihood and signal is not None:
            return known_noise.finish(context, problem, weighting(context, problem, signal, alpha))
        return known_noise.finish(context, problem, known_noise.weighting_for(context, problem, alpha))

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
            problem, solver = widths.problems[number], widths.solver(number)
            if widths.has_noise and folds is not None:
                return known_noise.penalty_path(inner, problem, solver, search, folds)
            return penalty_path(inner, problem, solver, search, folds, widths.estimate.noise)

    if search.by_likelihood:
        alphas, shape = np.array([widths.estimate.noise]), (1, widths.problems[0].rows.targets)
        return [Path(np.full((1, *shape), widths.estimate.cost), np.ones(shape, bool), alphas=alphas, grid=alphas)]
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
    model = widths.finish(best, problem, alphas, search.by_likelihood)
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
        work = dataclasses.replace(self.path_work(), widths=self._width_count or 1)
        if self.data.has_noise:  # each penalty has weights of its own
            solves = self.path_work(len(known_noise.GRID)).penalties
            return dataclasses.replace(work, penalties=1, fold_solves=solves, divided=False, open_ended=False)
        return dataclasses.replace(work, leave_one_out=self.scheme.identity is None and not self.settings.classifies)

    @property
    def _width_count(self) -> int:
        return len(self.search.gammas or self.search.length_scales or [])

    def _estimation(self, plan: Plan) -> Estimation:
        return Estimation(self.data, self.data.located(self.settings), self.search, plan)

    def _learning_seconds(self, plan: Plan) -> float:
        """Return the time to learn the width, and to find the middle of each width's grid."""
        shape, estimation = plan.request.shape, self._estimation(plan)
        seconds = estimation.seconds()
        if not (self.search.alphas or self.search.lams or estimation.uses_all_rows):
            seconds += shape.work.widths * costs.EIGEN * min(shape.rows, GRID_ROWS) ** 3 / costs.FLOPS
        return seconds

    def plans(self, context: Context) -> list[Plan]:
        data, settings, search = self.data, self.settings, self.search
        if isinstance(settings.length_scale, str) or not (search.alphas or search.lams):
            rows = min(data.rows.count, SAMPLE_ROWS)
            size = 8 * rows * (8 * rows + 4 * data.outputs) + 4 * rows * data.in_storage(settings).rows.row_bytes
            require_memory(context, size, "Learning a width or a grid of penalties", "Give both")
        plans = plan_fit(context, data, settings, self._work())
        if self._estimation(plans[0]).uses_all_rows:
            fix = "Give length_scale as a number" + (", and use another cv" if search.by_likelihood else "")
            require_memory(context, learning.needed_bytes(plans[0].request), "Learning from all the rows", fix)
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
        if self.settings.coordinates and problem.space.features > 2 and isinstance(self.settings.length_scale, str):
            context = context.within("space-time")  # outside it, earlier releases have work on other scales
        folds = _folds(context, problem, self.scheme) if self._has_folds else None
        return self._fit_best(context, _Widths(context, problem, self._estimation(problem.plan)), folds)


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
