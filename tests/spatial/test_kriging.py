"""Trends, the globe and error bars, against the textbook's bordered system and GSTools."""

from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from sklearn.metrics.pairwise import haversine_distances
from sklearn.preprocessing import PolynomialFeatures

from krr_dask import KernelRegressor, KernelRidge, KernelRidgeCV, kernels, load_model
from krr_dask.errors import ApproximationWarning, BudgetError, InputError, SettingWarning
from tests.reference import field, kriging, matern

pytestmark = pytest.mark.heavy
KERNEL = {"kernel": "matern", "nu": 0.5, "length_scale": 0.3}
EXPONENTIAL = partial(matern, scale=0.3, nu=0.5)
Z = np.random.default_rng(3).uniform(-0.3, 1.3, (250, 2))


def powers(degree):
    return PolynomialFeatures(degree).fit_transform


@pytest.mark.parametrize("solver", ["dense", "cg"])
@pytest.mark.parametrize(
    ("trend", "terms"),
    [(None, powers((0, 0))), ("linear", powers(1)), ("quadratic", powers(2)), ([1], lambda X: powers(1)(X[:, 1:]))],
)
def test_universal_kriging(solver, trend, terms, tmp_path):
    (X, y), w = field(100), np.random.default_rng(0).uniform(0.5, 3, 100)
    mean, covariance, coefficients, signal = kriging(EXPONENTIAL, terms, X, y, 0.05 / w, Z)
    model = KernelRidge(0.05, trend=trend, fit_intercept=not trend, solver=solver, tol=1e-11, **KERNEL).fit(X, y, w)
    model.save(tmp_path / "model")
    for own in (model, load_model(tmp_path / "model")):
        np.testing.assert_allclose(own.predict(Z), mean, atol=1e-8)
        np.testing.assert_allclose(np.append(own.intercept_, getattr(own, "trend_coef_", [])), coefficients, atol=1e-8)
        np.testing.assert_allclose(own.predict_cov(Z), covariance, atol=1e-8)
        np.testing.assert_allclose(own.predict_std(Z) ** 2, covariance.diagonal(), atol=1e-8)
    margin = 1.959964 * np.sqrt(covariance.diagonal() + 0.05 * signal)
    np.testing.assert_allclose(model.predict_interval(Z, 0.95), [mean - margin, mean + margin], atol=1e-6)
    np.testing.assert_allclose(
        1.959964 * model.predict_std(da.from_array(Z, (90, 2)), noise=True).compute(), margin, 1e-6
    )


def test_against_gstools():
    import gstools

    X, y = field(300)
    model = KernelRidge(0.05, trend="linear", **KERNEL).fit(X, y)
    signal = model.signal_variance_
    process = gstools.Exponential(dim=2, var=signal, len_scale=0.3, nugget=0.05 * signal)
    mean, variance = gstools.krige.Universal(process, X.T, y, "linear")(Z.T)
    np.testing.assert_allclose(model.predict(Z), mean, atol=1e-8)
    np.testing.assert_allclose(model.predict_std(Z, noise=True) ** 2, variance, rtol=1e-7)


def test_a_trend_by_name_far_from_the_origin_and_outside_the_kernel():
    X, y = field(200, 3)
    frame = pd.DataFrame(X + [0, 0, 1e9], columns=["x", "y", "time"])
    kernel = kernels.Matern(0.3, 0.5, columns=["x", "y"])
    model = KernelRidge(0.05, kernel=kernel, trend=["time"]).fit(frame, np.column_stack([y, 2 * y]))
    found = kriging(lambda A, B: EXPONENTIAL(A[:, :2], B[:, :2]), lambda A: powers(1)(A[:, 2:]), X, y, 0.05, X)
    np.testing.assert_allclose(model.predict(frame), np.outer(found[0], [1, 2]), atol=1e-6)
    np.testing.assert_allclose(model.trend_coef_, np.outer([1, 2], found[2][1:]), atol=1e-6)
    np.testing.assert_allclose(model.predict_cov(frame), found[1][..., None] * [1, 4], atol=1e-7)


@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_dependent_terms_are_reported(solver):
    X, y = field(100, 1)
    line = np.hstack([X, 0 * X + 4, 2 * X])
    with pytest.warns(SettingWarning, match="2 of the trend's terms"):
        model = KernelRidge(0.05, trend="linear", solver=solver, tol=1e-10, **KERNEL).fit(line, y)
    mean, covariance, *_ = kriging(EXPONENTIAL, lambda A: powers(1)(A[:, :1]), line, y, 0.05, line)
    np.testing.assert_allclose(
        [model.predict(line), model.predict_std(line) ** 2], [mean, covariance.diagonal()], atol=1e-7
    )


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize("cv", [None, 40])
def test_held_out_rows_see_the_trend(cv):
    X, y = field(40)
    tuned = KernelRidgeCV([0.1], trend="quadratic", cv=cv, **KERNEL).fit(X, y)
    left = [kriging(EXPONENTIAL, powers(2), np.delete(X, i, 0), np.delete(y, i), 0.1, X[[i]])[0][0] for i in range(40)]
    assert tuned.cv_results_["mse"][0] == pytest.approx(np.mean((y - left) ** 2))


@pytest.mark.parametrize(("nu", "alpha"), [(0.5, 1e-6), (1.5, 1e-3), (1.5, 1.0)])
def test_deviations_of_many_rows_are_sound_in_a_large_gap(nu, alpha):
    X, y = field(4000)
    X, y = (own[np.hypot(*(X - 0.5).T) > 0.25] for own in (X, y))
    covariance = kriging(partial(matern, scale=0.3, nu=nu), powers(1), X, y, alpha, Z)[1]
    model = KernelRidge(alpha, trend="linear", solver="cg", **KERNEL | {"nu": nu}).fit(X, y)
    ratios = model.predict_std(Z) / np.sqrt(covariance.diagonal())
    assert ratios.min() > 0.95 and np.median(ratios) < 1.04 and ratios.max() < 1.15
    near = np.argsort(np.hypot(*(Z - 0.4).T))[:20]
    joint = model.set_params(memory_limit="100MB").predict_cov(Z[near])
    np.testing.assert_allclose(joint, covariance[np.ix_(near, near)], atol=0.03 * covariance.diagonal()[near].max())


def test_deviations_in_many_dimensions_are_upper_bounds(monkeypatch):
    monkeypatch.setattr("krr_dask._model.posterior._UNASKED_ROWS", 0)
    (X, y), places = field(1200, 5), field(30, 5, seed=1)[0]
    exact = np.sqrt(kriging(EXPONENTIAL, powers(1), X, y, 0.05, places)[1].diagonal())
    model = KernelRidge(0.05, trend="linear", solver="cg", **KERNEL).fit(X, y)
    assert np.all((exact * 0.9999 < (found := model.predict_std(places))) & (found < 1.05 * exact))
    with pytest.warns(ApproximationWarning, match="covariance is rough"):
        assert np.all(model.set_params(memory_limit="40MB").predict_cov(np.repeat(X[:300], 2, 0)).diagonal() > 0)
    with pytest.raises(BudgetError, match="fewer rows"):
        model.predict_cov(X)


@pytest.mark.parametrize("route", ["gram", "cg"])
def test_an_approximation_counts_its_intercept(route, tmp_path):
    X, y = field(80)
    covariance = kriging(EXPONENTIAL, powers((0, 0)), X, y, 0.05, Z)[1]
    KernelRidge(0.05, fit_intercept=True, solver="nystrom", centers=X, route=route, **KERNEL).fit(X, y).save(
        tmp_path / "m"
    )
    model, slack = load_model(tmp_path / "m"), 1e-7 if route == "gram" else 0.02
    np.testing.assert_allclose(model.predict_cov(Z), covariance, atol=slack)
    np.testing.assert_allclose(model.predict_std(Z) ** 2, covariance.diagonal(), atol=slack)


def test_the_linear_kernel_has_the_textbook_error_bars():
    X, y = field(80)
    covariance = kriging(lambda A, B: A @ B.T, powers((0, 0)), X, y, 0.5, Z)[1]
    model = KernelRidge(0.5, fit_intercept=True).fit(X, y)
    assert model.solver_ == "primal"
    np.testing.assert_allclose(model.predict_cov(Z), covariance, atol=1e-10)


def chords(A, B):
    return 2 * 6371.0088 * np.sin(haversine_distances(np.radians(A[:, 1::-1]), np.radians(B[:, 1::-1])) / 2)


@pytest.mark.parametrize(
    "settings", [{"standardize": True}, {"solver": "cg", "summation": "tree", "preconditioner": "neighbors"}]
)
def test_the_globe_has_no_seam_and_no_pole(settings, tmp_path):
    random = np.random.default_rng(0)
    X = np.column_stack([random.uniform(-180, 360, 3300), np.clip(random.normal(40, 40, 3300), -90, 90)])
    y = np.cos(np.radians(X[:, 1])) * np.sin(np.radians(2 * X[:, 0])) + 0.1 * random.normal(size=len(X))
    mean, covariance, *_ = kriging(
        lambda A, B: np.exp(-chords(A, B) / 3000), powers((0, 0)), X[300:], y[300:], 0.1, X[:300]
    )
    model = KernelRidge(
        0.1, kernel="matern", nu=0.5, length_scale=3000, coordinates="lonlat", fit_intercept=True, **settings
    )
    model.fit(X[300:], y[300:]).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    np.testing.assert_allclose(model.predict(X[:300]), mean, atol=1e-5)
    slack = 1e-6 if model.solver_ == "dense" else 0.05  # cg's deviations come from a part of the rows
    np.testing.assert_allclose(model.predict_std(X[:300]), np.sqrt(covariance.diagonal()), rtol=slack)


def test_a_trend_knows_both_ways_of_writing_a_longitude():
    X, y = field(60)
    model = KernelRidge(0.1, coordinates="lonlat", trend="linear", **KERNEL).fit(X - [100, 0], y)
    np.testing.assert_allclose(model.predict(Z + [260, 0]), model.predict(Z - [100, 0]), atol=1e-8)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
def test_a_row_that_alone_sets_a_term_is_not_left_out():
    X, y = field(40)
    model = KernelRidgeCV([0.01, 0.1, 1], kernel=kernels.Matern(0.3, columns=[0, 1]), trend=[0, 2])
    found = model.fit(np.column_stack([X, np.arange(40) == 0]), y).cv_results_["mse"]
    np.testing.assert_allclose(found, model.set_params(trend=[0]).fit(X[1:], y[1:]).cv_results_["mse"], rtol=1e-6)


def test_a_third_feature_beside_the_globe():
    X, y = field(150, 3)
    kernel = kernels.RBF([50, 50, 0.4]) + kernels.Matern(80, 0.5, columns=[1, 0]) + kernels.Linear(columns=[2])

    def reference(A, B):
        smooth = np.exp(-((chords(A, B) / 50) ** 2 + ((A[:, 2:] - B[:, 2]) / 0.4) ** 2) / 2)
        return smooth + np.exp(-chords(A, B) / 80) + A[:, 2:] * B[:, 2]

    model = KernelRidge(0.1, kernel=kernel, coordinates="lonlat", fit_intercept=True).fit(X, y)
    np.testing.assert_allclose(model.predict(X), kriging(reference, powers((0, 0)), X, y, 0.1, X)[0], atol=1e-7)


def drawn(rows, scales, noise):
    random = np.random.default_rng(5)
    X = random.random((rows, 2))
    factor = np.linalg.cholesky(matern(X, X, scales, 0.5) + noise * np.eye(rows))
    return X, 10 + 4 * X[:, 0] + 2 * factor @ random.normal(size=rows)


def test_the_likelihood_agrees_with_the_dense_one():
    X, y = drawn(250, np.array([0.1, 0.3]), 0.2)

    def cost(point):
        signal = kriging(partial(matern, scale=np.exp(point[:2]), nu=0.5), powers(1), X, y, np.exp(point[2]), X[:1])[3]
        covariance, terms = matern(X, X, np.exp(point[:2]), 0.5) + np.exp(point[2]) * np.eye(len(y)), powers(1)(X)
        determinants = (
            np.linalg.slogdet(matrix)[1] for matrix in (covariance, terms.T @ np.linalg.solve(covariance, terms))
        )
        return (len(y) - 3) * np.log(signal) + sum(determinants)

    model = KernelRidgeCV(kernel="matern", nu=0.5, length_scale="per_feature", trend="linear", cv="likelihood").fit(
        X, y
    )
    found = np.log(np.append(model.length_scale_, model.alpha_))
    assert cost(found) - minimize(cost, found).fun < 0.05
    given = KernelRidgeCV(kernel=5 * kernels.Matern(model.length_scale_, 0.5), trend="linear", cv="likelihood")
    assert given.fit(X, y, np.full(250, 3.0)).alpha_ == pytest.approx(15 * model.alpha_, rel=0.03)


def test_all_the_rows_show_a_range_that_a_sample_cannot(tmp_path):
    random, step = np.random.default_rng(0), np.exp(-1 / 8)
    signal = np.zeros(40_000)
    for i, shock in enumerate(random.normal(size=len(signal))):
        signal[i] = step * signal[i - 1] + np.sqrt(1 - step**2) * shock
    X, y, test = (
        np.arange(len(signal))[:, None],
        3 * (signal + 0.5 * random.normal(size=len(signal))),
        np.arange(len(signal)) % 100 < 10,
    )
    KernelRidgeCV(kernel="matern", nu=0.5, fit_intercept=True, cv="likelihood").fit(X[~test], y[~test]).save(
        tmp_path / "m"
    )
    model = load_model(tmp_path / "m")
    np.testing.assert_allclose([model.length_scale_, model.alpha_, model.signal_variance_], [8, 0.25, 9], rtol=0.1)
    lower, upper = model.predict_interval(X[test], 0.95)
    assert 0.935 < np.mean((lower < y[test]) & (y[test] < upper)) < 0.965
    assert KernelRidgeCV(kernel="matern", nu=0.5).fit(X, y).length_scale_ == pytest.approx(8, rel=0.1)


SWAPPED = pd.DataFrame(field(30)[0], columns=["Latitude", "Longitude"])


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (KernelRidge(trend="cubic"), SWAPPED, "'quadratic' or a list"),
        (KernelRidge(trend=["height"]), SWAPPED, "names the column 'height'"),
        (KernelRidge(trend="quadratic"), field(30, 7)[0], "35 terms for 30 rows"),
        (KernelRegressor(trend="linear", loss="huber"), SWAPPED, "squared loss"),
        (KernelRegressor(coordinates="lonlat"), SWAPPED, "Reorder"),
        (KernelRegressor(coordinates="lonlat"), SWAPPED.to_numpy() * 120, "longitude first"),
        (KernelRegressor(coordinates="lonlat", length_scale=[1, 2]), SWAPPED.to_numpy(), "share one length_scale"),
        (KernelRegressor(coordinates="lonlat", kernel="laplacian"), SWAPPED.to_numpy(), "use matern"),
        (KernelRidge(coordinates="lonlat"), SWAPPED.to_numpy(), "sees both"),
        (KernelRidgeCV([1, 2], cv="likelihood"), SWAPPED, "learns one penalty"),
        (KernelRidgeCV(kernel="sigmoid", cv="likelihood"), SWAPPED, "positive definite"),
    ],
)
def test_mistakes_are_named(model, X, message):
    with pytest.raises(InputError, match=message):
        model.fit(X, np.arange(30.0))
