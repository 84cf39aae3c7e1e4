"""What tuning adds to a plan."""

from dataclasses import replace

from krr_dask import _costs as costs
from krr_dask._plan.memory import Needs
from krr_dask._plan.shape import Work
from krr_dask._runtime.context import Context
from krr_dask._settings import Search, Settings
from krr_dask._solvers.method import Plan
from krr_dask._training.fit_plan import plan_fit, shape_of
from krr_dask._training.problem import Data
from krr_dask._tuning import banded, vecchia_likelihood
from krr_dask._tuning.folds import Scheme
from krr_dask._tuning.learned import planning as learning
from krr_dask._tuning.marginal_likelihood import GRID_ROWS, SAMPLE_ROWS
from krr_dask._tuning.path import penalty_count
from krr_dask.errors import InputError


def _learning_seconds(plan: Plan, settings: Settings, search: Search, bands: int) -> float:
    """Return the time to learn the kernel or its width, and to find the middle of each width's grid."""
    request, shape = plan.request, plan.request.shape
    if settings.family.learned:
        return learning.seconds(request)
    per_feature = settings.length_scale == "per_feature"
    seconds = (len(banded.candidates(bands)) - 1) * plan.cost.seconds if bands else 0.0
    if vecchia_likelihood.is_used(request, plan.method.approximate, settings, search):
        return seconds + vecchia_likelihood.seconds(request, per_feature)
    if isinstance(settings.length_scale, str):
        rows = min(shape.rows, SAMPLE_ROWS)
        factorising = rows / costs.FLOPS / request.budget.threads
        evaluation = rows**2 * (factorising + costs.LIKELIHOOD_ENTRY + 3 * shape.kernel.entry_seconds)
        evaluations = costs.ONE_SCALE_EVALUATIONS + (costs.EACH_SCALE_EVALUATIONS if per_feature else 0)
        seconds += evaluation * evaluations
    if not (search.alphas or search.lams):
        seconds += shape.work.widths * costs.EIGEN * min(shape.rows, GRID_ROWS) ** 3 / costs.FLOPS
    return seconds


def _require_memory(context: Context, size: float, what: str, fix: str) -> None:
    needs = Needs(size)
    if not needs.fits(context.budget, 0):
        raise needs.refusal(context.budget, 0, what, fix)


def _work(settings: Settings, search: Search, scheme: Scheme) -> Work:
    """Return the ridge problems that the search will pose."""
    default_grid = not (search.alphas or search.lams)
    penalties = penalty_count(settings, search)
    if settings.family.learned and default_grid:
        penalties = learning.PLANNED_PENALTIES
    return Work(
        folds=scheme.count,
        share=scheme.share,
        penalties=penalties,
        fold_penalties=penalties,
        open_ended=default_grid,
        divided=scheme.divided,
        leave_one_out=scheme.identity is None and not (settings.classifies or settings.family.learned),
        widths=len(search.gammas or search.length_scales or [None]),
    )


def plan_tuning(context: Context, data: Data, settings: Settings, search: Search, scheme: Scheme) -> list[Plan]:
    """Return the plans of a tuned fit, the best first. What does not fit in memory is refused here."""
    work = _work(settings, search, scheme)
    if settings.family.learned:
        if settings.solver == "random_features":
            raise InputError("The learned kernel has no spectrum to draw random features from. Use solver='nystrom'.")
    elif isinstance(settings.length_scale, str) or work.open_ended:
        rows = min(data.rows.count, SAMPLE_ROWS)
        size = 8 * rows * (8 * rows + 4 * data.outputs) + 4 * rows * data.rows.row_bytes
        _require_memory(context, size, "Learning a width or a grid of penalties", "Give both")
    bands = banded.term_count(data.located(settings).kernel, settings) if search.weights_per_target else 0
    if bands:
        settings, work = settings.replace(solver="dense"), replace(work, penalties=1)
        # Before the dense solver's own plan, which would advise a solver that banded ridge refuses.
        shape = shape_of(data, data.located(settings), work)
        size = 8 * shape.rows * ((bands + 7) * shape.rows + 10 * shape.outputs) + 2 * shape.data_bytes
        _require_memory(context, size, f"Banded ridge on {shape.rows:,} rows", "Use fewer rows")
    plans = plan_fit(context, data, settings, None if search.by_likelihood else work)
    request = plans[0].request
    if vecchia_likelihood.is_used(request, plans[0].method.approximate, settings, search):
        fix = "Give length_scale as a number" + (", and use another cv" if search.by_likelihood else "")
        _require_memory(context, vecchia_likelihood.needed_bytes(request), "Learning from all the rows", fix)
    if settings.family.learned:
        _require_memory(context, learning.needed_bytes(request), "Learning the kernel", "Use rbf")
    return [plan.longer_by(_learning_seconds(plan, settings, search, bands)) for plan in plans]
