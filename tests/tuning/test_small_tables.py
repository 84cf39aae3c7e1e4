"""The learned kernel holds back on few and noisy rows, and no estimator is confident about noise."""

import warnings

import numpy as np
import pytest
from sklearn.base import is_classifier
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneOut

from krr_dask import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    KernelClassifierCV,
    KernelRegressorCV,
    KernelRidgeCV,
)
from krr_dask._tuning.learned import design
from krr_dask._tuning.learned.variational import Variational
from krr_dask.errors import InputError, TuningWarning

quietly = pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")


def noisy_sum(seed, rows=216):
    """Training rows, and 2,000 new ones."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows + 2000, 13))
    y = X[:, :4].sum(axis=1) + 2 * random.normal(size=len(X))
    return X[:rows], y[:rows], X[rows:], y[rows:]


@pytest.mark.parametrize("seed", range(2))
def test_a_noisy_linear_table_is_fitted_as_ridge_fits_it(seed):
    X, y, X_new, y_new = noisy_sum(seed)
    expected = RidgeCV(np.logspace(-2, 3, 11)).fit(X, y).score(X_new, y_new)
    assert AutoKernelRegressor().fit(X, y).score(X_new, y_new) > expected - 0.03 > 0.4


def test_a_line_is_followed_beyond_the_training_rows():
    X = np.random.default_rng(0).uniform(size=(60, 2))
    y = 3 * X[:, 0] - X[:, 1] + 0.05 * np.random.default_rng(1).normal(size=60)
    assert AutoKernelRegressor().fit(X, y).predict([[2.0, 0.5]]) == pytest.approx(5.5, rel=0.15)


@quietly
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "estimator",
    [
        AutoKernelRegressor("fast"),
        AutoKernelRegressor("fast", loss="huber"),
        AutoKernelClassifier("fast"),
        KernelRidgeCV(kernel="rbf", fit_intercept=True),
        KernelRegressorCV(loss="huber"),
        KernelClassifierCV(),
    ],
    ids=repr,
)
def test_no_estimator_is_confident_about_pure_noise(estimator, seed):
    random = np.random.default_rng(seed)
    X, y = random.normal(size=(2200, 8)), random.normal(size=2200)
    if is_classifier(estimator):
        classes = np.digitize(y, [[0], [-0.43, 0.43]][seed])
        chances = estimator.fit(X[:200], classes[:200]).predict_proba(X[200:])
        assert log_loss(classes[200:], chances) < 1.05 * np.log(chances.shape[1])
        return
    assert estimator.fit(X[:200], y[:200]).score(X[200:], y[200:]) > -0.08
    if hasattr(estimator, "predict_interval"):
        low, high = estimator.predict_interval(X[200:])
        assert np.mean((low <= y[200:]) & (y[200:] <= high)) > 0.84


@pytest.mark.parametrize("few_rows", [3000, 100], ids=["small", "large"])
def test_the_penalty_rises_as_far_as_a_constant_and_says_so(few_rows, monkeypatch):
    monkeypatch.setattr(design, "FEW_ROWS", few_rows)
    random = np.random.default_rng(0)
    X, y = random.normal(size=(900, 8)), random.normal(size=900)
    with pytest.warns(TuningWarning, match="no better than a constant"):
        model = AutoKernelRegressor("fast").fit(X[:400], y[:400])
    assert model.predict(X[400:]).std() < 0.15


def test_the_penalty_says_when_it_ends_at_its_smallest(monkeypatch):
    monkeypatch.setattr(design, "FEW_ROWS", 100)
    X = np.random.default_rng(0).uniform(-1, 1, size=(600, 2))
    with pytest.warns(TuningWarning, match="ended at its smallest"):
        AutoKernelClassifier("fast").fit(X, X[:, 0] > 0)


def test_an_ordinary_table_gets_no_warning():
    X, y, _, _ = noisy_sum(0, rows=100)
    with warnings.catch_warnings(action="error"):
        AutoKernelRegressor("fast").fit(X, y)


@quietly
def test_many_small_folds_are_merged_and_all_calibrate():
    X, y, _, _ = noisy_sum(0, rows=40)
    model = AutoKernelRegressor("fast", cv=LeaveOneOut()).fit(X, y)
    assert model._model.facts.tuning.cv == "40 folds, merged into 5"
    assert np.all(np.less(*model.predict_interval(X, level=40 / 41)))


@quietly
def test_a_class_with_one_row_does_not_decide_the_penalty():
    X = np.random.default_rng(0).normal(size=(1060, 2))
    classes = (X[:, 0] > 0).astype(int)
    model = AutoKernelClassifier("fast").fit(X[:60], np.append(classes[:59], 2))
    assert model.cv_results_["log_loss"].min() < 0.25
    assert log_loss(classes[60:], model.predict_proba(X[60:]), labels=[0, 1, 2]) < 0.25


@quietly
@pytest.mark.parametrize(("solver", "components"), [("cg", None), ("nystrom", 100)])
def test_other_solvers_serve_a_small_table(solver, components):
    X, y, X_new, y_new = noisy_sum(0, rows=150)
    assert AutoKernelRegressor("fast", solver=solver, n_components=components).fit(X, y).score(X_new, y_new) > 0.3


def test_random_features_are_refused_before_any_learning(monkeypatch):
    monkeypatch.delattr(Variational, "round")
    with pytest.raises(InputError, match="no spectrum"):
        AutoKernelRegressor(solver="random_features").fit(*noisy_sum(0)[:2])
