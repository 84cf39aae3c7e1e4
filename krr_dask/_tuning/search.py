"""Tuning: for each kernel width, a path of penalties over the folds; then one fit of the best on all the rows."""

import dataclasses
import logging
import warnings
from functools import partial
from typing import Any

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._formats.facts import BY_LIKELIHOOD, Tuning
from krr_dask._formats.identity import search_identity
from krr_dask._model.effects import affordable_rows, importances, shuffled
from krr_dask._model.model import Model
from krr_dask._model.spread import Spread
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.progress import paced
from krr_dask._runtime.stages import once
from krr_dask._settings import Search, Settings
from krr_dask._solvers.base import Solver
from krr_dask._solvers.method import Plan
from krr_dask._training.fit import finish
from krr_dask._training.problem import Data, Problem, prepared
from krr_dask._tuning import neighborly
from krr_dask._tuning.banded import banded
from krr_dask._tuning.evidence import Width, learned_width
from krr_dask._tuning.folds import Folds, Scheme
from krr_dask._tuning.knobs import Knobs, warn_of_unit_scales
from krr_dask._tuning.learned.descent import learned_kernel
from krr_dask._tuning.path import Path, penalty_path, witnesses
from krr_dask._tuning.planning import plan_tuning
from krr_dask._tuning.scores import metric_name
from krr_dask._types import Array
from krr_dask.errors import InputError, TuningWarning

_log = logging.getLogger("krr_dask")


def _warn(message: str) -> None:
    warnings.warn(message, TuningWarning, stacklevel=3)


def _report_edge(name: str, chosen: Any, grid: Any) -> None:
    if np.ndim(grid[0]) == 0 and len(grid) > 1:
        for side, edge in (("smallest", min(grid)), ("largest", max(grid))):
            if edge > 0 and np.any(np.asarray(chosen) == edge):
                _warn(
                    f"The best {name}, {edge:.3g}, is the {side} in its grid, so a better one may lie beyond. "
                    "Widen the grid."
                )


def _best(paths: list[Path], per_target: bool) -> tuple[int, Array]:
    """The width and each target's penalty. NaN and unconverged scores never win; ties go to the larger penalty."""
    choices = []
    for path in paths:
        usable = np.where(path.converged, np.nan_to_num(path.scores.mean(axis=0), nan=np.inf, posinf=np.inf), np.inf)
        usable = usable if per_target else np.broadcast_to(usable.mean(axis=1, keepdims=True), usable.shape)
        order = np.argsort(-path.alphas, kind="stable")
        choices.append((usable.min(axis=0).mean(), order[usable[order].argmin(axis=0)]))
    width = int(np.argmin([score for score, _ in choices]))
    if not np.isfinite(choices[width][0]):
        raise InputError("The solver converged for none of the penalties. Add larger ones, or raise tol or max_iter.")
    return width, paths[width].alphas[choices[width][1]]


def _table(paths: list[Path], widths: list[dict[str, Any]], metric: str, weight: float) -> dict[str, list[Any]]:
    table: dict[str, list[Any]] = {}
    for path, width in zip(paths, widths, strict=True):
        for position, alpha in enumerate(path.alphas.tolist()):
            scores = path.scores[:, position]
            row = {"alpha": alpha, "lam": alpha / weight, **width, metric: float(scores.mean())}
            row |= {
                f"{metric}_std": float(scores.mean(axis=1).std()),
                f"{metric}_per_target": scores.mean(axis=0).tolist(),
            }
            for name, value in (row | {"converged": bool(path.converged[position].all())}).items():
                table.setdefault(name, []).append(value)
    return table


def _keys_only(block: Block) -> Block:
    return block.without_features().replace(y=block.y[:, :0])


def _draw_apart(problem: Problem, widths: int) -> bool:
    return widths > 1 and problem.plan.method.draws_by_kernel(problem.settings)


class _Widths:
    """The candidate widths as changes to the settings, with a solver for one of them at a time."""

    def __init__(self, context: Context, problem: Problem, search: Search, folds: Folds | None) -> None:
        self._context, self._solvers, self.learned = context, dict[int, Solver](), dict[str, Any]()
        self.values: list[dict[str, Any]] = [{"gamma": gamma} for gamma in search.gammas or []]
        self.values += [{"length_scale": scale} for scale in search.length_scales or []]
        settings, plan, self.width = problem.settings, problem.plan, Width(np.zeros(0), np.zeros(0))
        scale, composed = settings.length_scale, settings.family.composed
        from_all = neighborly.is_used(plan.request, plan.method.approximate, settings, search)
        if not from_all and neighborly.is_cramped(plan.request, plan.method.approximate, settings):
            _warn("The scale is learned from a sample, since all the rows do not fit in memory_limit. Raise it.")
        if from_all or isinstance(scale, str):
            learn = neighborly.learned_from_all if from_all else learned_width
            self.width = width = once(context, "width", Width, partial(learn, problem=problem))
        if settings.family.learned:
            assert folds is not None
            kernel, noise = learned_kernel(context, problem, problem.rows.map(folds.train[0]))
            self.width = self.width.replace(noise=noise)
            problem = dataclasses.replace(problem, settings=settings.replace(kernel=kernel), learned=True)
        elif composed and isinstance(scale, str):
            problem = dataclasses.replace(problem, settings=settings.replace(**Knobs(problem).changes(width.scales)))
        elif composed:
            warn_of_unit_scales(problem)
        elif isinstance(scale, str):
            self.values = [
                {"length_scale": width.scales.tolist() if scale == "per_feature" else float(width.scales[0])}
            ]
            self.learned = {"relevance": width.relevance.tolist()} if scale == "per_feature" else {}
        self.values = self.values or [{}]
        self.problems = [dataclasses.replace(problem, settings=problem.settings.replace(**own)) for own in self.values]
        for candidate in self.problems:  # refuse a bad one before any is tried
            candidate.settings.bound_kernel(problem.space)

    def solver(self, number: int) -> Solver:
        if number not in self._solvers:
            self._solvers.clear()
            if len(self.values) > 1:
                (self._context.scratch / "tiles").remove()
            context = (
                self._context.within(f"drawn{number}")
                if _draw_apart(self.problems[number], len(self.values))
                else self._context
            )
            self._solvers[number] = self.problems[number].solver(context)
        return self._solvers[number]


def _folds(context: Context, problem: Problem, scheme: Scheme) -> Folds | None:
    """None for leave-one-out."""
    if problem.survey.active < 2:
        raise InputError("Tuning needs at least two rows with weight; got n_samples=1.")
    if problem.plan.leaves_one_out and problem.plan.request.shape.work.leave_one_out:
        return None
    return scheme.make(lambda: sample(context, problem.rows.map(_keys_only), 100_000, 0))


def _paths(context: Context, widths: _Widths, search: Search, folds: Folds | None) -> list[Path]:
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


def _report(paths: list[Path], widths: list[dict[str, Any]], best: int, alphas: Array, own_grid: bool) -> None:
    if failed := sorted({alpha for path in paths for alpha in path.alphas[~path.converged.all(axis=1)]}):
        _warn(
            "Left out the penalties at which the system was singular or did not converge: "
            f"{', '.join(f'{a:.3g}' for a in failed)}."
        )
    if not own_grid:
        _report_edge("alpha", alphas, paths[best].grid)
    for name, value in widths[best].items():
        _report_edge(name, value, [width[name] for width in widths])
    _log.info("Chose alpha %s.", ", ".join(f"{alpha:.3g}" for alpha in np.unique(alphas)))


def _explained(context: Context, data: Data, problem: Problem, model: Model, folds: Folds, f: Array) -> Model:
    """A learned kernel's model, with the importance of each column and what its intervals need."""
    groups = data.groups or [[feature] for feature in range(model.features)]
    pool = shuffled(sample(context, data.rows, affordable_rows(model, len(groups)), 1))
    arrays = model.arrays | {"importances": importances(context, model, pool, groups)}
    if problem.calibrates:
        with context.progress.stage("intervals"):
            held = witnesses(context, problem, lambda few: data.rows.map(few).map(folds.test[0]))
            arrays |= Spread.fitted(model.kernel, held.X, f, model.errors(f, held.y), context.budget.threads).arrays
    return dataclasses.replace(model, arrays=arrays)


def _tuned(context: Context, data: Data, widths: _Widths, search: Search, folds: Folds | None) -> tuple[Model, Tuning]:
    paths = _paths(context, widths, search, folds)
    best, alphas = _best(paths, search.alpha_per_target)
    problem = widths.problems[best]
    _report(paths, widths.values, best, alphas, problem.learned and not (search.alphas or search.lams))
    alpha = alphas.tolist() if search.alpha_per_target else float(alphas[0])
    problem = dataclasses.replace(problem, settings=problem.settings.replace(lam=None, alpha=alpha))
    if problem.learned and folds:
        positions = (paths[best].alphas[:, None] == alphas).argmax(axis=0)
        values = np.asarray(paths[best].values)[positions, :, np.arange(len(alphas))].T
        model = finish(
            context,
            problem,
            widths.solver(best),
            alphas,
            None if problem.calibrates or problem.settings.is_ridge else values,
        )
        model = _explained(context, data, problem, model, folds, values)
    else:
        model = finish(context, problem, widths.solver(best), alphas)
    metric, cv = metric_name(problem.settings), "leave-one-out" if folds is None else folds.description
    if search.by_likelihood:
        metric, cv = "negative_log_likelihood", BY_LIKELIHOOD
    results = _table(paths, widths.values, metric, problem.survey.weight)
    return model, Tuning(metric=metric, cv=cv, results=results, width=widths.values[best], **widths.learned)


def tune(
    context: Context, data: Data, settings: Settings, search: Search, scheme: Scheme, plans: list[Plan] | None = None
) -> Model:
    search, settings = search.resolved(settings)
    plans = plans or plan_tuning(context, data, settings, search, scheme)
    extra = [search_identity(search, frozenset({"cv"})), scheme.identity]
    with prepared(context, data, settings, plans, extra) as (context, problem):
        if _draw_apart(problem, len(search.gammas or search.length_scales or [])):
            context = context.within("apart")  # outside it, format 1 has work on the centres of another width
        unfolded = search.by_likelihood or (search.weights_per_target and scheme.identity is None)
        folds = None if unfolded else _folds(context, problem, scheme)
        widths = _Widths(context, problem, search, folds)
        if search.weights_per_target:
            model, tuning = banded(context, widths.problems[0], search, folds)
        else:
            model, tuning = _tuned(context, data, widths, search, folds)
    return dataclasses.replace(model, facts=model.facts.model_copy(update={"tuning": tuning}))
