"""Every entry computed as it is needed."""

from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._operators.base import OperatorPlan
from krr_dask._operators.rows import select
from krr_dask._operators.triangle import Handle, TiledOperator, Tiles
from krr_dask._plan.shape import Request
from krr_dask._tiles.base import Tile
from krr_dask._types import Precision
from krr_dask.kernels._bound import BoundKernel, Traits


@dataclass(frozen=True)
class Computed:
    """Gives tiles that are computed from the blocks of rows."""

    kernel: BoundKernel
    precision: Precision

    def __call__(self, i: int, j: int, rows: Handle, columns: Handle) -> Tile:
        X = select(*rows)
        return self.kernel.tile(X, X if i == j else select(*columns), self.precision)


def _in_float32(kernel: Traits, precision: Precision) -> bool:
    return kernel.fast_in_float32 and precision is np.float32


class Direct(TiledOperator):
    """Direct summation, which computes each tile anew for every product."""

    name = "recompute"
    _DIAGONAL_SHARE = 0.55

    @classmethod
    def plan(cls, request: Request, block_rows: int) -> OperatorPlan | None:
        settings = request.settings
        if request.shape.kernel.matrix is not None:
            return None
        if settings.tiles not in ("auto", cls.name) or settings.tile_dir is not None:
            return None
        return OperatorPlan(cls, min(request.shape.rows, settings.block_size or block_rows))

    @classmethod
    def seconds(cls, kernel: Traits, rows: float, precision: Precision, columns: float) -> float:
        return rows**2 / 2 * costs.entry(kernel.entry_seconds, columns, _in_float32(kernel, precision))

    def _tiles(self, precision: Precision) -> Tiles:
        return Computed(self.kernel, np.float32 if _in_float32(self.kernel.traits, precision) else np.float64)
