"""The krr-dask command. The numerical libraries are imported inside the commands, so that --help is instant."""

import atexit
import gc
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from krr_dask._cli.session import say, session
from krr_dask._version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Debug = Annotated[bool, typer.Option("--debug", help="Show where an error came from.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as model.lam=1e-5.")
]
Encoding = Annotated[str | None, typer.Option(help="The encoding of a text file.  [default: utf-8]")]
Delimiter = Annotated[str | None, typer.Option(help="The separator of a text file.")]
Decimal = Annotated[str | None, typer.Option(help="The decimal mark, '.' or ','.")]
DateFormat = Annotated[str | None, typer.Option(help="The form of dates, such as %d/%m/%Y.")]
Format = Annotated[str | None, typer.Option("--format", help="libsvm, for such a file under another suffix.")]
Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header", help="Whether a text file starts with names.  [default: as the training file]"
    ),
]
Address = Annotated[str | None, typer.Option(help="A Dask scheduler to predict on.")]
MemoryLimit = Annotated[str | None, typer.Option(help="The most memory for this process, such as 2GB.")]
Trust = Annotated[bool, typer.Option("--trust", help="Import a user's kernel or loss that the model names.")]


def _find_modules_here(trust: bool) -> None:
    if trust:
        sys.path.append(os.getcwd())


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"krr-dask {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Kernel ridge regression and kernel learning for data bigger than memory.

    Exit status: 0 done; 1 failed while running; 2 bad job file, input or budget; 3 not converged;
    4 failed an evaluation; 128 + signal when stopped.
    """


@app.command()
def run(
    jobs: Annotated[list[Path], typer.Argument(metavar="JOB.yaml...")],
    overrides: Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a finished model.")] = False,
    debug: Debug = False,
) -> None:
    """Run each job. An interrupted one resumes, and a finished one is skipped."""
    with session(debug):
        from krr_dask._cli.printing import print_outcomes
        from krr_dask._jobs.batch import run_batch

        outcomes = run_batch(jobs, overrides or [], force)
    print_outcomes(outcomes)
    raise typer.Exit(min((outcome.status for outcome in outcomes if outcome.status), default=0))


@app.command()
def plan(
    job: Annotated[Path, typer.Argument(metavar="JOB.yaml")], overrides: Overrides = None, debug: Debug = False
) -> None:
    """Show the solver, passes, memory, disk and a rough time, beside the other solvers', without fitting."""
    with session(debug):
        from krr_dask._cli.printing import print_forecast
        from krr_dask._jobs.config.job import load_jobs
        from krr_dask._jobs.job_plan import forecast

        for each in load_jobs(job, overrides or []):
            found = forecast(each)
            print_forecast(each.name, found)
            if found.refusal is not None:
                raise found.refusal


@app.command()
def curve(
    job: Annotated[Path, typer.Argument(metavar="JOB.yaml")],
    sizes: Annotated[
        str | None,
        typer.Option(metavar="ROWS,...", help="Such as 100,1000,all.  [default: all the rows, halved repeatedly]"),
    ] = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Scale, tune and fit each size as a job of its own. Slower.")
    ] = False,
    overrides: Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a finished curve.")] = False,
    debug: Debug = False,
) -> None:
    """Draw a learning curve: test error against training rows. An interrupted one resumes."""
    converged = True
    with session(debug):
        from krr_dask._cli.printing import print_curve
        from krr_dask._jobs.config.job import load_jobs
        from krr_dask._jobs.curve.nesting import parse_sizes
        from krr_dask._jobs.curve.run import folder_of, make_curve

        asked = None if sizes is None else parse_sizes(sizes)
        for each in load_jobs(job, overrides or []):
            found = make_curve(each, asked, separate, force)
            print_curve(found, folder_of(each))
            converged &= found.converged
    raise typer.Exit(0 if converged else 3)


@app.command()
def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    source: Annotated[str, typer.Argument(metavar="INPUT")],
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="OUT", help="A .csv, .parquet, .zarr or .nc, or a folder/ of Parquet."),
    ],
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy a column to the output; may be repeated.")
    ] = None,
    std: Annotated[
        bool, typer.Option("--std", help="Add the model's standard deviation, in the target's units.")
    ] = False,
    noise: Annotated[bool, typer.Option("--noise", help="As --std, but of a new observation.")] = False,
    novelty: Annotated[
        bool, typer.Option("--novelty", help="Add the share of the training rows that the model knew better.")
    ] = False,
    samples: Annotated[
        int, typer.Option(min=0, metavar="N", help="Add N joint draws of the latent function.", show_default=False)
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of the draws.")] = 0,
    address: Address = None,
    memory_limit: MemoryLimit = None,
    trust: Trust = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    header: Header = None,
    form: Format = None,
    debug: Debug = False,
) -> None:
    """Stream predictions to a file, in the input's order. Columns are matched by name."""
    with session(debug):
        from krr_dask._data.location import Location
        from krr_dask._ingest.keys import TextFormat
        from krr_dask._jobs.cluster import connected
        from krr_dask._jobs.config.schema import ClusterKeys
        from krr_dask._jobs.predict.file import predict_file

        _find_modules_here(trust)
        dialect = TextFormat.checked(
            _given(encoding=encoding, delimiter=delimiter, decimal=decimal, date_format=date_format, format=form)
        ).dialect
        with connected(ClusterKeys.checked({"address": address}) if address else None):
            count = predict_file(
                *map(Location.of, (model, source, output)),
                as_folder=output.endswith("/"),
                keep=keep or [],
                with_std=std,
                noise=noise,
                with_novelty=novelty,
                samples=samples,
                seed=seed,
                trust=trust,
                dialect=replace(dialect, header=header),
                memory_limit=memory_limit,
            )
    say(f"Wrote {count:,} predictions to {output}")


@app.command()
def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    source: Annotated[str, typer.Argument(metavar="DATA")],
    against: Annotated[str | None, typer.Option(metavar="MODEL", help="Another model, to compare with.")] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="BOUND", help='Such as "rmse < 30"; may be repeated.')
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print all that is found as one JSON object.")] = False,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="REPORT.html", help="Write a report.")] = None,
    conditions: Annotated[
        list[str] | None,
        typer.Option("--filter", metavar="CONDITION", help='Such as "dt >= 2024-03-01"; may be repeated.'),
    ] = None,
    last: Annotated[str | None, typer.Option(metavar="COLUMN=SPAN", help="Only the latest rows, as in dt=1d.")] = None,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The target column.  [default: as in training]")
    ] = None,
    weight: Annotated[
        str | None, typer.Option(metavar="NAME", help="A column of weights, or '' for none.  [default: as in the job]")
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="A column of groups, or '' for none.  [default: as in the job]")
    ] = None,
    address: Address = None,
    memory_limit: MemoryLimit = None,
    trust: Trust = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    header: Header = None,
    form: Format = None,
    debug: Debug = False,
) -> None:
    """Score a model on labelled data. Exit status 4 if a requirement fails, or the other model is clearly better."""
    with session(debug):
        from krr_dask._cli.printing import print_findings
        from krr_dask._data.location import Location
        from krr_dask._formats.facts import Roles
        from krr_dask._ingest.keys import WindowKeys
        from krr_dask._jobs.cluster import connected
        from krr_dask._jobs.config.schema import ClusterKeys
        from krr_dask._jobs.evaluation import flags, run
        from krr_dask._jobs.evaluation.scoring import LabelledData

        _find_modules_here(trust)
        given = _given(encoding=encoding, delimiter=delimiter, decimal=decimal, date_format=date_format, format=form)
        given["filter"] = list(map(flags.condition_from, conditions or []))
        keys = WindowKeys.checked(given | _given(last=last and flags.span_from(last)))
        roles = Roles(targets=target or [], weight=weight, group=group)
        request = run.Request(
            model=Location.of(model),
            data=LabelledData(Location.of(source), replace(keys.dialect, header=header), keys.window, roles),
            against=None if against is None else Location.of(against),
            requirements=require or [],
            report=None if output is None else Location.of(output),
            trust=trust,
            memory_limit=memory_limit,
        )
        with connected(ClusterKeys.checked({"address": address}) if address else None):
            findings = run.evaluate(request)
    print_findings(findings, as_json, output)
    raise typer.Exit(0 if findings.passed else 4)


@app.command()
def export(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")],
    level: Annotated[
        float | None, typer.Option(help="The level of the learned kernel's intervals.  [default: the job's, or 0.9]")
    ] = None,
    trust: Trust = False,
    debug: Debug = False,
) -> None:
    """Write a model with its column coding as one ONNX file, and check that in onnxruntime."""
    with session(debug):
        from krr_dask._data.location import Location
        from krr_dask._export.file import export_model
        from krr_dask._storage.model_reading import open_model

        _find_modules_here(trust)
        fitted, manifest = open_model(Location.of(model), trust)
        export_model(fitted, manifest.interface, Location.of(output), level)
    say(f"Wrote {output}")


@app.command()
def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole manifest as JSON.")] = False,
    debug: Debug = False,
) -> None:
    """Show what a model is and how it was fitted. Nothing that it names is imported."""
    with session(debug):
        from krr_dask._cli.printing import print_manifest
        from krr_dask._data.location import Location
        from krr_dask._storage.manifest import read_manifest

        print_manifest(read_manifest(Location.of(model)), as_json)


@app.command()
def init(
    data: Annotated[str, typer.Argument(metavar="DATA")],
    target: Annotated[list[str], typer.Option(metavar="NAME", help="The column to predict; may be repeated.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="JOB.yaml", help="The job file to write.")] = Path(
        "job.yaml"
    ),
    force: Annotated[bool, typer.Option("--force", help="Replace the job file.")] = False,
    task: Annotated[
        str | None, typer.Option(help="regression or classification.  [default: as the target's values suggest]")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Leave a column out; may be repeated.")
    ] = None,
    na_value: Annotated[
        list[str] | None, typer.Option(help="Another spelling of a missing value; may be repeated.")
    ] = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    no_header: Annotated[
        bool, typer.Option("--no-header", help="The text has no names; its columns are column_1, column_2, ...")
    ] = False,
    form: Format = None,
    debug: Debug = False,
) -> None:
    """Write a commented job for a data file."""
    with session(debug):
        from krr_dask._jobs.starter import write_starter

        text_format = _given(encoding=encoding, delimiter=delimiter, decimal=decimal, date_format=date_format)
        text_format |= _given(header=False if no_header else None, format=form)
        options = text_format | _given(exclude=exclude, na_values=na_value)
        notes = write_starter(data, target, output, options, force, task)
    say(*notes, f"Wrote {output}. Run it with: krr-dask run {output}")


def main() -> None:
    # Arrow's own allocator keeps freed memory, which would count against the limit.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # The last collection would go through every object of the libraries, which takes a tenth of a small job's time.
    atexit.register(gc.freeze)
    app(prog_name="krr-dask")
