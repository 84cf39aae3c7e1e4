"""Test metrics from a stream of predictions: exact sums, and a bounded sample for ranks and plots."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from krr_dask._data.shuffle import mix, permuted
from krr_dask._model.model import Model, class_codes
from krr_dask._model.spread import Spread, conformal_rank
from krr_dask._types import Array

#: Test rows that the AUC, the intervals' width and the plots come from, for one output.
SAMPLE_ROWS = 200_000
#: With many outputs the sample has fewer rows, down to what an interval needs.
_SAMPLE_VALUES, _USUAL_ROWS, _LEAST_ROWS = 2_000_000, 2000, 500


class Scored(NamedTuple):
    f: Array
    y: Array
    w: Array
    #: What each row's margin is multiplied by.
    spread: Array | float = 1.0


@dataclass(frozen=True)
class Sample:
    f: Array
    y: Array
    w: Array
    spread: Array
    half: Array
    #: Whether each target lies in its interval, once those are known.
    covered: Array | None = None


def halves(first: int, count: int) -> Array:
    """A fixed random division of the test rows, so that each half can calibrate the other's intervals."""
    return (mix(np.arange(first, first + count), 7) & np.uint64(1)).astype(np.intp)


def take_sample(stream: Iterable[Scored], total: int) -> Sample:
    parts, first = [], 0
    for f, y, w, spread in stream:
        rows = max(SAMPLE_ROWS // f.shape[1], min(_USUAL_ROWS, _SAMPLE_VALUES // f.shape[1]), _LEAST_ROWS)
        own = (permuted(np.arange(first, first + len(w)), total, 0) < rows) & (w > 0)
        parts.append((f[own], y[own], w[own], (spread * np.ones((len(w), 1)))[own], halves(first, len(w))[own]))
        first += len(w)
    return Sample(*map(np.concatenate, zip(*parts, strict=True)))


def conformal_margins(model: Model, sample: Sample | None, level: float | None) -> Array | None:
    """Half-widths for rows of each half, each from the *other* half's errors, then the one from all the rows.

    A learned kernel's are in units of its spread, and come from rows that its fit held out.
    """
    if level is None or model.classes is not None or not model.settings.loss_traits.central:
        return None
    if spread := Spread.of(model):
        return np.tile(spread.margin(level), (3, 1)) if spread.serves(level) else None
    if sample is None:
        return None
    errors, margins = model.errors(sample.f, sample.y), []
    for own in (errors[sample.half == 1], errors[sample.half == 0], errors):
        rank = conformal_rank(len(own), level)
        if rank > len(own):
            return None
        own.sort(axis=0)
        margins.append(own[rank - 1].copy())
    return np.array(margins)


def regression_metrics(
    model: Model, stream: Iterable[Scored], sample: Sample, margins: Array | None, targets: list[str]
) -> dict[str, Any]:
    """Weighted means. With several targets, each figure is the mean of theirs."""
    sums: dict[str, Any] = {}
    loss, centre, weight, first = model.settings.make_loss(), sample.y.mean(axis=0), 0.0, 0
    for f, y, w, spread in stream:
        predicted = model.response(f)
        terms = {
            "mse": (y - predicted) ** 2,
            "mae": np.abs(y - predicted),
            "mean": y - centre,
            "square": (y - centre) ** 2,
        }
        if margins is not None:
            terms["coverage"] = model.errors(f, y) <= margins[halves(first, len(w))] * spread
        terms |= model.settings.loss_traits.test_terms(loss, predicted if model.settings.transform else f, y)
        sums = {name: sums.get(name, 0) + w @ values for name, values in terms.items()}
        weight, first = weight + w.sum(), first + len(w)
    means = {name: total / weight for name, total in sums.items()}
    mse, variance = means.pop("mse"), means.pop("square") - means.pop("mean") ** 2
    figures = {
        "rmse": np.sqrt(mse),
        "r2": 1 - np.divide(mse, variance, out=np.full(len(mse), np.nan), where=variance > 0),
        **means,
    }
    metrics: dict[str, Any] = {name: float(values.mean()) for name, values in figures.items()}
    if len(targets) > 1:
        metrics["per_target"] = {
            target: {name: float(values[i]) for name, values in figures.items()} for i, target in enumerate(targets)
        }
    return metrics


def class_scores(model: Model, f: Array) -> Array:
    """A score for each class by which to rank the rows."""
    return np.hstack([-f, f]) if f.shape[1] == 1 else model.probabilities(f) if model.has_probabilities else f


def classification_metrics(model: Model, stream: Iterable[Scored], sample: Sample) -> dict[str, Any]:
    """A label that training never saw has the code -1. With many classes the AUC is the mean of each one's."""
    from sklearn.metrics import roc_auc_score

    assert model.classes is not None
    count, weight, log_loss = len(model.classes), 0.0, 0.0
    confusion = np.zeros((count, count))
    for f, y, w, _ in stream:
        actual = y[:, 0].astype(np.intp)
        known = actual >= 0
        np.add.at(confusion, (actual[known], class_codes(f)[known]), w[known])
        weight += w.sum()
        if model.has_probabilities:
            log_loss -= w @ np.log(np.maximum(model.probabilities(f)[np.arange(len(w)), actual] * known, 1e-15))
    scores, members = class_scores(model, sample.f), sample.y == np.arange(count)
    areas = [
        roc_auc_score(own, scores[:, i], sample_weight=sample.w)
        for i, own in enumerate(members.T)
        if own.any() and not own.all()
    ]
    return {
        "accuracy": float(confusion.trace() / weight),
        "log_loss": float(log_loss / weight) if model.has_probabilities else None,
        "auc": float(np.mean(areas)) if areas else None,
        "classes": model.classes.tolist(),
        # With many classes most cells are zero, and can be one object.
        "confusion": [[cell or 0.0 for cell in row.tolist()] for row in confusion],
    }
