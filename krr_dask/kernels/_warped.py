"""A kernel on features that are each bent by a piecewise linear function, and then perhaps mixed."""

from dataclasses import dataclass, replace

import numpy as np

from krr_dask._tiles.warps import Table, Warp
from krr_dask.errors import InputError
from krr_dask.kernels._base import Builtin, Kernel
from krr_dask.kernels._bound import BoundKernel, Space, Transformed


class _Bent(Transformed):
    def __init__(self, inner: BoundKernel, warp: Warp) -> None:
        super().__init__(inner, warp, warp.back)
        self.traits = replace(self.traits, linear=False, origin_free=False, given_as_map=False)


@dataclass(frozen=True, repr=False)
class Warped(Builtin):
    """``kernel(g(x), g(z))``, where g takes feature j through the points ``(knots[j], values[j])``.

    g is linear between knots, and constant beyond the outer ones. With a ``matrix``, which has a row for each feature,
    g(x) is then multiplied by it. Knots are in the features' own units, also when the model standardises.
    """

    kernel: Kernel
    knots: Table
    values: Table
    matrix: Table | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kernel, Kernel):
            raise InputError(f"Warped takes a krr_dask.kernels.Kernel; got {self.kernel!r}.")
        tables = ("knots", "values") if self.matrix is None else ("knots", "values", "matrix")
        for name in tables:
            lines = [np.asarray(line, float) for line in getattr(self, name)]
            if len(lines) != len(self.knots) or not all(line.ndim == 1 and np.isfinite(line).all() for line in lines):
                raise InputError(f"The {name} of a Warped kernel must be a list of finite numbers for each feature.")
            object.__setattr__(self, name, tuple(tuple(line.tolist()) for line in lines))
        for knots, values in zip(self.knots, self.values, strict=True):
            if not (0 < len(knots) == len(values) and np.all(np.diff(knots) > 0)):
                raise InputError(f"A feature's knots must rise, and each have a value; got {knots} and {values}.")
        if self.matrix is not None and len(set(map(len, self.matrix))) != 1:
            raise InputError("The rows of a Warped kernel's matrix must be equally long.")

    def __repr__(self) -> str:
        mixed = "" if self.matrix is None else ", mixed"
        return f"Warped({self.kernel!r}, {len(self.knots)} features{mixed})"

    @property
    def positive_definite(self) -> bool:
        return self.kernel.positive_definite

    def _form(self, space: Space) -> BoundKernel:
        if len(self.knots) != space.features:
            raise InputError(f"The Warped kernel has knots for {len(self.knots)} features, but sees {space.features}.")
        warp = Warp.of(self.knots, self.values, self.matrix)
        return _Bent(self.kernel._bound(Space(warp.width)), warp)
