"""Raw data frames: the coding that suits one, and one as the input of a model that has a coding."""

from collections import Counter
from contextlib import suppress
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
from krr_dask._data.converted import ConvertedRows, row_slices
from krr_dask._data.rows import BLOCK_BYTES, as_float, dense
from krr_dask._tables.arrow_values import legible
from krr_dask._tables.cells import CellReader, Known
from krr_dask._tables.coding import Coding, Column, Gaps, numeric_kinds, read_features
from krr_dask._tables.deriving import report_pools, with_derived, with_levels
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import Batch
from krr_dask._tables.names import Header
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: The rows from which the columns' kinds are judged.
_HEAD_ROWS = 20_000


def _storable(series: pd.Series) -> pd.Series:
    """Return a column in the machine's byte order, and with intervals, such as those of ``pandas.cut``, as text."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype) and isinstance(dtype.categories, pd.IntervalIndex):
        return series.cat.rename_categories(str)
    if isinstance(dtype, pd.IntervalDtype):
        return series.astype("string")
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        return series.astype(dtype.newbyteorder("="))
    return series


def _arrow(series: pd.Series) -> Any:
    if series.dtype.kind == "c":
        raise InputError(f"Complex data not supported, as in the column {series.name!r}.")
    try:
        values = pa.array(_storable(series), from_pandas=True)
    except (pa.ArrowException, OverflowError):  # such as numbers and words in one column
        values = pa.array(series.astype("string"), from_pandas=True)
    return legible(values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values)


def _batch(frame: pd.DataFrame, names: list[str], first_row: int = 0) -> Batch:
    header = Header(list(map(str, frame.columns)), "The data frame")
    columns = {name: _arrow(frame.iloc[:, header.position(name)]) for name in names}
    return Batch(columns, len(frame), first_row, "The data frame's row")


def _reader(coding: Coding) -> CellReader:
    return CellReader(Dialect(na_values=coding.na_values), fallback=coding.conventions)


def _block_reader(frame: pd.DataFrame, coding: Coding) -> CellReader:
    """Return a reader that knows how the whole frame writes dates and numbers, which one block may leave open."""
    reader = _reader(coding)
    kinds = numeric_kinds(coding.columns)
    with suppress(InputError):  # the block that holds the fault names its row
        reader.numbers(_batch(_head(frame), list(kinds)), kinds)
    return reader


def _features(frame: pd.DataFrame, coding: Coding, reader: CellReader, counts: Counter, first_row: int = 0) -> Matrix:
    batch = _batch(frame, [column.name for column in coding.columns], first_row)
    if len(frame) == 0:
        return np.empty((0, len(coding.one_hot())))
    return coding.apply(reader, batch, np.zeros(len(frame), bool), counts)[0]


def _features_again(frame: pd.DataFrame, coding: Coding, known: Known) -> Matrix:
    """Code rows that have been checked already, and so warn of nothing."""
    return _features(frame, coding, _reader(coding).knowing(known), Counter())


def _checked_blocks(frame: pd.DataFrame, coding: Coding, counts: Counter) -> ConvertedRows:
    """Go through a large frame once, so that its faults are raised and its oddities counted before any work."""
    reader = _block_reader(frame, coding)
    stored_values = 0
    for rows in row_slices(len(frame), coding.row_bytes):
        stored_values += _features(frame.iloc[rows], coding, reader, counts, rows.start).size
    convert = partial(_features_again, coding=coding, known=reader.known_at())
    sparse_width = stored_values / len(frame) if coding.is_sparse else None
    return ConvertedRows(frame, convert, len(coding.one_hot()), sparse_width)


def coded_frame(frame: pd.DataFrame, coding: Coding, most_bytes: float, quiet: bool = False) -> Matrix | ConvertedRows:
    """Return a frame's features: at once if they take at most ``most_bytes``, and otherwise a block at a time."""
    counts = Counter[str]()
    if len(frame) * coding.row_bytes <= most_bytes:
        X = _features(frame, coding, _reader(coding), counts)
    else:
        X = _checked_blocks(frame, coding, counts)
    if not quiet:
        coding.report(counts)
    return X


def densely_encoded(frame: pd.DataFrame, coding: Coding, quiet: bool = False) -> Array:
    return dense(coded_frame(frame, coding, np.inf, quiet))


def _first_coding(head: pd.DataFrame, categorical: list[str]) -> Coding:
    """Return a coding with each column's kind, as a job would judge it.

    A column that is empty so far goes by its type.
    """
    names = list(map(str, head.columns))
    reader = CellReader(Dialect())
    columns = []
    if len(set(names)) < len(names):
        raise InputError(f"X has the column {max(names, key=names.count)!r} twice. Give each a name of its own.")
    batch = _batch(head, names)
    texts = Header(names, "X").matching(categorical, "categorical column")
    for name, dtype in zip(names, head.dtypes, strict=True):
        kind = reader.kind(batch, name) or {"O": "text", "M": "date", "m": "date"}.get(dtype.kind, "number")
        is_categorical = name in texts or isinstance(dtype, pd.CategoricalDtype)
        if is_categorical or (reader.has_words(batch, name) and kind == "number"):
            kind = "text"
        width = 1 if kind == "text" else reader.numbers(batch, {name: kind})[0].shape[1]
        columns.append(Column(name, kind, width, literal=kind == "text"))
    return Coding(columns, "mean", conventions=reader.conventions)


def _tally(frame: pd.DataFrame, coding: Coding) -> tuple[Array, dict[str, Counter]]:
    """Return the sum, the number and the gaps of each numeric feature's values, and the rows of each text's levels."""
    sums = np.zeros((3, coding.numeric_width))
    counts = {column.name: Counter[str]() for column in coding.texts}
    reader = _block_reader(frame, coding)
    names = [column.name for column in coding.columns]
    for rows in row_slices(len(frame), 8 * (coding.numeric_width + len(coding.texts))):
        batch = _batch(frame.iloc[rows], names, rows.start)
        numbers, texts = read_features(reader, batch, coding.columns, Gaps(batch, np.zeros(batch.count, bool)))
        sums = _added(sums, numbers)
        for level_rows, text in zip(counts.values(), texts, strict=True):
            levels, sizes = pc.value_counts(text).flatten()
            level_rows.update(dict(zip(levels.to_pylist(), sizes.to_pylist(), strict=True)))
    return sums, counts


def _added(sums: Array, numbers: Array) -> Array:
    """Add a block to the sums, the numbers and the gaps of the columns' values."""
    gaps = np.isnan(numbers).sum(axis=0)
    # Going on from the total rounds as one sum of all the rows does. Checkpoints are found by the filled-in values.
    terms = np.vstack([sums[0], numbers]) if sums[0].any() else numbers
    return np.array([np.nansum(terms, axis=0, dtype=float), sums[1] + len(numbers) - gaps, sums[2] + gaps])


def _filled(coding: Coding, sums: Array) -> Coding:
    """Return the coding with the means that fill gaps, and with its derived features."""
    means = sums[0] / np.maximum(sums[1], 1)
    return with_derived(replace(coding, means=means.tolist()), means, sums[2] > 0)


def _with_empty_marked(coding: Coding, present: Array) -> Coding:
    """Mark the numeric columns that have no values, since their type says nothing of what they may hold later."""
    names = [column.name for column in coding.numeric for _ in range(column.width)]
    empty = set(names) - {name for name, count in zip(names, present, strict=True) if count}
    return replace(coding, columns=[replace(column, empty=column.name in empty) for column in coding.columns])


def frame_coding(frame: Any, categorical: list[str]) -> Coding:
    """Return the learned kernel's coding of a pandas or Dask frame."""
    head = _head(frame)
    if len(frame.columns) == 0 or len(head) == 0:
        raise InputError(f"X has {len(head)} rows and {len(frame.columns)} columns. Give it at least one of each.")
    coding = _first_coding(head, categorical)
    if named.is_dask_frame(frame):
        import dask

        parts = dask.compute(*(dask.delayed(_tally)(partition, coding) for partition in frame.to_delayed()))
    else:
        parts = [_tally(frame, coding)]
    counts = {column.name: sum((part[column.name] for _, part in parts), Counter[str]()) for column in coding.texts}
    coding = with_levels(coding, counts, learned=True)
    report_pools(coding, counts)
    sums = np.sum([sums for sums, _ in parts], axis=0)
    return _filled(_with_empty_marked(coding, sums[1]), sums)


def _head(frame: Any) -> pd.DataFrame:
    """Return evenly spaced rows of a frame, or of the first partition of a Dask frame that has any."""
    if not named.is_dask_frame(frame):
        return frame.iloc[:: 1 + len(frame) // _HEAD_ROWS]
    heads = (frame.partitions[number].compute() for number in range(frame.npartitions))
    return _head(next((head for head in heads if len(head)), frame._meta))


def matrix_coding(X: Array) -> Coding:
    """Return the learned kernel's coding of an array, which may have gaps."""
    sums = np.zeros((3, X.shape[1]))
    for rows in row_slices(len(X), 8 * X.shape[1]):
        sums = _added(sums, np.where(np.isinf(X[rows]), 0, X[rows]))
    return _filled(Coding([Column("X", "vector", X.shape[1])], "mean"), sums)


def _on_block(numbers: Matrix, coding: Coding) -> Array:
    return dense(coding.encode(as_float(dense(numbers)), []))


def coded_matrix(X: Array | ConvertedRows, coding: Coding, most_bytes: float) -> Array | ConvertedRows:
    """Return the features of a dense matrix, as ``coded_frame`` does those of a frame."""
    coded = ConvertedRows(X, partial(_on_block, coding=coding), len(coding.one_hot()))
    return coded.load() if len(X) * coding.row_bytes <= most_bytes else coded


def coded_input(stored: dict[str, Any], X: Any) -> tuple[Any, Convert]:
    """Return the features of a frame with the job's columns. A bare matrix serves if they were all numeric, and an
    array of objects whatever they were.

    A Dask frame comes back as it is, for the function that is also returned to code each partition.
    """
    coding = Coding.from_json(stored)
    # An array of predictions has no room for a dropped row.
    if coding.missing == "drop":
        coding = replace(coding, missing="error")
    width = coding.numeric_width
    convert = partial(densely_encoded, coding=coding)
    names = [column.name for column in coding.columns]
    if isinstance(X, np.ndarray) and X.dtype == object and X.shape[1:] == (len(names),) and len(names) > 1:
        X = pd.DataFrame(X, columns=names).infer_objects()  # a frame's values, as explainers pass them
    if isinstance(X, pd.DataFrame):
        return coded_frame(X, coding, BLOCK_BYTES), convert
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
    derives = bool(coding.flags or coding.cycles)
    if is_lazy(X):
        if derives:
            X = dask_rows(X)
            encode = partial(_on_block, coding=coding)
            X = X.map_blocks(encode, chunks=(X.chunks[0], (len(coding.one_hot()),)), meta=np.empty((0, 0)))
        return X, convert
    if not isinstance(X, ConvertedRows):
        X = check_array(X, accept_sparse="csr", ensure_all_finite=False)
    if not sparse.issparse(X):
        return coded_matrix(X, coding, BLOCK_BYTES), convert
    if derives:
        X = coding.encode(X.astype(float), [])  # a copy, which is filled in
    return X, convert
