"""A model's tables: matrices of rows that are written a block at a time, and may stay in storage when it is opened.

A dense table is one array. A sparse one is the three arrays of the CSR format.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._data.arrays import rows_from_arrays
from krr_dask._data.location import Location
from krr_dask._data.rows import Rows, even_offsets
from krr_dask._runtime.runner import Runner
from krr_dask._storage.arrays import (
    OF_CHUNKS,
    StoredChunk,
    array_digest,
    create_array,
    damaged,
    open_array,
    read_array,
    write_array,
    written_chunks,
)
from krr_dask._tiles.base import spans
from krr_dask._types import Matrix

_CSR_ARRAYS = ("data", "indices", "indptr")
_SMALL_CHUNK_BYTES, _TASK_CHUNKS = 1 << 20, 48


def table_keys(name: str) -> set[str]:
    """Return the keys under which a table of this name may be stored."""
    return {name, *(f"{name}_{array}" for array in _CSR_ARRAYS)}


def _blocks(table: Rows) -> Iterator[Matrix]:
    return (table.block(number).X for number in range(len(table.parts)))


def write_table(folder: Location, name: str, table: Rows) -> dict[str, str]:
    """Write the table, and return the digest of each array that holds it."""
    if not sparse.issparse(table.block(0).X):
        return {name: write_array(folder / name, (table.count, table.features), np.float64, _blocks(table))}
    row_lengths = np.concatenate([np.diff(block.indptr) for block in _blocks(table)])
    entries = int(row_lengths.sum())
    contents = {
        f"{name}_indptr": (table.count + 1, np.int64, [np.zeros(1, int), row_lengths.cumsum()]),
        f"{name}_indices": (entries, np.int64, (block.indices for block in _blocks(table))),
        f"{name}_data": (entries, np.float64, (block.data for block in _blocks(table))),
    }
    return {key: write_array(folder / key, (size,), dtype, pieces) for key, (size, dtype, pieces) in contents.items()}


def _write_run(array: Any, blocks: Rows, rows: slice) -> str:
    """Write some whole chunks from the blocks that hold their rows, and return the chunks' digests."""
    pieces = (
        block[max(rows.start - first, 0) : rows.stop - first]
        for block, first in zip(_blocks(blocks), blocks.offsets.tolist(), strict=False)
    )
    return "".join(map(array_digest, written_chunks(array, pieces, rows.start)))


def write_table_by_tasks(runner: Runner, folder: Location, name: str, table: Rows) -> dict[str, str]:
    """Write a dense table in small chunks, of which a prediction reads few. Return its digest by its name."""
    array = create_array(folder / name, (table.count, table.features), np.float64, _SMALL_CHUNK_BYTES)

    def task(rows: slice) -> tuple[Any, Rows, slice]:
        first, last = np.searchsorted(table.offsets, [rows.start, rows.stop - 1], side="right") - 1
        return array, table.replace(parts=table.parts[first : last + 1], offsets=table.offsets[first : last + 2]), rows

    runner = runner.local if table.in_memory else runner
    hasher = hashlib.sha256()
    for digests in runner.stream(_write_run, map(task, spans(table.count, _TASK_CHUNKS * array.chunks[0]))):
        hasher.update(digests.encode())
    return {name: OF_CHUNKS + hasher.hexdigest()}


def read_table(folder: Location, name: str, digests: dict[str, str], features: int, most_bytes: float) -> Rows | None:
    """Return the table, or None if the model has none. A dense one of more than ``most_bytes`` stays in storage."""
    if f"{name}_data" in digests:
        keys = (f"{name}_{array}" for array in _CSR_ARRAYS)
        data, indices, indptr = (read_array(folder / key, digests[key]) for key in keys)
        return rows_from_arrays(sparse.csr_matrix((data, indices, indptr), shape=(len(indptr) - 1, features)))
    if name not in digests:
        return None
    array = open_array(folder / name)
    if array.nbytes <= most_bytes:
        return rows_from_arrays(read_array(folder / name, digests[name]))
    if array.nchunks_initialized != array.nchunks:
        raise damaged(folder.parent, "part of its centres is missing")
    chunks = [(StoredChunk(array, number, folder.name), None, None) for number in range(array.nchunks)]
    return Rows(chunks, even_offsets(array.shape[0], array.chunks[0]), array.shape[1], 0, generation=folder.name)
