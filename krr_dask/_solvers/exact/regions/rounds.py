"""Rounds of one task for each region, whose results stay where they were made or go to files."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dask.sizeof import sizeof

from krr_dask._data.location import Location
from krr_dask._data.rows import Deferred, loaded
from krr_dask._records import Record
from krr_dask._runtime.runner import Runner
from krr_dask.errors import StorageError

#: Takes a region's records and then its other arguments. Returns a record, and a report for the driver.
Work = Callable[..., tuple[Record, Any]]


@dataclass(frozen=True)
class Spread:
    """One record for each region, as tasks reach it, and the name of their folder if they are in files."""

    parts: list[Any]
    name: str | None = None


@dataclass(frozen=True)
class _Filed(Deferred):
    file: Location
    kind: type[Record]

    def load(self) -> Record:
        return self.kind.from_state(self.file.read_arrays())


@dataclass(frozen=True)
class _Result(Deferred):
    record: Record | _Filed
    report: Any

    def load(self) -> Record:
        return loaded(self.record)

    def __sizeof__(self) -> int:  # for Dask's account of a worker's memory
        return sizeof(vars(self.record))


def _report(result: _Result) -> Any:
    return result.report


def _written(record: Record, file: Location) -> _Filed:
    file.write_arrays(record.to_state())
    return _Filed(file, type(record))


def _read(function: Callable[..., Any], held: list[Any], arguments: tuple) -> Any:
    return function(*map(loaded, held), *arguments)


def _run(work: Work, held: list[Any], arguments: tuple, file: Location | None) -> _Result:
    record, report = _read(work, held, arguments)
    return _Result(record if file is None else _written(record, file), report)


def _build(work: Work, held: list[Any], arguments: tuple, files: list[_Filed], is_held: bool) -> _Result:
    """Return the record and the report from their files, or else make them and write them there."""
    try:
        report, record = (filed.load() for filed in reversed(files))
    except StorageError:
        record, report = _read(work, held, arguments)
        for made, filed in zip((record, report), files, strict=True):
            _written(made, filed.file)
    return _Result(record if is_held else files[0], report)


def _is_intact(filed: _Filed) -> bool:
    with suppress(StorageError):
        return filed.load() is not None
    return False


@dataclass(frozen=True)
class Rounds:
    """Runs work on every region. It is given the region's part of each ``held`` spread, and then its ``arguments``."""

    runner: Runner
    count: int
    folder: Location
    #: Whether records stay in the memory of the workers, or without workers in the driver's.
    holds: bool

    def _tasks(self, held: Sequence[Spread], arguments: Iterable[tuple] | None) -> list[tuple[list[Any], tuple]]:
        by_region = zip(range(self.count), [()] * self.count if arguments is None else arguments, strict=False)
        return [([spread.parts[region] for spread in held], tuple(given)) for region, given in by_region]

    def _files(self, name: str, suffix: str = "") -> list[Location]:
        return [self.folder / name / f"{region}{suffix}.npz" for region in range(self.count)]

    def _filed(self, name: str, kind: type[Record], suffix: str = "") -> list[_Filed]:
        return [_Filed(file, kind) for file in self._files(name, suffix)]

    def _finished(
        self, function: Callable[..., _Result], tasks: list[tuple], name: str, is_first: bool
    ) -> tuple[Spread, list[Any]]:
        if self.holds:
            results = self.runner.hold(function, tasks, spread=is_first)
            return Spread(results), self.runner.map(_report, zip(results))
        results = self.runner.map(function, tasks)
        return Spread([result.record for result in results], name), [result.report for result in results]

    def read(
        self, function: Callable[..., Any], held: Sequence[Spread], arguments: Iterable[tuple] | None = None
    ) -> list[Any]:
        """Return each region's result of a function that leaves no record."""
        return self.runner.map(_read, [(function, *task) for task in self._tasks(held, arguments)])

    def streamed(self, function: Callable[..., Any], held: Sequence[Spread]) -> Iterable[Any]:
        """Yield what ``read`` returns, a few regions at a time."""
        return self.runner.stream(_read, ((function, *task) for task in self._tasks(held, None)), self.runner.threads)

    def run(
        self, work: Work, held: Sequence[Spread], arguments: Iterable[tuple] | None = None
    ) -> tuple[Spread, list[Any]]:
        """Return the regions' new records, and their reports."""
        name = uuid.uuid4().hex
        files = [None] * self.count if self.holds else self._files(name)
        tasks = [(work, *task, file) for task, file in zip(self._tasks(held, arguments), files, strict=True)]
        return self._finished(_run, tasks, name, not held)

    def build(
        self,
        name: str,
        kinds: tuple[type[Record], type[Record]],
        work: Work,
        held: Sequence[Spread],
        arguments: Iterable[tuple],
    ) -> tuple[Spread, list[Any]]:
        """Do as ``run`` does, but keep the records and reports, of these kinds, in files that a later call reuses."""
        files = zip(self._filed(name, kinds[0]), self._filed(name, kinds[1], "-report"), strict=True)
        pairs = zip(self._tasks(held, arguments), files, strict=True)
        return self._finished(_build, [(work, *task, list(both), self.holds) for task, both in pairs], name, not held)

    def saved(self, spread: Spread) -> Spread:
        """Return the records in files. A lost worker's successor starts from those, not from all that led to them."""
        if spread.name is not None:
            return spread
        name = uuid.uuid4().hex
        return Spread(self.read(_written, [spread], zip(self._files(name))), name)

    def reopened(self, name: str, kind: type[Record]) -> Spread | None:
        """Return the records that were saved under a name, or None if any is missing or damaged."""
        parts = self._filed(name, kind)
        return Spread(list(parts), name) if all(self.runner.map(_is_intact, zip(parts))) else None

    def remove_all_but(self, names: Iterable[str | None]) -> None:
        for name in set(self.folder.names()).difference(names):
            (self.folder / name).remove()
