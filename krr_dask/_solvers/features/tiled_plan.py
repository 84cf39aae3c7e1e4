"""Planning Nyström's tiled route, whose memory does not grow as m squared."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.sizes import size_text
from krr_dask._linalg.tiled_cholesky import TASK_TILES
from krr_dask._plan.memory import Needs, TooSmallError
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._solvers.base import Solver
from krr_dask._solvers.features.base import Passes
from krr_dask._solvers.features.cells import MOST_FACTORS, CellSolver
from krr_dask._solvers.features.factor_store import Tiling
from krr_dask._solvers.features.routes import Drawing, with_rows
from krr_dask._solvers.features.tiled_whitening import TiledWhitening, tiled_features
from krr_dask._solvers.method import Method, Plan, Training
from krr_dask._types import Matrix

_log = logging.getLogger("krr_dask")
#: The largest that fits is taken, if it cuts the matrix often enough to share the work.
_SIDES, _FEWEST_TILES = (1024, 512, 256), 6
#: The share of the spare memory that tiles may fill. The allocator keeps some of what tasks free between them.
_HELD_SHARE = 0.85

Draw = Callable[[Context, Training, int], Matrix]


@dataclass(frozen=True, kw_only=True)
class _TiledPlan(Plan):
    advice = "Raise the penalty, tol or max_iter, or use fewer centres, or route='gram' if it fits in memory"
    iterates = True

    components: int
    draw: Draw
    tiling: Tiling
    passes: Passes
    #: A slower plan that also fits. Its pivoting drops dependent centres, on which this one may stall.
    fallback: Plan | None

    def prepare(self, context: Context, training: Training) -> Solver:
        with context.progress.stage("centres"):
            features = tiled_features(context, training, self.draw(context, training, self.components), self.tiling)
            assert isinstance(features.whitening, TiledWhitening)
            dependent = self.fallback is not None and features.whitening.dependent()
        if self.fallback is not None and dependent:
            _log.info("The centres are nearly dependent, so the fit takes the %s route.", self.fallback.route)
            del features
            solver = self.fallback.prepare(context, training)
            solver.route = self.fallback.route
            return solver
        return CellSolver(context, training, features, self.passes)


def _needs(request: Request, drawing: Drawing, side: int) -> Needs:
    shape = request.shape
    budget = request.budget
    m = drawing.components
    vectors = 8.0 * m * (shape.columns + 1)
    factorising = 8.0 * TASK_TILES * side**2 + 4 * side * shape.row_bytes
    passing = shape.reading_bytes + 3 * 8 * max(1 << 20, 128 * m) + 2 * drawing.basis_bytes + 4 * vectors
    driver = 24 * vectors + shape.result_bytes(m) + 2 * drawing.basis_bytes
    if budget.workers:  # the driver's threads solve, and also factorise if the workers cannot see the files
        driver += budget.threads * factorising
    return Needs(max(driver, drawing.choosing_bytes), max(passing, factorising), drawing.basis_bytes, 2 * vectors)


def hardness(request: Request, m: int) -> float:
    """Return the factor by which a small penalty multiplies the steps."""
    rows, penalty = request.shape.rows, request.least_penalty
    return float(np.clip((costs.TILED_EASY_PENALTY * rows / m / max(penalty, 1e-30)) ** 0.25, 1, 8))


def _steps(request: Request, m: int) -> float:
    return costs.TILED_STEPS_PER_DIGIT * hardness(request, m) * -math.log10(request.settings.tol)


def _seconds(request: Request, drawing: Drawing, side: int, filed_share: float) -> float:
    """Return the time of the work, when ``filed_share`` of the factors' tiles are read from disk."""
    shape = request.shape
    m = drawing.components
    steps = _steps(request, drawing.components)
    entry = shape.kernel.entry_seconds
    threads = request.threads
    byte = costs.FACTOR_BYTE + filed_share * costs.STORED_ENTRY / 8
    # A column's tiles are made at once, and there are half a side's worth on average.
    third = m**3 / 3 * (1 / costs.FLOPS + 8 * byte / side) / min(threads, math.ceil(m / side / 2))

    def solve(share: float, penalties: int) -> float:
        path_steps = steps * (costs.PATH_STEPS if penalties > 1 else 1)
        columns = shape.targets * (1 + 0.6 * (penalties - 1))
        factors = min(math.ceil(penalties / 2), MOST_FACTORS)
        # Close centres often rule float32 out.
        entries = (path_steps + 4) * costs.entry(entry, columns) + costs.MOVED_ENTRY
        reading = 0 if shape.in_memory else (path_steps + 4) * costs.ROW_BYTE * shape.row_bytes
        solving = path_steps * m * m * ((8 + 4 * factors) * byte + 4 * columns / costs.FLOPS) / request.budget.threads
        preconditioning = factors * 2 * third * costs.FLOAT32_SHARE
        return share * shape.rows * (m * entries + reading) / threads + solving + preconditioning

    return shape.work.seconds(drawing.choosing_seconds + third + m * m * entry / 2 / threads, solve)


def tiled_plan(method: Method, request: Request, drawing: Drawing, draw: Draw, fallback: Plan | None) -> Plan:
    """Return the tiled route's plan, or raise ``TooSmallError`` if memory or disk is short."""
    shape = request.shape
    budget = request.budget
    threads = request.threads
    m = drawing.components
    what = f"The {method.name} solver with {m:,} components"
    fix = "Use a smaller n_components"
    for side in [side for side in _SIDES if side * _FEWEST_TILES <= m] or _SIDES[-1:]:
        needs = _needs(request, drawing, side)
        if needs.fits(budget, threads):
            break
    else:
        raise needs.refusal(budget, threads, what, fix)
    cost, resident = with_rows(request, needs, threads, (_steps(request, m) + 4) * shape.work.solves, 0)
    # The kernel's factor, and one for each penalty, which may need float64 too.
    factors = shape.work.penalties * (shape.targets if isinstance(request.settings.penalty, list) else 1)
    tiles = 4.0 * m * (m + side) * (1 + min(factors, MOST_FACTORS))
    room = min(tiles, _HELD_SHARE * max(budget.limit - cost.memory, 0))
    # A fit with checkpoints, or on a cluster, files every tile.
    if tiles > request.free_disk:
        raise TooSmallError(
            f"{what} needs {size_text(tiles)} of scratch disk, but {size_text(request.free_disk)} is free. {fix}, or "
            "put work_dir on a larger disk.",
            0,
        )
    memory = max(cost.memory + room / _HELD_SHARE, fallback.cost.memory if fallback else 0)
    seconds = _seconds(request, drawing, side, 1 - room / tiles)
    return _TiledPlan(
        method=method,
        request=request,
        cost=replace(cost, memory=memory, disk=tiles, seconds=seconds),
        route="tiled",
        components=m,
        draw=draw,
        fallback=fallback,
        tiling=Tiling(side, room),
        passes=Passes(resident=resident, window=threads, repeated=shape.work.repeated),
    )
