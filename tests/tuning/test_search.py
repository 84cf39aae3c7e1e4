import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, ShuffleSplit, TimeSeriesSplit

from krr_dask import KernelRidge, KernelRidgeCV, kernels
from krr_dask._linalg import factor
from krr_dask._solvers.features import qr
from krr_dask._tuning import path
from krr_dask._tuning.marginal_likelihood import _MarginalLikelihood
from krr_dask.errors import TuningWarning
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests.reference import EXACT_MODELS, every_row_solvers, rbf, ridge, smooth_data

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")]
X, Y = smooth_data(90, targets=2)
W, K, GROUPS = np.random.default_rng(0).random(90) + 0.1, rbf(X, X, 0.3), np.arange(90) % 7
ALPHAS = np.logspace(-3, 1, 10)


def squared_errors(train, test, alpha, intercept):
    fits = [ridge(K[np.ix_(train, train)], y[train], alpha, W[train], intercept) for y in Y.T]
    return np.mean(
        [(K[np.ix_(test, train)] @ c + b - y[test]) ** 2 for (c, b), y in zip(fits, Y.T, strict=True)], axis=0
    )


@pytest.mark.parametrize("intercept", [False, True])
def test_leave_one_out_equals_refits(intercept):
    model = KernelRidgeCV(ALPHAS[::4], gamma=0.3, fit_intercept=intercept).fit(X, Y, W)
    errors = [
        [squared_errors(*split, alpha, intercept)[0] for split in LeaveOneOut().split(X)] for alpha in ALPHAS[::4]
    ]
    np.testing.assert_allclose(model.cv_results_["mse"], np.average(errors, axis=1, weights=W), rtol=1e-8)


@pytest.mark.parametrize("solver", EXACT_MODELS)
@pytest.mark.parametrize(
    "cv", [4, GroupKFold(3), TimeSeriesSplit(3), ShuffleSplit(1, random_state=0)], ids=lambda cv: type(cv).__name__
)
def test_fold_scores_equal_refits(solver, cv):
    groups = GROUPS if isinstance(cv, GroupKFold) else None
    model = KernelRidgeCV(ALPHAS, gamma=0.3, fit_intercept=True, cv=cv, **every_row_solvers(X)[solver]).fit(
        X, Y, W, groups
    )
    splits = list((KFold(cv) if cv == 4 else cv).split(X, groups=groups))
    expected = [
        np.mean([np.average(squared_errors(a, b, alpha, True), weights=W[b]) for a, b in splits]) for alpha in ALPHAS
    ]
    np.testing.assert_allclose(model.cv_results_["mse"], expected, rtol=1e-6)
    assert model.alpha_ == ALPHAS[np.argmin(expected)]
    c, b = ridge(K, Y[:, 0], model.alpha_, W, True)
    np.testing.assert_allclose(model.predict(X)[:, 0], K @ c + b, atol=1e-6)


def test_the_primal_summarises_each_row_once_for_all_folds_and_the_refit(monkeypatch):
    seen, pieces = [], qr.weighted_pieces
    monkeypatch.setattr(qr, "weighted_pieces", lambda *a: (seen.append(len(p)) or p for p in pieces(*a)))
    model = KernelRidgeCV(ALPHAS, kernel="linear", fit_intercept=True, cv=5).fit(X, Y)
    errors = [
        [np.mean((Ridge(a).fit(X[i], Y[i]).predict(X[j]) - Y[j]) ** 2) for i, j in KFold(5).split(X)] for a in ALPHAS
    ]
    np.testing.assert_allclose(model.cv_results_["mse"], np.mean(errors, axis=1), rtol=1e-9)
    assert sum(seen) == 90


def test_integer_input_and_the_edge_of_the_grid():
    with pytest.warns(TuningWarning, match="smallest in its grid"):
        model = KernelRidgeCV([1, 10, 100], gamma=1).fit([[0], [1], [2]], [1, 2, 4])
    assert model.cv_results_["mse"] == pytest.approx([5.006816, 6.564052, 6.950697], abs=1e-6)


def test_a_nan_score_never_wins():
    with pytest.warns(TuningWarning, match="singular"):
        model = KernelRidgeCV([0, 0.1], gamma=1).fit([[0], [0], [1], [1]], [1, 3, 2, 4])
    assert model.alpha_ == 0.1


def test_penalties_that_do_not_converge_are_left_out():
    X, y = smooth_data(3500, 8, noise=0)
    with pytest.warns(TuningWarning, match="did not converge: 1e-09"):
        model = KernelRidgeCV([1e-9, 30], gamma=0.2, max_iter=8, memory_limit="120MB").fit(X, y)
    assert (model.solver_, model.alpha_) == ("cg", 30)


def test_a_path_that_shares_cholesky_factors_scores_as_the_dense_solver(monkeypatch):
    X, y = smooth_data(2000, 8)
    arguments = {"alphas": np.logspace(-3, 2, 12), "gamma": 0.2, "cv": 0.2, "fit_intercept": True}
    expected = KernelRidgeCV(solver="dense", **arguments).fit(X, y).cv_results_["mse"]
    monkeypatch.delattr(factor, "eigen")
    np.testing.assert_allclose(
        KernelRidgeCV(solver="cg", **arguments).fit(X, y).cv_results_["mse"], expected, rtol=1e-5
    )


@pytest.mark.parametrize(("suggested", "tried"), [(0.01, 6), (1, 8), (300, 10)])
def test_cg_tries_the_low_end_of_the_default_grid_only_while_it_helps(monkeypatch, suggested, tried):
    X, y = smooth_data(500, noise=0.3)
    monkeypatch.setattr(path, "noise_ratio", lambda *_: suggested)
    whole, lazy = (KernelRidgeCV(gamma=0.3, cv=2, solver=solver).fit(X, y) for solver in ("dense", "cg"))
    assert len(lazy.cv_results_["alpha"]) == tried
    assert lazy.alpha_ == whole.alpha_
    np.testing.assert_allclose(lazy.cv_results_["mse"], whole.cv_results_["mse"][-tried:], rtol=1e-5)


def test_a_grid_of_widths_and_a_penalty_for_each_target():
    y = np.column_stack([Y[:, 0], np.random.default_rng(5).normal(size=90)])
    model = KernelRidgeCV(lams=ALPHAS / 90, gammas=[1e-4, 0.2, 50], alpha_per_target=True).fit(X, y)
    assert model.gamma_ == 0.2
    assert model.alpha_[0] < 0.5 < model.alpha_[1]
    assert len(pd.DataFrame(model.cv_results_)) == 30
    np.testing.assert_allclose(
        model.predict(X), KernelRidge(model.alpha_, kernel="rbf", gamma=0.2).fit(X, y).predict(X), atol=1e-9
    )


@pytest.mark.parametrize(
    "kernel", [kernels.RBF(), kernels.Laplacian(), *(kernels.Matern(nu=nu) for nu in (0.5, 1.5, 2.5))], ids=repr
)
@pytest.mark.parametrize("scales", [1, 4])
def test_the_likelihoods_gradient_matches_finite_differences(kernel, scales):
    evidence = _MarginalLikelihood(X, Y, W, bind(kernel, Space(4)), np.ones(scales), 1)
    point = np.append(np.linspace(0.2, 1, scales), -2)
    np.testing.assert_allclose(evidence(point)[1], approx_fprime(point, lambda p: evidence(p)[0], 1e-6), atol=1e-5)


def test_learned_scales_find_the_features_that_matter():
    random = np.random.default_rng(0)
    X = random.normal(size=(800, 5)) * [1, 100, 1, 1, 1]
    y = np.sin(3 * X[:, 0]) + X[:, 1] / 100 + 0.05 * random.normal(size=800)
    each = KernelRidgeCV(length_scale="per_feature", fit_intercept=True).fit(X[:400], y[:400])
    assert each.length_scale_[2:].min() > 20 * each.length_scale_[0]
    assert np.std(each.predict(X[400:]) - y[400:]) < 0.1
    one = KernelRidgeCV(standardize=True).fit(X[:400], y[:400])
    assert np.ndim(one.length_scale_) == 0
    assert 0.3 < one.score(X[400:], y[400:]) < each.score(X[400:], y[400:])


def exact_deviation(X, y, at, alpha):
    return GaussianProcessRegressor(RBF(1.5), alpha=alpha, optimizer=None).fit(X, y).predict(at, return_std=True)[1]


@pytest.mark.parametrize("solver", ["dense", "cg", "nystrom-gram"])
def test_the_deviation_equals_a_gaussian_processs(solver):
    at = smooth_data(40, seed=3)[0]
    model = KernelRidge([0.01, 0.5], kernel="rbf", length_scale=1.5, **every_row_solvers(X)[solver]).fit(X, Y, W)
    expected = np.column_stack([exact_deviation(X, Y[:, 0], at, alpha / W) for alpha in (0.01, 0.5)])
    np.testing.assert_allclose(model.predict(at, return_std=True)[1], expected, atol=1e-7)


def test_the_cg_deviation_is_never_overconfident():
    (X, y), at = smooth_data(2000), smooth_data(100, seed=3)[0]
    model = KernelRidge(0.01, kernel="rbf", length_scale=1.5, solver="cg").fit(X, y)
    ratio = model.predict(at, return_std=True)[1] / exact_deviation(X, y, at, 0.01)
    assert ratio.min() >= 1
    assert np.median(ratio) < 1.3


def test_the_primal_deviation_is_bayesian_linear_regressions():
    expected = np.sqrt(0.5 * np.einsum("ij,ji->i", X, np.linalg.solve(X.T @ X + 0.5 * np.eye(4), X.T)))
    np.testing.assert_allclose(KernelRidge(0.5).fit(X, Y[:, 0]).predict(X, return_std=True)[1], expected)


@pytest.mark.parametrize("features", [X + [0, 0, 1e5, 0], X * [1, 1, 1e5, 1]], ids=["offset", "uneven"])
def test_the_default_grid_suits_raw_linear_features(features):
    y = X[:, 0] + 0.1 * Y[:, 0]
    assert KernelRidgeCV(kernel="linear", fit_intercept=True, cv=5).fit(features, y).score(features, y) > 0.98
