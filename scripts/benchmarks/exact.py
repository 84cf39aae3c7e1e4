"""The exact solvers, beside scikit-learn and himalaya."""

import numpy as np
from contenders import ONE_THREAD, fitted, load, ours
from harness import case, has_peer, rmse, timed

KIN40K = {"alpha": 0.01, "gamma": 0.15}
KIN40K_25K = {"data": ("kin40k", 25_600, 5000), **KIN40K}


def scikit_learn(data, dtype="float64", repeats=1, **settings):
    from sklearn.kernel_ridge import KernelRidge

    return fitted(KernelRidge(kernel="rbf", **settings), data, dtype, repeats)


def himalaya(data, alpha, gamma):
    """Its CG in float32 is several times faster than its eigendecomposition."""
    from himalaya.kernel_ridge import KernelRidge

    solver = {"solver": "conjugate_gradient", "solver_params": {"max_iter": 2000, "tol": 1e-3}}
    return fitted(
        KernelRidge(alpha, kernel="rbf", kernel_params={"gamma": gamma}, warn=False, **solver), data, "float32"
    )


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


def torch_cholesky(data, alpha, gamma):
    """In float64 and in place, on the MKL that PyTorch brings."""
    import torch

    X, y, X_test, y_test = map(torch.from_numpy, load(data))

    def kernel(rows):
        norms = -gamma * (rows**2).sum(dim=1, keepdim=True)
        return torch.addmm(-gamma * (X**2).sum(dim=1), rows, X.T, alpha=2 * gamma).add_(norms).exp_()

    def fit():
        K = kernel(X).T
        K.diagonal().add_(alpha)
        factor = torch.linalg.cholesky(K, out=K)
        half = torch.linalg.solve_triangular(factor, y.double()[:, None], upper=False)
        return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0]

    seconds, coefficients = timed(fit)
    return {"seconds": seconds, "rmse": rmse((kernel(X_test) @ coefficients).numpy(), y_test.numpy())}


@case
def exact_12k(report):
    """kin40k at 12,000 rows, beside scikit-learn and himalaya; in full precision, and to four digits of the RMSE."""
    data = ("kin40k", 12_000, 2000)
    own = report.run("krr_dask", ours, data=data, repeats=3, **KIN40K)
    peer = report.run("scikit-learn", scikit_learn, data=data, repeats=3, **KIN40K)
    report.target("speed over scikit-learn", peer["seconds"] / own["seconds"], least=8)
    report.run("krr_dask, tol 1e-3", ours, data=data, repeats=3, tol=1e-3, **KIN40K)
    report.run("scikit-learn, float32", scikit_learn, data=data, dtype="float32", repeats=3, **KIN40K)
    report.run("himalaya, float32", himalaya, data=data, **KIN40K)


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
def exact_25k_torch(report):
    """The same beside a dense Cholesky factorisation in PyTorch, if that is installed."""
    if has_peer("torch"):
        own = report.run("krr_dask", ours, repeats=2, **KIN40K_25K)
        peer = report.run("PyTorch, dense", torch_cholesky, **KIN40K_25K)
        report.target("RMSE less PyTorch's", abs(own["rmse"] - peer["rmse"]), most=1e-5)
        report.target("speed over PyTorch", peer["seconds"] / own["seconds"], least=15)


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
