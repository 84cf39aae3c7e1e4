"""Hashes that tell which rows repeat one another."""

import numpy as np
from scipy import sparse

from krr_dask._data.repeats import row_keys


def test_keys_are_equal_just_where_rows_are():
    X = np.random.default_rng(0).integers(-1, 2, size=(20_000, 7)).astype(float)
    X[::2] *= -1  # which also makes negative zeros
    kinds = np.unique(X + 0.0, axis=0, return_inverse=True)[1].ravel()
    keys = row_keys(X)
    assert len(set(zip(keys, kinds, strict=True))) == len(set(keys)) == len(set(kinds))
    np.testing.assert_array_equal(row_keys(sparse.csr_matrix(X)), keys)
