"""report.html: one self-contained page with no scripts."""

from collections.abc import Iterator
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np

from krr_dask._data.sizes import size_text
from krr_dask._formats.facts import BY_LIKELIHOOD, Tuning
from krr_dask._jobs.config.job import Job
from krr_dask._jobs.ingest.dataset import Dataset
from krr_dask._jobs.report.charts import COLOURS, Series, bars, figure, number_text, plot
from krr_dask._jobs.report.maps import Maps
from krr_dask._jobs.report.metrics import Sample, class_scores
from krr_dask._jobs.report.summary import Summary
from krr_dask._model.model import Model

_DOTS, _MOST_TARGETS, _MOST_CLASSES, _MOST_FEATURES = 2000, 4, 20, 25
_NAMES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", "auc": "AUC", "mse": "mean squared error"}
_STYLE = files(__package__).joinpath("report.css").read_text()


def _name(key: str) -> str:
    return _NAMES.get(key, key.replace("_", " "))


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value[:12])) + ", ..." * (len(value) > 12)
    return number_text(value) if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)


def _facts(title: str, rows: dict[str, Any]) -> str:
    cells = (
        f"<tr><th>{escape(name)}</th><td>{escape(_text(value))}</td></tr>"
        for name, value in rows.items()
        if value is not None
    )
    return figure(title, f"<table>{''.join(cells)}</table>")


def _regression(model: Model, sample: Sample, targets: list[str]) -> Iterator[str]:
    predicted, shown = model.response(sample.f[:, :_MOST_TARGETS]), slice(None, None, -(-len(sample.w) // _DOTS))
    for column, name in enumerate(targets[:_MOST_TARGETS]):
        actual, own = sample.y[:, column], predicted[:, column]
        ends, errors = np.array([actual[shown].min(), actual[shown].max()]), actual - own
        yield plot(
            f"Predicted against actual: {name}",
            "actual",
            "predicted",
            [Series(actual[shown], own[shown], "dots"), Series(ends, ends, "guide")],
        )
        level = Series(np.array([own[shown].min(), own[shown].max()]), np.zeros(2), "guide")
        yield plot(
            f"Residuals: {name}",
            "predicted",
            "actual less predicted",
            [Series(own[shown], errors[shown], "dots"), level],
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
    title = "Confusion matrix: actual in rows, predicted in columns" + f" (the {_MOST_CLASSES} largest classes)" * (
        len(shown) < len(labels)
    )
    return figure(title, f'<table class="matrix">{"".join(rows)}</table>')


def _classification(model: Model, sample: Sample, test: dict[str, Any]) -> Iterator[str]:
    from sklearn.metrics import roc_curve

    labels, scores = list(map(str, test["classes"])), class_scores(model, sample.f)
    yield _confusion(labels, test["confusion"])
    diagonal, curves, calibration = Series(np.array([0, 1]), np.array([0, 1]), "guide"), [], []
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


def _tuning(tuning: Tuning, features: list[str]) -> Iterator[str]:
    results, metric = tuning.results, tuning.metric
    kind = next((name for name in ("gamma", "length_scale") if name in results), None)
    widths = [f"{_name(kind)} {_text(width)}" for width in results[kind]] if kind else [""] * len(results["alpha"])
    several = len(set(widths)) > 1
    alphas, scores = (
        np.array(results["alpha"]),
        np.where(results["converged"], np.array(results[metric], float), np.nan),
    )
    curves = []
    for width in dict.fromkeys(widths):
        own = np.flatnonzero(np.array(widths) == width)
        own = own[np.argsort(alphas[own])]
        curves.append(Series(alphas[own], scores[own], "marked", width if several else ""))
    wide = 0 < 10 * np.nanmin(scores) < np.nanmax(scores)
    if tuning.cv == BY_LIKELIHOOD:
        yield _facts(
            f"Chosen by {tuning.cv}", {_name(name): results[name][0] for name in ("alpha", kind, metric) if name}
        )
    else:
        yield plot(
            f"Validation by {tuning.cv}", "alpha", _name(metric), curves, log_x=bool(alphas.min() > 0), log_y=bool(wide)
        )
    if tuning.relevance is not None:
        ranked = sorted(zip(features, np.array(tuning.relevance, float), strict=True), key=lambda pair: -pair[1])
        yield bars("Relevance: each feature's spread over its learned length scale", dict(ranked[:_MOST_FEATURES]))


def _fit(job: Job, model: Model, metrics: Summary) -> Iterator[str]:
    settings, plan, measure = (
        model.settings,
        metrics.plan,
        "relative residual" if model.settings.is_ridge else "relative gap",
    )
    kernel, loss = (value if isinstance(value, str) else repr(value) for value in (settings.kernel, settings.loss))
    rows = {
        "kernel": kernel,
        "loss": loss,
        "coordinates": settings.coordinates and "degrees, with distances in km",
        "trend": settings.trend,
        "training rows": metrics.n_train,
        "test rows": metrics.n_test,
        "features": metrics.n_features,
    }
    rows |= {
        _name(key): getattr(metrics, key) for key in ("alpha", "gamma", "length_scale", "iterations", "duality_gap")
    }
    yield _facts("Model", rows | {measure: metrics.residual, "resumed from": metrics.resumed_from or None})
    yield _facts(
        "Plan",
        {
            "solver": f"{metrics.solver}, because {metrics.reason}",
            "route": metrics.route,
            "components": metrics.n_components,
            "tiles": metrics.tiles,
            "summation": metrics.tree_check and metrics.tree_check.text,
            "preconditioner": metrics.preconditioner,
            "preconditioner rank": metrics.preconditioner_rank or None,
            "memory, at most": size_text(plan.memory or 0),
            "on each worker": size_text(plan.worker_memory) if plan.worker_memory else None,
            "scratch disk": size_text(plan.disk) if plan.disk else None,
        },
    )
    if len(history := np.array(model.facts.history, float)) > 1:
        steps = np.arange(1, len(history) + 1)
        goal = Series(steps[[0, -1]], np.full(2, job.settings.tol), "guide", "tolerance")
        yield plot("Convergence", "iteration", measure, [Series(steps, history), goal], log_y=True)
    yield bars(
        "Time by stage, in this run",
        {name: value for name, value in metrics.stage_seconds.items() if value >= 0.005},
        " s",
    )


def render_report(
    job: Job, model: Model, dataset: Dataset, metrics: Summary, sample: Sample | None, maps: Maps | None
) -> str:
    test, sections = metrics.test, dict[str, Iterator[str]]()
    if maps:
        sections["Maps"] = maps.figures(dataset.targets[0])
    if sample is not None and test:
        sections["Test rows"] = (
            _regression(model, sample, dataset.targets)
            if model.classes is None
            else _classification(model, sample, test)
        )
    if metrics.tuning:
        sections["Tuning"] = _tuning(metrics.tuning, dataset.coding.feature_names())
    sections["The fit"] = _fit(job, model, metrics)
    cards = {_name(name): value for name, value in metrics.scores.items()}
    if "coverage" in cards:
        wanted = "the quantile" if metrics.interval is None else f"{100 * metrics.interval.level:g}% intervals"
        cards[f"coverage of {wanted}"] = cards.pop("coverage")
    kind = "An approximate" if metrics.approximate else "An exact"
    state = "converged" if metrics.converged else "<strong>did not converge</strong>"
    title = escape(f"{job.output.name}: {_text(dataset.targets)}")
    body = [
        f"<h1>{title}</h1><p>{kind} model of {metrics.n_train:,} rows. The {metrics.solver} solver {state}.</p>",
        '<div class="cards">'
        + "".join(f"<div><b>{_text(value)}</b>{escape(name)}</div>" for name, value in cards.items())
        + "</div>",
        "" if test else "<p>This job has no test rows. Set data.test_fraction or data.test to measure its error.</p>",
        *(f'<p class="warning">{escape(message)}</p>' for message in metrics.notes),
        *(f'<h2>{name}</h2><div class="figures">{"".join(figures)}</div>' for name, figures in sections.items()),
        f"<h2>Job</h2><details><summary>Every setting</summary><pre>{escape(job.text())}</pre></details>",
    ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}</style></head><body>\n" + "\n".join(body) + "\n</body></html>\n"
    )
