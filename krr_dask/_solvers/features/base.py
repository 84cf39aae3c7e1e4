"""What Nyström, random features and the primal share: ridge on m features, streamed over the rows.

Coefficients are in whitened coordinates, where the penalty is the plain squared norm.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._linalg.factor import times_lower_transposed
from krr_dask._model.basis import Basis, KernelBasis, MapBasis
from krr_dask._model.model import ModelKind
from krr_dask._model.parts import FeatureGram, LinearCoefficients, Part
from krr_dask._model.posterior import MOST_COMPONENTS
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import persist, sum_blocks
from krr_dask._solvers.base import Exported, RidgeProblem, Solution, Solver
from krr_dask._solvers.method import Method, Plan, Training
from krr_dask._tiles.base import spans
from krr_dask._types import Array, State

#: About the most values that are scored at a time, since a product makes several copies of them.
_PIECE_VALUES = 1 << 18
ZERO_KERNEL = "The kernel is zero at every centre, so there is nothing to fit with. Check X and the kernel."


@dataclass(frozen=True)
class Whitening:
    """The map from basis functions to features whose inner product is the kernel: a triangle, or one number."""

    amplitude: float = 1.0
    lower: Array | None = None
    #: What was added to the diagonal of the centres' kernel matrix before it was factorised.
    shift: float = 0.0

    @property
    def gain(self) -> float:
        """About how much an error in the basis functions is magnified."""
        return 1.0 if self.lower is None else float(self.lower.diagonal().max(initial=1))

    def coefficients(self, whitened: Array) -> Array:
        """Return the basis functions' coefficients, given the whitened features'."""
        return self.amplitude * whitened if self.lower is None else (whitened.T @ self.lower).T

    def products(self, raw: Array) -> Array:
        """Return the whitened features' products with some vectors, given the basis functions'."""
        return self.amplitude * raw if self.lower is None else self.lower @ raw

    def rows(self, raw: Array) -> Array:
        """Whiten rows of the basis functions' values, in place."""
        if self.lower is not None:
            return times_lower_transposed(raw, self.lower)
        if self.amplitude != 1:
            raw *= self.amplitude
        return raw


@dataclass(frozen=True)
class WhitenedFeatures:
    """The ``size`` features that ridge is solved on: a basis, and its whitening."""

    basis: Basis
    whitening: Whitening
    size: int
    entry_seconds: float
    fast_in_float32: bool = False
    #: For Nyström: the basis of all the centres, and which of them are independent enough to be used.
    full: KernelBasis | None = None
    kept: Array | None = None
    #: The mean squared kernel value between centres.
    mean_square: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Passes:
    """How a plan has the rows read."""

    #: Whether they stay in memory between passes, and how many tasks with large results may be under way at once.
    resident: bool
    window: int
    #: Whether the solver will be asked for more than one solve.
    repeated: bool
    #: On the cg route: the rows of the sketch that each of its passes makes, and those passes.
    sketch_rows: int = 0
    sketch_rounds: int = 1
    #: On the sampled route: the least share of the rows that is drawn.
    sample_share: float = 1.0


def _with_values(block: Block, basis: Basis, coefficients: Array, intercept: Array) -> Block:
    """Return the block with ``f`` filled in. Rows without weight get the intercept, as nothing reads them."""
    f = np.tile(intercept, (len(block), 1))
    needed = np.flatnonzero(block.w > 0)
    for piece in spans(len(needed), max(64, _PIECE_VALUES // len(intercept))):
        rows = piece if len(needed) == len(block) else needed[piece]
        f[rows] += basis.product(block.X[rows], coefficients)
    return block.replace(f=f)


def _unexplained(block: Block) -> Block:
    """Return the block with the errors of ``f`` as its targets."""
    return block.replace(y=block.y - block.f)


def _represented(block: Block, basis: Basis, size: int) -> State:
    """Return the block's part of ``Phi' linear``, before whitening."""
    assert block.linear is not None
    if len(block) == 0:
        return {"sum": np.zeros((size, block.linear.shape[1]))}
    return {"sum": basis.tile(block.X).products(np.empty((size, 0)), block.linear)[1]}


class FeatureSolver(Solver):
    """A solver of ridge on a fixed set of features, which streams over the rows."""

    #: ``Phi' W Phi`` from the last solve, for the posterior.
    _gram: Array | None = None
    #: ``sum(w)`` followed by ``Phi' w``, from the same solve.
    _totals: Array

    def __init__(self, context: Context, training: Training, features: WhitenedFeatures, passes: Passes) -> None:
        with context.progress.stage("reading"):
            self.rows = persist(context, training.rows) if passes.resident else training.rows
        self.features = features
        self.size = features.size
        self.passes = passes
        self.keeps_scores = passes.resident
        self.intercept, self.offset = training.settings.fit_intercept, training.offset
        self._row_seconds = features.size * features.entry_seconds
        self._threads = context.budget.threads
        self._active_rows = training.active

    @abstractmethod
    def _solve_rows(self, context: Context, problem: RidgeProblem, pull: Array) -> Solution:
        """Solve with ``-2 pull . coefficients`` added to the objective."""

    def solve(self, context: Context, problem: RidgeProblem) -> Solution:
        if problem.start is None:
            return self._solve_rows(context, problem, np.zeros((self.size, problem.rows.targets)))
        # Solving for the change keeps the digits of a small one.
        changes = problem.replace(rows=problem.rows.map(_unexplained), start=None)
        change = self._solve_rows(context, changes, -problem.alphas * problem.start)
        return change.replace(
            coefficients=problem.start + change.coefficients,
            intercept=problem.start_intercept + change.intercept,
        )

    def solve_last(self, context: Context, name: str, problem: RidgeProblem) -> Solution:
        """Solve without a checkpoint of the answer, since the model also needs what is gathered on the way."""
        return self.solve(context.within(name), problem)

    def inner_products(self, first: Array, second: Array) -> Array:
        whitening = self.features.whitening
        if not whitening.shift:
            return first.T @ second
        return first.T @ second - whitening.shift * whitening.coefficients(first).T @ whitening.coefficients(second)

    def scored(self, context: Context, rows: Rows, image: Array, intercept: Array, keep: bool = False) -> Rows:
        coefficients = self.features.whitening.coefficients(image)
        rows = rows.map(
            partial(_with_values, basis=self.features.basis, coefficients=coefficients, intercept=intercept)
        )
        return persist(context, rows) if keep and self.passes.resident else rows

    def represent(self, context: Context, rows: Rows) -> Array:
        total = sum_blocks(context, rows, _represented, self.features.basis, self.size, row_seconds=self._row_seconds)
        return self.features.whitening.products(total["sum"])

    def export(self, context: Context, coefficients: Array, with_posterior: bool) -> Exported:
        features = self.features
        coefficients = features.whitening.coefficients(coefficients)
        parts = self._posterior_parts() if with_posterior and self.size <= MOST_COMPONENTS else ()
        if features.full is None:
            return Exported(features.basis, coefficients, parts)
        of_all_centers = np.zeros((features.full.centers.count, coefficients.shape[1]))
        of_all_centers[features.kept] = coefficients
        if features.full.kernel.traits.linear:
            centers = MapBasis(features.full.kernel).features(features.full.centers.block(0).X)
            parts = (*parts, LinearCoefficients(centers.T @ of_all_centers))
        return Exported(features.full, of_all_centers, parts)

    def _posterior_parts(self) -> tuple[Part, ...]:
        """Return what the last solve leaves for deviations and added rows."""
        if self._gram is None:
            return ()
        whitening = self.features.whitening
        sums = self._totals if self.intercept else None
        return (FeatureGram(self._gram, np.array([whitening.amplitude]), sums, self.features.kept, whitening.lower),)


class FeatureMethod(Method):
    """A method that solves ridge on a finite set of features."""

    model_kind = ModelKind.FEATURES

    @abstractmethod
    def features(self, context: Context, training: Training, count: int) -> WhitenedFeatures:
        """Draw so many features, and whiten them."""


@dataclass(frozen=True, kw_only=True)
class FeaturePlan(Plan):
    method: FeatureMethod
    components: int
    solver: type[FeatureSolver]
    passes: Passes

    def prepare(self, context: Context, training: Training) -> Solver:
        return self.solver(context, training, self.method.features(context, training, self.components), self.passes)
