"""Coding a few rows whose cells are plain Python values, in microseconds.

Whatever would need a guess or a warning of its own is left to the general coding, which gives the same features.
"""

import datetime
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from krr_dask._tables import dates
from krr_dask._tables.coding import NO_LEVEL, OTHER_LEVEL, Coding, Column
from krr_dask._tables.numbers import gap_codes
from krr_dask._types import Array

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?")
_EPOCH = datetime.datetime(1970, 1, 1)
_ZONED_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)
_DAY = datetime.timedelta(days=1)
_MOST_FEATURES = 4096


class _NotPlainError(Exception):
    """A cell needs the general coding."""


def _number(cell: Any) -> float:
    if cell is None:
        return math.nan
    if not isinstance(cell, _NUMBERS) or isinstance(cell, np.timedelta64) or math.isinf(cell):
        raise _NotPlainError
    return float(cell)


class _Days:
    """Reads a moment as days since 1970, if it is written as the training column's were."""

    def __init__(self, name: str, conventions: Mapping[str, str]) -> None:
        self._reads_text = conventions.get(f"date {name}", dates.ISO) == dates.ISO
        self._zones = conventions.get(f"zone {name}", "some")

    def __call__(self, cell: Any) -> float:
        if isinstance(cell, str) and self._reads_text and _ISO.fullmatch(cell):
            cell = datetime.datetime.fromisoformat(cell)
        elif type(cell) is datetime.date:
            cell = datetime.datetime.combine(cell, datetime.time())
        if cell is None or (isinstance(cell, datetime.datetime) and cell != cell):  # pandas' NaT
            return math.nan
        if not isinstance(cell, datetime.datetime) or getattr(cell, "nanosecond", None):
            raise _NotPlainError
        if self._zones == ("all" if cell.tzinfo is None else "none"):
            raise _NotPlainError
        # pandas' own subtraction is ten times slower.
        return datetime.datetime.__sub__(cell, _EPOCH if cell.tzinfo is None else _ZONED_EPOCH) / _DAY


class _Level:
    """Finds a cell among a text's levels, if it is spelt just as one of them."""

    def __init__(self, column: Column) -> None:
        self._codes = {level: code for code, level in enumerate(column.levels) if level not in (NO_LEVEL, OTHER_LEVEL)}

    def __call__(self, cell: Any) -> int:
        if isinstance(cell, bool | np.bool_):
            cell = str(cell).lower()
        elif isinstance(cell, int | np.integer):
            cell = str(cell)
        if not isinstance(cell, str) or cell not in self._codes:
            raise _NotPlainError
        return self._codes[cell]


def _unread(cell: Any) -> float:
    raise _NotPlainError


class PlainCoder:
    """A coding for rows that come as columns of cells."""

    def __init__(self, coding: Coding) -> None:
        self._coding = coding
        self.names = [column.name for column in coding.numeric + coding.texts]
        self._readers = [self._reader(column) for column in coding.numeric]
        self._levels = [_Level(column) for column in coding.texts]
        self._gap_codes = gap_codes(coding.na_values) if coding.na_values else None
        self._serves = len(coding.one_hot()) <= _MOST_FEATURES

    def _reader(self, column: Column) -> Callable[[Any], float]:
        if column.kind == "vector":
            return _unread
        if column.empty:
            return lambda cell: math.nan if math.isnan(_number(cell)) else _unread(cell)
        return _Days(column.name, self._coding.conventions) if column.kind == "date" else _number

    def features(self, columns: Sequence[Sequence[Any]]) -> Array | None:
        """Return the features of these cells of the columns in ``names``, or None if they need the general coding."""
        if not self._serves:
            return None
        coding = self._coding
        texts = columns[len(self._readers) :]
        try:
            read = [list(map(reader, cells)) for reader, cells in zip(self._readers, columns, strict=False)]
            codes = [np.array(list(map(level, cells))) for level, cells in zip(self._levels, texts, strict=True)]
        except (_NotPlainError, ValueError, OverflowError):  # such as a date of the thirteenth month
            return None
        numbers = np.array(read, float).reshape(len(read), len(columns[0])).T
        if self._gap_codes is not None:
            numbers[np.isin(numbers, self._gap_codes)] = np.nan
        gaps = np.isnan(numbers)
        if gaps.any():
            if coding.missing != "mean":
                return None
            coding.report(Counter(incomplete=int(gaps.any(axis=1).sum())))
        return coding.encode(numbers, codes, as_dense=True)
