"""The commands' results on standard output. Users' text is never read as markup."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from krr_dask._cli.session import say
from krr_dask._data.sizes import size_text
from krr_dask._jobs.outcome import Outcome
from krr_dask._runtime.progress import duration_text

if TYPE_CHECKING:
    from krr_dask._jobs.curve.record import Curve
    from krr_dask._jobs.evaluation.record import Findings
    from krr_dask._jobs.job_plan import Forecast
    from krr_dask._jobs.report.summary import JobSummary, NewRows
    from krr_dask._storage.manifest import Manifest


def _print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, show_header=any(columns), pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    with console.capture() as captured:
        console.print(table)
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _scores(scores: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items() if value is not None)


def _test_sets(summaries: Sequence["JobSummary"]) -> list[str]:
    """Number each job's test rows. Jobs of earlier releases kept no digest of them, and count as apart."""
    numbers: dict[object, int] = {}
    labels = []
    for summary in summaries:
        if summary.scores:
            number = numbers.setdefault(summary.test_rows or tuple(summary.job.values()), len(numbers) + 1)
            labels.append(f"set {number}")
        else:
            labels.append("")
    return labels


def _print_batch(outcomes: list[Outcome]) -> None:
    summaries = [outcome.metrics for outcome in outcomes if outcome.metrics]
    columns = {
        "solver": [summary.solver for summary in summaries],
        "fit": [duration_text(summary.fit_seconds) for summary in summaries],
        "test": [_scores(summary.scores) for summary in summaries],
    }
    if any(summary.new_rows for summary in summaries):
        columns["without repeats"] = [
            _scores(summary.new_rows.test if summary.new_rows else {}) for summary in summaries
        ]
    test_sets = _test_sets(summaries)
    rows_differ = len(set(test_sets) - {""}) > 1
    if rows_differ:
        columns["test rows"] = test_sets
    finished = zip(*columns.values(), strict=True)
    rows = []
    for outcome in outcomes:
        figures = next(finished) if outcome.metrics else [""] * len(columns)
        rows.append([outcome.name, str(outcome.status), *figures, outcome.summary])
    _print_table(["job", "status", *columns, "outcome"], rows)
    if rows_differ:
        say("Compare scores only between jobs that have the same set of test rows.")


def _score_lines(title: str, scored: "JobSummary | NewRows") -> Iterator[str]:
    if scored.scores:
        yield f"{title}: {_scores(scored.scores)}"
    for name, scores in scored.baselines.items():
        yield f"A {name} model: {_scores(scores)}"


def _print_job(outcome: Outcome, summary: "JobSummary") -> None:
    from krr_dask._jobs.report.verdicts import tie_remark

    steps = "1 iteration" if summary.iterations == 1 else f"{summary.iterations} iterations"
    say(
        f"{outcome.summary.capitalize()}: {summary.solver} on {summary.n_train:,} rows in "
        f"{duration_text(summary.fit_seconds)}, {steps}, residual {summary.residual or 0:.1e}."
    )
    if summary.runs > 1:
        say(f"The whole job took {duration_text(summary.total_seconds)}. Both times add up its {summary.runs} runs.")
    say(*_score_lines("Test", summary))
    if tie := tie_remark(summary.comparison):
        say(tie)
    if summary.new_rows:
        title = f"The {summary.new_rows.n_test:,} of {summary.n_test:,} test rows that repeat no training row"
        say(*_score_lines(title, summary.new_rows))
    say(f"Results are in {outcome.output}; open report.html there.")


def print_outcomes(outcomes: list[Outcome]) -> None:
    if len(outcomes) > 1:
        _print_batch(outcomes)
    elif outcomes[0].metrics:
        _print_job(outcomes[0], outcomes[0].metrics)


def print_findings(findings: "Findings", as_json: bool, report: str | None) -> None:
    from krr_dask._jobs.evaluation.page import sentences

    if as_json:
        say(json.dumps(findings.to_json(), indent=2))
        return
    say(f"On {findings.n_test:,} rows: {_scores(findings.scores)}", *sentences(findings))
    say(f"The report is {report}." if report else "For a report, add -o REPORT.html.")


def print_curve(curve: "Curve", folder: object) -> None:
    from krr_dask._jobs.report.document import value_text

    columns = curve.columns()
    _print_table(list(columns), zip(*(map(value_text, values) for values in columns.values()), strict=True))
    say(*filter(None, [curve.verdict()]), f"Results are in {folder}; open curve.html there.")


def print_forecast(name: str, forecast: "Forecast") -> None:
    say(f"{name}: about {forecast.rows:,} training rows of {forecast.features:,} features.")
    if chosen := forecast.chosen:
        say(f"Solver: {chosen.method.name}, because {chosen.reason}.")
        if chosen.exact_seconds is not None:
            say(f"In so few dimensions, solver: exact would take about {duration_text(chosen.exact_seconds)}.")
    rows = []
    for solver, plan in forecast.alternatives.items():
        label = ("* " if chosen and solver == chosen.method.name else "  ") + solver
        if isinstance(plan, str):
            rows.append([label, "-", "-", "-", "-", plan])
            continue
        kind = "approximate" if plan.method.approximate else "exact"
        details = [f"{kind}, {plan.components:,} components" if plan.components and plan.method.approximate else kind]
        if plan.detail:
            details.append(plan.detail)
        if plan.cost.worker_memory:
            details.append(f"{size_text(plan.cost.worker_memory)} on each worker")
        rows.append(
            [
                label,
                f"{plan.cost.passes:,.0f}",
                size_text(plan.cost.memory),
                size_text(plan.cost.disk + forecast.staged),
                duration_text(plan.cost.seconds),
                "; ".join(details),
            ]
        )
    _print_table(["  solver", "passes", "memory", "disk", "rough time", ""], rows)
    say("Memory is an upper bound. Passes and time are guesses: a small penalty can take several times as long.")
    if forecast.remark:
        say(forecast.remark)


def _value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_value, value[:20])) + (f" and {len(value) - 20:,} more" if len(value) > 20 else "")
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _feature_names(manifest: "Manifest") -> list[str]:
    from krr_dask._tables.coding import Coding

    if manifest.interface.coding is not None:
        return Coding.from_json(manifest.interface.coding).feature_names()
    return manifest.interface.feature_names or [f"x{number}" for number in range(manifest.features)]


def print_manifest(manifest: "Manifest", as_json: bool) -> None:
    if as_json:
        say(json.dumps(manifest.to_json(), indent=2))
        return
    from krr_dask.kernels._named import family

    settings = manifest.settings
    facts = manifest.facts
    interface = manifest.interface
    columns = [
        f"{c['name']} ({len(c['levels'])} levels)" if c["levels"] else c["name"]
        for c in (interface.coding or {}).get("columns", [])
    ]
    rows: dict[str, Any] = {
        "estimator": interface.estimator,
        "targets": interface.targets,
        "classes": manifest.classes and manifest.classes.labels,
    }
    rows |= {"features": manifest.features, "columns": columns or interface.feature_names}
    rows |= {
        name: settings[name]
        for name in ("kernel", "gamma", "length_scale", "loss", "lam", "fit_intercept", "standardize", "tol")
    }
    rows |= {
        "kernel": "learned" if "importances" in manifest.digests else settings["kernel"],
        "target_transform": settings.get("target_transform"),
        "trend": settings.get("trend"),
        "coordinates": settings.get("coordinates"),
        "nu": settings["nu"] if "nu" in family(settings["kernel"]).takes else None,
        "solver": f"{facts.solver}, because {facts.reason}",
    }
    rows |= {
        name: getattr(facts, name)
        for name in (
            "alpha",
            "approximate",
            "n_components",
            "n_train",
            "converged",
            "iterations",
            "residual",
            "duality_gap",
        )
    }
    if facts.field is not None:
        rows |= facts.field.rows(_feature_names(manifest))
    rows |= {
        "known noise": facts.known_noise or None,
        "log likelihood": facts.tuning and facts.tuning.log_likelihood,
        "summation": facts.tree_check and facts.tree_check.text,
        "tuned by": facts.tuning and facts.tuning.cv,
        "interval": interface.interval and f"{interface.interval.level:g}",
        "interval width": interface.scaled_interval and "follows the standard deviation",
    }
    rows |= {"format": f"{manifest.format}, written by krr_dask {manifest.written_by}"}
    _print_table(["", ""], ([name, _value(value)] for name, value in rows.items() if value is not None))
