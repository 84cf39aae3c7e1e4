"""The fastest tile that keeps its digits, for a distance kernel or for Fourier features."""

import numpy as np
from scipy import sparse

from krr_dask._data.rows import dense
from krr_dask._tiles import loops
from krr_dask._tiles.base import Tile
from krr_dask._tiles.fused import PackedPoints, read_only
from krr_dask._tiles.inner import InnerProductTile, SparseDistanceTile, SparseManhattanTile
from krr_dask._tiles.profiles import Profile, has_cusp
from krr_dask._types import Array, Matrix, Precision

#: From this many features BLAS forms the inner products faster than the fused loop.
WIDE_FEATURES = 256
#: |x|^2 + |z|^2 - 2 x.z loses as many digits as the scaled norms have; past this, take differences.
_EXPANDED_NORM = 512.0
#: Centring and scaling round each point in proportion to its norm; past this, subtract the raw features in float64.
_CENTRED_NORM = 1e7
#: Angles past this many turns have too few digits left in float32.
_FLOAT32_TURNS = 1e3


def middle(points: Matrix) -> Array:
    """Return a point among the rows that no far value can move: each feature's median over a few of them."""
    if points.shape[0] == 0:
        return np.zeros(points.shape[1])
    few = dense(points[:: max(1, points.shape[0] // 16)])
    return np.sort(few, axis=0)[len(few) // 2]


def _clip_far_rows(points: Array, norms: Array) -> None:
    """Clip huge rows in place. They stay far from all others, but their products cannot overflow."""
    most = 1e12 if points.dtype == np.float32 else 1e100
    if norms.max(initial=0) > most**2:
        np.clip(points, -most, most, out=points)
        np.minimum(norms, 1e4 * most**2, out=norms)


def _centred(points: Array, origin: Array, scale: Array, precision: Precision) -> tuple[Array, Array]:
    """Return ``(points - origin) * scale`` and its squared norms."""
    rows = np.empty(points.shape, precision)
    norms = np.empty(len(points), precision)
    loops.centre_rows(read_only(points), np.array(origin, np.float64), np.array(scale, np.float64), rows, norms)
    _clip_far_rows(rows, norms)
    return rows, norms


def distance_tile(metric: int, profile: Profile, x: Matrix, z: Matrix, scale: Array, precision: Precision) -> Tile:
    """Return the tile ``profile(metric(scale * (x - z)))``.

    Only z's norms decide how it is computed: if they are small, a row of x with a large one is far from every z,
    where the entry is zero to all digits.
    """
    features = x.shape[1]
    origin = middle(z)
    if features >= WIDE_FEATURES and (sparse.issparse(x) or sparse.issparse(z)):
        x, z = sparse.csr_matrix(x), sparse.csr_matrix(z)
        if metric == loops.MANHATTAN:
            return SparseManhattanTile(x, z, scale)
        return SparseDistanceTile(profile, x, z, origin, scale)
    x, z = dense(x), dense(z)
    # The square root in Matern 1/2 turns a rounding error of 1e-16 near zero into 1e-8.
    expands = metric == loops.SQUARED and not has_cusp(profile)
    if expands and features >= WIDE_FEATURES:
        zs, z_norms = _centred(z, origin, scale, precision)
        if z_norms.max(initial=0) <= _EXPANDED_NORM:
            xs, x_norms = _centred(x, origin, scale, precision)
            xs *= -2
            return InnerProductTile(profile, xs, x_norms, zs, z_norms)
    points = PackedPoints.packed(x, z, (origin, origin), scale, precision)
    largest_norm = points.z_offset.max(initial=0)
    if largest_norm > _CENTRED_NORM:
        points = PackedPoints.packed(x, z, (0 * origin, 0 * origin), np.ones(features), np.float64)
        points.x_offset[:features] = scale
        return points.tile(loops.RAW_SQUARED if metric == loops.SQUARED else loops.RAW_MANHATTAN, profile, precision)
    _clip_far_rows(points.x, points.x_offset)
    if expands and largest_norm <= _EXPANDED_NORM:
        metric = loops.INNER
        points.x[:] *= -2
    return points.tile(metric, profile, precision)


def cosine_tile(x: Matrix, origin: Array, frequencies: Array, phases: Array, precision: Precision) -> Tile:
    """Return the tile ``cos(2 pi ((x - origin) frequencies' + phases))``."""
    rows, features = x.shape
    if sparse.issparse(x):
        return InnerProductTile(loops.COSINE, x, np.zeros(rows), frequencies, phases - frequencies @ origin)
    x = x - origin
    typical = np.abs(frequencies[:: max(1, len(frequencies) // 8)]).mean(axis=0)
    working = precision if (np.abs(x) @ typical).max(initial=0) < _FLOAT32_TURNS else np.float64
    if features >= WIDE_FEATURES:
        xs, zs = x.astype(working, copy=False), frequencies.astype(working, copy=False)
        return InnerProductTile(loops.COSINE, xs, np.zeros(rows, working), zs, phases.astype(working))
    points = PackedPoints.packed(x, frequencies, (np.zeros(features), np.zeros(features)), np.ones(features), working)
    points.x_offset[:] = 0
    points.z_offset[: len(phases)] = phases
    return points.tile(loops.INNER, loops.COSINE, precision)
