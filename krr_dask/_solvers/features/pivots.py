"""The order in which Nyström's centres are whitened, kept the same through a resumed fit.

Rounding breaks the ties between pivots, so another processor or release would choose another order, and every
checkpoint of a sum or a solution is in the coordinates of one.
"""

import logging
import re
import warnings
from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgWarning

from krr_dask._data.rows import Block
from krr_dask._linalg.factor import EPSILON, ordered_whitener, pivoted_whitener
from krr_dask._model.basis import KernelBasis, held
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.passes import sum_blocks
from krr_dask._runtime.stages import resumed
from krr_dask._settings import Settings
from krr_dask._solvers.method import Training
from krr_dask._types import Array, Matrix, State

_log = logging.getLogger("krr_dask")
#: Checkpoints in whitened coordinates. Newton's iterate is too, but it is only a start, which the gap then judges.
_WHITENED = re.compile(r"(?!.*\.newton$)(.*\.)?((final|fold\d+|part\d+(-late)?)(\..*)?|scores\d+\..*)")
#: A ridge fit's first sums, from which the order can be told; and whether they are whitened.
_FIRST_SUMS = {"final.summary": True, "final.summary-late.summary": False, "final.sums": False}
#: A centre is far if its k(z, z) is this many times the median.
_FAR_CENTRE = 1e4


@dataclass(frozen=True)
class _PivotOrder(Record):
    kept: Array = stored("kept")


def _matrix(training: Training, centers: Matrix) -> Array:
    """Return the centres' kernel matrix."""
    matrix = np.empty((centers.shape[0],) * 2)
    for part, piece in training.kernel.tile(centers, centers).pieces():
        matrix[part] = piece
    return matrix


def _sums(block: Block, basis: KernelBasis, offset: float) -> State:
    labels = block.w * (1 + block.y[:, 0] - offset)
    return {"sums": basis.tile(block.X).products(np.empty((basis.centers.count, 0)), labels[:, None])[1][:, 0]}


def _matched(matrix: Array, sums: Array, wanted: Array, whitened: bool) -> Array | None:
    """Return the order in which the centres' ``sums``, whitened or not, come out as ``wanted``, if there is one."""
    left = matrix.diagonal().copy()
    factor = np.zeros((len(wanted) if whitened else 0, len(matrix)))
    kept = list[int]()
    allowed = 1e-6 * np.abs(wanted).max()
    for step, value in enumerate(wanted):
        tied = np.flatnonzero(left > (max(left.max() - 1e-11 * matrix[0, 0], 0) if whitened else 0))
        misses = np.abs(sums[tied] / (np.sqrt(left[tied]) if whitened else 1) - value)
        if len(tied) == 0 or misses.min() > allowed:
            return None
        pivot = tied[misses.argmin()]
        kept.append(pivot)
        if whitened:
            column = factor[step] = (matrix[pivot] - factor[:step, pivot] @ factor[:step]) / np.sqrt(left[pivot])
            sums = sums - column * sums[pivot] / column[pivot]
            left = left - column**2
        left[pivot] = 0
    return np.array(kept)


def _recovered(context: Context, training: Training, centers: Matrix) -> Array | None:
    """Return the order that an unfinished fit of format 1 used, which it did not record, if its sums tell it."""
    for name, whitened in _FIRST_SUMS.items():
        if (state := context.load(name)) is not None:
            rows = training.rows
            done = state["blocks_done"]
            if "matrix" in state:
                size = len(state["linear"]) - 1
                wanted = state["matrix"][0, 1 : 1 + size] + state["matrix"][1 : 1 + size, 1 + size]
            else:
                wanted = state["products"][:, :2].sum(axis=1)
            rows = rows.replace(parts=rows.parts[:done], offsets=rows.offsets[: done + 1])
            sums = sum_blocks(context, rows, _sums, KernelBasis(training.kernel, held(centers)), training.offset[0])
            return _matched(_matrix(training, centers), sums["sums"], wanted, whitened)
    return None


def warn_if_coarse(rounding: float, largest: float, settings: Settings) -> None:
    """Warn if directions of the centres' kernel matrix are lost to ``rounding`` that matter beside the penalty."""
    if rounding > 1e-3 * max(np.min(settings.alpha or 1), 1e-3):
        warnings.warn(
            f"The kernel's values are so large ({largest:.1e}) that rounding may hide what some centres add, and the "
            "model may fall short. Centre and scale the features, or set standardize.",
            LinAlgWarning,
            stacklevel=2,
        )


def _independent(matrix: Array, settings: Settings, threads: int) -> tuple[Array, Array]:
    """Return the independent centres and the triangle that whitens them, by pivoted Cholesky. Destroys the matrix.

    A far centre is scaled down first, or its rounding would pass for all that the others add.
    """
    diagonal = matrix.diagonal().copy()
    ceiling = _FAR_CENTRE * np.median(diagonal[diagonal > 0]) if diagonal.max() > 0 else np.inf
    scale = np.sqrt(np.divide(ceiling, diagonal, out=np.ones(len(matrix)), where=diagonal > ceiling))
    if np.any(scale < 1):
        matrix *= scale
        matrix *= scale[:, None]
    rounding = max(len(matrix), 100) * EPSILON * matrix.diagonal().max()
    kept, lower = pivoted_whitener(matrix, rounding, threads)
    lower *= scale[kept]
    if len(kept) < len(matrix):
        warn_if_coarse(rounding, diagonal.max(), settings)
    return kept, lower


def forget_whitened(context: Context) -> bool:
    """Drop the checkpoints that are in the coordinates of another factor. Returns whether there were any."""
    return context.journal.forget(_WHITENED.fullmatch)


def whitener(context: Context, training: Training, centers: Matrix) -> tuple[Array, Array, float]:
    """Return the centres that are independent, the triangle that whitens them, and the mean squared kernel value."""
    width = [training.settings.gamma, training.settings.length_scale]
    threads = context.budget.threads
    name = f"order-{digest(width)}"
    saved = resumed(context, name, _PivotOrder)
    earlier = _recovered(context, training, centers) if saved is None else saved.kept
    matrix = _matrix(training, centers)
    mean_square = float(np.vdot(matrix, matrix) / matrix.size)
    kept, lower = _independent(matrix, training.settings, threads)
    del matrix
    agrees = earlier is not None and np.array_equal(kept, earlier)
    if earlier is not None and not agrees:
        same = ordered_whitener(_matrix(training, centers[earlier]), threads)
        if same is not None:
            kept, lower = earlier, same
            agrees = True
    if not agrees and forget_whitened(context):
        _log.info("Some unfinished work was for another order of the centres, and is done again.")
    if saved is None or not agrees:
        context.record(name, _PivotOrder(kept).to_state())
    return kept, lower, mean_square
