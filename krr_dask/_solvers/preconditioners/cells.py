"""The neighbour preconditioner in more than three dimensions: a small low-rank factor, and cells for what it leaves.

Whether cells pay shows only once the factor has begun. Where they do not, the factor grows on alone.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from krr_dask import _costs as costs
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._solvers.preconditioners.base import Inverse, NoRoomError, Preconditioner, Room, ShiftedSystem
from krr_dask._solvers.preconditioners.block_vecchia import BlockVecchiaInverse, Remainder
from krr_dask._solvers.preconditioners.factor import PANEL_COLUMNS, LowRankFactor
from krr_dask._solvers.preconditioners.growth import Growth
from krr_dask._solvers.preconditioners.low_rank import LowRank
from krr_dask._solvers.preconditioners.neighbors import Neighbors, shared_shifts
from krr_dask._space.cell_neighbors import ConditionedCell, conditioned_cells, projection_for
from krr_dask._space.multipole import MOST_DIMENSIONS
from krr_dask._types import Array

#: The earlier rows that a cell is conditioned on: as a rule, at most, and the fewest that are worth having.
_USUAL, _MOST, _FEWEST = 500, 1200, 160
#: If cells are asked for and memory is short, their neighbours and the rank fall as low as this.
_LEAST_ASKED = 16
#: A cell has this share of as many rows.
_CELL_SHARE = 0.5
_MOST_INVERSES = 4
#: Cells pay if the factor alone would leave more than this share of the penalty on the diagonal.
_LEFT_OVER_PENALTY = 0.5
#: The share of the steps that they are expected to save.
_SAVED_STEPS = 0.5


def _base_rank(rows: float) -> int:
    """Return the rank of the factor beneath the cells. More rows make a cell smaller, so it must reach further."""
    return PANEL_COLUMNS * max(2, round(4 * math.sqrt(rows) / PANEL_COLUMNS))


def _building_seconds(rows: float, count: float, rank: float) -> float:
    """Return one core's time to build one inverse in float64."""
    size = _CELL_SHARE * count
    width = size + count
    return rows * ((width**2 * (width + rank)) / size + 2 * width * rank + rank**2) / costs.FLOPS


def _held_bytes(rows: float, count: float, rank: float, inverses: int, threads: int) -> float:
    """Return the memory of the factor, the inverses and their tasks, for each byte of an entry."""
    width = (1 + 1.3 * _CELL_SHARE) * count
    return rows * (rank + inverses * (width + rank)) + threads * 5 * (1.1 * width + rank) ** 2


@dataclass
class _ByShift:
    """Applies each column's inverse."""

    inverses: list[BlockVecchiaInverse]
    numbers: Array
    rank: int
    name: str = Neighbors.name

    def __call__(self, vectors: Array, columns: Array) -> Array:
        out = np.empty(vectors.shape)
        for number in np.unique(self.numbers[columns]):
            chosen = self.numbers[columns] == number
            out[:, chosen] = self.inverses[number](vectors[:, chosen])
        return out


def _cells_of(context: Context, system: ShiftedSystem, count: int) -> list[ConditionedCell]:
    rows, kernel = system.rows, system.kernel
    sample = np.unique(np.linspace(0, rows.count - 1, 2000).astype(np.intp))
    projection = projection_for(kernel.places(rows.take(sample)))
    places = rows.mapped(kernel.places if projection is None else lambda X: kernel.places(X) @ projection)
    return conditioned_cells(places, round(_CELL_SHARE * count), count, context.runner.local.map)


@dataclass(frozen=True, kw_only=True)
class CellNeighbors(Preconditioner):
    """The preconditioner that conditions each cell of rows on near rows of the earlier cells. It runs on the driver."""

    name = Neighbors.name
    LEAST_BYTES = LowRank.LEAST_BYTES
    TASK_ROW_BYTES = LowRank.TASK_ROW_BYTES

    low_rank: LowRank
    #: Whether it was asked for, so that the factor never goes on alone.
    is_asked: bool
    #: The fewest neighbours that a cell is given.
    fewest: int

    @classmethod
    def plan(cls, request: Request, room: Room) -> "CellNeighbors | None":
        shape = request.shape
        geometry, n = shape.kernel.geometry, shape.rows
        is_asked = request.settings.preconditioner == cls.name
        if shape.kernel.place_width == 0 or (geometry is not None and len(geometry.columns) <= MOST_DIMENSIONS):
            return None
        low_rank = LowRank.plan(request, room)
        # Terms that see different columns have different neighbours.
        has_one_distance = shape.kernel.spectrum is not None and not (
            geometry and geometry.is_sum and not geometry.has_one_metric
        )
        if not (is_asked or (has_one_distance and low_rank.on_driver and room.rows_on_driver)):
            return None
        inverses, threads = min(request.distinct_shifts, _MOST_INVERSES), request.budget.threads
        rank, fewest = min(_base_rank(n), max(n // 4, 1)), min(_FEWEST, n)
        if is_asked:
            while (least := 8 * _held_bytes(n, fewest, rank, inverses, threads)) > 0.9 * room.driver:
                if max(rank, fewest) <= _LEAST_ASKED:
                    raise NoRoomError(least / 0.9)
                rank, fewest = (max(size // 2, min(size, _LEAST_ASKED)) for size in (rank, fewest))
            low_rank = replace(low_rank, max_rank=rank, widest_panel=PANEL_COLUMNS, factor_bytes=math.inf)
            low_rank = replace(low_rank, on_driver=True, driver_bytes=least, worker_bytes=0, disk=0)
        wanted = min(8 * _held_bytes(n, min(_MOST, n), rank, inverses, threads), 0.9 * room.driver)
        return cls(
            driver_bytes=max(low_rank.driver_bytes, wanted),
            worker_bytes=low_rank.worker_bytes,
            disk=low_rank.disk,
            low_rank=low_rank,
            is_asked=is_asked,
            fewest=fewest,
        )

    @property
    def description(self) -> str:
        return self.name if self.is_asked else f"{self.name} or {self.low_rank.name}"

    def seconds(self, rows: float, columns: float, steps: float) -> tuple[float, float]:
        return self.low_rank.seconds(rows, columns, steps)

    def steps(self, tol: float) -> float:
        return self.low_rank.steps(tol)

    def _count(self, context: Context, system: ShiftedSystem, factor: LowRankFactor, inverses: int) -> int:
        """Return the neighbours of a cell: more where steps are dear, and as many as fit. Zero if too few do."""
        rows = system.rows.count
        size = np.dtype(factor.sharded.precision).itemsize
        balanced = _USUAL * math.sqrt(
            5 * system.pass_seconds / (inverses * size / 8 * _building_seconds(rows, _USUAL, factor.rank))
        )
        count = min(np.clip(balanced, _USUAL, _MOST), rows)
        while size * _held_bytes(rows, count, factor.rank, inverses, context.budget.threads) > self.driver_bytes:
            count *= 0.9
            if count < self.fewest:
                return max(self.fewest, 2) if self.is_asked else 0
        return max(int(count), 2)

    def build(self, context: Context, system: ShiftedSystem) -> Inverse:
        rows = system.rows.count
        shifts, numbers = shared_shifts(system.shifts, _MOST_INVERSES)
        verdicts: list[bool] = []

        def takes_cells(factor: LowRankFactor, growth: Growth) -> bool:
            """Decide once, when the factor has reached the rank that suits cells."""
            if verdicts or factor.rank < 0.9 * _base_rank(rows):
                return False
            count = self._count(context, system, factor, len(shifts))
            size = np.dtype(factor.sharded.precision).itemsize
            building = len(shifts) * size / 8 * _building_seconds(rows, max(count, 1), factor.rank)
            repays = count > 0 and building < _SAVED_STEPS * growth.steps_seconds
            verdicts.append(bool(repays and growth.usually_left > _LEFT_OVER_PENALTY * shifts[0]))
            return verdicts[0]

        factor, growth = self.low_rank.grown(context, system, None if self.is_asked else takes_cells)
        if not (self.is_asked or any(verdicts)):
            return self.low_rank.inverse(context, system, factor, growth)
        cells = _cells_of(context, system, self._count(context, system, factor, len(shifts)))
        matrix = factor.take_matrix()
        remainders = (Remainder(system.kernel, system.rows, system.scale, matrix, shift) for shift in shifts)
        inverses = [BlockVecchiaInverse(remainder, cells, context.runner.local) for remainder in remainders]
        return _ByShift(inverses, numbers, factor.rank)
