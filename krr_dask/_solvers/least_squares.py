"""The weighted least-squares fit of the unpenalised terms, by a QR factorisation that streams over the rows."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._linalg.span import Span
from krr_dask._model.trend import Trend, unpenalised
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import reduce_blocks
from krr_dask._types import Array, Matrix, State


def _merged_triangles(first: State, second: State) -> State:
    triangle = np.linalg.qr(np.vstack([first["triangle"], second["triangle"]]), mode="r")
    return {"triangle": triangle, "weight": first["weight"] + second["weight"]}


def _triangle(blocks: Iterable[Block], trend: Trend | None, intercept: bool, offset: Array) -> State:
    """Return the R of ``sqrt(w) [1, H, y]``, whose columns have the same inner products as those."""
    total: State | None = None
    for block in blocks:
        columns = np.sqrt(block.w)[:, None] * np.hstack([unpenalised(trend, intercept, block.X), block.y - offset])
        part = {"triangle": columns, "weight": block.w.sum()}
        total = _merged_triangles(total or {"triangle": columns[:0], "weight": 0.0}, part)
    assert total is not None
    return total


@dataclass(frozen=True)
class LeastSquares:
    """Coefficients of the terms ``[1, H]``: those of each target's fit, and those of terms that are orthonormal."""

    trend: Trend | None
    intercept: bool
    fitted: Array
    orthonormal: Array
    #: The rows' total weight.
    weight: float

    @classmethod
    def of(cls, context: Context, rows: Rows, trend: Trend | None, intercept: bool, offset: Array) -> "LeastSquares":
        """Fit the rows' targets. Sums are taken from the ``offset``, which must be zero without an intercept."""
        total = reduce_blocks(context, rows, _triangle, trend, intercept, offset, merge=_merged_triangles)
        terms, targets = np.split(total["triangle"], [-rows.targets], axis=1)
        span = Span.of(terms)
        fitted = span.coefficients(targets)
        fitted[:1] += offset
        return cls(trend, intercept, fitted, span.mixer, total["weight"])

    def parts(self, X: Matrix, y: Array) -> tuple[Array, Array]:
        """Return the orthonormal terms at some rows, and what the fit leaves of their targets."""
        terms = unpenalised(self.trend, self.intercept, X)
        return terms @ self.orthonormal, y - terms @ self.fitted
