"""Test metrics from a stream of predictions: exact sums, and a bounded sample for ranks and plots."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.shuffle import permuted
from krr_dask._model.model import Model, class_codes
from krr_dask._types import Array

#: Test rows that the AUC, the intervals' width and the plots come from, for one output.
SAMPLE_ROWS = 200_000
#: With many outputs the sample has fewer rows, down to what an interval needs.
_SAMPLE_VALUES, _USUAL_ROWS, _LEAST_ROWS = 2_000_000, 2000, 500


@dataclass(frozen=True)
class Scored:
    """Some test rows, with the model's values and whatever else is known of each."""

    f: Array
    y: Array
    w: Array
    #: What each row's margin is multiplied by, for each target.
    scale: Array | None = None
    #: The linear baseline's predictions.
    linear: Array | None = None
    #: Whether the row has the features of a training row.
    repeated: Array | None = None
    #: A hash that is equal for rows whose errors go together: those of one group, or copies of one row.
    cluster: Array | None = None
    #: Whether each target lies in its interval.
    covered: Array | None = None

    def __len__(self) -> int:
        return len(self.w)

    def _columns(self) -> dict[str, Array]:
        return {name: values for name, values in vars(self).items() if values is not None}

    def take(self, rows: Array | slice) -> "Scored":
        return Scored(**{name: values[rows] for name, values in self._columns().items()})

    def replace(self, **changes: Array) -> "Scored":
        return dataclasses.replace(self, **changes)

    @staticmethod
    def joined(parts: list["Scored"]) -> "Scored":
        return Scored(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._columns()})


def take_sample(stream: Iterable[Scored], total: int) -> Scored:
    """Return a uniform sample of the ``total`` rows, less those without weight."""
    parts = []
    first = 0
    for rows in stream:
        outputs = rows.f.shape[1]
        wanted = max(SAMPLE_ROWS // outputs, min(_USUAL_ROWS, _SAMPLE_VALUES // outputs), _LEAST_ROWS)
        drawn = permuted(np.arange(first, first + len(rows)), total, 0) < wanted
        parts.append(rows.take(drawn & (rows.w > 0)))
        first += len(rows)
    return Scored.joined(parts)


class Means:
    """Weighted means of named terms, which arrive some rows at a time."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = {}
        self._weight = 0.0

    def add(self, weights: Array, terms: dict[str, Array]) -> None:
        self._weight += weights.sum()
        for name, values in terms.items():
            self._sums[name] = self._sums.get(name, 0) + weights @ values

    def values(self) -> dict[str, Any]:
        return {name: total / self._weight for name, total in self._sums.items()}


def error_terms(predicted: Array, y: Array, centre: Array) -> dict[str, Array]:
    """Return the terms whose means ``error_figures`` needs. A ``centre`` near the targets keeps their digits."""
    return {"mse": (y - predicted) ** 2, "mae": np.abs(y - predicted), "mean": y - centre, "square": (y - centre) ** 2}


def error_figures(means: dict[str, Array]) -> dict[str, Array]:
    """Return each target's scores. The means of any further terms are scores as they are."""
    others = dict(means)
    mse = others.pop("mse")
    variance = others.pop("square") - others.pop("mean") ** 2
    unexplained = np.divide(mse, variance, out=np.full(len(mse), np.nan), where=variance > 0)
    return {"rmse": np.sqrt(mse), "r2": 1 - unexplained, **others}


def log_losses(probabilities: Array, y: Array) -> Array:
    """Return each row's cross-entropy. A label that training never saw has the code -1, and was given no chance."""
    actual = y[:, 0].astype(np.intp)
    given = np.where(actual >= 0, probabilities[np.arange(len(y)), actual], 0)
    return -np.log(np.maximum(given, 1e-15))


def _regression_metrics(model: Model, stream: Iterable[Scored], sample: Scored, targets: list[str]) -> dict[str, Any]:
    loss = model.settings.make_loss()
    centre = sample.y.mean(axis=0)
    means = Means()
    for rows in stream:
        predicted = model.response(rows.f)
        terms = error_terms(predicted, rows.y, centre)
        if rows.covered is not None:
            terms["coverage"] = rows.covered
        terms |= model.settings.loss_traits.test_terms(loss, predicted if model.settings.transform else rows.f, rows.y)
        means.add(rows.w, terms)
    figures = error_figures(means.values())
    metrics: dict[str, Any] = {name: float(values.mean()) for name, values in figures.items()}
    if len(targets) > 1:
        metrics["per_target"] = {
            target: {name: float(values[i]) for name, values in figures.items()} for i, target in enumerate(targets)
        }
    return metrics


def class_scores(model: Model, f: Array) -> Array:
    """Return a score for each class by which to rank the rows."""
    if f.shape[1] == 1:
        return np.hstack([-f, f])
    return model.probabilities(f) if model.has_probabilities else f


def _classification_metrics(model: Model, stream: Iterable[Scored], sample: Scored) -> dict[str, Any]:
    """Return the accuracy, log loss, AUC and confusion matrix.

    A label that training never saw has the code -1. With many classes the AUC is the mean of each one's against the
    rest.
    """
    from sklearn.metrics import roc_auc_score

    assert model.classes is not None
    count = len(model.classes)
    weight = 0.0
    log_loss = 0.0
    confusion = np.zeros((count, count))
    for rows in stream:
        actual = rows.y[:, 0].astype(np.intp)
        known = actual >= 0
        np.add.at(confusion, (actual[known], class_codes(rows.f)[known]), rows.w[known])
        weight += rows.w.sum()
        if model.has_probabilities:
            log_loss += rows.w @ log_losses(model.probabilities(rows.f), rows.y)
    scores = class_scores(model, sample.f)
    members = sample.y == np.arange(count)
    areas = [
        roc_auc_score(member, scores[:, i], sample_weight=sample.w)
        for i, member in enumerate(members.T)
        if member.any() and not member.all()
    ]
    return {
        "accuracy": float(confusion.trace() / weight),
        "log_loss": float(log_loss / weight) if model.has_probabilities else None,
        "auc": float(np.mean(areas)) if areas else None,
        "classes": model.classes.tolist(),
        # With many classes most cells are zero, and can be one object.
        "confusion": [[cell or 0.0 for cell in row.tolist()] for row in confusion],
    }


def model_metrics(model: Model, stream: Iterable[Scored], sample: Scored, targets: list[str]) -> dict[str, Any]:
    """Return the weighted scores of all the rows. With several targets, each score is the mean of theirs."""
    if model.classes is None:
        return _regression_metrics(model, stream, sample, targets)
    return _classification_metrics(model, stream, sample)


def single_scores(metrics: dict[str, Any]) -> dict[str, float]:
    """Return the metrics that are one number each."""
    return {name: value for name, value in metrics.items() if isinstance(value, float)}


def cluster_sums(cluster: Array, values: Array) -> Array:
    """Add up the rows of each cluster."""
    order = np.argsort(cluster, kind="stable")
    starts = np.unique(cluster[order], return_index=True)[1]
    return np.add.reduceat(values[order], starts, axis=0)
