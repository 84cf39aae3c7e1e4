"""Delimited text. The caller names columns that it wants, and the header is the first row that holds them."""

import copy
import csv
import io
import itertools
import zipfile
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
from krr_dask._tables.file import Batch, Extent, TableFile
from krr_dask._tables.formats import suffix_of
from krr_dask._tables.names import Header, plain_name
from krr_dask._tables.numbers import mask
from krr_dask._tables.odd_rows import is_data, is_summary, lies_among_data, may_be_summary
from krr_dask._tables.text_ranges import TextRange, is_plain, whole_rows
from krr_dask.errors import InputError

_DELIMITERS = (",", ";", "\t", "|")
#: The header must lie within this many lines and characters.
_HEAD_LINES, _HEAD_CHARACTERS = 100, 2 << 20
_BLOCK_BYTES = 2 << 20
#: A total may have an average or a footnote below it.
_FOOT_ROWS, _LAST_ROWS = 4, 24


def _rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row with the line that it ends on, as far as the lines can be parsed."""
    reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " "), []
    try:
        for row in reader:
            rows.append((reader.line_num, row))
    except csv.Error:
        return rows
    return rows


def _header(lines: list[str], wanted: Sequence[str], delimiters: Sequence[str]) -> tuple | None:
    """The likeliest separator, with the header's line, its cells and the rows below it."""
    targets, best = set(map(plain_name, wanted)), None
    for delimiter in delimiters:
        numbered = _rows(lines, delimiter)
        rows = [row for _, row in numbered]
        widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
        for number, (line, row) in enumerate(numbered):
            # A title may be the target's name on its own, and a note may be "target, name".
            width = max(widths[number:])
            full = 2 * widths[number] > width
            found = len(targets.intersection(plain_name(cell) for cell in row if cell.strip())) * full
            if found and lies_among_data(
                row, rows[:number], rows[number + 1 :]
            ):  # a value that happens to equal a name
                found = 0
            rank = found, full and width > 1, width, -number
            if best is None or rank > best[0]:
                best = rank, delimiter, line, row, [later for later in rows[number + 1 :] if "".join(later).strip()]
    return best and best[1:]


class DelimitedFile(TableFile):
    def __init__(self, location: Location, wanted: Sequence[str], delimiter: str | None, encoding: str) -> None:
        super().__init__(location)
        self._encoding = encoding
        self._extent: Extent | None = None
        self._require_one_member()
        with self._open() as file:
            head = io.TextIOWrapper(file, encoding, newline="").read(_HEAD_CHARACTERS).removeprefix("\ufeff")
        lines = list(itertools.islice(io.StringIO(head, newline=""), _HEAD_LINES))
        if not head.strip():
            raise InputError(f"{location} is empty: it has no header and no rows.")
        if "\0" in head:
            raise InputError(
                f"{location} is not {encoding} text. Save it as UTF-8 CSV, or set data.encoding (such as utf-16)."
            )
        best = _header(lines, wanted, (delimiter,) if delimiter else _DELIMITERS)
        if best is None:
            raise InputError(f"Cannot find a header in the first {_HEAD_LINES} lines of {location}. Check its quotes.")
        self.delimiter, self._header_line, names, later = best
        if is_data(names, later):
            raise InputError(
                f"{location} has no header: line {self._header_line} holds values like those below it "
                f"({', '.join(names)[:60]}). Add a first line with the columns' names."
            )
        # A separator may end the header and not the rows, or the rows and not the header.
        if later and not "".join(names[len(later[0]) :] + later[0][len(names) :]).strip():
            names = (names + [""] * len(later[0]))[: len(later[0])]
        elif later and all(
            len(row) == len(names) + 1 for row in later[:-1] or later
        ):  # R writes row names with no heading
            names = ["", *names]
        self.header = Header(names, location)

    def _require_one_member(self) -> None:
        """fsspec would read the first file of a zip archive, and ignore the others."""
        if infer_compression(self.location.url) == "zip":
            with self._open(), self.location.fs.open(self.location.url, "rb") as file:
                names = [n for n in zipfile.ZipFile(file).namelist() if not n.startswith("__MACOSX/")]
            if any(suffix_of(Location(name)) in ("csv", "tsv", suffix_of(Location(names[0]))) for name in names[1:]):
                raise InputError(f"{self.location} holds several files ({', '.join(names[:3])}). Unpack it first.")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self.location.fs.open(
                self.location.url, "rb", compression=infer_compression(self.location.url)
            ) as file:
                yield file
        except (UnicodeError, LookupError) as error:
            raise self._undecodable(error) from error
        except (EOFError, OSError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(f"Cannot read {self.location} ({error}). It may be cut short; copy it again.") from error

    def _undecodable(self, error: Exception) -> InputError:
        return InputError(
            f"{self.location} is not {self._encoding} text ({error}). Save it as UTF-8 CSV, or name its encoding with "
            "data.encoding in a job or --encoding for predict (such as cp1252 or utf-16)."
        )

    def row_count(self) -> int:
        with self._open() as file:
            sample = file.read(64 << 20)
            packed = getattr(file, "fileobj", file).tell()
        lines = max(sample.count(b"\n"), sample.count(b"\r"))
        return max(1, round(lines * max(1, self.location.fs.size(self.location.url) / packed)) - self._header_line)

    @property
    def compressed(self) -> bool:
        return infer_compression(self.location.url) is not None

    def may_have_ranges(self) -> bool:
        """In a file of one column, what an empty line means depends on the lines after it."""
        return not self.compressed and len(self.header.names) > 1 and is_plain(self._encoding, self.delimiter or ",")

    def range_near(self, start: int, stop: int) -> TextRange | None:
        with self._open() as file:
            return whole_rows(file, start, stop, self._header_line, self.delimiter or ",")

    def cut(self, extent: Extent) -> TableFile:
        part = copy.copy(self)
        part._extent = extent
        return part

    def _text(self, file: Any) -> tuple[io.TextIOWrapper, bool]:
        """The rows to read, and whether they end the file."""
        if self._extent and self._extent.text_bytes:
            start, stop = self._extent.text_bytes
            file.seek(start)
            return io.TextIOWrapper(io.BytesIO(file.read(stop - start)), self._encoding), not file.read(1)
        text = io.TextIOWrapper(file, self._encoding, newline=None)
        for _ in range(self._header_line):
            text.readline()
        return text, True

    def _blocks(self, text: io.TextIOWrapper) -> Iterator[bytes]:
        """UTF-8 in pieces that end between rows, where the count of quotes is even."""
        while block := text.read(_BLOCK_BYTES) + text.readline(_BLOCK_BYTES):
            pieces, odd, extra = [block], block.count('"') % 2, 0
            # A lone inch mark never closes, and no real cell is this long.
            while odd and extra < _BLOCK_BYTES and (line := text.readline(_BLOCK_BYTES)):
                pieces.append(line)
                odd, extra = odd ^ line.count('"') % 2, extra + len(line)
            yield "".join(pieces).encode()

    def _without_totals(self, before: bytes, block: bytes, first: int) -> tuple[bytes, dict[int, str]]:
        """The file's last block with its totals emptied, and a warning for each. ``before`` is the block before it."""
        lines = io.StringIO(block.decode()).readlines()
        filled = (line for line in reversed(lines) if line.replace(self.delimiter or ",", "").strip())
        last = [row for _, row in _rows(list(itertools.islice(filled, _LAST_ROWS))[::-1], self.delimiter or ",")]
        feet = range(len(last))[-_FOOT_ROWS:]
        if len(last) == _LAST_ROWS and not any(may_be_summary(last[at], last[:at]) for at in feet):
            return block, {}
        rows = [(line, row) for line, row in _rows(lines, self.delimiter or ",") if "".join(row).strip()]
        above = [row for _, row in _rows(io.StringIO(before.decode()).readlines(), self.delimiter or ",")]
        above, totals = above + [row for _, row in rows[:-_FOOT_ROWS]], {}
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
        """The lines that only look empty, because the batch has not all of the columns."""
        empty = np.ones(batch.count, bool)
        for values in batch.columns.values():
            if empty.any():
                empty &= mask(pc.equal(pc.utf8_trim_whitespace(values), ""))
        if not empty.any() or len(batch.columns) == len(self.header.names):
            return []
        rows = _rows(io.StringIO(block.decode()).readlines(), self.delimiter or ",")
        return [batch.first + at for at in np.flatnonzero(empty[: len(rows)]).tolist() if "".join(rows[at][1]).strip()]

    def _check_quotes(self, block: bytes, first_line: int) -> None:
        """Arrow lets an unclosed quote swallow the rows after it, so cells of several lines are checked strictly."""
        reader, line = csv.reader(io.StringIO(block.decode()), delimiter=self.delimiter or ",", strict=True), 0
        try:
            for _ in reader:
                line = reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{self.location}, line {first_line + line:,} opens a quote that is not closed properly ({error}). "
                "Close it, or double it if it is part of the text."
            ) from error

    def _parsed(self, block: bytes, names: Sequence[str], first: int) -> Batch:
        width, skipped, faults = len(self.header.names), [], {}

        def ragged(row: Any) -> str:
            skipped.append(row.number - 1)
            if row.text.replace(self.delimiter, "").strip():
                faults[first + row.number - 1] = (
                    f"has {row.actual_columns} cells where the header has {width}: {row.text[:80]!r}"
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
        count, columns = len(table) + len(skipped), [column.combine_chunks() for column in table.columns]
        if count < block.count(b"\n") + (not block.endswith(b"\n")):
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
        done, before, top = 0, b"", self._header_line + 1 + (self._extent.start if self._extent else 0)
        with self._open() as file:
            text, has_foot = self._text(file)
            for block, after in itertools.pairwise(itertools.chain(self._blocks(text), [None])):
                assert block is not None
                first, totals = top + done, dict[int, str]()
                if after is None and has_foot:
                    block, totals = self._without_totals(before, block, first)
                batch, before = self._parsed(block, names, first), block
                batch = replace(batch, totals=totals, filled_elsewhere=self._filled_elsewhere(block, batch))
                yield from (batch.part(start, start + rows) for start in range(max(skip - done, 0), batch.count, rows))
                done += batch.count
