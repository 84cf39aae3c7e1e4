"""Exported models give in onnxruntime what they give here."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

from krr_dask import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    KernelClassifier,
    KernelRegressor,
    KernelRidge,
    KernelRidgeCV,
    kernels,
    load_model,
    losses,
)
from krr_dask._export import file
from krr_dask._export import kernels as traced_kernels
from krr_dask.errors import ApproximationWarning, InputError
from tests.conftest import houses

pytestmark = pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning", "ignore::krr_dask.errors.DataWarning")
RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.random((300, 3)), np.vstack([1.2 * RANDOM.random((40, 3)), np.zeros(3)])
Y = np.sin(4 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.05 * RANDOM.normal(size=300)


def run(path, inputs):
    onnx.checker.check_model(path, full_check=True)
    assert [operators.domain for operators in onnx.load(path).opset_import] == [""]
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def exported(model, folder, inputs, **options):
    model.to_onnx(folder / "model.onnx", **options)
    return run(folder / "model.onnx", inputs)


def columns(frame):
    inputs = {}
    for name, values in frame.items():
        if values.dtype.kind == "M":
            inputs[name] = values.to_numpy("datetime64[s]").astype(np.int64)
        else:
            inputs[name] = values.to_numpy(float) if values.dtype.kind in "biuf" else values.fillna("").to_numpy(object)
    return inputs


def assert_close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-7 * expected.std())


BENT = kernels.Warped(kernels.RBF(), [[0, 0.5, 1], [0.3], [0, 1]], [[1, 3, 3.5], [2], [0, 1]], [[1, 0], [0, 1], [1, 1]])
KERNELS = [
    *("rbf", "laplacian", "matern", "linear", "poly", "cosine", "tanimoto", "chi2", "sigmoid", "additive_chi2"),
    kernels.Matern([0.5, 1, 2], nu=0.5) + 0.1 * kernels.Nugget(),
    kernels.Matern(nu=2.5, columns=[0, 2]) * kernels.Periodic(0.7, columns=[1]) + 2 * kernels.Linear(columns=[1]),
    BENT,
    kernels.Matern(0.5, nu=0.3) + kernels.Rotated(kernels.Matern([2, 0.4], nu=1.9), 30, columns=[2, 0]),
    kernels.Rotated(kernels.RBF([90, 30, 1]), np.eye(3)[[1, 0, 2]], center=(0.5, 0.5)),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: str(kernel)[:20])
def test_every_kernel(kernel, tmp_path):
    model = KernelRidge(0.1, kernel=kernel, solver="dense", standardize="chi2" not in str(kernel)).fit(X, Y)
    rows = np.vstack([NEW, X[:5]])
    assert_close(exported(model, tmp_path, {"X": rows})["prediction"], model.predict(rows))


SOLVERS = [
    {"solver": "cg", "trend": "quadratic"},
    {"solver": "nystrom", "n_components": 40, "trend": [1]},
    {"solver": "random_features", "n_components": 60, "standardize": True},
    {"solver": "primal", "kernel": "linear", "standardize": True},
    {"solver": "primal", "kernel": kernels.Linear(columns=[0]) + 3 * kernels.Linear(columns=[1, 2])},
    {"solver": "local", "cell_size": 20, "trend": "linear"},
    {"solver": "local", "cell_size": 70, "kernel": kernels.RBF(0.5) * (2 * kernels.Laplacian()) + kernels.Linear()},
    {
        "solver": "local",
        "cell_size": 40,
        "kernel": kernels.Rotated(kernels.Matern([1, 0.4], nu=0.8), 60, columns=[0, 1]),
    },
    {"solver": "local", "cell_size": 1000, "target_transform": "log1p"},
]


@pytest.mark.parametrize("settings", SOLVERS, ids=lambda settings: settings["solver"])
def test_every_solver_with_two_targets(settings, tmp_path):
    model = KernelRidge(**{"alpha": 0.01, "kernel": "rbf", "fit_intercept": True, "random_state": 0} | settings)
    model.fit(X, np.column_stack([Y + 2, X[:, 0]]))
    assert_close(exported(model, tmp_path, {"X": NEW})["prediction"], model.predict(NEW))
    assert run(tmp_path / "model.onnx", {"X": NEW[:0]})["prediction"].shape == (0, 2)


@pytest.mark.parametrize("west, east", [(170, 190), (-180, 180)])
def test_the_globe_with_a_trend(west, east, tmp_path):
    places, new = (rows * [east - west, 70, 1] + [west, -30, 0] for rows in (X, NEW))
    model = KernelRidge(0.01, kernel="matern", length_scale=[3000, 3000, 1], coordinates="lonlat", trend="linear")
    model.fit(places, Y)
    found = exported(model, tmp_path, {"X": np.vstack([new, [0, 95, 0]])})["prediction"]
    assert_close(found[:-1], model.predict(new))
    assert np.isnan(found[-1])


def test_other_forms_of_model(tmp_path):
    far = KernelRidge(0.01, kernel="matern", nu=0.5).fit(X + 1.7e9, Y)
    assert_close(exported(far, tmp_path, {"X": NEW + 1.7e9})["prediction"], far.predict(NEW + 1.7e9))
    counts = KernelRegressor(0.1, loss="poisson").fit(X, np.round(3 * X[:, 0]))
    assert_close(exported(counts, tmp_path, {"X": NEW})["prediction"], counts.predict(NEW))
    given = KernelRidge(0.1, kernel="precomputed").fit(X @ X.T, Y)
    assert_close(exported(given, tmp_path, {"X": NEW @ X.T})["prediction"], given.predict(NEW @ X.T))
    banded = KernelRidgeCV(kernel=kernels.RBF(columns=[0]) + kernels.Linear(columns=[1]), weights_per_target=True)
    banded.fit(X[:80], np.column_stack([Y, X[:, 1]])[:80])
    assert_close(exported(banded, tmp_path, {"X": NEW})["prediction"], banded.predict(NEW))
    frame = pd.DataFrame(X, columns=["a", "b c", "é"])
    named = KernelRidge(0.1, kernel="rbf").fit(frame, Y)
    assert_close(exported(named, tmp_path, columns(frame))["prediction"], named.predict(frame))


@pytest.mark.parametrize(
    "labels, settings",
    [
        (Y > 0.5, {}),
        (np.array(["low", "mid", "top"])[np.digitize(Y, [0, 0.8])], {}),
        (np.digitize(Y, [0, 0.8]) * 5, {"multi_class": "softmax"}),
        (np.digitize(Y, [0, 0.8]) + 1.0, {"loss": "squared_hinge"}),
    ],
)
def test_classes(labels, settings, tmp_path):
    model = KernelClassifier(0.01, **settings).fit(X, labels)
    found = exported(model, tmp_path, {"X": NEW})
    assert found.pop("prediction").tolist() == model.predict(NEW).tolist()
    if "loss" not in settings:
        assert_close(found.pop("probabilities"), model.predict_proba(NEW))
    assert not found


def untidy(rows, seed):
    frame = houses(rows, seed)
    frame.loc[::9, "area"] = np.nan
    frame.loc[::11, "district"] = None
    frame.loc[::13, "sold"] = pd.NaT
    frame["sold"] += pd.to_timedelta(np.arange(rows) * 4111 % 86400, "s")
    frame["street"] = [f"s{number}" for number in np.random.default_rng(seed).geometric(0.2, rows)]
    return frame.drop(columns="price"), frame["price"]


@pytest.mark.parametrize("settings", [{}, {"solver": "local", "cell_size": 40, "target_transform": "log"}], ids=str)
def test_a_raw_table_with_its_intervals(settings, tmp_path):
    model = AutoKernelRegressor("fast", **settings).fit(*untidy(400, 0))
    new, _ = untidy(60, 1)
    new.loc[1, ["district", "street"]] = "unheard of"
    found = exported(model, tmp_path, columns(new), level=0.8)
    expected = model.predict(new), *model.predict_interval(new, 0.8)
    for name, values in zip(["prediction", "lower", "upper"], expected, strict=True):
        assert_close(found[name], values)


def test_stages_with_a_global_part_and_a_link(tmp_path):
    rows = RANDOM.random((3200, 3))
    labels = np.digitize(
        np.sin(3 * rows[:, 0]) + (rows[:, 1] * 9 % 1 > 0.5) + 0.3 * RANDOM.normal(size=3200), [0.7, 1.4]
    )
    model = AutoKernelClassifier("fast", solver="local", cell_size=30, n_components=40).fit(rows, labels)
    assert model.stages_ > 1
    assert_close(exported(model, tmp_path, {"X": NEW})["probabilities"], model.predict_proba(NEW))
    assert_close(
        np.vstack([model.predict_proba(row[None]) for row in NEW]), model.predict_proba(np.tile(NEW, (8, 1)))[:41]
    )


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"trend": ["area"]},
        {"solver": "nystrom", "n_components": 30},
        {"kernel": "linear", "gamma": None},
        {"loss": "huber"},
    ],
    ids=str,
)
def test_the_command_gives_a_jobs_intervals(model, space):
    space.run(model=model)
    new = houses(30, 1).drop(columns="price")
    new.to_csv(space.folder / "new.csv", index=False)
    space.command("predict", space.out / "model.zarr", space.folder / "new.csv", "-o", space.folder / "p.parquet")
    assert "differ from the model's" in space.command("export", space.out / "model.zarr", "-o", space.folder / "m.onnx")
    found = run(space.folder / "m.onnx", columns(new))
    for name, values in pd.read_parquet(space.folder / "p.parquet").items():
        assert_close(found.pop(name), values.to_numpy())
    assert not found
    properties = {entry.key: json.loads(entry.value) for entry in onnx.load(space.folder / "m.onnx").metadata_props}
    assert properties == {"format": 1, "targets": ["price"], "level": 0.9}
    new.loc[0, "area"], new.loc[1, "district"], new.loc[2, "rooms"] = np.nan, None, 1
    assert np.isnan(run(space.folder / "m.onnx", columns(new))["lower"][:3]).tolist() == [True, True, False]


def test_intervals_from_neighbours_get_one_width_and_a_warning(space):
    frame = pd.DataFrame(RANDOM.random((2700, 2)), columns=["a", "b"])
    frame.assign(price=np.sin(5 * frame.a) + 0.1 * RANDOM.normal(size=2700)).to_csv(
        space.folder / "houses.csv", index=False
    )
    space.run(model={"gamma": 1.0})
    with pytest.warns(ApproximationWarning, match="one width"):
        found = exported(load_model(space.out / "model.zarr"), space.folder, columns(frame[:9]))
    assert_close(found["upper"], found["prediction"] + space.metrics["interval"]["margin"])


class Rounded(losses.Squared):
    def prediction(self, f):
        return np.round(f)


def test_refusals_name_the_reason_and_keep_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    path.write_text("old")
    plain = KernelRidge(0.1, kernel="rbf").fit(X, Y)
    for model, options, reason in [
        (KernelRidge(kernel=kernels.RBF() + kernels.FeatureMap(np.square)).fit(X, Y), {}, "Python code"),
        (KernelRegressor(loss=Rounded()).fit(X, Y), {}, "prediction method of Rounded"),
        (KernelRidge().fit(pd.DataFrame(X, columns=["a", "b", "lower"]), Y), {}, "Rename that column"),
        (plain, {"level": 0.9}, "no intervals"),
    ]:
        with pytest.raises(InputError, match=reason):
            model.to_onnx(path, **options)
    with monkeypatch.context() as patch:
        patch.setattr(file, "_MOST_BYTES", 300 * 4 * 8 - 1)
        with pytest.raises(InputError, match="files end at"):
            plain.to_onnx(path)
    monkeypatch.setattr(traced_kernels._Distance, "embedded", lambda self, rows: rows)
    with pytest.raises(InputError, match="No file was written"):
        plain.to_onnx(path)
    assert path.read_text() == "old"


def test_a_missing_extra_is_named(tmp_path):
    code = "import sys; sys.modules['onnx'] = None; import krr_dask as k; k.KernelRidge().fit([[1]], [1]).to_onnx('m')"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "krr-dask[onnx]" in result.stderr
