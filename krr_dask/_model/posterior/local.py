"""Posteriors of a cg model, whose rows are too many to factorise. Each place is conditioned on a few of them."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from krr_dask import _costs as costs
from krr_dask._data.rows import dense
from krr_dask._linalg.factor import EPSILON
from krr_dask._model.basis import KernelBasis
from krr_dask._model.made_once import MadeOnce
from krr_dask._model.model import Model
from krr_dask._model.parts import RowWeights
from krr_dask._model.posterior.base import ConditionedProcess, Parts, Posterior, squares
from krr_dask._model.trend import most_terms, term_count
from krr_dask._operators.rows import RowStore
from krr_dask._space import coreset, multipole
from krr_dask._space.conditioning import VACANT, conditioned
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.errors import ApproximationWarning

#: Training rows that each prediction is conditioned on: the most informative, or those that stand for boxes.
NEIGHBOURS, _CORESET_ROWS = 256, 128
#: The most training rows that a joint covariance is conditioned on.
_JOINT_ROWS = 8000
#: Extra noise of the size of the rounding error keeps a variance on the safe side.
_FLOOR = 8 * EPSILON


class _LocalPosterior(Posterior):
    #: The training rows that each place is conditioned on.
    COUNT: int

    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        super().__init__(model, kriging, threads)
        assert isinstance(model.basis, KernelBasis)
        self._rows = RowStore.of(model.basis.centers)
        self._weights = model.required(RowWeights).values

    @abstractmethod
    def _joint_sets(self, X: Matrix) -> Iterator[tuple[int, Array, Array]]:
        """Yield ever smaller sets of rows for all of X: how many each place chose, the sorted rows, their weights."""

    def _parts(self, X: Matrix, memory: float) -> Iterator[Parts]:
        most = min(_JOINT_ROWS, math.sqrt(memory / 8 / (4 + len(self._alphas))))
        each = self.COUNT
        index = np.arange(self._rows.count)
        weights = self._weights
        if len(index) > most:
            for each, index, weights in self._joint_sets(X):  # noqa: B007
                if len(index) <= most:
                    break
        if each < self.COUNT // 4:
            warnings.warn(
                f"So many scattered rows leave each just {each} training rows to be conditioned on, so the covariance "
                "is rough. Ask for fewer or closer rows at a time, or raise memory_limit.",
                ApproximationWarning,
                stacklevel=2,
            )
        Z = self._rows.take(index)
        return ConditionedProcess(self, Z, weights, self.terms(Z), _FLOOR).parts(X)


def _halving(count: int) -> list[int]:
    return [count >> shift for shift in range(count.bit_length())]


class NeighborPosterior(_LocalPosterior):
    """Conditions on the most informative training rows only. Leaving rows out can only raise the variance."""

    COUNT = NEIGHBOURS

    @classmethod
    def held_bytes(cls, model: Model) -> float:
        return 8.0 * NEIGHBOURS**2 * (1 + len(np.unique(model.alpha)))

    @property
    def row_seconds(self) -> float:
        entry = self._kernel.traits.entry_seconds + costs.RANKED_ENTRY
        return self._rows.count * entry + 2 * NEIGHBOURS**3 / costs.FLOPS

    def _neighbours(self, X: Matrix) -> Array:
        """Return the positions of each row's most informative training rows, the best first."""
        weights = self._weights
        scores = np.empty((X.shape[0], 0))
        index = np.empty((X.shape[0], 0), np.intp)
        for number, first in enumerate(self._rows.offsets[:-1]):
            block = self._rows.block(number)
            for rows in spans(block.shape[0], 4096):
                positions = first + np.arange(rows.start, rows.stop)
                Z = block[rows]
                # The variance that each row alone would explain.
                gain = weights[positions] / (weights[positions] * self._kernel.diagonal(Z) + self._alphas[0] + 1e-300)
                scores = np.hstack([scores, self._kernel.tile(X, Z).matrix() ** 2 * gain])
                index = np.hstack([index, np.broadcast_to(positions, (X.shape[0], len(positions)))])
                if scores.shape[1] > NEIGHBOURS:
                    best = np.argpartition(scores, -NEIGHBOURS, axis=1)[:, -NEIGHBOURS:]
                    scores, index = np.take_along_axis(scores, best, 1), np.take_along_axis(index, best, 1)
        return np.take_along_axis(index, np.argsort(-scores, axis=1), 1)

    def _joint_sets(self, X: Matrix) -> Iterator[tuple[int, Array, Array]]:
        ranked = np.vstack([self._neighbours(X[rows]) for rows in spans(X.shape[0], self.STEP)])
        for each in _halving(NEIGHBOURS):
            index = np.unique(ranked[:, :each])
            yield each, index, self._weights[index]

    def _variance(self, X: Matrix) -> Array:
        index = self._neighbours(X)
        wanted, positions = np.unique(index, return_inverse=True)
        near = self._rows.take(wanted)
        weights = self._weights[wanted]
        X = sparse.csr_matrix(X) if sparse.issparse(near) else dense(X)
        terms = self.terms(near)
        out = np.repeat(self._prior(X)[:, None], len(self._alphas), axis=1)
        for row, chosen in enumerate(positions.reshape(index.shape)):
            process = ConditionedProcess(self, near[chosen], weights[chosen], terms[chosen], _FLOOR)
            parts = process.parts(X[row : row + 1])
            out[row] += [squares(added)[0] - squares(explained)[0] for explained, added in parts]
        return out


class TreeCoresetPosterior(_LocalPosterior):
    """Conditions on the near rows, and on one row for each farther box, which carries the weight of all in it.

    So a place in a gap sees every side, the noise of many rows averages out, and the trend sees the whole map.
    """

    COUNT = _CORESET_ROWS
    STEP = 1024

    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        super().__init__(model, kriging, threads)
        assert self._kernel.traits.geometry is not None
        self._geometry = self._kernel.traits.geometry
        self._made = MadeOnce[tuple[coreset.WeightedTree, Array, Array]]()

    @staticmethod
    def serves(model: Model) -> bool:
        """Tell whether one row can stand for a far box, which needs a kernel that a tree can sum, and a small trend."""
        terms = term_count(model.settings, model.features)
        return multipole.serves(model.kernel.traits.geometry) and terms <= _CORESET_ROWS // 4

    @staticmethod
    def is_loose(model: Model) -> bool:
        """Tell whether the coreset is too small: in three columns, a Gaussian kernel draws on more near rows."""
        geometry = model.kernel.traits.geometry
        assert geometry is not None
        return len(geometry.columns) == 3 and geometry.roughness == np.inf

    @classmethod
    def held_bytes(cls, model: Model) -> float:
        return len(model.coefficients) * (260 + 16.0 * most_terms(model.settings, model.features)) + 20e6

    @property
    def row_seconds(self) -> float:
        return len(self._alphas) * _CORESET_ROWS**2 * (costs.FUSED_ENTRY + _CORESET_ROWS / costs.FLOPS)

    def _summarised(self) -> tuple[coreset.WeightedTree, Array, Array]:
        """Return the weighted tree, the training row of each of its points, and each row's place and terms."""
        active = np.flatnonzero(self._weights)
        units = self._geometry.embedded_units
        values = self._rows.mapped(lambda X: np.hstack([self._geometry.places(X), self.terms(X)]))
        weighted = coreset.summarised(values[active, : len(units)] * units, self._weights[active])
        return weighted, active[weighted.tree.order], values

    def _joint_sets(self, X: Matrix) -> Iterator[tuple[int, Array, Array]]:
        weighted, rows, _ = self._made.get(self._summarised)
        places = self._geometry.places(X) * self._geometry.embedded_units
        for each in _halving(2 * _CORESET_ROWS):
            index, weights = coreset.around_all(weighted, places, each)
            order = np.argsort(rows[index])
            yield each, rows[index[order]], weights[order]

    def _variance(self, X: Matrix) -> Array:
        weighted, rows, values = self._made.get(self._summarised)
        places = self._geometry.places(X)
        geometry = self._geometry
        index, weights = coreset.around_each(weighted, places * geometry.embedded_units, _CORESET_ROWS)
        targets = np.hstack([places, self.terms(X)])[:, None]
        given = np.concatenate([values[rows[index]], targets], axis=1).reshape(-1, values.shape[1])
        points, terms = np.split(given, [places.shape[1]], axis=1)
        index = np.arange(len(given)).reshape(len(targets), -1)
        out = np.empty((len(targets), len(self._alphas)))
        noise = np.zeros(index.shape)
        for column, alpha in enumerate(self._alphas):
            noise[:, :-1] = np.divide(alpha, weights, out=np.full(weights.shape, VACANT), where=weights > 0)
            noise[:, :-1] += _FLOOR * _CORESET_ROWS * geometry.variance
            schur = conditioned(geometry, points, index, noise, terms)[1]
            missed = schur[:, 0, 1:]
            inverse = np.linalg.pinv(-schur[:, 1:, 1:], 1e-12, hermitian=True)
            out[:, column] = schur[:, 0, 0] + np.einsum("ij,ijk,ik->i", missed, inverse, missed)
        return out
