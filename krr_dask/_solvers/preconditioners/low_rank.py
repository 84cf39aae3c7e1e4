"""A low-rank factor as the preconditioner, grown within its plan and resumably."""

import hashlib
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from krr_dask import _costs as costs
from krr_dask._linalg.factor import ShiftedInverse, add_gram, mirror_upper
from krr_dask._linalg.threads import blas_threads
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import resumed
from krr_dask._solvers.preconditioners.base import Inverse, Preconditioner, Room, ShiftedSystem
from krr_dask._solvers.preconditioners.factor import PANEL_COLUMNS, LowRankFactor, Sharded
from krr_dask._solvers.preconditioners.growth import Growth, usual_rank
from krr_dask._solvers.preconditioners.panels import Extension, Recipe, values_of
from krr_dask._types import Array
from krr_dask.kernels._bound import Traits

_log = logging.getLogger("krr_dask")
_LEAST_RANK = 64
#: A build that may last this long keeps its panels in files too, for a resumed fit or a lost worker's heir.
_LONG_SECONDS = 8.0
#: Each panel reads all the earlier ones, in three rounds of tasks. So for every so many rows, panels may be wider by
#: their usual width, up to so many times that.
_ROWS_PER_WIDTH, _MOST_WIDTHS = 250_000, 3


class _Woodbury:
    """Applies ``(F F' + shift)^-1`` by the Woodbury identity."""

    name = "low_rank"

    def __init__(self, factor: Sharded, gram: Array, shifts: Array, threads: int) -> None:
        self._factor = factor
        self._core = ShiftedInverse(gram, shifts, threads)
        self.rank = len(gram)
        self.kept: ReusableFactor | None = None

    def __call__(self, vectors: Array, columns: Array) -> Array:
        if self.rank == 0:
            return vectors.copy()
        vectors = vectors / np.maximum(np.abs(vectors).max(axis=0), 1e-300)
        return vectors - self._factor.product(self._core(self._factor.transposed_product(vectors), columns))


@dataclass(frozen=True)
class ReusableFactor:
    """A factor that serves again when rows are added, since only their rows of it have to be computed."""

    factor: Sharded
    extensions: list[Extension]
    gram: Array
    shifts: Array
    #: The rows that it was made for, and a row's bytes in it.
    first_rows: int
    row_bytes: int

    @property
    def rows(self) -> int:
        return self.factor.rows[-1][-1].stop

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes + 2 * self.gram.nbytes

    def inverse(self, context: Context) -> _Woodbury:
        made = _Woodbury(
            replace(self.factor, runner=context.runner.local), self.gram, self.shifts, context.budget.threads
        )
        made.kept = self
        return made

    def grown(self, context: Context, system: ShiftedSystem) -> "ReusableFactor":
        """Return the factor with the system's new rows appended, on the same pivots."""
        parts = list(self.factor.parts)
        rows = list(self.factor.rows)
        gram = self.gram.copy()
        for start in range(self.rows, system.rows.count, 2048):
            added = slice(start, min(start + 2048, system.rows.count))
            made = list[Any]()
            X = system.rows.take(np.arange(added.start, added.stop))
            scale = system.scale[added].astype(self.factor.precision)
            with blas_threads(context.budget.threads):
                for extension in self.extensions:
                    made.append(extension.of_block([0, X, None], scale, made))
                add_gram(gram, values_of(made).astype(float))
            parts.append([[panel] for panel in made])
            rows.append([added])
        mirror_upper(gram)
        return replace(self, factor=replace(self.factor, parts=parts, rows=rows), gram=gram)


@dataclass(frozen=True, kw_only=True)
class LowRank(Preconditioner):
    """The preconditioner ``F F' + shift``, where F is a randomly pivoted Cholesky factor of the kernel matrix."""

    name = _Woodbury.name
    LEAST_BYTES = 5 * 8 * _LEAST_RANK**2
    TASK_ROW_BYTES = 4 * 8 * PANEL_COLUMNS

    max_rank: int
    widest_panel: int
    #: Memory for the factor, past which it spills, and whether the driver holds it.
    factor_bytes: float
    on_driver: bool
    block_rows: int
    kernel: Traits

    @classmethod
    def plan(cls, request: Request, room: Room) -> "LowRank":
        shape, workers = request.shape, request.budget.workers
        n = shape.rows
        spare = 0.9 * room.driver
        # The Gram matrix, the recipes of the panels, and one factor or an eigendecomposition.
        square_bytes = 8 * (3 if shape.columns == 1 else 5)
        # Past this rank the factor costs more than a hundred passes, and fewer steps cannot repay that.
        useful = max(
            1024, math.sqrt(100 * n * max(room.entry_seconds, costs.entry(costs.FUSED_ENTRY, 3)) * costs.FLOPS / 4)
        )
        # With much memory the rank is far below this cap, so the rest is better spent on keeping the factor.
        squares = min(0.4 * spare, max(0.15 * spare, 1e9))
        rank = int(min(n, useful, max(_LEAST_RANK, math.sqrt(squares / (square_bytes + shape.row_bytes / 64)))))
        core = square_bytes * rank**2 + rank * shape.row_bytes
        spare = max(0.0, spare - core)
        on_driver = not workers or (room.rows_on_driver and n <= 50_000 and spare >= 4 * n * min(rank, 3000))
        free = spare if on_driver else 0.8 * room.workers
        # What another width adds to the tasks: to their blocks, and to their sums, of which some wait to be merged.
        width_bytes = request.threads * (cls.TASK_ROW_BYTES * room.block_rows + 4 * 8 * PANEL_COLUMNS * rank)
        more_widths = int(max(0, min(n // _ROWS_PER_WIDTH, _MOST_WIDTHS - 1, 0.4 * free // width_bytes)))
        factor = min(free - more_widths * width_bytes, 8.0 * n * rank)
        held = factor + more_widths * width_bytes
        return cls(
            driver_bytes=core + held if on_driver else core,
            worker_bytes=0 if on_driver else held / workers,
            disk=max(0, 4 * n * usual_rank(n, rank) - factor),
            max_rank=rank,
            widest_panel=PANEL_COLUMNS * (1 + more_widths),
            factor_bytes=factor,
            on_driver=on_driver,
            block_rows=room.block_rows,
            kernel=shape.kernel,
        )

    @property
    def _is_complete(self) -> bool:
        """Whether the factor can explain all of the kernel."""
        return self.kernel.rank <= min(self.max_rank, 2000)

    def seconds(self, rows: float, columns: float, steps: float) -> tuple[float, float]:
        effort = min(math.sqrt(steps / self.steps(1e-6)), 1.4)  # more steps repay a higher rank
        rank = min(effort * min(usual_rank(rows, self.max_rank), 0.3 * rows), self.max_rank)
        rank = max(1, self.kernel.rank) if self._is_complete else rank
        filed = max(0, 1 - self.factor_bytes / (2 * rows * rank))
        byte = costs.FACTOR_BYTE + filed * costs.FILED_FACTOR_BYTE / 2
        making = (
            rows * rank * (rank / costs.FLOPS + self.kernel.entry_seconds + costs.PANEL_ENTRY)
            + 2 * rank**3 / costs.FLOPS
        )
        return making, 2 * rows * rank * (4 * byte + (columns - 1) / costs.FLOPS)

    def steps(self, tol: float) -> float:
        return (costs.COMPLETE_STEPS_PER_DIGIT if self._is_complete else costs.STEPS_PER_DIGIT) * -math.log10(tol)

    def build(self, context: Context, system: ShiftedSystem) -> Inverse:
        return self.inverse(context, system, *self.grown(context, system))

    def grown(
        self, context: Context, system: ShiftedSystem, is_enough: Callable[[LowRankFactor, Growth], bool] | None = None
    ) -> tuple[LowRankFactor, Growth]:
        """Grow the factor while that pays, or until ``is_enough`` says so after a panel."""
        growth = Growth(context, system, self.max_rank, self.factor_bytes)
        factor = growth.start(system.rows.on_driver() if self.on_driver else system.rows)
        factor.extensions = [] if system.grows else None
        self._grow(context, factor, growth, is_enough)
        return factor, growth

    def inverse(self, context: Context, system: ShiftedSystem, factor: LowRankFactor, growth: Growth) -> Inverse:
        """Return the preconditioner of a factor that is complete."""
        _log.debug("Preconditioner of rank %d, with %d bytes a row.", factor.rank, factor.row_bytes)
        gram = factor.take_gram()
        shifts = growth.shifts(system.shifts)
        if not factor.extensions:
            return _Woodbury(factor.sharded, gram, shifts, context.budget.threads)
        reusable = ReusableFactor(factor.sharded, factor.extensions, gram, shifts, system.rows.count, factor.row_bytes)
        return reusable.inverse(context)

    def _grow(
        self, context: Context, factor: LowRankFactor, growth: Growth, is_enough: Callable[..., bool] | None
    ) -> None:
        """Add panels while they pay, within the plan. Recipes from a checkpoint are replayed as far as they fit."""
        rows = len(factor.remaining)
        size = np.dtype(factor.precision).itemsize
        runner = context.runner.local if self.on_driver else context.runner
        folder = context.scratch / f"{context.scope}factor"
        usual = int(usual_rank(rows, self.max_rank))
        build_seconds = size / 4 * rows * usual**2 / costs.FLOPS / runner.threads
        is_long = context.journal.lasting and build_seconds > _LONG_SECONDS
        # Names each panel by all that led to it, so that a recipe or file from another history is never used.
        chain = hashlib.sha256(f"{self.block_rows} {size}".encode())

        def has_disk(columns: int) -> bool:
            needed = 3 * factor.entry_bytes * rows * columns
            return context.budget.disk(folder) > needed and runner.sees(context.scratch)

        for number in itertools.count():
            # The first panels stay narrow, since they set the precision and the pivots of the others.
            width = min(max(PANEL_COLUMNS, factor.rank), self.widest_panel, self.max_rank - factor.rank)
            resident = rows * (factor.row_bytes + width * factor.entry_bytes) <= self.factor_bytes
            if width <= 0 or not (resident or has_disk(width)):  # a smaller rank is slower, but still right
                return
            recipe = resumed(context, f"panel{number}", Recipe)
            if not (
                recipe and recipe.chain == chain.hexdigest() and len(recipe.index) <= width and factor.accepts(recipe)
            ):
                recipe = factor.propose(width, np.random.default_rng(number))
                if recipe is None:
                    return
                context.record(f"panel{number}", recipe.replace(chain=chain.hexdigest()).to_state())
            chain.update(recipe.mixer.tobytes() + recipe.index.tobytes())
            if factor.bfloat16:
                chain.update(b"halved")  # stored checkpoints have this word in their chains
            filed = not resident or (is_long and has_disk(max(usual - factor.rank, width)))
            factor.extend(recipe, folder / chain.hexdigest()[:16] if filed else None, resident)
            context.progress.update(f"rank {factor.rank:,}" if resident else f"rank {factor.rank:,}, spilling to disk")
            if not growth.goes_on(factor, resident) or (is_enough and is_enough(factor, growth)):
                return
