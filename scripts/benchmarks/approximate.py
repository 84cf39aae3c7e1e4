"""Nystrom, random features and the primal."""

import json

import datasets
import numpy as np
from contenders import fitted, ours
from harness import case

FLIGHTS = ("flights3m", 200_000)


def pipeline(features, dtype="float64"):
    from sklearn import kernel_approximation
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    transformer = getattr(kernel_approximation, features)(gamma=0.25, n_components=2000, random_state=0)
    return fitted(make_pipeline(transformer, Ridge(1.0, copy_X=False)), FLIGHTS, dtype, repeats=2)


@case
def approximations(report):
    """200,000 flights by 2,000 components, beside scikit-learn's pipelines."""
    settings = {"alpha": 1, "gamma": 0.25, "n_components": 2000, "fit_intercept": True, "memory_limit": "500MB"}
    for solver, features, least in (("nystrom", "Nystroem", 10), ("random_features", "RBFSampler", 2)):
        own = report.run(f"krr_dask {solver}", ours, data=FLIGHTS, solver=solver, repeats=2, **settings)
        peer = report.run(f"{features} + Ridge", pipeline, features=features)
        report.target(f"{solver}: speed over scikit-learn", peer["seconds"] / own["seconds"], least=least)
        report.target(f"{solver}: RMSE over scikit-learn's", own["rmse"] / peer["rmse"], most=1.002)
        report.target(f"{solver}: peak GB", own["peak_gb"], most=1)
    report.run("krr_dask nystrom, tol 1e-3", ours, data=FLIGHTS, solver="nystrom", repeats=2, tol=1e-3, **settings)
    report.run("Nystroem + Ridge, float32", pipeline, features="Nystroem", dtype="float32")


@case
def many_centres(report):
    """Nystrom with 20,000 centres on the cg route."""
    found = report.run(
        "krr_dask",
        ours,
        data=("kin40k", 25_600),
        solver="nystrom",
        n_components=20_000,
        route="cg",
        alpha=0.01,
        gamma=0.15,
        memory_limit="20GB",
    )
    report.target("converged", found["converged"], least=1)


@case
def longley(report):
    """NIST's certified coefficients for the Longley data, with no penalty."""
    from krr_dask import KernelRidge

    model = KernelRidge(0, fit_intercept=True).fit(*datasets.table("longley"))
    certified = json.loads(datasets.path("longley_certified.json").read_text())["estimates"]
    error = np.abs(np.append(model.intercept_, model.coef_) / certified - 1).max()
    report.target("correct digits", float(-np.log10(error)), least=9)
