"""From the data and the settings to plans."""

import dataclasses
import logging

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.location import Location
from krr_dask._model.trend import most_terms, term_count
from krr_dask._plan.shape import Request, Shape, Work
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.choice import choose
from krr_dask._solvers.method import Plan
from krr_dask._training.problem import Data
from krr_dask.errors import InputError

_log = logging.getLogger("krr_dask")
_MOST_TERMS = 200


def _check_known_noise(data: Data, settings: Settings) -> None:
    if not settings.is_gaussian_process:
        raise InputError("noise_variance needs a regression with the squared loss and a given kernel, such as matern.")
    if data.outputs > 1 and (np.ptp(settings.penalty or 0) > 0 or settings.transform):
        raise InputError(
            "With noise_variance all the targets share one penalty, and take no target_transform. Fit each one alone."
        )


def _check(data: Data, settings: Settings) -> None:
    """Refuse settings that do not suit the data's shape, whatever the solver."""
    rows = data.rows
    if isinstance(settings.penalty, list) and len(settings.penalty) not in (1, data.outputs):
        raise InputError(
            f"{'lam' if settings.alpha is None else 'alpha'} has {len(settings.penalty)} values for {data.outputs} "
            "targets. Give one, or one for each."
        )
    if data.has_noise:
        _check_known_noise(data, settings)
    terms = term_count(settings, rows.features)
    if terms and terms > min(_MOST_TERMS, rows.count - 2):
        raise InputError(
            f"The trend has {terms:,} terms for {rows.count:,} rows. It may have up to {_MOST_TERMS}, and fewer than "
            "the rows less one. Give it a list of the columns that matter."
        )
    if settings.family.precomputed and (data.features != rows.count or settings.standardize):
        raise InputError(
            f"A precomputed kernel must be a square matrix, and cannot be standardised; got {rows.count} x "
            f"{data.features}."
        )


def _by_newton(work: Work, settings: Settings, outputs: int) -> Work:
    """Return the work of Newton's method, where each target and penalty is a series of ridge problems.

    Those of a path start warm, and take about half as many.
    """
    loss = settings.make_loss()
    has_kinks = loss.smoothed(np.inf) != loss
    joint = settings.is_joint(outputs)
    per_target = costs.KINKED_SOLVES if has_kinks else costs.SMOOTH_SOLVES
    solves = costs.SOFTMAX_SOLVES if joint else outputs * per_target
    return dataclasses.replace(
        work,
        joint=joint,
        penalties=1,
        divided=False,
        leave_one_out=False,
        fold_solves=solves * (1 + 0.5 * (work.penalties - 1)),
        final_solves=solves,
    )


def shape_of(data: Data, settings: Settings, work: Work) -> Shape:
    """Return the problem's shape. It reads one block if it has to find the width of the kernel's feature map."""
    data = data.in_storage(settings)
    _check(data, settings)
    rows = data.rows
    # The learned kernel's warps make rows dense.
    seen = dataclasses.replace(data, rows=rows.replace(sparse_width=None)) if settings.family.learned else data
    traits = seen.kernel(settings).traits
    width = None
    if traits.feature_map is not None:
        width = rows.features if traits.linear else traits.feature_map(rows.block(0).X[:2]).shape[1]
    return Shape(
        rows=rows.count,
        features=rows.features,
        outputs=data.outputs,
        targets=data.outputs if settings.is_ridge or settings.is_joint(data.outputs) else 1,
        row_bytes=rows.row_bytes,
        block_rows=int(np.diff(rows.offsets).max()),
        in_memory=rows.in_memory,
        kernel=traits,
        map_width=width,
        terms=most_terms(settings, rows.features),
        work=work if settings.is_ridge else _by_newton(work, settings, data.outputs),
    )


def _scratch(context: Context, settings: Settings) -> Location:
    return context.scratch if settings.work_dir is None else Location.of(settings.work_dir)


def request_for(context: Context, data: Data, settings: Settings, work: Work | None = None) -> Request:
    shape = shape_of(data, data.located(settings), work or Work())
    free_disk = context.budget.disk(_scratch(context, settings))
    if data.has_noise and not np.any(settings.penalty):  # the known noise keeps the system regular
        settings = settings.replace(alpha=None, lam=None)
    return Request(shape, settings, context.budget, free_disk, rows_follow=data.rows_follow)


def plan_fit(context: Context, data: Data, settings: Settings, work: Work | None = None) -> list[Plan]:
    """Return the plans that give the model asked for, the best first."""
    request = request_for(context, data, settings, work)
    scratch = _scratch(context, settings)
    plans = choose(request)
    if plans[0].needs_shared_scratch and len(plans) > 1 and not context.runner.sees(scratch):
        _log.info("The workers cannot see %s, so the driver holds what they would have.", scratch)
        plans = plans[1:]
    if plans[0].chose_to_store and not context.runner.sees(scratch):
        _log.info("The workers cannot see %s, so tiles are recomputed and not stored.", scratch)
        plans = choose(dataclasses.replace(request, settings=settings.replace(tiles="recompute")))
    return plans
