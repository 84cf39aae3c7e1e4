"""The baselines' scores on the model's own test rows, and whether the model is any better.

The verdict is a paired comparison by the score that suits the model's loss, with a standard error that counts each
group of rows, or set of copies, once.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from krr_dask._jobs.report.baselines import Baselines, wanted_quantile
from krr_dask._jobs.report.metrics import (
    Means,
    Scored,
    class_scores,
    cluster_sums,
    error_figures,
    error_terms,
    log_losses,
)
from krr_dask._jobs.report.summary import Comparison, Verdict
from krr_dask._model.model import Model
from krr_dask._types import Array
from krr_dask.losses import Poisson, Squared

#: A difference is real past so many standard errors.
_STANDARD_ERRORS = 2.0
#: Or past this share of the larger error, which a few rows with heavy tails can show but cannot prove.
_PLAIN_SHARE = 0.2
#: A model that is behind by less than this share of its error ties, however many rows show it.
_SLIGHT_SHARE = 0.02


def _baseline_terms(model: Model, predicted: Array, y: Array, centre: Array) -> dict[str, Array]:
    if model.classes is not None:
        return {"accuracy": predicted.argmax(axis=1) == y[:, 0], "log_loss": log_losses(predicted, y)}
    terms = error_terms(predicted, y, centre)
    if wanted_quantile(model) is not None:
        terms["pinball_loss"] = model.settings.make_loss().value(predicted, y)
    return terms


def baseline_scores(
    model: Model, baselines: Baselines, stream: Iterable[Scored], sample: Scored
) -> dict[str, dict[str, float]]:
    """Return each baseline's scores on all the rows of the stream."""
    means = defaultdict[str, Means](Means)
    centre = sample.y.mean(axis=0)
    for rows in stream:
        assert rows.linear is not None
        for name, predicted in baselines.predictions(rows.linear).items():
            means[name].add(rows.w, _baseline_terms(model, predicted, rows.y, centre))
    scores = {}
    for name, baseline in means.items():
        figures = error_figures(baseline.values()) if model.classes is None else baseline.values()
        scores[name] = {score: float(np.mean(values)) for score, values in figures.items()}
    return scores


def deciding_score(model: Model) -> str:
    """Name the score that the model aims at. One that predicts a median is not judged by its squared error."""
    settings = model.settings
    if model.classes is not None:
        return "log_loss" if model.has_probabilities else "accuracy"
    if wanted_quantile(model) is not None:
        return "pinball_loss"
    predicts_mean = settings.loss_traits.kind in (Squared, Poisson)
    return "rmse" if predicts_mean and not settings.transform else "mae"


def _part_in_rmse(squares: Array, weights: Array) -> Array:
    """Return each row's first-order part in the mean of the targets' root mean squares (the delta method)."""
    roots = np.sqrt(np.average(squares, axis=0, weights=weights))
    return (squares / (2 * np.where(roots > 0, roots, 1))).mean(axis=1)


def row_terms(model: Model, score: str, y: Array, predicted: Array) -> Array:
    """Return by row and target the terms whose mean is a score, or for the RMSE its square.

    ``predicted`` are predictions, or for classes a probability or a score for each.
    """
    if score == "log_loss":
        return log_losses(predicted, y)[:, None]
    if score == "accuracy":
        return (predicted.argmax(axis=1)[:, None] == y).astype(float)
    if score == "pinball_loss":
        return model.settings.make_loss().value(predicted, y)
    return np.abs(y - predicted) if score == "mae" else (y - predicted) ** 2


def _row_parts(model: Model, score: str, sample: Scored, predicted: Array) -> Array:
    """Return each row's part in a score."""
    terms = row_terms(model, score, sample.y, predicted)
    return _part_in_rmse(terms, sample.w) if score == "rmse" else terms.mean(axis=1)


def predictions(model: Model, f: Array) -> Array:
    if model.classes is None:
        return model.response(f)
    return model.probabilities(f) if model.has_probabilities else class_scores(model, f)


def _standard_error(differences: Array, sample: Scored) -> float:
    """Return the cluster-robust standard error of the mean difference.

    With very few clusters that can be too small, so the error for independent rows is its lower bound.
    """
    assert sample.cluster is not None
    parts = (differences - np.average(differences, weights=sample.w)) * sample.w / sample.w.sum()
    return float(max(np.linalg.norm(parts), np.linalg.norm(cluster_sums(sample.cluster, parts))))


def _verdict(score: str, model_score: float, baseline_score: float, standard_error: float) -> Verdict:
    """Say whether the model's score is better than a baseline's, worse, or a tie."""
    if score == "accuracy":
        model_score = 1 - model_score
        baseline_score = 1 - baseline_score
    gap = abs(model_score - baseline_score)
    larger = max(model_score, baseline_score)
    # One mistake against none is a large share, and shows nothing.
    is_plain = score != "accuracy" and gap > _PLAIN_SHARE * larger
    if not (is_plain or gap > _STANDARD_ERRORS * standard_error):
        return "tie"
    if model_score < baseline_score:
        return "better"
    return "worse" if gap > _SLIGHT_SHARE * larger else "tie"


def compare(
    model: Model,
    baselines: Baselines,
    sample: Scored,
    model_scores: dict[str, float],
    baselines_scores: dict[str, dict[str, float]],
) -> dict[str, Comparison]:
    """Judge the model against each baseline. The scores are of all the rows, and the sample gives their error."""
    assert sample.linear is not None
    score = deciding_score(model)
    comparisons = {}
    parts = _row_parts(model, score, sample, predictions(model, sample.f))
    for name, predicted in baselines.predictions(sample.linear).items():
        error = _standard_error(parts - _row_parts(model, score, sample, predicted), sample)
        comparisons[name] = Comparison(
            score=score,
            model=model_scores[score],
            baseline=baselines_scores[name][score],
            standard_error=error,
            verdict=_verdict(score, model_scores[score], baselines_scores[name][score], error),
        )
    return comparisons
