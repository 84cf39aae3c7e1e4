"""The preconditioner of the exact solver: how far to grow the low-rank factor, and how to apply it."""

import hashlib
import itertools
import logging
import math

import numpy as np

from krr_dask._blocked.operator import KernelOperator
from krr_dask._data.location import size_text
from krr_dask._linalg.factor import ShiftedInverse
from krr_dask._plan.exact import PANEL_COLUMNS
from krr_dask._plan.sizes import FLOPS, Plan
from krr_dask._runtime.context import Context
from krr_dask._solvers.low_rank import LowRankFactor
from krr_dask._types import Array, Precision

_log = logging.getLogger("krr_dask")
#: Seconds to read one byte of the factor on one core, from memory and from a file.
_BYTE_SECONDS = {True: 0.11e-9, False: 1.2e-9}
#: A build longer than this keeps its panels in files too, so that a resumed fit need not redo them.
_LONG_SECONDS = 4.0


def top_eigenvalue(operator: KernelOperator, scale: Array) -> tuple[float, float]:
    """Estimates of the largest eigenvalue and the mean diagonal entry of ``s K s``, from a few rows."""
    index = np.unique(np.linspace(0, operator.count - 1, 128).astype(np.intp))
    points = operator.rows(index)
    sample = operator.kernel._tile(points, points).matrix() * np.outer(scale[index], scale[index])
    return float(np.linalg.eigvalsh(sample)[-1] * operator.count / len(index)), float(sample.diagonal().mean())


def _expected_steps(drop: float, alpha: float, reduction: float) -> float:
    """CG's classical bound. The trace that a pivot removes tracks the largest eigenvalue still left."""
    return 0.4 * math.log(2 / reduction) * math.sqrt(1 + 3 * drop / max(alpha, 1e-300))


def _grow(
    context: Context, factor: LowRankFactor, plan: Plan, step_seconds: float, alpha: float, reduction: float
) -> None:
    """Add panels while each saves more time in CG steps than it costs, within the plan."""
    rows, size = len(factor.remaining), np.dtype(factor.precision).itemsize
    flops, folder = FLOPS * 8 / size, context.scratch / f"{context.scope}factor"
    runner = context.runner.local if plan.factor_on_driver else context.runner
    known_rank = (context.load("rank") or {}).get("panels")
    steps, misses, name = math.inf, 0, hashlib.sha256(f"{plan.block_rows} {size}".encode())
    for number in itertools.count() if known_rank is None else range(known_rank):
        width = min(PANEL_COLUMNS, plan.max_rank - factor.rank)
        resident = size * rows * (factor.rank + width) <= plan.factor_bytes
        # Past the driver's own disk or sight, a smaller rank is slower but still right.
        room = resident or (folder.free_bytes() > 3 * size * rows * width and runner.sees(context.scratch))
        if width <= 0 or not room:
            break
        recipe = context.load(f"panel{number}")
        if recipe is not None and recipe["chain"] != name.hexdigest():
            recipe = None
        if recipe is None and (recipe := factor.propose(width, np.random.default_rng(number))) is None:
            break
        context.record(f"panel{number}", recipe | {"chain": name.hexdigest()})
        name.update(recipe["mixer"].tobytes() + recipe["index"].tobytes())
        long = context.journal.lasting and 2 * rows * plan.max_rank**2 / flops / runner.threads > 10 * _LONG_SECONDS
        filed = not resident or (
            long and folder.free_bytes() > 8 * size * rows * plan.max_rank and runner.sees(context.scratch)
        )
        before = factor.remaining.sum()
        factor.extend(recipe, folder / name.hexdigest()[:16] if filed else None, resident)
        added = len(recipe["index"])
        context.progress.update(
            f"rank {factor.rank:,}" + ("" if resident else f", {size_text(size * rows * factor.rank)} partly on disk")
        )

        applying = 2 * size * rows * added * _BYTE_SECONDS[resident]
        step_seconds += applying + 2e-9 * factor.rank * added * runner.threads
        cost = 4 * rows * factor.rank * added / flops + 3 * factor.rank**2 * added / FLOPS + rows * added * 3e-9
        earlier, steps = steps, _expected_steps((before - factor.remaining.sum()) / added, alpha, reduction)
        misses = misses + 1 if (earlier - steps) * step_seconds < cost + steps * applying else 0
        hopeless = steps > 200  # at this rate CG would run out of steps, so go on regardless
        if known_rank is None and misses >= (2 if steps > 30 else 1) and not hopeless:
            number += 1
            break
    else:
        return
    context.record("rank", {"panels": number})


class Preconditioner:
    """``(F F' + shift)^-1`` by the Woodbury identity, up to a factor for each column."""

    def __init__(
        self,
        context: Context,
        operator: KernelOperator,
        scale: Array,
        shifts: Array,
        plan: Plan,
        products: Precision,
        reduction: float,
    ) -> None:
        top, _ = top_eigenvalue(operator, scale)
        # The Woodbury identity cancels down to shift / top, which the factor's precision has to resolve.
        precision: Precision = np.float32 if shifts.min() > 2e-7 * top else np.float64
        with context.progress.stage("preconditioner"):
            self._factor = LowRankFactor(operator.on_driver() if plan.factor_on_driver else operator, scale, precision)
            step_seconds = operator.pass_seconds(products, len(shifts)) + 2e-3
            _grow(context, self._factor, plan, step_seconds, float(shifts.min()), reduction)
            floor = 8 * float(np.finfo(precision).eps) * top
            self._shifts = np.maximum(shifts + self._factor.remaining.mean(), floor)
            self._core = ShiftedInverse(self._factor.take_gram(), self._shifts, context.budget.threads)
        self.rank = self._factor.rank
        _log.debug("Preconditioner of rank %d in %s.", self.rank, precision.__name__)

    def __call__(self, vectors: Array, columns: Array) -> Array:
        if self.rank == 0:
            return vectors.copy()
        vectors = vectors / np.maximum(np.abs(vectors).max(axis=0), 1e-300)
        return vectors - self._factor.product(self._core(self._factor.transposed_product(vectors), columns))
