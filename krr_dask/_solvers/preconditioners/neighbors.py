"""Vecchia's approximation as the preconditioner in up to three dimensions, where each row has its own neighbours."""

import math
from dataclasses import dataclass, replace

import numpy as np

from krr_dask import _costs as costs
from krr_dask._linalg.factor import shifted_cholesky
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._solvers.preconditioners.base import Inverse, NoRoomError, Preconditioner, Room, ShiftedSystem
from krr_dask._solvers.preconditioners.low_rank import LowRank
from krr_dask._solvers.preconditioners.vecchia import VecchiaInverse, VecchiaPattern, noises
from krr_dask._space.geometry import Geometry
from krr_dask._space.multipole import MOST_DIMENSIONS
from krr_dask._space.neighbors import TASK_ROWS, Map, earlier_neighbors
from krr_dask._types import Array

#: Neighbours by the dimension, and the fewest that are worth having.
NEIGHBOR_COUNTS, _FEWEST = {1: 12, 2: 30, 3: 96}, 10
#: Penalties share factors when there are more than this many.
MOST_FACTORS = 10
#: The rows from which a kernel's numerical rank is judged.
_PROBE_ROWS = 1200


@dataclass
class _Ordered:
    """Applies ``(s K s + shift)^-1`` through solves with ``K + shift / s^2`` in the neighbours' order."""

    order: Array
    scale: Array
    solves: list[VecchiaInverse]
    run: Map
    rank: int = 0
    name: str = "neighbors"

    def __call__(self, vectors: Array, columns: Array) -> Array:
        out = np.empty(vectors.shape)

        def solve(number: int, column: int) -> None:
            out[self.order, number] = self.solves[column](vectors[self.order, number] / self.scale) / self.scale

        self.run(solve, enumerate(columns.tolist()))
        return out


def shared_shifts(shifts: Array, most: int = MOST_FACTORS) -> tuple[Array, Array]:
    """Return the shifts that get an inverse, and which serves each column. Many share a few, on a log scale."""
    shifts = np.maximum(shifts, 1e-300)
    if len(np.unique(shifts)) > most:
        logs = np.log(shifts)
        step = np.ptp(logs) / (most - 1)
        shifts = np.exp(logs.min() + step * np.round((logs - logs.min()) / step))
    return np.unique(shifts, return_inverse=True)


def _prefers_low_rank(system: ShiftedSystem) -> bool:
    """Return whether a low rank suits the rows better, by each sampled row's variance given the earlier ones."""
    index = np.unique(np.linspace(0, system.rows.count - 1, _PROBE_ROWS).astype(np.intp))
    X = system.rows.take(index)
    scale = system.scale[index]
    order = np.random.default_rng(0).permutation(len(index))
    matrix = system.kernel.tile(X[order], X[order]).matrix() * np.outer(scale[order], scale[order])
    least = max(system.shifts.min() * len(index) / system.rows.count, 1e-12 * matrix.max())
    left = shifted_cholesky(matrix, least, 1).diagonal()[len(index) // 2 :] ** 2
    # Half of the sample explains the rest, as for a wide and smooth kernel.
    return bool(np.median(left) < 4 * least)


@dataclass(frozen=True, kw_only=True)
class Neighbors(Preconditioner):
    """The preconditioner that conditions each row on its nearest earlier rows."""

    name = _Ordered.name
    LEAST_BYTES = LowRank.LEAST_BYTES
    TASK_ROW_BYTES = LowRank.TASK_ROW_BYTES

    geometry: Geometry
    #: The neighbours of each row, and the shifts that each get an inverse.
    count: int
    factors: int
    #: The threads of the driver, where all of this runs, and their share of the cluster's.
    threads: int
    share: float
    #: Stands in where the rows turn out to suit it better.
    low_rank: LowRank | None = None

    @classmethod
    def plan(cls, request: Request, room: Room) -> "Neighbors | None":
        shape = request.shape
        threads = request.budget.threads
        asked = request.settings.preconditioner == cls.name
        geometry = shape.kernel.geometry
        if geometry is None or len(geometry.columns) > MOST_DIMENSIONS:
            return None
        n = shape.rows
        dimensions = len(geometry.columns)
        factors = min(request.distinct_shifts, MOST_FACTORS)
        # The first solve's vectors take the room of a step's products.
        beside = 24 * (min(shape.columns, threads) - 1)
        fixed_bytes = 3 * 8 * min(n, _PROBE_ROWS) ** 2 + n * (12 + beside + 24 * factors)
        neighbor_bytes = n * (4 + 8 * factors) + threads * 32 * min(n, TASK_ROWS)
        count = int(min(NEIGHBOR_COUNTS[dimensions], (room.driver - fixed_bytes) // neighbor_bytes))
        if count < _FEWEST:
            raise NoRoomError(fixed_bytes + _FEWEST * neighbor_bytes)
        planned = cls(
            driver_bytes=fixed_bytes + count * neighbor_bytes,
            worker_bytes=0,
            disk=0,
            geometry=geometry,
            count=count,
            factors=factors,
            threads=threads,
            share=threads / request.threads,
        )
        if asked or geometry.roughness < np.inf:
            return planned
        low_rank = LowRank.plan(request, room)
        return replace(
            planned,
            driver_bytes=max(planned.driver_bytes, low_rank.driver_bytes),
            worker_bytes=low_rank.worker_bytes,
            disk=low_rank.disk,
            low_rank=low_rank,
        )

    @property
    def description(self) -> str:
        return f"{self.name} or {self.low_rank.name}" if self.low_rank else self.name

    def seconds(self, rows: float, columns: float, steps: float) -> tuple[float, float]:
        count = self.count
        dimensions = len(self.geometry.columns)
        solving = count**2 * (costs.FUSED_ENTRY + count / costs.FLOPS)
        making = rows * (count * dimensions * costs.NEIGHBOR + self.factors * solving) + costs.TREE_SETUP
        applying = rows * columns * 16 * count * costs.NEIGHBOR_WEIGHT
        idle = max(self.threads / columns, 1)  # each column is solved in one thread
        return making / self.share, applying * idle / self.share

    def steps(self, tol: float) -> float:
        if self.geometry.roughness == np.inf:
            return costs.STEPS_PER_DIGIT * -math.log10(tol)
        shortfall = NEIGHBOR_COUNTS[len(self.geometry.columns)] / self.count
        return costs.NEAR_STEPS_PER_DIGIT * shortfall * -math.log10(tol)

    def build(self, context: Context, system: ShiftedSystem) -> Inverse:
        if self.low_rank and _prefers_low_rank(system):
            return self.low_rank.build(context, system)
        geometry = system.kernel.traits.geometry  # the plan's is before any scaling
        assert geometry is not None
        run = context.runner.local.map
        points = system.rows.mapped(geometry.places)
        order, neighbors = earlier_neighbors(points * geometry.embedded_units, self.count, run)
        near = VecchiaPattern(geometry, points[order], neighbors, run)
        scale = system.scale[order]
        del points
        shifts, position = shared_shifts(system.shifts)
        solves = [near.inverse(noises(geometry, shift, scale**2)) for shift in shifts]
        return _Ordered(order, scale, [solves[i] for i in position], run)
