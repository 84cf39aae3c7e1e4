"""X once it has been checked. Its kind is settled here, and each kind knows how its rows are reached."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from krr_dask._data import named
from krr_dask._data.aligned import Convert
from krr_dask._data.arrays import dask_rows, is_lazy, sized
from krr_dask._data.rows import as_float
from krr_dask._estimators import applying
from krr_dask._estimators.applying import Prediction
from krr_dask._runtime.context import Context
from krr_dask._types import Matrix

if TYPE_CHECKING:
    from krr_dask._tables.coding import Coding


@dataclass(frozen=True)
class Features(ABC):
    """X as an array or a Dask frame, how to read the frame's partitions, and the coding that it went through."""

    is_lazy: ClassVar[bool] = True

    X: Any
    convert: Convert
    coding: "Coding | None"

    @staticmethod
    def of(X: Any, convert: Convert = named.floats, coding: "Coding | None" = None) -> "Features":
        if named.is_dask_frame(X):
            return _DaskFrame(X, convert, coding)
        if is_lazy(X):
            return _LazyArray(X, convert, coding)
        return _InMemory(X, convert, coding)

    @abstractmethod
    def predicted(self, context: Context, prediction: Prediction) -> Any:
        """Return the prediction at each row. It is lazy if X is."""

    @abstractmethod
    def row_count(self) -> int:
        """Return the number of rows, which may take a pass over a lazy X."""

    @abstractmethod
    def computed(self) -> Matrix:
        """Return all the rows in memory, as floats."""


class _InMemory(Features):
    is_lazy = False

    def predicted(self, context: Context, prediction: Prediction) -> Any:
        return applying.in_memory(context, prediction, self.X)

    def row_count(self) -> int:
        return int(self.X.shape[0])

    def computed(self) -> Matrix:
        return as_float(self.X)


class _LazyArray(Features):
    def predicted(self, context: Context, prediction: Prediction) -> Any:
        return applying.on_lazy_array(context, prediction, sized(self.X))

    def row_count(self) -> int:
        return int(sized(self.X).shape[0])

    def computed(self) -> Matrix:
        return as_float(dask_rows(self.X).compute())


class _DaskFrame(Features):
    def predicted(self, context: Context, prediction: Prediction) -> Any:
        return applying.on_dask_frame(context, prediction, self.X, self.convert)

    def row_count(self) -> int:
        return len(self.X)

    def computed(self) -> Matrix:
        return as_float(self.convert(self.X.compute()))
