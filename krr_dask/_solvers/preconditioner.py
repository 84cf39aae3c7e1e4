"""The preconditioner of the exact solver: a low-rank factor, grown within the plan and resumably."""

import hashlib
import itertools
import logging

import numpy as np

from krr_dask._blocked.operator import KernelOperator
from krr_dask._linalg.factor import ShiftedInverse
from krr_dask._plan.exact import PANEL_COLUMNS
from krr_dask._plan.sizes import FLOPS, Plan
from krr_dask._runtime.context import Context
from krr_dask._solvers.growth import Growth
from krr_dask._solvers.low_rank import LowRankFactor
from krr_dask._types import Array

_log = logging.getLogger("krr_dask")
#: A build that may last this long keeps its panels in files too, so that a resumed fit need not redo them.
_LONG_SECONDS = 40.0


def _grow(context: Context, factor: LowRankFactor, plan: Plan, growth: Growth) -> None:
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
        return folder.free_bytes() > 3 * factor.entry_bytes * rows * columns and runner.sees(context.scratch)

    for number in itertools.count():
        width = min(PANEL_COLUMNS, plan.max_rank - factor.rank)
        resident = rows * (factor.row_bytes + width * factor.entry_bytes) <= plan.factor_bytes
        if width <= 0 or not (resident or has_disk(width)):  # a smaller rank is slower, but still right
            return
        recipe = context.load(f"panel{number}")
        fits = recipe is not None and len(recipe["index"]) <= width and factor.takes(recipe)
        if recipe is None or recipe["chain"] != chain.hexdigest() or not fits:
            if (recipe := factor.propose(width, np.random.default_rng(number))) is None:
                return
            context.record(f"panel{number}", recipe | {"chain": chain.hexdigest()})
        chain.update(recipe["mixer"].tobytes() + recipe["index"].tobytes() + b"halved" * factor.halved)
        filed = not resident or (long and has_disk(plan.max_rank))
        factor.extend(recipe, folder / chain.hexdigest()[:16] if filed else None, resident)
        context.progress.update(f"rank {factor.rank:,}" + ", spilling to disk" * (not resident))
        if not growth.goes_on(factor, resident):
            return


class Preconditioner:
    """``(F F' + shift)^-1`` by the Woodbury identity, up to a factor for each column."""

    def __init__(
        self, context: Context, operator: KernelOperator, scale: Array, shifts: Array, plan: Plan, growth: Growth
    ) -> None:
        with context.progress.stage("preconditioner"):
            self._factor = growth.start(operator.on_driver() if plan.factor_on_driver else operator, scale)
            _grow(context, self._factor, plan, growth)
            self._core = ShiftedInverse(self._factor.take_gram(), growth.shifts(shifts), context.budget.threads)
        self.rank = self._factor.rank
        _log.debug("Preconditioner of rank %d, with %d bytes a row.", self.rank, self._factor.row_bytes)

    def __call__(self, vectors: Array, columns: Array) -> Array:
        if self.rank == 0:
            return vectors.copy()
        vectors = vectors / np.maximum(np.abs(vectors).max(axis=0), 1e-300)
        return vectors - self._factor.product(self._core(self._factor.transposed_product(vectors), columns))
