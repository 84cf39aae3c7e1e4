"""The exact solvers and the tile loops, beside scikit-learn, himalaya and KeOps."""

import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from contenders import ONE_THREAD, load, ours, scored, workers
from harness import case, krr_dask, measured, rmse, timed, write_job

KIN40K = {"alpha": 0.01, "gamma": 0.15}
KIN40K_25K = {"data": ("kin40k", 25_600, 5000), **KIN40K}


def scikit_learn(data, **settings):
    from sklearn.kernel_ridge import KernelRidge

    X, y, X_test, y_test = load(data)
    model = KernelRidge(kernel="rbf", **settings)
    return {"seconds": timed(lambda: model.fit(X, y))[0]} | scored(model, X_test, y_test)


def scikit_learn_matern(data, alpha, length_scale):
    """Only the solve is timed: the kernel matrix is given to it."""
    from sklearn.gaussian_process.kernels import Matern
    from sklearn.kernel_ridge import KernelRidge

    X, y, X_test, y_test = load(data)
    kernel, K = Matern(length_scale), np.empty((len(X), len(X)))
    for start in range(0, len(X), 500):
        K[start : start + 500] = kernel(X[start : start + 500], X)
    seconds, model = timed(lambda: KernelRidge(alpha=alpha, kernel="precomputed").fit(K, y))
    predicted = np.concatenate([kernel(part, X) @ model.dual_coef_ for part in np.array_split(X_test, 20)])
    return {"seconds": seconds, "rmse": rmse(predicted, y_test)}


@case
def exact_12k(report):
    """kin40k at 12,000 rows, beside scikit-learn."""
    data = ("kin40k", 12_000, 2000)
    own = report.run("krr_dask", ours, data=data, repeats=3, **KIN40K)
    peer = report.run("scikit-learn", scikit_learn, data=data, **KIN40K)
    for least in (4, 8):
        report.target("speed over scikit-learn", peer["seconds"] / own["seconds"], least=least)


@case
def exact_25k(report):
    """kin40k at 25,600 rows on two threads and on two worker processes."""
    own = report.run("krr_dask, two threads", ours, memory_limit="700MB", **KIN40K_25K)
    remote = report.run("krr_dask, two processes", ours, memory_limit="700MB", processes=2, **KIN40K_25K)
    report.target("peak GB", own["peak_gb"], most=1)
    report.target("test RMSE", own["rmse"], least=0.10565, most=0.10575)
    report.target("time on processes over threads", remote["seconds"] / own["seconds"], most=1.5)


@case
def exact_25k_peer(report):
    """The same beside scikit-learn, which needs 15 GB, and one thread since it crashes on two."""
    own = report.run("krr_dask", ours, memory_limit="700MB", **KIN40K_25K)
    peer = report.run("scikit-learn, one thread", scikit_learn, ONE_THREAD, **KIN40K_25K)
    report.target("RMSE less scikit-learn's", abs(own["rmse"] - peer["rmse"]), most=1e-5)
    report.target("speed over scikit-learn", peer["seconds"] / own["seconds"], least=20)


@case
def exact_hard(report):
    """kin40k at 25,600 rows with matern and a penalty of 1e-6, beside scikit-learn on one thread."""
    settings = {"data": ("kin40k", 25_600, 5000), "alpha": 1e-6, "length_scale": 9}
    own = report.run("krr_dask", ours, kernel="matern", **settings)
    peer = report.run("scikit-learn, one thread", scikit_learn_matern, ONE_THREAD, **settings)
    report.target("converged", own["converged"], least=1)
    report.target("speed over scikit-learn", peer["seconds"] / own["seconds"], least=3)


@case
def dense_20k(report):
    """The dense solver at 20,000 rows, where threaded OpenBLAS crashes."""
    found = report.run("krr_dask", ours, data=("kin40k", 20_000, 8000), solver="dense", **KIN40K)
    report.target("converged", found["converged"], least=1)


@case
def stored_tiles(report):
    """20,000 rows of Fashion-MNIST with tiles in Zarr and recomputed."""
    settings = {"data": ("fashion-one", 20_000), "alpha": 0.1, "gamma": 0.02, "solver": "cg", "memory_limit": "2GB"}
    auto, again = (
        report.run(f"krr_dask, tiles: {tiles}", ours, tiles=tiles, **settings) for tiles in ("auto", "recompute")
    )
    report.target("auto stores them", auto["how"] == "zarr", least=1)
    report.target("speed over recomputing", again["seconds"] / auto["seconds"], least=2)


def our_product(rows, kernel="rbf", processes=0, features=8):
    from krr_dask._blocked.operator import KernelOperator
    from krr_dask._runtime.context import open_context
    from krr_dask.kernels._named import make_kernel

    X = np.random.default_rng(0).normal(size=(rows, features))
    with workers(processes), open_context() as context:
        operator = KernelOperator.in_memory(context.runner, make_kernel(kernel, features), X, 2500)
        seconds, result = timed(lambda: operator.product(X[:, :1]), 3)
    return {"seconds": seconds, "checksum": float(np.linalg.norm(result))}


def blocked_product(rows):
    from concurrent.futures import ThreadPoolExecutor

    from sklearn.metrics.pairwise import rbf_kernel

    X = np.random.default_rng(0).normal(size=(rows, 8))

    def part(block):  # tiles small enough for the cache, on both cores
        return sum(rbf_kernel(block, X[at : at + 2000]) @ X[at : at + 2000, :1] for at in range(0, rows, 2000))

    with ThreadPoolExecutor(2) as pool:
        seconds, result = timed(lambda: np.vstack(list(pool.map(part, np.split(X, rows // 500)))))
    return {"seconds": seconds, "checksum": float(np.linalg.norm(result))}


def keops_product(rows):
    from pykeops.numpy import LazyTensor

    X = np.random.default_rng(0).normal(size=(rows, 8))

    def product(X):
        return (-((LazyTensor(X[:, None]) - LazyTensor(X[None])) ** 2).sum(-1) / 8).exp() @ X[:, :1].copy()

    product(X[:100])
    seconds, result = timed(lambda: product(X))
    return {"seconds": seconds, "checksum": float(np.linalg.norm(result))}


def tile_rate():
    from krr_dask.kernels import RBF

    X, Z = np.random.default_rng(0).normal(size=(2, 4096, 128))
    tile = timed(lambda: RBF(11.0)._tile(X, Z).products(Z[:, :1], X[:, :1]), 10)[0]
    square = np.ones((2048, 2048))
    return {
        "tile_gflops": 2 * 128 * 4096**2 / tile / 1e9,
        "blas_gflops": 2 * 2048**3 / timed(lambda: square @ square, 5)[0] / 1e9,
    }


@case
def products(report):
    """One float64 product with the kernel matrix of 50,000 rows, beside KeOps and blocked rbf_kernel."""
    own, matern = (
        report.run(f"krr_dask {kernel}", our_product, rows=50_000, kernel=kernel) for kernel in ("rbf", "matern")
    )
    peers = (
        report.run("blocked rbf_kernel", blocked_product, ONE_THREAD, rows=50_000),
        report.run("KeOps", keops_product, rows=50_000),
    )
    report.target("speed over the faster peer", min(peer["seconds"] for peer in peers) / own["seconds"], least=12)
    report.target("matern's rate over rbf's", own["seconds"] / matern["seconds"], least=0.5)
    rates = report.run("krr_dask tile loop, 128 features, one core", tile_rate, ONE_THREAD)
    report.target("share of the matrix-product rate", rates["tile_gflops"] / rates["blas_gflops"], least=0.8)


@case
def two_workers(report):
    """One product over 100,000 rows on two worker processes against one."""
    one, two = (
        report.run(f"krr_dask, {count} worker(s)", our_product, rows=100_000, processes=count) for count in (1, 2)
    )
    report.target("speed of two over one", one["seconds"] / two["seconds"], least=1.8)


def predicted(peer):
    from sklearn.kernel_ridge import KernelRidge as Peer

    from krr_dask import KernelRidge

    X, y, *_ = load(("kin40k", 25_600))
    at, model = np.random.default_rng(0).normal(size=(100_000, 8)), KernelRidge(100, kernel="rbf", gamma=0.15).fit(X, y)
    if not peer:
        return {"seconds": timed(lambda: model.predict(at), 2)[0]}
    other = Peer(kernel="rbf", gamma=0.15).fit(X[:9], y[:9])
    other.X_fit_, other.dual_coef_ = X, model.dual_coef_
    return {"seconds": timed(lambda: [other.predict(batch) for batch in np.split(at, 1000)])[0]}


@case
def prediction(report):
    """100,000 predictions from a model of 25,600 rows, beside scikit-learn in batches."""
    own, peer = report.run("krr_dask", predicted, peer=False), report.run("scikit-learn", predicted, peer=True)
    report.target("speed over scikit-learn", peer["seconds"] / own["seconds"], least=10)


BY_HAND = """
import sys, joblib, pandas as pd
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
train, test = train_test_split(pd.read_csv(sys.argv[1] + "/small.csv"), test_size=0.2)
model = make_pipeline(StandardScaler(), KernelRidge(alpha=0.01, kernel="rbf", gamma=0.15))
model.fit(train.drop(columns="y"), train["y"])
test.assign(prediction=model.predict(test.drop(columns="y"))).to_parquet(sys.argv[1] + "/predictions.parquet")
joblib.dump(model, sys.argv[1] + "/model.joblib")
"""


@case
def small_job(report):
    """A job of 500 rows, beside the same work as a pandas and scikit-learn script."""
    with tempfile.TemporaryDirectory() as folder:
        pd.read_parquet(datasets.path("kin40k.parquet")).head(500).to_csv(Path(folder) / "small.csv", index=False)
        file = write_job(folder, "job", {"train": "small.csv", "target": "y", "test_fraction": 0.2}, KIN40K)
        commands = {
            "krr_dask": krr_dask("run", file, "--force"),
            "script": [sys.executable, "-c", BY_HAND, folder],
            "krr_dask --help": krr_dask("--help"),
        }
        own, peer, _ = (
            report.add(label, seconds=min(measured(command)[0] for _ in range(3)))
            for label, command in commands.items()
        )
    report.target("time over the script's", own["seconds"] / peer["seconds"], most=2)
