"""Error bars are in the target's units, and the one that is not says so."""

import warnings
from functools import partial

import dask.array as da
import numpy as np
import pytest

from krr_dask import AutoKernelRegressor, KernelRidge, KernelRidgeCV, kernels
from krr_dask._model import posterior
from krr_dask.errors import ApproximationWarning, SettingWarning
from tests.reference import field, kriging, matern

X, Y = field(60, 4)
Z = field(12, 4, seed=1)[0]
RIDGE = partial(KernelRidge, 0.05, kernel="matern", length_scale=0.7, fit_intercept=True, random_state=0)
MAP = kernels.Matern(0.7, columns=[0, 3])
MODELS = {
    "dense": RIDGE(),
    "trend": RIDGE(trend="linear"),
    "log": RIDGE(target_transform="log"),
    "cg": RIDGE(solver="cg"),
    "cg exact": RIDGE(solver="cg", deviations="exact"),
    "cg map": RIDGE(solver="cg", kernel=MAP, length_scale=None),
    "primal": RIDGE(kernel="linear", length_scale=None),
    **{
        f"{solver} {route}": RIDGE(solver=solver, route=route, n_components=30)
        for solver in ("nystrom", "random_features")
        for route in ("gram", "cg", "sampled")
    },
    "tuned": KernelRidgeCV(kernel="matern", fit_intercept=True),
    "likelihood": KernelRidgeCV(kernel="matern", trend=[0], cv="likelihood"),
    "learned": AutoKernelRegressor("fast"),
}


def constant(rows):
    return np.ones((len(rows), 1))


def error_bars(model):
    """Return them all in the target's units, the covariance by its signed roots."""
    covariance = model.predict_cov(Z)
    roots = np.sign(covariance) * np.sqrt(np.abs(covariance))
    return np.vstack([model.predict_std(Z), model.predict_std(Z, noise=True), *model.predict_interval(Z, 0.8), roots])


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize("name", MODELS)
def test_scaling_the_target_scales_every_error_bar(name, monkeypatch):
    # So few rows would be factorised, as the dense solver's are.
    monkeypatch.setattr(posterior, "_UNASKED_ROWS", 0)
    monkeypatch.setattr(posterior, "_FACTORISED_ROWS", 0)
    model, factor = MODELS[name], 512
    expected = error_bars(model.fit(X, Y + 2))
    assert expected[0].min() > 0
    np.testing.assert_allclose(error_bars(model.fit(X, factor * (Y + 2))) / factor, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(("transform", "inverse"), [("log", np.exp), ("log1p", np.expm1)])
def test_a_transforms_slope_multiplies_the_deviation(transform, inverse):
    mean, covariance, _, signal = kriging(partial(matern, scale=0.7, nu=1.5), constant, X, Y + 3, 0.05, Z)
    model, slopes = RIDGE(target_transform=transform).fit(X, inverse(Y + 3)), np.exp(mean)
    np.testing.assert_allclose(model.predict_std(Z), slopes * np.sqrt(covariance.diagonal()))
    np.testing.assert_allclose(model.predict_std(Z, True), slopes * np.sqrt(covariance.diagonal() + 0.05 * signal))
    np.testing.assert_allclose(model.predict_cov(Z), np.outer(slopes, slopes) * covariance, atol=1e-8)


@pytest.mark.parametrize(
    ("model", "y", "reason"),
    [
        (KernelRidgeCV([1e-3], kernel="matern", length_scale=0.7), 300 * Y, "signal of deviation 1"),
        (RIDGE(), Y / 300, "signal of deviation 1"),
        (RIDGE(), np.column_stack([Y, 300 * Y]), "signal of deviation 1"),
        (RIDGE(target_transform="log"), np.exp(Y), "log of the target"),
        (RIDGE(trend="linear"), Y, "trend's uncertainty"),
    ],
)
def test_the_latent_deviation_stays_and_names_the_other(model, y, reason):
    model.fit(X, y)
    matrix, cross = matern(X, X, 0.7, 1.5) + getattr(model, "alpha_", 0.05) * np.eye(len(X)), matern(X, Z, 0.7, 1.5)
    latent = np.sqrt(1 - np.sum(cross * np.linalg.solve(matrix, cross), axis=0))
    for places in (Z, da.from_array(Z)):
        with pytest.warns(SettingWarning, match=f"{reason}.*predict_std") as caught:
            found = np.asarray(model.predict(places, return_std=True)[1])
        np.testing.assert_allclose(found.reshape(len(Z), -1)[:, 0], latent)
        assert caught[0].filename == __file__


def test_nothing_is_said_where_the_two_agree():
    model = RIDGE().fit(X, Y)
    with warnings.catch_warnings(action="error"):
        ratios = model.predict(Z, return_std=True)[1] / model.predict_std(Z)
    assert 0.5 < ratios.min() <= ratios.max() < 2


def test_error_bars_that_need_a_penalty_say_so():
    model = KernelRidge(0, solver="primal").fit(X, Y)
    for method in (model.predict_std, model.predict_interval, model.predict_cov):
        with pytest.warns(SettingWarning, match="alpha above zero"):
            method(Z)


def column(number):
    return kernels.Matern(0.3, columns=[number])


ADDITIVE = column(0) + column(1) + column(2)
CROSSED = kernels.Matern([0.05, 2], columns=[0, 1]) + kernels.Matern([2, 0.05], columns=[0, 1])


@pytest.mark.parametrize(
    "kernel",
    [ADDITIVE, CROSSED, kernels.Laplacian(0.5), kernels.RBF(0.3)],
    ids=["additive", "crossed", "laplacian", "rbf"],
)
def test_cg_deviations_of_kernels_that_see_far(kernel):
    rows, y = field(1500, 3)
    places = np.random.default_rng(1).uniform(-0.1, 1.1, (40, 3))
    model = KernelRidge(0.01, kernel=kernel, solver="cg", fit_intercept=True).fit(rows, y)
    ratios = model.predict_std(places) / np.sqrt(kriging(kernel, constant, rows, y, 0.01, places)[1].diagonal())
    assert 0.95 < ratios.min() <= ratios.max() < 1.15


def test_a_sum_that_is_too_large_to_factorise_is_reported(monkeypatch):
    monkeypatch.setattr(posterior, "_UNASKED_ROWS", 0)
    model = KernelRidge(0.01, kernel=ADDITIVE, solver="cg").fit(X, Y)
    with pytest.warns(ApproximationWarning, match="deviations='exact'"):
        model.predict_std(Z)
    with warnings.catch_warnings(action="error"):
        model.set_params(deviations="exact").predict_std(Z)
