"""A precomputed kernel matrix in storage, of which a product reads each piece once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.stored_matrix import StoredMatrix, read_piece
from krr_dask._operators.base import Operator, OperatorPlan
from krr_dask._plan.shape import Request
from krr_dask._runtime.passes import task_count
from krr_dask._types import Array, Matrix, Precision
from krr_dask.kernels._bound import Traits
from krr_dask.kernels._named import row_numbers

#: The rows of a block, where the pieces have fewer.
_BLOCK_ROWS = 1024


def _products(pieces: list[tuple[Any, slice, slice]], vectors: Array, is_mirrored: bool) -> Array:
    out = np.zeros(vectors.shape)
    for piece, rows, columns in pieces:
        values = read_piece(piece)
        out[rows] += values @ vectors[columns]
        if is_mirrored and rows != columns:
            out[columns] += (vectors[rows].T @ values).T
    return out


@dataclass(frozen=True)
class Given(Operator):
    """Rows that are left out are read with the rest, and multiplied by zero."""

    name = "given"

    @classmethod
    def plan(cls, request: Request, block_rows: int) -> OperatorPlan | None:
        shape = request.shape
        matrix = shape.kernel.matrix
        if matrix is None:
            return None
        height = int(matrix.row_offsets[1])
        task_bytes = 8 * (3 * matrix.piece_entries + 3 * shape.rows * shape.columns)
        return OperatorPlan(cls, min(shape.rows, height * max(1, _BLOCK_ROWS // height)), task_bytes=task_bytes)

    @classmethod
    def seconds(cls, kernel: Traits, rows: float, precision: Precision, columns: float) -> float:
        assert kernel.matrix is not None
        share = 0.5 if kernel.matrix.has_square_grid else 1.0
        return share * kernel.matrix.width**2 * costs.entry(2 * costs.STORED_ENTRY, columns)

    @property
    def _matrix(self) -> StoredMatrix:
        assert self.kernel.traits.matrix is not None
        return self.kernel.traits.matrix

    @cached_property
    def _numbers(self) -> Array:
        return self.rows.mapped(row_numbers)

    def product(self, vectors: Array, precision: Precision = np.float64) -> Array:
        matrix, runner = self._matrix, self.rows.tasks
        whole = np.zeros((matrix.width, vectors.shape[1]))
        whole[self._numbers] = vectors
        shared = runner.share(whole)
        pieces = matrix.placed(lower=True)
        count = task_count(self.pass_seconds(precision, vectors.shape[1]), runner.threads, len(pieces))
        tasks = ((pieces[first::count], shared, matrix.has_square_grid) for first in range(count))
        return runner.reduce(_products, tasks, np.add)[self._numbers]

    def cross(self, X: Matrix, vectors: Array) -> Array:
        return self._matrix.take(row_numbers(X), self._numbers) @ vectors

    def matrix(self) -> Array:
        matrix, numbers = self._matrix, self._numbers
        out = np.empty((len(numbers),) * 2)
        pieces = matrix.placed()
        read = self.rows.tasks.stream(read_piece, ((piece,) for piece, *_ in pieces))
        for (_, *sides), values in zip(pieces, read, strict=True):
            rows, columns = (slice(*np.searchsorted(numbers, [side.start, side.stop])) for side in sides)
            out[rows, columns] = values[np.ix_(numbers[rows] - sides[0].start, numbers[columns] - sides[1].start)]
        return out
