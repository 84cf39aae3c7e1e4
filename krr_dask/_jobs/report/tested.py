"""Figures of a model's errors on the test rows."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from krr_dask._jobs.report.charts import COLOURS, Series, bars, figure, number_text, plot
from krr_dask._jobs.report.metrics import Scored, class_scores
from krr_dask._model.model import Model
from krr_dask._types import Array

_DOTS, _MOST_TARGETS, _MOST_CLASSES = 2000, 4, 20


def _coverage(name: str, predicted: Array, covered: Array, w: Array) -> str:
    shares = {}
    for number, fifth in enumerate(np.array_split(np.argsort(predicted, kind="stable"), 5), 1):
        low, high = map(number_text, predicted[fifth[[0, -1]]])
        shares[f"{number}: {low} to {high}"] = 100 * np.average(covered[fifth], weights=w[fifth])
    return bars(f"Coverage of the intervals, in each fifth of the prediction: {name}", shares, "%")


def regression_figures(model: Model, sample: Scored, targets: list[str]) -> Iterator[str]:
    """Yield the coverage, the predictions against the actual values, and the residuals of the first targets."""
    predicted = model.response(sample.f[:, :_MOST_TARGETS])
    shown = slice(None, None, -(-len(sample.w) // _DOTS))
    for column, name in enumerate(targets[:_MOST_TARGETS]):
        actual = sample.y[:, column]
        prediction = predicted[:, column]
        if sample.covered is not None and len(prediction) >= 50:
            yield _coverage(name, prediction, sample.covered[:, column], sample.w)
        ends = np.array([actual[shown].min(), actual[shown].max()])
        errors = actual - prediction
        yield plot(
            f"Predicted against actual: {name}",
            "actual",
            "predicted",
            [Series(actual[shown], prediction[shown], "dots"), Series(ends, ends, "guide")],
        )
        level = Series(np.array([prediction[shown].min(), prediction[shown].max()]), np.zeros(2), "guide")
        yield plot(
            f"Residuals: {name}",
            "predicted",
            "actual less predicted",
            [Series(prediction[shown], errors[shown], "dots"), level],
        )
        low, high = np.quantile(errors, [0.005, 0.995])
        if high - low > 1e-9 * abs(high):
            counts, edges = np.histogram(errors, 40, (low, high))
            yield plot(
                f"The middle 99% of residuals: {name}",
                "actual less predicted",
                "rows",
                [Series((edges[1:] + edges[:-1]) / 2, counts, "bars")],
            )


def _confusion(labels: list[str], confusion: Any) -> str:
    counts = np.array(confusion)
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:_MOST_CLASSES])
    rows = ["<tr><th></th>" + "".join(f"<th>{escape(labels[j])}</th>" for j in shown) + "</tr>"]
    for i in shown:
        shades = counts[i] / (counts[i].sum() or 1)
        cells = (
            f'<td style="background:rgba(31,111,178,{0.55 * shades[j]:.2f})">{number_text(counts[i, j])}</td>'
            for j in shown
        )
        rows.append(f"<tr><th>{escape(labels[i])}</th>{''.join(cells)}</tr>")
    title = "Confusion matrix: actual in rows, predicted in columns"
    if len(shown) < len(labels):
        title += f" (the {_MOST_CLASSES} largest classes)"
    return figure(title, f'<table class="matrix">{"".join(rows)}</table>')


def classification_figures(model: Model, sample: Scored, test: dict[str, Any]) -> Iterator[str]:
    """Yield the confusion matrix, the ROC curves and the calibration curves."""
    from sklearn.metrics import roc_curve

    labels = list(map(str, test["classes"]))
    scores = class_scores(model, sample.f)
    yield _confusion(labels, test["confusion"])
    diagonal = Series(np.array([0, 1]), np.array([0, 1]), "guide")
    curves = []
    calibration = []
    for number in [1] if len(labels) == 2 else range(min(len(labels), len(COLOURS))):
        member = sample.y[:, 0] == number
        if member.any() and not member.all():
            false, true, _ = roc_curve(member, scores[:, number], sample_weight=sample.w)
            kept = np.unique(np.linspace(0, len(false) - 1, 300).astype(int))
            curves.append(Series(false[kept], true[kept], label=labels[number]))
            if model.has_probabilities:
                chance = (model.probabilities(sample.f) if len(labels) == 2 else scores)[:, number]
                bins = np.minimum((10 * chance).astype(int), 9)
                weight, stated, seen = (np.bincount(bins, sample.w * values, 10) for values in (1, chance, member))
                calibration.append(
                    Series(
                        stated[weight > 0] / weight[weight > 0],
                        seen[weight > 0] / weight[weight > 0],
                        "marked",
                        labels[number],
                    )
                )
    if curves:
        yield plot("ROC curve", "false positive rate", "true positive rate", [*curves, diagonal])
    if calibration:
        yield plot("Calibration", "predicted probability", "observed share", [*calibration, diagonal])
