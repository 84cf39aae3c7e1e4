"""What a model makes of each input column, seen by giving some rows other rows' values of it."""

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
    """As many as can be predicted so many times over."""
    affordable = _SECONDS * max(1, model.facts.n_train / 5000) / (copies * Predictor(model).row_seconds)
    return int(np.clip(affordable, _FEWEST_ROWS, _MOST_ROWS))


def shuffled(block: Block) -> Matrix:
    """The rows that have weight."""
    X = block.relevant().X if block.w.any() else block.X
    return X[np.random.default_rng(0).permutation(X.shape[0])]


def _outcome(predictor: Predictor, X: Array) -> Array:
    model, f = predictor.model, predictor(X)
    return model.probabilities(f) if model.has_probabilities else f if model.classes is not None else model.response(f)


def outcomes(context: Context, model: Model, X: Array, changes: Iterable[tuple[list[int], Array]]) -> Iterator[Array]:
    """Predictions, or probabilities, after each change: some features, and the values that replace theirs."""
    runner = context.runner.local if len(X) * Predictor(model).row_seconds < 0.05 else context.runner
    shared = runner.share(Predictor(model))

    def changed(features: list[int], values: Array) -> tuple[Predictor, Array]:
        own = X.copy()
        own[:, features] = values
        return shared, own

    return runner.stream(_outcome, (changed(*change) for change in changes))


def importances(context: Context, model: Model, pool: Matrix, groups: list[list[int]]) -> Array:
    """Each group's share of the squared change in the predictions, when its values are shuffled among the rows."""
    X = dense(pool[: affordable_rows(model, len(groups))])
    changes = ((own, np.roll(X[:, own], 1, axis=0)) for own in ([], *groups))
    with context.progress.stage("importances"):
        plain = next(found := outcomes(context, model, X, changes))
        units = np.where(plain.std(axis=0) > 0, plain.std(axis=0), 1) if model.classes is None else 1
        moved = np.array([np.sum(((own - plain) / units) ** 2) for own in found])
    return moved / (moved.sum() or 1)
