"""Exact fits in few dimensions, kriging beside GPBoost, and the neighbour preconditioner in more dimensions."""

import json
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from contenders import ours
from harness import case, has_peer, krr_dask, measured, rmse, timed, write_job

BEFORE = {"summation": "direct", "preconditioner": "low_rank"}


def satellite_part(part):
    frame = pd.read_parquet(datasets.path(f"heaton_satellite_{part}.parquet"))
    return frame[["lon", "lat"]].to_numpy(), frame["y"].to_numpy()


def points(rows, dimensions, clustered, seed=0):
    """A smooth surface with a ripple, and noise of deviation 0.1. Clusters' widths span a factor of 30."""
    random = np.random.default_rng(seed)
    X = random.random((rows, dimensions))
    if clustered:
        own, fixed = random.integers(100, size=rows), np.random.default_rng(9)
        centres, widths = fixed.random((100, dimensions)), 0.1 / 30 ** fixed.random((100, 1))
        X = centres[own] + widths[own] * random.normal(size=X.shape)
    return X, np.sin(9 * X[:, 0]) * np.cos(7 * X[:, -1]) + 0.2 * np.sin(60 * X[:, 1]) + 0.1 * random.normal(size=rows)


def fitted(data, **settings):
    from krr_dask import KernelRidge

    fast = {"kernel": "matern", "fit_intercept": True, "solver": "cg"}
    KernelRidge(summation="tree", preconditioner="neighbors", **fast).fit(*points(3000, 2, False)).predict(
        np.eye(300, 2)
    )
    if data == "satellite":
        (X, y), (X_test, y_test) = satellite_part("train"), satellite_part("test")
    else:
        (X, y), (X_test, y_test) = points(*data), points(20_000, *data[1:], seed=1)
    seconds, model = timed(lambda: KernelRidge(**fast | settings).fit(X, y))
    figures = {
        "seconds": seconds,
        "iterations": model.n_iter_,
        "residual": model.residual_,
        "converged": model.converged_,
    }
    return figures | {"order": (model.residual_check_ or {}).get("order"), "rmse": rmse(model.predict(X_test), y_test)}


def scores(mean, deviation, y=None):
    """The error, the CRPS and the 95% coverage; by default on the satellite's test rows."""
    from scipy.stats import norm

    y = satellite_part("test")[1] if y is None else y
    z = (y - mean) / deviation
    crps = deviation * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    return {"rmse": rmse(mean, y), "crps": float(crps.mean()), "coverage": float(np.mean(np.abs(z) < 1.96))}


def gpboost():
    """Its own defaults of 20 neighbours and 40 for predictions, with the same kernel, trend and distances."""
    import gpboost

    def prepared(X):
        centred = X - [-93.6, 35.7]
        return centred * [np.cos(np.radians(35.7)), 1], np.column_stack([np.ones(len(X)), centred])

    def work():
        (X, y), Z = satellite_part("train"), satellite_part("test")[0]
        model = gpboost.GPModel(gp_coords=prepared(X)[0], cov_function="exponential", gp_approx="vecchia")
        model.fit(y=y, X=prepared(X)[1])
        return model.predict(
            gp_coords_pred=prepared(Z)[0], X_pred=prepared(Z)[1], predict_var=True, predict_response=True
        )

    seconds, found = timed(work)
    return {"seconds": seconds} | scores(found["mu"], np.sqrt(found["var"]))


@case
def satellite(report):
    """105,569 temperatures with a given scale, beside direct sums and the low-rank preconditioner."""
    settings = {"data": "satellite", "alpha": 1e-6, "nu": 0.5, "length_scale": 0.153}
    own, slow = report.run("krr_dask", fitted, **settings), report.run("krr_dask, direct", fitted, **settings, **BEFORE)
    report.target("speed over direct sums", slow["seconds"] / own["seconds"], least=40)
    report.target("peak GB", own["peak_gb"], most=1)


@case
def kriging(report):
    """The same from the file, with nothing given: the commands run and predict, beside GPBoost's Vecchia model."""
    train, test = (datasets.path(f"heaton_satellite_{part}.parquet").absolute() for part in ("train", "test"))
    model = {"kernel": "matern", "nu": 0.5, "coordinates": "lonlat", "trend": "linear"}
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(folder, "map", {"train": train, "target": "y"}, model, tune={"cv": "likelihood"})
        out = Path(folder) / "out.parquet"
        commands = (
            krr_dask("run", job, "--force"),
            krr_dask("predict", Path(folder) / "map/model.zarr", test, "--noise", "-o", out),
        )
        runs = [list(map(measured, commands)) for _ in range(2)][-1]
        found, metrics = pd.read_parquet(out), json.loads((Path(folder) / "map/metrics.json").read_text())
    own = report.add(
        "krr_dask",
        seconds=sum(run[0] for run in runs),
        peak_gb=max(run[1] for run in runs),
        **{name: metrics[name] for name in ("length_scale", "alpha", "stage_seconds")},
        **scores(found["prediction"].to_numpy(), found["std"].to_numpy()),
    )
    for what, bounds in {
        "seconds": (None, 60),
        "rmse": (None, 1.5),
        "crps": (None, 0.83),
        "coverage": (0.93, 0.97),
    }.items():
        report.target(what, own[what], *bounds)
    if has_peer("gpboost"):
        report.target("speed over GPBoost", report.run("GPBoost", gpboost)["seconds"] / own["seconds"], least=1)


@case
def near_linear(report):
    """100,000 and a million points in the plane, with scale 0.1 and alpha 0.01."""
    for nu in (0.5, 1.5):
        for clustered in (False, True):
            name = f"nu {nu}, {'clustered' if clustered else 'uniform'}"
            small, large = (
                report.run(
                    f"krr_dask, {name}, {rows:,}",
                    fitted,
                    data=(rows, 2, clustered),
                    alpha=0.01,
                    nu=nu,
                    length_scale=0.1,
                )
                for rows in (100_000, 1_000_000)
            )
            report.target(f"{name}: time for ten times the rows", large["seconds"] / small["seconds"], most=13)
            report.target(f"{name}: seconds for a million", large["seconds"], most=70)


@case
def ten_million(report):
    """Ten million uniform points in the plane, Matern 1/2. The limit leaves room for Python and the points."""
    own = report.run(
        "krr_dask", fitted, data=(10**7, 2, False), alpha=0.01, nu=0.5, length_scale=0.1, memory_limit="1GB"
    )
    report.target("converged", own["converged"], least=1)
    report.target("minutes", own["seconds"] / 60, most=10)
    report.target("peak GB", own["peak_gb"], most=2)


@case
def million_in_space(report):
    """A million uniform points in three dimensions, Matern 1/2."""
    own = report.run("krr_dask", fitted, data=(10**6, 3, False), alpha=0.01, nu=0.5, length_scale=0.1)
    report.target("converged", own["converged"], least=1)
    report.target("minutes", own["seconds"] / 60, most=3)


@case
def rough_protein(report):
    """protein, 9 features, with matern and a penalty of 1e-4, beside the low-rank preconditioner."""
    settings = {"data": ("protein", 36_000), "kernel": "matern", "alpha": 1e-4}
    own, slow = report.run("krr_dask", ours, **settings), report.run("krr_dask, low rank", ours, **settings, **BEFORE)
    report.target("time over the low-rank factor's", own["seconds"] / slow["seconds"], most=0.5)
