"""Nyström's tiled route, with tiles so small that a few hundred centres make many."""

import shutil

import numpy as np
import pytest
from distributed import Client, LocalCluster
from scipy import sparse
from scipy.linalg import solve_triangular
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

from krr_dask import KernelClassifier, KernelRidge, KernelRidgeCV, kernels, load_model
from krr_dask._data.location import Location
from krr_dask._linalg.triangle import TiledTriangle
from krr_dask._runtime.cluster import ClusterRunner
from krr_dask._runtime.journal import Journal
from krr_dask._solvers.features import nystrom, tiled_plan
from krr_dask._training import fit
from krr_dask.errors import BudgetError, InputError, StorageError
from tests.reference import rbf, ridge, smooth_data

pytestmark = pytest.mark.heavy

X, Y = smooth_data(2000, targets=2)
W = np.random.default_rng(0).random(2000) * (np.arange(2000) % 7 > 0)
Z = X[:200]
TILED = {"kernel": "rbf", "gamma": 0.5, "solver": "nystrom", "route": "tiled", "tol": 1e-9, "fit_intercept": True}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled_plan, "_SIDES", (72,))


@pytest.fixture
def made(monkeypatch):
    """The tiles that this process makes. Set ``stop`` to interrupt at the nth."""

    class Made(list):
        stop = None

    tiles, put = Made(), TiledTriangle.put

    def counted(self, i, j, values):
        if len(tiles) == tiles.stop:
            raise KeyboardInterrupt
        put(self, i, j, values)
        tiles.append(("cells" in self.folder.name, i, j))

    monkeypatch.setattr(TiledTriangle, "put", counted)
    return tiles


def whitened(centers=Z, gamma=0.5):
    factor = np.linalg.cholesky(rbf(centers, centers, gamma))
    return solve_triangular(factor, rbf(centers, X, gamma), lower=True).T, factor


def expected(alpha=0.1, w=None, intercept=True):
    features = whitened()[0]
    return Ridge(alpha, fit_intercept=intercept).fit(features, Y, w).predict(features)


@pytest.mark.parametrize(("held", "intercept"), [(0.85, True), (1e-4, False), (1e-12, True)])
def test_it_equals_ridge_on_whitened_features_wherever_the_tiles_are(monkeypatch, held, intercept):
    monkeypatch.setattr(tiled_plan, "_HELD_SHARE", held)
    model = KernelRidge([0.1, 300], centers=Z, memory_limit="1GB", **TILED | {"fit_intercept": intercept})
    found = model.fit(X, Y, W).predict(X)
    np.testing.assert_allclose(found, expected(np.array([0.1, 300]), W, intercept), atol=1e-6)
    np.testing.assert_array_equal(model.centers_, Z)


def test_the_residual_is_that_of_the_true_system_and_few_steps_reach_it():
    w = np.where(X[:, 0] > 0, 100.0, 0.01)
    model = KernelRidge(1, centers=Z, **TILED | {"tol": 1e-3, "fit_intercept": False}).fit(X, Y[:, 0], w)
    features, factor = whitened()
    beta, right = factor.T @ model.dual_coef_, features.T @ (w * Y[:, 0])
    residual = right - features.T @ (w * (features @ beta)) - beta
    assert model.residual_ == pytest.approx(np.linalg.norm(residual) / np.linalg.norm(right), rel=1e-5)
    assert model.n_iter_ < 30
    with pytest.warns(ConvergenceWarning):
        assert not model.set_params(max_iter=2).fit(X, Y[:, 0], w).converged_


def test_the_shift_is_not_in_the_system(monkeypatch):
    monkeypatch.setattr("krr_dask._solvers.features.tiled_whitening._SHIFTS", (10**10,))  # about 4e-4
    np.testing.assert_allclose(KernelRidge(0.1, centers=Z, **TILED).fit(X, Y).predict(X), expected(), atol=1e-6)


@pytest.mark.parametrize("alpha", [1, 1e-6])
def test_duplicate_and_nearly_dependent_centres_give_the_exact_model(alpha):
    X, y = smooth_data(150, 2, noise=0)
    K = rbf(X, X, 0.5)
    model = KernelRidge(alpha, centers=np.vstack([X, X, X + 1e-9]), **TILED | {"tol": 1e-8, "fit_intercept": False})
    np.testing.assert_allclose(model.fit(X, y).predict(X), K @ ridge(K, y, alpha)[0], atol=1e-5)


def test_sparse_rows_and_a_kernel_of_low_rank():
    rows = sparse.csr_matrix(X * (X > 0))
    model = KernelRidge(0.1, **TILED | {"kernel": "linear", "gamma": None, "tol": 1e-7}, n_components=100).fit(rows, Y)
    np.testing.assert_allclose(model.coef_, Ridge(0.1).fit(rows.toarray(), Y).coef_, atol=1e-5)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
def test_tuning_scores_as_the_gram_route_does():
    settings = TILED | {"gamma": None, "tol": 1e-7, "gammas": [0.3, 1], "cv": 2, "centers": Z[:100]}
    tiled, gram = (
        KernelRidgeCV([0.01, 1, 100], **settings | {"route": route}).fit(X, Y[:, 0]) for route in ("tiled", "gram")
    )
    assert (tiled.alpha_, tiled.gamma_) == (gram.alpha_, gram.gamma_)
    for name, values in gram.cv_results_.items():
        if "score" in name:
            np.testing.assert_allclose(tiled.cv_results_[name], values, atol=1e-5)
    np.testing.assert_allclose(tiled.predict(X), gram.predict(X), atol=1e-4)


@pytest.mark.parametrize("stop", [4, 10])
def test_an_interrupted_factorisation_keeps_its_tiles(tmp_path, made, stop):
    model = KernelRidge(0.1, centers=Z, work_dir=tmp_path, random_state=0, **TILED)
    made.stop = stop
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    made.stop = None
    np.testing.assert_allclose(model.fit(X, Y).predict(X), expected(), atol=1e-6)
    assert len(set(made)) == 12
    assert len(made) <= 13  # a corner may be made ahead of its column
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damaged", [False, True])
def test_cg_resumes_unless_its_factor_is_damaged(tmp_path, monkeypatch, made, damaged):
    model, record = KernelRidge(0.1, centers=Z, work_dir=tmp_path, random_state=0, **TILED), Journal.record

    def stopping(journal, name, state):
        record(journal, name, state)
        if name.endswith("cg") and state["steps"] == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "record", stopping)
        model.fit(X, Y)
    made.clear()
    if damaged:
        file = next(tmp_path.glob("*/factors/*x4/2.1"))
        file.write_bytes(b"\1" * 8 + file.read_bytes()[8:])
    np.testing.assert_allclose(model.fit(X, Y).predict(X), expected(), atol=1e-6)
    assert made == [(False, 2, 1), (False, 2, 2)] * damaged
    assert (model._model.facts.resumed_from == 5) != damaged


def test_a_tile_lost_in_mid_fit_is_named(tmp_path):
    triangle = TiledTriangle(3, 2, np.float64, Location.of(tmp_path / "tiles"), 0, False)
    triangle.put(0, 0, np.eye(2))
    shutil.rmtree(tmp_path / "tiles")
    with pytest.raises(StorageError, match=r"0\.0 is missing or damaged"):
        triangle.tile(0, 0)


@pytest.mark.slow
def test_workers_make_the_tiles_if_they_see_the_files(monkeypatch, made):
    model = KernelRidge(10, centers=Z, **TILED | {"tol": 1e-4})
    answer = model.fit(X, Y).predict(X)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "2GB"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster, Client(cluster):
        made.clear()
        np.testing.assert_allclose(model.fit(X, Y).predict(X), answer, atol=1e-3)
        assert not made
        monkeypatch.setattr(ClusterRunner, "sees", lambda self, location: False)
        np.testing.assert_allclose(model.fit(X, Y).predict(X), answer, atol=1e-3)
        assert len(made) == 12


def test_a_saved_model_predicts_and_says_why_it_has_no_deviation(tmp_path):
    KernelRidge(0.1, centers=Z, **TILED).fit(X, Y).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    np.testing.assert_allclose(model.predict(X), expected(), atol=1e-6)
    with pytest.raises(InputError, match="keeps no posterior"):
        model.predict(X, return_std=True)


class Indefinite(kernels.Kernel):
    def __call__(self, X, Z):
        return rbf(X, Z, 0.5) - 0.5


def test_what_it_cannot_fit_is_refused():
    with pytest.raises(InputError, match="only the squared loss"):
        KernelClassifier(**TILED).fit(X, Y[:, 0] > 0)
    with pytest.raises(InputError, match="has no route='tiled'"):
        KernelRidge(**TILED | {"solver": "random_features"}).fit(X, Y)
    with pytest.raises(InputError, match="positive definite"):
        KernelRidge(**TILED | {"kernel": Indefinite(), "gamma": None}).fit(X, Y)
    with pytest.raises(InputError, match="zero at every centre"):
        KernelRidge(**TILED | {"kernel": "linear", "gamma": None}).fit(0 * X, Y)


@pytest.mark.parametrize(("features", "route"), [(4, "tiled"), (1, "gram")])
def test_auto_leaves_it_when_the_centres_prove_dependent(monkeypatch, features, route):
    monkeypatch.setattr(nystrom, "MOST_COMPONENTS", 10)
    monkeypatch.setattr(tiled_plan, "_seconds", lambda *_: -1.0)
    settings = TILED | {"route": "auto", "tol": 1e-6, "centers": np.vstack([Z, Z[:5]])[:, :features]}
    model = KernelRidge(**settings).fit(X[:, :features], Y)
    assert model._model.facts.route == route
    assert np.count_nonzero(model.dual_coef_[:, 0]) <= len(Z)


class _PlannedError(Exception):
    pass


def planned(monkeypatch, rows, components, limit, free=1e12):
    def stop(context, data, settings, plans):
        raise _PlannedError(plans)

    monkeypatch.setattr(tiled_plan, "_SIDES", (1024, 512, 256))
    monkeypatch.setattr(fit, "prepared", stop)
    monkeypatch.setattr("krr_dask._runtime.budget.Budget.disk", lambda self, location: free)
    model = KernelRidge(kernel="rbf", solver="nystrom", n_components=components, memory_limit=limit, tol=1e-3)
    with pytest.raises(_PlannedError) as caught:
        model.fit(np.zeros((rows, 1)), np.zeros(rows))
    return caught.value.args[0][0]


def test_auto_takes_it_for_many_centres_or_when_nothing_else_fits(monkeypatch):
    assert planned(monkeypatch, 200_000, 10_000, "20GB").route == "tiled"
    assert planned(monkeypatch, 200_000, 4000, "20GB").route == "cg"  # which keeps a posterior
    assert planned(monkeypatch, 200_000, 4000, "250MB").route == "tiled"
    plan = planned(monkeypatch, 3_000_000, 50_000, "3.6GB")
    assert plan.route == "tiled" and plan.cost.memory <= 3.6e9
    with pytest.raises(BudgetError, match=r"50,000 components needs \d+.* GB of scratch disk"):
        planned(monkeypatch, 100_000, 50_000, "3.6GB", free=1e9)
