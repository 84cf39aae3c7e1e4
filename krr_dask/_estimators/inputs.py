"""Checking what users pass to an estimator. Lazy input stays away from scikit-learn's checks, which would load it."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from krr_dask._data.arrays import dask_rows, is_lazy, lazy_array
from krr_dask._types import Array
from krr_dask.errors import InputError


def features(estimator: Any, X: Any, reset: bool) -> Any:
    """X as an array, with its width and column names recorded or checked. Values are checked by block."""
    X = _numeric(X)
    if not is_lazy(X):
        X = validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
        if sparse.issparse(X) and not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        return X
    array = lazy_array(X)
    if len(array.shape) != 2:
        raise InputError(f"X must have the shape (rows, features); got {array.shape}.")
    outline = X._meta if hasattr(X, "columns") else np.empty((0, array.shape[1]))
    validate_data(estimator, outline, reset=reset, skip_check_array=True)
    return array


def _numeric(table: Any) -> Any:
    """A data frame or series whose nullable and mixed numeric columns are plain floats."""
    if not hasattr(table, "dtypes"):
        return table
    dtypes = dict(table.dtypes.items()) if table.ndim == 2 else {table.name: table.dtype}
    if is_lazy(table) and all(dtype.kind in "biuf" for dtype in dtypes.values()):
        return table.astype("float64")
    try:
        return (
            table
            if is_lazy(table) or all(dtype.kind in "biufc" for dtype in dtypes.values())
            else table.astype("float64")
        )
    except (ValueError, TypeError) as error:
        text = [name for name, dtype in dtypes.items() if dtype.kind not in "biuf"]
        raise InputError(
            f"The columns {text} are not numeric ({error}). Code them as numbers, or use a job, which does."
        ) from error


def numbers(values: Any, name: str) -> Any:
    if is_lazy(values):
        return lazy_array(_numeric(values))
    if sparse.issparse(values):
        raise InputError(f"{name} must be dense. Convert it with toarray().")
    return check_array(values, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, input_name=name)


def require_targets(estimator: Any, y: Any) -> None:
    if y is None:
        raise InputError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")


def weights(sample_weight: Any) -> Any:
    if sample_weight is None:
        return None
    return float(sample_weight) if isinstance(sample_weight, Real) else numbers(sample_weight, "sample_weight")


def _distinct(labels: Any) -> Array:
    import pandas as pd

    labels = np.asarray(labels)
    if pd.isna(labels).any() or (labels.dtype.kind == "f" and np.isinf(labels).any()):
        raise InputError("y contains NaN, infinity or a missing label. Remove those rows.")
    distinct = pd.unique(labels.ravel())
    if distinct.dtype == object and not isinstance(distinct[0] if len(distinct) else "", str):  # a nullable column
        distinct = np.array(distinct.tolist())
    if distinct.dtype.kind != "M":
        check_classification_targets(np.tile(distinct, 3))  # repeated, since many distinct labels draw a warning
    return np.unique(distinct)


def labels(y: Any) -> tuple[Array, Any]:
    """The sorted classes, and each row's position among them."""
    if not is_lazy(y):
        y = column_or_1d(y, warn=True)
        classes = _distinct(y)
        return classes, np.searchsorted(classes, y)
    import dask

    y = dask_rows(y)
    if y.ndim != 1 and y.shape[1:] != (1,):
        raise InputError(f"y must hold one label for each row; got shape {y.shape}.")
    classes = np.unique(
        np.concatenate(
            [part for part in dask.compute(*map(dask.delayed(_distinct), y.to_delayed().ravel())) if len(part)]
        )
    )
    return classes, y.map_blocks(partial(np.searchsorted, classes), meta=np.empty((0,) * y.ndim, np.intp))
