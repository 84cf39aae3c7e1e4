from dataclasses import replace

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge as SklearnKernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import krr_dask
from krr_dask import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    KernelClassifier,
    KernelClassifierCV,
    KernelRegressor,
    KernelRegressorCV,
    KernelRidge,
    KernelRidgeCV,
)
from krr_dask._settings import Search, Settings
from krr_dask._tuning.learned.effort import EFFORTS
from tests.reference import smooth_data

LONG = [pytest.mark.heavy, pytest.mark.slow]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        KernelRidge(),
        KernelRidge(kernel="rbf"),
        pytest.param(KernelRidgeCV(), marks=LONG),
        KernelRidgeCV([0.1, 1], cv=3),
        KernelRegressor(),
        KernelRegressor(loss="huber"),
        KernelClassifier(),
        pytest.param(AutoKernelRegressor("fast"), marks=LONG),
        pytest.param(AutoKernelClassifier("fast", tol=1e-2), marks=LONG),
    ],
    ids=repr,
)
def test_check_estimator(estimator, monkeypatch):
    monkeypatch.setitem(EFFORTS, "fast", replace(EFFORTS["fast"], steps=10))
    # Random batches of weighted rows are not those of repeated ones.
    unlike = {f"check_sample_weight_equivalence_on_{kind}_data": "batches" for kind in ("dense", "sparse")}
    results = check_estimator(
        estimator, on_fail=None, expected_failed_checks=unlike if estimator.kernel == "learned" else None
    )
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_a_pipeline_in_a_grid_search_chooses_as_scikit_learn_does():
    X, y = smooth_data(200)
    grid = {"kernelridge__alpha": [0.01, 1], "kernelridge__gamma": [0.05, 0.5]}
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), kind(kernel="rbf")), grid, cv=3).fit(X, y)
        for kind in (KernelRidge, SklearnKernelRidge)
    )
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], atol=1e-9)


OF_LOSSES = {"delta", "quantile", "epsilon"}
#: The settings that each estimator leaves out, and the defaults in which it follows scikit-learn and not a job.
RIDGE, TUNED = {"loss", "class_weight", "multi_class", *OF_LOSSES}, {"alpha", "lam"}
REGRESSOR, CLASSIFIER = {"class_weight", "multi_class", "deviations"}, {"target_transform", "deviations", *OF_LOSSES}
CONSTRUCTORS = {
    KernelRidge: (RIDGE, {"kernel": "linear", "fit_intercept": False}),
    KernelRidgeCV: (RIDGE | TUNED, {"fit_intercept": False}),
    KernelRegressor: (REGRESSOR, {}),
    KernelClassifier: (CLASSIFIER, {"loss": "logistic"}),
    KernelRegressorCV: (REGRESSOR | TUNED | {"weights_per_target"}, {}),
    KernelClassifierCV: (CLASSIFIER | TUNED | {"weights_per_target"}, {"loss": "logistic"}),
}


@pytest.mark.parametrize("kind", CONSTRUCTORS)
def test_constructors_follow_the_declared_settings(kind):
    absent, own = CONSTRUCTORS[kind]
    absent = absent if "Ridge" in kind.__name__ else absent | {"signal_variance"}
    declared = Settings.model_fields | (Search.model_fields if kind.__name__.endswith("CV") else {})
    expected = {
        name: field.default for name, field in declared.items() if name not in {"task", "effort", "time_limit", *absent}
    } | own
    assert kind().get_params() == expected


def test_only_the_intended_names_are_public():
    import pkgutil

    assert {module.name for module in pkgutil.iter_modules(krr_dask.__path__) if module.name[0] != "_"} == {
        "errors",
        "kernels",
        "losses",
    }
    assert all(getattr(krr_dask, name) is not None for name in krr_dask.__all__)
