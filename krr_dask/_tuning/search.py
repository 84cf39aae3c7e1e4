"""Tuning: for each kernel width, a path of penalties over the folds; then one fit of the best on all the rows."""

import dataclasses
import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from krr_dask._blocked.passes import sample
from krr_dask._data.rows import Block
from krr_dask._formats.identity import search_identity
from krr_dask._model.model import Model
from krr_dask._plan.exact import CHOLESKY_PENALTIES
from krr_dask._plan.sizes import Needs, Plan
from krr_dask._runtime.context import Context
from krr_dask._settings import Search, Settings
from krr_dask._solvers.base import Solver
from krr_dask._training.fit import finish, solver_for
from krr_dask._training.planning import make_plan, shape_of
from krr_dask._training.problem import Data, prepared
from krr_dask._tuning.evidence import SAMPLE_ROWS, learned_width
from krr_dask._tuning.folds import Folds
from krr_dask._tuning.path import penalty_count, penalty_path
from krr_dask._tuning.scores import metric_name
from krr_dask._types import Array, State
from krr_dask.errors import InputError, TuningWarning

_log = logging.getLogger("krr_dask")
#: Makes the folds; it is given a sample of the rows if it needs their keys.
FoldMaker = Callable[[Callable[[], Block]], Folds]


def plan_tuning(context: Context, data: Data, settings: Settings, search: Search, folds: int) -> Plan:
    """``folds`` is ignored for leave-one-out, which the dense solver does when no ``cv`` is given."""
    kernel, shape = shape_of(data, settings, penalty_count(settings, search), folds, tuned=True)
    if isinstance(settings.length_scale, str) or not (search.alphas or search.lams):
        size = min(shape.rows, SAMPLE_ROWS)
        needs = Needs(8 * 8 * size**2 + 4 * size * shape.row_bytes)
        if not needs.fits(context.budget, 0):
            raise needs.refusal(context.budget, 0, "Learning a width or a grid of penalties", "Give both")
    plan = make_plan(context, kernel, settings, shape)
    if plan.solver == "dense" and search.cv is None and settings.is_ridge:  # sized for its eigendecomposition
        plan = make_plan(
            context,
            kernel,
            settings,
            dataclasses.replace(shape, penalties=max(shape.penalties, CHOLESKY_PENALTIES + 1)),
        )
    return plan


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


def _best(paths: list[State], per_target: bool) -> tuple[int, Array]:
    """The width and each target's penalty. NaN and unconverged scores never win; ties go to the larger penalty."""
    choices = []
    for path in paths:
        usable = np.where(
            path["converged"], np.nan_to_num(path["scores"].mean(axis=0), nan=np.inf, posinf=np.inf), np.inf
        )
        usable = usable if per_target else np.broadcast_to(usable.mean(axis=1, keepdims=True), usable.shape)
        order = np.argsort(-path["alphas"], kind="stable")
        choices.append((usable.min(axis=0).mean(), order[usable[order].argmin(axis=0)]))
    width = int(np.argmin([score for score, _ in choices]))
    if not np.isfinite(choices[width][0]):
        raise InputError("The solver converged for none of the penalties. Add larger ones, or raise tol or max_iter.")
    return width, paths[width]["alphas"][choices[width][1]]


def _table(paths: list[State], widths: list[dict[str, Any]], metric: str, weight: float) -> dict[str, list[Any]]:
    table: dict[str, list[Any]] = {}
    for path, width in zip(paths, widths, strict=True):
        for position, alpha in enumerate(path["alphas"].tolist()):
            scores = path["scores"][:, position]
            row = {"alpha": alpha, "lam": alpha / weight, **width, metric: float(scores.mean())}
            row |= {
                f"{metric}_std": float(scores.mean(axis=1).std()),
                f"{metric}_per_target": scores.mean(axis=0).tolist(),
            }
            for name, value in (row | {"converged": bool(path["converged"][position].all())}).items():
                table.setdefault(name, []).append(value)
    return table


def tune(
    context: Context,
    data: Data,
    settings: Settings,
    search: Search,
    make_folds: FoldMaker,
    identity: Any,
    fold_count: int,
) -> Model:
    """``identity`` tells these folds from others in a checkpoint's name; None lets the dense solver leave one out."""
    search, settings = search.resolved(settings)
    plan = plan_tuning(context, data, settings, search, fold_count)
    extra = [search_identity(search, frozenset({"cv"})), identity]
    with prepared(context, data, settings, plan, extra) as (context, problem):
        leave_one_out = identity is None and plan.solver == "dense" and settings.is_ridge and not settings.classifies
        if problem.survey.active < 2:
            raise InputError("Tuning needs at least two rows with weight; got n_samples=1.")
        folds = (
            None
            if leave_one_out
            else make_folds(lambda: sample(context, problem.rows.map(Block.without_features), 100_000, 0))
        )
        record: dict[str, Any] = {
            "metric": metric_name(settings),
            "cv": "leave-one-out" if folds is None else folds.description,
        }
        widths: list[dict[str, Any]] = [{"gamma": gamma} for gamma in search.gammas or []]
        widths += [{"length_scale": scale} for scale in search.length_scales or []]
        if isinstance(settings.length_scale, str):
            learned = context.once("width", lambda inner: learned_width(inner, problem))
            each = settings.length_scale == "per_feature"
            widths = [{"length_scale": learned["scales"].tolist() if each else float(learned["scales"][0])}]
            record |= {"relevance": learned["relevance"].tolist()} if each else {}
        widths = widths or [{}]
        candidates = [dataclasses.replace(problem, settings=settings.replace(**width)) for width in widths]
        for candidate in candidates:
            candidate.settings.make_kernel(problem.features)
        solvers: dict[int, Solver] = {}

        def solver(number: int) -> Solver:
            if number not in solvers:
                solvers.clear()  # one at a time, within the plan
                if len(widths) > 1:
                    (context.scratch / "tiles").remove()
                solvers[number] = solver_for(context, candidates[number])
            return solvers[number]

        def path(inner: Context, number: int) -> State:
            with context.progress.stage("validation"):
                return penalty_path(inner, candidates[number], solver(number), search, folds)

        paths = [context.once(f"width{number}", partial(path, number=number)) for number in range(len(widths))]
        best, alphas = _best(paths, search.alpha_per_target)
        if failed := sorted({alpha for path in paths for alpha in path["alphas"][~path["converged"].all(axis=1)]}):
            _warn(
                "Left out the penalties at which the system was singular or did not converge: "
                f"{', '.join(f'{a:.3g}' for a in failed)}."
            )
        _report_edge("alpha", alphas, paths[best].get("grid", paths[best]["alphas"]))
        for name in widths[best]:
            _report_edge(name, widths[best][name], [width[name] for width in widths])
        _log.info("Chose alpha %s.", ", ".join(f"{alpha:.3g}" for alpha in np.unique(alphas)))
        chosen = candidates[best].settings.replace(
            lam=None, alpha=alphas.tolist() if search.alpha_per_target else float(alphas[0])
        )
        model = finish(context, dataclasses.replace(problem, settings=chosen), solver(best), alphas)
    record |= {"results": _table(paths, widths, record["metric"], problem.survey.weight), "width": widths[best]}
    return dataclasses.replace(model, facts=model.facts | {"tuning": record})
