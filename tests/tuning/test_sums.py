"""Learning the scales and weights inside a composed kernel, for all the targets or for each."""

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, KFold

from krr_dask import KernelClassifier, KernelClassifierCV, KernelRegressor, KernelRegressorCV, KernelRidgeCV, load_model
from krr_dask.errors import InputError, TuningWarning
from krr_dask.kernels import RBF, Linear, Matern
from tests.reference import ridge

pytestmark = pytest.mark.heavy
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 4)) * [50, 1, 1, 1]
NOISE, W = 0.1 * RANDOM.normal(size=(400, 3)), RANDOM.integers(0, 3, 400)
Y = np.column_stack([np.sin(X[:, 0] / 25), X[:, 1:] @ [1, 2, 0], np.sin(X[:, 0] / 25) + X[:, 1]]) + NOISE
SUM = RBF(30, columns=[0]) + Linear(columns=[1, 2, 3])


@pytest.mark.parametrize("scale", ["auto", "per_feature"])
def test_a_sum_learns_its_scales(scale):
    kernel = Matern(columns=[0, 3] if scale == "per_feature" else [0]) + Linear(columns=[1, 2])
    model = KernelRidgeCV(kernel=kernel, length_scale=scale).fit(X[:200], Y[:200, 2])
    assert np.std(model.predict(X[200:]) - Y[200:, 2]) < 0.14
    assert 20 < np.ravel(model.kernel_.left.kernel.length_scale)[0] < 500
    with pytest.warns(TuningWarning) as caught:
        assert np.std(KernelRidgeCV(kernel=kernel).fit(X[:200], Y[:200, 2]).predict(X[200:]) - Y[200:, 2]) > 0.2
    assert any("keeps its scale of 1" in str(own.message) for own in caught)


@pytest.mark.parametrize("cv", [None, 3])
def test_each_target_is_the_ridge_fit_of_its_own_weights(cv, tmp_path):
    model = KernelRidgeCV(kernel=SUM, weights_per_target=True, fit_intercept=True, cv=cv).fit(X[:200], Y[:200], W[:200])
    model.save(tmp_path / "m.zarr")
    weights, found = model.kernel_weights_, load_model(tmp_path / "m.zarr").predict(X)
    assert weights[0, 0] > weights[1, 0]
    for target, (a, b) in enumerate(weights):
        K = a * SUM.left(X, X[:200]) + b * SUM.right(X, X[:200])
        c, intercept = ridge(K[:200], Y[:200, target], model.alpha_[target], W[:200], intercept=True)
        np.testing.assert_allclose(found[:, target], K @ c + intercept, atol=1e-6)
    assert np.std(found - Y, axis=0).max() < 0.14


def test_a_job_reports_its_weights_and_one_term_is_refused(space):
    kernel = {"sum": [{"name": "linear", "columns": ["area"]}, {"name": "linear", "columns": ["rooms"]}]}
    space.run(model={"kernel": kernel, "alpha": None, "gamma": None}, tune={"weights_per_target": True})
    assert "Weights of the terms" in (space.out / "report.html").read_text()
    with pytest.raises(InputError, match="needs a sum"):
        KernelRidgeCV(weights_per_target=True).fit(X, Y)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
def test_other_losses_are_tuned_as_a_grid_search_would():
    shared, folds, alphas = {"gamma": 0.3, "standardize": False, "tol": 1e-9}, KFold(2), [0.1, 3]
    for tuned, plain, y, scoring, name, factor in (
        (KernelClassifierCV(), KernelClassifier(), Y[:90, 1] > 0, "neg_log_loss", "log_loss", 1),
        (
            *(kind(loss="quantile") for kind in (KernelRegressorCV, KernelRegressor)),
            Y[:90, 1],
            "neg_mean_absolute_error",
            "loss",
            0.5,
        ),
    ):
        search = GridSearchCV(plain.set_params(**shared), {"alpha": alphas}, cv=folds, scoring=scoring).fit(
            X[:90, 1:], y
        )
        found = tuned.set_params(alphas=alphas, cv=folds, **shared).fit(X[:90, 1:], y).cv_results_[name]
        np.testing.assert_allclose(found, -factor * search.cv_results_["mean_test_score"], rtol=2e-2)
