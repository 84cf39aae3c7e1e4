"""Conditions on a table's rows, in the form that Arrow takes them: a column, an operator and a value.

The value says how the column is read: as numbers, as dates, as booleans or as text. So a condition means the same in
every format, and for the name of a partition's folder.
"""

import datetime
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from krr_dask._tables import dates
from krr_dask._tables.cells import CellReader, is_text, is_vector, undictionaried
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import Batch
from krr_dask._tables.numbers import mask
from krr_dask._types import Array
from krr_dask.errors import InputError

#: Each operator on NumPy's arrays, and its name among Arrow's functions.
_COMPARISONS: dict[str, tuple[Callable[[Any, Any], Any], str]] = {
    "=": (operator.eq, "equal"),
    "==": (operator.eq, "equal"),
    "!=": (operator.ne, "not_equal"),
    "<": (operator.lt, "less"),
    "<=": (operator.le, "less_equal"),
    ">": (operator.gt, "greater"),
    ">=": (operator.ge, "greater_equal"),
}
_MEMBERSHIPS = ("in", "not in")
OPERATORS = (*_COMPARISONS, *_MEMBERSHIPS)
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d.*)?")
_MONTH = re.compile(r"\d{4}-(0[1-9]|1[0-2])")
_DATE_IN_ANOTHER_FORM = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4})([ T].*)?")
#: Dates are compared in whole ticks of ten microseconds, which a float holds exactly, however they were stored.
DAY_TICKS = 8.64e9


def _plain(value: Any) -> Any:
    """Return a value as JSON data, with a date as ISO text."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, int) and abs(value) > 2**53:
        raise ValueError(f"cannot compare numbers as large as {value} exactly. Quote it, to compare it as text")
    if not isinstance(value, str | int | float) or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(f"compares with numbers, dates, booleans and text; got {value!r}")
    if _kind(value) == "date" and not dates.reads_all([str(value)], dates.ISO):
        raise ValueError(f"has {value!r}, which is no date")
    if _kind(value) == "text" and _DATE_IN_ANOTHER_FORM.fullmatch(str(value)):
        raise ValueError(f"has the date {value!r}. Write it as 2024-03-01, however the file writes its dates")
    return value


def _kind(value: Any) -> str:
    if isinstance(value, str):
        return "date" if _DATE.fullmatch(value) else "text"
    return "boolean" if isinstance(value, bool) else "number"


def checked_condition(given: Any) -> list[Any]:
    """Return a condition as JSON data, or raise a ``ValueError`` that says what is wrong with it."""
    if not (isinstance(given, list) and len(given) == 3 and isinstance(given[0], str | int)):
        raise ValueError(f'must list conditions such as [dt, ">=", 2024-03-01], all of which must hold; got {given!r}')
    column, name, value = given
    if name not in OPERATORS:
        raise ValueError(f"has the operator {name!r}. Use one of {', '.join(OPERATORS)}, in quotes")
    if (name in _MEMBERSHIPS) != isinstance(value, list) or value == []:
        raise ValueError(f"needs a list of values after in and not in, and one value after the others; got {given!r}")
    if name not in _MEMBERSHIPS:
        return [str(column), name, _plain(value)]
    values = list(map(_plain, value))
    if len(set(map(_kind, values))) > 1:
        raise ValueError(f"mixes kinds of values in {values!r}. Quote them all, to compare them as text")
    return [str(column), name, values]


def comparable(reader: CellReader, batch: Batch, column: str, kind: str) -> Array:
    """Return a column of numbers, booleans or dates as floats, with NaN where it is missing."""
    cells = undictionaried(batch.columns[column])
    try:
        if is_vector(cells):
            raise InputError(f"{batch.where(0)} has a list.")
        values = reader.numbers(batch, {column: kind})[0][:, 0]
    except InputError as error:
        cause = re.split(r"\. Correct it|, which held a", str(error))[0].rstrip(".")
        if "date_format" in cause or "decimal one" in cause:
            raise
        raise InputError(
            f"A condition takes the column {column!r} for a {kind}, but {cause}. Correct that cell, or give the "
            "condition a value of the column's kind: a date as 2024-03-01, and text in quotes."
        ) from error
    return np.round(values * DAY_TICKS) if kind == "date" else values


@dataclass(frozen=True)
class Condition:
    column: str
    operator: str
    kind: str
    #: Text as labels are spelt; anything else as ``comparable`` gives it.
    values: tuple[Any, ...]

    @classmethod
    def of(cls, column: str, name: str, value: Any) -> "Condition":
        """Make a condition from what ``checked_condition`` gave."""
        values = value if isinstance(value, list) else [value]
        kind = _kind(values[0])
        if name[0] in "<>" and _MONTH.fullmatch(str(value)):
            kind = "date"
        if kind == "date":
            values = np.round(dates.parse_dates(values, dates.ISO) * DAY_TICKS).tolist()
        elif kind == "text":
            batch = Batch({column: pa.array(values)}, len(values), 0, "")
            values = CellReader(Dialect()).labels(batch, column, literal=True).fill_null("").to_pylist()
        return cls(column, name, kind, tuple(values))

    def _holds_of_text(self, reader: CellReader, batch: Batch) -> Array:
        kind = reader.kind(batch, self.column) if self.operator[0] in "<>" else None
        if kind not in (None, "text"):
            raise InputError(
                f"A condition puts the column {self.column!r} in order with the text {self.values[0]!r}, but it holds "
                f"{kind}s. Give one number without quotes and with a decimal point, or one date as 2024-03-01."
            )
        labels = reader.labels(batch, self.column, literal=True)
        if self.operator in _MEMBERSHIPS:
            return mask(pc.is_in(labels, pa.array(self.values))) == (self.operator == "in")
        return mask(pc.call_function(_COMPARISONS[self.operator][1], [labels, pa.scalar(self.values[0])]))

    def _as_stored(self, batch: Batch) -> Array:
        """Return its numbers as the column would hold them, so that 0.1 is a float32's 0.1."""
        stored = undictionaried(batch.columns[self.column]).type
        precision = stored.to_pandas_dtype() if pa.types.is_floating(stored) else np.float64
        with np.errstate(over="ignore"):
            return np.array(self.values, precision).astype(np.float64)

    def holds(self, reader: CellReader, batch: Batch) -> Array:
        """Mark the rows that meet it. As in Arrow, a missing value meets none but ``not in``."""
        if self.kind == "text":
            return self._holds_of_text(reader, batch)
        values = comparable(reader, batch, self.column, self.kind)
        bounds = self._as_stored(batch)
        if self.operator in _MEMBERSHIPS:
            return np.isin(values, bounds) == (self.operator == "in")
        return _COMPARISONS[self.operator][0](values, bounds[0]) & ~np.isnan(values)

    def may_hold(self, reader: CellReader, ends: Batch) -> bool:
        """Tell whether it can hold of a value between the two in this batch, or of a missing one."""
        if self.operator == "not in":
            return True
        if len(pc.unique(ends.columns[self.column])) == 1:
            return bool(self.holds(reader, ends).any())
        if self.kind == "text" or self.operator == "!=" or is_text(ends.columns[self.column]):
            return True  # the order of stored text is not that of what it says
        least, most = comparable(reader, ends, self.column, self.kind)
        if self.operator[0] in "<>":
            return bool(self.holds(reader, ends).any() or np.isnan(least + most))
        return not all(value < least or value > most for value in self._as_stored(ends))
