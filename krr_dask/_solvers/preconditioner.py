"""The preconditioner of the exact solver: how far to grow the low-rank factor, and how to apply it."""

import hashlib
import itertools
import logging
import math

import numpy as np

from krr_dask._blocked.operator import KernelOperator
from krr_dask._linalg.factor import CHOLESKY_SHIFTS, ShiftedInverse
from krr_dask._plan.exact import PANEL_COLUMNS
from krr_dask._plan.sizes import FLOPS, Plan
from krr_dask._runtime.context import Context
from krr_dask._solvers.low_rank import LowRankFactor
from krr_dask._types import Array, Precision

_log = logging.getLogger("krr_dask")
#: Seconds to read one byte of the factor on one core, from memory and from a file.
_BYTE_SECONDS = {True: 0.08e-9, False: 1.2e-9}
#: A build that may last this long keeps its panels in files too, so that a resumed fit need not redo them.
_LONG_SECONDS = 40.0
_LIKELY_STEPS = 70


def magnitudes(operator: KernelOperator, scale: Array) -> tuple[float, float]:
    """Estimates of the largest eigenvalue of ``s K s`` and of its entries' root mean square, from a few rows."""
    index = np.unique(np.linspace(0, operator.count - 1, 128).astype(np.intp))
    points = operator.rows(index)
    sample = operator.kernel._tile(points, points).matrix() * np.outer(scale[index], scale[index])
    top = np.linalg.eigvalsh(sample)[-1] * operator.count / len(index)
    return float(top), float(np.linalg.norm(sample) / len(index))


def _expected_steps(drop: float, alpha: float, reduction: float) -> float:
    """CG's classical bound. The trace that a pivot removes tracks the largest eigenvalue still left."""
    return 0.42 * math.log(2 / reduction) * math.sqrt(1 + drop / max(alpha, 1e-300))


class _Growth:
    """Decides whether the next panel would save more time in CG steps than it costs, and in which precision."""

    def __init__(self, context: Context, step_seconds: float, shifts: Array, top: float, reduction: float) -> None:
        self._step_seconds, self._alpha, self._top, self._reduction = step_seconds, shifts.min(), top, reduction
        self._steps, self._drop, self._misses, self._last = math.inf, 0.0, 0, (0, 0.0)
        distinct, threads = len(np.unique(shifts)), context.runner.threads
        # Of a path's columns, half are still open in an average step.
        self._columns = len(shifts) if distinct == 1 else len(shifts) / 2
        # All other threads wait while the driver decomposes the Gram matrix, and while it applies the result.
        self._waiting = threads / context.budget.threads
        self._decomposing = (2 + min(distinct, CHOLESKY_SHIFTS)) * self._waiting
        self._solving = threads * 1.2e-9 * min(distinct, 2)
        #: The Woodbury identity cancels down to the shift, so the factor's precision sets the least one.
        self.least_shift = 0.0

    def first_precision(self) -> Precision:
        precision: Precision = np.float32 if self._alpha > 2e-7 * self._top else np.float64
        self.least_shift = 8 * float(np.finfo(precision).eps) * self._top
        return precision

    def narrows(self, factor: LowRankFactor, drop: float, most_rank: int) -> bool:
        """Whether float32 will do from here on: its least shift must stay below what the last panel will leave."""
        left, (rank, before), self._last = factor.remaining.mean(), self._last, (factor.rank, factor.remaining.mean())
        least, finally_left = 1e-6 * math.sqrt(self._top * max(drop, 0)), 0.0
        if rank and left > 0:  # the decay so far as a power of the rank, with a margin because it steepens
            finally_left = left * (left / before) ** (1.5 * math.log(most_rank / factor.rank, factor.rank / rank))
        if factor.precision is np.float32 or not least < self._alpha + 3 * finally_left:
            return False
        self.least_shift = max(least, self.least_shift)
        return True

    def pays(self, factor: LowRankFactor, added: int, drop: float, resident: bool) -> bool:
        """Judged by the last panel, whose ``added`` columns each took ``drop`` off the trace."""
        rows, size = len(factor.remaining), np.dtype(factor.precision).itemsize
        entry = 2 * size * (_BYTE_SECONDS[resident] + (self._columns - 1) / 4 / FLOPS)
        applying = added * (rows * entry + factor.rank * self._solving)
        self._step_seconds, self._drop = self._step_seconds + applying, max(drop, 0)
        making = rows * factor.row_bytes / 2 + self._decomposing * factor.rank**2
        cost = added * (making / FLOPS + rows * 3e-9)
        earlier, self._steps = self._steps, _expected_steps(drop, self._alpha, self._reduction)
        # At a tiny penalty the bound is far too gloomy, but the share that a panel takes off it is still right.
        saving = min(self._steps, _LIKELY_STEPS) * ((earlier / self._steps - 1) * self._step_seconds - applying)
        self._misses = self._misses + 1 if saving < cost else 0
        return self._misses < (2 if self._steps > _LIKELY_STEPS else 1)

    def shared(self, shifts: Array, rank: int) -> Array:
        """A few shifts that stand in for many, if the steps that this adds cost less than an eigendecomposition."""
        if len(np.unique(shifts)) <= CHOLESKY_SHIFTS or rank == 0:
            return shifts
        # Shifts below the largest eigenvalue that the factor leaves are all as good as each other.
        logs = np.log(shifts + self._drop / 2)
        anchors = logs.min() + np.ptp(logs) * np.arange(CHOLESKY_SHIFTS) / (CHOLESKY_SHIFTS - 0.5)
        nearest = anchors[np.abs(logs[:, None] - anchors).argmin(axis=1)]
        steps = _expected_steps(math.exp(np.abs(logs - nearest).max()), 1, self._reduction)
        added = 3 + max(0, steps - self._steps)
        return np.exp(nearest) if added * self._step_seconds < 7 * rank**3 / FLOPS * self._waiting else shifts


def _grow(context: Context, factor: LowRankFactor, plan: Plan, growth: _Growth) -> None:
    """Add panels while they pay, within the plan. Recipes from a checkpoint are replayed as far as they fit."""
    rows, size = len(factor.remaining), np.dtype(factor.precision).itemsize
    runner, folder = (
        context.runner.local if plan.factor_on_driver else context.runner,
        context.scratch / f"{context.scope}factor",
    )
    long = context.journal.lasting and size / 4 * rows * plan.max_rank**2 / FLOPS / runner.threads > _LONG_SECONDS
    # Names each panel by all that led to it, so that a recipe or file from another history is never used.
    chain = hashlib.sha256(f"{plan.block_rows} {size}".encode())

    def has_disk(columns: int) -> bool:
        return folder.free_bytes() > 3 * size * rows * columns and runner.sees(context.scratch)

    for number in itertools.count():
        width = min(PANEL_COLUMNS, plan.max_rank - factor.rank)
        resident = rows * (factor.row_bytes + width * np.dtype(factor.precision).itemsize) <= plan.factor_bytes
        if width <= 0 or not (resident or has_disk(width)):  # a smaller rank is slower, but still right
            return
        recipe = context.load(f"panel{number}")
        fits = recipe is not None and len(recipe["index"]) <= width and recipe["mixer"].dtype == factor.precision
        if recipe is None or recipe["chain"] != chain.hexdigest() or not fits:
            if (recipe := factor.propose(width, np.random.default_rng(number))) is None:
                return
            context.record(f"panel{number}", recipe | {"chain": chain.hexdigest()})
        chain.update(recipe["mixer"].tobytes() + recipe["index"].tobytes())
        filed, before = not resident or (long and has_disk(plan.max_rank)), factor.remaining.sum()
        factor.extend(recipe, folder / chain.hexdigest()[:16] if filed else None, resident)
        context.progress.update(f"rank {factor.rank:,}" + ", spilling to disk" * (not resident))
        added = len(recipe["index"])
        drop = (before - factor.remaining.sum()) / added
        # The first panel's drop is that of the largest eigenvalues, and says little of those left.
        if growth.narrows(factor, drop if number else min(drop, factor.remaining.sum() / added), plan.max_rank):
            factor.narrow()
        if not growth.pays(factor, added, drop, resident):
            return


class Preconditioner:
    """``(F F' + shift)^-1`` by the Woodbury identity, up to a factor for each column."""

    def __init__(
        self,
        context: Context,
        operator: KernelOperator,
        scale: Array,
        shifts: Array,
        top: float,
        plan: Plan,
        products: Precision,
        reduction: float,
    ) -> None:
        growth = _Growth(context, operator.pass_seconds(products, len(shifts)) + 2e-3, shifts, top, reduction)
        with context.progress.stage("preconditioner"):
            operator = operator.on_driver() if plan.factor_on_driver else operator
            self._factor = LowRankFactor(operator, scale, growth.first_precision())
            _grow(context, self._factor, plan, growth)
            shifts = np.maximum(shifts + self._factor.remaining.mean(), growth.least_shift)
            shifts = growth.shared(shifts, self._factor.rank)
            self._core = ShiftedInverse(self._factor.take_gram(), shifts, context.budget.threads)
        self.rank = self._factor.rank
        _log.debug("Preconditioner of rank %d, with %d bytes a row.", self.rank, self._factor.row_bytes)

    def __call__(self, vectors: Array, columns: Array) -> Array:
        if self.rank == 0:
            return vectors.copy()
        vectors = vectors / np.maximum(np.abs(vectors).max(axis=0), 1e-300)
        return vectors - self._factor.product(self._core(self._factor.transposed_product(vectors), columns))
