"""Predicting a file with a stored model, in memory that does not depend on its length."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.location import Location
from krr_dask._data.sizes import size_text
from krr_dask._formats.identity import TEXT_KEYS, counted
from krr_dask._jobs.lease import Lease
from krr_dask._jobs.spool import Item, Spool, check_copied, prediction_columns
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._runtime.budget import PROCESS_BYTES
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.opening import open_context
from krr_dask._storage.model_store import open_model, read_manifest
from krr_dask._tables.binary import MATRIX
from krr_dask._tables.cells import CellReader, note
from krr_dask._tables.coding import Coding, Column
from krr_dask._tables.names import is_unnamed
from krr_dask._tables.packing import copied_columns
from krr_dask._tables.table import Dialect, Table
from krr_dask._tables.writers import output_format, write_tables
from krr_dask._types import State
from krr_dask.errors import BudgetError, InputError

#: Batches in flight, the spool and the writer.
_WORKING_BYTES = 120e6


def _coding(model: Model, interface: dict[str, Any], table: Table, keep: list[str]) -> Coding:
    """The job's coding; for a model fitted in Python, its column names, or else the file's columns in order."""
    names = interface["feature_names"]
    coding = (
        Coding.from_json(interface["coding"])
        if "coding" in interface
        else names and Coding([Column(name, "number") for name in names])
    )
    if coding and (
        coding.texts or all(table.header.has(column.name) for column in coding.columns) or not table.header.has(MATRIX)
    ):
        return coding
    matrix = [Column(MATRIX, "vector", model.features)]
    if coding:
        return replace(coding, columns=matrix)
    if table.header.has(MATRIX) and table.files[0].delimiter is None and "x" not in table.header.names:
        return Coding(matrix)
    names = [name for name in table.header.names if name not in keep and not is_unnamed(name)]
    if len(names) not in (1, model.features):
        raise InputError(
            f"The model was fitted on {model.features} unnamed features, but {table.location} has "
            f"{len(names)} columns. "
            "Give just the features, in order, and name any others with --keep."
        )
    note("The model was fitted without column names, so the file's columns are taken in order.")
    return Coding([Column(name, "number", model.features // len(names)) for name in names])


class _Prediction:
    def __init__(self, table: Table, coding: Coding, predictor: Predictor, keep: list[str]) -> None:
        self._table, self._coding, self._predictor, self._keep = table, coding, predictor, keep
        self._names = list(dict.fromkeys([column.name for column in coding.columns] + keep))
        table.require(self._names)

    def items(self, state: State) -> Iterator[Item]:
        saved = json.loads(state.get("reading", '{"position": [0, 0], "found": {}, "counts": {}}'))
        table, counts = self._table, Counter(saved["counts"])
        reader = CellReader(table.dialect, self._coding.missing != "error", saved["found"], self._coding.conventions)
        width = sum(column.width + len(column.levels) for column in self._coding.columns)
        step = min(self._predictor.task_rows(), max(64, (1 << 20) // min(width, 4096)))
        # Other columns tell a row whose features are all missing from an empty line.
        others = (
            [name for name in table.header.names if not is_unnamed(name)]
            if table.files[0].delimiter and len(table.files) == 1
            else []
        )
        names = list(dict.fromkeys(self._names + [name for name in others if others.count(name) == 1][:8]))
        for batch, (file, done) in table.batches(names, tuple(saved["position"])):
            blank = reader.blank_rows(batch)
            if batch.delimiter and done == batch.count > step:  # a whole batch shows the conventions best
                reader.numbers(batch, {c.name: c.kind for c in self._coding.columns if c.kind != "text"})
            for start in range(0, batch.count, step):
                piece, own = batch.part(start, start + step), blank[start : start + step]
                X, usable = self._coding.apply(reader, piece, own, counts)
                reading = {
                    "position": [file, done - batch.count + start + piece.count],
                    "found": reader.found,
                    "counts": counts,
                }
                yield (
                    X,
                    pa.table(copied_columns(piece, self._keep) | {" usable": usable}).filter(~own),
                    {"reading": json.dumps(reading)},
                )


def _tables(spool: Spool, predictor: Predictor, targets: list[str], margin: Any) -> Iterator[Any]:
    for values, table in spool:
        usable = table[" usable"].to_numpy()
        positions = pa.array(np.cumsum(usable) - 1, mask=~usable)
        columns = {
            name: pa.array(own).take(positions)
            for name, own in prediction_columns(predictor, targets, values, margin).items()
        }
        yield pa.table({name: table[name] for name in table.column_names[:-1]} | columns)


def _open(context: Context, location: Location, trust: bool, with_std: bool) -> tuple[Predictor, dict[str, Any]]:
    budget = context.budget
    if budget.driver < _WORKING_BYTES:
        raise BudgetError(
            f"Predicting needs {size_text(_WORKING_BYTES + budget.reserved)} of memory, but the limit is "
            f"{size_text(budget.limit)}. Raise it."
        )
    room = (budget.driver - _WORKING_BYTES) / (4 if budget.workers else 2)
    model, interface = open_model(location, trust, min(room, budget.worker / 2) if budget.workers else room, with_std)
    return Predictor.of(model, with_std, replace(budget, reserved=budget.reserved + _WORKING_BYTES)), interface


def predict_file(
    model: Location,
    source: Location,
    output: Location,
    *,
    as_folder: bool,
    keep: list[str],
    with_std: bool,
    trust: bool,
    dialect: Dialect,
    memory_limit: str | None,
) -> int:
    """Returns the number of rows. An interrupted run resumes from a hidden folder beside the output."""
    if output.name == "-":
        raise InputError(
            "Predictions are written to a file, not to standard output. Give a name such as predictions.csv."
        )
    kind = output_format(output, as_folder)
    with open_context(memory_limit, PROCESS_BYTES) as base:
        predictor, interface = _open(base, model, trust, with_std)
        stored = interface.get("coding", {})
        wanted = [column["name"] for column in stored.get("columns", [])] or interface["feature_names"] or keep
        table = Table(source, wanted, replace(dialect, na_values=stored.get("na_values", ())))
        if any(f"{file.location}/".startswith(f"{output}/") for file in table.files):
            raise InputError(f"The output {output} is the input. Choose another name.")
        keep = table.header.matching(keep, "column to keep")
        coding = _coding(predictor.model, interface, table, keep)
        prediction, outputs = _Prediction(table, coding, predictor, keep), len(predictor.model.intercept)
        targets = interface.get("targets") or [str(number) for number in range(outputs)]
        margin = np.array(interface["interval"]["margin"]) if interface.get("interval") else None
        check_copied(keep, prediction_columns(predictor, targets, np.empty((0, outputs * (1 + with_std))), margin))
        work = output.parent / f".{output.name}.work"
        text_format = counted(asdict(dialect), asdict(Dialect()), TEXT_KEYS)
        key = digest(read_manifest(model)["generation"], table.fingerprint(), keep, with_std, text_format)
        with Lease(work) as lease:
            try:
                with base.checkpointed(work / key, keep=True) as context:
                    spool = Spool(context)
                    spool.fill(predictor, prediction.items, table.row_count() or 1)
                    if spool.state["rows"] == 0:
                        raise InputError(f"{source} has a header but no rows.")
                    coding.report(Counter(json.loads(spool.state["reading"])["counts"]))
                    lease.confirm()
                    write_tables(output, kind, _tables(spool, predictor, targets, margin), work / "draft")
            except InputError:  # mended input has another key, so nothing here could be used again
                (work / key).remove()
                raise
        work.remove()
    return int(spool.state["rows"])
