"""The Nyström approximation: the kernel at m centres, whitened by their own kernel matrix."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, as_float, dense
from krr_dask._model.basis import CENTERS, Basis, KernelBasis, held
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.posterior import MOST_COMPONENTS
from krr_dask._operators.rows import RowStore
from krr_dask._plan.memory import TooSmallError
from krr_dask._plan.shape import Request
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.stages import once
from krr_dask._settings import Settings
from krr_dask._solvers.capabilities import Capability, Route
from krr_dask._solvers.features.base import ZERO_KERNEL, WhitenedFeatures, Whitening
from krr_dask._solvers.features.pivots import whitener
from krr_dask._solvers.features.routes import (
    Approximation,
    Drawing,
    approximation_routes,
    best_first,
    default_components,
)
from krr_dask._solvers.features.tiled_plan import hardness, tiled_plan
from krr_dask._solvers.method import Plan, StoredBasis, Training
from krr_dask._solvers.preconditioners.factor import PANEL_COLUMNS, LowRankFactor
from krr_dask._types import Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel

#: The tiled route is chosen for its speed only if a small penalty multiplies its steps by no more than this.
_SAFE_HARDNESS = 3
_KERNELS = (
    Capability.KERNEL_WITHOUT_MAP,
    Capability.KERNEL_WITHOUT_SPECTRUM,
    Capability.KERNEL_WITHOUT_DISTANCE,
    Capability.GLOBE,
)
_TILED = Route("tiled", frozenset({*_KERNELS, Capability.TREND, Capability.REPEATED_FITS, Capability.ZERO_PENALTY}))


@dataclass(frozen=True)
class _Centers(Record):
    points: Matrix = stored("X")


def _pool_rows(rows: int, components: int) -> int:
    """Return the size of the sample from which randomly pivoted centres are drawn."""
    return min(rows, max(4 * components, 10_000))


def _pivoted(context: Context, pool: Matrix, kernel: BoundKernel, count: int, seed: int) -> Matrix:
    """Return centres by randomly pivoted Cholesky, which favours rows that earlier ones explain least.

    There are fewer than ``count`` if those explain the whole pool.
    """
    rows = RowStore.in_memory(context.runner.local, pool, 2048)
    random = np.random.default_rng(seed)
    chosen = list[int]()
    factor = LowRankFactor(kernel, rows, np.ones(rows.count), np.float64)
    # Narrow panels keep the choice adaptive when few centres are wanted.
    width = min(PANEL_COLUMNS, max(1, count // 10))
    while factor.rank < count:
        recipe = factor.propose(min(width, count - factor.rank), random)
        if recipe is None:
            break
        factor.extend(recipe, None, resident=True)
        chosen.extend(recipe.index)
    return pool[chosen or [0]]


def _without_targets(block: Block) -> Block:
    return block.replace(y=block.y[:, :0])


class Nystrom(Approximation):
    name = "nystrom"
    description = "a Nyström approximation"
    model_kind = ModelKind.CENTERS
    routes = (*approximation_routes(*_KERNELS), _TILED)
    takes = (*Approximation.takes, "centers")
    tables = (CENTERS,)

    def load_basis(self, stored: StoredBasis) -> Basis:
        return KernelBasis(stored.kernel, held(stored.tables[CENTERS].features_in_memory()))

    def basis_shortfall(self, model: Model) -> str | None:
        settings = model.settings
        if not isinstance(settings.centers, str):
            return None
        count = len(model.coefficients)
        wanted = settings.n_components or default_components(count)
        # Pivoting also stops early where fewer centres explain many rows.
        lacked_rows = settings.centers == "uniform" or model.facts.n_train < wanted
        if count >= wanted or not lacked_rows:
            return None
        return (
            f"The model has {count:,} centres and not {wanted:,}, since its first fit had too few rows, and "
            f"partial_fit adds none. Give the first call at least {wanted:,} rows, or pass centers."
        )

    def draws_by_kernel(self, settings: Settings) -> bool:
        return isinstance(settings.centers, str) and settings.centers == "rpcholesky"

    def drawing(self, request: Request) -> Drawing:
        shape, settings = request.shape, request.settings
        m = min(settings.n_components or default_components(shape.rows), shape.rows)
        m = m if isinstance(settings.centers, str) else settings.centers.shape[0]
        pool = _pool_rows(shape.rows, m) if self.draws_by_kernel(settings) else 0
        choosing = 3 * m * shape.row_bytes + pool * (8 * (m + 1024) + 2 * shape.row_bytes)
        return Drawing(
            components=m,
            basis_bytes=m * shape.row_bytes,
            whitener_bytes=8.0 * m * m,
            peak_bytes=2 * 8 * m * m + choosing,
            choosing_bytes=choosing,
            choosing_seconds=2 * pool * m * m / costs.FLOPS / request.budget.threads,
            seconds=m * m * (shape.kernel.entry_seconds + (2 * m + 2 * pool) / costs.FLOPS / request.budget.threads),
        )

    def _tiled(self, request: Request, fallback: Plan | None = None) -> Plan:
        return tiled_plan(self, request, self.drawing(request), self._drawn, fallback)

    def _on_one_thread(self, request: Request) -> list[Plan]:
        """Return the plans of the routes other than the tiled one that fit the budget with a single thread."""
        with suppress(TooSmallError):
            return super().plans(replace(request, budget=replace(request.budget, threads=1)))
        return []

    def plans(self, request: Request) -> list[Plan]:
        """Return the plans of the routes that serve the request, the best first.

        The tiled route keeps no posterior. So that no estimate of time decides whether ``predict_std`` works, it
        competes on speed only where the other routes would keep none either.
        """
        serving = self.serving_routes(request)
        if _TILED not in serving:
            return super().plans(request)
        if serving == [_TILED]:
            return [self._tiled(request)]
        m = self.drawing(request).components
        others_keep_posterior = m <= MOST_COMPONENTS
        try:
            plans = super().plans(request)
        except TooSmallError as refusal:
            plans = self._on_one_thread(request)
            if plans and others_keep_posterior:
                raise  # the planner tries again with fewer threads
            try:
                # The others stay on the list for a fit that began on one of them.
                return [self._tiled(request), *plans]
            except TooSmallError as tiled_refusal:
                raise min(refusal, tiled_refusal, key=lambda error: error.needed) from None
        # It takes more steps than the cg route, and at a small penalty too many to be sure of.
        if not others_keep_posterior and hardness(request, m) <= _SAFE_HARDNESS and request.settings.max_iter is None:
            with suppress(TooSmallError):
                plans.append(self._tiled(request, fallback=plans[0]))
        return best_first(plans)

    def _centers(self, context: Context, training: Training, count: int) -> Matrix:
        rows = training.rows.map(_without_targets)
        given = training.settings.centers
        if not isinstance(given, str):
            if given.shape[1] != rows.features:
                raise InputError(f"The centers have {given.shape[1]} features but X has {rows.features}.")
            return as_float(dense(given) if rows.sparse_width is None else sparse.csr_matrix(given)).copy()
        if not self.draws_by_kernel(training.settings):
            return sample(context, rows, count, training.seed).X
        pool = sample(context, rows, _pool_rows(rows.count, count), training.seed).X
        return _pivoted(context, pool, training.kernel, count, training.seed)

    def _drawn(self, context: Context, training: Training, count: int) -> Matrix:
        """Return the centres, from their checkpoint if there is one."""
        return once(context, "centers", _Centers, lambda inner: _Centers(self._centers(inner, training, count))).points

    def features(self, context: Context, training: Training, count: int) -> WhitenedFeatures:
        """Return the features, whitened by a pivoted Cholesky factor, which drops duplicates and needs no jitter."""
        kernel = training.kernel
        with context.progress.stage("centres"):
            centers = self._drawn(context, training, count)
            kept, lower, mean_square = whitener(context, training, centers)
        if len(kept) == 0:
            raise InputError(ZERO_KERNEL)
        return WhitenedFeatures(
            basis=KernelBasis(kernel, held(centers[kept])),
            whitening=Whitening(lower=lower),
            size=len(kept),
            entry_seconds=kernel.traits.entry_seconds,
            fast_in_float32=kernel.traits.fast_in_float32,
            full=KernelBasis(kernel, held(centers)),
            kept=kept,
            mean_square=mean_square,
        )
