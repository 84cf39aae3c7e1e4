"""The posterior of a cg model from all its rows, in memory that is linear in them.

With A = s K s + alpha and b = s k(x), any u bounds the variance from above by k(x, x) - 2 u'b + u'A u. That is too
large by r'A^-1 r for the residual r, which is at most r'P^-1 r for a preconditioner P below A. So CG can stop as soon
as the bound is known to be close.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._linalg import cg
from krr_dask._linalg.cg import column_dots
from krr_dask._linalg.factor import EPSILON, cholesky_solve, pivoted_whitener, shifted_cholesky
from krr_dask._model.basis import KernelBasis
from krr_dask._model.made_once import MadeOnce
from krr_dask._model.model import Model
from krr_dask._model.parts import RowWeights
from krr_dask._model.posterior.base import Parts, Posterior
from krr_dask._operators.rows import RowStore
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix, Precision
from krr_dask.errors import ApproximationWarning, BudgetError

#: The share of a variance by which its bound may be too large: 3% of a deviation.
_SLACK = 0.06
_RANK, _MOST_STEPS = 1024, 2000
#: From what a solve has explained of each column, how much it may leave.
Allowed = Callable[[Array], Array]


def inverse_root(matrix: Array) -> Array:
    """Return R with ``R matrix R' = I``, on the directions that rounding leaves."""
    units = 1 / np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2 * np.outer(units, units))
    kept = values > 1e-11 * values.max(initial=0)
    return (vectors[:, kept] / np.sqrt(values[kept])).T * units


@dataclass(frozen=True)
class _System:
    """``(s K s + alpha) u = right``, with the preconditioner ``factor factor' + alpha``."""

    weighted_product: Callable[[Array], Array]
    right: Array
    alpha: float
    factor: Array
    #: The Cholesky factor of ``factor' factor + alpha``, for the Woodbury identity.
    core: Array

    def apply(self, vectors: Array, columns: Array, precision: Precision) -> Array:
        return self.weighted_product(vectors) + self.alpha * vectors

    def residual(self, solution: Array, columns: Array) -> Array:
        return self.right[:, columns] - self.apply(solution, columns, np.float64)

    def precondition(self, residuals: Array, columns: Array) -> Array:
        return (residuals - self.factor @ cholesky_solve(self.core, self.factor.T @ residuals)) / self.alpha


class CGPosterior(Posterior):
    """Solves for each row's variance by CG, with a Nyström preconditioner P of at most ``_RANK`` centres."""

    STEP = 64

    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        super().__init__(model, kriging, threads)
        assert isinstance(model.basis, KernelBasis)
        self._rows = RowStore.of(model.basis.centers)
        self._scale = np.sqrt(model.required(RowWeights).values)[:, None]
        self._made = MadeOnce[tuple[Array, list[Array], list[tuple[Array, Array]]]]()

    @classmethod
    def held_bytes(cls, model: Model) -> float:
        rows = len(model.coefficients)
        return 8.0 * (rows * (_RANK + 16 * cls.STEP) + min(rows, _RANK) ** 2 * (3 + len(np.unique(model.alpha))))

    @property
    def row_seconds(self) -> float:
        entry = self._kernel.traits.entry_seconds / self.STEP + 2 / costs.FLOPS
        return 20 * len(self._alphas) * self._rows.count**2 * entry

    def _cross(self, X: Matrix, right: Array | None = None) -> Array:
        """Return ``s k(rows, X)``, times the matrix ``right`` if there is one."""

        def of_block(block: Matrix) -> Array:
            tiles = (self._kernel.tile(block[rows], X) for rows in spans(block.shape[0], 1024))
            return np.vstack([tile.matrix() if right is None else tile.matrix() @ right for tile in tiles])

        values = self._rows.mapped(of_block)
        values *= self._scale
        return values

    def _solved(self, right: Array, alpha: float, factor: Array, core: Array, allowed: Allowed) -> tuple[Array, Array]:
        """Solve ``A u = right`` by preconditioned CG until ``r' P^-1 r`` is as small as allowed. Return u, A u."""
        system = _System(self._weighted_product, right, alpha, factor, core)
        state = cg.start(np.zeros(right.shape), right, np.linalg.norm(right, axis=0) * EPSILON, np.float64)
        every_column = np.arange(right.shape[1])
        for _ in range(_MOST_STEPS):
            excess = column_dots(state.residual, system.precondition(state.residual, every_column))
            is_loose = excess > allowed(column_dots(state.solution, right + state.residual))
            if not is_loose.any():
                break
            state = cg.step(system, state, np.flatnonzero(is_loose))
        else:
            message = (
                f"After {_MOST_STEPS:,} steps the deviations may still be too large. Raise alpha, or memory_limit."
            )
            warnings.warn(message, ApproximationWarning, stacklevel=2)
        return state.solution, right - state.residual

    def _weighted_product(self, vectors: Array) -> Array:
        """Return ``s K s vectors``."""
        scaled = self._scale * vectors
        return self._scale * self._rows.mapped(lambda X: self._model.basis.product(X, scaled))

    def _shifts(self, factor: Array) -> Array:
        """Return the penalties, raised to the rounding error if below it. A variance stays an upper bound."""
        return np.maximum(self._alphas, 8 * EPSILON * np.einsum("ij,ij", factor, factor))

    def _prepared(self) -> tuple[Array, list[Array], list[tuple[Array, Array]]]:
        """Return the preconditioner's factor and cores, and of the terms H, ``A^-1 H`` and ``(H' A^-1 H)^-1/2``."""
        active = np.flatnonzero(self._scale)
        Z = self._rows.take(np.sort(np.random.default_rng(0).choice(active, min(_RANK, len(active)), replace=False)))
        matrix = self._kernel.tile(Z, Z).matrix()
        kept, whitener = pivoted_whitener(matrix, 1e-10 * matrix.diagonal().max(), 1)
        factor = self._cross(Z[kept], whitener.T)
        terms = self._scale * self._rows.mapped(self.terms)
        gram = factor.T @ factor
        cores = []
        free = []
        for alpha in self._shifts(factor):
            cores.append(shifted_cholesky(gram, alpha, 1))
            solved = self._solved(terms, alpha, factor, cores[-1], lambda explained: 1e-6 * explained)[0]
            free.append((solved, inverse_root(terms.T @ solved)))
        return factor, cores, free

    def _parts(self, X: Matrix, memory: float) -> Iterator[Parts]:
        most = memory / (8 * 10 * self._rows.count)
        if most < X.shape[0]:
            raise BudgetError(f"The memory limit leaves room for the exact covariance of {most:,.0f} rows. Raise it.")
        factor, cores, free = self._made.get(self._prepared)
        right = self._cross(X)
        prior = self._prior(X)

        def allowed(explained: Array) -> Array:
            return _SLACK * np.maximum(prior - explained, 1e-12 * prior)

        for alpha, core, (solved, root) in zip(self._shifts(factor), cores, free, strict=True):
            u, image = self._solved(right, alpha, factor, core, allowed)
            yield inverse_root(u.T @ image) @ (u.T @ right), root @ (self.terms(X).T - solved.T @ right)
