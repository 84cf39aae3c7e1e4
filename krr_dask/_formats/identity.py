"""What makes two fits the same, so that one may use the other's checkpoints, tiles or finished model.

Stored work is found by digests of these values. The keys of format 1 always count, defaults included, and their
lists never change. A later key counts only where it is set, so adding one leaves every stored digest as it was.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from pydantic import BaseModel
from scipy import sparse

from krr_dask._runtime.context import digest
from krr_dask._settings import OPERATIONAL, Search, Settings
from krr_dask._specs import describe
from krr_dask._types import Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel

MODEL_KEYS = frozenset(
    {"alpha", "lam", "kernel", "gamma", "degree", "coef0", "kernel_params", "length_scale", "nu", "fit_intercept"}
    | {"standardize", "solver", "n_components", "centers", "route", "block_size", "tol", "max_iter", "random_state"}
    | {"task", "loss", "delta", "quantile", "epsilon", "class_weight"}
)
TUNE_KEYS = frozenset({"alphas", "lams", "gammas", "length_scales", "length_scale", "cv", "alpha_per_target"})
TEXT_KEYS = frozenset({"encoding", "delimiter", "decimal", "date_format", "na_values"})
DATA_KEYS = TEXT_KEYS | {"target", "features", "exclude", "id", "categorical", "weight", "split", "missing"}


def counted(values: Mapping[str, Any], defaults: Mapping[str, Any], format_1: frozenset[str]) -> dict[str, Any]:
    """The values of format 1's keys, and of later keys that differ from their defaults."""
    return {
        name: value
        for name, value in values.items()
        if name in format_1 or _identity(value) != _identity(defaults[name])
    }


def counted_keys(section: BaseModel, format_1: frozenset[str], without: frozenset[str] = frozenset()) -> dict[str, Any]:
    defaults = {name: field.default for name, field in type(section).model_fields.items()}
    return counted({name: value for name, value in section if name not in without}, defaults, format_1)


def _identity(value: Any) -> Any:
    """JSON data that changes whenever the value does."""
    if sparse.issparse(value) or isinstance(value, np.ndarray):
        return tokenize(value)
    try:
        return describe(value)
    except InputError:
        return hashlib.sha256(tokenize(value).encode()).hexdigest()


def answer_settings(settings: Settings) -> dict[str, Any]:
    """The settings that decide the answer."""
    return counted_keys(settings, MODEL_KEYS, OPERATIONAL)


def settings_identity(settings: Settings) -> dict[str, Any]:
    values = answer_settings(settings)
    if isinstance(settings.class_weight, dict):
        values["class_weight"] = sorted((str(label), float(weight)) for label, weight in settings.class_weight.items())
    return {name: _identity(value) for name, value in values.items()}


def search_identity(search: Search, without: frozenset[str] = frozenset()) -> dict[str, Any]:
    return counted_keys(search, TUNE_KEYS, without)


def hash_rows(hasher: Any, X: Matrix) -> None:
    for array in (
        (X.data, X.indices.astype(np.int64), np.diff(X.indptr).astype(np.int64)) if sparse.issparse(X) else (X,)
    ):
        hasher.update(np.ascontiguousarray(array))


def kernel_identity(kernel: BoundKernel, sample: Matrix) -> str:
    """A digest of the kernel's parameters and of what it computes, so that edited code is noticed too."""
    values = kernel.tile(sample[:24], sample[:24]).matrix().astype(np.float32)
    return digest(kernel.stored_name(), hashlib.sha256(values.tobytes()).hexdigest())
