"""The types of the estimators' parameters and results, beyond the choices that the settings declare."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Union

import numpy as np

from krr_dask._settings import (
    CentersName,
    ClassificationLossName,
    KernelName,
    LearnedScaleName,
    RegressionLossName,
    TrendName,
)
from krr_dask.kernels._base import Kernel
from krr_dask.losses import Loss

if TYPE_CHECKING:
    import dask.array

#: A value for each row: a NumPy array for input in memory, and a lazy Dask array for Dask or Zarr input.
RowValues: TypeAlias = Union[np.ndarray, "dask.array.Array"]
Numbers: TypeAlias = float | Sequence[float] | np.ndarray
Folder: TypeAlias = str | os.PathLike[str]
Seed: TypeAlias = int | np.random.RandomState
KernelChoice: TypeAlias = KernelName | Kernel | Callable[..., Any] | dict[str, Any]
RegressionLoss: TypeAlias = RegressionLossName | Loss
ClassificationLoss: TypeAlias = ClassificationLossName | Loss
CentersChoice: TypeAlias = CentersName | np.ndarray
TrendChoice: TypeAlias = TrendName | Sequence[str | int]
TunedScale: TypeAlias = Numbers | LearnedScaleName
ClassWeights: TypeAlias = Literal["balanced"] | dict[Any, float]
