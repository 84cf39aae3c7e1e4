"""Penalty paths, learned length scales and intervals."""

import tempfile

import datasets
import numpy as np
from contenders import load, ours
from harness import case, timed, write_job

ALPHAS = np.logspace(-3, 2, 20).tolist()
SMALL = ("kin40k", 5000)


def grid_search():
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.model_selection import GridSearchCV

    X, y, *_ = load(SMALL)
    # Precomputing the kernel once is the faster way to run it.
    search = GridSearchCV(KernelRidge(kernel="precomputed"), {"alpha": ALPHAS}, cv=5, scoring="neg_mean_squared_error")
    seconds, _ = timed(lambda: search.fit(rbf_kernel(X, gamma=0.15), y))
    return {"seconds": seconds, "alpha": search.best_params_["alpha"]}


def himalaya_search():
    from himalaya.kernel_ridge import KernelRidgeCV

    X, y, *_ = load(SMALL)
    # In float32, which it recommends for speed.
    model = KernelRidgeCV(ALPHAS, kernel="rbf", kernel_params={"gamma": 0.15}, cv=5, warn=False)
    seconds, _ = timed(lambda: model.fit(X.astype(np.float32), y.astype(np.float32)))
    return {"seconds": seconds, "alpha": float(model.best_alphas_[0])}


@case
def folds(report):
    """20 penalties by 5 folds on 5,000 rows, beside GridSearchCV and himalaya."""
    own = report.run("krr_dask", ours, data=SMALL, estimator="KernelRidgeCV", alphas=ALPHAS, gamma=0.15, cv=5)
    peer = report.run("GridSearchCV", grid_search)
    report.run("himalaya", himalaya_search)
    report.target("speed over GridSearchCV", peer["seconds"] / own["seconds"], least=8)


@case
def paths(report):
    """20 penalties on a hold-out, with the final fit, against one fit."""
    nystrom = {"data": ("flights3m", 200_000), "solver": "nystrom", "gamma": 0.25, "fit_intercept": True}
    larger = np.logspace(-1, 3, 20).tolist()
    for name, settings, alphas, most in (
        ("nystrom, 500 centres", nystrom | {"n_components": 500}, larger, 2),
        ("nystrom, 2,000 centres", nystrom | {"n_components": 2000}, larger, 2),
        ("nystrom, 2,000 centres, Gram route", nystrom | {"n_components": 2000, "route": "gram"}, larger, 2),
        ("cg", {"data": ("kin40k", 16_000), "solver": "cg", "gamma": 0.15}, ALPHAS, 3),
    ):
        one = report.run(f"krr_dask {name}, smallest penalty", ours, alpha=alphas[0], **settings)
        path = report.run(f"krr_dask {name}, 20 penalties", ours, estimator="KernelRidgeCV", alphas=alphas, **settings)
        report.target(f"{name}: cost in single fits", path["seconds"] / one["seconds"], most=most)


@case
def learned_scales(report):
    """Matern 1.5 with a learned scale for each feature, and no other hint."""
    for name, rows, most in (("pol", 9600, 0.085), ("elevators", 10_623, 0.37), ("kin40k", 25_600, 0.085)):
        found = report.run(
            f"krr_dask {name}",
            ours,
            data=(name, rows),
            estimator="KernelRidgeCV",
            kernel="matern",
            length_scale="per_feature",
        )
        report.target(f"{name}: test RMSE", found["rmse"], most=most)


@case
def intervals(report):
    """The coverage of 90% conformal intervals on protein."""
    with tempfile.TemporaryDirectory() as folder:
        data = {"train": datasets.path("protein.parquet").absolute(), "target": "y", "test_fraction": 0.2}
        found = report.job("krr_dask", write_job(folder, "protein", data, {"gamma": 1, "alpha": 0.1}))
    report.target("coverage", found["coverage"], least=0.88, most=0.92)


@case
def deviations(report):
    """The cg solver's bound on the deviation over the exact one, at 500 test rows of 5,000-row fits."""
    from krr_dask import KernelRidge

    for name, gamma, alpha in (("protein", 1, 0.1), ("kin40k", 0.15, 0.01), ("flights3m", 0.25, 1)):
        X, y, at, _ = load((name, 5000, 500))
        bound, exact = (
            KernelRidge(alpha, kernel="rbf", gamma=gamma, solver=solver).fit(X, y).predict(at, return_std=True)[1]
            for solver in ("cg", "dense")
        )
        report.add(f"krr_dask {name}", median=float(np.median(bound / exact)), most=float(np.max(bound / exact)))
        model = KernelRidge(
            alpha, kernel="rbf", gamma=gamma, solver="cg", deviations="exact", memory_limit="300MB"
        ).fit(X, y)
        seconds, asked = timed(lambda model=model, at=at: model.predict(at, return_std=True)[1])
        report.add(f"krr_dask {name}, exact without a factorisation", seconds=seconds)
        report.target(f"{name}: the most that it is then off by", float(np.abs(asked / exact - 1).max()), most=0.05)
        report.target(f"{name}: least ratio", float(np.min(bound / exact)), least=1 - 1e-9)
