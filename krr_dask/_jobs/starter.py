"""Writing a first job for a data file, from a look at its rows."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._jobs.parsing import parse
from krr_dask._jobs.remarks import counts_rows
from krr_dask._jobs.schema import DataKeys
from krr_dask._jobs.source import Source
from krr_dask._tables.coding import Column
from krr_dask._tables.file import Batch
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
  # More spellings of a missing value, such as -999, go in a list under na_values.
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


def _sentinels(source: Source, batch: Batch, columns: list[Column]) -> list[str]:
    """A number such as -999, far below the rest of its column, often stands for a missing value."""
    numeric = {column.name: "number" for column in columns if column.kind == "number"}
    found = set()
    for values in source.reader.numbers(batch, numeric):
        low = np.nanmin(values, initial=0)
        rest = values[values > low]
        if low < 0 and np.sum(values == low) >= 5 and len(np.unique(rest)) > 10 and rest.min() - low > np.ptp(rest):
            found.add(float(low))
    return [
        f"The value {value:g} recurs far below the others. If it means missing, add it to data.na_values."
        for value in sorted(found)
    ]


def write_starter(data: str, target: list[str], file: Path, options: dict[str, Any], force: bool) -> list[str]:
    """Returns what the user should know about the columns."""
    if file.exists() and not force:
        raise InputError(f"{file} exists. Choose another name with -o, or replace it with --force.")
    location = Location.of(data)
    keys = DataKeys.checked({"train": location.url, "target": target, "missing": "mean", **options})
    source = Source(keys, location, None, classifies=False)
    batch = source.first_batch()
    target = source.table.header.matching(target, "target column")
    classifies = source.reader.kind(batch, target[0]) in ("text", "boolean")
    source = Source(keys, location, None, classifies)
    layout = source.layout([])
    used = [column for column in layout.columns if not counts_rows(batch, column)] or layout.columns
    counts, levels = {"rows": 0, "dropped": 0, "filled": 0}, dict[str, list[str]]()
    for rows, position in source.batches(replace(layout, empty=[])):
        parse(source, rows, replace(layout, empty=[]), levels, counts)
        if position[2] >= _ROWS_READ:
            break
    incomplete = counts["dropped"] + counts["filled"]
    identifiers = [name for name in source.features if name not in {column.name for column in used} | set(layout.empty)]
    exclude = [*keys.exclude, *identifiers]
    folder = file.absolute().parent
    text = _TEMPLATE.format(
        file=_quoted(file.name)[1:-1],
        train=_quoted(
            os.path.relpath(location.url, folder) if location.local and not os.path.isabs(data) else location.url
        ),
        target=_quoted(target[0] if len(target) == 1 else target),
        format="".join(f"  {key}: {_quoted(value)}\n" for key, value in options.items() if key != "exclude"),
        numeric=_listing([column.name for column in used if column.kind != "text"]),
        text=_listing([column.name for column in used if column.kind == "text"]),
        exclude=_quoted(exclude),
        exclude_why="  # with those that look like identifiers" * bool(identifiers),
        missing="mean " if incomplete else "error",
        task="classification" if classifies else "regression        # or classification",
        output=_quoted(
            f"runs/{file.stem if file.stem != 'job' else location.name.partition('.')[0].strip('*') or 'job'}"
        ),
    )
    Location.of(file).write(text.encode())
    notes = [f"Excluded {_listing(identifiers)}: row numbers, or text that rarely repeats."] * bool(identifiers)
    notes += _sentinels(source, batch, used + layout.targets)
    return notes + [f"{incomplete:,} rows have missing values, so data.missing is mean."] * bool(incomplete)
