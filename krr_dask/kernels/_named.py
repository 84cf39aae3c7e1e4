"""From scikit-learn's kernel arguments to a kernel object."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.checks import nearest
from krr_dask._data.rows import dense
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels import _similarity as similarity
from krr_dask.kernels._base import Kernel
from krr_dask.kernels._distance import RBF, Laplacian, Matern

DISTANCE_NAMES = ("rbf", "laplacian", "matern")
GAMMA_NAMES = ("rbf", "laplacian", "poly", "polynomial", "sigmoid", "chi2")
NAMES = ("linear", *GAMMA_NAMES, "matern", "cosine", "additive_chi2", "tanimoto", "precomputed")


@dataclass(frozen=True)
class RowFunction(Kernel):
    """A scikit-learn style callable on two rows."""

    function: Callable[..., float]
    parameters: dict[str, Any]

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        zs = list(Z)
        return np.array([[self.function(x, z, **self.parameters) for z in zs] for x in X], dtype=float).reshape(
            X.shape[0], len(zs)
        )

    def diagonal(self, X: Matrix) -> Array:
        return np.array([self.function(x, x, **self.parameters) for x in X], dtype=float).ravel()

    def _entry_seconds(self, features: float) -> float:
        return 5e-6


@dataclass(frozen=True)
class BlockFunction(Kernel):
    """One of scikit-learn's Gaussian-process kernels, which take two dense blocks."""

    function: Callable[[Array, Array], Array]

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return self.function(dense(X), dense(Z))


@dataclass(frozen=True)
class Precomputed(Kernel):
    """Rows are rows of the kernel matrix, each followed by its own row number, so every solver can index them."""

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return dense(X[:, dense(Z[:, -1:]).ravel().astype(np.intp)])

    def _entry_seconds(self, features: float) -> float:
        return 3e-9


def check_arguments(kernel: Any, gamma: Any, length_scale: Any, kernel_params: Any) -> None:
    """Refuse arguments that contradict each other, or that would be ignored."""
    if not isinstance(kernel, str):
        if not callable(kernel):
            raise InputError(f"kernel must be a name, a Kernel or a function of two rows; got {kernel!r}.")
    elif kernel not in NAMES:
        raise InputError(f"Unknown kernel {kernel!r}. {nearest(kernel, NAMES)}")
    if gamma is not None and length_scale is not None:
        raise InputError("gamma and length_scale both set the kernel's width. Give only one.")
    if gamma is not None and (kernel == "matern" or isinstance(kernel, Kernel)):
        raise InputError("The matern kernel and kernel objects take no gamma. Set the kernel's length_scale instead.")
    if length_scale is not None and kernel not in DISTANCE_NAMES:
        raise InputError(f"length_scale applies to the kernels {DISTANCE_NAMES}, not to {kernel!r}. Leave it out.")
    if kernel_params and isinstance(kernel, str | Kernel):
        raise InputError("kernel_params go only to a kernel that is a function. Set gamma, degree or coef0 directly.")


def make_kernel(
    kernel: Any,
    features: int,
    *,
    gamma: float | None = None,
    degree: float = 3,
    coef0: float = 1,
    kernel_params: dict[str, Any] | None = None,
    length_scale: Any = None,
    nu: float = 1.5,
) -> Kernel:
    check_arguments(kernel, gamma, length_scale, kernel_params)
    if not isinstance(kernel, str):
        if type(kernel).__module__.startswith("sklearn.gaussian_process"):
            return BlockFunction(kernel)
        return kernel if isinstance(kernel, Kernel) else RowFunction(kernel, kernel_params or {})
    if gamma is not None and not gamma >= 0:
        raise InputError(f"gamma must be zero or more; got {gamma}.")
    if gamma is None:
        gamma = 1.0 if kernel == "chi2" else 1 / features
    if kernel in DISTANCE_NAMES:
        if length_scale is None:
            width = 1 / max(gamma, 1e-150)
            length_scale = {"rbf": math.sqrt(width / 2), "laplacian": width, "matern": math.sqrt(features)}[kernel]
        made = Matern(length_scale, nu) if kernel == "matern" else (RBF if kernel == "rbf" else Laplacian)(length_scale)
        made._scales(features)
        return made
    return {
        "linear": similarity.Linear(),
        "poly": similarity.Polynomial(gamma, degree, coef0),
        "polynomial": similarity.Polynomial(gamma, degree, coef0),
        "cosine": similarity.Cosine(),
        "sigmoid": similarity.Sigmoid(gamma, coef0),
        "chi2": similarity.Chi2(gamma),
        "additive_chi2": similarity.AdditiveChi2(),
        "tanimoto": similarity.Tanimoto(),
        "precomputed": Precomputed(),
    }[kernel]
