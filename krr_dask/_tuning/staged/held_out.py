"""The rows that no stage has seen when it is judged, with the stages' sum at them."""

from dataclasses import dataclass, replace

import numpy as np

from krr_dask._data.rows import Block, dense
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once
from krr_dask._solvers.local.cell_solvers import CellSolver
from krr_dask._solvers.local.stage import Stage
from krr_dask._tiles.base import spans
from krr_dask._types import Array

_TASK_ROWS = 1024


@dataclass(frozen=True)
class _Values(Record):
    values: Array = stored("values")


def _predicted(stage: Stage, X: Array) -> Array:
    return stage.predict(X)


def _shares_of_variance(rows: Block, classifies: bool) -> Array:
    """Return the factor on each target's squared error. A rare class counts for less, as it does in the loss."""
    variances = np.average(rows.y**2, axis=0, weights=rows.w)
    units = np.full(len(variances), variances.mean()) if classifies else variances
    return np.divide(1, units * len(units), out=np.zeros(len(units)), where=units > 0)


@dataclass(frozen=True)
class HeldOut:
    #: Their targets and weights are those that the next stage would fit.
    rows: Block
    values: Array
    #: Makes the targets' squared errors one number, which is one before the first stage.
    factors: Array

    @classmethod
    def of(cls, rows: Block, classifies: bool) -> "HeldOut":
        return cls(rows, np.zeros(rows.y.shape), _shares_of_variance(rows, classifies))

    def errors(self, values: Array | float = 0.0) -> Array:
        """Return each target's mean squared error, with these values of one more stage."""
        return np.average((self.rows.y - values) ** 2, axis=0, weights=self.rows.w)

    def total(self, errors: Array) -> float:
        return float(errors @ self.factors)

    def shrinkage(self, values: Array) -> Array:
        """Return for every target the one weight, between zero and one, that best suits a stage of these values."""
        weighted = self.rows.w[:, None] * self.factors * values
        weight = np.vdot(weighted, self.rows.y) / (np.vdot(weighted, values) or 1)
        return np.full(len(self.factors), np.clip(weight, 0, 1))

    def is_clearly_better(self, values: Array) -> bool:
        """Tell whether these values lower the squared error by twice the standard error of that gain."""
        gains = self.rows.w * ((self.rows.y**2 - (self.rows.y - values) ** 2) @ self.factors)
        return bool(gains.sum() > 2 * np.linalg.norm(gains - gains.mean()))

    def after(self, solver: CellSolver, values: Array) -> "HeldOut":
        """Return the rows after a stage of this solver, whose weighted values these are."""
        y, w = solver.unexplained(self.rows.y, self.rows.w, values)
        return replace(self, rows=self.rows.replace(y=y, w=w), values=self.values + values)

    def predicted(self, context: Context, stage: Stage) -> Array:
        """Return a stage's predictions of the rows."""

        def in_tasks(inner: Context) -> _Values:
            X = dense(self.rows.X)
            order = np.arange(len(X))
            if len(stage.partition) > 1:  # the rows of a region go to one task, which then visits few cells
                regions = stage.partition.regions
                order = np.argsort(regions.assigned(regions.centred(stage.kernel.places(X)), order), kind="stable")
            shared = inner.runner.share(stage)
            tasks = ((shared, X[order[rows]]) for rows in spans(len(X), _TASK_ROWS))
            values = np.empty(self.values.shape)
            values[order] = np.vstack(inner.runner.map(_predicted, tasks))
            return _Values(values)

        with context.progress.stage("validation"):
            return once(context, "held-out", _Values, in_tasks).values
