"""Checking what users pass to an estimator. Lazy input stays away from scikit-learn's checks, which would load it."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from krr_dask._data import named
from krr_dask._data.arrays import BLOCK_BYTES, dask_rows, is_lazy, opened, rows_from_arrays
from krr_dask._data.converted import ConvertedRows
from krr_dask._data.rows import Rows
from krr_dask._runtime.budget import default_memory, parse_memory
from krr_dask._types import Array
from krr_dask.errors import InputError

#: Features are made at once if they take at most this share of the memory limit, and otherwise a block at a time.
_SHARE_MADE_AT_ONCE = 0.05


def received(**given: Any) -> dict[str, Any]:
    """Return X and what goes with its rows, as pandas, xarray or plainer arrays with the rows first."""
    return named.rows_first({name: named.received(value, name) for name, value in given.items()})


def names_of(X: Any, y: Any) -> dict[str, list[str]]:
    """Return the names that later inputs are matched to, as JSON data."""
    names = {"features": named.column_names(X), "targets": named.column_names(y)}
    names |= {"dims": list(map(str, named.dims(X))), "target_dims": list(map(str, named.dims(y)))}
    if named.is_frame(y) and y.ndim == 1 and isinstance(y.name, str):
        names["target"] = [y.name]
    return {kind: found for kind, found in names.items() if found}


def named_parameters(parameters: dict[str, Any], names: dict[str, list[str]]) -> dict[str, Any]:
    """Return an estimator's parameters, with those that carry names in the order of X's or y's columns."""
    features = names.get("features")
    changed = dict(parameters)
    for name in ("alpha", "lam"):
        if name in parameters:
            changed[name] = named.vector(parameters[name], names.get("targets"), name, "the columns of y")
    if "length_scale" in parameters:
        changed["length_scale"] = named.vector(parameters["length_scale"], features, "length_scale", "the columns of X")
    scales = parameters.get("length_scales")
    if isinstance(scales, list | tuple):
        changed["length_scales"] = [
            named.vector(scale, features, "length_scales", "the columns of X") for scale in scales
        ]
    elif scales is not None:
        changed["length_scales"] = _like_x(scales, names, "length_scales")
    if "centers" in parameters:
        changed["centers"] = _like_x(parameters["centers"], names, "centers")
    return changed


def _like_x(value: Any, names: dict[str, list[str]], what: str) -> Any:
    """Return the parameter called ``what``, which has a column for each feature, in the order of X's columns."""
    value = named.bare(named.columns_like(value, names.get("features"), names.get("dims"), what, "the columns of X"))
    value = opened(value, what)
    if is_lazy(value) and not named.is_frame(value):
        return named.bare(dask_rows(value).compute())  # scikit-learn's conversion would drop a mask
    return value.to_numpy() if what == "length_scales" and named.is_frame(value) else value


def bytes_made_at_once(estimator: Any) -> float:
    """Return the size of the largest array of features that may be made before there is a plan."""
    limit = estimator.memory_limit
    return _SHARE_MADE_AT_ONCE * (default_memory() if limit is None else parse_memory(limit))


def _needs_large_copy(estimator: Any, X: Any) -> bool:
    """Tell whether X is a dense pandas frame whose array would be new, and too large to make at once."""
    if not named.is_frame(X) or X.ndim != 2 or 8 * X.size <= BLOCK_BYTES or hasattr(X, "sparse"):
        return False
    head = X.iloc[:2]
    is_view = head.dtypes.iloc[0].kind in "biuf" and np.may_share_memory(head.to_numpy(), head.to_numpy())
    return not is_view and 8 * X.size > bytes_made_at_once(estimator)


def features(estimator: Any, X: Any, reset: bool) -> Any:
    """Return X as an array or a Dask frame, and record or check its width and names. Its values are checked later."""
    X = opened(named.bare(X), "X")
    if is_lazy(X):
        if X.ndim != 2:
            raise InputError(f"X must have the shape (rows, features); got {X.ndim} dimension(s).")
        if not named.is_dask_frame(X) and np.isnan(X.shape[1]):
            X = dask_rows(X)
        outline = X._meta if named.is_dask_frame(X) else np.empty((0, X.shape[1]))
        validate_data(estimator, outline, reset=reset, skip_check_array=True)
        return X
    if _needs_large_copy(estimator, X):
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        return ConvertedRows(X, named.floats, X.shape[1])
    X = validate_data(estimator, _numeric(X), reset=reset, accept_sparse="csr", ensure_all_finite=False)
    if sparse.issparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _numeric(X: Any) -> Any:
    """Return X, as a frame of floats if it is a frame with columns that are not of a numeric type."""
    if not named.is_frame(X) or X.ndim != 2 or all(dtype.kind in "biufc" for dtype in X.dtypes):
        return X
    import pandas as pd

    return pd.DataFrame(named.floats(X), columns=X.columns, copy=False)


def numbers(values: Any, name: str) -> Any:
    if is_lazy(values):
        return values
    if sparse.issparse(values):
        raise InputError(f"{name} must be dense. Convert it with toarray().")
    return check_array(values, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, input_name=name)


def require_targets(estimator: Any, y: Any) -> None:
    if y is None:
        raise InputError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")


def rows_of(given: dict[str, Any], y: Any) -> Rows:
    """Return aligned inputs as blocked rows, with these numbers for their targets."""

    def by_row(name: str) -> Any:
        values = given.get(name)
        if values is None or isinstance(values, Real):
            return None if values is None else float(values)
        if isinstance(values, str):
            raise InputError(f"{name} must be numbers, one for each row; got {values!r}. Pass the column itself.")
        return numbers(values, name)

    return rows_from_arrays(given["X"], y, by_row("sample_weight"), by_row("noise_variance"))


def _distinct(labels: Any) -> Array:
    """Return the distinct labels, sorted, and refuse any that cannot be a class."""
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


def _all_classes(found: Array, known: Any) -> Array:
    """Return the classes that are known, once it is clear that they include those found; or else the latter."""
    if known is None:
        return found
    known = _distinct(known)
    unknown = sorted(set(found.tolist()) - set(known.tolist()))
    if unknown:
        raise InputError(
            f"y has the label {unknown[0]!r}, which is not among the classes {known.tolist()}. Give every class as "
            "classes to the first call of partial_fit, or call fit with all the rows."
        )
    return known


def labels(y: Any, known: Any = None) -> tuple[Array, Any]:
    """Return the sorted classes, and each row's position among them. ``known`` lists them, if y may lack some."""
    if not is_lazy(y):
        y = column_or_1d(y, warn=True)
        classes = _all_classes(_distinct(y), known)
        return classes, np.searchsorted(classes, y)
    import dask

    y = dask_rows(y)
    if y.ndim != 1 and y.shape[1:] != (1,):
        raise InputError(f"y must hold one label for each row; got shape {y.shape}.")
    by_block = dask.compute(*map(dask.delayed(_distinct), y.to_delayed().ravel()))
    classes = _all_classes(np.unique(np.concatenate([found for found in by_block if len(found)])), known)
    return classes, y.map_blocks(partial(np.searchsorted, classes), meta=np.empty((0,) * y.ndim, np.intp))


def group_codes(groups: Any, count: int, sort: bool = False) -> Array:
    """Return a number for each row's group. With ``sort`` they follow the order of the labels."""
    import pandas as pd

    groups = np.asarray(named.bare(named.received(groups, "groups")))
    if groups.shape != (count,):
        raise InputError(f"groups must have one label for each of the {count:,} rows; got the shape {groups.shape}.")
    codes, _ = pd.factorize(groups, sort=sort)
    if codes.min() < 0:
        raise InputError(f"groups is missing in row {codes.argmin()}. Give every row a group, if need be its own.")
    return codes
