"""Kernels on some columns, periodic ones, their sums and products, and their parameters."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse
from sklearn.base import clone
from sklearn.gaussian_process.kernels import ExpSineSquared
from sklearn.gaussian_process.kernels import Matern as Reference
from sklearn.model_selection import GridSearchCV

from krr_dask import KernelRidge, kernel_matrix, kernels, load_model
from krr_dask._model.parts import FeatureGram
from krr_dask._tiles.fused import FusedTile
from krr_dask.errors import InputError, SettingWarning
from krr_dask.kernels import RBF, Laplacian, Linear, Matern, Periodic, Scaled
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests import user_code
from tests.conftest import houses
from tests.reference import EXACT_MODELS, every_row_solvers, rbf, ridge, smooth_data

X, Y = smooth_data(150)
FRAME = pd.DataFrame(X, columns=list("abcd"))
STATIONARY = 2 * Matern([1, 2], 0.5, columns=[2, 0]) + Periodic(3, 0.8, columns=[1]) * RBF(2.0)


def stationary(X):
    return 2 * Reference([1, 2], nu=0.5)(X[:, [2, 0]]) + ExpSineSquared(0.8, 3)(X[:, 1:2]) * rbf(X, X, 1 / 8)


def test_periodic_is_a_product_over_features_and_keeps_its_digits_far_from_zero():
    hours = np.round(X[:, :2] * 64) / 8
    expected = ExpSineSquared(0.5, 24)(hours[:, :1]) * ExpSineSquared(2, 7)(hours[:, 1:])
    np.testing.assert_allclose(Periodic([24, 7], [0.5, 2])(hours, hours + 168e10), expected, atol=1e-13)


def test_a_composition_stays_on_the_fused_loops_in_float32():
    bound = bind(STATIONARY, Space(4))
    tile = bound.tile(X, X, np.float32)
    assert isinstance(tile, FusedTile) and bound.traits.fast_in_float32
    assert 1e-9 < np.abs(tile.product(np.eye(150)[:, :9]) - stationary(X)[:, :9]).max() < 1e-5


@pytest.mark.parametrize("solver", EXACT_MODELS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_every_solver_fits_a_composition(solver, form):
    K = stationary(X) + X[:, 3:] @ X[:, 3:].T
    model = KernelRidge(0.1, kernel=STATIONARY + Linear(columns=[-1]), **every_row_solvers(X)[solver])
    np.testing.assert_allclose(model.fit(form(X), Y).predict(form(X)), K @ ridge(K, Y, 0.1)[0], atol=1e-7)


def test_standardising_reaches_each_term_but_not_a_period():
    raw = X * [10, 5, 1, 3] + 50
    unit = (raw - raw.mean(axis=0)) / raw.std(axis=0)
    K = rbf(unit[:, 2:3], unit[:, 2:3], 0.5) + ExpSineSquared(1, 7)(raw[:, 1:2]) + unit[:, :1] @ unit[:, :1].T
    kernel = RBF(columns=[2]) + Periodic(7, columns=[1]) + Linear(columns=[0])
    model = KernelRidge(kernel=kernel, standardize=True).fit(raw, Y)
    np.testing.assert_allclose(model.predict(raw), K @ ridge(K, Y, 1)[0], atol=1e-9)


def test_random_features_approach_a_composition(tmp_path):
    model = KernelRidge(kernel=STATIONARY, solver="random_features", n_components=2000, random_state=0).fit(X, Y)
    features = model._model.required(FeatureGram).amplitude * model._model.basis.tile(X).matrix()
    assert np.sqrt(np.mean((features @ features.T - stationary(X)) ** 2)) < 3 / np.sqrt(1000)
    np.testing.assert_allclose((features**2).sum(axis=1), 3)
    with pytest.raises(InputError, match="no spectrum"):
        model.set_params(kernel=STATIONARY + Linear()).fit(X, Y)


def test_a_sum_of_feature_maps_can_take_the_primal():
    kernel = 3 * Linear(columns=[0, 1]) + kernels.FeatureMap(user_code.squares, columns=[2])
    K = 3 * X[:, :2] @ X[:, :2].T + np.outer(X[:, 2], X[:, 2]) + np.outer(X[:, 2], X[:, 2]) ** 2
    np.testing.assert_allclose(KernelRidge(kernel=kernel, solver="primal").fit(X, Y).predict(X), K @ ridge(K, Y, 1)[0])


@pytest.mark.parametrize("name", sorted(set(kernels.__all__) - {"Kernel"}))
def test_every_kernel_takes_columns_by_name_and_is_saved(name, tmp_path):
    given = {"Sum": (RBF(), Linear()), "Product": (RBF(), Linear()), "Scaled": (user_code.Cauchy(),)}
    given["Rotated"] = (RBF([1, 3]), 20)
    given["Warped"] = (RBF(), [[0, 1, 3]] * 2, [[0, 2, 3], [1, 0, 4]])
    arguments, frame = (given | {"FeatureMap": (user_code.squares,)}).get(name, ()), FRAME.abs()
    kind, own = getattr(kernels, name), frame[["d", "b"]].to_numpy()
    kernel, K = kind(*arguments, columns=["d", "b"]), kind(*arguments)(own, own)
    np.testing.assert_allclose(kernel_matrix(frame, kernel=kernel).compute(), K, atol=1e-13)
    KernelRidge(1000, kernel=kernel).fit(frame, Y).save(tmp_path / "m.zarr")
    found = load_model(tmp_path / "m.zarr", trust=True).predict(frame)
    np.testing.assert_allclose(found, K @ ridge(K, Y, 1000)[0], atol=1e-10)


def test_inner_names_count_within_the_outer_columns():
    kernel = Scaled(RBF(columns=["c"]) + Laplacian(columns=[0]), columns=["d", "c"])
    expected = rbf(X[:, 2:3], X[:, 2:3], 0.5) + np.exp(-np.abs(X[:, 3:] - X[:, 3]))
    np.testing.assert_allclose(kernel_matrix(FRAME, kernel=kernel).compute(), expected, atol=1e-13)


@pytest.mark.parametrize(
    ("kernel", "data", "message"),
    [
        (RBF(columns=["a"]), X, "X has no column names"),
        (RBF(columns=["aa"]), FRAME, "Did you mean 'a'"),
        (RBF(columns=[4]), X, "column 4, but it is given 4"),
        (RBF(columns=["a", 0]), FRAME, "one feature twice"),
        (RBF([1, 2, 3], columns=[0, 1]), X, "3 values for 2 features"),
        (Scaled(RBF(columns="a"), columns="b"), FRAME, "leaves out"),
        ({"sum": [{"name": "matern", "gamma": 1}]}, X, "matern takes no gamma"),
        ({"name": "periodic"}, X, "needs its period"),
        ({"name": "rbf", "sum": []}, X, "exactly one of"),
        ({"product": ["rfb"]}, X, "Did you mean 'rbf'"),
        ({"name": "rbf", "weight": "2"}, X, "must be a number"),
    ],
)
def test_a_kernel_that_does_not_fit_the_data_is_refused(kernel, data, message):
    with pytest.raises(InputError, match=message):
        KernelRidge(kernel=kernel).fit(data, Y)


def test_parameters_are_searched_like_an_estimators():
    kernel = RBF(50.0) + 0.1 * Linear()
    grid = {"kernel__left__length_scale": [0.01, 1.5, 50], "kernel__right__factor": [0.5]}
    search = GridSearchCV(KernelRidge(0.1, kernel=kernel), grid, cv=3).fit(X, np.sin(2 * X[:, 0]))
    assert search.best_estimator_.kernel == RBF(1.5) + 0.5 * Linear()
    assert kernel == RBF(50.0) + 0.1 * Linear()
    assert clone(KernelRidge(kernel=user_code.Cauchy(2.0))).get_params()["kernel__width"] == 2


def test_set_params_checks_and_spares_twins_and_fitted_models():
    one = RBF()
    model = KernelRidge(kernel=one + one).fit(X, Y)
    before = model.predict(X, return_std=True)
    assert model.set_params(kernel__left__length_scale=3).kernel == RBF(3) + RBF()
    np.testing.assert_array_equal(model._model.kernel.tile(X, X).matrix(), (one + one)(X, X))
    np.testing.assert_array_equal(model.predict(X, return_std=True), before)
    for bad, message in (({"length_scale": -1}, "positive"), ({"length": 1}, "Did you mean 'length_scale'")):
        with pytest.raises(InputError, match=message):
            one.set_params(**bad)
    assert repr(one.set_params(columns="a")) == "RBF(length_scale=1.0, columns=('a',))"


def test_a_job_composes_kernels_over_named_columns(space):
    week = {"name": "periodic", "period": 7, "columns": "sold"}
    terms = [{"name": "matern", "nu": 0.5, "columns": ["Rooms", "district"]}, {"name": "linear", "columns": ["area"]}]
    kernel = {"sum": [*terms, {"product": [week, {"name": "rbf", "columns": ["garden"]}], "weight": 0.5}]}
    space.run(data={"test_fraction": None}, model={"kernel": kernel, "gamma": None})
    frame = houses()
    area, rooms, garden = (
        ((own := frame[[name]].to_numpy(float)) - own.mean()) / own.std() for name in ("area", "rooms", "garden")
    )
    days = (frame[["sold"]] - pd.Timestamp(0)).to_numpy() / np.timedelta64(1, "D")
    K = Reference(2, nu=0.5)(np.hstack([rooms, pd.get_dummies(frame["district"])])) + area @ area.T
    K += 0.5 * ExpSineSquared(1, 7)(days) * rbf(garden, garden, 1)
    c, b = ridge(K, frame["price"].to_numpy(), 0.01, intercept=True)
    np.testing.assert_allclose(load_model(space.out / "model.zarr").predict(frame), K @ c + b, rtol=1e-8)
    assert "Already finished" in space.command("run", space.out / "job.yaml")
    assert "Did you mean 'area'" in space.run(
        "--force", model={"kernel": {"name": "rbf", "columns": "aera"}, "gamma": None}, status=2
    )


def test_a_model_that_version_0_1_fitted_past_an_override_predicts_as_it_did(tmp_path):
    model, file = KernelRidge(kernel=RBF()).fit(X, Y), tmp_path / "m.zarr/zarr.json"
    model.save(tmp_path / "m.zarr")
    group = json.loads(file.read_text())
    del group["attributes"]["krr_dask"]["checksum"]
    group["attributes"]["krr_dask"]["written_by"] = "0.1.0"
    file.write_text(json.dumps(group).replace("krr_dask.kernels:RBF", "tests.user_code:Sharpened"))
    with pytest.warns(SettingWarning, match="Fit it again"):
        np.testing.assert_allclose(load_model(tmp_path / "m.zarr", trust=True).predict(X), model.predict(X))


def test_names_count_in_a_kernels_scales_in_xarray_and_after_loading(tmp_path):
    scales = pd.Series({"c": 9, "a": 0.5, "d": 1, "b": 2})
    expected = KernelRidge(kernel=RBF([0.5, 2, 9, 1]) + Linear(columns=[0])).fit(X, Y).predict(X)
    model = KernelRidge(kernel=RBF(scales) + Linear(columns=["a"]))
    grid = xr.DataArray(X, {"feature": list("abcd")}, ("row", "feature"))
    for data in (grid, FRAME):
        np.testing.assert_allclose(model.fit(data, Y).predict(data), expected)
    with pytest.raises(InputError, match="'d', which X lacks"):
        KernelRidge(kernel=RBF(scales)).fit(FRAME.rename(columns={"d": "e"}), Y)
    first = KernelRidge(kernel=RBF(columns=["a"])).fit(FRAME, Y)
    first.save(tmp_path / "first")
    load_model(tmp_path / "first").save(tmp_path / "again")
    backwards = FRAME[list("dcba")]
    again = clone(load_model(tmp_path / "again")).fit(backwards, Y)
    np.testing.assert_allclose(again.predict(backwards), first.predict(FRAME))


def test_a_subclass_may_have_a_columns_field_of_its_own():
    @dataclass(frozen=True)
    class Sliced(kernels.Polynomial):
        columns: tuple = (1, 3)

        def __call__(self, X, Z):
            return super().__call__(X[:, self.columns], Z[:, self.columns])

    K = (X[:, [1, 3]] @ X[:, [1, 3]].T + 1) ** 3
    np.testing.assert_allclose(KernelRidge(kernel=Sliced()).fit(X, Y).predict(X), K @ ridge(K, Y, 1)[0], atol=1e-9)
