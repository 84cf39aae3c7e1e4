"""A line search over rows whose ``f`` holds the current values and the direction."""

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._types import Array, State
from krr_dask.losses import Loss


def _slopes(block: Block, smooth: Loss, lengths: Array) -> State:
    assert block.f is not None
    f = block.f
    y = block.y[:, 0]
    pull = block.w * block.f[:, 1]
    return {"slopes": np.array([pull @ smooth.gradient(f[:, 0] + length * f[:, 1], y) for length in lengths])}


def line_search(context: Context, rows: Rows, smooth: Loss, linear: float, quadratic: float) -> tuple[float, float]:
    """Return the step length at which the slope vanishes, and the slope at zero.

    The penalty adds ``linear + quadratic * length`` to the slope.
    Slopes, unlike values, can still be told apart when the objective has converged to all its digits.
    """

    def slopes(lengths: Array) -> Array:
        sums = sum_blocks(context, rows, _slopes, smooth, lengths, row_seconds=costs.LOSS_ROW)
        return sums["slopes"] + linear + quadratic * lengths

    lengths = np.array([0.0, 1.0])
    values = slopes(lengths)
    first = values[0]
    if not first < 0:
        return 0.0, 0.0
    for _ in range(30):
        if np.abs(values[1:]).min() <= -0.02 * first:
            return float(lengths[1 + np.abs(values[1:]).argmin()]), first
        high = int(np.argmax(~(values < 0)))
        if high == 0:  # the objective still falls at every length that was tried
            trial = lengths[-1] * np.array([2.0, 4.0, 16.0])
        else:
            a, b = lengths[high - 1 : high + 1]
            secant = a + (b - a) * values[high - 1] / (values[high - 1] - values[high])
            shares = np.array([1 / 256, 1 / 32, 1 / 6, 1 / 2] if a == 0 else [0.25, 0.5, 0.75])
            trial = np.append(a + (b - a) * shares, secant)
        lengths, order = np.unique(np.append(lengths, trial), return_index=True)
        values = np.append(values, slopes(trial))[order]
    return float(lengths[values < 0].max()), first
