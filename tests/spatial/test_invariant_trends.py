"""What must not change a kriging model: a function of its trend in the targets, and how longitudes are written."""

import pickle

import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import null_space
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from sklearn.model_selection import ShuffleSplit
from sklearn.preprocessing import PolynomialFeatures

from krr_dask import KernelRidge, KernelRidgeCV, kernels, load_model
from tests.reference import field, kriging, matern

pytestmark = pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
CVS = {"default": None, "folds": 3, "hold-out": 0.3, "splitter": ShuffleSplit(2, test_size=0.3, random_state=0)}
CVS["likelihood"] = "likelihood"
LEARNERS = {
    "one scale": {"kernel": "matern", "length_scale": "auto", "trend": "linear"},
    "each scale": {"kernel": "rbf", "length_scale": "per_feature", "trend": [2], "standardize": True},
    "composed": {"kernel": kernels.Matern(10, columns=[0, 1]), "length_scale": "auto", "trend": [2]},
    "penalty alone": {"kernel": "matern", "length_scale": 0.5, "trend": "quadratic"},
    "globe": {"kernel": "matern", "coordinates": "lonlat", "trend": "linear"},
    "cg": {"kernel": "matern", "length_scale": "auto", "trend": "linear", "solver": "cg"},
}


def trend_terms(trend, X):
    if trend == "quadratic":
        return PolynomialFeatures(2, include_bias=False).fit_transform(X)
    return X if trend == "linear" else X[:, trend]


@pytest.mark.parametrize("cv", CVS)
@pytest.mark.parametrize("learner", LEARNERS)
def test_a_function_of_the_trends_terms_changes_only_its_coefficients(learner, cv):
    random = np.random.default_rng(0)
    X, places, weights = random.random((50, 3)), random.random((9, 3)), random.uniform(0.5, 2, 50)
    y = np.sin(5 * X[:, 0]) * np.cos(3 * X[:, 1]) + 0.4 * random.normal(size=50)
    trend = LEARNERS[learner]["trend"]
    slopes = 1e4 * random.normal(size=trend_terms(trend, X).shape[1])
    plain, tilted = (
        KernelRidgeCV(cv=CVS[cv], random_state=0, **LEARNERS[learner]).fit(X, targets, weights)
        for targets in (y, y + 300 + trend_terms(trend, X) @ slopes)
    )
    np.testing.assert_allclose(tilted.trend_coef_ - slopes, plain.trend_coef_, atol=1e-3)
    np.testing.assert_allclose(tilted.intercept_ - 300, plain.intercept_, atol=1e-3)
    added = 300 + trend_terms(trend, places) @ slopes
    np.testing.assert_allclose(tilted.predict(places) - added, plain.predict(places), atol=1e-4)
    np.testing.assert_allclose(tilted.predict_std(places), plain.predict_std(places), rtol=1e-3)
    metric = "negative_log_likelihood" if cv == "likelihood" else "mse"
    for column in ("alpha", metric):
        np.testing.assert_allclose(tilted.cv_results_[column], plain.cv_results_[column], rtol=1e-3)


@pytest.mark.parametrize("kernel", ["matern", kernels.Matern(1.0)], ids=["named", "composed"])
def test_the_scale_is_that_of_the_restricted_likelihood(kernel):
    X, y = field(150)
    contrasts = null_space(np.column_stack([np.ones(150), X]).T)

    def cost(point):
        matrix = contrasts.T @ (matern(X, X, np.exp(point[0]), 1.5) + np.exp(point[1]) * np.eye(150)) @ contrasts
        seen = contrasts.T @ y
        return len(seen) * np.log(seen @ np.linalg.solve(matrix, seen)) + np.linalg.slogdet(matrix)[1]

    scale, noise = np.exp(minimize(cost, [-1, -4]).x)
    model = KernelRidgeCV(kernel=kernel, length_scale="auto", trend="linear").fit(X, y + 50 * X[:, 1])
    assert model.kernel_.length_scale == pytest.approx(scale, rel=0.02)
    # The default grid reaches from 10^-2.5 times a penalty that is found to half a decade.
    assert abs(np.log10(model.cv_results_["alpha"].min() / noise) + 2.5) < 0.3


@pytest.mark.parametrize("solver", ["dense", "cg"])
@pytest.mark.parametrize("cv", [None, "likelihood"])
def test_targets_that_are_all_trend(solver, cv):
    X = field(40)[0]
    model = KernelRidgeCV(kernel="matern", trend="linear", solver=solver, cv=cv).fit(X, 5 + X @ [2, -3])
    np.testing.assert_allclose([model.intercept_, *model.trend_coef_], [5, 2, -3], atol=1e-10)


def unit_vectors(X):
    lon, lat = np.radians(X[:, :2]).T
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def on_globe(A, B):
    return np.exp(-6371.0088 * cdist(unit_vectors(A), unit_vectors(B)) / 2000)


def sites(west, east, south, north, count=50, seed=0):
    random = np.random.default_rng(seed)
    X = random.uniform([west, south], [east, north], (count, 2))
    return X, 0.5 * X[:, 0] + np.sin(X[:, 1] / 5) + 0.1 * random.normal(size=count)


def spellings(X):
    """Yield the places from -180 to 180, from 0 to 360, and with any number of turns added to each."""
    turns = np.random.default_rng(1).integers(-2, 3, len(X))
    for longitudes in ((X[:, 0] + 180) % 360 - 180, X[:, 0] % 360, X[:, 0] + 360 * turns):
        yield np.column_stack([longitudes, X[:, 1:]])


GLOBE = {"kernel": "matern", "nu": 0.5, "coordinates": "lonlat"}
REGIONS = {"date line": (170, 190, -20, 0), "Britain": (-8, 2, 50, 59), "Eurasia": (-10, 190, 10, 70)}
AROUND = {"globe": (-180, 180, -85, 85), "Antarctica": (-180, 180, -89, -65)}
ANYWHERE = sites(-180, 180, -90, 90, 40, seed=2)[0]


@pytest.mark.parametrize("region", REGIONS)
def test_a_regions_trend_is_one_of_unbroken_longitudes(region):
    X, y = sites(*REGIONS[region])
    places = sites(*REGIONS[region], seed=1)[0]
    mean, _, coefficients, _ = kriging(on_globe, PolynomialFeatures(1).fit_transform, X, y, 0.1, places)
    for written in (X, *spellings(X)):
        model = KernelRidge(0.1, length_scale=2000, trend="linear", **GLOBE).fit(written, y)
        np.testing.assert_allclose(model.predict(places), mean, atol=1e-8)
        np.testing.assert_allclose([model.intercept_, *model.trend_coef_], coefficients, atol=1e-7)


@pytest.mark.parametrize("trend", ["linear", "quadratic", [1, 0], [0]], ids=str)
@pytest.mark.parametrize("region", REGIONS | AROUND)
def test_neither_spelling_nor_turning_about_the_axis_changes_a_prediction(region, trend):
    X, y = sites(*(REGIONS | AROUND)[region])
    model = KernelRidge(0.1, length_scale=2000, trend=trend, **GLOBE).fit(X, y)
    expected = model.predict(ANYWHERE), model.predict_std(ANYWHERE)
    for turn in ([0, 0], [101.3, 0]):
        for written, places in zip(spellings(X + turn), reversed(list(spellings(ANYWHERE + turn))), strict=True):
            model.fit(written, y)
            np.testing.assert_allclose([model.predict(places), model.predict_std(places)], expected, 1e-6, 1e-6)


@pytest.mark.parametrize("trend", [None, "linear"])
@pytest.mark.parametrize("cv", [None, "likelihood"])
def test_nor_does_either_change_what_is_learned(trend, cv):
    X, y = field(60, noise=0.3)
    X = 20 * X + [-10, 35]
    model = KernelRidgeCV(trend=trend, fit_intercept=True, cv=cv, **GLOBE)
    expected = model.fit(X, y).length_scale_, model.alpha_
    for written in spellings(X + [180, 0]):
        np.testing.assert_allclose([model.fit(written, y).length_scale_, model.alpha_], expected, rtol=1e-3)


@pytest.mark.parametrize("trend", ["linear", "quadratic"])
@pytest.mark.filterwarnings("error::krr_dask.errors.SettingWarning")
def test_a_whole_globes_trend_is_of_spherical_harmonics(trend, tmp_path):
    def terms(X):
        powers = PolynomialFeatures(1 if trend == "linear" else 2).fit_transform(unit_vectors(X))
        return powers[:, :9]  # all but z squared

    def turned(X):
        x, y, z = Rotation.from_rotvec([0.7, -1.1, 0.4]).apply(unit_vectors(X)).T
        return np.degrees(np.column_stack([np.arctan2(y, x), np.arcsin(z)]))

    X, y = sites(*AROUND["globe"])
    places = np.vstack([ANYWHERE, [[0, 90], [123, 90], [180, 5], [-180, 5]]])
    mean, covariance, coefficients, _ = kriging(on_globe, terms, X, y, 0.1, places)
    model = KernelRidge(0.1, length_scale=2000, trend=trend, **GLOBE)
    model.fit(da.from_array(X, (7, 2)), y).save(tmp_path / "model")
    for kept in (load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(kept.predict(places), mean, atol=1e-7)
        np.testing.assert_allclose(kept.predict_std(places) ** 2, covariance.diagonal(), rtol=1e-7)
        np.testing.assert_allclose([kept.intercept_, *kept.trend_coef_], coefficients, atol=1e-7)
    np.testing.assert_allclose(model.fit(turned(X), y).predict(turned(places)), mean, atol=1e-5)


@pytest.mark.parametrize("trend", ["quadratic", [2, 0]], ids=str)
def test_a_covariate_and_gradients_on_the_sphere(trend):
    X, y = sites(*AROUND["globe"])
    X = np.column_stack([X, np.random.default_rng(3).normal(size=len(X))])
    model = KernelRidge(0.1, kernel=kernels.Matern(2000, columns=[0, 1]), coordinates="lonlat", trend=trend)
    places = X[:5] + 0.5
    expected = model.fit(X, y).predict(places)
    slopes = [(model.predict(places + step) - model.predict(places - step)) / 2e-4 for step in 1e-4 * np.eye(3)]
    np.testing.assert_allclose(model.predict_gradient(places), np.transpose(slopes), atol=1e-5)
    np.testing.assert_allclose(
        model.fit(sparse.csr_matrix(X), y + 7 * X[:, 2]).predict(places), expected + 7 * places[:, 2]
    )


def test_a_pole_has_one_prediction_if_rows_reach_it():
    X, y = sites(0, 40, 60, 89)
    X[0, 1] = 90
    model = KernelRidge(0.1, length_scale=2000, trend="linear", **GLOBE).fit(X, y)
    assert np.ptp(model.predict([[0, 90], [40, 90], [-100, 90]])) < 1e-8


def test_rows_without_weight_do_not_move_the_seam():
    X, y = sites(*REGIONS["date line"])
    model = KernelRidge(0.1, length_scale=2000, trend="linear", **GLOBE)
    expected = model.fit(X, y).predict(ANYWHERE)
    model.fit(np.vstack([X, ANYWHERE]), np.append(y, np.zeros(40)), np.append(np.ones(50), np.zeros(40)))
    np.testing.assert_allclose(model.predict(ANYWHERE), expected, atol=1e-8)
