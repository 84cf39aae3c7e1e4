"""Write the work folders of fits that were interrupted in each stage. Run it with the release that is to be kept.

Its arguments are the archive, and then the labels of the cases to keep, if not all are wanted.
"""

import json
import shutil
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

import krr_dask
from krr_dask._jobs.batch import run_batch
from krr_dask._runtime.journal import Journal

NYSTROM = {"kernel": "rbf", "gamma": 0.3, "solver": "nystrom", "n_components": 40, "fit_intercept": True}
#: A small limit keeps the preconditioner, and so the archive, small.
CG = {"kernel": "rbf", "gamma": 0.3, "solver": "cg", "tol": 1e-9, "block_size": 200}
#: Estimator, rows, parameters, and the checkpoint after whose n-th record the fit is stopped.
FITS = {
    "cg": ("KernelRidge", 600, CG | {"alpha": 0.1, "fit_intercept": True, "memory_limit": "39MB"}, "cg", 4),
    "gram": ("KernelRidge", 2500, NYSTROM | {"alpha": 1e-6, "route": "gram", "random_state": 0}, "summary", 1),
    "gram-late": ("KernelRidge", 2500, NYSTROM | {"alpha": 1, "standardize": True}, "late.summary", 1),
    "sketched": ("KernelRidge", 2500, NYSTROM | {"alpha": 0.1, "route": "cg", "tol": 1e-10}, "cg", 2),
    "fourier": ("KernelRidge", 2500, NYSTROM | {"alpha": 0.1, "solver": "random_features"}, "summary", 1),
    "newton": ("KernelRegressor", 150, {"alpha": 0.1, "loss": "quantile", "gamma": 0.3, "tol": 1e-9}, "newton", 3),
    "tuning": ("KernelRidgeCV", 150, {"alphas": [0.001, 0.1, 10], "gammas": [0.03, 0.3], "cv": 3}, "scores1", 2),
    "sampled": ("KernelRidge", 5000, NYSTROM | {"alpha": 50, "route": "sampled", "n_components": 10}, "cg", 2),
    "tiled": ("KernelRidge", 2500, NYSTROM | {"alpha": 0.1, "route": "tiled", "tol": 1e-10}, "cg", 2),
    "softmax": ("KernelClassifier", 200, {"alpha": 0.1, "multi_class": "softmax", "tol": 1e-9}, "softmax", 2),
    "learning": ("AutoKernelRegressor", 300, {"effort": "fast"}, "descent", 2),
    "learned-path": ("AutoKernelRegressor", 300, {"effort": "fast"}, "scores0", 1),
    "learned-softmax": ("AutoKernelClassifier", 200, {"effort": "fast"}, "final.target0-penalty0.softmax", 1),
}
JOBS = {
    "job-cg": (600, CG | {"alpha": 0.1, "memory_limit": "439MB"}, "cg", 4),
    "job-gram": (5000, NYSTROM | {"alpha": 0.1}, "summary", 1),
    "job-newton": (2500, NYSTROM | {"alpha": 0.1, "loss": "huber", "delta": 0.2, "tol": 1e-10}, "newton", 2),
    "job-learning": (300, {"kernel": "learned", "effort": "fast"}, "descent", 2),
}


@contextmanager
def interrupted(ending, count):
    """With a task for each block, so that a pass can be stopped half-way."""
    record, seen = Journal.record, []

    def recording(journal, name, state):
        record(journal, name, state)
        if journal.lasting and name.endswith(ending):
            seen.append(name)
            if len(seen) == count:
                raise KeyboardInterrupt

    passes = next(module for name, module in sys.modules.items() if name.startswith("krr_") and "passes" in name)
    with (
        mock.patch.object(Journal, "record", recording),
        mock.patch.object(passes, "task_count", lambda seconds, threads, most: most),
        suppress(KeyboardInterrupt),
    ):
        yield
        raise SystemExit(f"The fit ended before checkpoint {ending}.")


def main(archive, *labels):
    fits, jobs = ({label: cases[label] for label in labels or cases if label in cases} for cases in (FITS, JOBS))
    random = np.random.default_rng(0)
    X = np.round(4 * random.normal(size=(5000, 4))) / 4
    y = np.round(16 * (np.sin(X[:, 0] + X[:, 1]) + 0.2 * random.normal(size=5000))) / 16
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as spare:
        folder, expected = Path(name), {"fits": {}, "jobs": {}}
        np.savez(folder / "data.npz", X=X, y=y)
        for label, (estimator, rows, parameters, *stop) in fits.items():
            model = getattr(krr_dask, estimator)(**parameters, work_dir=folder / label)
            classifies = is_classifier(model)
            targets = np.digitize(y[:rows], [-0.4, 0.4]) if classifies else y[:rows]
            with interrupted(*stop):
                model.fit(X[:rows], targets)
            model.set_params(work_dir=shutil.copytree(folder / label, Path(spare) / label)).fit(X[:rows], targets)
            predict = model.predict_proba if classifies else model.predict
            expected["fits"][label] = {
                "estimator": estimator,
                "rows": rows,
                "parameters": parameters,
                "answer": predict(X[-20:]).tolist(),
            }
        table = pd.DataFrame(X, columns=list("abcd")).assign(y=y)
        for label, (rows, model, *stop) in jobs.items():
            table[:rows].to_csv(folder / f"{label}.csv", index=False)
            data = {"train": f"{label}.csv", "target": "y", "test_fraction": 0.1}
            (folder / f"{label}.yaml").write_text(json.dumps({"data": data, "model": model, "output": label}))
            run_batch([folder / f"{label}.yaml"], [f"output={spare}/{label}"], False)
            with interrupted(*stop):
                run_batch([folder / f"{label}.yaml"], [], False)
            expected["jobs"][label] = krr_dask.load_model(f"{spare}/{label}/model.zarr").predict(table[-20:]).tolist()
        (folder / "expected.json").write_text(json.dumps(expected))
        shutil.make_archive(archive.removesuffix(".zip"), "zip", folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
