"""Classification at scale."""

import tempfile
from pathlib import Path

import datasets
import pandas as pd
from contenders import fitted, ours
from harness import case, write_job

COVTYPE = ("covtype_sub", 75_000, None, False)
MAGIC = ("magic", 15_000, None, False)
#: The width is SVC's default for standardised features.
GAMMA, C = 1 / 54, 10


def svc():
    from sklearn.svm import SVC

    return fitted(SVC(C=C, gamma=GAMMA, cache_size=12_000), COVTYPE)


@case
def covtype(report):
    """Seven classes on 75,000 rows, beside SVC with the same kernel."""
    settings = {"loss": "squared", "solver": "nystrom", "n_components": 2000, "alpha": 1e-4, "gamma": GAMMA}
    own = report.run("krr_dask", ours, data=COVTYPE, estimator="KernelClassifier", **settings)
    peer = report.run("SVC", svc)
    report.target("accuracy less SVC's", own["accuracy"] - peer["accuracy"], least=-0.005)
    report.target("speed over SVC", peer["seconds"] / own["seconds"], least=5)


@case
def fashion(report):
    """All 60,000 rows of Fashion-MNIST, exact with the squared loss, within 4 GB."""
    settings = {"loss": "squared", "solver": "exact", "alpha": 0.1, "gamma": 0.02, "tol": 1e-3, "memory_limit": "3GB"}
    found = report.run("krr_dask", ours, data=("fashion", 60_000), estimator="KernelClassifier", **settings)
    report.target("accuracy", found["accuracy"], least=0.895)
    report.target("peak GB", found["peak_gb"], most=4)


@case
def late_flights(report):
    """Logistic Nystrom on 3 million flights, more than 15 minutes late or not, within 1 GB."""
    with tempfile.TemporaryDirectory() as folder:
        flights = pd.read_parquet(datasets.path("flights3m.parquet"))
        flights.assign(y=flights["y"] > 15).to_parquet(Path(folder) / "late.parquet")
        del flights
        model = {
            "loss": "logistic",
            "solver": "nystrom",
            "n_components": 300,
            "gamma": 0.1,
            "alpha": 1,
            "memory_limit": "1GB",
        }
        found = report.job(
            "krr_dask", write_job(folder, "job", {"train": "late.parquet", "target": "y", "test_fraction": 0.01}, model)
        )
        report.target("peak GB", found["peak_gb"], most=1)


def svc_on_magic():
    from sklearn.svm import SVC

    return fitted(SVC(C=10, gamma=0.1, cache_size=2000), MAGIC)


@case
def hinge(report):
    """The exact hinge loss on 15,000 rows of magic, beside SVC, which stops at a gap of about 1e-3."""
    settings = {"data": MAGIC, "estimator": "KernelClassifier", "loss": "hinge", "alpha": 0.05, "gamma": 0.1}
    own = report.run("krr_dask", ours, repeats=2, **settings)
    report.run("krr_dask, tol 1e-3", ours, tol=1e-3, **settings)
    peer = report.run("SVC", svc_on_magic)
    report.target("accuracy's distance from SVC's", abs(own["accuracy"] - peer["accuracy"]), most=0.001)
    report.target("time over SVC's", own["seconds"] / peer["seconds"], most=1)
