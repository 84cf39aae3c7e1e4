"""Products with the kernel matrix, beside KeOps and scikit-learn."""

import tempfile

import numpy as np
from contenders import ONE_THREAD, load, workers
from harness import case, timed


def our_product(rows, kernel="rbf", processes=0, features=8):
    from krr_dask._operators.direct import Direct
    from krr_dask._operators.rows import RowStore
    from krr_dask._runtime.opening import open_context
    from krr_dask.kernels._binding import bind
    from krr_dask.kernels._bound import Space
    from krr_dask.kernels._named import make_kernel

    X = np.random.default_rng(0).normal(size=(rows, features))
    with workers(processes), open_context() as context:
        operator = Direct(
            bind(make_kernel(kernel, features), Space(features)), RowStore.in_memory(context.runner, X, 2500)
        )
        seconds, result = timed(lambda: operator.product(X[:, :1]), 3)
    return {"seconds": seconds, "checksum": float(np.linalg.norm(result))}


def blocked_product(rows):
    from concurrent.futures import ThreadPoolExecutor

    from sklearn.metrics.pairwise import rbf_kernel

    X = np.random.default_rng(0).normal(size=(rows, 8))

    def part(block):  # tiles small enough for the cache, on both cores
        return sum(rbf_kernel(block, X[at : at + 2000]) @ X[at : at + 2000, :1] for at in range(0, rows, 2000))

    with ThreadPoolExecutor(2) as pool:
        seconds, result = timed(lambda: np.vstack(list(pool.map(part, np.split(X, rows // 500)))), 3)
    return {"seconds": seconds, "checksum": float(np.linalg.norm(result))}


def keops_product(rows):
    from pykeops.numpy import LazyTensor

    X = np.random.default_rng(0).normal(size=(rows, 8))

    def product(X):
        return (-((LazyTensor(X[:, None]) - LazyTensor(X[None])) ** 2).sum(-1) / 8).exp() @ X[:, :1].copy()

    product(X[:100])
    seconds, result = timed(lambda: product(X), 3)
    return {"seconds": seconds, "checksum": float(np.linalg.norm(result))}


def tile_rate():
    from krr_dask.kernels import RBF
    from krr_dask.kernels._binding import bind
    from krr_dask.kernels._bound import Space

    X, Z = np.random.default_rng(0).normal(size=(2, 4096, 128))
    tile = timed(lambda: bind(RBF(11.0), Space(128)).tile(X, Z).products(Z[:, :1], X[:, :1]), 10)[0]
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
    return {"seconds": timed(lambda: [other.predict(batch) for batch in np.split(at, 1000)], 2)[0]}


@case
def prediction(report):
    """100,000 predictions from a model of 25,600 rows, beside scikit-learn in batches."""
    own, peer = report.run("krr_dask", predicted, peer=False), report.run("scikit-learn", predicted, peer=True)
    report.target("speed over scikit-learn", peer["seconds"] / own["seconds"], least=10)


@case
def processors(report):
    """One product over 20,000 rows, compiled for this processor, for AVX2 and for any x86-64."""
    own = report.run("krr_dask, this processor", our_product, rows=20_000)
    for label, name, features in (("AVX2", "haswell", "+avx,+avx2,+fma"), ("generic", "generic", "")):
        with tempfile.TemporaryDirectory() as cache:
            target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": cache}
            found = report.run(f"krr_dask, {label}", our_product, target, rows=20_000)
        report.target(f"{label}: relative difference", abs(found["checksum"] / own["checksum"] - 1), most=1e-13)
