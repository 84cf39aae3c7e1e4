"""report.html: the score beside baselines, what the model uses, its errors, and how it was fitted."""

from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

import numpy as np

from krr_dask._data.sizes import size_text
from krr_dask._formats.facts import BY_LIKELIHOOD, Tuning
from krr_dask._jobs.config.job import Job
from krr_dask._jobs.dataset import Dataset
from krr_dask._jobs.report.charts import Series, bars, plot
from krr_dask._jobs.report.document import document, facts, name_text, notes, score_cards, table, value_text
from krr_dask._jobs.report.explanation import Explanation
from krr_dask._jobs.report.maps import Maps
from krr_dask._jobs.report.metrics import Scored
from krr_dask._jobs.report.summary import JobSummary, NewRows
from krr_dask._jobs.report.tested import classification_figures, regression_figures
from krr_dask._jobs.report.variogram import Variogram
from krr_dask._jobs.report.verdicts import tie_remark
from krr_dask._model.model import Model
from krr_dask.kernels._base import summands

_MOST_FEATURES = 25


def _tuning(tuning: Tuning, features: list[str]) -> Iterator[str]:
    """Yield the figures of what tuning tried and chose."""
    results = tuning.results
    metric = tuning.metric
    if "kernel_weights" in results:
        mixes = sorted(zip(results["targets"], results["kernel_weights"], strict=True), reverse=True)
        yield table(f"Weights of the terms, chosen by {tuning.cv}", ("targets", "weights"), mixes[:_MOST_FEATURES])
        return
    kind = next((name for name in ("gamma", "length_scale") if name in results), None)
    widths = (
        [f"{name_text(kind)} {value_text(width)}" for width in results[kind]] if kind else [""] * len(results["alpha"])
    )
    several = len(set(widths)) > 1
    alphas = np.array(results["alpha"])
    scores = np.where(results["converged"], np.array(results[metric], float), np.nan)
    curves = []
    for width in dict.fromkeys(widths):
        points = np.flatnonzero(np.array(widths) == width)
        points = points[np.argsort(alphas[points])]
        curves.append(Series(alphas[points], scores[points], "marked", width if several else ""))
    wide = 0 < 10 * np.nanmin(scores) < np.nanmax(scores)
    if tuning.cv == BY_LIKELIHOOD:
        chosen = {name_text(name): results[name][0] for name in ("alpha", kind) if name}
        likelihood = {"log likelihood": tuning.log_likelihood, "the likelihood is": tuning.likelihood}
        yield facts(f"Chosen by {tuning.cv}", chosen | likelihood)
    else:
        yield plot(
            f"Validation by {tuning.cv}",
            "alpha",
            name_text(metric),
            curves,
            log_x=bool(alphas.min() > 0),
            log_y=bool(wide),
        )
    if tuning.relevance is not None:
        ranked = sorted(zip(features, np.array(tuning.relevance, float), strict=True), key=lambda pair: -pair[1])
        yield bars("Relevance: each feature's spread over its learned length scale", dict(ranked[:_MOST_FEATURES]))


def _term_name(kernel: Any) -> str:
    profile = getattr(kernel, "kernel", kernel)  # all but a nugget are warped
    return f"{type(profile).__name__} {getattr(profile, 'nu', '')}".strip()


def _learned(kernel: Any) -> str:
    """Describe a learned kernel, which is a sum of scaled terms."""
    terms: list[Any] = summands(kernel)
    return "learned: " + " + ".join(f"{term.factor:.2f} {_term_name(term.kernel)}" for term in terms)


def _fit(job: Job, model: Model, metrics: JobSummary) -> Iterator[str]:
    """Yield the figures of the model's settings, its plan, its convergence and its time."""
    settings = model.settings
    plan = metrics.plan
    measure = "relative residual" if model.settings.is_ridge else "relative gap"
    kernel, loss = (value if isinstance(value, str) else repr(value) for value in (settings.kernel, settings.loss))
    rows = {
        "kernel": _learned(settings.kernel) if job.settings.family.learned else kernel,
        "loss": loss,
        "coordinates": settings.coordinates and "degrees, with distances in km",
        "trend": settings.trend,
        "target transform": settings.target_transform,
        "training rows": metrics.n_train,
        "test rows": metrics.n_test,
        "features": metrics.n_features,
    }
    rows |= {
        name_text(key): getattr(metrics, key) for key in ("alpha", "gamma", "length_scale", "iterations", "duality_gap")
    }
    yield facts("Model", rows | {measure: metrics.residual, "resumed from": metrics.resumed_from or None})
    yield facts(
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
    history = np.array(model.facts.history, float)
    if len(history) > 1:
        steps = np.arange(1, len(history) + 1)
        goal = Series(steps[[0, -1]], np.full(2, job.settings.tol), "guide", "tolerance")
        yield plot("Convergence", "iteration", measure, [Series(steps, history), goal], log_y=True)
    yield bars(
        "Time by stage" if metrics.runs == 1 else f"Time by stage, over {metrics.runs} runs",
        {name: value for name, value in metrics.stage_seconds.items() if value >= 0.05},
        " s",
    )


def _beside_baselines(title: str, scored: JobSummary | NewRows, names: list[str]) -> str:
    models: dict[str, Any] = {"this model": scored.scores, **scored.baselines}
    rows = ([model, *(scores.get(name, "") for name in names)] for model, scores in models.items())
    return table(title, ["", *map(name_text, names)], rows)


def _comparisons(metrics: JobSummary) -> Iterator[str]:
    """Yield the tables of the scores beside the baselines', on all the test rows and on the new ones."""
    if metrics.baselines:
        title = "Beside simpler models, on the same test rows"
        if metrics.baseline_rows is not None and metrics.baseline_rows < metrics.n_train:
            title += f"; they were fitted on {metrics.baseline_rows:,} of the training rows"
        names = [name for name in metrics.baselines["constant"] if name in metrics.scores]
        yield _beside_baselines(title, metrics, names)
    if metrics.new_rows is not None:
        title = f"On just the {metrics.new_rows.n_test:,} test rows that repeat no training row"
        yield _beside_baselines(title, metrics.new_rows, list(metrics.new_rows.scores))


def _scores(metrics: JobSummary) -> str:
    if not metrics.test:
        return "<p>This job has no test rows. Set data.test_fraction or data.test to measure its error.</p>"
    cards = score_cards(metrics.scores, None if metrics.interval is None else metrics.interval.level)
    tie = tie_remark(metrics.comparison)
    remark = f"<p>{escape(tie)}</p>" if tie else ""
    return f'{cards}<div class="figures">{"".join(_comparisons(metrics))}</div>{remark}'


def _uses(explanation: Explanation) -> list[str]:
    shares = {name: 100 * share for name, share in list(explanation.importances.items())[:_MOST_FEATURES]}
    title = "Importance: each column's share of the change in the predictions when it is shuffled"
    return [bars(title, shares, "%"), *explanation.effects]


def render_report(
    job: Job,
    model: Model,
    dataset: Dataset,
    metrics: JobSummary,
    sample: Scored | None,
    maps: Maps | None,
    variogram: Variogram | None,
    explanation: Explanation,
) -> str:
    """Return the whole page."""
    sections: dict[str, Iterable[str]] = {}
    if maps:
        sections["Maps"] = maps.figures(dataset.targets[0])
    if variogram and metrics.field:
        described = facts("The field, in the data's units", metrics.field.rows(dataset.coding.feature_names()))
        sections["Variogram"] = [described, *variogram.figures(dataset.targets[0])]
    if explanation.importances:
        sections["What the model uses"] = _uses(explanation)
    if sample is not None and metrics.test:
        is_whole = len(sample) == metrics.n_test
        sections["Test rows" if is_whole else f"Test rows, with plots of {len(sample):,} of them"] = (
            regression_figures(model, sample, dataset.targets)
            if model.classes is None
            else classification_figures(model, sample, metrics.test)
        )
    if metrics.tuning:
        sections["Tuning"] = _tuning(metrics.tuning, dataset.coding.feature_names())
    sections["The fit"] = _fit(job, model, metrics)
    kind = "An approximate" if metrics.approximate else "An exact"
    state = "converged" if metrics.converged else "<strong>did not converge</strong>"
    body = [
        f"<p>{kind} model of {metrics.n_train:,} rows. The {metrics.solver} solver {state}.</p>",
        _scores(metrics),
        notes(metrics.notes),
        *(f'<h2>{name}</h2><div class="figures">{"".join(figures)}</div>' for name, figures in sections.items()),
        f"<h2>Job</h2><details><summary>Every setting</summary><pre>{escape(job.text())}</pre></details>",
    ]
    return document(f"{job.output.name}: {value_text(dataset.targets)}", body)
