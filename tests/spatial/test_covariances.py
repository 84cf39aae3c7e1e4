"""Any smoothness, and rotated axes, on every path that evaluates a kernel."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.gaussian_process.kernels import Matern as TheirMatern

from krr_dask import KernelRidge, KernelRidgeCV, load_model
from krr_dask.errors import InputError
from krr_dask.kernels import RBF, Matern, Rotated

EARTH_KM = 6371.0088


def turned(X, degrees):
    angle = np.radians(degrees)
    return X @ np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def slopes_by_differences(model, X, step=1e-5):
    steps = step * np.eye(X.shape[1])
    return np.column_stack([(model.predict(X + each) - model.predict(X - each)) / (2 * step) for each in steps])


@pytest.mark.parametrize("nu", [0.05, 0.3, 1, 2, 3.7, 25])
def test_any_smoothness_matches_the_bessel_function(nu):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 2)) * np.exp(random.uniform(-8, 4, (200, 1)))
    np.testing.assert_allclose(Matern(0.7, nu)(X, X), TheirMatern(0.7, nu=nu)(X), rtol=0, atol=1e-13)


def test_tables_serve_sums_wide_rows_and_sparse_rows():
    X = sparse.random(60, 300, 0.05, random_state=0).toarray()
    kernel = 2 * Matern(3, 0.8) + Matern(2, 1.9) * RBF(4)
    expected = 2 * TheirMatern(3, nu=0.8)(X) + TheirMatern(2, nu=1.9)(X) * TheirMatern(4, nu=np.inf)(X)
    for rows in (X, sparse.csr_matrix(X)):
        np.testing.assert_allclose(kernel(rows, rows), expected, atol=1e-12)
    np.testing.assert_allclose(Matern(3, 1e9)(X, X), RBF(3)(X, X), atol=1e-8)


@pytest.mark.parametrize("nu", [0, -1, np.inf, np.nan, "smooth", None])
def test_a_smoothness_that_is_no_positive_number_is_refused(nu):
    with pytest.raises(InputError, match="nu must be a positive number"):
        KernelRidge(kernel="matern", nu=nu).fit([[0.0], [1.0]], [0, 1])


def test_only_tuning_learns_the_smoothness():
    with pytest.raises(InputError, match="learned by tuning"):
        KernelRidge(kernel="matern", nu="auto").fit([[0.0], [1.0]], [0, 1])
    with pytest.raises(InputError, match="there is none"):
        KernelRidgeCV(kernel="rbf", nu="auto").fit(np.arange(9.0)[:, None], np.arange(9.0) ** 2)


@pytest.mark.parametrize("nu", [0.3, 1.0])
def test_the_tree_and_the_neighbours_serve_rotated_axes_of_any_smoothness(nu):
    random = np.random.default_rng(1)
    X = random.uniform(0, 10, (2500, 2)) + [5e5, 5e6]
    y = np.sin(X[:, 0] + X[:, 1]) + 0.1 * random.normal(size=len(X))
    new = X[:300] + 0.05
    kernel = Rotated(Matern([4, 0.5], nu), 30)
    model = KernelRidge(0.01, kernel=kernel, solver="cg", summation="tree", preconditioner="neighbors", tol=1e-8).fit(
        X, y
    )
    theirs = TheirMatern([4, 0.5], nu=nu)
    rows, places = turned(X - X[0], 30), turned(new - X[0], 30)
    expected = theirs(places, rows) @ np.linalg.solve(theirs(rows) + 0.01 * np.eye(len(X)), y)
    np.testing.assert_allclose(model.predict(new), expected, atol=1e-6)
    assert model.residual_check_["error"] <= 1
    assert model.n_iter_ < 20


@pytest.mark.parametrize("nu", [0.7, 1.0, 3.2])
@pytest.mark.parametrize("globe", [False, True])
def test_gradients_and_stored_models(nu, globe, tmp_path):
    random = np.random.default_rng(2)
    X = random.uniform([0, 40, 0], [20, 55, 5], (150, 3))
    y = np.sin(X[:, 0] / 3) + X[:, 2]
    axes = np.linalg.qr(random.normal(size=(3, 3)))[0]
    kernel = Rotated(Matern([900, 400, 200] if globe else [9, 4, 2], nu), axes, (8, 45) if globe else None)
    model = KernelRidge(1e-3, kernel=kernel, coordinates="lonlat" if globe else None, standardize=True).fit(X, y)
    new = X[:9] + 0.3
    np.testing.assert_allclose(model.predict_gradient(new), slopes_by_differences(model, new), atol=1e-6)
    model.save(tmp_path / "model.zarr")
    np.testing.assert_array_equal(load_model(tmp_path / "model.zarr").predict(new), model.predict(new))


def test_on_the_globe_the_axes_hold_at_the_centre():
    north_east = np.degrees(np.array([1 / np.cos(np.radians(60)), 1]) / EARTH_KM / np.sqrt(2))
    places = np.array([[179.999, 60.0]]) + [[0, 0], north_east, north_east * [-1, 1]]
    values = Rotated(Matern([8, 1], 0.5), 45, center=(179.999, 60))(places, places)
    np.testing.assert_allclose(values[0], np.exp([0, -1 / 8, -1]), rtol=1e-3)
    with pytest.raises(InputError, match="needs a center"):
        KernelRidge(kernel=Rotated(Matern(), 45), coordinates="lonlat").fit(places, [1, 2, 3])


def test_random_features_follow_the_axes():
    random = np.random.default_rng(3)
    X = random.uniform(0, 6, (400, 2))
    y = np.sin(X[:, 0] - X[:, 1])
    kernel = Rotated(RBF([8, 1]), 45)
    exact = KernelRidge(0.1, kernel=kernel).fit(X, y).predict(X)
    rough = KernelRidge(0.1, kernel=kernel, solver="random_features", n_components=2000, random_state=0).fit(X, y)
    assert np.std(rough.predict(X) - exact) < 0.01


@pytest.mark.parametrize("axes", [[1, 2], [[1, np.nan]], "north", [[1, 0], [0]]])
def test_bad_axes_are_refused(axes):
    with pytest.raises(InputError, match="axes must be"):
        Rotated(Matern(), axes)


def test_rotated_kriging_with_known_noise_is_gstools():
    gstools = pytest.importorskip("gstools")
    random = np.random.default_rng(4)
    X, new, known = random.uniform(0, 10, (120, 2)), random.uniform(0, 10, (30, 2)), random.uniform(0.01, 1, 120)
    y = np.sin(X[:, 0] + X[:, 1]) + X[:, 0]
    # GSTools scales a Matérn distance by the root of nu, and not of twice that.
    covariance = gstools.Matern(dim=2, var=3, len_scale=np.array([6, 1.5]) / 2**0.5, angles=np.radians(25), nu=0.9)
    peer = gstools.krige.Universal(covariance, X.T, y, "linear", exact=False, cond_err=known)
    mean, variance = peer(new.T, return_var=True)
    model = KernelRidge(0, kernel=Rotated(Matern([6, 1.5], 0.9), 25), trend="linear", signal_variance=3)
    model.fit(X, y, noise_variance=known)
    np.testing.assert_allclose(model.predict(new), mean, atol=1e-6)
    np.testing.assert_allclose(model.predict_std(new) ** 2, variance, atol=1e-6)


def test_a_nested_kernel_takes_axes():
    X = np.random.default_rng(5).normal(size=(30, 3))
    nested = {"sum": [{"name": "matern", "length_scale": [4, 1]}, "rbf"], "axes": 30, "columns": [2, 0]}
    same = Rotated(Matern([4, 1]) + RBF(1), 30, columns=[2, 0])
    np.testing.assert_allclose(*(KernelRidge(kernel=each).fit(X, X[:, 0]).predict(X) for each in (nested, same)))
