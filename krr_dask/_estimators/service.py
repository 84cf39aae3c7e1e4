"""A fitted model in service: rows as mappings, and small batches with no plan, task or thread pool."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from scipy import sparse

from krr_dask._data.checks import library, nearest, require_finite
from krr_dask._data.converted import ConvertedRows
from krr_dask._data.rows import as_float
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.model import Model
from krr_dask._model.novelty import Novelty, known_ranges
from krr_dask._model.predict import FewRowsPredictor, Predictor
from krr_dask._model.ranges import Ranges
from krr_dask._runtime.context import serial_context
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

if TYPE_CHECKING:
    from krr_dask._tables.coding import Coding
    from krr_dask._tables.plain_rows import PlainCoder

#: A batch is small up to so many rows, and so much work.
_MOST_ROWS, _MOST_SECONDS = 256, 0.05
#: Up to so many cells, reading a frame's cells one by one is quicker than the general coding.
_MOST_CELLS = 4000


def as_mappings(X: Any) -> Sequence[Mapping[Any, Any]] | None:
    """Return the rows, if X is a mapping or a list of them."""
    if isinstance(X, Mapping):
        return None if sparse.issparse(X) or library(X) == "xarray" else [X]
    return X if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping) else None


def _cell(row: Any, number: int, name: str) -> Any:
    """Return a row's value under a name that it does not have as it is spelt."""
    from krr_dask._tables.names import plain_name

    if not isinstance(row, Mapping):
        raise InputError(f"Row {number} is a {type(row).__name__}, but the first is a mapping. Give mappings alone.")
    alike = [key for key in row if plain_name(str(key)) == plain_name(name)]
    if len(alike) != 1:
        advice = nearest(name, map(str, row)) if row else "It is empty."
        raise InputError(
            f"Row {number} has no key {name!r}. {advice.replace('choices', 'keys')} A missing value is None."
        )
    return row[alike[0]]


def _columns_of(rows: Sequence[Any], names: Sequence[str]) -> list[list[Any]]:
    """Return each name's cells. Other keys are passed over."""
    return [
        [
            row[name] if isinstance(row, Mapping) and name in row else _cell(row, number, name)
            for number, row in enumerate(rows)
        ]
        for name in names
    ]


class Service:
    """What a model prepares for its predictions, each part when it is first needed. Many threads may share it."""

    def __init__(self, model: Model, interface: dict[str, Any]) -> None:
        self._model = model
        self._interface = interface

    @cached_property
    def coding(self) -> "Coding | None":
        if self._interface.get("coding") is None:
            return None
        from krr_dask._tables.coding import Coding

        return Coding.from_json(self._interface["coding"])

    @cached_property
    def _plain_coder(self) -> "PlainCoder | None":
        if self.coding is None:
            return None
        from krr_dask._tables.plain_rows import PlainCoder

        return PlainCoder(self.coding)

    @cached_property
    def ranges(self) -> Ranges | None:
        """The training ranges, for a model of a raw table. Others extrapolate without a word, as scikit-learn's do."""
        return None if self.coding is None else known_ranges(serial_context(), self._model, self.coding)

    def plainly_coded(self, X: Any) -> Array | None:
        """Return the features of a few mappings or rows of a pandas frame, or None if they need the general coding."""
        coder = self._plain_coder
        if coder is None:
            return None
        rows = as_mappings(X)
        is_frame = rows is None and type(X).__name__ == "DataFrame" and library(X) == "pandas"
        if rows is not None and len(rows) * len(coder.names) <= _MOST_CELLS and self._has_names:
            return coder.features(_columns_of(rows, coder.names))
        if not (is_frame and 0 < len(X) * len(coder.names) <= _MOST_CELLS):
            return None
        labels = X.columns.tolist()
        if len(set(labels)) < len(labels) or not set(labels).issuperset(coder.names):
            return None
        return coder.features([X[name].tolist() for name in coder.names])

    @cached_property
    def _has_names(self) -> bool:
        """Whether the coding is of a table's columns, and not of a bare matrix."""
        assert self.coding is not None
        return "job" in self._interface or [column.kind for column in self.coding.columns] != ["vector"]

    def as_frame(self, rows: Sequence[Any], feature_names: Sequence[str] | None) -> Any:
        """Return mappings as a frame of the model's columns."""
        import pandas as pd

        kinds = dict.fromkeys(() if feature_names is None else feature_names, "number")
        if self.coding is not None and (kinds or self._has_names):
            kinds = {column.name: column.kind for column in self.coding.columns}
        if not kinds:
            raise InputError("This model was fitted without column names, so it takes no mappings. Pass an array.")
        columns = dict(zip(kinds, _columns_of(rows, list(kinds)), strict=True))
        for name, cells in columns.items():
            if kinds[name] != "vector" and any(map(pd.api.types.is_list_like, cells)):
                raise InputError(
                    f"A mapping is one row, but its {name!r} holds several values. Pass a list of mappings, or a "
                    "data frame."
                )
        return pd.DataFrame(columns)

    @cached_property
    def _predictor(self) -> FewRowsPredictor:
        return FewRowsPredictor(self._model, product=self._model.basis.for_few_rows(self._model.coefficients))

    @cached_property
    def _predictor_with_spread(self) -> FewRowsPredictor:
        return FewRowsPredictor(self._model, spread=self._model.part(ConformalScale), product=self._predictor.product)

    @cached_property
    def _most_rows(self) -> float:
        return min(_MOST_ROWS, _MOST_SECONDS / max(Predictor(self._model).row_seconds, 1e-12))

    def is_small(self, X: Matrix | ConvertedRows) -> bool:
        """Tell whether these features in memory are little enough work for the calling thread."""
        return not isinstance(X, ConvertedRows) and 0 < X.shape[0] <= self._most_rows

    @cached_property
    def novelty(self) -> Novelty:
        return Novelty(serial_context(), self._model, self.coding)

    def novelties(self, X: Matrix) -> Array:
        """Return the novelty of a small batch."""
        X = as_float(X)
        require_finite("X", X)
        return self.novelty(X)

    def values(self, X: Matrix, with_spread: bool) -> Array:
        """Return what a ``Predictor`` does, for a small batch."""
        X = as_float(X)
        require_finite("X", X)
        if self.ranges is not None:
            self.ranges.report(self.ranges.counted(X))
        return (self._predictor_with_spread if with_spread else self._predictor)(X)
