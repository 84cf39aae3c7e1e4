"""A data frame as the input of a job's model."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.utils import check_array

from krr_dask._data import named
from krr_dask._data.aligned import Convert
from krr_dask._data.arrays import is_lazy, opened
from krr_dask._data.rows import dense
from krr_dask._tables.cells import CellReader
from krr_dask._tables.coding import Coding
from krr_dask._tables.file import Batch
from krr_dask._tables.names import Header
from krr_dask._tables.table import Dialect
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError


def _arrow(series: pd.Series) -> Any:
    try:
        values = pa.array(series, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # numbers and words in one column
        values = pa.array(series.astype("string"), from_pandas=True)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _encoded(frame: pd.DataFrame, coding: Coding) -> Matrix:
    header = Header(list(map(str, frame.columns)), "The data frame")
    columns = {column.name: _arrow(frame.iloc[:, header.position(column.name)]) for column in coding.columns}
    if len(frame) == 0:
        return np.empty((0, len(coding.one_hot())))
    reader, counts = CellReader(Dialect(na_values=coding.na_values), fallback=coding.conventions), Counter[str]()
    X, _ = coding.apply(
        reader, Batch(columns, len(frame), 0, "The data frame's row"), np.zeros(len(frame), bool), counts
    )
    coding.report(counts)
    return X


def _dense(frame: pd.DataFrame, coding: Coding) -> Array:
    return dense(_encoded(frame, coding))


def coded_input(stored: dict[str, Any], X: Any) -> tuple[Any, Convert]:
    """Features for a frame with the job's columns. A bare matrix serves if they were all numeric.

    A Dask frame comes back as it is, for the function that is also returned to code each partition.
    """
    coding = Coding.from_json(stored)
    # An array of predictions has no room for a dropped row.
    coding, width = replace(coding, missing="error") if coding.missing == "drop" else coding, len(coding.one_hot())
    convert, names = partial(_dense, coding=coding), [column.name for column in coding.columns]
    if isinstance(X, pd.DataFrame):
        return _encoded(X, coding), convert
    if named.is_dask_frame(X) and X.ndim == 2:
        convert(X._meta)
        return X, convert
    if len(names) == width:
        X = named.matched(X, 1, names, "X", "the job's columns")
    X = opened(named.bare(X), "X")
    if coding.texts or np.shape(X)[1:] != (width,):
        raise InputError(
            f"This model takes a data frame with the columns {names}; got an array of shape {np.shape(X)}."
        )
    X = X if is_lazy(X) else check_array(X, accept_sparse="csr", ensure_all_finite=False)
    plain = isinstance(X, np.ndarray) or sparse.issparse(X) and not coding.means
    return coding.encode(X, []) if plain else X, convert
