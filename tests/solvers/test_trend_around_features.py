"""A trend on the routes of features gives universal kriging with those features' kernel."""

import numpy as np
import pytest

from krr_dask import KernelRidge, KernelRidgeCV, load_model
from krr_dask.errors import InputError, SettingWarning
from tests.reference import kriging, rbf, smooth_data

ROWS, TARGETS = smooth_data(90, 2, targets=2)
X, Y, NEW = ROWS[:70], TARGETS[:70] + ROWS[:70] @ [[5.0, 1], [-3, 2]], 2 * ROWS[70:]
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, 70)
GIVEN = {"kernel": "rbf", "gamma": 0.8, "tol": 1e-9, "trend": "quadratic"}
NYSTROM = GIVEN | {"solver": "nystrom", "centers": X}


@pytest.mark.parametrize("route", ["gram", "cg", "tiled"])
def test_with_every_row_as_a_centre_it_is_the_exact_model(route):
    exact = KernelRidge([0.1, 2], solver="dense", **GIVEN).fit(X, Y, WEIGHTS)
    model = KernelRidge([0.1, 2], route=route, **NYSTROM).fit(X, Y, WEIGHTS)
    assert model.converged_
    for name in ("trend_coef_", "intercept_", "signal_variance_"):
        np.testing.assert_allclose(getattr(model, name), getattr(exact, name), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(model.predict_gradient(NEW), exact.predict_gradient(NEW), atol=1e-5)


def test_deviations_count_the_trend_also_after_saving(tmp_path):
    KernelRidge(0.1, route="gram", **NYSTROM | {"trend": "linear"}).fit(X, Y[:, 0]).save(tmp_path / "model")
    _, covariance, *_ = kriging(
        lambda A, B: rbf(A, B, 0.8), lambda A: np.column_stack([np.ones(len(A)), A]), X, Y[:, 0], 0.1, NEW
    )
    np.testing.assert_allclose(load_model(tmp_path / "model").predict_cov(NEW), covariance, atol=1e-6)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize("route", ["gram", "cg"])
def test_folds_refit_the_trend(route):
    search = {"alphas": [0.01, 0.3, 10], "cv": 3, "alpha_per_target": True}
    exact = KernelRidgeCV(solver="dense", **search, **GIVEN).fit(X, Y)
    model = KernelRidgeCV(route=route, **search, **NYSTROM).fit(X, Y)
    np.testing.assert_allclose(model.cv_results_["mse"], exact.cv_results_["mse"], rtol=1e-5)
    np.testing.assert_allclose(model.predict(NEW), exact.predict(NEW), atol=1e-5)


@pytest.mark.parametrize("route", ["gram", "cg", "sampled", "tiled"])
def test_a_huge_trend_in_the_targets_does_not_use_up_the_tolerance(route):
    settings = GIVEN | {"solver": "nystrom", "route": route, "n_components": 30, "random_state": 0, "tol": 1e-4}
    plain, tilted = (KernelRidge(0.1, **settings).fit(X, Y[:, 0] + slope * X[:, 1]) for slope in (0, 1e7))
    np.testing.assert_allclose(tilted.predict(NEW) - 1e7 * NEW[:, 1], plain.predict(NEW), atol=1e-4)


def test_a_solver_that_falls_short_says_so():
    model = KernelRidge(1e-3, route="tiled", max_iter=1, **NYSTROM | {"centers": X[:40]})
    with pytest.warns(Warning, match="did not converge"):
        assert not model.fit(X, Y).converged_


def test_dependent_terms_are_reported_and_rows_cannot_be_added():
    doubled = np.column_stack([X, 2 * X[:, 0]])
    model = KernelRidge(0.1, solver="primal", trend="linear")
    with pytest.warns(SettingWarning, match="1 of the trend's terms"):
        model.fit(doubled, Y)
    assert model.converged_ and not model.trend_coef_[:, 2].any()
    with pytest.raises(InputError, match="with a trend"):
        model.partial_fit(doubled, Y)
