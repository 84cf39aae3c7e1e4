"""Predicting a stream of rows into checkpointed files, so that a long prediction resumes."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._model.model import probabilities
from krr_dask._model.predict import Predictor
from krr_dask._runtime.context import Context
from krr_dask._tables.packing import pack_table, unpack_table
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix, State
from krr_dask.errors import InputError, StorageError
from krr_dask.losses import Poisson

_FILE_ROWS = 1 << 17
_FILE_SECONDS = 2.0
#: Features, a table of what goes with each row, and the state from which to go on after these rows.
Item = tuple[Matrix, Any, State]


def _predict(predictor: Predictor, X: Matrix) -> Array:
    return predictor(X)


class Spool:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.state: State = context.load("predictions") or {"files": 0, "rows": 0}
        try:
            deque(self, maxlen=0)
        except StorageError:
            self.state = {"files": 0, "rows": 0}

    def _file(self, number: int) -> Any:
        return self._context.scratch / f"predictions/{number:08d}.npz"

    def __iter__(self) -> Iterator[tuple[Array, Any]]:
        for number in range(self.state["files"]):
            stored = self._file(number).read_arrays()
            yield stored["values"], unpack_table(stored["table"])

    def fill(self, predictor: Predictor, items: Callable[[State], Iterator[Item]], total: int) -> None:
        """``items`` yields the rows that follow a state. Each item should be about one task's work."""
        context, order = self._context, deque[tuple[Any, State]]()
        shared = context.runner.share(predictor)

        def tasks() -> Iterator[tuple]:
            for X, table, state in items(self.state):
                order.append((table, state))
                yield shared, X

        values, tables, written_at, state = list[Array](), list[Any](), time.monotonic(), self.state

        def write() -> None:
            joined = pa.concat_tables(tables, promote_options="permissive")
            self._file(self.state["files"]).write_arrays(
                {"values": np.concatenate(values), "table": pack_table(joined)}
            )
            self.state = state | {"files": self.state["files"] + 1, "rows": self.state["rows"] + len(joined)}
            context.record("predictions", self.state)
            context.progress.update(f"{self.state['rows']:,} rows", min(self.state["rows"] / total, 1))
            values.clear()
            tables.clear()

        with context.progress.stage("prediction"):
            context.progress.resumed(self.state["files"] * (self.state["rows"] < total), "block")
            for result in context.runner.stream(_predict, tasks()):
                table, state = order.popleft()
                values.append(result)
                tables.append(table)
                if sum(map(len, tables)) >= _FILE_ROWS or time.monotonic() - written_at > _FILE_SECONDS:
                    write()
                    written_at = time.monotonic()
            if tables:
                write()


def in_tasks(count: int, predictor: Predictor) -> Iterator[slice]:
    return spans(count, predictor.task_rows())


def prediction_columns(
    predictor: Predictor, targets: list[str], values: Array, margin: Array | None
) -> dict[str, Array]:
    """The output's columns for values from the predictor. ``margin`` is half the width of the intervals."""
    model = predictor.model
    f, latent = np.split(values, [len(model.intercept)], axis=1)
    if model.classes is not None:
        columns = {"prediction": model.response(f)}
        if model.has_probabilities:
            columns |= {
                f"probability_{label}": own
                for label, own in zip(model.classes.tolist(), probabilities(f).T, strict=True)
            }
        return columns
    groups = {"prediction": model.response(f)}
    if predictor.posterior is not None:
        groups["std"] = latent * np.sqrt(np.maximum(model.arrays["signal_variance"], 0))
    if margin is not None:
        lower = groups["prediction"] - margin
        groups |= {
            "lower": np.maximum(lower, 0) if model.settings.has_loss(Poisson) else lower,
            "upper": groups["prediction"] + margin,
        }
    return {
        kind + f"_{name}" * (len(targets) > 1): group[:, i]
        for kind, group in groups.items()
        for i, name in enumerate(targets)
    }


def check_copied(names: list[str], columns: dict[str, Array]) -> None:
    if clash := set(names).intersection(columns):
        raise InputError(
            f"Cannot copy the column {clash.pop()!r} to the predictions, which have one of that name. Rename it."
        )
