"""A tile whose entries are in memory."""

import numpy as np

from krr_dask._tiles import loops
from krr_dask._tiles.base import Tile
from krr_dask._tiles.fused import lines
from krr_dask._tiles.vectors import PANEL_BYTES
from krr_dask._types import Array

#: From this many right-hand sides BLAS repays its two copies of the matrix.
_MANY_COLUMNS = 24


class HeldTile(Tile):
    def __init__(self, values: Array) -> None:
        super().__init__(len(values), values.shape[1], values.dtype.type)
        self._values = values

    def piece(self, rows: slice) -> Array:
        return self._values[rows].copy()

    def products(self, v: Array, u: Array) -> tuple[Array, Array]:
        values, precision = self._values, self.precision
        rows, columns = self.shape
        is_in_panels = rows % loops.STRIP_ROWS == 0 and columns * values.itemsize % PANEL_BYTES == 0
        if is_in_panels and values.flags.c_contiguous and max(v.shape[1], u.shape[1]) < _MANY_COLUMNS:
            kv, ktu = lines(v.shape[1], rows, precision), lines(u.shape[1], columns, precision)
            v, u = lines(v.shape[1], columns, precision, v), lines(u.shape[1], rows, precision, u)
            loops.matrix_products(values, v, kv, u, ktu)
        else:
            kv, ktu = (values @ v.astype(precision, copy=False)).T, u.T.astype(precision, copy=False) @ values
        return kv.T.astype(np.float64, copy=False), ktu.T.astype(np.float64, copy=False)
