"""Delimited text. The caller names columns that it wants, and the header is the first row that holds them."""

import copy
import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from fsspec.utils import infer_compression

from krr_dask._data.location import Location
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import Batch, Extent, TableFile
from krr_dask._tables.names import Header
from krr_dask._tables.numbers import mask
from krr_dask._tables.odd_rows import is_summary, may_be_summary
from krr_dask._tables.text_head import HEAD_LINES, read_head, split_lines
from krr_dask._tables.text_ranges import TextRange, is_plain, whole_rows
from krr_dask._tables.unpacking import unpacked
from krr_dask.errors import InputError

#: The header must lie within this many characters.
_HEAD_CHARACTERS = 2 << 20
_BLOCK_BYTES = 2 << 20
#: A total may have an average or a footnote below it.
_FOOT_ROWS, _LAST_ROWS = 4, 24


class DelimitedFile(TableFile):
    """A file of delimited text, such as CSV, which may be compressed."""

    parsed = True

    def __init__(self, location: Location, wanted: Sequence[str], dialect: Dialect) -> None:
        super().__init__(location)
        self._encoding = encoding = dialect.encoding
        self._extent: Extent | None = None
        self.compressed = infer_compression(location.url) is not None
        with self._open() as file:
            head = io.TextIOWrapper(file, encoding, newline="").read(_HEAD_CHARACTERS).removeprefix("\ufeff")
        lines = list(itertools.islice(io.StringIO(head, newline=""), HEAD_LINES))
        if not head.strip():
            raise InputError(f"{location} is empty: it has no header and no rows.")
        if "\0" in head:
            raise InputError(
                f"{location} is not {encoding} text. Save it as UTF-8 CSV, or set data.encoding (such as utf-16)."
            )
        self._head = replace(read_head(lines, wanted, dialect, location), rows=[])
        self.delimiter = self._head.delimiter
        self._header_line = self._head.lines
        self.header = Header(self._head.names, location)
        self.unnamed = len(self._head.names) if self._head.numbered else None

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with unpacked(self.location) as file:
                yield file
        except (UnicodeError, LookupError) as error:
            raise self._undecodable(error) from error

    def _undecodable(self, error: Exception) -> InputError:
        return InputError(
            f"{self.location} is not {self._encoding} text ({error}). Save it as UTF-8 CSV, or name its encoding with "
            "data.encoding in a job or --encoding for predict (such as cp1252 or utf-16)."
        )

    def row_count(self) -> int:
        """Estimate the number of rows from the lines in the first 64 MiB."""
        with self._open() as file:
            sample = file.read(64 << 20)
            packed = getattr(file, "fileobj", file).tell()
        lines = max(sample.count(b"\n"), sample.count(b"\r"))
        return max(1, round(lines * max(1, self.location.fs.size(self.location.url) / packed)) - self._header_line)

    def may_have_ranges(self) -> bool:
        """Return whether ranges of the file's bytes could be parsed apart.

        In a file of one column, what an empty line means depends on the lines after it.
        """
        return not self.compressed and len(self.header.names) > 1 and is_plain(self._encoding, self._head.delimiter)

    def range_near(self, start: int, stop: int) -> TextRange | None:
        with self._open() as file:
            return whole_rows(file, start, stop, self._header_line, " " if self._head.aligned else self._head.delimiter)

    def cut(self, extent: Extent) -> TableFile:
        part = copy.copy(self)
        part._extent = extent
        return part

    def _text(self, file: Any) -> tuple[io.TextIOWrapper, bool]:
        """Return the text of the rows to read, and whether those rows end the file."""
        if self._extent and self._extent.text_bytes:
            start, stop = self._extent.text_bytes
            file.seek(start)
            return io.TextIOWrapper(io.BytesIO(file.read(stop - start)), self._encoding), not file.read(1)
        text = io.TextIOWrapper(file, self._encoding, newline=None)
        for _ in range(self._header_line):
            text.readline()
        return text, True

    def _blocks(self, text: io.TextIOWrapper) -> Iterator[bytes]:
        """Yield the text as UTF-8, in pieces that end between rows, where the count of quotes is even."""
        while block := text.read(_BLOCK_BYTES) + text.readline(_BLOCK_BYTES):
            pieces = [block]
            odd = block.count('"') % 2
            extra = 0
            # A lone inch mark never closes, and no real cell is this long.
            while odd and extra < _BLOCK_BYTES:
                line = text.readline(_BLOCK_BYTES)
                if not line:
                    break
                pieces.append(line)
                odd = (odd + line.count('"')) % 2
                extra += len(line)
            yield self._head.plain("".join(pieces).encode()) or b"\n"

    def _without_totals(self, before: bytes, block: bytes, first: int) -> tuple[bytes, dict[int, str]]:
        """Return the file's last block with its totals emptied, and a warning for each.

        ``before`` is the block before it.
        """
        lines = io.StringIO(block.decode()).readlines()
        filled = (line for line in reversed(lines) if line.replace(self._head.delimiter, "").strip())
        last = [row for _, row in split_lines(list(itertools.islice(filled, _LAST_ROWS))[::-1], self._head.delimiter)]
        feet = range(len(last))[-_FOOT_ROWS:]
        if len(last) == _LAST_ROWS and not any(may_be_summary(last[at], last[:at]) for at in feet):
            return block, {}
        rows = [(line, row) for line, row in split_lines(lines, self._head.delimiter) if "".join(row).strip()]
        above = [row for _, row in split_lines(io.StringIO(before.decode()).readlines(), self._head.delimiter)]
        above += [row for _, row in rows[:-_FOOT_ROWS]]
        totals = {}
        for line, row in rows[-_FOOT_ROWS:]:
            text = lines[line - 1].strip()
            if text.count('"') % 2 == 0 and is_summary(row, above, complete=first == self._header_line + 1):
                totals[first + line - 1] = (
                    f"Left out {self.location}, line {first + line - 1:,}, which sums up the rows above: {text[:80]!r}."
                )
                lines[line - 1] = "\n"
            else:
                above.append(row)
        return "".join(lines).encode(), totals

    def _filled_elsewhere(self, block: bytes, batch: Batch) -> list[int]:
        """Return the lines that only look empty, because the batch has not all of the columns."""
        empty = np.ones(batch.count, bool)
        for values in batch.columns.values():
            if empty.any():
                empty &= mask(pc.equal(pc.utf8_trim_whitespace(values), ""))
        if not empty.any() or len(batch.columns) == len(self.header.names):
            return []
        rows = split_lines(io.StringIO(block.decode()).readlines(), self._head.delimiter)
        return [batch.first + at for at in np.flatnonzero(empty[: len(rows)]).tolist() if "".join(rows[at][1]).strip()]

    def _check_quotes(self, block: bytes, first_line: int) -> None:
        """Raise if a quote is not closed. Arrow would let it swallow the rows after it."""
        reader = csv.reader(io.StringIO(block.decode()), delimiter=self._head.delimiter, strict=True)
        line = 0
        try:
            for _ in reader:
                line = reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{self.location}, line {first_line + line:,} opens a quote that is not closed properly ({error}). "
                "Close it, or double it if it is part of the text."
            ) from error

    def _parsed(self, block: bytes, names: Sequence[str], first: int) -> Batch:
        """Split a block into the named columns of text. Its first line has the number ``first``."""
        width = len(self.header.names)
        skipped = []
        faults = {}
        usual = "the other rows have" if self.unnamed else "the header has"

        def ragged(row: Any) -> str:
            skipped.append(row.number - 1)
            if row.text.replace(self.delimiter, "").strip():
                faults[first + row.number - 1] = (
                    f"has {row.actual_columns} cells where {usual} {width}: {row.text[:80]!r}"
                )
            return "skip"

        keys = [str(self.header.position(name)) for name in names]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(width))), use_threads=False, block_size=len(block) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=ragged
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), include_columns=keys),
        )
        count = len(table) + len(skipped)
        columns = [column.combine_chunks() for column in table.columns]
        lines = block.count(b"\n")
        if not block.endswith(b"\n"):
            lines += 1
        if count < lines:
            self._check_quotes(block, first)
        if skipped:  # they come back as empty rows, so that every row keeps its line's number
            absent = np.isin(np.arange(count), skipped)
            columns = [column.take(pa.array(np.cumsum(~absent) - 1, mask=absent)).fill_null("") for column in columns]
        return Batch(
            dict(zip(names, columns, strict=False)),
            count,
            first,
            f"{self.location}, line",
            self.delimiter,
            width == 1,
            faults,
        )

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        done = 0
        before = b""
        top = self._header_line + 1
        if self._extent:
            top += self._extent.start
        with self._open() as file:
            text, has_foot = self._text(file)
            for block, after in itertools.pairwise(itertools.chain(self._blocks(text), [None])):
                assert block is not None
                first = top + done
                totals: dict[int, str] = {}
                if after is None and has_foot:
                    block, totals = self._without_totals(before, block, first)
                batch = self._parsed(block, names, first)
                before = block
                batch = replace(batch, totals=totals, filled_elsewhere=self._filled_elsewhere(block, batch))
                yield from (batch.part(start, start + rows) for start in range(max(skip - done, 0), batch.count, rows))
                done += batch.count
