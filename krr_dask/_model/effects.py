"""Permutation importances and partial dependence: how predictions change when a column's values are replaced."""

from collections.abc import Iterable, Iterator

import numpy as np

from krr_dask._data.rows import Block, dense
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._runtime.context import Context
from krr_dask._types import Array, Matrix

#: Rows are fewer where their predictions would take one thread longer than this.
_SECONDS, _FEWEST_ROWS, _MOST_ROWS = 0.12, 48, 1000


def affordable_rows(model: Model, copies: int) -> int:
    """Return how many rows can be predicted ``copies`` times over in the time allowed."""
    affordable = _SECONDS * max(1, model.facts.n_train / 5000) / (copies * Predictor(model).row_seconds)
    return int(np.clip(affordable, _FEWEST_ROWS, _MOST_ROWS))


def shuffled(block: Block) -> Matrix:
    """Return the rows of a block that have weight, in a fixed random order."""
    X = block.relevant().X if block.w.any() else block.X
    return X[np.random.default_rng(0).permutation(X.shape[0])]


def _outcome(predictor: Predictor, X: Array) -> Array:
    model = predictor.model
    f = predictor(X)
    if model.has_probabilities:
        return model.probabilities(f)
    return f if model.classes is not None else model.response(f)


def outcomes(context: Context, model: Model, X: Array, changes: Iterable[tuple[list[int], Array]]) -> Iterator[Array]:
    """Yield predictions, or probabilities, after each change: some features, and the values that replace theirs."""
    runner = context.runner.local if len(X) * Predictor(model).row_seconds < 0.05 else context.runner
    shared = runner.share(Predictor(model))

    def changed(features: list[int], values: Array) -> tuple[Predictor, Array]:
        modified = X.copy()
        modified[:, features] = values
        return shared, modified

    return runner.stream(_outcome, (changed(*change) for change in changes))


def importances(context: Context, model: Model, pool: Matrix, groups: list[list[int]]) -> Array:
    """Return each group's share of the squared change in the predictions when its values are permuted."""
    X = dense(pool[: affordable_rows(model, len(groups))])
    # The first change is none, and gives the baseline.
    changes = ((group, np.roll(X[:, group], 1, axis=0)) for group in ([], *groups))
    with context.progress.stage("importances"):
        predictions = outcomes(context, model, X, changes)
        baseline = next(predictions)
        units = np.where(baseline.std(axis=0) > 0, baseline.std(axis=0), 1) if model.classes is None else 1
        moved = np.array([np.sum(((permuted - baseline) / units) ** 2) for permuted in predictions])
    return moved / (moved.sum() or 1)
