"""partial_fit gives the model of all the rows so far."""

import gc
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from krr_dask import KernelRidge, KernelRidgeCV, load_model
from krr_dask._solvers.exact.dense import DenseSolver
from krr_dask._solvers.preconditioners.low_rank import LowRank
from krr_dask._training import factor_cache
from krr_dask.errors import InputError
from tests.reference import rbf, ridge, smooth_data

pytestmark = pytest.mark.heavy
X, Y = smooth_data(640, targets=2)
X, Y, W = X * [1, 2, 3, 4] + 5, Y + 7, np.random.default_rng(0).integers(0, 3, 640).astype(float)
RBF = {"alpha": 0.1, "kernel": "rbf", "gamma": 0.05, "fit_intercept": True, "random_state": 0}
MODELS = {
    "dense": {},
    "dense-penalties": {"alpha": [0.1, 2], "fit_intercept": False},
    "trend": {"trend": "linear", "target_transform": "log"},
    "cg": {"solver": "cg", "tol": 1e-10},
    "neighbors": {"solver": "cg", "tol": 1e-10, "preconditioner": "neighbors"},
    "nystrom": {"solver": "nystrom", "centers": X[:40], "route": "gram"},
    "random_features": {"solver": "random_features", "n_components": 50, "route": "gram", "fit_intercept": False},
    "primal": {"kernel": "linear", "gamma": None},
}


def added(model, start, stop):
    return model.partial_fit(X[start:stop], Y[start:stop], W[start:stop])


@pytest.mark.parametrize("name", MODELS)
def test_in_memory_and_after_loading(name, tmp_path):
    model, whole = KernelRidge(**RBF | MODELS[name]), KernelRidge(**RBF | MODELS[name]).fit(X, Y, W)
    added(added(added(model, 0, 560), 560, 599), 599, 600).save(tmp_path / "m.zarr")
    for own in (load_model(tmp_path / "m.zarr"), pickle.loads(pickle.dumps(model)), model):
        np.testing.assert_allclose(added(own, 600, 640).predict(X), whole.predict(X), atol=1e-7)
        np.testing.assert_allclose(own.predict_std(X[:5], noise=True), whole.predict_std(X[:5], noise=True), rtol=1e-6)
        assert own._model.facts.n_train == 640 and own.converged_


@pytest.mark.parametrize(("solver", "owner", "work"), [("dense", DenseSolver, "_weighted"), ("cg", LowRank, "build")])
def test_the_factorisation_is_extended_and_goes_with_the_model(solver, owner, work, monkeypatch):
    model = added(KernelRidge(**RBF, solver=solver, tol=1e-9), 0, 600)
    monkeypatch.setattr(owner, work, None)
    c, b = ridge(K := rbf(X, X, 0.05), Y[:, 1], 0.1, W, intercept=True)
    np.testing.assert_allclose(added(added(model, 600, 620), 620, 640).predict(X)[:, 1], K @ c + b, atol=1e-6)
    assert model.n_iter_ < 10 and (key := id(model._model.coefficients)) in factor_cache._kept
    del model
    gc.collect()
    assert key not in factor_cache._kept


def test_kept_factors_stay_under_their_cap(monkeypatch):
    monkeypatch.setattr(factor_cache, "_MOST_BYTES", 2.5 * 8 * 100**2)
    models = [KernelRidge(**RBF).fit(X[:100], Y[:100]) for _ in range(4)]
    assert [id(own._model.coefficients) in factor_cache._kept for own in models] == [False, False, True, True]


def test_the_scaling_and_the_tuned_penalty_are_kept():
    model = KernelRidgeCV(lams=[1e-9, 1e-4, 10], gamma=0.2, standardize=True).fit(X[:100], Y[:100, 0] - 7)
    Z, alpha = (X - X[:100].mean(axis=0)) / X[:100].std(axis=0), model.alpha_
    expected = (K := rbf(Z, Z, 0.2)) @ ridge(K, Y[:, 0] - 7, alpha)[0]
    np.testing.assert_allclose(model.partial_fit(X[100:], Y[100:, 0] - 7).predict(X), expected, atol=1e-6)
    assert model.alpha_ == alpha and len(model.cv_results_["mse"]) == 3


def test_lazy_sparse_and_reused_buffers(tmp_path, monkeypatch):
    expected, model, buffer = KernelRidge(**RBF).fit(X, Y).predict(X), KernelRidge(**RBF), np.empty((200, 4))
    for start in (0, 200):
        buffer[:] = X[start : start + 200]
        model.partial_fit(buffer, Y[start : start + 200])
    buffer[:] = 0
    model.save(tmp_path / "m.zarr")
    monkeypatch.setattr("krr_dask._storage.model_reading.HELD_BYTES", 0)
    model = load_model(tmp_path / "m.zarr").partial_fit(da.from_array(X[400:600], 70), da.from_array(Y[400:600], 70))
    model.partial_fit(sparse.csr_matrix(X[600:]), Y[600:]).save(tmp_path / "m.zarr")
    np.testing.assert_allclose(load_model(tmp_path / "m.zarr").predict(X), expected, atol=1e-8)


def test_a_later_change_of_y_does_not_reach_the_model():
    model = KernelRidge(**RBF).fit(X[:100], y := Y[:100].copy())
    y[:] = 0
    expected = KernelRidge(**RBF).fit(X[:110], Y[:110]).predict(X)
    np.testing.assert_allclose(model.partial_fit(X[100:110], Y[100:110]).predict(X), expected, atol=1e-9)


def test_a_jobs_model_takes_raw_rows(space):
    space.run(data={"test_fraction": None})
    model, frame = load_model(space.out / "model.zarr"), pd.read_csv(space.folder / "houses.csv")[:1]
    before = model.predict(frame)[0]
    assert model.partial_fit(frame, [before + 1000], [1e6]).predict(frame)[0] == pytest.approx(before + 1000, abs=1)


def test_what_cannot_be_added_is_refused_and_changes_nothing():
    model = added(KernelRidge(**RBF), 0, 100)
    before = model.predict(X)
    for arguments, message in (
        ((X[:2], Y[:2, 0]), "1 targets"),
        ((X[:2] * np.nan, Y[:2]), "NaN"),
        ((X[:2, :3], Y[:2]), "3 f"),
    ):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
    np.testing.assert_array_equal(model.predict(X), before)
    with pytest.raises(InputError, match="route='gram'"):
        added(KernelRidge(**RBF, solver="nystrom", n_components=20, route="cg").fit(X, Y), 0, 5)
    object.__setattr__(model._model, "parts", model._model.parts[:1])  # the weights, without the targets
    with pytest.raises(InputError, match="from a release"):
        added(model, 0, 5)
