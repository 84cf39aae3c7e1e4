"""Turning a file's rows into a model's features: in turn, or a section at a time in the tasks that predict them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from krr_dask._ingest.readers import Readers
from krr_dask._jobs.predict.spool import USABLE, Checkpoint, Item, Predicted, Reading, Spool
from krr_dask._model.predict import Predictor
from krr_dask._model.ranges import Ranges
from krr_dask._runtime.context import Context
from krr_dask._tables.cells import CellReader, Known
from krr_dask._tables.coding import Coding, add_counts, numeric_kinds
from krr_dask._tables.dividing import Piece, divided, is_worth_dividing
from krr_dask._tables.file import Batch
from krr_dask._tables.packing import copied_columns
from krr_dask._tables.table import Table
from krr_dask._tables.window import no_rows_in_window
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: Reading a section takes this much memory, and its predictions at most this much memory and time.
_READING_BYTES, _RESULT_BYTES, _RESULT_SECONDS = 90e6, 50e6, 15.0


@dataclass(frozen=True)
class Reader:
    """Reads a file's rows as a model's features, with the columns that are copied beside them."""

    coding: Coding
    #: The columns to read, those of them to copy, and the most rows to code at once.
    names: list[str]
    keep: list[str]
    step: int
    #: The training ranges, if rows beyond them are counted.
    ranges: Ranges | None = None
    #: Each makes more columns to go beside those that are copied, from a batch, its features and its usable rows.
    annotators: tuple[Callable[[CellReader, Batch, Matrix, Array], dict[str, Any]], ...] = ()

    @classmethod
    def of(
        cls, coding: Coding, names: list[str], keep: list[str], predictor: Predictor, ranges: Ranges | None
    ) -> "Reader":
        """Return a reader whose pieces are each about one task's work for the predictor."""
        width = sum(column.width + len(column.levels) for column in coding.columns)
        return cls(coding, names, keep, min(predictor.task_rows(), max(64, (1 << 20) // min(width, 4096))), ranges)

    @property
    def row_bytes(self) -> float:
        return 8.0 * sum(max(column.width, 1) for column in self.coding.columns)

    def cells(self, table: Table, found: dict[str, str]) -> CellReader:
        return CellReader(table.dialect, self.coding.missing != "error", dict(found), self.coding.conventions)

    def pieces(
        self, table: Table, cells: CellReader, position: tuple[int, int], counts: Counter
    ) -> Iterator[tuple[Matrix, Any, tuple[int, int]]]:
        """Yield features, the columns that are copied beside them, and the position that follows."""
        for whole, (file, read) in table.batches(self.names, position):
            batch = table.window.selected(cells, whole)
            blank = cells.blank_rows(batch)
            if batch.delimiter and read == whole.count and batch.count > self.step:  # it shows the conventions best
                cells.numbers(batch, numeric_kinds(self.coding.columns))
            for rows in spans(batch.count, self.step):
                piece = batch.part(rows.start, rows.stop)
                after = read - int(whole.numbers[-1] - piece.numbers[-1])
                yield *self._piece(cells, piece, blank[rows], counts), (file, after)
            if cells.held is not None:
                cells.held += batch.totals.values()

    def _piece(self, cells: CellReader, batch: Batch, is_blank: Array, counts: Counter) -> tuple[Matrix, Any]:
        X, usable = self.coding.apply(cells, batch, is_blank, counts)
        if self.ranges is not None:
            counts.update(self.ranges.counted(X))
        columns = copied_columns(batch, self.keep)
        for annotate in self.annotators:
            columns |= annotate(cells, batch, X, usable)
        return X, pa.table(columns | {USABLE: usable}).filter(~is_blank)

    def report(self, spool: Spool) -> None:
        """Warn of the oddities among the rows that a spool holds."""
        assert spool.done.reading is not None
        counts = Counter(spool.done.reading.counts)
        if self.ranges is not None:
            self.ranges.report(counts)
        self.coding.report(counts)

    def in_turn(self, table: Table, done: Checkpoint) -> Iterator[Item]:
        saved = done.reading or Reading()
        cells = self.cells(table, saved.found)
        counts = Counter(saved.counts)
        for X, copied, position in self.pieces(table, cells, saved.position, counts):
            yield X, copied, Reading(position=position, found=cells.found, counts=counts)


class _PredictedSection(NamedTuple):
    """One section's predictions and copied columns, with what reading it found."""

    values: list[Array]
    copied: list[Any]
    counts: Counter
    known: Known
    warnings: list[str]


def _predict_section(predictor: Predictor, reader: Reader, table: Table, known: Known) -> _PredictedSection:
    cells = reader.cells(table, {}).knowing(known)
    values = []
    tables = []
    counts = Counter[str]()
    for X, copied, _ in reader.pieces(table, cells, (0, 0), counts):
        values.append(predictor(X))
        tables.append(copied)
    return _PredictedSection(values, tables, counts, cells.known_at(), cells.held or [])


def _start(pieces: list[Piece]) -> tuple[int, int]:
    return pieces[0].file, pieces[0].extent.start if pieces[0].extent else 0


def _groups(readers: Readers, table: Table, reader: Reader, predictor: Predictor) -> list[list[Piece]]:
    """Return sections, if each is little enough work for one task. A slow model leaves the driver time to read."""
    most = min(_RESULT_BYTES / (8 * predictor.width + 32 * len(reader.keep)), _RESULT_SECONDS / predictor.row_seconds)
    groups = divided(readers.stream, table, reader.names, reader.row_bytes)

    def rows(piece: Piece) -> int:
        return piece.extent.stop - piece.extent.start if piece.extent else table.files[piece.file].row_count()

    return groups if all(sum(map(rows, group)) <= most for group in groups) else []


def _in_sections(
    context: Context, table: Table, reader: Reader, predictor: Predictor, done: Checkpoint, spare: float
) -> Iterator[Predicted]:
    """Yield predictions from the checkpoint on, if the table can be divided there and the tasks have room.

    A task is told the conventions that are expected before its section, and is done again if they prove otherwise.
    """
    task_bytes = _READING_BYTES + 2 * _RESULT_BYTES + max(file.held_bytes(reader.names) for file in table.files)
    # On a cluster, results wait with the workers.
    needed = 3 * _RESULT_BYTES if context.runner.remote else context.runner.threads * task_bytes
    if spare < needed or not is_worth_dividing(table, reader.row_bytes):
        return
    readers = Readers(context, [table], task_bytes, "reads")
    saved = done.reading or Reading()
    groups = _groups(readers, table, reader, predictor) if readers.everywhere else []
    starts = [*map(_start, groups), (len(table.files), 0)]
    if saved.position not in starts[:-1]:
        return
    cells = reader.cells(table, saved.found)
    counts = Counter(saved.counts)
    shared = context.runner.share(predictor)
    at = starts.index(saved.position)
    known = cells.known_at()
    probing = True

    def entering(number: int, before: Known) -> Known:
        return Known({}, before.conventions) if starts[number][1] == 0 else before

    while at < len(groups):
        numbers = range(at, at + 1 if probing else len(groups))
        expected = known
        parts = (table.narrowed([piece[:2] for piece in groups[number]]) for number in numbers)
        tasks = (
            (shared, reader, part, entering(number, expected)) for number, part in zip(numbers, parts, strict=True)
        )
        results = context.runner.stream(_predict_section, tasks, 2 * context.runner.threads)
        while at in numbers and entering(at, known) == entering(at, expected):
            found = next(results)
            at += 1
            probing = False
            known = found.known
            add_counts(counts, found.counts)
            for message in found.warnings:
                cells.warn(message)
            if found.values:
                reading = Reading(position=starts[at], found=entering(at, known).found, counts=counts)
                yield (
                    np.concatenate(found.values),
                    pa.concat_tables(found.copied, promote_options="permissive"),
                    reading,
                )


def predict_rows(
    context: Context, spool: Spool, table: Table, reader: Reader, predictor: Predictor, spare: float
) -> Spool:
    """Predict the table's rows that the spool does not hold yet, and return it."""
    total = table.row_count() or 1
    # Reading in turn tells bad input from a file that a worker cannot see.
    with suppress(InputError, FileNotFoundError, PermissionError):
        spool.extend(_in_sections(context, table, reader, predictor, spool.done, spare), total)
    spool.fill(predictor, partial(reader.in_turn, table), total)
    table.require_unchanged()
    if spool.done.rows == 0 and table.window:
        raise no_rows_in_window(table.location)
    if spool.done.rows == 0:
        raise InputError(f"{table.location} has a header but no rows.")
    return spool
