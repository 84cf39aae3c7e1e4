"""The periodic kernel: RBF on each feature's place around a circle."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._types import Array, Matrix
from krr_dask.kernels._base import Builtin
from krr_dask.kernels._bound import BoundKernel, Space, Transformed
from krr_dask.kernels._distance import RBF, keep_positive, per_feature


def _on_circles(periods: Array, X: Matrix) -> Array:
    """Map each feature to the cosine and the sine of its angle."""
    angles = 2 * np.pi * np.mod(dense(X), periods) / periods
    return np.hstack([np.cos(angles), np.sin(angles)])


def _along_circles(periods: Array, X: Array, gradients: Array) -> Array:
    """Pull gradients in the cosines and sines back to the features."""
    cosines, sines = np.split(_on_circles(periods, X)[:, None], 2, 2)
    across, up = np.split(gradients, 2, 2)
    return 2 * np.pi / periods * (up * cosines - across * sines)


def _harmonics(periods: Array, scales: Array, count: int, random: np.random.Generator) -> Array:
    """Draw frequencies from the kernel's spectrum, which is a difference of two Poisson counts (Skellam's law)."""
    up, down = random.poisson(0.5 / scales**2, (2, count, len(scales)))
    return 2 * np.pi * (up - down) / periods


@dataclass(frozen=True, repr=False)
class Periodic(Builtin):
    """``exp(-2 sum(sin^2(pi (x - z) / period) / length_scale^2))``, each parameter one number or one per feature.

    The period is in the feature's own units, also when the model standardises.
    """

    period: float | Sequence[float] = 1.0
    length_scale: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        keep_positive(self, "period")
        keep_positive(self, "length_scale")

    def _form(self, space: Space) -> BoundKernel:
        periods, scales = (per_feature(self, name, space.features) for name in ("period", "length_scale"))
        circles = RBF(np.tile(scales, 2).tolist())._form(Space(2 * space.features))
        return Transformed(
            circles,
            partial(_on_circles, periods),
            partial(_along_circles, periods),
            partial(_harmonics, periods, scales),
        )
