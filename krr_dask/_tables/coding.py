"""How a table's columns become features: numbers, what is derived from them, then each level of each text."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from krr_dask._data.rows import dense
from krr_dask._tables.cells import CellReader, note, undictionaried
from krr_dask._tables.file import Batch
from krr_dask._tables.labels import positions_by_value
from krr_dask._tables.names import Header
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: The most classes, and the most levels that a text gives features for. Past the second limit it is refused.
MOST_LEVELS, MOST_DISTINCT = 1000, 500_000
#: With more one-hot columns than this, the features are held sparse.
DENSE_LEVELS = 256
_SUCH_AS = ", such as "
#: Starts the key that counts the values in a column that was empty in training.
_IGNORED = "ignored "
#: The level of a missing text, which no real cell can have.
NO_LEVEL = ""
#: The last level of a pooled text, which takes every cell that has none of the others. Real cells are trimmed.
OTHER_LEVEL = " other"
_CYCLES = ("hour, cos", "hour, sin", "weekday", "season, cos", "season, sin")


@dataclass(frozen=True)
class Column:
    """One input column: its name, its kind, the number of values in a cell, and the levels of a text."""

    name: str
    kind: str
    width: int = 1
    levels: list[str] = field(default_factory=list)
    #: Whether a text such as "NA" is a level like any other.
    literal: bool = False
    #: Whether a numeric column had no values in training, so that later ones are not read.
    empty: bool = False

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Column":
        return cls(data["name"], data["kind"], data["width"], data["levels"], data["literal"], data.get("empty", False))

    def to_json(self) -> dict[str, Any]:
        data = {
            "name": self.name,
            "kind": self.kind,
            "width": self.width,
            "levels": list(self.levels),
            "literal": self.literal,
        }
        return data | {name: True for name in ("pooled", "empty") if getattr(self, name)}

    @property
    def pooled(self) -> bool:
        return self.levels[-1:] == [OTHER_LEVEL]


def side_by_side(matrices: list[Matrix], rows: int) -> Matrix:
    """Join matrices column-wise. The result is sparse if any of them is."""
    if any(map(sparse.issparse, matrices)):
        return sparse.hstack([sparse.csr_matrix(matrix) for matrix in matrices], format="csr")
    return matrices[0] if len(matrices) == 1 else np.hstack([np.empty((rows, 0)), *matrices])


class Gaps:
    """The rows of a batch that lack a value."""

    def __init__(self, batch: Batch, blank: Array) -> None:
        self._batch = batch
        self._blank = blank
        self.rows = np.zeros(batch.count, bool)
        self._first: tuple[int, str] | None = None

    def add(self, name: str, missing: Array) -> None:
        missing = missing & ~self._blank
        if missing.any():
            self.rows |= missing
            found = int(missing.argmax()), name
            self._first = min(self._first or found, found)

    def add_numbers(self, name: str, matrix: Matrix) -> None:
        """Record the rows that hold NaN.

        Infinity is never taken for a missing value, and neither is NaN in a sparse file.
        """
        if sparse.issparse(matrix):
            bad = matrix.tocoo().row[~np.isfinite(matrix.data)]
        elif np.isfinite(matrix).all():
            return
        else:
            bad = np.flatnonzero(np.isinf(matrix).any(axis=1))
            self.add(name, np.isnan(matrix).any(axis=1))
        if len(bad):
            what = "NaN or infinity" if sparse.issparse(matrix) else "infinity"
            raise InputError(
                f"{self._batch.where(int(bad[0]))} has {what} in column {name!r}. Correct it or remove the row."
            )

    @property
    def first(self) -> str | None:
        return self._first and f"{self._batch.where(self._first[0])}, column {self._first[1]!r}"

    def refuse(self, fix: str) -> None:
        """Raise an error that names the first missing value, if there is one, and ends with ``fix``."""
        if self._first is not None:
            row, name = self._first
            raise InputError(
                f"{self._batch.where(row)} has a missing value (empty, NA, NaN or the like) in column {name!r}. {fix}"
            )


def numeric_kinds(columns: list[Column]) -> dict[str, str]:
    """Return the kind of each column whose cells are read as numbers."""
    return {column.name: column.kind for column in columns if column.kind != "text" and not column.empty}


def read_features(reader: CellReader, batch: Batch, columns: list[Column], gaps: Gaps) -> tuple[Matrix, list[Any]]:
    """Return the numeric columns as one matrix with NaN for missing values, and the text columns."""
    kinds = numeric_kinds(columns)
    matrices = []
    numbers = dict(zip(kinds, reader.numbers(batch, kinds), strict=True))
    for column in columns:
        if column.kind == "text":
            continue
        matrix = numbers.get(column.name)
        if matrix is None or matrix.shape[1] == 0:  # it is not read, or every list in the batch is null
            matrix = np.full((batch.count, column.width), np.nan)
        if matrix.shape[1] != column.width:
            raise InputError(
                f"{batch.where(0)} has {matrix.shape[1]:,} values in {column.name!r}, where {column.width:,} are "
                "expected."
            )
        gaps.add_numbers(column.name, matrix)
        matrices.append(matrix)
    texts = {
        column.name: reader.labels(batch, column.name, column.literal) for column in columns if column.kind == "text"
    }
    for name, text in texts.items():
        gaps.add(name, text.is_null().to_numpy(zero_copy_only=False))
    return side_by_side(matrices, batch.count), [text.fill_null(NO_LEVEL) for text in texts.values()]


def add_counts(counts: Counter, more: Mapping[str, int]) -> None:
    """Add the oddities of later rows to ``counts``. A column's unseen levels are counted under its first example."""
    for key, count in more.items():
        column = key.partition(_SUCH_AS)[0]
        same_column = (earlier for earlier in counts if earlier.partition(_SUCH_AS)[0] == column)
        counts[next(same_column, key)] += count


def level_codes(text: Any, levels: list[str], conventions: Mapping[str, str] | None = None) -> Array:
    """Return each cell's position among the levels; if it has none, that of their pool, or -1.

    With a stored model's ``conventions``, a cell also finds a level that spells its value in another way.
    """
    positions = pc.index_in(text, pa.array(levels, pa.string()))
    if conventions is not None and positions.null_count:
        unmatched = positions.is_null()
        found = positions_by_value(text.filter(unmatched), levels, conventions)
        positions = pc.replace_with_mask(positions, unmatched, found)
    other = len(levels) - 1 if levels[-1:] == [OTHER_LEVEL] else -1
    return positions.fill_null(other).to_numpy()


def cycles_of(days: Array) -> Array:
    """Return the features in ``_CYCLES`` for times in days since 1970, a year that began on a Thursday.

    It is traceable.
    """
    day = 2 * np.pi * np.round(days % 1, 9)
    year = 2 * np.pi * days / 365.2425
    return np.column_stack([np.cos(day), np.sin(day), (np.floor(days) + 3) % 7, np.cos(year), np.sin(year)])


@dataclass(frozen=True)
class Coding:
    """The map from raw columns to features.

    It is stored with a model, so that prediction reads columns as the fit did.
    """

    columns: list[Column]
    missing: str = "error"
    #: The training mean of each numeric feature, if missing values are filled in.
    means: list[float] = field(default_factory=list)
    na_values: list[str] = field(default_factory=list)
    conventions: dict[str, str] = field(default_factory=dict)
    #: The numeric features that also give a flag for their gaps, and the dates that also give their cycles.
    flags: list[int] = field(default_factory=list)
    cycles: list[int] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Coding":
        columns = list(map(Column.from_json, data["columns"]))
        later = data.get("flags", []), data.get("cycles", [])
        return cls(columns, data["missing"], data["means"], data["na_values"], data["conventions"], *later)

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": [column.to_json() for column in self.columns],
            "missing": self.missing,
            "means": list(self.means),
            "na_values": list(self.na_values),
            "conventions": dict(self.conventions),
        } | {name: list(features) for name, features in (("flags", self.flags), ("cycles", self.cycles)) if features}

    @property
    def texts(self) -> list[Column]:
        return [column for column in self.columns if column.kind == "text"]

    @property
    def numeric(self) -> list[Column]:
        return [column for column in self.columns if column.kind != "text"]

    @property
    def numeric_width(self) -> int:
        return sum(column.width for column in self.numeric)

    def _number_names(self) -> list[str]:
        return [c.name if c.kind != "vector" else f"{c.name}[{i}]" for c in self.numeric for i in range(c.width)]

    def feature_names(self) -> list[str]:
        names = self._number_names()
        spelt = {NO_LEVEL: "(missing)", OTHER_LEVEL: "(other)"}
        names += [f"{names[feature]} (missing)" for feature in self.flags]
        names += [f"{names[feature]} ({cycle})" for feature in self.cycles for cycle in _CYCLES]
        return names + [f"{c.name}={spelt.get(level, level)}" for c in self.texts for level in c.levels]

    def _sources(self) -> Array:
        """Return each feature's source: the position of a number, or that of a text counted on from the numbers."""
        numbers = self.numeric_width
        sizes = [len(column.levels) for column in self.texts]
        levels = np.repeat(numbers + np.arange(len(sizes)), sizes)
        return np.concatenate([range(numbers), self.flags, np.repeat(self.cycles, len(_CYCLES)), levels]).astype(int)

    def _owners(self) -> Array:
        """Return the position of each feature's column, counting the numeric columns and then the texts."""
        widths = [column.width for column in self.numeric] + [1] * len(self.texts)
        return np.repeat(range(len(widths)), widths)[self._sources()]

    def features_of(self, name: str) -> list[int]:
        """Return the positions of the features that a column became."""
        header = Header([column.name for column in self.numeric + self.texts], "The model")
        number = header.position(name, "feature column")
        return np.flatnonzero(self._owners() == number).tolist()

    def groups(self) -> dict[str, list[int]]:
        """Return the features that each column became. If the only column is a matrix, its columns are listed apart."""
        if [column.kind for column in self.columns] == ["vector"]:
            names = self._number_names()
            owners = self._sources()
            found: dict[str, list[int]] = {name: [] for name in names}
        else:
            names = [column.name for column in self.numeric + self.texts]
            owners = self._owners()
            found = {column.name: [] for column in self.columns}
        for feature, owner in enumerate(owners.tolist()):
            found[names[owner]].append(feature)
        return found

    def features_by_input(self) -> list[int | None]:
        """Return the feature that holds each input column, or each column of a matrix. A text has None."""
        features = iter(range(self.numeric_width))
        return [
            None if column.kind == "text" else next(features)
            for column in self.columns
            for _ in range(max(column.width, 1))
        ]

    def one_hot(self) -> Array:
        """Mark the features that are levels of a text."""
        return self._sources() >= self.numeric_width

    @property
    def is_sparse(self) -> bool:
        """Whether the levels are so many that the features are held sparse."""
        return sum(len(column.levels) for column in self.texts) > DENSE_LEVELS

    @property
    def row_bytes(self) -> float:
        """The most that the features of one row take."""
        one_hot = self.one_hot()
        return 12.0 * (np.sum(~one_hot) + len(self.texts)) if self.is_sparse else 8.0 * len(one_hot)

    def encode(self, numbers: Matrix, codes: list[Array], as_dense: bool = False) -> Matrix:
        """Return the features for these numbers and level codes.

        A code of -1, for a level not seen in training, gives all zeros.
        """
        derived = [np.isnan(dense(numbers[:, self.flags])).astype(float)] if self.flags else []
        if self.means:
            if sparse.issparse(numbers):
                numbers.data = np.where(np.isnan(numbers.data), np.asarray(self.means)[numbers.indices], numbers.data)
            else:
                numbers = np.where(np.isnan(numbers), self.means, numbers)
        derived += [cycles_of(dense(numbers[:, feature : feature + 1])[:, 0]) for feature in self.cycles]
        rows = numbers.shape[0]
        blocks = [numbers, *derived]
        if self.texts and (as_dense or not (self.is_sparse or sparse.issparse(numbers))):
            return self._dense_features(side_by_side(blocks, rows), codes)
        for column, code in zip(self.texts, codes, strict=True):
            known = np.flatnonzero(code >= 0)
            blocks.append(sparse.csr_matrix((np.ones(len(known)), (known, code[known])), (rows, len(column.levels))))
        return side_by_side(blocks, rows)

    def _dense_features(self, numbers: Array, codes: list[Array]) -> Array:
        """Write the numbers and each text's levels straight into one array."""
        rows, start = numbers.shape
        features = np.zeros((rows, start + sum(len(column.levels) for column in self.texts)))
        features[:, :start] = numbers
        for column, code in zip(self.texts, codes, strict=True):
            known = np.flatnonzero(code >= 0)
            features[known, start + code[known]] = 1
            start += len(column.levels)
        return features

    def _without_other_answers(self, reader: CellReader, batch: Batch, counts: Counter) -> Batch:
        """Return the batch with a gap for each third answer in a column of yes and no. It is an unseen level."""
        columns = dict(batch.columns)
        for name in [name for name, kind in numeric_kinds(self.columns).items() if kind == "boolean"]:
            is_other = reader.other_answers(batch, name)
            if is_other.any():
                values = undictionaried(columns[name])
                example = values[int(is_other.argmax())].as_py()[:60]
                add_counts(counts, {f"{name!r}{_SUCH_AS}{example!r}": int(is_other.sum())})
                columns[name] = pc.if_else(is_other, None, values)
        return replace(batch, columns=columns)

    def apply(self, reader: CellReader, batch: Batch, blank: Array, counts: Counter) -> tuple[Matrix, Array]:
        """Return the features of the rows that can be predicted, and which rows those are.

        ``counts`` gathers the oddities.
        """
        if self.missing == "mean":
            batch = self._without_other_answers(reader, batch, counts)
        gaps = Gaps(batch, blank)
        numbers, texts = read_features(reader, batch, self.columns, gaps)
        if self.missing == "error":
            gaps.refuse("Fill it in, or fit with data.missing set to drop or mean.")
        usable = ~blank & ~batch.damaged & ~(gaps.rows & (self.missing == "drop"))
        counts["incomplete"] += int(gaps.rows.sum())
        for column in self.columns:
            if column.empty and reader.kind(batch, column.name):
                counts[_IGNORED + column.name] += 1
        codes = [
            level_codes(text, column.levels, self.conventions) for text, column in zip(texts, self.texts, strict=True)
        ]
        for text, column, code in zip(texts, self.texts, codes, strict=True):
            unseen = (code < 0) & usable
            if unseen.any():
                example = text[int(unseen.argmax())].as_py()[:60]
                add_counts(counts, {f"{column.name!r}{_SUCH_AS}{example!r}": int(unseen.sum())})
        return self.encode(numbers[usable], [code[usable] for code in codes]), usable

    def report(self, counts: Counter) -> None:
        """Warn of the oddities that ``apply`` has counted."""
        for key, count in counts.items():
            if key.startswith(_IGNORED):
                note(f"The column {key.removeprefix(_IGNORED)!r} was empty in training, so its values are not used.")
            elif key != "incomplete":
                note(
                    f"{count:,} rows have a level not seen in training in column {key}. They count as none of "
                    "the known levels."
                )
            elif count:
                treatment = "have no prediction" if self.missing == "drop" else "were filled in with training means"
                note(f"{count:,} rows with missing values {treatment}.")
