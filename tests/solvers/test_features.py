import numpy as np
import pytest
from scipy.linalg import LinAlgWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LinearRegression, Ridge

from krr_dask import KernelRidge, kernel_matrix, kernels
from krr_dask._solvers import choice
from krr_dask.errors import ApproximationWarning, InputError
from tests import user_code
from tests.reference import rbf, ridge, smooth_data

pytestmark = pytest.mark.heavy

both_routes = pytest.mark.parametrize("route", ["gram", "cg"])


@both_routes
def test_nystrom_equals_scikit_learn_with_the_same_centres(route):
    X, y = smooth_data(5000, targets=2)
    w = np.random.default_rng(0).random(5000)
    features = Nystroem(gamma=0.5, n_components=150, random_state=0).fit(X)
    expected = Ridge(0.1).fit(features.transform(X), y, w).predict(features.transform(X))
    model = KernelRidge(0.1, kernel="rbf", gamma=0.5, fit_intercept=True, solver="nystrom", route=route, tol=1e-10)
    model.set_params(centers=features.components_).fit(X, y, w)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-7)
    np.testing.assert_array_equal(model.centers_, features.components_)


@both_routes
def test_duplicate_centres_and_a_tiny_penalty_stay_accurate(route):
    X, y = smooth_data(300, 2, noise=0)
    # Rounding holds the cg route's residual near 2e-11 here, a little above or below it with the BLAS build.
    model = KernelRidge(
        1e-9, kernel="rbf", gamma=0.5, solver="nystrom", centers=np.vstack([X, X]), route=route, tol=1e-9
    )
    K = rbf(X, X, 0.5)
    np.testing.assert_allclose(model.fit(X, y).predict(X), K @ ridge(K, y, 1e-9)[0], atol=1e-7)


@pytest.mark.parametrize("centers", ["uniform", "rpcholesky"])
def test_centres_come_from_all_of_a_sorted_input(centers):
    X = np.linspace(0, 100, 30_000)[:, None]
    model = KernelRidge(kernel="rbf", gamma=5, solver="nystrom", n_components=200, centers=centers, random_state=0)
    counts = np.histogram(model.fit(X, np.sin(X[:, 0])).centers_, bins=4, range=(0, 100))[0]
    assert counts.sum() == len(np.unique(model.centers_)) == 200
    assert counts.min() > 30


def test_pivoted_centres_find_a_rare_cluster():
    random = np.random.default_rng(0)
    X = np.vstack([0.1 * random.normal(size=(4995, 2)), 50 + 0.1 * random.normal(size=(5, 2))])
    model = KernelRidge(kernel="rbf", solver="nystrom", n_components=20, centers="rpcholesky", random_state=0)
    assert model.fit(X, X[:, 0]).centers_.max() > 40


@pytest.mark.parametrize(
    "arguments", [{"kernel": "rbf"}, {"kernel": "laplacian"}, *({"kernel": "matern", "nu": nu} for nu in (0.5, 2.5))]
)
def test_the_random_features_kernel_error_falls_as_one_over_root_m(arguments):
    X, y = smooth_data(60)
    arguments |= {"length_scale": [1, 2, 3, 4]}
    K = kernel_matrix(X, **arguments).compute()

    def error(m, seed):
        model = KernelRidge(solver="random_features", n_components=m, random_state=seed, **arguments).fit(X, y)
        features = model._model.basis.tile(X).matrix()
        return np.mean((2 / m * features @ features.T - K) ** 2)

    coarse, fine = (np.sqrt(np.mean([error(m, seed) for seed in range(12)])) for m in (32, 512))
    assert 2.8 < coarse / fine < 5.6


@both_routes
def test_random_features_solve_ridge_on_their_own_features(route):
    X, y = smooth_data(3000)
    model = KernelRidge(0.1, kernel="rbf", solver="random_features", n_components=101, route=route, tol=1e-10)
    basis = model.set_params(fit_intercept=True).fit(X, y)._model.basis
    features = np.sqrt(2 / 101) * np.cos(2 * np.pi * ((X - basis.origin) @ basis.frequencies.T + basis.phases))
    np.testing.assert_allclose(model.predict(X), Ridge(0.1).fit(features, y).predict(features), atol=1e-7)


def test_a_kernel_without_a_spectrum_or_a_feature_map_is_refused_by_name():
    X, y = smooth_data(20)
    with pytest.raises(InputError, match="'poly' has no spectrum"):
        KernelRidge(kernel="poly", solver="random_features").fit(X, y)
    with pytest.raises(InputError, match="'rbf' has no explicit features"):
        KernelRidge(kernel="rbf", solver="primal").fit(X, y)


def test_the_primal_keeps_digits_that_normal_equations_lose():
    t = np.arange(3000.0) / 64 + 200
    X, beta = np.column_stack([t, t**2, t**3]), np.array([3.0, -2.0, 0.5])
    model = KernelRidge(0, fit_intercept=True).fit(X, X @ beta + 7)
    assert model.solver_ == "primal"
    np.testing.assert_allclose(model.coef_, beta, rtol=1e-8)


def test_dependent_columns_without_a_penalty_give_the_shortest_solution():
    X, y = smooth_data(50)
    X = np.column_stack([X, X[:, 0] + X[:, 1], np.ones(50)])
    with pytest.warns(LinAlgWarning):
        model = KernelRidge(0, fit_intercept=True).fit(X, y)
    np.testing.assert_allclose(model.coef_, LinearRegression().fit(X, y).coef_, atol=1e-10)


def test_a_feature_map_takes_the_primal_or_the_dual_by_shape():
    X, y = smooth_data(100)
    for rows, solver in ((100, "primal"), (6, "dense")):
        model = KernelRidge(0.3, kernel=kernels.FeatureMap(user_code.squares)).fit(X[:rows], y[:rows])
        expected = (
            Ridge(0.3, fit_intercept=False).fit(user_code.squares(X[:rows]), y[:rows]).predict(user_code.squares(X))
        )
        assert model.solver_ == solver
        np.testing.assert_allclose(model.predict(X), expected, atol=1e-10)


def test_auto_warns_when_it_approximates_whatever_the_budget():
    X, y = smooth_data(choice.exact_rows(1) + 1, 1)
    for limit in ("400MB", "8GB"):
        with pytest.warns(ApproximationWarning, match="2,400 components"):
            assert KernelRidge(kernel="rbf", memory_limit=limit).fit(X, y).solver_ == "nystrom"


@pytest.mark.parametrize("apart", [1, 1e-7])
def test_the_primal_keeps_its_digits_with_many_targets_and_penalties(apart):
    X, y = smooth_data(2500, 6, targets=70)
    X[:, 0], alphas = X[:, 1] + apart * X[:, 0], np.logspace(-16, 2, 70)
    model, centred = KernelRidge(alphas, fit_intercept=True).fit(X, y), X - X.mean(axis=0)
    for target, alpha in enumerate(alphas):
        rows = np.vstack([centred, np.sqrt(alpha) * np.eye(6)])
        expected, left, *_ = np.linalg.lstsq(rows, np.append(y[:, target], np.zeros(6)))
        np.testing.assert_allclose(model.coef_[target], expected, atol=1e-6 * np.abs(expected).max())
        assert model.signal_variance_[target] == pytest.approx(left[0] / alpha / 2500)
