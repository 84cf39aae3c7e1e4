"""The preconditioner of the exact solver: how far to grow the low-rank factor, and how to apply it."""

import hashlib
import itertools
import logging
import math

import numpy as np

from krr_dask._blocked.operator import KernelOperator
from krr_dask._linalg.factor import ShiftedInverse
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


def top_eigenvalue(operator: KernelOperator, scale: Array) -> tuple[float, float]:
    """Estimates of the largest eigenvalue and the mean diagonal entry of ``s K s``, from a few rows."""
    index = np.unique(np.linspace(0, operator.count - 1, 128).astype(np.intp))
    points = operator.rows(index)
    sample = operator.kernel._tile(points, points).matrix() * np.outer(scale[index], scale[index])
    return float(np.linalg.eigvalsh(sample)[-1] * operator.count / len(index)), float(sample.diagonal().mean())


def _expected_steps(drop: float, alpha: float, reduction: float) -> float:
    """CG's classical bound. The trace that a pivot removes tracks the largest eigenvalue still left."""
    return 0.42 * math.log(2 / reduction) * math.sqrt(1 + drop / max(alpha, 1e-300))


class _Growth:
    """Decides whether the next panel would save more time in CG steps than it costs."""

    def __init__(self, step_seconds: float, alpha: float, reduction: float, threads: int) -> None:
        self._step_seconds, self._alpha, self._reduction, self._threads = step_seconds, alpha, reduction, threads
        self._steps, self._misses = math.inf, 0

    def pays(self, factor: LowRankFactor, added: int, explained: float, resident: bool) -> bool:
        """Judged by the last panel, of ``added`` columns, which took ``explained`` off the trace."""
        rows, size = len(factor.remaining), np.dtype(factor.precision).itemsize
        applying = 2 * size * rows * added * _BYTE_SECONDS[resident]
        self._step_seconds += applying + 2e-9 * factor.rank * added * self._threads
        cost = added * ((size / 2 * rows + 3 * factor.rank) * factor.rank / FLOPS + rows * 3e-9)
        earlier, self._steps = self._steps, _expected_steps(explained / added, self._alpha, self._reduction)
        # At a tiny penalty the bound is far too gloomy, but the share that a panel takes off it is still right.
        saving = min(self._steps, _LIKELY_STEPS) * ((earlier / self._steps - 1) * self._step_seconds - applying)
        self._misses = self._misses + 1 if saving < cost else 0
        return self._misses < (2 if self._steps > _LIKELY_STEPS else 1)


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
        resident = size * rows * (factor.rank + width) <= plan.factor_bytes
        if width <= 0 or not (resident or has_disk(width)):  # a smaller rank is slower, but still right
            return
        recipe = context.load(f"panel{number}")
        if recipe is None or recipe["chain"] != chain.hexdigest() or len(recipe["index"]) > width:
            if (recipe := factor.propose(width, np.random.default_rng(number))) is None:
                return
            context.record(f"panel{number}", recipe | {"chain": chain.hexdigest()})
        chain.update(recipe["mixer"].tobytes() + recipe["index"].tobytes())
        filed, before = not resident or (long and has_disk(plan.max_rank)), factor.remaining.sum()
        factor.extend(recipe, folder / chain.hexdigest()[:16] if filed else None, resident)
        context.progress.update(f"rank {factor.rank:,}" + ", spilling to disk" * (not resident))
        if not growth.pays(factor, len(recipe["index"]), before - factor.remaining.sum(), resident):
            return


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
            _grow(
                context,
                self._factor,
                plan,
                _Growth(step_seconds, float(shifts.min()), reduction, context.runner.threads),
            )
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
