"""The words and the page for what ``evaluate`` finds."""

from collections.abc import Iterator
from html import escape

from krr_dask._jobs.evaluation.paired import LEVEL
from krr_dask._jobs.evaluation.record import Difference, Findings
from krr_dask._jobs.report.charts import bars
from krr_dask._jobs.report.document import document, name_text, notes, score_cards, table
from krr_dask._jobs.report.metrics import Scored, single_scores
from krr_dask._jobs.report.tested import classification_figures, regression_figures
from krr_dask._model.model import Model

_MOST_COLUMNS, _MOST_NAMED = 25, 8
_VERDICTS = {"better": "is clearly better than", "worse": "is clearly worse than", "tie": "ties with"}


def _number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.4g}"


def _difference_text(against: Difference) -> str:
    by = "" if against.group is None else f", by groups of {against.group!r}"
    interval = f"{LEVEL:.0%} interval {_number(against.lower)} to {_number(against.upper)}{by}"
    return (
        f"The model {_VERDICTS[against.verdict]} {against.path}: {against.score} {_number(against.model)} against "
        f"{_number(against.other)}, a difference of {_number(against.difference)} ({interval})."
    )


def sentences(findings: Findings) -> Iterator[str]:
    """Yield what was found beside the scores."""
    if findings.against is not None:
        yield _difference_text(findings.against)
    drifted = [f"{name} ({distance:.2f})" for name, distance in findings.drifted.items()]
    if drifted:
        more = f" and {len(drifted) - _MOST_NAMED:,} more" if len(drifted) > _MOST_NAMED else ""
        yield f"Drifted from the training rows: {', '.join(drifted[:_MOST_NAMED])}{more}."
    elif findings.drift:
        yield "No column has drifted from the training rows."
    for checked in findings.requirements:
        yield f"{'Met' if checked.met else 'Not met'}: {checked.requirement}; it is {_number(checked.value)}."


def render(findings: Findings, model: Model, sample: Scored, targets: list[str]) -> str:
    """Return the whole page."""
    figures = []
    if findings.against is not None:
        models = {findings.model: findings.scores, findings.against.path: single_scores(findings.against.test)}
        rows = ([path, *(scores.get(name, "") for name in findings.scores)] for path, scores in models.items())
        figures.append(table("Beside the other model", ["", *map(name_text, findings.scores)], rows))
    if findings.drift:
        distances = {name: 100 * drift.distance for name, drift in list(findings.drift.items())[:_MOST_COLUMNS]}
        figures.append(bars("Drift: the share of each column's values that has moved since training", distances, "%"))
    errors = (
        regression_figures(model, sample, targets)
        if model.classes is None
        else classification_figures(model, sample, findings.test)
    )
    body = [
        f"<p>{findings.n_test:,} rows of {escape(findings.data)}.</p>",
        score_cards(findings.scores, findings.level),
        *(f"<p>{escape(sentence)}</p>" for sentence in sentences(findings)),
        notes(findings.notes),
        f'<div class="figures">{"".join(figures)}</div>',
        f'<h2>Errors</h2><div class="figures">{"".join(errors)}</div>',
    ]
    return document(f"Evaluation of {findings.model}", body)
