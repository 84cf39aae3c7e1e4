"""The kernel that links equal rows and no others."""

from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.repeats import row_keys
from krr_dask._data.shuffle import mix
from krr_dask._tiles.base import Tile
from krr_dask._types import Array, Matrix, Precision
from krr_dask.kernels._base import Builtin
from krr_dask.kernels._bound import BoundKernel, RandomFeatures, Space, Traits


class _EqualityTile(Tile):
    """A matrix of ones where a row's key equals a column's. Its products are sums by key, so they take linear time."""

    def __init__(self, row_keys: Array, column_keys: Array, precision: Precision) -> None:
        super().__init__(len(row_keys), len(column_keys), precision)
        distinct, codes = np.unique(np.concatenate([row_keys, column_keys]), return_inverse=True)
        self._distinct = len(distinct)
        self._row_codes, self._column_codes = np.split(codes, [len(row_keys)])

    def piece(self, rows: slice) -> Array:
        return (self._row_codes[rows, None] == self._column_codes).astype(self.precision)

    def _sums_by_key(self, codes: Array, values: Array) -> Array:
        sums = np.zeros((self._distinct, values.shape[1]))
        np.add.at(sums, codes, values)
        return sums

    def products(self, v: Array, u: Array) -> tuple[Array, Array]:
        by_rows = self._sums_by_key(self._column_codes, v)[self._row_codes]
        by_columns = self._sums_by_key(self._row_codes, u)[self._column_codes]
        return by_rows, by_columns


class Equality(BoundKernel):
    def __init__(self) -> None:
        self.traits = Traits(costs.FUSED_ENTRY / 4)

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return _EqualityTile(row_keys(X), row_keys(Z), precision)

    def diagonal(self, X: Matrix) -> Array:
        return np.ones(X.shape[0])

    def random_features(self, count: int, random: np.random.Generator) -> RandomFeatures:
        salts = random.integers(2**63, size=count, dtype=np.uint64)
        return lambda X: np.where(mix(row_keys(X)[:, None] ^ salts, 0) < 2**63, 1.0, -1.0) / np.sqrt(count)

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        return np.zeros((len(X), V.shape[1], X.shape[1]))


@dataclass(frozen=True, repr=False)
class Nugget(Builtin):
    """One between equal rows, and zero between all others. Its gradient counts as zero.

    The penalty stands for the noise of each observation. This is an effect that the repeats of a row share.
    """

    def _form(self, space: Space) -> BoundKernel:
        return Equality()
