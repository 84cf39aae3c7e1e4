"""The difference between two models' scores on the same rows, with a confidence interval.

Rows or groups are hashed into buckets, which are independent if those are. So the buckets' sums give a cluster-robust
standard error in memory that does not depend on the rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from krr_dask._jobs.report.comparison import deciding_score, predictions, row_terms
from krr_dask._jobs.report.metrics import Scored
from krr_dask._jobs.report.summary import Verdict
from krr_dask._model.model import Model
from krr_dask._types import Array
from krr_dask.errors import InputError

LEVEL = 0.95
_MOST_BUCKETS, _BUCKET_VALUES = 1 << 16, 1 << 21
#: A difference of under this share of the scores is rounding.
_ROUNDING = 1e-9


def common_score(model: Model, other: Model) -> str:
    """Return the score that the model aims at, as far as the other has it too. Refuse models of different tasks."""
    if (model.classes is None) != (other.classes is None):
        raise InputError("One model is a classifier and the other is not. Compare models of the same target.")
    if model.classes is None and len(model.intercept) != len(other.intercept):
        raise InputError("The two models have different numbers of targets. Compare models of the same targets.")
    return "accuracy" if model.classes is not None and not other.has_probabilities else deciding_score(model)


def _in_step(first: Iterator[Scored], second: Iterator[Scored]) -> Iterator[tuple[Scored, Scored]]:
    """Yield the same rows of two streams, whose pieces end at different rows."""
    waiting: list[Scored] = []
    for rows in first:
        while not waiting or sum(map(len, waiting)) < len(rows):
            waiting.append(next(second))
        joined = Scored.joined(waiting)
        waiting = [joined.take(slice(len(rows), None))]
        yield rows, joined.take(slice(len(rows)))


@dataclass(frozen=True)
class Paired:
    rows: int
    #: The model's score and the other's, and the half width of the interval around their difference.
    scores: tuple[float, float]
    half_width: float

    @property
    def difference(self) -> float:
        return self.scores[0] - self.scores[1]

    def verdict(self, score: str) -> Verdict:
        if not abs(self.difference) > max(self.half_width, _ROUNDING * max(self.scores)):
            return "tie"
        return "better" if (self.difference > 0) == (score == "accuracy") else "worse"


def _score_and_influences(score: str, sums: Array, weights: Array) -> tuple[float, Array]:
    """Return a score from its buckets' sums, and each bucket's part in its error, by the delta method."""
    means = sums.sum(axis=0) / weights.sum()
    influences = (sums - weights[:, None] * means) / weights.sum()
    if score != "rmse":
        return float(means.mean()), influences.mean(axis=1)
    roots = np.sqrt(means)
    return float(roots.mean()), (influences / (2 * np.where(roots > 0, roots, 1))).mean(axis=1)


def paired(score: str, models: tuple[Model, Model], streams: tuple[Iterator[Scored], Iterator[Scored]]) -> Paired:
    """Compare two models on the rows that have weight in both streams. With one group, the interval is infinite."""
    targets = len(models[0].intercept) if models[0].classes is None else 1
    buckets = int(np.clip(_BUCKET_VALUES // targets, 256, _MOST_BUCKETS))
    sums = np.zeros((2, buckets, targets))
    weights = np.zeros(buckets)
    count = 0
    for pair in _in_step(*streams):
        both = [rows.take((pair[0].w > 0) & (pair[1].w > 0)) for rows in pair]
        assert both[0].cluster is not None
        bucket = (both[0].cluster % np.uint64(buckets)).astype(np.intp)
        count += len(bucket)
        weights += np.bincount(bucket, both[0].w, buckets)
        for total, model, rows in zip(sums, models, both, strict=True):
            np.add.at(total, bucket, rows.w[:, None] * row_terms(models[0], score, rows.y, predictions(model, rows.f)))
    if count == 0:
        raise InputError("No row can be predicted by both models, so they cannot be compared.")
    (ours, our_parts), (theirs, their_parts) = (_score_and_influences(score, total, weights) for total in sums)
    units = np.count_nonzero(weights)
    if units == 1:
        return Paired(count, (ours, theirs), np.inf)
    standard_error = np.linalg.norm(our_parts - their_parts) * np.sqrt(units / (units - 1))
    return Paired(count, (ours, theirs), float(stdtrit(units - 1, (1 + LEVEL) / 2) * standard_error))
