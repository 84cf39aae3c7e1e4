"""The posterior of a local model: the mixture of its cells' own, with the weights that blend their predictions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import dense
from krr_dask._model.model import Model
from krr_dask._model.parts import Part
from krr_dask._model.posterior import posterior_from
from krr_dask._model.posterior.base import ConditionedProcess, Parts, Posterior, squares
from krr_dask._records import stored
from krr_dask._solvers.local.basis import StagedBasis
from krr_dask._solvers.local.partition import BLENDED_CELLS
from krr_dask._solvers.local.stage import Stage, Visit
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


class CellPosterior(Posterior):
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

    def _parts(self, X: Matrix, memory: float) -> Iterator[Parts]:
        raise NotImplementedError("Its covariance is a mixture, which has no such factors.")


@posterior_from.register
def _from_cells(part: CellEvidence, model: Model, kriging: bool, memory: float) -> type[Posterior]:
    return CellPosterior
