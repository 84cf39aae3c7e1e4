"""The posterior of a local model: the mixture of its cells' own, with the weights that blend their predictions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import dense
from krr_dask._model.model import Model
from krr_dask._model.parts import Part
from krr_dask._model.posterior import posterior_from
from krr_dask._model.posterior.averages import Averages
from krr_dask._model.posterior.base import (
    ConditionedProcess,
    ErrorDraws,
    JointPosterior,
    Parts,
    Posterior,
    drawn_changes,
    squares,
)
from krr_dask._model.posterior.prior import PriorDraws
from krr_dask._records import stored
from krr_dask._solvers.local.basis import StagedBasis
from krr_dask._solvers.local.partition import BLENDED_CELLS
from krr_dask._solvers.local.stage import Stage, Visit
from krr_dask._space.neighbors import Map
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix

_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class CellEvidence(Part):
    """What all of a local model's rows say, which a single cell may not show."""

    first_format = 3

    #: The mean of each target, with a class counted as zero or one; and a row's mean weight, as an array of one.
    target_means: Array = stored("mean_targets")
    row_weight: Array = stored("mean_weight")


def _stage_of(model: Model) -> Stage:
    assert isinstance(model.basis, StagedBasis)
    return model.basis.first_of_cells


class CellPosterior(Posterior, JointPosterior):
    """Factorises each cell of the first stage again when it is visited. A cell knows a trend from its own rows only."""

    STEP = 1 << 16

    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        super().__init__(model, kriging, 1)
        self._stage = _stage_of(model)

    @classmethod
    def held_bytes(cls, model: Model) -> float:
        largest = float(_stage_of(model).table.sizes.max())
        return 8 * largest * (largest * (1 + len(np.unique(model.alpha))) + 3 * _ROWS_AT_ONCE)

    @property
    def row_seconds(self) -> float:
        size = float(self._stage.table.sizes.mean())
        return BLENDED_CELLS * size * (2 * self._kernel.traits.entry_seconds + 2 * size / costs.FLOPS)

    def _conditioned(self, visit: Visit) -> ConditionedProcess:
        layout = self._stage.layout
        Z = np.ascontiguousarray(visit.records[:, layout.X])
        return ConditionedProcess(self, Z, visit.records[:, layout.w], self.terms(Z))

    def _variance(self, X: Matrix) -> Array:
        X = dense(X)
        changes = np.zeros((len(X), len(self._alphas)))
        weights = np.zeros(len(X))
        for visit in self._stage.visits(X):
            process = self._conditioned(visit)
            weights[visit.rows] += visit.weights
            for part in spans(len(visit.rows), _ROWS_AT_ONCE):
                rows = visit.rows[part]
                by_penalty = [squares(added) - squares(explained) for explained, added in process.parts(X[rows])]
                changes[rows] += visit.weights[part, None] * np.column_stack(by_penalty)
        return self._prior(X)[:, None] + changes / weights[:, None]

    def covariance(self, X: Matrix, memory: float) -> Array:
        """Add up the cells' covariances, each scaled by the roots of its weights, so that the sum is one too."""
        X = dense(X)
        matrices = np.zeros((len(self._alphas), len(X), len(X)))
        weights = np.zeros(len(X))
        for visit in self._stage.visits(X):
            rows = X[visit.rows]
            prior = self._joint_prior(rows)
            roots = np.sqrt(visit.weights)
            weights[visit.rows] += visit.weights
            for matrix, (explained, added) in zip(matrices, self._conditioned(visit).parts(rows), strict=True):
                covariance = prior - explained.T @ explained + added.T @ added
                matrix[np.ix_(visit.rows, visit.rows)] += covariance * np.outer(roots, roots)
        matrices /= np.outer(np.sqrt(weights), np.sqrt(weights))
        return np.moveaxis(matrices[self._columns], 0, -1)

    def _errors(self, penalty: int, prior: PriorDraws, X: Matrix) -> Array:
        """Blend a draw of its own from each cell, by the roots of the weights, as ``covariance`` has it."""
        X = dense(X)
        errors = np.zeros((len(X), prior.count))
        weights = np.zeros(len(X))
        for visit in self._stage.visits(X):
            rows, of_cell, process = X[visit.rows], prior.apart(visit.cell), self._conditioned(visit)
            changes = drawn_changes(process.parts, rows, penalty, of_cell, process.observed(penalty, of_cell))
            errors[visit.rows] += np.sqrt(visit.weights)[:, None] * (of_cell(rows) + changes)
            weights[visit.rows] += visit.weights
        return errors / np.sqrt(weights)[:, None]

    def error_draws(self, target: int, prior: PriorDraws) -> ErrorDraws:
        return partial(self._errors, self._columns[target], prior)

    def average_variances(self, averages: Averages, run: Map) -> Array:
        X = dense(averages.X)
        totals = np.zeros(len(X))
        for visit in self._stage.visits(X):
            totals[visit.rows] += visit.weights
        positions = np.unique(averages.groups, return_inverse=True)[1]
        variances = np.zeros((len(averages), len(self._alphas)))
        for visit in self._stage.visits(X):
            order = np.argsort(visit.rows)
            rows = visit.rows[order]
            in_cell = Averages(
                X[rows], positions[rows], averages.weights[rows] * np.sqrt(visit.weights[order] / totals[rows])
            )
            process = self._conditioned(visit)
            for groups in spans(len(in_cell), _ROWS_AT_ONCE):
                part = in_cell.part(groups)
                parts = process.parts_from(part.of(process.values, run), part.of(self.terms, run))
                changes = np.column_stack([squares(added) - squares(explained) for explained, added in parts])
                variances[np.unique(part.groups)] += part.prior_variances(self._kernel, run)[:, None] + changes
        return variances[:, self._columns]

    def _parts(self, X: Matrix, memory: float) -> Iterator[Parts]:
        raise NotImplementedError("Its covariance is a mixture, which has no such factors.")


@posterior_from.register
def _from_cells(part: CellEvidence, model: Model, kriging: bool, memory: float) -> type[Posterior]:
    return CellPosterior
