"""The learned kernel on the local solver, from its plan to its calibrated model."""

import logging
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows, dense
from krr_dask._formats.facts import Tuning
from krr_dask._model.model import Model
from krr_dask._model.parts import Importances
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.stages import once
from krr_dask._settings import CALIBRATION_ROWS, Search, Settings
from krr_dask._solvers.base import Exported, Solution
from krr_dask._solvers.local.basis import StagedBasis
from krr_dask._solvers.local.link import Link, constant_model
from krr_dask._solvers.local.method import LocalPlan
from krr_dask._solvers.local.records import as_records
from krr_dask._solvers.local.scores import Scoring, has_link, has_stages, starts_by_newton
from krr_dask._solvers.local.solver import solution_from
from krr_dask._solvers.local.solving import where_files_are_seen
from krr_dask._solvers.method import Plan
from krr_dask._training.fit import model_of
from krr_dask._training.problem import Problem
from krr_dask._tuning import outcome
from krr_dask._tuning.folds import Scheme, thinned
from krr_dask._tuning.learned.calibration import column_importances, conformal_scale
from krr_dask._tuning.learned.design import Design
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.learned.starting import usable
from krr_dask._tuning.path import Path, given_grid
from krr_dask._tuning.scores import mean_scores, metric_name
from krr_dask._tuning.staged import schedule as scheduling
from krr_dask._tuning.staged.choosing import effort_for
from krr_dask._tuning.staged.fitting import FirstStage, StagedFit
from krr_dask._tuning.staged.schedule import Schedule
from krr_dask._tuning.staged.splitting import in_proportion, split
from krr_dask._tuning.staged.trials import Penalties
from krr_dask._types import Array
from krr_dask.errors import ApproximationWarning

_log = logging.getLogger("krr_dask")
_SCORING_VALUES = 1_000_000
#: A model that takes less than this share off a constant's score is no better than it.
_LEAST_GAIN = 0.002


def is_staged(plan: Plan) -> bool:
    return isinstance(plan, LocalPlan)


def schedule_of(plan: Plan, seconds: float, start: WarmStart | None) -> Schedule:
    """Return the default schedule, or under a time limit the richest that should end in so many seconds."""
    assert isinstance(plan, LocalPlan)
    if plan.request.settings.time_limit is None:
        return Schedule.by_default(plan.request).after(start, plan.request)
    return scheduling.within(plan.request, seconds, plan.largest_cell_size, start)


def planned(plan: Plan, start: WarmStart | None) -> Plan:
    """Return the plan with the time and the disk of all its stages."""
    assert isinstance(plan, LocalPlan)
    schedule = schedule_of(plan, plan.request.settings.seconds_allowed, start)
    sizes = replace(plan.sizes, cell_size=schedule.cell_size)
    disk = schedule.share * plan.request.shape.rows * (sizes.record_bytes + schedule.stages * sizes.solved_bytes)
    cost = replace(plan.cost, seconds=schedule.seconds(plan.request), disk=disk, passes=4 + 5 * min(schedule.stages, 2))
    return replace(plan, cost=cost, sizes=sizes, stages=schedule.expected_stages(plan.request))


@dataclass(frozen=True)
class _Decision(Record):
    """What the clock decided, so that a resumed fit decides alike."""

    goes_on: bool = stored("goes_on")


def _decided(context: Context, has_time: bool) -> _Decision:
    return _Decision(has_time)


def _scoring(context: Context, problem: Problem) -> Scoring:
    rows = problem.rows.map(Block.without_features)
    drawn = sample(context, rows, max(1000, _SCORING_VALUES // rows.targets), problem.seed)
    return Scoring.of(drawn.relevant(), problem.settings)


def _records(problem: Problem, design: Design, scoring: Scoring, share: float) -> Rows:
    rows = design.rows if share == 1 else design.rows.map(partial(thinned, share=share, seed=14))
    rows = rows.map(partial(scoring.scored, settings=problem.settings))
    return as_records(rows, design.folds.train[-1], grouped=design.grouped or bool(design.repeats))


def _add_later_stages(context: Context, fit: StagedFit, stages: int, deadline: float, seconds: float) -> bool:
    """Add stages while they help, and return whether the last one that there was time for still did.

    ``seconds`` is the time that the first one took.
    """
    for number in range(1, stages):
        inner = context.within(f"stage{number}")
        started = time.monotonic()
        decided = partial(_decided, has_time=started + seconds < deadline)
        if not once(inner, "decision", _Decision, decided).goes_on:
            return True
        if not fit.add_another(inner, number):
            return False
        seconds = time.monotonic() - started
    return True


def _solution(problem: Problem, fit: StagedFit, first: FirstStage, intercept: Array) -> Solution:
    weights = np.array(fit.weights)
    if not has_stages(problem.settings):
        return solution_from(first.sums, intercept).replace(coefficients=weights)
    # Later stages shrink the errors, and with them the deviations of the first.
    shrinking = np.divide(fit.held_out.errors(), first.errors, out=np.ones(len(intercept)), where=first.errors > 0)
    # The noise stays as the cells found it. Their signal is what it would be with no global part beneath them.
    signal = first.sums["signal"] * first.solved_alpha / first.alpha
    return Solution.exact(weights, intercept, signal * shrinking)


def _warn_if_no_better_than_a_constant(settings: Settings, held_out: Block, f: Array, constants: Array) -> None:
    """Compare f with the constant model, unless the loss is one that has no natural zero."""
    if not has_stages(settings) or settings.loss_traits.link:
        return
    model, constant = (
        mean_scores(settings, held_out.replace(f=values)).mean() for values in (f, np.broadcast_to(constants, f.shape))
    )
    if model >= (1 - _LEAST_GAIN) * constant:
        outcome.warn(
            "On held-out rows the model is no better than a constant. The columns say little about the target, or the "
            "rows are too few to show it."
        )


def _account(problem: Problem, design: Design, penalties: Penalties) -> Tuning:
    """Return the first stage's scores on its trial cells, as the account of the tuning."""
    settings = problem.settings
    converged = np.ones(penalties.scores.shape, bool)
    path = Path(penalties.scores[None], converged, alphas=penalties.alphas, grid=penalties.alphas)
    metric = "mse" if has_stages(settings) else "loss"
    if starts_by_newton(settings, problem.rows.targets):
        metric = "log_loss"
    results = outcome.results_table([path], [{}], metric, problem.survey.weight)
    # The column that this loss has on the exact solvers is there too, so that no program misses it.
    for suffix in ("", "_std", "_per_target"):
        results.setdefault(metric_name(settings) + suffix, results[metric + suffix])
    return Tuning(metric=metric, cv=f"trial cells, and {design.folds.description}", results=results, width={})


def _warn_of_limit(left_out: list[str], limit: object) -> None:
    if left_out and limit is not None:
        warnings.warn(
            f"To end within time_limit={limit!r}, the fit left out {'; '.join(left_out)}. Allow more time for a "
            "better model.",
            ApproximationWarning,
            stacklevel=2,
        )


def _model(
    context: Context, problem: Problem, fit: StagedFit, first: FirstStage, basis: StagedBasis, search: Search
) -> Model:
    assert basis.scoring is not None
    alphas = np.full(problem.rows.targets, first.alpha)
    problem = outcome.with_penalties(problem, alphas, search.alpha_per_target)
    intercept = basis.scoring.constants if basis.link is None else np.zeros(len(alphas))
    solution = _solution(problem, fit, first, intercept)
    exported = Exported(basis.lasting(context), solution.coefficients, (fit.evidence,))
    return model_of(context, problem, solution, exported, alphas)


def fit_in_stages(
    context: Context,
    problem: Problem,
    search: Search,
    scheme: Scheme,
    columns: list[list[int]] | None,
    start: WarmStart | None,
) -> tuple[Model, Tuning]:
    """Return the model and the account of its tuning. ``columns`` lists the features of each input column."""
    settings = problem.settings
    context = where_files_are_seen(context)
    deadline = context.progress.began + settings.seconds_allowed
    scoring = _scoring(context, problem)
    design, held_out = split(context, problem, search, scheme, scoring.target_means)
    if start is not None:
        X = dense(held_out.X)
        start = usable(start, X, effort_for(settings, X), design.small_pool is not None)
    schedule = once(
        context, "schedule", Schedule, lambda _: schedule_of(problem.plan, deadline - time.monotonic(), start)
    )
    records = _records(problem, design, scoring, schedule.share)
    fit = StagedFit(problem, design, schedule, scoring, records, scoring.scored(held_out, settings), start)

    started = time.monotonic()
    given = given_grid(problem, search)
    first = fit.add_first(context.within("stage0"), given)
    was_helping = _add_later_stages(
        context, fit, schedule.stages, deadline - costs.STAGED_FIT, time.monotonic() - started
    )
    usual = Schedule.by_default(problem.plan.request).after(start, problem.plan.request)
    lacks_stages = was_helping and sum(not stage.is_global for stage in fit.stages) < usual.stages
    _warn_of_limit(schedule.left_out(usual) + ["further stages"] * lacks_stages, settings.time_limit)

    f = fit.held_out.values + scoring.constants
    constants = scoring.constants
    link = None
    if has_link(settings):
        held_out = in_proportion(held_out, settings, scoring.target_means)
        link = Link.fitted(f, held_out, settings, scoring.target_means)
        f, constants = link(f), constant_model(settings, scoring.target_means)
    _warn_if_no_better_than_a_constant(settings, held_out, f, constants)
    problem = replace(problem, settings=settings.replace(kernel=first.kernel), learned=True)
    model = _model(context, problem, fit, first, StagedBasis(tuple(fit.stages), scoring, link, fit.additive), search)
    if given:
        outcome.warn_of_edge("alpha", model.alpha, first.penalties.alphas)
    model = model.with_parts(Importances(column_importances(context, problem, model, columns)))
    if problem.calibrates:
        few = np.unique(np.linspace(0, len(f) - 1, CALIBRATION_ROWS).astype(int))
        model = model.with_parts(conformal_scale(context, design, model, held_out.take(few), f[few]))
    return model, _account(problem, design, first.penalties)
