"""Write pickled estimators of every kind, with their answers. Run it with the release that is to be kept."""

import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import krr_dask
from krr_dask import kernels, losses

random = np.random.default_rng(0)
X = np.round(random.normal(size=(80, 3)), 2)
y = np.round(np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.1 * random.normal(size=80), 2)
TARGETS = {
    "number": y,
    "two": np.column_stack([y, X[:, 0]]),
    "positive": np.exp(y),
    "binary": np.where(y > 0, "a", "b"),
    "classes": np.digitize(y, [-0.4, 0.4]),
}
TABLE = pd.DataFrame(X, columns=list("abc")).assign(
    a=np.where(X[:, 0] > -1, X[:, 0], np.nan),
    colour=random.choice(["red", "green", "blue"], 80),
    day=pd.date_range("2024-01-01", periods=80, freq="31h").astype(str),
)
INPUTS = {"array": X, "sparse": sparse.csr_matrix(np.abs(X)), "gram": X @ X.T, "table": TABLE}
RBF = {"alpha": 0.1, "kernel": "rbf", "gamma": 0.3, "random_state": 0}
NYSTROM = RBF | {"solver": "nystrom", "n_components": 12, "fit_intercept": True}
KRIGING = {"alpha": 0.1, "kernel": "matern", "length_scale": 300, "coordinates": "lonlat", "trend": "linear"}
COMPOSED = 2 * kernels.Matern(1.5, columns=[0, 1]) * kernels.Periodic(columns=[2]) + kernels.Linear()
BANDS = kernels.Linear(columns=[0]) + kernels.RBF(2)
STAGES = {"effort": "fast", "solver": "local", "cell_size": 20}
ERROR_BARS = ["predict", "predict_std", "predict_interval", "predict_gradient"]
#: The estimator, its parameters, its input and targets, and the methods whose answers are kept.
CASES = {
    "dense": ("KernelRidge", RBF | {"standardize": True}, "array", "two", ERROR_BARS),
    "cg": ("KernelRidge", RBF | {"solver": "cg", "tol": 1e-10}, "array", "number", ERROR_BARS),
    "nystrom": ("KernelRidge", NYSTROM | {"route": "gram"}, "array", "number", ERROR_BARS),
    "nystrom-cg": ("KernelRidge", NYSTROM | {"route": "cg"}, "array", "number", ERROR_BARS),
    "nystrom-tiled": ("KernelRidge", NYSTROM | {"route": "tiled"}, "array", "number", ["predict"]),
    "fourier": ("KernelRidge", NYSTROM | {"solver": "random_features"}, "array", "number", ERROR_BARS),
    "primal": ("KernelRidge", {"alpha": 0.1, "fit_intercept": True}, "array", "number", ERROR_BARS),
    "local": ("KernelRidge", RBF | {"solver": "local", "cell_size": 20}, "array", "number", ERROR_BARS[:3]),
    "stages": ("AutoKernelClassifier", STAGES, "table", "binary", ["predict_proba"]),
    "polynomial": ("KernelRidge", {"alpha": 0.1, "kernel": "poly", "degree": 2}, "array", "number", ["predict"]),
    "sparse": ("KernelRidge", {"alpha": 0.1, "kernel": "tanimoto"}, "sparse", "number", ["predict"]),
    "precomputed": ("KernelRidge", {"alpha": 0.1, "kernel": "precomputed"}, "gram", "number", ["predict"]),
    "composed": ("KernelRidge", {"alpha": 0.1, "kernel": COMPOSED}, "array", "number", ERROR_BARS),
    "kriging": ("KernelRidge", KRIGING | {"solver": "cg", "summation": "tree"}, "array", "number", ERROR_BARS[:3]),
    "tuned": ("KernelRidgeCV", {"length_scale": "per_feature", "kernel": "matern"}, "array", "number", ERROR_BARS),
    "banded": ("KernelRidgeCV", {"kernel": BANDS, "weights_per_target": True}, "array", "two", ["predict"]),
    "huber": ("KernelRegressor", RBF | {"loss": losses.Huber(0.3)}, "array", "number", ["predict"]),
    "poisson": ("KernelRegressorCV", {"loss": "poisson", "cv": 2}, "array", "positive", ["predict"]),
    "hinge": ("KernelClassifier", RBF | {"loss": "hinge"}, "array", "binary", ["decision_function"]),
    "softmax": ("KernelClassifier", RBF | {"multi_class": "softmax"}, "array", "classes", ["predict_proba"]),
    "tuned-classes": ("KernelClassifierCV", {"cv": 2}, "array", "binary", ["predict_proba"]),
    "learned": ("AutoKernelRegressor", {"target_transform": "log"}, "table", "positive", ERROR_BARS[:3]),
    "learned-array": ("AutoKernelRegressor", {"effort": "fast"}, "array", "number", ERROR_BARS),
    "learned-classes": ("AutoKernelClassifier", {"effort": "fast"}, "table", "classes", ["predict_proba"]),
}
#: Those that are also given their first ten rows again, by ``partial_fit``, after they were pickled.
GROWN = ("dense", "cg", "nystrom", "primal", "learned-array", "local")


def main(archive):
    with tempfile.TemporaryDirectory() as name:
        folder, expected = Path(name), {}
        for label, (estimator, parameters, source, target, methods) in CASES.items():
            rows, targets = INPUTS[source], TARGETS[target]
            model = getattr(krr_dask, estimator)(**parameters)
            (folder / f"{label}-unfitted.pickle").write_bytes(pickle.dumps(model))
            (folder / f"{label}.pickle").write_bytes(pickle.dumps(model.fit(rows, targets)))
            answers = {method: np.asarray(getattr(model, method)(rows[:8])).tolist() for method in methods}
            expected[label] = {"input": source, "target": target, "answers": answers}
            if label in GROWN:
                expected[label]["grown"] = model.partial_fit(rows[:10], targets[:10]).predict(rows[:8]).tolist()
        TABLE.to_csv(folder / "table.csv", index=False)
        np.savez(folder / "data.npz", X=X, **TARGETS)
        (folder / "expected.json").write_text(json.dumps(expected))
        shutil.make_archive(archive.removesuffix(".zip"), "zip", folder)


if __name__ == "__main__":
    main(sys.argv[1])
