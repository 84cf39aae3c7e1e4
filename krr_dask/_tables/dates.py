"""Dates and times of day as numbers: days since 1970, and hours."""

import functools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from krr_dask._types import Array

ISO = "ISO8601"
#: The end of an ISO time that has a zone.
ZONE = r"(\d:\d\d|T\d+)[\d.,]* ?(Z|[+-]\d\d(:?\d\d)?)$"
_NAMED_MONTHS = (
    *("%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%b %d, %Y", "%b %d %Y"),
    *("%d/%b/%Y", "%Y/%b/%d", "%Y-%b-%d", "%Y %b %d"),
)
_DAYS = (
    *(f"{a}{mark}{b}{mark}{year}" for year in ("%Y", "%y") for mark in "/-" for a, b in (("%d", "%m"), ("%m", "%d"))),
    *("%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m"),
    *(form.replace("%b", month) for month in ("%b", "%B") for form in _NAMED_MONTHS),
)
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%H.%M.%S")
_FORMATS = (*_DAYS, *(f"{day} {clock}" for day in _DAYS for clock in _CLOCKS), *_CLOCKS)
_SHAPE = re.compile(
    r"(1[6-9]|2[0-2])\d\d-[01]\d$|\d{1,4}[-/.]\d{1,2}[-/.]\d|\d{1,2}:\d\d|\d{1,4}[-/ ][A-Za-z]{3,9}[-/ ]\d"
    r"|[A-Za-z]{3,9} \d{1,2},? \d{4}"
)
#: A version such as 1.2.4 would pass for a time of day, but has not two digits for the minutes and the seconds.
_VERSION = re.compile(r"\d\d?\.(\d\.\d+|\d+\.\d)")
_END_OF_DAY = re.compile(r"(^|[ T])24(?=([:.]00){1,2}(\.0+)?($|[ Z+-]))")
#: pandas reads these from the machine's clock, whatever the format.
_RELATIVE = ("now", "today")


def is_clock(form: str) -> bool:
    return form in _CLOCKS


def _moments(cells: Sequence[str | None] | Array, form: str) -> pd.DatetimeIndex:
    text = np.array(cells, object)
    for word in _RELATIVE:
        text[text == word] = None
    return pd.to_datetime(text, format=form, errors="coerce", utc=True, cache=False)


def _numbers(moments: pd.DatetimeIndex, form: str) -> Array:
    if is_clock(form):
        return np.asarray((moments - moments.normalize()).total_seconds()) / 3600
    return np.asarray((moments - pd.Timestamp(0, unit="s", tz="UTC")).total_seconds()) / 86400


def parse_dates(cells: Sequence[str | None] | Array, form: str) -> Array:
    """Return NaN where a cell does not have the form. Times with a zone are taken in UTC, and 24:00 ends its day."""
    numbers = _numbers(_moments(cells, form), form)
    unread = np.flatnonzero(np.isnan(numbers)).tolist()
    day_ends = [row for row in unread if _END_OF_DAY.search(cells[row] or "")]
    if day_ends:
        day_starts = [_END_OF_DAY.sub(r"\g<1>00", cells[row] or "") for row in day_ends]
        numbers[day_ends] = _numbers(_moments(day_starts, form), form) + (24 if is_clock(form) else 1)
    return numbers


def has_format(cells: Sequence[str], form: str) -> bool:
    """Tell whether each cell is spelt just as the form would write it, so that plain numbers do not pass for dates."""
    return _moments(cells, form).strftime(form).tolist() == list(cells)


def reads_all(cells: Sequence[str], form: str) -> bool:
    return bool(np.isfinite(parse_dates(cells, form)).all())


@functools.lru_cache(maxsize=1024)
def _marks(text: str) -> str:
    """Return the punctuation of a cell or of a format. A format reads only cells with the same punctuation."""
    return re.sub(r"[%\w\s]", "", text)


def _candidates(cells: Sequence[str]) -> list[str]:
    """Return the formats that read any of a few of the cells."""
    spread = cells[:: max(1, len(cells) // 5)]
    probes = [cell for cell in spread if _SHAPE.match(cell)]
    marks = set(map(_marks, probes))
    forms = [form for form in _FORMATS if _marks(form) in marks]
    if any(re.match(r"\d{4}-", cell) for cell in probes):
        forms.insert(0, ISO)
    if any(map(_VERSION.fullmatch, cells)):
        forms = [form for form in forms if not is_clock(form)]
    return [form for form in forms if np.isfinite(parse_dates(probes, form)).any()]


def best_formats(cells: Sequence[str]) -> list[str]:
    """Return the formats that read the most of these distinct cells, if that is over half.

    Formats that give the same values count once, and a date is preferred to a time of day.
    """
    readings = {form: parse_dates(cells, form) for form in _candidates(cells)}
    counts = {form: np.isfinite(values).sum() for form, values in readings.items()}
    most = max(counts.values(), default=0)
    if 2 * most <= len(cells):
        return []
    distinct: dict[bytes, str] = {}
    for form, values in readings.items():
        if counts[form] == most:
            distinct.setdefault(values.tobytes(), form)
    forms = list(distinct.values())
    return [form for form in forms if not is_clock(form)] or forms
