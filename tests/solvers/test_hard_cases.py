"""Small inputs that break other kernel libraries, on every solver that they apply to."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from krr_dask import KernelRidge
from krr_dask.errors import BudgetError, InputError
from tests.reference import EXACT_MODELS, every_row_solvers, rbf

pytestmark = pytest.mark.heavy

X, Y, AT, ANSWER = np.array([[0.0], [1], [2]]), np.array([1.0, 2, 4]), np.array([[0.5]]), 1.244821
every_solver = pytest.mark.parametrize("solver", EXACT_MODELS)


def fitted(solver, X=X, y=Y, weights=None, **arguments):
    arguments = {"alpha": 0.1, "kernel": "rbf", "gamma": 1} | every_row_solvers(X)[solver] | arguments
    return KernelRidge(**arguments).fit(X, y, weights)


@every_solver
def test_base_case_also_as_integers(solver):
    model = fitted(solver, X.astype(int), Y.astype(int))
    assert model.dual_coef_ == pytest.approx([0.712586, 0.414011, 3.486038], abs=1e-6)
    assert model.predict(AT) == pytest.approx([ANSWER], abs=1e-6)


@every_solver
def test_features_far_from_zero(solver):
    assert fitted(solver, X + 1e8).predict(AT + 1e8) == pytest.approx([ANSWER], abs=1e-6)


def test_random_features_far_from_zero():
    model = KernelRidge(0.1, kernel="rbf", gamma=1, solver="random_features", random_state=0)
    assert model.fit(X + 1e12, Y).predict(AT + 1e12) == pytest.approx(model.fit(X, Y).predict(AT), abs=1e-9)


@every_solver
def test_duplicate_rows_and_centres(solver):
    model = fitted(solver, np.array([[0.0], [0], [1], [1]]), np.array([1.0, 3, 2, 4]))
    assert model.predict([[0], [1]]) == pytest.approx([1.948491, 2.875190], abs=1e-6)


@every_solver
def test_more_targets_than_rows(solver):
    assert fitted(solver, y=np.outer(Y, np.arange(1, 6))).predict(AT)[0] == pytest.approx(
        ANSWER * np.arange(1, 6), rel=1e-6
    )


@every_solver
@pytest.mark.parametrize("shift", [1000, 1e9])
def test_the_intercept_absorbs_a_shift(solver, shift):
    plain, shifted = (fitted(solver, y=y, fit_intercept=True).predict(AT) for y in (Y, Y + shift))
    assert shifted - plain == pytest.approx([shift], rel=1e-14)


@every_solver
def test_scalar_and_zero_weights(solver):
    assert fitted(solver, weights=2).predict(AT) == pytest.approx([1.255722], abs=1e-6)
    assert fitted(solver, weights=[2, 0, 1]).predict(AT) == pytest.approx([1.074226], abs=1e-6)


@every_solver
def test_nan_is_named_and_zero_targets_give_zeros(solver):
    with pytest.raises(InputError, match="NaN at row 1, column 0"):
        KernelRidge(kernel="rbf", **every_row_solvers(X)[solver]).fit([[0], [np.nan], [2]], Y)
    model = fitted(solver, y=0 * Y)
    assert model.converged_
    assert not model.dual_coef_.any()


@every_solver
@pytest.mark.parametrize("size", [1e-100, 1e100])
def test_targets_of_any_size(solver, size):
    assert fitted(solver, y=size * Y).predict(AT) / size == pytest.approx([ANSWER], abs=1e-6)


@every_solver
def test_variance_is_never_negative(solver):
    variance = fitted(solver).predict([[0.5], [100]], return_std=True)[1] ** 2
    assert variance == pytest.approx([0.163344, 1], abs=1e-6)


@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_an_unreachable_tolerance_ends_with_the_true_residual(solver):
    random = np.random.default_rng(0)
    X, y = random.random((500, 1)), random.normal(size=500)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        model = KernelRidge(1e-12, kernel="rbf", gamma=1, solver=solver, tol=1e-12).fit(X, y)
    true = np.linalg.norm(y - rbf(X, X, 1) @ model.dual_coef_ - 1e-12 * model.dual_coef_) / np.linalg.norm(y)
    assert not model.converged_
    assert model.n_iter_ <= 500
    # At this penalty the residual is itself rounding error, so two evaluations agree only in size.
    assert true / 5 < model.residual_ < 5 * true


def test_too_many_centres_are_refused_with_the_size_needed():
    model = KernelRidge(kernel="rbf", solver="nystrom", n_components=100_000, route="cg", memory_limit="1GB")
    with pytest.raises(BudgetError, match=r"100,000 components needs \d+ GB"):
        model.fit(np.zeros((100_000, 1)), np.zeros(100_000))


def test_planned_sizes_are_right_past_two_to_the_31_entries():
    with pytest.raises(BudgetError, match=r"47,000 rows needs 17\.\d GB|47,000 rows needs 18\.\d GB"):
        KernelRidge(kernel="rbf", solver="dense", memory_limit="8GB").fit(np.zeros((47_000, 1)), np.zeros(47_000))
