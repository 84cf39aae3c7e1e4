"""Nystrom with so many centres that the m x m work matters most."""

from contenders import ours
from harness import case

SETTINGS = {"solver": "nystrom", "alpha": 1, "gamma": 0.25, "tol": 1e-3, "fit_intercept": True}


@case
def tiled_centres(report):
    """200,000 flights by 10,000 centres, on the tiled route and on the cg route."""
    settings = SETTINGS | {"data": ("flights3m", 200_000), "n_components": 10_000}
    tiled = report.run("krr_dask, tiled", ours, memory_limit="2GB", **settings)
    report.run("krr_dask, tiled, spilling", ours, memory_limit="400MB", **settings)
    sketched = report.run("krr_dask, cg route", ours, route="cg", memory_limit="8GB", **settings)
    report.target("speed over the cg route", sketched["seconds"] / tiled["seconds"], least=2.7)
    report.target("RMSE over the cg route's", tiled["rmse"] / sketched["rmse"], most=1.001)
    report.target("peak GB", tiled["peak_gb"], most=2.6)


@case
def most_centres(report):
    """Nearly 3 million flights by 50,000 centres within 4 GB. Needs 21 GB of scratch disk."""
    found = report.run(
        "krr_dask", ours, data=("flights3m", 2_980_000), n_components=50_000, memory_limit="3GB", **SETTINGS
    )
    report.target("converged", found["converged"], least=1)
    report.target("minutes", found["seconds"] / 60, most=60)
    report.target("peak GB", found["peak_gb"], most=4)
