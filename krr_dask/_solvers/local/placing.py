"""From the local solver's records to their places and regions."""

from dataclasses import dataclass

import numpy as np

from krr_dask._solvers.local.partition import Regions
from krr_dask._solvers.local.records import Layout
from krr_dask._tiles.base import spans
from krr_dask._types import Array
from krr_dask.kernels._bound import BoundKernel

#: About the most values of places that are computed at a time.
_PLACED_VALUES = 1 << 18


@dataclass(frozen=True)
class Placing:
    """The way from records to their centred places."""

    kernel: BoundKernel
    layout: Layout
    regions: Regions

    def __call__(self, records: Array) -> Array:
        points = np.empty((len(records), len(self.regions.origin)), np.float32)
        for rows in spans(len(records), max(64, _PLACED_VALUES // points.shape[1])):
            points[rows] = self.regions.centred(self.kernel.places(records[rows, self.layout.X]))
        return points

    def __len__(self) -> int:
        return len(self.regions)

    def assigned(self, records: Array, index: Array) -> Array:
        return self.regions.assigned(self(records), index)
