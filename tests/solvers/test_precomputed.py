"""Precomputed kernels that stay in storage, and their error bars."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
import zarr
from sklearn.exceptions import ConvergenceWarning

from krr_dask import KernelClassifier, KernelRidge, KernelRidgeCV, kernel_matrix, load_model
from krr_dask._data import stored_matrix
from krr_dask.errors import DataWarning, InputError
from krr_dask.kernels import Matern

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(300, 3)), RANDOM.normal(size=(50, 3))
Y = np.sin(X[:, 0]) + X[:, 1] + 5
WEIGHTS = RANDOM.integers(0, 3, 300)
KERNEL = 2 * Matern(1.5)
K, CROSS = KERNEL(X, X), KERNEL(NEW, X)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(stored_matrix, "_PIECE_ENTRIES", 4096)


def stored(values, chunks, folder):
    array = zarr.create_array(folder / f"{len(values)}.zarr", shape=values.shape, chunks=chunks, dtype=values.dtype)
    array[:] = values
    return array


@pytest.mark.parametrize("chunks", [(70, 70), (40, 300), (300, 45), (33, 100), "dask", "memory"], ids=str)
@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_any_chunks_give_the_model_of_the_features(chunks, solver, tmp_path, small_pieces):
    if chunks == "dask":
        train, new = kernel_matrix(X, kernel=KERNEL, chunks=80), kernel_matrix(NEW, X, KERNEL, chunks=80)
    else:
        train, new = (K, CROSS) if chunks == "memory" else (stored(each, chunks, tmp_path) for each in (K, CROSS))
    model = KernelRidge(0.1, kernel="precomputed", fit_intercept=True, solver=solver, tol=1e-9).fit(train, Y, WEIGHTS)
    plain = KernelRidge(0.1, kernel=KERNEL, fit_intercept=True).fit(X, Y, WEIGHTS)
    np.testing.assert_allclose(model.predict(new), plain.predict(NEW), atol=1e-7)
    np.testing.assert_allclose(model.predict_std(new, diagonal=np.full(50, 2.0)), plain.predict_std(NEW), rtol=1e-6)
    bounds = model.predict_interval(new, diagonal=2, noise_variance=0.5)
    np.testing.assert_allclose(bounds, plain.predict_interval(NEW, noise_variance=0.5), rtol=1e-6)


@pytest.mark.parametrize("cv", [3, "likelihood"])
@pytest.mark.filterwarnings("ignore:The best alpha")
def test_tuning_and_other_losses(cv, tmp_path, small_pieces):
    array = stored(K, (70, 70), tmp_path)
    y = Y + 0.3 * np.random.default_rng(1).normal(size=300)
    tuned = KernelRidgeCV(kernel="precomputed", cv=cv, solver="cg", random_state=0)
    assert tuned.fit(array, y).alpha_ == pytest.approx(tuned.fit(K, y).alpha_)
    classifier = KernelClassifier(kernel="precomputed", solver="cg")
    lazy = classifier.fit(array, y > 5).predict_proba(array)
    np.testing.assert_allclose(lazy, classifier.fit(K, y > 5).predict_proba(K), atol=1e-4)


def test_a_step_reads_each_chunk_of_one_triangle_once(tmp_path, small_pieces, monkeypatch):
    array = stored(K, (100, 100), tmp_path)
    reads, load = [], stored_matrix._Region.load
    monkeypatch.setattr(stored_matrix._Region, "load", lambda region: reads.append(region) or load(region))
    counts = []
    for tol in (1e-2, 1e-11):
        reads.clear()
        model = KernelRidge(1e-3, kernel="precomputed", solver="cg", tol=tol).fit(array, Y)
        counts.append(
            (
                model.n_iter_,
                sum(region.rows.start > region.columns.start for region in reads)
                - sum(region.rows.start < region.columns.start for region in reads),
            )
        )
    (few, first), (many, second) = counts
    assert many > few
    assert second - first == pytest.approx(3 * (many - few), abs=9)


def test_a_matrix_larger_than_the_limit_is_fitted_within_it():
    rows = np.random.default_rng(2).normal(size=(7000, 2))  # 392 MB
    y = np.sin(rows[:, 0])
    model = KernelRidge(1.0, kernel="precomputed", memory_limit="200MB")
    KernelRidge(1.0, kernel="rbf").fit(rows[:50], y[:50])  # compiles the loops
    tracemalloc.start()
    try:
        model.fit(kernel_matrix(rows, chunks=1024), y)
        predictions = model.predict(kernel_matrix(rows, chunks=1024)).compute()
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(predictions + model.dual_coef_, y, atol=1e-4)


def test_a_stored_model_is_told_its_matrix(tmp_path):
    model = KernelRidge(0.1, kernel="precomputed").fit(K, Y)
    model.save(tmp_path / "model.zarr")
    loaded = load_model(tmp_path / "model.zarr")
    with pytest.raises(InputError, match="Set model.X_fit_"):
        loaded.predict_std(CROSS, diagonal=2)
    loaded.X_fit_ = K
    np.testing.assert_allclose(loaded.predict_std(CROSS, diagonal=2), model.predict_std(CROSS, diagonal=2))


def test_bad_input_is_refused(small_pieces):
    model = KernelRidge(0.1, kernel="precomputed").fit(K, Y)
    for diagonal, cause in ((None, "diagonal="), ([1, 2], "each of the 50 rows"), (0.1, "less than the training rows")):
        with pytest.raises(InputError, match=cause):
            model.predict_std(CROSS, diagonal=diagonal)
    damaged = K.copy()
    damaged[250, 120] = np.nan
    with pytest.raises(InputError, match="NaN at row 250, column 120"):
        model.fit(da.from_array(damaged, 100), Y)
    with pytest.raises(InputError, match="square matrix"):
        model.fit(da.from_array(K[:, :200], 100), Y)
    with pytest.warns(DataWarning, match="not symmetric"), pytest.warns(ConvergenceWarning):
        KernelRidge(100, kernel="precomputed").fit(np.triu(K), Y)
