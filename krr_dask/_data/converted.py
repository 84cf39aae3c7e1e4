"""Tables in memory whose features are made a block at a time.

Coded as floats, a data frame can be a hundred times its own size, and no plan counts an array that is made before it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from krr_dask._data.rows import BLOCK_BYTES, Deferred, dense
from krr_dask._types import Array, Matrix


def row_slices(count: int, row_bytes: float) -> Iterator[slice]:
    """Yield consecutive slices of ``count`` rows, each of about a block's size."""
    step = max(16, int(BLOCK_BYTES // max(row_bytes, 8)))
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


@dataclass(frozen=True, eq=False)
class ConvertedRows(Deferred):
    """The matrix ``convert(table)``, of which only the rows that are asked for are made."""

    #: A pandas frame, a NumPy array, or other converted rows.
    table: Any
    #: Makes the features of any run of the table's rows.
    convert: Callable[[Any], Matrix]
    features: int
    #: The mean number of stored values in a row of sparse features; None for dense ones.
    sparse_width: float | None = None

    ndim = 2
    dtype = np.dtype(np.float64)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.features

    def __getitem__(self, rows: slice) -> "ConvertedRows":
        """Select rows, without converting them."""
        if not isinstance(rows, slice):
            raise TypeError("These features are made when needed. Take a slice of rows, or call numpy.asarray first.")
        return replace(self, table=getattr(self.table, "iloc", self.table)[rows])

    def load(self) -> Matrix:
        return self.convert(self.table)

    def blocks(self) -> Iterator[tuple[slice, Matrix]]:
        """Yield each block's rows and features."""
        row_bytes = 8 * self.features if self.sparse_width is None else 12 * self.sparse_width
        for rows in row_slices(len(self), row_bytes):
            yield rows, self[rows].load()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        matrix = np.empty(self.shape, dtype or self.dtype)
        for rows, block in self.blocks():
            matrix[rows] = dense(block)
        return matrix
