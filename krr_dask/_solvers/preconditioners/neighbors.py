"""Vecchia's approximation as the preconditioner: alone in few dimensions, and above a small low-rank factor in more."""

import math
from dataclasses import dataclass, replace

import numpy as np

from krr_dask import _costs as costs
from krr_dask._linalg.factor import pivoted_whitener, shifted_cholesky
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._solvers.preconditioners.base import Inverse, NoRoomError, Preconditioner, Room, ShiftedSystem
from krr_dask._solvers.preconditioners.low_rank import LowRank
from krr_dask._solvers.preconditioners.vecchia import Solve, VecchiaPattern, noises
from krr_dask._space.geometry import Geometry
from krr_dask._space.multipole import MOST_DIMENSIONS
from krr_dask._space.neighbors import TASK_ROWS, Map, earlier_neighbors
from krr_dask._tiles.base import spans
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
    solves: list[Solve]
    run: Map
    rank: int
    name: str = "neighbors"

    def __call__(self, vectors: Array, columns: Array) -> Array:
        out = np.empty(vectors.shape)

        def solve(number: int, column: int) -> None:
            out[self.order, number] = self.solves[column](vectors[self.order, number] / self.scale) / self.scale

        self.run(solve, enumerate(columns.tolist()))
        return out


def shared_shifts(shifts: Array) -> tuple[Array, Array]:
    """Return the shifts that get an inverse, and which serves each column. Many share a few, on a log scale."""
    shifts = np.maximum(shifts, 1e-300)
    if len(np.unique(shifts)) > MOST_FACTORS:
        logs = np.log(shifts)
        step = np.ptp(logs) / (MOST_FACTORS - 1)
        shifts = np.exp(logs.min() + step * np.round((logs - logs.min()) / step))
    return np.unique(shifts, return_inverse=True)


def _prefers_low_rank(system: ShiftedSystem, geometry: Geometry) -> bool:
    """Return whether a low rank suits the rows better, by each sampled row's variance given the earlier ones."""
    index = np.unique(np.linspace(0, system.rows.count - 1, _PROBE_ROWS).astype(np.intp))
    X = system.rows.take(index)
    scale = system.scale[index]
    order = np.random.default_rng(0).permutation(len(index))
    matrix = system.kernel.tile(X[order], X[order]).matrix() * np.outer(scale[order], scale[order])
    least = max(system.shifts.min() * len(index) / system.rows.count, 1e-12 * matrix.max())
    left = shifted_cholesky(matrix, least, 1).diagonal()[len(index) // 2 :] ** 2
    if len(geometry.columns) <= MOST_DIMENSIONS:
        # Half of the sample explains the rest, as for a wide and smooth kernel.
        return bool(np.median(left) < 4 * least)
    # Neighbours gain where the penalty is far below what a low rank leaves, and some rows lie much closer than others.
    unevenness = np.log(left.mean()) - np.log(left).mean()
    return bool(left.mean() < 50 * system.shifts.min() or unevenness < 0.06 * geometry.roughness)


@dataclass(frozen=True, kw_only=True)
class Neighbors(Preconditioner):
    """The preconditioner that conditions each row on its nearest earlier rows."""

    name = _Ordered.name
    LEAST_BYTES = LowRank.LEAST_BYTES
    TASK_ROW_BYTES = LowRank.TASK_ROW_BYTES

    geometry: Geometry
    #: The neighbours of each row, the rank of the factor beneath them, and the shifts that each get an inverse.
    count: int
    rank: int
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
        if (geometry := shape.kernel.geometry) is None:
            return None
        n = shape.rows
        dimensions = len(geometry.columns)
        is_high_dimensional = dimensions > MOST_DIMENSIONS
        may_gain = geometry.roughness <= 3 and geometry.has_one_metric and dimensions <= 32
        if is_high_dimensional and not (asked or may_gain):
            return None
        penalties = shape.work.penalties * (shape.targets if isinstance(request.settings.penalty, list) else 1)
        factors = min(penalties, MOST_FACTORS)
        rank = int(min(n / 8, 4 * math.sqrt(n), 1024)) if is_high_dimensional else 0
        # The points while it is built, and the first solve's vectors, take the room of a step's products.
        beside = max(8 * dimensions - 24, 0) + 24 * (min(shape.columns, threads) - 1)
        fixed_bytes = 3 * 8 * min(n, _PROBE_ROWS) ** 2 + n * (12 + beside + 24 * factors + 8 * rank)
        wanted = NEIGHBOR_COUNTS.get(dimensions, min(40 + math.sqrt(n) / 3.5, 128))  # dearer steps repay more
        neighbor_bytes = n * (4 + 8 * factors) + threads * (32 * min(n, TASK_ROWS) + 800 * rank)
        fixed_bytes += 8 * rank * (threads * 4096 + rank * (4 + n // 2048))
        count = int(min(wanted, (room.driver - fixed_bytes) // neighbor_bytes))
        if count < _FEWEST:
            raise NoRoomError(fixed_bytes + _FEWEST * neighbor_bytes)
        planned = cls(
            driver_bytes=fixed_bytes + count * neighbor_bytes,
            worker_bytes=0,
            disk=0,
            geometry=geometry,
            count=count,
            rank=rank,
            factors=factors,
            threads=threads,
            share=threads / request.threads,
        )
        if asked or (dimensions <= MOST_DIMENSIONS and geometry.roughness < np.inf):
            return planned
        low_rank = LowRank.plan(request, room)
        if dimensions > MOST_DIMENSIONS and planned.seconds(n, 1, 25)[0] > 8 * low_rank.seconds(n, 1, 25)[0]:
            return None  # the driver alone would keep a cluster waiting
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

    @property
    def _likelier(self) -> LowRank | None:
        """The low-rank stand-in, where it is the likelier of the two to be built."""
        return self.low_rank if len(self.geometry.columns) > MOST_DIMENSIONS else None

    def seconds(self, rows: float, columns: float, steps: float) -> tuple[float, float]:
        if self._likelier:
            return self._likelier.seconds(rows, columns, steps)
        count = self.count
        dimensions = len(self.geometry.columns)
        solving = count**2 * (costs.FUSED_ENTRY + (count + 3 * self.rank) / costs.FLOPS) + self.rank**2 / costs.FLOPS
        making = rows * (count * dimensions * costs.NEIGHBOR + self.factors * solving) + costs.TREE_SETUP
        applying = rows * columns * (16 * count * costs.NEIGHBOR_WEIGHT + 16 * self.rank * costs.FACTOR_BYTE)
        idle = max(self.threads / columns, 1)  # each column is solved in one thread
        return making / self.share, applying * idle / self.share

    def steps(self, tol: float) -> float:
        rough = len(self.geometry.columns) <= MOST_DIMENSIONS and self.geometry.roughness < np.inf
        if not rough:
            return costs.STEPS_PER_DIGIT * -math.log10(tol)
        shortfall = NEIGHBOR_COUNTS[len(self.geometry.columns)] / self.count
        return costs.NEAR_STEPS_PER_DIGIT * shortfall * -math.log10(tol)

    def _factor(self, system: ShiftedSystem, order: Array, run: Map) -> Array:
        """Return the Nyström factor of the kernel on the first rows of the order, with its rows in that order."""
        rows, kernel = system.rows, system.kernel
        Z = rows.take(np.sort(order[: self.rank]))
        kept, whitener = pivoted_whitener(kernel.tile(Z, Z).matrix(), 1e-8 * self.geometry.variance, 1)
        factor = np.empty((len(order), len(kept)))
        ranks = np.argsort(order)
        slices = rows.slices

        def fill(number: int) -> None:
            X = rows.block(number)
            positions = ranks[slices[number]]
            for part in spans(len(positions), 1024):
                factor[positions[part]] = kernel.tile(X[part], Z[kept]).matrix() @ whitener.T

        run(fill, zip(rows.occupied))
        return factor

    def build(self, context: Context, system: ShiftedSystem) -> Inverse:
        if self.low_rank and _prefers_low_rank(system, self.geometry):
            return self.low_rank.build(context, system)
        geometry = system.kernel.traits.geometry  # the plan's is before any scaling
        assert geometry is not None
        run = context.runner.local.map
        points = system.rows.mapped(geometry.places)
        order, neighbors = earlier_neighbors(points * geometry.embedded_units, self.count, run)
        near = VecchiaPattern(geometry, points[order], neighbors, run)
        scale = system.scale[order]
        del points
        factor = self._factor(system, order, run) if self.rank else None
        shifts, position = shared_shifts(system.shifts)
        by_shift = (noises(geometry, shift, scale**2) for shift in shifts)
        solves = [near.inverse(noise) if factor is None else near.inverse_above(noise, factor) for noise in by_shift]
        return _Ordered(order, scale, [solves[i] for i in position], run, 0 if factor is None else factor.shape[1])
