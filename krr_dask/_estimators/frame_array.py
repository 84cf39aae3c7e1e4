"""Values for each row of a Dask frame: a Dask array that can also become a column of that frame."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import pandas as pd

from krr_dask._data import graphs
from krr_dask._data.named import is_dask_frame
from krr_dask._types import Array
from krr_dask.errors import InputError

Function = Callable[[Any], Array]


def _block(partition: Any, function: Function, length: int) -> Array:
    if len(partition) != length:
        raise InputError(
            f"A partition of X has {len(partition):,} rows where it had {length:,}: its files were rewritten, or it "
            "is computed with random numbers. Call persist() on it, or save it and pass the saved copy."
        )
    return function(partition)


def _column(partition: Any, function: Function, selections: tuple[Any, ...]) -> pd.Series:
    values = function(partition)
    for selection in selections:
        values = values[selection]
    return pd.Series(values, partition.index)


def _placed(column: pd.Series, target: pd.DataFrame) -> pd.Series:
    """Return the column to assign: by position, as Dask assigns an array, unless it has the target's labels."""
    if len(column) != len(target):
        raise InputError(
            f"Cannot assign {len(column):,} predictions to a partition of {len(target):,} rows. Predict on columns "
            "of the frame that is assigned to, and filter before that."
        )
    labels = column.index
    is_reordered = labels.is_unique and not labels.equals(target.index) and labels.isin(target.index).all()
    return column if is_reordered else column.set_axis(target.index)


class FrameArray(da.Array):
    """Dask pairs an array with a frame block by block, though it may then merge or reorder the frame's partitions.

    ``assign`` calls a callable value with the frame, so this array answers with a series, which Dask plans with it.
    """

    _frame: Any
    _function: Any
    _selections: tuple[Any, ...]

    @classmethod
    def of(cls, frame: Any, function: Function, outline: Array, threads: int) -> "FrameArray":
        """Return ``function`` of each partition. The frame is read once now, for the partitions' lengths."""
        with graphs.repeatable_shuffles():
            narrow = frame.simplify()
            graph = dict(narrow.dask)
            keys = narrow.__dask_keys__()
        name = graphs.unique_name("predict")
        shared = dask.delayed(graphs.Opaque(function), traverse=False)
        counts = {(f"length-{name}", number): (len, key) for number, key in enumerate(keys)}
        lengths = tuple(graphs.run(graph | counts, list(counts), threads))
        rest = outline.shape[1:]
        for number, (key, length) in enumerate(zip(keys, lengths, strict=True)):
            graph[(name, number, *(0 for _ in rest))] = (partial(_block, length=length), key, shared.key)
        array = cls(graph | dict(shared.dask), name, (lengths, *((size,) for size in rest)), meta=outline)
        array._frame = frame.copy()
        array._function = shared
        array._selections = ()
        return array

    def __getitem__(self, selection: Any) -> Any:
        """A choice of columns, such as one class's probabilities, still has a value for each row."""
        array = super().__getitem__(selection)
        parts = selection if isinstance(selection, tuple) else (selection,)
        if len(parts) != 2 or not (parts[0] is ... or (isinstance(parts[0], slice) and parts[0] == slice(None))):
            return array
        array = FrameArray(array.dask, array.name, array.chunks, meta=array._meta)
        array._frame = self._frame
        array._function = self._function
        array._selections = (*self._selections, selection)
        return array

    def __call__(self, target: Any) -> Any:
        if not is_dask_frame(target):
            return self
        if self.ndim != 1:
            raise InputError(f"A column takes one value for each row, not {self.shape[1]}. Choose one, as in [:, 0].")
        partitions = graphs.partition_count(self._frame)
        target_partitions = graphs.partition_count(target)
        if partitions != target_partitions:
            raise InputError(
                f"The predictions have {partitions} partitions, but the frame has {target_partitions}. Predict on "
                "columns of the frame that is assigned to."
            )
        meta = pd.Series(self._meta, self._frame._meta.index)
        options = {"meta": meta, "enforce_metadata": False, "align_dataframes": False}
        column = self._frame.map_partitions(_column, self._function, selections=self._selections, **options)
        return dd.map_partitions(_placed, column, target[list(target.columns[:1])], **options)
