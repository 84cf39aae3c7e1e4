"""A data frame as the input of a job's model."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.utils import check_array

from krr_dask._data.arrays import is_lazy, lazy_array
from krr_dask._data.rows import dense
from krr_dask._tables.cells import CellReader
from krr_dask._tables.coding import Coding
from krr_dask._tables.file import Batch
from krr_dask._tables.names import Header
from krr_dask._tables.table import Dialect
from krr_dask._types import Matrix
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


def coded_input(stored: dict[str, Any], X: Any) -> Any:
    """Features for a frame with the job's columns. A bare matrix serves if they were all numeric."""
    coding = Coding.from_json(stored)
    # An array of predictions has no room for a dropped row.
    coding, width = replace(coding, missing="error") if coding.missing == "drop" else coding, len(coding.one_hot())
    if isinstance(X, pd.DataFrame):
        return _encoded(X, coding)
    if is_lazy(X) and hasattr(X, "columns"):
        import dask
        import dask.array as da

        _encoded(X._meta, coding)
        blocks = [dask.delayed(dense)(dask.delayed(_encoded)(part, coding)) for part in X.to_delayed()]
        lengths = X.map_partitions(len).compute()
        return da.concatenate(
            [da.from_delayed(block, (int(n), width), float) for block, n in zip(blocks, lengths, strict=True)]
        )
    names = [column.name for column in coding.columns]
    if coding.texts or np.shape(X)[1:] != (width,):
        raise InputError(
            f"This model takes a data frame with the columns {names}; got an array of shape {np.shape(X)}."
        )
    X = lazy_array(X) if is_lazy(X) else check_array(X, accept_sparse="csr", ensure_all_finite=False)
    return coding.encode(X, []) if isinstance(X, np.ndarray) or sparse.issparse(X) and not coding.means else X
