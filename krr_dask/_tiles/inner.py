"""Tiles built on a matrix product, for rows too wide for the fused loops."""

import numpy as np
from scipy import sparse

from krr_dask._data.rows import squared_norms
from krr_dask._tiles import loops
from krr_dask._tiles.base import Tile
from krr_dask._tiles.fused import aligned
from krr_dask._tiles.profiles import Profile, map_in_place
from krr_dask._types import Array, Matrix, Precision

#: SciPy multiplies sparse rows by a dense block several times faster than by a sparse one, up to this many entries.
_DENSE_ENTRIES = 4 << 20


def _times(x: Matrix, zt: Matrix) -> Array:
    product = x @ zt
    return np.asarray(product.toarray() if sparse.issparse(product) else product)


class FactoredTile(Tile):
    """The matrix ``x z'``, whose products need no entry to be formed."""

    def __init__(self, x: Matrix, z: Matrix, precision: Precision) -> None:
        super().__init__(x.shape[0], z.shape[0], precision)
        self._x, self._z = x, z

    def piece(self, rows: slice) -> Array:
        return _times(self._x[rows], self._z.T).astype(self.precision, copy=False)

    def products(self, v: Array, u: Array) -> tuple[Array, Array]:
        return self._x @ (self._z.T @ v), self._z @ (self._x.T @ u)


class InnerProductTile(Tile):
    """The matrix ``profile(x z' + x_offset + z_offset)``, with the product from BLAS, or SciPy for sparse rows."""

    def __init__(self, profile: Profile, x: Matrix, x_offset: Array, z: Matrix, z_offset: Array) -> None:
        super().__init__(x.shape[0], z.shape[0], x_offset.dtype.type)
        self._profile = profile
        self._x = x
        self._x_offset = x_offset
        self._z_offset = z_offset
        self._zt = z.T
        if sparse.issparse(z):
            self._zt = z.T.toarray("C") if z.shape[0] * z.shape[1] <= _DENSE_ENTRIES else z.T.tocsr()

    def piece(self, rows: slice) -> Array:
        x = self._x[rows]
        flat = aligned(x.shape[0] * self.shape[1], self.precision)
        out = flat.reshape(x.shape[0], self.shape[1])
        if sparse.issparse(x) or sparse.issparse(self._zt):
            out[:] = _times(x, self._zt)
        else:
            np.matmul(x, self._zt, out=out)
        loops.add_offsets(out, self._x_offset[rows], self._z_offset)
        self._refine(rows, out)
        map_in_place(self._profile, flat)
        return out

    def _refine(self, rows: slice, values: Array) -> None:
        """Correct the values in place before the profile maps them. By default they need nothing."""


class SparseDistanceTile(InnerProductTile):
    """A profile of ``|scale (x - z)|^2``, for CSR blocks."""

    def __init__(self, profile: Profile, x: Matrix, z: Matrix, origin: Array, scale: Array) -> None:
        self._given = (x, z)
        self._scale = sparse.diags(scale)
        # The origin is a median, which is zero in the columns that are mostly zero: centring keeps them sparse.
        x, z = (
            (points - sparse.csr_matrix(np.ones((points.shape[0], 1))) @ sparse.csr_matrix(origin)) @ self._scale
            for points in (x, z)
        )
        super().__init__(profile, -2 * x, squared_norms(x), z, squared_norms(z))

    def _refine(self, rows: slice, values: Array) -> None:
        """Recompute from differences the pairs whose expansion cancelled or overflowed."""
        x, z = self._given
        i, j = np.nonzero(~(values >= 1e-4 * self._x_offset[rows, None]))
        for start in range(0, len(i), 8192):
            a, b = i[start : start + 8192], j[start : start + 8192]
            values[a, b] = squared_norms((x[rows.start + a] - z[b]) @ self._scale)


class SparseManhattanTile(Tile):
    """``2 ** -|scale (x - z)|`` in the L1 norm, for CSR blocks."""

    def __init__(self, x: Matrix, z: Matrix, scale: Array) -> None:
        super().__init__(x.shape[0], z.shape[0], np.float64)
        self._x, self._z = x @ sparse.diags(scale), z @ sparse.diags(scale)

    def piece(self, rows: slice) -> Array:
        from sklearn.metrics.pairwise import manhattan_distances

        return np.exp2(-np.minimum(manhattan_distances(self._x[rows], self._z), 400))
