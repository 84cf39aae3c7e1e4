"""A window on a table: the rows that meet some conditions, and the files and row groups that can hold any."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from dask.utils import parse_timedelta

from krr_dask._data.location import Location
from krr_dask._tables.cells import CellReader, is_text
from krr_dask._tables.conditions import DAY_TICKS, Condition, comparable
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import Batch, TableFile
from krr_dask._tables.names import Header
from krr_dask._types import Array
from krr_dask.errors import InputError

_log = logging.getLogger("krr_dask")
_SPAN = re.compile(r"[\d.]+ ?(s|seconds?|minutes?|h|hours?|d|days?|w|weeks?)", re.IGNORECASE)
_SCANNED_ROWS = 65536
#: About the files from which it is judged whether the folders' names stand for their rows.
_EXAMPLE_FILES = 8


def checked_span(given: Any) -> Any:
    """Return a column with a span as JSON data, or raise a ``ValueError`` that says what is wrong with it."""
    column, span = next(iter(given.items())) if isinstance(given, dict) and len(given) == 1 else ("", "")
    is_number = isinstance(span, int | float) and not isinstance(span, bool)
    if not ((is_number or _SPAN.fullmatch(str(span))) and 0 < parse_timedelta(span) < np.inf):
        raise ValueError(
            "must give one column a span, such as {dt: 60d}: in s, minutes, h, d or w for dates, and as a number for "
            f"numbers; got {given!r}"
        )
    return {str(column): span}


@dataclass(frozen=True)
class Span:
    """The rows whose value lies less than ``length`` below a column's latest."""

    column: str
    kind: str
    length: float

    @classmethod
    def of(cls, column: str, span: str | float) -> "Span":
        if isinstance(span, str):
            return cls(column, "date", round(parse_timedelta(span) / 86400 * DAY_TICKS))
        return cls(column, "number", span)


@dataclass(frozen=True)
class Window:
    conditions: tuple[Condition, ...] = ()
    #: It becomes a condition once the latest value is known.
    last: Span | None = None

    @classmethod
    def of(cls, conditions: Sequence[Sequence[Any]], last: Mapping[str, Any] | None) -> "Window":
        """Make a window from checked conditions and a checked span."""
        span = Span.of(*next(iter(last.items()))) if last else None
        return cls(tuple(Condition.of(*condition) for condition in conditions), span)

    def __bool__(self) -> bool:
        return bool(self.columns)

    @property
    def columns(self) -> list[str]:
        names = [condition.column for condition in self.conditions]
        return list(dict.fromkeys([*names, self.last.column] if self.last else names))

    def keeps(self, reader: CellReader, batch: Batch) -> Array:
        """Mark the rows that meet every condition."""
        is_kept = np.ones(batch.count, bool)
        for condition in self.conditions:
            is_kept &= condition.holds(reader, batch)
        return is_kept

    def selected(self, reader: CellReader, batch: Batch) -> Batch:
        """Return the batch's rows in the window, and any lines that could not be split, which must be reported."""
        return batch.taken(self.keeps(reader, batch) | batch.damaged) if self.conditions else batch


def no_rows_in_window(location: Location) -> InputError:
    return InputError(f"No row of {location} is in the window. Check the filter's values, and their letter case.")


class Pruning:
    """Finds the parts of a table that a window needs, from the names of folders and from Parquet's statistics."""

    def __init__(
        self,
        location: Location,
        window: Window,
        dialect: Dialect,
        folders: Mapping[Location, Mapping[str, str]],
        opened: Callable[[Location], TableFile],
    ) -> None:
        """``folders`` has each file, with the values that its path gives to columns."""
        self._location = location
        self._given = window
        self._dialect = dialect
        self._folders = folders
        self._opened = opened
        #: Whether a folder's name stands for its rows, and the window as far as it is known.
        self._trusts_folders = True
        self.window = window

    def _reader(self, lenient: bool = False) -> CellReader:
        """Return a reader that gives no warnings, since the rows will be read again."""
        return CellReader(self._dialect, lenient, held=[])

    def _by_folder(self, column: str) -> Batch | None:
        """Return each file's value of a column, if the folders give one to every file."""
        cells = []
        for values in self._folders.values():
            header = Header(list(values), self._location)
            if not (self._trusts_folders and header.has(column)):
                return None
            cells.append(list(values.values())[header.position(column)])
        return Batch({column: pa.array(cells, pa.string())}, len(cells), 1, f"{self._location}, folder of file")

    def _candidates(self) -> Array:
        """Mark the files that their folders do not rule out."""
        is_candidate = np.ones(len(self._folders), bool)
        for condition in self.window.conditions:
            batch = self._by_folder(condition.column)
            if batch is not None:
                is_candidate &= condition.holds(self._reader(), batch)
        return is_candidate

    def _groups(self, file: TableFile) -> Iterator[tuple[int, dict[str, Batch]]]:
        """Yield each row group that its statistics do not rule out, with the extremes that they give."""
        for name in self.window.columns:
            file.header.position(name, "column to filter by")
        reader = self._reader()
        for number, ends in enumerate(file.extremes(self.window.columns)):
            known = (condition for condition in self.window.conditions if condition.column in ends)
            if all(condition.may_hold(reader, ends[condition.column]) for condition in known):
                yield number, ends

    def _latest_in(self, file: TableFile, span: Span, latest: float, reader: CellReader) -> float:
        """Return the latest value among a file's rows in the window, if that is later than ``latest``."""

        def bound(ends: dict[str, Batch]) -> float:
            if span.column not in ends or is_text(ends[span.column].columns[span.column]):
                return np.inf
            return np.nan_to_num(comparable(self._reader(), ends[span.column], span.column, span.kind)[1], nan=np.inf)

        for most, number in sorted(((bound(ends), number) for number, ends in self._groups(file)), reverse=True):
            if most <= latest:
                break
            for batch in file.only([number]).batches(self.window.columns, 0, _SCANNED_ROWS):
                values = comparable(reader, batch, span.column, span.kind)[self.window.keeps(reader, batch)]
                latest = np.fmax.reduce(values, initial=latest)
        return latest

    def _settle(self, span: Span) -> None:
        """Turn the span into a condition. Files are looked at from the latest folder down, while they can matter."""
        batch = self._by_folder(span.column)
        bounds = np.full(len(self._folders), np.inf)
        if batch is not None:
            bounds = np.nan_to_num(comparable(self._reader(), batch, span.column, span.kind), nan=-np.inf)
        latest = -np.inf
        reader = self._reader(lenient=True)
        members = list(self._folders)
        for number in sorted(np.flatnonzero(self._candidates()).tolist(), key=lambda number: -bounds[number]):
            if bounds[number] > latest:
                latest = self._latest_in(self._opened(members[number]), span, latest, reader)
        if latest == -np.inf:
            raise no_rows_in_window(self._location)
        recent = Condition(span.column, ">", span.kind, (latest - span.length,))
        self.window = Window((*self.window.conditions, recent))
        moment = np.datetime64(round(latest / 1e5), "s") if span.kind == "date" else f"{latest:g}"
        _log.info("The latest %s in %s is %s.", span.column, self._location, moment)

    def _folders_speak_for(self, member: Location) -> bool:
        """Tell whether a file that has its own column of a folder's name begins with the folder's value alone.

        A day's folder may hold times of that day, and then its name says too little.
        """
        file = self._opened(member).stored
        kinds = {condition.column: condition.kind for condition in self.window.conditions}
        for column, kind in kinds.items():
            folders = self._by_folder(column)
            if folders is not None and file.header.has(column):
                named = folders.taken(np.array([other == member for other in self._folders]))
                rows = next(file.batches([column], 0, _SCANNED_ROWS), named)
                reader = self._reader(lenient=True)
                found = [
                    set(reader.labels(batch, column, True).to_pylist())
                    if kind == "text"
                    else set(comparable(reader, batch, column, kind).tolist())
                    for batch in (named, rows)
                ]
                if found[0] != found[1]:
                    return False
        return True

    def members(self) -> list[Location]:
        """Return the files that may have rows in the window, which is then known."""
        self.window = self._given
        if self._given.last is not None:
            self._settle(self._given.last)
        members = [member for member, is_kept in zip(self._folders, self._candidates(), strict=True) if is_kept]
        examples = (members or list(self._folders)[-1:])[:: 1 + len(members) // _EXAMPLE_FILES]
        if self._trusts_folders and not all(map(self._folders_speak_for, examples)):
            self._trusts_folders = False
            return self.members()
        return members

    def narrowed(self, files: list[TableFile]) -> list[TableFile]:
        """Return the files with only the row groups that may have rows in the window."""
        groups = [[number for number, _ in self._groups(file)] for file in files]
        kept = [file.only(numbers) for file, numbers in zip(files, groups, strict=True) if numbers]
        if not kept:
            raise no_rows_in_window(self._location)
        if len(kept) < len(self._folders):
            _log.info("The window lies in %s of the %s files.", f"{len(kept):,}", f"{len(self._folders):,}")
        return kept
