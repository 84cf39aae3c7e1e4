"""Arrow IPC files and streams, and Feather, which is the same. They are read a record batch at a time."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.location import Location
from krr_dask._data.sizes import size_text
from krr_dask._tables.arrow_values import legible
from krr_dask._tables.binary import TypedFile, saved_index
from krr_dask._tables.file import Batch
from krr_dask._tables.names import Header
from krr_dask.errors import BudgetError, InputError


def _value_bytes(kind: Any) -> float | None:
    """Return the size of one value of an Arrow type, or None if its values vary in size."""
    if pa.types.is_fixed_size_list(kind):
        return kind.list_size * (_value_bytes(kind.value_type) or 8)
    with suppress(ValueError):
        return kind.bit_width / 8
    return None


def _is_plain(batch: Any) -> bool:
    """Return whether the values are slices of the bytes that were read, as they are without compression."""
    return all(part.parent is not None for part in batch.column(0).buffers() if part)


class ArrowFile(TypedFile):
    """An Arrow IPC file or stream, or a Feather file of version 2."""

    kind = "Arrow or Feather"

    def __init__(self, location: Location, spare: float) -> None:
        super().__init__(location, spare)
        with self._open() as file:
            magic = file.read(6)
            if magic.startswith(b"FEA1"):
                raise InputError(f"{location} is in version 1 of Feather. Save it again as version 2, or as Parquet.")
            self._is_stream = magic != b"ARROW1"
            schema = self._reader(file, []).schema
            self.header = Header(schema.names, location)
            self._sizes = [_value_bytes(kind) for kind in schema.types]
            # Only a batch's own header has its length, and Arrow reads none without a column.
            narrowest = [int(np.argmin([size or np.inf for size in self._sizes]))]
            lengths = []
            self._mappable = location.local and not self._is_stream
            for batch in self._record_batches(file, narrowest, 0):
                lengths.append(len(batch))
                self._mappable &= _is_plain(batch)
        self.index = saved_index(schema, self.header)
        self._starts = [0, *itertools.accumulate(lengths)]
        self._longest = max(lengths, default=0)
        self._count = self._starts[-1]
        self._stored_row = location.fs.size(location.url) / max(self._count, 1)

    def _reader(self, source: Any, fields: list[int]) -> Any:
        source.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(source, options=options)

    def _record_batches(self, source: Any, fields: list[int], first: int) -> Iterator[Any]:
        reader = self._reader(source, fields)
        if self._is_stream:
            return itertools.islice(reader, first, None)
        return map(reader.get_batch, range(first, reader.num_record_batches))

    def _fields(self, names: Sequence[str]) -> list[int]:
        return sorted({self.header.position(name) for name in names}) or [0]

    def _row_bytes(self, names: Sequence[str]) -> float:
        """Estimate the size of a decoded row. Text and lists are taken to fill the file, packed to half their size."""
        sizes = [self._sizes[field] for field in self._fields(names)]
        fixed = sum(size or 0 for size in sizes)
        varying = 2.0 * self._stored_row if None in sizes else 0.0
        return fixed + varying

    def _batch_bytes(self, names: Sequence[str]) -> float:
        """Return the memory for the longest record batch, beside its stored bytes."""
        return self._longest * (self._row_bytes(names) + self._stored_row)

    def _is_mapped(self, names: Sequence[str]) -> bool:
        return self._mappable and self._batch_bytes(names) > 4 * BLOCK_BYTES

    def held_bytes(self, names: Sequence[str]) -> float:
        return BLOCK_BYTES if self._is_mapped(names) else self._batch_bytes(names)

    def entry_rows(self, names: Sequence[str]) -> Sequence[int]:
        if self._is_mapped(names):
            return range(self._count)
        return () if self._is_stream else sorted(set(self._starts) - {self._count})

    def require(self, names: Sequence[str]) -> None:
        needed = self.held_bytes(names)
        if needed > self._spare:
            raise BudgetError(
                f"Decoding one record batch of {self.location}, of {self._longest:,} rows, takes about "
                f"{size_text(needed)}, but the memory limit leaves {size_text(self._spare)}. Raise the limit, or save "
                "it in batches of fewer rows, or as Parquet."
            )

    def _mapped(self, fields: list[int], number: int, start: int, count: int) -> list[Any]:
        """Return some rows of a long batch.

        The file is mapped anew for each, since mapped pages count against the limit.
        """
        with pa.memory_map(self.location.url) as mapped:
            batch = self._reader(mapped, []).get_batch(number).select(fields)  # Arrow would copy chosen fields
            return [pa.concat_arrays([legible(column.slice(start, count))]) for column in batch.columns]

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        self.require(names)
        fields = self._fields(names)
        first = bisect.bisect_right(self._starts, skip) - 1
        places = {name: fields.index(self.header.position(name)) for name in names}
        step = int(np.clip(BLOCK_BYTES // max(self._row_bytes(names), 8 * len(fields)), 16, rows))
        with self._open() as file:
            whole = None if self._is_mapped(names) else self._record_batches(file, fields, first)
            for number, (top, end) in enumerate(itertools.pairwise(self._starts[first:]), first):
                batch = None if whole is None else next(whole)
                for start in range(max(skip, top), end, step):
                    count = min(step, end - start)
                    if batch is None:
                        columns = self._mapped(fields, number, start - top, count)
                    else:
                        columns = list(map(legible, batch.slice(start - top, count).columns))
                    yield self._batch({name: columns[place] for name, place in places.items()}, start, count)
                del batch  # before the next is read
