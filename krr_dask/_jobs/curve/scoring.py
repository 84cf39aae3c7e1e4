"""The test scores of models that share a basis, from one evaluation of the kernel at the test rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from krr_dask._data.rows import Rows, read_block
from krr_dask._jobs.dataset import Dataset, SplitPart
from krr_dask._jobs.predict.spool import Predicted, Spool
from krr_dask._jobs.report import metrics
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._runtime.context import Context
from krr_dask.errors import InputError


def _side_by_side(models: list[Model]) -> Model:
    """Return one model whose outputs are those of each in turn."""
    trends = [model.trend_coefficients for model in models if model.trend_coefficients is not None]
    return replace(
        models[-1],
        coefficients=np.hstack([model.coefficients for model in models]),
        intercept=np.concatenate([model.intercept for model in models]),
        trend_coefficients=np.hstack(trends) if trends else None,
        parts=(),
    )


def _predict_rows(predictor: Predictor, part: SplitPart, start: int, stop: int) -> Predicted:
    """Predict some rows of a block. Their targets follow the values, and their weights are in the table."""
    block = read_block(part.start, part, ()).take(slice(start, stop))
    return np.column_stack([predictor(block.X), block.y]), pa.table({"w": block.w}), None


def _spooled(context: Context, predictor: Predictor, test: Rows) -> Spool:
    """Predict the test rows that are not in the spool yet, and return it."""
    spool = Spool(context)
    shared = context.runner.share(predictor)
    step = predictor.task_rows()
    tasks = [
        (shared, part, start, start + step)
        for part, count in zip(test.parts, np.diff(test.offsets).tolist(), strict=True)
        for start in range(max(spool.done.rows - part.start, 0), count, step)
    ]
    spool.extend(context.runner.stream(_predict_rows, tasks), test.count)
    return spool


def scores_of(context: Context, models: list[Model], dataset: Dataset) -> list[dict[str, float]]:
    """Return for each model the scores that a job's metrics have, except the coverage of its intervals."""
    assert dataset.test is not None
    spool = _spooled(context, Predictor(_side_by_side(models)), dataset.test)
    width = len(models[0].intercept)

    def scored(number: int) -> Iterator[metrics.Scored]:
        for values, table in spool:
            f = values[:, number * width : (number + 1) * width]
            yield metrics.Scored(f, values[:, len(models) * width :], table["w"].to_numpy())

    found = []
    with context.progress.stage("metrics"):
        for number, model in enumerate(models):
            sample = metrics.take_sample(scored(number), dataset.test.count)
            if len(sample) == 0:
                raise InputError("No test row has weight, so there is no error to draw. Check data.weight.")
            found.append(metrics.single_scores(metrics.model_metrics(model, scored(number), sample, dataset.targets)))
    return found
