"""Joint draws by their moments, and means over groups, against the covariance that neither of them forms."""

import dask.array as da
import numpy as np
import pytest

from krr_dask import KernelRidge
from krr_dask._model.posterior import averages
from krr_dask.errors import BudgetError, InputError
from krr_dask.kernels import RBF, Laplacian, Linear, Matern, Nugget, Periodic, Polynomial, Rotated

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0, 10, (150, 2))
Y = 3 * np.sin(X[:, 0]) + X[:, 1] + 0.2 * RANDOM.normal(size=150)
WEIGHTS = np.append(RANDOM.uniform(0.5, 2, 145), np.zeros(5))
#: At a training row, close together, among the rows, and far outside where the trend is unsure.
NEW = np.array([X[0], [5, 5], [5.1, 5], [5.5, 5.4], [2, 8], [11, 4], [25, -10], [25, 20]])
SOLVERS = {
    "dense": {"solver": "dense"},
    "cg": {"solver": "cg"},
    "tree": {"solver": "cg", "summation": "tree"},
    "nystrom": {"solver": "nystrom", "n_components": 40, "random_state": 0},
    "random_features": {"solver": "random_features", "n_components": 60, "random_state": 0},
    "local": {"solver": "local", "cell_size": 50, "random_state": 0},
}
DRAWS = 1500


def fitted(y=Y, alpha=0.02, **settings):
    defaults = {"kernel": Matern(2.0), "trend": "linear"}
    return KernelRidge(alpha, **defaults | settings).fit(X, y, WEIGHTS)


def assert_moments(draws, mean, covariance):
    """Check every contrast of the rows at once, by whitening: the result must be standard normal."""
    count = draws.shape[1]
    values, vectors = np.linalg.eigh(covariance)
    kept = values > 1e-9 * values.max()
    whitened = (vectors[:, kept] / np.sqrt(values[kept])).T @ (draws - mean[:, None])
    assert np.abs(whitened.mean(axis=1)).max() < 4 / np.sqrt(count)
    np.testing.assert_allclose(whitened @ whitened.T / count, np.eye(kept.sum()), atol=4 * np.sqrt(2 / count))


@pytest.mark.parametrize("name", SOLVERS)
def test_draws_on_every_solver(name):
    model = fitted(**SOLVERS[name])
    count = 400 if name == "tree" else DRAWS
    assert_moments(model.sample_y(NEW, count), model.predict(NEW), model.predict_cov(NEW))


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": RBF(2.0), "alpha": 1e-7},
        {"kernel": Laplacian(3.0), "standardize": True},
        {"kernel": Rotated(Matern([5, 1], 0.3), 30), "trend": None},
        {"kernel": 3 * Periodic(4, columns=[0]) * RBF(9.0) + 0.1 * Linear() + 0.01 * Nugget(), "trend": None},
        {"kernel": Matern(300.0, 2.5), "coordinates": "lonlat"},
        {"kernel": Polynomial(0.1, 3), "trend": None},
        {"kernel": "linear", "trend": None, "fit_intercept": True},
    ],
    ids=["smooth", "laplacian", "rotated", "composed", "globe", "polynomial", "primal"],
)
def test_draws_with_every_kind_of_kernel(settings):
    model = fitted(**settings)
    assert_moments(model.sample_y(NEW, DRAWS), model.predict(NEW), model.predict_cov(NEW))


@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_each_target_has_its_own_draws_in_its_own_units(solver):
    y = np.column_stack([Y, 0.1 * Y**2])
    plain = fitted(y, [0.02, 1.0], solver=solver)
    draws = np.log(fitted(np.exp(y), [0.02, 1.0], solver=solver, target_transform="log").sample_y(NEW[:6], 800))
    covariances = plain.predict_cov(NEW[:6])
    apart = np.block([[covariances[:, :, 0], np.zeros((6, 6))], [np.zeros((6, 6)), covariances[:, :, 1]]])
    assert_moments(np.vstack(draws.swapaxes(0, 1)), plain.predict(NEW[:6]).T.ravel(), apart)


@pytest.mark.parametrize("name", ["dense", "cg", "local"])
def test_a_draw_is_one_function_wherever_it_is_asked(name):
    model = fitted(**SOLVERS[name])
    whole = model.sample_y(NEW, 3, random_state=7)
    np.testing.assert_allclose(model.sample_y(NEW[4:1:-1], 3, random_state=7), whole[4:1:-1], atol=1e-7)
    lazy = model.sample_y(da.from_array(NEW, (3, 2)), 3, random_state=7)
    np.testing.assert_allclose(lazy.compute(), whole, atol=1e-7)
    assert np.abs(model.sample_y(NEW, 3, random_state=8) - whole).min() > 1e-6
    assert model.sample_y(NEW).shape == (8, 1)


PLACES = RANDOM.uniform(-2, 12, (200, 2))
LABELS = np.array(["west", "east", "one"])[np.where(np.arange(200) == 7, 2, PLACES[:, 0] > 4)]
MEANS = np.array([(label == LABELS) / np.sum(label == LABELS) for label in ("east", "one", "west")])


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("transform", [None, "log"])
def test_averages_on_every_solver(name, transform):
    y = np.column_stack([np.exp(Y / 9), 20 + Y])
    model = fitted(y, [0.02, 0.5], **SOLVERS[name], target_transform=transform)
    means, deviations = model.predict_average(PLACES, LABELS)
    np.testing.assert_allclose(means, MEANS @ model.predict(PLACES), rtol=1e-9)
    variances = np.einsum("gi,ijt,gj->gt", MEANS, model.predict_cov(PLACES), MEANS)
    np.testing.assert_allclose(deviations, np.sqrt(variances), rtol=1e-5)


@pytest.mark.parametrize("by_tree", [False, True])
def test_averages_are_the_textbooks_block_kriging(by_tree, monkeypatch):
    if by_tree:
        monkeypatch.setattr(averages, "_TREE_ROWS", 10)
        monkeypatch.setattr(averages, "_TASK_ROWS", 50)
    model = KernelRidge(0.02, kernel=Matern(2.0), trend="linear", solver="cg", signal_variance=4.0)
    means, deviations = model.fit(PLACES, np.sin(PLACES[:, 0])).predict_average(PLACES + 0.1, LABELS)
    covariance, terms = 4 * Matern(2.0), np.column_stack([np.ones(200), PLACES])
    system = np.block([[covariance(PLACES, PLACES) + 0.08 * np.eye(200), terms], [terms.T, np.zeros((3, 3))]])
    right = np.vstack([covariance(PLACES, PLACES + 0.1), (terms + [0, 0.1, 0.1]).T]) @ MEANS.T
    weights = np.linalg.solve(system, right)
    np.testing.assert_allclose(means, np.sin(PLACES[:, 0]) @ weights[:200], atol=1e-5)
    variances = np.diag(MEANS @ covariance(PLACES, PLACES) @ MEANS.T) - np.sum(weights * right, axis=0)
    np.testing.assert_allclose(deviations, np.sqrt(variances), rtol=1e-5)


def test_bad_requests_are_refused():
    model = fitted(memory_limit="200MB")
    with pytest.raises(InputError, match="n_samples"):
        model.sample_y(NEW, 0)
    with pytest.raises(BudgetError, match="draw fewer"):
        model.sample_y(PLACES, 10**6)
    with pytest.raises(InputError, match="one label for each"):
        model.predict_average(PLACES, LABELS[:5])
    assert not hasattr(KernelRidge(kernel="precomputed"), "sample_y")
