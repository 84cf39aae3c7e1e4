"""Writing a first job for a data file, from a look at its rows."""

import json
import os
from dataclasses import replace
from pathlib import Path

from krr_dask._data.location import Location
from krr_dask._jobs.schema import DataKeys
from krr_dask._jobs.source import Source
from krr_dask.errors import InputError

_ROWS_READ = 1_000_000
_TEMPLATE = """\
# Run it with:  krr-dask run {file}
# Relative paths start at this file's folder.
data:
  train: {train}
  target: {target}
{format}  # Numbers and dates: {numeric}
  # One-hot coded: {text}
  exclude: {exclude}{exclude_why}
  # id: COLUMN            # not a feature; copied to the predictions
  # categorical: [COLUMN] # numbers to treat as text
  # na_values: [-999]     # more spellings of a missing value
  missing: {missing}          # error | drop | mean
  test_fraction: 0.2
  split: random           # or {{group: COLUMN}} or {{time: COLUMN}}
model:
  task: {task}
  kernel: rbf             # or matern, laplacian, linear, ...
  # With no penalty (alpha or lam) and no width (gamma or length_scale), both are tuned.
  # memory_limit: 2GB
# cluster: {{workers: 2, threads_per_worker: 1}}
output: {output}
"""


def _quoted(value: object) -> str:
    """JSON is valid YAML on one line, whatever a column is called."""
    return json.dumps(value, ensure_ascii=False).translate({0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"})


def _listing(names: list[str]) -> str:
    return ", ".join(map(_quoted, names[:12])) + (f" and {len(names) - 12:,} more" if len(names) > 12 else "") or "none"


def write_starter(data: str, target: list[str], file: Path, text_format: dict[str, object], force: bool) -> list[str]:
    """Returns what the user should know about the columns."""
    if file.exists() and not force:
        raise InputError(f"{file} exists. Choose another name with -o, or replace it with --force.")
    location = Location.of(data)
    keys = DataKeys.checked({"train": location.url, "target": target, "missing": "mean", **text_format})
    source = Source(keys, location, None, classifies=False)
    batch = source.first_batch()
    target = source.table.header.matching(target, "target column")
    classifies = source.reader.kind(batch, target[0]) in ("text", "boolean")
    source = Source(keys, location, None, classifies)
    layout = source.layout([])
    used = [column for column in layout.columns if not source.counts_rows(batch, column)] or layout.columns
    counts, levels = {"rows": 0, "dropped": 0, "filled": 0}, dict[str, list[str]]()
    for rows, position in source.batches(replace(layout, empty=[])):
        source.parse(rows, replace(layout, empty=[]), levels, counts)
        if position[2] >= _ROWS_READ:
            break
    incomplete = counts["dropped"] + counts["filled"]
    exclude = [name for name in source.features if name not in {column.name for column in used} | set(layout.empty)]
    folder = file.absolute().parent
    text = _TEMPLATE.format(
        file=_quoted(file.name)[1:-1],
        train=_quoted(
            os.path.relpath(location.url, folder) if location.local and not os.path.isabs(data) else location.url
        ),
        target=_quoted(target[0] if len(target) == 1 else target),
        format="".join(f"  {key}: {_quoted(value)}\n" for key, value in text_format.items()),
        numeric=_listing([column.name for column in used if column.kind != "text"]),
        text=_listing([column.name for column in used if column.kind == "text"]),
        exclude=_quoted(exclude),
        exclude_why="  # they look like identifiers" * bool(exclude),
        missing="mean " if incomplete else "error",
        task="classification" if classifies else "regression        # or classification",
        output=_quoted(
            f"runs/{file.stem if file.stem != 'job' else location.name.partition('.')[0].strip('*') or 'job'}"
        ),
    )
    Location.of(file).write(text.encode())
    notes = [f"Excluded {_listing(exclude)}, as identifiers."] * bool(exclude)
    return notes + [f"{incomplete:,} rows have missing values, so data.missing is mean."] * bool(incomplete)
