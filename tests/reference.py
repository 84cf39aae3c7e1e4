"""Naive answers that share no code with the package."""

import numpy as np
from scipy.spatial.distance import cdist


def rbf(X, Z, gamma):
    return np.exp(-gamma * cdist(X, Z, "sqeuclidean"))


def matern(X, Z, scale, nu):
    t = np.sqrt(2 * nu) * cdist(X / scale, Z / scale)
    return {0.5: 1, 1.5: 1 + t, 2.5: 1 + t + t * t / 3}[nu] * np.exp(-t)


def field(rows, features=2, seed=0, noise=0.1):
    random = np.random.default_rng(seed)
    X = random.random((rows, features))
    return X, np.sin(7 * X[:, 0]) * np.cos(5 * X[:, -1]) + 3 * X[:, 0] + noise * random.normal(size=rows)


def kriging(kernel, terms, X, y, noise, Z):
    """Universal kriging from its bordered system: the mean, the covariance, the trend and the signal variance."""
    H, n = terms(X), len(X)
    bordered = np.block([[kernel(X, X) + noise * np.eye(n), H], [H.T, np.zeros((H.shape[1],) * 2)]])
    cross = np.vstack([kernel(X, Z), terms(Z).T])
    solved = np.linalg.solve(bordered, np.column_stack([np.append(y, np.zeros(H.shape[1])), cross]))
    signal = y @ solved[:n, 0] / (n - H.shape[1] * (H.shape[1] > 1))
    return cross.T @ solved[:, 0], signal * (kernel(Z, Z) - cross.T @ solved[:, 1:]), solved[n:, 0], signal


def smooth_data(rows, features=4, targets=None, seed=0, noise=0.1):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features))
    y = np.sin(X @ random.normal(size=(features, targets or 1)) / np.sqrt(features) * 2)
    y += noise * random.normal(size=y.shape)
    y = (y - y.mean(axis=0)) / y.std(axis=0)
    return X, y if targets else y[:, 0]


def ridge(K, y, alpha, w=None, intercept=False):
    """Coefficients and intercept from the bordered stationarity conditions, for one target."""
    n = len(y)
    w = np.ones(n) if w is None else w
    A = w[:, None] * K + alpha * np.eye(n)
    if not intercept:
        return np.linalg.solve(A, w * y), 0.0
    solved = np.linalg.solve(np.block([[A, w[:, None]], [np.ones((1, n)), np.zeros((1, 1))]]), np.append(w * y, 0))
    return solved[:-1], solved[-1]


def every_row_solvers(X):
    """Settings under which each solver gives the exact kernel model."""
    return {
        "dense": {"solver": "dense"},
        "cg": {"solver": "cg", "tol": 1e-10},
        "cg-stored": {"solver": "cg", "tol": 1e-10, "tiles": "zarr"},
        "nystrom-gram": {"solver": "nystrom", "centers": X, "route": "gram"},
        "nystrom-cg": {"solver": "nystrom", "centers": X, "route": "cg", "tol": 1e-11},
    }


EXACT_MODELS = list(every_row_solvers(None))
