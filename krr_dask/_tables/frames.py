"""Raw data frames: the coding that suits one, and one as the input of a model that has a coding."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.utils import check_array

from krr_dask._data import named
from krr_dask._data.aligned import Convert
from krr_dask._data.arrays import dask_rows, is_lazy, opened
from krr_dask._data.rows import as_float, dense
from krr_dask._tables.cells import CellReader
from krr_dask._tables.coding import Coding, Column, Gaps, read_features
from krr_dask._tables.deriving import report_pools, with_derived, with_levels
from krr_dask._tables.file import Batch
from krr_dask._tables.names import Header
from krr_dask._tables.table import Dialect
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: The rows from which the columns' kinds are judged.
_HEAD_ROWS = 20_000


def _arrow(series: pd.Series) -> Any:
    try:
        values = pa.array(series, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # numbers and words in one column
        values = pa.array(series.astype("string"), from_pandas=True)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _batch(frame: pd.DataFrame, names: list[str]) -> Batch:
    header = Header(list(map(str, frame.columns)), "The data frame")
    columns = {name: _arrow(frame.iloc[:, header.position(name)]) for name in names}
    return Batch(columns, len(frame), 0, "The data frame's row")


def _reader(coding: Coding) -> CellReader:
    return CellReader(Dialect(na_values=coding.na_values), fallback=coding.conventions)


def encoded(frame: pd.DataFrame, coding: Coding, quiet: bool = False) -> Matrix:
    batch, counts = _batch(frame, [column.name for column in coding.columns]), Counter[str]()
    if len(frame) == 0:
        return np.empty((0, len(coding.one_hot())))
    X, _ = coding.apply(_reader(coding), batch, np.zeros(len(frame), bool), counts)
    if not quiet:
        coding.report(counts)
    return X


def densely_encoded(frame: pd.DataFrame, coding: Coding, quiet: bool = False) -> Array:
    return dense(encoded(frame, coding, quiet))


def _first_coding(head: pd.DataFrame, categorical: list[str]) -> Coding:
    """Each column's kind, as a job would judge it. One that is empty so far goes by its type."""
    names, reader, columns = list(map(str, head.columns)), CellReader(Dialect()), []
    if len(set(names)) < len(names):
        raise InputError(f"X has the column {max(names, key=names.count)!r} twice. Give each a name of its own.")
    batch, texts = _batch(head, names), Header(names, "X").matching(categorical, "categorical column")
    for name, dtype in zip(names, head.dtypes, strict=True):
        if dtype.kind == "c":
            raise InputError(f"Complex data not supported, as in the column {name!r}.")
        kind = reader.kind(batch, name) or {"O": "text", "M": "date", "m": "date"}.get(dtype.kind, "number")
        if (
            name in texts
            or isinstance(dtype, pd.CategoricalDtype)
            or reader.has_words(batch, name)
            and kind == "number"
        ):
            kind = "text"
        width = 1 if kind == "text" else reader.numbers(batch, {name: kind})[0].shape[1]
        columns.append(Column(name, kind, width, literal=kind == "text"))
    return Coding(columns, "mean", conventions=reader.conventions)


def _tally(frame: pd.DataFrame, coding: Coding) -> tuple[Array, dict[str, Counter]]:
    """The sum, the number and the gaps of each numeric feature's values; and the rows of each text's levels."""
    if len(frame) == 0:
        return np.zeros((3, coding.numeric_width)), {column.name: Counter() for column in coding.texts}
    batch = _batch(frame, [column.name for column in coding.columns])
    numbers, texts = read_features(_reader(coding), batch, coding.columns, Gaps(batch, np.zeros(len(frame), bool)))
    counted = (pc.value_counts(text).flatten() for text in texts)
    counts = [Counter(dict(zip(levels.to_pylist(), rows.to_pylist(), strict=True))) for levels, rows in counted]
    return _sums(numbers), {column.name: own for column, own in zip(coding.texts, counts, strict=True)}


def _sums(numbers: Array) -> Array:
    gaps = np.isnan(numbers).sum(axis=0)
    return np.array([np.nansum(numbers, axis=0, dtype=float), len(numbers) - gaps, gaps])


def _filled(coding: Coding, sums: Array) -> Coding:
    means = sums[0] / np.maximum(sums[1], 1)
    return with_derived(replace(coding, means=means.tolist()), means, sums[2] > 0)


def frame_coding(frame: Any, categorical: list[str]) -> Coding:
    """For the learned kernel, from a pandas or Dask frame."""
    if 0 in (len(frame.columns), len(head := _head(frame))):
        raise InputError(f"X has {len(head)} rows and {len(frame.columns)} columns. Give it at least one of each.")
    coding = _first_coding(head, categorical)
    if named.is_dask_frame(frame):
        import dask

        parts = dask.compute(*(dask.delayed(_tally)(own, coding) for own in frame.to_delayed()))
    else:
        parts = [_tally(frame, coding)]
    counts = {own.name: sum((part[own.name] for _, part in parts), Counter[str]()) for own in coding.texts}
    report_pools(coding := with_levels(coding, counts, learned=True), counts)
    return _filled(coding, np.sum([sums for sums, _ in parts], axis=0))


def _head(frame: Any) -> pd.DataFrame:
    if not named.is_dask_frame(frame):
        return frame.iloc[:: 1 + len(frame) // _HEAD_ROWS]
    heads = (frame.partitions[number].compute() for number in range(frame.npartitions))
    return _head(next((own for own in heads if len(own)), frame._meta))


def matrix_coding(X: Array) -> Coding:
    """The same for an array, which may have gaps."""
    return _filled(Coding([Column("X", "vector", X.shape[1])], "mean"), _sums(np.where(np.isinf(X), 0, X)))


def _on_block(numbers: Matrix, coding: Coding) -> Array:
    return dense(coding.encode(as_float(dense(numbers)), []))


def coded_input(stored: dict[str, Any], X: Any) -> tuple[Any, Convert]:
    """Features for a frame with the job's columns. A bare matrix serves if they were all numeric.

    A Dask frame comes back as it is, for the function that is also returned to code each partition.
    """
    coding = Coding.from_json(stored)
    # An array of predictions has no room for a dropped row.
    coding, width = replace(coding, missing="error") if coding.missing == "drop" else coding, coding.numeric_width
    convert, names = partial(densely_encoded, coding=coding), [column.name for column in coding.columns]
    if isinstance(X, pd.DataFrame):
        return encoded(X, coding), convert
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
    if is_lazy(X) and (coding.flags or coding.cycles):
        X, encode = dask_rows(X), partial(_on_block, coding=coding)
        return X.map_blocks(encode, chunks=(X.chunks[0], (len(coding.one_hot()),)), meta=np.empty((0, 0))), convert
    if sparse.issparse(X) and (coding.flags or coding.cycles):
        X = X.astype(float)  # a copy, which is filled in
        return coding.encode(X, []), convert
    plain = isinstance(X, np.ndarray) or sparse.issparse(X) and not coding.means
    return coding.encode(X, []) if plain else X, convert
