"""Write a small sample of every stored format. Run it once for each new format, and keep the old archives."""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from scipy import sparse

from krr_dask import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    KernelClassifier,
    KernelRidge,
    KernelRidgeCV,
    kernels,
    load_model,
)
from krr_dask._jobs import run
from krr_dask._jobs.batch import run_batch

X = np.arange(60.0).reshape(20, 3) ** 2 % 7
y = X[:, 0] - X[:, 1] ** 2 / 5
MODELS = {
    "cg": KernelRidge(0.1, kernel="matern", solver="cg", standardize=True, fit_intercept=True),
    "sparse": KernelRidge(0.1, kernel="tanimoto"),
    "nystrom": KernelRidge(0.1, kernel="rbf", solver="nystrom", n_components=5, random_state=0),
    "random_features": KernelRidge(0.1, kernel="rbf", solver="random_features", n_components=6, random_state=0),
    "primal": KernelRidge(0.1),
    "tuned": KernelRidgeCV([0.01, 0.1, 1], gammas=[0.01, 0.1]),
    "kriging": KernelRidge(
        0.1, kernel="matern", length_scale=300, coordinates="lonlat", trend="linear", solver="cg", summation="tree"
    ),
    "centred": KernelRidge(0.1, fit_intercept=True),
    "local": KernelRidge(0.1, kernel="rbf", solver="local", cell_size=5, fit_intercept=True, random_state=0),
    "classifier": KernelClassifier(0.1),
}


def later_models(folder, table):
    """For each: the method to call, whether on the raw table, and its answer."""
    raw = table.drop(columns="y").assign(colour=["red"] * 6 + list("abcdefghijklmn"), a=table.a.where(table.a > 0))
    raw.assign(day=pd.date_range("2024-01-01", periods=20, freq="31h")).to_csv(folder / "raw.csv", index=False)
    raw, found = pd.read_csv(folder / "raw.csv"), {}
    banded = KernelRidgeCV(kernel=kernels.Linear(columns=[0]) + kernels.RBF(2), weights_per_target=True)
    on_sphere = KernelRidge(0.1, kernel="matern", length_scale=3000, coordinates="lonlat", trend="linear")
    round_the_globe = np.column_stack([np.arange(-180.0, 180, 18), 10 * X[:, 1], X[:, 2]])
    for label, model, method in (
        ("learned", AutoKernelRegressor("fast", target_transform="log", cv=0.5).fit(raw, y + 9), "predict_interval"),
        ("banded", banded.fit(X, np.column_stack([y, X[:, 0]])), "predict"),
        ("softmax", KernelClassifier(0.1, multi_class="softmax").fit(X, np.arange(20) % 3), "predict_proba"),
        ("empty", AutoKernelRegressor("fast", cv=0.5).fit(raw.assign(b=np.nan), y), "predict"),
        ("stages", AutoKernelRegressor("fast", cv=0.5, solver="local", cell_size=8).fit(raw, y), "predict_interval"),
        ("link", AutoKernelClassifier("fast", solver="local", cell_size=8).fit(X, np.arange(20) % 3), "predict_proba"),
        ("sphere", on_sphere.fit(round_the_globe, y), "predict"),
    ):
        model.save(folder / f"{label}.zarr")
        is_raw = isinstance(model, AutoKernelRegressor)
        found[label] = (method, is_raw, np.asarray(getattr(model, method)(raw if is_raw else X)).tolist())
    return found


def main(archive):
    with tempfile.TemporaryDirectory() as name:
        folder, expected = Path(name), {}
        for label, model in MODELS.items():
            model.fit(
                sparse.csr_matrix(X) if label == "sparse" else X,
                np.where(y > 0, "a", "b") if label == "classifier" else y,
            )
            model.save(folder / f"{label}.zarr")
            expected[label] = np.asarray(
                model.predict_proba(X) if label == "classifier" else model.predict(X, return_std=True)
            ).tolist()
        KernelRidge(kernel="rbf", gamma=0.1, tile_dir=folder / "tiles", block_size=10).fit(X, y)
        table = pd.DataFrame(X, columns=list("abc")).assign(colour=["red", "blue"] * 10, y=y)
        table.to_csv(folder / "table.csv", index=False)
        for output in ("finished", "interrupted"):
            data = {"train": "table.csv", "target": "y", "test_fraction": 0.2}
            (folder / f"{output}.yaml").write_text(
                json.dumps({"data": data, "model": {"alpha": 0.1, "gamma": 0.1}, "output": output})
            )
        run_batch([folder / "finished.yaml"], [], False)
        with mock.patch.object(run, "save_model", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
            run_batch([folder / "interrupted.yaml"], [], False)
        for page in ("job.yaml", "report.html"):  # they hold this folder's path
            (folder / "finished" / page).unlink()
        expected["job"] = load_model(folder / "finished/model.zarr").predict(table).tolist()
        stored = {"X": X.tolist(), "y": y.tolist(), "answers": expected, "calls": later_models(folder, table)}
        (folder / "expected.json").write_text(json.dumps(stored))
        shutil.make_archive(archive.removesuffix(".zip"), "zip", folder)


if __name__ == "__main__":
    main(sys.argv[1])
