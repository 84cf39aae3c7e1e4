"""partial_fit says when what it keeps from the first rows falls short, and is silent otherwise."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

from krr_dask import AutoKernelRegressor, KernelRidge, KernelRidgeCV, kernels, load_model
from krr_dask.errors import ApproximationWarning, DataWarning, SettingWarning
from tests.reference import rbf, ridge, smooth_data

X, Y = smooth_data(400)


def silence():
    return warnings.catch_warnings(action="error")


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [({"n_components": 300}, 300), ({"n_components": 300, "centers": "rpcholesky"}, 300), ({}, 500)],
)
def test_too_few_rows_for_the_centres(settings, wanted):
    model = KernelRidge(kernel="rbf", solver="nystrom", random_state=0, **settings)
    for rows in (slice(16), slice(16, 400)):
        with pytest.warns(ApproximationWarning, match=f"16 centres and not {wanted}.*at least {wanted} rows"):
            model.partial_fit(X[rows], Y[rows])


@pytest.mark.parametrize("settings", [{"n_components": 16}, {"centers": X[:40]}])
def test_enough_centres(settings):
    with silence():
        KernelRidge(kernel="rbf", solver="nystrom", **settings).partial_fit(X[:16], Y[:16]).partial_fit(X[16:], Y[16:])


@pytest.mark.parametrize("change", [{"alpha": 5}, {"kernel__length_scale": 3}, {"n_components": 30}, {"trend": [0]}])
def test_a_changed_parameter_is_named_until_it_is_changed_back(change, tmp_path):
    model = KernelRidge(0.1, kernel=kernels.RBF(2.0)).partial_fit(X[:50], Y[:50])
    model.save(tmp_path / "model")
    (name,) = change
    for kept in (load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model)), model):
        before = kept.get_params()[name]
        kept.set_params(**change)
        for rows in (slice(50, 60), slice(60, 70)):
            with pytest.warns(SettingWarning, match=f"change of {name} has no effect"):
                kept.partial_fit(X[rows], Y[rows])
        with silence():
            kept.set_params(**{name: before}, memory_limit="1GB", deviations="exact").partial_fit(X[70:80], Y[70:80])
        matrix = rbf(X[:80], X[:80], 1 / 8)
        np.testing.assert_allclose(kept.predict(X[:80]), matrix @ ridge(matrix, Y[:80], 0.1)[0], atol=1e-9)


def test_a_new_fit_applies_the_change():
    model = KernelRidge(0.1, kernel="rbf").fit(X[:50], Y[:50])
    with silence():
        model.set_params(alpha=2).fit(X[:50], Y[:50]).partial_fit(X[50:60], Y[50:60])


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize("estimator", [KernelRidge, KernelRidgeCV])
def test_rows_can_be_added_where_auto_approximates(estimator, monkeypatch):
    monkeypatch.setattr("krr_dask._solvers.choice._EXACT_WORK", 1e5)
    # At full size, the routes that keep no sums are the quicker ones.
    monkeypatch.setattr("krr_dask._solvers.features.routes.best_first", lambda plans: plans[::-1])
    monkeypatch.setattr("krr_dask._solvers.features.nystrom.best_first", list)
    model = estimator(kernel="rbf", gamma=0.1, n_components=30, random_state=0)
    with pytest.warns(ApproximationWarning, match="Nyström approximation"):
        model.partial_fit(X[:300], Y[:300])
    with silence():
        model.partial_fit(X[300:], Y[300:])
    cross, inner = rbf(X, model.centers_, 0.1), rbf(model.centers_, model.centers_, 0.1)
    expected = cross @ np.linalg.solve(cross.T @ cross + getattr(model, "alpha_", 1) * inner, cross.T @ Y)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
def test_rows_beyond_those_that_the_kernel_was_learned_on():
    times = pd.DataFrame({"t": np.arange(240.0)})
    model = AutoKernelRegressor("fast").fit(times[:120], np.sin(times.t[:120] / 8))
    with silence():
        model.partial_fit(times[:120] + 0.5, np.sin((times.t[:120] + 0.5) / 8))
    with pytest.warns(DataWarning, match="outside the range that the kernel was learned on.*'t'.*Call fit") as caught:
        model.partial_fit(times[120:], np.sin(times.t[120:] / 8))
    assert len(caught) == 1


def test_a_warp_is_found_among_terms_and_columns():
    warped = kernels.Warped(kernels.RBF(1.0), [[-3, 3]], [[0, 1]], columns=[1])
    model = KernelRidge(kernel=kernels.Scaled(warped, 2.0, columns=[0, 2]) + kernels.Linear()).fit(X[:50], Y[:50])
    with silence():
        model.partial_fit(X[50:90] + [9, 9, 0, 9], Y[50:90])
        model.partial_fit(X[90:92] + [[0, 0, 0, 0], [0, 0, 9, 0]], Y[90:92], [1, 0])
    with pytest.warns(DataWarning, match="100% of the added rows.*-3 to 3 for feature 2"):
        model.partial_fit(X[50:90] - [0, 0, 9, 0], Y[50:90])
