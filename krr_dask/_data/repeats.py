"""Recognising rows that repeat one another, by a hash of their features."""

import numpy as np
from scipy import sparse

from krr_dask._data.shuffle import mix
from krr_dask._types import Array, Matrix

#: Rows are hashed in slices of about this many values, which bounds the temporary arrays.
_VALUES_AT_ONCE = 2**15


def _entry_hashes(values: Array, columns: Array) -> Array:
    """Hash each value with its column. A zero hashes to zero, so a row's key does not depend on its storage."""
    bits = np.ascontiguousarray(values, np.float64).view(np.uint64)
    hashes = mix(bits ^ mix(columns, 0), 1)
    hashes[values == 0] = 0
    return hashes


def _slice_keys(X: Matrix) -> Array:
    if not sparse.issparse(X):
        return _entry_hashes(X, np.arange(X.shape[1])).sum(axis=1, dtype=np.uint64)
    X = sparse.csr_matrix(X, copy=True)
    X.sum_duplicates()
    running = np.zeros(X.nnz + 1, np.uint64)
    np.cumsum(_entry_hashes(X.data, X.indices), out=running[1:])
    return running[X.indptr[1:]] - running[X.indptr[:-1]]


def row_keys(X: Matrix) -> Array:
    """Return an unsigned 64-bit hash of each row, which is equal for rows with equal values, dense or sparse."""
    rows = X.shape[0]
    width = X.nnz / max(rows, 1) if sparse.issparse(X) else X.shape[1]
    step = max(1, int(_VALUES_AT_ONCE / max(width, 1)))
    keys = np.empty(rows, np.uint64)
    for start in range(0, rows, step):
        keys[start : start + step] = _slice_keys(X[start : start + step])
    return keys
