import numpy as np
import pytest

from krr_dask._linalg import lapack


@pytest.mark.parametrize(("precision", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize("order", [1, 2, 80, 81, 333])
def test_a_factor_is_inverted_in_place(order, precision, tolerance):
    rows = np.random.default_rng(0).normal(size=(order, 2 * order))
    matrix = (rows @ rows.T).astype(precision)
    expected = np.linalg.inv(np.linalg.cholesky(matrix.astype(float)))
    assert lapack.factorise(matrix)
    lapack.invert_triangle(matrix)
    lapack.clear_upper(matrix)
    np.testing.assert_allclose(matrix, expected, atol=tolerance)
