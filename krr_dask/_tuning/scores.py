"""Held-out scores of a path of penalties. Lower is better."""

import numpy as np
from scipy.special import log_softmax

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows
from krr_dask._model.model import class_codes
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._settings import Settings
from krr_dask._types import Array, State
from krr_dask.errors import InputError
from krr_dask.losses import Loss


def metric_name(settings: Settings) -> str:
    """Return the name of the score by which candidates are compared."""
    if settings.classifies:
        return "log_loss" if settings.loss_traits.probabilities else "error_rate"
    return "mse" if settings.is_ridge else "loss"


def _block_scores(block: Block, loss: Loss, by_error: bool, joint: bool) -> State:
    block = block.take(block.w > 0)
    assert block.f is not None
    targets = block.y.shape[1]
    f = block.f.reshape(len(block), block.f.shape[1] // targets, targets)
    if by_error:
        values = np.broadcast_to((class_codes(f) != class_codes(block.y)[:, None])[:, :, None], f.shape)
    elif joint:
        values = np.broadcast_to(-np.sum(log_softmax(f, axis=2) * (block.y > 0)[:, None], axis=2)[:, :, None], f.shape)
    else:
        values = loss.value(f, block.y[:, None, :])
    return {"weight": block.w.sum(), "total": np.tensordot(block.w, values, 1)}


def _arguments(settings: Settings, targets: int) -> tuple[Loss, bool, bool]:
    return settings.make_loss(), metric_name(settings) == "error_rate", settings.is_joint(targets)


def mean_scores(settings: Settings, scored: Block) -> Array:
    """Return the weighted mean score of each model and target, for rows in memory."""
    totals = _block_scores(scored, *_arguments(settings, scored.y.shape[1]))
    return totals["total"] / totals["weight"]


def held_out_scores(context: Context, settings: Settings, scored: Rows, size: int) -> Array:
    """Return the weighted mean score of each penalty and target. ``size`` is the length of the solver's columns."""
    arguments = _arguments(settings, scored.targets)
    totals = sum_blocks(context, scored, _block_scores, *arguments, row_seconds=costs.FUSED_ENTRY * size)
    if totals["weight"] == 0:
        raise InputError("A fold holds out no row that has weight. Use fewer folds, or shuffle the rows.")
    return totals["total"] / totals["weight"]
