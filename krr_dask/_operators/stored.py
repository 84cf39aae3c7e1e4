"""Tiles computed once and kept in Zarr, for kernels that cost more to compute than to read."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.location import Location
from krr_dask._data.rows import loaded
from krr_dask._formats.identity import kernel_identity
from krr_dask._operators.base import OperatorPlan
from krr_dask._operators.direct import Computed, Direct
from krr_dask._operators.rows import RowStore
from krr_dask._operators.tile_store import TileStore, stored_bytes
from krr_dask._operators.triangle import Handle, TiledOperator, Tiles
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context, digest
from krr_dask._settings import Settings
from krr_dask._tiles.base import Tile
from krr_dask._tiles.held import HeldTile
from krr_dask._types import Array, Precision
from krr_dask.kernels._bound import BoundKernel, Traits

#: Fixed, so that a lasting tile store serves fits with any budget.
TILE_ROWS = 1024
#: CG stays in float32 if the penalty is at least this times the square root of the rows.
_FLOAT32_PENALTY = 1e-5


@dataclass(frozen=True)
class _FromStore:
    """Gives tiles from a store. Each lasts until this thread reads its next.

    The blocks of rows are read only if a tile has to be computed.
    """

    kernel: BoundKernel
    store: TileStore

    def __call__(self, i: int, j: int, rows: Handle, columns: Handle) -> Tile:
        def compute() -> Array:
            return self.kernel.tile(loaded(rows[0]), loaded(columns[0]), self.store.precision).matrix()

        values = self.store.tile(i, j, compute)
        return HeldTile(values if rows[1] is None or columns[1] is None else values[np.ix_(rows[1], columns[1])])


@dataclass(frozen=True)
class Stored(TiledOperator):
    """Direct summation with tiles that are computed once, and then read from a ``TileStore``."""

    name = "zarr"
    _DIAGONAL_SHARE = 1.0
    _PRECISION: ClassVar[Precision] = np.float64
    store: TileStore

    @classmethod
    def plan(cls, request: Request, block_rows: int) -> OperatorPlan | None:
        shape, settings = request.shape, request.settings
        if shape.kernel.matrix is not None:
            return None
        side = min(shape.rows, settings.block_size or TILE_ROWS)
        disk = stored_bytes(shape.rows, side, cls._PRECISION)
        asked = settings.tiles == cls.name or settings.tile_dir is not None
        if not asked and (settings.tiles != "auto" or disk >= 0.7 * request.free_disk):
            return None
        setup = (
            shape.rows**2
            / 2
            * costs.entry(shape.kernel.entry_seconds + costs.WRITTEN_ENTRY, 0, cls._PRECISION is np.float32)
        )
        return OperatorPlan(cls, side, task_bytes=4 * 8 * side**2, disk=disk, setup_seconds=setup)

    @classmethod
    def seconds(cls, kernel: Traits, rows: float, precision: Precision, columns: float) -> float:
        return rows**2 / 2 * costs.entry(costs.STORED_ENTRY, columns)

    @classmethod
    def open(cls, context: Context, settings: Settings, kernel: BoundKernel, rows: RowStore) -> Self:
        lasting = context.shared_tiles if settings.tile_dir is None else Location.of(settings.tile_dir)
        context.runner.require(lasting or context.scratch)
        first = rows.block(0)
        content = digest(rows.content, first.shape[1], kernel_identity(kernel, first))
        store = TileStore.open(
            lasting or context.scratch / "tiles", content, rows.count, first.shape[0], cls._PRECISION
        )
        return cls(kernel, rows, store)

    def _tiles(self, precision: Precision) -> Tiles:
        return _FromStore(self.kernel, self.store)


class StoredForSteps(Stored):
    """Keeps tiles in float32, for CG's steps, which halves the disk and each pass. True residuals compute theirs."""

    _PRECISION = np.float32

    @classmethod
    def plan(cls, request: Request, block_rows: int) -> OperatorPlan | None:
        shape, settings = request.shape, request.settings
        is_chosen = settings.tiles == "auto" and settings.tile_dir is None
        stays_in_float32 = request.least_penalty >= _FLOAT32_PENALTY * np.sqrt(shape.rows)
        if not (is_chosen and shape.kernel.fast_in_float32 and stays_in_float32) or shape.work.repeated:
            return None
        return super().plan(request, block_rows)

    @classmethod
    def seconds(cls, kernel: Traits, rows: float, precision: Precision, columns: float) -> float:
        if precision is np.float64:
            return Direct.seconds(kernel, rows, precision, columns)
        return costs.FLOAT32_SHARE * super().seconds(kernel, rows, precision, columns)

    def _tiles(self, precision: Precision) -> Tiles:
        return Computed(self.kernel, precision) if precision is np.float64 else super()._tiles(precision)
