"""All that a job works out for each test row, kept in spools so that none of it is done twice."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.repeats import row_keys
from krr_dask._data.rows import Block
from krr_dask._jobs.dataset import Dataset
from krr_dask._jobs.predict.deviations import ScaledPredictor, affordable_method, interval_posterior
from krr_dask._jobs.predict.spool import Spool
from krr_dask._jobs.report.baselines import Baselines
from krr_dask._jobs.report.metrics import Scored
from krr_dask._jobs.report.repeats import count_repeats, find_repeats
from krr_dask._jobs.report.row_passes import SpoolReader, fill_spool
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor, within
from krr_dask._runtime.context import Context
from krr_dask._storage.manifest import DeviationMethod
from krr_dask._types import Array

_MOST_TASK_ROWS = 65536
#: Scoring makes a dozen arrays like a task's predictions, so with many outputs a task has few rows.
_TASK_VALUES = 1 << 18


def _predictions(predictor: Predictor, block: Block, ids: Any) -> tuple[Array, Any]:
    """Predict some rows. Their targets and weights follow the identifiers in the table, and are found by position."""
    labels = [*block.y.T, block.w]
    names = [*ids.column_names, *(f" {ids.num_columns + number}" for number in range(len(labels)))]
    return predictor(block.X), pa.table([*ids.columns, *labels], names=names)


def _baselines_and_keys(baselines: Baselines, block: Block, ids: None) -> tuple[Array, Any]:
    """Return the linear baseline's predictions and the rows' hashes, from one reading.

    The column ``split`` is the hashed group or the time, if the split has one.
    """
    split = {} if block.key is None else {"split": block.key}
    return baselines.linear(block.X), pa.table({"key": row_keys(block.X), **split})


def _deviations(predictor: ScaledPredictor, block: Block, ids: None) -> tuple[Array, Any]:
    scale = predictor.scale(block.X)
    if block.noise is not None:
        scale = predictor.model.with_known_noise(predictor.model.decision(block.X), scale, block.noise)
    return scale, pa.table({"row": pa.nulls(len(block))})


class TestedRows:
    """The test rows with their predictions.

    Making one does the work that is not done yet. With ``intervals``, each row gets a scale if the model has one.
    """

    def __init__(self, context: Context, model: Model, dataset: Dataset, baselines: Baselines, intervals: bool) -> None:
        assert dataset.test is not None
        self._dataset = dataset
        self.count = dataset.test.count
        spread = model.part(ConformalScale) if intervals else None
        self.predictor = Predictor(within(model, context.budget), spread=spread)
        self._task_rows = int(np.clip(_TASK_VALUES // len(model.intercept), 1, _MOST_TASK_ROWS))
        step = min(self._task_rows, self.predictor.task_rows())
        self._predictions = fill_spool(
            context, Spool(context), dataset.test, _predictions, self.predictor, step, with_ids=True
        )
        spool = Spool(context, "baseline-predictions", "baselines")
        self._baselines = fill_spool(context, spool, dataset.test, _baselines_and_keys, baselines, self._task_rows)
        self._repeats = find_repeats(context, dataset.train.rows, self._baselines)
        #: How many repeat a training row.
        self.repeats = count_repeats(self._repeats)
        #: How the deviations that are the rows' scales were found, if they are.
        self.deviation_method: DeviationMethod | None = None
        self._deviations: Spool | None = None
        if intervals and self.predictor.spread is None:
            self._add_deviations(context, model)

    def _add_deviations(self, context: Context, model: Model) -> None:
        """Spool each row's deviation, if the model has cheap ones and they fit in memory."""
        assert self._dataset.test is not None
        method = affordable_method(model)
        if method is None:
            return
        spool = Spool(context, f"{method}-deviations", "intervals")
        if spool.done.rows < self.count:
            with context.progress.stage("intervals"):
                posterior = interval_posterior(model, method, context.budget)
            if posterior is None:
                return
            predictor = ScaledPredictor(model, scaling=posterior)
            step = min(self._task_rows, predictor.task_rows())
            fill_spool(context, spool, self._dataset.test, _deviations, predictor, step)
        self.deviation_method = method
        self._deviations = spool

    def _ids_and_labels(self, table: Any) -> tuple[Any, Array]:
        first = table.num_columns - len(self._dataset.targets) - 1
        return table.select(range(first)), np.column_stack([column.to_numpy() for column in table.columns[first:]])

    def _clusters(self, keys: Any, repeated: Array, first: int) -> Array:
        """Return a key that is equal for rows whose errors go together.

        Rows that also occur in training stay apart: where features take few values, they are no copies.
        """
        if self._dataset.grouped and "split" in keys.column_names:
            return keys["split"].to_numpy().astype(np.uint64)
        positions = np.arange(first, first + len(repeated), dtype=np.uint64)
        return np.where(repeated, positions, keys["key"].to_numpy())

    def with_ids(self) -> Iterator[tuple[Scored, Any]]:
        """Yield the rows in pieces, each with the table of its identifiers."""
        baselines = SpoolReader(self._baselines)
        repeats = SpoolReader(self._repeats)
        deviations = None if self._deviations is None else SpoolReader(self._deviations)
        first = 0
        for values, table in self._predictions:
            count = len(values)
            ids, labels = self._ids_and_labels(table)
            f, _, spread = self.predictor.split(values)
            scale = spread if isinstance(spread, np.ndarray) else None
            if deviations is not None:
                scale = deviations.take(count)[0]
            linear, keys = baselines.take(count)
            repeated = repeats.take(count)[1]["repeated"].to_numpy()
            cluster = self._clusters(keys, repeated, first)
            yield Scored(f, labels[:, :-1], labels[:, -1], scale, linear, repeated, cluster), ids
            first += count

    def __iter__(self) -> Iterator[Scored]:
        return (rows for rows, _ in self.with_ids())

    def digest(self) -> str:
        """Return a digest of the targets and the weights, which tells whether two jobs were tested on the same rows."""
        hasher = hashlib.sha256()
        for _, table in self._predictions:
            hasher.update(np.ascontiguousarray(self._ids_and_labels(table)[1], np.float64).data)
        return hasher.hexdigest()[:20]
