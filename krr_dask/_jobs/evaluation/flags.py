"""A window's conditions and span, as they are written on the command line."""

import re
from typing import Any

from krr_dask._jobs.config import document
from krr_dask.errors import InputError

_CONDITION = re.compile(r"\s*(.+?)(\s*(?:<=|>=|==|!=|<|>|=)|\s+not in\b|\s+in\b(?=\s*\[))\s*(.+)")


def condition_from(text: str) -> list[Any]:
    """Return a job's form of a condition such as ``dt >= 2024-03-01``."""
    found = _CONDITION.fullmatch(text)
    if found is None:
        raise InputError(
            f'--filter takes a condition such as "dt >= 2024-03-01" or "country in [de, fr]"; got {text!r}.'
        )
    if re.search(r"\s(and|or|&+|\|+)\s.*([<>=]|\sin\s)", found[3]):
        raise InputError(f"--filter takes one condition; got {text!r}. Repeat the flag for several that must all hold.")
    return [found[1], found[2].strip(), document.parse(found[3], "--filter")[0]]


def span_from(text: str) -> dict[str, Any]:
    """Return a job's form of a span such as ``dt=7d``."""
    column, _, span = text.rpartition("=")
    if not column:
        raise InputError(f"--last takes a column and a span, such as dt=7d; got {text!r}.")
    return {column.strip(): document.parse(span, "--last")[0]}
