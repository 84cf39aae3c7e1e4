"""Kernel ridge regression, and kernel learning with other convex losses, for data bigger than memory."""

import importlib
from typing import TYPE_CHECKING, Any

from krr_dask._version import __version__

if TYPE_CHECKING:
    from krr_dask import errors, kernels, losses
    from krr_dask._estimators.auto import AutoKernelClassifier, AutoKernelRegressor
    from krr_dask._estimators.convex import KernelClassifier, KernelRegressor
    from krr_dask._estimators.convex_tuned import KernelClassifierCV, KernelRegressorCV
    from krr_dask._estimators.lazy_matrix import kernel_matrix
    from krr_dask._estimators.loading import load_model
    from krr_dask._estimators.ridge import KernelRidge, KernelRidgeCV

__all__ = [
    "AutoKernelClassifier",
    "AutoKernelRegressor",
    "KernelClassifier",
    "KernelClassifierCV",
    "KernelRegressor",
    "KernelRegressorCV",
    "KernelRidge",
    "KernelRidgeCV",
    "__version__",
    "errors",
    "kernel_matrix",
    "kernels",
    "load_model",
    "losses",
]

# Imported on first use, so that the command line starts without the numerical libraries.
_HOMES = {
    "AutoKernelClassifier": "_estimators.auto",
    "AutoKernelRegressor": "_estimators.auto",
    "KernelClassifierCV": "_estimators.convex_tuned",
    "KernelRegressorCV": "_estimators.convex_tuned",
    "KernelClassifier": "_estimators.convex",
    "KernelRegressor": "_estimators.convex",
    "KernelRidge": "_estimators.ridge",
    "KernelRidgeCV": "_estimators.ridge",
    "kernel_matrix": "_estimators.lazy_matrix",
    "load_model": "_estimators.loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
