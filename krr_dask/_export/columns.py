"""A model's inputs in a graph, and the coding that makes features of them."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from krr_dask._export.graph import Graph, Traced, value_info
from krr_dask._export.kernels import Value
from krr_dask._storage.manifest import Interface
from krr_dask._tables import dates
from krr_dask._tables.binary import MATRIX
from krr_dask._tables.coding import NO_LEVEL, Coding, Column, cycles_of
from krr_dask._tables.labels import is_by_value
from krr_dask._tables.numbers import gap_codes
from krr_dask._types import Array

ROWS = "rows"
#: What NumPy stores for a missing date.
_NOT_A_TIME = np.iinfo(np.int64).min
_DAY_SECONDS = 86400


class _Kind(Enum):
    """How a column is given: its type, and the description that the file has of it."""

    NUMBER = np.float64, "A number; NaN if it is missing."
    TIME = np.float64, "A time of day in hours, or a duration in days; NaN if it is missing."
    DATE = np.int64, "Seconds since 1970 in UTC; the least int64 if it is missing."
    TEXT = str, "A level; empty if it is missing."


def _kind(column: Column, conventions: dict[str, str]) -> _Kind:
    if column.kind != "date":
        return _Kind.TEXT if column.kind == "text" else _Kind.NUMBER
    form = conventions.get(f"date {column.name}")
    if form is not None:
        return _Kind.TIME if dates.is_clock(form) else _Kind.DATE
    # Every typed date leaves a note of its zone, except in the releases that had no such notes.
    return _Kind.DATE if f"zone {column.name}" in conventions or not is_by_value(conventions) else _Kind.TIME


@dataclass(frozen=True)
class Columns:
    """The inputs of a model. One that has no coding gets the plain one of its numbers."""

    coding: Coding

    @classmethod
    def of(cls, interface: Interface, features: int) -> "Columns":
        if interface.coding is not None:
            return cls(Coding.from_json(interface.coding))
        if interface.feature_names is not None:
            return cls(Coding([Column(name, "number") for name in interface.feature_names]))
        return cls(Coding([Column(MATRIX, "vector", features)]))

    def _kind(self, column: Column) -> _Kind:
        return _kind(column, self.coding.conventions)

    def described(self) -> list[Any]:
        """Return the graph's inputs."""
        inputs = []
        for column in self.coding.columns:
            dtype, text = self._kind(column).value
            inputs.append(value_info(column.name, dtype, [ROWS, column.width][: 1 + (column.kind == "vector")], text))
        return inputs

    def _numbers(self, graph: Graph, column: Column) -> Value:
        given: Value = Traced(graph, column.name)
        if column.empty:
            return given.astype(np.float64)[:, None] * np.nan
        if self._kind(column) is _Kind.DATE:
            given = np.where(given == np.int64(_NOT_A_TIME), np.nan, given.astype(np.float64) / _DAY_SECONDS)
        return given if column.kind == "vector" else given[:, None]

    def _levels(self, graph: Graph, column: Column) -> Value:
        given: Value = Traced(graph, column.name)[:, None]
        levels = column.levels[:-1] if column.pooled else column.levels
        if not levels:  # all are in the pool
            return (given == given).astype(np.float64)
        found = (given == np.array(levels)).astype(np.float64)
        if column.pooled:
            found = np.hstack([found, 1 - found.sum(axis=1, keepdims=True)])
        if self.coding.missing == "mean":
            return found
        return np.where(given == np.array(NO_LEVEL), np.nan, found)

    def features(self, graph: Graph) -> Value:
        """Return what ``Coding.encode`` does. A row that cannot be predicted has a NaN."""
        coding = self.coding
        parts = []
        if coding.numeric:
            numbers = np.hstack([self._numbers(graph, column) for column in coding.numeric])
            for code in gap_codes(coding.na_values):
                numbers = np.where(numbers == code, np.nan, numbers)
            gaps = np.isnan(numbers)
            if coding.means:
                numbers = np.where(gaps, np.array(coding.means), numbers)
            flags = [gaps[:, coding.flags].astype(np.float64)] if coding.flags else []
            parts = [numbers, *flags, *(cycles_of(numbers[:, feature]) for feature in coding.cycles)]
        return np.hstack([*parts, *(self._levels(graph, column) for column in coding.texts)])

    def examples(self, X: Array) -> tuple[dict[str, Array], Array]:
        """Return inputs that come close to these features, and the features that the package makes of them."""
        coding = self.coding
        inputs = {}
        numbers = X[:, : coding.numeric_width].copy()
        numbers[:, coding.flags] = np.where(
            X[:, coding.numeric_width :][:, : len(coding.flags)] > 0, np.nan, numbers[:, coding.flags]
        )
        ends = np.cumsum([column.width for column in coding.numeric])
        for column, values in zip(coding.numeric, np.hsplit(numbers, ends), strict=False):
            inputs[column.name] = values.copy() if column.kind == "vector" else values[:, 0].copy()
            if self._kind(column) is _Kind.DATE:
                seconds = np.round(values * _DAY_SECONDS)
                whole = np.nan_to_num(seconds).astype(np.int64)
                inputs[column.name] = np.where(np.isnan(seconds), _NOT_A_TIME, whole)[:, 0]
                values[:] = seconds / _DAY_SECONDS
        codes = [X[:, coding.features_of(column.name)].argmax(axis=1) for column in coding.texts]
        for column, code in zip(coding.texts, codes, strict=True):
            inputs[column.name] = np.array(column.levels, object)[code]
        return inputs, coding.encode(numbers, codes, as_dense=True)
