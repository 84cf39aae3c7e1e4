"""Predicting a file with a stored model, in memory that does not depend on its length."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.location import Location
from krr_dask._data.sizes import size_text
from krr_dask._formats.identity import TEXT_KEYS, counted
from krr_dask._jobs.predict.deviations import ScaledPredictor
from krr_dask._jobs.predict.known_noise import KNOWN, KnownVariances, known_in
from krr_dask._jobs.predict.matching import match_columns, named_coding
from krr_dask._jobs.predict.opening import WORKING_BYTES, open_predictor, open_table, spare_bytes, work_beside
from krr_dask._jobs.predict.reading import Reader, predict_rows
from krr_dask._jobs.predict.spool import USABLE, Spool, check_copied, prediction_columns
from krr_dask._model.novelty import Novelty, known_ranges
from krr_dask._model.predict import Novelties, Predictor
from krr_dask._runtime.budget import PROCESS_BYTES
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.opening import open_context
from krr_dask._storage.manifest import Interface
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.grid import GridFile, xarray_for
from krr_dask._tables.grid_writer import OutputGrid
from krr_dask._tables.table import Table
from krr_dask._tables.writers import fits_one_file, output_format, write_tables
from krr_dask._training.joint import Draws
from krr_dask._types import Array
from krr_dask.errors import BudgetError, InputError

#: A piece of the output while it is made into text.
_TEXT_BYTES = 60e6


def _draw_names(targets: list[str], samples: int) -> dict[str, list[str]]:
    suffixes = [f"_{target}" for target in targets] if len(targets) > 1 else [""]
    return {f"samples{end}": [f"sample{end}_{number}" for number in range(samples)] for end in suffixes if samples}


class _FilePrediction:
    """One file and one model, checked against each other."""

    def __init__(
        self,
        context: Context,
        table: Table,
        predictor: Predictor,
        interface: Interface,
        keep: list[str],
        noise: bool,
        with_novelty: bool,
        samples: int,
    ) -> None:
        self._table = table
        self._predictor = predictor
        self._noise = noise
        self.keep = table.header.matching(keep, "column to keep")
        self._coding = match_columns(interface, predictor.model.features, table, self.keep)
        self._known = KnownVariances.of(predictor.model, table, noise or isinstance(predictor, ScaledPredictor))
        others = self.keep + ([self._known.name] if self._known else [])
        self.names = list(dict.fromkeys([column.name for column in self._coding.columns] + others))
        table.require(self.names)
        trained = named_coding(interface)
        self._ranges = known_ranges(context, predictor.model, trained)
        self._novelty = Novelty(context, predictor.model, trained) if with_novelty else None
        outputs = len(predictor.model.intercept)
        self._targets = interface.targets or [str(number) for number in range(outputs)]
        interval = interface.scaled_interval if isinstance(predictor, ScaledPredictor) else interface.interval
        self._margin = None if interval is None else np.array(interval.margin, float)
        #: For each target's variable on a grid, the columns of its draws.
        self._draws = _draw_names(self._targets, samples)
        self._samples = samples
        columns = self._columns(np.empty((0, predictor.width + outputs * samples + int(with_novelty))))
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
        return OutputGrid(file.sizes, file.coordinates(), self._draws)

    def _columns(self, values: Array, known: Array | None = None) -> dict[str, Array]:
        names = [name for of_target in self._draws.values() for name in of_target]
        values, draws, novelty = np.hsplit(values, np.cumsum([self._predictor.width, len(names)]))
        columns = prediction_columns(self._predictor, self._targets, values, self._margin, self._noise, known)
        columns |= zip(names, draws.T, strict=True)
        return columns if self._novelty is None else columns | {"novelty": novelty[:, 0]}

    def spooled(self, context: Context, spare: float, seed: int) -> Spool:
        """Predict the rows that are not predicted yet. ``seed`` is that of any draws."""
        predictor = self._predictor
        if self._samples:
            held = context.budget.driver - 2 * spare
            predictor = replace(Draws.prepared(context, predictor.model, self._samples, seed, held), other=predictor)
        if self._novelty is not None:
            predictor = Novelties.beside(predictor, self._novelty)
        reader = Reader.of(self._coding, self.names, self.keep, predictor, self._ranges)
        reader = replace(reader, annotators=(self._known,) if self._known else ())
        spool = predict_rows(context, Spool(context), self._table, reader, predictor, spare)
        reader.report(spool)
        return spool

    def tables(self, spool: Spool) -> Iterator[Any]:
        """Yield the output's tables, with empty predictions in the rows that could not be predicted."""
        for values, table in spool:
            usable = table[USABLE].to_numpy()
            positions = pa.array(np.cumsum(usable) - 1, mask=~usable)
            known = known_in(table)
            predicted = self._columns(values, None if known is None else known[usable])
            columns = {name: pa.array(column).take(positions) for name, column in predicted.items()}
            yield pa.table({name: table[name] for name in table.column_names[:-1] if name != KNOWN} | columns)


def predict_file(
    model: Location,
    source: Location,
    output: Location,
    *,
    as_folder: bool,
    keep: list[str],
    with_std: bool,
    noise: bool = False,
    with_novelty: bool = False,
    samples: int = 0,
    seed: int = 0,
    trust: bool,
    dialect: Dialect,
    memory_limit: str | None,
) -> int:
    """Predict a file, and return its number of rows.

    An interrupted run resumes from a hidden folder beside the output.
    """
    kind = output_format(output, as_folder)
    with open_context(memory_limit, PROCESS_BYTES) as base:
        spare = spare_bytes(base.budget, model)
        predictor, manifest = open_predictor(base.budget, spare, model, trust, with_std or noise, noise, samples > 0)
        table = open_table(source, output, manifest.interface, keep, dialect, base.budget.driver)
        prediction = _FilePrediction(base, table, predictor, manifest.interface, keep, noise, with_novelty, samples)
        memory = WORKING_BYTES + spare / 2  # for the writer; the model has the other half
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
        if with_novelty:
            key = digest(key, "novelty")
        if samples:
            key = digest(key, "samples", samples, seed)
        with work_beside(output, key) as (lease, folder), base.checkpointed(folder, keep=True) as context:
            spool = prediction.spooled(context, spare / 2, seed)
            lease.confirm()
            text = partial(
                base.runner.local.stream, window=1 + int(min(base.budget.threads, spare // 2 // _TEXT_BYTES))
            )
            write_tables(output, kind, prediction.tables(spool), folder / "draft", memory, text, grid)
    return spool.done.rows
