import os
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Matern as SklearnMatern
from sklearn.metrics.pairwise import pairwise_kernels

from krr_dask import kernel_matrix, kernels
from krr_dask.errors import InputError
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests import user_code
from tests.reference import rbf

DISTANCE = [
    (kernels.RBF(1.7), lambda X, Z: rbf(X, Z, 0.5 / 1.7**2)),
    (kernels.Laplacian(4.0), lambda X, Z: np.exp(-cdist(X, Z, "cityblock") / 4)),
    *((kernels.Matern(2.0, nu), SklearnMatern(2.0, nu=nu)) for nu in (0.5, 1.5, 2.5)),
]
(A, a), (B, b), (C, c) = DISTANCE[:3]
COMPOSED = [
    (0.5 * A, lambda X, Z: 0.5 * a(X, Z)),
    (0.3 * (A + B) * (C + 0.5 * A * B), lambda X, Z: 0.3 * (a(X, Z) + b(X, Z)) * (c(X, Z) + a(X, Z) * b(X, Z) / 2)),
    (C + 0.01 * kernels.Linear() * A + 0.1 * kernels.Linear(), lambda X, Z: c(X, Z) + X @ Z.T * (a(X, Z) / 100 + 0.1)),
    (kernels.Laplacian(4.0, columns=[0]) * A, lambda X, Z: b(X[:, :1], Z[:, :1]) * a(X, Z)),
]


@pytest.mark.parametrize("name", ["linear", "poly", "rbf", "laplacian", "cosine", "sigmoid", "chi2", "additive_chi2"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_named_kernels_equal_scikit_learns(name, form):
    X, Z = np.random.default_rng(0).random((2, 45, 6))
    actual = kernel_matrix(form(X), form(Z[:30]), kernel=name, chunks=16).compute()
    np.testing.assert_allclose(actual, pairwise_kernels(X, Z[:30], metric=name), atol=1e-13)


def test_tanimoto_is_jaccard_similarity_on_bits():
    X = np.random.default_rng(0).random((20, 9)) < 0.3
    X[:2] = False
    np.testing.assert_allclose(kernel_matrix(X, kernel="tanimoto").compute(), 1 - cdist(X, X, "jaccard"), atol=1e-15)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(DISTANCE + COMPOSED),
    st.integers(1, 700),
    st.integers(1, 700),
    st.sampled_from([1, 3, 8, 40, 70, 300]),
    st.sampled_from([1, 3, 70]),
    st.sampled_from([(np.float64, 1e-13), (np.float32, 1e-5)]),
)
def test_every_tile_operation_matches_numpy_at_any_shape(pair, rows, columns, features, width, precision):
    (kernel, reference), (dtype, error), random = pair, precision, np.random.default_rng(rows)
    X, Z = (random.normal(size=(count, features)) / np.sqrt(features) for count in (rows, columns))
    v, u, w = random.normal(size=(columns, width)), random.normal(size=(rows, width)), random.random(rows)
    bound = bind(kernel, Space(features))
    K, tile = reference(X, Z), bound.tile(X, Z, dtype)

    def close(actual, expected, terms):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=error * terms)

    close(tile.matrix(), K, 1)
    close(np.vstack(tile.products(v, u)), np.vstack([K @ v, K.T @ u]), 30)
    products, totals = tile.normal_product(v, u, w)
    close(products, K.T @ (w[:, None] * (K @ v + u)), 30 * rows)
    close(totals, w @ (K @ v + u), 30 * rows)
    close(bound.tile(X, X, dtype).symmetric_product(u), reference(X, X) @ u, 30)


@pytest.mark.parametrize(("kernel", "reference"), DISTANCE)
@pytest.mark.parametrize("features", [3, 300])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_far_apart_clusters_and_near_duplicates_keep_their_digits(kernel, reference, features, form):
    X = np.random.default_rng(0).normal(size=(40, features)) / np.sqrt(features)
    X[20:] += 1e5
    X[1] = X[0] + 1e-9
    np.testing.assert_allclose(kernel(form(X), form(X)), reference(X, X), atol=1e-9)


def test_the_two_laplacians_and_per_feature_scales():
    def value(z, **arguments):
        return kernel_matrix([[0.0, 0.0]], [z], **arguments).compute()[0, 0]

    assert value([3, 4], kernel="laplacian", length_scale=1) == pytest.approx(0.000912, abs=1e-6)
    assert value([3, 4], kernel="matern", nu=0.5, length_scale=1) == pytest.approx(0.006738, abs=1e-6)
    assert value([1, 1], kernel="rbf", length_scale=[1, 2]) == pytest.approx(0.535261, abs=1e-6)


def test_sums_products_and_users_kernels():
    X = np.random.default_rng(0).normal(size=(50, 3))
    kernel = 2 * kernels.RBF(1.0) * user_code.Cauchy(3.0) + kernels.FeatureMap(user_code.squares)
    expected = 2 * rbf(X, X, 0.5) / (1 + cdist(X, X, "sqeuclidean") / 3) + X @ X.T + X**2 @ X.T**2
    np.testing.assert_allclose(kernel_matrix(X, kernel=kernel, chunks=16).compute(), expected, atol=1e-12)
    np.testing.assert_allclose(kernel.diagonal(X), expected.diagonal())


def test_the_matrix_is_lazy_blocked_and_goes_to_zarr(tmp_path):
    X, reads = np.random.default_rng(0).normal(size=(70, 3)), []
    lazy = da.from_array(X, chunks=(25, 2)).map_blocks(lambda block: reads.append(1) or block, meta=X[:0])
    K = kernel_matrix(lazy, zarr.array(X[:40], chunks=(7, 3)), gamma=0.3, chunks=32)
    assert not reads
    assert K.chunks == ((32, 32, 6), (32, 8))
    K.to_zarr(tmp_path / "K.zarr")
    np.testing.assert_allclose(zarr.open_array(tmp_path / "K.zarr")[:], rbf(X, X[:40], 0.3), atol=1e-14)


def test_the_last_block_is_right_past_two_to_the_31_entries():
    X = np.random.default_rng(0).normal(size=(47_001, 2))
    K = kernel_matrix(X, gamma=1.0)
    assert K.nbytes == 8 * 47_001**2
    np.testing.assert_allclose(K[-5:, -7:].compute(), rbf(X[-5:], X[-7:], 1.0), atol=1e-14)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel": "rfb"}, "Did you mean 'rbf'"),
        ({"kernel": "matern", "gamma": 1}, "take no gamma"),
        ({"gamma": 1, "length_scale": 1}, "only one"),
        ({"length_scale": [1, 2, 3]}, "3 values for 2 features"),
        ({"kernel": "linear", "length_scale": 1}, "applies to"),
    ],
)
def test_contradictory_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        kernel_matrix(np.ones((3, 2)), **arguments)


@pytest.mark.heavy
@pytest.mark.slow
def test_results_hold_on_a_generic_processor(tmp_path):
    code = """
import numpy as np
from krr_dask.kernels import Matern
from krr_dask.kernels._binding import Space, bind
from sklearn.gaussian_process.kernels import Matern as Reference
X = np.random.default_rng(0).normal(size=(150, 5))
print(np.abs(bind(Matern(2.0), Space(5)).tile(X, X).symmetric_product(X) - Reference(2.0)(X) @ X).max())
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | generic)) < 1e-12


@pytest.mark.parametrize(("kernel", "reference"), DISTANCE)
@pytest.mark.parametrize("far", [99999999, -1e12, 3.4e38, 1e150])
@pytest.mark.parametrize("features", [3, 300])
def test_far_values_leave_every_other_entry_as_it_was(kernel, reference, far, features):
    X = np.random.default_rng(0).normal(size=(70, features)) / np.sqrt(features)
    bound, near = bind(kernel, Space(features)), X.copy()
    for count in (1, 50):  # a stray one, and so many that the near rows are the strays
        X[:count, 0] = far
        expected = np.where(X[:, :1] == X[:, 0], 1, (X[:, :1] != far) & (X[:, 0] != far))
        expected = expected * reference(*[np.where(far == X, 0, X)] * 2)
        for form, precision, error in (
            (np.array, np.float64, 1e-12),
            (np.array, np.float32, 1e-5),
            (sparse.csr_matrix, np.float64, 1e-12),
        ):
            np.testing.assert_allclose(bound.tile(form(X), form(X), precision).matrix(), expected, atol=error)
            np.testing.assert_allclose(bound.tile(form(X[:count]), form(near), precision).matrix(), 0, atol=error)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_the_nugget_links_equal_rows_only(form):
    random = np.random.default_rng(0)
    X, Z = random.integers(0, 3, (2, 40, 3)).astype(float)
    v, u = random.normal(size=(2, 40, 2))
    expected = cdist(X, Z) == 0
    tile = bind(kernels.Nugget(), Space(3)).tile(form(X), form(Z))
    np.testing.assert_array_equal(tile.matrix(), expected)
    np.testing.assert_allclose(tile.products(v, u), [expected @ v, expected.T @ u], atol=1e-14)
