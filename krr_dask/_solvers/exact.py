"""What the dense and CG solvers share: the dual problem on the rows that have weight.

With s = sqrt(w) and c = linear / alpha + s u, ridge is ``(s K s + alpha) u + s b = s (y - K linear / alpha)``,
where the intercept b goes with the constraint ``sum(c) = 0``. Rows of zero weight drop out.
"""

import hashlib
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np
from dask.tokenize import tokenize

from krr_dask._blocked.operator import KernelOperator, collect
from krr_dask._blocked.tile_store import TileStore
from krr_dask._data.location import Location
from krr_dask._data.rows import Block, Rows, loaded
from krr_dask._model.basis import Basis, KernelBasis, MapBasis
from krr_dask._plan.sizes import Plan
from krr_dask._runtime.context import Context, digest
from krr_dask._settings import Settings
from krr_dask._solvers.base import Ridge, Solution, Solver, per_column, relative
from krr_dask._specs import describe
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels import Kernel, Linear
from krr_dask.kernels._named import Precomputed


def kernel_identity(kernel: Kernel, sample: Matrix) -> str:
    """A digest of the kernel's parameters and of what it computes, so that edited code is noticed too."""
    try:
        name = describe(kernel)
    except InputError:
        name = tokenize(kernel)
    values = kernel._tile(sample[:24], sample[:24]).matrix().astype(np.float32)
    return digest(name, hashlib.sha256(values.tobytes()).hexdigest())


@dataclass(frozen=True)
class Dual:
    """``(s K s + shifts) u + s b = right``, with ``s . u = total`` if there is an intercept."""

    active: Array
    scale: Array
    right: Array
    shifts: Array
    total: Array | None
    start: Array | None
    #: The norm that residuals are relative to, and the gap at which to stop instead, if any.
    reference: Array
    gap: float | None

    def projected(self, vectors: Array) -> Array:
        """Without the part that an intercept absorbs."""
        return vectors if self.total is None else vectors - np.outer(self.scale, self.absorbed(vectors))

    def absorbed(self, vectors: Array) -> Array:
        return np.zeros(vectors.shape[1]) if self.total is None else self.scale @ vectors / (self.scale @ self.scale)


@dataclass(frozen=True)
class DualAnswer:
    u: Array
    #: ``right - (s K s + shifts) u``, freshly computed; its part along s is the intercept.
    remainder: Array
    goal: Array
    steps: int = 1
    history: Array | None = None
    rank: int = 0
    least_squares: bool = False


class ExactSolver(Solver):
    def __init__(self, context: Context, rows: Rows, kernel: Kernel, settings: Settings, plan: Plan) -> None:
        super().__init__(settings, plan)
        runner, spill = context.runner, None if plan.resident else context.scratch / "rows"
        if spill is not None:
            runner.require(context.scratch)
        with context.progress.stage("reading"):
            collected = collect(context, rows, plan.block_rows, spill)
        blocks, store = collected.blocks, None
        if plan.tiles == "zarr":
            lasting = context.shared_tiles if settings.tile_dir is None else Location.of(settings.tile_dir)
            runner.require(lasting or context.scratch)
            folder = lasting or context.scratch / "tiles"
            content = digest(collected.content, rows.features, kernel_identity(kernel, loaded(blocks[0])))
            store = TileStore.open(folder, content, rows.count, plan.block_rows)
        shared = [runner.share(block) for block in blocks] if plan.resident else blocks
        entry = kernel._entry_seconds(rows.row_bytes / 8)
        self.operator = KernelOperator(
            runner, kernel, blocks, shared, [None] * len(blocks), collected.offsets, entry, store
        )
        self.rows = Rows(
            [collected.labels], np.array([0, rows.count]), 0, rows.targets, in_memory=True, labels_only=True
        )
        self.size, self._source = rows.count, rows

    @abstractmethod
    def _solve(self, context: Context, dual: Dual) -> DualAnswer: ...

    def solve(self, context: Context, problem: Ridge) -> Solution:
        labels, alphas = problem.rows.block(0), problem.alphas
        shifts, active, weight = alphas.ravel(), labels.w > 0, labels.w.sum()
        scale, y = np.sqrt(labels.w[active]), per_column(labels.y[active], alphas)
        fixed = np.zeros((self.size, len(shifts)))
        if labels.linear is not None and labels.linear.any():
            fixed = per_column(labels.linear, alphas) / shifts
            y = y - self.image(fixed)[active]
        centre = np.zeros(len(shifts))
        if self.settings.fit_intercept:
            centre = y[0] + scale**2 @ (y - y[0]) / weight  # exact for a constant target
        right = scale[:, None] * (y - centre)
        start = None if problem.start is None else (problem.start - fixed)[active] / scale[:, None]
        total = -fixed.sum(axis=0) if self.settings.fit_intercept else None
        dual = Dual(active, scale, right, shifts, total, start, np.linalg.norm(right, axis=0), problem.gap)

        answer = self._solve(context, dual)
        fixed[active] += scale[:, None] * answer.u
        norms = np.linalg.norm(dual.projected(answer.remainder), axis=0)
        residual = relative(norms, dual.reference)
        return Solution(
            coefficients=fixed,
            intercept=centre + dual.absorbed(answer.remainder),
            residual=residual,
            gap=norms**2 / max(weight, 1e-300),
            converged=norms <= answer.goal,
            signal=np.einsum("ij,ij->j", right, answer.u),
            steps=max(answer.steps, 1),
            history=residual.max(keepdims=True) if answer.history is None else answer.history,
            rank=answer.rank,
            least_squares=answer.least_squares,
        )

    def image(self, coefficients: Array) -> Array:
        return self.operator.product(coefficients)

    def scored(self, context: Context, rows: Rows, image: Array, intercept: Array, keep: bool = False) -> Rows:
        return rows.map(partial(Block.replace, f=image + intercept))

    def with_multipliers(self, rows: Rows, multipliers: Array) -> Rows:
        return rows.map(partial(Block.replace, linear=multipliers))

    def represent(self, context: Context, rows: Rows) -> Array:
        linear = rows.block(0).linear
        assert linear is not None
        return linear

    def export(self, context: Context, coefficients: Array) -> tuple[Basis, Array, dict[str, Array]]:
        operator, arrays = self.operator, {"weights": self.rows.block(0).w}
        if isinstance(operator.kernel, Precomputed):
            return MapBasis(Linear()), coefficients, arrays
        if self.settings.kernel == "linear" or isinstance(self.settings.kernel, Linear):
            features, pairs = MapBasis(operator.kernel).features, zip(operator.blocks, operator.slices, strict=True)
            arrays["linear"] = sum(features(loaded(block)).T @ coefficients[rows] for block, rows in pairs)  # type: ignore[assignment]
        # Spilled blocks go with the scratch folder, so a model too large to hold points at the caller's data.
        centers = self._source
        if self.plan.resident and not centers.in_memory:
            parts = [(block, None, None) for block in operator.blocks]
            centers = centers.replace(parts=parts, offsets=operator.offsets, steps=(), in_memory=True)
        return KernelBasis(operator.kernel, centers), coefficients, arrays
