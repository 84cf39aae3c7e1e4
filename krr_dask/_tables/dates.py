"""Dates and times of day as numbers: days since 1970, and hours."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from krr_dask._types import Array

ISO = "ISO8601"
_DAYS = (
    *(f"{a}{mark}{b}{mark}{year}" for year in ("%Y", "%y") for mark in "/-" for a, b in (("%d", "%m"), ("%m", "%d"))),
    *("%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m"),
    *(
        form.replace("%b", month)
        for month in ("%b", "%B")
        for form in ("%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%b %d, %Y", "%b %d %Y")
    ),
)
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%H.%M.%S")
_FORMATS = (ISO, *_DAYS, *(f"{day} {clock}" for day in _DAYS for clock in _CLOCKS), *_CLOCKS)
_SHAPE = re.compile(
    r"(19|20)\d\d-[01]\d$|\d{1,4}[-/.]\d{1,2}[-/.]\d|\d{1,2}:\d\d|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d|[A-Za-z]{3,9} "
    r"\d{1,2},? \d{4}"
)


def looks_dated(cell: str) -> bool:
    return bool(_SHAPE.match(cell))


def is_clock(form: str) -> bool:
    return form in _CLOCKS


def parse_dates(cells: Sequence[str | None] | Array, form: str) -> Array:
    """NaN where a cell does not have the form. Times with a zone are taken in UTC."""
    parsed = pd.to_datetime(pd.Series(cells, dtype=object), format=form, errors="coerce", utc=True)
    if is_clock(form):
        return ((parsed - parsed.dt.normalize()).dt.total_seconds() / 3600).to_numpy(float)
    return ((parsed - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds() / 86400).to_numpy(float)


def has_format(cells: Sequence[str], form: str) -> bool:
    """Whether every cell is spelled just as the form would write it, so that plain numbers do not pass for dates."""
    written = pd.to_datetime(pd.Series(cells, dtype=object), format=form, errors="coerce", utc=True).dt.strftime(form)
    return written.tolist() == list(cells)


def best_formats(cells: Sequence[str]) -> list[str]:
    """The formats that read the most of these distinct cells, if that is over half; those that agree count once."""
    probes = [cell for cell in cells[:: max(1, len(cells) // 5)] if looks_dated(cell)]
    forms = [form for form in _FORMATS if probes and np.isfinite(parse_dates(probes, form)).any()]
    if not any(re.match(r"\d{4}-", cell) for cell in probes):
        forms = [form for form in forms if form != ISO]
    readings = {form: parse_dates(cells, form) for form in forms}
    most = max((np.isfinite(values).sum() for values in readings.values()), default=0)
    best = {
        values.tobytes(): form
        for form, values in reversed(readings.items())
        if 2 * np.isfinite(values).sum() == 2 * most > len(cells)
    }
    found = list(best.values())[::-1]
    return [form for form in found if not is_clock(form)] or found
