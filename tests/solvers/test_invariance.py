"""What must not change an answer, and what a fit reports of itself, over seeded random problems."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from krr_dask import KernelRidge, KernelRidgeCV
from tests.reference import EXACT_MODELS, every_row_solvers, rbf, ridge, smooth_data

pytestmark = pytest.mark.heavy

ROOT_5 = np.sqrt(5)
KERNELS = [
    ({"kernel": "rbf", "gamma": 0.5}, lambda X, Z: rbf(X, Z, 0.5)),
    ({"kernel": "laplacian", "gamma": 0.5}, lambda X, Z: np.exp(-0.5 * cdist(X, Z, "cityblock"))),
    (
        {"kernel": "matern", "nu": 2.5, "length_scale": 1},
        lambda X, Z: (1 + (t := ROOT_5 * cdist(X, Z)) + t * t / 3) * np.exp(-t),
    ),
]
problems = st.tuples(st.sampled_from(KERNELS), st.integers(20, 400), st.booleans(), st.integers(0, 1000))
seeded = settings(max_examples=12, deadline=None, derandomize=True)


@pytest.mark.parametrize("solver", EXACT_MODELS)
@seeded
@given(problems, st.sampled_from([None, 99999999, -1e12, 1e20]), st.floats(0, 1))
def test_row_order_and_one_far_value_leave_the_dense_float64_answer(solver, problem, far, place):
    (arguments, kernel), rows, intercept, seed = problem
    (X, y), random = smooth_data(rows, 2, seed=seed), np.random.default_rng(seed)
    w, order = random.random(rows) + 0.1, random.permutation(rows)
    if far is not None:
        X[order[int(place * (rows - 1))], seed % 2] = far
    c, b = ridge(kernel(X, X), y, 0.1, w, intercept)
    arguments = (
        arguments | every_row_solvers(X)[solver] | ({"block_size": 64} if "nystrom" not in solver else {"tol": 1e-8})
    )
    model = KernelRidge(0.1, fit_intercept=intercept, **arguments).fit(X[order], y[order], w[order])
    np.testing.assert_allclose(model.predict(X), kernel(X, X) @ c + b, atol=1e-6)


@pytest.mark.parametrize("far", [99999999, 1e12, 1e20])
@pytest.mark.parametrize("row", [0, 600])
def test_one_far_value_costs_no_steps_and_no_accuracy(far, row):
    X, y = smooth_data(1200, 2)
    models = [
        KernelRidge(0.01, kernel="rbf", gamma=0.5, solver="cg"),
        KernelRidge(0.01, kernel="rbf", gamma=0.5, solver="random_features", route="cg", random_state=0),
    ]
    before = [(model.fit(X, y).n_iter_, model.predict(X)) for model in models]
    X[row, 0] = far
    for model, (steps, predictions) in zip(models, before, strict=True):
        assert model.fit(X, y).n_iter_ <= steps + 3
        assert np.median(np.abs(model.predict(X) - predictions)) < 2e-3


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
def test_one_far_value_does_not_set_a_learned_scale():
    X, y = smooth_data(300, 2)
    expected = KernelRidgeCV(random_state=0).fit(X, y).length_scale_
    X[0, 0] = 99999999
    assert KernelRidgeCV(random_state=0).fit(X, y).length_scale_ == pytest.approx(expected, rel=0.05)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["dense", "cg"])
@seeded
@given(problems, st.sampled_from([0, 1e12]), st.sampled_from([1e-1, 1e-3, 1e-8]), st.sampled_from([1, 500]))
def test_the_residual_is_the_one_that_numpy_computes(solver, problem, far, tol, steps):
    (arguments, kernel), rows, intercept, seed = problem
    X, y = smooth_data(4 * rows, 5, seed=seed)
    X[0, 0] += far
    w, arguments = (
        np.random.default_rng(seed).random(len(y)) + 0.1,
        arguments | {"max_iter": steps} if solver == "cg" else arguments,
    )
    model = KernelRidge(0.01, solver=solver, tol=tol, fit_intercept=intercept, **arguments).fit(X, y, w)
    r = y - kernel(X, X) @ model.dual_coef_ - model.intercept_ - 0.01 * model.dual_coef_ / w
    true = np.sqrt(w @ r**2 / (w @ (y - intercept * np.average(y, weights=w)) ** 2))
    assert model.residual_ == pytest.approx(true, rel=1e-3, abs=1e-12)
    assert model.converged_ == (true <= tol)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@seeded
@given(problems, st.integers(1, 4))
def test_the_residual_on_features_is_the_one_that_numpy_computes(problem, steps):
    (arguments, kernel), rows, intercept, seed = problem
    X, y = smooth_data(5 * rows, 5, seed=seed)
    model = KernelRidge(0.1, solver="nystrom", route="cg", centers=X[:30], max_iter=steps, fit_intercept=intercept)
    c = model.set_params(**arguments).fit(X, y).dual_coef_
    K, inner = kernel(X, X[:30]), kernel(X[:30], X[:30])
    centred = K - intercept * K.mean(axis=0)
    gradient, right = centred.T @ (y - K @ c - model.intercept_) - 0.1 * inner @ c, centred.T @ y
    true = np.sqrt(gradient @ np.linalg.solve(inner, gradient) / (right @ np.linalg.solve(inner, right)))
    assert model.residual_ == pytest.approx(true, rel=1e-3, abs=1e-12)
