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


def _sample_seconds(plan: Plan, settings: Settings, search: Search, terms: int) -> float:
    """Learning the width, and the middle of each width's grid."""
    shape, threads, seconds = plan.request.shape, plan.request.budget.threads, 0.0
    if settings.family.learned:
        return learning.seconds(plan.request)
    if terms:
        seconds += (len(banded.candidates(terms)) - 1) * plan.cost.seconds
    if vecchia_likelihood.is_used(plan.request, plan.method.approximate, settings, search):
        return seconds + vecchia_likelihood.seconds(plan.request, settings.length_scale == "per_feature")
    if isinstance(settings.length_scale, str):
        n, each = min(shape.rows, SAMPLE_ROWS), settings.length_scale == "per_feature"
        evaluation = n**2 * (n / costs.FLOPS / threads + costs.LIKELIHOOD_ENTRY + 3 * shape.kernel.entry_seconds)
        seconds += evaluation * (costs.ONE_SCALE_EVALUATIONS + each * costs.EACH_SCALE_EVALUATIONS)
    if not (search.alphas or search.lams):
        seconds += shape.work.widths * costs.EIGEN * min(shape.rows, GRID_ROWS) ** 3 / costs.FLOPS
    return seconds


def plan_tuning(context: Context, data: Data, settings: Settings, search: Search, scheme: Scheme) -> list[Plan]:
    if settings.family.learned:
        if settings.solver == "random_features":
            raise InputError("The learned kernel has no spectrum to draw random features from. Use solver='nystrom'.")
    elif isinstance(settings.length_scale, str) or not (search.alphas or search.lams):
        size = min(data.rows.count, SAMPLE_ROWS)
        needs = Needs(8 * size * (8 * size + 4 * data.outputs) + 4 * size * data.rows.row_bytes)
        if not needs.fits(context.budget, 0):
            raise needs.refusal(context.budget, 0, "Learning a width or a grid of penalties", "Give both")
    penalties = penalty_count(settings, search)
    if settings.family.learned and not (search.alphas or search.lams):
        penalties = learning.PLANNED_PENALTIES
    work = Work(
        folds=scheme.count,
        share=scheme.share,
        penalties=penalties,
        fold_penalties=penalties,
        open_ended=not (search.alphas or search.lams),
        divided=scheme.divided,
        leave_one_out=scheme.identity is None and not (settings.classifies or settings.family.learned),
        widths=len(search.gammas or search.length_scales or [None]),
    )

    def require(size: float, what: str, fix: str) -> None:
        if not (needs := Needs(size)).fits(context.budget, 0):
            raise needs.refusal(context.budget, 0, what, fix)

    terms = banded.term_count(data.located(settings).kernel, settings) if search.weights_per_target else 0
    if terms:
        settings, work = settings.replace(solver="dense"), replace(work, penalties=1)
        # Before the dense solver's own plan, which would advise a solver that banded ridge refuses.
        shape = shape_of(data, data.located(settings), work)
        matrices = 8 * shape.rows * ((terms + 7) * shape.rows + 10 * shape.outputs) + 2 * shape.data_bytes
        require(matrices, f"Banded ridge on {shape.rows:,} rows", "Use fewer rows")
    plans = plan_fit(context, data, settings, None if search.by_likelihood else work)
    request, shape = plans[0].request, plans[0].request.shape

    if vecchia_likelihood.is_used(request, plans[0].method.approximate, settings, search):
        fix = (
            "Give length_scale as a number, and use another cv"
            if search.by_likelihood
            else "Give length_scale as a number"
        )
        require(vecchia_likelihood.needed_bytes(request), "Learning from all the rows", fix)
    if settings.family.learned:
        require(learning.needed_bytes(request), "Learning the kernel", "Use rbf")
    return [plan.longer_by(_sample_seconds(plan, settings, search, terms)) for plan in plans]
