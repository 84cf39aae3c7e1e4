"""Tiles of distance kernels and Fourier features, on the compiled loops."""

import numpy as np
from scipy import sparse

from krr_dask._tiles import loops
from krr_dask._tiles.base import Tile
from krr_dask._tiles.vectors import PANEL_BYTES, WIDE_BYTES
from krr_dask._types import Array, Matrix, Precision

#: From this many features BLAS forms the inner products faster than the fused loop.
WIDE_FEATURES = 256
#: From this many right-hand sides BLAS multiplies faster than the fused loop.
_MANY_COLUMNS = 64
#: |x|^2 + |z|^2 - 2 x.z loses as many digits as the scaled norms have; past this, take differences.
_SAFE_NORM = 512.0


def _aligned(size: int, precision: Precision) -> Array:
    """Zeros that start on a cache line, with room for the last wide vector to run over."""
    itemsize = np.dtype(precision).itemsize
    raw = np.zeros(size + (WIDE_BYTES + 64) // itemsize, precision)
    start = -raw.ctypes.data % 64 // itemsize
    return raw[start : start + size]


def _packed(points: Array, origin: Array, scale: Array, width: int, precision: Precision) -> tuple[Array, Array]:
    padded = -(-len(points) // 64) * 64
    packed, norms = _aligned(padded * points.shape[1], precision), _aligned(padded, precision)
    # One array type, so that the loop is compiled once for writable and read-only input.
    view = np.ascontiguousarray(points, dtype=np.float64).view()
    view.flags.writeable = False
    loops.pack(view, origin, scale, width, packed, norms)
    if precision is np.float32 and norms.max(initial=0) > 1e32:  # still far from all else, but with no overflow
        np.clip(packed, -1e15, 1e15, out=packed)
        np.minimum(norms, 1e35, out=norms)
    return packed, norms


def _lanes(precision: Precision) -> int:
    return PANEL_BYTES // np.dtype(precision).itemsize


class FusedTile(Tile):
    """Entries are made and used inside one compiled loop; see ``loops`` for the layout of ``pair``."""

    def __init__(self, pair: tuple, rows: int, columns: int, precision: Precision) -> None:
        super().__init__(rows, columns, precision)
        self._pair = pair
        self._rows, self._columns = len(pair[4]), len(pair[6])
        self._span = 512 if pair[2] <= 32 else 256 if pair[2] <= 64 else 128

    def _lines(self, count: int, length: int, values: Array | None = None) -> Array:
        """The loops want each right-hand side as one padded row."""
        lines = _aligned(count * length, self.precision).reshape(count, length)
        if values is not None:
            lines[:, : len(values)] = values.T
        return lines

    def _strip(self) -> Array:
        return _aligned(loops.STRIP_ROWS * self._span, self.precision)

    def piece(self, rows: slice) -> Array:
        out = np.empty((rows.stop - rows.start, self.shape[1]), self.precision)
        loops.fill_matrix(self._pair, self._span, self._strip(), rows.start, out)
        return out

    def _products(self, v: Array, u: Array, lower: bool) -> tuple[Array, Array]:
        kv, ktu = self._lines(v.shape[1], self._rows), self._lines(u.shape[1], self._columns)
        v, u = self._lines(v.shape[1], self._columns, v), self._lines(u.shape[1], self._rows, u)
        loops.products(self._pair, self._span, self._strip(), lower, v, kv, u, ktu)
        return kv[:, : self.shape[0]].T.astype(np.float64), ktu[:, : self.shape[1]].T.astype(np.float64)

    def products(self, v: Array, u: Array) -> tuple[Array, Array]:
        if max(v.shape[1], u.shape[1]) >= _MANY_COLUMNS:
            return super().products(v, u)
        return self._products(v, u, lower=False)

    def symmetric_product(self, v: Array) -> Array:
        if v.shape[1] >= 2 * _MANY_COLUMNS:
            return self.product(v)
        return np.add(*self._products(v, v, lower=True))

    def normal_product(self, v: Array, shift: Array, weights: Array) -> Array:
        count = v.shape[1]
        if count >= _MANY_COLUMNS:
            return super().normal_product(v, shift, weights)
        out = np.zeros((count, self._columns))
        loops.normal_product(
            self._pair,
            self._span,
            _aligned(loops.BAND_ROWS * self._columns, self.precision),
            self._lines(count, self._columns, v),
            self._lines(count, self._rows, shift),
            self._lines(1, self._rows, weights[:, None])[0],
            self._lines(count, loops.BAND_ROWS),
            self._lines(count, self._columns),
            out,
        )
        return out[:, : self.shape[1]].T


class InnerProductTile(Tile):
    """``profile(x z' + x_offset + z_offset)`` with the product from BLAS, or from SciPy for sparse rows."""

    def __init__(self, profile: int, x: Matrix, x_offset: Array, z: Matrix, z_offset: Array) -> None:
        super().__init__(x.shape[0], z.shape[0], x_offset.dtype.type)
        self._profile, self._x, self._x_offset, self._z_offset = profile, x, x_offset, z_offset
        self._zt = z.T.tocsr() if sparse.issparse(z) else z.T

    def piece(self, rows: slice) -> Array:
        x = self._x[rows]
        flat = _aligned(x.shape[0] * self.shape[1], self.precision)
        out = flat.reshape(x.shape[0], self.shape[1])
        if sparse.issparse(x) or sparse.issparse(self._zt):
            product = x @ self._zt
            out[:] = product.toarray() if sparse.issparse(product) else product
        else:
            np.matmul(x, self._zt, out=out)
        loops.add_offsets(out, self._x_offset[rows], self._z_offset)
        self._refine(rows, out)
        loops.apply_profile(self._profile, flat, 0, len(flat))
        return out

    def _refine(self, rows: slice, values: Array) -> None:
        """A chance to correct the values before the profile maps them."""


class _SparseDistanceTile(InnerProductTile):
    def __init__(self, profile: int, x: Matrix, z: Matrix) -> None:
        self._z = z
        super().__init__(profile, -2 * x, _squared_norms(x), z, _squared_norms(z))

    def _refine(self, rows: slice, values: Array) -> None:
        """Sparse rows cannot be centred, so pairs whose expansion cancelled are done by differences."""
        i, j = np.nonzero(values < 1e-4 * self._x_offset[rows, None])
        for start in range(0, len(i), 8192):
            a, b = i[start : start + 8192], j[start : start + 8192]
            values[a, b] = _squared_norms(-0.5 * self._x[rows.start + a] - self._z[b])


class _SparseManhattanTile(Tile):
    def __init__(self, x: Matrix, z: Matrix) -> None:
        super().__init__(x.shape[0], z.shape[0], np.float64)
        self._x, self._z = x, z

    def piece(self, rows: slice) -> Array:
        from sklearn.metrics.pairwise import manhattan_distances

        return np.exp2(-np.minimum(manhattan_distances(self._x[rows], self._z), 400))


def _squared_norms(x: Matrix) -> Array:
    return np.asarray(x.multiply(x).sum(axis=1)).ravel()


def distance_tile(metric: int, profile: int, x: Matrix, z: Matrix, scale: Array, precision: Precision) -> Tile:
    """The tile ``profile(metric(scale * (x - z)))``, by the fastest route that keeps its digits."""
    features = x.shape[1]
    if sparse.issparse(x) or sparse.issparse(z):
        if features >= WIDE_FEATURES:
            x, z = (sparse.csr_matrix(points) @ sparse.diags(scale) for points in (x, z))
            return _SparseManhattanTile(x, z) if metric == loops.MANHATTAN else _SparseDistanceTile(profile, x, z)
        x, z = (points.toarray() if sparse.issparse(points) else points for points in (x, z))
    # Centring comes before any cast, so that features far from zero keep their digits.
    origin = z[:: max(1, len(z) // 32)].mean(axis=0) if len(z) else np.zeros(features)
    # The square root in Matern 1/2 turns a rounding error of 1e-16 near zero into 1e-8.
    expand = metric == loops.SQUARED and profile != loops.MATERN_1
    if expand and features >= WIDE_FEATURES:
        (xs, xn), (zs, zn) = (_packed(points, origin, scale, 1, precision) for points in (x, z))
        if zn.max(initial=0) <= _SAFE_NORM:
            xs *= -2
            xs, zs = xs.reshape(-1, features)[: len(x)], zs.reshape(-1, features)[: len(z)]
            return InnerProductTile(profile, xs, xn[: len(x)], zs, zn[: len(z)])
    xs, xn = _packed(x, origin, scale, loops.STRIP_ROWS, precision)
    zs, zn = _packed(z, origin, scale, _lanes(precision), precision)
    # A row of x with a large norm is then far from every z, where the entry is zero to all digits.
    if expand and zn.max(initial=0) <= _SAFE_NORM:
        metric = loops.INNER
        xs *= -2
    return FusedTile((metric, profile, features, xs, xn, zs, zn), len(x), len(z), precision)


def cosine_tile(x: Matrix, origin: Array, frequencies: Array, phases: Array, precision: Precision) -> Tile:
    """The tile ``cos(2 pi ((x - origin) frequencies' + phases))``."""
    rows, features = x.shape
    if sparse.issparse(x):
        return InnerProductTile(loops.COSINE, x, np.zeros(rows), frequencies, phases - frequencies @ origin)
    if features >= WIDE_FEATURES:
        xs, zs = (x - origin).astype(precision), frequencies.astype(precision, copy=False)
        return InnerProductTile(loops.COSINE, xs, np.zeros(rows, precision), zs, phases.astype(precision))
    ones = np.ones(features)
    xs, x_offset = _packed(x, np.array(origin), ones, loops.STRIP_ROWS, precision)
    zs, z_offset = _packed(frequencies, np.zeros(features), ones, _lanes(precision), precision)
    x_offset[:], z_offset[: len(phases)] = 0, phases
    return FusedTile((loops.INNER, loops.COSINE, features, xs, x_offset, zs, z_offset), rows, len(phases), precision)
