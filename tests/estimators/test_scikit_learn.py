import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge as SklearnKernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import krr_dask
from krr_dask import KernelClassifier, KernelRegressor, KernelRidge, KernelRidgeCV
from krr_dask._settings import Search, Settings
from tests.reference import smooth_data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        KernelRidge(),
        KernelRidge(kernel="rbf"),
        KernelRidgeCV(),
        KernelRidgeCV([0.1, 1], cv=3),
        KernelRegressor(),
        KernelRegressor(loss="huber"),
        KernelClassifier(),
    ],
    ids=repr,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_fail=None)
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
CONSTRUCTORS = {
    KernelRidge: ({"loss", "class_weight", *OF_LOSSES}, {"kernel": "linear", "fit_intercept": False}),
    KernelRidgeCV: ({"alpha", "lam", "loss", "class_weight", *OF_LOSSES}, {"fit_intercept": False}),
    KernelRegressor: ({"class_weight"}, {}),
    KernelClassifier: (OF_LOSSES, {"loss": "logistic"}),
}


@pytest.mark.parametrize("kind", CONSTRUCTORS)
def test_constructors_follow_the_declared_settings(kind):
    absent, own = CONSTRUCTORS[kind]
    declared = Settings.model_fields | (Search.model_fields if kind is KernelRidgeCV else {})
    expected = {name: field.default for name, field in declared.items() if name not in {"task", *absent}} | own
    assert kind().get_params() == expected


def test_only_the_intended_names_are_public():
    import pkgutil

    assert {module.name for module in pkgutil.iter_modules(krr_dask.__path__) if module.name[0] != "_"} == {
        "errors",
        "kernels",
        "losses",
    }
    assert all(getattr(krr_dask, name) is not None for name in krr_dask.__all__)
