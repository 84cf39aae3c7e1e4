"""Products of matrices in bfloat16, and of tiles in memory, beside NumPy's in float64."""

import numpy as np
import pytest

from krr_dask._tiles import bfloat16
from krr_dask._tiles.held import HeldTile

RANDOM = np.random.default_rng(0)


def matrix(rows, columns, order="C"):
    bits = np.asarray(bfloat16.rounded(RANDOM.normal(size=(rows, columns))), order=order)
    return bits, bfloat16.widened(bits).astype(float)


def test_rounding_keeps_eight_bits():
    values = np.array([[1, 1 + 2**-7, 1 + 2**-9, -1 - 3 * 2**-9, 0, 2.0**-100]])
    assert bfloat16.widened(bfloat16.rounded(values)).tolist() == [[1, 1 + 2**-7, 1, -1 - 2**-7, 0, 2.0**-100]]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("count", [1, 3, 9])
def test_vectors_times_a_matrix(order, count):
    (bits, values), vectors = matrix(131, 77, order), RANDOM.normal(size=(count, 131))
    np.testing.assert_allclose(bfloat16.vectors_times(vectors, bits), vectors @ values, atol=1e-4)


@pytest.mark.skipif(not bfloat16.HAS_PRODUCTS, reason="this processor has no bfloat16 products")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 7, 67), (8, 64, 128), (391, 1031, 130)])
def test_the_processors_products(shape, order):
    rows, inner, columns = shape
    (left_bits, left), (right_bits, right) = matrix(rows, inner, order), matrix(inner, columns, order)
    factors, out = RANDOM.normal(size=rows), np.ones((rows + 1, columns), np.float32)
    bfloat16.RightOperand.of(right_bits).add_product(left_bits, out[:-1], factors)
    np.testing.assert_allclose(out[:-1], 1 + factors[:, None] * (left @ right), atol=1e-3)
    assert (out[-1] == 1).all()


@pytest.mark.parametrize(("precision", "error"), [(np.float32, 1e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize(("rows", "columns", "count"), [(12, 128, 1), (12, 128, 10), (12, 128, 40), (13, 100, 2)])
def test_a_tile_in_memory(precision, error, rows, columns, count):
    values = RANDOM.normal(size=(rows, columns)).astype(precision)
    v, u = RANDOM.normal(size=(columns, count)), RANDOM.normal(size=(rows, count))
    forward, backward = HeldTile(values).products(v, u)
    np.testing.assert_allclose(forward, values @ v, atol=error)
    np.testing.assert_allclose(backward, values.T @ u, atol=error)
