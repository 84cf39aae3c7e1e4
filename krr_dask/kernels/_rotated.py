"""A kernel along rotated axes: geometric anisotropy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from krr_dask._space.frame import Frame
from krr_dask._types import Array
from krr_dask.errors import InputError
from krr_dask.kernels._base import Builtin, Kernel
from krr_dask.kernels._bound import BoundKernel, Space, Transformed


class _InFrame(Transformed):
    def __init__(self, inner: BoundKernel, frame: Frame) -> None:
        self._frame = frame
        is_flat = frame.center is None
        super().__init__(inner, frame, frame.back, self._spectrum if inner.traits.spectrum and is_flat else None)
        geometry = inner.traits.geometry and inner.traits.geometry.in_frame(frame)
        origin_free = inner.traits.origin_free and is_flat
        self.traits = replace(
            self.traits,
            geometry=geometry,
            on_globe=not is_flat,
            origin_free=origin_free,
            linear=False,
            given_as_map=False,
        )

    def _spectrum(self, count: int, random: np.random.Generator) -> Array:
        assert self._inner.traits.spectrum is not None
        return self._inner.traits.spectrum(count, random) @ np.array(self._frame.matrix).T


@dataclass(frozen=True, repr=False)
class Rotated(Builtin):
    """``kernel(A x, A z)``, where the rows of A are the ``axes``. The kernel's length scales then lie along those.

    For two features, ``axes`` may be the angle of the first axis, in degrees from the first feature towards the second.
    With ``coordinates="lonlat"`` the places are first projected to km east and north of ``center``, a longitude and a
    latitude. The projection is stereographic, and stretches distances by 1% at 1,300 km from there.
    """

    kernel: Kernel
    axes: float | Sequence[Sequence[float]] = 0.0
    center: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kernel, Kernel):
            raise InputError(f"Rotated takes a krr_dask.kernels.Kernel; got {self.kernel!r}.")
        try:
            axes = np.asarray(self.axes, float)
        except (TypeError, ValueError):
            axes = np.array(np.nan)
        if axes.ndim not in (0, 2) or axes.size == 0 or not np.isfinite(axes).all():
            raise InputError(f"axes must be an angle in degrees, or a matrix with a row for each; got {self.axes!r}.")
        object.__setattr__(self, "axes", tuple(map(tuple, axes.tolist())) if axes.ndim else float(axes))
        if self.center is not None:
            center = tuple(self.center) if np.iterable(self.center) else ()
            is_place = len(center) == 2 and all(isinstance(value, Real) and np.isfinite(value) for value in center)
            if not (is_place and abs(center[1]) <= 90):
                raise InputError(f"center must be a longitude and a latitude in degrees; got {self.center!r}.")
            object.__setattr__(self, "center", tuple(map(float, center)))

    @property
    def positive_definite(self) -> bool:
        return self.kernel.positive_definite

    @property
    def matrix(self) -> Array:
        """The axes as rows, also if they were given by an angle."""
        axes = np.asarray(self.axes)
        if axes.ndim:
            return axes
        cosine, sine = np.cos(np.radians(axes)), np.sin(np.radians(axes))
        return np.array([[cosine, sine], [-sine, cosine]])

    def _frame(self, space: Space) -> Frame:
        matrix = self.matrix.T
        if len(matrix) != space.features:
            raise InputError(
                f"The axes of a Rotated kernel are for {len(matrix)} features, but it sees {space.features}. Give each "
                "axis a number for each feature, or set the columns of Rotated itself."
            )
        if space.globe and self.center is None:
            raise InputError(
                "With coordinates='lonlat', a Rotated kernel needs a center: the longitude and the latitude at which "
                "its axes' first two numbers are east and north."
            )
        origin = np.zeros(space.features)
        if space.scaler is not None:
            origin = space.scaler.mean
            matrix = matrix / space.scaler.scale[:, None]
        center = None if self.center is None else (self.center[0], self.center[1])
        columns = [*space.globe, *(column for column in range(space.features) if column not in space.globe)]
        return Frame(
            tuple(columns), tuple(origin[columns].tolist()), tuple(map(tuple, matrix[columns].tolist())), center
        )

    def _form(self, space: Space) -> BoundKernel:
        return _InFrame(self.kernel._bound(Space(len(self.matrix))), self._frame(space))
