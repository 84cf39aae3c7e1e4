"""Solving a problem for given penalties, and making the model."""

from typing import Any

import numpy as np

from krr_dask._formats.facts import Facts
from krr_dask._model import novelty
from krr_dask._model.field import field_of
from krr_dask._model.model import Model
from krr_dask._model.profile import profile_of
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import Exported, Solution, Solver
from krr_dask._solvers.method import Plan
from krr_dask._solvers.newton.path import newton_path
from krr_dask._training import factor_cache
from krr_dask._training.diagnostics import report, warn_of_unsuited_width
from krr_dask._training.fit_plan import plan_fit
from krr_dask._training.problem import Data, Problem, prepared
from krr_dask._training.survey import Survey
from krr_dask._types import Array
from krr_dask.errors import InputError


def _facts(
    context: Context, problem: Problem, solution: Solution, alphas: Array, size: int, known: dict[str, Any]
) -> Facts:
    plan = problem.plan
    return Facts(
        solver=plan.method.name,
        tiles=plan.tiles,
        reason=plan.reason,
        approximate=plan.method.approximate,
        n_components=None if plan.components is None else size,
        alpha=alphas.tolist(),
        n_train=problem.rows.count,
        converged=bool(solution.converged.all()),
        iterations=int(solution.steps),
        resumed_from=context.progress.resumed_from,
        preconditioner_rank=int(solution.rank),
        residual=solution.residual.tolist(),
        duality_gap=solution.gap.tolist(),
        history=solution.history.tolist(),
        route=known.pop("route", plan.route),
        **known,
    )


def finish(context: Context, problem: Problem, solver: Solver, alphas: Array, start: Array | None = None) -> Model:
    """Fit all the rows at one penalty for each target. ``start`` is as for ``newton_path``, or an exact ridge's."""
    settings = problem.settings
    if settings.is_ridge:
        solver.grows = problem.grows
        solution = solver.solve_last(context, "final", problem.ridge(solver.rows, alphas[None]).replace(start=start))
    else:
        solution = newton_path(context.within("final"), settings, solver, solver.rows, alphas[None], start)
    if not np.isfinite(solution.coefficients).all():
        raise InputError("The fit overflowed. Scale the features and the targets to moderate sizes.")
    exported = solver.export(context, solution.coefficients, settings.is_ridge and not settings.classifies)
    known = dict(solver.facts)
    if solver.route:
        known["route"] = solver.route
    model = model_of(context, problem, solution, exported, alphas, **known)
    if solver.cached_factor is not None:
        factor_cache.put(model, solver.cached_factor, context.budget)
    return model


def model_of(
    context: Context, problem: Problem, solution: Solution, exported: Exported, alphas: Array, **known: Any
) -> Model:
    """Return the model of a solution, and warn if that fell short. ``known`` are the solver's fields of ``Facts``."""
    settings = problem.settings
    report(solution, problem.plan, settings)
    freedom = problem.survey.active
    if exported.trend_coefficients is not None:
        freedom -= 1 + int(exported.trend_coefficients.any(axis=1).sum())
    fixed = problem.signal or settings.signal_variance
    if problem.signal:
        known["known_noise"] = True
    model = Model(
        settings=settings,
        kind=problem.plan.method.model_kind,
        features=problem.space.features,
        scaler=problem.space.scaler,
        basis=exported.basis,
        coefficients=exported.coefficients,
        intercept=solution.intercept,
        alpha=alphas,
        facts=_facts(context, problem, solution, alphas, len(exported.coefficients), known),
        signal_variance=solution.signal / max(freedom, 1) if fixed is None else np.full(len(alphas), fixed),
        parts=exported.parts,
        classes=problem.classes,
        trend=problem.trend,
        trend_coefficients=exported.trend_coefficients,
    )
    field = None if problem.learned else field_of(model)
    if field is not None:
        model = model.with_facts(field=field)
    return _with_profile(model, problem.survey)


def _with_profile(model: Model, survey: Survey) -> Model:
    if survey.outline is None or model.settings.family.precomputed or novelty.is_own_profile(model):
        return model
    sample, lows, highs = survey.outline
    profile = profile_of(sample, lows, highs)
    if not novelty.holds_training_rows(model):
        profile = profile.model_copy(update={"remoteness": novelty.remoteness_quantiles(model, profile, sample)})
    return model.with_facts(profile=profile)


def require_nothing_open(settings: Settings) -> None:
    """Refuse settings that only tuning can settle."""
    for name in ("length_scale", "nu"):
        if isinstance(getattr(settings, name), str):
            raise InputError(
                f"{name}={getattr(settings, name)!r} is learned by tuning. Use KernelRidgeCV, or tune: in a job."
            )
    if settings.family.learned:
        raise InputError("The kernel 'learned' is made by tuning. Use AutoKernelRegressor or AutoKernelClassifier.")


def fit(context: Context, data: Data, settings: Settings, plans: list[Plan] | None = None) -> Model:
    """Fit a model with the given kernel and penalty, by these plans if they have been made already."""
    require_nothing_open(settings)
    with prepared(context, data, settings, plans or plan_fit(context, data, settings)) as (context, problem):
        warn_of_unsuited_width(context, data.rows, problem.kernel, settings)
        return finish(context, problem, problem.solver(context), problem.alphas())
