"""Predicting a stream of rows into checkpointed files, so that a long prediction resumes."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._formats.json_record import JsonRecord
from krr_dask._model.predict import Predictor
from krr_dask._runtime.context import Context
from krr_dask._tables.packing import pack_table, unpack_table
from krr_dask._types import Array, Matrix, State
from krr_dask.errors import InputError, StorageError

#: The column that marks the rows that have a prediction.
USABLE = " usable"
_FILE_ROWS = 1 << 17
_FILE_SECONDS = 2.0


class Reading(JsonRecord):
    """How far a file has been read, and what was seen on the way. The fields are the stored keys."""

    position: tuple[int, int] = (0, 0)
    #: The conventions of the columns, such as their decimal marks.
    found: dict[str, str] = {}
    counts: dict[str, int] = {}


@dataclass(frozen=True)
class Checkpoint:
    """The files and rows that a spool holds, and how far their input has been read."""

    files: int = 0
    rows: int = 0
    reading: Reading | None = None

    @classmethod
    def from_state(cls, state: State) -> "Checkpoint":
        reading = Reading.model_validate_json(state["reading"]) if "reading" in state else None
        return cls(state["files"], state["rows"], reading)

    def to_state(self) -> State:
        reading = {} if self.reading is None else {"reading": self.reading.model_dump_json()}
        return {"files": self.files, "rows": self.rows, **reading}


#: Features, a table of what goes with each row, and how far the file has been read after these rows.
Item = tuple[Matrix, Any, Reading | None]
#: The same, with the predictor's values in place of the features.
Predicted = tuple[Array, Any, Reading | None]


def _predict(predictor: Predictor, X: Matrix) -> Array:
    return predictor(X)


class Spool:
    """Values and a table for each row, kept in files.

    ``name`` is that of its folder and of its checkpoint, and its time counts under ``stage``.
    """

    def __init__(self, context: Context, name: str = "predictions", stage: str = "prediction") -> None:
        self._context = context
        self._name = name
        self._stage = stage
        state = context.load(name)
        self.done = Checkpoint.from_state(state) if state else Checkpoint()
        try:
            deque(self, maxlen=0)
        except StorageError:
            self.done = Checkpoint()
        self._inherited = self.done.files

    def _file(self, number: int) -> Any:
        return self._context.scratch / f"{self._name}/{number:08d}.npz"

    def __iter__(self) -> Iterator[tuple[Array, Any]]:
        for number in range(self.done.files):
            stored = self._file(number).read_arrays()
            yield stored["values"], unpack_table(stored["table"])

    def _append(self, values: list[Array], tables: list[Any], reading: Reading | None) -> None:
        joined = pa.concat_tables(tables, promote_options="permissive")
        self._file(self.done.files).write_arrays({"values": np.concatenate(values), "table": pack_table(joined)})
        self.done = Checkpoint(self.done.files + 1, self.done.rows + len(joined), reading)
        self._context.record(self._name, self.done.to_state())

    def fill(self, predictor: Predictor, items: Callable[[Checkpoint], Iterator[Item]], total: int) -> None:
        """Predict the rows that ``items`` yields after a checkpoint. Each item should be about one task's work."""
        context = self._context
        order = deque[tuple[Any, Reading | None]]()
        shared = context.runner.share(predictor)

        def tasks() -> Iterator[tuple]:
            for X, table, reading in items(self.done):
                order.append((table, reading))
                yield shared, X

        self.extend(((values, *order.popleft()) for values in context.runner.stream(_predict, tasks())), total)

    def extend(self, results: Iterator[Predicted], total: int) -> None:
        """Keep the predictions of the rows that follow ``done``."""
        context = self._context
        with context.progress.stage(self._stage):
            context.progress.resumed(self._inherited if self.done.rows < total else 0, "block")
            self._inherited = 0
            values: list[Array] = []
            tables: list[Any] = []
            size = 0
            due = time.monotonic() + _FILE_SECONDS
            for result, table, reading in results:
                values.append(result)
                tables.append(table)
                size += result.nbytes + table.nbytes
                if sum(map(len, tables)) >= _FILE_ROWS or size >= BLOCK_BYTES / 2 or time.monotonic() > due:
                    self._append(values, tables, reading)
                    context.progress.update(f"{self.done.rows:,} rows", min(self.done.rows / total, 1))
                    values = []
                    tables = []
                    size = 0
                    due = time.monotonic() + _FILE_SECONDS
            if tables:
                self._append(values, tables, reading)


def prediction_columns(
    predictor: Predictor,
    targets: list[str],
    values: Array,
    margin: Array | None,
    noise: bool = False,
    known: Array | None = None,
) -> dict[str, Array]:
    """Return the output's columns for values from the predictor.

    ``margin`` is the intervals' half width in spreads, and ``known`` are the rows' known variances.
    """
    model = predictor.model
    f, latent, spread = predictor.split(values)
    if model.classes is not None:
        columns = {"prediction": model.response(f)}
        if model.has_probabilities:
            columns |= {
                f"probability_{label}": probability
                for label, probability in zip(model.classes.tolist(), model.probabilities(f).T, strict=True)
            }
        return columns
    groups = {"prediction": model.response(f)}
    if predictor.posterior is not None:
        deviations = model.with_known_noise(f, model.in_fitted_units(latent, noise), known if noise else None)
        groups["std"] = model.response_slopes(f) * deviations
    if margin is not None:
        if np.ndim(spread):
            spread = model.with_known_noise(f, spread, known)
        groups["lower"], groups["upper"] = model.bounds(f, margin * spread)
    return {
        f"{kind}_{name}" if len(targets) > 1 else kind: group[:, i]
        for kind, group in groups.items()
        for i, name in enumerate(targets)
    }


def check_copied(names: list[str], columns: dict[str, Array]) -> None:
    if clash := set(names).intersection(columns):
        raise InputError(
            f"Cannot copy the column {clash.pop()!r} to the predictions, which have one of that name. Rename it."
        )
