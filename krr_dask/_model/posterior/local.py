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
from krr_dask._model.basis import KernelBasis, TreeBasis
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

#: A weighted tree of training rows, and for each of its points the row, and that row's place and terms.
_Summary = tuple[coreset.WeightedTree, Array, Array]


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
        self._made = MadeOnce[_Summary]()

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
    def _held_rows(cls, model: Model) -> int:
        return len(model.coefficients)

    @classmethod
    def held_bytes(cls, model: Model) -> float:
        return cls._held_rows(model) * (260 + 16.0 * most_terms(model.settings, model.features)) + 20e6

    @classmethod
    def in_slabs(cls, model: Model) -> type[Posterior]:
        basis = model.basis
        return SlabCoresetPosterior if isinstance(basis, TreeBasis) and basis.slab_rows < basis.centers.count else cls

    @property
    def row_seconds(self) -> float:
        return len(self._alphas) * _CORESET_ROWS**2 * (costs.FUSED_ENTRY + _CORESET_ROWS / costs.FLOPS)

    def _places_and_terms(self, X: Matrix) -> Array:
        return np.hstack([self._geometry.places(X), self.terms(X)])

    def _summarised(self, rows: Array, values: Array, weights: Array) -> _Summary:
        """Return the summary of those of some rows that have weight, given their places and terms."""
        active = np.flatnonzero(weights)
        units = self._geometry.embedded_units
        weighted = coreset.summarised(values[active, : len(units)] * units, weights[active])
        kept = active[weighted.tree.order]
        return weighted, rows[kept], values[kept]

    def _summary(self, places: Array) -> _Summary:
        """Return a summary that serves these places, which are in the kernel's units."""

        def whole() -> _Summary:
            values = self._rows.mapped(self._places_and_terms)
            return self._summarised(np.arange(len(values)), values, self._weights)

        return self._made.get(whole)

    def _joint_sets(self, X: Matrix) -> Iterator[tuple[int, Array, Array]]:
        places = self._geometry.places(X) * self._geometry.embedded_units
        weighted, rows, _ = self._summary(places)
        for each in _halving(2 * _CORESET_ROWS):
            index, weights = coreset.around_all(weighted, places, each)
            order = np.argsort(rows[index])
            yield each, rows[index[order]], weights[order]

    def _variance(self, X: Matrix) -> Array:
        return self._variance_by(self._summary(self._geometry.places(X) * self._geometry.embedded_units), X)

    def _variance_by(self, summary: _Summary, X: Matrix) -> Array:
        weighted, _, values = summary
        places = self._geometry.places(X)
        geometry = self._geometry
        index, weights = coreset.around_each(weighted, places * geometry.embedded_units, _CORESET_ROWS)
        targets = np.hstack([places, self.terms(X)])[:, None]
        given = np.concatenate([values[index], targets], axis=1).reshape(-1, values.shape[1])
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


class SlabCoresetPosterior(TreeCoresetPosterior):
    """The same for rows whose tree does not fit in memory. A pass over them keeps only what some places need.

    Each slab joins the coreset of the earlier ones, and the coreset of both is taken again (merge and reduce).
    """

    #: Every call passes over the rows, so it takes as many places together as its coreset has room for.
    STEP = 1 << 30

    @classmethod
    def _held_rows(cls, model: Model) -> int:
        assert isinstance(model.basis, TreeBasis)
        return model.basis.slab_rows

    @property
    def row_seconds(self) -> float:
        slabs = self._rows.count / self._held_rows(self._model)
        return 2 * slabs * super().row_seconds

    def _reduced(self, places: Array, most: float) -> _Summary | None:
        """Return a summary that is as fine near the places as the whole would be, or None if it exceeds ``most``."""
        rows, weights = np.zeros(0, np.intp), np.zeros(0)
        values = self._places_and_terms(self._rows.run(slice(0, 1)))[:0]
        for slab in spans(self._rows.count, self._held_rows(self._model) // 2):
            if not self._weights[slab].any():
                continue
            weighted, rows, values = self._summarised(
                np.append(rows, np.arange(slab.start, slab.stop)),
                np.vstack([values, self._places_and_terms(self._rows.run(slab))]),
                np.append(weights, self._weights[slab]),
            )
            kept, weights = coreset.around_all(weighted, places, 2 * _CORESET_ROWS)
            rows, values = rows[kept], values[kept]
            del weighted
            if len(rows) > most:
                return None
        return self._summarised(rows, values, weights)

    def _summary(self, places: Array) -> _Summary:
        summary = self._reduced(places, np.inf)
        assert summary is not None
        return summary

    def _variance(self, X: Matrix) -> Array:
        places = self._geometry.places(X) * self._geometry.embedded_units
        summary = self._reduced(places, self._held_rows(self._model) // 2 if len(places) > 1 else np.inf)
        if summary is not None:
            parts = spans(X.shape[0], TreeCoresetPosterior.STEP)
            return np.vstack([self._variance_by(summary, X[rows]) for rows in parts])
        out = np.empty((X.shape[0], len(self._alphas)))
        for half in np.array_split(np.argsort(places[:, np.ptp(places, axis=0).argmax()]), 2):
            out[half] = self._variance(X[half])
        return out
