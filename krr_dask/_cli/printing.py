"""The commands' results on standard output. Users' text is never read as markup."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from krr_dask._cli.session import say
from krr_dask._data.sizes import size_text
from krr_dask._jobs.outcome import Outcome
from krr_dask._runtime.progress import duration_text

if TYPE_CHECKING:
    from krr_dask._jobs.curve.record import Curve
    from krr_dask._jobs.planning import Forecast
    from krr_dask._jobs.report.summary import Summary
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


def _scores(summary: "Summary") -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in summary.scores.items())


def print_outcomes(outcomes: list[Outcome]) -> None:
    if len(outcomes) > 1:
        rows = []
        for outcome in outcomes:
            fit = outcome.metrics
            figures = [fit.solver, duration_text(fit.fit_seconds), _scores(fit)] if fit else ["", "", ""]
            rows.append([outcome.name, str(outcome.status), *figures, outcome.summary])
        _print_table(["job", "status", "solver", "fit", "test", "outcome"], rows)
    elif fit := outcomes[0].metrics:
        say(
            f"{outcomes[0].summary.capitalize()}: {fit.solver} on {fit.n_train:,} rows in "
            f"{duration_text(fit.fit_seconds)}, "
            f"{fit.iterations} iteration{'s' * (fit.iterations != 1)}, residual {fit.residual or 0:.1e}."
        )
        if scores := _scores(fit):
            say(f"Test: {scores}")
        for name, own in fit.baselines.items():
            say(
                f"A {name} model: " + ", ".join(f"{key} {value:.4g}" for key, value in own.items() if value is not None)
            )
        say(f"Results are in {outcomes[0].output}; open report.html there.")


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
        details = [f"approximate, {plan.components:,} components" if plan.method.approximate else "exact"]
        details += [plan.detail]
        details += [f"{size_text(plan.cost.worker_memory)} on each worker"] * bool(plan.cost.worker_memory)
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


def print_manifest(manifest: "Manifest", as_json: bool) -> None:
    if as_json:
        say(json.dumps(manifest.to_json(), indent=2))
        return
    from krr_dask.kernels._named import family

    settings, facts, interface = manifest.settings, manifest.facts, manifest.interface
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
    rows |= {
        "summation": facts.tree_check and facts.tree_check.text,
        "tuned by": facts.tuning and facts.tuning.cv,
        "interval": interface.interval and f"{interface.interval.level:g}",
    }
    rows |= {"format": f"{manifest.format}, written by krr_dask {manifest.written_by}"}
    _print_table(["", ""], ([name, _value(value)] for name, value in rows.items() if value is not None))
