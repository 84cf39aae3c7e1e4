"""The memory and the time that learning the kernel takes."""

from krr_dask import _costs as costs
from krr_dask._model.conformal import ConformalScale
from krr_dask._plan.shape import Request, Shape
from krr_dask._settings import CALIBRATION_ROWS
from krr_dask._tuning.learned.design import FEW_ROWS, MOST_FOLDS, fold_count
from krr_dask._tuning.learned.effort import EFFORTS, TWO_FORMS
from krr_dask._tuning.learned.pool import pool_rows
from krr_dask._tuning.learned.variational import step_count
from krr_dask._tuning.marginal_likelihood import MOST_FEATURES
from krr_dask.errors import InputError

#: The penalties that are solved at once.
PLANNED_PENALTIES = 4


def _calibration_rows(shape: Shape) -> int:
    held_out = shape.rows * (1 - shape.work.share)
    return int(min(CALIBRATION_ROWS, max(held_out, min(shape.rows, FEW_ROWS / MOST_FOLDS))))


def needed_bytes(request: Request) -> float:
    """Return what the driver holds: the pool and each thread's batch, or later the intervals' matrices."""
    shape, effort = request.shape, EFFORTS[request.settings.effort]
    if shape.features > MOST_FEATURES:
        raise InputError(
            f"The learned kernel handles up to {MOST_FEATURES:,} features, not {shape.features:,}. Use the rbf or "
            "the linear kernel, or fewer columns."
        )
    pool = pool_rows(shape.rows, shape.features) * (32 * shape.features + 48 * shape.outputs + 100)
    batches = min(max(request.budget.threads, 2), MOST_FOLDS + 1)
    rows = min(effort.rows, shape.rows)
    learning = pool + batches * 8 * 14 * rows * (rows + shape.features)
    calibrating = (
        0.0 if request.settings.classifies else ConformalScale.fitting_bytes(_calibration_rows(shape), shape.features)
    )
    return max(learning, calibrating) + 10e6


def step_seconds(request: Request, terms: int | None = None) -> float:
    """Return the time of one step on a batch, for a kernel of so many terms or else of the effort's."""
    shape, effort = request.shape, EFFORTS[request.settings.effort]
    rows = min(effort.rows, shape.rows)
    term = costs.LEARNED_ENTRY + 4 * costs.FEATURE * shape.features
    return rows**2 * ((terms or len(effort.forms)) * term + 4 * rows / costs.FLOPS) + costs.STEP


def seconds(request: Request, is_warm: bool) -> float:
    """Return the time for rows that are independent of each other."""
    shape, effort = request.shape, EFFORTS[request.settings.effort]
    effort = effort.warm(shape.rows <= FEW_ROWS) if is_warm else effort
    if shape.rows > FEW_ROWS:
        return effort.steps * step_seconds(request)
    learners = 1 + fold_count(shape.rows)
    steps = step_count(effort, shape.rows) * learners / min(learners, request.budget.threads)
    return steps * step_seconds(request, len(TWO_FORMS) + 1)
