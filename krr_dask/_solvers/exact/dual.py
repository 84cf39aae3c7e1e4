"""What the dense and CG solvers share: the dual problem on the rows that have weight.

With s = sqrt(w) and c = linear / alpha + s u, ridge is ``(s K s + alpha) u + s H b = s (y - K linear / alpha)``.
H holds the unpenalised terms, if any: the constant and a trend's. Their coefficients b go with the constraint
``H' c = 0``. Rows of zero weight drop out.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._linalg.span import Span
from krr_dask._model.basis import CENTERS, BandedBasis, Basis, KernelBasis, MapBasis
from krr_dask._model.model import Model
from krr_dask._model.parts import LinearCoefficients, Part, RowWeights
from krr_dask._model.trend import warn_of_dependent_terms
from krr_dask._operators.base import OperatorPlan
from krr_dask._operators.rows import collect
from krr_dask._plan.shape import Shape
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import Exported, RidgeProblem, Solution, Solver, per_column, relative
from krr_dask._solvers.exact import smo
from krr_dask._solvers.exact.growth import ExactGrowth, RowTargets
from krr_dask._solvers.growth import Growth
from krr_dask._solvers.method import Method, Plan, StoredBasis, Training
from krr_dask._types import Array
from krr_dask.losses import Hinge

EXACT_SETTINGS = ("tiles", "tile_dir", "block_size")


def task_bytes(shape: Shape, operator: OperatorPlan, resident: bool) -> float:
    """Return a task's memory: two blocks, each read, selected and centred; their vectors; and pieces of the tile."""
    rows = operator.block_rows
    blocks = rows * ((4 if resident else 5) * shape.row_bytes + 8 * 6 * shape.columns)
    return max(shape.reading_bytes, blocks + 3 * 8 * min(rows**2, 1 << 20)) + operator.task_bytes


class ExactMethod(Method):
    """A method with a coefficient for each training row."""

    fits_trend = True
    parts = (RowWeights, RowTargets)
    basis_keys = frozenset({BandedBasis.WEIGHTS_KEY})
    tables = (CENTERS,)
    streams_tables = True

    def growth(self, model: Model) -> Growth:
        return ExactGrowth(model)

    def load_basis(self, stored: StoredBasis) -> Basis:
        if CENTERS not in stored.tables:  # the kernel is precomputed
            return MapBasis()
        centers = stored.tables[CENTERS]
        if BandedBasis.WEIGHTS_KEY in stored.arrays:
            terms = BandedBasis.terms_of(stored.settings, stored.space)
            return BandedBasis(stored.kernel, centers, terms, stored.arrays[BandedBasis.WEIGHTS_KEY])
        return KernelBasis.checked_as(stored.kernel, centers, stored.facts.tree_check)


@dataclass(frozen=True, kw_only=True)
class ExactPlan(Plan):
    operator: OperatorPlan
    #: Whether blocks of rows stay in memory between passes.
    resident: bool = True

    @property
    def tiles(self) -> str:
        return self.operator.kind.name

    @property
    def chose_to_store(self) -> bool:
        settings = self.request.settings
        return self.operator.disk > 0 and settings.tiles == "auto" and settings.tile_dir is None


@dataclass(frozen=True)
class Dual:
    """The system ``(s K s + shifts) u + s H b = right``, with the constraint ``free.basis' u = total``."""

    #: Which rows have weight, and s at those rows.
    active: Array
    scale: Array
    right: Array
    shifts: Array
    #: The span of s H.
    free: Span
    total: Array
    start: Array | None
    #: The norm that residuals are relative to.
    reference: Array

    def norms(self, remainder: Array) -> Array:
        """Return the norm of each column's residual: what the unpenalised terms leave of its remainder."""
        return np.linalg.norm(self.free.without(remainder), axis=0)

    def feasible(self, u: Array) -> Array:
        """Return the nearest vectors that meet the constraint."""
        return u + self.free.basis @ (self.total - self.free.basis.T @ u)


@dataclass(frozen=True)
class DualAnswer:
    u: Array
    #: ``right - (s K s + shifts) u``, freshly computed; its part along s H belongs to the unpenalised terms.
    remainder: Array
    converged: Array
    steps: int = 1
    history: Array | None = None
    rank: int = 0
    least_squares: bool = False
    #: What the remainder's norm may be off by, where its sums were not direct.
    error_bound: Array | float = 0.0


class ExactSolver(Solver):
    """A solver of the dual problem. A column of its coefficients has one for each row, and then those of the trend."""

    #: Whether a warm start saves it work.
    _iterates = False

    def __init__(self, context: Context, training: Training, operator: OperatorPlan, resident: bool) -> None:
        rows = training.rows
        spill = None if resident else context.scratch / "rows"
        if spill is not None:
            context.runner.require(context.scratch)
        with context.progress.stage("reading"):
            store, labels = collect(context, rows, operator.block_rows, spill)
        self.operator = operator.kind.open(context, training.settings, training.kernel, store)
        self._intercept = training.settings.fit_intercept
        self._resident = resident
        self.rows = Rows([labels], np.array([0, rows.count]), 0, rows.targets, in_memory=True, labels_only=True)
        self.size = rows.count
        self._source = rows
        self._terms = store.mapped(training.trend.terms) if training.trend else np.empty((rows.count, 0))

    def _free(self, active: Array, scale: Array) -> Span:
        """Return the span of s H on the active rows."""
        constant = np.ones((len(scale), 1 if self._intercept else 0))
        return Span.of(scale[:, None] * np.hstack([constant, self._terms[active]]))

    def _with_trend(self, product: Callable[[Array], Array], coefficients: Array) -> Array:
        """Return the model's values at the rows, less its intercept. ``product`` multiplies by K."""
        return product(coefficients[: self.size]) + self._terms @ coefficients[self.size :]

    @abstractmethod
    def _solve(self, context: Context, dual: Dual, problem: RidgeProblem) -> DualAnswer: ...

    def solve(self, context: Context, problem: RidgeProblem) -> Solution:
        labels = problem.rows.block(0)
        alphas = problem.alphas
        shifts = alphas.ravel()
        active = labels.w > 0
        weight = labels.w.sum()
        scale = np.sqrt(labels.w[active])
        y = per_column(labels.y[active], alphas)
        fixed = np.zeros((self.size, len(shifts)))
        if labels.linear is not None and labels.linear.any():
            fixed = per_column(labels.linear, alphas) / shifts
            y = y - self.next_image(fixed)[active]
        centre = np.zeros(len(shifts))
        if self._intercept:
            centre = y[0] + scale**2 @ (y - y[0]) / weight  # exact for a constant target
        right = scale[:, None] * (y - centre)
        start = None if problem.start is None else (problem.start - fixed)[active] / scale[:, None]
        free = self._free(active, scale)
        # The least-squares trend goes first, so that the tolerance is a share of what is left for the kernel to fit.
        first_guess = np.zeros((len(free.mixer), len(shifts)))
        if self._terms.size:
            first_guess = free.coefficients(right)
            right = free.without(right)
        constant = slice(1 if self._intercept else 0)
        total = -free.mixer[constant].T @ fixed.sum(axis=0, keepdims=True)[constant]
        dual = Dual(active, scale, right, shifts, free, total, start, np.linalg.norm(right, axis=0))

        answer = self._solve(context, dual, problem)
        fixed[active] += scale[:, None] * answer.u
        norms = dual.norms(answer.remainder) + answer.error_bound
        unpenalised = first_guess + free.coefficients(answer.remainder)
        residual = relative(norms, dual.reference)
        return Solution(
            coefficients=np.vstack([fixed, unpenalised[1:]]),
            intercept=centre + unpenalised[:1].sum(axis=0),
            residual=residual,
            gap=norms**2 / max(weight, 1e-300),
            converged=answer.converged,
            signal=np.einsum("ij,ij->j", right, answer.u),
            steps=max(answer.steps, 1),
            history=residual.max(keepdims=True) if answer.history is None else answer.history,
            rank=answer.rank,
            least_squares=answer.least_squares,
        )

    def solve_first(self, context: Context, size: int, problem: RidgeProblem, before: Solution | None) -> Solution:
        start = before.coefficients[: self.size] if before and self._iterates else None
        return self.solve_last(context, f"rows{size}", problem.replace(start=start))

    def minimise_directly(self, context: Context, rows: Rows, settings: Settings, alphas: Array) -> Solution | None:
        """Solve the hinge loss by SMO, where sums are direct and no ``max_iter`` counts Newton's steps."""
        is_hinge = type(settings.make_loss()) is Hinge
        if not is_hinge or self.operator.summation != "direct" or settings.max_iter is not None:
            return None
        found = smo.solve(context, self.operator, rows.block(0), settings, float(alphas[0]))
        return found if found.converged.all() else None

    def image(self, coefficients: Array) -> Array:
        return self._with_trend(self.operator.product, coefficients)

    def scored(self, context: Context, rows: Rows, image: Array, intercept: Array, keep: bool = False) -> Rows:
        return rows.map(partial(Block.replace, f=image + intercept))

    def with_multipliers(self, rows: Rows, multipliers: Array) -> Rows:
        return rows.map(partial(Block.replace, linear=multipliers))

    def represent(self, context: Context, rows: Rows) -> Array:
        linear = rows.block(0).linear
        assert linear is not None
        return linear

    def export(self, context: Context, coefficients: Array, with_posterior: bool) -> Exported:
        kernel = self.operator.kernel
        store = self.operator.rows
        labels = self.rows.block(0)
        parts: list[Part] = [RowWeights(labels.w)]
        if with_posterior:
            parts.append(RowTargets(np.require(labels.y, requirements="O")))
        trend = None
        if self._terms.size:
            active = labels.w > 0
            warn_of_dependent_terms(self._terms.shape[1] + 1 - self._free(active, np.sqrt(labels.w[active])).rank)
            coefficients, trend = np.split(coefficients, [self.size])
        if kernel.traits.precomputed:
            return Exported(MapBasis(), coefficients, tuple(parts))
        if kernel.traits.linear:
            features = MapBasis(kernel).features
            by_block = [features(store.block(i)).T @ coefficients[rows] for i, rows in enumerate(store.slices)]
            parts.append(LinearCoefficients(np.sum(by_block, axis=0)))
        # Spilled blocks go with the scratch folder, so a model too large to hold points at the caller's data.
        centers = self._source
        if self._resident and not centers.in_memory:
            blocks = [(block, None, None) for block in store.blocks]
            centers = centers.replace(parts=blocks, offsets=store.offsets, steps=(), in_memory=True)
        return Exported(KernelBasis.checked_as(kernel, centers, self.operator.check), coefficients, tuple(parts), trend)
