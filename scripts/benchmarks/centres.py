"""Nystrom with so many centres that the m x m work matters most."""

from contenders import load, ours
from harness import case, has_peer, rmse, timed

SETTINGS = {"solver": "nystrom", "alpha": 1, "gamma": 0.25, "tol": 1e-3, "fit_intercept": True}


def falkon(data, centres, steps, memory):
    """In float32 without KeOps, which is its quickest on a CPU."""
    import falkon
    import torch

    X, y, X_test, y_test = (torch.from_numpy(values).float() for values in load(data))
    options = falkon.FalkonOptions(use_cpu=True, keops_active="no", max_cpu_mem=memory)
    kernel = falkon.kernels.GaussianKernel((2 * SETTINGS["gamma"]) ** -0.5, opt=options)
    model = falkon.Falkon(kernel, SETTINGS["alpha"] / len(X), centres, maxiter=steps, seed=0, options=options)
    seconds, _ = timed(lambda: model.fit(X, y[:, None]))
    return {"seconds": seconds, "rmse": rmse(model.predict(X_test)[:, 0].numpy(), y_test.numpy())}


@case
def falkon_centres(report):
    """200,000 flights by 10,000 centres beside Falkon, if that is installed."""
    if has_peer("falkon"):
        data = "flights3m", 200_000
        own = report.run("krr_dask", ours, data=data, n_components=10_000, **SETTINGS)
        peer = report.run("Falkon, 10 steps", falkon, data=data, centres=10_000, steps=10, memory=1e9)
        report.target("speed over Falkon", peer["seconds"] / own["seconds"], least=2)
        report.target("RMSE over Falkon's", own["rmse"] / peer["rmse"], most=1)
        report.target("memory over Falkon's", own["peak_gb"] / peer["peak_gb"], most=1)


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
def spilled_centres(report):
    """600,000 flights by 25,000 centres, whose factors are four times the memory limit."""
    found = report.run(
        "krr_dask", ours, data=("flights3m", 600_000), n_components=25_000, memory_limit="1GB", **SETTINGS
    )
    report.target("converged", found["converged"], least=1)


@case
def most_centres(report):
    """Nearly 3 million flights by 50,000 centres within 4 GB. Needs 21 GB of scratch disk."""
    found = report.run(
        "krr_dask", ours, data=("flights3m", 2_980_000), n_components=50_000, memory_limit="3GB", **SETTINGS
    )
    report.target("converged", found["converged"], least=1)
    report.target("minutes", found["seconds"] / 60, most=45)
    report.target("peak GB", found["peak_gb"], most=4)
