"""Applying a function of rows to any input: at once for arrays in memory, and lazily for Dask and Zarr."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from krr_dask._data import named
from krr_dask._data.arrays import BLOCK_BYTES, dask_rows, is_dask, is_lazy, opened, zarr_block_rows
from krr_dask._data.checks import require_finite
from krr_dask._data.converted import ConvertedRows
from krr_dask._data.rows import as_float
from krr_dask._data.stored_matrix import piece_shape
from krr_dask._linalg.threads import serial_blas
from krr_dask._model.predict import Predictor
from krr_dask._model.ranges import Ranges
from krr_dask._runtime.context import Context
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

Response = Callable[[Array], Array]


@dataclass(frozen=True)
class Prediction:
    """A predictor and what is made of its values. Only a few rows' values exist at a time, as they may be wide."""

    predictor: Predictor
    response: Response
    name: str = "X"
    #: The training ranges, if rows beyond them are to draw a warning.
    ranges: Ranges | None = None

    @property
    def outline(self) -> Array:
        """The result for no rows, which has the type and the other axes of any result."""
        return self.response(np.zeros((1, self.predictor.width)))[:0]

    def step(self, features: int) -> int:
        """Return the number of rows to predict at a time."""
        return min(self.predictor.task_rows(), max(16, BLOCK_BYTES // (8 * features)))

    def empty(self, count: int) -> Array:
        outline = self.outline
        return np.empty((count, *outline.shape[1:]), outline.dtype)

    def __call__(self, X: Matrix, first_row: int = 0) -> Array:
        out = self.empty(X.shape[0])
        with serial_blas():
            for rows in spans(X.shape[0], self.step(X.shape[1])):
                part = as_float(X[rows])
                require_finite(self.name, part, first_row + rows.start)
                out[rows] = self.response(self.predictor(part))
        return out

    def counted(self, X: Matrix) -> Counter[str]:
        """Count the rows that lie beyond the training ranges."""
        return self.ranges.counted(as_float(X)) if self.ranges else Counter()

    def report(self, counts: Counter[str]) -> None:
        if self.ranges:
            self.ranges.report(counts)


def _on_block(prediction: Prediction, X: Matrix, first_row: int) -> Array:
    return prediction(X, first_row)


def _on_lazy_block(X: Matrix, prediction: Prediction, block_info: Any = None) -> Array:
    X = X.tocsr() if hasattr(X, "tocsr") else X
    values = prediction(X, block_info[0]["array-location"][0][0])
    prediction.report(prediction.counted(X))
    return values


def _pieces(X: Matrix | ConvertedRows, step: int) -> Iterator[tuple[Matrix, int]]:
    """Yield at most ``step`` rows at a time, each with the position of its first row."""
    blocks = X.blocks() if isinstance(X, ConvertedRows) else [(slice(0, X.shape[0]), X)]
    for block_rows, block in blocks:
        for rows in spans(block.shape[0], step):
            yield block[rows], block_rows.start + rows.start


def _on_partition(partition: Any, prediction: Prediction, convert: Callable[[Any], Matrix]) -> Array:
    out = prediction.empty(len(partition))
    counts = Counter[str]()
    for rows, block in ConvertedRows(partition, convert, prediction.predictor.model.features).blocks():
        out[rows] = prediction(block, rows.start)
        counts += prediction.counted(block)
    prediction.report(counts)
    return out


def in_memory(context: Context, prediction: Prediction, X: Matrix | ConvertedRows) -> Array:
    """Return the result for rows in memory, from tasks on the threads or the cluster."""
    count = X.shape[0]
    runner = context.runner
    if count * prediction.predictor.row_seconds < 0.01:
        runner = runner.local
    half_a_share = math.ceil(count / (2 * runner.threads))
    step = min(prediction.step(X.shape[1]), max(256, half_a_share))
    shared = runner.share(prediction)
    out = prediction.empty(count)
    counts = Counter[str]()

    def tasks() -> Iterator[tuple]:
        for piece, first_row in _pieces(X, step):
            counts.update(prediction.counted(piece))
            yield shared, piece, first_row

    done = 0
    for values in runner.stream(_on_block, tasks()):
        out[done : done + len(values)] = values
        done += len(values)
    prediction.report(counts)
    return out


def _tile_products(tile: Matrix, coefficients: Array, block_info: Any = None) -> Array:
    (first_row, _), (first_column, stop) = block_info[0]["array-location"]
    tile = as_float(tile)
    require_finite("X", tile, first_row, first_column)
    with serial_blas():
        return (tile @ coefficients[first_column:stop])[:, None]


def _on_tiles(prediction: Prediction, K: Any) -> Any:
    """Return the lazy result for a precomputed kernel, whose rows may be too long to hold many of them."""
    import dask
    import dask.array as da

    model = prediction.predictor.model
    shape = piece_shape(K)
    K = K.rechunk(shape) if is_dask(K) else da.from_array(K, chunks=shape, name=False)
    chunks = K.chunks[0], (1,) * K.numblocks[1], (len(model.intercept),)
    coefficients = dask.delayed(model.coefficients)
    products = K.map_blocks(_tile_products, coefficients, chunks=chunks, new_axis=[2], meta=np.empty((0, 0, 0)))
    f = products.sum(axis=1) + model.intercept
    return _by_blocks(prediction.response, f, prediction.outline)


def _by_blocks(function: Callable[..., Array], X: Any, outline: Array, *arguments: Any) -> Any:
    """Map a function over a Dask array's blocks of whole rows. ``outline`` is its result for no rows."""
    chunks = (X.chunks[0], *((size,) for size in outline.shape[1:]))
    axes = {"drop_axis": [1] if outline.ndim == 1 else [], "new_axis": [2] if outline.ndim == 3 else None}
    return X.map_blocks(function, *arguments, chunks=chunks, meta=outline, **axes)


def on_lazy_array(context: Context, prediction: Prediction, X: Any) -> Any:
    """Return the result for a Dask or Zarr array, as a lazy Dask array."""
    import dask

    if prediction.predictor.model.settings.family.precomputed:
        return _on_tiles(prediction, X)
    # A Zarr chunk may span all the rows, but a block need not.
    most_rows = max(1, int(context.budget.driver / (4 * context.budget.threads * 8 * X.shape[1])))
    X = dask_rows(X, None if is_dask(X) else min(zarr_block_rows(X), most_rows))
    return _by_blocks(_on_lazy_block, X, prediction.outline, dask.delayed(prediction, traverse=False))


def on_dask_frame(context: Context, prediction: Prediction, frame: Any, convert: Callable[[Any], Matrix]) -> Any:
    """Return the result for a Dask frame, as a lazy array that can be assigned to it."""
    from krr_dask._estimators.frame_array import FrameArray

    function = partial(_on_partition, prediction=replace(prediction, name="A partition of X"), convert=convert)
    return FrameArray.of(frame, function, prediction.outline, context.budget.threads)


def beside(response: Response, values: Any, column: Any, name: str) -> Any:
    """Return ``response`` of some rows' values with one more column, which is one number or has one for each row."""
    column = named.bare(named.received(column, name))
    column = column.to_dask_array(lengths=True) if named.is_dask_frame(column) else opened(column, name)
    if not is_lazy(column):
        column = np.asarray(column, float)
    if is_dask(values) and np.isnan(values.shape[0]):
        values = values.map_blocks(np.asarray, meta=values._meta).compute_chunk_sizes()
    if column.shape not in ((), values.shape[:1]):
        raise InputError(f"{name} must be one number, or one for each of the {len(values):,} rows; got {column.shape}.")
    if not is_dask(values):
        return response(np.column_stack([values, np.broadcast_to(np.asarray(column), len(values))]))
    import dask.array as da

    column = da.broadcast_to(da.asarray(column), values.shape[:1]).rechunk(values.chunks[:1])
    outline = response(np.zeros((1, values.shape[1] + 1)))[:0]
    return _by_blocks(response, da.hstack([values, column[:, None]]).rechunk({1: -1}), outline)
