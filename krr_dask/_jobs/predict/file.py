"""Predicting a file with a stored model, in memory that does not depend on its length."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.location import Location
from krr_dask._data.sizes import size_text
from krr_dask._formats.identity import TEXT_KEYS, counted
from krr_dask._jobs.lease import Lease
from krr_dask._jobs.predict.deviations import ScaledPredictor, with_scaled_intervals
from krr_dask._jobs.predict.matching import match_columns, named_coding
from krr_dask._jobs.predict.reading import Reader, in_sections
from krr_dask._jobs.predict.spool import Spool, check_copied, prediction_columns
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.predict import Predictor
from krr_dask._runtime.budget import PROCESS_BYTES, Budget
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.opening import open_context
from krr_dask._storage.manifest import Interface, Manifest, read_manifest
from krr_dask._storage.model_reading import coefficient_bytes, open_model
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.grid import GridFile, xarray_for
from krr_dask._tables.grid_writer import OutputGrid
from krr_dask._tables.positions import Positions
from krr_dask._tables.table import Table
from krr_dask._tables.writers import fits_one_file, output_format, write_tables
from krr_dask._types import Array
from krr_dask.errors import BudgetError, InputError

#: Batches in flight, the spool and the writer.
_WORKING_BYTES = 120e6
#: Coefficients up to this size are part of that.
_SMALL_MODEL_BYTES = 16e6
#: A piece of the output while it is made into text.
_TEXT_BYTES = 60e6


class _FilePrediction:
    """One file and one model, checked against each other."""

    def __init__(self, table: Table, predictor: Predictor, interface: Interface, keep: list[str], noise: bool) -> None:
        self._table = table
        self._predictor = predictor
        self._noise = noise
        self.keep = table.header.matching(keep, "column to keep")
        self._coding = match_columns(interface, predictor.model.features, table, self.keep)
        self.names = list(dict.fromkeys([column.name for column in self._coding.columns] + self.keep))
        table.require(self.names)
        outputs = len(predictor.model.intercept)
        self._targets = interface.targets or [str(number) for number in range(outputs)]
        interval = interface.scaled_interval if isinstance(predictor, ScaledPredictor) else interface.interval
        self._margin = None if interval is None else np.array(interval.margin, float)
        columns = self._columns(np.empty((0, predictor.width)))
        check_copied(self.keep, columns)
        self._shape = table.row_count() or 1, len(columns) + len(self.keep)

    def require_one_file(self, memory: float) -> None:
        if not fits_one_file(*self._shape, memory):
            raise BudgetError(
                f"One Parquet file of about {self._shape[0]:,} rows and {self._shape[1]:,} columns cannot be written "
                "within the memory limit. End the output with / for a folder of Parquet files, or raise the limit."
            )

    def grid(self, output: Location, kind: str, memory: float) -> OutputGrid | None:
        """Return the input's grid if the output can hold one, and otherwise None."""
        file = self._table.files[0]
        rows, columns = self._shape
        if not (kind in ("zarr", "netcdf") and isinstance(file, GridFile) and len(self._table.files) == 1):
            if kind == "netcdf":
                raise InputError(
                    f"NetCDF is written for one grid, which {self._table.location} is not. Write Parquet or CSV."
                )
            return None
        xarray_for(output, kind == "netcdf")
        if 16 * rows * columns > memory:
            raise BudgetError(
                f"A map of {rows:,} cells takes {size_text(16 * rows * columns)} while it is written, which the "
                "memory limit does not leave. Raise it, or write Parquet."
            )
        return OutputGrid(file.sizes, file.coordinates())

    def _columns(self, values: Array) -> dict[str, Array]:
        return prediction_columns(self._predictor, self._targets, values, self._margin, self._noise)

    def spooled(self, context: Context, spare: float) -> Spool:
        """Predict the rows that are not predicted yet."""
        spool = Spool(context)
        table = self._table
        predictor = self._predictor
        width = sum(column.width + len(column.levels) for column in self._coding.columns)
        step = min(predictor.task_rows(), max(64, (1 << 20) // min(width, 4096)))
        reader = Reader(self._coding, self.names, self.keep, step)
        # Reading in turn tells bad input from a file that a worker cannot see.
        with suppress(InputError, FileNotFoundError, PermissionError):
            spool.extend(in_sections(context, table, reader, predictor, spool.done, spare), self._shape[0])
        spool.fill(predictor, partial(reader.in_turn, table), self._shape[0])
        self._table.require_unchanged()
        if spool.done.rows == 0 or spool.done.reading is None:
            raise InputError(f"{self._table.location} has a header but no rows.")
        self._coding.report(Counter(spool.done.reading.counts))
        return spool

    def tables(self, spool: Spool) -> Iterator[Any]:
        """Yield the output's tables, with empty predictions in the rows that could not be predicted."""
        for values, table in spool:
            usable = table[" usable"].to_numpy()
            positions = pa.array(np.cumsum(usable) - 1, mask=~usable)
            columns = {name: pa.array(column).take(positions) for name, column in self._columns(values).items()}
            yield pa.table({name: table[name] for name in table.column_names[:-1]} | columns)


def _spare_bytes(budget: Budget, model: Location) -> float:
    """Return the memory that the limit leaves beside the work itself and the model's coefficients."""
    needed = _WORKING_BYTES + max(coefficient_bytes(model) - _SMALL_MODEL_BYTES, 0) * (2 if budget.workers else 1)
    if budget.driver < needed:
        raise BudgetError(
            f"Predicting needs {size_text(needed + budget.reserved)} of memory, but the limit is "
            f"{size_text(budget.limit)}. Raise it."
        )
    return budget.driver - needed


def _open_model(
    budget: Budget, spare: float, location: Location, trust: bool, with_std: bool, noise: bool
) -> tuple[Predictor, Manifest]:
    """Load a model within the memory to spare, and return a predictor with the deviations that are needed."""
    hold = min(spare / 4, budget.worker / 2) if budget.workers else spare / 2
    is_scaled = read_manifest(location).interface.scaled_interval is not None
    model, manifest = open_model(location, trust, hold, with_std or is_scaled)
    interface = manifest.interface
    left = replace(budget, reserved=budget.limit - spare)
    kriging = noise or model.trend is not None
    predictor = Predictor.of(model, with_std, left, kriging)
    if interface.scaled_interval is not None:
        return with_scaled_intervals(predictor, interface.scaled_interval.deviations, left, kriging), manifest
    return replace(predictor, spread=model.part(ConformalScale) if interface.interval else None), manifest


def _open_table(
    source: Location, output: Location, interface: Interface, keep: list[str], dialect: Dialect, memory: float
) -> Table:
    """Open the input as the model's training data was read, and refuse an output that would replace it."""
    coding = named_coding(interface)
    wanted = [column.name for column in coding.columns] if coding else keep
    grids = coding is not None and not any(column.kind == "vector" for column in coding.columns)
    if dialect.header is None and not Positions.from_conventions(coding.conventions if coding else {}).columns:
        dialect = replace(dialect, header=True)
    table = Table(source, wanted, replace(dialect, na_values=coding.na_values if coding else ()), memory, grids)
    if any(output.holds(file.location) for file in table.files):
        raise InputError(f"The output {output} is the input. Choose another name.")
    return table


@contextmanager
def _work_beside(output: Location, key: str) -> Iterator[tuple[Lease, Location]]:
    """Lease a hidden folder beside the output, which stays only while there is something in it to resume."""
    work = output.parent / f".{output.name}.work"
    with Lease(work) as lease:
        try:
            yield lease, work / key
        except InputError:  # mended input has another key, so nothing here could be used again
            (work / key).remove()
            raise
        for name in work.names():
            if re.fullmatch(r"[0-9a-f]{20}", name) or (name == "draft" and not work.is_link()):
                (work / name).remove()
    work.remove_if_empty()


def predict_file(
    model: Location,
    source: Location,
    output: Location,
    *,
    as_folder: bool,
    keep: list[str],
    with_std: bool,
    noise: bool = False,
    trust: bool,
    dialect: Dialect,
    memory_limit: str | None,
) -> int:
    """Predict a file, and return its number of rows.

    An interrupted run resumes from a hidden folder beside the output.
    """
    kind = output_format(output, as_folder)
    with open_context(memory_limit, PROCESS_BYTES) as base:
        spare = _spare_bytes(base.budget, model)
        predictor, manifest = _open_model(base.budget, spare, model, trust, with_std or noise, noise)
        table = _open_table(source, output, manifest.interface, keep, dialect, base.budget.driver)
        prediction = _FilePrediction(table, predictor, manifest.interface, keep, noise)
        memory = _WORKING_BYTES + spare / 2  # for the writer; the model has the other half
        if kind == "parquet":
            prediction.require_one_file(memory)
        grid = prediction.grid(output, kind, memory)
        text_format = counted(asdict(replace(dialect, header=not table.unnamed)), asdict(Dialect()), TEXT_KEYS)
        key = digest(
            manifest.generation,
            table.fingerprint(prediction.names),
            prediction.keep,
            "noise" if noise else with_std,
            text_format,
        )
        if isinstance(predictor, ScaledPredictor):  # a run with less memory spools fewer columns
            key = digest(key, "scaled")
        with _work_beside(output, key) as (lease, folder), base.checkpointed(folder, keep=True) as context:
            spool = prediction.spooled(context, spare / 2)
            lease.confirm()
            text = partial(
                base.runner.local.stream, window=1 + int(min(base.budget.threads, spare // 2 // _TEXT_BYTES))
            )
            write_tables(output, kind, prediction.tables(spool), folder / "draft", memory, text, grid)
    return spool.done.rows
