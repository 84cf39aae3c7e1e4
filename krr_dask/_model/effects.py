"""Permutation importances and partial dependence: how predictions change when a column's values are replaced."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from krr_dask._data.rows import Block, dense
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._runtime.context import Context
from krr_dask._types import Array, Matrix

#: Rows are fewer where their predictions would take one thread longer than this.
_SECONDS, _FEWEST_ROWS, _MOST_ROWS = 0.12, 48, 1000
_STACKED_VALUES = 1 << 20
_TOO_SLOW_SECONDS = 10


def affordable_rows(model: Model, copies: int) -> int:
    """Return how many rows can be predicted ``copies`` times over in the time allowed."""
    affordable = _SECONDS * np.clip(model.facts.n_train / 5000, 1, 8) / (copies * Predictor(model).row_seconds)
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
    predictor = Predictor(model)
    runner = context.runner.local if len(X) * predictor.row_seconds < 0.05 else context.runner
    shared = runner.share(predictor)
    # Where each call has a cost of its own, several changes share one.
    together = max(1, min(model.basis.least_task_rows // len(X), _STACKED_VALUES // X.size))
    remaining = iter(changes)

    def stacks() -> Iterator[tuple[Predictor, Array]]:
        while batch := list(itertools.islice(remaining, together)):
            modified = np.repeat(X[None], len(batch), axis=0)
            for rows, (features, values) in zip(modified, batch, strict=True):
                rows[:, features] = values
            yield shared, modified.reshape(-1, X.shape[1])

    for values in runner.stream(_outcome, stacks()):
        yield from np.split(values, len(values) // len(X))


def _first_order_changes(model: Model, X: Array, groups: list[list[int]]) -> Array | None:
    """Return each group's squared change of f to first order, if the true changes are too slow to find."""
    if len(X) * len(groups) * Predictor(model).row_seconds < _TOO_SLOW_SECONDS:
        return None
    slopes = model.basis.rough_gradient(X, model.coefficients)
    if slopes is None:
        return None
    changes = slopes * (np.roll(X, 1, axis=0) - X)[:, None]
    if model.classes is None:
        changes /= np.maximum(changes.sum(axis=2).std(axis=0), 1e-300)[:, None]
    return np.array([np.sum(changes[:, :, group].sum(axis=2) ** 2) for group in groups])


def _changes(context: Context, model: Model, X: Array, groups: list[list[int]]) -> Array:
    # The first change is none, and gives the baseline.
    changes = ((group, np.roll(X[:, group], 1, axis=0)) for group in ([], *groups))
    predictions = outcomes(context, model, X, changes)
    baseline = next(predictions)
    units = np.where(baseline.std(axis=0) > 0, baseline.std(axis=0), 1) if model.classes is None else 1
    return np.array([np.sum(((permuted - baseline) / units) ** 2) for permuted in predictions])


def importances(context: Context, model: Model, pool: Matrix, groups: list[list[int]]) -> Array:
    """Return each group's share of the squared change in the predictions when its values are permuted."""
    X = dense(pool[: affordable_rows(model, len(groups))])
    with context.progress.stage("importances"):
        moved = _first_order_changes(model, X, groups)
        if moved is None:
            moved = _changes(context, model, X, groups)
    return moved / (moved.sum() or 1)
