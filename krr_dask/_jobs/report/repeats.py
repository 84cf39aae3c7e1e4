"""Which test rows repeat a training row, in memory that does not depend on the number of either.

The hash of every row's features is kept on disk. As many test hashes as fit in memory are sorted, and the training
hashes are streamed past them; then the same is done for the next test hashes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.repeats import row_keys
from krr_dask._data.rows import Block, Rows
from krr_dask._jobs.predict.spool import Predicted, Spool
from krr_dask._jobs.report.row_passes import SpoolReader, fill_spool
from krr_dask._runtime.context import Context
from krr_dask._tiles.base import spans
from krr_dask._types import Array

_TASK_ROWS = 1 << 17
#: The share of the memory that the test hashes may take, and what each takes with its copies while they are sorted.
_MEMORY_SHARE, _KEY_BYTES = 0.25, 48


def hashed(_: None, block: Block, ids: None) -> tuple[Array, Any]:
    """Return no values, and a table of each row's hash and whether it has weight."""
    return np.empty((len(block), 0)), pa.table({"key": row_keys(block.X), "weighted": block.w > 0})


def hash_rows(context: Context, rows: Rows, name: str) -> Spool:
    return fill_spool(context, Spool(context, name, "repeats"), rows, hashed, None, _TASK_ROWS)


def _among(keys: Array, training: Spool) -> Array:
    """Tell for each key whether a training row with weight has it."""
    distinct, positions = np.unique(keys, return_inverse=True)
    found = np.zeros(len(distinct), bool)
    for _, table in training:
        # Sorted keys are looked up several times faster.
        seen = np.sort(table.filter(table["weighted"])["key"].to_numpy())
        places = np.minimum(np.searchsorted(distinct, seen), len(distinct) - 1)
        found[places[distinct[places] == seen]] = True
    return found[positions]


def _next_keys(reader: SpoolReader, count: int) -> Array:
    """Read in small pieces, since a spool's other columns may be wide."""
    keys = np.empty(count, np.uint64)
    for rows in spans(count, 1024):
        keys[rows] = reader.take(rows.stop - rows.start)[1]["key"].to_numpy()
    return keys


def _flags(context: Context, train: Rows, test_keys: Spool, skip: int) -> Iterator[Predicted]:
    """Yield whether each test row from ``skip`` on repeats a training row, in pieces for a spool."""
    training = hash_rows(context, train, "training-keys")
    reader = SpoolReader(test_keys)
    at_once = max(1, int(_MEMORY_SHARE * context.budget.driver / _KEY_BYTES))
    for rows in spans(skip, at_once):
        _next_keys(reader, rows.stop - rows.start)
    for rows in spans(test_keys.done.rows - skip, at_once):
        repeated = _among(_next_keys(reader, rows.stop - rows.start), training)
        for piece in spans(len(repeated), _TASK_ROWS):
            yield np.empty((len(repeated[piece]), 0)), pa.table({"repeated": repeated[piece]}), None


def find_repeats(context: Context, train: Rows, test_keys: Spool) -> Spool:
    """Return a spool with the column ``repeated``, for the test rows whose hashes are the column ``key``."""
    spool = Spool(context, "repeats", "repeats")
    total = test_keys.done.rows
    if spool.done.rows < total:
        spool.extend(_flags(context, train, test_keys, spool.done.rows), total)
    return spool


def count_repeats(repeats: Spool) -> int:
    return sum(int(table["repeated"].to_numpy().sum()) for _, table in repeats)


def repeats_text(repeats: int, total: int) -> str:
    verb = "has" if repeats == 1 else "have"
    return f"{repeats:,} of the {total:,} test rows {verb} the same features as a training row."
