"""Predicting a job's test rows, scoring them, and calibrating intervals on them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._jobs.ingest.dataset import Dataset
from krr_dask._jobs.predict.spool import Checkpoint, Item, Spool, in_tasks, prediction_columns
from krr_dask._jobs.report import metrics
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._runtime.context import Context
from krr_dask._tables.cells import note


class Evaluation:
    def __init__(self, context: Context, model: Model, dataset: Dataset, level: float | None) -> None:
        assert dataset.test is not None
        self._dataset, self._predictor, self._spool = dataset, Predictor(model), Spool(context)
        self._spool.fill(self._predictor, self._items, dataset.test.count)
        with context.progress.stage("metrics"):
            self.sample = metrics.take_sample(self._scored(), dataset.test.count)
            self.margins = metrics.conformal_margins(model, self.sample, level)
            self.metrics: dict[str, Any] = {}
            if len(self.sample.w) == 0:
                note("No test row has weight, so there are no test metrics.")
            elif model.classes is None:
                self.metrics = metrics.regression_metrics(
                    model, self._scored(), self.sample, self.margins, dataset.targets
                )
            else:
                self.metrics = metrics.classification_metrics(model, self._scored(), self.sample)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of ``tables``."""
        return self._spool.done.rows, next(self.tables()).num_columns

    def _items(self, done: Checkpoint) -> Iterator[Item]:
        for block, ids in self._dataset.test_blocks(done.rows):
            # Targets and weights ride behind the identifiers, and are found by position.
            for rows in in_tasks(len(block), self._predictor):
                labels = [*block.y[rows].T, block.w[rows]]
                names = [*ids.column_names, *(f" {ids.num_columns + number}" for number in range(len(labels)))]
                yield block.X[rows], pa.table([*ids[rows].columns, *labels], names=names), None

    def _split(self, table: Any) -> tuple[Any, Any]:
        at = table.num_columns - len(self._dataset.targets) - 1
        return table.select(range(at)), np.column_stack([column.to_numpy() for column in table.columns[at:]])

    def _scored(self) -> Iterator[metrics.Scored]:
        for f, table in self._spool:
            labels = self._split(table)[1]
            yield f, labels[:, :-1], labels[:, -1]

    def tables(self) -> Iterator[Any]:
        """Identifiers, the actual targets, and the prediction columns."""
        first, targets, classes = 0, self._dataset.targets, self._predictor.model.classes
        for f, table in self._spool:
            ids, labels = self._split(table)
            margin = None if self.margins is None else self.margins[metrics.halves(first, len(f))]
            columns: dict[str, Any] = {
                "actual" + f"_{name}" * (len(targets) > 1): labels[:, i] for i, name in enumerate(targets)
            }
            if classes is not None:
                columns["actual"] = pa.array(classes[labels[:, 0].astype(np.intp)], mask=labels[:, 0] < 0)
            columns |= prediction_columns(self._predictor, targets, f, margin)
            copied = {f"id_{name}" if name in columns else name: ids[name] for name in ids.column_names}
            yield pa.table(copied | columns)
            first += len(f)
