"""Warnings that what a model keeps from its first rows, its centres and its warps, does not suit those added later."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from krr_dask._data.rows import Block, Rows, dense
from krr_dask._model.model import Model
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._solvers.choice import METHODS
from krr_dask._types import Array, State
from krr_dask.errors import ApproximationWarning, DataWarning
from krr_dask.kernels._base import Builtin, Kernel, positions
from krr_dask.kernels._warped import Warped

#: Rows like the first ones also pass the outer knots now and then. So a row is outside only if it passes them by this
#: share of their range, and that is reported only of more than this share of the added weight.
_MARGIN, _STRAY_SHARE = 0.05, 0.1


def warn_of_kept_basis(model: Model) -> None:
    """Warn if the basis that the model keeps for added rows is poorer than was asked for."""
    shortfall = METHODS[model.facts.solver].basis_shortfall(model)
    if shortfall:
        warnings.warn(shortfall, ApproximationWarning, stacklevel=3)


def _knots(kernel: object, seen: Array) -> Iterator[tuple[int, Sequence[float]]]:
    """Yield each feature that a term of the kernel warps, with that term's knots for it."""
    if not isinstance(kernel, Builtin):
        return
    if kernel._selection is not None:
        seen = seen[positions(kernel._selection, len(seen))]
    if isinstance(kernel, Warped):
        yield from zip(seen.tolist(), kernel.knots, strict=True)
        return
    for part in vars(kernel).values():
        if isinstance(part, Kernel):
            yield from _knots(part, seen)


def _weight_outside(block: Block, features: Array, low: Array, high: Array) -> State:
    X = dense(block.X[:, features])
    margin = _MARGIN * (high - low)
    return {"outside": block.w @ ((low - margin > X) | (high + margin < X)), "all": block.w.sum()}


def warn_of_rows_beyond_warps(context: Context, model: Model, rows: Rows, names: Sequence[str] | None) -> None:
    """Warn if many of the added rows lie where the kernel's warps are flat. ``names`` are those of the features."""
    low, high = np.full(model.features, np.inf), np.full(model.features, -np.inf)
    for feature, knots in _knots(model.settings.kernel, np.arange(model.features)):
        # The narrowest warp counts, since a linear term's reaches far past the rows that the others were learned on.
        is_first = low[feature] > high[feature]
        if is_first or knots[-1] - knots[0] < high[feature] - low[feature]:
            low[feature] = knots[0]
            high[feature] = knots[-1]
    warped = np.flatnonzero(low <= high)
    if len(warped) == 0:
        return
    weights = sum_blocks(context, rows, _weight_outside, warped, low[warped], high[warped])
    outside = weights["outside"].max()
    if outside <= _STRAY_SHARE * weights["all"]:
        return
    worst = warped[weights["outside"].argmax()]
    name = f"feature {worst}" if names is None else repr(str(names[worst]))
    warnings.warn(
        f"{outside / weights['all']:.0%} of the added rows lie outside the range that the kernel was learned on: "
        f"{low[worst]:.6g} to {high[worst]:.6g} for {name}. Its warps are flat there, so they cannot tell such rows "
        "apart. Call fit with all the rows to learn it again, or add rows to a KernelRidgeCV with the matern kernel.",
        DataWarning,
        stacklevel=3,
    )
