"""A stage's predictions for a few rows, one after another, which saves grouping them by cell."""

from collections.abc import Callable
from functools import cache

import numpy as np

from krr_dask._solvers.local.stage import Stage
from krr_dask._tiles.warped_sums import WarpedSums
from krr_dask._tiles.warps import Warp
from krr_dask._types import Array
from krr_dask.kernels._bound import BoundKernel
from krr_dask.kernels._centers import FixedCenters
from krr_dask.kernels._distance import Radial

#: With more rows than this for each cell, visiting each cell once is quicker.
_ROWS_PER_CELL = 0.25


def _as_warped_sums(kernel: BoundKernel, features: int) -> WarpedSums | None:
    """Return the kernel in compiled form, if it is a sum of kernels of distance on warped features."""
    terms = kernel.traits.place_terms
    warps, units = [], []
    for leaf in kernel.leaves():
        warp = leaf.transforms[0] if len(leaf.transforms) == 1 else None
        if terms is None or not (isinstance(warp, Warp) and warp.width == features and isinstance(leaf.kernel, Radial)):
            return None
        warps.append(warp)
        units.append(np.sqrt(leaf.weight) * leaf.kernel.units)
    return WarpedSums(terms, warps, units) if terms else None


class _RowByRow:
    def __init__(self, stage: Stage, sums: WarpedSums) -> None:
        self._stage = stage
        self._sums = sums
        self._most_rows = max(2, _ROWS_PER_CELL * len(stage.partition))
        self._prior = np.array(stage.kernel.traits.variance)
        self._first_coefficient = stage.coefficient_columns.start
        self._records = cache(self._read) if stage.table.in_memory else self._read

    def _read(self, cell: int) -> Array:
        return np.require(next(self._stage.table.cells([cell])), requirements=["C", "W"])

    def _at(self, row: Array) -> Array:
        stage = self._stage
        place = self._sums.place(row)
        cells, shares = stage.partition.shares_at(place[0])
        values = np.empty((len(cells), stage.intercepts.shape[1]))
        nearest = [
            self._sums.in_cell(place, self._records(cell), self._first_coefficient, out)
            for cell, out in zip(cells.tolist(), values, strict=True)
        ]
        weights = stage.cell_weights(shares, self._prior, np.array(nearest))
        return weights @ (values + stage.intercepts[cells]) / weights.sum()

    def __call__(self, X: Array) -> Array:
        return self._stage.predict(X) if len(X) > self._most_rows else np.array([self._at(row) for row in X])


def for_few_rows(stage: Stage) -> Callable[[Array], Array]:
    """Return the stage's ``predict``, in its quickest form for a few rows."""
    if len(stage.partition) == 1:
        (records,) = stage.table.cells([0])
        centers = FixedCenters(stage.kernel, np.ascontiguousarray(records[:, stage.layout.X]))
        coefficients = np.ascontiguousarray(records[:, stage.coefficient_columns])
        return lambda X: centers.matrix(X) @ coefficients + stage.intercepts
    sums = _as_warped_sums(stage.kernel, stage.layout.features)
    return stage.predict if sums is None else _RowByRow(stage, sums)
