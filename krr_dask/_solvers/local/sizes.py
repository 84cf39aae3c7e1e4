"""How many rows go into a cell, a region and a piece, and what a stage of those sizes takes.

Cells and regions follow from the problem's shape alone, so that the model is the same on any machine or cluster.
"""

import math
from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._plan.memory import Needs
from krr_dask._plan.shape import Request, Shape
from krr_dask._solvers.local.partition import BLENDED_CELLS, CROWDED
from krr_dask._space.clustering import MOST_OVERSIZE, cluster_count

#: By default cells are as large as keeps a stage's factorisations within this many operations, between these sizes.
_STAGE_OPERATIONS, FEWEST_ROWS, _MOST_ROWS = 1e11, 500, 2500
#: There are about this many regions at least, so that a few threads share them evenly.
_FEWEST_REGIONS = 16
#: Regions have up to this many rows and bytes. Past this many regions they grow, up to the second size, since each is
#: read from every piece.
_REGION_ROWS, _REGION_BYTES, _MANY_REGIONS, _LARGEST_REGION_BYTES = 32_768, 16e6, 2048, 64e6
#: Regions are found from this many rows for each, and at least so many in all.
_SAMPLED_PER_REGION, _LEAST_SAMPLE = 48, 4000
_PIECE_BYTES = 32e6


def default_cell_size(shape: Shape) -> int:
    return int(np.clip(100 * round(math.sqrt(_STAGE_OPERATIONS / shape.rows) / 100), FEWEST_ROWS, _MOST_ROWS))


@dataclass(frozen=True)
class Sizes:
    shape: Shape
    cell_size: int
    piece_rows: int

    @classmethod
    def of(cls, request: Request, cell_size: int) -> "Sizes":
        """Return the sizes, with pieces that give every thread some work and take little of its memory."""
        budget = request.budget
        room = budget.worker / budget.worker_threads if budget.workers else budget.driver / budget.threads
        rows = min(_PIECE_BYTES, room / 10) / cls(request.shape, cell_size, 0).record_bytes
        return cls(request.shape, cell_size, max(1, int(min(rows, request.shape.rows / request.threads / 2))))

    @property
    def record_bytes(self) -> float:
        return 8.0 * (self.shape.features + self.shape.outputs + 3)

    @property
    def solved_bytes(self) -> float:
        """The bytes of a solved record: with two sets of coefficients and predictions, or those of every penalty."""
        return self.record_bytes + 8.0 * self.shape.outputs * max(3, self.shape.work.fold_penalties)

    @property
    def kept_bytes(self) -> float:
        """The bytes that a model keeps of one stage."""
        return 8.0 * self.shape.rows * (self.shape.features + 1 + 2 * self.shape.outputs)

    @property
    def _place_bytes(self) -> float:
        return 4.0 * self.shape.kernel.place_width

    @property
    def region_rows(self) -> float:
        row_bytes = self.record_bytes + self._place_bytes
        rows = self.shape.rows
        usual = min(_REGION_ROWS, _REGION_BYTES / row_bytes, rows / _FEWEST_REGIONS)
        return max(usual, min(rows / _MANY_REGIONS, _LARGEST_REGION_BYTES / row_bytes), self.cell_size)

    def region_count(self, rows: float) -> int:
        return cluster_count(round(rows), self.region_rows)

    @property
    def sample_rows(self) -> int:
        return max(_LEAST_SAMPLE, _SAMPLED_PER_REGION * self.region_count(self.shape.rows))

    def needs(self, matrices: int) -> Needs:
        """Return the memory of a stage whose cell solver holds so many matrices."""
        shape = self.shape
        largest_cell = min(shape.rows + shape.work.earlier_rows, (MOST_OVERSIZE + 0.1) * self.cell_size)
        cell = 8 * largest_cell * (matrices * largest_cell + 16 * shape.outputs * shape.work.fold_penalties)
        cell += 8 * largest_cell * self._place_bytes
        region_row = self.record_bytes + self.solved_bytes + 3 * self._place_bytes + 40
        # A region that gains rows may have all its earlier ones solved again.
        earlier = min(shape.work.earlier_rows, _REGION_BYTES / self.record_bytes)
        region = (min(shape.rows, CROWDED * self.region_rows) + earlier) * region_row + cell
        piece = 2 * min(shape.rows, self.piece_rows + shape.block_rows) * (self.record_bytes + 16) + shape.reading_bytes
        cells = shape.rows / self.cell_size * (2 * self._place_bytes + 16 * shape.outputs + 100)
        index = 16 * self.region_count(shape.rows) * shape.rows / self.piece_rows
        sample = min(shape.rows, self.sample_rows) * (2 * self.record_bytes + 7 * self._place_bytes)
        return Needs(3 * cells + 2 * index + sample, max(region, piece) + 10e6, cells)

    def seconds(self, factorisations: float) -> float:
        """Return one core's time for a stage that factorises each cell so many times."""
        shape = self.shape
        size = min(shape.rows, 1.1 * self.cell_size)
        placing = 2 * costs.PLACE * shape.kernel.place_width
        searching = self.region_count(shape.rows) * (shape.kernel.place_width / costs.FLOPS + costs.MOVED_ENTRY / 2)
        moving = costs.ROW_BYTE * (2 * self.record_bytes + self.solved_bytes)
        entries = size * (shape.kernel.entry_seconds + costs.MOVED_ENTRY * factorisations)
        solving = factorisations * size * (size / 3 + 4 * shape.outputs) / costs.FLOPS
        return shape.rows * (placing + searching + moving + entries + solving + costs.CELL / size)

    def prediction_seconds(self, rows: float) -> float:
        """Return one core's time to predict so many rows together from such a stage."""
        shape = self.shape
        cells = max(1, shape.rows / self.cell_size)
        size = min(shape.rows, self.cell_size)
        return prediction_seconds(cells, size, shape.kernel.entry_seconds, shape.features, rows)


def prediction_seconds(cells: float, cell_size: float, entry_seconds: float, features: int, rows: float) -> float:
    """Return one core's time to predict so many rows together from one stage."""
    blended = min(BLENDED_CELLS, cells)
    visits = min(cells, blended * rows)
    visit = costs.CELL_VISIT + cell_size * features * costs.VISITED_VALUE
    return visits * visit + rows * blended * cell_size * (entry_seconds + costs.MOVED_ENTRY)
