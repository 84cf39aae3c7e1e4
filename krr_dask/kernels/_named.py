"""From scikit-learn's kernel arguments to a kernel object."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.checks import nearest
from krr_dask._data.rows import dense
from krr_dask._data.stored_matrix import StoredMatrix
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError, SettingWarning
from krr_dask.kernels import _similarity as similarity
from krr_dask.kernels._base import Kernel
from krr_dask.kernels._bound import Blockwise, BoundKernel, Space, Traits, standardized
from krr_dask.kernels._distance import RBF, Laplacian, Matern

#: The arguments that shape a named kernel, with their defaults.
ARGUMENTS: dict[str, Any] = {
    "gamma": None,
    "degree": 3,
    "coef0": 1,
    "kernel_params": None,
    "length_scale": None,
    "nu": 1.5,
}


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

    def _bound(self, space: Space) -> BoundKernel:
        return standardized(Blockwise(Traits(costs.ROW_FUNCTION_ENTRY), self, self, self.diagonal), space)


@dataclass(frozen=True)
class BlockFunction(Kernel):
    """One of scikit-learn's Gaussian-process kernels, which take two dense blocks."""

    function: Callable[[Array, Array], Array]

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return self.function(dense(X), dense(Z))


def row_numbers(X: Matrix) -> Array:
    """Return the numbers that a precomputed kernel's rows end in."""
    return dense(X[:, -1:]).ravel().astype(np.intp)


def _stored_entries(matrix: StoredMatrix, X: Matrix, Z: Matrix) -> Array:
    return matrix.take(row_numbers(X), row_numbers(Z))


def _stored_diagonal(matrix: StoredMatrix, X: Matrix) -> Array:
    return matrix.diagonal(row_numbers(X))


@dataclass(frozen=True)
class Precomputed(Kernel):
    """Rows are rows of the kernel matrix, each followed by its own row number, so every solver can index them."""

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return dense(X[:, row_numbers(Z)])

    def _bound(self, space: Space) -> BoundKernel:
        matrix = space.matrix
        traits = Traits(costs.GIVEN_ENTRY, precomputed=True, matrix=matrix)
        if matrix is None:
            return Blockwise(traits, self, self)
        return Blockwise(traits, partial(_stored_entries, matrix), self, partial(_stored_diagonal, matrix))


@dataclass(frozen=True)
class Family:
    """What is known of the ``kernel`` argument before the data is."""

    #: The arguments that have an effect. Those that take a ``length_scale`` can also learn it.
    takes: tuple[str, ...] = ()
    #: The kernel, from the arguments with gamma's default filled in, and the number of features.
    make: Callable[[Mapping[str, Any], int], Kernel] | None = None
    default_gamma: float | None = None
    precomputed: bool = False
    #: Whether tuning makes the kernel. ``make`` then gives one that costs as much, for the plan.
    learned: bool = False
    #: Whether it is an object or a nested kernel, whose scales and weights can all be learned.
    composed: bool = False

    def gamma(self, given: float | None, features: int) -> float | None:
        if "gamma" not in self.takes:
            return None
        return self.default_gamma or 1 / features if given is None else given


def _scale(arguments: Mapping[str, Any], default: Callable[[float], float]) -> Any:
    """Return the given length scale, or else ``default`` applied to one over gamma."""
    scale = arguments["length_scale"]
    return default(1 / max(arguments["gamma"] or 0, 1e-150)) if scale is None else scale


_POLYNOMIAL = Family(
    ("gamma", "degree", "coef0"), lambda a, _: similarity.Polynomial(a["gamma"], a["degree"], a["coef0"])
)
FAMILIES = {
    "linear": Family((), lambda *_: similarity.Linear()),
    "rbf": Family(("gamma", "length_scale"), lambda a, _: RBF(_scale(a, lambda width: math.sqrt(width / 2)))),
    "laplacian": Family(("gamma", "length_scale"), lambda a, _: Laplacian(_scale(a, float))),
    "poly": _POLYNOMIAL,
    "polynomial": _POLYNOMIAL,
    "sigmoid": Family(("gamma", "coef0"), lambda a, _: similarity.Sigmoid(a["gamma"], a["coef0"])),
    "chi2": Family(("gamma",), lambda a, _: similarity.Chi2(a["gamma"]), default_gamma=1.0),
    "matern": Family(("length_scale", "nu"), lambda a, width: Matern(_scale(a, lambda _: math.sqrt(width)), a["nu"])),
    "cosine": Family((), lambda *_: similarity.Cosine()),
    "additive_chi2": Family((), lambda *_: similarity.AdditiveChi2()),
    "tanimoto": Family((), lambda *_: similarity.Tanimoto()),
    "precomputed": Family((), lambda *_: Precomputed(), precomputed=True),
    "learned": Family((), lambda *_: Matern() + Matern(nu=0.5) + Laplacian(), learned=True),
}


def _from_scikit_learn(kernel: Any) -> bool:
    return type(kernel).__module__.startswith("sklearn.gaussian_process")


def family(kernel: Any) -> Family:
    if isinstance(kernel, str):
        return FAMILIES.get(kernel, Family())
    if isinstance(kernel, Kernel | dict):
        return Family(composed=True)
    return Family() if _from_scikit_learn(kernel) else Family(("kernel_params",))


def names_taking(argument: str) -> tuple[str, ...]:
    return tuple(name for name, known in FAMILIES.items() if argument in known.takes)


def check_arguments(kernel: Any, gamma: Any, length_scale: Any, kernel_params: Any) -> None:
    """Refuse arguments that contradict each other."""
    if not isinstance(kernel, str):
        if not (callable(kernel) or isinstance(kernel, dict)):
            raise InputError(f"kernel must be a name, a Kernel or a function of two rows; got {kernel!r}.")
    elif kernel == "periodic":
        raise InputError("The periodic kernel needs its period: kernels.Periodic(24), or {name: periodic, period: 24}.")
    elif kernel not in FAMILIES:
        raise InputError(f"Unknown kernel {kernel!r}. {nearest(kernel, FAMILIES)}")
    if gamma is not None and length_scale is not None:
        raise InputError("gamma and length_scale both set the kernel's width. Give only one.")
    if gamma is not None and (kernel == "matern" or isinstance(kernel, Kernel | dict)):
        raise InputError("The matern kernel and kernel objects take no gamma. Set the kernel's length_scale instead.")
    learns = isinstance(length_scale, str) and family(kernel).composed
    if length_scale is not None and "length_scale" not in family(kernel).takes and not learns:
        raise InputError(
            f"length_scale applies to the kernels {names_taking('length_scale')}, not to {kernel!r}. Leave it out."
        )
    if kernel_params and isinstance(kernel, str | Kernel | dict):
        raise InputError("kernel_params go only to a kernel that is a function. Set gamma, degree or coef0 directly.")


def warn_of_idle_arguments(kernel: Any, arguments: Mapping[str, Any]) -> None:
    """Warn of arguments that have no effect on this kernel. Scikit-learn ignores them too, so they are no error."""
    for name, value in arguments.items():
        if name not in family(kernel).takes and value not in (ARGUMENTS[name], {}, "auto", "per_feature", "full"):
            message = f"{name}={value!r} has no effect with the kernel {kernel!r}. Leave it out."
            warnings.warn(message, SettingWarning, stacklevel=3)
    if _from_scikit_learn(kernel):
        parts = [kernel, *kernel.get_params().values()]
        if noise := [part for part in parts if type(part).__name__ == "WhiteKernel"]:
            warnings.warn(
                f"{noise[0]!r} has no effect, since a model adds its noise through the penalty. Take it out of the "
                "kernel, and add its level to alpha.",
                SettingWarning,
                stacklevel=3,
            )


def make_kernel(kernel: Any, features: int, planning: bool = False, **given: Any) -> Kernel:
    """Return the kernel object for a ``kernel`` argument. The ``given`` keywords are among ``ARGUMENTS``."""
    if unknown := given.keys() - ARGUMENTS.keys():
        raise TypeError(f"Unknown kernel argument {unknown.pop()!r}; there are {', '.join(ARGUMENTS)}.")
    arguments = ARGUMENTS | given
    kind = family(kernel)
    check_arguments(kernel, arguments["gamma"], arguments["length_scale"], arguments["kernel_params"])
    if kind.learned and not planning:
        raise InputError("The learned kernel is made in a fit. Use the kernel_ of a fitted AutoKernelRegressor.")
    if kind.make is None:
        if _from_scikit_learn(kernel):
            return BlockFunction(kernel)
        return kernel if isinstance(kernel, Kernel) else RowFunction(kernel, arguments["kernel_params"] or {})
    if not (arguments["gamma"] or 0) >= 0:
        raise InputError(f"gamma must be zero or more; got {arguments['gamma']}.")
    return kind.make(arguments | {"gamma": kind.gamma(arguments["gamma"], features)}, features)
