"""The cost model: its units, its forecasts, and two choices that rest on it."""

import json
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from contenders import ONE_THREAD, warm_up
from harness import case, timed, write_job


def units():
    """Each as it is measured here, over its value in the cost model."""
    import scipy.linalg

    from krr_dask import _costs as costs
    from krr_dask.kernels import RBF, Polynomial
    from krr_dask.kernels._binding import bind
    from krr_dask.kernels._bound import Space

    random, n = np.random.default_rng(0), 2048
    A, X = random.normal(size=(n, n)), random.normal(size=(n, 128))

    def least(work):
        return timed(work, 4)[0]

    def entry(kernel, features, columns=1, precision=np.float64):
        rows, v = X[:, :features].copy(), A[:, :columns].copy()
        bound = bind(kernel, Space(features))
        return least(lambda: bound.tile(rows, rows, precision).products(v, v)) / n**2

    flops, narrow, tall = 2 * n**3 / least(lambda: A @ A), entry(RBF(), 4), np.ones((2048, 25_000), np.float32)
    feature, column = (entry(RBF(9), 128) - narrow) / 124, (entry(RBF(), 4, 17) - narrow) / 16
    found = {
        "FLOPS": flops,
        "FLOAT32_SHARE": entry(RBF(), 8, 1, np.float32) / entry(RBF(), 8),
        "FUSED_ENTRY": narrow - 4 * feature - column,
        "FEATURE": feature,
        "COLUMN": column,
        "BLOCK_ENTRY": entry(Polynomial(), 4),
        "MOVED_ENTRY": least(lambda: A + A) / n**2,
        "FACTOR_BYTE": least(lambda: tall @ tall[0]) / tall.nbytes,
        "EIGEN": least(lambda: scipy.linalg.eigh(A + A.T, driver="evd")) * flops / n**3,
    }
    return {name: value / getattr(costs, name) for name, value in found.items()}


@case
def unit_costs(report):
    """The main units of the cost model on one core of this machine, over the values that it holds."""
    report.run("krr_dask", units, ONE_THREAD)


RBF = {"alpha": 0.01, "gamma": 0.15}
#: The table, its rows, the model, and what is tuned.
JOBS = {
    "dense": ("kin40k", 3500, RBF, None),
    "cg": ("kin40k", 25_000, RBF, None),
    "cg, laplacian": ("protein", 20_000, {"kernel": "laplacian", "alpha": 0.1, "gamma": 0.3}, None),
    "cg, polynomial": ("elevators", 10_000, {"kernel": "poly", "alpha": 1, "standardize": True}, None),
    "primal": ("flights3m", 2_000_000, {"kernel": "linear", "alpha": 1}, None),
    "nystrom, gram": (
        "flights3m",
        400_000,
        {"solver": "nystrom", "n_components": 500, "alpha": 1, "gamma": 0.25},
        None,
    ),
    "cg route": ("flights3m", 200_000, {"solver": "nystrom", "n_components": 2500, "alpha": 1, "gamma": 0.25}, None),
    "random features": ("flights3m", 200_000, {"solver": "random_features", "alpha": 1, "gamma": 0.25}, None),
    "logistic": ("magic", 12_000, {"task": "classification", "alpha": 0.1, "gamma": 0.1}, None),
    "no hints, dense": ("pol", 3000, {}, None),
    "no hints, cg": ("kin40k", 12_000, {}, None),
    "a scale for each feature": ("elevators", 6000, {"kernel": "matern"}, {"length_scale": "per_feature"}),
    "folds and widths": ("protein", 5000, {}, {"gammas": [0.1, 0.5], "alphas": [0.01, 0.1, 1], "cv": 3}),
    "local": ("flights3m", 600_000, {"solver": "local", "alpha": 1, "gamma": 0.25}, None),
    "local, logistic": ("magic", 19_000, {"solver": "local", "task": "classification", "alpha": 0.1}, None),
    "learned, exact": ("elevators", 7000, {"kernel": "learned"}, None),
    "learned, local": ("protein", 45_000, {"kernel": "learned"}, None),
    "learned, many rows": ("flights3m", 500_000, {"kernel": "learned"}, None),
    "learned, two classes": ("magic", 19_000, {"kernel": "learned", "task": "classification"}, None),
    "learned, seven classes": ("covtype", 200_000, {"kernel": "learned", "task": "classification"}, None),
    "tuned nystrom": ("flights3m", 150_000, {"solver": "nystrom", "n_components": 1000}, None),
}


def forecast_and_run(folder, names):
    from krr_dask._jobs.batch import run_batch
    from krr_dask._jobs.config.job import load_jobs
    from krr_dask._jobs.job_plan import forecast

    warm_up()
    ratios = {}
    for name in names:
        table, rows, model, tune = JOBS[name]
        frame = pd.read_parquet(datasets.path(f"{table}.parquet")).sample(rows, random_state=0)
        frame.to_parquet(Path(folder, "data.parquet"), index=False)
        data = {"train": "data.parquet", "target": "y", "test_fraction": 0.2}
        file = write_job(folder, "job", data, model, tune=tune)
        planned = forecast(load_jobs(file)[0]).chosen.cost.seconds
        seconds, _ = timed(lambda file=file: run_batch([file], [], force=True))
        ratios[name] = {"planned": planned, "taken": seconds}
    return ratios


@case
def plan_times(report):
    """The time that 'krr-dask plan' gives beside the real one, start-up aside, for 21 jobs."""
    with tempfile.TemporaryDirectory() as folder:
        found = report.run("krr_dask", forecast_and_run, folder=folder, names=list(JOBS))
    for name in JOBS:
        report.target(f"{name}: planned over taken", found[name]["planned"] / found[name]["taken"], least=0.5, most=2)


def coded_table(folder):
    from krr_dask import KernelRidge
    from krr_dask._jobs.batch import run_batch

    random, levels = np.random.default_rng(0), (4, 8, 12, 20, 30, 40, 56, 70, 90)
    codes, numbers = random.integers(0, levels, (5120, 9)), random.normal(size=(5120, 5))
    y = np.sin(numbers[:, 0]) + np.cos(codes).sum(axis=1) / 3 + 0.1 * random.normal(size=5120)
    frame = pd.DataFrame(np.char.add("level ", codes.astype(str))).add_prefix("text")
    frame.join(pd.DataFrame(numbers).add_prefix("number")).assign(y=y).to_csv(Path(folder, "data.csv"), index=False)
    model = {"kernel": "rbf", "alpha": 0.1, "gamma": 0.03, "fit_intercept": True}
    file = write_job(folder, "job", {"train": "data.csv", "target": "y"}, model | {"standardize": False})
    X = np.hstack([numbers, *(np.eye(count)[own] for count, own in zip(levels, codes.T, strict=True))])
    warm_up()
    job, _ = timed(lambda: run_batch([file], [], force=True), 3)
    fit = json.loads(Path(folder, "job/metrics.json").read_text())["fit_seconds"]
    return {"job": job, "its fit": fit, "numpy": timed(lambda: KernelRidge(**model).fit(X, y), 3)[0]}


@case
def text_columns(report):
    """A job of 5,120 rows with nine text columns, beside a fit of the same 335 features from NumPy."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = report.run("krr_dask", coded_table, folder=folder)
    report.target("the whole job's time over the fit from NumPy", seconds["job"] / seconds["numpy"], most=1.5)


def tuned_targets():
    from krr_dask import KernelRidgeCV

    random = np.random.default_rng(0)
    X = random.normal(size=(3200, 50))
    y = np.tanh(X @ random.normal(size=(50, 1000)) / 7) + 0.3 * random.normal(size=(3200, 1000))
    model = KernelRidgeCV(np.logspace(-3, 2, 11), gamma=0.01, alpha_per_target=True)
    return {"seconds": timed(lambda: model.fit(X, y))[0], "solver": model.solver_}


@case
def many_targets(report):
    """3,200 rows, 1,000 targets and 11 penalties, where one factorisation beats iterating."""
    report.target("auto is dense", report.run("krr_dask", tuned_targets)["solver"] == "dense", least=1)
