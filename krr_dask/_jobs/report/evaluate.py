"""Predicting a job's test rows, scoring them, and calibrating intervals on them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.rows import Rows
from krr_dask._jobs.ingest.dataset import Dataset, Part
from krr_dask._jobs.predict.spool import Predicted, Spool, prediction_columns
from krr_dask._jobs.report import metrics
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._model.spread import Spread
from krr_dask._runtime.context import Context
from krr_dask._tables.cells import note

#: A few test rows in each block still take a reading of all of it.
_MOST_BLOCKS = 16
#: Blocks, each with the first and the end of the rows to take from it.
Share = list[tuple[Part, int, int]]


def _shares(rows: Rows, skip: int, most: int) -> Iterator[Share]:
    """The rows from ``skip`` on, at most ``most`` for each task."""
    share: Share = []
    size = 0
    for part, count in zip(rows.parts, np.diff(rows.offsets).tolist(), strict=True):
        for start in range(max(skip - part.start, 0), count, most):
            stop = min(start + most, count)
            if size + stop - start > most or len(share) == _MOST_BLOCKS:
                yield share
                share, size = [], 0
            share.append((part, start, stop))
            size += stop - start
    if share:
        yield share


def _predict_rows(predictor: Predictor, share: Share) -> Predicted:
    """Targets and weights ride behind the identifiers, and are found by position."""
    values, tables = [], []
    for part, start, stop in share:
        block, ids = part.with_ids()
        block = block.take(slice(start, stop))
        labels = [*block.y.T, block.w]
        names = [*ids.column_names, *(f" {ids.num_columns + number}" for number in range(len(labels)))]
        values.append(predictor(block.X))
        # A slice would travel with all the rows that it was cut from.
        tables.append(pa.table([*ids.take(np.arange(start, stop)).columns, *labels], names=names))
    return np.concatenate(values), pa.concat_tables(tables, promote_options="permissive"), None


class Evaluation:
    def __init__(self, context: Context, model: Model, dataset: Dataset, level: float | None) -> None:
        assert dataset.test is not None
        self._dataset, self._spool = dataset, Spool(context)
        self._predictor = Predictor(model, spread=Spread.of(model) if level else None)
        shared = context.runner.share(self._predictor)
        shares = _shares(dataset.test, self._spool.done.rows, self._predictor.task_rows())
        self._spool.extend(context.runner.stream(_predict_rows, ((shared, own) for own in shares)), dataset.test.count)
        with context.progress.stage("metrics"):
            self.sample = metrics.take_sample(self._scored(), dataset.test.count)
            self.margins = metrics.conformal_margins(model, self.sample, level)
            self.metrics: dict[str, Any] = {}
            if self.margins is not None:
                self.sample = replace(
                    self.sample,
                    covered=model.errors(self.sample.f, self.sample.y)
                    <= self.margins[self.sample.half] * self.sample.spread,
                )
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

    def _split(self, table: Any) -> tuple[Any, Any]:
        at = table.num_columns - len(self._dataset.targets) - 1
        return table.select(range(at)), np.column_stack([column.to_numpy() for column in table.columns[at:]])

    def _scored(self) -> Iterator[metrics.Scored]:
        for values, table in self._spool:
            labels, (f, _, spread) = self._split(table)[1], self._predictor.split(values)
            yield metrics.Scored(f, labels[:, :-1], labels[:, -1], spread)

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
