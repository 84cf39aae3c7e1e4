import dataclasses

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from krr_dask import KernelRegressor, KernelRidge, KernelRidgeCV
from krr_dask._data.rows import Block
from krr_dask._model.basis import held
from krr_dask._plan.shape import Request, Work
from krr_dask._runtime.budget import Budget
from krr_dask._settings import Settings
from krr_dask._solvers.choice import choose
from krr_dask._solvers.features import sampled
from krr_dask._training.fit_plan import shape_of
from krr_dask._training.problem import Data
from krr_dask.errors import InputError
from tests.reference import smooth_data

pytestmark = pytest.mark.heavy

X, Y = smooth_data(120_000, targets=2)
MAP = Nystroem(gamma=0.3, n_components=30, random_state=0).fit(X)
FEATURES = MAP.transform(X)
WEIGHTS = {
    "plain": np.ones(len(X)),
    "uneven": np.random.default_rng(0).lognormal(-2, 2, len(X)),
    "three rows": np.isin(np.arange(len(X)), [5, 70_000, 119_000]) * 1.0,
}


def model(alpha=50.0, **settings):
    given = {"solver": "nystrom", "centers": MAP.components_, "route": "sampled", "fit_intercept": True} | settings
    return KernelRidge(alpha, kernel="rbf", gamma=0.3, **given)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_few_passes_give_scikit_learns_model(weights, intercept):
    alphas, w = [50.0, 400.0], WEIGHTS[weights]
    fitted = model(alphas, tol=1e-9, fit_intercept=intercept).fit(X, Y, w)
    expected = Ridge(np.array(alphas), fit_intercept=intercept).fit(FEATURES, Y, w).predict(FEATURES[:500])
    np.testing.assert_allclose(fitted.predict(X[:500]), expected, atol=2e-7)
    assert fitted.n_iter_ <= 9


def test_random_features_take_it_too():
    settings = {"solver": "random_features", "n_components": 40, "centers": "uniform", "random_state": 0, "tol": 1e-8}
    fitted, exact = (model(route=route, **settings).fit(X, Y).predict(X[:500]) for route in ("sampled", "gram"))
    np.testing.assert_allclose(fitted, exact, atol=1e-6)


def test_the_samples_fit_is_the_start():
    fitted = model(tol=0.3).fit(X, Y)
    assert fitted.converged_ and not fitted._model.facts.history  # no step was taken


@pytest.mark.parametrize("tol", [0.3, 1e-3, 1e-6])
def test_the_residual_and_the_intercept_are_true_though_the_first_pass_is_rough(tol):
    fitted = model(tol=tol).fit(X, Y[:, 0])
    errors, centred = Y[:, 0] - fitted.predict(X), FEATURES - FEATURES.mean(axis=0)
    residual = centred.T @ errors - 50 * np.linalg.solve(MAP.normalization_, fitted.dual_coef_)
    expected = np.linalg.norm(residual) / np.linalg.norm(centred.T @ Y[:, 0])
    assert fitted.residual_ == pytest.approx(expected, rel=1e-4) and 0 < expected <= tol
    assert abs(errors.mean()) < 1e-12


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_targets_beyond_float32_scale_the_model(scale):
    expected = model().fit(X, Y).predict(X[:500])
    fitted = model().fit(X, scale * Y)
    np.testing.assert_allclose(fitted.predict(X[:500]) / scale, expected, atol=1e-5)
    assert fitted.n_iter_ <= 6


def test_too_few_steps_are_reported():
    with pytest.warns(ConvergenceWarning, match="after 1 iterations"):
        assert not model(tol=1e-10, max_iter=1).fit(X, Y).converged_


def test_the_deviation_is_near_the_gram_routes():
    fitted, exact = (
        model(route=route).fit(X, Y[:, 0]).predict(X[:500], return_std=True)[1] for route in ("sampled", "gram")
    )
    np.testing.assert_allclose(fitted, exact, rtol=0.05)


def test_only_a_sample_enters_the_gram_matrix_and_heavy_rows_always_do():
    w = np.where(np.arange(len(X)) % 1000, 1.0, 30.0)
    thinned = sampled._thinned(Block(0, X, Y, w), 0.05, 0.04).w
    np.testing.assert_allclose(thinned[::1000], 0.05 * 30)
    assert np.mean(thinned > 0) == pytest.approx(0.051, abs=0.003) and thinned.sum() == pytest.approx(
        0.05 * w.sum(), 0.05
    )


@pytest.mark.parametrize(
    "estimator",
    [
        KernelRidge(kernel="poly"),
        KernelRidge(0, kernel="rbf"),
        KernelRegressor(kernel="rbf", loss="huber"),
        KernelRidgeCV([1, 2], kernel="rbf"),
    ],
    ids=["kernel", "penalty", "loss", "tuning"],
)
def test_what_it_cannot_serve_is_refused(estimator):
    with pytest.raises(InputError, match="route='sampled'.*Use route='auto'"):
        estimator.set_params(solver="nystrom", route="sampled").fit(X[:100], Y[:100, 0])


@pytest.mark.parametrize(("rows", "alpha", "taken"), [(10**9, 333, True), (10**9, 1, False), (10**5, 333, False)])
def test_auto_takes_it_for_very_many_rows_unless_the_penalty_needs_them_all(rows, alpha, taken):
    settings = Settings(kernel="rbf", solver="nystrom", n_components=1000, alpha=alpha, tol=1e-4)
    shape = dataclasses.replace(
        shape_of(Data(held(X[:5000]).replace(targets=1)), settings, Work()), rows=rows, in_memory=False
    )
    assert (choose(Request(shape, settings, Budget(limit=1.5e9, threads=2), 1e12))[0].route == "sampled") == taken
