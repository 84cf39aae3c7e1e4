"""NumPy, SciPy, Dask and Zarr arrays as blocked rows, without loading the lazy ones."""

import os
import re
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._data.rows import Deferred, Rows, even_offsets
from krr_dask._types import Array
from krr_dask.errors import InputError

BLOCK_BYTES = 8 << 20


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_lazy(value: Any) -> bool:
    return _library(value) == "zarr" or hasattr(value, "__dask_graph__")


@dataclass(frozen=True)
class Slice(Deferred):
    """Rows of a Zarr array."""

    array: Any
    start: int
    stop: int

    def load(self) -> Array:
        return self.array[self.start : self.stop]


@dataclass(frozen=True)
class GraphBlock(Deferred):
    """One block of a Dask array, with just the tasks that make it."""

    graph: dict[Any, Any]
    key: Any

    def load(self) -> Array:
        if any(_library(task) == "distributed" for task in self.graph.values()):  # persisted on a cluster
            from distributed import get_client

            return get_client().get(self.graph, self.key)
        from dask.local import get_sync

        return get_sync(self.graph, self.key)


@dataclass(frozen=True)
class _SavedBlock(Deferred):
    path: str
    #: The temporary folder, which lasts as long as something refers to it.
    folder: Any

    def load(self) -> Array:
        return np.load(self.path, allow_pickle=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.load(),)


def lazy_array(value: Any) -> Any:
    """A Zarr array that opens from any folder, or a Dask array with known block sizes."""
    if _library(value) == "zarr":
        import zarr

        if not isinstance(value, zarr.Array):
            raise InputError("Got a Zarr group where an array is needed. Pass one of its arrays, such as group['X'].")
        if isinstance(value.store, zarr.storage.LocalStore):
            return zarr.open_array(os.path.abspath(value.store.root), path=value.path, mode="r")
        return value
    if hasattr(value, "to_dask_array"):
        import dask

        # Dask's default shuffles order rows by timing, so X and y would each come out in an order of their own.
        with dask.config.set({"dataframe.shuffle.method": "tasks"}):
            value = value.to_dask_array(lengths=True)
    if any(
        re.search("p2p|diskshuffle|shuffle-transfer", str(name).lower()) for name in getattr(value.dask, "layers", ())
    ):
        raise InputError(
            "This Dask collection comes from a shuffle whose row order changes between runs. Call "
            "persist() on it first."
        )
    return value.copy().compute_chunk_sizes() if np.isnan(sum(value.shape)) else value


def dask_rows(value: Any, count: int | None = None) -> Any:
    """A lazy input as a Dask array whose blocks hold whole rows."""
    import dask.array as da

    array = lazy_array(value)
    if _library(array) == "zarr":
        # A unique name: Dask would give changed data the old task names.
        chunks = (count or _block_rows(array), *array.shape[1:])
        return da.from_array(array, chunks=chunks, name=False, meta=np.empty((0,) * array.ndim, array.dtype))
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1))


def block_rows(count: int, row_bytes: float) -> int:
    """From the shape alone, so that neither results nor checkpoints depend on the budget."""
    return int(max(16, min(BLOCK_BYTES // max(row_bytes, 8), 65536, max(1024, -(-count // 16)))))


def _block_rows(array: Any) -> int:
    chunk = array.chunks[0]
    return int(chunk * max(1, block_rows(array.shape[0], 8 * np.prod(array.shape[1:])) // chunk))


def _pieces(array: Any, offsets: Array) -> list[Any]:
    bounds = list(pairwise(offsets.tolist()))
    if array is None or np.isscalar(array):
        return [array] * len(bounds)
    if _library(array) == "zarr":
        return [Slice(array, *bound) for bound in bounds]
    if not is_lazy(array):
        return [array[start:stop] for start, stop in bounds]
    from dask.core import flatten
    from dask.optimization import cull

    array = array.rechunk((tuple(np.diff(offsets).tolist()), *array.shape[1:]))
    graph, keys = dict(array.__dask_graph__()), list(flatten(array.__dask_keys__()))
    # After a shuffle or X - X.mean(), every block needs all the others, and would redo their work on every pass.
    if len(keys) > 4 and sum(map(bool, cull(graph, keys[:1])[1].values())) > max(len(keys), 3 * len(graph) / len(keys)):
        return _computed_once(array)
    return [GraphBlock(cull(graph, [key])[0], key) for key in keys]


def _computed_once(array: Any) -> list[Any]:
    """The blocks from one run of the whole graph: held by the cluster if there is one, and otherwise in files."""
    import dask
    from dask.core import flatten

    if "distributed" in getattr(dask.base.get_scheduler(collections=[array]), "__module__", ""):
        array = array.persist()
        return [GraphBlock({key: array.dask[key]}, key) for key in flatten(array.__dask_keys__())]
    folder = tempfile.TemporaryDirectory(prefix="krr-dask-", dir=dask.config.get("temporary-directory", None))
    files = [_SavedBlock(os.path.join(folder.name, f"{number}.npy"), folder) for number in range(array.numblocks[0])]
    dask.compute(
        *(
            dask.delayed(np.save)(file.path, block)
            for file, block in zip(files, array.to_delayed().ravel(), strict=True)
        )
    )
    return list(files)


def rows_from_arrays(X: Any, y: Any = None, weights: Any = None) -> Rows:
    """Lazy arrays must have been through ``lazy_array``. Values are checked later, block by block."""
    if len(X.shape) != 2 or 0 in X.shape:
        raise InputError(f"X must have at least one row and one column, as (rows, features); got shape {X.shape}.")
    count, features = X.shape
    for name, array, most in (("y", y, 2), ("sample_weight", weights, 1)):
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
    width = X.nnz / count if sparse.issparse(X) else None
    if is_lazy(X) and _library(X) != "zarr":
        offsets = np.unique(np.cumsum([0, *X.chunks[0]]))
    else:
        step = _block_rows(X) if is_lazy(X) else block_rows(count, 8 * features if width is None else 12 * width)
        offsets = even_offsets(count, step)
    parts = list(zip(*(_pieces(array, offsets) for array in (X, y, weights)), strict=True))
    targets = 0 if y is None else int(np.prod(y.shape[1:]))
    return Rows(parts, offsets, features, targets, width, in_memory=not any(map(is_lazy, (X, y, weights))))
