"""The neighbour preconditioner in more than three dimensions."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from krr_dask import KernelClassifier, KernelRidge, KernelRidgeCV
from krr_dask._operators.rows import RowStore
from krr_dask._runtime.runner import SerialRunner
from krr_dask._solvers.preconditioners.block_vecchia import BlockVecchiaInverse, Remainder
from krr_dask._space.cell_neighbors import conditioned_cells
from krr_dask.kernels import Matern
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests.reference import matern, ridge, smooth_data

RUNNER = SerialRunner()
CELLS = {"kernel": "matern", "length_scale": 3.0, "solver": "cg", "preconditioner": "neighbors", "tol": 1e-10}


def test_each_row_is_in_one_cell_and_is_conditioned_on_near_rows_of_earlier_ones():
    X = smooth_data(2000, 4)[0]
    seen = np.zeros(0, int)
    for cell in conditioned_cells(X, 50, 100, RUNNER.map):
        given, members = cell.index[: -cell.size], cell.index[-cell.size :]
        assert np.isin(given, seen).all() and len(set(given)) == min(len(seen), 100)
        if len(seen) > 1000:
            nearest = seen[cdist(X[members], X[seen]).argmin(axis=1)]
            assert np.isin(nearest, given).mean() > 0.6  # by chance it would be under 0.1
        seen = np.append(seen, members)
    assert sorted(seen) == list(range(2000))


def test_with_all_earlier_rows_it_is_the_inverse():
    X, random = smooth_data(300, 5)[0], np.random.default_rng(0)
    scale, vectors = random.uniform(0.5, 2, 300), random.normal(size=(300, 2))
    K = matern(X, X, 3.0, 1.5) * np.outer(scale, scale)
    factor = np.linalg.cholesky(K)[:, :20]
    remainder = Remainder(bind(Matern(3.0), Space(5)), RowStore.in_memory(RUNNER, X, 128), scale, factor, 0.01)
    inverse = BlockVecchiaInverse(remainder, conditioned_cells(X, 40, 300, RUNNER.map), RUNNER)
    np.testing.assert_allclose((K + 0.01 * np.eye(300)) @ inverse(vectors), vectors, atol=1e-8)


def awkward(kind):
    X, y = smooth_data(3 if kind == "three rows" else 900, 80 if kind == "wide" else 6)
    if kind == "copies":
        X[:700] = X[0]
    if kind == "far":
        X[0, 0] = 1e15
    return X / 4 if kind == "wide" else X, y


@pytest.mark.parametrize("kind", ["plain", "three rows", "wide", "copies", "far", "sparse"])
def test_awkward_rows_with_weights(kind):
    X, y = awkward(kind)
    weights = np.arange(len(y)) % 4 * 1.0
    model = KernelRidge(0.01, fit_intercept=True, **CELLS)
    model.fit(sparse.csr_matrix(X) if kind == "sparse" else X, y, weights)
    expected, _ = ridge(matern(X, X, 3.0, 1.5), y, 0.01, weights, intercept=True)
    np.testing.assert_allclose(model.dual_coef_, expected, atol=1e-6)
    assert model._model.facts.preconditioner == "neighbors" and model.n_iter_ < 20


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:The best alpha")
@pytest.mark.parametrize("kind", ["path", "newton"])
def test_paths_and_newton_steps(kind):
    X, y = smooth_data(900, 6)
    model = KernelRidgeCV(np.logspace(-4, 1, 6), cv=2, **CELLS) if kind == "path" else KernelClassifier(**CELLS)
    y = y if kind == "path" else y > 0
    found = model.fit(X, y).dual_coef_
    np.testing.assert_allclose(
        found, model.set_params(solver="dense", preconditioner="auto").fit(X, y).dual_coef_, atol=1e-4
    )
