"""NumPy, SciPy, Dask and Zarr arrays as blocked rows, without loading the lazy ones."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._data import graphs
from krr_dask._data.cf_encoding import decoded
from krr_dask._data.checks import library
from krr_dask._data.converted import ConvertedRows
from krr_dask._data.rows import BLOCK_BYTES, Deferred, Rows, even_offsets, loaded
from krr_dask._data.sizes import size_text
from krr_dask._data.unchanged import unchanged
from krr_dask._data.zarr_input import encoding, warn_of_absent_chunks
from krr_dask._types import Array
from krr_dask.errors import BudgetError, InputError


def is_dask(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__") and library(value) != "xarray"


def is_lazy(value: Any) -> bool:
    return library(value) == "zarr" or is_dask(value)


@dataclass(frozen=True)
class Slice(Deferred):
    """Rows of a Zarr array."""

    array: Any
    start: int
    stop: int
    #: Shared by the slices of one use of the array, during which it must not change.
    use: str

    def load(self) -> Array:
        return unchanged(self.array[self.start : self.stop], "a Zarr array", (self.use, self.start))


@dataclass(frozen=True)
class GraphBlock(Deferred):
    """One block of a Dask array, with just the tasks that make it."""

    graph: dict[Any, Any]
    key: Any

    def load(self) -> Array:
        if any(library(task) == "distributed" for task in self.graph.values()):  # persisted on a cluster
            from distributed import get_client

            return get_client().get(self.graph, self.key)
        from dask.local import get_sync

        return get_sync(self.graph, self.key)


def opened(value: Any, name: str) -> Any:
    """Return a user's Zarr array so that it opens from any folder, and decoded if xarray encoded it.

    Other values pass through.
    """
    if library(value) != "zarr":
        return value
    import zarr

    if not isinstance(value, zarr.Array):
        raise InputError("Got a Zarr group where an array is needed. Pass one of its arrays, such as group['X'].")
    warn_of_absent_chunks(value, name)
    if isinstance(value.store, zarr.storage.LocalStore):
        value = zarr.open_array(os.path.abspath(value.store.root), path=value.path, mode="r")
    stored_as = encoding(value)
    if not stored_as:
        return value
    decode = partial(decoded, encoding=stored_as, name=name)
    return dask_rows(value).map_blocks(decode, meta=decode(np.zeros((1,) * value.ndim, value.dtype))[:0])


def dask_rows(array: Any, count: int | None = None) -> Any:
    """Return a Zarr or Dask array as a Dask array whose blocks hold whole rows."""
    import dask.array as da

    if library(array) == "zarr":
        # A unique name: Dask would give changed data the old task names.
        chunks = (count or zarr_block_rows(array), *array.shape[1:])
        return da.from_array(array, chunks=chunks, name=False, meta=np.empty((0,) * array.ndim, array.dtype))
    if np.isnan(sum(array.shape[1:])):
        array = array.copy().compute_chunk_sizes()
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1))


def _features_of(rows: Rows) -> Array:
    return rows.block(0).X


def lazy_features(rows: Rows) -> Any:
    """Return the rows' dense features as a Dask array."""
    import dask.array as da

    name = graphs.unique_name("features")
    alone = (rows.replace(parts=[part], offsets=rows.offsets[i : i + 2]) for i, part in enumerate(rows.parts))
    tasks = {(name, number, 0): (partial(_features_of, block),) for number, block in enumerate(alone)}
    return da.Array(tasks, name, (tuple(np.diff(rows.offsets).tolist()), (rows.features,)), float)


def sized(array: Any) -> Any:
    """Return a lazy array with known block sizes, for a result that is as lazy and has a row for each of its rows."""
    if not is_dask(array):
        return array
    if "timed" in graphs.reorderings(array.__dask_graph__()).values():
        raise InputError(
            "This Dask array comes from a shuffle whose row order changes between runs. Pass the data frame itself, "
            "or call persist() on it first."
        )
    return array.copy().compute_chunk_sizes() if np.isnan(sum(array.shape)) else array


def block_rows(count: int, row_bytes: float) -> int:
    """Return the number of rows in a block.

    It follows from the shape alone, so that neither results nor checkpoints depend on the budget.
    """
    return int(max(16, min(BLOCK_BYTES // max(row_bytes, 8), 65536, max(1024, -(-count // 16)))))


def zarr_block_rows(array: Any) -> int:
    """Return the number of rows in a block of whole chunks."""
    chunk = array.chunks[0]
    return int(chunk * max(1, block_rows(array.shape[0], 8 * np.prod(array.shape[1:])) // chunk))


def _pieces(array: Any, offsets: Array) -> list[Any]:
    bounds = list(pairwise(offsets.tolist()))
    if array is None or np.isscalar(array):
        return [array] * len(bounds)
    if library(array) == "zarr":
        use = graphs.unique_name("zarr")
        return [Slice(array, *bound, use) for bound in bounds]
    return [array[start:stop] for start, stop in bounds]


def _in_order(*computed: Any, others: dict[int, Any]) -> tuple[Any, ...]:
    blocks = iter(computed)
    positions = range(len(computed) + len(others))
    return tuple(loaded(others[position]) if position in others else next(blocks) for position in positions)


def _parts(arrays: tuple[Any, ...], offsets: Array) -> list[Any]:
    """Return x, y, the weights and any known noise by block.

    One run of a graph makes all of a block that is Dask's, so its rows agree.
    """
    pieces = {position: _pieces(array, offsets) for position, array in enumerate(arrays) if not is_dask(array)}
    if len(pieces) == len(arrays):
        return list(zip(*pieces.values(), strict=True))
    from dask.core import flatten

    graph = {}
    keys = []
    name = graphs.unique_name("rows")
    parts = []
    for array in filter(is_dask, arrays):
        array = array.rechunk((tuple(np.diff(offsets).tolist()), *array.shape[1:]))
        graph.update(array.__dask_graph__())
        keys.append(flatten(array.__dask_keys__()))
    for number, block_keys in enumerate(zip(*keys, strict=True)):
        join = partial(_in_order, others={position: blocks[number] for position, blocks in pieces.items()})
        parts.append(
            GraphBlock(graphs.culled(graph, block_keys) | {(name, number): (join, *block_keys)}, (name, number))
        )
    return parts


def _sparse_width(X: Any) -> float | None:
    if isinstance(X, ConvertedRows):
        return X.sparse_width
    return X.nnz / X.shape[0] if sparse.issparse(X) else None


def rows_from_arrays(X: Any, y: Any = None, weights: Any = None, noise: Any = None) -> Rows:
    """Return the arrays as blocked rows.

    Lazy arrays must have been through ``opened`` and ``aligned``. Values are checked later, block by block.
    """
    if len(X.shape) != 2 or 0 in X.shape:
        raise InputError(f"X must have at least one row and one column, as (rows, features); got shape {X.shape}.")
    count, features = X.shape
    for name, array, most in (("y", y, 2), ("sample_weight", weights, 1), ("noise_variance", noise, 1)):
        if array is not None and not np.isscalar(array):
            if not 1 <= len(array.shape) <= most:
                raise InputError(f"{name} has shape {array.shape}; it must have one entry for each row of X.")
            if array.shape[0] != count:
                raise InputError(
                    f"Found inconsistent numbers of samples: X has {count:,} rows but {name} has {array.shape[0]:,}."
                )
    for name, array in (("X", X), ("y", y)):
        if is_lazy(array) and array.dtype.kind not in "biuf":
            raise InputError(
                f"{name} holds {array.dtype} values, not real numbers. Code text as numbers, or use a job."
            )
    width = _sparse_width(X)
    if is_dask(X):
        offsets = np.unique(np.cumsum([0, *X.chunks[0]]))
    else:
        step = zarr_block_rows(X) if is_lazy(X) else block_rows(count, 8 * features if width is None else 12 * width)
        offsets = even_offsets(count, step)
    arrays = (X, y, weights) if noise is None else (X, y, weights, noise)
    parts = _parts(arrays, offsets)
    targets = 0 if y is None else int(np.prod(y.shape[1:]))
    in_memory = not (isinstance(X, ConvertedRows) or any(map(is_lazy, arrays)))
    return Rows(parts, offsets, features, targets, width, in_memory)


@contextmanager
def large_blocks_explained(rows: Rows) -> Iterator[None]:
    """Add to a refusal for want of memory that the input's own chunks may be the cause."""
    try:
        yield
    except BudgetError as error:
        count = int(np.diff(rows.offsets).max())
        size = count * rows.row_bytes
        if size <= 4 * BLOCK_BYTES:
            raise
        raise BudgetError(
            f"{error} A block of X holds {count:,} rows ({size_text(size)}), as its chunks or partitions do. Stored "
            "with fewer rows in each, it needs less."
        ) from error
