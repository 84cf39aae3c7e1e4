"""Maps of a regression on two coordinates: the prediction, its deviation, and the test rows' residuals."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from krr_dask._jobs.dataset import Dataset
from krr_dask._jobs.report.charts import DIVERGING, SEQUENTIAL, heat_map
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: A map's cells, and the sampled test rows, are fewer where they would take longer than this.
_CELLS, _FEWEST_CELLS, _ROWS, _SECONDS = 12_000, 600, 50_000, 2.0


@dataclass(frozen=True)
class Maps(Record):
    names: Array = stored("names")
    #: The least and the greatest value of each coordinate.
    extent: Array = stored("extent")
    #: The first target's prediction, from the lowest row of cells up.
    prediction: Array = stored("prediction")
    deviation: Array | None = stored("deviation", None)
    residuals: Array | None = stored("residuals", None)

    def figures(self, target: str) -> Iterator[str]:
        frame = self.names.tolist(), self.extent
        yield heat_map(f"Prediction: {target}", *frame, self.prediction, SEQUENTIAL)
        if self.deviation is not None:
            yield heat_map("Standard deviation of the prediction", *frame, self.deviation, SEQUENTIAL)
        if self.residuals is not None:
            yield heat_map("Test rows: actual less predicted, mean in each cell", *frame, self.residuals, DIVERGING)


def predicted(context: Context, predictor: Predictor, X: Matrix) -> Array:
    tasks = ((X[rows],) for rows in spans(X.shape[0], min(predictor.task_rows(), 4096)))
    return np.vstack(context.runner.local.map(predictor, tasks))


def affordable_rows(predictor: Predictor, most: int) -> int:
    return int(np.clip(_SECONDS / predictor.row_seconds, _FEWEST_CELLS, most))


def _shape(model: Model, extent: Array, cells: int) -> tuple[int, int]:
    """Return the numbers of rows and columns of cells, which are square if the coordinates are alike."""
    width, height = extent[1] - extent[0]
    aspect = width / height * (np.cos(np.radians(extent[:, 1].mean())) if model.settings.coordinates else 1)
    aspect = aspect if 1 / 3 < aspect < 3 else 1.5
    return round((cells / aspect) ** 0.5), round((cells * aspect) ** 0.5)


def make_maps(context: Context, model: Model, dataset: Dataset) -> Maps | None:
    """Return the maps of a regression on two numeric columns, or None for any other model."""
    columns = dataset.coding.columns
    if model.classes is not None or model.features != 2 or [column.kind for column in columns] != ["number"] * 2:
        return None
    plain = predictor = Predictor(model)
    with suppress(InputError):  # it has no posterior, or no room for one
        predictor = Predictor.of(model, True, context.budget, kriging=True)
    test = dataset.test and sample(context, dataset.test, affordable_rows(plain, _ROWS), 0)
    places = np.vstack([block.X for block in (sample(context, dataset.train.rows, _ROWS, 0), test) if block])
    extent = np.quantile(places, [0.001, 0.999], axis=0)
    if model.kernel.traits.precomputed or not np.all(extent[1] > extent[0]):
        return None
    shape = _shape(model, extent, affordable_rows(predictor, _CELLS))
    edges = [np.linspace(extent[0, axis], extent[1, axis], shape[1 - axis] + 1) for axis in range(2)]
    centres = np.meshgrid(*((edge[1:] + edge[:-1]) / 2 for edge in edges))
    f, latent = np.split(
        predicted(context, predictor, np.stack(centres, -1).reshape(-1, 2)), [len(model.alpha)], axis=1
    )
    deviation = model.in_target_units(f, latent, False)[:, 0].reshape(shape) if latent.size else None
    residuals = None
    if test:
        errors = test.y[:, 0] - model.response(predicted(context, plain, test.X))[:, 0]
        bins = [max(4, round(size * min(1, (len(test) / len(f)) ** 0.5))) for size in shape]
        total, weight = (
            np.histogramdd(test.X[:, ::-1], bins, extent.T[::-1].tolist(), weights=test.w * values)[0]
            for values in (errors, 1)
        )
        residuals = np.divide(total, weight, out=np.full(total.shape, np.nan), where=weight > 0)
    names = np.array([column.name for column in columns])
    return Maps(names, extent, model.response(f)[:, 0].reshape(shape), deviation, residuals)
