"""Trying kernels and penalties on a few cells, before a stage is solved for all the rows."""

from dataclasses import dataclass

import numpy as np

from krr_dask._data.shuffle import mix
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.local.cell_solvers import CellSolver
from krr_dask._solvers.local.records import HELD_OUT
from krr_dask._solvers.local.scores import is_least_squares
from krr_dask._types import Array

#: Without leave-one-out, one row in this many is held out of a trial.
_ONE_IN = 4


@dataclass(frozen=True)
class Trials:
    """Some cells of input records, none of them held out."""

    context: Context
    settings: Settings
    cells: list[Array]

    def _losses(self, solver: CellSolver, records: Array) -> tuple[Array, float]:
        layout = solver.layout
        is_ridge = is_least_squares(self.settings)
        if not is_ridge:
            records = records[np.argsort(mix(np.arange(len(records)), 0))]
            records[-(len(records) // _ONE_IN) :, HELD_OUT] = 1
        left_out = solver(records).left_out
        assert left_out is not None
        f = left_out.reshape(len(records), *solver.alphas.shape)
        y = records[:, None, layout.y]
        w = records[:, layout.w] * (1 if is_ridge else records[:, HELD_OUT])
        return np.tensordot(w, (y - f) ** 2 if is_ridge else self.settings.make_loss().value(f, y), 1), w.sum()

    def scores(self, solver: CellSolver) -> Array:
        """Return the mean loss of rows that were left out, by penalty and target."""
        losses, weights = zip(
            *self.context.runner.local.map(self._losses, ((solver, cell) for cell in self.cells)), strict=True
        )
        return np.sum(losses, axis=0) / sum(weights)
