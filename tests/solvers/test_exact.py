import warnings

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge as SklearnKernelRidge
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import euclidean_distances

from krr_dask import KernelRidge, KernelRidgeCV, kernels
from krr_dask._linalg import factor
from krr_dask._operators import rows
from krr_dask._solvers.preconditioners import panels
from krr_dask._training import problem
from krr_dask.errors import InputError
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests import user_code
from tests.reference import EXACT_MODELS, every_row_solvers, rbf, ridge, smooth_data


@pytest.mark.parametrize(("solver", "error"), [("dense", 1e-8), ("cg", 2e-5)])
@pytest.mark.parametrize("block_size", [None, 97, 5000])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "poly"])
def test_predictions_equal_scikit_learns(solver, error, block_size, kernel):
    X, y = smooth_data(1300, 6, targets=2)
    arguments = {"alpha": 0.01, "kernel": kernel, "gamma": 0.15}
    model = KernelRidge(solver=solver, block_size=block_size, **arguments).fit(X[:1100], y[:1100])
    assert np.abs(model.predict(X) - SklearnKernelRidge(**arguments).fit(X[:1100], y[:1100]).predict(X)).max() < error


@pytest.mark.parametrize("solver", EXACT_MODELS)
@pytest.mark.parametrize("intercept", [False, True])
def test_weights_intercept_and_a_penalty_for_each_target(solver, intercept):
    X, y = smooth_data(300, targets=3)
    w, alphas = np.random.default_rng(1).integers(0, 4, 300) / 2, [0.01, 1.0, 0.01]
    model = KernelRidge(alphas, kernel="rbf", gamma=0.5, fit_intercept=intercept, **every_row_solvers(X)[solver])
    predictions, K = model.fit(X, y + 5, w).predict(X), rbf(X, X, 0.5)
    for target, alpha in enumerate(alphas):
        c, b = ridge(K, y[:, target] + 5, alpha, w, intercept)
        np.testing.assert_allclose(predictions[:, target], K @ c + b, atol=1e-7)
        assert model.signal_variance_[target] == pytest.approx((y[:, target] + 5) @ c / np.count_nonzero(w), rel=1e-6)


@pytest.mark.parametrize("solver", ["dense", "cg", "primal", "nystrom"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_the_linear_kernel_equals_ridge(solver, form):
    X, y = smooth_data(200, 5, targets=2)
    w = np.random.default_rng(0).random(200)
    model = KernelRidge(lam=0.01, fit_intercept=True, solver=solver, tol=1e-11).fit(form(X + 3), y, w)
    expected = Ridge(0.01 * w.sum()).fit(X + 3, y, w)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-8)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=1e-8)
    if solver in ("dense", "cg"):
        np.testing.assert_allclose((X + 3).T @ model.dual_coef_, expected.coef_.T, atol=1e-8)


@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_precomputed_and_callable_kernels(solver):
    X, y = smooth_data(80)
    K = (X @ X.T + 1) ** 2
    expected = SklearnKernelRidge(0.5, kernel="precomputed").fit(K[:60, :60], y[:60]).predict(K[60:, :60])
    precomputed = KernelRidge(0.5, kernel="precomputed", solver=solver, block_size=25, tol=1e-10)
    np.testing.assert_allclose(precomputed.fit(K[:60, :60], y[:60]).predict(K[60:, :60]), expected, atol=1e-7)
    by_rows = KernelRidge(0.5, kernel=user_code.on_two_rows, kernel_params={"power": 2}, solver=solver, tol=1e-10)
    np.testing.assert_allclose(by_rows.fit(X[:60], y[:60]).predict(X[60:]), expected, atol=1e-7)


def test_an_indefinite_kernel_is_solved_by_least_squares_and_refused_by_cg():
    X, y = smooth_data(60)
    with pytest.warns(LinAlgWarning, match="least squares"):
        model = KernelRidge(0.1, kernel="sigmoid").fit(X, y)
    np.testing.assert_allclose(model.dual_coef_, ridge(np.tanh(X @ X.T / 4 + 1), y, 0.1)[0], atol=1e-8)
    with pytest.raises(InputError, match="not positive definite"):
        KernelRidge(kernel="sigmoid", solver="cg").fit(X, y)


def test_the_residual_and_gap_are_the_true_ones_when_cg_is_cut_short():
    X, y = smooth_data(2500, 8)
    w = np.random.default_rng(0).random(2500) + 0.1
    with pytest.warns(ConvergenceWarning):
        model = KernelRidge(0.01, kernel="rbf", gamma=0.3, solver="cg", max_iter=12, fit_intercept=True).fit(X, y, w)
    r = y - rbf(X, X, 0.3) @ model.dual_coef_ - model.intercept_ - 0.01 * model.dual_coef_ / w
    assert (model.n_iter_, model.converged_) == (12, False)
    assert model.duality_gap_ == pytest.approx(w @ r**2 / w.sum(), rel=1e-6)
    assert model.residual_ == pytest.approx(np.sqrt(w @ r**2 / (w @ (y - np.average(y, weights=w)) ** 2)), rel=1e-6)


@pytest.mark.parametrize("alpha", [1e-3, 1e-7])
def test_cg_converges_at_small_penalties(alpha):
    X, y = smooth_data(2500, 6, noise=0.001)
    arguments = {"alpha": alpha, "kernel": "matern", "length_scale": 9}
    model = KernelRidge(solver="cg", **arguments).fit(X[:2300], y[:2300])
    expected = KernelRidge(solver="dense", **arguments).fit(X[:2300], y[:2300]).predict(X)
    assert model.converged_
    assert np.abs(model.predict(X) - expected).max() < 2e-5


def test_the_blocked_factorisation_used_for_large_matrices(monkeypatch):
    monkeypatch.setattr(factor, "SAFE_ORDER", 10)
    monkeypatch.setattr(factor, "_PANEL", 32)
    X, y = smooth_data(203)
    model = KernelRidge(0.01, kernel="rbf", gamma=0.5, solver="dense").fit(X, y)
    np.testing.assert_allclose(model.dual_coef_, ridge(rbf(X, X, 0.5), y, 0.01)[0], atol=1e-8)
    assert model.residual_ < 1e-11


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_standardising_is_weighted_and_spares_constants_and_sparsity(form, kernel):
    X, y = smooth_data(150)
    X, w = np.column_stack([X * [1, 10, 100, 0.1] + 2, np.full(150, 0.7)]), np.random.default_rng(0).random(150)
    mean = np.average(X[:, :4], axis=0, weights=w)
    scale = np.sqrt(np.average((X[:, :4] - mean) ** 2, axis=0, weights=w))
    scaled = (X - np.append(mean, 0) * (form is np.asarray)) / np.append(scale, 1)
    expected = SklearnKernelRidge(0.1, kernel=kernel, gamma=0.02).fit(scaled, y, w).predict(scaled)
    model = KernelRidge(0.1, kernel=kernel, gamma=0.02, standardize=True).fit(form(X), y, w)
    np.testing.assert_allclose(model.predict(form(X)), expected, atol=1e-8)


@pytest.mark.heavy
@pytest.mark.slow
def test_the_factor_spills_when_it_exceeds_the_budget(tmp_path, monkeypatch):
    X, y = smooth_data(30_000, 8)
    X, y, reads, load = X[:9000], y[:9000], [], panels._Filed.load
    monkeypatch.setattr(panels._Filed, "load", lambda self: reads.append(self.file) or load(self))
    arguments = {"alpha": 0.01, "kernel": "rbf", "gamma": 0.1, "solver": "cg", "block_size": 1000}
    tight = KernelRidge(memory_limit="90MB", work_dir=tmp_path, **arguments).fit(X, y)
    assert reads
    assert not list(tmp_path.iterdir())
    assert np.abs(tight.predict(X[:500]) - KernelRidge(**arguments).fit(X, y).predict(X[:500])).max() < 2e-5


def test_rows_spill_when_they_exceed_the_budget(tmp_path, monkeypatch):
    (X, y), reads, load = smooth_data(1500, 4000), set(), rows._Spilled.load
    monkeypatch.setattr(rows._Spilled, "load", lambda self: reads.add(self.file.name) or load(self))
    model = KernelRidge(0.1, kernel="rbf", solver="cg", block_size=100, memory_limit="150MB", work_dir=tmp_path)
    K = np.exp(-euclidean_distances(X, squared=True) / 4000)
    np.testing.assert_allclose(model.fit(X, y).predict(X[:50]), K[:50] @ ridge(K, y, 0.1)[0], atol=2e-5)
    assert len(reads) == 15
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kernel", ["linear", kernels.Linear()], ids=repr)
@pytest.mark.parametrize("solver", ["dense", "cg", "nystrom", "primal"])
def test_the_linear_kernel_with_a_column_of_timestamps(solver, kernel):
    X, y = smooth_data(100)
    X[:, 0] += 1.7e9
    model = KernelRidge(kernel=kernel, fit_intercept=True, solver=solver, tol=1e-9).fit(X, y)
    expected = Ridge().fit(X, y).predict(X)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)
    np.testing.assert_allclose(X @ model.coef_ + model.intercept_, expected, atol=1e-5)


def test_a_linear_term_in_a_sum_with_a_column_of_timestamps():
    X, y = smooth_data(100)
    K = rbf(X, X, 0.5) + 2 * X @ X.T
    (c, b), X = ridge(K, y, 1, intercept=True), X + [1.7e9, 0, 0, 0]
    model = KernelRidge(kernel=kernels.RBF() + 2 * kernels.Linear(), fit_intercept=True).fit(X, y)
    np.testing.assert_allclose(model.predict(X), K @ c + b, atol=1e-5)


@pytest.mark.parametrize("far", [99999999, 1e10])
@pytest.mark.parametrize("solver", ["dense", "nystrom"])
@pytest.mark.parametrize("kernel", ["linear", kernels.RBF(1e-3) + kernels.Linear()], ids=["alone", "summed"])
def test_a_linear_term_with_one_far_value_is_right_or_says_so(kernel, solver, far):
    X, y = smooth_data(100)
    X[0, 1] = far
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = KernelRidge(0.1, kernel=kernel, solver=solver, fit_intercept=True).fit(X, y).predict(X[1:])
    features = X if kernel == "linear" else np.hstack([X, np.eye(100)])  # so narrow a kernel is the identity
    expected = Ridge(0.1, solver="svd").fit(features, y).predict(features[1:])
    assert np.abs(found - expected).max() < 1e-4 or (far > 1e9 and caught)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_ordinary_offset_leaves_a_composed_kernel_where_it_is_and_a_huge_one_is_reported():
    X, y = smooth_data(100)
    model = KernelRidge(kernel=2 * kernels.Linear(), fit_intercept=True).fit(X + [0, 0, 0, 2015], y)
    assert model.intercept_ == pytest.approx(Ridge(0.5).fit(X + [0, 0, 0, 2015], y).intercept_, rel=1e-5)
    kernel = kernels.Linear(columns=[3]) + kernels.Polynomial(columns=[0])
    for route in ("gram", "tiled"):
        with pytest.warns(LinAlgWarning, match="rounding may hide"):
            KernelRidge(kernel=kernel, solver="nystrom", route=route, tol=0.5).fit(X + [0, 0, 0, 1.7e9], y)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_rounding_from_a_far_row_is_not_taken_for_a_null_space():
    X, y = smooth_data(100)
    X[0, 1] = 1e12
    with pytest.warns(ConvergenceWarning):
        assert not KernelRidge(0, solver="dense").fit(X, y).converged_


@pytest.mark.parametrize("intercept", [False, True])
def test_duplicate_sites_without_a_penalty_converge_to_their_means(intercept):
    model = KernelRidge(0, kernel="rbf", gamma=1, fit_intercept=intercept)
    with pytest.warns(LinAlgWarning):
        model.fit([[0], [0], [1], [2]], [1, 3, 2, 4], [1, 3, 1, 1])
    assert model.converged_
    assert model.predict([[0], [1], [2]]) == pytest.approx([2.5, 2, 4])


def test_a_kernel_of_low_rank_without_a_penalty_is_least_squares():
    X, y = smooth_data(50)
    with pytest.warns(LinAlgWarning):
        model = KernelRidge(0, solver="dense", fit_intercept=True).fit(X + 2, y + 7)
    assert model.converged_
    np.testing.assert_allclose(model.predict(X), LinearRegression().fit(X + 2, y + 7).predict(X), atol=1e-9)


def test_a_direct_solver_that_misses_tol_advises_only_what_can_help():
    X, y = smooth_data(300, 1)
    with pytest.warns(LinAlgWarning), pytest.warns(ConvergenceWarning, match=r"rounding.*Raise the penalty or tol\.$"):
        assert not KernelRidge(0, kernel="rbf").fit(X, y).converged_


def planned(model, rows, targets, monkeypatch):
    monkeypatch.setattr(problem, "announce", lambda plan, _, refits: {}[plan.method.name])
    with pytest.raises(KeyError) as stopped:
        model.fit(*smooth_data(rows, targets=targets))
    return stopped.value.args[0]


@pytest.mark.parametrize(
    ("model", "targets", "solver"),
    [
        (KernelRidge(0, kernel="rbf"), 2, "dense"),
        (KernelRidge([0, 0], kernel="rbf"), 2, "dense"),
        (KernelRidge(lam=[1, 0], kernel="rbf"), 2, "dense"),
        (KernelRidge([1, 2], kernel="rbf"), 2, "cg"),
        (KernelRidgeCV(np.logspace(-2, 3, 11), gamma=1, cv=5), 1000, "dense"),
        (KernelRidgeCV(np.logspace(-2, 3, 11), gamma=1, cv=5), 1, "cg"),
    ],
)
def test_auto_factorises_without_a_penalty_and_for_many_targets(model, targets, solver, monkeypatch):
    assert planned(model, 3200, targets, monkeypatch) == solver


@pytest.mark.parametrize("kernel", [kernels.Linear(), kernels.Polynomial(degree=2), 2 * kernels.Polynomial(degree=3)])
def test_a_kernel_of_low_rank_tells_the_planner_its_rank(kernel):
    X, _ = smooth_data(100, 4)
    bound = bind(kernel, Space(4))
    assert bound.traits.rank == np.linalg.matrix_rank(bound.tile(X, X).matrix())
