"""Every setting either has its effect, or draws a warning."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

from krr_dask import KernelClassifier, KernelRegressor, KernelRidge, KernelRidgeCV, kernel_matrix, kernels, losses
from krr_dask.errors import BudgetError, InputError, SettingWarning
from tests import user_code
from tests.conftest import houses
from tests.reference import rbf, ridge, smooth_data

X, Y, AT = np.array([[0.0], [1], [2]]), np.array([1.0, 2, 4]), [[0.5]]
B = {"alpha": 0.1, "kernel": "rbf", "gamma": 1}


def idle(model, y=Y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(X, y)
    return sorted(re.match(r"\w+", str(own.message))[0] for own in caught if own.category is SettingWarning)


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (KernelRidge(centers=X[[0, 2]], n_components=2, route="cg", **B), ["centers", "n_components", "route"]),
        (KernelRidge(solver="random_features", centers="rpcholesky", n_components=4, **B), ["centers"]),
        (
            KernelRidge(solver="nystrom", tiles="zarr", block_size=2, max_iter=9, **B),
            ["block_size", "max_iter", "tiles"],
        ),
        (KernelRidge(degree=2, coef0=0, nu=0.5, **B), ["coef0", "degree", "nu"]),
        (KernelRidge(gamma=1), ["gamma"]),
        (KernelRidge(kernel=user_code.on_two_rows, gamma=1, kernel_params={"power": 2}), ["gamma"]),
        (KernelRidge(kernel=kernels.Matern(), nu=0.5), ["nu"]),
        (KernelRidgeCV([1], gamma=1, n_components=2), ["n_components"]),
        (KernelRegressor(quantile=0.9, delta=2, epsilon=1), ["delta", "epsilon", "quantile"]),
        (KernelRegressor(loss=losses.Quantile(0.3), quantile=0.9), ["quantile"]),
        (KernelRegressor(loss="quantile", quantile=0.9, max_iter=200, block_size=2), []),
        (KernelRidge(kernel="poly", gamma=1, degree=2, coef0=2, solver="cg", max_iter=9, tiles="zarr"), []),
        (KernelRidge(solver="nystrom", centers=X, route="cg", max_iter=9, random_state=0, **B), []),
    ],
    ids=range(13),
)
def test_a_setting_without_effect_is_named(model, names):
    assert idle(model) == names


def test_an_idle_setting_leaves_the_answer_and_reaches_a_jobs_notes(space):
    with pytest.warns(SettingWarning, match="dense solver.*'nystrom'"):
        assert KernelRidge(centers=X[[0, 2]], **B).fit(X, Y).predict(AT) == pytest.approx([1.244821], abs=1e-6)
    with pytest.warns(SettingWarning, match="degree=2"):
        kernel_matrix(X, degree=2)
    space.run(model={"quantile": 0.9})
    assert any("quantile has no effect" in note for note in space.metrics["notes"])


@pytest.mark.parametrize(
    ("job", "names"),
    [
        ({"data": {"test_fraction": None, "split": {"time": "sold"}}, "interval": 0.8}, ["data.split", "interval"]),
        ({"data": {"target": "garden"}, "model": {"task": "classification"}, "interval": 0.8}, ["interval"]),
        (
            {"data": {"train": "a.parquet", "delimiter": ";", "encoding": "cp1252"}},
            ["data.delimiter", "data.encoding"],
        ),
        ({"data": {"split": {"time": "sold"}, "delimiter": ",", "encoding": "cp1252"}, "interval": 0.8}, []),
    ],
    ids=range(4),
)
def test_a_job_key_without_effect_is_named(space, job, names):
    houses().to_parquet(space.folder / "a.parquet")
    space.run(**job)
    assert sorted(note.split()[0] for note in space.metrics["notes"] if "no effect" in note) == names


def test_white_noise_in_a_kernel_points_to_alpha_which_gives_the_gaussian_process():
    with pytest.warns(SettingWarning, match="WhiteKernel.*add its level to alpha"):
        KernelRidge(0.1, kernel=RBF(0.7071) + WhiteKernel(0.5)).fit(X, Y)
    peer = GaussianProcessRegressor(RBF(0.7071) + WhiteKernel(0.5), alpha=0.1, optimizer=None).fit(X, Y)
    assert KernelRidge(0.6, kernel=RBF(0.7071)).fit(X, Y).predict(AT) == pytest.approx(peer.predict(AT))


class Skewed(losses.Squared):
    def value(self, f, y):
        return self.curvature(f, y) / 2 * (y - f) ** 2

    def gradient(self, f, y):
        return self.curvature(f, y) * (f - y)

    def curvature(self, f, y):
        return np.where(f < y, 18.0, 2.0)


@dataclass(frozen=True)
class SkewedHuber(losses.Huber):
    value, gradient, curvature = Skewed.value, Skewed.gradient, Skewed.curvature


@pytest.mark.parametrize("loss", [Skewed(), SkewedHuber()], ids=["squared", "huber"])
def test_a_subclass_of_a_loss_is_fitted_by_its_own_mathematics(loss):
    X, y = smooth_data(80, noise=0.5)
    model = KernelRegressor(1, loss=loss, tol=1e-13).fit(X, y)
    np.testing.assert_allclose(-2 * model.dual_coef_, loss.gradient(model.predict(X), y), atol=1e-6)


@pytest.mark.parametrize("parent", [losses.Squared, losses.Hinge, losses.Logistic])
def test_a_subclass_that_changes_only_the_value_is_refused(parent):
    class Counted(parent):
        def value(self, f, y):
            return factor * super().value(f, y)

    factor, labels = 1, [0, 1, 1]
    expected = KernelClassifier(loss=parent(), tol=1e-9).fit(X, labels).decision_function(AT)
    assert KernelClassifier(loss=Counted(), tol=1e-9).fit(X, labels).decision_function(AT) == pytest.approx(expected)
    factor = 3
    with pytest.raises(InputError, match="not the derivative of its value"):
        KernelClassifier(loss=Counted()).fit(X, labels)


@pytest.mark.parametrize("solver", ["dense", "cg", "nystrom"])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_subclass_of_a_kernel_is_fitted_by_its_own_mathematics(solver, standardize):
    X, y = smooth_data(80)
    K = 2 * rbf(*[X / X.std(axis=0) if standardize else X] * 2, 1)
    model = KernelRidge(kernel=user_code.Sharpened(), solver=solver, standardize=standardize, tol=1e-10).fit(X, y)
    np.testing.assert_allclose(model.predict(X), K @ ridge(K, y, 1)[0], atol=1e-7)
    assert model.predict(X[:1] + 100, return_std=True)[1] == pytest.approx([np.sqrt(2)])


@pytest.mark.parametrize("rows", [300, 3100])
def test_the_size_that_a_refusal_names_is_enough_and_a_tenth_less_is_not(rows):
    X, y = smooth_data(rows, 1_500_000 // rows)
    with pytest.raises(BudgetError) as refusal:
        KernelRidge(kernel="rbf", memory_limit="40MB").fit(X, y)
    size = 1e6 * float(re.search(r"needs ([\d.]+) MB", str(refusal.value))[1])
    assert KernelRidge(kernel="rbf", memory_limit=size).fit(X, y).converged_
    with pytest.raises(BudgetError):
        KernelRidge(kernel="rbf", memory_limit=0.9 * size - 1e7).fit(X, y)
