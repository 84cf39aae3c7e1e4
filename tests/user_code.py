"""A user's own kernel, loss and feature map, importable by name."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from krr_dask.kernels import RBF, Kernel
from krr_dask.losses import Loss


@dataclass(frozen=True)
class Cauchy(Kernel):
    width: float = 1.0

    def __call__(self, X, Z):
        return 1 / (1 + cdist(X, Z, "sqeuclidean") / self.width)


@dataclass(frozen=True)
class LogCosh(Loss):
    def value(self, f, y):
        return np.logaddexp(f - y, y - f) - np.log(2)

    def gradient(self, f, y):
        return np.tanh(f - y)

    def curvature(self, f, y):
        return 1 - np.tanh(f - y) ** 2


def squares(X):
    return np.hstack([X, X**2])


def on_two_rows(x, z, power=1):
    return (x @ z + 1) ** power


class Sharpened(RBF):
    def __call__(self, X, Z):
        return 2 * super().__call__(X, Z) ** 2
