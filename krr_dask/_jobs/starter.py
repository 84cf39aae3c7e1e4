"""Writing a first job for a data file, from a look at its rows."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._ingest.column_diagnostics import counts_rows, has_id_name, numbers_rows
from krr_dask._ingest.keys import DataKeys
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.parsing import Counts, TooManyLevelsError, parse
from krr_dask._ingest.source import Source
from krr_dask._jobs.config.job import load_jobs
from krr_dask._jobs.job_plan import forecast
from krr_dask._solvers.choice import exact_rows
from krr_dask._space.globe import LATITUDES, LONGITUDES
from krr_dask._space.multipole import MOST_DIMENSIONS
from krr_dask._tables.coding import MOST_DISTINCT, Column
from krr_dask._tables.file import Batch
from krr_dask.errors import InputError

_ROWS_READ = 1_000_000
#: With wider or fewer rows, there is too much to learn a kernel from too little.
_LEARNED_WIDTH, _LEARNED_ROWS = 500, 20
#: A target of at most this many whole numbers may be classes.
_FEW_VALUES = 20
_TIMES = ("time", "day", "date")
_TASKS = ("regression", "classification")
#: These substitutions, made in order, turn advice about a job's keys into advice about the flags of init.
_AS_FLAGS = {
    r"data\.header: false in a job, or --no-header for predict": "--no-header",
    r"data\.\w+ in a job,? or (--[\w-]+) for predict,?": r"\1",
    r"fit with it under data\.na_values, or with the column under data\.categorical or data\.exclude": (
        "name it with --na-value, or leave the column out with --exclude"
    ),
    r"list it under data\.exclude": "leave it out with --exclude",
    r"Check data\.features and data\.exclude": "Check --exclude",
    r" List it under data\.categorical to use it\.| In a job, a relative path starts at the job file's folder\.": "",
    r"To predict classes, set model\.task to classification": "To predict classes, give it as the only --target",
    r"Is the task regression\?": "Leave out --task, or choose another --target.",
    r"data\.na_values": "--na-value",
    r"data\.(encoding|delimiter|decimal|exclude)": r"--\1",
    r"^(encoding|delimiter|decimal|format|target)\b": r"--\1",
}
#: More test rows than this add time, but hardly any certainty.
_MOST_TEST_ROWS = 500_000
_TEMPLATE = """\
# Run it with:  krr-dask run {file}
# Relative paths start at this file's folder.
data:
  train: {train}
  target: {target}
{format}  # Numbers and dates: {numeric}
  # One-hot coded: {text}
  exclude: {exclude}{exclude_why}
{features}  # id: COLUMN            # not a feature; copied to the predictions
  # categorical: [COLUMN] # numbers to treat as text
  # More spellings of a missing value, such as -999, go in a list under na_values.
  missing: {missing}          # error | drop | mean
  test_fraction: {test_fraction}
  split: random           # or {{group: COLUMN}}, {{time: COLUMN}} or {{blocks: {{COLUMN: SIDE, ...}}}}
model:
  task: {task}
{kernel}  # What is not given, such as the penalty (alpha or lam), is tuned.
{solver}  # memory_limit: 2GB
{tune}# cluster: {{workers: 2, threads_per_worker: 1}}
output: {output}
"""
_PLAIN = {
    "features": "",
    "kernel": "  kernel: rbf             # or learned, matern, laplacian, linear, ...\n",
    "solver": "",
    "tune": "",
}
_LEARNED = """\
  kernel: learned         # or rbf, matern, laplacian, linear, ...
  # effort: fast          # or standard, or best
  # time_limit: 10m       # for a large table
"""
_SKEWED = "  # target_transform: log # the target is skewed; this predicts its median, with less relative error\n"
_ON_GLOBE = """\
  coordinates: lonlat     # distances, and length_scale, are in km
  kernel: matern
  nu: 0.5                 # larger for a smoother surface, or auto
"""
_EXACT = "  solver: exact           # quick in so few dimensions, where auto would approximate\n"
_KRIGING = {
    "solver": "  solver: exact\n  trend: linear\n",
    "tune": "tune: {cv: likelihood}    # learns the scale and the noise from all the rows\n",
}


def _quoted(value: object) -> str:
    """Return a value as JSON. JSON is valid YAML on one line, whatever a column is called."""
    return json.dumps(value, ensure_ascii=False).translate({0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"})


def _listing(names: list[str]) -> str:
    shown = ", ".join(map(_quoted, names[:12]))
    if len(names) > 12:
        return f"{shown} and {len(names) - 12:,} more"
    return shown or "none"


def _test_fraction(rows: int) -> str:
    """Return a fifth, or for a large table the share that gives enough test rows, to one digit."""
    return np.format_float_positional(min(0.2, _MOST_TEST_ROWS / max(rows, 1)), precision=1, fractional=False)


def _exactly(value: float) -> str:
    return repr(value).removesuffix(".0")


def _sentinels(source: Source, batch: Batch, columns: list[Column]) -> list[str]:
    """Return a remark for each likely sentinel.

    A number such as -999, far below the rest of its column, often stands for a missing value.
    """
    numeric = {column.name: "number" for column in columns if column.kind == "number"}
    found = set()
    for values in source.reader.numbers(batch, numeric):
        low = np.nanmin(values, initial=0)
        rest = values[values > low]
        if low < 0 and np.sum(values == low) >= 5 and len(np.unique(rest)) > 10 and rest.min() - low > np.ptp(rest):
            found.add(float(low))
    return [
        f"The value {_exactly(value)} recurs far below the others. If it means missing, add it to data.na_values."
        for value in sorted(found)
    ]


@dataclass(frozen=True)
class _TrialParse:
    """What a trial parse of the first rows has shown."""

    source: Source
    layout: Layout
    #: Text columns with too many levels to be used.
    crowded: list[str]
    incomplete: int
    #: The distinct values of a single numeric target, or as many as show that they are not few.
    target_values: set[float]


def _trial(source: Source, layout: Layout, counts: Counts, target_values: set[float]) -> Column | None:
    """Parse as a run would, up to a column that proves to be misjudged."""
    levels: dict[str, list[str]] = {}
    is_one_number = [target.kind for target in layout.targets] == ["number"]
    for batch, position in source.batches(layout):
        if misjudged := source.misjudged(batch, layout):
            return misjudged
        y = parse(source, batch, layout, levels, counts)["y"]
        if is_one_number and len(target_values) <= _FEW_VALUES:
            target_values.update(np.unique(y).tolist())
        if position[2] >= _ROWS_READ:
            break
    return None


def _survey(location: Location, keys: DataKeys, task: str | None) -> _TrialParse:
    """Parse the first rows, starting again after each column that is misjudged or has too many levels."""
    source = Source(keys, location, None, classifies=False)
    has_words = source.sample.kind(source.targets[0]) in ("text", "boolean")
    classifies = has_words if task is None else task == "classification"
    crowded: list[str] = []
    late: list[Column] = []
    while True:
        if classifies or crowded or late:
            source = Source(keys.model_copy(update={"exclude": keys.exclude + crowded}), location, None, classifies)
        layout = source.layout(late)
        counts = Counts()
        target_values: set[float] = set()
        try:
            if (misjudged := _trial(source, layout, counts, target_values)) is None:
                return _TrialParse(source, layout, crowded, counts.dropped + counts.filled, target_values)
            late.append(misjudged)
        except TooManyLevelsError as error:
            if error.column in source.targets or len(layout.columns) == 1:
                raise
            crowded.append(error.column)


def _likely_task(survey: _TrialParse) -> tuple[bool, list[str]]:
    """Return whether the target is taken for classes, and a remark if its numbers leave that in doubt."""
    values = sorted(survey.target_values)
    if not 2 <= len(values) <= _FEW_VALUES or not all(value.is_integer() for value in values):
        return survey.layout.classifies, []
    low = _exactly(values[0])
    high = _exactly(values[-1])
    if len(values) == 2:
        return True, [f"The target is {low} or {high}, so the task is classification. If not, add --task regression."]
    return False, [
        f"The target has just {len(values)} values, whole numbers from {low} to {high}, and the task is regression. "
        "If they are classes, run again with --task classification."
    ]


def _in_flags(error: InputError) -> InputError:
    message = str(error)
    for keys, flags in _AS_FLAGS.items():
        message = re.sub(keys, flags, message)
    return InputError(message)


def _globe(columns: list[Column], source: Source) -> list[str]:
    """Return the longitude and the latitude, and then any time, if the features are just those."""
    names = [column.name for kind in (LONGITUDES, LATITUDES) for column in columns if column.name.lower() in kind]
    times = [column.name for column in columns if column.kind == "date" or column.name.lower() in _TIMES][:1]
    kinds = {column.kind for column in columns}
    if len(names) != 2 or len(columns) != len(names + times) or not kinds <= {"number", "date"}:
        return []
    lon, lat = np.nan_to_num(list(source.reader.numbers(source.sample.first, dict.fromkeys(names, "number"))))
    return names + times if np.all(np.abs(lon) <= 360) and np.all(np.abs(lat) <= 90) else []


def _is_skewed(survey: _TrialParse) -> bool:
    if [target.kind for target in survey.layout.targets] != ["number"]:
        return False
    (y,) = survey.source.reader.numbers(survey.source.sample.first, {survey.source.targets[0]: "number"})
    y = y[np.isfinite(y)]
    return bool(len(y) and y.min() > 0 and np.mean((y - y.mean()) ** 3) > 1.5 * y.std() ** 3)


def _write(file: Path, fill: Callable[..., str], survey: _TrialParse, used: list[Column], regresses: bool) -> None:
    """Write the job with the kernel and the solver that suit it.

    In few dimensions, the plan of a first draft shows whether to ask for the exact solver.
    """
    location = Location.of(file)
    parts = _PLAIN
    rows = survey.source.table.row_count()
    few = len(used) <= MOST_DIMENSIONS and rows > exact_rows(len(used))
    if globe := _globe(used, survey.source):
        parts = parts | {"features": f"  features: {_quoted(globe)}\n", "kernel": _ON_GLOBE}
    elif sum(column.width for column in used) <= _LEARNED_WIDTH and rows >= _LEARNED_ROWS and not few:
        parts = parts | {"kernel": _LEARNED + _SKEWED if regresses and _is_skewed(survey) else _LEARNED}
    location.write(fill(**parts).encode())
    if not (globe or few):
        return
    kriging = _KRIGING if globe and regresses else {}
    overrides = ["tune.cv=likelihood"] if kriging else []
    with suppress(InputError):
        plan = forecast(load_jobs(file, overrides)[0]).chosen
        if plan is None:
            return
        quick = plan.exact_seconds is not None
        if quick or not plan.method.approximate:
            parts = parts | {"solver": _EXACT if quick else ""} | kriging
            location.write(fill(**parts).encode())


def write_starter(
    data: str, target: list[str], file: Path, options: dict[str, Any], force: bool, task: str | None = None
) -> list[str]:
    """Write the job, and return what the user should know about the columns. Without a ``task``, the target decides."""
    if task not in (None, *_TASKS):
        raise InputError(f"--task must be {' or '.join(_TASKS)}; got {task!r}.")
    if file.exists() and not force:
        raise InputError(f"{file} exists. Choose another name with -o, or replace it with --force.")
    location = Location.of(data)
    try:
        keys = DataKeys.checked({"train": location.url, "target": target, "missing": "mean", **options})
        survey = _survey(location, keys, task)
    except InputError as error:
        raise _in_flags(error) from error
    source = survey.source
    layout = survey.layout
    incomplete = survey.incomplete
    batch = source.sample.first
    target = source.targets
    classifies, notes = (layout.classifies, []) if task else _likely_task(survey)
    numbering = [column for column in layout.columns if numbers_rows(source.sample.of(column.name), column)]
    used = [
        column
        for column in layout.columns
        if not (counts_rows(batch, column) or has_id_name(column) and column in numbering)
    ] or layout.columns
    kept = {column.name for column in used} | set(layout.empty)
    identifiers = [name for name in source.features if name not in kept]
    exclude = [*keys.exclude, *survey.crowded, *identifiers]
    folder = file.absolute().parent
    fill = partial(
        _TEMPLATE.format,
        file=_quoted(file.name)[1:-1],
        train=_quoted(
            os.path.relpath(location.url, folder) if location.local and not os.path.isabs(data) else location.url
        ),
        target=_quoted(target[0] if len(target) == 1 else target),
        format="".join(f"  {key}: {_quoted(value)}\n" for key, value in options.items() if key != "exclude"),
        numeric=_listing([column.name for column in used if column.kind != "text"]),
        text=_listing([column.name for column in used if column.kind == "text"]),
        exclude=_quoted(exclude),
        exclude_why="  # with those that look like identifiers" if identifiers else "",
        test_fraction=_test_fraction(source.table.row_count()),
        missing="mean " if incomplete else "error",
        task="classification" if classifies else "regression        # or classification",
        output=_quoted(
            f"runs/{file.stem if file.stem != 'job' else location.name.partition('.')[0].strip('*') or 'job'}"
        ),
    )
    _write(file, fill, survey, used, regresses=not classifies)
    if identifiers:
        notes.append(f"Excluded {_listing(identifiers)}: row numbers, or text that rarely repeats.")
    if survey.crowded:
        notes.append(f"Excluded {_listing(survey.crowded)}: text with over {MOST_DISTINCT:,} levels.")
    if doubtful := [column.name for column in numbering if column in used]:
        notes.append(
            f"Kept {_listing(doubtful)}, with another whole number in each row. If that is an identifier, run again "
            "with --exclude."
        )
    notes += _sentinels(source, batch, used + layout.targets)
    if incomplete:
        notes.append(f"{incomplete:,} rows have missing values, so data.missing is mean.")
    return notes
